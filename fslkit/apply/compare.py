"""A comparison from end to end: find the runs, write their table, and plot it."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import pandas as pd

from fslkit import _files
from fslkit.plots import side_by_side
from fslkit.runs.comparison import Comparison, compare, finished_runs, text

_TEXT_FORMATS = {".md": text.markdown, ".tex": text.latex}
_PLOT_FORMATS = (".png", ".pdf")
_MOST_PLOTTED = 60  # rows
_DOTS_PER_INCH = 150
_TRUETYPE = 42  # many publishers refuse matplotlib's usual Type 3 fonts


def compare_runs(runs: Sequence[Path | str], out: Path | str) -> pd.DataFrame:
    """Set runs side by side. Writes the table and a plot beside it, and returns the table as a .csv holds it.

    runs  folders of runs, of single notebooks within them, or of sweeps, each perhaps as "NAME=FOLDER"
    out   a file whose name ends in .csv, .md or .tex
    """
    path = Path(out).expanduser().resolve()
    outputs = _outputs(path)
    comparison = compare(finished_runs.find([runs] if isinstance(runs, Path | str) else runs))
    table = comparison.table.merge(
        comparison.parameters, left_index=True, right_index=True, suffixes=("", "_parameter")
    )
    with _files.claim_outputs("compare", *outputs):
        if as_text := _TEXT_FORMATS.get(path.suffix.lower()):
            _files.write_text(path, as_text(comparison))
        else:
            _files.write_csv(path, table)
        _plot(comparison, path)

    print(text.plain(comparison))
    if len(table) > _MOST_PLOTTED:
        print(f"The plot shows the first {_MOST_PLOTTED} of the {len(table)} rows.")
    print(f"\nTable: {_files.short(path)}\nPlot: {_files.short(path.with_suffix('.png'))}, and .pdf")
    return table


def _outputs(path: Path) -> list[Path]:
    """The table and its plots."""
    if path.suffix.lower() not in (".csv", *_TEXT_FORMATS):
        raise ValueError(f"The output's name must end in .csv, .md or .tex, and {path.name} does not.")
    outputs = [path, *map(path.with_suffix, _PLOT_FORMATS)]
    for file in outputs:
        if finished_runs.belongs_to_a_run(file):
            raise FileExistsError(f"Writing {file} would change a run. Choose another name or folder for the output.")
    return outputs


def _plot(comparison: Comparison, beside: Path) -> None:
    table = comparison.table.assign(heading=text.headings(comparison.table), scores=comparison.scores)
    tasks = comparison.places.data + comparison.places.form
    if tasks.nunique() > 1:  # where a panel has one task, its rows need not repeat that
        table["setting"] = table.setting.where(
            tasks.groupby(table.claim).transform("nunique") > 1, comparison.places.method
        )
    figure = side_by_side.means_and_differences(table.head(_MOST_PLOTTED))
    for suffix in _PLOT_FORMATS:
        with _files.atomic(beside.with_suffix(suffix)) as draft, matplotlib.rc_context({"pdf.fonttype": _TRUETYPE}):
            figure.savefig(draft, dpi=_DOTS_PER_INCH)
