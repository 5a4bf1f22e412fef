"""Sort one notebook's runs into groups that differ only in their seed, and name each by what sets it apart."""

from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from fslkit.runs.comparison.finished_runs import FinishedRun

LONGEST_LABEL = 3  # parameters
ABSENT, BASELINE = "n/a", "baseline"
NAMED = "named"  # stands among the parameters for the name that the user gave a run


class Group(NamedTuple):
    """Runs that differ only in their seed."""

    label: str
    description: str  # the label, unless that had to be cut short
    parameters: dict[str, str]  # those that differ between groups
    runs: list[FinishedRun]

    @property
    def task(self) -> tuple[str, str]:
        """Its data, and its form of episode such as "5-way 1-shot", if it has just one."""
        record = self.runs[0].record
        sizes = {word: record["settings"].get(f"n_{word}") for word in ("way", "shot")}
        form = " ".join(f"{size}-{word}" for word, size in sizes.items() if isinstance(size, int))
        return " and ".join(record["data"]), form


def by_setting(runs: Sequence[FinishedRun]) -> list[Group]:
    """The groups, in the order of their first runs."""
    settings = [_setting(run, runs) for run in runs]
    if _repeated(runs, _differing(settings)):  # the same command, before and after a change to the package
        settings = [each | {"kit": run.record.get("kit", ABSENT)} for run, each in zip(runs, settings, strict=True)]
    settings = _differing(settings)
    if twins := _repeated(runs, settings):
        raise ValueError(
            f"{twins[0]} and {twins[1]} are the same run twice: their code, parameters and seed are equal. "
            "Leave one out."
        )

    distinct = list({_label(each): each for each in settings}.values())
    groups = []
    for parameters, (label, description) in zip(distinct, _labels(distinct), strict=True):
        its_runs = [run for run, each in zip(runs, settings, strict=True) if each == parameters]
        groups.append(Group(label, description, parameters, its_runs))
    return [_under_its_name(group, groups) if group.runs[0].name else group for group in groups]


def _under_its_name(group: Group, groups: Sequence[Group]) -> Group:
    """The group, labelled by the user's name for it, and by its task if there are several."""
    task = group.task if len({each.task for each in groups}) > 1 else ()
    label = ", ".join(filter(None, [method_of(group, groups), *task]))
    return group._replace(label=label, description=label)


def method_of(group: Group, groups: Sequence[Group]) -> str:
    """A group's row in a table whose columns are tasks: its given name, and the parameters that vary within a task."""
    name = group.runs[0].name
    namesakes = [each for each in groups if each.runs[0].name == name]
    varying: set[str] = set()
    for task in {each.task for each in namesakes}:
        varying |= _differing([each.parameters for each in namesakes if each.task == task])[0].keys()
    if not varying:
        return name or group.parameters.get("notebook", _file_name(group.runs[0]))

    def method(of: Group) -> dict[str, str]:
        return {parameter: value for parameter, value in of.parameters.items() if parameter in varying}

    methods = list({_label(method(each)): method(each) for each in namesakes}.values())
    label, _ = _labels(methods)[methods.index(method(group))]
    return f"{name}, {label}" if name else label


def _setting(run: FinishedRun, runs: Sequence[FinishedRun]) -> dict[str, str]:
    """All that decides a run's results, apart from its seed."""
    parameters = {name: _text(value) for name, value in run.record["settings"].items() if name != "seed"}
    data = " and ".join(run.record["data"])
    parameters["continued"] = str(bool(run.record.get("from")))
    return {NAMED: run.name, "notebook": _notebook(run, runs), **parameters, "data": parameters.get("data", data)}


def _text(value: Any) -> str:
    if isinstance(value, list):
        return _text(value[0]) if len(value) == 1 else f"[{','.join(map(_text, value))}]"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _notebook(run: FinishedRun, runs: Sequence[FinishedRun]) -> str:
    """The notebook's file, with its folder if another has its name, and a number if it was edited between runs."""
    name = _file_name(run)
    if any(other.source != run.source and _file_name(other) == name for other in runs):
        name = run.source
    versions = list(dict.fromkeys(other.version for other in runs if other.source == run.source))
    if len(versions) == 1 or run.version is None:
        return name
    return f"{name} (edit {list(filter(None, versions)).index(run.version) + 1})"


def _file_name(run: FinishedRun) -> str:
    return PureWindowsPath(run.source).name  # which takes either kind of slash


def _differing(settings: Sequence[dict[str, str]]) -> list[dict[str, str]]:
    """Only the parameters that take several values. That an older run lacks one is no difference."""
    names = dict.fromkeys(name for each in settings for name in each)
    differing = [name for name in names if len({each[name] for each in settings if name in each}) > 1]
    return [{name: each.get(name, ABSENT) for name in differing} for each in settings]


def _repeated(runs: Sequence[FinishedRun], settings: Sequence[dict[str, str]]) -> list[FinishedRun]:
    """Two runs with the same setting and seed, if there are any."""
    seen: dict[tuple[str, int], FinishedRun] = {}
    for run, setting in zip(runs, settings, strict=True):
        first = seen.setdefault((_label(setting), run.seed), run)
        if first is not run:
            return [first, run]
    return []


def _labels(settings: Sequence[dict[str, str]]) -> list[tuple[str, str]]:
    """A short and a whole name for each. If many parameters differ, each is named by how it departs from the first."""
    first, *others = settings
    if len(first) <= LONGEST_LABEL:
        return [(_label(each), _label(each)) for each in settings]
    changes = [{name: value for name, value in each.items() if value != first[name]} for each in others]
    beginnings = [_label(dict(list(each.items())[:LONGEST_LABEL])) for each in changes]
    labels = [(BASELINE, _label(first))]
    for each, beginning in zip(changes, beginnings, strict=True):
        can_be_cut = len(each) > LONGEST_LABEL and beginnings.count(beginning) == 1
        labels.append((f"{beginning}, ..." if can_be_cut else _label(each), _label(each)))
    return labels


def _label(parameters: dict[str, str]) -> str:
    """A given name and a notebook's file speak for themselves."""
    parts = (value if name in (NAMED, "notebook") else f"{name}={value}" for name, value in parameters.items())
    return ", ".join(filter(None, parts)) or "all"
