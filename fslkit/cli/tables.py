"""The flags of every command that reads a table."""

import argparse
from typing import Any


def add_arguments(parser: argparse.ArgumentParser, time: bool = False) -> None:
    """With `time`, also --time, which the command passes on itself, and --date-order."""
    group = parser.add_argument_group("reading the table", "Each is worked out from the file, unless it is given.")
    if time:
        group.add_argument("--time", metavar="COLUMN", help="the column that orders the rows, or none")
        group.add_argument("--date-order", choices=("dmy", "mdy", "ymd"), help="how to read a date such as 01/02/03")
    marks = ("point", "comma", ".", ",")
    group.add_argument("--decimal", choices=marks, metavar="{point,comma}", help="how to read a number such as 1,349")
    group.add_argument("--encoding", metavar="NAME", help="for text that is not Unicode or Western, such as cp1251")
    group.add_argument("--sheet", metavar="NAME", help="the sheet of an .xlsx workbook")


def reading(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `read_table`."""
    return {name: getattr(options, name, None) for name in ("decimal", "date_order", "encoding", "sheet")}
