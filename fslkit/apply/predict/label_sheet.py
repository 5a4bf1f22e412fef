"""The picture beside a table of labels."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from fslkit import _files
from fslkit.apply.predict import trust as _trust
from fslkit.apply.predict.image_classifier import ImageClassifier
from fslkit.datasets._pixels import Source
from fslkit.plots import pictures

_MAX_CLASSES, _MAX_ANSWERS = 60, 10
_Cell = tuple[Tensor, str] | None


def save(path: Path, classifier: ImageClassifier, images: Sequence[Source], table: pd.DataFrame) -> None:
    """Below the summary: the doubtful examples, each class with an example and some answers, and the rejected."""

    def some_of(answers: pd.DataFrame) -> list[_Cell]:
        """Spread from the surest to the least sure."""
        answers = answers.sort_values("probability", ascending=False)
        answers = answers.iloc[np.linspace(0, len(answers) - 1, min(len(answers), _MAX_ANSWERS)).round().astype(int)]
        return [
            (classifier._encoder.thumbnail(images[row.Index]), _caption(row.file, row.label, row.probability))
            for row in answers.itertuples()
        ]

    rows: list[tuple[str, list[_Cell]]] = []
    suspects = _trust.suspects(classifier.held_out()).head(_trust.N_SHOWN)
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
        pictures.contact_sheet(rows, classifier.summary().splitlines()).savefig(draft, dpi=110)


def _caption(file: str, label: str, probability: float) -> str:
    return _cut(Path(file).stem, 16) + ("" if pd.isna(label) else f"\n{probability:.0%}")


def _cut(text: str, length: int) -> str:
    """Names differ at their start or at their end, so a long one loses its middle."""
    n_first = length // 2
    return text if len(text) <= length else f"{text[:n_first]}…{text[n_first + 1 - length :]}"
