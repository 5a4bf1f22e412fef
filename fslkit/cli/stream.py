"""The arguments of `fslkit stream`."""

import argparse

from fslkit.cli import tables

ABOUT = "predict a table's rows in order with MOCA, and find where they switch"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a table with a header: CSV, other delimited text, or .xlsx")
    parser.add_argument("--target", required=True, metavar="COLUMN", help="the column to predict")
    parser.add_argument("--out", required=True, metavar="FILE.csv", help="the predictions; a plot is saved beside them")
    tasks = ("auto", "regression", "classification")
    parser.add_argument("--task", choices=tasks, default="auto", help="default: chosen from the target's values")
    parser.add_argument(
        "--features",
        nargs="*",
        metavar="COLUMN",
        help="the columns to predict from, if any (default: all with numbers)",
    )
    parser.add_argument("--hazard", type=float, default=0.01, help="the chance of a switch at each row (default: 0.01)")
    parser.add_argument(
        "--season",
        default="auto",
        metavar="STEPS",
        help="the length of a season's cycle, such as 12 for months, or none (default: from the dates)",
    )
    tables.add_arguments(parser, time=True)


def run(options: argparse.Namespace) -> int:
    from fslkit.apply.stream import stream_file

    settings = {name: getattr(options, name) for name in ("task", "features", "hazard", "time", "season")}
    stream_file(options.file, options.target, options.out, **settings, **tables.reading(options))
    return 0
