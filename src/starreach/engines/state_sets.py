"""The set of a stream's states, carried from one piece of a recording to the next.

The parameters θ of a perturbation are the same all along a recording, so the states are kept as a
function of them. The range of θ is divided into cells. For every input of the set whose θ is in a
cell, the states s at the start of a piece satisfy

    |s − centre − slope·(θ − origin) − axes·z| ≤ error    and    lower ≤ s ≤ upper

for some z with ‖z‖₂ ≤ 1.

One zonotope pass over the piece takes the symbols of θ for both the recording and the states, and
z as symbols in a ball. Its result is reduced to the same form: the generators of θ stay, and all
others are enclosed in one ellipsoid. A box in its place would grow at every piece, which is the
wrapping effect, while a linear map takes an ellipsoid to another with no loss. docs/parameters.md
has the derivation.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY, down, gamma, up
from starreach.engines.domains.zonotope.clauses import Clauses
from starreach.engines.domains.zonotope.passes import ZonotopePass, box_sources
from starreach.engines.parameterisation import composed
from starreach.engines.problem import program_for
from starreach.engines.settings import Settings
from starreach.ir.nodes import Graph
from starreach.perturbations.inputs import InputSet
from starreach.properties.linear import Property
from starreach.relaxations.vectors import ellipsoids
from starreach.sets.box import Box


class StateSet(NamedTuple):
    """The states that one cell of the parameters can lead to, in the form of the module's heading.

    Attributes:
        start: The lower corner of the cell, [parameters].
        end: Its upper corner.
        origin: [parameters].
        slope: [states, parameters].
        axes: [states, states].
        centre: [states], as are `error`, `lower` and `upper`.
    """

    start: Floats
    end: Floats
    origin: Floats
    slope: Floats
    axes: Floats
    centre: Floats
    error: Floats
    lower: Floats
    upper: Floats

    @classmethod
    def first(cls, cell: Box, states: Floats) -> "StateSet":
        """Return the set of a stream's first states, which no parameter has moved yet."""
        slope, error = np.zeros((len(states), len(cell.lower))), np.zeros(len(states))
        axes = np.zeros((len(states), len(states)))
        return cls(cell.lower, cell.upper, cell.centre, slope, axes, states, error, states, states)

    @property
    def looseness(self) -> float:
        """The states' mean error, as a share of their mean magnitude."""
        error = (self.error + np.linalg.norm(self.axes, axis=1)).sum()
        size = np.abs(self.centre) + np.abs(self.slope) @ (self.end - self.start)
        return float(error / (size.sum() + error + TINY))

    def at_centre(self) -> "StateSet":
        """Return the set for the middle of the cell alone, which no splitting could improve on."""
        middle = self.start / 2 + self.end / 2
        return self._replace(start=middle, end=middle)

    def halves(self, axis: int, knee: float) -> list["StateSet"]:
        """Bisect the cell along one parameter, on a scale that is logarithmic beyond its knee."""
        ends = np.array([self.start[axis], self.end[axis]])
        middle = ends.mean() if np.isinf(knee) else knee * np.sinh(np.arcsinh(ends / knee).mean())
        here, middle = np.arange(len(self.start)) == axis, np.clip(middle, *ends)
        return [
            self._replace(end=np.where(here, middle, self.end)),
            self._replace(start=np.where(here, middle, self.start)),
        ]


