"""`FirthClassifier(lam="exact").summary()`, against R's logistf, firthmodels and a plain profile."""

import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from firthmodels import FirthLogisticRegression
from scipy import optimize, special, stats
from sklearn.exceptions import ConvergenceWarning
from test_classifier import sample

from fslkit import FirthClassifier
from fslkit.firth import exact
from fslkit.firth.loss import log_det_information

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LOGISTF = {
    ("sex2", "case"): {"age": [-1.105981, -1.973788, -0.307425], "dia": [3.096012, 0.774568, 8.030294]},
    ("endometrial", "HG"): {"NV": [2.929273, 0.609724, 7.854632]},
}


def summary(x, y, **options):
    return FirthClassifier("exact").fit(x, y).summary(**options)


def firthmodels(x, y, level=0.95):
    peer = FirthLogisticRegression(gtol=1e-6, xtol=1e-6, max_iter=500).fit(x, y).lrt()
    bounds = peer.conf_int(alpha=1 - level, method="pl", max_iter=500, tol=1e-7)
    return np.c_[np.r_[peer.coef_, peer.intercept_], bounds, peer.lrt_pvalues_]


def plain_statistic(x, y, estimates, place, value, starts):
    """Twice the fall of the penalised log-likelihood, with one coefficient held and the rest found by BFGS."""
    inputs = np.c_[x, np.ones(len(x))]

    def loss(flat):
        log_p = special.log_softmax(np.c_[np.zeros(len(x)), inputs @ flat.reshape(-1, inputs.shape[1]).T], 1)
        p = np.exp(log_p[:, 1:])
        covariances = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None])
        information = np.einsum("iab,ij,ik->ajbk", covariances, inputs, inputs).reshape(len(flat), -1)
        return -log_p[range(len(x)), y].sum() - np.linalg.slogdet(information).logabsdet / 2

    fits = (optimize.minimize(lambda rest: loss(np.insert(rest, place, value)), np.delete(s, place)) for s in starts)
    return 2 * (min(fit.fun for fit in fits) - loss(estimates))


@pytest.mark.parametrize(("name", "target"), LOGISTF)
def test_clinical_tables_match_logistf_and_firthmodels(name, target):
    file = Path(os.environ.get("FSLKIT_DATA", "")) / "logistic" / f"{name}.csv"
    if not file.exists():
        pytest.skip("FSLKIT_DATA has no clinical tables")
    x = pd.read_csv(file)
    y = x.pop(target)
    found = summary(x, y)
    assert list(found) == ["coef", "low", "high", "p"] and list(found.index) == [*x, "intercept"]
    for term, expected in LOGISTF[name, target].items():
        np.testing.assert_allclose(found.loc[term, :"high"], expected, atol=1e-5)
    np.testing.assert_allclose(found, firthmodels(x, y), atol=1e-4)


@pytest.mark.parametrize(("seed", "level"), [(0, 0.95), (1, 0.95), (2, 0.8)])
@pytest.mark.parametrize("separated", [False, True])
def test_generated_tables_match_firthmodels(seed, level, separated):
    x, y = sample(seed=seed)
    if separated:
        x[:, 0] = (x[:, 0] > 0.5) & (y == 1)
    np.testing.assert_allclose(summary(x, y, level=level), firthmodels(x, y, level), atol=1e-4)


def test_of_several_local_maxima_the_profile_takes_the_highest():
    x, y = sample(12, 4, seed=2)
    found, peer = summary(x, y), firthmodels(x, y)
    estimates = found.coef.to_numpy()
    starts = estimates * np.arange(1, 8)[:, None]
    at_ours, at_theirs = (plain_statistic(x, y, estimates, 0, high, starts) for high in (found.high["x0"], peer[0, 2]))
    assert at_ours == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3) and at_theirs < at_ours - 0.1


def test_three_classes_match_a_plain_profile():
    x, y = sample(40, 2, n_classes=3)
    x[:, 0] = (x[:, 0] > 0) & (y > 0)  # separated
    found = summary(x, y)
    assert found.index.tolist() == [(label, term) for label in (1, 2) for term in ("x0", "x1", "intercept")]
    estimates = found.coef.to_numpy()
    for place, row in enumerate(found.itertuples()):
        low, high, zero = (plain_statistic(x, y, estimates, place, at, [estimates]) for at in (row.low, row.high, 0))
        assert [low, high] == pytest.approx([stats.chi2.ppf(0.95, 1)] * 2, abs=1e-4)
        assert row.p == pytest.approx(stats.chi2.sf(zero, 1), abs=1e-5)


