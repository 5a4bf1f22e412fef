"""Put the held-out answers for a user's examples into words."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd
from scipy import stats

from fslkit.apply.predict.held_out import MAX_SINGLY, N_FOLDS

N_SHOWN = 10  # of the examples that look mislabelled
_N_NAMED = 5  # pairs or classes
_SURE = 0.8  # an example looks mislabelled if another class gets at least this probability


def suspects(held_out: pd.DataFrame) -> pd.DataFrame:
    """The rows of `ImageClassifier.held_out` that look mislabelled, the likeliest first."""
    wrong = held_out[(held_out.answer != held_out.label) & (held_out.probability >= _SURE)]
    return wrong.sort_values("probability", ascending=False, kind="stable")


def describe(held_out: pd.DataFrame, classes: Sequence[str]) -> list[str]:
    """Lines of text, from `ImageClassifier.held_out`."""
    if held_out.empty:
        return ["No leave-one-out accuracy: that needs two or more examples of a class."]
    return [*_accuracy(held_out, classes), _confusions(held_out), *_mislabelled(held_out)]


def _accuracy(held_out: pd.DataFrame, classes: Sequence[str]) -> list[str]:
    right = held_out.answer == held_out.label
    n_right, n = int(right.sum()), len(right)
    low, high = stats.binomtest(n_right, n).proportion_ci(method="wilson")
    name = "Leave-one-out accuracy" if n <= MAX_SINGLY else f"Held-out accuracy, leaving out one of {N_FOLDS} folds"
    lines = [f"{name}: {n_right / n:.0%} ({n_right:,} of {n:,} examples; 95% interval {low:.0%} to {high:.0%})."]

    by_class = right.groupby(held_out.label).agg(["mean", "sum", "size"]).sort_values("mean", kind="stable")
    if n_right < n:
        weakest = by_class.iloc[0]
        lines.append(f"The weakest class is {weakest.name}, with {weakest['sum']:.0f} of {weakest['size']:.0f} right.")
    if alone := [name for name in classes if name not in by_class.index]:
        lines.append(f"The accuracy leaves out the classes that have one example: {_first_few(alone)}.")
    return lines


def _confusions(held_out: pd.DataFrame) -> str:
    wrong = held_out[held_out.answer != held_out.label]
    pairs = Counter(" and ".join(sorted(pair)) for pair in zip(wrong.label, wrong.answer, strict=True))
    counted = [f"{pair} ({count})" for pair, count in pairs.most_common()]
    return f"Confused pairs: {_first_few(counted) or 'none'}."


def _mislabelled(held_out: pd.DataFrame) -> list[str]:
    found = suspects(held_out)
    if found.empty:
        return ["No example looks mislabelled."]
    lines = [
        f"  {row.file} is under {row.label}, and looks like {row.answer} ({row.probability:.0%})"
        for row in found.head(N_SHOWN).itertuples()
    ]
    more = [f"  and {len(found) - N_SHOWN:,} more"] if len(found) > N_SHOWN else []
    return ["Examples that may be mislabelled:", *lines, *more]


def _first_few(items: Sequence[str]) -> str:
    more = [f"and {len(items) - _N_NAMED:,} more"] if len(items) > _N_NAMED else []
    return "; ".join([*items[:_N_NAMED], *more])
