"""A checkpoint answers for the loop that made it, and for no other."""

import importlib
import json
import sys
import types

import pytest
import torch
from in_process import Session
from toy import CELLS, ship_toy

from fslkit.runs import checkpoints, colab, storage
from fslkit.runs.parameters import ParameterError

STEP = "        x, y = data(4, generator)\n"


class Stopped(Exception):
    pass


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the toy in a fresh kernel as far as its training, and returns the steps that it took and its session."""
    ship_toy(monkeypatch, tmp_path)
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)

    def train(edit=None, out="run", stop_at=None, **values):
        taken = []

        def noting(steps, *_, **__):
            for step in steps:
                if step == stop_at:
                    raise Stopped
                taken.append(step)
                yield step

        monkeypatch.setattr(checkpoints, "progress", noting)
        session = Session(CELLS, out=str(tmp_path / out), **values)
        if edit:
            session.edit(*edit)
        try:
            session.run(last=session.find("def train"))
        except Stopped:
            assert stop_at is not None
        return taken, session

    return train


@pytest.mark.parametrize("stop_at", [6, None])
def test_an_unchanged_loop_goes_on_where_it_stopped_and_ends_as_an_unbroken_one(train, stop_at):
    _, unbroken = train(out="unbroken", decay=True)
    train(stop_at=stop_at, decay=True)
    taken, resumed = train((STEP, f"\n        # A comment.\n{STEP}"), decay=True)
    assert taken == list(range(stop_at or 10, 10)) and resumed["losses"] == unbroken["losses"]
    assert torch.equal(resumed["model"].weight, unbroken["model"].weight)


@pytest.mark.parametrize(
    "edit",
    [
        (".square()", ".abs()"),
        ("loss.backward()", "(loss * (-1 if step == 4 else 1)).backward()"),  # acts only in the middle
        ("WARM_UP = 2", "WARM_UP = 3"),  # only early
        ("2 * draws[:, :1]", "3 * draws[:, :1]"),
        ("(), plan.lr)", "(), plan.lr / 2)"),  # which loading the checkpoint would have put back
        ("Linear(1, 1), run", "Linear(1, 1, bias=False), run"),
        ('"line", plan.n_steps', '"line", plan.n_steps + 1'),
    ],
)
def test_an_edited_loop_trains_again_and_the_old_checkpoint_is_kept(train, edit, tmp_path):
    before = train()[1]["losses"]
    assert train(edit)[1]["losses"] == train(edit, out="fresh")[1]["losses"] != before
    assert storage.load(tmp_path / "run/toy/checkpoints/line.earlier-1.pt")["parts"]["losses"] == before


def test_an_edit_that_the_loop_does_not_reach_keeps_the_checkpoint(train):
    train()
    assert train(("clamp_(-3, 3)", "clamp_(-2, 2)"))[0] == []


def test_undoing_edits_and_typos_brings_the_checkpoint_back(train):
    train(stop_at=6)
    train((".square()", ".abs()"))
    with pytest.raises(AttributeError):
        train(("optimiser.step()", "optimiser.stpe()"))
    assert train()[0] == [6, 7, 8, 9]


def test_a_change_to_an_imported_module_of_ones_own_trains_again(train, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    n_steps = []
    for warm_up in (2, 2, 3):
        (tmp_path / "my_settings.py").write_text(f"WARM_UP = {warm_up}")
        importlib.invalidate_caches()
        n_steps.append(len(train(("WARM_UP = 2", "from my_settings import WARM_UP"))[0]))
        del sys.modules["my_settings"]
    assert n_steps == [10, 0, 10]


@pytest.mark.parametrize(("values", "reason"), [({"lr": 0.2}, "with other settings"), ({}, "on other data")])
def test_a_checkpoint_that_is_copied_into_another_run_is_not_used(train, values, reason, tmp_path, capsys):
    other_data = None if values else ("seed {plan.seed}", "other")
    train()
    train(other_data, out="other", **values)
    (tmp_path / "run/toy/checkpoints/line.pt").replace(tmp_path / "other/toy/checkpoints/line.pt")
    assert len(train(other_data, out="other", **values)[0]) == 10 and reason in capsys.readouterr().out


def test_after_an_upgrade_a_reworded_loop_resumes_with_a_notice_and_is_then_tied_to_its_code(
    train, monkeypatch, capsys
):
    train(stop_at=6)
    monkeypatch.setattr(checkpoints, "VERSIONS", "a later one")
    assert train(("loss.backward()", "loss.sum().backward()"), stop_at=8)[0] == [6, 7]
    assert capsys.readouterr().out.count("its code cannot be compared") == 1
    assert len(train((".square()", ".abs()"))[0]) == 10


def test_a_truncated_checkpoint_is_set_aside(train, tmp_path, capsys):
    losses = train()[1]["losses"]
    file = tmp_path / "run/toy/checkpoints/line.pt"
    file.write_bytes(file.read_bytes()[:500])
    assert train()[1]["losses"] == losses and "is damaged" in capsys.readouterr().out


def test_a_checkpoint_from_a_later_version_is_refused_and_left_alone(train, tmp_path):
    train()
    file = tmp_path / "run/toy/checkpoints/line.pt"
    storage.save(file, storage.load(file) | {"format": 4})
    with pytest.raises(ValueError, match="format 4.*Upgrade"):
        train()
    assert file.exists()


def test_the_generator_of_a_gpu_is_saved_and_restored(tmp_path, monkeypatch):
    state, restored = torch.arange(3), []
    gpu = types.SimpleNamespace(get_rng_state=lambda _: state, set_rng_state=lambda saved, _: restored.append(saved))
    monkeypatch.setattr(torch, "get_device_module", lambda _: gpu)
    for device in ("cuda", "cuda", "mps"):
        list(checkpoints.Loop(tmp_path / "loop.pt", 2, {}, {}, device=torch.device(device)))
    assert len(restored) == 1 and torch.equal(restored[0], state)


@pytest.mark.parametrize(("on_drive", "n_saves"), [(False, 12), (True, 2)])
def test_two_minutes_of_training_save_twice_on_drive(on_drive, n_saves, tmp_path, monkeypatch):
    clock, saves = [0], []
    monkeypatch.setattr(checkpoints, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(storage, "save", lambda *arguments: saves.append(arguments))
    monkeypatch.setattr(colab, "DRIVE", tmp_path / "drive")
    for _ in checkpoints.resumable(tmp_path / ("drive" if on_drive else "disk") / "loop.pt", 120, {}, {}):
        clock[0] += 1
    assert len(saves) == n_saves


def own_row(session):
    session.run(session.find("your_scores ="))
    return json.loads((session["run"].folder / "run.json").read_text())["claims"]["toy.error@quick"]


def test_a_run_made_longer_at_a_constant_rate_is_the_long_run(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, unbroken = train(out="unbroken", n_steps=20)
    train()
    before = (tmp_path / "run/toy/checkpoints/line.pt").read_bytes()
    train(out="longer", resume_from=str(tmp_path / "run"), n_steps=20, stop_at=13)
    taken, longer = train(out="longer", resume_from=str(tmp_path / "run"), n_steps=20)
    assert taken == list(range(13, 20)) and longer["losses"] == unbroken["losses"]
    assert own_row(longer)["verdict"] == own_row(unbroken)["verdict"] != "not comparable"
    record = json.loads((tmp_path / "longer/toy/run.json").read_text())
    assert record["from"] == "run/toy" and "--from run" in record["command"]
    assert (tmp_path / "run/toy/checkpoints/line.pt").read_bytes() == before


def test_a_schedule_is_rebuilt_for_the_new_length_and_takes_the_verdict_away(train, tmp_path):
    _, unbroken = train(out="unbroken", n_steps=20, decay=True)
    _, short = train(decay=True)
    _, longer = train(out="longer", resume_from=str(tmp_path / "run"), n_steps=20, decay=True)
    assert longer["losses"][:10] == short["losses"]
    assert [rate for _, rate in longer["losses"][10:]] == pytest.approx([rate for _, rate in unbroken["losses"][10:]])
    assert "schedule was rebuilt after step 10" in own_row(longer)["reason"]


def test_a_schedule_that_is_flat_is_no_departure(train, tmp_path):
    flat = ("(optimiser, plan.n_steps)", "(optimiser, plan.n_steps, eta_min=plan.lr)")
    train(flat, decay=True)
    taken, longer = train(flat, out="longer", resume_from=str(tmp_path / "run"), n_steps=20, decay=True)
    assert taken == list(range(10, 20)) and longer["yours"].about["continued"] is None


def test_a_stopped_run_that_is_past_the_new_length_is_scored_as_it_stands(train, tmp_path):
    train(stop_at=23, n_steps=50)
    taken, scored = train(out="scored", resume_from=str(tmp_path / "run"), n_steps=20)
    assert taken == [] and len(scored["losses"]) == 23 and "after 23 steps and not 20" in own_row(scored)["reason"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(lr=0.2), ParameterError, "lr=0.1, not 0.2.*n_steps, n_test"),
        (dict(edit=(".square()", ".abs()")), ValueError, "made by other code"),
        (dict(out="run", n_steps=10), FileExistsError, "from=None"),
    ],
)
def test_only_the_lengths_may_change(train, options, error, message, tmp_path):
    train()
    with pytest.raises(error, match=message):
        train(**dict(out="longer", resume_from=str(tmp_path / "run"), n_steps=20) | options)
