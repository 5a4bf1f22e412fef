"""Answers that one can trust: unequal classes, probabilities, rejection, the summary, and the saved classifier."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from test_predict import IMAGES, STROKES, drawing

from fslkit import _files, cli
from fslkit.apply.predict import ImageClassifier, discriminant, held_out, predict_images
from fslkit.datasets import backbones, shipped_features, sources

SETTINGS = discriminant.Settings(power=0.7, ridge=0.1, temperature=11.0)
STAR = [(50, 10), (70, 90), (10, 35), (90, 35), (30, 90), (50, 10)]
RELEASED = Path(__file__).parent / "release/24d870b/classifier"
NAMES = list(STROKES)[1:]


@pytest.fixture(scope="module")
def features():
    return shipped_features.load(backbones.DEFAULT).validation().examples


def episodes(features, counts, n_episodes):
    """Support, labels, 20 queries of each class, and the other classes' images."""
    labels = torch.arange(5).repeat_interleave(torch.tensor(counts))
    for _ in range(n_episodes):
        shuffled = features[torch.randperm(16)][:, torch.randperm(100)]
        support = torch.cat([each[:count] for each, count in zip(shuffled, counts, strict=False)])
        yield support, labels, shuffled[:5, 80:].flatten(0, 1), shuffled[5:, :10].flatten(0, 1)


def accuracy(scores):
    return (scores.argmax(1) == torch.arange(5).repeat_interleave(20)).float().mean().item()


@pytest.mark.parametrize("n_features", [6, 40])
def test_the_whitening_is_the_inverse_root_of_the_shrunk_scatter(n_features):
    x, labels = torch.randn(20, n_features).double(), torch.arange(20) % 3
    fitted = discriminant.fit(x, labels, SETTINGS._replace(power=1.0))
    x = F.normalize(x)
    residuals = x - torch.stack([x[labels == label].mean(0) for label in labels])
    scatter = residuals.T @ residuals
    kernel = x @ torch.linalg.inv(torch.eye(n_features) + scatter / (1.5 * scatter.trace() / 17)) @ x.T
    lengths = kernel.diag().sqrt()
    torch.testing.assert_close(fitted.embed(x) @ fitted.embed(x).T, kernel / lengths / lengths[:, None])


def test_thirty_examples_of_one_class_do_no_harm(features):
    gains = []
    for support, labels, query, _ in episodes(features, [30, 1, 1, 1, 1], 40):
        many, one = (discriminant.fit(support[first:], labels[first:], SETTINGS) for first in (0, 29))
        gains.append(accuracy(many.scores(many.embed(query))) - accuracy(one.scores(one.embed(query))))
    assert np.mean(gains) > 0


@pytest.mark.parametrize(("n_shot", "n_episodes"), [(1, 100), (4, 15)])
def test_the_mean_probability_is_near_the_accuracy(features, n_shot, n_episodes):
    gaps = []
    for support, labels, query, _ in episodes(features, [n_shot] * 5, n_episodes):
        probabilities, _ = held_out.fit(support, labels, SETTINGS).predict(query)
        gaps.append(probabilities.amax(1).mean().item() - accuracy(probabilities))
    assert abs(np.mean(gaps)) < 0.05


def test_classes_that_cannot_be_told_apart_get_low_probabilities(features):
    labels = torch.arange(60) % 2
    probabilities, _ = held_out.fit(features[0, :60], labels, SETTINGS).predict(features[0, 60:])
    assert probabilities.amax(1).mean() < 0.65


@pytest.mark.parametrize("counts", [[10] * 5, [30, 1, 1, 1, 1]])
def test_rejection_spares_most_known_images(features, counts):
    shares = []
    for support, labels, *both in episodes(features, counts, 8):
        head = held_out.fit(support, labels, SETTINGS)
        shares.append([head.predict(each)[1].float().mean() for each in both])
    known, foreign = np.mean(shares, 0)
    assert known < 0.16 and foreign > 2 * known


def test_a_held_out_answer_is_that_of_a_fit_without_the_example(features):
    support, labels, _, _ = next(episodes(features, [3, 1, 2, 2, 2], 1))
    head = held_out.fit(support, labels, SETTINGS)
    assert head.rows.tolist() == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    others = discriminant.fit(support[:-1], labels[:-1], SETTINGS)
    expected = (head.temperature * others.scores(others.embed(support[-1:]))).softmax(1)
    torch.testing.assert_close(head.held_out[-1:], expected)


