"""Run notebooks through papermill, on this interpreter, and turn each into HTML."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import nbformat
import papermill
from ipykernel.kernelspec import get_kernel_dict
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbconvert import HTMLExporter
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from platformdirs import user_cache_path

from fslkit import _files
from fslkit.runs import layout, notebooks, parameters, report


def _own_kernel(environment: Mapping[str, str]) -> type[AsyncKernelManager]:
    """Starts this interpreter, wherever the user's own `python3` kernel points, with these variables set."""
    # IPython and matplotlib would otherwise make folders of their own in the user's home.
    cache = user_cache_path("fslkit")
    with suppress(OSError):  # both fall back on a temporary folder, with a warning
        cache.mkdir(parents=True, exist_ok=True)
    homes = {name: str(cache / name.lower()) for name in ("IPYTHONDIR", "MPLCONFIGDIR")}
    spec = KernelSpec(**get_kernel_dict(), env={k: os.environ.get(k, v) for k, v in homes.items()} | dict(environment))

    class Specs(KernelSpecManager):
        def _kernel_dirs_default(self) -> list[str]:
            return []

        def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
            return spec

    class Manager(AsyncKernelManager):
        def __init__(self, **options: Any):
            super().__init__(**options, kernel_spec_manager=Specs())

    return Manager


def run_notebooks(names: Sequence[str], values: Mapping[str, str], out: str | None = None) -> bool:
    """Run these notebooks, or all, and write the report. Returns whether every one succeeded.

    A name may also be the path of a notebook file. Each notebook gets those of `values` that it has a parameter for.
    """
    paths = set(found := [notebooks.find(name) for name in names or _files.notebook_names()])
    sources = {notebooks.run_name(path): path for path in found}
    if len(sources) < len(paths):
        raise ValueError("Two of these notebooks give `Run` the same name, and would share a folder. Run them apart.")
    names = list(sources)
    known = {name: parameters.defaults(sources[name]) for name in names}
    parameters.check_names(values, {key: None for defaults in known.values() for key in defaults})
    profile = parameters.convert("profile", values.get("profile", "quick"), parameters.one_of(*parameters.PROFILES))
    root = layout.choose_folder(out or values.get("out"), names, {**values, "profile": profile})
    _files.make_folder(root)

    errors = {}
    for name in names:
        started = time.monotonic()
        print(f"\n== {name}", flush=True)
        own = {key: value for key, value in values.items() if key in known[name]}
        error = execute(sources[name], own | {"out": str(root)}, root / name, sys.stdout)
        if error:
            errors[name] = error
        print(f"== {name} {'FAILED' if error else 'done'} after {time.monotonic() - started:.0f} s", flush=True)

    table = report.write(root, errors).loc[:, "claim":"verdict"]
    if len(table):
        print("\n" + table.to_string(index=False, float_format=report.figure, na_rep="–"))
    print(f"\nReport: {_files.short(root / 'report.html')}", flush=True)
    for name, error in errors.items():
        print(f"\n{name} failed. {error}", file=sys.stderr)
    return not errors


def execute(
    source: Path,
    values: dict[str, str],
    folder: Path,
    log: TextIO | None = None,
    environment: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str | None:
    """Run one notebook, and return any error. A failed one is kept under another name, to replace no good one."""
    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # its errors come back as exceptions
    error = None
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch) / source.name
        try:
            papermill.execute_notebook(
                source,
                draft,
                values,
                progress_bar=False,
                stdout_file=log,
                kernel_manager_class=_own_kernel(environment or {}),
                resources={"metadata": {"path": cwd and str(cwd)}},
                extra_arguments=["--log-level=ERROR"],
            )
        except papermill.PapermillExecutionError as failure:
            error = f"Cell [{failure.exec_count}] raised {failure.ename}: {failure.evalue}"
        except DeadKernelError:
            error = "Its kernel died, most often for lack of memory. Run the same command again to resume."
        notebook = nbformat.read(draft, as_version=4)
    if any(cell.metadata.get("papermill", {}).get("status") != "completed" for cell in notebook.cells) and not error:
        raise KeyboardInterrupt  # papermill swallows it
    notebook, _ = CoalesceStreamsPreprocessor().preprocess(notebook, {})
    failed = folder / f"{folder.name}.failed.ipynb"
    if error:
        _files.write_text(failed, nbformat.writes(notebook))
        return f"{error}\nThe notebook, as far as it ran: {_files.short(failed)}"
    failed.unlink(missing_ok=True)
    _files.write_text(folder / f"{folder.name}.ipynb", nbformat.writes(notebook))
    page, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": folder.name}})
    _files.write_text(folder / f"{folder.name}.html", page)
    return None
