"""From the bytes of delimited text to a header and rows."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import charset_normalizer

from fslkit.datasets.tables.header import HEADER_LINES, Grid, best_header, header_rank, notes_above
from fslkit.datasets.tables.messages import TableError
from fslkit.datasets.tables.numbers import is_number

SEPARATORS = {";": "semicolons", ",": "commas", "\t": "tabs", "|": "bars", " ": "spaces"}
ENCODINGS = {"utf_8": "UTF-8", "utf_16": "UTF-16", "cp1252": "Windows-1252"}
INVISIBLE = "\ufeff\u200b\0"  # joined files have a byte order mark in the middle
ENCODING_FLAG = "If its letters come out wrong, name its encoding, such as --encoding cp1251."


def read_text(path: Path, content: bytes, column: str, max_rows: int, encoding: str | None) -> Grid:
    """Up to `max_rows` rows below the header that names `column`."""
    text, encoding = _decode(path, content, encoding)
    for character in INVISIBLE:
        text = text.replace(character, "")
    lines = io.StringIO(unicodedata.normalize("NFC", text), newline=None).readlines()

    usual_limit = csv.field_size_limit(len(text) + 1)  # a long note is no fault
    try:
        tops = {
            separator: [row for _, row in islice(_records(lines, separator), HEADER_LINES)] for separator in ";,\t|"
        }
        if not any(header_rank(top, column) for top in tops.values()):
            tops[" "] = _spaced(lines[:HEADER_LINES])
        separator, start = best_header(path, tops, column, "" if text.isascii() else ENCODING_FLAG)
        below = islice(_records(lines, separator), start, None)
        filled = ((span, row) for span, row in below if any(row) or '"' in lines[span.start])
        (header_span, names), *records = islice(filled, 1 + max_rows)
        for span, _ in records:
            if len(span) > 1:
                _check_quote(path, lines, span, separator, len(names))
    finally:
        csv.field_size_limit(usual_limit)

    is_quoted = lines[header_span.start].startswith('"') and all(lines[span.start][0] == '"' for span, _ in records)
    if _has_row_names(names, [row for _, row in records], separator, is_quoted):
        names = ["", *names]
    for span, row in records:
        if any(row[len(names) :]):
            raise TableError(
                f"{path} has a row that does not fit its header: line {span.start + 1} has {len(row)} cells, and the "
                f"header has {len(names)}. Check its {SEPARATORS[separator]} and quotes."
            )
    rows = [row if len(row) == len(names) else (row + [""] * len(names))[: len(names)] for _, row in records]
    source = f"{encoding} text" + f" with {SEPARATORS[separator]}" * (len(names) > 1)
    return Grid(names, rows, separator, source, notes_above(tops[separator][:start]))


def _decode(path: Path, content: bytes, encoding: str | None) -> tuple[str, str]:
    """The text, and the name of its encoding."""
    if encoding:
        try:
            return content.decode(encoding), encoding
        except LookupError:
            raise TableError(f"There is no encoding {encoding!r}. Some are utf-8, cp1250, cp1251 and gbk.") from None
        except UnicodeError as error:
            raise TableError(f"{path} is not {encoding} text: {error}.", "Give another --encoding.") from None
    # A table has too few words for the library's statistics, which take "año" for Chinese and "€" in UTF-8 for
    # Windows-1252. So it gets three encodings to choose from, and a sample too short to outweigh a valid decoding.
    best = charset_normalizer.from_bytes(
        content, cp_isolation=list(ENCODINGS), steps=1, chunk_size=1, preemptive_behaviour=False
    ).best()
    if best is None:
        raise TableError(
            f"{path} is not Unicode or Western text. In a spreadsheet, save it as 'CSV UTF-8'.",
            "Or name its encoding, such as --encoding cp932.",
        )
    return str(best), ENCODINGS[best.encoding]


def _records(lines: list[str], separator: str) -> Iterator[tuple[range, list[str]]]:
    """Each row's line numbers and cells. Unlike pandas, the csv module tells those lines, and a row's own length."""
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    for row in reader:
        yield range(start, reader.line_num), list(map(str.strip, row))
        start = reader.line_num


def _spaced(lines: list[str]) -> list[list[str]]:
    """The rows of a table with spaces between its cells, as R writes it; or none, where spaces only separate words."""
    rows = [row for _, row in _records(lines, " ")]
    filled = [list(filter(None, row)) for row in rows if any(row)]
    is_even = len(filled) > 1 and all(len(row) - len(filled[0]) in (0, 1) for row in filled)
    return rows if is_even and not set(lines[0]) & set(";,\t|") else []


def _check_quote(path: Path, lines: list[str], span: range, separator: str, width: int) -> None:
    """Refuse a quoted cell whose lines are rows of the table. A note of several lines is fine."""
    first, *others = ([cell.strip(' "\n') for cell in lines[number].split(separator)] for number in span)

    def digits_at(row: list[str]) -> set[int]:
        return {place for place, cell in enumerate(row) if is_number(cell) or cell[:1].isdigit()}

    def is_like_first(row: list[str]) -> bool:
        return bool(digits_at(row) & digits_at(first)) or digits_at(row) == digits_at(first)

    full = [row for row in others if len(row) >= width and any(row)]
    is_closed = '"' in lines[span[-1]]
    if not is_closed or (len(first) >= width and any(map(is_like_first, full))):
        raise TableError(
            f'{path} has a quote (") in line {span.start + 1} that takes the rows down to line {span.stop} into one '
            "cell. Delete that quote, or close it in its own line."
        )


def _has_row_names(names: list[str], rows: list[list[str]], separator: str, is_quoted: bool) -> bool:
    """Whether each row opens with a name that the header has no cell for, as R writes it.

    A cell too many may also be a decimal comma, or a name that was forgotten. So the names are quoted, or they count.
    """
    if not rows or any(len(row) != len(names) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    openings = [row[0] for row in rows]
    does_count = any(openings == [str(first + number) for number in range(len(rows))] for first in (0, 1))
    return len(set(openings)) == len(rows) and (is_quoted or (does_count and separator != ","))
