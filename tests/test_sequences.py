"""MOCA on a user's own sequences, and the bound on hypotheses that lets it take long ones."""

import math
import re
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fslkit import _files, moca
from fslkit.apply import sequences
from fslkit.apply.sequences import pieces
from fslkit.datasets import sinusoids
from fslkit.runs import storage

HAZARD, DEVIATIONS = 0.1, np.array([100.0, 0.2])


def switching(n_rows, seed=0):
    """Two targets in very different units, whose levels jump together, and an input that adds to both."""
    rng = np.random.default_rng([seed, n_rows])
    task, x = np.cumsum(rng.random(n_rows) < HAZARD), rng.normal(size=(n_rows, 1))
    levels = rng.normal(size=(task[-1] + 1, 2))[task]
    return 5 * x + 30, (10 * (levels + x) + rng.normal(size=(n_rows, 2))) * DEVIATIONS + [5e4, 0]


def briefly(pairs, **options):
    return sequences.train(pairs, **dict(n_steps=1, longest=10) | options)


def test_it_learns_the_noise_and_the_hazard_from_unequal_sequences_with_gaps():
    pairs = [switching(n_rows) for n_rows in (900, 7, 1500)]
    pairs[0][1][::11, 0] = pairs[2][0][100:130] = np.nan
    model = sequences.train(pairs, n_steps=80, longest=20, n_hypotheses=8, n_features=2)
    assert model.hazard == pytest.approx(HAZARD, rel=0.3)
    assert model.noise.sqrt().numpy() == pytest.approx(DEVIATIONS, rel=0.3)


def test_the_training_loss_is_that_of_the_live_filter_after_a_save(tmp_path):
    model = briefly([switching(60)])
    sequences.save(model, tmp_path / "model.pt")
    loaded = sequences.load(tmp_path / "model.pt")
    assert loaded.hazard == model.hazard and torch.equal(loaded.noise, model.noise)

    x, y = switching(30, seed=1)
    y[4, 1] = np.nan
    online, losses = moca.Online(loaded, loaded.hazard, n_hypotheses=5), []
    for x_t, y_t in zip(x, y, strict=True):
        weights, predictions = online.predict(x_t)
        normal = torch.distributions.Normal(predictions[..., 0], predictions[..., 1].sqrt(), validate_args=False)
        losses.append(-(weights @ normal.log_prob(torch.tensor(y_t)).sum(1).exp()).log().nan_to_num())
        online.update(x_t, y_t)
    torch.testing.assert_close(model.losses(torch.tensor(x)[None], torch.tensor(y)[None], 5)[0], torch.stack(losses))


def test_arrays_tensors_lists_and_frames_give_one_model_and_leave_the_global_generator_alone():
    x, y = switching(60)
    y = y[:, :1]
    y[3] = np.nan
    nullable = pd.DataFrame(y).astype("Float64")
    forms = [(x, y), (torch.tensor(x), torch.tensor(y[:, 0])), [x.tolist(), y.tolist()], (pd.Series(x[:, 0]), nullable)]
    state = torch.get_rng_state()
    first, *others = (briefly([pair]).state_dict() for pair in forms)
    for other in others:
        torch.testing.assert_close(other, first)
    assert torch.equal(state, torch.get_rng_state())


def test_the_pieces_hold_every_whole_row_once_and_in_order():
    rows = np.arange(130.0)
    gappy = np.where((rows >= 20) & (rows < 50), np.nan, rows)
    cut = pieces.cut([(gappy[:123], rows[:123]), (rows[:0], rows[:0]), (rows[123:], rows[123:])], longest=12)
    assert cut.x.shape[1] <= 12 and cut.x.isfinite().all() and cut.is_labelled().any(1).all()
    assert (
        cut.y[cut.is_labelled()][:, 0].tolist() == cut.x[cut.is_labelled()][:, 0].tolist() == [*rows[:20], *rows[50:]]
    )


