"""Find the kit's notebooks, copy them out, and check values against one without running its experiment."""

import contextlib
import io
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat

from fslkit import _files
from fslkit.runs import parameters


def find(name: str) -> Path:
    """The notebook file at this path, or else the kit's notebook of this name."""
    path = Path(name).expanduser()
    if path.suffix == ".ipynb" and (path.is_file() or path.name != name):
        return path.resolve(strict=True)
    parameters.check_names([path.stem], _files.notebook_names(), "notebook")
    return _files.NOTEBOOKS / f"{path.stem}.ipynb"


def run_name(source: Path) -> str:
    """The name that a notebook gives to `Run`, and so to its folder. A renamed copy keeps it."""
    match = re.search(r"""\bRun\(\s*["'](\w+)["']""", "\n".join(code_cells(source)))
    return match[1] if match else source.stem


def code_cells(source: Path) -> list[str]:
    """The text of each code cell."""
    return [cell.source for cell in nbformat.read(source, as_version=4).cells if cell.cell_type == "code"]


def copy_to(folder: Path | str) -> list[Path]:
    """Copy the kit's notebooks for editing, and return the new files. A file that is already there is left alone."""
    folder = Path(folder).expanduser()
    _files.make_folder(folder)
    copies = []
    for name in _files.notebook_names():
        target = folder / f"{name}.ipynb"
        if target.exists():
            print(f"Kept {target}, which was already there.")
        else:
            copies.append(shutil.copyfile(find(name), target))
            print(f"Wrote {target}")
    return copies


def check_values(source: Path, values: Mapping[str, str], with_data: bool = False) -> dict[str, Any]:
    """Run a notebook's opening cells here, and return its settings. They raise whatever they would raise in a run.

    It stops after `parameters.check`, or `with_data` just before the line that opens the `Run`.
    """
    namespace: dict[str, Any] = {}
    with contextlib.redirect_stdout(io.StringIO()):
        for cell in code_cells(source):
            before, *rest = re.split(r"^run = Run\(", cell, maxsplit=1, flags=re.MULTILINE)
            exec(re.sub(r"^[%!].*", "", before, flags=re.MULTILINE), namespace)  # without IPython's own commands
            if cell.startswith("# Parameters\n"):
                namespace.update(values)
            if rest or ("settings" in namespace and not with_data):
                return namespace["settings"]
    raise ValueError(f"{source} needs the lines `settings = parameters.check(...)` and `run = Run(...)`.")
