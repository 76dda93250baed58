"""Plots of a report: PR, runtime, each step's verdict and counterexamples.

They need only rows and stored arrays. The plots that run a model are in `output_plots`.
"""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import ScaledTranslation
from numpy.lib.stride_tricks import sliding_window_view

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.perturbations import Description
from starreach.reports.cells import LineKey, PRCell, as_counted, line_key
from starreach.reports.figures import BLUE, COLOURS, GREY, RED, legend, panels, plain
from starreach.reports.names import Names, kind_order
from starreach.results.rows import RadiusRow, Row
from starreach.results.steps import STEP_LETTERS

_MOST_FEATURES, _MOST_PANELS, _LEGEND_WIDTH = 12, 8, 28
_DODGE_POINTS, _MOST_TICKS, _MOST_COLUMNS = 4, 12, 200
#: An axis whose values span more than this ratio is logarithmic.
_LOG_RATIO = 30
#: A spectrogram's window, its most frames, and the range of its colours.
_WINDOW_SECONDS, _MOST_FRAMES, _RANGE_DB = 0.032, 1000, 80
_STEP_LOOKS = {
    "verified": ("proved", BLUE),
    "falsified": ("refuted", RED),
    "unknown": ("open", "#F0E442"),
    "misclassified": ("wrong without noise", GREY),
}


def _format(panel: Axes, about: Description) -> None:
    if about.unit == "%":
        panel.xaxis.set_major_formatter(lambda eps, _: about.text(eps, 4))
    if about.whole:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _by_unit(kinds: Iterable[str], names: Names, ax: Axes | None) -> tuple[Figure, dict[str, Axes]]:
    """Make a figure with a panel for each unit of ε, and return it with each kind's panel."""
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


def _series(
    cells: Sequence[PRCell], names: Names, panel_of: Mapping[str, Axes]
) -> Iterator[tuple[Axes, list[PRCell], dict[str, Any]]]:
    """Yield each perturbation's panel, its cells in order of ε, and the style of its line.

    Lines often coincide, so those in one panel are drawn a few points apart, sideways.
    """
    lines = [list(g) for _, g in groupby(cells, lambda cell: (cell.perturbation, cell.options))]
    for line, colour, marker in zip(lines, cycle(COLOURS), cycle("os^Dv")):
        panel = panel_of[line[0].perturbation]
        beside = [each for each in lines if panel_of[each[0].perturbation] is panel]
        shift = _DODGE_POINTS * (beside.index(line) - (len(beside) - 1) / 2)
        moved = ScaledTranslation(shift / 72, 0, panel.figure.dpi_scale_trans)
        style = {"color": colour, "marker": marker, "markersize": 5, "linewidth": 1}
        style |= {"label": _label(names, *line[0].key[:2]), "transform": panel.transData + moved}
        yield panel, line, style
    for panel, kind in {panel: kind for kind, panel in panel_of.items()}.items():
        # The caller's own axes may hold another report's lines too.
        sizes = np.unique(np.concatenate([np.ravel(each.get_xdata()) for each in panel.lines]))
        if len(sizes) <= _MOST_TICKS:
            _space_evenly(panel, names[kind], sizes)
            continue
        _log_if_wide(panel, names[kind], sizes[0], sizes[-1])
        # A line with a transform of its own does not widen the axes by itself.
        panel.update_datalim([(sizes[0], 1), (sizes[-1], 1)], updatey=False)
        panel.autoscale_view()


def _space_evenly(panel: Axes, about: Description, sizes: Floats) -> None:
    """Give each ε that was run a tick, at equal distances, as the rows of a table are."""
    gaps = np.diff(sizes) if len(sizes) > 1 else np.abs(sizes) + 1
    far = 1e6  # The scale goes on at the same rate beyond the outer ticks.
    knots = np.r_[sizes[0] - far * gaps[0], sizes, sizes[-1] + far * gaps[-1]]
    places = np.r_[-far, np.arange(len(sizes)), len(sizes) - 1 + far]
    scale = partial(np.interp, xp=knots, fp=places), partial(np.interp, xp=places, fp=knots)
    panel.set_xscale("function", functions=scale)
    write = about.text if about.unit == "%" else about.number
    labels = [write(size, 4) for size in sizes]
    panel.set_xticks(sizes, labels, rotation=45 * (len(labels) * max(map(len, labels)) > 40))
    panel.set_xlim(sizes[0] - gaps[0] / 2, sizes[-1] + gaps[-1] / 2)
    if not np.allclose(gaps, gaps[0], atol=0):
        panel.set_xlabel(f"{plain(about.axis)}, not to scale")


def _log_if_wide(panel: Axes, about: Description, low: float, high: float) -> None:
    if 0 < _LOG_RATIO * low < high and about.unit != "dB":
        panel.set_xscale("log")
        _format(panel, replace(about, whole=False))


