"""What all plots share. They use no pyplot state, so they are safe in scripts and on servers."""

from io import BytesIO
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from starreach.base.text import one_line

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#555555"
BLUE, ORANGE, GREEN, RED, *_, GREY = COLOURS


def png(figure: Figure) -> bytes:
    content = BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()


class _Figure(Figure):
    """Shows itself in Jupyter."""

    _repr_png_ = png


def panels(
    rows: int = 1, columns: int = 1, *, ax: Axes | None = None, height: float = 3.8
) -> tuple[Figure, list[Axes]]:
    """A new figure with a grid of axes, or the caller's own axes for every panel."""
    if ax is not None:
        return cast(Figure, ax.figure), [ax] * (rows * columns)
    figure = _Figure((2.4 + 4.4 * columns, height * rows), dpi=110, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25)
        each.set_axisbelow(True)
    return figure, axes


def plain(text: str) -> str:
    """Users' text, which matplotlib must not read as a formula."""
    return one_line(text).replace("$", r"\$")
