"""A researcher's own backbone, inner update and photographs, in a copy of a MAML notebook."""

import re
from functools import partial

import nbformat
import numpy as np
import pytest
import torch
from in_process import Session, make_light
from PIL import Image

from fslkit import maml
from fslkit.apply import compare
from fslkit.apply.predict import predict_images
from fslkit.datasets import cifar_fs, photos
from fslkit.runs import notebooks, storage

STOCK = "return maml.build_model(recipe).using(query_loss)"
HALVED = """
class Halved(maml.MAML):
    def inner_update(self, weights, gradients, step):
        return super().inner_update(weights, {name: each / 2 for name, each in gradients.items()}, step)

def means("""
SMALL = dict(profile="smoke", n_way=2, n_shot=1, n_query=2, test_steps=[1], eval_steps=1)


@pytest.fixture(autouse=True)
def light(monkeypatch, tmp_path, tmp_path_factory):
    make_light(monkeypatch, tmp_path_factory.getbasetemp() / "cache")
    monkeypatch.chdir(tmp_path)


def claims(session):
    return session["run"]._record["claims"]


def weights(session):
    return storage.load_weights(session["run"].folder / "weights/model.pt")


def snippets():
    prose = "\n".join(cell.source for cell in nbformat.read(notebooks.find("maml_omniglot"), 4).cells)
    return re.findall(r"```python\n(.*?)```", prose.partition("With your own idea")[2], re.DOTALL)


def test_the_notebooks_own_steps_lead_from_an_idea_to_a_table(monkeypatch):
    monkeypatch.setattr(compare, "_plot", lambda *_: None)
    idea, loading = snippets()
    for seed in (0, 1):
        Session("maml_omniglot", **SMALL, seed=seed, out=f"baseline/{seed}").run()
        mine = Session("maml_omniglot", **SMALL, seed=seed, out=f"mine/{seed}")
        mine.edit("def means(", f"{idea}\n\ndef means(")
        mine.run()
    (row,) = claims(mine).values()
    assert (row["claim"], row["published"]) == ("maml.custom.2w1s@smoke", None)

    trained = mine["model"]
    exec(loading, mine.variables)
    assert mine["model"] is not trained and mine["model"].method is mine["query_loss"]
    torch.testing.assert_close(mine["model"].state_dict(), trained.state_dict())
    with pytest.raises(ValueError, match="holds no code"):
        maml.restore(*weights(mine))

    table = compare.compare_runs(["baseline", "mine"], "table.csv")
    assert table.setting.tolist() == ["maml_omniglot.ipynb", "maml_omniglot.ipynb (edit 1)"]
    assert table.title.tolist() == ["Accuracy at 2-way 1-shot"] * 2 and table.paired.tolist() == ["baseline", "2 seeds"]


def trained_with(body_of_build_model):
    session = Session("maml_omniglot", **SMALL)
    session.edit("def means(", HALVED)
    session.edit(STOCK, body_of_build_model)
    return session.run(last=session.find('save_table("metrics"'))


def test_a_subclass_is_used_or_refused():
    session = trained_with("return maml.build_model(recipe, method=Halved)")
    assert type(session["model"]).__name__ == "Halved" and list(claims(session)) == ["maml.custom.2w1s@smoke"]
    with pytest.raises(ValueError, match="trained as Halved"):
        maml.restore(*weights(session), maml.build_model)
    with pytest.raises(ValueError, match="Halved has its own `inner_update`, which query_loss never uses"):
        trained_with("return maml.build_model(recipe, method=Halved).using(query_loss)")


def test_a_model_that_the_recipe_would_build_wrongly_needs_its_code():
    session = trained_with("model = maml.build_model(recipe)\n    model.inductive = True\n    return model")
    with pytest.raises(ValueError, match="holds no code"):
        maml.restore(*weights(session))


@pytest.mark.parametrize(
    ("preset", "options", "message"),
    [
        ("best", dict(method=maml.MAML), "must subclass maml.ProtoMAML"),
        ("best", dict(body=(torch.nn.Flatten(), 784)), "n_shared=2 leaves none"),
    ],
)
def test_a_part_that_does_not_fit_the_recipe_is_refused(preset, options, message):
    with pytest.raises(ValueError, match=message):
        maml.build_model(maml.preset(preset), **options)


