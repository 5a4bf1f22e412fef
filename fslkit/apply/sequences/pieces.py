"""Check a user's sequences, and cut them into a batch of equally long pieces."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

FEWEST_ROWS = 50  # with no gap, over all the sequences
FEWEST_PIECES = 5


class Pieces(NamedTuple):
    """Each is (piece, t, column). A gap, and the end of a short piece, have NaN for a label and the mean for input."""

    x: Tensor
    y: Tensor

    def select(self, rows: Tensor) -> "Pieces":
        return Pieces(self.x[rows], self.y[rows])

    def is_labelled(self) -> Tensor:
        """(piece, t)."""
        return ~self.y.isnan().any(2)


def in_one_order(sequences: Iterable[Any]) -> tuple[list[Any], dict[str, list[str]]]:
    """The pairs (x, y), with each data frame's columns ordered as in the first. Then those names, under "x" and "y"."""
    pairs, columns = [], dict[str, list[str]]()
    for number, sequence in enumerate(sequences):
        if not isinstance(sequence, tuple | list) or len(sequence) != 2:
            raise ValueError(f"Sequence {number} is not a pair (x, y). Give a list of such pairs, even for one.")
        pair = dict(zip("xy", sequence, strict=True))
        for side, table in pair.items():
            if isinstance(table, pd.DataFrame) and table.columns.inferred_type == "string":
                names = columns.setdefault(side, table.columns.tolist())
                if sorted(table.columns) != sorted(set(names)):
                    raise ValueError(
                        f"The {side} of sequence {number} has the columns {table.columns.tolist()}, and must have each "
                        f"of {sorted(set(names))} once. To match columns by position, pass arrays."
                    )
                pair[side] = table[names]
        pairs.append(tuple(pair.values()))
    return pairs, columns


def cut(sequences: Iterable[Any], longest: int) -> Pieces:
    """Pieces of at most this many rows, from pairs (x, y) with a row for each point. NaN in either marks a gap."""
    pairs = [_checked(sequence, number) for number, sequence in enumerate(sequences)]
    for number, pair in enumerate(pairs):
        for name, table, first in zip("xy", pair, pairs[0], strict=True):
            if table.shape[1] != first.shape[1]:
                raise ValueError(
                    f"The {name} of sequence {number} has {table.shape[1]} columns, and that of sequence 0 has "
                    f"{first.shape[1]}. Give each as (row, column), with the same columns."
                )
    tables = [torch.cat(pair, 1) for pair in pairs]
    n_whole = sum(int((~table.isnan().any(1)).sum()) for table in tables)
    if n_whole < FEWEST_ROWS:
        raise ValueError(
            f"The sequences have {n_whole} rows with no NaN, of {sum(map(len, tables))} in all, and training needs "
            f"{FEWEST_ROWS}. Check that each row is a point in time, and that no column is empty."
        )

    longest = min(longest, n_whole // FEWEST_PIECES)
    parts = [part for table in tables for part in table.tensor_split(max(1, math.ceil(len(table) / longest)))]
    padded = pad_sequence(parts, batch_first=True, padding_value=math.nan)
    is_gap = padded.isnan().any(2, keepdim=True)
    x, y = padded.tensor_split([pairs[0][0].shape[1]], dim=2)
    pieces = Pieces(torch.where(is_gap, x.nanmean((0, 1)), x), y.masked_fill(is_gap, math.nan))
    return pieces.select(pieces.is_labelled().any(1))


def _checked(sequence: Any, number: int) -> tuple[Tensor, Tensor]:
    """One sequence's x and y, as float64 (row, column)."""
    x, y = (_table(values, f"The {name} of sequence {number}") for name, values in zip("xy", sequence, strict=True))
    if len(x) != len(y):
        raise ValueError(
            f"Sequence {number} has x of shape {tuple(x.shape)} and y of shape {tuple(y.shape)}. "
            "Both need a row for each point."
        )
    return x, y


def _table(values: Any, name: str) -> Tensor:
    try:
        array = np.asarray(values)
        table = torch.from_numpy(np.where(pd.isna(array), np.nan, array).astype(float))  # which also refuses dates
    except (TypeError, ValueError) as error:
        others = values.select_dtypes(exclude=["number", "bool"]) if isinstance(values, pd.DataFrame) else []
        where = f" Look at the columns {list(others)}." if list(others) else ""
        raise ValueError(f"{name} must hold only numbers, with NaN for a gap.{where}") from error
    if table.ndim not in (1, 2) or 0 in table.shape[1:]:
        raise ValueError(f"{name} has the shape {tuple(table.shape)}, and must be (row,) or (row, column).")
    if table.isinf().any():
        raise ValueError(f"{name} holds an infinity. Write a gap as NaN.")
    return table[:, None] if table.ndim == 1 else table
