"""What a kernel can tell: its notebook's file, the cells that it has run, and whether a person is there."""

import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from IPython import get_ipython

NOTEBOOK_VARIABLE = "FSLKIT_NOTEBOOK"  # how `fslkit run` and `fslkit sweep` tell a kernel which file it is running
HISTORY = "_ih"  # the variable in which IPython keeps every cell that has run, with its magics turned into Python


class AlreadyFinished(Exception):
    """Ends a kernel of `fslkit run` whose folder already holds this very run."""


def started_by_the_kit() -> bool:
    """Whether this kernel belongs to `fslkit run` or `fslkit sweep`."""
    return NOTEBOOK_VARIABLE in os.environ


def running_notebook() -> Path | None:
    """The file whose cells this kernel runs, if whoever started it has said. Colab does not."""
    if started_by_the_kit():
        return Path(os.environ[NOTEBOOK_VARIABLE])
    shell = get_ipython()
    if shell is None:
        return None
    candidates = [shell.user_ns.get("__vsc_ipynb_file__"), os.environ.get("JPY_SESSION_NAME")]  # VS Code, JupyterLab
    if not any(candidates):
        with suppress(psutil.Error):
            parent = psutil.Process(os.getppid())  # papermill or nbconvert, whose first notebook is its input
            candidates = [os.path.join(parent.cwd(), word) for word in parent.cmdline()]
    files = (Path(name) for name in candidates if name and name.endswith(".ipynb"))
    return next((file.resolve() for file in files if file.is_file()), None)


def has_a_reader() -> bool:
    """Whether a person is running the cells. papermill and nbconvert tell the kernel that nobody can type."""
    request = getattr(get_ipython(), "parent_header", {})
    return bool(request.get("content", {}).get("allow_stdin"))


def cells_run(namespace: Mapping[str, Any]) -> list[str]:
    """The text of each cell that has run in a notebook's `globals()`. The last is the one that is running."""
    if HISTORY not in namespace:
        raise RuntimeError("A run opens in a notebook, with fslkit.open_run(globals()). This is not a notebook.")
    return list(namespace[HISTORY])


def running_line(namespace: Mapping[str, Any]) -> int | None:
    """The line of the running cell from which this call came, or None if it came from elsewhere, such as a slider."""
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is namespace and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    return frame.f_lineno if frame else None
