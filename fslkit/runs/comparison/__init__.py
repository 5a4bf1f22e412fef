"""Runs side by side: each group's mean over its seeds, and its paired difference from its task's first group."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fslkit.runs.claims import Estimate, estimate
from fslkit.runs.comparison import line_up
from fslkit.runs.comparison.finished_runs import FinishedRun
from fslkit.runs.comparison.groups import BASELINE, Group, by_setting, method_of

NO_ESTIMATE = Estimate(math.nan, math.nan, math.nan)
NUMBERS = ["measured", "low", "high"]
DIFFERENCE = ["difference", "difference_low", "difference_high"]
OVER_SEEDS, OWN_INTERVAL = "over seeds", "the run's own"
NOT_PAIRED = "not paired"


class Comparison(NamedTuple):
    """Each of the first four has a row for each claim of each group."""

    table: pd.DataFrame
    parameters: pd.DataFrame  # a column for each one that differs
    places: pd.DataFrame  # where it goes in a paper's table: its `method`, `data`, `form` and `measure`
    scores: list[list[float]]  # of each seed
    notes: list[str]


def compare(runs: Sequence[FinishedRun]) -> Comparison:
    """Each notebook's runs are compared among themselves."""
    if len(runs) < 2:
        raise ValueError("A comparison needs two runs or more, a sweep, or a run of several methods.")
    rows, parameters, places, scores, notes = [], [], [], [], []
    for notebook in dict.fromkeys(run.record["notebook"] for run in runs):
        groups = by_setting([run for run in runs if run.record["notebook"] == notebook])
        claims = line_up.line_up(_claims(groups))
        if not claims.line.duplicated().any():
            notes.append(f"{notebook} is left out, since no two runs share one of its claims.")
            continue
        notes += _notes(groups, claims)
        for _, line in claims.groupby("line", sort=False):
            scored = line[line.measured.notna()]
            for number in line.group.unique():
                group, own = groups[number], scored[scored.group == number]
                first = [each.task for each in groups].index(group.task)
                baseline = scored[scored.group == first]
                difference = {"paired": BASELINE} if number == first else _difference(own, baseline)
                rows.append(_about(line) | {"setting": group.label} | _mean(own) | difference)
                parameters.append(group.parameters)
                measure = _agreed(line[line.group == number], "measure") or rows[-1]["title"]
                places.append((method_of(group, groups), *group.task, measure))
                scores.append(_of_each_seed(own))
    if not rows:
        raise ValueError(f"These runs have nothing in common: {_what_each_claims(runs)}.")
    columns = ["claim", "title", "unit", "setting", "seeds", *Estimate._fields, "interval", *DIFFERENCE, "paired"]
    placed = pd.DataFrame(places, columns=["method", "data", "form", "measure"])
    return Comparison(pd.DataFrame(rows, columns=columns), pd.DataFrame(parameters), placed, scores, notes)


def over_seeds(claims: pd.DataFrame) -> Estimate:
    """The mean of one claim's rows, one for each seed. With one seed, the interval is that run's own."""
    if len(claims) > 1:
        return estimate(claims.measured, unit=_agreed(claims, "unit"))
    return Estimate(*claims.iloc[0][NUMBERS]) if len(claims) else NO_ESTIMATE


def _claims(groups: Sequence[Group]) -> pd.DataFrame:
    rows = [
        claim | {"group": number, "run": run, "folder": run.folder, "seed": run.seed}
        for number, group in enumerate(groups)
        for run in group.runs
        for claim in run.record["claims"].values()
    ]
    columns = ["claim", "title", "measure", "place", "unit", *NUMBERS, "seeds", "group", "run", "folder", "seed"]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(NUMBERS, float))


def _of_each_seed(claims: pd.DataFrame) -> list[float]:
    """One claim's score for each run or, in a lone run that trained several seeds itself, for each of those."""
    within = claims.seeds.iloc[0] if len(claims) == 1 else None
    return within if isinstance(within, list) and within else claims.measured.tolist()


def _agreed(claims: pd.DataFrame, column: str) -> str:
    """The one value of a column that older runs lack, or else nothing."""
    values = claims[column].dropna().unique() if column in claims else []
    return values[0] if len(values) == 1 else ""


def _about(line: pd.DataFrame) -> dict[str, str]:
    name = line.line.iloc[0]
    title = _agreed(line, "title") or _agreed(line, "measure") or name
    return {"claim": name, "title": title, "unit": _agreed(line, "unit")}


def _mean(claims: pd.DataFrame) -> dict[str, Any]:
    n_seeds = len(_of_each_seed(claims))
    interval = OWN_INTERVAL if n_seeds == 1 else OVER_SEEDS
    return {"seeds": n_seeds, **over_seeds(claims)._asdict(), "interval": interval}


def _difference(claims: pd.DataFrame, baseline: pd.DataFrame) -> dict[str, Any]:
    """Seed is paired with seed, and episode with episode. Two lone runs need share only their episodes."""
    how = {"how": "cross"} if len(claims) == len(baseline) == 1 else {"on": "seed"}
    pairs = claims.merge(baseline, suffixes=("", "_baseline"), **how)
    samples = [
        (pair.run.samples(pair.claim), pair.run_baseline.samples(pair.claim_baseline)) for pair in pairs.itertuples()
    ]
    shared = [(own, other) for own, other in samples if _are_the_same_episodes(own, other)]
    differences = [estimate(own.value.to_numpy() - other.value.to_numpy(), own.weight) for own, other in shared]
    if not differences:
        return {"paired": NOT_PAIRED}
    seeds, baseline_seeds = _of_each_seed(claims), _of_each_seed(baseline)
    if len(claims) == len(baseline) == 1 and len(seeds) == len(baseline_seeds) > 1:
        difference, paired = estimate(np.subtract(seeds, baseline_seeds)), f"{len(seeds)} seeds"
    elif len(differences) == 1:
        difference, paired = differences[0], f"{len(shared[0][0])} episodes of one seed"
    else:
        difference, paired = estimate([each.mean for each in differences]), f"{len(differences)} seeds"
    return dict(zip(DIFFERENCE, difference, strict=True)) | {"paired": paired}


def _are_the_same_episodes(one: pd.DataFrame, other: pd.DataFrame) -> bool:
    return len(one) == len(other) > 1 and one.draw.iloc[0] == other.draw.iloc[0]


def _notes(groups: Sequence[Group], claims: pd.DataFrame) -> Iterator[str]:
    for group in groups:
        if group.label != group.description:
            yield f'"{group.label}" has {group.description}.'
        if any(run.record.get("stand_in") for run in group.runs):
            yield f'"{group.label}" ran on a stand-in, and not on the real data.'
    for line, names in claims[claims.place.isna()].groupby("line", sort=False).claim.unique().items():
        if len(names) > 1:
            yield f"These claims are set side by side as {line}: {', '.join(names)}."
    for row in claims[claims.measured.isna()].itertuples():
        yield f'Seed {row.seed} of "{groups[row.group].label}" diverged, and is left out of {row.line}.'


def _what_each_claims(runs: Sequence[FinishedRun]) -> str:
    examples = {(run.record["notebook"], next(iter(run.record["claims"]), "nothing")): run for run in runs}
    return "; ".join(f"{run} ran {notebook}, and claims {claim}" for (notebook, claim), run in examples.items())
