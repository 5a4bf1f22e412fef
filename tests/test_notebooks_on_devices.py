"""Every notebook's `smoke` run on the stand-in accelerator, which needs a process of its own."""

import os
import subprocess
import sys

import pytest
import stand_in_device
from in_process import Session, make_light

from fslkit.runs import checkpoints, machine

OWN_PROCESS = os.environ.get("FSLKIT_STAND_IN") == "1"
RUNS = [
    ("start_here", {}),
    ("maml_sinusoid", dict(n_episodes=2)),
    ("maml_omniglot", dict(n_way=3, n_shot=1, n_query=2, test_steps=[1], eval_steps=1)),
    ("maml_results", {}),
    ("maml_rivals", dict(n_shot=[1], search_seconds=0, methods="metasgd,reptile,anil,protonet,simpleshot")),
    ("moca_sinusoid", dict(learn_hazard=True, test_hazards=[0.1], length=5)),
    ("moca_classification", dict(hazard=[0.1], window=[3], n_steps=1)),
    ("moca_images", dict(n_steps=1, length=5, test_hazards=[0.1])),
    ("moca_bouncing_balls", dict(n_steps=1, best_steps=1)),
    ("firth_features", dict(n_shot=[2], n_way=[3], n_images=6, n_samples=4, width=1, lam=[1], l2=[1])),
]

pytestmark = pytest.mark.skipif(not stand_in_device.SUPPORTED, reason=stand_in_device.WHY_NOT)

if OWN_PROCESS:

    @pytest.fixture
    def use_stand_in(monkeypatch, tmp_path_factory):
        make_light(monkeypatch, tmp_path_factory.getbasetemp() / "cache")
        with stand_in_device.stand_in("mps") as accelerator:  # which refuses all that CUDA does, and more
            yield lambda: monkeypatch.setattr(machine, "choose_device", lambda name: accelerator.device)

    @pytest.mark.parametrize(("name", "values"), RUNS)
    def test_a_notebook_leaves_no_tensor_on_the_wrong_device(name, values, use_stand_in, tmp_path):
        use_stand_in()
        run = Session(name, profile="smoke", out=str(tmp_path), **values).run()["run"]
        assert run.device.type == stand_in_device.NAME and (run.folder / "metrics.csv").exists()

    def test_a_loop_that_began_on_the_cpu_resumes_on_another_device(use_stand_in, tmp_path, monkeypatch, capsys):
        monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
        values = dict(n_way=3, n_shot=1, n_query=2)
        session = Session("maml_omniglot", profile="smoke", out=str(tmp_path), **values)
        training = session.find("run.keep(")
        session.run(last=training)
        use_stand_in()
        session.run(last=training)
        assert "resuming from the checkpoint after 2 of 2" in capsys.readouterr().out

else:

    def test_the_notebooks_in_a_process_of_their_own():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        done = subprocess.run(command, env=os.environ | {"FSLKIT_STAND_IN": "1"}, capture_output=True, text=True)
        assert done.returncode == 0 and f"{len(RUNS) + 1} passed" in done.stdout, done.stdout + done.stderr
