import json
import subprocess
import sys
import time

import pandas as pd
import pytest
from distributed import Client, LocalCluster
from toy import write_notebook

from fslkit import cli
from fslkit.apply import sweep as whole_sweep
from fslkit.runs import claims, sweep, worker

# A notebook that notes each step it takes. At seed 1 it waits halfway for as long as the file "hold" exists.
CELLS = [
    "rate = 1  # steps are divided by it",
    """%config InteractiveShell.cache_size = 0
import os, pathlib, time
import pandas as pd
import fslkit
from fslkit.runs import checkpoints
run, plan = fslkit.open_run(globals(), name="toy", ranges={"rate": "[0, 9]"})
run.uses("file", pathlib.Path("data").read_text())""",
    """checkpoints.SECONDS_BETWEEN_SAVES = 0
parts = []
for step in run.resumable("loop", 4, parts=parts):
    if plan.seed == 1 and step == 2 and os.path.exists("hold"):
        pathlib.Path("worker").write_text(str(os.getppid()))
        time.sleep(600)
    parts.append(plan.seed + step / rate)
    with open("steps", "a") as file:
        print(rate, plan.seed, step, file=file)
run.claim("toy", parts)
run.save_table("metrics", pd.DataFrame({"threads": [os.environ["OMP_NUM_THREADS"]]}))
run.finish()""",
]


@pytest.fixture
def toy(tmp_path, monkeypatch):
    write_notebook(tmp_path / "my copy.ipynb", CELLS)
    (tmp_path / "data").write_text("first")
    monkeypatch.chdir(tmp_path)
    return ["sweep", "my copy.ipynb", "--out", "out"]


def test_a_killed_worker_loses_nothing_and_counts_nothing_twice(toy, tmp_path):
    (tmp_path / "hold").touch()
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        address = cluster.scheduler_address
        start = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--no-nanny", "--no-dashboard"]
        start += "--nthreads 1 --host 127.0.0.1 --dashboard-address 127.0.0.1:0".split()
        workers = {each.pid: each for each in (subprocess.Popen(start, cwd="/") for _ in range(2))}
        try:
            with Client(address) as client:
                client.wait_for_workers(2, timeout=200)
            command = subprocess.Popen(
                [sys.executable, "-m", "fslkit", *toy, "--grid", "seed=0,1", "--scheduler", address]
            )
            while not ((tmp_path / "worker").exists() and (tmp_path / "worker").read_text()):
                assert command.poll() is None
                time.sleep(0.05)
            (tmp_path / "hold").unlink()
            workers[int((tmp_path / "worker").read_text())].kill()
            assert command.wait(400) == 0
        finally:
            for each in workers.values():
                each.kill()
    table = pd.read_csv("out/sweep.csv")
    assert table[["seed", "measured"]].values.tolist() == [[0, 1.5], [1, 2.5]]
    assert sorted((tmp_path / "steps").read_text().splitlines()) == [f"1 {a} {b}" for a in range(2) for b in range(4)]
    (mean,) = pd.read_csv("out/means.csv").itertuples()
    assert (mean.seeds, mean.mean, mean.high) == (2, 2.0, pytest.approx(2 + 12.7062 / 2, abs=1e-3))
    assert (tmp_path / "out/sweep.png").exists()


def test_a_failure_is_reported_and_a_finished_run_is_skipped(toy, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert cli.main([*toy, "--grid", "rate=0,2", "--workers", "1"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    table = pd.read_csv("out/sweep.csv")
    assert table.status.tolist() == ["failed", "finished"] and "ZeroDivisionError" in table.error[0]
    assert json.loads((tmp_path / "out" / table.folder[1] / "toy/run.json").read_text())["settings"]["rate"] == 2
    assert pd.read_csv(tmp_path / "out" / table.folder[1] / "toy/metrics.csv").threads.tolist() == [3]
    assert cli.main([*toy, "--grid", "rate=2.0", "--grid", "seed=0"]) == 0
    assert "1 finished earlier" in capsys.readouterr().out and len((tmp_path / "steps").read_text().splitlines()) == 4
    (tmp_path / "data").write_text("second")
    assert cli.main([*toy, "--grid", "rate=2"]) == 2 and "other data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("moca_sinusoid --grid hazzard=0.1", "Did you mean 'hazard'"),
        ("moca_sinusoid --grid hazard=0.1,1.5", "hazard='1.5' is not allowed"),
        ("moca_sinusoid --grid hazard=0.1,.10", "hazard=0.1 twice"),
        ("moca_sinusoid --grid seed=0,", "no value left empty"),
        ("moca_sinusoid --grid seed=0 --grid seed=1", "'seed' twice"),
        ("moca_sinusoid --grid seed=0 -p seed 1", "both an axis and a fixed value"),
        ("maml_omniglot --grid n_shot=19 -p n_query 5 -p dataset glyphs", "need 24 examples"),
        ("firth_features --grid features=typo.npz", "typo.npz"),
        ("firth_features --grid backbone=nosuch", "no pretrained model 'nosuch'"),
        ("firth_features --grid depth=10,11", "depth='11'"),
        ("firth_features --grid n_way=5,21", "20 test classes"),
    ],
)
def test_a_bad_grid_fails_before_anything_starts(words, message, tmp_path, capsys):
    assert cli.main(["sweep", *words.split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_brackets_keep_a_list_together():
    assert sweep.parse_grid(["a=[1,3], [5]", "b = x,y"]) == {"a": ["[1,3]", "[5]"], "b": ["x", "y"]}


def test_workers_share_their_own_machine_only():
    slots = {"tcp://a:1": 1, "tcp://a:2": 1, "tcp://a:3": 2, "tcp://b:1": 1}
    shares = [worker.share(address, slots, 8, ["4", "6"]) for address in slots]
    assert [each["OMP_NUM_THREADS"] + each["CUDA_VISIBLE_DEVICES"] for each in shares] == ["24", "26", "24", "84"]


def test_claims_that_hold_an_axis_in_their_name_line_up():
    names = ["maml.5w1s@quick", "maml.5w1s", "maml.5w5s@quick"]
    table = pd.DataFrame(
        {"n_shot": [1, 1, 5], "folder": list("aab"), "claim": names, "measured": 1, "low": 0, "high": 2}
    )
    assert whole_sweep._over_seeds(table, ["n_shot"]).values.tolist() == [
        ["maml.*w*s", "n_shot=1", 1, 1, 0, 2],
        ["maml.*w*s", "n_shot=5", 1, 1, 0, 2],
    ]


def test_a_sweep_in_which_every_run_failed_has_no_means():
    table = pd.DataFrame([{"rate": 0, "folder": "a"}], columns=["rate", "folder", *claims.COLUMNS])
    assert whole_sweep._over_seeds(table, ["rate"]).empty
