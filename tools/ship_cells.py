"""Record the code cells of the kit's notebooks as the shipped ones, against which a reader's edits are told.

python tools/ship_cells.py [NOTEBOOK ...]
"""

import json
import sys

from fslkit import _files
from fslkit.runs import notebooks

for name in sys.argv[1:] or _files.notebook_names():
    cells = [[cell.source.splitlines(keepends=True), cell.tags] for cell in notebooks.cells(notebooks.find(name))]
    _files.write_text(notebooks.AS_SHIPPED / f"{name}.json", json.dumps(cells, indent=0, ensure_ascii=False) + "\n")
