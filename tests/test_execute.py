"""`fslkit run` and `make test-gpu`, on small notebooks."""

import importlib.util
import io
import socket
import subprocess
import sys
import threading

import pytest
import toy
from jupyter_client.manager import AsyncKernelManager

from fslkit import _files, cli
from fslkit.runs import batch, execute, lanes, layout, notebooks

OPEN = "import fslkit\nrun, plan = fslkit.open_run(globals())"


def write_notebook(path, *cells, parameters="size = 1"):
    path.parent.mkdir(exist_ok=True)
    return toy.write_notebook(path, [parameters, *cells])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


def test_one_failure_leaves_the_others_to_finish_on_this_interpreter(tmp_path, monkeypatch, capsys):
    fails = write_notebook(tmp_path / "a_fails.ipynb", "import json\njson.loads('<on purpose>')")
    works = write_notebook(tmp_path / "b_works.ipynb", "import sys\nprint(sys.executable.encode().hex(), out)")
    _files.write_text(tmp_path / "kernels/python3/kernel.json", '{"argv": ["another-python"], "language": "python"}')
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    _files.write_text(tmp_path / "out/a_fails/a_fails.ipynb", "an earlier success")

    assert cli.main(["run", str(fails), str(works), "--out", str(tmp_path / "out")]) == 1
    printed = capsys.readouterr()
    assert "JSONDecodeError" in printed.err and "JSONDecodeError" in (tmp_path / "out/report.html").read_text()
    assert "[1/2] a_fails: FAILED\n[2/2] b_works: done in" in printed.out
    assert (tmp_path / "out/a_fails/a_fails.ipynb").read_text() == "an earlier success"
    assert sys.executable.encode().hex() in (tmp_path / "out/b_works/b_works.html").read_text()
    assert "json/decoder.py" in (tmp_path / "out/a_fails/a_fails.failed.ipynb").read_text()
    everything = b"".join(contents(tmp_path / "out").values()).decode()
    assert str(tmp_path) not in everything and sys.base_prefix + "/" not in everything


def test_a_run_ends_with_its_answer_names_no_folder_and_outlasts_a_refused_command(tmp_path, monkeypatch, capsys):
    home = tmp_path / "home of ann"
    monkeypatch.setenv("HOME", str(home))
    results = "print('chatter', plan.images)\nrun.claim('toy', [1.0, 3.0])\nrun.answer('It is two.')\nrun.finish()"
    source = write_notebook(home / "toy.ipynb", OPEN, results, parameters="size = 1\nimages = ''")
    command = ["run", str(source), "-p", "images", str(home / "scans"), "--out", str(home / "out")]
    assert cli.main(command) == 0
    printed = capsys.readouterr().out
    assert "chatter" not in printed and "toy. It is two." in printed and printed.endswith("out/report.html\n")
    before = contents(home / "out")
    assert not [path for path, content in before.items() if b"of ann" in content or tmp_path.name.encode() in content]

    assert cli.main([*command, "-p", "size", "2"]) == 1
    assert "other settings" in capsys.readouterr().err and contents(home / "out") == before


def test_a_bad_value_for_another_notebook_leaves_a_finished_folder_alone(tmp_path, capsys):
    layout.write_record(tmp_path / "out/done", {"finished": True, "settings": {}})
    _files.write_text(tmp_path / "out/report.html", "the report")
    before = contents(tmp_path / "out")
    source = write_notebook(
        tmp_path / "toy.ipynb", "class ParameterError(Exception): ...\nraise ParameterError('Bad.')"
    )
    assert cli.main(["run", str(source), "--out", str(tmp_path / "out")]) == 1
    assert "toy failed. Bad." in capsys.readouterr().err and contents(tmp_path / "out") == before


def test_a_kernel_whose_port_is_taken_is_started_again(tmp_path, monkeypatch):
    start, n_starts = AsyncKernelManager.start_kernel, []

    async def first_on_a_taken_port(manager, **options):
        if not n_starts:
            manager.cache_ports, manager.shell_port = False, taken.getsockname()[1]
        n_starts.append(1)
        await start(manager, **options)

    monkeypatch.setattr(AsyncKernelManager, "start_kernel", first_on_a_taken_port)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert execute.execute(write_notebook(tmp_path / "toy.ipynb"), {}, tmp_path / "out/toy") is None
    assert len(n_starts) == 2


def test_a_kernel_that_never_starts_is_one_failed_notebook(tmp_path, monkeypatch):
    monkeypatch.setattr(execute, "get_kernel_dict", lambda: {"argv": [str(tmp_path / "no-python")]})
    sources = [str(write_notebook(tmp_path / f"{name}.ipynb")) for name in "ab"]
    assert cli.main(["run", *sources, "--out", str(tmp_path / "out")]) == 1
    assert (tmp_path / "out/report.html").read_text().count("did not start, in 3 tries") == 2


