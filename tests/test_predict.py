"""Users' own images: reading them, labelling them, and meta-training on them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from in_process import Session, make_light
from PIL import Image, ImageDraw, ImageOps

from fslkit import cli, maml
from fslkit.apply.predict import predict_images
from fslkit.datasets import backbones, features, omniglot, user_images

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

IMAGES = Path(__file__).parent / "images"
STROKES = {
    "=1+1": [(20, 20), (20, 80), (80, 80)],
    "zig zag $x^$": [(20, 20), (80, 20), (20, 80), (80, 80)],
    "三角": [(50, 20), (80, 80), (20, 80), (50, 20)],
    "seven": [(20, 20), (80, 20), (80, 80)],  # the first, upside down
}


def drawing(points, seed):
    image, jitter = Image.new("L", (100, 100), 255), np.random.default_rng(seed).uniform(-5, 5, (len(points), 2))
    ImageDraw.Draw(image).line((points + jitter).ravel().tolist(), fill=0, width=4)
    return image


@pytest.fixture
def support(tmp_path, no_data):
    for count, (name, points) in enumerate(STROKES.items(), 1):
        (tmp_path / "support" / name).mkdir(parents=True)
        for seed in range(count):
            drawing(points, seed).save(tmp_path / "support" / name / f"{seed}.png")
        for stray in (".DS_Store", "Thumbs.db", "._0.png", "../notes.txt"):
            (tmp_path / "support" / name / stray).write_text("no image")
    return tmp_path / "support"


def as_people_have_it(image):
    """File names, images and options for saving."""
    wide, upside_down = Image.new("L", (1500, 700), 255), Image.Exif()
    wide.paste(image, (1200, 30))
    upside_down[0x0112] = 3

    def on_nothing(shade):
        return Image.merge("RGBA", [Image.new("L", image.size, shade)] * 3 + [ImageOps.invert(image)])

    return [
        ("clean.png", image, {}),
        ("large photo.JPG", ImageOps.colorize(image, "navy", "wheat").resize((1200, 1200)), {}),
        ("small.PNG", image.resize((32, 32)), {}),
        ("cmyk.jpeg", image.convert("CMYK"), {}),
        ("palette.png", image.convert("RGB").quantize(4), {}),
        ("16 bit.png", Image.fromarray(np.asarray(image).astype(np.uint16) * 200 + 5000), {}),
        ("dark on nothing.png", on_nothing(0), {}),
        ("light on nothing.png", on_nothing(255), {}),
        ("exif.jpg", image.rotate(180), {"exif": upside_down}),
        ("мел.png", ImageOps.invert(image), {}),
        ("margins.png", wide, {}),
        ("clear edge.png", ImageOps.expand(image.convert("RGBA"), 9, (0, 0, 0, 0)), {}),
        ("10 bit.png", Image.fromarray(np.asarray(image).astype(np.uint16) * 4), {}),
        ("float.tif", Image.fromarray(np.asarray(image, np.float32) / 255), {}),
        ("scan.pgm", image, {}),
    ]


def test_images_as_people_have_them_get_the_right_label_alone_or_together(support, tmp_path):
    for name, points in STROKES.items():
        (tmp_path / "new" / name).mkdir(parents=True)
        for file, image, options in as_people_have_it(drawing(points, 9)):
            image.save(tmp_path / "new" / name / file, **options)
    shutil.copy(IMAGES / "seven.heic", tmp_path / "new/seven/phone.HEIC")
    table = predict_images(support, tmp_path / "new")
    assert len(table) == 61 and table.label.tolist() == [file.split("/")[-2] for file in table.file]
    alone = predict_images(support, table.file[5])
    assert alone.label[0] == table.label[5] and alone.probability[0] == pytest.approx(table.probability[5], abs=2e-4)


def test_the_command_keeps_names_as_text_and_passes_over_its_own_sheet(support, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(support / "=1+1", tmp_path / "here"))
    shutil.move("0.png", "@home.png")
    for out in ("earlier.csv", "labels.csv"):
        assert cli.main(["predict", "--support", str(support), "--out", out, "."]) == 0
    table = pd.read_csv("labels.csv")
    assert list(table) == ["file", "label", "probability"] and table.iloc[:, :2].values.tolist() == [
        ["'@home.png", "'=1+1"]
    ]
    assert Image.open("labels.sheet.png").height > 400


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: shutil.rmtree(folder), "support is not a folder"),
        (lambda folder: (folder / "seven/3.png").unlink(), "3.png does not exist"),
        (lambda folder: [shutil.rmtree(folder / name) for name in list(STROKES)[:3]], "support holds only one class"),
        (lambda folder: (folder / "empty").mkdir(), "empty holds no images"),
        (lambda folder: (folder / "seven/1.png").write_bytes(b"\x89PNG\r\n\x1a\n"), "1.png is damaged"),
        (lambda folder: Image.new("1", (12_000, 12_000)).save(folder / "seven/1.png"), "1.png has more than the limit"),
        (lambda folder: Image.new("L", (9, 9)).save(folder / "seven/1.png"), "1.png is blank"),
        (lambda folder: (folder / "seven/9.png").symlink_to("gone.png"), "9.png"),
        (lambda folder: (folder / "seven/1.png").rename(folder / "seven/caf\udce9.png"), "is not UTF-8"),
    ],
)
def test_each_fault_has_its_own_message(spoil, message, support, tmp_path, capsys):
    spoil(support)
    out = tmp_path / "labels.csv"
    assert cli.main(["predict", "--support", str(support), "--out", str(out), str(support / "seven/3.png")]) == 2
    assert message in capsys.readouterr().err and not out.exists()


def test_a_backbone_labels_photographs_and_its_features_follow_their_content(support, monkeypatch):
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten())
    monkeypatch.setattr(backbones, "_pretrained", lambda name, config: network)
    drawing(STROKES["三角"], 9).save(support.parent / "new.jpg")
    assert predict_images(support, support.parent / "new.jpg", backbone="resnet18").label.tolist() == ["三角"]
    with pytest.raises(ValueError, match="no pretrained model 'resnet19'"):
        predict_images(support, support, backbone="resnet19")

    before = features.from_folder(support, backbones.from_timm(size=32), n_needed=1)
    drawing(STROKES["seven"], 9).save(support / before.test.names[0] / "0.png")
    after = features.from_folder(support, backbones.from_timm(size=32), n_needed=1)
    assert (before.test.examples != after.test.examples).flatten(1).any(1).tolist() == [True, False]


def test_too_small_a_folder_gets_the_count_found_and_the_count_needed(support):
    with pytest.raises(ValueError, match=r"Found 1 images in .*=1\+1, .* need 6"):
        omniglot.load_characters(str(support), n_needed=6)
    with pytest.raises(ValueError, match="Found 4 classes .* needs 15"):
        maml.prepare(user_images.load_drawings(support, 1), maml.preset(split="own"))


@pytest.mark.filterwarnings("ignore:The images to label are the examples")
def test_a_model_meta_trained_on_a_folder_can_be_scored_and_used(support, tmp_path, monkeypatch):
    make_light(monkeypatch, tmp_path / "cache")
    for index, points in enumerate(np.random.default_rng(0).uniform(15, 85, (7, 4, 2))):
        (tmp_path / f"mine/{index}").mkdir(parents=True)
        for seed in range(3 + index):
            drawing(points, seed).save(tmp_path / f"mine/{index}/{seed}.png")
    common = dict(profile="smoke", out=str(tmp_path / "out"))
    Session("maml_omniglot", dataset=str(tmp_path / "mine"), preset="alphabets", n_way=2, **common).run()
    scoring = Session("maml_results", source=str(tmp_path / "out"), **common).run()
    (row,) = scoring["run"].claims_table().itertuples()
    assert (row.data, row.verdict) == ("the drawings in mine", "not comparable") and np.isnan(row.published)
    table = predict_images(support, support / "seven", weights=tmp_path / "out/maml_omniglot/weights/model.pt")
    assert set(table.label) == {"seven"}


def test_links_are_followed_once_and_a_shells_strays_are_passed_over(support, tmp_path):
    (tmp_path / "new").mkdir()
    (tmp_path / "new/linked").symlink_to(support / "seven")
    (tmp_path / "new/loop").symlink_to(tmp_path / "new")
    assert user_images.find_images([tmp_path / "new"]) == [tmp_path / f"new/linked/{n}.png" for n in range(4)]
    assert user_images.find_images(sorted(support.glob("seven/[!.]*"))) == sorted(support.glob("seven/?.png"))
