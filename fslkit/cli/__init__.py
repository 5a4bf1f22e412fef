"""The `fslkit` command. It imports nothing heavy until there is work to do."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from fslkit import _files
from fslkit.cli import firth, predict, stream
from fslkit.runs.parameters import PROFILES


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a notebook failed, and 2 if nothing could start."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does: a cp1252 console has no λ
    options = _parser().parse_args(arguments)
    try:
        return options.function(options)
    except (ValueError, OSError) as error:
        print(f"fslkit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        advice = " Run the same command again to resume." if options.command in ("run", "sweep") else ""
        print(f"\nfslkit: stopped.{advice}", file=sys.stderr)
        return 130


def _run(options: argparse.Namespace) -> int:
    _import_matplotlib()
    from fslkit.runs.batch import run_notebooks

    return 0 if run_notebooks(options.notebooks, _values(options), options.out, options.from_run) else 1


def _values(options: argparse.Namespace) -> dict[str, str]:
    return ({"profile": options.profile} if options.profile else {}) | dict(options.parameter)


def _import_matplotlib() -> None:
    """It draws the report. It chooses its folder on import, which should be the one that the kernels use."""
    was_set = "MPLCONFIGDIR" in os.environ
    os.environ["MPLCONFIGDIR"] = _files.tool_folders()["MPLCONFIGDIR"]
    importlib.import_module("matplotlib.figure")
    if not was_set:
        del os.environ["MPLCONFIGDIR"]


def _sweep(options: argparse.Namespace) -> int:
    from fslkit.apply.sweep import sweep_notebook
    from fslkit.runs.sweep import parse_grid

    table = sweep_notebook(
        options.notebook, parse_grid(options.grid), _values(options), options.out, options.scheduler, options.workers
    )
    for row in table[table.status == "failed"].itertuples():
        print(f"\n{row.folder} failed. {row.error}", file=sys.stderr)
    return int((table.status == "failed").any())


def _compare(options: argparse.Namespace) -> int:
    from fslkit.apply.compare import compare_runs

    compare_runs(options.runs, options.out)
    return 0


def _notebooks(options: argparse.Namespace) -> int:
    from fslkit.runs.notebooks import copy_to

    copy_to(options.folder)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fslkit", description="Rerun and check few-shot learning results.")
    parser.add_argument("--version", action="version", version=f"fslkit {version('fslkit')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, function: Callable[[argparse.Namespace], int], about: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        added.set_defaults(function=function)
        return added

    names = f"{', '.join(_files.notebook_names())}, or the path of your own"
    run = command("run", _run, "run notebooks and write a report")
    run.add_argument("notebooks", nargs="*", metavar="NOTEBOOK", help=f"any of {names} (default: all)")
    _add_settings(run)
    run.add_argument(
        "--from",
        dest="from_run",
        metavar="RUN",
        help="go on from this run's checkpoints, in a new folder; give the new length with -p, as in -p n_steps 5000",
    )

    sweep = command("sweep", _sweep, "run a notebook for every combination of some values, on Dask")
    sweep.add_argument("notebook", metavar="NOTEBOOK", help=f"one of {names}")
    sweep.add_argument("--grid", action="append", required=True, metavar="NAME=V1,V2", help="an axis: any parameter")
    where = sweep.add_mutually_exclusive_group()
    where.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler whose workers share the --out folder")
    where.add_argument("--workers", type=int, metavar="N", help="runs at a time here (default: one a GPU, or a core)")
    _add_settings(sweep)

    compare = command("compare", _compare, "set runs side by side, with paired differences from the first")
    compare.add_argument(
        "runs",
        nargs="+",
        metavar="[NAME=]RUN",
        help="the folder of a run, of one notebook in it, or a sweep; NAME labels its row",
    )
    compare.add_argument("--out", required=True, metavar="FILE", help=".csv, .md or .tex; a plot is saved beside it")

    for name, module in {"predict": predict, "stream": stream, "firth": firth}.items():
        module.add_arguments(command(name, module.run, module.ABOUT))

    copy = command("notebooks", _notebooks, "copy the notebooks out for editing")
    copy.add_argument("folder", nargs="?", default="notebooks", metavar="DIR", help="where to (default: notebooks)")
    return parser


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profile",
        choices=PROFILES,
        help="smoke: seconds, for tests; quick (default): train briefly; saved: score the shipped weights; full: hours",
    )
    parser.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter in every notebook that has it; `papermill --help-notebook FILE` lists them",
    )
    parser.add_argument("--out", metavar="DIR", help="the folder for the results (default: one in results/runs)")
