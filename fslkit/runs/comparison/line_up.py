"""Which claims of several runs measure the same thing, though their names differ."""

import re
from functools import partial

import pandas as pd

from fslkit.runs import claims

RELEASED, EDITED = "@released", "@edited"
NUMBER = re.compile(r"\d+(\.\d+)?")
WORD = re.compile(r"[A-Za-z_]+")
DOT = re.compile(r"(?<!\d)\.|\.(?!\d)")  # between a name's parts, and not within a number
MODEL_PARTS = (1, 2)  # where a name holds its model, as in maml.study.5w1s and moca.balls.baseline


def line_up(table: pd.DataFrame) -> pd.DataFrame:
    """The rows worth comparing, with a column `line` that is equal where they measure the same thing.

    `table` has a row for each `claim` of each `folder`. A shipped model that was scored by edited code stands beside
    the same model in the other runs. Claims that have a `place` say themselves what they `measure`.
    """
    if "place" in table and table.place.notna().all():
        return table.assign(line=table.measure)
    stems = table.claim.map(lambda name: name.partition("@")[0]).astype(str)
    is_edited = table.claim == stems + EDITED
    is_shipped = ~table.claim.map(claims.is_own).astype(bool) & (table.claim != stems + RELEASED)
    is_rescored = is_edited | (is_shipped & stems.isin(stems[is_edited]))
    rescored = table[is_rescored].assign(line=stems[is_rescored] + EDITED)
    return pd.concat([_by_model(table[~is_rescored]), rescored])


def _by_model(table: pd.DataFrame) -> pd.DataFrame:
    """Shipped weights are the same in every run, so they stay only for a run that trained no model of its own."""
    is_own = table.claim.map(claims.is_own).astype(bool)
    if not is_own.any():
        return table.assign(line=_lines(table))
    has_own = table.folder.isin(table.folder[is_own])
    table = table[is_own | ~(has_own | table.claim.str.endswith(RELEASED))]
    table = table.assign(line=_lines(table))
    return table[table.line.isin(table.line[is_own])]


def _lines(table: pd.DataFrame) -> pd.Series:
    """Names lose ever more detail, for as long as that joins claims of different runs and never two of one run."""
    lines = table.claim
    for position in (None, *MODEL_PARTS):
        for keeps_numbers in (True, False):
            general = lines.map(partial(_general, starred_part=position, keeps_numbers=keeps_numbers))
            is_repeated = pd.DataFrame({"folder": table.folder, "name": general}).duplicated()
            is_ambiguous = general.isin(general[is_repeated])
            varies = lines.groupby(general).transform("nunique") > 1
            lines = general.where(varies & ~is_ambiguous, lines)
    return lines


def _general(name: str, starred_part: int | None, keeps_numbers: bool) -> str:
    """A name without its profile, and with a star for one part, if that is a word, or for each number."""
    stem = name if name.endswith(RELEASED) else name.partition("@")[0]
    parts = ["*" if i == starred_part and WORD.fullmatch(part) else part for i, part in enumerate(DOT.split(stem))]
    stem = ".".join(parts)
    return stem if keeps_numbers else NUMBER.sub("*", stem)
