"""The verdict of each step, over time."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from starreach.base.errors import InputError
from starreach.reports.figures import BLUE, GREY, RED, panels, plain
from starreach.reports.names import Names, kind_order
from starreach.results.rows import STEP_LETTERS, Row

MOST_PANELS = 8
_LOOKS = {
    "verified": ("proved", BLUE),
    "falsified": ("refuted", RED),
    "unknown": ("open", "#F0E442"),
    "misclassified": ("wrong without noise", GREY),
}


def plot_steps(
    rows: Sequence[Row], names: Names, times: Sequence[float] | None, ax: Axes | None
) -> Figure:
    """A panel for each perturbation and ε, and in it a strip for each sample.

    `times` are the seconds at which the first step is decided, and between two steps.
    """
    groups: defaultdict[tuple[str, str, float], list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (kind_order(row.perturbation), row.key[1:])):
        if row.steps:
            groups[row.perturbation, row.options, row.eps].append(row)
    if not groups:
        raise InputError("no steps were counted; run `verify` with `every_step=True`")
    keys = list(groups)[: MOST_PANELS if ax is None else 1]
    height = 1.3 + 0.2 * min(max(len(groups[key]) for key in keys), 16)
    figure, axes = panels(len(keys), ax=ax, height=height)
    for each, key in zip(axes, keys, strict=True):
        _strips(each, groups[key], *(times or (0, 1)))
        proved = sum(row.steps_verified or 0 for row in groups[key])
        total = sum(len(row.steps) for row in groups[key])
        heading = f"{names.heading(*key)}: {proved} of {total} steps proved"
        each.set_title(plain(heading), fontsize="medium")
    axes[-1].set_xlabel("seconds" if times else "step")
    patches = [Patch(color=colour, label=label) for label, colour in _LOOKS.values()]
    axes[0].legend(handles=patches, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _short(name: str) -> str:
    """A file's name starts with its class, and ends with what tells it from its neighbours."""
    return name if len(name) <= 24 else f"{name[:14]}…{name[-9:]}"


def _strips(ax: Axes, rows: list[Row], first: float, interval: float) -> None:
    colours = {STEP_LETTERS[verdict]: to_rgb(colour) for verdict, (_, colour) in _LOOKS.items()}
    steps = max(len(row.steps) for row in rows)
    picture = np.ones((len(rows), steps, 3))
    for line, row in zip(picture, rows, strict=True):
        line[: len(row.steps)] = [colours[letter] for letter in row.steps]
    start = first - interval / 2
    extent = start, start + steps * interval, len(rows) - 0.5, -0.5
    ax.imshow(picture, aspect="auto", interpolation="nearest", extent=extent)
    ax.grid(False)
    if len(rows) <= 40:
        ax.hlines(np.arange(1, len(rows)) - 0.5, *extent[:2], color="white", lw=1.5)
    ax.yaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    labels = {k: plain(_short(row.name)) for k, row in enumerate(rows)}
    ax.yaxis.set_major_formatter(FuncFormatter(lambda at, _: labels.get(round(at), "")))
    ax.set_ylabel("sample")
    if interval == 1:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
