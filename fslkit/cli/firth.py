"""The arguments of `fslkit firth`."""

import argparse

from fslkit.cli import tables

ABOUT = "see whether Firth's penalty helps on a table, and get its coefficients with intervals"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a table with a header: CSV, other delimited text, or .xlsx")
    parser.add_argument("--target", required=True, metavar="COLUMN", help="the column of classes")
    parser.add_argument(
        "--out", required=True, metavar="FILE.csv", help="the comparison; the coefficients and their plot go beside it"
    )
    parser.add_argument(
        "--features", nargs="+", metavar="COLUMN", help="the columns to predict from (default: all but identifiers)"
    )
    parser.add_argument("--categories", nargs="+", metavar="COLUMN", help="columns whose numbers are only codes")
    parser.add_argument("--reference", metavar="CLASS", help="the class that odds are against (default: the first)")
    parser.add_argument(
        "--baseline",
        nargs=2,
        action="append",
        metavar=("COLUMN", "CATEGORY"),
        help="the category that a column's others are compared with (default: the commonest); may be repeated",
    )
    tables.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from fslkit.apply.firth import firth_file

    model = {"features": options.features, "categories": options.categories, "reference": options.reference}
    model["baselines"] = dict(options.baseline or [])
    firth_file(options.file, options.target, options.out, **model, **tables.reading(options))
    return 0
