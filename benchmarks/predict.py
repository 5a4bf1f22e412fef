"""Score `fslkit predict` on real image files, laid out as a user would have them.

    python benchmarks/predict.py

drawings     Omniglot's 20 evaluation alphabets: the first 20 characters of each, with 1 or 5 examples and 5 to label
photographs  CIFAR-FS's 20 test classes in four groups of five, five times over, with 1 or 5 examples and 10 to label

The intervals are over those 20 tasks. Neither set had a part in training the drawings' model or in choosing a setting.
"""

import tempfile
from pathlib import Path

import pandas as pd
from torchvision.transforms.functional import to_pil_image

from fslkit.apply.predict import predict_images
from fslkit.datasets import backbones, cifar_fs, omniglot
from fslkit.datasets.images import read_class_files
from fslkit.runs.claims import estimate


def accuracy(classes, n_shot, write, backbone=None):
    """Each class is a list of images. The first `n_shot` are its examples, and those from the sixth on are labelled."""
    with tempfile.TemporaryDirectory() as scratch:
        for label, images in enumerate(classes):
            for part, chosen in {"support": images[:n_shot], "query": images[5:]}.items():
                folder = Path(scratch, part, str(label))
                folder.mkdir(parents=True)
                for index, image in enumerate(chosen):
                    write(folder / f"{index}.png", image)
        table = predict_images(Path(scratch, "support"), Path(scratch, "query"), backbone=backbone)
    return 100 * (table.label == table.file.map(lambda file: Path(file).parent.name)).mean()


def main():
    files = pd.Series(read_class_files(omniglot._locate("images_evaluation"), depth=2))
    alphabets = files.map(lambda each: list(each.values())[:10]).groupby(lambda name: name.partition("/")[0])
    photos = cifar_fs.load_cifar_fs("novel", 75).examples
    groups = [images for classes in photos.split(5) for images in classes.split(15, dim=1)]
    for n_shot in (1, 5):
        scores = {
            "drawings, 20-way": [accuracy(each[:20], n_shot, Path.write_bytes) for _, each in alphabets],
            "photographs, 5-way": [
                accuracy(each, n_shot, lambda path, image: to_pil_image(image).save(path), backbones.DEFAULT)
                for each in groups
            ],
        }
        for name, each in scores.items():
            print("{} {}-shot: {:.1f}% ({:.1f} to {:.1f})".format(name, n_shot, *estimate(each)), flush=True)


if __name__ == "__main__":
    main()
