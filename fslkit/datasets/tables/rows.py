"""The rows of a table that are not data: further rows of the header, notes at the foot, and totals or averages."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from fslkit.datasets.tables import dates, numbers
from fslkit.datasets.tables.messages import TableError, shown

TOTAL = r"(?i)(?:grand |sub-?)?totals?:?|sum:?"
SUMMARY = re.compile(
    r"(?:grand |sub-?|overall )?(?:totals?|sum|averages?|avg|mean|median|std|sd|min|max|count|all|overall"
    r"|summe|gesamt\w*|insgesamt|mittelwert|durchschnitt|moyenne|somme|suma|media|promedio|totale|totaal|итого|合计|合計|平均)"
    r"\b.{0,30}",
    re.IGNORECASE,
)
HEAD, FOOT = 5, 8  # the first and the last rows that are searched
SAMPLE, MAX_COLUMNS = 50, 20  # the rows and columns that they are compared with
# A row is a summary if data would so rarely equal the sums or means above: any row, one with a gap, one named "mean".
BY_CHANCE, BY_CHANCE_IF_ODD, BY_CHANCE_IF_NAMED = 1e-5, 0.002, 0.05


def without_remarks(cells: pd.DataFrame, target: str) -> tuple[pd.DataFrame, list[str]]:
    """The rows of data, and a sentence for each kind of row that was skipped. Missing cells are NaN."""
    notes = []
    n_header = _n_header_rows(cells)
    if n_header:
        last = cells.iloc[n_header - 1].dropna()
        skipped = "the row" if n_header == 1 else f"{n_header} rows"
        notes.append(f"Skipped {skipped} of names or units below the header, with {shown(last.iloc[0])}.")
        # Below several levels of columns, pandas writes a row that holds only the first column's name.
        first = cells.columns[0]
        if n_header > 1 and list(last.index) == [first] and first != target and last[first] not in cells:
            cells = cells.rename(columns={first: last[first]})
        cells = cells[n_header:]

    n_remarks = 0
    if cells.shape[1] > 1 and _holds_values(cells.iloc[:, 0]):
        for opening, *others in cells[:0:-1].head(FOOT).to_numpy():
            if pd.isna(opening) or _is_value(opening) or pd.notna(others).any():
                break
            n_remarks += 1
    if n_remarks:
        notes.append(f"Skipped the notes below the table, from {shown(cells.iloc[-n_remarks, 0])} on.")
    return cells[: len(cells) - n_remarks].reset_index(drop=True), notes


def _n_header_rows(cells: pd.DataFrame) -> int:
    """How many of the first rows still belong to the header: down to the last that has only words, above values."""
    n_header = 0
    for place in range(min(HEAD, len(cells) - 2)):
        row, below = cells.iloc[place].dropna(), cells[place + 1 :]
        has_values = any(map(_is_value, row))
        words = {name: cell for name, cell in row.items() if not _is_value(cell) and _holds_values(below[name])}
        is_rule = cells.shape[1] > 1 and all(re.fullmatch("[-–—=]+", cell) for cell in row)
        if words and not has_values and (is_rule or any(map(_is_unit, words.values()))):
            n_header = place + 1
        elif cells.columns[0] not in words:  # a level such as "Year,2023,2024" may stand above the last row
            break
    return n_header


def refuse_summary(path: Path, cells: pd.DataFrame, target: str) -> None:
    """Refuse a table that ends in totals or averages. They are known by a word, or by their arithmetic."""
    columns = _rough_numbers(cells, target)
    foot = cells.tail(FOOT)
    for row, values in zip(foot.index, foot.to_numpy(), strict=True):
        words = {
            name: cell
            for name, cell in zip(cells, values, strict=True)
            if isinstance(cell, str) and SUMMARY.fullmatch(cell)
        }
        chance = _chance(columns, row, target)
        for name, word in words.items():
            # Among text, "average" may be a rating. A word that recurs there is a category.
            is_alone = (cells[name] == word).sum() == 1
            is_total = name != target and is_alone and re.fullmatch(TOTAL, word)
            is_out_of_place = _holds_values(cells[name][:row]) and (is_alone or re.fullmatch(TOTAL, word))
            if is_total or is_out_of_place or (is_alone and chance < BY_CHANCE_IF_NAMED):
                raise _summary(path, row, len(cells), f"it holds {shown(word)}")
        if chance < BY_CHANCE or (chance < BY_CHANCE_IF_ODD and _is_odd(cells, row)):
            raise _summary(path, row, len(cells), "its numbers are the sums or the means of those above")


def _summary(path: Path, row: int, n_rows: int, sign: str) -> TableError:
    place = f"the last row, {row}" if row == n_rows - 1 else f"row {row}"
    return TableError(
        f"{path} has totals or averages in {place} (counting from 0): {sign}. Delete that row, and any others like it."
    )


def _is_value(cell: str) -> bool:
    return numbers.is_number(cell) or dates.is_date(cell)


def _is_unit(cell: str) -> bool:
    return cell.lower() not in numbers.NO_NUMBER and not numbers.has_unit(cell)


def _holds_values(cells: pd.Series) -> bool:
    """Whether a column opens with numbers or dates."""
    sample = cells.head(SAMPLE).dropna()
    return sum(map(_is_value, sample)) > len(sample) / 2


def _is_odd(cells: pd.DataFrame, row: int) -> bool:
    """Whether the row has a gap or a word, where the rows above it have none."""
    above = cells[:row].tail(SAMPLE)
    return any(
        above[name].notna().all() if pd.isna(cell) else not _is_value(cell) and _holds_values(above[name])
        for name, cell in cells.iloc[row].items()
    )


def _rough_numbers(cells: pd.DataFrame, target: str) -> dict[str, tuple[np.ndarray, list[str]]]:
    """Some columns of numbers, each as floats and as text. A cell that cannot be read is NaN."""
    columns = {}
    for name in dict.fromkeys([target, *cells.columns[:MAX_COLUMNS]]):
        column = cells[name].dropna()
        if sum(map(numbers.is_number, column.head(SAMPLE))) > len(column.head(SAMPLE)) / 2:
            columns[name] = numbers.roughly(column).reindex(cells.index).to_numpy(), cells[name].tolist()
    return columns


def _chance(columns: dict[str, tuple[np.ndarray, list[str]]], row: int, target: str) -> float:
    """Roughly the chance that a row of data is this near to the sums or means above it.

    It is 1 unless half of the row's numbers are that near, and its target too, if that is a number.
    """
    chances = {}
    for name, (values, texts) in columns.items():
        above = values[:row][np.isfinite(values[:row])]
        if np.isfinite(values[row]) and len(above) >= 3 and above.std() > 0:
            decimals = re.search(r"[.,](\d+)\D*$", texts[row])
            step = max(10.0 ** -len(decimals[1] if decimals else ""), 1e-9 * abs(values[row]))
            is_mean = abs(values[row] - above.mean()) <= step / 2
            # Each cell was rounded after the sum was taken. A sum far outside the column's range is no accident.
            is_sum = abs(values[row] - above.sum()) <= step * np.sqrt(len(above)) / 2
            is_far = abs(values[row]) > 3 * np.abs(above).max()
            near = min(1.0, step / above.std())
            chances[name] = near * BY_CHANCE if is_sum and is_far else near if is_mean else 1.0
    near_ones = [name for name, chance in chances.items() if chance < 1]
    if 2 * len(near_ones) < len(chances) or (target in columns and target not in near_ones):
        return 1.0
    return float(np.prod(list(chances.values())))
