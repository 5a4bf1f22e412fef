"""`fslkit stream`, from the command line. test_tables.py has the forms that a table may take."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from fslkit import cli
from fslkit.apply.stream import columns, stream_file
from fslkit.plots import streams

NO_FIGURE = SimpleNamespace(savefig=lambda path, dpi: path.touch())


@pytest.fixture
def stream(tmp_path, monkeypatch):
    """Runs the command on a table or on text. Returns its output file, or None if it refuses."""

    def run(table, *options, target="y", plot=False):
        content = table.to_csv(index=False) if isinstance(table, pd.DataFrame) else table
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        out = tmp_path / "out.csv"
        out.unlink(missing_ok=True)
        with monkeypatch.context() as patch:
            if not plot:  # drawing takes most of the time
                patch.setattr(streams, "predictions", lambda *_: NO_FIGURE)
            code = cli.main(["stream", str(tmp_path / "in.csv"), "--target", target, "--out", str(out), *options])
        assert (code, out.exists()) in [(0, True), (2, False)]
        return pd.read_csv(out) if code == 0 else None

    return run


def lines(n=120):
    """The slope and the level change half way."""
    random = np.random.default_rng(0)
    x, late = random.normal(size=n).round(2), np.arange(n) >= n // 2
    return pd.DataFrame({"x": x, "y": (np.where(late, 6 - 2 * x, x) + 0.2 * random.normal(size=n)).round(2)})


def clusters(n=120):
    """The two labels trade places half way."""
    random = np.random.default_rng(0)
    side = random.integers(2, size=n)
    labels = np.array(["cat", "dog"])[side ^ (np.arange(n) >= n // 2)]
    return pd.DataFrame({"x": (6 * side + random.normal(size=n)).round(2), "y": labels})


def test_regression_finds_the_switch_and_covers_the_target(stream, tmp_path, capsys):
    table = lines()
    result = stream(table, plot=True)
    assert list(result) == ["row", "prediction", "low", "high", "switch_probability", "run_length", "segment"]
    assert result.row[result.switch_probability > 0.5].tolist() == [60]
    assert (result.prediction - table.y).abs().median() < 0.2
    assert 0.9 < table.y.between(result.low, result.high)[5:].mean() < 1 and (result.high - result.low).median() < 1.2
    assert result.segment.tolist() == [0] * 60 + [1] * 60 and (tmp_path / "out.plot.png").stat().st_size
    printed = capsys.readouterr().out
    assert "Regression of 'y'" in printed and "effect of 'x' from 1.0 to -2.0" in printed


def test_classification_finds_the_switch(stream, capsys):
    table = clusters()
    result = stream(table, plot=True)
    assert (result.prediction == table.y).mean() > 0.94 and result.switch_probability.idxmax() == 60
    assert result.segment.tolist() == [0] * 60 + [1] * 60
    assert "Classification of 'y'" in capsys.readouterr().out


@pytest.mark.parametrize("noise", [0, 1])
def test_whole_numbers_without_features_give_level_shifts(stream, noise, capsys):
    y = np.repeat([100, 130, 90], 30) + noise * np.random.default_rng(0).integers(-2, 3, 90)
    result = stream(pd.DataFrame({"day": pd.date_range("2024-01-01", periods=90), "note": "fine", "y": y}), plot=noise)
    assert result.row[result.switch_probability > 0.5].tolist() == [30, 60]
    assert "at rows: 30, 60." in capsys.readouterr().out and result.run_length[89] == 29
    assert result.prediction[[29, 59, 89]].tolist() == pytest.approx([100, 130, 90], abs=1)


def test_scale_and_offset_change_nothing(stream):
    plain, labelled = stream(lines(30)), stream(clusters(30))
    for scale, offset in [(1e-6, 0), (1e6, 0), (1, 1e8)]:
        moved = stream(lines(30) * scale + offset)
        np.testing.assert_allclose((moved.prediction - offset) / scale, plain.prediction, atol=1e-4)
        np.testing.assert_allclose(moved.switch_probability, plain.switch_probability, atol=1e-4)
        moved = stream(
            clusters(30).assign(x=clusters(30).x * scale + offset, constant=0.0), "--features", "x", "constant"
        )
        pd.testing.assert_frame_equal(moved, labelled, atol=1e-4)


@pytest.mark.parametrize(("table", "other"), [(lines(30), 1e4), (clusters(30), "bird")])
def test_no_row_depends_on_its_own_target_or_a_later_row(stream, table, other):
    changed = table.copy()
    changed.loc[25:, "y"], changed.loc[26:, "x"] = other, 1e3
    first, second = (stream(each).drop(columns="segment") for each in (table, changed))
    pd.testing.assert_frame_equal(first[:25], second[:25])
    pd.testing.assert_series_equal(first.iloc[25, :-2], second.iloc[25, :-2])
    assert first.switch_probability[25] != second.switch_probability[25]


@pytest.mark.parametrize("table", [lines(20), lines(20)[["y"]], clusters(20)])
def test_a_missing_target_is_predicted_and_not_learned_from(stream, table):
    holed = table.copy()
    holed.loc[[0, 15], "y"] = None
    result = stream(holed)
    assert len(result) == 20 and result.prediction[2:].notna().all() and result.switch_probability[15] < 0.5
    assert result.prediction[15] == stream(holed.assign(y=holed.y.bfill().mask(holed.index == 0))).prediction[15]


def test_a_switch_is_printed_with_its_date_and_what_changed(stream, capsys):
    days = np.arange(240)
    y = 50 + np.minimum(0.4 * days, 98 - 0.3 * days) + np.random.default_rng(0).normal(size=240)
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=240), "y": y})
    result = stream(table)
    (row,) = result.row[result.segment.diff() == 1]
    assert abs(row - 140) <= 5
    assert f"Row {row}, {table.date[row]:%Y-%m-%d}: slope from 0.40 to -0.30 per day" in capsys.readouterr().out


def test_a_season_comes_from_the_dates_or_the_flag(stream, capsys):
    y = np.tile([0, 9, 2, -7], 15) + np.random.default_rng(0).normal(size=60)
    table = pd.DataFrame({"date": pd.date_range("2010-01-01", periods=60, freq="QS"), "y": y})
    dated, flagged, without = stream(table), stream(table[["y"]], "--season", "4"), stream(table, "--season", "none")
    pd.testing.assert_frame_equal(dated, flagged)
    assert (dated.prediction - y)[20:].abs().mean() < 1.5 < 3 < (without.prediction - y)[20:].abs().mean()
    assert "A season of 12 months" in capsys.readouterr().out


def test_the_plot_runs_along_the_dates_and_a_wild_value_does_not_flatten_it():
    dates, truth = pd.Series(pd.date_range("2024-01-01", periods=40), name="day"), lines(40).y
    result = pd.DataFrame({"prediction": truth, "low": truth - 1, "high": truth + 1, "switch_probability": 0.0})
    top, bottom = streams.predictions(result, truth.mask(truth.index == 9, 99999999), "y", [20], dates).axes
    assert top.get_ylim()[1] < 20 and bottom.get_xlabel() == "day"
    assert top.lines[-1].get_xdata() == dates[[9]].to_numpy()


@pytest.mark.parametrize("make", [lines, clusters])
def test_rows_are_read_in_time_order_and_written_in_the_files_own(stream, make, capsys):
    table = make(40).assign(day=pd.date_range("2024-01-01", periods=40))
    forwards, backwards = stream(table), stream(table[::-1])
    assert backwards.row.tolist() == list(range(40))
    pd.testing.assert_frame_equal(backwards[::-1].reset_index(drop=True).assign(row=range(40)), forwards)
    first, second = capsys.readouterr().out.split("Read in.csv")[1:]
    assert "rows: 20." in first and "rows: 19." in second and "newest first" in second


def test_the_flags_for_reading_act(stream, capsys):
    content = "когда;y\n02/01/2024;1,349\n01/02/2024;950\n03/01/2024;7\n".encode("cp1251")
    flags = ["--encoding", "cp1251", "--decimal", "point", "--date-order", "mdy", "--time", "когда"]
    assert stream(content, *flags).prediction[0] == pytest.approx(950)
    assert "In 'y', '1,349' is 1349." in capsys.readouterr().out
    assert stream(content, "--decimal", "comma", "--time", "none").prediction[1] == pytest.approx(1.349)


def test_a_side_column_is_accounted_for_and_never_stops_the_run(stream, capsys):
    table = lines(12)
    found = stream(table.assign(margin=["oops", *range(11)], note="fine"), target="Y")
    printed = capsys.readouterr().out
    assert "Left out: note (text)." in printed and "'margin' that are taken as missing: 1 ('oops'" in printed
    pd.testing.assert_frame_equal(found, stream(table.assign(margin=[None, *range(11)])))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("x,y\n1,\n", [], "'y' is empty"),
        ("x,y\n1,2.5\n2,3.5\n3,oops\n", [], "'oops' in column 'y', row 2"),
        ("x;y\n1;1.234\n2;950\n", [], "--decimal"),
        ("x,y\n1,2024-01-31\n", [], "holds dates"),
        ("x,y\n1,2\n", ["--sheet", "Data"], "has no sheets"),
        ("y\n" + "".join(f"{n} kg\n" for n in range(11)), [], "too varied for labels"),
        ("x,y\n1,2\n", ["--hazard", "1.5"], "hazard=1.5"),
        ("x,y\n1,2\n", ["--season", "1.5"], "season='1.5'"),
        ("x,y\n1,2\n", ["--season", "12"], "two whole cycles"),
        ("x,y\n1,a\n", ["--season", "12"], "needs a quantity"),
        ("x,y\n1,2\n", ["--features", "z"], "no column 'z'"),
        ("x,y\n1,2\n", ["--features", "y"], "cannot be a feature"),
        ("y\n" + "\n".join(f"name {i}" for i in range(101)), ["--task", "classification"], "101 different labels"),
    ],
)
def test_bad_input_is_refused_with_its_cause(stream, content, options, message, capsys):
    assert stream(content, *options) is None and message in capsys.readouterr().err


def test_the_input_is_never_overwritten(stream, tmp_path):
    assert stream("y\n1\n2\n3\n", "--out", str(tmp_path / "in.csv")) is None
    assert (tmp_path / "in.csv").read_text() == "y\n1\n2\n3\n"


@pytest.mark.parametrize("name", ["out.csv", "out.plot.png"])
def test_a_file_that_it_did_not_write_is_never_replaced(tmp_path, name, capsys):
    lines(8).to_csv(tmp_path / "in.csv", index=False)
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match=name):
        stream_file(tmp_path / "in.csv", "y", tmp_path / "out.csv")
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", name}
    assert (tmp_path / name).read_text() == "mine" and not capsys.readouterr().out


def test_a_second_run_replaces_the_first_and_neither_writes_a_path(tmp_path):
    lines(8).to_csv(tmp_path / "in.csv", index=False)
    for hazard in (0.01, 0.2):
        result = stream_file(tmp_path / "in.csv", "y", tmp_path / "out.csv", hazard=hazard)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").switch_probability, result.switch_probability)
    assert not any(bytes(tmp_path) in path.read_bytes() for path in tmp_path.iterdir())


def sales(n=40):
    """The level rises by 12 standard deviations half way."""
    y = 100 + 60 * (np.arange(n) >= n // 2) + 5 * np.random.default_rng(0).normal(size=n)
    return pd.DataFrame({"date": pd.date_range("2024-01-01", periods=n), "y": y.round()})


@pytest.mark.parametrize(("column", "codes"), [("y", [-200, -200]), ("y", [-999, 9999]), ("x", [-200, -200])])
def test_an_outage_counts_as_missing(stream, column, codes, capsys):
    coded, empty = lines(60), lines(60)
    for rows, code in zip([slice(8, 19), slice(57, 59)], codes, strict=True):
        coded.loc[rows, column], empty.loc[rows, column] = code, np.nan
    result = stream(coded)
    assert f"In {column!r}, {codes[0]} is taken as missing" in capsys.readouterr().out
    assert result.segment[:57].tolist() == [0] * 30 + [1] * 27
    pd.testing.assert_frame_equal(result, stream(empty))


def test_zeros_caps_and_exact_levels_are_no_codes():
    y = sales().y
    numbers = pd.DataFrame({"closed": y.mask(y.index % 7 == 0, 0), "capped": y.clip(upper=160)})
    numbers["exact"] = np.repeat([1.0, 2, 500, 1], 10)
    kept, notes = columns.without_missing_codes(numbers)
    assert kept.equals(numbers) and not notes


def test_a_column_worked_out_from_the_target_is_left_out_unless_asked_for(stream, capsys):
    table = sales().assign(revenue=2.5 * sales().y)
    assert stream(table).segment.tolist() == [0] * 20 + [1] * 20
    assert "Left out: revenue (the target can be worked out" in capsys.readouterr().out
    assert (stream(table, "--features", "revenue").prediction - table.y)[10:].abs().median() < 1


def test_sums_products_and_rounded_multiples_are_copies_but_a_good_feature_is_not():
    y, random = sales().y, np.random.default_rng(1)
    other = pd.Series(random.uniform(2, 30, len(y)))
    honest = {"forecast": y + random.normal(size=len(y)), "sparse": other.where(other > 25)}
    for copies in [
        {},
        {"revenue": (2.57 * y).round(1), "tax": 0.2 * y},
        {"price": other, "revenue": other * y},
        {"online": other, "in_store": y - other},
        {"log": np.log(y).mask(y.index == 3)},
    ]:
        assert set(columns.copies_of_target(pd.DataFrame(honest | copies), y)) == set(copies)


@pytest.mark.parametrize(
    ("shops", "levels", "message"),
    [(["A", "B"], [0, 0], "2 series, one for each value of 'shop'"), ([7, 3, 9], [0, 800, 300], "up to 3 rows")],
)
def test_mixed_series_are_refused(stream, shops, levels, message, capsys):
    each = [sales(12).assign(shop=shop, y=sales(12).y + level) for shop, level in zip(shops, levels, strict=True)]
    stacked = pd.concat(each)
    for table in (stacked, stacked.sort_values("date", kind="stable")[1:]):
        assert stream(table) is None and message in capsys.readouterr().err
    assert len(stream(stacked, "--time", "none")) == len(stacked)


def test_several_rows_a_day_from_one_series_are_read(stream):
    random = np.random.default_rng(0)
    table = sales().assign(date=sales().date[:10].repeat(4).to_numpy(), paid=random.choice(["cash", "card"], 40))
    assert stream(table).segment.tolist() == [0] * 20 + [1] * 20


def test_codes_are_labels_unless_told_otherwise(stream):
    table = pd.DataFrame({"y": [0, 1, 2] * 4})
    assert "probability" in stream(table) and "low" in stream(table, "--task", "regression")
    assert stream("y\nTrue\nTRUE\nTrue\n").prediction[2]


def test_labels_stay_text(stream):
    result = stream(pd.DataFrame({"y": ["=1+1", "=1+1", r"$\bad$"]}), plot=True)
    assert result.prediction[1] == "'=1+1"


@pytest.mark.parametrize("make", [lines, clusters])
def test_an_offset_changes_nothing_when_a_feature_opens_with_a_gap(stream, make):
    table = make(16)
    table.loc[:1, "x"] = np.nan
    pd.testing.assert_frame_equal(stream(table), stream(table.assign(x=table.x + 1000)), atol=1e-6)


def test_a_shop_that_closes_on_sundays_has_a_season_and_only_its_true_switch(stream):
    days = np.arange(110)
    open_sales = np.where(days < 80, 1000, 1500) + np.random.default_rng(0).normal(0, 30, len(days))
    y = np.where(days % 7 == 6, 0, open_sales).round()
    table = stream(pd.DataFrame({"date": pd.date_range("2024-01-01", periods=len(y)), "y": y}))
    assert table.prediction[27:80:7].abs().max() < 100
    assert table.segment.tolist() == [0] * 80 + [1] * 30


def test_later_dates_do_not_change_earlier_predictions(stream):
    y = np.tile([9.0, 10, 11, 10, 12, 20, 25], 9) + np.random.default_rng(0).normal(0, 1, 63)
    dates = pd.date_range("2024-01-01", periods=28).append(pd.date_range("2024-02-12", periods=35, freq="7D"))
    short, long = (stream(pd.DataFrame({"date": dates, "y": y})[:n]).prediction[:28] for n in (28, 63))
    np.testing.assert_allclose(short, long)
