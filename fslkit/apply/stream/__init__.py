"""MOCA on a user's table, in time order and with no training."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fslkit import _files
from fslkit.apply.stream import changes, classification, columns, regression, wording
from fslkit.apply.stream.clock import clock_of_rows, clock_of_stamps
from fslkit.apply.stream.rows import Series
from fslkit.apply.stream.time_column import find_time, time_line
from fslkit.apply.table_features import choose_features
from fslkit.datasets.tables import read_table
from fslkit.datasets.tables.report import describe
from fslkit.plots import streams

MAX_FEATURES, MAX_CLASSES = 100, 100
COPY_OF_TARGET = "the target can be worked out from it exactly, which would hide every switch; --features keeps it"


def stream_file(
    file: Path | str,
    target: str,
    out: Path | str,
    task: str = "auto",
    features: list[str] | None = None,
    hazard: float = 0.01,
    *,
    time: str | None = None,
    season: int | str = "auto",
    **reading: Any,
) -> pd.DataFrame:
    """Predict each row's target from the rows before it. Writes the CSV file `out`, and a plot beside it.

    task      "regression", "classification", or "auto" to choose from the target's values
    features  the columns to predict from; None takes every other column of numbers
    hazard    the chance of a switch at each row
    time      the column that orders the rows; None looks for dates, and "none" keeps the file's order
    season    the steps of time in a season's cycle; "auto" goes by the dates, and "none" has no season
    reading   `decimal`, `date_order`, `encoding` and `sheet`, as `read_table` takes them
    """
    file, out = Path(file).expanduser(), _files.csv_path(out)
    if not 0 < hazard < 1:
        raise ValueError(f"hazard={hazard!r} must lie between 0 and 1, since it is the chance of a switch at each row.")
    period = _period(season)
    table = read_table(file, target, **reading)
    target = table.name(target)
    if out.exists() and out.samefile(file):
        raise ValueError(f"{out} is the input. Choose another name for the output.")
    task, reason = columns.choose_task(table, target, task)
    times = find_time(table, target, time)
    chosen = choose_features(table, target, features, skip=times.columns if times else [])
    if (n_features := len(chosen.numbers)) > MAX_FEATURES:
        raise ValueError(f"There are {n_features} features, and the limit is {MAX_FEATURES}. Choose by --features.")

    # From here on, rows are in time order, and keep the file's row numbers as their index.
    order = times.order if times else table.cells.index
    names = [target, *chosen.numbers] if task == "regression" else chosen.numbers
    numbers, notes = columns.without_missing_codes(table.numbers(names).loc[order])
    truth = numbers[target] if task == "regression" else table.labels(target).loc[order]
    codes, labels = truth.factorize()
    y = truth if task == "regression" else pd.Series(codes, order).where(truth.notna())
    copies = columns.copies_of_target(numbers[chosen.numbers], y) if features is None else []
    x = numbers[chosen.numbers].drop(columns=copies)
    chosen = chosen._replace(numbers=list(x), left_out=chosen.left_out | dict.fromkeys(copies, COPY_OF_TARGET))

    stamps, clock = None, clock_of_rows(len(order))
    if times:
        stamps = times.stamps[order].ffill().bfill().rename(" ".join(times.columns))
        columns.refuse_mixed_series(stamps, y, table.cells.loc[order].filter(chosen.left_out))
        clock = clock_of_stamps(stamps)
    if task == "classification" and len(labels) > MAX_CLASSES:
        raise ValueError(f"Column {target!r} has {len(labels):,} different labels, and the limit is {MAX_CLASSES}.")
    if period and task == "classification":
        raise ValueError(f"A season needs a quantity, but {target!r} is taken as labels, {reason}.")
    if period and 2 * period > (span := clock.times[-1]):
        raise ValueError(f"A season of {period:,} needs two whole cycles, and the rows span {span:,.0f} steps.")
    series = Series(y.to_numpy(float), x.to_numpy(float), clock.times, clock.period if period is None else period)

    plot = out.with_suffix(".plot.png")
    with _files.claim_outputs("stream", out, plot):
        print(describe(table, target, chosen, time_line(times)), *notes, sep="\n")
        print(f"{task.capitalize()} of {target!r}, {reason}.")
        if task == "regression":
            if 0 < 2 * series.period <= clock.times[-1]:
                print(wording.describe_season(series.period, clock))
            result, switches = regression.regress(series, hazard)
        else:
            result, switches = classification.classify(series.x, codes, hazard)
            result["prediction"] = result.prediction.map(dict(enumerate(labels)))
        result["segment"] = np.searchsorted(switches, result.index, side="right")

        in_file_order = result.set_axis(order).sort_index().rename_axis("row")
        _files.write_csv(out, in_file_order, index_label="row")
        figure = streams.predictions(result, truth.reset_index(drop=True), target, switches, stamps)
        with _files.atomic(plot) as draft:
            figure.savefig(draft, dpi=110)
    changed = changes.changes(series, switches) if task == "regression" else [[] for _ in switches]
    print(wording.describe_switches(order[switches], times, changed, clock, list(x)))
    print(f"Wrote {out} and {plot}")
    return in_file_order


def _period(season: int | str) -> int | None:
    """None leaves it to the dates, and 0 is no season."""
    if season in ("auto", "none"):
        return None if season == "auto" else 0
    if not str(season).isdecimal() or int(season) < 2:
        raise ValueError(f"season={season!r} must be 'auto', 'none', or a whole number from 2, such as 12 for months.")
    return int(season)
