"""One notebook's run: its folder, and everything that the notebook stores there."""

import itertools
import json
import math
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch
from filelock import BaseFileLock, FileLock, Timeout
from IPython import get_ipython
from matplotlib.figure import Figure
from torch import Tensor, nn

from fslkit import _files
from fslkit.plots import verdicts as verdict_plots
from fslkit.plots.style import data_of
from fslkit.runs import (
    _display,
    _provenance,
    checkpoints,
    claims,
    layout,
    machine,
    parameters,
    report,
    storage,
    summaries,
    verdicts,
)

_locks: dict[str, BaseFileLock] = {}  # by notebook, so that running the cell again lets go of the earlier folder


class Run:
    """Opens the folder, seeds torch and chooses the device. Once finished, it goes on in a new folder.

    settings  the notebook's parameters, checked
    resolved  the values that the profile or a preset gave to settings left at None
    """

    _replays = False  # whether a resumed loop takes its last step again, to check it

    def __init__(self, notebook: str, settings: dict[str, Any], **resolved: Any):
        self.notebook, self.profile, self.seed = notebook, settings["profile"], settings["seed"]
        self.device = machine.choose_device(settings["device"])
        self._out = settings["out"]
        self._asked = {name: value for name, value in settings.items() if name not in ("out", "device")}
        source = _provenance.running_notebook()
        self.command = self._command(source)
        self._parameter_cells = _parameter_cells()
        self._claims_before: dict[str, set[str]] = {}  # for each loop, the claims that cannot depend on it
        self._samples: dict[str, pd.DataFrame] = {}  # by claim
        self._awaits_scoring = False  # whether a loop has run again, and withdrawn the claims that followed it
        self._record: dict[str, Any] = {
            "notebook": notebook,
            "source": source and _provenance.label(source),
            "finished": False,
            "command": self.command,
            "seed": self.seed,
            "settings": self._asked | resolved,
            "notices": [],
            "data": {},
            "stand_in": False,
            **machine.describe(self.device),
            "kit": _provenance.kit(),
            "seconds": 0.0,
            "loop_seconds": {},
            "captions": {},
            "claims": {},
        }
        self._enter(layout.choose_folder(self._out, [notebook], self._asked))
        machine.keep_freed_memory()
        torch.manual_seed(self.seed)
        print(f"{notebook} ({self.profile}) on {self._record['device']}, in {_files.short(self.folder)}")

    def generator(self, purpose: str) -> torch.Generator:
        """A fresh CPU generator for one purpose, so that no part of a notebook shifts another's random numbers."""
        return torch.Generator().manual_seed(int(_files.digest(f"{self.seed} {purpose}"), 16))

    def uses(self, source: str, fingerprint: str, stand_in: bool = False) -> None:
        """Record data that the run reads. Call it before training: work done on other data is refused."""
        earlier = self._earlier["data"] if self._earlier else {}
        is_first = not self._record["data"]
        if earlier and earlier.get(source) != fingerprint and (source in earlier or is_first):
            self._refuse(f"other data ({', '.join(earlier)}, not this {source})")
        if self._record["finished"] and self._record["data"].get(source) != fingerprint:
            self._before_writing()
        self._record["data"][source] = fingerprint
        self._record["stand_in"] |= stand_in
        if stand_in:
            _display.text(f"This run uses a {source}. Its figures cannot be compared with published ones.", "strong")

    def notice(self, text: str) -> None:
        """Tell the reader something that the report should repeat, such as a parameter that cannot act."""
        print(f"Note: {text}")
        if text not in self._record["notices"]:
            self._record["notices"].append(text)

    def progress(self, label: str) -> Callable[[Iterable[Any]], Iterable[Any]]:
        """A function that wraps a loop's items in a progress bar."""
        return partial(checkpoints.progress, label=label)

    def resumable(self, name: str, n_steps: int, **parts: Any) -> Iterator[int]:
        """range(n_steps) with a progress bar. `parts` are saved between steps, and restored after a restart."""
        later = _parameter_cells()[len(self._parameter_cells) :]
        if later and later[-1] not in self._parameter_cells[-1:]:
            raise RuntimeError("The parameters have changed since this run began. Run all the cells below them again.")
        self._before_writing()
        unaffected = self._claims_before.setdefault(name, set(self._record["claims"]))
        self._awaits_scoring |= not self._record["claims"].keys() <= unaffected
        self._record["claims"] = {key: row for key, row in self._record["claims"].items() if key in unaffected}
        self._write_record()

        origin = checkpoints._Origin(
            code=_provenance.of_loop(sys._getframe(1), list(parts.values()) if self._replays else None),
            kit=_provenance.kit(),
            data=_files.digest(json.dumps(self._record["data"], sort_keys=True)),
            machine=self._machine(),
        )
        path = self.folder / "checkpoints" / f"{name}.pt"
        return iter(checkpoints._Loop(path, n_steps, parts, self._record["loop_seconds"], origin, self._replays))

    def edited(self, *functions: str) -> list[str]:
        """Those of these functions whose code is not that of the kit's own notebook. Comments do not count.

        The record keeps a digest of the edits, by which `fslkit compare` tells two versions of one file apart.
        """
        stock, variables = _files.NOTEBOOKS / f"{self.notebook}.ipynb", self._variables()
        names = [name for name in functions if not _provenance.is_as_in(stock, name, variables.get(name))]
        self._record["edits"] = _provenance.of_values(tuple(map(variables.get, names)), variables) if names else None
        return names

    def save_weights(self, name: str, model: nn.Module, **about: Any) -> storage.Weights:
        """Write weights/NAME.pt, with the command, the data and the machine that made it."""
        self._before_writing()
        about |= {key: self._record[key] for key in ("command", "data", "device", "threads", "versions")}
        about |= {"seconds": self._record["loop_seconds"].get(name)}
        state: dict[str, Tensor] = {key: value.cpu().clone() for key, value in model.state_dict().items()}
        storage.save(self.folder / "weights" / f"{name}.pt", {"state": state, "about": about})
        return storage.Weights(state, about)

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        """Write NAME.csv."""
        self._before_writing()
        _files.write_csv(self.folder / f"{name}.csv", table, float_format="%.6g")

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        """Write figures/NAME as PNG and PDF, with its numbers as CSV. Show it, and put it in the report."""
        self._before_writing()
        png = _display.png(figure)
        self._save_media(f"figures/{name}.png", png, caption)
        _files.write_bytes(self.folder / "figures" / f"{name}.pdf", _display.pdf(figure))
        if (table := data_of(figure)) is not None:
            _files.write_csv(self.folder / "figures" / f"{name}.csv", table, float_format="%.6g")
        _display.picture(png, caption)

    def video(self, name: str, mp4: bytes, caption: str) -> None:
        """Write videos/NAME.mp4, show it, and put it in the report."""
        self._before_writing()
        self._save_media(f"videos/{name}.mp4", mp4, caption)
        _display.video(mp4, caption)

    def slider(self, draw: Callable[[Any], Figure], name: str, values: Sequence[Any], start: Any, caption: str) -> None:
        """Show `draw(value)` for the value that a slider picks, or in batch for `start`. Nothing is stored."""
        _display.slider(draw, name, values, start, caption)

    def claim(
        self,
        name: str,
        published: float | None,
        measured: claims.Estimate,
        data: str,
        protocol: str,
        comparable: bool,
        tolerance: float = 0.0,
        lower_is_better: bool = False,
        by_sign: bool = False,
    ) -> None:
        """`add_claim` in short: it is reproduced if the published figure is within `tolerance` of the interval."""
        if not comparable:
            judgement = verdicts.not_comparable("the data or the protocol differ from the source's")
        elif published is None:
            judgement = verdicts.not_comparable("no figure is published")
        elif by_sign:
            judgement, protocol = verdicts.by_sign(measured), f"{protocol}; judged by its sign"
        else:
            verdict = claims.verdict(published, measured, tolerance, lower_is_better)
            where = "within" if verdict == claims.REPRODUCED else "beyond"
            judgement = claims.Judgement(verdict, f"The published figure lies {where} the interval and its tolerance.")
            protocol += f"; tolerance {tolerance:g}" if tolerance else ""
        self.add_claim(claims.Claim(name, name, "", published, measured, judgement, data, protocol))

    def add_claim(self, claim: claims.Claim) -> None:
        """Add a row to claims.csv. The profile `smoke`, a stand-in or a diverged result makes it not comparable."""
        self._before_writing()
        self._awaits_scoring = False
        judgement = claim.judgement
        if claim.data.startswith("stand-in"):
            judgement = verdicts.not_comparable("it ran on a stand-in, and not on the real data")
        elif not self._gives_verdicts():
            judgement = verdicts.not_comparable("the profile smoke is for tests, and too short for a verdict")
        elif not math.isfinite(claim.measured.mean):
            judgement = verdicts.not_comparable("the score is not a finite number, so the model has diverged")

        numbers = [value if math.isfinite(value) else None for value in claim.measured]
        row = [claim.name, claim.published, *numbers, judgement.verdict, claim.data, claim.protocol, self.command]
        row += [claim.title, claim.unit, judgement.reason]
        seeds = {"seeds": [float(score) for score in claim.seeds if math.isfinite(score)]} if len(claim.seeds) else {}
        measure = {"measure": claim.measure} if claim.measure else {}
        self._record["claims"][claim.name] = dict(zip(claims.COLUMNS, row, strict=True)) | seeds | measure
        self._samples.pop(claim.name, None)
        if claim.samples:
            values, drawn_from, weights = claim.samples
            draw = f"draw-{_files.digest(repr([self._record['data'], drawn_from]))}"
            columns = {"value": np.asarray(values), "weight": 1 if weights is None else np.asarray(weights)}
            self._samples[claim.name] = pd.DataFrame({"claim": claim.name, "draw": draw, **columns})

    def claims_table(self) -> pd.DataFrame:
        """The rows so far, without their long columns, to show in the notebook."""
        table = pd.DataFrame(list(self._record["claims"].values()), columns=claims.COLUMNS)
        return table.set_index("claim").loc[:, "published":"data"].round(4)

    def show_claims(self, name: str, labels: Mapping[str, str], caption: str) -> None:
        """A figure of these claims beside their published figures, with every seed. `labels` is by claim."""
        table = summaries.chart_table(self._record["claims"], labels)
        if len(table):
            self.figure(name, verdict_plots.chart({"": table}, width=7.0), caption)

    def finish(self, metrics: pd.DataFrame) -> None:
        """Write metrics.csv, mark the run finished, and write claims.csv and report.html."""
        self.save_table("metrics", metrics)
        if samples := [table for name, table in self._samples.items() if name in self._record["claims"]]:
            self.save_table("samples", pd.concat(samples))
        self._record |= self._summary() | {"finished": True}
        self._write_record()
        if not _provenance.started_by_the_kit():  # which writes it once the notebook's own page is there
            report.write(self.root)
        _locks[self.notebook].release()
        print(f"Finished in {self._record['seconds']:.0f} s. The report is {_files.short(self.root / 'report.html')}")

    def _summary(self) -> dict[str, Any]:
        """What the record tells the report's first screen."""
        return {}

    def _variables(self) -> Mapping[str, Any]:
        """The notebook's."""
        return vars(sys.modules["__main__"])

    def _gives_verdicts(self) -> bool:
        return True

    def _defaults(self) -> dict[str, Any]:
        """The values that need no mention in the command, as far as the kit's own notebook goes."""
        stock = _files.NOTEBOOKS / f"{self.notebook}.ipynb"
        return parameters.defaults(stock) if stock.exists() else {}

    def _command(self, source: Path | None) -> str:
        """The shortest command that runs this notebook with these settings."""
        if source is None:  # `fslkit run` takes a file of this name if there is one, and otherwise the kit's own
            target = f"{self.notebook}.ipynb"
        else:
            target = source.stem if source.parent == _files.NOTEBOOKS else str(source)
        defaults = self._defaults()
        in_file = _provenance.literal_parameters(source) if source and source.is_file() else defaults
        words = ["fslkit", "run", target, "--profile", self.profile]
        for name, value in self._asked.items():
            if name != "profile" and (value != defaults.get(name) or value != in_file.get(name)):
                words += ["-p", name, ",".join(map(str, value)) if isinstance(value, list) else str(value)]
        return shlex.join(words)

    def _machine(self) -> str:
        """Equal for two runs only if their arithmetic repeats exactly, which it need not do on a GPU."""
        unrepeatable = self.device.type != "cpu" and self._started
        facts = [self._record[key] for key in ("device", "threads", "versions")]
        return _files.digest(repr([facts, machine._identity(), unrepeatable]))

    def _enter(self, root: Path) -> None:
        """Take this folder, unless it holds other work."""
        if self.notebook in _locks:
            _locks[self.notebook].release()
        self.root, self.folder, self._started = root, root / self.notebook, time.monotonic()
        _files.make_folder(self.folder)
        _locks[self.notebook] = FileLock(self.folder / ".lock", timeout=0)
        try:
            _locks[self.notebook].acquire()
        except Timeout:
            raise RuntimeError(f"Another run is using {self.folder}. Wait for it, or choose another `out`.") from None

        if layout._has_lost_its_record(self.folder):
            self._refuse("no run.json, so nothing says how its work was made")
        self._earlier = layout.read_record(self.folder) if layout._has_work(self.folder) else None
        if self._earlier is None:  # an earlier record stays until this run has shown that its data is the same
            self._write_record()
        elif changes := self._changes_from(self._earlier):
            self._refuse(f"other settings ({'; '.join(changes)})")

    def _changes_from(self, record: dict[str, Any]) -> list[str]:
        now = self._record["settings"]
        before = record["settings"].items()
        return [f"{name}={old!r}, not {now[name]!r}" for name, old in before if now.get(name, old) != old]

    def _before_writing(self) -> None:
        """A finished run is never rewritten, so move on to a new folder. It starts with what this kernel has made."""
        made_here = self._record["finished"]
        if not made_here and not (self._earlier and self._earlier["finished"]):
            return
        if not made_here and _provenance.started_by_the_kit():
            _locks[self.notebook].release()
            raise _provenance.AlreadyFinished
        finished = self.folder
        self._record["finished"] = False
        self._enter(self._next_root())
        if made_here:
            left_behind = shutil.ignore_patterns(".*", "checkpoints", "run.json", "metrics.csv", "*.ipynb", "*.html")
            shutil.copytree(finished, self.folder, ignore=left_behind, dirs_exist_ok=True)
        print(f"{_files.short(finished)} is finished, and stays as it is. Going on in {_files.short(self.folder)}")

    def _next_root(self) -> Path:
        def is_open(root: Path) -> bool:
            record = layout.read_record(root / self.notebook)
            if record is None:
                return not layout._has_work(root / self.notebook)
            return not record["finished"] and not self._changes_from(record)

        if self._out is None:
            return layout.choose_folder(None, [self.notebook], self._asked)
        first = layout.choose_folder(self._out, [self.notebook], self._asked)
        return next(filter(is_open, (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))))

    def _refuse(self, what: str) -> NoReturn:
        _locks[self.notebook].release()
        raise FileExistsError(f"{self.folder} holds a run with {what}. Choose another `out`, or delete that folder.")

    def _save_media(self, name: str, content: bytes, caption: str) -> None:
        _files.write_bytes(self.folder / name, content)
        self._record["captions"][name] = caption

    def _write_record(self) -> None:
        self._record["seconds"] = round(time.monotonic() - self._started, 1)
        unchecked = self._earlier["data"] if self._earlier and not self._record["finished"] else {}
        layout.write_record(self.folder, self._record | {"data": unchecked | self._record["data"]})


def _parameter_cells() -> list[str]:
    """For a notebook that calls `parameters.check`: the text of its parameters cell, each time that it was run."""
    shell = get_ipython()
    return [cell for cell in (shell.user_ns["In"] if shell else []) if cell.startswith("# Parameters\n")]
