"""Reachable sets by any method."""

from contextlib import suppress

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.base.rounding import down, up
from starreach.engines.domains.zonotope.outputs import OutputPass
from starreach.engines.domains.zonotope.passes import Pass
from starreach.engines.domains.zonotope.state import FRESH, SOURCE
from starreach.engines.methods import METHODS, load
from starreach.engines.parameterisation import MAX_COEFFICIENTS, composed
from starreach.engines.problem import program_for
from starreach.engines.settings import Settings
from starreach.ir.depths import is_deep_and_wide
from starreach.ir.levels import with_levels
from starreach.ir.nodes import Graph
from starreach.ir.ops import Program
from starreach.ir.packing import pack
from starreach.perturbations.inputs import InputSet
from starreach.sets.box import Box
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import Forms
from starreach.sets.predicate import Predicate
from starreach.sets.star import Star, StarUnion
from starreach.sets.variables import Variables, fresh
from starreach.solvers.matrices import assemble, sparse

#: With this many multiplications, a box's generators are float32, for half the memory and time.
HUGE = 50_000_000
#: A deep network's set is left as it is if the inputs account for this share of each width.
GRIP = 0.9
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


def _enclosure(forward: OutputPass, inherited: Variables, predicate: Predicate) -> Enclosure | None:
    """The outputs of a pass, whose inputs and source columns have the `inherited` variables."""
    blocks, top = [], 0
    # By a column's name: whether an output has it, and where it came from.
    seen = np.zeros(len(forward.state.origins), np.bool_)
    origins = np.zeros(len(seen), np.int64)
    for slots, rows in forward.outputs(Deadline()):
        used = np.flatnonzero(rows.any(axis=0))
        names = forward.names()[used]
        seen[names], origins[names] = True, forward.state.origins[used]
        blocks.append((top, names, rows[:, used]))
        top += len(slots)
    if not forward.finished:
        return None
    y = forward.state.values[forward.packed.outputs]
    order = np.searchsorted(forward.slots, forward.packed.outputs)
    del forward  # The generators of a long stream's outputs are as large as its pass.
    origin, column = origins[seen], np.cumsum(seen) - 1
    variables = np.where(origin <= FRESH, fresh(len(origin)), inherited[np.maximum(origin, 0)])
    for _, names, _ in blocks:
        names[:] = column[names]
    generators = assemble((top, len(origin)), blocks)[order]
    del blocks
    forms = Forms(y["centre"].copy(), variables, generators, up(y["error"]))
    forms = forms.named(np.flatnonzero(forms.error > 1e-9 * (forms.spread + np.abs(forms.centre))))
    return Enclosure.of(forms, predicate, y["lower"], y["upper"])


def _by_parameters(
    program: Program, sources: Array, rows: Floats, arithmetic: str
) -> tuple[OutputPass, Ints]:
    """A pass that takes the dense columns for a set's parameters, and its inputs' origins."""
    (n, m), centre, own = rows.shape, sources["centre"], np.abs(sources["own"])
    offset = Box(*np.where(own > 0, [down(centre - own), up(centre + own)], centre))
    inputs = InputSet(offset, Box(-np.ones(m), np.ones(m)), rows.T, error=sources["error"])
    front = composed(program, inputs, arithmetic)
    # The variables must be the star's own, to the last bit.
    given = np.zeros(m + n, SOURCE)
    given["own"] = np.concatenate([np.ones(m), sources["own"]])
    given["error"][m:] = 2 * np.abs(offset.centre - centre)
    given = given[: front.box.lower.size]
    given["lower"], given["upper"] = front.box.lower, front.box.upper
    return OutputPass(front.program, given, arithmetic=arithmetic), np.r_[n : n + m, :n]


def _star(program: Program, parts: Enclosure, arithmetic: str) -> Enclosure | None:
    sources, rows, inherited = _sources(parts)
    program = program if rows.size else with_levels(program)

    def plain(dtype: type[np.floating] = np.float64) -> Enclosure | None:
        options = {"dtype": dtype, "arithmetic": arithmetic, "source_rows": rows.astype(dtype)}
        forward = OutputPass(program, sources, **options)
        return _enclosure(forward, inherited, parts.predicate)

    single = pack(program).work[-1] >= HUGE and not is_deep_and_wide(program)
    if not rows.size and single and (found := plain(np.float32)):
        return found
    if 0 < rows.shape[1] <= MAX_COEFFICIENTS and pack(program).gradient_size:
        # A band's energy is a quadratic in these few variables, which a frame's box would hide.
        with suppress(InputError):
            forward, origins = _by_parameters(program, sources, rows, arithmetic)
            if (found := _enclosure(forward, inherited[origins], parts.predicate)) is not None:
                # Only the plain pass sees what constraints have cut off the inputs' ranges.
                other = len(parts.predicate) and plain()
                return found.within(other.lower, other.upper) if other else found
    return plain()


def _interval(program: Program, box: Box, arithmetic: str) -> Enclosure:
    result = Pass(program, box, arithmetic=arithmetic, variables=False)
    if not result.run():
        unbounded = np.full(program.outputs.size, np.inf)
        return Enclosure.of(Forms.constant(np.zeros(len(unbounded)), unbounded), Predicate())
    y = result.state.values[result.packed.outputs]
    return Enclosure.box(y["lower"].copy(), y["upper"].copy())


def _has_grip(result: Enclosure, source: Enclosure) -> bool:
    """Whether every output owes most of its width to the source's variables, and not to errors."""
    forms = result.forms
    linear = abs(forms.generators) @ np.isin(forms.variables, source.forms.variables).astype(float)
    return bool((linear >= GRIP * (result.upper / 2 - result.lower / 2)).all())


def reach(graph: Graph, star: Star, settings: Settings) -> Star | StarUnion:
    """A set that holds the graph's output for every input in the star.

    `auto` has no query to decide here, and gives DeepPoly's set.
    """
    if star.size != graph.input_size:
        raise InputError(
            f"the star has shape {star.shape}, but the model takes {graph.input_shape}"
        )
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
    outer = Star.from_parts(result.within(lower, upper), program.outputs.shape)
    refiner, backward = METHODS[settings.method].refiner, "domains.deeppoly"
    deep = settings.uses_star and refiner != backward and is_deep_and_wide(program)
    if deep and not _has_grip(outer.parts, parts):
        outer = load(backward).refine(program, star, outer, settings, deadline)
    if refiner is None:
        return outer
    refined: Star | StarUnion = load(refiner).refine(program, star, outer, settings, deadline)
    return refined
