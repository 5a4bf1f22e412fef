"""Run notebooks through papermill, on this interpreter, and turn each into HTML."""

import logging
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat
import papermill
from ipykernel.kernelspec import get_kernel_dict
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbconvert import HTMLExporter
from nbconvert.preprocessors import CoalesceStreamsPreprocessor

from fslkit import _files
from fslkit.runs import layout, parameters, report


class _OwnKernelSpecs(KernelSpecManager):
    """Answers with this interpreter, wherever the user's own `python3` kernel points."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        return KernelSpec(**get_kernel_dict())


class _OwnKernelManager(AsyncKernelManager):
    def __init__(self, **options: Any):
        super().__init__(**options, kernel_spec_manager=_OwnKernelSpecs())


def run_notebooks(names: Sequence[str], values: Mapping[str, str], out: str | None = None) -> bool:
    """Run these notebooks, or all, and write the report. Returns whether every one succeeded.

    Each notebook gets those of `values` that it has a parameter for.
    """
    sources = {path.stem: path for path in sorted(_files.NOTEBOOKS.glob("*.ipynb"))}
    names = list(dict.fromkeys(Path(name).stem for name in names)) or list(sources)
    parameters.check_names(names, sources, "notebook")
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
        error = _execute(sources[name], own | {"out": str(root)}, root / name)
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


def _execute(source: Path, values: dict[str, str], folder: Path) -> str | None:
    """Returns the error, if any. A failed notebook is kept under another name, so that it replaces no good one."""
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
                stdout_file=sys.stdout,
                kernel_manager_class=_OwnKernelManager,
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
    failed = folder / f"{source.stem}.failed.ipynb"
    if error:
        _files.write_text(failed, nbformat.writes(notebook))
        return f"{error}\nThe notebook, as far as it ran: {_files.short(failed)}"
    failed.unlink(missing_ok=True)
    _files.write_text(folder / source.name, nbformat.writes(notebook))
    page, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": source.stem}})
    _files.write_text(folder / f"{source.stem}.html", page)
    return None
