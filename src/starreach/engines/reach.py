"""Reachable sets by any method."""

from importlib import import_module

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.base.rounding import up
from starreach.engines.bounders.zonotope.passes import Pass
from starreach.engines.bounders.zonotope.state import FRESH, SOURCE
from starreach.engines.decide import LP_ENGINES
from starreach.engines.one_pass import deeppoly_bounds, program_for
from starreach.engines.settings import Settings
from starreach.graph.nodes import Graph
from starreach.graph.ops import Program
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import Forms
from starreach.sets.predicate import Predicate
from starreach.sets.star import Star
from starreach.sets.union import StarUnion
from starreach.sets.variables import Variables, fresh
from starreach.solvers.matrices import sparse
from starreach.specs.box import Box
from starreach.specs.property import Property

CODOMAINS: dict[str | None, tuple[float, float]] = {
    "softmax": (0.0, 1.0),
    "sigmoid": (0.0, 1.0),
    "log-softmax": (-np.inf, 0.0),
}


def _sources(parts: Enclosure) -> tuple[Array, Floats, Variables]:
    """A set as a pass's inputs, and the variable behind each origin of a column."""
    forms, n = parts.forms, len(parts)
    sources, generators = np.zeros(n, SOURCE), sparse().csc_array(forms.generators)
    sources["centre"], sources["error"] = forms.centre, forms.error
    sources["lower"], sources["upper"] = parts.lower, parts.upper
    # A variable that moves one input alone stays diagonal, as a box's do.
    single = np.flatnonzero(np.diff(generators.indptr) == 1)
    rows, first = np.unique(generators.indices[generators.indptr[single]], return_index=True)
    own, variables = single[first], fresh(n)
    sources["own"][rows] = generators.data[generators.indptr[own]]
    variables[rows] = forms.variables[own]
    dense = np.setdiff1d(np.arange(len(forms.variables)), own)
    source_rows = np.ascontiguousarray(generators[:, dense].toarray())
    return sources, source_rows, np.concatenate([variables, forms.variables[dense]])


def _star(program: Program, parts: Enclosure, arithmetic: str) -> Enclosure | None:
    sources, source_rows, inherited = _sources(parts)
    result = Pass(program, sources, arithmetic=arithmetic, source_rows=source_rows)
    if not result.run():
        return None
    rows = result.rows(result.packed.outputs)
    if result.failed:
        return None
    origins, y = result.state.origins[: result.columns], result.state.values[result.packed.outputs]
    variables = np.where(origins <= FRESH, fresh(len(origins)), inherited[np.maximum(origins, 0)])
    used = rows.any(axis=0)
    forms = Forms(y["centre"].copy(), variables[used], rows[:, used], up(y["error"]))
    forms = forms.named(np.flatnonzero(forms.error > 1e-9 * (forms.spread + np.abs(forms.centre))))
    return Enclosure.of(forms, parts.predicate, y["lower"], y["upper"])


def _interval(program: Program, box: Box, arithmetic: str) -> Enclosure:
    result = Pass(program, box, arithmetic=arithmetic, variables=False)
    if not result.run():
        unbounded = np.full(program.outputs.size, np.inf)
        return Enclosure.of(Forms.constant(np.zeros(len(unbounded)), unbounded), Predicate())
    y = result.state.values[result.packed.outputs]
    return Enclosure.box(y["lower"].copy(), y["upper"].copy())


def reach(graph: Graph, star: Star, settings: Settings) -> Star | StarUnion:
    """A set that holds the graph's output for every input in the star.

    `auto` has no query to decide here, and gives DeepPoly's set.
    """
    if star.size != graph.input_size:
        raise InputError(
            f"the star has shape {star.shape}, but the model takes {graph.input_shape}"
        )
    method = "deeppoly" if settings.method == "auto" else settings.method
    program, deadline = program_for(graph, False, settings), Deadline(settings.timeout)
    parts = star.parts.settled(settings.solver, deadline.share(0.5))
    box, result = Box(parts.lower, parts.upper), None
    if settings.uses_star:
        result = _star(program, parts, settings.arithmetic)
    if result is None:
        result = _interval(program, box, settings.arithmetic)
    head = graph.head if settings.arithmetic == "real" else None  # float32 can overshoot 1
    least, most = CODOMAINS.get(head, (-np.inf, np.inf))
    lower, upper = np.maximum(result.lower, least), np.minimum(result.upper, most)
    if method == "deeppoly":
        sides = Property.between(*np.zeros((2, len(result))))
        bounds = deeppoly_bounds(program, box, sides, settings, deadline)
        lower, upper = (
            np.maximum(lower, bounds[: len(lower)]),
            np.minimum(upper, -bounds[len(lower) :]),
        )
    shape = program.outputs.shape
    if method not in LP_ENGINES:
        return Star.from_parts(result.within(lower, upper), shape)
    with clock.paused():
        engine = import_module(LP_ENGINES[method])
    refined: Star | StarUnion = engine.reach(program, star, settings, deadline)
    return refined.reshape(shape).within(lower.reshape(shape), upper.reshape(shape))
