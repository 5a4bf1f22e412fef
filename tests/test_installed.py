"""The kit away from its checkout: as a wheel, and on a stand-in for Colab."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fslkit import _files, cli
from fslkit.runs import notebooks

SET_UP = notebooks.code_cells(notebooks.find("start_here"))[0]
WHEEL = "fslkit-1.0-py3-none-any.whl"


@pytest.fixture
def colab(tmp_path, monkeypatch):
    """`run` runs the set-up cell in an empty folder. `asked` gathers what it asks of Drive, the browser and pip."""
    asked, mount = [], tmp_path / "drive"
    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")
    drive = SimpleNamespace(mount=lambda where: asked.append("mount"))
    files = SimpleNamespace(upload=lambda: asked.append("upload"))
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(drive=drive, files=files))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("FSLKIT_RUNS", "")

    def pip(command, **_):
        asked.append(command[3:])
        return SimpleNamespace(returncode=int("broken" in command), stderr="pip's own reason")

    def run(source="", keep=False, shell="google.colab._shell.Shell"):
        asked.clear()
        cell = SET_UP.replace('SOURCE = ""', f"SOURCE = {source!r}").replace("DRIVE = False", f"DRIVE = {keep}")
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", pip)
            exec(cell.replace('"/content/drive"', repr(str(mount))), {"get_ipython": lambda: shell})

    return SimpleNamespace(run=run, asked=asked, mount=mount)


def test_every_notebook_opens_with_the_same_set_up_which_does_nothing_here(colab, capsys):
    assert {notebooks.code_cells(notebooks.find(name))[0] for name in _files.notebook_names()} == {SET_UP}
    colab.run(keep=True, shell="ipykernel")
    assert not colab.asked and not os.environ["FSLKIT_RUNS"] and not capsys.readouterr().out


def test_colab_installs_the_latest_upload_under_a_name_that_pip_takes(colab, capsys):
    Path(WHEEL).write_text("first")
    os.utime(WHEEL, (0, 0))
    Path(WHEEL.replace(".whl", " (1).whl")).write_text("second")
    colab.run()
    assert colab.asked == [["uninstall", "--yes", "fslkit"], ["install", f"wheels/{WHEEL}"]]
    assert Path("wheels", WHEEL).read_text() == "second"
    printed = capsys.readouterr().out
    assert "no GPU" in printed and "Tick KEEP_ON_DRIVE" in printed


def test_the_wheel_on_drive_outlives_a_disconnect(colab):
    Path(WHEEL).write_text("wheel")
    colab.run(keep=True)
    Path(WHEEL).unlink()
    colab.run(keep=True)
    assert "upload" not in colab.asked and Path(colab.asked[-1][1]).read_text() == "wheel"


@pytest.mark.parametrize("source", ["git+file:///repository", "/content/drive/MyDrive/my kit"])
def test_colab_keeps_runs_on_drive(colab, source):
    colab.run(source, keep=True)
    assert (colab.asked[0], colab.asked[-1]) == ("mount", ["install", source])
    assert _files.runs_folder() == colab.mount / "MyDrive/fslkit"


def test_the_cell_stops_if_there_is_no_wheel_or_pip_fails(colab):
    with pytest.raises(FileNotFoundError, match="Upload fslkit's wheel"):
        colab.run()
    assert colab.asked == ["upload"]
    with pytest.raises(RuntimeError, match="pip's own reason"):
        colab.run("broken")


def test_copies_never_replace_an_edit_and_are_run_by_their_path(tmp_path):
    (tmp_path / "maml_omniglot.ipynb").write_text("my edit")
    assert cli.main(["notebooks", str(tmp_path)]) == 0
    assert (tmp_path / "maml_omniglot.ipynb").read_text() == "my edit"
    assert sorted(path.stem for path in tmp_path.iterdir()) == _files.notebook_names()
    renamed = (tmp_path / "moca_sinusoid.ipynb").rename(tmp_path / "mine.ipynb")
    assert notebooks.find(str(renamed)) == renamed and notebooks.run_name(renamed) == "moca_sinusoid"
    with pytest.raises(FileNotFoundError):
        notebooks.find(str(tmp_path / "moca_sinusoid.ipynb"))
