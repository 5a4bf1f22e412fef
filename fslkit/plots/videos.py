"""MP4 videos, as bytes."""

import tempfile
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

from fslkit.plots.streams import draw_band
from fslkit.plots.style import panels

TITLE_HEIGHT = 32  # pixels; the encoder wants multiples of 16
WHITE, ORANGE = (255, 255, 255), (255, 180, 70)


def balls(paths: Mapping[str, Tensor], radius: float, n_given: int, size: int = 192) -> bytes:
    """Paths of two balls (frame, 4), side by side under their titles. The balls are white while given, then orange."""
    titles = _titles(list(paths), size)
    pixels = (torch.arange(size - 2) + 0.5) / (size - 2)
    frames = []
    for frame, positions in enumerate(torch.stack(list(paths.values()), 1).unflatten(2, (2, 2))):
        across, down = positions[..., None, None].unbind(2)
        distance = (pixels - across) ** 2 + (pixels[:, None] - down) ** 2  # squared, (path, ball, row, column)
        brightness = torch.exp(-((distance / radius**2).clamp(max=2) ** 4)).nan_to_num().sum(1).clamp(max=1)
        boxes = torch.cat(F.pad(brightness, (1, 1, 1, 1), value=0.4).unbind(), 1)
        colour = torch.tensor(WHITE if frame < n_given else ORANGE)
        frames.append(np.concatenate([titles, (boxes[..., None] * colour).byte().numpy()]))
    return _encode(frames, per_second=25)


def _titles(titles: Sequence[str], size: int) -> np.ndarray:
    """A strip of pixels with each title centred over `size` columns."""
    dpi = 64  # a power of two, so that the size in pixels is exact
    figure = Figure(figsize=(len(titles) * size / dpi, TITLE_HEIGHT / dpi), dpi=dpi)
    for index, title in enumerate(titles):
        two_lines = textwrap.fill(title, width=size // 8)
        figure.text((index + 0.5) / len(titles), 0.5, two_lines, ha="center", va="center", size=14, linespacing=1)
    return _frame(figure)


def band(grid: Tensor, bands: Tensor, truths: Tensor, x: Tensor, y: Tensor, run_length: Tensor) -> bytes:
    """A frame for each step's mean and deviation (t, grid, 2), with its true curve (t, grid) and the points (t,)."""
    figure, (axes,) = panels(width=6.4, height=4.0)
    draw_band(axes, grid, bands[0], truths[0], x[:1], y[:1], 0)
    axes.legend(loc="lower center", ncols=4, frameon=False, fontsize="small", columnspacing=1)
    axes.set_title(" ")  # keeps room for the real ones

    # The axes and the legend are drawn once, and each frame is drawn over a copy of them.
    _clear(axes)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    frames = []
    for t, band_at_t in enumerate(bands):
        canvas.restore_region(background)
        draw_band(axes, grid, band_at_t, truths[t], x[: t + 1], y[: t + 1], int(run_length[t]))
        axes.title.set_text(f"step {t}: a switch" if run_length[t] == 0 else f"step {t}")
        for artist in [*axes.collections, *axes.lines, axes.title]:
            axes.draw_artist(artist)
        frames.append(_pixels(canvas))
        _clear(axes)
    return _encode(frames, per_second=3)


def of_figures(figures: Iterable[Figure], per_second: int = 2) -> bytes:
    """A frame for each of these equally large figures."""
    return _encode([_frame(figure) for figure in figures], per_second)


def step_by_step(figure: Figure, n_steps: int, per_second: int = 3) -> bytes:
    """Uncover a figure from left to right. Its panels share an axis on which the steps lie at 0, 1, 2, ..."""
    whole = _frame(figure)
    frames = [whole.copy() for _ in range(n_steps)]
    for axes in figure.axes[0].get_shared_x_axes().get_siblings(figure.axes[0]):
        _, bottom, right, top = axes.bbox.padded(1).extents.round().astype(int)
        for step, frame in enumerate(frames):
            left = round(axes.transData.transform((step + 0.5, 0))[0])
            frame[len(whole) - top : len(whole) - bottom, left:right] = WHITE
    return _encode(frames, per_second)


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


def _clear(axes: Axes) -> None:
    for artist in [*axes.collections, *axes.lines]:
        artist.remove()


def _frame(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return _pixels(canvas)


def _pixels(canvas: FigureCanvasAgg) -> np.ndarray:
    """What has been drawn, as (height, width, 3)."""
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
