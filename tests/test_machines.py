"""The kit on other people's machines: full disks, read-only folders, old consoles, old Pythons, and kills."""

import ast
import errno
import io
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from fslkit import _files, cli

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BOUNDS = dict(line.split(">=") for line in PROJECT["dependencies"])
DAY = 24 * 60 * 60


def normalised(name):
    return name.lower().replace("_", "-")


def test_conda_and_pip_ask_for_the_same_versions():
    listed = re.findall(r"^  - ([\w-]+)>=(\S+)$", (ROOT / "environment.yml").read_text(), re.MULTILINE)
    pip_names = {
        "dask-core": "dask",
        "matplotlib-base": "matplotlib",
        "nbconvert-core": "nbconvert",
        "pytorch": "torch",
    }
    conda = {pip_names.get(name, normalised(name)): bound for name, bound in listed}
    assert conda == BOUNDS | {"python": PROJECT["requires-python"].removeprefix(">=")}


def test_colab_satisfies_every_lower_bound():
    pins = re.findall(r"^([\w-]+)==(\S+)$", (ROOT / "constraints/colab.txt").read_text(), re.MULTILINE)
    pins = {normalised(name): Version(pin) for name, pin in pins}
    assert {"torch", "ipython", "ipywidgets"} <= pins.keys() & BOUNDS.keys()
    assert not [name for name, pin in pins.items() if pin < Version(BOUNDS.get(name, "0"))]


def test_every_package_that_the_source_imports_is_declared():
    modules = set()
    for path in _files.PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.split(".")[0])
    modules -= {*sys.stdlib_module_names, "fslkit", "google", "learn2learn"}  # Colab's own, and an optional one
    distributions = {"PIL": "pillow", "sklearn": "scikit-learn"}
    assert {distributions.get(module, normalised(module)) for module in modules} - BOUNDS.keys() == set()


def test_the_version_is_printed_without_importing_torch():
    code = "import sys; sys.modules['torch'] = None; from fslkit import cli; cli.main(['--version'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"fslkit {metadata.version('fslkit')}\n"), done.stderr


def test_a_cp1252_console_gets_an_escape_for_what_it_lacks(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    monkeypatch.setattr(cli, "_notebooks", lambda options: print("λ = 1 ± 2", end="") or 0)
    assert cli.main(["notebooks"]) == 0
    assert console.buffer.getvalue().decode("cp1252") == "\\u03bb = 1 ± 2"


@pytest.fixture
def read_only(monkeypatch):
    """No folder can be made. Permissions would not do, as root ignores them."""

    def refuse(path, *args, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    monkeypatch.setattr(Path, "mkdir", refuse)


def test_a_read_only_checkout_names_the_settings_that_move_runs(read_only):
    with pytest.raises(OSError, match=r"Read-only.* --out or FSLKIT_RUNS\.$"):
        _files.make_folder(_files.runs_folder() / "quick-1")


def save_to_open_file(tensor, path):
    with path.open("wb") as file:
        torch.save(tensor, file)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize(("write", "size"), [(torch.save, 10**6), (save_to_open_file, 10**6), (save_to_open_file, 1)])
def test_a_full_disk_names_the_file_and_the_remedy_and_spares_the_old_file(write, size, tmp_path):
    path = tmp_path / "checkpoint.pt"
    path.write_text("old")
    with pytest.raises(OSError, match=r"checkpoint\.pt: .*Free some space.*\.$"), _files.atomic(path) as draft:
        draft.symlink_to("/dev/full")
        write(torch.ones(size), draft)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize(
    "write", [torch.save, save_to_open_file, lambda tensor, path: path.write_bytes(tensor.numpy())]
)
def test_a_file_that_is_too_large_is_named(write, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"big\.pt: .*large"), _files.atomic(tmp_path / "big.pt") as draft:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, limits[1]))
        try:
            write(torch.ones(10**6), draft)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_file_that_a_reader_holds_open_is_waited_for_and_then_named(tmp_path, monkeypatch):
    path, replace, refusals = tmp_path / "claims.csv", os.replace, [1, 2]

    def as_on_windows(draft, target):
        if refusals:
            refusals.pop()
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(draft, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    _files.write_text(path, "first")
    refusals += range(100)
    with pytest.raises(OSError, match=r"claims\.csv: .*open in another program"):
        _files.write_text(path, "second")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "first"


def test_a_command_replaces_only_what_it_wrote_and_nobody_has_changed(tmp_path):
    table, plot = tmp_path / "new" / "out.csv", tmp_path / "new" / "out.png"

    def refuses(command, *paths):
        with pytest.raises(OSError, match=paths[-1].name), _files.claim_outputs(command, *paths):
            pytest.fail("the work began")

    with pytest.raises(ZeroDivisionError), _files.claim_outputs("stream", table, plot):
        table.write_text("written before a failure")
        raise ZeroDivisionError
    with _files.claim_outputs("stream", table, plot):
        table.write_text("second")
    refuses("firth", table)
    refuses("stream", table.parent)
    refuses("stream", table, shutil.copyfile(table, plot))
    table.write_text("edited")
    refuses("stream", table)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("in /home/ann/my run/toy/a.png.", "in ./toy/a.png."),
        ("'/home/ann/photos', /home/ann.", "'~/photos', ~."),
        ("\x1b[0;32m/home/ann/a.py:3 file:///home/ann/a", "\x1b[0;32m~/a.py:3 file://~/a"),
        ("/mnt/ann/scans/1.png", ".../scans/1.png"),
        ("/home/anna https://example.org/home/ann 1/2", "/home/anna https://example.org/home/ann 1/2"),
    ],
)
def test_text_loses_this_machines_folders(text, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    others = _files.folders_of(["/mnt/ann/scans", "/top", "relative/path", 3])
    assert _files.without_paths({"a": [text, 1]}, Path("/home/ann/my run"), others) == {"a": [expected, 1]}


@pytest.mark.parametrize("error", [RuntimeError("shapes differ"), ConnectionResetError(errno.ECONNRESET, "reset")])
def test_other_errors_are_not_blamed_on_the_disk(error, tmp_path):
    with pytest.raises(type(error)) as caught, _files.atomic(tmp_path / "file"):
        raise error
    assert caught.value is error


def test_a_write_clears_what_a_killed_writer_left_and_spares_a_live_one(tmp_path):
    code = (
        "import pathlib, sys; from fslkit import _files\n"
        "with _files.atomic(pathlib.Path(sys.argv[1])) as draft: draft.touch(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "theirs"], **pipes) as writer:
        writer.stdout.readline()
        (scratch,) = tmp_path.iterdir()
        for path in (scratch, scratch / "theirs"):
            os.utime(path, (0, 0))
        _files.write_text(tmp_path / "mine", "")
        assert (scratch / "theirs").exists()
        writer.kill()
    _files.write_text(tmp_path / "mine", "")
    assert list(tmp_path.iterdir()) == [tmp_path / "mine"]


@pytest.mark.parametrize(
    ("prefix", "days", "kept"),
    [(".partial-0a1b2c3d-99999999-", 0.5, True), (".partial-0a1b2c3d-1-", 2, False), (".partial-", 2, False)]
    + [(".partial-notes-", 2, True)],
)
def test_the_scratch_of_another_machine_is_cleared_after_a_silent_day(prefix, days, kept, tmp_path):
    scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=tmp_path))
    (scratch / "draft").touch()
    os.utime(scratch / "draft", (time.time() - days * DAY,) * 2)
    os.utime(scratch, (0, 0))
    _files.write_text(tmp_path / "mine", "")
    assert scratch.exists() == kept


