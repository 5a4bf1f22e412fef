"""The arguments of `fslkit predict`."""

import argparse
import sys
import warnings

ABOUT = "label images from a few examples of each class"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="*", metavar="IMAGE_OR_DIR", help="the images to label; with none, it checks the examples")
    add("--support", metavar="DIR", help="holds a folder of examples for each class")
    add("--out", metavar="FILE.csv", help="the labels; a picture of some of them is saved beside it")
    add("--backbone", metavar="NAME", help="any timm model (default for photographs: facebook/dinov2-small)")
    add("--weights", metavar="FILE.pt", help="for drawings: your own model from maml_omniglot")
    add("--reject", action="store_true", help="leave the label empty for an image like none of the classes")
    add("--save", metavar="FILE", help="keep the classifier in this file")
    add("--model", metavar="FILE", help="use a classifier from --save, in place of --support")
    add("--device", default="auto", help="where a backbone runs: cpu, cuda or mps (default: a GPU if there is one)")


def run(options: argparse.Namespace) -> int:
    """Returns 1 if an image could not be read."""
    if options.images and not options.out:
        raise ValueError("Give --out FILE.csv, for the labels.")

    from fslkit.apply.predict import predict_images
    from fslkit.apply.predict.inputs import ImageWarning

    with warnings.catch_warnings(action="always", category=ImageWarning):
        warnings.showwarning = lambda message, *_, **__: print(f"fslkit: warning: {message}", file=sys.stderr)
        table = predict_images(
            options.support,
            options.images or None,
            options.out,
            options.backbone,
            options.weights,
            reject=options.reject,
            save=options.save,
            model=options.model,
            device=options.device,
        )
    return int(table.probability.isna().any())
