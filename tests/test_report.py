"""The report, from records written by hand."""

import json
import tarfile
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from in_process import Session

from fslkit import _files
from fslkit.plots import charts, verdicts
from fslkit.runs import claims, notebooks, report
from fslkit.runs.report import notebook_page

CARD = {"title": "MAML", "about": "It learns to learn.", "links": {"The paper": "https://example.org/paper"}}


@pytest.fixture(autouse=True)
def light(monkeypatch):
    monkeypatch.setattr(report, "CHART_DOTS_PER_INCH", 20)


@pytest.fixture
def cards(monkeypatch):
    monkeypatch.setattr(notebooks, "metadata", lambda source: {"card": CARD} if "maml" in source.stem else {})


def claim(name, **changes):
    numbers = dict(published=90.0, margin=1.0, measured=88.0, low=87.5, high=88.5, seeds=[87.0, 89.0])
    words = dict(title=f"Title of {name}", unit="%", verdict="worse", reason="It lies below.", edited=False)
    about = dict(data="Omniglot", protocol="", command="fslkit run", source="Table 1", link="https://example.org/1")
    return {"claim": name, **numbers, **words, **about, **changes}


def finish(root, notebook, *rows, findings=None, **changes):
    summary = {"findings": findings or {}, "headlines": {row["claim"]: "a label" for row in rows}, "media": {}}
    record = dict(notebook=notebook, finished=True, command="fslkit run", seconds=1, device="cpu", stand_in=False)
    record |= dict(settings={}, notices=[], captions={}, summary=summary, claims={row["claim"]: row for row in rows})
    _files.write_text(root / notebook / "run.json", json.dumps({"format": 1} | record | changes))


def written(root, *arguments, **options):
    report.write(root, *arguments, **options)
    return BeautifulSoup((root / "report.html").read_text(encoding="utf-8"), "html.parser")


def test_notebooks_share_their_methods_card_and_ones_own_gets_another(cards, tmp_path):
    finish(tmp_path, "maml_omniglot", claim("a"), findings={"study": "An early answer.", "other": "Yes & <b>no</b>."})
    finish(tmp_path, "maml_results", claim("b"), findings={"study": "A later answer."})
    finish(tmp_path, "mine", claim("c", published=None, margin=None, verdict="not comparable"))
    maml, mine = written(tmp_path).select("section")
    assert maml.h2.text == "MAML" and CARD["about"] in maml.text and maml.a["href"] == CARD["links"]["The paper"]
    assert "A later answer." in maml.text and "early" not in maml.text and "Yes & <b>no</b>." in maml.text
    assert mine.h2.text == "mine" and "88.00 % (Title of c)" in mine.text and "no verdict" in mine.img["alt"]
    assert "inside the band" in maml.select_one("img + .key").text and not mine.select(".key")


def test_a_stand_in_a_changed_parameter_and_a_failure_reach_the_first_screen(cards, tmp_path):
    summary = {"findings": {"a": "So."}, "headlines": {"a": "the shipped model"}, "media": {}}
    changes = dict(stand_in=True, changed={"first_order": True}, summary=summary)
    finish(tmp_path, "maml_omniglot", claim("a"), claim("a@quick"), **changes)
    finish(tmp_path, "stopped", finished=False)
    page = written(tmp_path, {"firth_features": "<boom>"}, waiting=["moca_sinusoid"])
    text = " ".join(section.text for section in page.select("section"))
    assert "ran on a stand-in" in text and "first_order=True. What you trained in this run scores 88.00 %" in text
    assert "firth_features failed, so its results are missing" in text and "moca_sinusoid is still to run" in text
    assert "stopped has not finished" in text and page.pre.text == "<boom>"
    assert list(pd.read_csv(tmp_path / "claims.csv")) == claims.COLUMNS


def test_an_error_changes_nothing_that_is_said_of_a_finished_notebook(tmp_path):
    finish(tmp_path, "mine", claim("a"))
    assert written(tmp_path) == written(tmp_path, {"mine": "refused"}, waiting=["mine"])


