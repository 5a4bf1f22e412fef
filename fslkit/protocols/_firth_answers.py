"""Three questions about the Firth paper, and their answers in words, from a table of gains on mini-ImageNet."""

import pandas as pd

from fslkit.firth import published
from fslkit.protocols._firth_claims import HEAD_NAMES
from fslkit.protocols._firth_mini import published_for

QUESTIONS = {  # by the kind of features that answers each
    "authors": "Do the published gains appear under the authors' protocol?",
    "proper": "Do they survive proper features?",
    "unit": "Do they survive a tuned step?",
}
_VISIBLE_GAIN = 0.3  # points


def answer(kind: str, table: pd.DataFrame) -> str:
    """A gain counts if its interval lies above zero. `table` holds the rows of one kind of features."""
    return {"authors": _on_the_authors_features, "proper": _on_proper_features, "unit": _at_unit_length}[kind](table)


def _on_the_authors_features(table: pd.DataFrame) -> str:
    table, where = _where_the_paper_gains(table)
    firth, over_step = _rows(table, "lam"), _rows(table, "lam", against="step")
    by_head = [
        f"the {HEAD_NAMES[str(head)]} gains {_count(rows, where)}{_papers_largest(rows)}"
        for head, rows in firth.groupby("head", sort=False)
    ]
    text = f"{_word(firth)}: with Firth {', and '.join(by_head)}."
    if len(over_step):
        text += f" Firth beats a tuned step in {_n_gains(over_step)} of these."
    guess = 100 / firth.n_way.max()
    return f"{text} Extracted as their code does, the features score {_span(firth)}, where a guess scores {guess:.3g}%."


def _on_proper_features(table: pd.DataFrame) -> str:
    table, where = _where_the_paper_gains(table)
    firth, l2 = _rows(table, "lam"), _rows(table, "l2")
    text = f"{_word(firth)}: the same network, used properly, scores {_span(firth)}."
    if firth.coefficient.any():
        text += f" Firth gains {_count(firth, where)}."
    else:
        text += " The chosen λ is always 0, which is no penalty."
    return f"{text} L2 gains {_count(l2, where)}." if len(l2) else text


def _at_unit_length(table: pd.DataFrame) -> str:
    table, where = _where_the_paper_gains(table)
    firth, step = _rows(table, "lam"), _rows(table, "step")
    over_step, on_top = _rows(table, "lam", against="step"), _rows(table, "both", against="step")
    found = f"on proper features of unit length, Firth gains {_count(firth, where)}"
    if step.empty:
        return f"This run tunes no step: {found}."
    text = (
        f"{_word(over_step)}: {found}. A tuned step alone gains {_count(step)}, and Firth beats it {_count(over_step)}."
    )
    return f"{text} Added to a tuned step, Firth gains {_count(on_top)}." if len(on_top) else text


def _where_the_paper_gains(table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """The rows of those settings, or all if there are none, and their description."""
    is_claimed = [bool(result and result.is_gain) for result in _published(table)]
    return (table[is_claimed], " where the paper does") if any(is_claimed) else (table, "")


def _published(table: pd.DataFrame) -> list[published.Result | None]:
    return list(map(published_for, table.features, table["head"], table.n_way, table.n_shot))


def _papers_largest(rows: pd.DataFrame) -> str:
    """The size to set ours against, if both the paper and we have a gain."""
    gains = [result.gain for result in _published(rows) if result and result.is_gain]
    return f" against its {max(gains):.2f}" if gains and _n_gains(rows) else ""


def _rows(table: pd.DataFrame, penalty: str, against: str = "none") -> pd.DataFrame:
    return table[(table.penalty == penalty) & (table.against == against)]


def _n_gains(rows: pd.DataFrame) -> int:
    return int((rows.low > 0).sum())


def _word(rows: pd.DataFrame) -> str:
    """A plain "No" needs intervals that are too narrow to hide a gain of the paper's size."""
    n_gains = _n_gains(rows)
    if n_gains == 0:
        return "No" if rows.high.max() < _VISIBLE_GAIN else "Too few episodes to tell"
    return "Yes" if n_gains == len(rows) else "In part"


def _count(rows: pd.DataFrame, where: str = "") -> str:
    """Such as "in 3 of 4 settings, by up to 1.20 points"."""
    n_gains, settings = _n_gains(rows), "setting" if len(rows) == 1 else "settings"
    text = f"in {n_gains} of {len(rows)} {settings}{where}" if where else f"in {n_gains} of {len(rows)}"
    if n_gains:
        text += f", by {'up to ' * (n_gains > 1)}{rows['mean'][rows.low > 0].max():.2f} points"
    return text


def _span(rows: pd.DataFrame) -> str:
    """The plain heads' accuracies."""
    return " to ".join(dict.fromkeys(f"{accuracy:.0f}%" for accuracy in (rows.before.min(), rows.before.max())))