def write_classes(folder, names, n_images=4):
    """Classes that differ only in their blue channel, in images of several shapes."""
    noise = np.random.default_rng(0)
    for number, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for i in range(n_images):
            pixels = noise.integers(0, 8, (20 + i, 24, 3), dtype=np.uint8)
            pixels[..., 2] += 30 * number
            Image.fromarray(pixels).save(folder / name / f"{i}.png")
    return str(folder)


def test_photographs_train_in_colour_at_the_chosen_size(tmp_path):
    folder = write_classes(tmp_path / "photos", "abcdef")
    session = Session("maml_omniglot", **SMALL, dataset=folder, colour=True, size=16, preset="best").run()
    model, recipe = maml.restore(*weights(session))
    assert session["example"].support.shape == (1, 2, 3, 16, 16) and model.shared[0].weight.shape[1] == 3
    assert not (recipe.invert or recipe.centre or recipe.mirrors or recipe.rotations)
    assert session["results"]["mean"].min() == pytest.approx(100)

    table = predict_images(folder, [tmp_path / "photos/f"], weights=session["run"].folder / "weights/model.pt")
    assert table.label.tolist() == ["f"] * 4


def test_cifar_fs_is_a_dataset_by_name_and_keeps_its_division(monkeypatch):
    monkeypatch.setattr(cifar_fs, "load_cifar_fs", partial(cifar_fs.load_cifar_fs, n_images=4))
    session = Session("maml_omniglot", **SMALL, dataset="cifar-fs", size=28).run()
    assert session["images"].source == "CIFAR-FS" and session["splits"].test.examples.shape[2:] == (3, 28, 28)
    for split, part in zip(session["splits"], ("base", "val", "novel"), strict=True):
        assert [name.partition("/")[2] for name in split.names] == cifar_fs.CLASSES[part]


def test_mini_imagenet_by_name_says_where_to_put_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FSLKIT_DATA", str(tmp_path))
    with pytest.raises(ValueError, match="DIR/mini-imagenet"):
        Session("maml_omniglot", **SMALL, dataset="mini-imagenet").run()


def test_photographs_are_read_in_colour_by_default_and_the_queries_fit_the_smallest_class(tmp_path):
    noise = np.random.default_rng(0)
    for name in (f"photos/{letter}/{number}.png" for letter in "abcdef" for number in range(3)):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(noise.integers(0, 255, (8, 8, 3), dtype=np.uint8)).resize((64, 64)).save(tmp_path / name)
    session = Session("maml_omniglot", profile="smoke", n_way=2, n_shot=1, dataset="photos").method()
    assert session["example"].query.shape == (1, 4, 3, 32, 32) and session["run"].settings["n_query"] == 2


def test_the_folders_of_a_published_split_are_kept(tmp_path):
    write_classes(tmp_path, ["base/a", "base/b", "base/train", "Val/c", "Val/d", "novel/e", "novel/f"])
    splits = maml.prepare(photos.load_photos(tmp_path, 8), maml.Recipe(size=8, split="own", n_way=2))
    assert [[name.split("/")[1] for name in split.names] for split in splits] == [[*"ab", "train"], [*"cd"], [*"ef"]]
    assert splits.test.examples[1, :, 2].mean() == pytest.approx((30 * 6 + 3.5) / 255, abs=0.01)


@pytest.mark.parametrize(
    ("names", "size", "message"),
    [
        (["train/a", "train/b", "test/c", "test/d"], 8, "has no val/"),
        (["train/a", "train/b", "val/c", "val/d", "test/a", "test/e"], 8, "'a' is in more than one"),
        (["a", "b"], 20_000, "limit of 8 GB"),
    ],
)
def test_a_folder_that_would_mislead_or_not_fit_is_refused(names, size, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        photos.load_photos(write_classes(tmp_path, names), size)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (dict(colour=True, dataset="omniglot"), "needs your own images"),
        (dict(dataset="cifar-fs", colour=False), "holds photographs"),
        (dict(dataset="mini-imagenet", size=200), "Lower `size`"),
        (dict(size=64, colour=False), "set colour=True"),
        (dict(colour=True, centre=True), "are for drawings"),
        (dict(split="paper"), "not allowed with other images"),
        (dict(colour=True, size=8), "size=8 is too small"),
    ],
)
def test_settings_that_do_not_suit_the_images_are_refused(values, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Session("maml_omniglot", **SMALL | {"dataset": write_classes(tmp_path / "photos", "abcdef")} | values).run()
