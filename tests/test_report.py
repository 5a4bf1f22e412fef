"""The report's first screen follows from the run's verdicts."""

import html
import re
import threading

import pandas as pd
import pytest
import torch
from in_process import Session, make_light

from fslkit import _files, maml
from fslkit.datasets import omniglot, sources, study_files
from fslkit.plots import charts
from fslkit.protocols import _firth_summary, _maml_claims, _moca_summaries
from fslkit.runs import _lanes, claims, execute, layout, notebooks, report
from fslkit.runs.run import Run
from fslkit.runs.summaries import Results


def row(name, unit, published, measured, verdict, **more):
    numbers = dict(published=published, measured=measured, low=measured, high=measured)
    words = dict(title=name, unit=unit, verdict=verdict, reason="It is so.", protocol="")
    return {name: {"claim": name, **numbers, **words, **more}}


def first_screen(root):
    page = (root / "report.html").read_text(encoding="utf-8")
    sections = " ".join(re.findall(r"<section.*?</section>", page, re.DOTALL))
    return html.unescape(re.sub(r"<[^>]*>", "", sections))


@pytest.fixture
def light(monkeypatch, tmp_path_factory):
    make_light(monkeypatch, tmp_path_factory.getbasetemp() / "cache")


@pytest.mark.parametrize(
    ("verdict", "words"),
    [("reproduced", "holds at 5-way 1-shot and 5-way 5-shot"), ("worse", "it does not hold at 5-way 1-shot")],
)
def test_mamls_sentence_follows_its_verdicts(verdict, words, tmp_path):
    rows = row("maml.study.5w1s", "%", 94, 90, verdict) | row("maml.study.5w5s", "%", 98, 98, "reproduced")
    assert words in _maml_claims.summarise_results(Results(rows, {}, tmp_path)).findings["study"]


def test_mocas_sentence_counts_the_seeds_that_reach_the_figure(tmp_path):
    rows = row("moca.balls.moca", "squared error", 0.067, 0.1, "reproduced", seeds=[0.06, 0.1, 0.9])
    rows |= row("moca.balls.baseline", "squared error", 0.082, 0.1, "reproduced")
    finding = _moca_summaries.of_balls(Results(rows, {}, tmp_path)).findings["balls"]
    assert "holds" in finding and "1 of our 3" in finding and "constant" not in finding
    pd.DataFrame([{"model": "mean position", "horizon": "all 90 frames", "mean": 0.056}]).to_csv(
        tmp_path / "metrics.csv"
    )
    assert "0.056" in _moca_summaries.of_balls(Results(rows, {}, tmp_path)).findings["balls"]


def test_firths_sentence_counts_each_verdict(tmp_path):
    rows = {}
    for index, (gain, verdict) in enumerate([(0.8, "reproduced"), (0, "inconclusive"), (-1, "worse")]):
        rows |= row(f"firth.{index}", "points", 1, gain, verdict, title="Firth's gain: a head, 5-shot")
    finding = _firth_summary.summarise(Results(rows, {}, tmp_path)).findings["gains"]
    assert "holds in 1 of 3" in finding and "fails in 1" in finding and "does not show in 1" in finding


def test_a_stand_in_a_changed_parameter_and_a_failure_reach_the_first_screen(light, tmp_path):
    values = dict(dataset="glyphs", first_order=True, n_way=2, n_shot=1, n_query=2)
    Session("maml_omniglot", profile="smoke", out=str(tmp_path), **values).run()
    report.write(tmp_path, {"firth_features": "boom"}, waiting=["moca_sinusoid"])
    text = first_screen(tmp_path)
    assert "gets no verdict: it ran on a stand-in" in text and "first_order=True" in text and "holds" not in text
    assert "firth_features failed, so its claims are missing" in text and "moca_sinusoid is still to run" in text
    table = pd.read_csv(tmp_path / "claims.csv")
    assert table[["title", "unit", "reason"]].notna().all(axis=None) and (table.title != table.claim).all()


def test_the_bayes_filter_is_not_shown_as_published(light, tmp_path):
    Session("moca_sinusoid", profile="saved", n_test=2, test_hazards=[0.1], out=str(tmp_path)).run()
    (claim,) = layout.read_record(tmp_path / "moca_sinusoid")["claims"].values()
    assert claim["published"] is None and "which we compute" in claim["reason"]


@pytest.mark.parametrize(
    ("changes", "accuracy", "verdict", "words"),
    [
        ({}, 98.0, "reproduced", "one training seed"),
        ({}, 90.0, "worse", "below"),
        ({"n_way": 20, "n_shot": 1}, 80.5, "reproduced", "within 1 of"),
        ({"n_way": 20, "n_shot": 1}, 79.0, "inconclusive", "other ones can move the score by 3.8 points"),
        ({"n_way": 20, "n_shot": 1}, 77.0, "worse", "below"),
        ({"n_way": 20, "n_shot": 1, "n_epochs": 10}, 79.0, "not comparable", "could explain a gap"),
        ({"n_epochs": 10}, 98.0, "reproduced", "10,880 of the recipe's 108,800 episodes"),
        ({"n_epochs": 10}, 90.0, "not comparable", "could explain a gap"),
        ({"n_epochs": 200}, 98.0, "not comparable", "longer"),
        ({"anil": True}, 98.0, "not comparable", "anil=True"),
    ],
)
def test_a_maml_verdict_says_what_differs(changes, accuracy, verdict, words):
    recipe = maml.preset("study", **changes)
    scores = accuracy + torch.tensor([-0.1, 0.1] * 10)
    about = {"preset": "study", "recipe": vars(recipe)}
    judgement = _maml_claims.accuracy_claim("a", about, recipe, scores, "Omniglot", 0).judgement
    assert judgement.verdict == verdict and words in judgement.reason


