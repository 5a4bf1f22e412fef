"""The features and episodes of Firth's experiments, and the sentences about their results."""

import numpy as np
import pytest
import torch

from fslkit import firth
from fslkit.datasets import features, fixed_queries, mini_features
from fslkit.datasets.episodes import EpisodeSampler
from fslkit.firth import findings, stand_in
from fslkit.firth.experiments import Scope
from fslkit.runs import storage


def test_packing_keeps_the_queries_and_every_third_other_image_to_half_a_level():
    random = np.random.default_rng(0)
    splits = {split: random.exponential(size=(2, 600, 3)) * [1, 50, 0] for split in ("base", "val", "novel")}
    packed = mini_features.packed(splits)
    kept = [*range(0, 540, 3), *range(540, 600)]
    for split, rows in {"base": slice(None), "val": kept, "novel": kept}.items():
        error = np.abs(packed[split] * packed["scale"] - splits[split][:, rows])
        assert packed[split].dtype == np.uint8 and (error <= 0.501 * packed["scale"]).all()


def test_only_evaluation_mode_features_know_their_classes(generator):
    accuracy = {}
    for kind in mini_features.KINDS:
        found = mini_features.load(kind)
        assert found.test.examples.shape == (20, 240, 512) and len(found.validation()) == 16
        episodes = EpisodeSampler(found.validation(), 5, 5, 15).sample(50, generator)
        accuracy[kind] = firth.nearest_mean_accuracies(episodes).mean()
    assert accuracy["authors"] < 26 and min(accuracy["proper"], accuracy["unit"]) > 45  # a guess scores 20
    torch.testing.assert_close(found.test.examples.norm(dim=2), torch.ones(20, 240))


def test_only_the_linear_and_3_layer_heads_have_fixed_queries_and_calibration_has_its_base_classes():
    experiments = Scope("full").on_mini("proper")
    assert {each.head for each in experiments if each.has_fixed_queries} == {"linear", "mlp"}
    calibrated = [each for each in experiments if each.head == "dc"]
    assert [(each.n_way, each.n_shot) for each in calibrated] == [(5, 1), (5, 5), (10, 1), (10, 5), (15, 1), (15, 5)]
    features = calibrated[0].features
    assert features.suit_calibration and torch.stack(features.base()).shape == (64, 100, 512)


def test_the_3_layer_heads_margins_are_the_spread_over_backbones_and_no_band_holds_chance_or_no_gain():
    backbones, published = storage.shipped_table("firth/backbones"), storage.shipped_table("published")
    for row in published[published.claim.str.startswith("firth.mini.")].itertuples():
        column, of_a_guess = ("before", 100 / 16) if row.claim.endswith(".accuracy") else ("mean", 0)
        assert row.value - row.margin > of_a_guess
        if ".mlp." in row.claim:
            assert row.margin == round(2 * backbones[column].std(), 2)


@pytest.mark.parametrize("kind", mini_features.KINDS)
def test_a_short_profile_draws_the_first_batches_of_the_full_one(kind):
    whole = {str(each): each.batch_sizes("test") for each in Scope("full").on_mini(kind)}
    for each in Scope("quick").on_mini(kind):
        sizes = each.batch_sizes("test")
        assert sizes == whole[str(each)][: len(sizes)]


def test_every_episode_has_the_same_queries_and_none_of_them_in_its_support(generator):
    examples = torch.arange(40).view(4, 10)  # the tens are the class
    episodes = fixed_queries.sample(examples, n_shot=5, n_query=3, n_episodes=20, generator=generator)
    for support, support_labels, query, query_labels in episodes.unbind():
        assert sorted(query.tolist()) == examples[:, 7:].flatten().tolist()
        assert len(support.unique()) == 20 and (support % 10 < 7).all()
        class_of = (query // 10)[::3]
        assert torch.equal(class_of[support_labels], support // 10) and torch.equal(class_of[query_labels], query // 10)
    assert len(episodes.support[:, 0].unique()) > 10


def test_the_stand_in_has_its_own_validation_and_test_classes(monkeypatch):
    monkeypatch.setattr(stand_in, "N_STEPS", 2)
    found = features.from_glyphs(6, stand_in.train_backbone)
    assert found.test.stand_in and found.validation().examples.shape == (16, 6, 512)
    assert not set(found.test.names) & set(found.validation().names)


@pytest.mark.parametrize(
    ("name", "claim", "n_queries", "shuffles"),
    [
        ("miniimagenet_{}_resnet10.pth", "firth.mini-imagenet.resnet10.linear.2w5s", 120, True),
        ("cifarfs_{}_resnet101.pth", "firth.cifar-fs.resnet101.linear.2w5s", 30, False),
        ("mine_{}.pth", "firth.linear.2w5s", 30, True),
    ],
)
def test_the_authors_files_get_the_authors_protocol(name, claim, n_queries, shuffles, tmp_path, generator):
    for split in ("val", "novel"):
        torch.save((torch.rand(1200, 3), torch.arange(1200) // 600), tmp_path / name.format(split))
    (experiment,) = Scope("quick", n_shot=[5]).of_head("linear", features.from_files(tmp_path))
    assert (experiment.claim, experiment.shuffles) == (claim, shuffles)
    assert experiment.sample("test", 1, generator).query.shape[1] == n_queries


def rows(**measured):
    """Rows of claims.csv, each ± 0.1."""
    return {
        name: dict(claim=name, measured=value, low=value - 0.1, high=value + 0.1, verdict="not comparable")
        for name, value in measured.items()
    }


@pytest.mark.parametrize(
    ("kind", "found", "words", "charted"),
    [
        (
            "authors",
            rows(accuracy=7.3, lam=0.2, l2=0),
            "The authors' protocol scores near chance (1 in 16), at 7.3%",
            "accuracy lam",
        ),
        ("authors", rows(accuracy=40, lam=-0.2), "5-shot: Firth's penalty loses 0.20 ± 0.10 points.", "lam"),
        ("unit", rows(accuracy=40, lam=0.4, step=2, both=3), "while a tuned learning rate gains 2.00", "lam step"),
        (
            "proper",
            rows(accuracy=40, lam=0, l2=1, step=2, forced=-0.7),
            "did not help, as even the best λ above 0 loses 0.70",
            "forced step",
        ),
        ("proper", rows(accuracy=40, lam=0, l2=0.05, forced=-0.7), "no clear gain came from L2 either", "forced"),
    ],
)
def test_a_finding_follows_its_rows_and_charts_each_of_its_figures(kind, found, words, charted):
    sentence, chart = findings.finding(Scope("quick").on_mini(kind)[0], found)
    assert words in sentence and list(chart) == charted.split()
