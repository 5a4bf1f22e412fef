"""The MOCA notebooks: the step on the page is what runs, and every parameter acts."""

import json
from contextlib import suppress

import pandas as pd
import pytest
import torch
from in_process import Session, make_light

from fslkit import moca
from fslkit.datasets import balls, sources
from fslkit.runs import claims, notebooks
from fslkit.runs.run import Run

SMALL = {  # the values that every run of a notebook starts from, to keep it short
    "moca_sinusoid": dict(test_hazards=[0.1]),
    "moca_classification": dict(hazard=[0.1], window=[3]),
    "moca_bouncing_balls": dict(),
    "moca_images": dict(dataset="mini", test_hazards=[0.1], length=10),
}
OTHER_VALUES = {
    "moca_sinusoid": dict(
        dict(hazard=0.3, learn_hazard=True, test_hazards=[0.3], window=[2], n_features=2, seed=1),
        **dict(batch_size=3, length=5, lr=0.1, n_steps=1, n_test=3),
    ),
    "moca_classification": dict(
        dict(hazard=[0.3], window=[2], n_seeds=2, n_steps=1, seed=1),
        **dict(batch_size=2, lr=0.1, drop_at=0.5, longest=120, n_repeats=3),
    ),
    "moca_bouncing_balls": dict(
        dict(repaired=True, rerun=True, output="tanh", hazard=0.3, n_seeds=2, n_steps=1, n_frames=5, seed=1),
        **dict(lr=0.1, drop_at=0.5, batch_size=2, best_steps=1, n_repeats=2),
    ),
    "moca_images": dict(
        dict(dataset="omniglot", rules=["oracle"], n_steps=1, seed=1, hazard=0.3, test_hazards=[0.3]),
        **dict(n_seeds=2, n_test=3, length=5, batch_size=2, lr=0.1, n_features=4),
    ),
}
CONDITIONING = "log_posterior = (log_prior + log_y).log_softmax(1)"
NO_CONDITIONING = CONDITIONING, "log_posterior = log_prior"
OWN_LEARNER = """
class Mean(torch.nn.Module):  # predicts the running mean, as one number where ALPaCA gives two
    def __init__(self):
        super().__init__()
        self.log_spread = torch.nn.Parameter(torch.ones(()))

    def prior(self, n_streams, generator):
        return torch.tensor([0.0, 1.0]).expand(n_streams, 1, 2)

    def predict(self, states, x):
        return moca.Predictive(states[..., 0] / states[..., 1], states)

    def log_likelihood(self, predictions, y):
        return torch.distributions.Normal(predictions, self.log_spread.exp()).log_prob(y)

    def update(self, states, x, y):
        return states + torch.cat([y, torch.ones_like(y)], 1)[:, None]


def build_learner():
    return Mean()


def train():"""


def lighten(patch, tmp_path_factory):
    """Small data. It also fails any run in which the package's own step is called."""
    make_light(patch, tmp_path_factory.getbasetemp() / "cache")
    patch.setattr(balls, "_N_TEST", 4)
    patch.setattr(moca.filter, "condition", lambda *_: pytest.fail("The package's step has run, and not the page's."))


@pytest.fixture
def light(monkeypatch, tmp_path_factory):
    lighten(monkeypatch, tmp_path_factory)


def session(name, folder, *edits, **values):
    opened = Session(name, **dict(profile="smoke", out=str(folder)) | SMALL[name] | values)
    for edit in edits:
        opened.edit(*edit)
    return opened


def record(finished):
    return json.loads((finished["run"].folder / "run.json").read_text())


class Differs(Exception):
    pass


def stored_by(opened, usual=None):
    """The weights and tables that a run stores, in order. It stops at the first that differs from the usual."""
    found = []

    def note(*content):
        found.append(content)
        if usual is not None and found != usual[: len(found)]:
            raise Differs

    def weights(run, name, model, save=Run.save_weights, **about):
        note(name, sources.fingerprint(*model.parameters()))
        return save(run, name, model, **about)

    def table(run, name, table, save=Run.save_table):
        note(name, table.to_csv())
        save(run, name, table)

    with pytest.MonkeyPatch.context() as patch, suppress(Differs):
        patch.setattr(Run, "save_weights", weights)
        patch.setattr(Run, "save_table", table)
        opened.run()
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A function from a notebook's name, and any edits, to its finished session and what it stored."""
    finished = {}

    def get(name, *edits):
        if (name, edits) not in finished:
            with pytest.MonkeyPatch.context() as patch:
                lighten(patch, tmp_path_factory)
                opened = session(name, tmp_path_factory.mktemp(name), *edits)
                finished[name, edits] = opened, stored_by(opened)
        return finished[name, edits]

    return get


