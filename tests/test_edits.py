"""What a reader sees is what they ran, whichever cells they edit, add or run again."""

import json

import pandas as pd
import pytest
import torch
from in_process import Session
from matplotlib.figure import Figure
from toy import CELLS, ship_toy

from fslkit.runs import display, kernel, storage
from fslkit.runs.history import OutOfOrder
from fslkit.runs.parameters import ParameterError

YOURS, SHIPPED = "toy.error@quick", "toy.error"


@pytest.fixture(autouse=True)
def shipped_toy(monkeypatch, tmp_path):
    ship_toy(monkeypatch, tmp_path)


def record(session):
    return json.loads((session["run"].folder / "run.json").read_text())


def marked(session):
    return {name for name, row in record(session)["claims"].items() if row["edited"]}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


def with_scratch(cell, before="your_scores ="):
    session = Session(CELLS)
    return session.run(last=session.find(before) - 1).scratch(cell).run(session.find(before))


def test_the_shipped_cells_mark_nothing():
    found = record(Session(CELLS).run())
    assert [row["verdict"] for row in found["claims"].values()] == ["not comparable", "reproduced"]
    assert not any(row["edited"] for row in found["claims"].values()) and found["edits"] is None


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("(model(x) - y).square()", "(model(x) - y).abs()", {YOURS, SHIPPED + "@edited"}),  # the method
        ("optimiser.step()", "optimiser.step(), optimiser.step()", {YOURS}),  # the training alone
        ("WARM_UP = 2", "WARM_UP = 3", {YOURS}),
        ("test = data(plan.n_test", "test = data(2 * plan.n_test", {YOURS, SHIPPED + "@edited"}),
        ("test[1].clamp_(-3, 3)\n", "", {YOURS, SHIPPED + "@edited"}),  # a line that is deleted
        ("errors(shipped.model, *test)", "errors(shipped.model, *test) / 2", {SHIPPED + "@edited"}),
        ("def errors(model, x, y):", 'def errors(model, x, y):  # mine\n\n    """Mine."""', set()),
        ("import torch\n", "import math, torch\n", set()),
        ("your_scores =", "print(yours.label)\nyour_scores =", set()),
        ('"lr": "(0, 1]"', '"lr": "(0, 2]"', set()),
    ],
)
def test_an_edit_marks_the_results_that_depend_on_it(old, new, expected):
    session = Session(CELLS)
    session.edit(old, new)
    assert marked(session.run()) == expected
    for row in map(record(session)["claims"].get, expected):
        assert (row["verdict"], row["published"]) == ("not comparable", None) and "your own" in row["reason"]
        assert session["run"].claims_table().verdict[row["claim"]] == "none: your edit"
        assert row["title"] in (session["run"].folder.parent / "report.html").read_text()
    assert (record(session)["edits"] is None) == (not expected)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("def errors(model, x, y):\n    return (model(x) - y).abs()[:, 0]", 2),
        ("get_ipython = lambda: None\ntest = data(5, run.generator('mine'))", 2),
        ("test[0][0] = 0", 2),
        ("for part in test:\n    part.zero_()", 2),
        ("inputs = test[0]\ninputs.mul_(2)", 2),
        ("def spoil():\n    test[0].zero_()\nspoil()", 2),
        ("torch.nn.init.zeros_(yours.model.weight)", 1),
        ("for weight in yours.model.parameters():\n    weight.data *= 2", 1),
        ("mine = list(yours.seeds)\ntorch.optim.SGD(mine[0].parameters(), 1).step()", 1),
        ("out = yours.model(test[0])\ndevice = torch.device('cpu')\nlr = x = model = network = 3", 0),
        ("table = pd.DataFrame({'x': test[0][:, 0].tolist()})\ntable['y'] = errors(yours.model, *test).tolist()", 0),
        ("torch.manual_seed(5)\nyours.model.eval()", 0),
    ],
)
def test_a_scratch_cell_counts_only_if_it_changes_what_a_result_reads(cell, expected):
    assert len(marked(with_scratch(cell))) == expected


def test_a_change_to_an_imported_module_outlasts_importing_it_again(monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.randn)
    assert len(marked(with_scratch("torch.randn = torch.rand").run())) == 2


def test_an_edit_under_a_cell_magic_counts():
    session = Session(CELLS)
    session.run(last=session.find("your_scores =") - 1)
    body = "def errors(model, x, y):\n    return (model(x) - y).abs()[:, 0]"
    session[kernel.HISTORY].append(f"get_ipython().run_cell_magic('time', '', {body!r})")
    assert len(marked(session.run(session.find("your_scores =")))) == 2


def test_undoing_an_edit_brings_the_verdict_back():
    session = Session(CELLS)
    method = session.edit(".square()", ".abs()")
    assert session.run()["shipped"].label == "line (shipped, with your edit)"
    assert storage.load_weights(session["run"].folder / "weights/line.pt").about["edited_method"]
    session.edit(".abs()", ".square()")
    assert set(record(session.run(method))["claims"]) == {YOURS, SHIPPED} and not marked(session)


