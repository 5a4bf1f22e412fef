"""Run one notebook through papermill, on this interpreter, and keep it with its outputs, as a notebook and as HTML."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TextIO

import nbformat
import papermill
from ipykernel.kernelspec import get_kernel_dict
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from papermill.engines import NBClientEngine
from papermill.execute import raise_for_execution_errors
from papermill.translators import PythonTranslator

from fslkit import _files
from fslkit.runs import kernel, layout, notebooks
from fslkit.runs.parameters import ParameterError
from fslkit.runs.report import notebook_page

N_STARTS = 3  # another program can take one of a kernel's ports before the kernel opens it


def execute(
    source: Path,
    values: Mapping[str, Any],
    folder: Path,
    log: TextIO | None = None,
    environment: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str | None:
    """Run one notebook, and return any error. What its cells print goes to `log`.

    A failed notebook is kept under another name, so that it replaces no good one. A folder that is already finished is
    left as it is: the notebook runs only as far as checking its settings and data.
    """
    if finished_by_other_code(folder, source):
        return (
            f"{_files.short(folder)} holds a finished run of other code. Choose another `out`, or delete that folder."
        )
    was_finished = layout.is_finished(folder)
    environment = {kernel.NOTEBOOK_VARIABLE: str(source)} | dict(environment or {})
    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # its errors come back as exceptions
    notebook = papermill.execute_notebook(notebooks.for_papermill(source), None, dict(values), prepare_only=True)
    try:
        error = _run_cells(notebook, log, environment, cwd)
    except papermill.PapermillExecutionError as failure:
        if failure.ename == kernel.AlreadyFinished.__name__:
            return None
        if failure.ename == ParameterError.__name__:
            return failure.evalue
        error = f"Cell [{failure.exec_count}] raised {failure.ename}: {failure.evalue}"
    if error and was_finished:
        return error

    notebook = _fit_to_pass_on(notebook, source, values, folder.parent)
    failed = folder / f"{folder.name}.failed.ipynb"
    if error:
        _files.write_text(failed, nbformat.writes(notebook))
        return f"{error}\nThe notebook, as far as it ran: {_files.short(failed)}"
    failed.unlink(missing_ok=True)
    _files.write_text(folder / f"{folder.name}.ipynb", nbformat.writes(notebook))
    _files.write_text(folder / f"{folder.name}.html", notebook_page.to_html(notebook, folder.name))
    return None


def finished_by_other_code(folder: Path, source: Path) -> bool:
    """Whether the notebook that finished here had other cells. An upgrade of the kit's own notebook does not count."""
    record, executed = layout.read_record(folder), folder / f"{folder.name}.ipynb"
    if not record or not record["finished"]:
        return False
    if not executed.exists():  # it ran in JupyterLab, so only its file's name is known
        return record.get("source") not in (None, notebooks.label(source))
    is_shipped, was_shipped = source.parent == _files.NOTEBOOKS, record.get("source", source.name) == source.name
    if is_shipped and was_shipped and record.get("kit") != layout.kit() and not record.get("edits"):
        return False
    return notebooks.code_cells(executed) != notebooks.code_cells(source)


def _run_cells(
    notebook: nbformat.NotebookNode, log: TextIO | None, environment: Mapping[str, str], cwd: Path | None
) -> str | None:
    """Fill the notebook with its outputs. Returns what went wrong with the kernel, and raises a cell's error."""
    for _ in range(N_STARTS):
        try:
            NBClientEngine.execute_notebook(
                notebook,
                "python3",
                progress_bar=False,
                stdout_file=log,
                kernel_manager_class=_own_kernel(environment),
                resources={"metadata": {"path": cwd and str(cwd)}},
                extra_arguments=["--log-level=CRITICAL"],  # or it reports the interrupt that precedes its shutdown
            )
        except DeadKernelError:
            return "Its kernel died, most often for lack of memory. Run the same command again to resume."
        except Exception as failure:  # the errors of a failed start share no base class
            if any(cell.metadata.papermill["start_time"] for cell in notebook.cells):
                raise
            reason = str(failure)
        else:
            raise_for_execution_errors(notebook, None)
            return None
    return f"Its kernel did not start, in {N_STARTS} tries: {reason}"


def _own_kernel(environment: Mapping[str, str]) -> type[AsyncKernelManager]:
    """Starts this interpreter, wherever the user's own `python3` kernel points, with these variables set."""
    quiet = {"PYDEVD_DISABLE_FILE_VALIDATION": "1"}  # or an older ipykernel warns of a debugger that nobody uses
    usual = _files.tool_folders() | {name: os.environ.get(name, value) for name, value in quiet.items()}
    spec = KernelSpec(**get_kernel_dict(), env=usual | dict(environment))

    class Specs(KernelSpecManager):
        def _kernel_dirs_default(self) -> list[str]:
            return []

        def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
            return spec

    class Manager(AsyncKernelManager):
        def __init__(self, **options: Any):
            super().__init__(**options, kernel_spec_manager=Specs())

    return Manager


def _fit_to_pass_on(
    notebook: nbformat.NotebookNode, source: Path, values: Mapping[str, Any], root: Path
) -> nbformat.NotebookNode:
    """The executed notebook without this machine's folders. The code that its author wrote stays as it is."""
    notebook = CoalesceStreamsPreprocessor().preprocess(notebook, {})[0]  # a path can be split between two outputs
    folders = [source.parent, *_files.folders_of(values.values())]
    shown = _files.without_paths({name: value for name, value in values.items() if name != "out"}, root, folders)
    notebook.metadata.papermill = {"parameters": shown}
    for cell in notebook.cells:
        if "injected-parameters" in cell.metadata.get("tags", []):
            cell.source = PythonTranslator.codify(shown)
        if cell.cell_type == "code":
            cell.outputs = nbformat.from_dict(_files.without_paths(cell.outputs, root, folders))
    return notebook
