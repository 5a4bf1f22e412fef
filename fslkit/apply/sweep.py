"""A sweep from end to end: its runs, its table, and its means over seeds as a plot."""

from collections.abc import Mapping, Sequence

import pandas as pd

from fslkit import _files
from fslkit.plots import charts
from fslkit.runs import comparison, layout, notebooks, report, sweep
from fslkit.runs.comparison import line_up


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
    _files.write_csv(root / "sweep.csv", table)
    _files.write_csv(root / "means.csv", means)
    (root / "sweep.png").unlink(missing_ok=True)
    if len(means):
        with _files.atomic(root / "sweep.png") as draft:
            charts.sweep(means).savefig(draft, dpi=110)
        print("\n" + means.to_string(index=False, float_format=report.figure))
    print(f"\nTable: {_files.short(root / 'sweep.csv')}")
    return table


def _over_seeds(table: pd.DataFrame, axes: list[str]) -> pd.DataFrame:
    """Each claim's mean and interval over seeds. With one seed, the interval is that run's own."""
    table = line_up.line_up(table[table.measured.notna()])
    table["setting"] = [" ".join(f"{name}={row[name]}" for name in axes) or "all" for _, row in table.iterrows()]
    rows = [
        [line, setting, len(runs), *comparison.over_seeds(runs)]
        for (line, setting), runs in table.groupby(["line", "setting"], sort=False)
    ]
    return pd.DataFrame(rows, columns=["claim", "setting", "seeds", "mean", "low", "high"])
