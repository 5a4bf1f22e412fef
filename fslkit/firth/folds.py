"""Stratified folds that allow a class of one row."""

import numpy as np
from numpy.typing import NDArray

NEVER_HELD_OUT = -1


def deal(codes: NDArray, n_folds: int, random: np.random.RandomState) -> NDArray:
    """Each row's fold (row,), for labels (row,) from 0. Every fold trains on every class, so an only row has no fold.

    There are no more folds than the largest class has rows.
    """
    sizes = np.bincount(codes)
    shuffled = random.permutation(np.flatnonzero(sizes[codes] > 1))
    by_class = shuffled[np.argsort(codes[shuffled], kind="stable")]
    folds = np.full(len(codes), NEVER_HELD_OUT)
    folds[by_class] = np.arange(len(by_class)) % min(n_folds, sizes.max())
    return folds
