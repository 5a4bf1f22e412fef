"""maml_rivals: each method on the page is what its name says, and all meet on equal terms."""

import itertools
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from in_process import Session, make_light
from PIL import Image
from sklearn.neighbors import NearestCentroid
from torch import nn

from fslkit import _files, cli
from fslkit.apply import compare
from fslkit.datasets import cifar_fs, photos
from fslkit.maml.networks import FourBlocks
from fslkit.runs import parameters, storage

METHODS = ["maml", "fomaml", "metasgd", "reptile", "anil", "protonet", "simpleshot"]
BRIEF = dict(profile="smoke", n_shot=[1], search_seconds=0)
EIGHTH = "MY_RIVALS = {}", 'MY_RIVALS = {"mine": Rival("Mine", lambda m, e: 2 * protonet(m, e), "scale", (0.1,))}'


@pytest.fixture(autouse=True)
def light(monkeypatch, tmp_path, tmp_path_factory):
    make_light(monkeypatch, tmp_path_factory.getbasetemp() / "cache")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def page():
    """The notebook as far as its training loop, with nothing trained yet."""
    session = Session("maml_rivals", out="run", **BRIEF)
    return session.run(last=session.find("class Model("))


def untrained(page, method):
    rival = page["RIVALS"][method]
    return page["Model"](rival, rival.candidates[1], page["data"]["omniglot"].train.examples.shape)


def an_episode(page, n_shot=2):
    return next(page["fixed_episodes"](page["data"]["omniglot"].test, n_shot, 1))


def in_double(episode):
    return episode._replace(support=episode.support.double(), query=episode.query.double())


def scored(*edits, **values):
    session = Session("maml_rivals", out="run", **BRIEF | values)
    for edit in edits:
        session.edit(*edit)
    return session.run(last=session.find('save_table("metrics"'))


def test_the_four_blocks_are_torchs_own_layers():
    network, images = FourBlocks(3, 32), torch.rand(6, 3, 32, 32)
    layers = []
    for block, n_in in enumerate((3, 64, 64, 64)):
        convolution = nn.Conv2d(n_in, 64, 3, padding=1, bias=False)
        convolution.weight = network.weights[f"filters{block}"]
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU()]
    twin = nn.Sequential(*layers, nn.Flatten())
    for is_training in (True, False):
        torch.testing.assert_close(network.train(is_training)(images), twin.train(is_training)(images) / 2)
    torch.testing.assert_close(network(images, n_support=4)[:4], twin.train()(images[:4]) / 2, atol=1e-4, rtol=1e-4)


def test_no_method_lets_one_query_inform_another(page):
    episode = an_episode(page)
    for method in METHODS:
        model = untrained(page, method).eval()
        together, alone = model(episode), model(episode._replace(query=episode.query[:1]))
        assert together.std() > 0
        torch.testing.assert_close(together[:1], alone, atol=1e-4, rtol=1e-4, msg=method)


def test_maml_is_two_plain_steps_on_every_weight(page):
    model, episode = untrained(page, "maml").double(), in_double(an_episode(page))

    def logits(weights, images):
        return model.body(torch.cat([episode.support, images]), weights, 10)[10:] @ weights["head"].T

    weights = {**model.body.weights, "head": torch.zeros(5, 64).double()}
    gradient = torch.func.grad(lambda w: 5 * F.cross_entropy(logits(w, episode.support), episode.support_labels))
    for _ in range(2):
        weights = {name: weights[name] - model.inner_lr * each for name, each in gradient(weights).items()}
    torch.testing.assert_close(model(episode), logits(weights, episode.query))


@pytest.mark.parametrize(("method", "is_exact"), [("maml", True), ("metasgd", True), ("anil", True), ("fomaml", False)])
def test_a_meta_gradient_is_the_slope_of_the_query_loss_unless_it_is_first_order(page, method, is_exact):
    model, episode = untrained(page, method).double(), in_double(an_episode(page, n_shot=1))
    start, step = nn.utils.parameters_to_vector(each.contiguous() for each in model.parameters()).detach(), 1e-10

    def loss_at(vector):
        nn.utils.vector_to_parameters(vector, model.parameters())
        return F.cross_entropy(model(episode), episode.query_labels)

    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss_at(start), list(model.parameters()))])
    slope = (loss_at(start + step * gradient) - loss_at(start - step * gradient)) / (2 * step)
    assert (slope.item() == pytest.approx(gradient.square().sum().item(), rel=1e-3)) == is_exact


def test_reptile_moves_towards_weights_that_met_new_images_at_every_step(page, generator):
    model, adapt, calls = untrained(page, "reptile"), page["adapt"], []
    page.variables["adapt"] = lambda *arguments: calls.append((*arguments, adapt(*arguments))) or calls[-1][-1]
    page["reptile_loss"](model, page["data"]["omniglot"].train, generator).backward()
    ((_, episode, batches, adapted),) = calls
    assert sorted(row for rows in batches for row in range(40)[rows]) == list(range(40))
    assert all(episode.support_labels[rows].tolist() == list(range(10)) for rows in batches)
    for name, start in model.body.weights.items():
        assert start.grad.any()
        torch.testing.assert_close(start - start.grad, adapted[name])


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_", "ignore:invalid value")  # of features that are all 0
@pytest.mark.parametrize("method", ["protonet", "simpleshot"])
def test_the_nearest_mean_methods_agree_with_scikit_learn(page, method, generator):
    model, episode = untrained(page, method), an_episode(page)
    for _ in range(3):
        model.rival.loss(model, page["data"]["omniglot"].train, generator)  # which moves the running means
    support, query = (model.eval().body(images).detach() for images in (episode.support, episode.query))
    if method == "simpleshot":
        assert model.extra["mean"].any()
        support, query = (F.normalize(features - model.extra["mean"].detach()) for features in (support, query))
    expected = NearestCentroid().fit(support, episode.support_labels).predict(query)
    assert model(episode).argmax(1).tolist() == expected.tolist()


