"""Label a user's images from a few examples of each class, or with a classifier saved earlier."""

import os
from pathlib import Path

import pandas as pd

from fslkit import _files
from fslkit.apply.predict import inputs, label_sheet
from fslkit.apply.predict.image_classifier import COMMAND, ImageClassifier, check_enough_to_reject
from fslkit.apply.predict.inputs import Examples, Images
from fslkit.datasets import user_images

__all__ = ["ImageClassifier", "predict_images"]


def predict_images(
    support: Examples | None,
    images: Images | None,
    out: Path | str | None = None,
    backbone: str | None = None,
    weights: Path | str | None = None,
    *,
    reject: bool = False,
    save: Path | str | None = None,
    model: Path | str | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """A row with `file`, `label` and `probability` for each image. With `out`, it also writes that CSV and a picture.

    support   a folder that holds a folder for each class, or a dictionary from names to paths or PIL images
    images    files, folders to search, or PIL images; None only prints how the examples fare, and saves
    backbone  the name of a timm model, for photographs
    weights   a MAML model from a run of `maml_omniglot`, for drawings
    reject    give no label to an image that is like none of the classes
    save      a file in which to keep the classifier
    model     such a file, in place of `support`, `backbone` and `weights`
    device    where a backbone runs: auto, cpu, cuda or mps

    With neither `backbone` nor `weights`, photographs get a default backbone and drawings the shipped model.
    An image that cannot be read gets a warning, and its row has neither a label nor a probability.
    """
    if (support is None) == (model is None):
        raise ValueError("Give either --support, a folder of examples, or --model, a file from --save.")
    if model is not None and (backbone or weights):
        raise ValueError("A --model holds its own network, so leave out --backbone and --weights.")
    if images is None and out is not None:
        raise ValueError("There are no images to label. Name some files or folders.")
    classes = None if support is None else inputs.gather_examples(support)
    found = [] if images is None else inputs.gather_images(images)
    if classes:
        inputs.warn_if_all_are_examples(found, classes)
    if reject and classes:
        check_enough_to_reject([len(examples) for examples in classes.values()])
    out = None if out is None else _files.csv_path(out)
    save = None if save is None else Path(save).expanduser()

    with _files.claim_outputs(COMMAND, *_outputs(out, save)):
        if classes:
            classifier = ImageClassifier._fit(classes, backbone, weights, device)
        else:
            classifier = ImageClassifier.load(str(model), device=device)
        if out is not None or images is None:
            print(classifier.summary(), flush=True)
        if save is not None:
            classifier.save(save)
            print(f"Saved the classifier. Use it with --model {save}")

        table = classifier._predict(found, reject)
        if out is not None:
            sheet = out.with_suffix(user_images.SHEET)
            _files.write_csv(out, _without_absolute_paths(table))
            label_sheet.save(sheet, classifier, found, table)
            print(f"{_outcome(table, len(classifier.classes))} Wrote {out} and {sheet}")
    return table


def _outputs(out: Path | None, save: Path | None) -> list[Path]:
    """Every file that these options write."""
    paths = [out, out.with_suffix(user_images.SHEET)] if out else []
    if save and save.resolve() in [path.resolve() for path in paths]:
        raise ValueError(f"--save and --out would both write {save}. Give --save another name, such as mine.pt.")
    return [*paths, save] if save else paths


def _without_absolute_paths(table: pd.DataFrame) -> pd.DataFrame:
    """Tables get passed on, and an absolute path may hold the user's name. Relative paths stay as they were typed."""
    if not any(Path(name).is_absolute() for name in table.file):
        return table
    paths = [os.path.abspath(name) if os.path.lexists(name) else name for name in table.file]  # PIL images have no file
    folder, names = inputs.from_common_folder(paths)
    print(f"The paths in the table start from {folder}")
    return table.assign(file=names)


def _outcome(table: pd.DataFrame, n_classes: int) -> str:
    n_labelled, n_read = int(table.label.count()), int(table.probability.count())
    sentences = [f"Labelled {n_labelled:,} image{'s' * (n_labelled != 1)} with {n_classes} classes."]
    if n_read > n_labelled:
        sentences.append(f"Gave no label to {n_read - n_labelled:,}, which look like none of the classes.")
        sentences.append("Check those: about one in ten of the images that do belong to a class is rejected too.")
    if len(table) > n_read:
        sentences.append(f"Could not read {len(table) - n_read:,}.")
    return " ".join(sentences)