def test_a_model_of_edited_code_stays_marked_when_the_edit_is_undone_but_not_run():
    session = Session(CELLS)
    method = session.edit(".square()", ".abs()")
    session.run(last=session.find("def train"))
    session.edit(".abs()", ".square()")
    assert marked(session.run(method, method).run(session.find("your_scores ="))) == {YOURS}


def test_running_the_training_cell_again_keeps_the_claims_and_an_edit_withdraws_its_own():
    session = Session(CELLS)
    training, last = session.find("def train"), session.find("run.finish")
    session.run(last=last - 1).run(training, training)
    assert list(session["run"].claims_table().index) == [YOURS, SHIPPED]
    session.edit("WARM_UP = 2", "WARM_UP = 3")
    assert list(session.run(training, training)["run"].claims_table().index) == [SHIPPED]
    with pytest.raises(OutOfOrder, match="Run the cells that score them"):
        session.run(last)


@pytest.mark.parametrize("out", [None, "mine"])
def test_an_edit_after_the_end_goes_on_in_a_new_folder(out, tmp_path):
    session = Session(CELLS, out=out and str(tmp_path / out)).run()
    first, before = session["run"].folder, record(session)["claims"]
    kept = contents(first)
    after = record(session.run(session.edit("WARM_UP = 2", "WARM_UP = 9")))["claims"]
    assert session["run"].folder != first and contents(first) == kept
    assert after[YOURS]["measured"] != before[YOURS]["measured"] and after[SHIPPED] == before[SHIPPED]


@pytest.mark.parametrize(
    ("cell", "message"), [("run.finish", "no results"), ("your_scores =", "`your_scores` was computed before")]
)
def test_results_of_an_earlier_run_are_not_stored_under_new_settings(cell, message):
    session = Session(CELLS).run()
    session.run(session.edit("lr = 0.1", "lr = 0.2"), session.find("open_run"))
    with pytest.raises(OutOfOrder, match=message):
        session.run(session.find(cell))
    assert record(session.run(session.find("open_run") + 1))["settings"]["lr"] == 0.2


def test_a_changed_parameters_cell_must_be_followed_by_the_opening():
    session = Session(CELLS)
    session.run(last=session.find("open_run")).run(0, 0).run(session.find("open_run") + 1)
    session.run(session.edit("lr = 0.1", "lr = 0.2"), 0)
    with pytest.raises(OutOfOrder, match="parameters cell has changed"):
        session.run(session.find("def train"))
    with pytest.raises(ParameterError, match="Set lr in the parameters cell"):
        session["plan"].lr = 0.5


def test_a_statement_that_is_run_again_replaces_all_its_claims():
    session = Session(CELLS)
    session.run(last=session.find("open_run"))
    for names in ("ab", "bc"):
        session.scratch(f"names = {names!r}").scratch("for name in names:\n    run.claim(name, [0, 1])")
    assert list(session["run"].claims_table().index) == ["b@edited", "c@edited"]


def test_a_new_variable_below_the_parameters_is_left_alone():
    session = with_scratch("my_idea = 3", before="open_run")
    assert session["my_idea"] == 3 and "my_idea" not in record(session)["settings"]


def test_a_parameter_that_is_added_is_checked_and_recorded_and_one_that_nothing_reads_draws_a_notice():
    session = Session(CELLS, spread="3", n_step=5)
    session.edit("lr = 0.1", "lr = 0.1\nspread = 1.0\nn_step = 1")
    session.edit("WARM_UP = 2", "WARM_UP = plan.spread")
    found = record(session.run())
    assert found["settings"]["spread"] == 3.0 and "-p spread 3.0" in found["command"]
    assert found["notices"] == ["n_step=5 has no effect, since nothing in this run reads it."]


def test_a_parameter_that_is_added_to_the_cell_and_never_read_draws_a_notice():
    session = Session(CELLS)
    session.edit("lr = 0.1", "lr = 0.1\nn_step = 1")
    assert record(session.run())["notices"] == ["n_step=1 has no effect, since nothing in this run reads it."]


def test_a_slider_keeps_working_when_its_variables_are_rebound(monkeypatch):
    controls, drawn = [], []
    monkeypatch.setattr(kernel, "has_a_reader", lambda: True)
    monkeypatch.setattr(display, "display", lambda item, **_: controls.append(item) or pd.Series())
    monkeypatch.setattr(display, "_show", lambda *_: pd.Series())
    monkeypatch.setattr(display, "png", lambda figure: drawn.append(figure.get_label()))
    session = Session(CELLS)
    session.run(last=session.find("open_run")).variables["Figure"] = Figure
    session.scratch(
        "x = ['a', 'b']\ndef name(i):\n    return x[i]\n"
        "def draw(i):\n    figure = Figure()\n    figure.set_label(name(i))\n    return figure\n"
        "run.slider(draw, 'i', [0, 1], 0, 'A caption.')\nx = None"
    )
    controls[0].value = 1
    assert drawn == ["a", "b"]
