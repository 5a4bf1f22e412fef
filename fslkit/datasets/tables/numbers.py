"""From a column of text to numbers: decimal marks, thousands, signs, currencies, percentages and booleans."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from fslkit.datasets.tables.messages import CellError, shown

NUMBER = r"[+−-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?"
CURRENCY = r"[A-Z]{0,2}[$¢-¥₠-⃀]"
# Meant as a number, but with a currency, a percent sign or thousands, or infinite.
FORMATTED_NUMBER = (
    rf"[(+−-]?(?:(?:{CURRENCY})?\s*[+−-]?\d[\d.,'’\s]*(?:{CURRENCY}|\s[A-Z]{{3}}|%)?[)-]?|[iI]nf(?:inity)?)"
)
TO_PYTHON = str.maketrans(",−", ".-")
LARGEST = 1e100
BOOLEANS = [("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"), ("falsch", "wahr"), ("faux", "vrai")]
# Missing among numbers, though some may be a label among text.
NO_NUMBER = set("- -- – — . .. ? none <na> \\n #div/0! #value! #ref! #num! #name? #null!".split())
DECIMAL_FLAG = "Or give the decimal mark: --decimal point or --decimal comma."

_MEANT_AS_NUMBER = re.compile(f"{NUMBER}|{FORMATTED_NUMBER}")
_SIGN_OF_UNIT = re.compile(rf"{CURRENCY}|%|(?<=\s)[A-Z]{{3}}$")
_WITH_UNIT = re.compile(rf"(?:{NUMBER})(?<=\d)\s?(?!(?:st|nd|rd|th)$)(?:[^\W\d]|°)(?:[^\W\d_]|[/°%]){{0,11}}[23.]?")
_DOUBTFUL = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,349 and 1.349
_NOT_PLAIN = re.compile(r"[^0-9.eE+-]")


def _grammar(mark: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}'’ ]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"  # or in lakhs
    return re.compile(rf"[+-]?(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}  # by the decimal mark
_TO_FLOAT = {".": str.maketrans("", "", ",'’ "), ",": str.maketrans(",", ".", ".'’ ")}


class Numbers(NamedTuple):
    values: pd.Series  # floats, without the missing cells
    example: str = ""  # how one cell was read, if that is not obvious


def is_number(cell: str) -> bool:
    """Whether the cell looks like a number. `parse` may still refuse it."""
    return _MEANT_AS_NUMBER.fullmatch(cell) is not None


def has_unit(cell: str) -> bool:
    """Whether the cell is a number and a word, such as "3 mm"."""
    return not is_number(cell) and _WITH_UNIT.fullmatch(cell) is not None


def present(cells: pd.Series) -> pd.Series:
    """The cells without a spreadsheet's errors and the dashes that stand for no number."""
    return cells[[cell.lower() not in NO_NUMBER for cell in cells.to_numpy()]]


def plain(cells: pd.Series) -> pd.Series | None:
    """The floats of a column that is written as a program writes it, or else None. This is the fast path."""
    if _NOT_PLAIN.search("".join(cells.to_numpy())):
        return None
    try:
        return pd.Series(cells.to_numpy(object).astype(float), cells.index, name=cells.name)
    except ValueError:
        return None


def booleans(cells: pd.Series) -> pd.Series | None:
    """0 and 1, if all cells are words of one pair such as False and True, or else None."""
    for pair in BOOLEANS:
        if len(cells) and all(cell.lower() in pair for cell in cells.to_numpy()):
            return (cells.str.lower() == pair[1]).astype(float)
    return None


def spelled(value: float, mark: str) -> str:
    """A workbook's number as text that can be read in only one way."""
    text = "" if np.isnan(value) else repr(float(value))
    return (text + "0" * bool(_DOUBTFUL.fullmatch(text))).replace(".", mark)


