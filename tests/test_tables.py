"""The table reader, on files as people save them."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pytest

from fslkit.apply.stream.time_column import find_time, time_line
from fslkit.apply.table_features import choose_features
from fslkit.datasets import tables
from fslkit.datasets.tables.report import describe

RANDOM = np.random.default_rng(0)
SALES = pd.DataFrame({"price": RANDOM.uniform(2, 9, 30).round(2), "sales": RANDOM.normal(1000, 200, 30).round(2)})
DAYS = pd.date_range("2024-01-20", periods=30)
nan = np.nan


@pytest.fixture
def read(tmp_path):
    """Reads a data frame, text or bytes."""

    def run(content, target="sales", **options):
        content = csv(content) if isinstance(content, pd.DataFrame) else content
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tables.read_table(tmp_path / "in.csv", target, **options)

    return run


def csv(table=SALES, **options):
    return table.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def column(cells, separator="\t"):
    return f"shop{separator}sales\n" + "".join(f"a{separator}{cell}\n" for cell in cells)


def assert_clean(table):
    time = find_time(table, "sales")
    features = choose_features(table, "sales", skip=time.columns if time else [])
    np.testing.assert_array_equal(table.numbers([*features.numbers, "sales"]), SALES)


SAVED = {
    "semicolons and decimal commas": csv(sep=";", decimal=","),
    "quoted decimal commas": csv(decimal=","),
    "tabs": csv(sep="\t"),
    "bars": csv(sep="|"),
    "byte order mark and CRLF": "\ufeff" + csv(lineterminator="\r\n"),
    "carriage returns": csv(lineterminator="\r"),
    "Excel's Unicode text": csv(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "Excel's Windows CSV": csv(SALES.assign(shop="Café")).encode("cp1252"),
    "a line that names the separator": "sep=;\n" + csv(sep=";"),
    "title rows": "sales,\nExported, at last, today\n\n" + csv(),
    "details that name the target": "Measure,sales\nBy,day\n" + csv(),
    "a row of units": csv().replace("\n", "\nEUR,kg\n", 1),
    "a row of dashes": csv().replace("\n", "\n-,-\n", 1),
    "notes at the foot": csv() + "\nSource: our till\n",
    "empty rows": csv().replace("\n", "\n,\n\n"),
    "pandas' row numbers": csv(index=True),
    "pandas' row numbers, saved twice": csv(SALES.reset_index(names="Unnamed: 0"), index=True),
    "R's write.table": '"price" "sales"\n' + "".join(f'"r{i}" {x} {y}\n' for i, x, y in SALES.itertuples()),
    "row numbers without a cell in the header": csv(sep="\t", index=True, index_label=False),
    "a trailing comma": "price,sales\n" + csv(header=False).replace("\n", ",\n"),
    "spaces": csv().replace(",", " , "),
    "joined files": f"\ufeff{csv(SALES[:5])}\ufeff{csv(SALES[5:])}",
    "another case": csv().upper(),
    "notes of several lines": csv(SALES.assign(note='one, "two"\nthree, four, five')),
    "inches": csv(SALES.assign(note="tv 40")).replace("tv 40", 'tv 40"'),
    "a very long note": csv(SALES.assign(note=["x" * 200_000] + [""] * 29)),
    "two side columns of one name": csv(SALES.assign(a="x", b="y")).replace("a,b", "note,note"),
    "a faulty side column": csv(SALES.assign(margin=["12%", "0.5", "inf"] * 10)),
    "a rating of average": csv(SALES.assign(rating=["good"] * 29 + ["average"])),
    "unclear dates of birth": csv(SALES.assign(born=["01/02/1990", "03/04/1985", "02/02/1999"] * 10)),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_saved_gives_the_clean_numbers(read, form):
    assert_clean(read(SAVED[form]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_western_files_keep_their_letters(read, encoding):
    for word in ["Café", "Größe", "año", "São Paulo", "prix_€", "£", "½", "l’été", "µg/m³", "charset=koi8-r é"]:
        assert list(read(f"sales,{word}\n1.5,2\n2.5,3\n".encode(encoding)).cells) == ["sales", word]


def test_another_code_page_is_named(read):
    content = "цена,продажи\n1,2\n".encode("cp1251")
    assert read(content, "продажи", encoding="cp1251").numbers(["цена"]).values.tolist() == [[1]]
    for options, message in [({}, "--encoding"), ({"encoding": "utf-8"}, "not utf-8"), ({"encoding": "x"}, "no enc")]:
        with pytest.raises(ValueError, match=message):
            read(content, "продажи", **options)


def test_names_are_found_as_typed_and_kept_as_written(read):
    table = read('"price\n(EUR)",cafe\u0301,x,X\n1,2,3,4\n', "cafe\u0301")
    assert list(table.cells) == ["price\n(EUR)", "café", "x", "X"]
    assert [table.name(name) for name in ("Price (eur)", "CAFE\u0301", "X")] == ["price\n(EUR)", "café", "X"]


def test_a_workbook_gives_its_values_from_the_sheet_with_the_target(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["our till"]}).to_excel(book, sheet_name="Notes", index=False)
        SALES.assign(day=DAYS).to_excel(book, sheet_name="North", index=False, startrow=2, startcol=1)
        south = {"sales": [950, 1.349, None], "promo": [True, False, True], "at": [datetime.time(9, 30)] * 3}
        pd.DataFrame(south).to_excel(book, sheet_name="South", index=False)
    table = tables.read_table(path, "sales")
    assert_clean(table)
    assert find_time(table, "sales").stamps.tolist() == list(DAYS)
    assert "not read: South" in describe(table, "sales", choose_features(table, "sales"))
    for decimal in (None, "comma"):
        table = tables.read_table(path, "sales", sheet="south", decimal=decimal)
        np.testing.assert_array_equal(table.numbers(["sales", "promo"]), [[950, 1], [1.349, 0], [nan, 1]])
    with pytest.raises(ValueError, match="Its sheets are: Notes, North, South"):
        tables.read_table(path, "sales", sheet="East")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match="is damaged"):
        tables.read_table(path, "sales")
    with pytest.raises(ValueError, match="Save the table as .csv or .xlsx"):
        tables.read_table(path.with_suffix(".xls"), "sales")


def with_row(*cells, table=SALES):
    return csv(table) + ",".join(map(str, cells)) + "\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,sales\n", "no rows"),
        ("x;sale\n1,5;2,5\n", "Did you mean 'sale'. Its columns are: x, sale."),
        ("date,total sales\n1,2\n", "no column 'sales'"),
        ("1,2\n3,4\n", "add a line of names"),
        ("sales,sales\n1,2\n", "two columns named 'sales'"),
        ("title\nx,sales\n1,2\n1,2,3\n", "line 4 has 3 cells"),
        ("day,sales\n1,67,75\n2,82,55\n", "line 2 has 3 cells"),
        ('x,sales,note\n1,2,ok\n3,4,"big\n5,6,ok\n7,8,tv 40"\n', "line 3 that takes the rows down to line 5"),
        ('note,sales\n"big,2\ntv 40",4\nok,6\n', "line 2 that takes the rows down to line 3"),
        ('x,sales\n1,"2\n3,4\n', "quote .* in line 2"),
        ("x,sales\na,1\nTotal,1\n", "totals or averages in the last row, 1 "),
        ("x,sales\na,1\nSum,1\nSource: our till,\n", "totals or averages in row 1 "),
        (csv(index=True) + "Total,1,2\n", "last row, 30 .*'Total'"),
        (with_row(5, 1000, "Average", table=SALES.assign(day=DAYS)), "last row, 30 .*'Average'"),
        (with_row(*SALES.mean().round(2), "Mittelwert", table=SALES.assign(shop="a")), "last row"),
        (with_row(*SALES.mean().round(2)), "the sums or the means"),
        (with_row(*SALES.sum().round(2)), "the sums or the means"),
        (with_row("", SALES.sales.mean().round(2)), "the sums or the means"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_faulty_table_is_refused_with_its_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_true_rows_are_not_taken_for_totals(read):
    for values in ([1, 1, 2, 4, 8, 16], [0, 0, 1, 0, 0, 1], [5] * 9, [4, 6, 4, 6, 5], [1, -1, 2, -2, 0]):
        assert len(read(column(values)).cells) == len(values)
    assert len(read("kind,sales\nTotal,1\nPart,2\nTotal,3\n").cells) == 3


def test_the_size_is_limited(read, monkeypatch, tmp_path):
    pd.DataFrame({"sales": [1] * 500}).to_excel(tmp_path / "book.xlsx")
    monkeypatch.setattr(tables, "MAX_ROWS", 2)
    assert len(read("sales\n1\n\n2\n").cells) == 2
    with pytest.raises(ValueError, match="limit of 2 rows"):
        read("sales\n1\n2\n3\n")
    monkeypatch.setattr(tables, "MAX_BYTES", (tmp_path / "book.xlsx").stat().st_size)
    with pytest.raises(ValueError, match="unpacks to more than the limit"):
        tables.read_table(tmp_path / "book.xlsx", "sales")
    with pytest.raises(ValueError, match="larger than the limit"):
        read("sales\n" + "1\n" * tables.MAX_BYTES)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "950", "1,349"], [1234.5, 950, 1349]),
        (["1.234,5", "950", "1.349"], [1234.5, 950, 1349]),
        (["1,349", "1,234,567", "12,34,567"], [1349, 1234567, 1234567]),
        (["1 234,5", "1\u00a0234", "1\u202f234", "1'234"], [1234.5, 1234, 1234, 1234]),
        (["1,349", "0,125"], [1.349, 0.125]),
        (["1.250", "3.100"], [1.25, 3.1]),
        (["−5", "(5)", "5-", "-5e0", "５"], [-5, -5, -5, -5, 5]),
        (["$1,200.50", "-$3", "($4)", "$-5", "7"], [1200.5, -3, -4, -5, 7]),
        (["1.200,50 €", "3 €"], [1200.5, 3]),
        (["10 EUR", "2.5 EUR"], [10, 2.5]),
        (["12%", "-0.5 %", "0"], [12, -0.5, 0]),
        (["TRUE", "false", ""], [1, 0, nan]),
        (["yes", "No"], [1, 0]),
        (["1", "N/A", "#DIV/0!", "-", "?", "None", "2"], [1, nan, nan, nan, nan, nan, 2]),
    ],
)
def test_numbers_as_people_write_them(read, cells, values):
    table = read(column(cells))
    assert table.kind("sales") == "numbers"
    np.testing.assert_array_equal(table.numbers(["sales"]).sales, values)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(("cell", "as_thousands", "as_decimals"), [("1,349", "point", "comma"), ("1.349", ",", ".")])
def test_thousands_are_never_taken_for_decimals_in_silence(read, separator, cell, as_thousands, as_decimals):
    content = column(["950", f'"{cell}"'], separator)
    with pytest.raises(ValueError, match=f"'{cell}' in column 'sales', row 1 .* decimals or thousands.*--decimal"):
        read(content).numbers(["sales"])
    assert read(content, decimal=as_thousands).numbers(["sales"]).sales.tolist() == [950, 1349]
    assert read(content, decimal=as_decimals).numbers(["sales"]).sales.tolist() == [950, 1.349]


@pytest.mark.parametrize(("price", "value"), [("6,46", 1349), ("6.46", 1.349)])
def test_the_other_columns_may_show_the_decimal_mark(read, price, value):
    table = read(f"price;sales\n{price};950\n3;1.349\n")
    assert table.numbers(["sales"]).sales.tolist() == [950, value]
    assert f"In 'sales', '1.349' is {value}." in describe(table, "sales", choose_features(table, "sales"))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,171", "1,349"], "'1,171' in column 'sales', row 0 .* decimals or thousands"),
        (["1.5", "2,5"], "'2,5' in column 'sales', row 1 .* does not fit the decimal point"),
        (["1", "2", "oops"], "'oops' in column 'sales', row 2 .* not a plain number"),
        (["1", "1_000", "2"], "not a plain number"),
        (["1", "inf"], "not a plain number"),
        (["1", "1e999"], "too large"),
        (["1 kg", "2 kg"], "Move the unit"),
        (["$1", "€2"], r"'€2' .* is not in \$"),
        (["12%", "0.5"], "'0.5' .* is not in %"),
    ],
)
def test_an_unclear_number_is_refused_with_its_cell(read, cells, message):
    with pytest.raises(ValueError, match=f"in.csv: .*{message}") as caught:
        read(column(cells, ";")).numbers(["sales"])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_the_fast_path_agrees_with_the_full_one(read):
    cells = [repr(float(value)) for value in RANDOM.normal(size=50) * 10.0 ** RANDOM.integers(-20, 20, 50)]
    fast, full = (read(column(each)).numbers(["sales"]).sales[:50] for each in (cells, [*cells, "-"]))
    assert fast.tolist() == full.tolist() == list(map(float, cells))


def test_labels_of_one_value_are_one_label(read):
    assert read(column(["1", "1.0", "−1", "-1", "a"])).labels("sales").tolist() == ["1", "1", "−1", "−1", "a"]
    assert read(column(["True", "TRUE", "", "false"])).labels("sales").dropna().tolist() == ["True", "True", "false"]
    table = read(column(["Cat", "cat", "cat", "CAT.", "ｃａｔ", "dog"]))
    assert table.labels("sales").tolist() == ["cat"] * 5 + ["dog"]
    assert "In 'sales', 'Cat' is 'cat'." in describe(table, "sales", choose_features(table, "sales"))


@pytest.mark.parametrize("codes", [["a", "A"], ["AA", "Aa", "aa"], ["AABB", "AaBb", "aabb"]])
def test_codes_keep_their_case(read, codes):
    table = read(column(codes))
    assert table.labels("sales").tolist() == codes
    assert f"{codes[0]!r} and {codes[1]!r} count as different" in describe(
        table, "sales", choose_features(table, "sales")
    )


@pytest.mark.parametrize("levels", [[["ACME"]], [["ACME"], ["EUR"]], [[2024]], [["ACME"], [2024]]], ids=str)
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_several_levels_of_columns_are_one_header(tmp_path, levels, suffix):
    frame = SALES.set_axis(DAYS.rename("Date")).set_axis(pd.MultiIndex.from_product([list(SALES), *levels]), axis=1)
    frame = frame.rename_axis(columns=["Field", "Shop", "Unit"][: 1 + len(levels)])
    path = tmp_path / f"in{suffix}"
    (frame.to_csv if suffix == ".csv" else frame.to_excel)(path)
    table = tables.read_table(path, "sales")
    assert_clean(table)
    assert find_time(table, "sales").columns == ["Date"]


def test_a_first_row_of_data_is_not_taken_for_more_header(read):
    for first in ("soon,5,7", "2024-01-01,,", "2024-01-01,?,-"):
        assert (
            len(read(f"day,price,sales\n{first}\n" + csv(SALES.set_axis(DAYS), index=True, header=False)).cells) == 31
        )


@pytest.fixture
def time_of(read):
    def run(cells, name="date", asked=None, **options):
        table = pd.DataFrame({name: cells, "sales": SALES.sales.to_numpy()[: len(cells)]})
        return find_time(read(table, **options), "sales", asked)

    return run


@pytest.mark.parametrize(
    "form",
    "%Y-%m-%d|%Y/%m/%d|%Y%m%d|%d/%m/%Y|%m/%d/%Y|%d.%m.%Y|%d.%m.%y|%m/%d/%y|%d-%m-%y|%y-%m-%d|%d %b %Y|%B %d, %Y"
    "|%d-%b-%y|%d%b%Y|%a, %d %b %Y|%b %d, %y|%Y-%m-%dT%H:%M:%SZ|%m/%d/%Y %I:%M %p|%d/%m/%Y, %H:%M|%Y%m%d%H%M".split(
        "|"
    ),
)
def test_dates_in_any_form_are_the_same_days(time_of, form):
    time = time_of(DAYS.strftime(form))
    assert time.stamps.tolist() == list(DAYS) and time.text.tolist() == list(DAYS.strftime(form))
    assert time.order.tolist() == list(range(30)) and time.direction == "oldest first"


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["2024-01", "2024-02"], "2024-01-01"),
        (["01/2024", "02/2024"], "2024-01-01"),
        (["Dec-99", "Jan-00"], "1999-12-01"),
        (["March 2024", "April 2024"], "2024-03-01"),
        (["2024M03", "2024M04"], "2024-03-01"),
        (["202403", "202404"], "2024-03-01"),
        (["2024-Q2", "Q3 2024"], "2024-04-01"),
        (["2024-W05", "2024-W06"], "2024-01-29"),
        (["2024年3月5日", "2024年3月6日"], "2024-03-05"),
        (["1600", "1604"], "1600-01-01"),
        (["1600-01-15", "1604-01-15"], "1600-01-15"),
        (["45322.5", "45323"], "2024-01-31 12:00"),
        (["1706702400", "1706702401"], "2024-01-31 12:00"),
        (["1706702400000", "1706702400001"], "2024-01-31 12:00"),
        (["2024-10-27T02:30+02:00", "2024-10-27T02:15+01:00"], "2024-10-27 00:30"),
        (["2024-10-27 02:30 CEST", "2024-10-27 02:15 CET"], "2024-10-27 00:30"),
        (["2024-01-31 12:00 GMT+1", "2024-01-31 12:00 UTC"], "2024-01-31 11:00"),
        (["01.02.2024", "02.02.2024"], "2024-02-01"),
        (pd.date_range("2023-02-01", periods=14, freq="MS").strftime("%d/%m/%Y"), "2023-02-01"),
        (pd.date_range("2024-01-01 20:00", periods=30, freq="15min").strftime("%H:%M"), "1970-01-01 20:00"),
    ],
)
def test_periods_numbers_zones_and_clocks_are_times(time_of, cells, first):
    time = time_of(cells)
    assert time.stamps[0] == pd.Timestamp(first) and time.stamps.dtype == "datetime64[us]"
    assert time.stamps.is_monotonic_increasing and time.stamps.is_unique


def test_unclear_dates_are_refused_with_the_way_out(time_of):
    cells = ["01/01/2024", "01/02/2024", "02/01/2024"]
    for name in ("date", "delivered"):
        with pytest.raises(ValueError, match="'01/02/2024' .* row 1 .* day first or the month first.*--date-order"):
            time_of(cells, name)
    assert time_of(cells, date_order="dmy").order.tolist() == [0, 2, 1]
    assert time_of(cells, date_order="mdy").order.tolist() == [0, 1, 2]
    assert time_of(cells, asked="none") is None
    for cells, options, message in [
        (["13/01/2024", "14/01/2024", "01/15/2024"], {}, "'01/15/2024' .* has the month first"),
        (["13/01/2024", "14/01/2024"], {"date_order": "mdy"}, "no date with the month first"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], {}, "has no time zone"),
        (["soon", "later"], {"asked": "date"}, "such as 'soon'"),
        (["1", "2"], {"asked": "sales"}, "both the time and the target"),
        (["1", "2"], {"asked": "dates"}, "Did you mean 'date'"),
    ]:
        with pytest.raises(ValueError, match=message):
            time_of(cells, **options)


@pytest.mark.parametrize(
    ("days", "order", "direction"),
    [
        ([1, 1, 2, 0, 3], [0, 1, 2, 3, 4], "oldest first"),
        ([3, 2, 2, 0, 1], [4, 3, 2, 1, 0], "newest first"),
        ([2, 0, 3, 1, 4], [3, 0, 1, 2, 4], "out of order"),
    ],
)
def test_repeated_and_missing_dates_keep_their_places(time_of, days, order, direction):
    time = time_of([f"2024-01-0{day}" if day else "" for day in days])
    assert (time.order.tolist(), time.direction) == (order, direction)
    assert time.stamps.isna().tolist() == [day == 0 for day in days]


def test_only_a_column_that_says_when_orders_the_rows(time_of, read):
    assert time_of(["1990-02-01", "1985-04-03", "1999-02-02"], "born") is None
    assert time_of([2015, 2009, 2015, 2012], "year") is None
    assert time_of(["3:45", "3:12", "4:01", "3:30"], "time") is None
    assert time_of(["2024-01-01"] * 3) is None and time_of([0.5, 0.2, 0.9], "time") is None
    assert time_of([*DAYS.strftime("%Y%m%d")[1:], "99999999"]).stamps.count() == 29
    named = time_of([0.5, 0.2, 0.9], "time", "time")
    assert named.order.tolist() == [1, 0, 2] and not named.is_dates
    assert find_time(read(SALES.assign(date=DAYS[RANDOM.permutation(30)], sold=DAYS)), "sales").columns == ["sold"]
    assert find_time(read(csv(SALES.set_axis(DAYS[::-1]), index=True)), "sales").direction == "newest first"


def test_a_time_may_take_several_columns(read):
    time = find_time(read("Year,Month,sales\n2024,Feb,1\n2024,Jan,2\n2023,Dec,3\n"), "sales")
    assert (time.order.tolist(), time.text[0], time.stamps[0]) == ([2, 1, 0], "2024 Feb", pd.Timestamp("2024-02-01"))
    time = find_time(read("date,time,sales\n2024-01-01,14:00,1\n2024-01-01,9:00,2\n"), "sales")
    assert (time.order.tolist(), time.stamps[0]) == ([1, 0], pd.Timestamp("2024-01-01 14:00"))


HOURS = pd.date_range("2021-03-15 18:00", periods=30, freq="h")


@pytest.mark.parametrize(
    ("name", "form"),
    [("Time", form) for form in ("%H:%M:%S", "%H.%M.%S", "%H.%M", "%Hh%M", "%I.%M %p", "%H%M", "%H")]
    + [("hr", "%H"), ("klo", "%H.%M.%S"), ("start", "%H:%M")],
)
def test_a_time_of_day_in_any_form_joins_its_date(read, name, form):
    table = read(csv(SALES.assign(Date=HOURS.strftime("%d/%m/%Y"), **{name: HOURS.strftime(form)}), sep=";"))
    time = find_time(table, "sales")
    assert time.columns == ["Date", name] and time.stamps.tolist() == list(HOURS)
    assert_clean(table)


def test_a_time_with_dots_is_read_in_a_date_and_by_itself(time_of):
    for form in ("%d.%m.%Y %H.%M.%S", "%d/%m/%Y %H.%M", "%Y-%m-%dT%H.%M.%SZ", "%d %b %Y %Hh%M"):
        assert time_of(HOURS.strftime(form)).stamps.tolist() == list(HOURS)
    assert time_of(HOURS.strftime("%H.%M.%S"), "time").stamps.diff()[1:].eq(pd.Timedelta(hours=1)).all()
    assert time_of(["13.01.24", "14.01.24", "15.01.24"], date_order="dmy").stamps[0] == pd.Timestamp("2024-01-13")


@pytest.mark.parametrize("form", ["{}", "{}.25"])
def test_a_duration_is_not_taken_for_a_time_of_day(read, form):
    table = read(SALES.assign(date=DAYS[:3].repeat(10), time=[form.format(7 * row % 23) for row in range(30)]))
    assert find_time(table, "sales").columns == ["date"]


SERIALS = 45292 + 3 * np.arange(30)
SHUFFLED = np.random.default_rng(1).permutation(30)


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("visit", SERIALS, "dates, written as numbers"),
        ("visit", SERIALS[SHUFFLED], "dates, written as numbers"),
        ("seen", SERIALS + 0.25, "dates, written as numbers"),
        ("seen", 1_706_702_400 + 86_400 * SHUFFLED, "dates, written as numbers"),
        ("wave", 202401 + SHUFFLED % 12, "dates, written as numbers"),
        ("birth date", 20_000 + 400 * SHUFFLED, "dates, written as numbers"),
        ("customer_id", [f"{number:,}" for number in 1000 + 7 * SHUFFLED], "an identifier"),
        ("customer_id", [f"{number:,}".replace(",", " ") for number in 990 + 7 * SHUFFLED], "an identifier"),
        ("customer_id", ["C7", *range(29)], "an identifier"),
        ("patientid", 1000 + 7 * SHUFFLED, "an identifier"),
        ("ORDERNO", 1000 + 7 * SHUFFLED, "an identifier"),
        ("n", [f"{number:,}" for number in 990 + SHUFFLED], "row numbers"),
        ("wage", 34_000 + 500 * SHUFFLED, None),
        ("salary", SERIALS, None),
        ("reading", SERIALS[SHUFFLED] + 0.25, None),
        ("year", 2000 + SHUFFLED // 2, None),
        ("lipid", 100 + 7 * SHUFFLED, None),
        ("amountpaid", 100 + 7 * SHUFFLED, None),
        ("covid", SHUFFLED % 2, None),
    ],
)
def test_dates_and_identifiers_are_no_features_however_they_are_written(read, name, cells, reason):
    assert choose_features(read(SALES.assign(**{name: cells})), "sales").left_out.get(name) == reason


def test_excels_day_numbers_are_the_time_under_any_name(time_of):
    assert time_of(SERIALS, "visit").stamps.tolist() == list(pd.date_range("2024-01-01", periods=30, freq="3D"))


@pytest.mark.parametrize("cell", ["about 5.5", "<2", "5,5", "5.5%", "inf", "1e999", "5.5 kg"])
@pytest.mark.parametrize("row", [0, 7])
def test_one_bad_cell_is_missing_and_its_column_stays(read, cell, row):
    table = read(SALES.assign(price=SALES.price.astype(object).mask(SALES.index == row, cell)))
    with pytest.raises(ValueError, match=f"row {row} "):
        choose_features(table, "sales", ["price"])
    features = choose_features(table, "sales")
    np.testing.assert_array_equal(table.numbers(features.numbers).price, SALES.price.mask(SALES.index == row))
    assert f"taken as missing: 1 ({cell!r} in row {row} " in describe(table, "sales", features)


def test_a_feature_with_many_bad_cells_or_two_readings_is_refused(read):
    with pytest.raises(ValueError, match=r"'3\+' in column 'kids', row 4 .* 6 such cells.*--features.*--categories"):
        choose_features(read(SALES.assign(kids=[0, 1, 2, 1, "3+"] * 6)), "sales", categories=True)
    with pytest.raises(ValueError, match="'1,349' in column 'rent'.*--decimal"):
        choose_features(read('rent,sales\n950,1\n"1,349",2\n'), "sales")


MIXED = SALES.assign(
    promo=[True, False, None] * 10,
    age=RANDOM.integers(20, 30, 30),
    shop=["north", "south"] * 15,
    n=RANDOM.permutation(30),
    customerId=RANDOM.integers(5, size=30),
    name=[f"c{number}" for number in range(30)],
    width=[f"{number}.5 mm" for number in range(30)],
    vat="19%",
    blank="",
    date=DAYS[::-1].strftime("%Y%m%d"),
)


def test_each_column_is_a_feature_or_is_left_out_for_a_reason(read):
    table = read(csv(MIXED, index=True))
    features = choose_features(table, "sales", categories=True)
    assert (features.numbers, features.categories) == (["price", "promo", "age"], ["shop"])
    assert {name: reason.split(",")[0] for name, reason in features.left_out.items()} == {
        "column 1": "no name",
        "n": "row numbers",
        "customerId": "an identifier",
        "name": "text with 30 different values in 30 rows",
        "width": "numbers with a unit",
        "vat": "the same in every row",
        "blank": "empty",
        "date": "dates",
    }
    assert choose_features(table, "sales", ["N", "vat", "date", "n"]).numbers == ["n", "vat", "date"]
    for name in ("sales", "shop", "blank"):
        with pytest.raises(ValueError, match=f"'{name}' cannot be a feature"):
            choose_features(table, "sales", [name])


def test_the_account_of_a_table(read):
    frame = MIXED[["date", "price", "sales", "promo", "shop"]].copy()
    frame.loc[4, "date"], frame.loc[7, "sales"] = "soon", None
    table = read(
        "Our till\n" + csv(frame.assign(date=frame.date.str.replace(r"(....)(..)(..)", r"\3.\2.\1", regex=True)))
    )
    time = find_time(table, "sales")
    features = choose_features(table, "sales", skip=time.columns)
    assert describe(table, "sales", features, time_line(time)).splitlines() == [
        "Read in.csv (UTF-8 text with commas): 30 rows, 1 without a target.",
        "Skipped 1 row above the header.",
        "Time: date (dates, day first), from 20.01.2024 to 18.02.2024. The file is newest first, so it is read "
        "backwards, in date order (--time none keeps its order). Rows without a time, which stay beside their "
        "neighbours: 1. 'soon' in row 4 is no date.",
        "Features: price, promo.",
        "Missing cells: promo (10).",
        "Left out: shop (text).",
        "In 'promo', 'True' is 1.",
    ]
