"""Draws which parts of a range of one or two parameters are proved, refuted and open."""

import math
from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.path import Path

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.engines.branching.partition import OPEN, PROVED, REFUTED, Partition
from starreach.engines.findings import Findings
from starreach.engines.query import Query
from starreach.engines.settings import Settings
from starreach.perturbations import Perturbation
from starreach.perturbations.distribution import Mass
from starreach.perturbations.signal import Parameter, Signal
from starreach.properties.linear import Property
from starreach.reports.figures import BLUE, RED, legend, panels, plain
from starreach.reports.output_plots import heading, inputs_of, one_sample, sample_name
from starreach.sets.box import Box

#: The points that are replayed, by the number of parameters. They show in the open parts.
REPLAYS = (1, 60, 400)
MOST_MEMBERS = 41
#: How far down a level in decibels is drawn, as its range reaches to silence.
LEVELS_SHOWN = 40
COLOURS = {PROVED: BLUE, REFUTED: RED, OPEN: "#D9D9D9"}
LEGEND = {PROVED: "proved right", REFUTED: "proved wrong", OPEN: "open"}
#: By the number of parameters, the share of the picture under which a part is not split further.
SMALLEST = (0.0, 2.0**-9, 2.0**-14)
#: From a parameter to its place on an axis. It never falls.
Scale = Callable[[float], float]


def _without(box: Box, hole: Box) -> Iterator[Box]:
    """Yield boxes that cover what `hole` leaves of `box`, by peeling a slab off each side."""
    low, high = box.lower, box.upper
    start, end = np.clip(hole.lower, low, high), np.clip(hole.upper, low, high)
    for here in np.eye(len(low), dtype=bool):
        for slab in Box(low, np.where(here, start, high)), Box(np.where(here, end, low), high):
            if (slab.lower < slab.upper).all():
                yield slab
        low, high = np.where(here, start, low), np.where(here, end, high)


def _parts(
    query: Query, failures: Property, scales: list[Scale], settings: Settings, deadline: Deadline
) -> list[tuple[str, Box]]:
    """Cover the range of a query's parameters with boxes that each have a verdict."""
    inputs, count, parts = inputs_of(query), len(scales), list[tuple[str, Box]]()

    def area(box: Box) -> float:
        """Return a box's area in the picture, or 0 if it is outside the input constraints."""
        low, high = box.lower[:count], box.upper[:count]
        if (limits := inputs.limits) is not None:
            least = np.minimum(limits.matrix * low, limits.matrix * high).sum(axis=1)
            if (least > limits.bound).any():
                return 0.0
        return math.prod(scale(b) - scale(a) for scale, a, b in zip(scales, low, high, strict=True))

    def record(verdict: str, box: Box, holes: list[Box]) -> None:
        # Any box noise follows the parameters.
        whole, *holes = (Box(each.lower[:count], each.upper[:count]) for each in (box, *holes))
        pieces = [whole]
        for hole in holes:
            pieces = [slab for piece in pieces for slab in _without(piece, hole)]
        parts.extend((verdict, piece) for piece in pieces if area(piece))

    findings, whole = Findings(query, settings), area(inputs.parameters)
    size = lambda box: Mass(*[area(box) / whole] * 2)  # noqa: E731
    partition = Partition(findings, failures, np.arange(count), size, SMALLEST[count], record)
    partition.run(deadline)
    for box in partition.open_boxes():
        record(OPEN, box, [])
    return parts


def _counterexamples(query: Query, scales: list[Scale], count: int) -> Iterator[Floats]:
    """Yield the θ that fail when replayed, on an even grid of about `count` points."""
    inputs, axes = inputs_of(query), []
    for scale, low, high in zip(
        scales, inputs.parameters.lower, inputs.parameters.upper, strict=True
    ):
        fine = np.linspace(low, high, 4096)
        shown, steps = list(map(scale, fine)), max(round(count ** (1 / len(scales))), 2)
        axes.append(np.interp(np.linspace(shown[0], shown[-1], 2 * steps + 1)[1::2], shown, fine))
    for theta in map(np.array, product(*axes)):
        if (allowed := inputs.allowed(theta)) is not None and np.array_equal(allowed, theta):
            x = inputs.point(theta, inputs.offset.centre, query.dtype)
            if x is not None and query.violates(x):
                yield theta


