"""The notebooks, through the entry points that users call, and as a reader of the repository sees them."""

import ast
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from itertools import pairwise

import imageio_ffmpeg
import nbformat
import pandas as pd
import papermill
import psutil
import pytest
import torch
from in_process import Session, make_light
from toy import CELLS, write_notebook

from fslkit import _files, cli
from fslkit.runs import claims, history, kernel, notebooks, parameters, statements, storage

NAMES = _files.notebook_names()
FSLKIT = [sys.executable, "-m", "fslkit"]
OWN = [CELLS[0], CELLS[1].replace('    name="toy",\n', ""), *CELLS[2:5], "run.claim('a', losses[0])", CELLS[6]]


def read(name):
    return nbformat.read(notebooks.find(name), 4)


def check_outputs(notebook):
    shown = [output for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    pictures = [output for output in shown if "image/png" in output.data]
    assert pictures and all(len(output.metadata["image/png"]["alt"]) > 20 for output in pictures)
    assert "widgets" not in notebook.metadata and not any("widget" in kind for each in shown for kind in each.data)
    for before, output in pairwise(shown):
        assert "<video" not in output.data.get("text/html", "") or "image/png" in before.data


def test_the_wheel_runs_every_notebook_without_data_or_network_and_writes_only_here_and_in_the_cache(tmp_path):
    site, home, here = (tmp_path / name for name in ("site", "home", "a folder"))
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target"]
    subprocess.run([*install, site, _files.HOME], check=True)
    installed = set(site.rglob("*"))
    assert {path.stem for path in site.glob("fslkit/notebooks/.shipped/*")} == set(NAMES)
    home.mkdir()
    here.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "HF_"))}
    environment |= {"FSLKIT_DATA": "", "PYTHONPATH": str(site), "HOME": str(home)}
    command = [site / "bin/fslkit", "run", "--profile", "smoke"]
    done = subprocess.run(command, cwd=here, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stdout + done.stderr
    assert set(site.rglob("*")) == installed and {path.name for path in home.iterdir()} <= {".cache", "Library"}

    (root,) = (here / "results/runs").iterdir()
    table, page = pd.read_csv(root / "claims.csv"), (root / "report.html").read_text()
    assert list(table) == claims.COLUMNS and table.claim.is_unique and (table.verdict == "not comparable").all()
    assert ((table.low <= table.measured) & (table.measured <= table.high)).all()
    assert all(claim in page for claim in table.claim) and "Your edit" not in page
    assert all(source.startswith("data:") for source in re.findall(r'src="(.{5})', page))
    assert [file.name for file in root.rglob("*.*") if os.fsencode(tmp_path) in file.read_bytes()] == []
    for name in NAMES:
        record = json.loads((root / name / "run.json").read_text())
        assert record["finished"] and record["format"] == 1 and record["data"]
        assert bool(record["claims"]) == (name != "start_here") and record["command"].startswith(f"fslkit run {name} ")
        assert notebooks.defaults(notebooks.find(name)).keys() - record["settings"] == {"out", "device", "resume_from"}
        assert len(pd.read_csv(root / name / "metrics.csv")) and list((root / name / "figures").glob("*.png"))
        check_outputs(nbformat.read(root / name / f"{name}.ipynb", 4))
        assert 'alt="No description' not in (root / name / f"{name}.html").read_text()
    for name in ("maml_omniglot", "firth_features"):
        assert "This run uses a stand-in" in (root / name / f"{name}.html").read_text() and "on a stand-in" in page
    videos = list(root.glob("*/videos/*.mp4"))
    assert {video.parents[1].name for video in videos} >= {
        "maml_sinusoid",
        "moca_sinusoid",
        "moca_bouncing_balls",
        "moca_images",
    }
    for video in videos:
        about, *frames = imageio_ffmpeg.read_frames(str(video))
        assert about["codec"] == "h264" and len(set(frames)) > 1


def test_a_killed_run_resumes_to_the_same_weights_and_can_be_made_longer(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pause = "        if step == 6 and os.path.exists('hold'):\n            time.sleep(600)\n"
    cells = [cell.replace("        x, y = data(4", f"{pause}        x, y = data(4") for cell in OWN]
    cells[2] += "import os, time\nfslkit.runs.checkpoints.SECONDS_BETWEEN_SAVES = 0"
    write_notebook(tmp_path / "{my} copy.ipynb", cells)
    command, folder = ["run", "{my} copy.ipynb", "--out", "{out}"], tmp_path / "{out}/{my} copy"

    (tmp_path / "hold").touch()
    process = subprocess.Popen([*FSLKIT, *command, "-p", "lr", "0.2"])
    while not (folder / "checkpoints/line.pt").exists() or storage.load(folder / "checkpoints/line.pt")["done"] < 6:
        assert process.poll() is None
        time.sleep(0.1)
    for child in psutil.Process(process.pid).children():
        child.send_signal(signal.SIGKILL)
    assert process.wait() == 1 and "kernel died" in (folder.parent / "report.html").read_text()
    (tmp_path / "hold").unlink()

    record = json.loads((folder / "run.json").read_text())
    assert record["source"] == "{my} copy.ipynb"
    assert cli.main([*shlex.split(record["command"])[1:], "--out", "{out}"]) == 0
    assert "resuming from the checkpoint after 6" in (folder / "{my} copy.html").read_text()
    assert cli.main(["run", "{my} copy.ipynb", "--from", "{out}", "-p", "n_steps", "15", "--out", "longer"]) == 0
    assert "resuming from the checkpoint after 10 of 15" in (tmp_path / "longer/{my} copy/{my} copy.html").read_text()
    unbroken = Session(OWN, lr=0.2, n_steps=15, out="unbroken").run()["model"].state_dict()
    torch.testing.assert_close(storage.load_weights("longer/{my} copy/weights/line.pt").state, unbroken, rtol=0, atol=0)

    before = {path: path.read_bytes() for path in folder.parent.rglob("*.*")}
    write_notebook(tmp_path / "{my} copy.ipynb", OWN)
    assert cli.main([*command, "-p", "lr", "0.2"]) == 1 and "finished run of other code" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in folder.parent.rglob("*.*")}


def test_plain_papermill_refuses_a_misspelt_name_and_names_the_notebook_that_it_ran(tmp_path):
    write_notebook(tmp_path / "mine.ipynb", [OWN[0], "scratch = 1", OWN[1]])
    environment = os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    command = [sys.executable, "-m", "papermill", "mine.ipynb", "done.ipynb", "-p", "out", "out"]
    options = dict(cwd=tmp_path, env=environment, capture_output=True, text=True)
    refused = subprocess.run([*command, "-p", "n_step", "3"], **options)
    assert refused.returncode and "Did you mean 'n_steps'" in refused.stderr and not (tmp_path / "out").exists()
    subprocess.run(command, check=True, **options)
    assert json.loads((tmp_path / "out/mine/run.json").read_text())["source"] == "mine.ipynb"


@pytest.mark.parametrize(
    ("words", "message"),
    [("maml_omniglo", "Did you mean 'maml_omniglot'"), ("-p hazzard 0.1", "Did you mean 'hazard'")],
)
def test_the_command_refuses_unknown_names_at_once(words, message, tmp_path, capsys):
    assert cli.main(["run", *words.split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", *FSLKIT[1:], "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "maml_omniglot" in result.stdout and "torch" not in result.stderr


@pytest.mark.parametrize("name", NAMES)
def test_every_parameter_has_help_and_a_type_and_every_number_a_range(name, monkeypatch, tmp_path):
    cell = notebooks.parameters_cell(notebooks.cells(notebooks.find(name)))
    declared, listed = parameters.declared_in(cell), papermill.inspect_notebook(str(notebooks.find(name)))
    assert declared.keys() == listed.keys() and all(about["help"] for about in listed.values())
    assert all(re.fullmatch(r"(list\[)?(bool|int|float|str)\]?", each.kind) for each in declared.values())
    for key in (key for key, each in declared.items() if re.search("int|float", each.kind)):
        with pytest.raises(parameters.ParameterError, match=f"^{key}=-1 is not allowed"):
            Session(name, out=str(tmp_path), **{key: -1}).run()


@pytest.mark.parametrize("name", NAMES)
def test_the_record_of_the_shipped_cells_is_up_to_date(name):
    assert notebooks.shipped_cells(name) == notebooks.cells(notebooks.find(name)), "run tools/ship_cells.py"


@pytest.mark.parametrize("name", [name for name in NAMES if name != "start_here"])
def test_an_edit_to_the_method_or_to_a_loop_would_mark_a_claim(name, monkeypatch, tmp_path, tmp_path_factory):
    make_light(monkeypatch, tmp_path_factory.getbasetemp() / "cache")
    session, origins = Session(name, profile="smoke", out=str(tmp_path)), set()
    edits = history.History.edits

    def noting(self):
        origins.update(self._origins)
        return edits(self)

    monkeypatch.setattr(history.History, "edits", noting)
    # As if this kernel had run the notebook before, and the reader had then reused every one of its names.
    names = {name for cell in session.cells for each in statements.of_cell(cell) for name in each.binds}
    session[kernel.HISTORY].extend([*session.cells, f"{' = '.join(names)} = plan.seed"])
    session.run()
    definitions = [each for cell in session[kernel.HISTORY] for each in statements.of_cell(cell)]
    method = [
        each for i, cell in enumerate(session.cells) if "method" in session.tags[i] for each in statements.of_cell(cell)
    ]
    trainers = [each for each in definitions if "resumable" in each.calls and isinstance(each.node, ast.FunctionDef)]
    assert method and [each.code.splitlines()[0] for each in method + trainers if each.code not in origins] == []
    assert not any(row["edited"] for row in session["run"]._record["claims"].values())


@pytest.mark.parametrize("name", NAMES)
def test_a_reader_of_the_repository_sees_figures_and_no_errors(name):
    notebook = read(name)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "run `make notebooks`"
    check_outputs(notebook)
    assert not any(output.output_type == "error" or output.get("name") == "stderr" for output in outputs)


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_has_a_slider_and_no_assertion_for_an_edit_to_meet(name):
    code = "\n".join(notebooks.code_cells(notebooks.find(name)))
    assert "run.slider(" in code and not re.search(r"^\s*assert |assert_close", code, re.MULTILINE)
    assert read(name).cells[1].metadata.jupyter.source_hidden and name in _files.READING_ORDER


def test_no_link_of_a_notebook_or_of_the_manual_is_dead():
    pages = [*_files.HOME.glob("*.md"), *_files.HOME.glob("docs/*.md"), *_files.HOME.glob("[dw]*/README.md")]
    texts = {page: page.read_text(encoding="utf-8") for page in pages}
    for name in NAMES:
        texts[notebooks.find(name)] = "\n".join(
            cell.source for cell in read(name).cells if cell.cell_type == "markdown"
        )

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", texts.get(page, ""), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    dead = []
    for page, text in texts.items():
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor.lower() not in anchors(target)):
                dead.append(f"{page.name}: {path}#{anchor}")
    assert dead == []
