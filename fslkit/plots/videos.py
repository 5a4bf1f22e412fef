"""MP4 videos, as bytes."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.backends.backend_agg import FigureCanvasAgg
from torch import Tensor

from fslkit.plots._style import COLOURS, panels


def balls(paths: Tensor, radius: float, n_given: int, size: int = 256) -> bytes:
    """Two balls, white while given and orange afterwards. Paths (path, frame, 4) play side by side."""
    pixels, frames = (torch.arange(size - 2) + 0.5) / (size - 2), []
    for frame, positions in enumerate(paths.unflatten(2, (2, 2)).unbind(1)):
        across, down = positions[..., None, None].unbind(2)
        distance = (pixels - across) ** 2 + (pixels[:, None] - down) ** 2  # squared, (path, ball, row, column)
        brightness = torch.exp(-((distance / radius**2).clamp(max=2) ** 4)).nan_to_num().sum(1).clamp(max=1)
        boxes = torch.cat(F.pad(brightness, (1, 1, 1, 1), value=0.4).unbind(), 1)
        colour = torch.tensor([255, 255, 255] if frame < n_given else [255, 180, 70])
        frames.append((boxes[..., None] * colour).byte().numpy())
    return _encode(frames, per_second=25)


def band(grid: Tensor, bands: Tensor, truths: Tensor, x: Tensor, y: Tensor, run_length: Tensor) -> bytes:
    """A frame for each step's mean and deviation (t, grid, 2), with its true curve (t, grid) and the points (t,)."""
    figure, (axes,) = panels(width=6.4, height=4.0)
    canvas, frames = FigureCanvasAgg(figure), []
    for t, (mean, deviation) in enumerate(bands.mT):
        start = t - int(run_length[t])
        axes.clear()
        axes.fill_between(grid, mean - 2 * deviation, mean + 2 * deviation, color=COLOURS[0], alpha=0.25, linewidth=0)
        axes.plot(grid, mean, color=COLOURS[0], label="prediction")
        axes.plot(grid, truths[t], "--", color="black", linewidth=1, label="true curve")
        axes.plot(x[start:t], y[start:t], "o", color="black", markersize=4, label="seen in this task")
        axes.plot(x[t], y[t], "*", color=COLOURS[1], markersize=12, label="next point")
        axes.set(xlim=(-5, 5), ylim=(-8, 8), xlabel="x", ylabel="y", title=f"step {t}" + ": a switch" * (start == t))
        axes.legend(loc="lower center", ncols=4, frameon=False, fontsize="small", columnspacing=1)
        canvas.draw()
        frames.append(np.asarray(canvas.buffer_rgba())[..., :3].copy())
    return _encode(frames, per_second=3)


def _encode(frames: Sequence[np.ndarray], per_second: int) -> bytes:
    """Frames are bytes as (row, column, 3)."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "video.mp4"
        writer = imageio_ffmpeg.write_frames(
            str(file), frames[0].shape[1::-1], fps=per_second, ffmpeg_log_level="error"
        )
        for frame in [None, *frames]:
            writer.send(frame)
        writer.close()
        return file.read_bytes()
