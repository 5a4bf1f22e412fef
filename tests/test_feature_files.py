"""Files that are written here to the layouts that the Firth authors' code writes."""

import os
import pickle
from collections import defaultdict

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from fslkit import firth
from fslkit.datasets import backbones, cifar_fs, feature_files, features, shipped_features, tables
from fslkit.runs import storage

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.permutation(np.repeat([0, 7, 80, 81], 6))
ROWS = RANDOM.random((24, 5)).astype(np.float32)
ROWS[-1] = 0  # a real row, which a reader that strips zeros would take for padding


def write(path, rows=ROWS, labels=LABELS, padding=0, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".pth":
        torch.save((torch.tensor(rows), torch.tensor(labels)), path)
    elif path.suffix == ".hdf5":
        with h5py.File(path, "w") as file:
            file["all_feats"], file["all_labels"] = np.pad(rows, ((0, padding), (0, 0))), np.pad(labels, (0, padding))
            file["count"] = [len(rows)]
    elif path.suffix == ".npz":
        np.savez(path, features=rows, labels=labels)
    elif path.suffix == ".csv":
        pd.DataFrame(rows).add_prefix("f").assign(label=labels).to_csv(path, index=False)
    else:
        classes = defaultdict(list)
        for row, label in zip(rows, labels, strict=True):
            classes[int(label)].append(row)
        content = pickle.dumps(classes, protocol)
        path.write_bytes(content.replace(b"numpy._core", b"numpy.core") if protocol == 3 else content)  # as NumPy 1
    return path


@pytest.mark.parametrize(
    ("suffix", "options"),
    [(suffix, {}) for suffix in feature_files.LAYOUTS]
    + [(".hdf5", {"padding": 2}), *((".pkl", {"protocol": number}) for number in (0, 2, 3, 5))],
)
def test_every_format_gives_the_same_classes(suffix, options, tmp_path):
    found = feature_files.read_features(write(tmp_path / f"novel{suffix}", **options))
    assert list(found) == ["0", "7", "80", "81"]
    for name, rows in found.items():
        np.testing.assert_array_equal(rows, ROWS[int(name) == LABELS])


@pytest.mark.parametrize("suffix", feature_files.LAYOUTS)
def test_bad_content_is_refused_with_the_file_and_the_cause(suffix, tmp_path):
    path = tmp_path / f"mine{suffix}"
    for rows, labels, cause in [
        (np.where(ROWS > 0.9, np.nan, ROWS), LABELS, "NaN"),
        (ROWS, 0 * LABELS, "one class"),
        (ROWS[:20], LABELS[:20], "too few examples"),
    ]:
        with pytest.raises(ValueError, match=f"mine{suffix}.*{cause}"):
            features.from_files(write(path, rows, labels), n_needed=6)
    path.write_bytes(path.read_bytes()[:9])
    with pytest.raises(ValueError, match=f"mine{suffix}"):
        features.from_files(path)


def test_ragged_rows_are_named(tmp_path):
    with pytest.raises(ValueError, match="a.pkl has ragged rows, of 3 to 5"):
        feature_files.read_features(write(tmp_path / "a.pkl", [*ROWS[:-1], ROWS[0, :3]]))


@pytest.mark.parametrize("suffix", [".pth", ".pkl", ".npz"])
def test_no_file_runs_code(suffix, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path, objects = tmp_path / f"a{suffix}", np.array([MakesAFolder()], dtype=object)
    if suffix == ".npz":
        np.savez(path, features=objects, labels=objects)
    elif suffix == ".pth":
        torch.save((MakesAFolder(), 0), path)
    else:
        path.write_bytes(pickle.dumps({0: [MakesAFolder()]}))
    with pytest.raises(ValueError, match="holds other things"):
        feature_files.read_features(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("pattern", "origin"),
    [
        ("cifarfs_{}_resnet101.pth", ("CIFAR-FS", "resnet101")),
        ("miniImagenet/WideResNet28_10_S2M2_R/{}.hdf5", ("mini-ImageNet", "S2M2-R")),
        ("WideResNet28_10_S2M2_R/tiered2tiered_{}.pkl", ("tiered-ImageNet", "S2M2-R")),
        ("{}_features.plk", None),
    ],
)
def test_a_folder_gives_its_splits_and_their_origin(pattern, origin, tmp_path):
    for shift, split in enumerate(["base", "val", "novel"]):
        write(tmp_path / pattern.format(split), labels=LABELS + 100 * shift)
    found = features.from_files(tmp_path)
    assert (found.validation().names[0], found.test.names[0], len(found.base()), found.origin) == (
        "100",
        "200",
        4,
        origin,
    )


def test_a_capital_in_the_header_and_either_form_of_an_accent_change_nothing(tmp_path):
    (tmp_path / "f.csv").write_text("Label,X\ncaf\u00e9,1\ncafe\u0301,2\nTea,3\n", encoding="utf-8")
    found = feature_files.read_features(tmp_path / "f.csv")
    assert {name: rows.tolist() for name, rows in found.items()} == {"Tea": [[3]], "caf\u00e9": [[1], [2]]}


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_column_without_finite_values_is_named(value, tmp_path):
    (tmp_path / "f.csv").write_text(f"label,a,b\nx,1,{value}\ny,3,{value}\n")
    with pytest.raises(ValueError, match="column 'b'"):
        feature_files.read_features(tmp_path / "f.csv")


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("Unnamed: 0", 3 * np.arange(24), "row numbers"),
        ("", np.arange(24), "no name"),
        ("n", np.arange(24) + 1, "row numbers"),
        ("image_id", 7 * np.arange(24), "an identifier"),
        ("file", [f"{number}.jpg" for number in range(24)], "text"),
        ("notes", "", "empty"),
    ],
)
def test_a_column_that_is_no_feature_is_left_out_and_named(name, cells, reason, tmp_path, capsys):
    table = pd.DataFrame(ROWS).assign(dead=0.0, label=LABELS)
    table.insert(0, name, cells)
    table.to_csv(tmp_path / "f.csv", index=False)
    found = feature_files.read_features(tmp_path / "f.csv")
    np.testing.assert_array_equal(found["7"], np.pad(ROWS[LABELS == 7], ((0, 0), (0, 1))))
    assert f"Left out: {name.lower() or 'column 1'} ({reason})." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"f0,f1,label\n1,0.11 mm,a\n2,-0.64 mm,b\n", "column 'f1' holds numbers with a unit"),
        (b"f0;label\n950;a\n1,349;b\n", "'1,349' in column 'f0', row 1 .* Save the numbers without thousands"),
        (b"f0,f1,label\n1,2,a\n3,,b\n", "column 'f1', row 1"),
        ("f0,label\n1,東京\n2,大阪\n".encode("cp932"), "save it as 'CSV UTF-8'"),
    ],
)
def test_a_message_gives_a_way_out_that_needs_no_flag(content, message, tmp_path):
    (tmp_path / "f.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message) as caught:
        feature_files.read_features(tmp_path / "f.csv")
    assert " --" not in str(caught.value)


def test_a_csv_file_has_its_own_limit_and_a_way_past_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="MB for CSV. The other formats may have 8 GB.*savez"):
        feature_files.read_features(write(tmp_path / "f.csv"))
    assert len(feature_files.read_features(write(tmp_path / "f.npz"))) == 4


def test_labels_may_be_bytes_but_not_objects(tmp_path):
    assert list(feature_files.read_features(write(tmp_path / "f.npz", ROWS[:2], [b"a", b"b"]))) == ["a", "b"]
    (tmp_path / "f.pkl").write_bytes(pickle.dumps({None: [ROWS[0]], 1: [ROWS[1]]}))
    with pytest.raises(ValueError, match="neither numbers nor text"):
        feature_files.read_features(tmp_path / "f.pkl")


def test_the_shipped_features_are_those_that_the_shipped_backbone_extracts(real):
    real("cifar-fs/novel.zip")
    state, about = storage.shipped_weights("firth/s2m2")
    model = firth.S2M2(**about["shape"])
    model.load_state_dict(state)
    images = cifar_fs.load_cifar_fs("novel", 2).examples.flatten(0, 1)
    extracted = backbones.extract(backbones.from_module("s2m2", model), images)
    shipped = shipped_features.load("s2m2", 2).test.examples.flatten(0, 1)
    torch.testing.assert_close(shipped, extracted, rtol=2e-3, atol=1e-3)
