"""Copy a run's outputs into notebooks/, so that a reader sees the figures without running anything.

It also draws the charts of the run's report as docs/summary.png, for the README.

python tools/keep_outputs.py RUN_FOLDER      `make notebooks` makes a quick run, and then calls this.
"""

import re
import sys
from pathlib import Path

import nbformat

from fslkit import _files
from fslkit.plots import verdicts
from fslkit.runs import layout, notebooks, report

PROGRESS_BAR = re.compile(r"^.*\d+% \|.*\| \d+/\d+ \[.*\n?", re.MULTILINE)


def kept(outputs):
    """Without warnings and progress bars."""
    for output in outputs:
        if output.output_type == "stream":
            output.text = PROGRESS_BAR.sub("", output.text).lstrip("\r\n") if output.name == "stdout" else ""
    return [output for output in outputs if output.get("text", "shown").strip()]


def with_outputs(name, root):
    folder, record = layout.find_run(root, name)
    notebook, executed = (nbformat.read(path, 4) for path in (notebooks.find(name), folder / f"{name}.ipynb"))
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    ran = [
        cell for cell in executed.cells if cell.cell_type == "code" and "injected-parameters" not in cell.metadata.tags
    ]
    if record["stand_in"] or [cell.source for cell in cells] != [cell.source for cell in ran]:
        sys.exit(f"{folder} ran on a stand-in, or ran other code than the notebook holds now. Nothing was changed.")
    for count, (cell, source) in enumerate(zip(cells, ran, strict=True), 1):
        cell.execution_count, cell.outputs = count, kept(source.outputs)
        for output in cell.outputs:
            if output.output_type == "execute_result":
                output.execution_count = count
    return notebook


def draw_summary(root):
    cards = report.cards.gather(report.records(root))
    figure = verdicts.chart({card.title: card.chart for card in cards if len(card.chart)})
    figure.savefig(_files.HOME / "docs" / "summary.png", dpi=110)


if __name__ == "__main__":
    (root,) = sys.argv[1:]
    for name, notebook in {name: with_outputs(name, root) for name in _files.notebook_names()}.items():
        nbformat.write(notebook, notebooks.find(name))
        print(f"{name}: {notebooks.find(name).stat().st_size / 1e6:.2f} MB")
    draw_summary(Path(root))
