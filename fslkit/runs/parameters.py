"""Read the parameters that a cell declares, and check values against them before any work.

papermill only warns of a name that it does not know, and passes `false` and `[1,5]` as text.
"""

import ast
import difflib
import math
import reprlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fslkit.runs import statements

PROFILES = ("smoke", "quick", "saved", "full")
PAPERMILLS_HEADING = "# Parameters\n"  # the first line of the cell that it adds below the notebook's own
YES, NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")

# An interval such as "(0, 1]", a list of choices, or a function. That refuses a value by returning False, or by
# raising a ValueError that says what it must be. It may also return the value in another form.
Range = str | Sequence[Any] | Callable[[Any], Any]


class ParameterError(ValueError):
    """A parameter has an unknown name, or a value that is not allowed."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"ParameterError: {self}"]


class Parameter(NamedTuple):
    """A line of a parameters cell. A default of None also allows None."""

    default: Any
    kind: str  # such as "int" or "list[float]"; with any other than bool, int, float and str, a value stays as it is


COMMON = {  # every notebook has these, whether or not its parameters cell does
    "profile": Parameter("quick", "str"),
    "seed": Parameter(0, "int"),
    "out": Parameter(None, "str"),
    "device": Parameter("auto", "str"),
    "resume_from": Parameter(None, "str"),
}
COMMON_RANGES: dict[str, Range] = {
    "profile": PROFILES,
    "seed": "[0, 2147483647]",
    "device": ("auto", "cpu", "cuda", "mps"),
}


def declared_in(cell: str) -> dict[str, Parameter]:
    """A parameter for each line `name = default` or `name: type = default`. An expression stays text, of no type."""
    declared = {}
    for statement in statements.of_cell(cell):
        match statement.node:
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
                declared[name] = Parameter(_literal(value).default, ast.unparse(annotation).removesuffix(" | None"))
            case ast.Assign([ast.Name(name)], value):
                declared[name] = _literal(value)
    return declared


def kind_of(value: Any) -> str:
    """The type that a default stands for."""
    if isinstance(value, list) and value:
        return f"list[{'float' if any(isinstance(item, float) for item in value) else type(value[0]).__name__}]"
    return type(value).__name__


def convert(name: str, value: Any, parameter: Parameter, allowed: Range | None = None) -> Any:
    """The value that was meant, or a refusal that names the parameter and says what it allows."""
    if parameter.default is None and str(value).strip().lower() in ("none", "null"):
        return None
    try:
        if not parameter.kind.startswith("list["):
            return _one(value, parameter.kind, allowed)
        items = value if isinstance(value, list | tuple | range) else str(value).strip().strip("[](),").split(",")
        items = [item.strip(" '\"") if isinstance(item, str) else item for item in items or [""]]
        return [_one(item, parameter.kind[len("list[") : -1], allowed) for item in items]
    except ValueError as error:
        several = "one or more values, separated by commas, each " * parameter.kind.startswith("list[")
        shown = repr(value) if isinstance(value, str) else reprlib.repr(value)
        raise ParameterError(f"{name}={shown} is not allowed: it must be {several}{error}.") from None


def check_names(names: Iterable[str], known: Iterable[str], kind: str = "parameter") -> None:
    """Refuse the first unknown name, and suggest the closest known one."""
    known = list(known)
    for name in names:
        if name not in known:
            closest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
            advice = f" Did you mean {closest[0]!r}?" if closest else ""
            raise ParameterError(f"Unknown {kind} {name!r}.{advice} The {kind}s are: {', '.join(known)}.")


def _one(value: Any, kind: str, allowed: Range | None) -> Any:
    if isinstance(allowed, list | tuple):
        choices = {str(choice).lower(): choice for choice in allowed}
        if str(value).strip().lower() not in choices:
            raise ValueError("one of " + ", ".join(map(str, allowed)))
        return choices[str(value).strip().lower()]
    if kind in ("int", "float"):
        value = _number(value, kind == "int", allowed if isinstance(allowed, str) else "(-inf, inf)")
    elif kind == "bool":
        if str(value).strip().lower() not in YES + NO:
            raise ValueError("true or false")
        value = str(value).strip().lower() in YES
    elif kind == "str":  # papermill turns a name such as 2024 into a number
        if not isinstance(value, str | int | float | Path) or not str(value).strip():
            raise ValueError("some text")
        value = str(Path(value).expanduser() if str(value).startswith("~/") else value)  # type: ignore[arg-type]
    elif isinstance(value, str):  # `fslkit run` passes every value as text
        value = _literal_text(value)
    if not callable(allowed):
        return value
    checked = allowed(value)
    if checked is False:
        raise ValueError("a value that its function in `ranges` accepts")
    return value if checked is None or checked is True else checked


def _number(value: Any, whole: bool, interval: str) -> int | float:
    low, high = map(float, interval[1:-1].split(","))
    with_low, with_high = interval.startswith("["), interval.endswith("]")
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    inside = low < number < high or (with_low and number == low) or (with_high and number == high)
    if inside and (number.is_integer() or not whole):
        return int(number) if whole else number

    bounds = [f" {'at least' if with_low else 'above'} {low:,.10g}"] * math.isfinite(low)
    bounds += [f" {'at most' if with_high else 'below'} {high:,.10g}"] * math.isfinite(high)
    if len(bounds) == 2 and with_low and with_high:
        bounds = [f" from {low:,.10g} to {high:,.10g}"]
    raise ValueError(("a whole number" if whole else "a number") + " and".join(bounds))


def _literal(node: ast.expr) -> Parameter:
    try:
        value = ast.literal_eval(node)
    except ValueError:
        return Parameter(ast.unparse(node), "")
    return Parameter(value, kind_of(value))


def _literal_text(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
