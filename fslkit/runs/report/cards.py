"""The report's first screen: a card for each method, with what its notebooks found."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from fslkit import _files
from fslkit.plots import verdicts
from fslkit.runs import claims, notebooks

Record = Mapping[str, Any]  # a notebook's run.json
Row = Mapping[str, Any]  # one of its claims

MOST_CHARTED = 8  # claims, of a notebook that chooses none


class Card(NamedTuple):
    title: str
    about: str
    links: dict[str, str]  # addresses, by their labels
    findings: list[str]
    cautions: list[str]  # what this run lacks, or did differently from the kit's defaults
    chart: pd.DataFrame
    notebooks: list[str]  # those that have finished


def gather(records: Mapping[str, Record], failed: Iterable[str] = (), waiting: Iterable[str] = ()) -> list[Card]:
    """Notebooks whose cards have the same title share one."""
    finished = {name: record for name, record in records.items() if record["finished"]}
    states = dict.fromkeys(records, "has not finished") | dict.fromkeys(waiting, "is still to run")
    states |= dict.fromkeys(failed, "failed")
    headers = {name: _header(name) for name in _files.in_reading_order(list(states))}
    cards = []
    for title in dict.fromkeys(header["title"] for header in headers.values()):
        names = [name for name, header in headers.items() if header["title"] == title]
        own = {name: finished[name] for name in names if name in finished}
        findings, labels = _answers(own)
        cautions = [f"{name} {states[name]}, so its results are missing." for name in names if name not in own]
        cautions += [caution for name, record in own.items() for caution in _cautions(name, record)]
        links = {label: address for name in names for label, address in headers[name].get("links", {}).items()}
        chart = verdicts.chart_table(claim_rows(own), labels)
        cards.append(Card(title, headers[names[0]].get("about", ""), links, findings, cautions, chart, list(own)))
    return cards


def claim_rows(records: Mapping[str, Record]) -> dict[str, Row]:
    """The claims of the finished notebooks, by name. If two of them score the same model, the later row stands."""
    lacking_in_older_records = {"unit": "", "reason": "", "margin": None, "edited": False, "source": "", "link": ""}
    rows = (row for record in records.values() if record["finished"] for row in record["claims"].values())
    return {row["claim"]: {"title": row["claim"], **lacking_in_older_records, **row} for row in rows}


def _header(notebook: str) -> dict[str, Any]:
    """A card's title, `about` and links, from the shipped notebook. Any other gets a card under its own name."""
    is_shipped = notebook in _files.notebook_names()
    return {"title": notebook} | (notebooks.metadata(notebooks.find(notebook)).get("card", {}) if is_shipped else {})


def _answers(records: Mapping[str, Record]) -> tuple[list[str], dict[str, str]]:
    """The sentences, and the labels of the claims to chart. On one topic, or one claim, the later notebook stands."""
    findings, labels = dict[str, str](), dict[str, str]()
    for name, record in records.items():
        summary = record.get("summary", {})
        if summary.get("findings"):
            is_edited = any(
                row.get("edited") for claim, row in record["claims"].items() if claim in summary["headlines"]
            )
            findings |= {topic: "With your edit: " * is_edited + text for topic, text in summary["findings"].items()}
            labels = {claim: label for claim, label in labels.items() if claim not in summary["headlines"]}
            labels |= summary["headlines"]
        elif rows := list(claim_rows({name: record}).values()):
            findings[name] = _tally(name, rows)
            labels |= {row["claim"]: row["title"] for row in rows[:MOST_CHARTED]}
    return list(findings.values()), labels


def _tally(notebook: str, rows: list[Row]) -> str:
    """For a notebook that gives no answer of its own."""
    if len(rows) == 1:
        return f"The result is {_measurement(rows[0])}."
    counts = Counter(verdicts.outcome(row) or "measured" for row in rows)
    return f"The claims of {notebook}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}."


def _cautions(notebook: str, record: Record) -> list[str]:
    rows = list(claim_rows({notebook: record}).values())
    if not rows:
        return []
    cautions = [f"{notebook} ran on a stand-in for data that it could not get."] if record["stand_in"] else []
    changes = [f"{name}={value}" for name, value in record.get("changed", {}).items()]
    if n_edited := sum(row["edited"] for row in rows):
        changes.append(f"your edits, so {n_edited} of its {len(rows)} results are your own and get no verdict")
    elif record.get("source") not in (None, f"{notebook}.ipynb"):
        changes.insert(0, "your copy of its cells")
    if changes:
        cautions.append(f"{notebook} ran with {', '.join(changes)}.{_own_result(rows, record)}")
    return cautions


def _own_result(rows: list[Row], record: Record) -> str:
    """A sentence on the reader's own model, if the card shows only the shipped one's."""
    charted = record.get("summary", {}).get("headlines", {})
    trained = (row for row in rows if claims.is_own(row["claim"].removesuffix(claims.EDITED)))
    own = [row for row in trained if row["measured"] is not None]
    if not own:
        return ""
    stems = [claim.partition("@")[0] for claim in charted]
    row = next((row for row in own if row["claim"].partition("@")[0] in stems), own[0])
    return "" if row["claim"] in charted else f" What you trained in this run scores {_measurement(row)}."


def _measurement(row: Row) -> str:
    value = f"{verdicts.rounded(row['measured'])} {row['unit']}".rstrip()
    return f"{value} ({row['title']})"
