"""The `fslkit` command. It imports nothing heavy until there is work to do."""

import argparse
import sys
from collections.abc import Sequence

from fslkit import _files
from fslkit.runs.parameters import PROFILES


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a notebook failed, and 2 if nothing could start."""
    options = _parser().parse_args(arguments)
    from fslkit.runs.execute import run_notebooks

    try:
        values = {"profile": options.profile} | dict(options.parameter)
        return 0 if run_notebooks(options.notebooks, values, options.out) else 1
    except (ValueError, OSError) as error:
        print(f"fslkit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nfslkit: stopped. Run the same command again to resume.", file=sys.stderr)
        return 130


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
    return parser
