"""Parameters, the run's folder and its record."""

import json
import pathlib
import shlex

import pytest
import torch
from filelock import FileLock
from in_process import Session
from toy import CELLS, ship_toy

from fslkit import _files
from fslkit.runs import kernel, layout, parameters, storage
from fslkit.runs.parameters import ParameterError

OWN = ["title = 'Mine'\nwidths = [8, 8]\nshift = 1 / 4", "import fslkit\nrun, plan = fslkit.open_run(globals())"]


@pytest.fixture(autouse=True)
def shipped_toy(monkeypatch, tmp_path):
    ship_toy(monkeypatch, tmp_path)


def converted(line, typed, allowed):
    return parameters.convert("value", typed, parameters.declared_in(f"value{line}")["value"], allowed)


def opened(**values):
    session = Session(CELLS, **values)
    return session.run(last=session.find("open_run"))


@pytest.mark.parametrize(
    ("line", "allowed", "typed", "meant"),
    [
        (" = True", None, "false", False),
        (" = False", None, "True", True),
        (" = True", None, 0, False),
        (" = [1]", None, "[1,5]", [1, 5]),
        (" = [1]", None, " (5, 1,) ", [5, 1]),
        (": list[int] = None", None, 3, [3]),
        (" = [1, 0.5]", "(0, 1)", [0.5, "0.1"], [0.5, 0.1]),
        (" = ['a']", ["a", "b"], "['b', \"A\"]", ["b", "a"]),
        (" = 1", "[1, inf)", "1e3", 1000),
        (" = 0.5", "[0, 1]", 0, 0.0),
        (": float = 1", None, "-2.5", -2.5),
        (": int | None = None", None, "None", None),
        (" = 'a'", None, 2024, "2024"),
        (" = None", None, "(1, 2)", (1, 2)),
        (" = 2", lambda value: 2 * value, "4", 8),
        (" = 1.0", lambda value: value > 0, "4", 4.0),
    ],
)
def test_a_value_is_converted_as_it_was_meant(line, allowed, typed, meant):
    found = converted(line, typed, allowed)
    assert found == meant and type(found) is type(meant)


@pytest.mark.parametrize(
    ("line", "allowed", "typed", "message"),
    [
        (" = True", None, "maybe", "true or false"),
        (" = 0.5", "(0, 1)", 1.5, "above 0 and below 1"),
        (" = 0.5", "(0, 1]", 0, "above 0 and at most 1"),
        (" = 0.5", None, "nan", "a number"),
        (" = 0.5", None, "inf", "a number"),
        (" = 0.5", "(0, 1)", "0,5", "above 0 and below 1"),
        (" = 1", "[1, 19]", 25, "from 1 to 19"),
        (" = 1", None, 2.5, "a whole number"),
        (" = 1", None, True, "a whole number"),
        (" = 1", None, None, "a whole number"),
        (" = [1]", None, [], "one or more"),
        (" = [1]", None, "1,x", "each a whole number"),
        (" = 1.0", lambda value: value > 0, -1, "its function in `ranges` accepts"),
        (" = 'a'", ["a", "b"], "c", "one of a, b"),
        (" = 'a'", None, torch.zeros(2), "some text"),
    ],
)
def test_a_value_is_refused_by_name_with_what_is_allowed(line, allowed, typed, message):
    with pytest.raises(ParameterError, match=f"^value=.* {message}"):
        converted(line, typed, allowed)


@pytest.mark.parametrize(
    ("values", "message"),
    [({"lr": 2}, "lr=2 is not allowed"), ({"n_step": 2}, "Did you mean 'n_steps'"), ({"out": "/dev/null/x"}, "Cannot")],
)
def test_a_bad_value_shows_one_line_in_place_of_a_traceback(values, message):
    with pytest.raises((ValueError, OSError)) as caught:
        opened(**values)
    (line,) = caught.value._render_traceback_()
    assert message in line and "\n" not in line


def test_a_notebook_of_ones_own_needs_only_its_parameters():
    session = Session(OWN, widths="4,2,4", shift="0.5", seed="3").run()
    assert (session["plan"].widths, session["widths"], session["plan"].shift) == ([4, 2, 4], [4, 2, 4], 0.5)
    assert session["run"].settings == dict(profile="quick", seed=3, title="Mine", widths=[4, 2, 4], shift=0.5)
    with pytest.raises(ParameterError, match="Did you mean 'widths'"):
        Session(OWN, width=3).run()


def test_a_reader_may_add_a_name_to_a_cell_that_looks_like_papermills(monkeypatch):
    monkeypatch.setattr(kernel, "has_a_reader", lambda: True)
    session = Session(OWN).scratch("# Parameters\nlr = 1\nn = 2").scratch("# Parameters\nlr = 1\nn = 2\nm = 3")
    assert session.run(1)["plan"].m == 3


