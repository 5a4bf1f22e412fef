import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from firthmodels import FirthLogisticRegression
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fslkit import FirthClassifier
from fslkit.firth.loss import log_det_information

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def sample(n=60, d=3, n_classes=2, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(n, d))
    return x, (x @ random.normal(size=(d, n_classes)) + random.gumbel(size=(n, n_classes))).argmax(1)


@parametrize_with_checks([FirthClassifier(), FirthClassifier(1.0), FirthClassifier("exact")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("separable", [False, True])
def test_exact_agrees_with_firthmodels(seed, separable):
    x, y = sample(seed=seed)
    y = (x[:, 0] > 0).astype(int) if separable else y
    ours = FirthClassifier("exact").fit(x, y)
    theirs = FirthLogisticRegression(gtol=1e-6, xtol=1e-6, max_iter=500).fit(x, y)
    np.testing.assert_allclose(np.r_[ours.coef_[0], ours.intercept_], np.r_[theirs.coef_, theirs.intercept_], atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_default_is_about_as_accurate_as_logistic_regression_on_50_digits(seed):
    (x, y), random = load_digits(return_X_y=True), np.random.default_rng(seed)
    train = np.concatenate([random.permutation(np.flatnonzero(y == digit))[:5] for digit in range(10)])
    models = FirthClassifier(), LogisticRegression(max_iter=1000)
    ours, theirs = (
        model.fit(x[train], y[train]).score(np.delete(x, train, 0), np.delete(y, train)) for model in models
    )
    assert ours > theirs - 0.03


@pytest.mark.parametrize("n_features", [1, 20])
def test_the_default_finds_the_rate_and_the_coefficient_of_a_rare_class(n_features):
    random = np.random.default_rng(0)
    x = random.normal(size=(5000, n_features))
    y = x[:, 0] - 4 + random.logistic(size=5000) > 0
    model = FirthClassifier().fit(x, y)
    assert model.predict_proba(x)[:, 1].mean() == pytest.approx(y.mean(), abs=2e-4)
    assert model.coef_[0, 0] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("n_features", "n_classes"), [(3, 2), (80, 3)])
def test_the_default_is_logistic_regression_on_rescaled_columns_with_half_an_example_more(n_features, n_classes):
    x, y = sample(40, n_features, n_classes)
    scaled = x / np.ptp(x, axis=0)
    scaled /= np.sqrt(scaled.var(0).mean())
    weights = (np.eye(n_classes)[y] + 0.5 / 40).ravel()
    theirs = LogisticRegression(tol=1e-10, max_iter=1000)
    theirs.fit(scaled.repeat(n_classes, 0), np.tile(range(n_classes), 40), weights)
    ours = FirthClassifier().fit(x * np.logspace(-9, 9, n_features), y)
    found = ours.predict_proba(x * np.logspace(-9, 9, n_features))
    np.testing.assert_allclose(found, theirs.predict_proba(scaled), atol=1e-5)


def test_only_an_exact_fit_keeps_its_training_rows():
    x, y = sample()
    refitted = FirthClassifier("exact").fit(x, y).set_params(lam="auto")
    for model in (FirthClassifier(), FirthClassifier(1.0), FirthClassifier("exact"), refitted):
        stored = pickle.dumps(model.fit(x, y))
        assert any(value.tobytes() in stored for value in x.ravel()) == (model.lam == "exact")


def test_worked_values():
    x, y = np.arange(1, 7)[:, None], [0, 0, 0, 1, 1, 1]
    exact = FirthClassifier("exact").fit(x, y)
    assert [exact.coef_.item(), exact.intercept_.item()] == pytest.approx([1.1289125, -3.9511937], abs=1e-5)
    assert FirthClassifier(1 / 3).fit(x, y).coef_.item() == pytest.approx(1.1174490, abs=1e-5)


@pytest.mark.parametrize("jitter", [0, 1e-7])  # distinct rows take the general path, and equal ones the closed form
def test_exact_adds_one_half_to_each_count(jitter):
    counts = np.array([[5, 0, 0], [1, 3, 2]])
    x = np.repeat([0.0, 1.0], counts.sum(1)) + jitter * np.arange(11)
    found = FirthClassifier("exact").fit(x[:, None], np.repeat([0, 1, 2] * 2, counts.ravel())).predict_proba([[0], [1]])
    np.testing.assert_allclose(found, (counts + 0.5) / (counts.sum(1, keepdims=True) + 1.5), atol=1e-5)


def test_log_det_differs_from_the_pseudo_determinant_by_a_constant():
    x, weights, gaps = torch.randn(9, 2).double(), torch.rand(9).double(), []
    for logits in torch.randn(2, 9, 3).double():
        terms = zip(weights, logits.softmax(1), x, strict=True)
        information = sum(w * torch.kron(p.diag() - p.outer(p), row.outer(row)) for w, p, row in terms)
        gaps.append(torch.linalg.eigvalsh(information)[2:].log().sum() - log_det_information(logits, x, weights))
    torch.testing.assert_close(*gaps)


def test_short_form_is_logistic_regression_on_smoothed_labels():
    x, y = sample(n_classes=3)
    weights = (np.eye(3)[y] + 0.5 / 3).ravel()
    theirs = LogisticRegression(C=1e12, tol=1e-10).fit(x.repeat(3, 0), np.tile(range(3), len(x)), weights)
    np.testing.assert_allclose(FirthClassifier(0.5).fit(x, y).coef_, theirs.coef_, atol=1e-5)


@pytest.mark.parametrize(("lam", "own"), [(1, 0.6), ("exact", 3 / 7)])
def test_fewer_rows_than_features_gives_the_smallest_weights_that_fit(lam, own):
    x, y = sample(10, 2000)[0], np.arange(10) % 5
    model = FirthClassifier(lam).fit(x, y)
    np.testing.assert_allclose(model.predict_proba(x)[range(10), y], own)
    centred = x - x.mean(0)
    np.testing.assert_allclose(model.coef_ @ np.linalg.pinv(centred) @ centred, model.coef_, atol=1e-10)


@pytest.mark.parametrize("lam", [0.1, "exact"])
def test_collinear_constant_and_badly_scaled_columns_change_no_probability(lam):
    x, y = sample(n_classes=3)
    messy = np.c_[x * [1e-9, 1, 1e9] + [0, 1e4, 0], 2 * x[:, 1], x[:, 0] - x[:, 2], np.full(60, 0.1)]
    messy = np.c_[messy, np.where(y == 0, 0.1 + 0.2, 0.3)]  # rounding error that happens to give the label away
    found, expected = (FirthClassifier(lam).fit(each, y).predict_proba(each) for each in (messy, x))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_it_works_in_a_search_over_a_pipeline_with_a_data_frame_and_text_labels():
    iris = load_iris(as_frame=True)
    labels = pd.Series(iris.target_names[iris.target])
    pipeline = make_pipeline(StandardScaler(), FirthClassifier())
    search = GridSearchCV(pipeline, {"firthclassifier__lam": [0.1, "exact"]}, cv=3).fit(iris.data, labels)
    assert search.best_score_ > 0.9 and search.predict(iris.data[:1])[0] == "setosa"


def test_it_warns_when_it_has_not_converged():
    x, y = sample()
    for lam in ("auto", 1.0):
        with pytest.warns(ConvergenceWarning, match="after 1 iterations"):
            FirthClassifier(lam, max_iter=1).fit(x, y)
    with pytest.warns(ConvergenceWarning, match="separable"):
        assert np.isfinite(FirthClassifier(0).fit(x, x[:, 0] > 0).coef_).all()


def test_bad_settings_and_too_large_an_exact_problem_are_refused():
    with pytest.raises(ValueError, match="lam='Exact' is not allowed"):
        FirthClassifier("Exact").fit(*sample())
    with pytest.raises(ValueError, match="short form, which is close to it at lam=2.5"):
        FirthClassifier("exact").fit(sample(1000, 99)[0], np.arange(1000) % 50)
    with pytest.raises(ValueError, match="too slow for 1,000 rows and 2,929 parameters"):
        FirthClassifier("exact").fit(sample(1000, 100)[0], np.arange(1000) % 30)
