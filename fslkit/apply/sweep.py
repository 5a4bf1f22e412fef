"""A sweep from end to end: its runs, its table, and its means over seeds as a plot."""

import re
from collections.abc import Mapping, Sequence

import pandas as pd

from fslkit import _files
from fslkit.datasets.tables import as_text
from fslkit.plots import charts
from fslkit.runs import layout, notebooks, report, sweep
from fslkit.runs.claims import estimate


def sweep_notebook(
    notebook: str,
    grid: Mapping[str, Sequence[str]],
    values: Mapping[str, str] | None = None,
    out: str | None = None,
    scheduler: str | None = None,
    n_workers: int | None = None,
) -> pd.DataFrame:
    """Run a notebook for each combination of `grid`. Writes sweep.csv, means.csv and sweep.png, and returns the first.

    values     parameters that are the same in every run
    scheduler  the address of a Dask scheduler whose workers can write to `out`; None starts `n_workers` here
    """
    source = notebooks.find(notebook)
    root = layout.choose_folder(out or str(_files.runs_folder() / f"sweep-{source.stem}"), [], {})
    table = sweep.run_jobs(source, sweep.plan(source, grid, values or {}), root, scheduler, n_workers)
    means = _over_seeds(table, [name for name in grid if name != "seed"])
    for name, each in {"sweep": table, "means": means}.items():
        safe = each.map(lambda cell: as_text(cell) if isinstance(cell, str) else cell)
        _files.write_text(root / f"{name}.csv", safe.to_csv(index=False))
    (root / "sweep.png").unlink(missing_ok=True)
    if len(means):
        with _files.atomic(root / "sweep.png") as draft:
            charts.sweep(means).savefig(draft, dpi=110)
        print("\n" + means.to_string(index=False, float_format=report.figure))
    print(f"\nTable: {_files.short(root / 'sweep.csv')}")
    return table


def _over_seeds(table: pd.DataFrame, axes: list[str]) -> pd.DataFrame:
    """Each claim's mean and interval over seeds. With one seed, the interval is that run's own."""
    table = table[table.measured.notna()].copy()
    trained = table.claim.map(lambda name: name.endswith(("@smoke", "@quick", "@full"))).astype(bool)
    table = table[trained] if trained.any() else table
    # A claim's name may hold an axis's value, as "5w1s" does. Without the numbers, such claims line up.
    general = table.claim.map(lambda name: re.sub(r"\d+(\.\d+)?", "*", name.partition("@")[0]))
    alone = table.groupby([table.folder, general]).claim.transform("size") == 1
    varies = table.groupby(general).claim.transform("nunique") > 1
    table["claim"] = general.where(alone & varies, table.claim)
    table["setting"] = [" ".join(f"{name}={row[name]}" for name in axes) or "all" for _, row in table.iterrows()]
    rows = [
        [claim, setting, len(runs), *(estimate(runs.measured) if len(runs) > 1 else runs.iloc[0]["measured":"high"])]
        for (claim, setting), runs in table.groupby(["claim", "setting"], sort=False)
    ]
    return pd.DataFrame(rows, columns=["claim", "setting", "seeds", "mean", "low", "high"])