@pytest.mark.parametrize("name", SMALL)
def test_the_pages_step_equals_the_packages(name, runs):
    log_belief, log_x, log_y = torch.randn(3, 2, 5)
    arguments = log_belief.log_softmax(1), log_x, log_y, torch.rand(2, 1)
    torch.testing.assert_close(runs(name)[0]["filter_step"](*arguments), moca.filter_step(*arguments))


@pytest.mark.parametrize(
    ("name", "filtered", "unfiltered"),
    [
        ("moca_sinusoid", ["moca.sinusoid.alpaca"], ["moca.sinusoid.bayes"]),
        ("moca_classification", ["moca.cnp.hazard_0.1"], ["moca.cnp.oracle"]),
        ("moca_bouncing_balls", ["moca.balls.moca", "moca.balls.best"], ["moca.balls.baseline"]),
        ("moca_images", ["moca.mini.moca"], ["moca.mini.oracle", "moca.mini.window_10"]),
    ],
)
def test_dropping_the_conditioning_step_changes_training_and_scoring_and_is_marked(name, filtered, unfiltered, runs):
    def shipped_rows(finished):
        rows = record(finished)["claims"]
        return {claim.partition("@")[0]: row for claim, row in rows.items() if not claim.endswith("@smoke")}

    (usual, usually_stored), (edited, stored) = runs(name), runs(name, NO_CONDITIONING)
    before, after = shipped_rows(usual), shipped_rows(edited)
    first_model = next(index for index, (file, _) in enumerate(stored) if not file.startswith("figures/"))
    assert (
        stored[first_model][0] == usually_stored[first_model][0] and stored[first_model] != usually_stored[first_model]
    )
    for claim in filtered:
        assert after[claim]["measured"] != before[claim]["measured"]
        assert after[claim]["claim"].endswith("@edited") and after[claim]["verdict"] == claims.NOT_COMPARABLE
    assert all(after[claim]["measured"] == before[claim]["measured"] for claim in unfiltered)
    assert all(row["edited"] for claim, row in record(edited)["claims"].items() if claim.endswith("@smoke"))
    assert not any(row["edited"] for row in record(usual)["claims"].values())


def test_without_conditioning_the_shipped_loss_is_that_of_a_geometric_belief(runs):
    edited, _ = runs("moca_sinusoid", NO_CONDITIONING)
    ((batch, _),) = edited["test_streams"][0.1]
    with torch.no_grad():
        log_y = moca.run_filter(edited["shipped"].model, batch.x, batch.y, 0.1, torch.Generator()).log_y
    t, r = torch.arange(100)[:, None], torch.arange(100)
    belief = torch.where(r < t, 0.1 * 0.9**r, 0.9**r * (r == t))
    expected = -(belief.log() + log_y).logsumexp(2).mean().item()
    found = record(edited)["claims"]["moca.sinusoid.alpaca@edited"]["measured"]
    assert found == pytest.approx(expected, rel=1e-4)
    assert found > record(runs("moca_sinusoid")[0])["claims"]["moca.sinusoid.alpaca"]["measured"]


def test_the_pictures_follow_the_edit_too(runs):
    usual, edited = (runs("moca_sinusoid", *edits)[0]["bands"] for edits in ([], [NO_CONDITIONING]))
    assert not torch.allclose(usual["ALPaCA (shipped)"], edited["ALPaCA (shipped, with your edit)"])

    edited, _ = runs("moca_classification", NO_CONDITIONING)
    for trained in edited["with_moca"]:
        assert edited["belief_of"](trained)[1:, 0].numpy() == pytest.approx(0.1, rel=1e-4)

    collisions = pd.read_csv(runs("moca_bouncing_balls", NO_CONDITIONING)[0]["run"].folder / "collisions.csv")
    assert collisions.belief_at_collisions.tolist() == pytest.approx([0.01, 0.01], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("moca_sinusoid", ("spread=15)", "spread=1)")),
        ("moca_classification", ("point_losses.sum().backward()", "(-point_losses.sum()).backward()")),
        ("moca_bouncing_balls", ("errors.mean((0, 2)).sum()", "errors.sqrt().sum()")),
        ("moca_images", ("loss.backward()", "(-loss).backward()")),
    ],
)
def test_an_edit_to_training_marks_your_rows_and_leaves_the_shipped_ones(name, edit, runs):
    usual, edited = (record(runs(name, *edits)[0])["claims"] for edits in ([], [edit]))
    assert usual.keys() == edited.keys()
    assert all(edited[claim]["measured"] == usual[claim]["measured"] for claim in usual if "@smoke" not in claim)
    assert not any(row["edited"] for claim, row in edited.items() if "@smoke" not in claim)
    assert next(row for claim, row in edited.items() if "@smoke" in claim)["edited"]