def test_a_method_whose_update_costs_twice_as_much_gets_half_as_many(monkeypatch):
    session = Session("maml_rivals", out="run", n_shot=[1], n_validation=2)
    session.run(last=session.find("class Model("))
    updates = []
    for seconds_an_update in (0.25, 0.5):
        monkeypatch.setattr(time, "process_time", itertools.count(step=seconds_an_update).__next__)
        arguments = session["RIVALS"]["simpleshot"], 4, session["data"]["omniglot"]
        _, (last,) = session["train"](f"at{seconds_an_update}", *arguments, seed=0, n_seconds=2, validate_at=[2])
        updates.append(last["updates"])
    assert updates == [8, 4]


def test_the_search_takes_the_best_candidate_on_the_validation_classes():
    session = scored(methods="simpleshot", search_seconds=1)
    ((kept,),) = session["yours"].values()
    tried = dict(kept.about["tried"])
    assert list(tried) == [32, 64, 128] and tried[kept.about["setting"]] == max(tried.values())
    assert kept.model.batch_size == kept.about["setting"]
    train, validation, test = ({name.split(" ")[-1] for name in each.names} for each in session["data"]["omniglot"])
    assert not train & validation and not (train | validation) & test


def test_an_eighth_method_is_one_function_and_leaves_the_shipped_rows_alone(monkeypatch):
    monkeypatch.setattr(compare, "_plot", lambda *_: None)
    session = scored(EIGHTH, methods="mine")
    results = session["results"].set_index("claim")
    assert list(results.index) == [*(f"rivals.omniglot.{m}.5w1s" for m in METHODS), "rivals.omniglot.mine.5w1s@smoke"]
    gap = results["mean"].iloc[-1] - results["mean"].iloc[0]
    assert results.difference.iloc[-1] == pytest.approx(gap, abs=1e-4)

    session["run"].finish()
    assert pd.read_csv("run/maml_rivals/samples.csv").draw.nunique() == 1
    assert cli.main(["compare", "run", "--out", "table.md"]) == 0
    table = Path("table.md").read_text(encoding="utf-8")
    assert "| ProtoNet " in table and "| Mine (yours, with your edit) " in table and "Omniglot, 5-way 1-shot" in table


def test_a_misspelt_method_is_refused_before_any_training(tmp_path):
    with pytest.raises(parameters.ParameterError, match="protonet"):
        scored(methods="maml,protonett")
    assert not list(tmp_path.glob("run/checkpoints/*"))


@pytest.mark.parametrize(("dataset", "message"), [("cifar10", "cifar-fs"), ("mini-imagenet", "Put your copy in")])
def test_a_data_set_that_is_not_there_says_what_to_do(dataset, message, tmp_path, monkeypatch):
    (tmp_path / "data/mini-imagenet").mkdir(parents=True)
    monkeypatch.setenv("FSLKIT_DATA", str(tmp_path / "data"))
    with pytest.raises((ValueError, OSError), match=message):
        scored(dataset=dataset)


def test_a_folder_of_photographs_trains_all_seven_and_only_an_eighth_is_an_edit(tmp_path, generator):
    for label, number in itertools.product(range(15), range(6)):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        pixels = torch.randint(256, (16, 16, 3), generator=generator, dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).resize((64, 64), Image.Resampling.BICUBIC).save(f"photos/{label}/{number}.png")
    session = scored(EIGHTH, dataset="photos", size=16)
    results = session["results"]
    assert list(results.claim) == [f"rivals.own.{method}.5w1s@smoke" for method in [*METHODS, "mine"]]
    assert list(results.label[-2:]) == ["SimpleShot", "Mine"] and set(results.data) == {"photos"}
    assert list(session["run"].claims_table().verdict == "none: your edit") == [False] * 7 + [True]


def test_every_copy_of_cifar_fs_gives_the_same_images(monkeypatch):
    load = cifar_fs.load_cifar_fs
    monkeypatch.setattr(cifar_fs, "load_cifar_fs", lambda part: load(part, 4))
    one = photos.load_photos("cifar-fs", 32)
    monkeypatch.setattr(
        cifar_fs, "load_cifar_fs", lambda part: replace(c := load(part, 4), examples=c.examples.flip(1))
    )
    assert torch.equal(one.examples, photos.load_photos("cifar-fs", 32).examples)


def test_the_shipped_rivals_had_equal_time_and_are_small():
    files = sorted((_files.WEIGHTS / "maml/rivals").glob("*.pt"))
    assert [file.stem for file in files] == sorted(f"{d}.{m}" for d in ("omniglot", "cifar-fs") for m in METHODS)
    assert sum(file.stat().st_size for file in files) < 5e6
    for state, about in map(storage.load_weights, files):
        assert {tensor.dtype for tensor in state.values()} == {torch.float16}
        assert (about["budget"], len(about["curves"]), len(about["tried"])) == (300, 3, 3)
