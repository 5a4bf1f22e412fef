"""The look that all figures share."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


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
