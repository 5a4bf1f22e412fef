"""Gather the notebooks of one folder into claims.csv, and a report.html that needs no other file."""

import base64
import functools
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from fslkit import _files
from fslkit.plots import verdicts
from fslkit.runs import claims, layout
from fslkit.runs.report import cards

PAGE = "report.html"
CHART_DOTS_PER_INCH = 180  # for a phone's screen
SHIPPED = "The shipped models, and those that the authors released"
TRAINED = "Your own training, in this run"
EDITED = "Your own results, from code that you edited"

_LINK = re.compile(r"<a\s[^>]*>", re.IGNORECASE)
_OUTSIDE = re.compile(r"""href=["']?https?://""", re.IGNORECASE)

figure = verdicts.rounded  # a number, as the report writes it


def write(root: Path, errors: Mapping[str, str] | None = None, waiting: Sequence[str] = ()) -> pd.DataFrame:
    """Write both files and return the claims.

    `errors` holds the message of each notebook that has just failed, and `waiting` names those still to run. Neither
    counts for a notebook that has finished: a refused command changes nothing that the report says of it.
    """
    everything = records(root)
    finished = {name: record for name, record in everything.items() if record["finished"]}
    errors = {name: _files.without_paths(error, root) for name, error in (errors or {}).items() if name not in finished}
    waiting = [name for name in waiting if name not in finished]
    rows = cards.claim_rows(everything)
    table = pd.DataFrame(list(rows.values()), columns=claims.COLUMNS)
    _files.write_csv(root / "claims.csv", table, float_format="%.6g")

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    environment.filters |= {"figure": figure, "chart": _chart, "outcome": verdicts.outcome}
    page = environment.get_template(PAGE).render(
        cards=cards.gather(everything, errors, waiting),
        notebooks={name: _section(root / name, record) for name, record in finished.items()},
        tables={kind: [row for row in rows.values() if _kind(row) == kind] for kind in (SHIPPED, TRAINED, EDITED)},
        edited=any(row["edited"] for row in rows.values()),
        errors=errors,
        unfinished=[name for name in everything if name not in [*finished, *errors, *waiting]],
        waiting=waiting,
    )
    _files.write_text(root / PAGE, page)
    return table


def records(root: Path) -> dict[str, dict[str, Any]]:
    """The record of each notebook in a run's folder, in reading order, and without this machine's folders."""
    names = _files.in_reading_order([path.parent.name for path in sorted(root.glob("*/run.json"))])
    found = {name: record for name in names if (record := layout.read_record(root / name))}
    given = [value for record in found.values() for value in (record.get("source"), *record["settings"].values())]
    return _files.without_paths(found, root, _files.folders_of(given))


def _kind(row: cards.Row) -> str:
    if row["edited"]:
        return EDITED
    return TRAINED if claims.is_own(row["claim"]) else SHIPPED


def _chart(table: pd.DataFrame) -> str:
    """A PNG in base 64."""
    return _chart_of_json(table.to_json(orient="records"))


@functools.cache  # a run writes its report again after every notebook
def _chart_of_json(rows: str) -> str:
    file = io.BytesIO()
    verdicts.chart({"": pd.DataFrame(json.loads(rows))}).savefig(file, format="png", dpi=CHART_DOTS_PER_INCH)
    return base64.b64encode(file.getvalue()).decode()


def _section(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    """A notebook's record, with its figures, its videos and its own page."""
    headings = record.get("summary", {}).get("media", {})
    media = [
        {
            "heading": headings.get(name),
            "is_video": name.endswith(".mp4"),
            "data": base64.b64encode((folder / name).read_bytes()).decode(),
            "caption": caption,
        }
        for name, caption in record["captions"].items()
        if (folder / name).exists()
    ]
    page = folder / f"{folder.name}.html"
    return record | {"name": folder.name, "media": media, "page": _embedded(page) if page.exists() else None}


def _embedded(page: Path) -> str:
    """A notebook's page for a frame. Links to the web open a new tab, and the others, which would be dead, are text."""

    def rewritten(link: re.Match[str]) -> str:
        return f'<a target="_blank" rel="noopener"{link[0][2:]}' if _OUTSIDE.search(link[0]) else "<a>"

    return _LINK.sub(rewritten, _files.without_paths(page.read_text(encoding="utf-8"), page.parents[1]))
