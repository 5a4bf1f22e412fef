"""From a user's table to the design matrix and the classes of a logistic regression, with a note of each choice."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.preprocessing import StandardScaler

from fslkit.apply.table_dates import is_in_order
from fslkit.apply.table_features import choose_features
from fslkit.datasets.tables import Table
from fslkit.datasets.tables.features import MIN_COUNTED, QUANTITY_NAME, Features
from fslkit.datasets.tables.messages import listed, matches, shown

MAX_CLASSES, MAX_NUMBERED_CLASSES = 30, 10
MAX_CELLS = 10**7  # of the design matrix
MAX_WORK = 10**9  # (rows + parameters) × parameters², for each of the exact form's fits
RARE = 5  # a category with fewer rows is pointed out
_COLLINEAR = 1e-7  # the share of a column's length that the columns before it leave unexplained
_NEARLY_COLLINEAR = 0.1  # a share that inflates its coefficient's variance a hundredfold
_COUNT_NAME = re.compile(r"n|counts?|freq(?:uency)?", re.IGNORECASE)


class Design(NamedTuple):
    x: pd.DataFrame  # (row, term), with an indicator for each category but its column's baseline
    codes: NDArray  # (row,), each row's place among the classes
    classes: list[str]  # the reference first
    baselines: dict[str, str]  # for each indicator, the category that it is set against
    notes: list[str]

    @property
    def is_wide(self) -> bool:
        """Whether there are more coefficients for each class, with the intercept, than rows."""
        return self.x.shape[1] + 1 > len(self.x)

    @property
    def n_parameters(self) -> int:
        """How many coefficients the rows can determine."""
        return min(len(self.x), self.x.shape[1] + 1) * (len(self.classes) - 1)


def read_labels(table: Table, target: str, as_categories: bool) -> pd.Series:
    """The target as text, or NaN where it is missing. `as_categories` takes its cells as they are, however varied."""
    labels, kind = table.labels(target), table.kind(target)
    where = f"{table.path}: column {target!r}"
    if kind == "empty":
        raise ValueError(f"{where} is empty, so there is nothing to learn from.")
    if kind == "numbers" and not as_categories:
        labels = labels.where(table.numbers([target])[target].notna())  # such as "?" among the numbers
        if labels.nunique() > min(MAX_NUMBERED_CLASSES, max(2, labels.count() / 2)):
            raise ValueError(
                f"{where} holds {labels.nunique():,} different numbers, so it looks like a quantity, and logistic "
                "regression needs classes. Cut it into classes or, if these are their codes, name it in --categories."
            )
    if labels.nunique() > MAX_CLASSES:
        raise ValueError(f"{where} has {labels.nunique():,} different labels, and the limit is {MAX_CLASSES} classes.")
    return labels


def select_features(table: Table, labels: pd.Series, names: list[str] | None, categories: list[str]) -> Features:
    """The columns in `names`, or else all that can predict `labels`. Those in `categories` hold codes, not amounts."""
    target = str(labels.name)
    coded = [name for name in categories if name != target]
    others = None if names is None else [name for name in names if table.name(name) not in coded]
    numbers, text, left_out = choose_features(table, target, others, categories=True, skip=coded)
    if names is None:
        counts = table.numbers(numbers).count().to_dict() | table.cells[text].count().to_dict()
        sparse = [name for name, count in counts.items() if count < len(table.cells) / 2]
        left_out |= dict.fromkeys(sparse, "missing in most rows")
        counters = [name for name in numbers if _counts_through_classes(table.parse(name).values, labels, name)]
        left_out |= dict.fromkeys(counters, "an identifier, it seems: it counts through rows that are sorted by class")
    numbers = [name for name in numbers if name not in left_out]
    text = [name for name in dict.fromkeys(text + coded) if name not in left_out]
    return Features(numbers, text, left_out)


def _counts_through_classes(values: pd.Series, labels: pd.Series, name: str) -> bool:
    """Whether whole numbers count up or down a file that is sorted by class. They would give every label away."""
    is_counter = len(values) >= MIN_COUNTED and values.is_unique and is_in_order(values) and not (values % 1).any()
    codes, _ = labels.dropna().factorize()  # in order of first appearance
    return is_counter and not QUANTITY_NAME.fullmatch(name) and bool((np.diff(codes) >= 0).all())


def build_design(
    table: Table, labels: pd.Series, features: Features, reference: str | None, baselines: Mapping[str, str]
) -> Design:
    """The rows with no missing cell, as in R's glm. They are sorted, so that the file's order cannot change the folds.

    `reference` is a class, or None for the first in order. `baselines` holds a category for some columns.
    """
    if strays := [name for name in baselines if name not in features.categories]:
        known = listed(features.categories) or "none"
        raise ValueError(
            f"{strays[0]!r} has no baseline, since it is not among the categories: {known}. If its numbers are codes, "
            "name it in --categories."
        )
    columns = table.numbers(features.numbers).to_dict("series") | {n: table.labels(n) for n in features.categories}
    if not columns:
        raise ValueError(f"{table.path} has no column to predict from. Name some with --features.")
    values = pd.DataFrame({name: columns[name] for name in table.cells if name in columns})[labels.notna()]
    complete = values.dropna()
    notes = _missing_notes(values, len(complete))

    notes += [
        f"Each row counts once, and {name!r} is a feature. If it is a number of cases, repeat each row that often."
        for name in features.numbers
        if _COUNT_NAME.fullmatch(name)
    ]

    with_labels = pd.concat([complete.sort_index(axis=1), labels[complete.index]], axis=1, ignore_index=True)
    complete = complete.loc[with_labels.sort_values(list(with_labels)).index]
    labels = labels[complete.index]
    classes = _classes(labels, reference, notes)
    n_terms = len(features.numbers) + sum(complete[name].nunique() for name in features.categories)
    if len(complete) * n_terms > MAX_CELLS:
        raise ValueError(
            f"{len(complete):,} rows of {n_terms:,} columns, with one for each category, are past the limit of "
            f"{MAX_CELLS:,} cells. Name fewer columns in --features."
        )

    parts = []
    against: dict[str, str] = {}
    for name, column in complete.items():
        if name in features.categories:
            indicators, baseline, note = _indicators(column, baselines.get(name))
            against |= dict.fromkeys(indicators, baseline)
            parts.append(indicators)
            notes.append(note)
        else:
            parts.append(column.to_frame())
    x = pd.concat(parts, axis=1)
    if x.columns.has_duplicates:
        raise ValueError(
            f"A column and a category are both named {x.columns[x.columns.duplicated()][0]!r}. Rename one."
        )
    design = Design(x, pd.Index(classes).get_indexer(labels), classes, against, notes)
    if (len(x) + design.n_parameters) * design.n_parameters**2 > MAX_WORK:
        raise ValueError(
            f"{len(x):,} rows and {design.n_parameters:,} parameters are too many to cross-validate the exact form. "
            "Name fewer columns in --features. To predict from all of them, use fslkit.FirthClassifierCV in Python."
        )
    return design


def _missing_notes(values: pd.DataFrame, n_complete: int) -> list[str]:
    if n_complete == len(values):
        return []
    note = f"Rows with a missing feature are left out: {len(values) - n_complete:,}, which leaves {n_complete:,}."
    if n_complete < 0.8 * len(values):
        note += f" To keep more, use --features without {values.isna().sum().idxmax()!r}."
    return [note]


def _classes(labels: pd.Series, reference: str | None, notes: list[str]) -> list[str]:
    """The labels in order, with the reference first. `notes` explain where rows went, if too few are left."""
    sizes = labels.value_counts()
    classes = _in_order(list(sizes.index))
    if len(classes) < 2 or sizes.max() < 2:
        found = f"only {shown(classes[0])}" if len(classes) == 1 else "no label twice" if classes else "no row left"
        needed = "Two classes are needed, and one of them must have two rows."
        raise ValueError(" ".join([f"Column {labels.name!r} has {found}.", needed, *notes]))
    if reference is None:
        return classes
    meant = _meant(reference, classes, f"The reference {reference!r} is not a class. The classes are")
    return sorted(classes, key=lambda label: label != meant)


def _meant(typed: str, labels: list[str], refusal: str) -> str:
    """The one label that someone who typed this means."""
    meant = matches(typed, labels) or matches(f"{typed}.0", labels)  # pandas writes 1.0 in a column with gaps
    if len(meant) != 1:
        raise ValueError(f"{refusal}: {listed(labels)}.")
    return meant[0]


def _in_order(labels: list[str]) -> list[str]:
    """By value if all are numbers, and else by the alphabet."""
    values = pd.to_numeric(pd.Series(labels, index=labels, dtype=object), errors="coerce")
    if values.notna().all():
        return sorted(labels, key=lambda label: values[label])
    return sorted(labels, key=lambda label: (label.casefold(), label))


def _indicators(column: pd.Series, asked: str | None) -> tuple[pd.DataFrame, str, str]:
    """A column of 0 and 1 for each category but the baseline; the baseline, by default the commonest; and a note."""
    sizes = column.value_counts()
    sizes = sizes[_in_order(list(sizes.index))]
    if asked is None:
        baseline, which = sizes.idxmax(), "the commonest, "
    else:
        refusal = f"The baseline {asked!r} is not a category of {column.name!r}. Its categories are"
        baseline, which = _meant(asked, list(sizes.index), refusal), ""
    indicators = {f"{column.name} = {label}": column == label for label in sizes.index if label != baseline}
    note = f"The categories of {column.name!r} are set against {which}{shown(baseline)}."
    if rare := [f"{label} ({size})" for label, size in sizes.items() if size < RARE]:
        note += f" With under {RARE} rows, so with wide intervals: {listed(rare)}."
    return pd.DataFrame(indicators, index=column.index, dtype=float), baseline, note


def without_redundant_columns(design: Design) -> Design:
    """Leave out constant columns and, unless the table is wide, each one that the columns before it determine."""
    constant = design.x.columns[design.x.nunique() == 1]
    design = design._replace(x=design.x.drop(columns=constant))
    if design.x.shape[1] == 0:
        raise ValueError(" ".join(["Every feature is the same in all the rows that are used.", *design.notes]))
    unexplained = np.ones(design.x.shape[1]) if design.is_wide else _unexplained(design.x.to_numpy())
    collinear = design.x.columns[unexplained <= _COLLINEAR]
    reasons = {"the same in every row that is used": constant, "a linear function of earlier columns": collinear}
    notes = [f"Left out as {reason}: {listed(list(names))}." for reason, names in reasons.items() if len(names)]
    if nearly := list(design.x.columns[(unexplained > _COLLINEAR) & (unexplained < _NEARLY_COLLINEAR)]):
        notes.append(
            f"Nearly a linear function of earlier columns: {listed(nearly)}. The coefficients of all those columns "
            "will mean little. If two measure one thing, leave one out of --features."
        )
    return design._replace(x=design.x.drop(columns=collinear), notes=design.notes + notes)


def _unexplained(x: NDArray) -> NDArray:
    """The share of each column's length (column,) that Gram-Schmidt finds new in it."""
    columns = StandardScaler().fit_transform(x).T / np.sqrt(len(x))
    basis = np.zeros_like(columns)
    lengths = np.zeros(len(columns))
    for place, column in enumerate(columns):
        for _ in range(2):  # the second pass removes the rounding error of the first
            column = column - basis[:place] @ column @ basis[:place]
        lengths[place] = np.linalg.norm(column)
        if lengths[place] > _COLLINEAR:
            basis[place] = column / lengths[place]
    return lengths
