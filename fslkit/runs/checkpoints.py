"""A loop that survives being stopped, and that never resumes from the work of another loop.

A checkpoint belongs to a loop if both have the same settings, the same data and the same code.
"""

import copy
import glob
import itertools
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

from fslkit import _files
from fslkit.runs import colab, layout, storage

T = TypeVar("T")
SECONDS_BETWEEN_SAVES = 10.0
SECONDS_BETWEEN_SAVES_ON_DRIVE = 60.0  # every version of a file counts against the user's quota
GLOBAL_GENERATOR = "global generator"
VERSIONS = f"fslkit {version('fslkit')} on Python {sys.version_info.major}.{sys.version_info.minor}"


class Origin(NamedTuple):
    """What a loop's result depends on."""

    settings: Mapping[str, Any] = {}
    data: str = ""  # a digest
    code: str = ""  # a digest, which means something only within one version of the kit and of Python


def progress(items: Iterable[T], label: str, **options: Any) -> Iterable[T]:
    """A progress bar in plain text, which leaves no widget in the notebook."""
    text = "{desc}: {percentage:3.0f}% |{bar:20}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left]"
    return tqdm(items, desc=label, file=sys.stdout, mininterval=3, bar_format=text, smoothing=0.1, **options)


def resumable(path: Path, n_steps: int, parts: dict[str, Any], seconds: dict[str, float]) -> Iterator[int]:
    """A `Loop` for a script, which has no run."""
    return iter(Loop(path, n_steps, parts, seconds))