X, Y = switching(60)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ((X, Y), "Sequence 0 is not a pair"),
        ([], "have 0 rows with no NaN"),
        ([(X, Y[1:])], r"x of shape \(60, 1\) and y of shape \(59, 2\)"),
        ([(X, Y), (X, Y[:, 0])], "The y of sequence 1 has 1 columns, and that of sequence 0 has 2"),
        ([(X[None], Y[None])], r"The x of sequence 0 has the shape \(1, 60, 1\)"),
        ([(["a"] * 60, Y)], "The x of sequence 0 must hold only numbers"),
        ([(pd.date_range("2020", periods=60), Y)], "The x of sequence 0 must hold only numbers"),
        ([(X, Y * math.inf)], "The y of sequence 0 holds an infinity"),
        ([(X, Y * [1, math.nan])], "have 0 rows with no NaN, of 60 in all"),
        ([(pd.DataFrame({"a": X[:, 0], "day": pd.date_range("2020", periods=60)}), Y)], r"the columns \['day'\]"),
        ([(X, pd.DataFrame(Y, columns=names)) for names in (["a", "b"], ["a", "c"])], r"1 has the columns \['a', 'c'"),
        ([(X, pd.DataFrame(Y, columns=["a", "a"]))], r"each of \['a'\] once"),
    ],
)
def test_bad_sequences_are_refused_by_name(pairs, message):
    with pytest.raises(ValueError, match=message):
        sequences.train(pairs)


def test_named_columns_are_matched_by_name_in_training_and_live(tmp_path):
    table = pd.DataFrame(np.hstack([X, X**2, Y]), columns=["a", "b", "u", "v"]).assign(day="Monday")
    in_order, swapped = (table[["a", "b"]], table[["u", "v"]]), (table[["b", "a"]], table[["v", "u"]])
    sequences.save(briefly([in_order, swapped]), tmp_path / "model.pt")
    model = sequences.load(tmp_path / "model.pt")
    torch.testing.assert_close(model.state_dict(), briefly([in_order, in_order]).state_dict())

    by_name, by_position = moca.Online(model, 0.1), moca.Online(model, 0.1)
    for (_, row), x, y in zip(table.head().iterrows(), *(part.head().to_numpy() for part in in_order), strict=True):
        for form in (row, row[["b", "a"]], row.to_dict(), row[["a", "b"]].to_numpy()):
            torch.testing.assert_close(by_name.predict(form), by_position.predict(x))
        assert by_name.update(row, row[["v", "u"]]) == by_position.update(x, y)
    with pytest.raises(ValueError, match=r"lacks \['b'\]"):
        by_name.predict({"a": 1.0, "c": 2.0})
    with pytest.raises(ValueError, match="An input is NaN"):
        by_name.predict([1.0, math.nan])


def test_a_forecasts_mean_and_deviation_are_those_of_the_mixture():
    weights, predictions = torch.tensor([0.2, 0.8]), torch.tensor([[[1.0, 4.0]], [[-2.0, 0.25]]])
    normals = torch.distributions.Normal(predictions[:, 0, 0], predictions[:, 0, 1].sqrt())
    expected = torch.distributions.MixtureSameFamily(torch.distributions.Categorical(weights), normals)
    found = moca.Mixture(weights, predictions).mean_and_deviation()
    torch.testing.assert_close(found, (expected.mean[None], expected.stddev[None]))
    with pytest.raises(ValueError, match="does not predict a mean"):
        moca.Mixture(weights, predictions[:, 0]).mean_and_deviation()


