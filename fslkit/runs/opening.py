"""Open a notebook's run: read its parameters once, check them, and fill in the profile."""

import ast
import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from fslkit.runs import kernel, layout, notebooks, parameters, statements
from fslkit.runs.parameters import Parameter, ParameterError, Range
from fslkit.runs.plan import Plan, Request
from fslkit.runs.run import Run

Settings = dict[str, Any]


def open_run(
    namespace: dict[str, Any],
    name: str | None = None,
    profiles: Mapping[str, Settings] | None = None,
    ranges: Mapping[str, Range] | None = None,
    fill: Callable[[Settings], Settings] | None = None,
) -> tuple[Run, Plan]:
    """From a notebook's `globals()` to its run, which stores results, and its plan, which holds the parameters.

    name      the name of the run's folder; by default the notebook's file name
    profiles  for each profile, values for the parameters that are left at None; one that is missing takes `quick`'s
    ranges    for any parameter an interval such as "(0, 1]", a list of choices, or a function that checks a value
    fill      a function from the settings to further values for those left at None, such as a preset's
    """
    with _without_traceback():
        source = kernel.running_notebook()
        name = name or (source.stem if source else "notebook")
        shipped = parameters.declared_in(notebooks.parameters_cell(notebooks.shipped_cells(name)))
        in_file = parameters.declared_in(notebooks.parameters_cell(notebooks.cells(source))) if source else {}
        cell, injected = _parameter_cells(kernel.cells_run(namespace), list(shipped or in_file))

        declared = parameters.COMMON | parameters.declared_in(cell) | shipped
        parameters.check_names([*injected, *(ranges or {})], declared)
        typed = {key: namespace[key] for key in [*parameters.declared_in(cell), *injected]}
        values = _converted(typed, declared, ranges or {})
        values |= {key: sorted(set(values[key])) for key in shipped if isinstance(values[key], list)}
        namespace.update(copy.deepcopy({key: values[key] for key in typed}))  # "0.1" becomes 0.1 there too

        profiles = profiles or {}
        lengths = list(dict.fromkeys(key for each in profiles.values() for key in each))
        parameters.check_names(lengths, declared)
        given = {key for key in values for defaults in (declared, in_file) if _is_moved(key, values, defaults)}
        given |= values.keys() - shipped.keys() - parameters.COMMON.keys() if shipped else set()  # the reader's own
        request = Request(name, source, values, given, lengths, cell)

        fallbacks = dict(profiles.get(values["profile"], profiles.get("quick", {})))
        fallbacks |= _as_begun(request)
        plan = Plan(_filled(values, fallbacks, fill))
        return Run(request, plan, namespace), plan


def _parameter_cells(cells: Sequence[str], expected: Sequence[str]) -> tuple[str, list[str]]:
    """The parameters cell as it last ran, and the names that papermill set just after it.

    A kernel is not told a cell's tags. So that cell is known by setting most of the `expected` names or, where the
    notebook's file is unknown, of those in the first cell that holds nothing but assignments.
    """
    only_assigning = (cell for cell in cells if _only_assigns(cell))
    expected = expected or list(parameters.declared_in(next(only_assigning, "")))
    found, injected, follows_it = "", list[str](), False
    for cell in cells:
        names = parameters.declared_in(cell)
        if (
            follows_it
            and cell.startswith(parameters.PAPERMILLS_HEADING)
            and cell != found
            and not kernel.has_a_reader()
        ):
            injected, follows_it = list(names), False
        elif follows_it := 2 * len(names.keys() & expected) > len(expected):
            found, injected = cell, []
    return found, injected


def _only_assigns(cell: str) -> bool:
    nodes = [statement.node for statement in statements.of_cell(cell)]
    return bool(nodes) and all(isinstance(node, ast.Assign | ast.AnnAssign) for node in nodes)


def _converted(typed: Settings, declared: Mapping[str, Parameter], ranges: Mapping[str, Range]) -> Settings:
    values = {}
    for name, parameter in declared.items():
        value = typed.get(name, parameter.default)
        parameter = parameter._replace(kind=parameters.COMMON.get(name, parameter).kind)
        values[name] = parameters.convert(name, value, parameter, {**ranges, **parameters.COMMON_RANGES}.get(name))
        try:
            values[name] = json.loads(json.dumps(values[name]))  # as the record will hold it
        except TypeError:
            raise ParameterError(f"{name} is not a number, text or list. Set it below the parameters cell.") from None
    return values


def _is_moved(name: str, values: Settings, defaults: Mapping[str, Parameter]) -> bool:
    return name in defaults and values[name] != defaults[name].default


def _filled(values: Settings, fallbacks: Settings, fill: Callable[[Settings], Settings] | None) -> Settings:
    """The settings, with each None replaced by the profile's value, or else by `fill`'s."""
    settings = {name: fallbacks.get(name) if value is None else value for name, value in values.items()}
    further = fill(dict(settings)) if fill else {}
    return {name: further.get(name) if value is None else value for name, value in settings.items()}


def _as_begun(request: Request) -> Settings:
    """The lengths that this very command began with, if it has work in its folder.

    So a run still resumes after an upgrade has changed its profile.
    """
    folder = layout.choose_folder(request.values["out"], [request.name], request.asked()) / request.name
    record = layout.read_record(folder) if layout.has_work(folder) else None
    if record is None:
        return {}
    then = record["settings"]
    left = [name for name in request.lengths if request.values[name] is None and name in then]
    was_set = any(f" -p {name} " in record["command"] for name in left)
    return {} if was_set or then["profile"] != request.values["profile"] else {name: then[name] for name in left}


@contextmanager
def _without_traceback() -> Iterator[None]:
    """These errors are about the reader's values and files, so IPython should show only their message."""
    try:
        yield
    except (ValueError, OSError, RuntimeError) as error:
        lines = [f"{type(error).__name__}: {error}"]
        error._render_traceback_ = lambda: lines  # type: ignore[union-attr]
        raise
