"""`fslkit run`: several notebooks into one folder, with a line of progress for each, and then the answers."""

import io
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fslkit import _files
from fslkit.runs import execute, lanes, layout, notebooks, parameters, report

DEFAULT_PROFILE = "quick"
SECONDS_BETWEEN_LOGGED_LINES = 300
TEXT_WIDTH = 100  # characters


def run_notebooks(
    names: Sequence[str], values: Mapping[str, Any], out: str | None = None, from_run: str | None = None
) -> bool:
    """Run these notebooks, or all, and write the report. Returns whether every one succeeded.

    names     each is the name of one of the kit's notebooks, or the path of a notebook file
    values    each notebook gets those that it has a parameter for
    from_run  the folder of a run to go on from, whose settings apply where `values` gives none
    """
    sources = _by_run_name(names or notebooks.in_reading_order())
    known = {name: notebooks.defaults(source) for name, source in sources.items()}
    parameters.check_names(values, {key: None for defaults in known.values() for key in defaults})
    values = {"profile": DEFAULT_PROFILE, **_inherited(from_run, list(sources.values())), **values}
    parameters.check_names([values["profile"]], parameters.PROFILES, "profile")
    root = _choose_root(out or values.get("out"), sources, values)
    _files.make_folder(root)

    finished = [name for name in sources if layout.is_finished(root / name)]
    seconds = {name: _seconds(source, values["profile"]) for name, source in sources.items()}
    to_do = [seconds[name] for name in sources if name not in finished]
    print(f"Running into {_files.short(root)}. {_expected_time(to_do, values['profile'])}".rstrip(), flush=True)

    def run(name: str, environment: Mapping[str, str]) -> str | None:
        own = {key: value for key, value in values.items() if key in known[name]} | {"out": str(root)}
        with _Progress(f"[{list(sources).index(name) + 1}/{len(sources)}] {name}") as progress:
            error = execute.execute(sources[name], own, root / name, progress, environment)
        outcome = "finished earlier, and is left as it is" if name in finished else f"done in {progress.seconds:.0f} s"
        tqdm.write(f"{progress.label}: {'FAILED' if error else outcome}")
        sys.stdout.flush()
        return error

    errors, waiting, before = {}, list(sources), report.records(root)
    holds_results = any(record["finished"] for record in before.values()) and (root / report.PAGE).exists()
    for name, error in lanes.as_they_finish(seconds, run, values["profile"]):
        waiting.remove(name)
        if error:
            errors[name] = error
        was_refused = holds_results and report.records(root) == before
        if not was_refused:
            report.write(root, errors, waiting)

    for name, error in errors.items():
        print(f"\n{name} failed. {error}", file=sys.stderr, flush=True)
    if not (errors and was_refused):
        _print_answers(root, errors)
    return not errors


class _Progress(io.StringIO):
    """Shows the latest line that a notebook has printed: in place on a terminal, and now and then in a log file."""

    def __init__(self, label: str):
        super().__init__()
        self.label = label
        self._started = self._logged = time.monotonic()
        self._line = tqdm(
            desc=label, bar_format="{desc}", file=sys.stdout, leave=False, disable=None, dynamic_ncols=True
        )

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def write(self, text: str) -> int:
        if lines := text.strip().splitlines():
            latest = f"{self.label}: {lines[-1]}"
            if not self._line.disable:
                self._line.set_description_str(latest)
            elif time.monotonic() - self._logged > SECONDS_BETWEEN_LOGGED_LINES:
                self._logged = time.monotonic()
                print(latest, flush=True)
        return len(text)

    def close(self) -> None:
        self._line.close()
        super().close()


def _by_run_name(names: Sequence[str]) -> dict[str, Path]:
    found = [notebooks.find(name) for name in names]
    sources = {notebooks.run_name(path): path for path in found}
    if len(sources) < len(set(found)):
        raise ValueError("Two of these notebooks have the same run name, and would share a folder. Run them apart.")
    return sources


def _inherited(from_run: str | None, sources: Sequence[Path]) -> dict[str, Any]:
    if from_run is None:
        return {}
    if len(sources) != 1:
        raise ValueError("--from continues one notebook. Name it, as in: fslkit run maml_sinusoid --from RUN")
    return notebooks.continued(from_run, sources[0])


def _choose_root(out: str | None, sources: Mapping[str, Path], settings: dict[str, Any]) -> Path:
    """As `layout.choose_folder`, but passing over a folder in which an earlier version of a notebook has finished."""
    if out is not None:
        return layout.choose_folder(out, list(sources), settings)
    return next(
        root
        for root in layout.open_folders(list(sources), settings)
        if not any(execute.finished_by_other_code(root / name, source) for name, source in sources.items())
    )


def _seconds(source: Path, profile: str) -> float:
    """How long a notebook says that it takes, or 0."""
    seconds = notebooks.metadata(source).get("seconds", {}).get(profile)
    return seconds if isinstance(seconds, int | float) else 0


def _expected_time(seconds: Sequence[float], profile: str) -> str:
    """A sentence, or nothing if a notebook does not say how long it takes."""
    if not seconds or not all(seconds):
        return ""
    minutes = max(1, round(sum(seconds) / lanes.count(len(seconds), profile) / 60))
    length = f"{minutes / 60:.0f} hours" if minutes >= 120 else f"{minutes} minute{'s' * (minutes > 1)}"
    return f"At the default parameters this takes about {length} on two CPU cores, after any downloads."


def _print_answers(root: Path, errors: Mapping[str, str]) -> None:
    records = report.records(root)
    paragraphs = [
        f"Note on {name}: {notice}" for name, record in records.items() for notice in record.get("notices", [])
    ]
    for card in report.cards.gather(records, errors):
        if card.findings:
            paragraphs.append(" ".join([f"{card.title}.", *card.findings, *card.cautions]))
    for paragraph in paragraphs:
        print("\n" + textwrap.fill(paragraph, TEXT_WIDTH, break_long_words=False, break_on_hyphens=False))
    print(f"\nReport: {_files.short(root / report.PAGE)}", flush=True)
