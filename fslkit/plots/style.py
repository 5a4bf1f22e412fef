"""The look that all figures share."""

from weakref import WeakKeyDictionary

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")

_tables: WeakKeyDictionary[Figure, pd.DataFrame] = WeakKeyDictionary()


def panels(n: int = 1, width: float = 5.0, height: float = 3.4, share_y: bool = False) -> tuple[Figure, list[Axes]]:
    """A row of `n` panels, each this many inches large. It uses no pyplot, so nothing is shown twice or left open."""
    figure = Figure(figsize=(n * width, height), layout="constrained")
    return figure, [styled(axes) for axes in figure.subplots(1, n, squeeze=False, sharey=share_y)[0]]


def styled(axes: Axes) -> Axes:
    """Give these axes the shared colours and grid."""
    axes.set_prop_cycle(color=COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return axes


def with_data(figure: Figure, table: pd.DataFrame) -> Figure:
    """Remember the numbers that a figure draws, so that they can be saved beside it."""
    _tables[figure] = table
    return figure


def data_of(figure: Figure) -> pd.DataFrame | None:
    """What `with_data` was given. For any other figure the points of its lines, if it has some."""
    if figure in _tables:
        return _tables[figure]
    lines = [
        pd.DataFrame(line.get_xydata(), columns=["x", "y"]).assign(panel=axes.get_title(), line=line.get_label())
        for axes in figure.axes
        for line in axes.lines
    ]
    return pd.concat(lines, ignore_index=True) if lines else None
