"""A checkpoint answers for the loop that made it, and for no other."""

import types

import pytest
import torch

from fslkit.runs import checkpoints, colab, storage
from fslkit.runs.opening import Protocol, Setup
from fslkit.runs.run import Run

TOY = Protocol("toy", {}, lambda settings: Setup({}, {}))
CELL = """
WARM_UP = 2
scales = {"early": [1.0, 1.0]}

class Layer(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()

def loss_of(outputs):
    return outputs.square().sum()

torch.manual_seed(0)
model = torch.nn.Sequential(Layer(3, 3), torch.nn.Dropout(0.2))
optimiser = torch.optim.Adam(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [9])
generator, losses = run.generator("data"), []

def train():
    state = dict(model=model, optimiser=optimiser, schedule=schedule, generator=generator, losses=losses)
    for step in run.resumable("loop", 10, **state):
        library.note(step)
        loss = loss_of(model(library.inputs(generator))) * min(1, (step + 1) / WARM_UP)
        loss = loss * scales["early"][step] if step < 2 else loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())

train()
"""


class Stopped(Exception):
    pass


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the cell in a fresh namespace, and returns the steps that it took and its losses."""
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)

    def train(cell=CELL, out="run", stop_at=None, shift=0.0, with_protocol=True):
        taken = []

        def note(step):
            if step == stop_at:
                raise Stopped
            taken.append(step)

        settings = {"profile": "smoke", "seed": 0, "out": str(tmp_path / out), "device": "cpu"}
        run = TOY.open_run(settings)[0] if with_protocol else Run("toy", settings)
        library = types.SimpleNamespace(
            note=note, inputs=lambda generator: torch.randn(4, 3, generator=generator) + shift
        )
        namespace = {"__name__": "__main__", "torch": torch, "run": run, "library": library}
        try:
            exec(cell, namespace)
        except Stopped:
            assert stop_at is not None
        return taken, namespace["losses"]

    return train


@pytest.mark.parametrize("stop_at", [6, None])
def test_an_unchanged_loop_takes_its_last_step_again_and_ends_as_an_unbroken_one(train, stop_at):
    _, unbroken = train(out="unbroken")
    train(stop_at=stop_at)
    commented = CELL.replace("        optimiser.zero_grad()", "\n        # A comment.\n        optimiser.zero_grad()")
    assert train(commented) == (list(range((stop_at or 10) - 1, 10)), unbroken)


@pytest.mark.parametrize("with_protocol", [True, False])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("outputs.square()", "outputs.abs()"),
        ("loss.backward()", "(loss * (-1 if step > 7 else 1)).backward()"),  # acts only late
        ("loss.backward()", "(loss * (-1 if step == 4 else 1)).backward()"),  # only in the middle
        ("WARM_UP = 2", "WARM_UP = 3"),  # only early
        (".tanh()", ".sin()"),
        ("optimiser, [9]", "optimiser, [5]"),  # which loading the checkpoint would have put back
        ("(), 0.1)", "(), 0.2)"),
        ("Layer(3, 3)", "Layer(3, 5)"),
        ('"loop", 10', '"loop", 11'),
    ],
)
def test_an_edited_loop_trains_again_and_the_old_checkpoint_is_kept(train, old, new, with_protocol, tmp_path):
    assert old in CELL
    _, before = train(with_protocol=with_protocol)
    _, edited = train(CELL.replace(old, new), with_protocol=with_protocol)
    assert edited == train(CELL.replace(old, new), out="fresh")[1] != before
    assert storage.load(tmp_path / "run/toy/checkpoints/loop.earlier-1.pt")["parts"]["losses"] == before


def test_an_edit_to_a_list_that_acts_only_early_trains_again(train):
    train()
    assert train(CELL.replace("[1.0, 1.0]", "[1.0, -1.0]"))[0] == list(range(10))


def test_undoing_edits_and_typos_brings_the_checkpoint_back(train):
    train(stop_at=6)
    train(CELL.replace(".tanh()", ".sin()"))
    with pytest.raises(AttributeError):
        train(CELL.replace("optimiser.step()", "optimiser.stpe()"))
    assert train()[0] == [5, 6, 7, 8, 9]


def test_a_change_outside_the_notebook_shows_in_the_replayed_step(train):
    train()
    taken, losses = train(shift=0.01)
    assert taken == [9, *range(10)] and losses == train(shift=0.01, out="fresh")[1]


@pytest.mark.parametrize(("shift", "resumes"), [(0.01, True), (10, False)])
@pytest.mark.parametrize(
    ("fact", "value"),
    [
        ("platform.node", "another"),
        ("torch.cpu._is_avx512_bf16_supported", not torch.cpu._is_avx512_bf16_supported()),
        ("torch.cpu.get_capabilities", {"cpu_name": "another"}),
    ],
)
def test_another_machine_may_round_otherwise_but_not_compute_something_else(
    train, fact, value, shift, resumes, monkeypatch
):
    train(stop_at=6)
    monkeypatch.setattr(fact, lambda: value, raising=False)
    taken, _ = train(shift=shift)
    assert (0 not in taken) == resumes


def test_after_an_upgrade_a_reworded_loop_still_resumes(train, monkeypatch):
    train(stop_at=6)
    monkeypatch.setattr("fslkit.runs._provenance.kit", lambda: "a later one")
    assert train(CELL.replace("loss_of", "objective"))[0] == [5, 6, 7, 8, 9]


def test_a_truncated_checkpoint_is_set_aside(train, tmp_path, capsys):
    _, losses = train()
    file = tmp_path / "run/toy/checkpoints/loop.pt"
    file.write_bytes(file.read_bytes()[:500])
    assert train() == (list(range(10)), losses) and "is damaged" in capsys.readouterr().out


def test_a_checkpoint_from_a_later_version_is_refused_and_left_alone(train, tmp_path):
    train()
    file = tmp_path / "run/toy/checkpoints/loop.pt"
    storage.save(file, storage.load(file) | {"format": 3})
    with pytest.raises(ValueError, match="format 3.*Upgrade"):
        train()
    assert file.exists()


@pytest.mark.parametrize(("on_drive", "n_saves"), [(False, 12), (True, 2)])
def test_two_minutes_of_training_save_twice_on_drive(on_drive, n_saves, tmp_path, monkeypatch):
    clock, saves = [0], []
    monkeypatch.setattr(checkpoints, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(storage, "save", lambda *arguments: saves.append(arguments))
    monkeypatch.setattr(colab, "DRIVE", tmp_path / "drive")
    for _ in checkpoints.resumable(tmp_path / ("drive" if on_drive else "disk") / "loop.pt", 120, {}, {}):
        clock[0] += 1
    assert len(saves) == n_saves
