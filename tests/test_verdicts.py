"""The one rule, the table of published figures, and the stored scores that a verdict rests on."""

import math
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from in_process import Session
from scipy import stats
from toy import CELLS, ship_toy

from fslkit.runs import claims, scores, storage
from fslkit.runs.claims import Estimate, Published

ACCURACY = Published("An accuracy", "%", 98.0, 1.0, True, "drawings", {"n_shot": 5, "split": "study"}, "A study", "")


def test_interval_is_students():
    samples = np.random.default_rng(0).normal(size=12)
    assert claims.estimate(samples)[1:] == pytest.approx(tuple(stats.ttest_1samp(samples, 0).confidence_interval()))
    assert claims.estimate([100, 100, 90], unit="%").high == 100


def test_weighted_interval_covers_the_truth_19_times_in_20():
    rng = np.random.default_rng(0)
    found = [claims.estimate(rng.normal(size=100), weights=rng.integers(4, 21, 100)) for _ in range(2000)]
    assert 0.935 < np.mean([each.low < 0 < each.high for each in found]) < 0.965
    assert claims.estimate([0, 100], weights=[1, 3]).mean == 75


@pytest.mark.parametrize(
    ("low", "high", "if_higher_is_better", "if_lower_is_better"),
    [
        (97.0, 99.0, "reproduced", "reproduced"),
        (98.5, 99.5, "inconclusive", "inconclusive"),
        (96.5, 97.0, "inconclusive", "inconclusive"),
        (90.0, 100.0, "inconclusive", "inconclusive"),
        (99.1, 99.5, "better", "worse"),
        (95.0, 96.9, "worse", "better"),
        (math.nan, math.nan, "not comparable", "not comparable"),
    ],
)
def test_the_verdict_says_where_the_interval_lies(low, high, if_higher_is_better, if_lower_is_better):
    measured = Estimate((low + high) / 2, low, high)
    assert claims.judge(ACCURACY, measured)[0] == if_higher_is_better
    assert claims.judge(ACCURACY._replace(higher_is_better=False), measured)[0] == if_lower_is_better
    assert claims.judge(ACCURACY, measured, "other code")[0] == claims.judge(None, measured)[0] == "not comparable"


def test_other_data_or_settings_are_named():
    assert claims.departure(ACCURACY, "drawings", {"n_shot": 5.0, "split": "study", "seed": 1}) is None
    assert "measured on glyphs" in claims.departure(ACCURACY, "glyphs", ACCURACY.settings)
    assert "n_shot is 1 and not 5, split is None" in claims.departure(ACCURACY, "drawings", {"n_shot": 1})


def test_every_published_figure_has_a_margin_with_a_reason_and_a_source():
    table = pd.read_csv(claims.PUBLISHED)
    assert table.claim.is_unique and table.drop(columns="settings").notna().all(axis=None)
    assert (table.margin > 0).all() and table.better.isin(["higher", "lower"]).all()
    assert [claims.published(f"{row.claim}@quick").value for row in table.itertuples() if "@" not in row.claim] == [
        row.value for row in table.itertuples() if "@" not in row.claim
    ]


def test_no_stored_score_has_been_changed():
    entries = [entry for file in scores.STORED.glob("*.pt") for entry in scores._read(file, 0)]
    assert entries and all(each.digest() == digest for each, digest in entries)


@pytest.fixture
def kit(monkeypatch, tmp_path):
    """The toy, with the scores of 400 episodes stored."""
    kit = ship_toy(monkeypatch, tmp_path)
    (kit / "scores").mkdir()
    shutil.copy(Session(CELLS, profile="full").run()["run"].folder / "scores.pt", kit / "scores/toy.pt")
    return kit


def test_a_short_run_gives_the_verdict_of_the_full_one_and_says_what_it_scored(kit):
    full, quick, smoke = (Session(CELLS, profile=profile).run()["row"] for profile in ("full", "quick", "smoke"))
    columns = ["measured", "low", "high", "verdict", "margin"]
    assert [quick[column] for column in columns] == [full[column] for column in columns]
    assert "over 400 episodes; they are stored, and this run scored 20 episodes afresh" in quick["protocol"]
    assert (full["verdict"], smoke["verdict"]) == ("reproduced", "not comparable")


def change_weights(kit, monkeypatch):
    content = storage.load(kit / "weights/toy/line.pt")
    content["state"]["bias"] += 1e-6
    storage.save(kit / "weights/toy/line.pt", content)


def change_a_stored_score(kit, monkeypatch):
    content = storage.load(kit / "scores/toy.pt")
    for entry in content["scores"]:
        entry["values"][0, -1] += 1
    storage.save(kit / "scores/toy.pt", content)


def change_the_package(kit, monkeypatch):
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda layer, x: x * layer.weight + 0.1)


def change_the_shipped_method(kit, monkeypatch):
    (kit / "toy.json").write_text((kit / "toy.json").read_text().replace("def errors(", "def  errors("))


@pytest.mark.parametrize(
    ("change", "values", "remark"),
    [
        (change_weights, {}, "they are for other weights"),
        (change_a_stored_score, {}, "they have been changed"),
        (change_the_package, {}, "this run's differ from them"),
        (change_the_shipped_method, {}, "they are for other method"),
        (lambda *_: None, {"seed": 1}, "they are for other data"),
    ],
)
def test_stored_scores_count_only_where_everything_matches(kit, change, values, remark, monkeypatch):
    change(kit, monkeypatch)
    protocol = Session(CELLS, **values).run()["row"]["protocol"]
    assert "over 20 episodes; the stored scores are not used" in protocol and remark in protocol


def test_a_few_tipped_answers_are_rounding_and_a_few_wild_scores_are_not():
    stored = torch.arange(40.0)[None]
    some = torch.arange(20) % 3 == 0
    for change, is_rounding in [(some * 1.0, True), (some * 50.0, False), (1.0, False), (math.nan, False)]:
        assert scores._differ_only_by_rounding(stored[:, :20] + change, stored) == is_rounding


def test_several_seeds_give_the_interval_and_the_row_says_how_many_reach_the_figure(kit):
    session = Session(CELLS, n_steps=20)
    session.run(last=session.find("open_run"))
    session["run"]._shipped_cells = []  # so that this cell is no edit
    row = session.scratch("row = run.claim('toy.error', [[0.7, 0.9], [0.9, 1.1], [1.1, 1.3]])")["row"]
    assert (row["low"], row["high"]) == pytest.approx(claims.estimate([0.8, 1.0, 1.2])[1:])
    assert row["seeds"] == pytest.approx([0.8, 1.0, 1.2]) and "2 of 3 seeds reach" in row["reason"]
