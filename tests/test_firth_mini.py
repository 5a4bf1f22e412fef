"""The Firth paper's experiments on mini-ImageNet: the shipped features, the episodes, the verdicts and the answers."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from in_process import Session, make_light

from fslkit import firth
from fslkit.datasets import _fixed_queries, _mini_features
from fslkit.datasets.episodes import EpisodeSampler
from fslkit.protocols import _firth_answers, _firth_claims, firth_features
from fslkit.protocols._firth_mini import MiniExperiment
from fslkit.runs.parameters import ParameterError


@pytest.fixture(autouse=True)
def light(monkeypatch, tmp_path):
    make_light(monkeypatch, tmp_path / "cache")


def test_packing_keeps_the_queries_and_every_third_other_image_to_half_a_level():
    random = np.random.default_rng(0)
    splits = {split: random.exponential(size=(2, 600, 3)) * [1, 50, 0] for split in ("base", "val", "novel")}
    packed = _mini_features.packed(splits)
    kept = [*range(0, 540, 3), *range(540, 600)]
    for split in ("val", "novel"):
        error = np.abs(packed[split] * packed["scale"] - splits[split][:, kept])
        assert packed[split].dtype == np.uint8 and (error <= 0.501 * packed["scale"]).all()


def test_only_the_proper_features_know_their_classes(generator):
    accuracy = {}
    for kind in _mini_features.KINDS:
        features = _mini_features.load(kind)
        assert features.test.examples.shape == (20, 240, 512) and len(features.validation()) == 16
        episodes = EpisodeSampler(features.validation(), 5, 5, 15).sample(50, generator)
        accuracy[kind] = firth.nearest_mean_accuracies(episodes).mean()
    assert accuracy["authors"] < 26 and min(accuracy["proper"], accuracy["unit"]) > 45  # a guess scores 20
    torch.testing.assert_close(features.test.examples.norm(dim=2), torch.ones(20, 240))


def test_every_episode_has_the_same_queries_and_none_of_them_in_its_support(generator):
    examples = torch.arange(40).view(4, 10)  # the tens are the class
    episodes = _fixed_queries.sample(examples, n_shot=5, n_query=3, n_episodes=20, generator=generator)
    for support, support_labels, query, query_labels in episodes.unbind():
        assert sorted(query.tolist()) == examples[:, 7:].flatten().tolist()
        assert len(support.unique()) == 20 and (support % 10 < 7).all()
        class_of = (query // 10)[::3]
        assert torch.equal(class_of[support_labels], support // 10) and torch.equal(class_of[query_labels], query // 10)
    assert len(episodes.support[:, 0].unique()) > 10


@pytest.mark.parametrize(
    ("kind", "n_shot", "baseline", "gain", "verdict", "rule"),
    [
        ("authors", 15, 9.5, 0.9, "reproduced", "tolerance"),  # the paper has 8.69 and 1.00
        ("authors", 15, 9.5, 0.4, "worse", "tolerance"),
        ("authors", 15, 9.5, 2.0, "better", "tolerance"),
        ("authors", 15, 11.0, 0.4, "reproduced", "sign"),
        ("authors", 5, 8.0, -0.02, "worse", "tolerance"),  # within 0.3 of the paper's 0.27, and yet a loss
        ("authors", 1, 8.0, 0.0, "reproduced", "tolerance"),  # the paper has no gain either
        ("proper", 15, 50.0, 2.0, "reproduced", "sign"),
        ("proper", 15, 50.0, 0.0, "inconclusive", "sign"),
        ("proper", 1, 30.0, 1.0, "not comparable", "published on"),
    ],
)
def test_a_gain_is_judged_by_its_size_only_beside_a_like_baseline(kind, n_shot, baseline, gain, verdict, rule):
    plan = SimpleNamespace(seed=0, n_query=15)
    experiment = MiniExperiment("mlp", 16, n_shot, True, plan, _mini_features.load(kind), kind=kind)
    before, noise = torch.full([100], baseline).double(), 0.01 * (-1) ** torch.arange(100)
    claim, *_ = _firth_claims.claims_of(
        _firth_claims.Outcome(experiment, before, before + gain + noise, 1, "", "", True)
    )
    assert claim.name == f"firth.mini.{kind}.mlp.16w{n_shot}s"
    assert claim.judgement.verdict == verdict and rule in claim.protocol


def gains(over_step, half_width=0.1):
    rows = []
    for n_shot, mean in zip((1, 5, 10), over_step, strict=True):  # the paper gains at 5 and 10
        found = {("lam", "none"): 1.5, ("step", "none"): 1.5 - mean, ("lam", "step"): mean}
        rows += [dict(n_shot=n_shot, penalty=key[0], against=key[1], mean=value) for key, value in found.items()]
    table = pd.DataFrame(rows).assign(features="unit", head="linear", n_way=20, before=40)
    return table.assign(low=table["mean"] - half_width, high=table["mean"] + half_width)


@pytest.mark.parametrize(
    ("table", "start"),
    [
        (gains([-1, 1, 1]), "Yes, "),
        (gains([1, -1, -1]), "No, "),
        (gains([0, 1, -1]), "In part, "),
        (gains([0, 0, 0], half_width=1), "Too few episodes"),
        (gains([0, 0, 0]).query("penalty == 'lam' and against == 'none'"), "This run tunes no step"),
    ],
)
def test_the_answer_follows_the_table(table, start):
    found = _firth_answers.answer("unit", table)
    assert found.startswith(start) and "gains in 2 of 2 settings, by up to 1.50" in found
    assert _firth_answers.short_answer("unit", table).startswith(start.rstrip(", "))


def test_the_answer_on_the_authors_features_tells_the_heads_apart_and_gives_the_papers_size():
    table = pd.DataFrame({"head": ["linear", "mlp", "mlp"], "n_shot": [25, 1, 15], "mean": [0, 0.9, 0.4]})
    table = table.assign(features="authors", n_way=16, penalty="lam", against="none", before=7)
    found = _firth_answers.answer("authors", table.assign(low=table["mean"] - 0.1, high=table["mean"] + 0.1))
    assert found.startswith("In part. ") and "the linear head gains +0.00 ± 0.10 points, and" in found
    assert "3-layer head gains +0.40 ± 0.10 points against the published 1.00." in found


def test_a_run_chooses_on_validation_classes_and_a_longer_step_helps_small_features(tmp_path):
    values = dict(mini="unit", n_way=20, n_shot=5, n_validation=6, n_test=6, rival="step", lam=[1, 10])
    session = Session("firth_features", out=str(tmp_path), **values).run()
    assert session["experiments"] == []
    results, search = (pd.read_csv(session["run"].folder / f"{name}.csv") for name in ("metrics", "validation"))
    step = results.set_index(["penalty", "against"]).loc["step", "none"]
    best = search[search.penalty == "step"].nlargest(1, "mean").iloc[0]
    assert step.step == best.step > 1 and step["mean"] != best["mean"]
    assert "firth.mini.unit.linear.20w5s@quick" in session["run"]._record["claims"]
    assert session["run"]._record["summary"]["findings"]["unit"].startswith("Do they survive a tuned step? ")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (dict(head="mlp"), "it takes linear"),
        (dict(n_way=21), "at most 20"),
        (dict(n_shot=181), "n_shot=181 .* at most 180"),
    ],
)
def test_what_the_shipped_features_cannot_give_is_refused(values, message, tmp_path):
    with pytest.raises(ParameterError, match=message):
        firth_features.open_run(dict(mini="unit", out=str(tmp_path), **values))