def test_the_reference_class_is_stated_and_can_be_chosen():
    x, y = sample(n_classes=3)
    model = FirthClassifier("exact").fit(
        pd.DataFrame(x, columns=["dose", "7", "intercept"]), np.array(["a", "b", "c"])[y]
    )
    first, last = model.summary(), model.summary(reference="c")
    assert (first.attrs["reference"], last.attrs["reference"]) == ("a", "c") and "against 'c'" in str(last)
    assert list(last.loc["a"].index) == ["dose", "7", "intercept", "(intercept)"]
    np.testing.assert_allclose(last.loc["a"], first.loc["c", ["coef", "high", "low", "p"]] * [-1, -1, -1, 1], atol=1e-4)
    np.testing.assert_allclose(first.coef["b"][:3], model.coef_[1] - model.coef_[0])


def test_units_scale_the_intervals_and_weights_count_as_repetitions():
    (x, y), units = sample(), np.array([1e-6, 1, 1e6])
    expected = summary(x, y).to_numpy()
    np.testing.assert_allclose(summary(x * units, y).iloc[:3, :3] * units[:, None], expected[:3, :3], atol=1e-4)
    weights = np.arange(60) % 3
    weighted = pickle.loads(pickle.dumps(FirthClassifier("exact").fit(x, y, weights)))
    np.testing.assert_allclose(weighted.summary(), summary(x.repeat(weights, 0), y.repeat(weights)), atol=1e-6)


def test_a_saturated_table_has_intervals_too():
    x, y = np.repeat([[0.0], [1.0]], 5, 0), np.array([0] * 6 + [1] * 4)
    np.testing.assert_allclose(summary(x, y), firthmodels(x, y), atol=1e-4)


@pytest.mark.parametrize(("offset", "unknown"), [(0, ["x1", "x3", "x4"]), (1, ["x1", "x3", "x4", "intercept"])])
def test_coefficients_that_the_rows_do_not_determine_are_empty(offset, unknown):
    x, y = sample()
    with pytest.warns(UserWarning, match="'x1', 'x3', 'x4'.*collinear"):
        found = summary(np.c_[x, 2 * x[:, 1] + offset, np.full(60, 3.0)], y)
    assert list(found.index[found.isna().all(axis=1)]) == unknown
    np.testing.assert_allclose(found.drop(unknown), summary(x, y).loc[found.index.drop(unknown)], atol=1e-4)


def test_the_value_and_the_score_equal_autograds():
    x, y = sample(20, 3, n_classes=4)
    counts = np.eye(4)[y] * np.arange(1, 21)[:, None]
    weights = torch.linspace(-1, 1, 9, dtype=torch.float64, requires_grad=True)
    inputs, targets = torch.from_numpy(x), torch.from_numpy(counts)
    logits = torch.nn.functional.pad(inputs @ weights.view(3, 3).T, (1, 0))
    value = (targets * logits.log_softmax(1)).sum() + log_det_information(logits, inputs, targets.sum(1)) / 2
    value.backward()
    found = exact.evaluate(weights.detach().numpy(), x, counts)
    np.testing.assert_allclose([found.value, *found.score], [value.item(), *weights.grad])


def test_what_cannot_be_summarised_is_refused_and_what_has_not_converged_warns():
    x, y = sample()
    with pytest.raises(ValueError, match="lam='exact'"):
        FirthClassifier().fit(x, y).summary()
    with pytest.raises(ValueError, match="level=95 is not allowed"):
        summary(x, y, level=95)
    with pytest.raises(ValueError, match=r"reference='a' is not allowed: it must be one of \[0, 1\]"):
        summary(x, y, reference="a")
    with pytest.raises(ValueError, match="too slow for 300 rows and 600 parameters"):
        summary(sample(300, 299)[0], np.arange(300) % 3)
    with pytest.warns(ConvergenceWarning, match="after 1 iterations"):
        FirthClassifier("exact", max_iter=1).fit(x, y)
    with pytest.warns(ConvergenceWarning, match="left empty"):
        assert FirthClassifier("exact").fit(x, y).set_params(max_iter=1).summary().low.isna().all()
