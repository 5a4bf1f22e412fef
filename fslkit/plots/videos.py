"""MP4 videos, as bytes."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

from fslkit.plots.streams import _draw_band
from fslkit.plots.style import panels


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
    for t, band_at_t in enumerate(bands):
        axes.clear()
        _draw_band(axes, grid, band_at_t, truths[t], x[: t + 1], y[: t + 1], int(run_length[t]))
        axes.set_title(f"step {t}: a switch" if run_length[t] == 0 else f"step {t}")
        axes.legend(loc="lower center", ncols=4, frameon=False, fontsize="small", columnspacing=1)
        frames.append(_frame(canvas))
        figure.set_layout_engine("none")  # the first frame's layout serves the rest
    return _encode(frames, per_second=3)


def of_figures(figures: Iterable[Figure], per_second: int = 2) -> bytes:
    """A frame for each of these equally large figures."""
    return _encode([_frame(FigureCanvasAgg(figure)) for figure in figures], per_second)


def strip(mp4: bytes, n_frames: int = 4) -> Figure:
    """Evenly spaced frames of a video, side by side, or in two rows if they are wide."""
    frames = _decode(mp4)
    chosen = np.linspace(0, len(frames) - 1, n_frames).round().astype(int)
    height, width = frames[0].shape[:2]
    n_columns = n_frames if width <= height else n_frames // 2
    n_rows, panel_width = n_frames // n_columns, 8 / n_columns
    figure = Figure(figsize=(8, n_rows * (panel_width * height / width + 0.3)), layout="constrained")
    for axes, index in zip(figure.subplots(n_rows, n_columns).ravel(), chosen, strict=True):
        axes.imshow(frames[index])
        axes.set_title(f"frame {index}", size="small")
        axes.set_axis_off()
    return figure


def _frame(canvas: FigureCanvasAgg) -> np.ndarray:
    """Its figure as it is now, as (height, width, 3)."""
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def _decode(mp4: bytes) -> list[np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "video.mp4"
        file.write_bytes(mp4)
        about, *frames = imageio_ffmpeg.read_frames(str(file))
    width, height = about["size"]
    return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in frames]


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
