"""Split a cell into its top-level statements, and find the variables that each one reads and writes."""

import ast
import dis
import functools
from collections.abc import Collection, Iterator
from types import CodeType
from typing import NamedTuple

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
# The methods that change their object, besides torch's, whose names end in an underscore.
IN_PLACE = {"append", "extend", "insert", "pop", "remove", "clear", "update", "sort", "reverse", "load_state_dict"}


class Statement(NamedTuple):
    """A top-level statement. The sets hold names of the notebook's variables."""

    code: str  # without comments, docstrings or layout
    node: ast.stmt
    reads: frozenset[str]  # as it runs
    reads_later: frozenset[str]  # when a function that it defines is called
    binds: frozenset[str]
    calls: frozenset[str]  # the last name of each call, such as "step" for optimiser.step()


@functools.cache
def of_cell(cell: str) -> tuple[Statement, ...]:
    """The statements of a cell, with one for each imported name. A cell that is not Python has none."""
    try:
        nodes = ast.parse(cell).body
        if len(nodes) == 1 and (body := _under_a_cell_magic(nodes[0])):
            return of_cell(body)
        return tuple(_statement(part) for node in nodes for part in _one_name_each(node))
    except SyntaxError:
        return ()


@functools.cache
def changes(statement: Statement, modules: frozenset[str] = frozenset()) -> frozenset[str]:
    """What it changes in place, itself or in a function that it defines. `modules` are the imported names."""
    changed = (statement.reads | statement.reads_later).intersection(_changed_in_place(statement.node, modules))
    return changed.union(*(part.names for part in ast.walk(statement.node) if isinstance(part, ast.Global)))


def _statement(node: ast.stmt) -> Statement:
    for part in ast.walk(node):
        if isinstance(part, DEFINITIONS) and ast.get_docstring(part) is not None:
            part.body = part.body[1:] or [ast.Pass()]
    code = ast.unparse(node)
    compiled = compile(code, "<cell>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    reads, binds = set(), set()
    for instruction in dis.get_instructions(compiled):
        if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL") and instruction.argval not in binds:
            reads.add(instruction.argval)
        elif instruction.opname in ("STORE_NAME", "STORE_GLOBAL", "DELETE_NAME"):
            binds.add(instruction.argval)
    reads_later = set(_read_in_inner_code(compiled)) - binds
    calls = {_last_name(part) for part in ast.walk(node) if isinstance(part, ast.Call)}
    return Statement(code, node, *map(frozenset, (reads, reads_later, binds, calls)))


def _read_in_inner_code(code: CodeType) -> Iterator[str]:
    """The notebook's variables that functions, classes and comprehensions within this code read."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from (step.argval for step in dis.get_instructions(inner) if step.opname == "LOAD_GLOBAL")
            yield from (step.argval for step in dis.get_instructions(inner) if step.opname == "LOAD_NAME")
            yield from _read_in_inner_code(inner)


def _changed_in_place(node: ast.AST, modules: Collection[str]) -> Iterator[str]:
    """`a` for each of a.b = c, a[i] += c, a.b.zero_() and init.zeros_(a), and what such a loop variable is from."""
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute | ast.Subscript) and not isinstance(part.ctx, ast.Load):
            yield root(part)
        elif isinstance(part, ast.Call):
            name, is_method = _last_name(part), isinstance(part.func, ast.Attribute) and root(part) not in modules
            is_marked = name.endswith("_") != name.endswith("__") or any(key.arg == "inplace" for key in part.keywords)
            if is_method and (is_marked or name in IN_PLACE):
                yield root(part)
            elif is_marked or name == "setattr":
                yield from map(root, part.args[:1])
        elif isinstance(part, ast.For):
            changed_in_the_loop = {name for line in part.body for name in _changed_in_place(line, modules)}
            if changed_in_the_loop & _names(part.target):
                yield from _names(part.iter)


def root(node: ast.AST) -> str:
    """`a` for a.b[0].c(), and nothing for an expression that starts with no variable."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _last_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _one_name_each(node: ast.stmt) -> list[ast.stmt]:
    """So that adding a name to an import changes nothing about the others."""
    if isinstance(node, ast.Import):
        return [ast.copy_location(ast.Import([name]), node) for name in node.names]
    if isinstance(node, ast.ImportFrom):
        return [ast.copy_location(ast.ImportFrom(node.module, [name], node.level), node) for name in node.names]
    return [node]


def _under_a_cell_magic(node: ast.stmt) -> str | None:
    """The code below a line such as %%time, which IPython has turned into one call."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic"), [_, _, ast.Constant(str(body))])):
            return body
    return None
