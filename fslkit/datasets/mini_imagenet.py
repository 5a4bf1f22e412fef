"""mini-ImageNet (Vinyals et al., 2016), divided as by Ravi and Larochelle (2017). The kit never downloads it."""

from collections import defaultdict
from pathlib import Path

import torch

from fslkit.datasets import user_images
from fslkit.datasets.images import Classes

CLASSES = {  # WordNet ids
    "base": """n01532829 n01558993 n01704323 n01749939 n01770081 n01843383 n01910747 n02074367 n02089867 n02091831
        n02101006 n02105505 n02108089 n02108551 n02108915 n02111277 n02113712 n02120079 n02165456 n02457408 n02606052
        n02687172 n02747177 n02795169 n02823428 n02966193 n03017168 n03047690 n03062245 n03207743 n03220513 n03337140
        n03347037 n03400231 n03476684 n03527444 n03676483 n03838899 n03854065 n03888605 n03908618 n03924679 n03998194
        n04067472 n04243546 n04251144 n04258138 n04275548 n04296562 n04389033 n04435653 n04443257 n04509417 n04515003
        n04596742 n04604644 n04612504 n06794110 n07584110 n07697537 n07747607 n09246464 n13054560
        n13133613""".split(),
    "val": """n01855672 n02091244 n02114548 n02138441 n02174001 n02950826 n02971356 n02981792 n03075370 n03417042
        n03535780 n03584254 n03770439 n03773504 n03980874 n09256479""".split(),
    "novel": """n01930112 n01981276 n02099601 n02110063 n02110341 n02116738 n02129165 n02219486 n02443484 n02871525
        n03127925 n03146219 n03272010 n03544143 n03775546 n04146614 n04149813 n04418357 n04522168
        n07613480""".split(),
}
SUPER_CLASSES = {  # as the code of the MOCA paper groups them; the names are ours
    "other animals": """n01532829 n01558993 n01704323 n01749939 n01770081 n01843383 n01855672 n01910747 n01930112
        n01981276 n02074367 n02129165 n02138441 n02165456 n02174001 n02219486 n02443484 n02457408 n02606052
        n04275548""".split(),
    "dogs and their kin": """n02089867 n02091244 n02091831 n02099601 n02101006 n02105505 n02108089 n02108551 n02108915
        n02110063 n02110341 n02111277 n02113712 n02114548 n02116738 n02120079""".split(),
    "vehicles, instruments and outdoors": """n02687172 n02950826 n02966193 n02981792 n03017168 n03272010 n03417042
        n03584254 n03773504 n03838899 n03854065 n04146614 n04251144 n04389033 n04509417 n04515003 n04612504 n09246464
        n09256479 n13054560""".split(),
    "food, kitchenware and clothing": """n02747177 n02795169 n02823428 n03047690 n03062245 n03146219 n03207743 n03337140
        n03400231 n03476684 n03527444 n03676483 n03770439 n03775546 n03980874 n04522168 n04596742 n07584110 n07613480
        n07697537 n07747607 n13133613""".split(),
    "structures and equipment": """n02871525 n02971356 n03075370 n03127925 n03220513 n03347037 n03535780 n03544143
        n03888605 n03908618 n03924679 n03998194 n04067472 n04149813 n04243546 n04258138 n04296562 n04418357 n04435653
        n04443257 n04604644 n06794110""".split(),
}
N_IMAGES = 600  # of each class
SIZE = 84  # pixels

_ID_LENGTH = len("n01532829")


def load_mini_imagenet(folder: Path | str, split: str, n_images: int = N_IMAGES, size: int = SIZE) -> Classes:
    """The first images of each class of "base", "val" or "novel", as uint8 (class, n_images, 3, size, size).

    Anywhere below `folder` is a folder for each WordNet id, or one folder of images whose names begin with theirs, as
    in the usual CSV lists. How the copy divides its files into train/ and val/ does not matter.
    """
    files = _files_by_class(Path(folder))
    examples = torch.empty(len(CLASSES[split]), n_images, 3, size, size, dtype=torch.uint8)
    for name in CLASSES[split]:
        if len(files[name]) < n_images:
            raise ValueError(f"{folder} holds {len(files[name])} images of {name}, and {n_images} are needed.")
        if len(files[name]) > N_IMAGES:
            raise ValueError(
                f"{folder} holds {len(files[name]):,} images of {name}, and mini-ImageNet has {N_IMAGES}. "
                "Give a folder with one copy of it."
            )
    for row, name in enumerate(CLASSES[split]):
        examples[row] = torch.stack([user_images.read_photo(path, size) for path in files[name][:n_images]])
    return Classes(examples, tuple(CLASSES[split]), "mini-ImageNet")


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    """Each class's files, in the order of their names."""
    known = {name for names in CLASSES.values() for name in names}
    files = defaultdict(list)
    for path in sorted(user_images.find_images([folder]), key=lambda path: path.name):
        name = path.parent.name if path.parent.name in known else path.name[:_ID_LENGTH]
        files[name].append(path)
    return files