def _finish_pr(axes: Iterable[Axes], undecided: str) -> None:
    for ax in dict.fromkeys(axes):
        ax.fill_between([], [], color=GREY, alpha=0.3, linewidth=0, label=undecided)
        ax.set(ylabel="percentage robustness,\nproved (%)", ylim=(-3, 103))
        legend(ax)


def pr(cells: Sequence[PRCell], names: Names, ax: Axes | None) -> Figure:
    """Mark the proved PR at each ε that was run, with a bar up to the PR not refuted."""
    figure, panel_of = _by_unit((cell.perturbation for cell in cells), names, ax)
    for panel, line, style in _series(cells, names, panel_of):
        eps, proved, upper = np.array([(cell.eps, cell.pr, cell.pr_upper) for cell in line]).T
        panel.plot(eps, proved, clip_on=False, **style)
        bar = {name: style[name] for name in ("color", "transform")}
        ends = [[(x, low), (x, high)] for x, low, high in zip(eps, proved, upper, strict=True)]
        panel.add_collection(LineCollection(ends, linewidth=4, alpha=0.4, **bar), autolim=False)
    _finish_pr(panel_of.values(), "undecided: the true\nvalue lies in the bar")
    return figure


def runtime(cells: Sequence[PRCell], names: Names, ax: Axes | None) -> Figure:
    """Mark the total runtime at each ε. One at which no query ran has no mark."""
    figure, panel_of = _by_unit((cell.perturbation for cell in cells), names, ax)
    for panel, line, style in _series(cells, names, panel_of):
        eps, seconds = np.array([(cell.eps, cell.runtime) for cell in line]).T
        panel.plot(eps, seconds, clip_on=False, **style)
        partly = np.array([0 < cell.implied < cell.correct for cell in line])
        hollow: dict[str, Any] = style | {"linewidth": 0, "markerfacecolor": "white", "label": None}
        if partly.any():
            panel.plot(eps[partly], seconds[partly], clip_on=False, **hollow)
    times = [cell.runtime for cell in cells if cell.runtime > 0] or [1.0]
    for panel in dict.fromkeys(panel_of.values()):
        if any(cell.implied for cell in cells):
            note = "some rows implied by\nanother ε (no mark: all)"
            panel.plot([], [], "o", color=GREY, markerfacecolor="white", markersize=5, label=note)
        if max(times) > _LOG_RATIO * min(times):
            panel.set(yscale="log", ylim=(min(times) / 2, 2 * max(times)))
        else:
            panel.set(ylim=(0, 1.2 * max(times)))
        panel.set_ylabel("total runtime (s)")
        legend(panel)
    return figure


def radii(
    groups: Mapping[tuple[str, str], Sequence[RadiusRow]], names: Names, ax: Axes | None
) -> Figure:
    """Draw the proved PR at every ε, from the rows of each perturbation and its options."""
    figure, panel_of = _by_unit((kind for kind, _ in groups), names, ax)
    for (family, rows), colour in zip(groups.items(), cycle(COLOURS)):
        panel = panel_of[family[0]]
        ends = np.array([(row.proved, row.refuted) for row in rows]).reshape(-1, 2)
        if not (known := ends[np.isfinite(ends)]).size:
            continue
        # The curve stops at its last radius: where a search merely ended, nothing was lost.
        eps = np.unique([known, np.nextafter(known, np.inf).clip(max=known.max())])
        beside = [r for key, each in groups.items() if panel_of[key[0]] is panel for r in each]
        eps = np.r_[min([eps[0], *(r.proved for r in beside if r.has_proof)]), eps]
        lower = 100 * (1 - np.searchsorted(np.sort(ends[:, 0]), eps, "left") / len(rows))
        upper = 100 * (1 - np.searchsorted(np.sort(ends[:, 1]), eps, "right") / len(rows))
        panel.step(eps, lower, where="post", color=colour, label=_label(names, *family))
        panel.fill_between(eps, lower, upper, step="post", color=colour, alpha=0.2, linewidth=0)
    for kind, panel in panel_of.items():
        _log_if_wide(panel, names[kind], *panel.dataLim.intervalx)
    _finish_pr(panel_of.values(), "undecided: the true\nvalue lies in the band")
    return figure