def test_a_point_of_the_wrong_shape_is_refused_by_name_and_changes_nothing(generator):
    online = moca.Online(briefly([(X, Y)]), 0.1)
    with pytest.raises(ValueError, match=r"target must have the shape \(2,\), since n_targets=2. Got \(3,\)"):
        online.update([1.0], [1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match=r"input must have the shape \(1,\), since n_inputs=1. Got \(2,\)"):
        online.predict([1.0, 2.0])
    assert online.update(1.0, [1.0, 2.0]) == 1

    alpaca, pcoc, x = moca.ALPaCA(nn.Identity(), 3), moca.PCOC(nn.Identity(), 3, n_way=2), torch.ones(4, 5, 3)
    for learner, inputs, labels, message in [
        (alpaca, x, x[..., :2], r"label must have the shape \(1,\), since n_outputs=1. Got \(2,\)"),
        (alpaca, x[..., :2], x[..., :1], r"input must have the shape \(3,\), since n_features=3"),
        (alpaca, x, x[:, 1:, :1], r"are \(4, 5, 3\) and \(4, 4, 1\)"),
        (pcoc, x[..., :1], x[..., 0], r"input must have the shape \(3,\)"),
        (pcoc, x, x[..., :2], "must be one class number"),
    ]:
        with pytest.raises(ValueError, match=message):
            moca.run_filter(learner, inputs, labels, 0.1, generator)
    y = torch.randn(4, 5, 1)
    torch.testing.assert_close(*(moca.run_filter(alpaca, x, each, 0.1, generator) for each in (y, y[..., 0])))


def test_a_file_of_another_kind_is_neither_loaded_nor_replaced(tmp_path):
    storage.save(path := tmp_path / "other.pt", {"state": {}, "about": {}})
    with pytest.raises(ValueError, match="not a model from sequences"):
        sequences.load(path)
    with pytest.raises(FileExistsError):
        sequences.save(sequences.Model(1, 1, 1), path)


def test_the_manuals_lines_run_in_two_processes(tmp_path, monkeypatch):
    page = (_files.HOME / "docs/sequences.md").read_text(encoding="utf-8")
    training, live = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(training.replace("n_steps=300", "n_steps=20, longest=20"), {})
    lines = subprocess.run([sys.executable, "-c", live], capture_output=True, text=True, check=True).stdout.splitlines()
    _, steady, switched = (float(line.split()[-2]) for line in lines)
    assert steady < 0.1 and switched > 0.9


@pytest.mark.parametrize("hazard", [0.01, 0.1])
def test_a_bound_of_twenty_hypotheses_moves_the_sinusoids_loss_by_under_a_hundredth(hazard, generator):
    weights = storage.shipped_weights("moca/sinusoid/alpaca")
    learner = moca.curve_learner(weights.about["n_features"]).requires_grad_(False)
    learner.load_state_dict(weights.state)
    batch = sinusoids.sample(16, 150, hazard, generator)
    x, y = batch.x, batch.y
    exact, bounded = (moca.run_filter(learner, x, y, hazard, generator, n_hypotheses=n) for n in (None, 20))
    assert bounded.log_prior.shape == (16, 150, 20)
    torch.testing.assert_close(bounded.log_prior[:, :20], exact.log_prior[:, :20, :20])
    assert bounded.losses().mean().item() == pytest.approx(exact.losses().mean().item(), rel=0.01)
    with pytest.raises(ValueError, match="needs every run length"):
        bounded.given(5)


def test_with_a_bound_what_backward_keeps_grows_only_with_the_length(generator):
    def n_kept(length, n_hypotheses):
        sizes, x = [], torch.randn(1, length, 2)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()), lambda _: None):
            moca.run_filter(moca.ALPaCA(nn.Identity(), 2, 2), x, x, 0.1, generator, n_hypotheses=n_hypotheses)
        return sum(sizes)

    assert n_kept(300, 5) < 12 * n_kept(30, 5) and n_kept(300, None) > 50 * n_kept(30, None)


@pytest.mark.parametrize("n_points", [0, 3])
def test_the_basketball_benchmarks_window_is_the_filters_own(n_points, generator):
    window = runpy.run_path(str(_files.HOME / "benchmarks/basketball.py"))["window"](n_points)
    learner, x = moca.ALPaCA(nn.Identity(), 2, 2).double(), torch.randn(2, 12, 2).double()
    expected = moca.run_filter(learner, x, x.roll(1, 1), 0.1, generator).given(n_points).losses()
    torch.testing.assert_close(moca.run_filter(learner, x, x.roll(1, 1), 0.1, generator, **window).losses(), expected)