def test_an_edited_row_is_marked_as_the_readers_own(cards, tmp_path):
    edited = claim("a@edited", edited=True, published=None, margin=None, verdict="not comparable")
    finish(tmp_path, "maml_sinusoid", edited, claim("b"), claim("b@quick"), findings={"a": "So."})
    page = written(tmp_path)
    assert "With your edit: So." in page.section.text
    assert "your edits" in page.section.select_one(".warning").text and "your edit" in page.section.img["alt"]
    tables = {table.parent.strong.text: [each.text for each in table.select(".verdict")] for table in page("table")}
    assert tables == {report.SHIPPED: ["worse"], report.TRAINED: ["worse"], report.EDITED: ["your edit"]}


def test_sent_alone_it_has_no_dead_link_and_outside_links_open_a_new_tab(cards, tmp_path):
    finish(tmp_path, "maml_sinusoid", claim("a"), claim("b", link="javascript:alert(1)"))
    text = "# A\n[next](other.ipynb) [up](#A) [doc](../docs/maml.md) [web](https://example.org) <a href='x.csv'>x</a>"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(text)])
    _files.write_text(tmp_path / "maml_sinusoid/maml_sinusoid.html", notebook_page.to_html(notebook, "A"))
    page = written(tmp_path)
    links = page.select("a[href]") + BeautifulSoup(page.iframe["srcdoc"], "html.parser").select("a[href]")
    assert [link.text for link in links] == ["The paper", "Table 1", "web"]
    assert {link["target"] for link in links} == {"_blank"}
    assert page.iframe["sandbox"] == ["allow-popups", "allow-popups-to-escape-sandbox"]


def test_the_paths_in_an_older_record_or_an_error_are_not_passed_on(tmp_path):
    command = "fslkit run /srv/ann/mine.ipynb -p images /mnt/ann/scans"
    about = dict(source="/srv/ann/mine.ipynb", settings={"images": "/mnt/ann/scans"}, command=command)
    finish(tmp_path, "mine", claim("a", command=command), **about)
    page = str(written(tmp_path, {"other": f"No file {Path.home()}/x in {tmp_path}/other"}))
    assert "/ann/" not in page + (tmp_path / "claims.csv").read_text() and "No file ~/x in ./other" in page


def test_the_chart_draws_the_band_around_the_published_figure():
    rows = {"a": claim("a"), "b": claim("b", published=None, margin=None), "c": claim("c", measured=None)}
    figure = verdicts.chart({"": verdicts.chart_table(rows, {name: name for name in rows})})
    (axes,) = figure.axes
    (band,) = axes.collections
    assert band.get_paths()[0].get_extents().intervalx.tolist() == [89, 91]
    assert [text.get_text() for text in axes.texts] == ["a", "88.0, worse", "b", "88.0"]


def test_a_figure_is_also_a_pdf_with_its_numbers_beside_it(tmp_path):
    cells = ["size = 1", "import fslkit\nrun, plan = fslkit.open_run(globals(), name='story')"]
    run = Session(cells, out=str(tmp_path)).run()["run"]
    table = pd.DataFrame({"name": ["a", "b"], "mean": [1.25, 2.0], "low": [0.5, 1.0], "high": [1.5, 3.0]})
    run.figure("scores", charts.estimates_by_name(table, "name", "score"), "Two scores.")
    assert (run.folder / "figures/scores.pdf").read_bytes().startswith(b"%PDF")
    pd.testing.assert_frame_equal(pd.read_csv(run.folder / "figures/scores.csv"), table)


def test_a_run_of_the_first_release_still_gets_its_report(tmp_path):
    with tarfile.open(Path(__file__).parent / "release/11a07d3/stored.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    assert "moca.sinusoid.alpaca@smoke" in written(tmp_path / "finished")("table")[1].text