def counterexample(found: Array, original: Array, rate: int | None, heading: str) -> Figure:
    """Draw a counterexample over its original. Both are [time, feature]."""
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
    _head(figure, heading)
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _levels(clip: Floats, rate: int) -> Floats:
    """Return a clip's spectrogram [frequency, frame], in decibels from a full-scale sine."""
    width = int(np.clip(_WINDOW_SECONDS * rate, 4, max(len(clip), 4)))
    padded = np.pad(clip, width // 2)
    frames = sliding_window_view(padded, width)[:: max(width // 8, len(clip) // _MOST_FRAMES, 1)]
    window = np.hanning(width)
    magnitudes = np.abs(np.fft.rfft(frames * window)) * 2 / window.sum()
    return np.asarray(20 * np.log10(magnitudes.T + 1e-15))


def spectrograms(found: Array, original: Array, rate: int, heading: str) -> Figure:
    """Draw a clip [samples, channel], its counterexample and their difference, side by side."""
    figure, axes = panels(1, 3, height=3.0)
    figure.set_figwidth(9.3)
    image = draw_spectrograms(axes, found, original, rate)
    for ax in axes:
        ax.label_outer()
    figure.colorbar(image, ax=axes, label="dB from full scale", pad=0.02)
    _head(figure, heading)
    return figure


def draw_spectrograms(
    axes: Sequence[Axes], found: Array | None, original: Array, rate: int, start: float = 0.0
) -> AxesImage:
    """Draw the spectrograms of a clip, its counterexample and their difference, on one scale.

    Args:
        axes: One for each of the three.
        found: The counterexample, as [samples, channel]. With None, one panel shows the clip.
        original: The clean clip, likewise.
        rate: Their sample rate.
        start: The second of the recording at which they start.

    Returns:
        The last image, whose colours are those of all three.
    """
    clips = {"clean": (clean := original.mean(axis=1, dtype=float))}
    if found is not None:
        disturbed = found.mean(axis=1, dtype=float)
        clips |= {"disturbed": disturbed, "difference": disturbed - clean}
    levels = {name: _levels(clip, rate) for name, clip in clips.items()}
    top = max(each.max() for each in levels.values())
    # Deep enough to show even a difference that nobody can hear.
    faintest = min(each.max() for each in levels.values())
    bottom = min(top - _RANGE_DB, max(faintest - 20, top - 2 * _RANGE_DB))
    extent = (start, start + len(clean) / rate, 0, rate / 2)
    for ax, (name, each) in zip(axes, levels.items(), strict=True):
        image = ax.imshow(
            each, "magma", origin="lower", aspect="auto", extent=extent, vmin=bottom, vmax=top
        )
        ax.grid(False)
        ax.ticklabel_format(useOffset=False)
        ax.set_title(name, fontsize="medium")
        ax.set(xlabel="time (s)", ylabel="frequency (Hz)")
    return image


def _head(figure: Figure, heading: str) -> None:
    if heading:
        figure.suptitle("\n".join(map(plain, heading.split("\n"))), fontsize="medium", wrap=True)


def steps(
    rows: Sequence[Row], names: Names, times: Sequence[float] | None, ax: Axes | None
) -> Figure:
    """Draw each step's verdict, with a panel for each perturbation and ε and a bar for each sample.

    Args:
        rows: The rows of a run with `every_step`.
        names: Gives the panels' titles.
        times: The seconds at which the first step is decided, and between two steps, if known.
        ax: The caller's own axes, which take the first panel only.
    """
    groups: defaultdict[LineKey, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (kind_order(row.perturbation), row.key[1:])):
        if row.steps:
            groups[line_key(row)].append(as_counted(row))
    if not groups:
        raise InputError("no steps were counted; run `verify` with `every_step=True`")
    keys = list(groups)[: _MOST_PANELS if ax is None else 1]
    height = 1.3 + 0.2 * min(max(len(groups[key]) for key in keys), 16)
    figure, axes = panels(len(keys), ax=ax, height=height)
    for each, key in zip(axes, keys, strict=True):
        _step_bars(each, groups[key], *(times or (0, 1)))
        proved = sum(row.steps_verified or 0 for row in groups[key])
        total = sum(len(row.steps) for row in groups[key])
        heading = f"{names.heading(*key)}: {proved} of {total} steps proved"
        each.set_title(plain(heading), fontsize="medium")
    axes[-1].set_xlabel("seconds" if times else "step")
    patches = [Patch(color=colour, label=label) for label, colour in _STEP_LOOKS.values()]
    legend(axes[0], handles=patches)
    return figure


def _short(name: str) -> str:
    """Shorten a file's name in the middle: it starts with its class, and ends with its number."""
    return name if len(name) <= 24 else f"{name[:14]}…{name[-9:]}"


def _step_bars(ax: Axes, rows: list[Row], first: float, interval: float) -> None:
    count = max(len(row.steps) for row in rows)
    # A column of a long stream stands for several steps, and shows the worst, so none is hidden.
    edges = np.linspace(0, count, min(count, _MOST_COLUMNS), endpoint=False).astype(int)
    picture = np.ones((len(rows), len(edges), 3))
    for line, row in zip(picture, rows, strict=True):
        letters = np.frombuffer(row.steps.ljust(count).encode(), np.uint8)
        for verdict in ("verified", "unknown", "falsified", "misclassified"):
            has = np.logical_or.reduceat(letters == ord(STEP_LETTERS[verdict]), edges)
            line[has] = to_rgb(_STEP_LOOKS[verdict][1])
    start = first - interval / 2
    extent = start, start + count * interval, len(rows) - 0.5, -0.5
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
