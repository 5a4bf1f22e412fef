"""The contact sheet: a picture of some labelled images, which is saved beside the table of labels."""

import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from fslkit import _files
from fslkit.apply.predict import summary
from fslkit.apply.predict.image_classifier import ImageClassifier
from fslkit.datasets.pixels import Source
from fslkit.plots.style import COLOURS

_MAX_CLASSES, _MAX_ANSWERS = 60, 10
_Cell = tuple[Tensor, str] | None


def save(path: Path, classifier: ImageClassifier, images: Sequence[Source], table: pd.DataFrame) -> None:
    """Draw the summary, the examples that look mislabelled, some answers for each class, and rejected images."""

    def some_of(answers: pd.DataFrame) -> list[_Cell]:
        """A sample that runs from the surest to the least sure."""
        answers = answers.sort_values("probability", ascending=False)
        answers = answers.iloc[np.linspace(0, len(answers) - 1, min(len(answers), _MAX_ANSWERS)).round().astype(int)]
        return [
            (classifier._encoder.thumbnail(images[row.Index]), _caption(row.file, row.label, row.probability))
            for row in answers.itertuples()
        ]

    rows: list[tuple[str, list[_Cell]]] = []
    suspects = summary.suspects(classifier.held_out()).head(summary.N_SHOWN)
    if len(suspects):
        doubts = [
            (classifier._thumbnails[row.Index], f"in {_cut(row.label, 13)},\nlike {_cut(row.answer, 11)}")
            for row in suspects.itertuples()
        ]
        rows.append(("examples that may\nbe mislabelled", [None, *doubts]))

    shown = dict(zip(classifier.classes, classifier._shown_examples(), strict=True))
    counts = table.label.value_counts().reindex(classifier.classes, fill_value=0)
    for name, count in counts.nlargest(_MAX_CLASSES).sort_index().items():
        example = classifier._thumbnails[shown[name]], "example"
        rows.append((f"{_cut(name, 24)}\n({count:,})", [example, *some_of(table[table.label == name])]))

    rejected = table[table.label.isna() & table.probability.notna()]
    if len(rejected):
        rows.append((f"none of these\n({len(rejected):,})", [None, *some_of(rejected)]))

    with _files.atomic(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        _draw(rows, classifier.summary().splitlines()).savefig(draft, dpi=110)


def _draw(rows: Sequence[tuple[str, Sequence[_Cell]]], heading: Sequence[str]) -> Figure:
    """Named rows of images (channel, h, w), each with a caption, below some lines of text.

    The first of a row stands apart, and None leaves a place empty.
    """
    n_columns = max(8, *(len(cells) for _, cells in rows))
    lines = [part for line in heading for part in textwrap.wrap(line, 12 * (n_columns + 2), subsequent_indent="    ")]
    above = 0.2 * (len(lines) + 1)
    figure = Figure(figsize=(n_columns + 2.3, 1.3 * len(rows) + above))
    axes = figure.add_axes((0, 0, 1, 1), frame_on=False)
    for index, line in enumerate(lines):
        axes.text(-1.85, 0.1 + 0.2 * index - above, line, va="top", size=9, parse_math=False)
    for row, (name, cells) in enumerate(rows):
        top = 1.3 * row + 0.08
        axes.text(-0.1, top + 0.45, name, ha="right", va="center", parse_math=False)
        for column, cell in enumerate(cells):
            if cell is None:
                continue
            image, caption = cell
            left = column + 0.3 * (column > 0)
            pixels = image.expand(3, -1, -1).permute(1, 2, 0).numpy()
            axes.imshow(pixels, extent=(left, left + 0.9, top + 0.9, top), aspect="auto")
            axes.add_patch(Rectangle((left, top), 0.9, 0.9, fill=False, color="0.75" if column else COLOURS[0]))
            axes.text(left + 0.45, top + 0.93, caption, ha="center", va="top", size=7, parse_math=False)
    axes.set(xlim=(-2, n_columns + 0.3), ylim=(1.3 * len(rows), -above), xticks=[], yticks=[])
    return figure


def _caption(file: str, label: str, probability: float) -> str:
    return _cut(Path(file).stem, 16) + ("" if pd.isna(label) else f"\n{probability:.0%}")


def _cut(text: str, length: int) -> str:
    """Names differ at their start or at their end, so a long one loses its middle."""
    n_first = length // 2
    return text if len(text) <= length else f"{text[:n_first]}…{text[n_first + 1 - length :]}"
