"""From the bytes of an Excel workbook to a header and rows of text."""

import datetime
import io
import unicodedata
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import pandas as pd

from fslkit.datasets.tables.header import HEADER_LINES, Grid, best_header, header_rank, notes_above
from fslkit.datasets.tables.messages import TableError, listed, matches
from fslkit.datasets.tables.numbers import spelled

SIGNATURE = b"PK\x03\x04"  # a workbook is a zip file


def read_workbook(
    path: Path, content: bytes, column: str, max_bytes: int, max_rows: int, sheet: str | None, decimal: str
) -> Grid:
    """Up to `max_rows` rows below the header that names `column`. Numbers are written with the mark `decimal`."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise TableError(f"{path} unpacks to more than the limit of {max_bytes // 10**6} MB. Save it as .csv.")
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which are not read
            with pd.ExcelFile(io.BytesIO(content), engine="openpyxl") as book:
                return _read_sheet(path, book, column, max_rows, sheet, decimal)
    except TableError:
        raise
    except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, SyntaxError, OSError) as error:
        raise TableError(f"{path} is damaged, or is no Excel workbook. Save it again, as .xlsx or .csv.") from error


def _read_sheet(path: Path, book: pd.ExcelFile, column: str, max_rows: int, sheet: str | None, decimal: str) -> Grid:
    """The named sheet, or else the first that has the column, above numbers if any has."""

    def read(name: str, n_rows: int) -> list[list[str]]:
        values = pd.read_excel(book, name, header=None, dtype=object, na_filter=False, nrows=n_rows)
        return [[_cell_text(value, decimal) for value in row] for row in values.to_numpy()]

    sheets = list(map(str, book.sheet_names))
    chosen = sheets if sheet is None else matches(sheet, sheets)
    if not chosen:
        raise TableError(f"{path} has no sheet {sheet!r}. Its sheets are: {listed(sheets)}.")
    tops = {name: read(name, HEADER_LINES) for name in chosen}
    ranks = {name: rank for name, top in tops.items() if (rank := header_rank(top, column))}
    first = [name for name, rank in ranks.items() if rank[1]] or list(ranks)
    name, start = best_header(path, {first[0]: tops[first[0]]} if first else tops, column)

    names, *rows = read(name, start + 1 + max_rows)[start:]
    notes = notes_above(tops[name][:start])
    if others := [each for each in ranks if each != name]:
        notes.append(f"Other sheets with the column {column!r} are not read: {listed(others)}.")
    return Grid(names, rows, "", f"sheet {name!r}", notes)


def _cell_text(value: Any, decimal: str) -> str:
    if isinstance(value, float):
        return spelled(value, decimal)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return unicodedata.normalize("NFC", str(value)).strip()
