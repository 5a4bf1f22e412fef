"""A whole notebook in miniature, with shipped weights and a published figure, for the tests of the run machinery."""

import json

import nbformat
import torch

from fslkit import _files
from fslkit.runs import claims, notebooks, scores, storage

CELLS = [
    """# Parameters
profile = "quick"  # smoke, quick, saved or full
lr = 0.1  # the learning rate
decay = False  # whether the rate falls along a cosine
n_steps: int = None  # of training
n_test: int = None  # test points
device = "cpu"  # auto, cpu, cuda or mps
""",
    """import pandas as pd
import torch

import fslkit

run, plan = fslkit.open_run(
    globals(),
    name="toy",
    profiles={"quick": dict(n_steps=10, n_test=20), "full": dict(n_steps=20, n_test=400)},
    ranges={"lr": "(0, 1]", "n_steps": "[1, 100]"},
)
run.uses("lines", f"seed {plan.seed}")
""",
    """def data(n, generator):
    draws = torch.stack([torch.randn(2, generator=generator) for _ in range(n)])
    return draws[:, :1], 2 * draws[:, :1] + draws[:, 1:]


test = data(plan.n_test, run.generator("test"))
test[1].clamp_(-3, 3)
""",
    """def errors(model, x, y):
    return (model(x) - y).square()[:, 0]
""",
    """WARM_UP = 2


def train():
    torch.manual_seed(plan.seed)
    model, generator, losses = torch.nn.Linear(1, 1), run.generator("training"), []
    optimiser = torch.optim.Adam(model.parameters(), plan.lr)
    parts = dict(model=model, optimiser=optimiser, generator=generator, losses=losses)
    if plan.decay:
        parts["schedule"] = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, plan.n_steps)
    for step in run.resumable("line", plan.n_steps, **parts):
        x, y = data(4, generator)
        loss = errors(model, torch.dropout(x, 0.2, True), y).mean() * min(1, (step + 1) / WARM_UP)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimiser.step()
        losses.append([loss.item(), optimiser.param_groups[0]["lr"]])
        if plan.decay:
            parts["schedule"].step()
    return model, losses


model, losses = train()
yours = run.keep("line", {"line": model}, n_steps=plan.n_steps)
""",
    """your_scores = errors(yours.model, *test)
run.claim("toy.error", your_scores, model=yours)

shipped = run.shipped("line", "toy", lambda about: torch.nn.Linear(1, 1), n_steps=20)
row = run.claim("toy.error", errors(shipped.model, *test), model=shipped)
run.save_table("metrics", run.claims_table())
""",
    "run.finish()\n",
]
TAGS = [["parameters"], [], [], ["method"], [], [], []]
PUBLISHED = """claim,title,unit,value,better,margin,margin_reason,data,settings,n_seeds,n_episodes,source,link
toy.error,The error of a line,squared error,1,lower,0.9,wide,lines,n_steps=20,1,400,A paper,https://example.org
"""


def ship_toy(monkeypatch, tmp_path):
    """Make the toy one of the kit's notebooks, and have its runs go to `tmp_path`."""
    kit = tmp_path / "kit"
    line = {"weight": torch.tensor([[2.0]]), "bias": torch.zeros(1)}
    storage.save(kit / "weights/toy/line.pt", {"state": line, "about": {"n_steps": 20}})
    storage.save(kit / "weights/toy/short.pt", {"state": line, "about": {"n_steps": 5}})
    (kit / "toy.json").write_text(json.dumps([[[cell], tags] for cell, tags in zip(CELLS, TAGS, strict=True)]))
    (kit / "published.csv").write_text(PUBLISHED)
    monkeypatch.setattr(_files, "WEIGHTS", kit / "weights")
    monkeypatch.setattr(notebooks, "AS_SHIPPED", kit)
    monkeypatch.setattr(claims, "PUBLISHED", kit / "published.csv")
    monkeypatch.setattr(scores, "STORED", kit / "scores")
    monkeypatch.setenv("FSLKIT_RUNS", str(tmp_path / "runs"))
    return kit


def write_notebook(path, cells):
    """A notebook file whose first cell holds the parameters."""
    cells = [nbformat.v4.new_code_cell(source) for source in cells]
    cells[0].metadata.tags = ["parameters"]
    kernel = {"kernelspec": {"name": "python3", "language": "python", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)
    return path
