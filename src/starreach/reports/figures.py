"""What all plots share: colours, axes, and writing a figure to a file.

No plot uses pyplot's state, so all are safe in scripts and on servers.
"""

from io import BytesIO
from pathlib import Path
from typing import Any, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from starreach.base.errors import InputError
from starreach.base.files import check_replaceable, head
from starreach.base.text import one_line

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#555555"
BLUE, ORANGE, GREEN, RED, *_, GREY = COLOURS
#: For each format: the metadata that names us, and the bytes that a file of ours has. The second
#: is how matplotlib starts a file, which a document that embeds or edits the plot does not keep.
_FORMATS = {
    ".png": ("Software", b"Software\0starreach", b"\x89PNG"),
    ".pdf": ("Creator", b"/Creator (starreach)", b"%PDF-1.4\n%\xac\xdc \xab\xba"),
    ".svg": ("Creator", b"<dc:title>starreach</dc:title>", b'<?xml version="1.0" encoding="utf-8"'),
}
_MOST_BYTES = 1 << 26


def rendered(figure: Figure, suffix: str = ".png") -> bytes:
    """Return the content of a .png, .pdf or .svg file, marked so that `is_plot` knows it."""
    content, suffix = BytesIO(), suffix.lower()
    figure.savefig(content, format=suffix[1:], metadata={_FORMATS[suffix][0]: "starreach"})
    return content.getvalue()


def is_plot(path: Path) -> bool:
    """Tell whether a file holds what `rendered` made."""
    content = head(path, _MOST_BYTES)
    return any(
        content.startswith(start) and mark in content for _, mark, start in _FORMATS.values()
    )


def check_plot_file(path: Path, inputs: list[object]) -> None:
    """Refuse a path that names no known format, or at which a plot would replace another file."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"cannot write {path}: its name must end in {', '.join(_FORMATS)}")
    check_replaceable(path, "a plot by starreach", is_plot, inputs)


class _Figure(Figure):
    """A figure that shows itself in Jupyter."""

    _repr_png_ = rendered


def panels(
    rows: int = 1, columns: int = 1, *, ax: Axes | None = None, height: float = 3.8
) -> tuple[Figure, list[Axes]]:
    """Make a figure with a grid of axes, and return both.

    Args:
        rows: The panels from top to bottom.
        columns: The panels from left to right.
        ax: The caller's own axes, which then stand for every panel.
        height: The height of one panel, in inches.
    """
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
    """Escape users' text, which matplotlib must not read as a formula."""
    return one_line(text).replace("$", r"\$")


def legend(ax: Axes, *handles_and_labels: Any, **details: Any) -> None:
    """Put the legend beside the axes, where it hides no data."""
    ax.legend(
        *handles_and_labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, **details
    )
