"""Notebook files: find them, read their cells and parameters, and copy the kit's own out for editing."""

import ast
import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

from fslkit import _files
from fslkit.runs import layout, parameters, statements

# A reader may edit and save the kit's notebooks where they are, so their cells are also kept here, as they shipped.
AS_SHIPPED = _files.NOTEBOOKS / ".shipped"


class Cell(NamedTuple):
    """A code cell, with its magics turned into Python as a kernel does."""

    source: str
    tags: list[str]


def find(name: str) -> Path:
    """The notebook file at this path, or else the kit's notebook of this name."""
    path = Path(name).expanduser()
    if path.suffix == ".ipynb" and (path.is_file() or path.name != name):
        return path.resolve(strict=True)
    if path.suffix == ".ipynb" and path.stem not in _files.notebook_names():
        raise FileNotFoundError(f"There is no file {name} in {Path.cwd()}. Give its path.")
    parameters.check_names([path.stem], _files.notebook_names(), "notebook")
    return _files.NOTEBOOKS / f"{path.stem}.ipynb"


def in_reading_order() -> list[str]:
    """The names of the kit's notebooks."""
    return _files.in_reading_order(_files.notebook_names())


def cells(source: Path) -> list[Cell]:
    """The code cells of a file, without the one that papermill adds to a notebook that it has run."""
    found = []
    for cell in _content(source)["cells"]:
        tags = cell["metadata"].get("tags", [])
        if cell["cell_type"] == "code" and "injected-parameters" not in tags:
            found.append(Cell(TransformerManager().transform_cell("".join(cell["source"])), tags))
    return found


def code_cells(source: Path) -> list[str]:
    """The text of each of `cells`."""
    return [cell.source for cell in cells(source)]


def shipped_cells(name: str) -> list[Cell]:
    """The code cells of the kit's notebook of this name, as it shipped. Any other name has none."""
    path = AS_SHIPPED / f"{name}.json"
    return [Cell("".join(lines), tags) for lines, tags in json.loads(path.read_bytes())] if path.exists() else []


def parameters_cell(notebook: list[Cell]) -> str:
    """The text of the cell tagged `parameters`, if there is one."""
    return next((cell.source for cell in notebook if "parameters" in cell.tags), "")


def defaults(source: Path) -> dict[str, Any]:
    """The parameters of a notebook file, with their default values."""
    declared = parameters.COMMON | parameters.declared_in(parameters_cell(cells(source)))
    return {name: parameter.default for name, parameter in declared.items()}


def metadata(source: Path) -> dict[str, Any]:
    """What a notebook's metadata says under "fslkit": its usual `seconds`, and its `card` in the report."""
    return _content(source)["metadata"].get("fslkit", {})


def run_name(source: Path) -> str:
    """The name of a notebook's run, and so of its folder: the `name` that it gives `open_run`, or else the file's."""
    for cell in code_cells(source):
        for statement in statements.of_cell(cell):
            if statement.code.startswith("from fslkit.protocols "):
                raise ValueError(
                    f"{source.name} is a copy of a notebook from fslkit 0.1, and no longer runs. Take a fresh copy "
                    "with `fslkit notebooks DIR`, and make your edits in that. CHANGELOG.md has the steps."
                )
            for node in ast.walk(statement.node):
                match node:
                    case ast.Call(ast.Attribute(attr="open_run") | ast.Name("open_run"), keywords=keywords):
                        names = (each.value for each in keywords if each.arg == "name")
                        return next((str(each.value) for each in names if isinstance(each, ast.Constant)), source.stem)
    return source.stem


def label(source: Path) -> str:
    """What a record calls a notebook: the kit's own by its file name, and any other by a relative path."""
    return source.name if source.parent == _files.NOTEBOOKS else layout.relative(str(source))


def continued(run: Path | str, source: Path) -> dict[str, Any]:
    """The parameters with which a notebook goes on from another run: that run's settings, and `resume_from`."""
    folder, record = layout.find_run(str(run), run_name(source), finished=False)
    known = defaults(source)
    return {name: value for name, value in record["settings"].items() if name in known} | {"resume_from": str(folder)}


def for_papermill(file: Path) -> str:
    """papermill takes a path for a template, and would fill in anything between braces."""
    return str(file).replace("{", "{{").replace("}", "}}")


def copy_to(folder: Path | str) -> list[Path]:
    """Copy the kit's notebooks for editing, and return the new files. A file that is already there is left alone."""
    folder = Path(folder).expanduser()
    _files.make_folder(folder)
    copies = []
    for name in in_reading_order():
        target = folder / f"{name}.ipynb"
        if target.exists():
            print(f"Kept {target}, which was already there.")
        else:
            copies.append(shutil.copyfile(find(name), target))
            print(f"Wrote {target}")
    return copies


def _content(source: Path) -> dict[str, Any]:
    try:
        content = json.loads(source.read_bytes())
        return {"cells": content["cells"], "metadata": content["metadata"]}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{source} is damaged, or is not a Jupyter notebook.") from error