class PieceBounds:
    """Bounds one piece of a recording from sets of states, for one member of a perturbation.

    Args:
        graph: The piece. Its flat input is the recording's part and then the states.
        states: The slots of the states that are handed on.
        inputs: The set of the recording's part. Any ball or constraint is ignored, which only
            makes the set larger.
        hull: A box around all the sets of states that will be given.
        prop: The property of the graph's logits or outputs. None if nothing is asked of them.
        logits: Whether it is about the logits.
        settings: They give the arithmetic.
    """

    def __init__(
        self,
        graph: Graph,
        states: Ints,
        inputs: InputSet,
        hull: Box,
        prop: Property | None,
        logits: bool,
        settings: Settings,
    ) -> None:
        self._count, self._arithmetic = len(states), settings.arithmetic
        if (key := ("with states", logits)) not in graph.programs:
            slots = np.concatenate([(graph.logits if logits else graph.output).ravel(), states])
            graph.programs[key] = replace(
                graph, output=slots, logits=slots, head=None, rows=None, programs={}
            )
        program = program_for(graph.programs[key], False, replace(settings, method="star"))
        self._whole = whole = composed(program, _with_states(inputs, hull), settings.arithmetic)
        width, self._clauses = whole.program.outputs.size, None
        if prop is not None:
            wide = prop.at_outputs(np.arange(graph.output.size), width)
            self._clauses = Clauses(whole.program, wide, early=False)

    def bound(self, given: StateSet, deadline: Deadline) -> tuple[Floats, StateSet] | None:
        """Make one pass over the piece, for the parameters of one cell.

        Returns:
            A lower bound on each clause, and the set of the states that are handed on. It is None
            if the pass overflowed or ran out of time.
        """
        whole, n, k = self._whole, self._count, len(given.start)
        sources = box_sources(whole.box.lower, whole.box.upper)
        sources[:k] = box_sources(given.start, given.end)
        middle, radius = sources["centre"][:k].copy(), sources["own"][:k].copy()
        width = k + n * bool(given.axes.any())
        rows = np.zeros((len(sources), width))
        rows[:k, :k], sources["own"][:k] = np.diag(radius), 0
        if n and len(sources) > k:  # Otherwise every state is one number, which the program holds.
            # With parameters, the program takes each state less the centre of its hull.
            taken = np.asarray(whole.centre)[-n:] if k else np.zeros(n)
            size = np.abs(given.slope) @ (np.abs(middle - given.origin) + radius)
            rounding = gamma(k + 4) * (np.abs(given.centre) + np.abs(taken) + size) + TINY
            rows[-n:], own = np.hstack([given.slope * radius, given.axes])[:, :width], sources[-n:]
            own["centre"] = given.centre - taken + given.slope @ (middle - given.origin)
            own["own"], own["error"] = 0, given.error + rounding
            own["lower"], own["upper"] = down(given.lower - taken), up(given.upper - taken)
        sources["error"] *= 1 + gamma(2)
        # A long memory would add up the rounding of float32 generators, so these are float64.
        forward = ZonotopePass(
            whole.program,
            sources,
            arithmetic=self._arithmetic,
            source_rows=rows,
            clauses=self._clauses,
        )
        if width > k:
            forward.state.balls[0], forward.state.control["balls"] = (k, width, 2, 0), 1
        if forward.finish(deadline) and (found := _reduced(forward, n, given, middle, radius)):
            return forward.lower, found
        return None


def _with_states(inputs: InputSet, hull: Box) -> InputSet:
    """Return the flat set of a recording's part, followed by states in a box."""
    n, size = len(hull.lower), inputs.offset.lower.size
    lower = np.concatenate([inputs.offset.lower, hull.lower], axis=None)
    upper = np.concatenate([inputs.offset.upper, hull.upper], axis=None)
    return replace(
        inputs,
        offset=Box(lower, upper),
        basis=np.pad(inputs.basis.reshape(-1, size), [(0, 0), (0, n)]),
        error=np.pad(np.broadcast_to(inputs.error, inputs.shape).ravel(), (0, n)),
        limits=None,
        ball=None,
        # A point of a ball is not rounded into it, and `composed` then covers that rounding.
        realise=inputs.realise if inputs.ball is None else lambda _, delta: delta,
    )


def _reduced(
    forward: ZonotopePass, n: int, given: StateSet, middle: Floats, radius: Floats
) -> StateSet | None:
    """Read the last n outputs of a finished pass. Its first symbols are (θ − middle) / radius."""
    slots, k = forward.packed.outputs[len(forward.packed.outputs) - n :], len(middle)
    rows = forward.rows(slots)
    values = forward.state.values[slots]
    # Order reduction may have moved a parameter's symbol, or made it a part of the error.
    parameter = forward.state.origins[: forward.columns] - len(forward.state.sources)
    kept = np.flatnonzero((parameter >= 0) & (parameter < k))
    kept = kept[radius[parameter[kept]] > 0]
    slope = np.zeros((n, k))
    slope[:, parameter[kept]] = rows[:, kept] / radius[parameter[kept]]
    rounding = gamma(2) * np.abs(rows[:, kept]).sum(axis=1) + TINY * (1 + radius.sum())
    rows[:, kept] = 0
    error = (values["error"] + rounding) * (1 + gamma(k + 4))
    axes = np.zeros((n, n))
    if rows.any():
        axes = ellipsoids.factors(ellipsoids.around(rows[None], forward.balls))[0]
    centre, lower, upper = (values[name].copy() for name in ("centre", "lower", "upper"))
    parts = slope, axes, centre, error, lower, upper
    if forward.failed or not all(np.isfinite(part).all() for part in parts):
        return None
    return StateSet(given.start, given.end, middle, *parts)


def hull_of(sets: Sequence[StateSet]) -> Box:
    """Return a box around several sets of states."""
    return Box(np.min([s.lower for s in sets], axis=0), np.max([s.upper for s in sets], axis=0))