def test_from_takes_the_other_runs_settings_and_p_wins(tmp_path, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(execute, "execute", lambda source, values, *_: calls.append(values))
    source = str(write_notebook(tmp_path / "toy.ipynb", parameters="size = 1\nn_steps = 2"))
    settings = {"profile": "full", "size": 7, "n_steps": 5}
    layout.write_record(tmp_path / "old/toy", {"notebook": "toy", "finished": False, "settings": settings})
    words = ["--from", str(tmp_path / "old"), "--out", str(tmp_path / "new")]
    assert cli.main(["run", source, "-p", "n_steps", "9", *words]) == 0
    assert calls == [settings | {"n_steps": "9", "resume_from": str(tmp_path / "old/toy"), "out": words[-1]}]
    assert cli.main(["run", source, str(write_notebook(tmp_path / "other.ipynb")), *words]) == 2
    assert "one notebook" in capsys.readouterr().err


@pytest.mark.parametrize("profile", ["quick", "saved", "full"])
def test_the_time_of_a_run_is_announced(profile):
    sources = [notebooks.find(name) for name in notebooks.in_reading_order()]
    assert "takes about" in batch._expected_time([batch._seconds(each, profile) for each in sources], profile)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_one_line_on_a_terminal_and_seldom_in_a_log(is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", screen)
    with batch._Progress("toy") as progress:
        progress.write("\r10%\r20%")
        assert ("toy: 20%" in screen.getvalue()) == is_terminal
        monkeypatch.setattr(batch, "SECONDS_BETWEEN_LOGGED_LINES", -1)
        progress.write("\r30%")
    assert "toy: 30%" in screen.getvalue() and ("\n" in screen.getvalue()) != is_terminal


def test_two_notebooks_run_at_a_time_unless_the_user_has_set_the_threads(monkeypatch):
    monkeypatch.setattr(lanes, "CPU_COUNT", 4)
    both = threading.Barrier(2, timeout=60)

    def run(name, environment):
        if environment:
            both.wait()
        return environment.get("OMP_NUM_THREADS")

    assert dict(lanes.as_they_finish(dict(a=1, b=2), run, "saved")) == {"a": None, "b": None}
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert dict(lanes.as_they_finish(dict(a=1, b=2), run, "full")) == {"a": None, "b": None}
    assert dict(lanes.as_they_finish(dict(a=1, b=2), run, "saved")) == {"a": "2", "b": "2"}


def test_in_lanes_the_longest_notebooks_start_first_and_else_they_keep_their_order(monkeypatch):
    monkeypatch.setattr(lanes, "CPU_COUNT", 2)
    monkeypatch.delenv("OMP_NUM_THREADS")
    seconds, started, in_pairs = dict(a=1, b=0, c=9, d=5), [], threading.Barrier(2, timeout=60)

    def run(name, _):
        started.append(name)
        in_pairs.wait()

    list(lanes.as_they_finish(seconds, run, "quick"))
    assert set(started[:2]) == {"c", "d"}
    assert list(dict(lanes.as_they_finish(seconds, lambda *_: None, "full"))) == list("abcd")


@pytest.fixture
def check_gpu():
    spec = importlib.util.spec_from_file_location("check_gpu", _files.HOME / "tools/check_gpu.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_gpu_check_fails_without_a_gpu(check_gpu, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    with pytest.raises(SystemExit, match="no GPU"):
        check_gpu.main([])


def test_the_gpu_check_names_what_fails_or_differs_and_keeps_to_its_time(check_gpu, tmp_path, monkeypatch):
    scores = {"cpu": dict(near=90, far=90, error=0.5, lost=1), "cuda": dict(near=91, far=87, error=0.52, lost=None)}

    def pretend(source, values, folder, environment):
        assert environment["FSLKIT_OFFLINE"] == "1"
        if source.stem == "broken" and values["device"] == "cuda":
            return "Wrong device."
        found = scores[values["device"]].items()
        rows = {name: {"measured": score, "unit": "" if name == "error" else "%"} for name, score in found}
        layout.write_record(folder, {"claims": rows, "device": "a card", "seconds": 12, "loop_seconds": {"a": 7}})

    monkeypatch.setattr(execute, "execute", pretend)
    sources = [write_notebook(tmp_path / f"{name}.ipynb") for name in ("broken", "toy")]
    faults = check_gpu.check(sources, "cuda", tmp_path)
    assert [fault.split()[0] for fault in faults] == ["broken", "error", "far", "lost"]
    assert "|toy|acard|12|12|12|7|" in (tmp_path / "timings.md").read_text().replace(" ", "")
    check_gpu.check(sources, "cuda", tmp_path, seconds=0)
    assert "no time left" in (tmp_path / "timings.md").read_text()


def test_the_command_leaves_torch_and_its_memory_to_the_kernels():
    code = "import sys, fslkit.runs.batch; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
