"""Gather the notebooks of one folder into claims.csv and a report.html that needs no other file."""

import base64
import html
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from fslkit import _files
from fslkit.plots import verdicts as verdict_plots
from fslkit.runs import _methods, claims, layout, summaries

_CHART_DOTS_PER_INCH = 180  # for a phone's screen
# JupyterLab refuses every link from one file to another, so the report holds each notebook's page, without such links.
_NO_LOCAL_LINKS = "<style>a:not([href^=http]) { pointer-events: none; color: inherit; text-decoration: none }</style>"

_charts: dict[str, str] = {}  # by their tables, since a run writes its report again after every notebook


def write(root: Path, errors: Mapping[str, str] | None = None, waiting: Sequence[str] = ()) -> pd.DataFrame:
    """Write both files and return the claims.

    `errors` holds the message of each notebook that has just failed, and `waiting` names those still to run.
    """
    errors = errors or {}
    records = _records(root)
    finished = {name: record for name, record in records.items() if record["finished"]}
    rows = _claims(finished)
    table = pd.DataFrame(list(rows.values()), columns=claims.COLUMNS)
    _files.write_csv(root / "claims.csv", table, float_format="%.6g")

    states = dict.fromkeys(records, "has not finished") | dict.fromkeys(waiting, "is still to run")
    states |= dict.fromkeys(errors, "failed")
    missing = {name: state for name, state in states.items() if name not in finished}

    environment = jinja2.Environment(loader=jinja2.PackageLoader("fslkit.runs", "."), autoescape=True)
    environment.filters |= {"figure": figure, "chart": _chart, "with_outcomes_in_bold": _with_outcomes_in_bold}
    page = environment.get_template("report.html").render(
        methods=_methods.gather(finished, missing, rows),
        notebooks={name: _section(root / name, record) for name, record in finished.items()},
        tables={
            "The shipped models, and those that the authors released": [
                row for name, row in rows.items() if not summaries.is_own(name)
            ],
            "Your own training, in this run": [row for name, row in rows.items() if summaries.is_own(name)],
        },
        errors=errors,
        unfinished=[name for name, state in missing.items() if state == "has not finished"],
        waiting=waiting,
    )
    _files.write_text(root / "report.html", page)
    return table


def figure(value: float | None) -> str:
    """A number to the precision that its size deserves: two decimals for a percentage, four for a small error."""
    if value is None or pd.isna(value):
        return "–"
    return f"{value:.2f}" if abs(value) >= 1 else f"{value:.4f}"


def _records(root: Path) -> dict[str, dict[str, Any]]:
    """In reading order."""
    names = _files.in_reading_order([path.parent.name for path in sorted(root.glob("*/run.json"))])
    return {name: record for name in names if (record := layout.read_record(root / name))}


def _claims(finished: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Two notebooks may both score a shipped model, and then the later one's row stands. Version 0.1 gave no titles."""
    rows = (row for record in finished.values() for row in record["claims"].values())
    return {row["claim"]: {"title": row["claim"], "unit": "", "reason": ""} | row for row in rows}


def _with_outcomes_in_bold(sentence: str) -> str:
    """As HTML. The answer to a question is an outcome too."""
    outcomes = "|".join([*summaries.OUTCOMES.values(), r"(?<=\? )(?:Yes|No|In part)"])
    return re.sub(rf"\b({outcomes})\b", r"<strong>\1</strong>", html.escape(sentence))


def _chart(table: pd.DataFrame) -> str:
    """A PNG in base 64."""
    key = table.to_json()
    if key not in _charts:
        file = io.BytesIO()
        verdict_plots.chart({"": table}).savefig(file, format="png", dpi=_CHART_DOTS_PER_INCH)
        _charts[key] = base64.b64encode(file.getvalue()).decode()
    return _charts[key]


def _section(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    key_media = record.get("summary", {}).get("media", {})
    media = [
        {
            "heading": key_media.get(name),
            "is_video": name.endswith(".mp4"),
            "data": base64.b64encode((folder / name).read_bytes()).decode(),
            "caption": caption,
        }
        for name, caption in record["captions"].items()
        if (folder / name).exists()
    ]
    page = folder / f"{folder.name}.html"
    files = [page.name, f"{folder.name}.ipynb", "metrics.csv", "run.json"]
    return record | {
        "name": folder.name,
        "media": media,
        "files": [name for name in files if (folder / name).exists()],
        "page": page.read_text(encoding="utf-8") + _NO_LOCAL_LINKS if page.exists() else None,
    }
