"""What each release stored still opens whole, and the last release's commands, parameters and claims still hold.

tests/release has a folder for each release, named by its commit. kept.json has the first scores of each claim. It has
none where the weights or features have changed since, where a download is needed, or rounding decides the score.
"""

import base64
import json
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from in_process import Session, draw_nothing
from toy import write_notebook

from fslkit import cli, maml
from fslkit.runs import claims, layout, notebooks, report, scores, storage

RELEASES = Path(__file__).parent / "release"
KEPT = json.loads((RELEASES / "24d870b/kept.json").read_bytes())
STORED_RUN = dict(profile="smoke", n_steps=12, n_features=4, batch_size=4)


@pytest.fixture(params=["11a07d3", "24d870b"])
def stored(request, tmp_path):
    """A finished run of moca_sinusoid, and the same run stopped halfway."""
    with tarfile.open(RELEASES / request.param / "stored.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("name", KEPT["parameters"])
def test_every_notebook_keeps_its_parameters_and_their_defaults(name):
    old, new = KEPT["parameters"][name], notebooks.defaults(notebooks.find(name))
    assert {key: new.get(key, "gone") for key in old} == old


@pytest.mark.parametrize("command", KEPT["flags"])
def test_every_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    words = capsys.readouterr().out.replace(",", " ").split()
    assert [flag for flag in KEPT["flags"][command] if flag not in words] == []


@pytest.mark.parametrize("name", KEPT["smoke"])
def test_a_seeded_smoke_run_on_the_real_data_gives_the_same_scores(name, real, monkeypatch, tmp_path):
    for data in ("omniglot", "moca-study", "cifar-fs"):
        real(data)
    draw_nothing(monkeypatch)
    Session(name, profile="smoke", out=str(tmp_path)).run()
    assert list(pd.read_csv(tmp_path / "claims.csv"))[: len(KEPT["columns"])] == KEPT["columns"] == claims.COLUMNS[:-1]
    samples = pd.read_csv(tmp_path / name / "samples.csv").groupby("claim").value.agg(list)
    assert [claim for claim in KEPT["smoke"][name] if claim not in samples] == []
    for claim, first_scores in KEPT["smoke"][name].items():
        assert samples[claim][: len(first_scores)] == pytest.approx(first_scores, rel=0.02, abs=0.02), claim


def test_the_stored_scores_begin_with_those_of_a_seeded_saved_run():
    kept = {claim: first for notebook in KEPT["saved"].values() for claim, first in notebook.items() if first}
    stored = [each for file in scores.STORED.glob("*.pt") for each, _ in scores._read(file, 0) if each.claim in kept]
    assert len(stored) >= 6
    for each in stored:
        if len(each.values) == 1:
            assert each.values[0, :5].tolist() == pytest.approx(kept[each.claim], rel=1e-3, abs=1e-3), each.claim


def test_a_stored_record_and_its_weights_open_whole(stored):
    folder = stored / "finished/moca_sinusoid"
    assert layout.find_run(str(folder.parent), "moca_sinusoid") == (
        folder,
        json.loads((folder / "run.json").read_bytes()),
    )
    written = torch.load(folder / "weights/alpaca.pt", weights_only=True)
    state, about = storage.load_weights(folder / "weights/alpaca.pt")
    torch.testing.assert_close(state, written["state"], rtol=0, atol=0)
    assert about == written["about"]


def test_maml_weights_of_the_first_layout_restore():
    about, shapes = map(json.loads((RELEASES / "11a07d3/maml_weights.json").read_bytes()).get, ("about", "shapes"))
    state = {name: torch.randn(shape) for name, shape in shapes.items()}
    model, recipe = maml.restore(state, about)
    torch.testing.assert_close({name: model.state_dict()[name] for name in state}, state, rtol=0, atol=0)
    assert {name: getattr(recipe, name) for name in about["recipe"]} == about["recipe"]


def test_the_report_is_rebuilt_from_a_stored_folder(stored):
    root, folder = stored / "finished", stored / "finished/moca_sinusoid"
    for page in folder.glob("*.html"):
        page.unlink()  # so that the report shows the figures itself
    old, before = pd.read_csv(root / "claims.csv"), contents(folder)
    report.write(root)
    pd.testing.assert_frame_equal(pd.read_csv(root / "claims.csv")[list(old)], old)
    page = (root / "report.html").read_text(encoding="utf-8")
    media = list(folder.glob("figures/*.png"))
    assert len(media) >= 3 and all(base64.b64encode(before[path]).decode() in page for path in media)
    assert all(claim in page for claim in old.claim) and contents(folder) == before


def test_the_same_command_leaves_a_stored_finished_run_as_it_is(stored):
    root, folder = stored / "finished", stored / "finished/moca_sinusoid"
    before = contents(folder)
    values = [word for name, value in STORED_RUN.items() for word in ("-p", name, str(value))]
    assert cli.main(["run", "moca_sinusoid", *values, "--out", str(root)]) == 0
    assert contents(folder) == before


def test_a_stored_checkpoint_resumes_with_a_notice_and_ends_where_the_release_did(stored, monkeypatch, capsys):
    draw_nothing(monkeypatch)
    folder, unbroken = (stored / run / "moca_sinusoid" for run in ("unfinished", "finished"))
    # Starting afresh would reach the same weights, so mark a loss that only the checkpoint can supply.
    checkpoint = torch.load(folder / "checkpoints/alpaca.pt", weights_only=True)
    assert checkpoint["format"] in (1, 2) and (checkpoint["done"], checkpoint["n_steps"]) == (6, 12)
    checkpoint["parts"]["losses"][0] = 123.0
    torch.save(checkpoint, folder / "checkpoints/alpaca.pt")

    session = Session("moca_sinusoid", **STORED_RUN, out=str(folder.parent))
    session.run(last=session.find("def train"))
    ours, theirs = (storage.load_weights(each / "weights/alpaca.pt").state for each in (folder, unbroken))
    torch.testing.assert_close({key: ours[key] for key in theirs}, dict(theirs), rtol=0, atol=5e-4)
    ours, theirs = (pd.read_csv(each / "history_train.csv").loss.tolist() for each in (folder, unbroken))
    assert ours == pytest.approx([123.0, *theirs[1:]], rel=1e-3)
    assert "its code cannot be compared" in capsys.readouterr().out


def test_a_copy_of_an_earlier_notebook_is_refused_with_the_upgrade_step(tmp_path, capsys):
    copy = write_notebook(tmp_path / "mine.ipynb", ["seed = 0", "from fslkit.protocols import moca_sinusoid"])
    assert cli.main(["run", str(copy), "--out", str(tmp_path / "out")]) == 2
    assert "fresh copy" in capsys.readouterr().err
