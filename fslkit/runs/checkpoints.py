"""A loop that survives being killed."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from fslkit import _files
from fslkit.runs import storage

T = TypeVar("T")
SECONDS_BETWEEN_SAVES = 10.0


def progress(items: Iterable[T], label: str, **options: Any) -> Iterable[T]:
    """A progress bar in plain text, which leaves no widget in the notebook."""
    layout = "{desc}: {percentage:3.0f}% |{bar:20}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left]"
    return tqdm(items, desc=label, file=sys.stdout, mininterval=3, bar_format=layout, smoothing=0.1, **options)


def resumable(path: Path, n_steps: int, parts: dict[str, Any], seconds: dict[str, float]) -> Iterator[int]:
    """Yield the steps of range(n_steps) that are still to do, and save `parts` between steps.

    A part is a list, a dict, a generator or anything with a `state_dict`, and is restored in place. The time that
    the loop has taken, over all its starts, is kept in `seconds` under the file's name.
    """
    name, done = path.stem, 0
    parts = parts | {"global generator": torch.default_generator}
    seconds[name] = 0.0
    if path.exists():
        saved = storage.load(path)
        if saved["n_steps"] != n_steps or saved["parts"].keys() != parts.keys():
            raise ValueError(f"{path} was saved by a different loop. Delete it, or choose another `out`.")
        for key, part in parts.items():
            _restore(part, saved["parts"][key])
        done, seconds[name] = saved["done"], saved["seconds"]
        print(f"{name}: resuming from the checkpoint after {done} of {n_steps}")
        if done == n_steps:
            print(f"Nothing is left to do. If you have edited this loop's code, delete {_files.short(path)} first.")
    last_save = time.monotonic()
    for step in progress(range(done, n_steps), name, initial=done, total=n_steps):
        with _denormals_flushed():
            yield step
        elapsed = time.monotonic() - last_save
        if elapsed >= SECONDS_BETWEEN_SAVES or step == n_steps - 1:
            seconds[name] += elapsed
            last_save += elapsed
            states = {key: _state(part) for key, part in parts.items()}
            storage.save(path, {"done": step + 1, "n_steps": n_steps, "seconds": seconds[name], "parts": states})


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Beliefs and momenta decay to below 1e-38, where an Intel CPU is many times slower. Count those as 0."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _state(part: Any) -> Any:
    if isinstance(part, torch.Generator):
        return part.get_state()
    return part if isinstance(part, list | dict) else part.state_dict()


def _restore(part: Any, state: Any) -> None:
    if isinstance(part, torch.Generator):
        part.set_state(state)
    elif isinstance(part, list):
        part[:] = state
    elif isinstance(part, dict):
        part.clear()
        part.update(state)
    else:
        part.load_state_dict(state)
