"""Label a user's images from a few examples of each class, or with a classifier saved earlier."""

from pathlib import Path

import pandas as pd

from fslkit import _files
from fslkit.apply.predict import encoders as _encoders
from fslkit.apply.predict import inputs as _image_inputs
from fslkit.apply.predict import label_sheet as _label_sheet
from fslkit.apply.predict.image_classifier import ImageClassifier, _check_enough_to_reject, _check_free
from fslkit.apply.predict.inputs import MAX_EXAMPLES, MAX_IMAGES, Examples, Images
from fslkit.datasets import user_images

__all__ = ["MAX_EXAMPLES", "MAX_IMAGES", "ImageClassifier", "predict_images"]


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
) -> pd.DataFrame:
    """A row with `file`, `label` and `probability` for each image. With `out`, it also writes that CSV and a picture.

    support   a folder that holds a folder for each class, or a dictionary from names to paths or PIL images
    images    files, folders to search, or PIL images; None only prints how the examples fare, and saves
    backbone  for photographs, the name of a timm model; None takes a MAML model for drawings and symbols
    weights   that MAML model, from a run of `maml_omniglot`; None takes the shipped `alphabets` model
    reject    give no label to an image that is like none of the classes
    save      a file in which to keep the classifier
    model     such a file, in place of `support`, `backbone` and `weights`

    An image that cannot be read draws a warning, and its row has neither a label nor a probability.
    """
    if (support is None) == (model is None):
        raise ValueError("Give either --support, a folder of examples, or --model, a file from --save.")
    if model is not None and (backbone or weights):
        raise ValueError("A --model holds its own network, so leave out --backbone and --weights.")
    if images is None and out is not None:
        raise ValueError("There are no images to label. Name some files or folders.")
    classes = None if support is None else _image_inputs.gather_examples(support)
    found = [] if images is None else _image_inputs.gather_images(images)
    if classes:
        _image_inputs.tell_if_all_are_examples(found, classes)
    if reject and classes:
        _check_enough_to_reject([len(examples) for examples in classes.values()])
    if out is not None:
        out = _files.csv_path(out)
        _files.make_folder(out.parent)
    if save is not None:
        save = _place_to_save(save, out)

    if classes:
        classifier = ImageClassifier._fit(_encoders.choose(backbone, weights), classes)
    else:
        classifier = ImageClassifier.load(str(model))
    if out is not None or images is None:
        print(classifier.summary(), flush=True)
    if save is not None:
        classifier.save(save)
        print(f"Saved the classifier. Use it with --model {save}")

    table = classifier._predict(found, reject)
    if out is not None:
        sheet = out.with_suffix(user_images.SHEET)
        _files.write_csv(out, table)
        _label_sheet.save(sheet, classifier, found, table)
        print(f"{_outcome(table, len(classifier.classes))} Wrote {out} and {sheet}")
    return table


def _place_to_save(save: Path | str, out: Path | None) -> Path:
    path = Path(save).expanduser()
    if out is not None and path.resolve() in (out.resolve(), out.with_suffix(user_images.SHEET).resolve()):
        raise ValueError(f"--save and --out would both write {path}. Give --save another name, such as mine.pt.")
    _check_free(path)
    _files.make_folder(path.parent)
    return path


def _outcome(table: pd.DataFrame, n_classes: int) -> str:
    n_labelled, n_read = int(table.label.count()), int(table.probability.count())
    sentences = [f"Labelled {n_labelled:,} image{'s' * (n_labelled != 1)} with {n_classes} classes."]
    if n_read > n_labelled:
        sentences.append(f"Left {n_read - n_labelled:,} empty, as like none of them.")
        sentences.append("Look those over: about one in ten of the images that do belong ends up there.")
    if len(table) > n_read:
        sentences.append(f"Could not read {len(table) - n_read:,}.")
    return " ".join(sentences)
