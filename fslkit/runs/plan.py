"""A notebook's parameters: as they were asked for, and as the notebook reads them."""

import copy
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from fslkit import _files
from fslkit.runs import layout
from fslkit.runs.parameters import ParameterError

WHERE = ("out", "device", "resume_from")  # these say where a run happens, and are not among its settings


class Plan:
    """Every parameter as an attribute, checked, and with the profile's value in place of None."""

    _values: dict[str, Any]
    _read: set[str]  # so that a parameter which the notebook never asks for can be reported

    def __init__(self, values: dict[str, Any]):
        vars(self).update(_values=values, _read=set())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"{name} is not a parameter. To add it, set it in the parameters cell, and run that.")
        self._read.add(name)
        return copy.deepcopy(self._values[name])

    def __setattr__(self, name: str, value: Any) -> None:
        raise ParameterError(f"Set {name} in the parameters cell, and run all the cells from there.")

    def __dir__(self) -> list[str]:
        return [*self._values, "trains"]

    def __repr__(self) -> str:
        return f"Plan({', '.join(f'{name}={value!r}' for name, value in self._values.items())})"

    @property
    def trains(self) -> bool:
        """Whether the profile trains anything."""
        return self.profile != "saved"


class Request(NamedTuple):
    """What a run was asked to do, before its profile filled in the rest."""

    name: str
    source: Path | None  # the notebook's file, which Colab does not tell
    values: dict[str, Any]
    given: set[str]  # the parameters that are not at their defaults
    lengths: list[str]  # those that a profile fills in
    cell: str  # the text of the parameters cell

    def asked(self) -> dict[str, Any]:
        """The values that tell this command from another."""
        left_out = WHERE if self.values["resume_from"] is None else ("out", "device")
        return {name: value for name, value in self.values.items() if name not in left_out}

    def command(self) -> str:
        """The shortest command that does this run again."""
        if self.source is None:  # `fslkit run` takes a file of this name if there is one, and otherwise the kit's own
            target = f"{self.name}.ipynb"
        else:
            target = self.source.stem if self.source.parent == _files.NOTEBOOKS else layout.relative(str(self.source))
        words = ["fslkit", "run", target, "--profile", self.values["profile"]]
        for name, value in layout.relative(self.asked()).items():
            if name == "resume_from":
                words += ["--from", value]
            elif name in self.given and name != "profile":
                words += ["-p", name, ",".join(map(str, value)) if isinstance(value, list) else str(value)]
        return shlex.join(words)