@pytest.mark.parametrize(("accuracy", "verdict"), [(93.0, "inconclusive"), (91.5, "not comparable")])
def test_a_wide_interval_is_blamed_on_shorter_training_only_if_the_score_falls_short(accuracy, verdict):
    recipe = maml.preset("study", n_way=20, n_epochs=28)
    scores = accuracy + torch.tensor([-3.0, 3.0] * 8)
    about = {"preset": "study", "recipe": vars(recipe)}
    judgement = _maml_claims.accuracy_claim("a", about, recipe, scores, "Omniglot", 0).judgement
    assert judgement.verdict == verdict
    assert "30,464 of the recipe's 108,800 episodes" in judgement.reason


def test_a_figure_is_also_a_pdf_with_its_numbers_beside_it(tmp_path):
    run = Run("story", dict(profile="quick", seed=0, device="cpu", out=str(tmp_path)))
    table = pd.DataFrame({"name": ["a", "b"], "mean": [1.25, 2.0], "low": [0.5, 1.0], "high": [1.5, 3.0]})
    run.figure("scores", charts.estimates_by_name(table, "name", "score"), "Two scores.")
    assert (run.folder / "figures/scores.pdf").read_bytes().startswith(b"%PDF")
    pd.testing.assert_frame_equal(pd.read_csv(run.folder / "figures/scores.csv"), table)


def test_only_the_same_episodes_share_a_draw(light, tmp_path):
    def draws(name, **values):
        values |= dict(profile="smoke", test_hazards=[0.1], out=str(tmp_path / name))
        Session("moca_sinusoid", **values).run()
        return set(pd.read_csv(tmp_path / name / "moca_sinusoid/samples.csv").draw)

    assert draws("usual") == draws("wider", n_features=3) != draws("reseeded", seed=1)


@pytest.mark.parametrize("profile", ["quick", "saved", "full"])
def test_the_time_of_a_run_is_announced(profile):
    sources = [notebooks.find(name) for name in _files.READING_ORDER]
    assert re.search(r"about \d+ (minute|hour)", execute._expected_time(sources, profile))


def test_the_one_shot_runs_pair_each_question_with_its_answer(real):
    real("omniglot/all_runs.zip")
    runs = omniglot.load_one_shot_runs()
    assert runs.support.shape == runs.query.shape == (20, 20, 1, 28, 28)
    nearest = torch.cdist(runs.query.flatten(2), runs.support.flatten(2)).argmin(2)
    assert (nearest == runs.query_labels).float().mean() > 0.15  # raw pixels, where chance is 0.05


@pytest.mark.parametrize(
    ("name", "claim", "low", "high"),
    [
        ("moca_bouncing_balls", "moca.balls.baseline@released", 0.078, 0.086),
        ("moca_classification", "moca.cnp.hazard_0.1@released", 81.5, 83.5),
    ],
)
def test_the_released_weights_score_what_the_study_published(name, claim, low, high, real, tmp_path):
    real("moca-study/weights")
    session = Session(name, profile="smoke", out=str(tmp_path))
    table = session.run(last=session.find("beside_shipped(run, plan, " + "data, " * ("balls" in name) + "yours +"))
    assert low < table["run"].claims_table().measured[claim] < high


def test_released_weights_are_downloaded_only_on_request_and_by_their_hash(server, monkeypatch):
    (server.folder / "weights_lstm.pt").write_bytes(b"not the study's")
    monkeypatch.setattr(study_files, "_WEIGHTS_URL", server.url)
    with pytest.raises(sources.DataUnavailable, match="dataset='study' downloads it"):
        study_files.load_weights("weights_lstm.pt", may_download=False)
    with pytest.raises(sources.DataUnavailable, match="checksum"):
        study_files.load_weights("weights_lstm.pt", may_download=True)


def test_the_shipped_ball_claims_rest_on_ten_seeds(real, tmp_path):
    real("moca-study/bouncingBalls_test.pt")
    session = Session("moca_bouncing_balls", profile="saved", n_seeds=1, n_repeats=1, out=str(tmp_path))
    rows = session.run(last=session.find("add_results"))["run"]._record["claims"]
    for name in ("moca.balls.moca", "moca.balls.baseline"):
        assert len(rows[name]["seeds"]) == 10 and "9 are stored" in rows[name]["protocol"]
        assert rows[name]["verdict"] != claims.NOT_COMPARABLE


def test_saved_runs_two_notebooks_abreast_unless_the_user_has_set_the_threads(monkeypatch, capsys):
    monkeypatch.setattr(_lanes, "CPU_COUNT", 4)
    both = threading.Barrier(2, timeout=60)

    def run(name, log, environment):
        if environment:
            both.wait()
        log.write("one\rtwo\n")
        return environment.get("OMP_NUM_THREADS")

    assert dict(_lanes.as_they_finish("ab", run, "saved")) == {"a": None, "b": None}
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert dict(_lanes.as_they_finish("ab", run, "quick")) == {"a": None, "b": None}
    assert dict(_lanes.as_they_finish("ab", run, "saved")) == {"a": "2", "b": "2"}
    assert "[b] one\n[b] two\n" in capsys.readouterr().out
