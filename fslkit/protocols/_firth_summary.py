"""What `firth_features` tells the report: its three answers on mini-ImageNet, and its findings on other features."""

import pandas as pd

from fslkit.protocols import _wording
from fslkit.protocols._firth_answers import QUESTIONS, short_answer
from fslkit.protocols._wording import listed, score
from fslkit.runs.claims import BETTER, INCONCLUSIVE, NOT_COMPARABLE, POINTS, REPRODUCED, WORSE
from fslkit.runs.summaries import Results, Row, Summary

METHOD = "Firth's penalty corrects the overconfidence of a small classifier, or head, fitted to few examples."

_MOST_HEADLINES = 7
_OTHER_MEDIA = {
    "figures/gain_against_shots.png": "Does it raise accuracy, and more than an L2 penalty?",
    "figures/controls.png": "Would a longer step, or another classifier, gain as much?",
}


def summarise(results: Results) -> Summary:
    gains = [row for row in results.claims.values() if row["unit"] == POINTS and ".l2" not in row["claim"]]
    others = [row for row in gains if not _is_mini(row)]
    judged = [row for row in others if row["verdict"] != NOT_COMPARABLE]
    answers = _answers(results)

    findings = _bias_finding(results) | answers
    if judged:
        findings["gains"] = _gains_finding(judged, "On other features, the" if answers else "The")
    elif others:
        subject = f"The gain in accuracy, here {score(others[0])} points,"
        findings["gains"] = _wording.without_verdict(subject, others[0])
    if judged and not answers and (why := _controls_finding(results)):
        findings["controls"] = why

    # The chart takes the paper's own experiments first, and leaves out settings where it claims no gain.
    candidates = [row for row in gains if row["verdict"] != NOT_COMPARABLE and row["published"] > 0] or gains
    shown = sorted(candidates, key=lambda row: (not _is_mini(row), "5-shot" not in row["title"]))[:_MOST_HEADLINES]
    headlines = {row["claim"]: _label(row) for row in gains if row in shown}

    media = {f"figures/mini_{kind}.png": QUESTIONS[kind] for kind in answers} or _OTHER_MEDIA
    bias = {"figures/bias_of_weights.png": "Does the correction remove the bias?"}
    return Summary(METHOD, findings, headlines, bias | media)


def _is_mini(row: Row) -> bool:
    return row["claim"].startswith("firth.mini.")


def _setting(row: Row) -> str:
    return row["title"].partition(": ")[2]


def _label(row: Row) -> str:
    """Short enough for the chart."""
    setting = _setting(row)
    if _is_mini(row):
        kind = row["claim"].split(".")[2]
        return f"Mini, {kind}: {setting.rpartition(',')[0]}"
    return setting[0].upper() + setting[1:]


def _bias_finding(results: Results) -> dict[str, str]:
    geometric = results.find("firth.geometric")
    plain, exact = (results.mean("bias", rows=60, form=form) for form in ("maximum likelihood", "exact form"))
    if not geometric or geometric["verdict"] != REPRODUCED or plain is None or exact is None:
        return {}
    sizes = f"from {plain:.0f}% to {exact:.0f}%"
    return {"bias": f"The correction itself holds: in simulations it takes the bias of fitted weights {sizes}."}


def _answers(results: Results) -> dict[str, str]:
    """Each question that the run has a table for, with its answer."""
    found: dict[str, str] = {}
    for kind, question in QUESTIONS.items():
        path = results.folder / f"mini_{kind}.csv"
        if path.exists() and results.settings["profile"] != "smoke":
            table = pd.read_csv(path)
            source = "" if found else f" (On mini-ImageNet, {table.whose[0]}.)"
            found[kind] = f"{question} {short_answer(kind, table)}{source}"
    return found


def _gains_finding(rows: list[Row], opening: str) -> str:
    groups = _wording.by_verdict({row["claim"]: row for row in rows})
    held = [*groups.get(REPRODUCED, {}).values(), *groups.get(BETTER, {}).values()]
    parts = [f"holds in {len(held)} of {len(rows)} settings"]
    if held:
        largest = max(held, key=lambda row: row["measured"])
        parts[0] += (
            f" ({'up to ' * (len(held) > 1)}{score(largest)} points, with the {_setting(largest).partition(',')[0]})"
        )
    if WORSE in groups:
        parts.append(f"fails in {len(groups[WORSE])}")
    if INCONCLUSIVE in groups:
        parts.append(f"does not show in {len(groups[INCONCLUSIVE])}")
    finding = f"{opening} paper's gain in accuracy {listed(parts)}"
    if any("judged by its sign" in row["protocol"] for row in rows):
        finding += "; our image features are not the authors', so we ask only whether it helps at all"
    return f"{finding}."


def _controls_finding(results: Results) -> str | None:
    where = {"table": "figures/controls", "setting": "cosine.20w5s"}
    firth, step = (results.mean(**where, fit=fit) for fit in ("Firth", "no penalty, step × 2"))
    if firth is None or step is None or step <= firth:
        return None
    return (
        "A gain need not come from less bias, since the penalty also speeds up training: for one head, faster training "
        f"alone gains {step:+.2f} points, and the penalty {firth:+.2f}."
    )