@dataclass
class Loop:
    """Yields the steps of range(n_steps) that are still to do, and saves `parts` between steps.

    A part is a list, a dict, a generator or anything with a `state_dict`, and is restored in place. The time that the
    loop has taken, over all its starts, is kept in `seconds` under the file's name.
    """

    path: Path
    n_steps: int
    parts: dict[str, Any]
    seconds: dict[str, float]
    origin: Origin = field(default_factory=Origin)
    device: torch.device = torch.device("cpu")

    def __post_init__(self) -> None:
        self.name = self.path.stem
        self.parts = self.parts | {GLOBAL_GENERATOR: torch.default_generator}

    def __iter__(self) -> Iterator[int]:
        self.seconds[self.name] = 0.0
        done = self._resume()
        interval = SECONDS_BETWEEN_SAVES_ON_DRIVE if self.path.is_relative_to(colab.DRIVE) else SECONDS_BETWEEN_SAVES
        last_save = time.monotonic()
        for step in progress(range(done, self.n_steps), self.name, initial=min(done, self.n_steps), total=self.n_steps):
            with _denormals_flushed():
                yield step
            now = time.monotonic()
            if now - last_save >= interval or step == self.n_steps - 1:
                self.seconds[self.name] += now - last_save
                last_save = now
                self._save(step + 1)

    def go_on_from(self, file: Path) -> str | None:
        """Take another run's checkpoint as this loop's, unless it has one. Returns how that departs from one long run.

        A learning-rate schedule is not taken over. This loop's own is moved on to the step that the other had reached.
        """
        saved = storage.load(file)
        if difference := self._difference(saved | {"n_steps": self.n_steps}, any_settings=True):
            raise ValueError(f"This run cannot go on from {_files.short(file)}, which {difference}.")
        done, is_resized = saved["done"], saved["n_steps"] != self.n_steps
        schedules = {name: part for name, part in self.parts.items() if isinstance(part, LRScheduler) and is_resized}
        rebuilt = _moved_on(schedules, self.parts, saved, self.n_steps)
        if not self.path.exists():
            self._restore(saved | {"parts": saved["parts"] | rebuilt})
            self._save(done)
        if done > self.n_steps:
            return f"it is scored as it stood, after {done:,} steps and not {self.n_steps:,}"
        states = [each[name] for name in schedules for each in (saved["parts"], rebuilt)]
        is_constant = all(state["_last_lr"] == state.get("base_lrs") for state in states)
        return None if is_constant else f"its learning-rate schedule was rebuilt after step {done:,}"

    def _resume(self) -> int:
        """Restore this loop's checkpoint, even one that was set aside by an edit since undone. Returns its steps."""
        set_aside = sorted(self.path.parent.glob(f"{glob.escape(self.name)}.earlier-*.pt"), reverse=True)
        for file in [self.path] * self.path.exists() + set_aside:
            try:
                saved = storage.load(file)
                difference = self._difference(saved)
            except storage.Damaged:
                difference = "is damaged"
            if not difference and file != self.path and saved.get("versions") != VERSIONS:
                continue  # it was set aside for its code, which can no longer be compared
            if not difference:
                file.replace(self.path)
                self._restore(saved)
                print(f"{self.name}: resuming from the checkpoint after {saved['done']} of {self.n_steps}")
                self._save(saved["done"])  # so that any edit from now on is noticed
                return saved["done"]
            if file == self.path:
                names = (self.path.with_suffix(f".earlier-{number}.pt") for number in itertools.count(1))
                kept = self.path.replace(next(name for name in names if not name.exists()))
                print(f"{self.name}: not using the checkpoint, which {difference}. It is kept as {kept.name}.")
        return 0

    def _difference(self, saved: dict[str, Any], any_settings: bool = False) -> str | None:
        """Why this checkpoint is not this loop's. Format 1 recorded no origin, and format 2 no settings."""
        origin = saved.get("origin", {})
        if saved["n_steps"] != self.n_steps or saved["parts"].keys() != self.parts.keys():
            return "was made by a different loop"
        if not any_settings and layout.changes(origin.get("settings", {}), self.origin.settings):
            return "was made with other settings"
        if origin.get("data", self.origin.data) != self.origin.data:
            return "was made on other data"
        if saved.get("versions") == VERSIONS and origin["code"] != self.origin.code:
            return "was made by other code"
        return None

    def _restore(self, saved: dict[str, Any]) -> None:
        for name, part in self.parts.items():
            state = saved["parts"][name]
            if isinstance(part, torch.Generator):
                part.set_state(state)
            elif isinstance(part, list):
                part[:] = state
            elif isinstance(part, dict):
                part.clear()
                part.update(state)
            else:
                part.load_state_dict(state)
        if self.device.type in saved.get("device_generator", {}):
            torch.get_device_module(self.device).set_rng_state(saved["device_generator"][self.device.type], self.device)
        self.seconds[self.name] = saved["seconds"]
        if saved.get("versions") != VERSIONS:
            print(
                f"Note: another version of fslkit or Python made the checkpoint of {self.name}, so its code cannot be "
                f"compared. If you have edited the loop since, delete {_files.short(self.path)} and run again."
            )

    def _save(self, done: int) -> None:
        content = {
            "format": storage.CHECKPOINT_FORMAT,
            "versions": VERSIONS,
            "origin": self.origin._asdict(),
            "done": done,
            "n_steps": self.n_steps,
            "seconds": self.seconds[self.name],
            "parts": {name: _state(part) for name, part in self.parts.items()},
        }
        if self.device.type in ("cuda", "mps"):  # dropout there draws from the device's own generator
            state = torch.get_device_module(self.device).get_rng_state(self.device)
            content["device_generator"] = {self.device.type: state}
        storage.save(self.path, content)


def _state(part: Any) -> Any:
    if isinstance(part, torch.Generator):
        return part.get_state()
    return part if isinstance(part, list | dict) else part.state_dict()


def _moved_on(
    schedules: Mapping[str, LRScheduler], parts: Mapping[str, Any], saved: dict[str, Any], n_steps: int
) -> dict[str, Any]:
    """The states of fresh schedules at the saved step, and of their optimisers: the saved ones, at the new rates."""
    states = {}
    for name, schedule in schedules.items():
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has taken no step
            for _ in range(saved["parts"][name]["last_epoch"] if saved["done"] < n_steps else 0):
                schedule.step()
        states[name] = copy.deepcopy(schedule.state_dict())
        for owner in (key for key, part in parts.items() if part is schedule.optimizer):
            states[owner] = saved["parts"][owner] | {"param_groups": schedule.optimizer.state_dict()["param_groups"]}
    return states


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Beliefs and momenta decay to below 1e-38, where an Intel CPU is many times slower. Count those as 0."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
