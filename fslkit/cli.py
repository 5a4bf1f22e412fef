"""The `fslkit` command. It imports nothing heavy until there is work to do."""

import argparse
import sys
from collections.abc import Sequence

from fslkit import _files
from fslkit.runs.parameters import PROFILES


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a notebook failed, and 2 if nothing could start."""
    options = _parser().parse_args(arguments)
    try:
        return {"run": _run, "stream": _stream}[options.command](options)
    except (ValueError, OSError) as error:
        print(f"fslkit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        advice = " Run the same command again to resume." if options.command == "run" else ""
        print(f"\nfslkit: stopped.{advice}", file=sys.stderr)
        return 130


def _run(options: argparse.Namespace) -> int:
    from fslkit.runs.execute import run_notebooks

    values = {"profile": options.profile} | dict(options.parameter)
    return 0 if run_notebooks(options.notebooks, values, options.out) else 1


def _stream(options: argparse.Namespace) -> int:
    from fslkit.apply.stream import stream_file

    stream_file(options.file, options.target, options.out, options.task, options.features, options.hazard)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fslkit", description="Rerun and check few-shot learning results.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run", help="run notebooks and write a report", description="Run notebooks and write a report."
    )
    names = ", ".join(sorted(path.stem for path in _files.NOTEBOOKS.glob("*.ipynb")))
    run.add_argument("notebooks", nargs="*", metavar="NOTEBOOK", help=f"any of {names} (default: all)")
    run.add_argument(
        "--profile",
        choices=PROFILES,
        default="quick",
        help="smoke: seconds, for tests; quick (default): train briefly; saved: score the shipped weights; full: hours",
    )
    run.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter in every notebook that has it; `papermill --help-notebook FILE` lists them",
    )
    run.add_argument("--out", metavar="DIR", help="the folder for this run (default: a new one in results/runs)")

    about = "predict a table's rows in order, and find where their behaviour switches"
    stream = commands.add_parser("stream", help=about, description=f"MOCA, with no training: {about}.")
    stream.add_argument("file", metavar="FILE.csv", help="a table with a header")
    stream.add_argument("--target", required=True, metavar="COLUMN", help="the column to predict")
    stream.add_argument("--out", required=True, metavar="FILE.csv", help="the predictions; a plot is saved beside them")
    tasks = ("auto", "regression", "classification")
    stream.add_argument("--task", choices=tasks, default="auto", help="default: chosen from the target's values")
    stream.add_argument(
        "--features",
        nargs="*",
        metavar="COLUMN",
        help="the columns to predict from, if any (default: all with numbers)",
    )
    stream.add_argument("--hazard", default=0.01, help="the chance of a switch at each row (default: 0.01)")
    return parser