def mark_of(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first cell that shows one: 1.5 and 1,234,567 show a point, but 1.234 shows nothing."""
    for cell in cells:
        if "." in cell or "," in cell:
            bare = _bare(cell)
            marks = [mark for mark, grammar in _GRAMMARS.items() if grammar.fullmatch(bare)]
            if len(marks) == 1:
                return marks[0]
    return None


def parse(cells: pd.Series, decimal: str | None, mark_elsewhere: Callable[[], str | None], separator: str) -> Numbers:
    """A column without its missing cells. Its decimal mark is `decimal`, or its own, or that of the other columns."""
    values, example = plain(cells) if decimal != "," else None, ""
    if values is None or not (decimal or _is_clear(cells)):
        values, example = _parse_formatted(present(cells), decimal, mark_elsewhere, separator)
    if (too_large := values.abs() > LARGEST).any():
        raise CellError(cells[values.index[too_large]], "is too large", f"The limit is {LARGEST:g}.")
    return Numbers(values, example)


def roughly(cells: pd.Series) -> pd.Series:
    """The floats of a column by its likeliest decimal mark, with NaN for whatever is no number."""
    values = plain(cells)
    if values is None:
        to_float = _TO_FLOAT[mark_of(cells.to_numpy()) or "."]
        values = pd.to_numeric(cells.map(lambda cell: _bare(cell).translate(to_float)), errors="coerce")
    return values.where(values.abs() <= LARGEST).astype(float)


def _is_clear(cells: pd.Series) -> bool:
    """Whether plain numbers show that their point is a decimal one, or have none."""
    return "." not in "".join(cells.to_numpy()) or mark_of(cells.to_numpy()) == "."


def _parse_formatted(
    cells: pd.Series, decimal: str | None, mark_elsewhere: Callable[[], str | None], separator: str
) -> Numbers:
    if (flags := booleans(cells)) is not None:
        return Numbers(flags, f"{shown(cells[flags.idxmax()])} is {flags.max():g}")
    if cells.empty:
        return Numbers(cells.astype(float))

    bare = cells.map(_bare)
    fits = {mark: bare.str.fullmatch(grammar.pattern).astype(bool) for mark, grammar in _GRAMMARS.items()}
    if (wrong := ~(fits["."] | fits[","])).any():
        remedy = (
            "Move the unit into the header." if has_unit(cells[wrong].iloc[0]) else "Correct it, or empty the cell."
        )
        raise CellError(cells[wrong], "is not a plain number", remedy)
    units = _units(cells)

    doubtful = bare.str.fullmatch(_DOUBTFUL.pattern).astype(bool)
    own = decimal or (mark_of(bare) and max(fits, key=lambda mark: fits[mark].sum()))  # the one that most cells fit
    mark = own or (doubtful.any() and mark_elsewhere()) or _usual_mark(cells, bare, doubtful, separator)
    if not fits[mark].all():
        other = "point" if mark == "." else "comma"
        fault = f"does not fit the decimal {other} " + ("that was given" if decimal else "of its column")
        raise CellError(cells[~fits[mark]], fault, "Write all of its numbers in one way.")

    values = bare.str.translate(_TO_FLOAT[mark]).astype(float)
    is_grouped = bare.str.contains("," if mark == "." else ".", regex=False).astype(bool)
    telling = cells.index[is_grouped | (units != "") | (doubtful & (own is None))]
    return Numbers(values, f"{shown(cells[telling[0]])} is {values[telling[0]]:.12g}" if len(telling) else "")


def _bare(cell: str) -> str:
    """A number without its currency or percent sign, and with an accountant's minus in front."""
    cell = _SIGN_OF_UNIT.sub("", unicodedata.normalize("NFKC", cell).replace("−", "-")).strip()
    if cell.startswith("(") and cell.endswith(")"):
        return f"-{cell[1:-1].strip()}"
    if cell.endswith("-"):
        return f"-{cell[:-1].strip()}"
    return f"-{cell[1:].strip()}" if cell.startswith("-") else cell


def _units(cells: pd.Series) -> pd.Series:
    """Each cell's currency or percent sign. An amount may lack its currency, but 0.5 among percentages is unclear."""
    units = cells.map(lambda cell: "".join(_SIGN_OF_UNIT.findall(cell)))
    telling = units[cells != "0"] if (units == "%").any() else units[units != ""]
    unit = max(telling.unique(), key=lambda each: (telling == each).sum(), default="")
    if len(other := telling.index[telling != unit]):
        fault = f"is not in {unit}, as other cells are" if unit else "has a unit that the other cells lack"
        raise CellError(cells[other], fault, "Give the column one unit.")
    return units


def _usual_mark(cells: pd.Series, bare: pd.Series, doubtful: pd.Series, separator: str) -> str:
    """The mark where no cell shows one. A column such as 1.250, 3.100 has decimal points, as programs write them.

    It is refused if it also has a whole number (950, 1.349) or the file has semicolons: the point may mark thousands.
    """
    if doubtful.any() and not (doubtful.all() and separator != ";" and "," not in "".join(bare)):
        remedy = "Save the numbers without thousands separators, or with another count of decimals than three."
        raise CellError(cells[doubtful], "could have decimals or thousands", remedy, DECIMAL_FLAG)
    return "."
