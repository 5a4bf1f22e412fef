"""`fslkit firth`, from the command line. test_tables.py has the forms that a table may take."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fslkit import FirthClassifier, cli
from fslkit.apply.firth import comparison as folds_and_models
from fslkit.apply.firth import separation, text
from fslkit.apply.firth.forest import forest
from fslkit.firth import _summary, classifier_cv
from fslkit.plots.style import data_of

ESTIMATES = ["coef", "low", "high", "p"]


@pytest.fixture
def firth(tmp_path, monkeypatch, capsys):
    """Runs the command on a table. Returns what it printed and, unless it refused, the two tables that it wrote."""
    monkeypatch.setattr(folds_and_models, "MAX_REPEATS", 1)
    monkeypatch.setattr(classifier_cv, "_LOG10_L2", (0.0,))  # test_classifier_cv.py has the whole search
    monkeypatch.setattr(classifier_cv, "_LAM_PRIOR", {0.0: 1.0})

    def run(table, *options, plot=False):
        table.to_csv(tmp_path / "in.csv", index=False)
        out = tmp_path / "out.csv"
        with monkeypatch.context() as patch:
            if not plot:  # drawing takes most of the time
                patch.setattr("fslkit.apply.firth._draw", lambda *_: [])
            code = cli.main(["firth", str(tmp_path / "in.csv"), "--target", "y", "--out", str(out), *options])
        assert (code, out.exists()) in [(0, True), (2, False)]
        printed = "".join(capsys.readouterr())
        if code:
            return printed
        coefficients = pd.read_csv(tmp_path / "out.coefficients.csv", dtype={"class": str, "against": str})
        return printed, pd.read_csv(out, index_col="model"), coefficients.set_index("term")

    return run


def patients(n=60):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.normal(60, 10, n).round(1), "dose": random.uniform(0, 4, n).round(2)})
    table["ward"] = random.choice(["east", "north", "west"], n, p=[0.25, 0.5, 0.25])
    return table.assign(y=np.where(table.dose - 2 + random.logistic(size=n) > 0, "yes", "no"))


def test_it_gives_the_summary_and_scikit_learns_own_cross_validation(firth, tmp_path):
    table = patients().sort_values(["age", "dose"])
    printed, comparison, coefficients = firth(table, plot=True)
    x, y = table[["age", "dose"]].assign(east=table.ward == "east", west=table.ward == "west"), table.y == "yes"
    assert list(coefficients.index) == ["age", "dose", "ward = east", "ward = west", "intercept"]
    assert set(coefficients["class"] + " " + coefficients.against) == {"yes no"}
    np.testing.assert_allclose(coefficients[ESTIMATES], FirthClassifier("exact").fit(x, y).summary(), atol=1e-5)
    np.testing.assert_allclose(coefficients.step[:4], [table.age.std(), table.dose.std(), 1, 1])

    splits = folds_and_models.splits(pd.factorize(y)[0], np.random.RandomState(0))
    losses = {}
    for name, model in {"Firth": FirthClassifier("exact"), "L2 logistic": LogisticRegression()}.items():
        scoring = ["accuracy", "neg_log_loss"]
        scores = cross_validate(make_pipeline(StandardScaler(), model), x, y, cv=splits, scoring=scoring)
        losses[name] = -scores["test_neg_log_loss"]
        assert comparison.accuracy[name] == pytest.approx(100 * scores["test_accuracy"].mean())
        assert comparison.log_loss[name] == pytest.approx(losses[name].mean(), abs=1e-4)
    differences = losses["Firth"] - losses["L2 logistic"]
    half_width = stats.t.ppf(0.975, 4) * differences.std(ddof=1) * np.sqrt(1 / 5 + 1 / 4)
    assert comparison.log_loss_minus_l2_high["Firth"] == pytest.approx(differences.mean() + half_width, abs=1e-4)
    assert "not separated" in printed and "Does Firth's penalty help to predict? " in printed
    assert (tmp_path / "out.plot.png").read_bytes().startswith(b"\x89PNG")
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in tmp_path.iterdir())


def test_units_and_columns_that_say_nothing_new_change_nothing(firth):
    table = patients()
    _, expected, coefficients = firth(table)
    messy = table.assign(age=table.age * 1e6 + 5, dose=table.dose / 1e4, patient_id=range(900, 960), site=1)
    printed, found, scaled = firth(messy.assign(months=12 * table.age, name=[f"p{row}" for row in range(60)]))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    drawn, expected_drawn = (data_of(forest(each.reset_index(), "y"))[ESTIMATES] for each in (scaled, coefficients))
    np.testing.assert_allclose(drawn, expected_drawn, atol=1e-4)
    assert "patient_id (an identifier), site (the same in every row), name (text" in printed
    assert "a linear function of earlier columns: months." in printed


def test_the_order_of_rows_or_columns_and_the_reference_do_not_change_the_comparison(firth):
    table = patients().assign(age=lambda table: table.age // 20, dose=lambda table: table.dose // 2)  # many ties
    _, expected, _ = firth(table)
    np.testing.assert_allclose(firth(table.sort_values("y"))[1], expected, atol=1e-6)
    np.testing.assert_allclose(firth(table.iloc[:, ::-1])[1], expected, atol=1e-4)
    np.testing.assert_allclose(firth(table[::-1], "--reference", "yes")[1], expected, atol=1e-6)


def test_a_baseline_can_be_chosen_and_is_named(firth):
    _, _, usual = firth(patients())
    _, _, found = firth(patients(), "--baseline", "Ward", "East")
    assert usual.baseline["ward = east"] == "north" and found.baseline["ward = north"] == "east"
    assert found.coef["ward = north"] == pytest.approx(-usual.coef["ward = east"], abs=1e-4)
    labels = [label.get_text() for label in forest(found.reset_index(), "y").axes[0].get_yticklabels()]
    assert labels == ["age", "dose", "ward = north (against east)", "ward = west (against east)"]


def test_it_points_out_what_a_statistician_would(firth):
    random = np.random.default_rng(0)
    table = patients(24).assign(age=random.permutation(24) + 40, MRN=random.choice(10**6, 24, replace=False))
    table = table.assign(ounces=(table.dose / 28.35).round(3), count=random.integers(1, 9, 24))
    table = table.assign(
        y=table.age > 50, kids=["0", "1", "2", "1"] * 5 + ["0", "1", "2", "3+"], 体重=random.random(24)
    )
    printed, _, coefficients = firth(table, plot=True)
    assert "age" in coefficients.index and "MRN (an identifier)" in printed
    for words in (
        "columns: ounces.",
        "'count' is a feature",
        "name the column in --categories",
        "shows boxes",
        "use Firth's",
    ):
        assert words in printed


def test_an_identifier_cannot_give_away_the_labels_of_a_sorted_file(firth):
    table, names = patients().sort_values("y"), ["customer_id", "patientid", "ticket"]
    numbers = 990 + np.random.default_rng(0).integers(1, 40, 60).cumsum()
    printed, found, _ = firth(table.assign(**dict.fromkeys(names, [f"{number:,}" for number in numbers])))
    pd.testing.assert_frame_equal(found, firth(table)[1])
    assert all(f"{name} (an identifier" in printed for name in names)


def test_a_quantity_that_the_file_is_sorted_by_stays_a_feature(firth):
    table = patients().sort_values("dose").assign(rent=500 + np.arange(60) ** 2)
    assert "rent" in firth(table)[2].index


def test_it_says_when_the_columns_predict_nothing(firth):
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(40, 12))).add_prefix("x").assign(y=[0, 1] * 20)
    assert "a lower log loss than predicting the class frequencies" in firth(noise)[0]
    assert "a lower log loss than" not in firth(noise.assign(y=noise.x0 > 0), "--features", "x0")[0]


def test_incomplete_rows_and_a_column_that_is_mostly_missing_are_left_out(firth):
    table = patients().assign(y=lambda table: (table.y == "yes").astype(int).astype(str))
    gaps = table.assign(lab=table.age.where(table.index < 20) % 7)
    gaps["age"] = gaps.age.astype(object)
    gaps.loc[3, "age"], gaps.loc[4, "ward"], gaps.loc[5, "y"], gaps.loc[6, "y"] = "about 60", None, None, "?"
    printed, *found = firth(gaps)
    for ours, expected in zip(found, firth(table.drop([3, 4, 5, 6]))[1:], strict=True):
        pd.testing.assert_frame_equal(ours, expected)
    assert "lab (missing in most rows)" in printed and "left out: 2, which leaves 56." in printed


def test_a_class_of_one_row_a_rare_category_and_coded_categories(firth):
    table = patients().assign(stage=np.arange(60) % 3 + 1)
    table.loc[0, "y"], table.loc[1, "ward"] = "=1+1", "$annex$^"
    options = ["--features", "dose", "ward", "--categories", "stage", "--reference", "Yes"]
    printed, comparison, coefficients = firth(table, *options, plot=True)
    assert list(coefficients["class"].unique()) == ["'=1+1", "no"] and set(coefficients.against) == {"yes"}
    assert {"ward = $annex$^", "stage = 2", "stage = 3"} < set(coefficients.index)
    assert np.isfinite(coefficients[ESTIMATES]).all(axis=None) and np.isfinite(comparison).all(axis=None)
    assert "never scored: =1+1." in printed and "$annex$^ (1)" in printed and "separated in part" in printed


def test_a_wide_table_is_compared_without_coefficients(firth):
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 30))).add_prefix("gene").assign(y=[0, 1] * 6)
    printed, comparison, coefficients = firth(wide)
    assert np.isfinite(comparison).all(axis=None) and coefficients.coef.isna().all()
    assert "completely separated" in printed and "too few rows" in printed and "only 12 rows to score" in printed


def test_past_the_limit_of_the_intervals_it_gives_the_estimates(firth, monkeypatch):
    table = patients().assign(y=lambda table: table.ward).drop(columns="ward")
    expected = firth(table)[2]
    monkeypatch.setattr(_summary, "MAX_WORK", 10)
    printed, _, found = firth(table)
    np.testing.assert_allclose(found.coef, expected.coef)
    assert found.low.isna().all() and "would take too long" in printed


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"y": lambda table: table.dose}, [], "looks like a quantity"),
        ({"y": "yes"}, [], "has only 'yes'. Two classes are needed"),
        ({"y": None}, [], "is empty"),
        ({"y": [f"p{row}" for row in range(60)]}, [], "the limit is 30 classes"),
        ({"age": lambda table: table.age.where(table.y == "no")}, ["--features", "age"], "--features without 'age'"),
        ({"age": 1, "dose": 1, "ward": "east"}, [], "no column to predict from"),
        ({}, ["--reference", "maybe"], "The classes are: no, yes."),
        ({}, ["--baseline", "ward", "south"], "Its categories are: east, north, west."),
        ({}, ["--baseline", "age", "60"], "not among the categories: ward."),
        ({}, ["--categories", "dos"], "Did you mean 'dose'?"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_its_cause(firth, change, options, message):
    assert message in firth(patients().assign(**change), *options)


def test_too_large_a_table_is_refused(firth):
    table = pd.DataFrame(np.random.default_rng(0).integers(9, size=(600, 50))).add_prefix("x")
    assert "600 rows and 1,479 parameters" in firth(table.assign(y=np.arange(600) % 30), "--categories", "y")


@pytest.mark.parametrize("name", ["out.csv", "out.coefficients.csv"])
def test_the_input_is_never_overwritten(tmp_path, capsys, name):
    patients().to_csv(tmp_path / name)
    assert cli.main(["firth", str(tmp_path / name), "--target", "y", "--out", str(tmp_path / "out.csv")]) == 2
    assert "is the input" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["out.csv", "out.coefficients.csv", "out.plot.png"])
def test_a_file_of_the_users_own_is_never_replaced(tmp_path, capsys, name):
    patients().to_csv(tmp_path / "in.csv")
    (tmp_path / name).write_text("mine")
    assert cli.main(["firth", str(tmp_path / "in.csv"), "--target", "y", "--out", str(tmp_path / "out.csv")]) == 2
    assert f"{name} is in the way" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", name} and (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("x", "codes", "kind"),
    [
        ([1, 2, 3, 4], [0, 0, 1, 1], "complete"),
        ([1, 2, 2, 4], [0, 0, 1, 1], "quasi-complete"),
        ([1, 3, 2, 4], [0, 0, 1, 1], "none"),
        ([1, 2, 3, 4, 5, 6], [1, 1, 0, 0, 2, 2], "complete"),
        ([1, 2, 3, 5, 4, 6], [1, 1, 0, 0, 2, 2], "quasi-complete"),
        ([1, 9, 3, 4, 5, 6], [1, 1, 0, 0, 2, 2], "none"),
    ],
)
@pytest.mark.parametrize("shortcut", [True, False])
def test_separation_on_a_line(x, codes, kind, shortcut, monkeypatch):
    if not shortcut:
        monkeypatch.setattr(separation, "_fits_every_row", lambda x, codes: False)
    x, codes = np.array(x) * 1e-7, np.array(codes)
    assert separation.separation(x[:, None], codes) == kind
    assert separation.separates_alone(x, codes) == (kind != "none")


def test_columns_can_separate_together_and_not_alone():
    x, codes = np.array([[0, 1], [2, 3], [1, 0], [3, 2]]), np.array([0, 0, 1, 1])
    assert separation.separation(x, codes) == "complete"
    assert not any(separation.separates_alone(column, codes) for column in x.T)


@pytest.mark.parametrize(("shift", "word"), [(-0.3, "Yes"), (0.01, "Not clearly"), (0.3, "No")])
def test_the_answer_follows_the_paired_interval(shift, word):
    scores = pd.DataFrame({"split": range(10)}).merge(
        pd.DataFrame({"model": list(folds_and_models.MODELS)}), how="cross"
    )
    noise = 0.1 * (-1) ** scores.split
    scores["log_loss"] = 1 + scores.split + (scores.model == "Firth") * (shift + noise)
    answer = text.answer(folds_and_models.compare(scores.assign(accuracy=80, n_train=40, n_test=10)))
    assert f"? {word}: " in answer and "accuracy is not clearly different" in answer


def test_a_plain_fit_that_collapses_in_one_fold_gets_a_probably():
    scores = pd.DataFrame({"split": range(10)}).merge(
        pd.DataFrame({"model": list(folds_and_models.MODELS)}), how="cross"
    )
    scores["log_loss"] = 0.5 + 20 * ((scores.model == folds_and_models.PLAIN) & (scores.split == 0))
    answer = text.answer(folds_and_models.compare(scores.assign(accuracy=80, n_train=40, n_test=10)))
    assert "? Probably: its log loss of 0.500" in answer and "regression's 2.500" in answer
