"""Which statements a result depends on, told from the cells that have run.

Each variable remembers the statements that made its value. A result is the reader's own if one of those is not in the
shipped notebook, and a checkpoint belongs to a loop if they are all the same. A scratch cell that only looks makes no
value that a result reads, so it counts for neither.
"""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from fslkit import _files
from fslkit.runs import kernel, statements
from fslkit.runs.notebooks import Cell
from fslkit.runs.statements import DEFINITIONS, IMPORTS, Statement

OPENING, DELETED = "# the run opens: ", "# deleted: "  # these begin the origins that are no statement
LIBRARIES = [Path(sysconfig.get_path(kind)).resolve() for kind in ("stdlib", "purelib", "platlib")]


class OutOfOrder(RuntimeError):
    """Cells have been run in an order that would store one thing under another's name."""

    def _render_traceback_(self) -> list[str]:
        return [f"OutOfOrder: {self}"]


class Variable(NamedTuple):
    origins: frozenset[str] = frozenset()  # the code of each statement that its value came from
    reads_later: frozenset[str] = frozenset()  # the variables that it reads when it is called
    statement: Statement | None = None  # the one that bound it


class History:
    """The notebook's variables, as they are when its running statement begins."""

    def __init__(self, namespace: Mapping[str, Any], shipped: Sequence[Cell], parameters: Iterable[str]):
        self._namespace, self._parameters = namespace, list(parameters)
        self._shipped = [statements.of_cell(cell.source) for cell in shipped]
        self._method = [each for cell in shipped if "method" in cell.tags for each in statements.of_cell(cell.source)]
        self._variables: dict[str, Variable] = {}
        self._modules = frozenset(name for name, value in namespace.items() if isinstance(value, ModuleType))
        self._n_openings = 0

        *earlier, cell = map(statements.of_cell, kernel.cells_run(namespace))
        for each in earlier:
            self._follow_cell(each, len(each))
        line = kernel.running_line(namespace)
        n_begun = sum(line is None or each.node.lineno <= line for each in cell)
        self._follow_cell(cell, n_begun - 1)
        running = cell[n_begun - 1 : n_begun]
        self.running = "".join(each.code for each in running), len(earlier)  # its code, and which run of a cell it is
        self._reads = frozenset().union(*(each.reads | each.reads_later for each in running))
        self._origins = self._origins_of(self._reads) | {each.code for each in running}

    def edits(self) -> list[str]:
        """The reader's own statements that the running one depends on. A notebook that is not the kit's has none."""
        return self._not_shipped(self._origins)

    def method_is_edited(self) -> bool:
        """Whether anything that the cells tagged `method` define is no longer as it was shipped."""
        return bool(self._not_shipped(self._origins_of(name for each in self._method for name in each.binds)))

    def code(self) -> str:
        """A digest of all the code that the running statement reaches, in the notebook and in modules beside it."""
        lines = sorted(origin for origin in self._origins if not origin.startswith(OPENING))
        files = sorted({file for line in lines for file in _source_files(line)})
        return _files.digest(repr([lines, [file.read_bytes() for file in files]]))

    def refuse_stale_values(self) -> None:
        """Refuse to go on if the running statement reads a value that was computed under an earlier run's settings."""
        earlier = {f"{OPENING}{number}" for number in range(1, self._n_openings)}
        for name in sorted(self._reached(self._reads)):
            if self._variable(name).origins & earlier:
                raise OutOfOrder(
                    f"`{name}` was computed before the run was opened again, so it may not fit the parameters. "
                    "Run all the cells below the one that opens the run."
                )

    def _follow_cell(self, cell: Sequence[Statement], n_run: int) -> None:
        missing = self._missing_from(cell)
        for position, statement in enumerate(cell[:n_run]):
            self._follow(statement)
            rebound = frozenset().union(*(each.binds for each in cell[position + 1 :]))
            for each in missing:
                self._change(self._changed_by(each) - rebound | each.binds - _bound_in(cell), {DELETED + each.code})

    def _missing_from(self, cell: Sequence[Statement]) -> list[Statement]:
        """The statements that this cell has lost, if it is mostly one of the shipped cells."""
        present = {each.code for each in cell}
        for original in self._shipped:
            missing = [each for each in original if each.code not in present]
            if len(missing) < len(original) / 2:
                return [each for each in missing if not isinstance(each.node, IMPORTS)]
        return []

    def _follow(self, statement: Statement) -> None:
        if "open_run" in statement.calls:  # all that it decides is among the run's settings
            self._n_openings += 1
            opened = Variable(frozenset({f"{OPENING}{self._n_openings}"}), statement=statement)
            self._variables |= dict.fromkeys([*statement.binds, *self._parameters], opened)
            return

        reads = statement.reads if isinstance(statement.node, DEFINITIONS) else statement.reads | statement.reads_later
        origins = self._origins_of(reads) | {statement.code}
        reads_later = statement.reads_later.union(*(self._variable(name).reads_later for name in reads))
        if not isinstance(statement.node, DEFINITIONS):
            self._change(self._changed_by(statement), origins)
        for name in statement.binds:
            patched = isinstance(statement.node, IMPORTS) and statement.code in self._variable(name).origins
            if not patched:  # importing a module again does not undo a change to it
                self._variables[name] = Variable(origins, reads_later, statement)

    def _changed_by(self, statement: Statement) -> set[str]:
        """What it changes in place, itself or through functions. An optimiser's step changes the networks in reach."""
        reached = self._reached(statement.reads | statement.reads_later)
        bound_by = [self._variable(name).statement for name in reached]
        running = [statement, *(each for each in bound_by if each and isinstance(each.node, DEFINITIONS))]
        changed = {name for each in running for name in statements.changes(each, self._modules)}
        if any("step" in each.calls for each in running):
            changed |= {name for name in reached if isinstance(self._namespace.get(name), nn.Module)}
        return {whole for name in changed for whole in self._with_what_holds_it(name)}

    def _with_what_holds_it(self, name: str) -> Iterator[str]:
        """After `part = whole.field`, a change to the part is a change to the whole."""
        statement = self._variable(name).statement
        if statement and "open_run" in statement.calls:
            return
        yield name
        if statement and isinstance(statement.node, ast.Assign) and not statement.calls:
            yield statements.root(statement.node.value)

    def _change(self, names: Iterable[str], origins: Iterable[str]) -> None:
        for name in names:
            variable = self._variable(name)
            self._variables[name] = variable._replace(origins=variable.origins.union(origins))

    def _variable(self, name: str) -> Variable:
        return self._variables.get(name, Variable())

    def _reached(self, names: Iterable[str]) -> set[str]:
        """These variables, and those that their functions read."""
        reached, waiting = set(), set(names)
        while waiting:
            reached.add(name := waiting.pop())
            waiting |= self._variable(name).reads_later - reached
        return reached

    def _origins_of(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset().union(*(self._variable(name).origins for name in self._reached(names)))

    def _not_shipped(self, origins: frozenset[str]) -> list[str]:
        shipped = {each.code for cell in self._shipped for each in cell}
        return sorted(origin for origin in origins - shipped if shipped and not origin.startswith(OPENING))


def describe(edit: str) -> str:
    """A few words that name an edit for the reader: the function or variable that it makes, or else how it begins."""
    (statement, *_) = statements.of_cell(edit.removeprefix(DELETED))
    if isinstance(statement.node, DEFINITIONS):
        return statement.node.name
    return ", ".join(sorted(statement.binds or statements.changes(statement))) or statement.code.splitlines()[0][:40]


def _bound_in(cell: Sequence[Statement]) -> frozenset[str]:
    return frozenset().union(*(each.binds for each in cell))


def _source_files(code: str) -> list[Path]:
    """The file that an import statement reads, with the others of its package. None for an installed library."""
    match statements.of_cell(code):
        case [Statement(node=ast.Import([name]))]:
            module = sys.modules.get(name.name)
        case [Statement(node=ast.ImportFrom(str(package), [name]))]:
            module = sys.modules.get(f"{package}.{name.name}") or sys.modules.get(package)
        case _:
            return []
    file = getattr(module, "__file__", None)
    if not file or any(Path(file).resolve().is_relative_to(library) for library in LIBRARIES):
        return []
    return list(Path(file).parent.glob("*.py")) if getattr(module, "__package__", None) else [Path(file)]
