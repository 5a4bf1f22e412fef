"""Does Firth's penalty help on a user's table, and what are its coefficients?"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fslkit import _files
from fslkit.apply.firth import comparison as _comparison
from fslkit.apply.firth import design as _design
from fslkit.apply.firth import separation as _separation
from fslkit.apply.firth import text as _firth_text
from fslkit.apply.firth.design import Design
from fslkit.apply.firth.forest import forest
from fslkit.datasets.tables import read_table
from fslkit.datasets.tables.report import describe
from fslkit.firth import _summary
from fslkit.firth.classifier import FirthClassifier
from fslkit.runs.checkpoints import progress

MAX_WORK = 10**9  # (rows + parameters) × parameters², for each of the exact form's fits
_ESTIMATES = ["coef", "low", "high", "p"]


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
    features    the columns to predict from; None takes every one that can serve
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
    labels = _design.read_labels(table, target, as_categories=target in categories)
    chosen = _design.select_features(table, target, features, categories)
    print(describe(table, target, chosen))
    baselines = {table.name(name): category for name, category in (baselines or {}).items()}
    design = _design.build(table, labels, chosen, reference, baselines)
    _check_size(design)
    design = _design.without_redundant_columns(design)
    _files.make_folder(out.parent)
    print(*design.notes, _firth_text.classes(design, target), sep="\n")

    x = design.x.to_numpy()
    alone = [name for name, column in design.x.items() if _separation.separates_alone(column.to_numpy(), design.codes)]
    separation = _separation.separation(x, design.codes)
    print(_firth_text.separation(separation, alone), flush=True)

    codes, _ = pd.factorize(design.codes)  # in the rows' order, so that the reference cannot change the folds
    splits = _comparison.splits(codes, np.random.RandomState(0))
    scores = _comparison.fold_scores(x, codes, progress(splits, "folds", delay=3))
    comparison = _comparison.compare(scores)
    _files.write_csv(out, comparison, index_label="model")
    print(f"\n{_firth_text.comparison(comparison, scores, design)}\n", flush=True)

    coefficients, notes = _coefficients(design)
    _files.write_csv(coefficients_file, coefficients)
    notes += _draw(coefficients, target, plot)
    print(_firth_text.coefficients(coefficients), *notes, sep="\n")
    is_separated = bool(alone) or separation not in ("none", "unknown")
    print("", _firth_text.answer(comparison), *_firth_text.cautions(comparison, design, is_separated), sep="\n")
    print(f"Wrote {out}, {coefficients_file} and {plot}")
    return comparison, coefficients


def _draw(coefficients: pd.DataFrame, target: str, path: Path) -> list[str]:
    """Write the forest plot. Returns a note if it cannot show some name."""
    with _files.atomic(path) as draft, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        forest(coefficients, target).savefig(draft, dpi=110)
    lacks_letters = any("Glyph" in str(each.message) for each in caught)
    return ["The plot's font lacks some letters of these names, and shows boxes for them."] * lacks_letters


def _n_parameters(design: Design) -> int:
    n_rows, n_terms = design.x.shape
    return min(n_rows, n_terms + 1) * (len(design.classes) - 1)


def _check_size(design: Design) -> None:
    n_rows, n_parameters = len(design.x), _n_parameters(design)
    if (n_rows + n_parameters) * n_parameters**2 > MAX_WORK:
        raise ValueError(
            f"{n_rows:,} rows and {n_parameters:,} parameters are too many to cross-validate the exact form. Choose by "
            "--features. To predict from all of them, use fslkit.FirthClassifierCV in Python."
        )


def _coefficients(design: Design) -> tuple[pd.DataFrame, list[str]]:
    """A row for each class but the reference, and each term; and notes on what is missing from it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        estimates, notes = _estimates(design)

    # The plot shows the effect of one step, which makes it free of units. The intercept has none.
    steps = design.x.std().mask(design.x.nunique() == 2, design.x.max() - design.x.min())
    terms = pd.DataFrame({"term": _summary.term_names(list(design.x)), "step": [*steps, np.nan]})
    terms.insert(1, "baseline", [design.baselines.get(term) for term in terms.term])
    table = pd.DataFrame({"class": design.classes[1:], "against": design.classes[0]}).merge(terms, how="cross")
    table[_ESTIMATES] = estimates
    with np.errstate(over="ignore"):
        table[["odds_ratio", "odds_ratio_low", "odds_ratio_high"]] = np.exp(estimates[:, :3])
    table["step"] = table.pop("step")
    return table, notes + [str(each.message) for each in caught]


def _estimates(design: Design) -> tuple[np.ndarray, list[str]]:
    """`summary`'s numbers (coefficient, 4), with NaN for what cannot be had, and the reason."""
    estimates = np.full(((len(design.classes) - 1) * (design.x.shape[1] + 1), len(_ESTIMATES)), np.nan)
    if design.is_wide:
        return estimates, ["There are too few rows to tell so many coefficients apart. Choose by --features."]
    model = FirthClassifier(lam="exact").fit(design.x, design.codes)
    if not _summary.too_large(len(design.x), _n_parameters(design)):
        return model.summary().to_numpy(), []
    weights = np.c_[model.coef_, model.intercept_]
    estimates[:, 0] = (weights if len(weights) == 1 else weights[1:] - weights[0]).ravel()
    return estimates, ["Profile intervals would take too long for so many coefficients. Choose by --features."]