def test_many_examples_are_held_out_in_folds_that_leave_every_class():
    labels = torch.tensor([0] * 250 + [1, 1, 2])
    head = held_out.fit(F.one_hot(labels, 8) + 0.05 * torch.randn(253, 8), labels, SETTINGS)
    assert torch.equal(head.held_out.argmax(1), labels[:-1])


def test_copies_of_one_image_give_finite_answers():
    labels = torch.tensor([0, 0, 1, 1])
    probabilities, _ = held_out.fit(F.one_hot(labels).float(), labels, SETTINGS).predict(torch.eye(2))
    assert probabilities.argmax(1).tolist() == [0, 1] and probabilities.isfinite().all()


@pytest.fixture
def here(tmp_path, monkeypatch, no_data):
    """Six examples of three classes, and in `new` one image of each and a star."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new").mkdir()
    for index, name in enumerate(NAMES):
        (tmp_path / "support" / name).mkdir(parents=True)
        for seed in range(6):
            drawing(STROKES[name], seed).save(f"support/{name}/{seed}.png")
        drawing(STROKES[name], 10).save(f"new/{index}.png")
    drawing(STAR, 0).save("new/star.png")
    return tmp_path


@pytest.fixture
def pooling_backbone(monkeypatch):
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten())
    monkeypatch.setattr(backbones, "_pretrained", lambda name, config: network)


def predict(arguments):
    return cli.main(["predict", *arguments.split()])


@pytest.mark.parametrize("network", ["", "--backbone resnet18"])
def test_a_saved_classifier_gives_the_same_answers_without_its_examples(here, network, pooling_backbone):
    assert predict(f"--support support {network} --reject --save kept --out first.csv new") == 0
    shutil.rmtree("support")
    shutil.rmtree("data", ignore_errors=True)
    assert predict("--model kept --reject --out second.csv new") == 0
    for suffix in (".csv", ".sheet.png"):
        assert (here / f"first{suffix}").read_bytes() == (here / f"second{suffix}").read_bytes()
    table = pd.read_csv("second.csv")
    assert table.label.fillna("").tolist() == [*NAMES, ""] and table.probability.notna().all()
    stored = torch.load("kept", weights_only=True)
    assert (stored["format"], stored["backbone"]) == (1, "resnet18.a1_in1k" if network else None)
    assert stored["preprocessing"]["input_size"] == ((3, 224, 224) if network else (1, 28, 28))


def test_pil_images_get_the_answers_of_their_files(here):
    examples = {name: [drawing(STROKES[name], seed) for seed in range(6)] for name in sorted(NAMES)}
    ImageClassifier.fit(examples).save("kept.pt")
    table = ImageClassifier.load("kept.pt").predict([drawing(STAR, 0), "new/1.png", Image.open("new/2.png")])
    assert table.file.tolist() == ["image 0", "new/1.png", "new/2.png"]
    expected = predict_images("support", ["new/star.png", "new/1.png", "new/2.png"])
    pd.testing.assert_frame_equal(table.iloc[:, 1:], expected.iloc[:, 1:])


def test_the_summary_names_a_misfiled_example(here, capsys):
    shutil.move("support/三角/5.png", "support/seven/stray.png")
    assert predict("--support support") == 0
    printed = capsys.readouterr().out
    assert "Leave-one-out accuracy: 94% (17 of 18" in printed and "Confused pairs: seven and 三角 (1)." in printed
    assert "stray.png is under seven, and looks like 三角" in printed


def test_damaged_images_are_all_listed_and_the_rest_are_labelled(here, capsys):
    (here / "new/cut.png").write_bytes((here / "new/0.png").read_bytes()[:80])
    (here / "new/link.png").symlink_to("gone.png")
    Image.new("L", (9, 9)).save("new/blank.png")
    (here / "new/raw.cr2").write_bytes(b"raw")
    assert predict("--support support --out labels.csv new") == 1
    said = capsys.readouterr().err
    assert all(part in said for part in ("cut.png is damaged", "link.png cannot be", "blank.png is blank", "raw.cr2"))
    table = pd.read_csv("labels.csv").set_index("file")
    assert table.label[:3].tolist() == NAMES and (here / "labels.sheet.png").exists()
    assert table.index[table.probability.isna()].tolist() == ["new/blank.png", "new/cut.png", "new/link.png"]


def make_photographs(folder):
    """Replace every image by blotches of colour."""
    for seed, path in enumerate(sorted(Path(folder).rglob("*.png"))):
        blotches = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
        Image.fromarray(blotches).resize((100, 100)).save(path)


def test_photographs_take_a_backbone_and_say_which_and_drawings_do_not(here, pooling_backbone, capsys):
    assert predict("--support support --save drawings.pt") == 0
    printed = capsys.readouterr()
    assert "backbone" not in printed.out and not printed.err and torch.load("drawings.pt")["backbone"] is None

    make_photographs(".")
    assert predict("--support support --out default.csv new") == 0
    printed = capsys.readouterr()
    assert "the backbone is facebook/dinov2-small" in printed.out and not printed.err
    expected = predict_images("support", "new", backbone="facebook/dinov2-small")
    pd.testing.assert_frame_equal(pd.read_csv("default.csv"), expected)

    with pytest.warns(UserWarning, match="4 of the 4 images look like photographs"):
        predict_images(None, "new", model="drawings.pt")


def test_offline_photographs_take_a_backbone_that_is_on_disk_or_are_refused(here, monkeypatch, capsys):
    on_disk = []

    def pretrained(name, config):
        if name not in on_disk:
            raise sources.NoNetwork
        return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten())

    monkeypatch.setattr(backbones, "_pretrained", pretrained)
    make_photographs("support")
    assert predict("--support support --out labels.csv --save kept.pt new") == 2
    assert "need a backbone" in capsys.readouterr().err
    assert sorted(path.name for path in here.iterdir()) == ["new", "support"]

    on_disk.append("resnet18.a1_in1k")
    assert predict("--support support") == 0 and "the backbone is resnet18.a1_in1k" in capsys.readouterr().out


def test_the_cpu_can_be_chosen_where_there_is_a_gpu(here, pooling_backbone, monkeypatch):
    devices, extract = [], backbones.extract
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(backbones, "extract", lambda *given: devices.append(given[2].type) or extract(*given[:2]))
    assert predict("--support support --backbone resnet18 --device cpu --save kept.pt") == 0
    ImageClassifier.load("kept.pt", device="cpu").predict("new")
    ImageClassifier.load("kept.pt").predict("new")
    assert devices == ["cpu", "cpu", "mps"]


@pytest.mark.parametrize("name", ["labels.csv", "labels.sheet.png", "kept.pt"])
def test_a_file_of_the_users_is_refused_before_any_work(name, here, monkeypatch, capsys):
    monkeypatch.setattr(ImageClassifier, "_fit", lambda *_: pytest.fail("the work began"))
    (here / name).write_text("mine")
    assert predict("--support support --out labels.csv --save kept.pt new") == 2
    assert f"{name} is in the way" in capsys.readouterr().err and (here / name).read_text() == "mine"
    assert len(list(here.iterdir())) == 3


def test_its_own_outputs_are_replaced_until_the_user_corrects_one(here):
    command = "--support support --out labels.csv --save kept.pt new"
    assert predict(f"{command}/0.png") == 0 and predict(command) == 0
    table = pd.read_csv("labels.csv")
    assert len(table) == 4
    table.assign(label="corrected").to_csv("labels.csv", index=False)
    assert predict(command) == 2 and set(pd.read_csv("labels.csv").label) == {"corrected"}


def test_no_output_holds_an_absolute_path(here, capsys):
    shutil.move("support/三角/5.png", "support/seven/stray.png")
    options = ["--support", here / "support", "--out", here / "labels.csv", "--save", here / "kept.pt"]
    assert cli.main(["predict", *map(str, options), str(here / "new/0.png"), "new/1.png"]) == 0
    printed = capsys.readouterr().out
    assert "\n  seven/stray.png is under seven" in printed and re.search("table start from .*new\n", printed)
    assert pd.read_csv("labels.csv").file.tolist() == ["0.png", "1.png"]
    assert here.name.encode() not in (here / "kept.pt").read_bytes()


def test_examples_from_far_apart_do_not_give_away_the_home_folder(here, monkeypatch):
    monkeypatch.setenv("HOME", str(here / "support"))
    examples = {"near": here / "support/seven/0.png", "far": here / "new/0.png", "drawn": drawing(STAR, 0)}
    ImageClassifier.fit(examples).save("kept.pt")
    near, far, drawn = torch.load("kept.pt")["examples"]["files"]
    assert (near, drawn) == ("~/seven/0.png", "image 0") and not Path(far).is_absolute()


@pytest.mark.filterwarnings("ignore:--reject")
def test_a_classifier_of_the_last_release_opens_whole_and_labels_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASED)
    classifier = ImageClassifier.load("shapes.pt")
    pd.testing.assert_frame_equal(classifier.predict("new", reject=True), pd.read_csv("labels.csv"), atol=2e-4, rtol=0)

    classifier.save(tmp_path / "again.pt")
    old, new = torch.load("shapes.pt"), torch.load(tmp_path / "again.pt")
    names = ["box/0.png", "box/1.png", "ring/0.png", "ring/1.png"]
    assert old["examples"].pop("files") == [f"/tmp/examples/shapes/{name}" for name in names]
    assert new["examples"].pop("files") == names == classifier.held_out().file.tolist()
    assert old["maml"].pop("about") == new["maml"].pop("about")
    for plain in ("format", "classes", "backbone", "preprocessing"):
        assert old.pop(plain) == new.pop(plain)
    torch.testing.assert_close(new, old, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:--reject")
def test_a_fresh_fit_labels_as_the_last_release_did_and_reads_a_long_editing_history(monkeypatch):
    monkeypatch.chdir(RELEASED)
    classifier = ImageClassifier.fit("shapes")
    pd.testing.assert_frame_equal(classifier.predict("new", reject=True), pd.read_csv("labels.csv"), atol=2e-4, rtol=0)
    assert classifier.predict(IMAGES / "big_metadata.png").label.tolist() == ["ring"]


class RunsCode:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out o.csv new", "Give either --support"),
        ("--support support --model kept --out o.csv new", "Give either --support"),
        ("--model kept --backbone resnet18 --out o.csv new", "holds its own network"),
        ("--support support new", "Give --out"),
        ("--support support --out o.csv", "no images to label"),
        ("--support support --out o.csv --save o.csv new", "would both write"),
        ("--support support --out o.csv --save new/0.png new/1.png", "0.png is in the way"),
        ("--support support --out o.csv --device tpu new", "tpu"),
        ("--support singles --out o.csv --reject new", "more than one example"),
        ("--support support --weights kept --out o.csv new", "Give it as --model"),
        ("--model weights.pt --out o.csv new", "is not a classifier"),
        ("--model new/0.png --out o.csv new", "is damaged"),
        ("--model kept --out o.csv new", "is damaged"),
        ("--model later --out o.csv new", "Upgrade fslkit"),
        ("--model code --out o.csv new", "more than tensors and plain data"),
    ],
)
def test_a_wrong_command_is_refused_before_any_work(here, arguments, message, capsys):
    shutil.copytree("support", "singles", ignore=shutil.ignore_patterns("[1-9].png"))
    shutil.copy(_files.WEIGHTS / "maml/alphabets.pt", "weights.pt")
    for name, more in {"kept": {}, "later": {"format": 99}, "code": {"head": RunsCode()}}.items():
        torch.save({"format": 1, "classes": ["a", "b"]} | more, name)
    assert predict(arguments) == 2 and message in capsys.readouterr().err
    assert not (here / "o.csv").exists() and not (here / "ran").exists()


def drawn(n_examples):
    return {name: [drawing(STROKES[name], seed) for seed in range(n_examples)] for name in NAMES}


def test_saving_from_python_replaces_only_a_classifier(tmp_path):
    classifier = ImageClassifier.fit(drawn(1))
    drawing(STAR, 0).save(tmp_path / "photo.png")
    before = (tmp_path / "photo.png").read_bytes()
    with pytest.raises(FileExistsError, match="is in the way"):
        classifier.save(tmp_path / "photo.png")
    assert (tmp_path / "photo.png").read_bytes() == before
    for _ in range(2):
        classifier.save(tmp_path / "mine.pt")


def test_a_misfiled_image_does_not_stand_for_its_class():
    examples = drawn(5)
    examples[NAMES[0]].insert(0, drawing(STROKES[NAMES[1]], 9))
    assert ImageClassifier.fit(examples)._shown_examples() == [1, 6, 11]


def test_unsorted_images_among_the_classes_draw_a_warning(tmp_path):
    for name, points in {"star": STAR, "unsorted": STROKES["seven"]}.items():
        (tmp_path / name).mkdir()
        drawing(points, 0).save(tmp_path / name / "0.png")
    with pytest.warns(UserWarning, match="examples of a class 'unsorted'"):
        predict_images(tmp_path, tmp_path / "unsorted")
