"""A classifier of a user's images: made from a few examples of each class, checked on them, and kept in a file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pandas as pd
import torch
from torch import Tensor

from fslkit import _files
from fslkit.apply.predict import encoders, held_out, inputs, summary
from fslkit.apply.predict.discriminant import Discriminant
from fslkit.apply.predict.encoders import Encoder, Seen
from fslkit.apply.predict.held_out import Calibrated
from fslkit.apply.predict.inputs import Examples, Images, warn
from fslkit.datasets.pixels import Source
from fslkit.runs import machine, storage
from fslkit.runs.checkpoints import progress

COMMAND = "predict"  # the owner of the files that it writes
_FORMAT = 1
_CHUNK = 200  # images that are read, and cached, together
_FEW_TO_REJECT = 5  # examples in a class


@dataclass(frozen=True, eq=False)
class ImageClassifier:
    """Make one with `ImageClassifier.fit` or `ImageClassifier.load`. `classes` holds the names of its classes."""

    classes: list[str]
    _names: list[str] = field(repr=False)  # the examples' paths, from the folder that holds them all
    _labels: Tensor = field(repr=False)  # (example,)
    _encoder: Encoder = field(repr=False)
    _head: Calibrated = field(repr=False)
    _thumbnails: dict[int, Tensor] = field(repr=False)  # of those examples that the contact sheet shows

    @classmethod
    def fit(
        cls, support: Examples, backbone: str | None = None, weights: Path | str | None = None, *, device: str = "auto"
    ) -> Self:
        """Learn the classes from their examples.

        support   a folder that holds a folder for each class, or a dictionary from names to paths or PIL images
        backbone  the name of a timm model, for photographs
        weights   a MAML model from a run of `maml_omniglot`, for drawings
        device    where a backbone runs: auto, cpu, cuda or mps

        With neither `backbone` nor `weights`, photographs get a default backbone and drawings the shipped model.
        """
        return cls._fit(inputs.gather_examples(support), backbone, weights, device)

    @classmethod
    def _fit(
        cls, classes: dict[str, list[Source]], backbone: str | None, weights: Path | str | None, device: str
    ) -> Self:
        examples = [image for images in classes.values() for image in images]
        encoder = encoders.choose(backbone, weights, examples, machine.choose_device(device))
        labels = torch.tensor([label for label, images in enumerate(classes.values()) for _ in images])

        failures: dict[int, str] = {}
        chunks = _read(encoder, examples, failures, "examples")
        if isinstance(encoder, encoders.Drawings) and (drawings := list(chunks)):
            encoder.adapt(torch.cat(drawings))
            chunks = iter(drawings)
        features = [encoder.features(pixels) for pixels in chunks if not failures]
        if failures:
            raise ValueError(_listed(failures, "examples"))
        head = held_out.fit(torch.cat(features), labels, encoder.settings)

        names = [name for images in classes.values() for name in inputs.names_of(images)]
        classifier = cls(list(classes), inputs.from_common_folder(names)[1], labels, encoder, head, {})
        for row in [*classifier._shown_examples(), *summary.suspects(classifier.held_out()).index[: summary.N_SHOWN]]:
            classifier._thumbnails[int(row)] = encoder.thumbnail(examples[row])
        return classifier

    def _shown_examples(self) -> list[int]:
        """The row of each class's first example, skipping those that look mislabelled."""
        suspects = set(summary.suspects(self.held_out()).index)
        rows = sorted(range(len(self._labels)), key=lambda row: row in suspects)
        labels = self._labels[rows].tolist()
        return [rows[labels.index(label)] for label in range(len(self.classes))]

    def predict(self, images: Images, reject: bool = False) -> pd.DataFrame:
        """A row with `file`, `label` and `probability` for each of these files or PIL images, or in these folders.

        With `reject`, an image like none of the classes gets no label. One that cannot be read gets a warning, and
        neither a label nor a probability.
        """
        return self._predict(inputs.gather_images(images), reject)

    def _predict(self, images: Sequence[Source], reject: bool) -> pd.DataFrame:
        if reject:
            counts = self._labels.bincount().tolist()
            check_enough_to_reject(counts)
            if min(counts) < _FEW_TO_REJECT:
                smallest = self.classes[counts.index(min(counts))]
                warn(
                    f"--reject will miss many images of other classes, because {smallest!r} "
                    f"has few examples ({min(counts)}). Give each class about ten."
                )

        failures: dict[int, str] = {}
        answers = []
        for pixels in _read(self._encoder, images, failures, "images"):
            probabilities, foreign = self._head.predict(self._encoder.features(pixels))
            chances, codes = probabilities.max(1)
            for chance, code, is_foreign in zip(chances.tolist(), codes.tolist(), foreign.tolist(), strict=True):
                answers.append((None if reject and is_foreign else self.classes[code], round(chance, 4)))
        if failures:
            warn(_listed(failures, "images"))

        in_order = iter(answers)
        names = inputs.names_of(images)
        rows = [(name, *((None, math.nan) if row in failures else next(in_order))) for row, name in enumerate(names)]
        return pd.DataFrame(rows, columns=["file", "label", "probability"])

    def held_out(self) -> pd.DataFrame:
        """Each example's `file` and `label`, with the `answer` and `probability` of a fit that has not seen it.

        An example that is alone in its class cannot be left out, and has no row.
        """
        rows = self._head.rows.tolist()
        chances, codes = self._head.held_out.max(1)
        columns = {
            "file": [self._names[row] for row in rows],
            "label": [self.classes[label] for label in self._labels[rows].tolist()],
            "answer": [self.classes[code] for code in codes.tolist()],
            "probability": chances.numpy().round(4),
        }
        return pd.DataFrame(columns, index=rows)

    def summary(self) -> str:
        """The leave-one-out accuracy, the pairs that get confused, and the examples that look mislabelled."""
        return "\n".join(summary.describe(self.held_out(), self.classes))

    def save(self, path: Path | str) -> None:
        """Write all that `predict` needs, except a backbone's weights. It replaces no file but its own earlier one."""
        path = Path(path).expanduser()
        head = self._head._asdict() | {"discriminant": self._head.discriminant._asdict()}
        examples = {"files": self._names, "labels": self._labels, "thumbnails": self._thumbnails}
        content = {"format": _FORMAT, "classes": self.classes, "head": head, "examples": examples}
        with _files.claim_outputs(COMMAND, path):
            storage.save(path, content | self._encoder.stored())

    @classmethod
    def load(cls, path: Path | str, *, device: str = "auto") -> Self:
        """Read what `save` wrote. It runs no code from the file."""
        path, chosen_device = Path(path).expanduser(), machine.choose_device(device)
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}. Give one that --save wrote.")
        try:
            stored = storage.load(path)
        except storage.Damaged as error:
            raise ValueError(f"{error} Give a file that --save wrote.") from error
        if "classes" not in stored:
            raise ValueError(f"{path} is not a classifier from --save. Give a MAML model as --weights, with --support.")
        if stored["format"] != _FORMAT:
            raise ValueError(f"{path} has format {stored['format']}, and this fslkit reads {_FORMAT}. Upgrade fslkit.")
        try:
            discriminant = Discriminant(**stored["head"]["discriminant"])
            head = Calibrated(**stored["head"] | {"discriminant": discriminant})
            examples, encoder = stored["examples"], encoders.restore(stored, chosen_device)
            _, names = inputs.from_common_folder(examples["files"])  # version 0.1 stored them as they were typed
            return cls(stored["classes"], names, examples["labels"], encoder, head, examples["thumbnails"])
        except (LookupError, TypeError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged. Make it again with --save.") from error


def check_enough_to_reject(counts: Sequence[int]) -> None:
    """`counts` holds the number of examples of each class."""
    if max(counts) < 2:
        raise ValueError("--reject learns how alike a class's images are, so it needs more than one example a class.")


def _read(encoder: Encoder, images: Sequence[Source], failures: dict[int, str], what: str) -> Iterator[Tensor]:
    """Stacks (image, channel, height, width) of the images that can be read. The others' faults go into `failures`."""
    chunk: list[Seen] = []
    n_photographs = 0
    for row, image in enumerate(progress(images, what, delay=3)):
        try:
            chunk.append(encoder.read(image))
        except ValueError as error:
            failures[row] = str(error) if isinstance(image, Path) else f"Image {row}, counting from 0: {error}"
        except OSError as error:
            failures[row] = f"{image} cannot be opened: {error.strerror}."
        if chunk and (len(chunk) == _CHUNK or row == len(images) - 1):
            n_photographs += sum(seen.misread for seen in chunk)
            yield torch.stack([seen.pixels for seen in chunk])
            chunk = []
    if 2 * n_photographs > len(images) - len(failures):
        warn(
            f"{n_photographs:,} of the {len(images):,} {what} look like photographs, but this classifier is for "
            "drawings. For photographs, give photographs as --support, and leave out --weights and --model."
        )


def _listed(failures: dict[int, str], what: str) -> str:
    return "\n  ".join([f"{len(failures):,} of the {what} could not be read:", *failures.values()])
