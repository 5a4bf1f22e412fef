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


def short_answer(kind: str, table: pd.DataFrame) -> str:
    """One sentence, for the report's first screen."""
    table, _ = _where_the_paper_gains(table)
    firth = _rows(table, "lam")
    if kind == "authors":
        return f"{_word(firth)}: on our own backbone, Firth {_gains(firth)}{_papers_largest(firth)}."
    if kind == "proper":
        return f"{_word(firth)}: Firth {_gains(firth)}."
    step = _rows(table, "step")
    if step.empty:
        return "This run tunes no step."
    ours, rival = firth["mean"].max(), step["mean"].max()
    word = _word(_rows(table, "lam", against="step"))
    return f"{word}: on proper features of unit length, Firth gains at most {ours:.2f} points, and a step {rival:.2f}."


def _on_the_authors_features(table: pd.DataFrame) -> str:
    table, where = _where_the_paper_gains(table)
    firth, over_step = _rows(table, "lam"), _rows(table, "lam", against="step")
    by_head = [
        f"the {HEAD_NAMES[str(head)]} {_gains(rows)}{_papers_largest(rows)}"
        for head, rows in firth.groupby("head", sort=False)
    ]
    text = f"{_word(firth)}. {where} {', and '.join(by_head)}."
    if len(over_step):
        text += f" Over a tuned step, Firth {_gains(over_step)}."
    return (
        f"{text} Sizes vary with the backbone, and we have not seen their features. Ours, from training mode as "
        f"in their code, score {_span(firth)}: near chance, as theirs do."
    )


def _on_proper_features(table: pd.DataFrame) -> str:
    table, where = _where_the_paper_gains(table)
    firth, l2 = _rows(table, "lam"), _rows(table, "l2")
    found = f"Firth {_gains(firth)}" if firth.coefficient.any() else "no λ that was tried helps on validation classes"
    text = f"{_word(firth)}. Used properly, the same backbone scores {_span(firth)}. {where} {found}"
    return f"{text}, while L2 {_gains(l2)}." if len(l2) else f"{text}."


def _at_unit_length(table: pd.DataFrame) -> str:
    table, where = _where_the_paper_gains(table)
    firth, step = _rows(table, "lam"), _rows(table, "step")
    over_step, on_top = _rows(table, "lam", against="step"), _rows(table, "both", against="step")
    found = f"The plain head scores {_span(firth)}. {where} the penalty {_gains(firth)}."
    if step.empty:
        return f"This run tunes no step. {found}"
    text = f"{_word(over_step)}, for the linear head on proper features of unit length. {found}"
    text += f" A tuned step alone {_gains(step)}."
    return f"{text} Added to a tuned step, Firth {_gains(on_top)}." if len(on_top) else text


def _where_the_paper_gains(table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """The rows of those settings, or all if there are none, and the words that open a sentence on them."""
    is_claimed = [bool(result and result.is_gain) for result in _published(table)]
    return (table[is_claimed], "Where the paper finds that Firth helps,") if any(is_claimed) else (table, "Here")


def _published(table: pd.DataFrame) -> list[published.Result | None]:
    return list(map(published_for, table.features, table["head"], table.n_way, table.n_shot))


def _papers_largest(rows: pd.DataFrame) -> str:
    """The size to set ours against, if both the paper and we have a gain."""
    gains = [result.gain for result in _published(rows) if result and result.is_gain]
    return f" against the published {max(gains):.2f}" if gains and _n_gains(rows) else ""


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


def _gains(rows: pd.DataFrame) -> str:
    """Such as "gains in 3 of 4 settings, by up to 1.20 points", or for a lone setting "gains +0.40 ± 0.10 points"."""
    if len(rows) == 1:
        mean, high = rows["mean"].item(), rows.high.item()
        return f"gains {mean:+.2f} ± {high - mean:.2f} points"
    n_gains = _n_gains(rows)
    text = f"gains in {n_gains} of {len(rows)} settings"
    if n_gains:
        text += f", by {'up to ' * (n_gains > 1)}{rows['mean'][rows.low > 0].max():.2f} points"
    return text


def _span(rows: pd.DataFrame) -> str:
    """The plain heads' accuracies."""
    return " to ".join(dict.fromkeys(f"{accuracy:.0f}%" for accuracy in (rows.before.min(), rows.before.max())))
