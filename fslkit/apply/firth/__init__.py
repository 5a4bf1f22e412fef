"""Does Firth's penalty help on a user's table, and what are its coefficients?"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fslkit import _files
from fslkit.apply.firth import comparison, separation, text
from fslkit.apply.firth.coefficients import coefficient_table
from fslkit.apply.firth.design import Design, build_design, read_labels, select_features, without_redundant_columns
from fslkit.apply.firth.forest import forest
from fslkit.datasets.tables import read_table
from fslkit.datasets.tables.report import describe
from fslkit.runs.checkpoints import progress


def firth_file(
    file: Path | str,
    target: str,
    out: Path | str,
    *,
    features: list[str] | None = None,
    categories: list[str] | None = None,
    reference: str | None = None,
    baselines: dict[str, str] | None = None,
    **reading: Any,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the comparison of the models and the exact form's coefficients. Both are written, with a forest plot.

    out         the comparison's CSV file; the others go beside it
    features    the columns to predict from; None takes all but identifiers, dates and free text
    categories  columns whose numbers are only codes
    reference   the class that the log-odds are against; None takes the first in order
    baselines   for columns of categories, the one that the others are set against; by default the commonest
    reading     `decimal`, `encoding` and `sheet`, as `read_table` takes them
    """
    file, out = Path(file).expanduser(), _files.csv_path(out)
    coefficients_file, plot = out.with_suffix(".coefficients.csv"), out.with_suffix(".plot.png")
    table = read_table(file, target, **reading)
    for path in (out, coefficients_file):
        if path.exists() and path.samefile(file):
            raise ValueError(f"{path} is the input. Choose another name for the output.")
    target, categories = table.name(target), [table.name(name) for name in categories or []]
    labels = read_labels(table, target, as_categories=target in categories)
    chosen = select_features(table, labels, features, categories)
    print(describe(table, target, chosen))
    baselines = {table.name(name): category for name, category in (baselines or {}).items()}
    design = without_redundant_columns(build_design(table, labels, chosen, reference, baselines))

    with _files.claim_outputs("firth", out, coefficients_file, plot):
        print(*design.notes, text.classes(design, target), sep="\n")
        is_separated = _report_separation(design)

        codes, _ = pd.factorize(design.codes)  # in the rows' order, so that the reference cannot change the folds
        splits = comparison.splits(codes, np.random.RandomState(0))
        scores = comparison.fold_scores(design.x.to_numpy(), codes, progress(splits, "folds", delay=3))
        models = comparison.compare(scores)
        _files.write_csv(out, models, index_label="model")
        print(f"\n{text.comparison(models, scores, design)}\n", flush=True)

        coefficients, notes = coefficient_table(design)
        _files.write_csv(coefficients_file, coefficients)
        notes += _draw(coefficients, target, plot)
    print(text.coefficients(coefficients), *notes, sep="\n")
    print("", text.answer(models), *text.cautions(models, design, is_separated), sep="\n")
    print(f"Wrote {out}, {coefficients_file} and {plot}")
    return models, coefficients


def _report_separation(design: Design) -> bool:
    """Print whether the classes are separated, and return it."""
    alone = [name for name, column in design.x.items() if separation.separates_alone(column.to_numpy(), design.codes)]
    kind = separation.separation(design.x.to_numpy(), design.codes)
    print(text.separation(kind, alone), flush=True)
    return bool(alone) or kind not in ("none", "unknown")


def _draw(coefficients: pd.DataFrame, target: str, path: Path) -> list[str]:
    """Write the forest plot. Returns a note if it cannot show some name."""
    with _files.atomic(path) as draft, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        forest(coefficients, target).savefig(draft, dpi=110)
    lacks_letters = any("Glyph" in str(each.message) for each in caught)
    return ["The plot's font lacks some letters of these names, and shows boxes for them."] * lacks_letters
