"""The model of `fslkit stream`, on arrays."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from fslkit.apply.stream import changes, intervals, learned_prior, pruned, regression, season, trend
from fslkit.apply.stream.clock import clock_of_stamps
from fslkit.apply.stream.rows import Series

ROOT = Path(__file__).parents[1]


def series_of(y, x=None, times=None, period=0):
    x = np.empty((len(y), 0)) if x is None else x
    return Series(np.array(y, float), x, np.arange(len(y), dtype=float) if times is None else times, period)


def regress(series):
    return regression.regress(series, 0.01)


def noise(n, seed=0):
    return np.random.default_rng(seed).normal(size=n)


def test_the_learner_equals_a_gaussian_process():
    """With the noise known and nothing wild, its recursion is conditioning on a dense covariance."""
    times, x, y = np.array([0.0, 1, 2, 5, 6, 6, 10, 11]), noise((8, 2)), noise(8, 1)
    numbers = dict.fromkeys(trend.Prior._fields, 1e-30) | dict(weight=1, noise_by_error=1, jump_by_error=1)
    numbers |= dict(white=0.5, deviation=2, deviation_rows=3, level_wander=0.3, slope_by_step=0.4)
    numbers |= dict(slope_rows=1e30, most_rows=1, noise_rows=1e9)
    apart = np.abs(times - times[:, None])
    covariance = 1e8 + 0.4**2 * np.outer(times, times) + 0.3 * np.minimum(times, times[:, None])
    covariance += 2 * np.exp(-apart / 3) + 0.5 * np.eye(8) + x @ x.T

    one, states = torch.ones(1, 1, 1).double(), None
    for t, gap in enumerate(np.diff(times, prepend=0)):
        units = trend.Units(gap * one, one, 0 * one, one, one, one, one, 0 * one, torch.ones(1, 1, 1, 2).double())
        learner, x_t = trend.Trend(trend.Prior.of(numbers), units), torch.tensor(x[None, t])
        parts, state = learner.predict(learner.new_task() if t == 0 else states, x_t)
        log_y, state = learner.update(parts, state, x_t, torch.tensor(y[None, t]))
        states = state.packed()
        if t:
            gain = np.linalg.solve(covariance[:t, :t], covariance[:t, t])
            expected = stats.norm(gain @ y[:t], np.sqrt(covariance[t, t] - gain @ covariance[:t, t]))
            assert [parts.centre.item(), parts.scale.item()] == pytest.approx(
                [expected.mean(), expected.std()], abs=1e-3
            )
            assert log_y.item() == pytest.approx(expected.logpdf(y[t]), abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_the_belief_and_the_best_segmentation_equal_an_enumeration(seed):
    n, hazard = 8, 0.3
    log_y = 2 * noise((n, n), seed)  # by row and run length
    weights, last_runs = {}, np.zeros(n)
    for pattern in itertools.product([False, True], repeat=n - 1):
        runs = list(itertools.accumulate(pattern, lambda run, switch: 0 if switch else run + 1, initial=0))
        weight = np.exp(log_y[range(n), runs].sum()) * np.where(pattern, hazard, 1 - hazard).prod()
        weights[tuple(np.flatnonzero(pattern) + 1)] = weight
        last_runs[runs[-1]] += weight

    state, best_runs = torch.zeros(1, 1, 1).double(), []
    hypotheses = pruned.start(state)
    for t in range(n):
        hypotheses = pruned.advance(hypotheses, state, state.new_tensor([hazard]), n) if t else hypotheses
        hypotheses = pruned.condition(hypotheses, torch.tensor(log_y[t])[hypotheses.run_lengths], hypotheses.states)
        best_runs.append(int(hypotheses.best_run()))
    assert tuple(pruned.switches(best_runs)) == max(weights, key=weights.get)
    np.testing.assert_allclose(hypotheses.log_belief[0].exp(), last_runs / last_runs.sum())
    assert pruned.advance(hypotheses, state, torch.tensor([hazard]), n).states.shape == hypotheses.states.shape


def test_quantiles_invert_the_mixtures_distribution():
    random, levels = np.random.default_rng(0), [0.025, 0.5, 0.975]
    weights, freedom = random.dirichlet(np.ones(4), 20), random.uniform(1, 30, (20, 4))
    centre, scale = 5 * random.normal(size=(20, 4)), random.uniform(0.5, 5, (20, 4))
    found = intervals.quantiles(np.array([weights, freedom, centre, scale]), np.tile(levels, (20, 1)))
    mass = (weights * stats.t.cdf(found.T[..., None], freedom, centre, scale)).sum(-1)
    np.testing.assert_allclose(mass.T, np.tile(levels, (20, 1)), atol=1e-4)


def test_intervals_widen_while_too_many_values_miss():
    too_narrow, y = np.tile(np.array([1, 100, 0, 0.8])[:, None, None], (1, 1000, 1)), noise(1000)
    _, low, high = intervals.Intervals().next(too_narrow, y).T
    assert (np.abs(y) < high[0]).mean() < 0.91 and 0.94 < ((low < y) & (y < high)).mean() < 0.96


@pytest.mark.parametrize("cut", [3, 6, 23, 41])
def test_a_prediction_uses_no_later_row(cut):
    times = np.cumsum(np.random.default_rng(0).choice([1.0, 1, 1, 2], 50))
    x, y = noise((50, 2)), 5 * np.sin(times * np.pi / 2) + 0.2 * times + noise(50, 1)
    y[[1, 12]], x[[0, 7], 0] = np.nan, np.nan
    whole, _ = regress(series_of(y, x, times, period=4))
    y[cut] = 1e6
    short, _ = regress(series_of(y[: cut + 1], x[: cut + 1], times[: cut + 1], period=4))
    pd.testing.assert_frame_equal(short[:cut], whole[:cut])
    np.testing.assert_allclose(short.iloc[cut, :3].astype(float), whole.iloc[cut, :3].astype(float))


@pytest.mark.parametrize("row", [0, 3, 30])
def test_a_wild_value_hides_no_shift_and_widens_no_interval(row):
    y = 20 + noise(120) + 5 * (np.arange(120) >= 80)
    y[row] = 99999999
    result, switches = regress(series_of(y))
    width = result.high - result.low
    assert switches == [80] and width[10:80].max() < 12 and width[35:80].median() < 4.5
    assert result.prediction[5:80].between(17, 23).all()


def test_a_wild_feature_counts_as_missing():
    x = noise((60, 1))
    y, wild, missing = 3 * x[:, 0] + noise(60, 1), x.copy(), x.copy()
    wild[20], missing[20] = 99999999, np.nan
    pd.testing.assert_frame_equal(regress(series_of(y, wild))[0], regress(series_of(y, missing))[0])


def test_a_huge_shift_is_no_wild_value():
    result, switches = regress(series_of(noise(70) + 1e7 * (np.arange(70) >= 40)))
    assert switches == [40] and (result.prediction[43:] - 1e7).abs().max() < 3
    assert (result.high - result.low)[50:].max() < 8


STEPS = np.arange(140.0)
STEADY = {
    "noise": noise(140),
    "line": 0.5 * STEPS + noise(140),
    "exact line": 3 * STEPS,
    "gentle growth": np.exp(STEPS / 250 + 0.01 * noise(140)),
    "constant": np.full(40, 7.0),
}


@pytest.mark.parametrize("name", STEADY)
def test_a_steady_series_is_one_segment_and_beats_the_last_value(name):
    y = STEADY[name]
    result, switches = regress(series_of(y))
    assert switches == [] and np.abs(y - result.prediction)[10:].mean() <= np.abs(np.diff(y))[9:].mean() + 1e-12


@pytest.mark.parametrize(
    ("what", "y", "before", "after"),
    [
        ("level", noise(140) + 2 * (STEPS >= 70), 0, 2),
        ("slope", noise(140) + np.minimum(0.4 * STEPS, 49 - 0.3 * STEPS), 0.4, -0.3),
        ("spread", noise(140) * np.where(STEPS >= 70, 5, 1), 1, 5),
    ],
)
def test_a_switch_is_found_and_named(what, y, before, after):
    _, switches = regress(series_of(y))
    assert switches == pytest.approx([70], abs=5)
    ((change,),) = changes.changes(series_of(y), switches)
    assert change.what == what and change[1:] == pytest.approx((before, after), abs=0.25 * abs(after - before))


@pytest.mark.parametrize(("drift", "jump"), [(0, 0), (0.3, 12)])
def test_a_random_walk_switches_only_where_it_jumps(drift, jump):
    y = (noise(200) + drift).cumsum() + jump * (np.arange(200) >= 120)
    assert regress(series_of(y))[1] == ([120] if jump else [])


@pytest.mark.parametrize("decimals", [0, 2])
def test_frequent_jumps_are_found_and_the_intervals_expect_them(decimals):
    y = (noise(200) + 10 * (np.arange(200) // 5 % 2)).round(decimals)
    result, switches = regress(series_of(y))
    assert len(set(switches) & set(range(5, 200, 5))) >= 36 and len(switches) <= 42
    assert pd.Series(y).between(result.low, result.high)[5:].mean() > 0.92


def test_a_balance_that_is_often_still_is_not_cut_at_every_move():
    random = np.random.default_rng(0)
    moves = (random.random(200) < 0.4) * random.normal(size=200) * random.exponential(size=200)
    assert len(regress(series_of(moves.cumsum()))[1]) < 10


def test_nothing_is_predicted_below_zero_until_a_target_has_been():
    y = np.random.default_rng(0).poisson(np.repeat([0.2, 3], 50)) - 9.0 * (np.arange(100) == 90)
    result, switches = regress(series_of(y))
    assert switches == pytest.approx([50], abs=2) and result.low[5:91].min() == 0 and result.low[91:].min() < 0


def test_a_shutdown_is_a_segment_and_hides_no_small_shift():
    y = 1000 + 10 * noise(140) + 30 * (STEPS >= 100)
    y[30:50] = 0
    assert regress(series_of(y))[1] == pytest.approx([30, 50, 100], abs=1)


def test_uneven_gaps_count_as_time():
    times = np.cumsum(np.random.default_rng(0).choice([1.0, 1, 2, 15], 80))
    y = 2 * times + noise(80)
    result, switches = regress(series_of(y, times=times))
    assert switches == [] and np.abs(y - result.prediction)[20:].mean() < 1.3


def test_a_season_is_learned_where_there_is_one():
    y = 10 * np.sin(STEPS * np.pi / 6) + noise(140) + 6 * (STEPS >= 90)
    result, switches = regress(series_of(y, period=12))
    assert switches == [90] and np.abs(y - result.prediction)[48:90].mean() < 1.4
    assert season.seasonal_part(pd.Series(noise(140)), np.arange(140), 12).abs().mean() < 0.05


@pytest.mark.parametrize("seed", range(12))
def test_awkward_series_get_finite_predictions_inside_their_intervals(seed):
    random = np.random.default_rng(seed)
    y = random.choice([0, 0, 0, 1, -3, 1e9, np.nan], 40) * 10.0 ** random.integers(-12, 12)
    x = np.repeat(random.choice([0, 1, 1e6, np.nan], (40, seed % 3)), 1 + 6 * (seed % 2), axis=1)
    series = series_of(y, x, np.cumsum(random.choice([0, 1e-3, 1, 1, 1e5], 40)), period=4 * (seed % 2))
    result, switches = regress(series)
    result = result[np.flatnonzero(~np.isnan(y))[5] :]
    assert np.isfinite(result).all(axis=None) and result.prediction.between(result.low, result.high).all()
    assert all(np.isfinite(change[1:]).all() for each in changes.changes(series, switches) for change in each)


@pytest.mark.parametrize(
    ("frequency", "period", "unit"),
    [("MS", 12, "month"), ("ME", 12, "month"), ("QS", 4, "month"), ("YS", 0, "year"), ("W", 52, "week")]
    + [("D", 7, "day"), ("h", 24, "hour"), ("15min", 96, "minute"), ("s", 0, "second")],
)
def test_dates_give_their_step_and_season(frequency, period, unit):
    clock = clock_of_stamps(pd.Series(pd.date_range("2001-01-01", periods=30, freq=frequency).delete([4, 5])))
    assert (clock.period, clock.unit) == (period, unit) and clock.times.tolist() == [*range(4), *range(6, 30)]


def test_learning_lowers_the_loss_and_gives_the_shipped_form():
    tool = runpy.run_path(str(ROOT / "tools/learn_series_prior.py"))
    random = np.random.default_rng(0)
    batch = [tool["generated_series"].series(30, random) for _ in range(6)]
    learned, rows = tool["learn"]([batch], n_steps=2), tool["rows_of"](batch)
    after, before = (tool["prediction_loss"](trend.Prior.of(each), rows) for each in (learned, tool["BY_HAND"]))
    assert after < before
    assert all(np.shape(learned_prior.FLEXIBLE[name]) == np.shape(value) for name, value in learned.items())


def test_the_benchmarks_scores_equal_worked_and_known_ones(real, monkeypatch):
    pytest.importorskip("ruptures")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = runpy.run_path(str(ROOT / "benchmarks/stream.py"))
    assert benchmark["covering"]([[50]], [40], 100) == pytest.approx((40 / 50 + 50 / 60) / 2)
    assert benchmark["f1"]([[20, 60], [22]], [24, 80]) == pytest.approx(2 / (3 / 2 + 6 / 5))
    assert benchmark["median_with_interval"](pd.Series(range(1, 13))) == (6.5, 3, 10)
    cases = benchmark["real_cases"](real("changepoints/annotations.json").parent)
    unchanged = pd.DataFrame(benchmark["score_no_change"](*case) for case in cases.values())
    assert unchanged[["covering", "F1"]].mean().tolist() == pytest.approx([0.584, 0.665], abs=1e-3)