def test_a_learner_of_ones_own_runs_beside_the_shipped_one(light, tmp_path):
    finished = session("moca_sinusoid", tmp_path, ("def train():", OWN_LEARNER)).run()
    assert set(finished["results"].model) == {"Mean (yours, with your edit)", "ALPaCA (shipped)"}


def test_the_sinusoids_interval_is_that_of_its_own_losses(runs):
    finished, _ = runs("moca_sinusoid")
    row, results = record(finished)["claims"]["moca.sinusoid.alpaca"], finished["results"]
    plotted = results[(results.model == "ALPaCA (shipped)") & (results.rule == "MOCA")].iloc[0]
    assert [row["measured"], row["low"], row["high"]] == pytest.approx([plotted["mean"], plotted.low, plotted.high])


def test_a_cell_that_is_run_twice_does_not_double_the_models(light, tmp_path):
    opened = session("moca_bouncing_balls", tmp_path, best_steps=0)
    training, scoring = opened.find("def train_lstm"), opened.find("def n_rescored")
    opened.run(last=training).run(training, scoring).run(scoring, scoring)
    assert len(opened["models"]) == len(opened["run"].claims_table()) == 5


@pytest.mark.parametrize("name", SMALL)
def test_these_tests_try_every_parameter(name):
    untried = {"profile", "out", "device", *["dataset"] * (name in ("moca_classification", "moca_bouncing_balls"))}
    assert set(notebooks.defaults(notebooks.find(name))) - {"resume_from"} == {*OTHER_VALUES[name], *untried}


@pytest.mark.parametrize(("name", "key"), [(name, key) for name, values in OTHER_VALUES.items() for key in values])
def test_a_parameter_changes_what_is_stored(name, key, runs, light, tmp_path):
    _, usual = runs(name)
    assert stored_by(session(name, tmp_path, **{key: OTHER_VALUES[name][key]}), usual) != usual


def test_the_same_values_store_the_same_so_a_difference_means_something(runs, light, tmp_path):
    assert stored_by(session("moca_sinusoid", tmp_path)) == runs("moca_sinusoid")[1]


@pytest.mark.parametrize(
    ("name", "values", "idle"),
    [
        ("moca_sinusoid", dict(profile="saved"), "learn_hazard n_features batch_size length lr n_steps"),
        ("moca_classification", dict(profile="saved"), "hazard window n_seeds n_steps batch_size lr drop_at longest"),
        ("moca_images", dict(profile="saved"), "rules n_steps length batch_size lr n_features"),
        (
            "moca_bouncing_balls",
            dict(profile="saved"),
            "hazard output rerun n_seeds n_steps n_frames lr drop_at batch_size best_steps",
        ),
        ("moca_bouncing_balls", dict(profile="saved", repaired=True), "dataset n_repeats"),
    ],
)
def test_a_parameter_that_cannot_act_draws_a_notice(name, values, idle, light, tmp_path):
    given = {key: (OTHER_VALUES[name] | dict(n_seeds=3, n_repeats=3)).get(key, "generated") for key in idle.split()}
    fewer_streams = dict(n_test=2) if name in ("moca_sinusoid", "moca_images") else {}
    notices = record(session(name, tmp_path, **values | given | fewer_streams).run())["notices"]
    assert {notice.partition("=")[0] for notice in notices if "has no effect" in notice} == set(given)


def test_quick_trains_windows_only_if_the_reader_sets_them(light, tmp_path):
    def trained(folder, **values):
        opened = Session("moca_classification", hazard=[0.1], n_steps=1, out=str(tmp_path / folder), **values)
        return {each.name for each in opened.run(last=opened.find("your_cnps, histories = "))["your_cnps"]}

    assert trained("set", window=[2]) - trained("usual") == {"window_2"}


def test_the_released_cnp_scores_what_the_study_published(real, tmp_path):
    real("moca-study/weights")
    opened = session("moca_classification", tmp_path, profile="saved")
    opened.edit("else SHIPPED", 'else ["hazard_0.1"]')
    table = opened.run(last=opened.find("def load_shipped"))["run"].claims_table()
    assert table.measured["moca.cnp.hazard_0.1@released@edited"] == pytest.approx(82.43, abs=0.5)


def test_the_ball_claims_rest_on_ten_stored_seeds_and_the_released_baseline_holds(real, tmp_path):
    real("moca-study/weights")
    opened = session("moca_bouncing_balls", tmp_path, profile="saved", n_seeds=1)
    rows = opened.run(last=opened.find("def n_rescored"))["claimed"]
    for row in (rows["moca (shipped)"], rows["baseline (shipped)"], rows["baseline (released)"]):
        assert len(row["seeds"]) == 10 and row["verdict"] != claims.NOT_COMPARABLE
    assert rows["baseline (released)"]["measured"] == pytest.approx(0.082, abs=0.004)
