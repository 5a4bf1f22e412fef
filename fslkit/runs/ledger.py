"""Turn a notebook's scores into the rows of claims.csv, and keep those rows true as cells are run again."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from fslkit import _files
from fslkit.runs import claims, history, layout, models, scores
from fslkit.runs.models import Trained
from fslkit.runs.notebooks import Cell

Row = dict[str, Any]


@dataclass(frozen=True)
class Claim:
    """What a notebook hands to `Run.claim`, which explains the fields."""

    name: str
    values: Any
    model: Trained | None = None
    data: str = ""
    title: str = ""
    unit: str = ""
    settings: Mapping[str, Any] | None = None
    episodes: Any = None
    protocol: str = ""
    weights: Any = None
    measure: str = ""
    suffix: str | None = None
    place: Mapping[str, Any] | None = None


class Entry(NamedTuple):
    row: Row
    fresh: scores.Scores  # those that this run computed
    draw: str  # equal in two runs only if they scored the same episodes
    model: Trained | None
    edits: list[str]
    made_by: tuple[str, int]  # `History.running`


class Ledger:
    """A run's claims. It writes their rows into the run's `record`, and reads the settings and data from there."""

    def __init__(self, record: dict[str, Any], shipped: Sequence[Cell]):
        self._record = record
        self._method = _files.digest(repr([_code_only(cell.source) for cell in shipped if "method" in cell.tags]))
        self._entries: dict[str, Entry] = {}  # by the name that a claim has without an edit
        self.awaits_scoring = False  # whether a model has been trained anew since it was scored

    def add(self, claim: Claim, cells: history.History) -> Row:
        """Judge a claim, and return its row. A statement that is run again replaces all the claims that it made."""
        for name, entry in list(self._entries.items()):
            if entry.made_by[0] == cells.running[0] and entry.made_by != cells.running:
                del self._entries[name]

        record, model, edits = self._record, claim.model, cells.edits()
        about = model.about if model else {}
        is_yours = model is not None and model.owner == models.YOURS
        name, as_shipped = _names(claim, record["settings"]["profile"])

        figure = claims.published(name)
        settings = record["settings"] | about | dict(claim.settings or {})
        data = layout.relative(claim.data) or " and ".join(record["data"])
        edited = [*map(history.describe, edits), *about.get("edited", [])]
        edited += ["the weights"] if model and model.digest != model.digest_now() else []
        is_smoke = record["settings"]["profile"] == "smoke"
        departure = about.get("continued") or (claims.departure(figure, data, settings) if figure else None)

        judged_settings = [settings.get(key) for key in figure.settings] if figure else []
        fresh = self._scores(claim, as_shipped, data, judged_settings)
        judged, remark = (fresh, "") if claims.is_own(name) or edited or is_smoke else scores.with_stored(fresh)
        title = claim.title or (figure.title if figure else claim.name)
        unit = claim.unit or (figure.unit if figure else "")
        measured = judged.estimate(unit)
        verdict, reason = claims.judge(figure, measured, _why_not(edited, is_smoke) or departure)
        seeds = judged.of_each_seed() if len(judged.values) > 1 else []
        if figure and seeds and verdict != claims.NOT_COMPARABLE:
            reason += f" {sum(map(figure.is_reached_by, seeds))} of {len(seeds)} seeds reach the published figure."

        shown = None if edited else figure
        mean, low, high = (value if math.isfinite(value) else None for value in measured)
        protocol = [claim.protocol, f"the interval is over {judged.describe()}", remark]
        row = {
            "claim": name + claims.EDITED * (bool(edited) and not is_yours),
            "published": shown and shown.value,
            "measured": mean,
            "low": low,
            "high": high,
            "verdict": verdict,
            "data": data,
            "protocol": "; ".join(filter(None, protocol)),
            "command": record["command"],
            "title": f"Your edit: {title}" if edited else title,
            "unit": unit,
            "reason": reason,
            "margin": shown and shown.margin,
            "edited": bool(edited),
            "seeds": [seed for seed in seeds if math.isfinite(seed)],
            "measure": claim.measure or title,
            "source": shown and shown.source,
            "link": shown and shown.link,
        }
        row |= {"place": dict(claim.place)} if claim.place else {}
        draw = f"draw-{_files.digest(repr([record['data'], claim.episodes]))}"
        self._entries[name] = Entry(row, fresh, draw, model, edits, cells.running)
        self.awaits_scoring = False
        self._update_record()
        return row

    def withdraw(self, trained: Trained) -> None:
        """Drop the claims about other weights that were kept under the same file names as these."""
        for name, entry in list(self._entries.items()):
            if entry.model and set(entry.model.files) & set(trained.files) and entry.model.digest != trained.digest:
                del self._entries[name]
                self.awaits_scoring = True
        self._update_record()

    def save(self, folder: Path) -> None:
        """Write the fresh scores: each episode's mean over seeds as samples.csv, and all of them as scores.pt."""
        if not self._entries:
            return
        tables = []
        for row, fresh, draw, *_ in self._entries.values():
            columns = {"value": fresh.values.mean(0).numpy(), "weight": fresh.sizes.numpy()}
            tables.append(pd.DataFrame({"claim": row["claim"], "draw": draw, **columns}))
        _files.write_csv(folder / "samples.csv", pd.concat(tables), float_format="%.6g")
        scores.save(folder / "scores.pt", (entry.fresh for entry in self._entries.values() if not entry.row["edited"]))

    def _scores(self, claim: Claim, name: str, data: str, settings: list[Any]) -> scores.Scores:
        values = torch.atleast_2d(scores.as_tensor(claim.values))
        if values.ndim != 2 or values.numel() < 2:
            shape = tuple(values.shape)
            raise ValueError(f"{claim.name} needs two or more scores, as (episode,) or (seed, episode). Got {shape}.")
        sizes = torch.ones(values.shape[1]).double() if claim.weights is None else scores.as_tensor(claim.weights)
        origin = {
            "weights": claim.model.digest if claim.model else "",
            "data": _files.digest(repr([data, self._record["data"].get(data)])),
            "settings": _files.digest(repr([claim.episodes, settings])),
            "method": self._method,
        }
        return scores.Scores(name, values, sizes, origin)

    def _update_record(self) -> None:
        self._record["claims"] = {entry.row["claim"]: entry.row for entry in self._entries.values()}
        edits = sorted({edit for entry in self._entries.values() for edit in entry.edits})
        self._record["edits"] = _files.digest(repr(edits)) if edits else None


def _names(claim: Claim, profile: str) -> tuple[str, str]:
    """A claim's name with its suffix, and the name that it would have if its model were shipped."""
    owner = claim.model.owner if claim.model else None
    suffix = claim.suffix or ("@released" if owner == models.RELEASED else "")
    if claims.is_own(suffix):
        return claim.name + suffix, claim.name
    as_shipped = claim.name + suffix
    return f"{claim.name}@{profile}" if owner == models.YOURS else as_shipped, as_shipped


def _why_not(edited: Sequence[str], is_smoke: bool) -> str | None:
    """Why a run can give no verdict, whatever its settings."""
    if edited:
        return f"it is your own result, since you have changed {', '.join(dict.fromkeys(edited))}"
    return "the profile smoke is for tests, and too short for a verdict" if is_smoke else None


def _code_only(source: str) -> list[str]:
    """The lines of a cell without its comments and docstrings. Unlike a syntax tree, they are alike in every Python."""
    lines = re.sub(r'""".*?"""|#[^\n]*', "", source, flags=re.DOTALL).splitlines()
    return [line.rstrip() for line in lines if line.strip()]
