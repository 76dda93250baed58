"""Plots of results. They need no model."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from starreach.base.arrays import Array
from starreach.perturbations import Description
from starreach.reports.cells import Cell
from starreach.reports.figures import BLUE, COLOURS, GREY, RED, panels, plain
from starreach.reports.names import Names
from starreach.results.rows import RadiusRow

_MOST_FEATURES = 12
_LEGEND_WIDTH = 28


def _format(panel: Axes, about: Description) -> None:
    if about.unit == "%":
        panel.xaxis.set_major_formatter(lambda eps, _: about.text(eps, 4))
    if about.whole:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _by_unit(kinds: Iterable[str], names: Names, ax: Axes | None) -> tuple[Figure, dict[str, Axes]]:
    """A panel for each unit of ε, under every kind that uses it."""
    unit_of = {kind: (names[kind].axis, names[kind].unit) for kind in kinds}
    units = list(dict.fromkeys(unit_of.values()))
    # Each has its legend beside it, so more than two go one under another.
    count = max(len(units), 1)
    figure, axes = panels(1, count, ax=ax) if count < 3 else panels(count, ax=ax, height=2.6)
    if ax is None and count > 1:
        figure.set_figwidth(12.4 if count == 2 else 8.4)
    panel_of = {kind: axes[units.index(unit)] for kind, unit in unit_of.items()}
    for kind, panel in panel_of.items():
        panel.set_xlabel(plain(names[kind].axis))
        _format(panel, names[kind])
    return figure, panel_of


def _label(names: Names, kind: str, options: str) -> str:
    return textwrap.fill(plain(names.title(kind, options)), _LEGEND_WIDTH, break_long_words=False)


def _series(cells: Sequence[Cell], names: Names) -> Iterator[tuple[list[Cell], dict[str, Any]]]:
    families = groupby(cells, lambda cell: (cell.perturbation, cell.options))
    # Hollow markers of several sizes, as lines often coincide.
    markers = cycle(zip("os^Dv", (10, 7, 6, 5, 7), strict=True))
    for (family, group), colour, (marker, size) in zip(families, cycle(COLOURS), markers):
        style = {"color": colour, "marker": marker, "markersize": size, "fillstyle": "none"}
        yield list(group), style | {"label": _label(names, *family)}


def _finish_pr(axes: Iterable[Axes]) -> None:
    for ax in dict.fromkeys(axes):
        ax.fill_between(
            [],
            [],
            color=GREY,
            alpha=0.2,
            linewidth=0,
            label="undecided: the true\nPR lies in the band",
        )
        ax.set(ylabel="proved PR\n(% of correct samples)", ylim=(-3, 103))
        _legend(ax)


def _legend(ax: Axes) -> None:
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def pr(cells: Sequence[Cell], names: Names, ax: Axes | None) -> Figure:
    figure, panel_of = _by_unit((cell.perturbation for cell in cells), names, ax)
    for line, style in _series(cells, names):
        panel = panel_of[line[0].perturbation]
        eps, proved, upper = np.array([(cell.eps, cell.pr, cell.pr_upper) for cell in line]).T
        # Between two levels, only the larger one's proofs and the smaller one's refutations hold.
        panel.plot(eps, proved, drawstyle="steps-pre", clip_on=False, **style)
        band = {"color": style["color"], "alpha": 0.2}
        ends, low, high = (
            np.repeat(eps, 2)[1:-1],
            np.repeat(proved, 2)[2:],
            np.repeat(upper, 2)[:-2],
        )
        panel.fill_between(ends, low, high, linewidth=0, **band)
        panel.vlines(eps, proved, upper, linewidth=4 if len(line) > 1 else 12, **band)
    _finish_pr(panel_of.values())
    return figure


def runtime(cells: Sequence[Cell], names: Names, ax: Axes | None) -> Figure:
    figure, panel_of = _by_unit((cell.perturbation for cell in cells), names, ax)
    for line, style in _series(cells, names):
        eps, seconds = [cell.eps for cell in line], [cell.seconds for cell in line]
        panel_of[line[0].perturbation].plot(eps, seconds, clip_on=False, **style)
    times = [cell.seconds for cell in cells if cell.seconds > 0] or [1.0]
    for panel in dict.fromkeys(panel_of.values()):
        if wide := max(times) > 30 * min(times):
            # Not plain log: an ε that other answers settled took no time.
            panel.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(min(times))))
        panel.set(ylabel="total runtime (s)", ylim=(0, (2 if wide else 1.2) * max(times)))
        _legend(panel)
    return figure


def radii(
    groups: Mapping[tuple[str, str], Sequence[RadiusRow]], names: Names, ax: Axes | None
) -> Figure:
    figure, panel_of = _by_unit((kind for kind, _ in groups), names, ax)
    for (family, rows), colour in zip(groups.items(), cycle(COLOURS)):
        panel = panel_of[family[0]]
        beside = [r for (kind, _), each in groups.items() if panel_of[kind] is panel for r in each]
        ends = np.array([(row.proved, row.refuted) for row in beside])
        if not (rows and (ends := ends[np.isfinite(ends)]).size):
            continue
        eps = np.unique([ends, np.nextafter(ends, np.inf)])
        proved, refuted = np.array([(row.proved, row.refuted) for row in rows]).T
        lower = 100 * (1 - np.searchsorted(np.sort(proved), eps, "left") / len(rows))
        upper = 100 * (1 - np.searchsorted(np.sort(refuted), eps, "right") / len(rows))
        panel.step(eps, lower, where="post", color=colour, label=_label(names, *family))
        panel.fill_between(eps, lower, upper, step="post", color=colour, alpha=0.2, linewidth=0)
    for kind, panel in panel_of.items():
        low, high = panel.dataLim.intervalx
        if 0 < 30 * low < high and names[kind].unit != "dB":
            panel.set_xscale("log")
            _format(panel, replace(names[kind], whole=False))
    _finish_pr(panel_of.values())
    return figure


def counterexample(found: Array, original: Array, rate: int | None, heading: str) -> Figure:
    change = found.astype(float) - original
    size = np.abs(change).max(axis=0)
    # The features that moved most, in their own order.
    shown = np.sort(
        np.argsort(-size, kind="stable")[: np.clip((size > 0).sum(), 1, _MOST_FEATURES)]
    )
    time = np.arange(len(found)) / (rate or 1)
    dot = "." if len(found) <= 60 else ""
    columns = 1 + (len(shown) - 1) // 4
    lone = len(shown) == 1
    figure, axes = panels(
        2 if lone else -(-len(shown) // columns), columns, height=1.5 + 0.6 * lone
    )
    figure.set_figwidth(6.8 + 1.6 * (columns - 1))
    for ax, feature in zip(axes, shown, strict=False):
        ax.plot(time, original[:, feature], dot + "-", color=BLUE, lw=1.6, label="original")
        ax.plot(time, found[:, feature], dot + "-", color=RED, lw=0.8, label="counterexample")
        ax.set_ylabel("amplitude" if rate else f"feature {feature}")
    if lone:
        axes[1].plot(time, change[:, shown[0]], dot + "-", color=RED, lw=0.8 if dot else 0.3)
        axes[1].axhline(0, color=GREY, lw=0.5)
        axes[1].set_ylabel("difference")
    for ax in axes[len(shown) + lone :]:
        ax.set_visible(False)
    for ax in axes:
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=not rate))
    for ax in axes[: len(shown) + lone][-columns:]:
        ax.set_xlabel("time (s)" if rate else "step")
    figure.suptitle("\n".join(map(plain, heading.split("\n"))), fontsize="medium", wrap=True)
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure
