"""One notebook's run: its folder, and everything that the notebook stores there."""

import io
import math
import shlex
import time
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from filelock import BaseFileLock, FileLock, Timeout
from IPython import get_ipython
from IPython.display import Image, Markdown, Video, display
from matplotlib.figure import Figure
from torch import Tensor, nn

from fslkit import _files
from fslkit.runs import checkpoints, claims, layout, machine, parameters, report, storage

_locks: dict[str, BaseFileLock] = {}  # by notebook, so that running the cell again lets go of the earlier folder


class Run:
    """Opens the folder, seeds torch and chooses the device.

    settings  what `parameters.check` returned
    resolved  the values that the profile or a preset gave to settings left at None
    """

    def __init__(self, notebook: str, settings: dict[str, Any], **resolved: Any):
        self.notebook, self.profile, self.seed = notebook, settings["profile"], settings["seed"]
        self.device = machine.choose_device(settings["device"])
        asked = {name: value for name, value in settings.items() if name not in ("out", "device")}
        self.root = layout.choose_folder(settings["out"], [notebook], asked)
        self.folder = self.root / notebook
        self._lock()
        earlier = layout.read_record(self.folder)
        has_work = any((self.folder / name).exists() for name in ("checkpoints", "metrics.csv"))
        self._earlier = earlier if has_work else None
        self._refuse_changes("settings", asked | resolved)
        self.command = _command(notebook, asked)
        self._parameter_cells = _parameter_cells()
        self._started = time.monotonic()
        self._record: dict[str, Any] = {
            "notebook": notebook,
            "finished": False,
            "command": self.command,
            "seed": self.seed,
            "settings": asked | resolved,
            "data": {},
            "stand_in": False,
            **machine.describe(self.device),
            "seconds": 0.0,
            "loop_seconds": {},
            "captions": {},
            "claims": {},
        }
        if self._earlier is None:  # an earlier record stays until this run has shown that its data is the same
            self._write_record()
        machine.keep_freed_memory()
        torch.manual_seed(self.seed)
        print(f"{notebook} ({self.profile}) on {self._record['device']}, saving to {_files.short(self.folder)}")

    def generator(self, purpose: str) -> torch.Generator:
        """A fresh CPU generator for one purpose, so that no part of a notebook shifts another's random numbers."""
        return torch.Generator().manual_seed(int(_files.digest(f"{self.seed} {purpose}"), 16))

    def uses(self, source: str, fingerprint: str, stand_in: bool = False) -> None:
        """Record data that the run reads. Call it before training: work done on other data is refused."""
        if self._earlier and self._earlier["data"].get(source) != fingerprint and not self._record["data"]:
            self._refuse(f"other data ({', '.join(self._earlier['data'])}, not this {source})")
        self._record["data"][source] = fingerprint
        self._record["stand_in"] |= stand_in
        if stand_in:
            display(Markdown(f"**This run uses a {source}. Its figures cannot be compared with published ones.**"))
        if self._earlier is None:
            self._write_record()

    def resumable(self, name: str, n_steps: int, **parts: Any) -> Iterator[int]:
        """range(n_steps) with a progress bar. `parts` are saved between steps, and restored after a restart."""
        later = _parameter_cells()[len(self._parameter_cells) :]
        if later and later[-1] not in self._parameter_cells[-1:]:
            raise RuntimeError("The parameters have changed since this run began. Run all the cells below them again.")
        path = self.folder / "checkpoints" / f"{name}.pt"
        return checkpoints.resumable(path, n_steps, parts, self._record["loop_seconds"])

    def save_weights(self, name: str, model: nn.Module, **about: Any) -> storage.Weights:
        """Write weights/NAME.pt, with the command, the data and the machine that made it."""
        about |= {key: self._record[key] for key in ("command", "data", "device", "threads", "versions")}
        about |= {"seconds": self._record["loop_seconds"].get(name)}
        state: dict[str, Tensor] = {key: value.cpu().clone() for key, value in model.state_dict().items()}
        storage.save(self.folder / "weights" / f"{name}.pt", {"state": state, "about": about})
        return storage.Weights(state, about)

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        """Write NAME.csv."""
        _files.write_text(self.folder / f"{name}.csv", table.to_csv(index=False, float_format="%.6g"))

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        """Write figures/NAME.png, show it, and put it in the report."""
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=110)
        self._save_media(f"figures/{name}.png", png.getvalue(), caption)
        display(Image(png.getvalue(), alt=caption))

    def video(self, name: str, mp4: bytes, caption: str) -> None:
        """Write videos/NAME.mp4, show it, and put it in the report."""
        self._save_media(f"videos/{name}.mp4", mp4, caption)
        display(Markdown(caption), Video(mp4, embed=True, mimetype="video/mp4", html_attributes="controls loop muted"))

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
        """Add a row to claims.csv. A stand-in, a diverged result or no published figure makes it not comparable."""
        if not comparable or data.startswith("stand-in") or published is None or not math.isfinite(measured.mean):
            verdict = "not comparable"
        elif by_sign:
            verdict, protocol = claims.sign_verdict(measured), f"{protocol}; judged by its sign"
        else:
            verdict = claims.verdict(published, measured, tolerance, lower_is_better)
            protocol += f"; tolerance {tolerance:g}" if tolerance else ""
        numbers = [value if math.isfinite(value) else None for value in measured]
        row = [name, published, *numbers, verdict, data, protocol, self.command]
        self._record["claims"][name] = dict(zip(claims.COLUMNS, row, strict=True))

    def claims_table(self) -> pd.DataFrame:
        """The rows so far, without their long columns, to show in the notebook."""
        table = pd.DataFrame(list(self._record["claims"].values()), columns=claims.COLUMNS)
        return table.set_index("claim").loc[:, "published":"data"].round(4)

    def finish(self, metrics: pd.DataFrame) -> None:
        """Write metrics.csv, mark the run finished, and write claims.csv and report.html."""
        self.save_table("metrics", metrics)
        self._record["finished"] = True
        self._write_record()
        report.write(self.root)
        _locks[self.notebook].release()
        print(f"Finished in {self._record['seconds']:.0f} s. The report is {_files.short(self.root / 'report.html')}")

    def _lock(self) -> None:
        if self.notebook in _locks:
            _locks[self.notebook].release()
        _files.make_folder(self.folder)
        _locks[self.notebook] = FileLock(self.folder / ".lock", timeout=0)
        try:
            _locks[self.notebook].acquire()
        except Timeout:
            raise RuntimeError(f"Another run is using {self.folder}. Wait for it, or choose another `out`.") from None

    def _refuse_changes(self, key: str, now: dict[str, Any]) -> None:
        before = self._earlier[key] if self._earlier else {}
        changes = [f"{name}={old!r}, not {now[name]!r}" for name, old in before.items() if now.get(name, old) != old]
        if changes:
            self._refuse(f"other {key} ({'; '.join(changes)})")

    def _refuse(self, what: str) -> None:
        _locks[self.notebook].release()
        raise FileExistsError(f"{self.folder} holds a run with {what}. Choose another `out`, or delete that folder.")

    def _save_media(self, name: str, content: bytes, caption: str) -> None:
        with _files.atomic(self.folder / name) as draft:
            draft.write_bytes(content)
        self._record["captions"][name] = caption

    def _write_record(self) -> None:
        self._record["seconds"] = round(time.monotonic() - self._started, 1)
        layout.write_record(self.folder, self._record)


def _parameter_cells() -> list[str]:
    """The text of the parameters cell, for each time that it has been run."""
    shell = get_ipython()
    return [cell for cell in (shell.user_ns["In"] if shell else []) if cell.startswith("# Parameters\n")]


def _command(notebook: str, settings: dict[str, Any]) -> str:
    """The shortest command that gives these settings."""
    source = _files.NOTEBOOKS / f"{notebook}.ipynb"
    defaults = parameters.defaults(source) if source.exists() else {}
    words = ["fslkit", "run", notebook, "--profile", settings["profile"]]
    for name, value in settings.items():
        if name != "profile" and value != defaults.get(name):
            words += ["-p", name, ",".join(map(str, value)) if isinstance(value, list) else str(value)]
    return shlex.join(words)
