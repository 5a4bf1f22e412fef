"""The kit away from its checkout: as a wheel, and on a stand-in for Colab."""

import os
import subprocess
import sys
import types
from importlib import metadata

import pytest

from fslkit import _files, cli
from fslkit.runs import notebooks

SET_UP = notebooks.code_cells(notebooks.find("maml_omniglot"))[0]


def test_every_notebook_opens_with_the_same_set_up_which_does_nothing_here(capsys):
    assert {notebooks.code_cells(notebooks.find(name))[0] for name in _files.notebook_names()} == {SET_UP}
    environment, names = dict(os.environ), {}
    exec(SET_UP, {}, names)
    assert set(names) == {"SOURCE", "KEEP_ON_DRIVE"} and os.environ == environment and not capsys.readouterr().out


@pytest.fixture
def colab(tmp_path, monkeypatch):
    """Runs the set-up cell as if the kit were not installed. Returns what it asked of Drive and pip."""
    calls = []
    module = types.SimpleNamespace(drive=types.SimpleNamespace(mount=calls.append))
    monkeypatch.setitem(sys.modules, "google", types.ModuleType("google"))
    monkeypatch.setitem(sys.modules, "google.colab", module)
    monkeypatch.setattr(metadata, "distributions", lambda name: iter([]))
    monkeypatch.setattr(
        subprocess, "run", lambda words, **_: calls.append(words[4:]) or types.SimpleNamespace(returncode=0)
    )
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("FSLKIT_RUNS", "")
    monkeypatch.chdir(tmp_path)

    def run(source="", keep=False):
        exec(SET_UP.replace('SOURCE = ""', f"SOURCE = {source!r}").replace("DRIVE = False", f"DRIVE = {keep}"), {})
        return calls

    return run


def test_colab_needs_a_source_and_finds_an_uploaded_wheel(colab, tmp_path, capsys):
    with pytest.raises(RuntimeError, match="Upload fslkit's wheel"):
        colab()
    (tmp_path / "fslkit-0.1.0-py3-none-any.whl").touch()
    ((kit, pin, *_),) = colab()
    assert (kit, pin) == ("fslkit-0.1.0-py3-none-any.whl", f"torch=={metadata.version('torch')}")
    printed = capsys.readouterr().out
    assert "no GPU" in printed and "Tick KEEP_ON_DRIVE" in printed


@pytest.mark.parametrize(
    ("source", "given"),
    [("file:///repository", "git+file:///repository"), ("/content/drive/MyDrive/kit", "/content/drive/MyDrive/kit")],
)
def test_colab_keeps_runs_on_drive(colab, source, given):
    mounted, (kit, *_) = colab(source, keep=True)
    assert (mounted, kit) == ("/content/drive", given)
    assert str(_files.runs_folder()) == "/content/drive/MyDrive/fslkit"


def test_copies_never_replace_an_edit_and_are_run_by_their_path(tmp_path):
    (tmp_path / "maml_omniglot.ipynb").write_text("my edit")
    assert cli.main(["notebooks", str(tmp_path)]) == 0
    assert (tmp_path / "maml_omniglot.ipynb").read_text() == "my edit" and len(list(tmp_path.iterdir())) == 6
    renamed = (tmp_path / "moca_sinusoid.ipynb").rename(tmp_path / "mine.ipynb")
    assert notebooks.find(str(renamed)) == renamed and notebooks.run_name(renamed) == "moca_sinusoid"
    with pytest.raises(FileNotFoundError):
        notebooks.find(str(tmp_path / "moca_sinusoid.ipynb"))
