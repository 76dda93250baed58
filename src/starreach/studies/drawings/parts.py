"""Which parts of a range of one or two parameters are proved, refuted and open."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Patch

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.engines.decide import decide
from starreach.engines.query import Query
from starreach.engines.settings import Settings
from starreach.specs.box import Box
from starreach.specs.parameters import Parameter
from starreach.specs.perturbations import Perturbation
from starreach.specs.property import Property
from starreach.specs.signal import Signal
from starreach.studies.drawings.outputs import heading, inputs_of, one_sample
from starreach.studies.reports.figures import BLUE, RED, panels, plain

#: How often each parameter's range is halved at most, for one parameter and for two.
HALVINGS = (0, 9, 6)
MOST_MEMBERS = 41
#: How far down a level in decibels is drawn, as its range reaches to silence.
LEVELS_SHOWN = 40
COLOURS = {"proved": BLUE, "refuted": RED, "open": "#D9D9D9"}


class Part(NamedTuple):
    """`refuted` says that the answer is proved wrong on all of the box."""

    verdict: str
    box: Box
    #: The θ of a replayed counterexample in it, if one was met.
    wrong: Floats | None = None


def _opposite(query: Query, x: Floats) -> Property:
    """Every atom fails, of the clause that fails worst at x."""
    prop, y = query.prop, query.graph.evaluate(x, logits=query.logits).ravel()
    atoms = prop.clause == np.argmin(prop.clause_margins(prop.weight @ y + prop.bias))
    return Property(-prop.weight[atoms], -prop.bias[atoms], np.arange(atoms.sum()))


def _judge(whole: Query, box: Box, settings: Settings) -> Part:
    inputs = replace(inputs_of(whole), parameters=box)
    query, theta = replace(whole, inputs=inputs), inputs.allowed(box.centre)
    x = None if theta is None else inputs.point(theta, inputs.offset.centre, query.dtype)
    if x is None or not query.violates(x):
        outcome = decide(query, settings)
        return Part("proved" if outcome.verdict == "verified" else "open", box, outcome.parameters)
    opposite = replace(query, prop=_opposite(query, x), violates=lambda x: not whole.violates(x))
    proved = decide(opposite, settings).verdict == "verified"
    return Part("refuted" if proved else "open", box, theta)


def _halves(box: Box, balls: tuple[tuple[int, ...], ...]) -> Iterator[Box]:
    cuts = zip(box.lower, box.centre, box.upper, strict=True)
    for sides in product(*(dict.fromkeys([(a, b), (b, c)]) for a, b, c in cuts)):
        half = Box(*np.transpose(sides))
        nearest = np.clip(0.0, half.lower, half.upper)
        if all(np.linalg.norm(nearest[list(ball)]) < 1 for ball in balls):
            yield half


def partition(queries: list[Query], settings: Settings) -> list[list[Part]]:
    """For each query, boxes that cover its parameters. Open ones are halved, the widest first."""
    deadline, turn = Deadline(settings.timeout), settings.timeout / 16
    parts: list[list[Part]] = [[] for _ in queries]
    queue = deque((k, inputs_of(query).parameters, 0) for k, query in enumerate(queries))
    while queue:
        k, box, depth = queue.popleft()
        if not (left := deadline.left):
            parts[k].append(Part("open", box))
            continue
        part = _judge(queries[k], box, replace(settings, timeout=min(left, turn)))
        if part.verdict == "open" and depth < HALVINGS[box.lower.size]:
            queue.extend((k, half, depth + 1) for half in _halves(box, inputs_of(queries[k]).balls))
        else:
            parts[k].append(part)
    return parts


def _scale(parameter: Parameter, unit: float) -> tuple[Callable[[float], float], str]:
    """From θ to its place on the axis, and the axis's label."""
    shown, name = parameter.shown, parameter.name
    if not np.isfinite(shown(parameter.low / 2 + parameter.high / 2)):
        return lambda theta: theta * unit, f"{name} (amplitude)"
    floor = shown(parameter.low)
    floor = floor if np.isfinite(floor) else shown(parameter.high) - LEVELS_SHOWN
    label = f"{name} ({parameter.unit})" if parameter.unit else name
    return lambda theta: max(shown(theta * unit), floor), label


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
    """Where in the range of one or two parameters the answer is proved right, and proved wrong.

    Each case of a shift or a drop gets a row. `timeout` is for the whole plot.
    """
    study, case = one_sample(model, data, [perturbation], sample, options)
    members = _members(case.members(perturbation), perturbation.name)
    queries = [study.context.query(case, member) for member in members]
    first, rows = members[0], len(members)
    scales = [_scale(p, unit) for p, unit in zip(first.parameters, first.units, strict=True)]

    def place(theta: Floats, row: int, side: float) -> list[float]:
        """`side` runs from −1 to 1 across an axis that no parameter takes."""
        at = [scale(value) for (scale, _), value in zip(scales, theta, strict=True)] or [side]
        return [*at, row + 0.45 * side][:2]

    height = 4.6 if len(scales) == 2 else 1.7 + 0.25 * rows
    figure, (ax,) = panels(ax=ax, height=height)
    corners: dict[str, list[Any]] = {verdict: [] for verdict in COLOURS}
    dots = []
    for row, parts in enumerate(partition(queries, study.context.settings)):
        for verdict, box, wrong in parts:
            (x0, y0), (x1, y1) = place(box.lower, row, -1), place(box.upper, row, 1)
            corners[verdict].append([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
            if verdict == "open" and wrong is not None:
                dots.append(place(wrong, row, 0))
    for verdict, colour in COLOURS.items():
        ax.add_collection(
            PolyCollection(corners[verdict], fc=colour, ec=colour, lw=0.3, label=verdict)
        )
    handles: list[Any] = [Patch(color=colour, label=verdict) for verdict, colour in COLOURS.items()]
    if dots:
        handles += ax.plot(*np.transpose(dots), ".", color=RED, ms=2, label="counterexample")
    ax.margins(0)
    ax.autoscale_view()
    ax.grid(False)
    if inputs_of(queries[0]).balls:
        disc = Circle((0, 0), first.units[0], transform=ax.transData)
        for drawn in (*ax.collections, *ax.lines):
            drawn.set_clip_path(disc)
        ax.set_aspect("equal")
    for set_label, (_, label) in zip((ax.set_xlabel, ax.set_ylabel), scales, strict=False):
        set_label(plain(label))
    if len(scales) < 2:
        names = [plain(", ".join(member.labels)) for member in members] if rows > 1 else []
        ax.set_yticks(range(len(names)), names)
    if not scales:
        ax.set_xticks([])
    ax.set_title(heading(perturbation, f"Sample {case.sample}"), fontsize="medium", wrap=True)
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