def test_a_profile_fills_in_only_what_is_left_at_none():
    plans = [opened(**values)["plan"] for values in ({"profile": "saved"}, {"profile": "full", "n_test": 7})]
    assert [(plan.n_steps, plan.n_test, plan.trains) for plan in plans] == [(10, 20, False), (20, 7, True)]


def test_a_run_keeps_its_lengths_when_an_upgrade_changes_its_profile(tmp_path):
    first = Session(CELLS, out=str(tmp_path / "kept"))
    first.run(last=first.find("resumable"))
    for out, n_steps in [("kept", 10), ("fresh", 5)]:
        session = Session(CELLS, out=str(tmp_path / out))
        assert session.run(last=session.edit("n_steps=10", "n_steps=5"))["plan"].n_steps == n_steps
    with pytest.raises(FileExistsError, match="n_steps=10, not 3"):
        opened(out=str(tmp_path / "kept"), n_steps=3)


def test_work_done_under_other_settings_or_data_is_refused_and_left_alone(tmp_path):
    out = tmp_path / "out"
    opened(out=str(out), seed=5)  # did no work, so it may be replaced
    Session(CELLS, out=str(out)).run()
    before = {path: path.read_bytes() for path in out.rglob("*.*") if path.name != ".lock"}
    with pytest.raises(FileExistsError, match="lr=0.1, not 0.2"):
        opened(out=str(out), lr=0.2)
    session = Session(CELLS, out=str(out))
    session.edit("seed {plan.seed}", "changed")
    with pytest.raises(FileExistsError, match="other data"):
        session.run()
    assert before == {path: path.read_bytes() for path in before}


def test_without_out_an_unfinished_run_resumes_and_a_finished_one_starts_anew():
    first, again = opened()["run"].folder, Session(CELLS).run()["run"].folder
    assert first == again and len({first, opened()["run"].folder, opened(seed=1)["run"].folder}) == 3


def test_work_without_its_record_is_never_resumed(tmp_path):
    for out in (None, str(tmp_path / "mine")):
        session = Session(CELLS, out=out)
        folder = session.run(last=session.find("def train"))["run"].folder
        (folder / "run.json").unlink()
        if out:
            with pytest.raises(FileExistsError, match="no run.json"):
                opened(out=out)
        else:
            assert opened()["run"].folder != folder


def test_a_folder_that_is_shipped_busy_or_unwritable_is_refused(tmp_path):
    for shipped in (_files.WEIGHTS, _files.RESULTS, _files.RESULTS / "maml"):
        with pytest.raises(ParameterError, match="shipped"):
            opened(out=str(shipped))
    (tmp_path / "toy").mkdir()
    with FileLock(tmp_path / "toy/.lock"), pytest.raises(RuntimeError, match="Another run is using"):
        opened(out=str(tmp_path))
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write to .*file"):
        opened(out=str(tmp_path / "file"))


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    _files.write_text(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt), _files.atomic(tmp_path / "a") as draft:
        draft.write_text("ha")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir() if path.name != "kit"] == ["old"]


def test_loading_weights_runs_no_code_and_names_what_is_wrong(tmp_path):
    class Touch:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    for content, message in [(Touch(), "more than tensors"), ({"a": 1}, "not written by"), ({"format": 99}, "Upgrade")]:
        torch.save(content, tmp_path / "w.pt")
        with pytest.raises(ValueError, match=message):
            storage.load_weights(tmp_path / "w.pt")
    (tmp_path / "w.pt").write_bytes((tmp_path / "w.pt").read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        storage.load_weights(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_users_text_stays_text_in_the_report_and_the_command():
    text = "<b>it's; $HOME</b>"
    claim = "run.claim('a', [0, 1], title=title, protocol=title)\nrun.answer(title)\nrun.finish()"
    folder = Session([*OWN, claim], title=text).run()["run"].folder
    page = (folder.parent / "report.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page
    assert text in shlex.split(json.loads((folder / "run.json").read_text())["command"])


@pytest.mark.parametrize(("here", "written"), [("home/ada/project", "~/data/mine"), ("home/ada", "data/mine")])
def test_nothing_that_a_run_stores_names_the_home_folder(here, written, tmp_path, monkeypatch):
    (tmp_path / here).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / here)
    monkeypatch.setenv("HOME", str(tmp_path / "home/ada"))
    monkeypatch.setattr(kernel, "running_notebook", lambda: None)
    work = """import torch
run.uses(plan.title, "abc")
run.notice(f"It read {plan.title}.")
mine = run.keep("line", {"line": torch.nn.Linear(1, 1)}, folder=plan.title)
run.claim("a", [0, 1], model=mine, protocol=f"on {plan.title}")
run.finish()"""
    path = str(tmp_path / "home/ada/data/mine")
    folder = Session([*OWN, work], title=path).run()["run"].folder
    assert [file.name for file in folder.parent.rglob("*.*") if b"/ada" in file.read_bytes()] == []
    assert layout.read_record(folder)["settings"]["title"] == written
    assert pathlib.Path(Session(OWN, title=written).run()["plan"].title).absolute() == pathlib.Path(path)
