"""One notebook's run: everything that the notebook stores, shows and claims."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

from fslkit import _files
from fslkit.plots import verdicts as verdict_plots
from fslkit.plots.style import data_of
from fslkit.runs import (
    checkpoints,
    claims,
    display,
    kernel,
    layout,
    machine,
    models,
    notebooks,
    parameters,
    report,
    statements,
    storage,
)
from fslkit.runs.folder import Folder
from fslkit.runs.history import History, OutOfOrder, describe
from fslkit.runs.ledger import Claim, Ledger, Row
from fslkit.runs.models import Trained
from fslkit.runs.plan import WHERE, Plan, Request


class Run:
    """What `open_run` returns. It has taken a folder, seeded torch and chosen the device."""

    def __init__(self, request: Request, plan: Plan, namespace: Mapping[str, Any]):
        self.notebook, self.profile, self.seed = request.name, plan.profile, plan.seed
        self.settings = {name: value for name, value in plan._values.items() if name not in WHERE}
        self.given = {name: value for name, value in self.settings.items() if name in request.given - {"profile"}}
        self.device = machine.choose_device(plan.device)
        self.command = request.command()
        self.request, self._plan, self._namespace = request, plan, namespace
        self._shipped_cells = notebooks.shipped_cells(request.name)
        self._n_cells_before = len(kernel.cells_run(namespace))
        self._continues = _run_to_continue(request, self.settings)
        self._departures: dict[str, str | None] = {}  # for each continued loop, how it is unlike one long run
        self._has_results = False
        self._record: dict[str, Any] = {
            "notebook": request.name,
            "source": request.source and notebooks.label(request.source),
            "finished": False,
            "command": self.command,
            "from": self._continues and layout.relative(str(self._continues)),
            "seed": self.seed,
            "settings": layout.relative(self.settings),
            "changed": layout.relative(self.given),
            "notices": [],
            "data": {},
            "stand_in": False,
            **machine.describe(self.device),
            "kit": layout.kit(),
            "seconds": 0.0,
            "loop_seconds": {},
            "captions": {},
            "claims": {},
            "edits": None,
            "summary": {"findings": {}, "headlines": {}, "media": {}},
        }
        self._ledger = Ledger(self._record, self._shipped_cells)
        self._folder = Folder(request, self._record)
        machine.keep_freed_memory()
        torch.manual_seed(self.seed)
        print(f"{self.notebook} ({self.profile}) on {self._record['device']}, in {_files.short(self.folder)}")

    @property
    def folder(self) -> Path:
        """Where the run's files are. Once the run has finished, whatever it stores next goes to a new one."""
        return self._folder.path

    @property
    def data(self) -> dict[str, str]:
        """The fingerprint of each source that was given to `uses`."""
        return dict(self._record["data"])

    def generator(self, purpose: str) -> torch.Generator:
        """A fresh CPU generator for one purpose, so that no part of a notebook shifts another's random numbers."""
        return torch.Generator().manual_seed(int(_files.digest(f"{self.seed} {purpose}"), 16))

    def uses(self, source: str, fingerprint: str, stand_in: bool = False) -> None:
        """Record data that the run reads. Call it before training: work done on other data is refused."""
        self._folder.add_data(layout.relative(source), fingerprint)
        self._record["stand_in"] |= stand_in
        if stand_in:
            display.text(f"This run uses a {source}. Its figures cannot be compared with published ones.", "strong")

    def notice(self, text: str) -> None:
        """Tell the reader something that the report should repeat."""
        print(f"Note: {text}")
        if text not in self._record["notices"]:
            self._record["notices"].append(text)

    def no_effect(self, names: Iterable[str], reason: str) -> None:
        """Give a notice for each of these parameters that the reader has set, since it cannot act in this run."""
        for name in names:
            if name in self.given and not (self._continues and name not in self.request.lengths):
                self._plan._read.add(name)
                self.notice(f"{name}={self._record['changed'][name]!r} has no effect, since {reason}.")

    def progress(self, label: str) -> Callable[[Iterable[Any]], Iterable[Any]]:
        """A function that wraps a loop's items in a progress bar."""
        return partial(checkpoints.progress, label=label)

    def resumable(self, name: str, n_steps: int, **parts: Any) -> Iterator[int]:
        """range(n_steps) with a progress bar. `parts` are saved between steps, and restored after a restart."""
        code = self._history().code()
        path = self._folder.for_writing() / "checkpoints" / f"{name}.pt"
        self._folder.write_record()
        data = _files.digest(json.dumps(self._record["data"], sort_keys=True))
        origin = checkpoints.Origin(self._record["settings"], data, code)
        loop = checkpoints.Loop(path, n_steps, parts, self._record["loop_seconds"], origin, self.device)

        trains = any(hasattr(part, "state_dict") for part in parts.values())  # scores belong to the earlier model
        if self._continues and trains and (earlier := self._continues / "checkpoints" / path.name).exists():
            self._departures[name] = loop.go_on_from(earlier)
            if self._departures[name]:
                self.notice(f"{name} goes on from another run, and {self._departures[name]}.")
        return iter(loop)

    def save_weights(self, name: str, model: nn.Module, **about: Any) -> storage.Weights:
        """Write weights/NAME.pt, with `about` and with the command, the data and the machine that made it."""
        history = self._history()
        about |= {key: self._record[key] for key in ("command", "data", "device", "threads", "versions")}
        about |= {
            "seconds": self._record["loop_seconds"].get(name),
            "edited": list(dict.fromkeys(map(describe, history.edits()))),
            "edited_method": history.method_is_edited(),
            "continued": next(filter(None, self._departures.values()), None),
        }
        weights = storage.Weights({key: value.cpu().clone() for key, value in model.state_dict().items()}, about)
        content = {"state": weights.state, "about": layout.relative(about)}
        storage.save(self._folder.for_writing() / "weights" / f"{name}.pt", content)
        return weights

    def keep(self, name: str, seeds: Mapping[str, nn.Module], **about: Any) -> Trained:
        """Save the models of one kind that this run has trained, given by their file names, to be scored as yours."""
        first, *_ = [self.save_weights(file, model, **about).about for file, model in seeds.items()]
        trained = Trained(models.YOURS, name, list(seeds.values()), first, bool(first["edited"]), list(seeds))
        self._ledger.withdraw(trained)
        return trained

    def shipped(
        self, name: str, folder: str, build: Callable[[dict[str, Any]], nn.Module], /, **settings: Any
    ) -> Trained | None:
        """The shipped models in weights/FOLDER that were made with these settings, or None if there are none.

        `build` makes a fresh model from what a weights file says about itself.
        """
        files = storage.find_shipped(folder, **settings)
        seeds = [models.loaded(weights, build, self.device) for weights in files]
        edited = self._history().method_is_edited()
        return Trained(models.SHIPPED, name, seeds, files[0].about, edited) if files else None

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        """Write NAME.csv."""
        if name == "metrics":
            self._history()  # which refuses the results of an earlier run
            self._has_results = True
        _files.write_csv(self._folder.for_writing() / f"{name}.csv", table, float_format="%.6g")

    def save_losses(self, name: str, losses: Mapping[str, Sequence[float]], every: int | None = None) -> pd.DataFrame:
        """Write and return a table of each model's mean loss over every stretch of this many steps."""
        tables = []
        for label, values in losses.items():
            steps = pd.DataFrame({"model": label, "step": range(1, len(values) + 1), "loss": values})
            stretches = steps.groupby(steps.index // (every or 1))
            tables.append(stretches.agg({"model": "first", "step": "max", "loss": "mean"}))
        table = pd.concat(tables, ignore_index=True)
        self.save_table(name, table)
        return table

    def figure(self, name: str, figure: Figure, caption: str, heading: str | None = None) -> None:
        """Show a figure, and write figures/NAME as PNG, PDF and CSV. With a heading, the report shows it too."""
        png = display.png(figure)
        self._save_media(f"figures/{name}.png", png, caption, heading)
        _files.write_bytes(self.folder / "figures" / f"{name}.pdf", display.pdf(figure))
        if (table := data_of(figure)) is not None:
            self.save_table(f"figures/{name}", table)
        display.picture(png, caption)

    def video(self, name: str, mp4: bytes, caption: str, heading: str | None = None) -> None:
        """Show a video, and write videos/NAME.mp4. With a heading, the report shows it too."""
        self._save_media(f"videos/{name}.mp4", mp4, caption, heading)
        display.video(mp4, caption)

    def slider(self, draw: Callable[[Any], Figure], name: str, values: Sequence[Any], start: Any, caption: str) -> None:
        """Show `draw(value)` for the value that a slider picks, or in batch for `start`. Nothing is stored."""
        display.slider(draw, name, values, start, caption)

    def claim(self, name: str, scores: Any, **details: Any) -> Row:
        """Add a row to claims.csv, judged against published.csv if that has the name, and return the row.

        scores    (episode,) or (seed, episode); the interval is over seeds if there are several
        model     the `Trained` model that was scored
        data      the source, as it was given to `uses`; by default all of them
        title     the claim in plain words, and its `unit`; by default those of published.csv
        settings  facts that the published row may ask for, beyond the run's settings and the model's `about`
        episodes  plain values that decide which episodes these are, apart from the data and their number
        protocol  how the scores were measured, in words
        weights   (episode,), the episodes' sizes
        measure   what is measured, without naming the model, for a table that sets several side by side
        suffix    ends the claim's name, in place of the usual ending
        place     in a run of several methods, its `method`, `n_way` and `n_shot`: its cell in `fslkit compare`'s table
        """
        history = self._history()
        self._folder.for_writing()
        self._has_results = True
        return self._ledger.add(Claim(name, scores, **{"episodes": self.seed} | details), history)

    def answer(self, sentence: str, chart: Mapping[str, str] | None = None, topic: str | None = None) -> None:
        """Put a sentence on this notebook's card in the report, and these claims, with their labels, on its chart."""
        self._folder.for_writing()
        self._record["summary"]["findings"][topic or self.notebook] = sentence
        self._record["summary"]["headlines"] |= chart or {}
        display.text(sentence, "strong")

    def claims_table(self) -> pd.DataFrame:
        """The rows so far, without their long columns, to show in the notebook."""
        table = pd.DataFrame(list(self._record["claims"].values()), columns=[*claims.COLUMNS, "edited"])
        table["verdict"] = table.verdict.where(~table.edited.astype(bool), "none: your edit")
        numbers = table.set_index("claim")[["published", "margin", "measured", "low", "high"]].astype(float).round(4)
        return numbers.assign(verdict=table.verdict.to_numpy(), data=table.data.to_numpy())

    def show_claims(self, name: str, labels: Mapping[str, str], caption: str) -> None:
        """A figure of these claims beside their published figures, with every seed. `labels` is by claim."""
        table = verdict_plots.chart_table(self._record["claims"], labels)
        if len(table):
            self.figure(name, verdict_plots.chart({"": table}, width=7.0), caption)

    def finish(self) -> None:
        """Mark the run finished, and write claims.csv and report.html."""
        if self._ledger.awaits_scoring or not self._has_results:
            raise OutOfOrder("This run has no results for its models yet. Run the cells that score them first.")
        folder = self._folder.for_writing()
        cells = map(statements.of_cell, kernel.cells_run(self._namespace))
        by_name = {name for cell in cells for each in cell for name in each.reads | each.reads_later}
        unread = [name for name in self.given if name not in self._plan._read | by_name]
        self.no_effect(unread, "nothing in this run reads it")

        self._ledger.save(folder)
        summary, rows = self._record["summary"], self._record["claims"]
        summary["headlines"] = {name: summary["headlines"][name] for name in summary["headlines"] if name in rows}
        self._record["finished"] = True
        self._folder.write_record()
        if not kernel.started_by_the_kit():  # which writes it once the notebook's own page is there
            report.write(folder.parent)
        self.close()
        seconds = self._record["seconds"]
        print(f"Finished in {seconds:.0f} s. The report is {_files.short(folder.parent / 'report.html')}")

    def close(self) -> None:
        """Let go of the folder, finished or not."""
        self._folder.release()

    def _history(self) -> History:
        """What the running statement depends on, once it is known to belong to this run."""
        as_opened = parameters.declared_in(self.request.cell)
        since = map(parameters.declared_in, kernel.cells_run(self._namespace)[self._n_cells_before :])
        *_, latest = as_opened, *(each for each in since if len(each) > 1 and each.keys() >= as_opened.keys())
        if as_opened and latest != as_opened:
            raise OutOfOrder("The parameters cell has changed since this run was opened. Run all the cells below it.")
        history = History(self._namespace, self._shipped_cells, as_opened)
        history.refuse_stale_values()
        return history

    def _save_media(self, name: str, content: bytes, caption: str, heading: str | None) -> None:
        _files.write_bytes(self._folder.for_writing() / name, content)
        self._record["captions"][name] = caption
        if heading:
            self._record["summary"]["media"][name] = heading


def _run_to_continue(request: Request, settings: Mapping[str, Any]) -> Path | None:
    """The folder that `resume_from` names, once it is known to hold this experiment at other lengths."""
    if request.values["resume_from"] is None:
        return None
    folder, record = layout.find_run(request.values["resume_from"], request.name, finished=False)
    fixed = {name: value for name, value in settings.items() if name not in (*request.lengths, "profile")}
    if changes := layout.changes(record["settings"], fixed):
        raise parameters.ParameterError(
            f"{_files.short(folder)} was run with {'; '.join(changes)}. A run can go on from another only with "
            f"other lengths, which here are: {', '.join(request.lengths) or 'none, since it has no profiles'}."
        )
    if not any(folder.glob("checkpoints/*.pt")):
        raise FileNotFoundError(f"{_files.short(folder)} has no checkpoints to go on from.")
    return folder.resolve()
