import string

import numpy as np
import pandas as pd
import pytest
import torch
from literal import scikit_learn
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from test_classifier import sample

from fslkit import FirthClassifierCV
from fslkit.firth import classifier_cv, penalised

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


@parametrize_with_checks([FirthClassifierCV()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("n_features", "n_classes"), [(3, 2), (3, 3), (80, 3)])
def test_the_fit_is_logistic_regression_at_the_chosen_penalties(n_features, n_classes):
    x, y = sample(40, n_features, n_classes)
    x = StandardScaler().fit_transform(x)
    ours = FirthClassifierCV().fit(x, y)
    theirs = scikit_learn(x, y, ours.lam_, C=1 / ours.l2_, tol=1e-10)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-4)


def test_held_out_scores_equal_those_of_a_plain_loop(monkeypatch):
    monkeypatch.setattr(penalised, "CHUNK", 200)
    x, y = sample(30, n_classes=3)
    folds, lam, l2 = np.arange(30) % 3, np.array([0.3, 0.0]), np.array([5.0, 0.5])
    arrays = (np.c_[x, np.ones(30)], y, np.ones(30), folds, lam, l2)
    found, wrong = classifier_cv._held_out_losses(*map(torch.from_numpy, arrays))
    for candidate in range(2):
        for out in folds == np.arange(3)[:, None]:
            model = scikit_learn(x[~out], y[~out], lam[candidate], C=1 / l2[candidate], tol=1e-10)
            expected = np.square(model.predict_proba(x[out]) - np.eye(3)[y[out]]).sum(1)
            np.testing.assert_allclose(found[candidate, out], expected, atol=3e-3)
            np.testing.assert_array_equal(wrong[candidate, out], model.predict(x[out]) != y[out])


def test_a_gain_at_the_cost_of_a_rare_class_earns_no_credit():
    gains, new_errors = torch.tensor([[[0.2, 0.2, 0.2, -0.4]], [[0, 0, 0, 1]]], dtype=torch.float64)
    equal, unequal, weights = torch.tensor([0, 1, 0, 1]), torch.tensor([0, 0, 0, 1]), torch.ones(4).double()
    assert classifier_cv._credit(gains, new_errors, equal, weights).item() == pytest.approx(0.2)
    assert classifier_cv._credit(gains, new_errors, unequal, weights).item() == pytest.approx(0.4 - 0.8 - 2)


def test_noise_gets_a_strong_penalty_and_a_clean_rule_a_weak_one():
    x, _ = sample(100, 10)
    assert FirthClassifierCV().fit(x, np.arange(100) % 2).l2_ > 3
    assert FirthClassifierCV().fit(x, x[:, 0] - x[:, 1] > 0).l2_ < 0.5


@pytest.mark.filterwarnings("error")
def test_with_one_row_a_class_the_prior_decides():
    x, labels = sample(26, 30)[0], list(string.ascii_lowercase)
    model = FirthClassifierCV().fit(x, labels)
    assert (model.lam_, model.l2_) == pytest.approx((0.0255, 1))
    assert model.predict(x).tolist() == labels


def test_every_fold_trains_on_every_class():
    codes = np.repeat(range(4), [1, 2, 3, 11])
    folds = classifier_cv._enough_folds(codes, 5, np.random.RandomState(0))
    assert folds[0] == -1 and set(folds[1:]) == set(range(5))
    assert all(set(codes[folds != fold]) == set(range(4)) for fold in range(5))
    long = classifier_cv._enough_folds(np.arange(10_000) % 2, 5, np.random.RandomState(0))
    assert (long >= 0).sum() == 2000


def test_units_and_constant_columns_change_no_probability():
    x, y = sample(n_classes=3)
    messy = pd.DataFrame(np.c_[x * [1e-9, 1, 1e9] + [0, 1e4, 0], np.full(60, 0.1)], columns=list("abcd"))
    found, expected = (FirthClassifierCV().fit(each, y).predict_proba(each) for each in (messy, x))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_without_standardising_a_rotation_and_a_shared_unit_change_no_probability():
    x, y = sample(n_classes=3)
    x = x * [1, 5, 0.2]
    turned = 1000 * x @ np.linalg.qr(sample(3, 3)[0]).Q
    found, expected = (FirthClassifierCV(standardise=False).fit(each, y).predict_proba(each) for each in (turned, x))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_balanced_classes_are_equally_likely_where_the_columns_say_nothing():
    x, y = np.ones((12, 2)), np.arange(12) < 2
    assert FirthClassifierCV().fit(x, y).predict_proba(x)[0, 1] < 0.25
    assert FirthClassifierCV(class_weight="balanced").fit(x, y).predict_proba(x)[0, 1] == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize("load", [load_wine, load_digits])
def test_with_five_rows_a_class_it_is_within_a_point_of_logistic_regression(load):
    (x, y), random, gains = load(return_X_y=True), np.random.default_rng(0), []
    for _ in range(3):
        train = np.concatenate([random.permutation(np.flatnonzero(y == c))[:5] for c in set(y)])
        test = np.setdiff1d(np.arange(len(y)), train)
        models = (make_pipeline(StandardScaler(), each) for each in (FirthClassifierCV(), LogisticRegression()))
        ours, theirs = (model.fit(x[train], y[train]).score(x[test], y[test]) for model in models)
        gains.append(ours - theirs)
    assert np.mean(gains) > -0.01


@pytest.mark.parametrize("setting", [{"cv": 1}, {"cv": 2.5}, {"class_weight": {0: 0, 1: 1}}])
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))}=.* is not allowed"):
        FirthClassifierCV(**setting).fit(*sample())