@pytest.fixture
def make(tmp_path):
    """Runs the Makefile in an empty project, with only the programs that `program` puts on the PATH."""
    if not shutil.which("make"):
        pytest.skip("needs make")
    (tmp_path / "bin").mkdir()
    (tmp_path / "constraints").mkdir()
    for name in ("Makefile", "pyproject.toml", "constraints/colab.txt"):
        shutil.copy(ROOT / name, tmp_path / name)
    for name in ("cp", "echo", "mkdir", "rm", "touch"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    command, environment = [shutil.which("make"), "--silent"], {"PATH": str(tmp_path / "bin")}
    return lambda *words: subprocess.run(
        [*command, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


def fake_python(path, fails_on="nothing"):
    """A Python that fails when its arguments match a shell pattern. As with a real one, only --clear replaces it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f'#!/bin/sh\ncase "$*" in\n{fails_on}) exit 1;;\n'
        '"-m venv --clear .venv") rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python;;\nesac\n'
    )
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("fails_on", "remedy"), [("*version_info*", "make PYTHON=python3.11"), ("*ensurepip*", "apt install python3-venv")]
)
def test_make_refuses_an_unfit_python_with_the_remedy_and_leaves_nothing(fails_on, remedy, make, tmp_path):
    fake_python(tmp_path / "bin/python3", fails_on)
    done = make(".venv/.fslkit")
    assert done.returncode and remedy in done.stderr.splitlines()[0] and not (tmp_path / ".venv").exists()
    fake_python(tmp_path / "bin/python3.11")
    assert make(".venv/.fslkit", "PYTHON=python3.11").returncode == 0


@pytest.mark.parametrize(("fails_on", "kept"), [("*version_info*", False), ("*pip*", False), ("nothing", True)])
def test_make_replaces_a_half_made_venv_and_keeps_a_usable_one(fails_on, kept, make, tmp_path):
    fake_python(tmp_path / "bin/python3")
    fake_python(tmp_path / ".venv/bin/python", fails_on)
    (tmp_path / ".venv/package").touch()
    assert make(".venv/.fslkit").returncode == 0
    assert (tmp_path / ".venv/.fslkit").exists() and (tmp_path / ".venv/package").exists() == kept


def test_make_replaces_a_venv_whose_python_is_gone(make, tmp_path):
    fake_python(tmp_path / "bin/python3")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(tmp_path / "removed")
    (tmp_path / ".venv/.fslkit").touch()
    assert make(".venv/.fslkit").returncode == 0 and (tmp_path / ".venv/bin/python").exists()


def test_make_test_colab_says_where_to_get_its_python(make):
    done = make("test-colab")
    assert done.returncode and re.search("python3.13.* or micromamba", done.stderr.splitlines()[0])
