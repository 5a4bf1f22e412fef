"""Read files of labelled features: the Firth authors' three formats, .npz and CSV. None of them can run code."""

import pickle
import re
import zipfile
import zlib
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from fslkit import _files
from fslkit.datasets import tables
from fslkit.datasets.tables.features import Features, has_units, identifier
from fslkit.datasets.tables.messages import TableError, shown
from fslkit.datasets.tables.report import describe

MAX_BYTES = 8 * 10**9  # a CSV file takes far more memory than its size, and has the limit of every table
SPLIT = r"(?<![a-z])(base|val|novel)(?![a-z])"
LAYOUTS = {
    ".pth": "a tuple of two tensors: features (row, feature) and labels (row,)",
    ".hdf5": "the datasets all_feats, all_labels and count",
    ".pkl": "a dict from each label to a list of NumPy vectors",
    ".plk": "a dict from each label to a list of NumPy vectors",
    ".npz": "the arrays features (row, feature) and labels (row,), of numbers or text",
    ".csv": "a column named label, and a column for each feature",
}

_DATASET_NAMES = {"mini": "mini-ImageNet", "cifar": "CIFAR-FS", "tiered": "tiered-ImageNet", "cub": "CUB"}
_MAX_LISTED = 20  # file names in one message


def find_splits(path: Path | str) -> dict[str, Path]:
    """The files of "novel" and, where they exist, "val" and "base". Their names differ only in that word.

    `path` is one of them, a folder that holds one such set, or a single file under any name, which counts as "novel".
    """
    path = Path(path).expanduser()
    if path.is_dir():
        path = _only_set_in(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if not re.search(SPLIT, path.name):
        return {"novel": path}

    names = {split: re.sub(SPLIT, split, path.name) for split in ("novel", "val", "base")}
    # A cross-domain set, such as mini2CUB, has the base classes of its source domain, mini2mini.
    names["base"] = re.sub(r"^(mini|tiered)2[A-Za-z]+", r"\g<1>2\1", names["base"])
    found = {split: path.with_name(name) for split, name in names.items() if path.with_name(name).exists()}
    return found if "novel" in found else {"novel": path}


def _only_set_in(folder: Path) -> Path:
    """The folder's one "novel" file, or else its one file of features."""
    files = [each for each in sorted(folder.rglob("[!.]*")) if each.suffix.lower() in LAYOUTS]
    novel_files = [each for each in files if "novel" in re.findall(SPLIT, each.stem)]
    candidates = novel_files or files
    if len(candidates) != 1:
        names = [str(each.relative_to(folder)) for each in candidates[:_MAX_LISTED]]
        listed = ", ".join(names) or f"no {'/'.join(LAYOUTS)} file"
        raise ValueError(f"{folder} must hold one set of features, but holds {listed}. Give the path of one file.")
    return candidates[0]


def origin(path: Path) -> tuple[str, str] | None:
    """The data set and backbone of a file that is named as the authors name theirs."""
    tail = "/".join(path.resolve().parts[-3:]).lower()
    if match := re.search(r"/(mini|cifar|tiered)(?:imagenet|fs)_novel_(\w+)\.pth$", tail):
        dataset, backbone = match.groups()
        return _DATASET_NAMES[dataset], backbone
    if match := re.fullmatch(r"(mini|cifar|tiered)(?:imagenet)?/wideresnet28_10_s2m2_r/novel\.hdf5", tail):
        return _DATASET_NAMES[match[1]], "S2M2-R"
    if match := re.search(r"/(mini|tiered)2(mini|tiered|cub)_novel\.pkl$", tail):
        source, target = (_DATASET_NAMES[domain] for domain in match.groups())
        return source if source == target else f"{source} to {target}", "S2M2-R"
    return None


def read_features(path: Path | str) -> dict[str, Tensor]:
    """Each class's float32 features (row, feature), by its label, sorted."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix not in LAYOUTS:
        raise ValueError(f"{path} is not a file of features. Its name must end in one of {', '.join(LAYOUTS)}.")
    if suffix == ".csv" and path.stat().st_size > tables.MAX_BYTES:
        raise ValueError(
            f"{path} is larger than the limit of {tables.MAX_BYTES // 10**6} MB for CSV. The other formats may have "
            f"{MAX_BYTES // 10**9} GB: save it with numpy.savez('novel.npz', features=features, labels=labels)."
        )
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES // 10**9} GB. Keep fewer rows of each class.")
    rows, labels = _csv(path) if suffix == ".csv" else _binary(path, suffix)

    if labels.shape != (len(rows),):
        raise ValueError(f"{path} has {len(rows):,} rows of features, but labels of shape {labels.shape}.")
    if labels.dtype.kind not in "biufSU":  # NumPy's codes for booleans, numbers, bytes and text
        raise ValueError(f"{path} has labels that are neither numbers nor text.")
    if labels.dtype.kind == "S":  # bytes
        labels = np.char.decode(labels, "utf-8", "replace")

    sizes = sorted({row.size for row in rows})
    if len(sizes) > 1:
        raise ValueError(f"{path} has ragged rows, of {sizes[0]} to {sizes[-1]} features. All must be equally long.")
    names, codes = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        held = "one class" if len(names) else "no rows"
        raise ValueError(f"{path} holds {held}, and two or more classes are needed.")

    features = torch.from_numpy(np.array(rows, dtype=np.float32).reshape(len(rows), -1))
    nan_label = labels != labels  # np.isnan would refuse text
    bad = ~features.isfinite().all(1).numpy() | nan_label
    if bad.any():
        raise ValueError(f"{path} has an empty, NaN or infinite value in row {bad.argmax()} (counting from 0).")
    return {str(name): features[torch.from_numpy(codes == code)] for code, name in enumerate(names)}


def _binary(path: Path, suffix: str) -> tuple[Any, np.ndarray]:
    """The rows and labels of a file in any layout but CSV."""
    with path.open("rb") as file:
        try:
            if suffix == ".pth":
                features, labels = torch.load(file, map_location="cpu", weights_only=True)
                return np.atleast_1d(features.detach().float().numpy()), labels.numpy()
            if suffix == ".hdf5":
                with h5py.File(file, "r") as content:
                    count = int(np.ravel(content["count"])[0])  # the rows after that are padding, with label 0
                    return content["all_feats"][:count].astype(np.float32), content["all_labels"][:count]
            if suffix == ".npz":
                with np.load(file, allow_pickle=False) as content:
                    return np.atleast_1d(content["features"]).astype(np.float32), content["labels"]
            rows_by_label = _ArraysOnly(file).load()
            pairs = [(np.asarray(row, np.float32), label) for label, rows in rows_by_label.items() for row in rows]
            return [row for row, _ in pairs], np.array([label for _, label in pairs])
        except (*_files.UNREADABLE, ValueError, TypeError, AttributeError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{path} is damaged, or holds other things than {LAYOUTS[suffix]}. Look for ragged rows, and for "
                "labels that are objects: an array needs .astype(str), and a dict's keys must be plain int or str."
            ) from error


def _csv(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The rows and labels of a table. It prints what it left out."""
    try:
        table = tables.read_table(path, "label", lower=True)
        columns, left_out = _feature_columns(table)
        rows = table.numbers(columns)
    except TableError as error:
        raise ValueError(error.message) from None  # without its advice on flags, which a notebook does not have
    labels = table.labels("label")
    if labels.isna().any():
        raise ValueError(f"{path} has no label in row {labels.isna().argmax()} (counting from 0).")
    for name in rows.columns[rows.isna().any()][:1]:
        row = rows[name].isna().argmax()
        raise ValueError(f"{path} has an empty or NaN cell in column {name!r}, row {row} (counting from 0).")
    print(describe(table, "label", Features(columns, [], left_out)))
    return rows.to_numpy(np.float32), labels.to_numpy(str)


def _feature_columns(table: tables.Table) -> tuple[list[str], dict[str, str]]:
    """Every column of numbers that is not an identifier, and the reason for leaving out each of the others.

    A constant column stays, since the base, validation and novel files must all have the same features.
    """
    left_out = dict.fromkeys(table.unnamed, "no name")
    names = [name for name in table.cells if name != table.name("label")]
    for name in names:
        kind = table.kind(name)
        if kind == "empty" and name not in table.blank:
            raise ValueError(f"{table.path}: column {name!r} is NaN in every row. Fill it or remove it.")
        if kind == "text" and has_units(table, name):
            raise ValueError(
                f"{table.path}: column {name!r} holds numbers with a unit, such as "
                f"{shown(table.column(name).dropna().iloc[0])}. Move the unit into the header, or remove the column."
            )
        if reason := identifier(table, name) if kind == "numbers" else kind:
            left_out[name] = reason
    columns = [name for name in names if name not in left_out]
    if not columns:
        raise ValueError(
            f"{table.path} has no column of numbers beside 'label', other than row numbers or identifiers."
        )
    return columns, left_out


def _numeric(code: str, *_: Any) -> np.dtype:
    """Stands in for `np.dtype` in a pickle, and allows only floats and integers."""
    if np.dtype(code).kind not in "fiu":
        raise pickle.UnpicklingError(f"An array of type {code} is not allowed.")
    return np.dtype(code, copy=True)


class _ArraysOnly(pickle.Unpickler):
    """Builds containers and numeric arrays. NumPy's own constructors are replaced, as they can also make objects."""

    ALLOWED = {
        "collections.defaultdict": defaultdict,
        "collections.OrderedDict": OrderedDict,
        "builtins.list": list,
        "__builtin__.list": list,
        "_codecs.encode": lambda text, _: text.encode("latin1"),  # how the oldest protocols hold bytes
        "numpy.ndarray": None,
        "numpy.dtype": _numeric,
        "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
        "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
        "numpy.core.numeric._frombuffer": lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(
            shape, order=order
        ),
    }

    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module}.{name}".replace("numpy._core", "numpy.core")
        if wanted not in self.ALLOWED:
            raise pickle.UnpicklingError(f"{wanted} is not allowed.")
        return self.ALLOWED[wanted]
