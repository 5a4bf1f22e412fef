"""MOCA on a user's table, in time order and with no training."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fslkit import _files
from fslkit.apply.stream import changes as _changes
from fslkit.apply.stream import clock as _clock
from fslkit.apply.stream import pruned as _pruned
from fslkit.apply.stream import series as _series
from fslkit.apply.stream import switches as _switches
from fslkit.apply.stream import untrained as _untrained
from fslkit.apply.stream.rows import Series
from fslkit.datasets.tables import Table, read_table
from fslkit.datasets.tables.features import choose_features
from fslkit.datasets.tables.report import describe
from fslkit.datasets.tables.time import find_time
from fslkit.plots import streams
from fslkit.runs import parameters
from fslkit.runs.checkpoints import progress

MAX_FEATURES, MAX_CLASSES = 100, 100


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
    hazard = parameters.convert("hazard", hazard, parameters.number(0, 1))
    task = parameters.convert("task", task, parameters.one_of("auto", "regression", "classification"))
    period = _period(season)
    table = read_table(file, target, **reading)
    target = table.name(target)
    if out.exists() and out.samefile(file):
        raise ValueError(f"{out} is the input. Choose another name for the output.")
    task, reason = _choose_task(table, target, task)
    times = find_time(table, target, time)
    chosen = choose_features(table, target, features, time=times)
    if (n_features := len(chosen.numbers)) > MAX_FEATURES:
        raise ValueError(f"There are {n_features} features, and the limit is {MAX_FEATURES}. Choose by --features.")

    order = times.order if times else table.cells.index  # the file's row numbers, oldest first
    stamps = times.stamps[order].reset_index(drop=True).ffill().bfill() if times else None
    clock = _clock.of_rows(len(order)) if stamps is None else _clock.of_stamps(stamps)
    x = table.numbers(chosen.numbers).loc[order].to_numpy(float, copy=True)
    truth = table.numbers([target])[target] if task == "regression" else table.labels(target)
    truth = truth.loc[order].reset_index(drop=True)
    codes, labels = truth.factorize()
    if task == "classification" and len(labels) > MAX_CLASSES:
        raise ValueError(f"Column {target!r} has {len(labels):,} different labels, and the limit is {MAX_CLASSES}.")
    if period and task == "classification":
        raise ValueError(f"A season needs a quantity, but {target!r} is taken as labels, {reason}.")
    if period and 2 * period > clock.times[-1]:
        raise ValueError(
            f"A season of {period:,} needs two whole cycles, and the rows span {clock.times[-1]:,.0f} steps."
        )
    _files.make_folder(out.parent)
    print(describe(table, target, chosen, times, in_order=True))
    print(f"{task.capitalize()} of {target!r}, {reason}.")

    series = None
    if task == "regression":
        series = Series(truth.to_numpy(float), x, clock.times, clock.period if period is None else period)
        if 0 < 2 * series.period <= clock.times[-1]:
            print(_switches.describe_season(series, clock))
        result = pd.DataFrame(progress(_series.regress(series, hazard), "rows", total=len(x), delay=3))
    else:
        guesses = _untrained.classify(torch.tensor(x), torch.tensor(codes), hazard)
        result = pd.DataFrame(progress(guesses, "rows", total=len(x), delay=3))
        result["prediction"] = result.prediction.map(dict(enumerate(labels)))
    switches = _pruned.switches(result.pop("best_run").tolist())
    result["segment"] = np.searchsorted(switches, result.index, side="right")

    in_file_order = result.set_axis(order).sort_index()
    _files.write_csv(out, in_file_order, index_label="row")
    plot = out.with_suffix(".plot.png")
    with _files.atomic(plot) as draft:
        across = None if times is None or stamps is None else stamps.rename(" ".join(times.columns))
        streams.predictions(result, truth, target, switches, across).savefig(draft, dpi=110)
    changes = _changes.changes(series, switches) if series else [[] for _ in switches]
    print(_switches.describe(order[switches], times, changes, clock, list(chosen.numbers)))
    print(f"Wrote {out} and {plot}")
    return in_file_order.rename_axis("row")


def _period(season: int | str) -> int | None:
    """None leaves it to the dates, and 0 is no season."""
    if season in ("auto", "none"):
        return None if season == "auto" else 0
    if not str(season).isdecimal() or int(season) < 2:
        raise ValueError(f"season={season!r} must be 'auto', 'none', or a whole number from 2, such as 12 for months.")
    return int(season)


def _choose_task(table: Table, target: str, task: str) -> tuple[str, str]:
    kind = table.kind(target)
    if kind == "empty":
        raise ValueError(f"{table.path}: column {target!r} is empty, so there is nothing to learn from.")
    if task != "auto":
        return task, "as asked"
    if kind == "dates":
        raise ValueError(f"{table.path}: column {target!r} holds dates. The target must hold numbers or labels.")
    if table.is_boolean(target):
        return "classification", "since it holds booleans"
    if kind == "text":
        cells = table.column(target).dropna()
        if cells.nunique() > max(10, len(cells) / 2):
            raise ValueError(
                f"{table.path}: column {target!r} holds text, such as {cells.iloc[0]!r}, that is too varied for "
                "labels. Remove any units from its numbers, or give --task classification."
            )
        return "classification", "since it holds text"
    values = set(table.numbers([target])[target].dropna())
    codes = [set(range(first, first + count)) for first in (0, 1) for count in (3, 4, 5)]
    if len(values) == 2 or values in codes:
        return "classification", f"since its {len(values)} values look like labels (--task regression overrides that)"
    return "regression", "since it holds a quantity (--task classification overrides that)"