def _scale(parameter: Parameter) -> tuple[Scale, str]:
    """Return the map from θ to its place on the axis, and the axis's label."""
    shown, name = parameter.shown, parameter.name
    if not np.isfinite(shown(parameter.low / 2 + parameter.high / 2)):
        return float, f"{name} (amplitude)"
    floor = shown(parameter.low)
    floor = floor if np.isfinite(floor) else shown(parameter.high) - LEVELS_SHOWN
    label = f"{name} ({parameter.unit})" if parameter.unit else name
    return lambda theta: max(shown(theta), floor), label


def _members(members: Iterator[Signal], name: str) -> list[Signal]:
    listed = list(islice(members, MOST_MEMBERS + 1))
    if len(listed) > MOST_MEMBERS:
        raise InputError(f"{name} has more than the {MOST_MEMBERS} cases that a plot can show")
    counts, several = {len(member.parameters) for member in listed}, len(listed) > 1
    if len(counts) > 1 or not 1 <= max(counts) + several <= 2:
        raise InputError(
            f"a plot of parts needs one or two parameters, and {name} has {max(counts) + several}"
        )
    return listed


def plot_parts(
    model: Any,
    data: Any,
    perturbation: Perturbation,
    *,
    sample: int = 0,
    ax: Axes | None = None,
    **options: Any,
) -> Figure:
    """Draw where in the range of one or two parameters the answer is proved right or wrong.

    The largest open parts are split until `timeout`. Each case of a shift or a drop gets a row.

    Args:
        model: As for `verify`.
        data: As for `verify`.
        perturbation: The set around the sample, with its ε.
        sample: A position in `data`.
        ax: Axes to draw on, in place of a new figure.
        **options: Those of `verify`.

    Example:
        >>> import starreach as sr
        >>> model, data = sr.Dense([[1.0, 0.0], [0.0, 1.0]]), sr.Dataset([[3.0, 1.0]], [0])
        >>> closing_the_gap = sr.Directions(2, [[-1.0, 1.0]])
        >>> legend = sr.plot_parts(model, data, closing_the_gap).axes[0].get_legend()
        >>> [text.get_text() for text in legend.texts]
        ['proved right', 'proved wrong', 'open']
    """
    study, case = one_sample(model, data, [perturbation], sample, options)
    members = _members(case.members(study.perturbations[0]), perturbation.name)
    queries = [study.context.two_sided(case, member) for member in members]
    first, rows = members[0], len(members)
    scales = list(map(_scale, first.parameters))

    def place(theta: Floats, row: int, side: float) -> list[float]:
        """`side` runs from −1 to 1 across an axis that no parameter takes."""
        at = [scale(value) for (scale, _), value in zip(scales, theta, strict=True)] or [side]
        return [*at, row + 0.45 * side][:2]

    height = 4.6 if len(scales) == 2 else 1.7 + 0.25 * rows
    figure, (ax,) = panels(ax=ax, height=height)
    corners: dict[str, list[Any]] = {verdict: [] for verdict in COLOURS}
    maps, settings = [scale for scale, _ in scales], study.context.settings
    deadline = Deadline(settings.timeout)
    for row, (query, failures) in enumerate(queries):
        for verdict, box in _parts(
            query, failures, maps, settings, deadline.share(1 / (rows - row))
        ):
            (x0, y0), (x1, y1) = place(box.lower, row, -1), place(box.upper, row, 1)
            corners[verdict].append([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    dots = [
        place(theta, row, 0)
        for row, (query, _) in enumerate(queries)
        for theta in _counterexamples(query, maps, REPLAYS[len(maps)])
    ]
    # A dot in a refuted part would not show.
    refuted = Path.make_compound_path(*(Path([*c, c[0]], closed=True) for c in corners[REFUTED]))
    dots = [dot for dot in dots if not refuted.contains_point((dot[0], dot[1]))]
    for verdict, colour in COLOURS.items():
        ax.add_collection(
            PolyCollection(corners[verdict], fc=colour, ec=colour, lw=0.3, label=verdict)
        )
    handles: list[Any] = [
        Patch(color=COLOURS[verdict], label=LEGEND[verdict]) for verdict in LEGEND
    ]
    if dots:
        handles += ax.plot(*np.transpose(dots), ".", color=RED, ms=3, label="wrong when run")
    ax.margins(0)
    ax.autoscale_view()
    ax.grid(False)
    ax.set(**{f"{xy}label": plain(label) for xy, (_, label) in zip("xy", scales, strict=False)})
    if len(scales) < 2:
        names = [plain(", ".join(member.labels)) for member in members] if rows > 1 else []
        ax.set_yticks(range(len(names)), names)
    if not scales:
        ax.set_xticks([])
    ax.set_title(heading(perturbation, sample_name(case)), fontsize="medium", wrap=True)
    legend(ax, handles=handles)
    return figure
