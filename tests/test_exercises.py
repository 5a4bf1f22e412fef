"""Every exercise's folded solution runs, and so does the manual's notebook of one's own."""

import re

import nbformat
import pandas as pd
import pytest
from in_process import Session, make_light

from fslkit import _files
from fslkit.runs import notebooks

NAMES = _files.notebook_names()


def solutions(name):
    cells = nbformat.read(notebooks.find(name), 4).cells
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return re.findall(r"<details><summary>Solution</summary>(.*?)</details>", prose, re.DOTALL)


def blocks(language, text):
    """The fenced code in Markdown, without the indentation of its fence."""
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", text, re.DOTALL | re.MULTILINE)
    return [re.sub(rf"^{indent}", "", code, flags=re.MULTILINE) for indent, code in found]


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize("name", NAMES)
def test_a_solution_runs(name, number, monkeypatch, tmp_path, tmp_path_factory):
    make_light(monkeypatch, tmp_path_factory.getbasetemp() / "cache")
    solution = solutions(name)[number - 1]
    session = Session(name, profile="smoke", out=str(tmp_path))
    assert len(solutions(name)) == 3 and blocks("diff", solution) + blocks("python", solution)
    for diff in blocks("diff", solution):
        old, new = ("\n".join(line[2:] for line in diff.splitlines() if line[:1] in (sign, " ")) for sign in "-+")
        assert old != new
        session.edit(old, new)
    session.run()
    for cell in blocks("python", solution):
        session.scratch(cell)


def test_the_manuals_own_notebook_learns_its_line(tmp_path):
    cells = blocks("python", (_files.HOME / "docs/extending.md").read_text(encoding="utf-8"))
    Session(cells, lr="0.2", out=str(tmp_path)).run()
    (row,) = pd.read_csv(tmp_path / "claims.csv").itertuples()
    assert row.claim == "line.error@quick" and row.low < 1.05 and row.high > 0.95  # the variance of the noise
    assert f"error is {row.measured:.2f}." in (tmp_path / "report.html").read_text(encoding="utf-8")
