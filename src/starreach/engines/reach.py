"""Reachable sets by any method: what `reach` computes for a graph and a star or a union.

A zonotope pass gives one star that shares the input's variables. The other methods narrow that
star, or replace it. A result remembers its graph and source, so that a later layer can be bounded
together with the earlier ones.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.errors import InputError
from starreach.base.rounding import TINY, down, up
from starreach.engines.domains.deep_networks import is_deep_and_wide
from starreach.engines.domains.zonotope.passes import OutputPass, ZonotopePass
from starreach.engines.domains.zonotope.state import FRESH, SOURCE
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.methods import load
from starreach.engines.parameterisation import composed
from starreach.engines.problem import program_for
from starreach.engines.settings import Settings
from starreach.ir.levels import with_levels
from starreach.ir.nodes import Graph, Repeat
from starreach.ir.ops import Affine, Load, Program
from starreach.ir.packing import pack
from starreach.ir.tensor import Builder
from starreach.perturbations.inputs import InputSet
from starreach.sets.algebra import StarSet
from starreach.sets.box import Box
from starreach.sets.enclosure import Enclosure, Origin
from starreach.sets.forms import Forms, Variables, fresh
from starreach.sets.nonlinear import NEGLIGIBLE
from starreach.sets.predicate import Predicate
from starreach.sets.star import Star, StarUnion
from starreach.solvers.matrices import assemble, sparse

#: The range of the output of each kind of trailing function.
CODOMAINS: dict[str | None, tuple[float, float]] = {
    "softmax": (0.0, 1.0),
    "sigmoid": (0.0, 1.0),
    "log-softmax": (-np.inf, 0.0),
}
_hashed: WeakKeyDictionary[Graph, tuple[tuple[Array, int], ...]] = WeakKeyDictionary()


def _sources(parts: Enclosure) -> tuple[Array, Floats, Variables]:
    """Write a set as the inputs of a zonotope pass.

    Returns:
        A `SOURCE` record for each of the n inputs; the generators that move several inputs, [n, m];
        and the variables, [n + m]: each input's own, and then those of the shared generators.
    """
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
    """Run a pass and collect its outputs. `inherited` are the variables that `_sources` gave."""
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
    negligible = 1e-9 * (forms.spread + np.abs(forms.centre)) + np.sqrt(TINY)
    forms = forms.named(np.flatnonzero(forms.error > negligible))
    return Enclosure.of(forms, predicate, y["lower"], y["upper"])


def _parameterised(
    program: Program, sources: Array, rows: Floats, arithmetic: str
) -> tuple[Program, Box, Floats]:
    """Return the program of a star's variables, their box, and how far its centre has moved."""
    m, centre, own = rows.shape[1], sources["centre"], np.abs(sources["own"])
    offset = Box(*np.where(own > 0, [down(centre - own), up(centre + own)], centre))
    inputs = InputSet(offset, Box(-np.ones(m), np.ones(m)), rows.T, error=sources["error"])
    whole = composed(program, inputs, arithmetic)
    return whole.program, whole.box, np.abs(offset.centre - centre)


def _by_parameters(
    program: Program, sources: Array, rows: Floats, arithmetic: str
) -> tuple[OutputPass, Ints]:
    """Return a pass that takes a star's shared variables as parameters, and its inputs' origins."""
    (n, m), (program, box, moved) = rows.shape, _parameterised(program, sources, rows, arithmetic)
    # The variables must be the star's own, to the last bit.
    given = np.zeros(m + n, SOURCE)
    given["own"] = np.concatenate([np.ones(m), sources["own"]])
    given["error"][m:] = 2 * moved
    given = given[: box.lower.size]
    given["lower"], given["upper"] = box.lower, box.upper
    return OutputPass(program, given, arithmetic=arithmetic), np.r_[n : n + m, :n]


def _zonotope(program: Program, parts: Enclosure, arithmetic: str) -> Enclosure | None:
    """Return the zonotope pass's set, or None if it overflows."""
    sources, rows, inherited = _sources(parts)
    program = program if rows.size else with_levels(program)

    def plain(dtype: type[np.floating] = np.float64) -> Enclosure | None:
        options = {"dtype": dtype, "arithmetic": arithmetic, "source_rows": rows.astype(dtype)}
        forward = OutputPass(program, sources, **options)
        return _enclosure(forward, inherited, parts.predicate)

    large = pack(program).work[-1] >= HEURISTICS.reach_float32_work
    single = large and not is_deep_and_wide(program)
    if not rows.size and single and (found := plain(np.float32)):
        return found
    if 0 < rows.shape[1] <= HEURISTICS.max_precomputed_coefficients and pack(program).gradient_size:
        # A band's energy is a quadratic in these few variables, which a frame's box would hide.
        with suppress(InputError):
            forward, origins = _by_parameters(program, sources, rows, arithmetic)
            if (found := _enclosure(forward, inherited[origins], parts.predicate)) is not None:
                # Only the plain pass sees what constraints have cut off the inputs' ranges.
                other = len(parts.predicate) and plain()
                return found.within(other.lower, other.upper) if other else found
    return plain()


def _interval(program: Program, box: Box, arithmetic: str) -> Enclosure:
    """Return the box that interval arithmetic gives."""
    result = ZonotopePass(program, box, arithmetic=arithmetic, symbols=False)
    if not result.run():
        unbounded = np.full(program.outputs.size, np.inf)
        return Enclosure.of(Forms.constant(np.zeros(len(unbounded)), unbounded), Predicate())
    y = result.state.values[result.packed.outputs]
    return Enclosure.box(y["lower"].copy(), y["upper"].copy())


def _forward(graph: Graph, source: Enclosure, settings: Settings) -> Enclosure:
    """Return the set from one forward pass: a zonotope where the method has one, else a box."""
    program = program_for(graph, False, settings)
    result = _zonotope(program, source, settings.arithmetic) if settings.uses_star else None
    if result is None:
        result = _interval(program, Box(source.lower, source.upper), settings.arithmetic)
    head = graph.head if settings.arithmetic == "real" else None  # float32 can overshoot 1.
    least, most = CODOMAINS.get(head, (-np.inf, np.inf))
    return result.within(np.maximum(result.lower, least), np.minimum(result.upper, most))


def _deeppoly(
    program: Program, source: Enclosure, outer: Enclosure, settings: Settings, deadline: Deadline
) -> Enclosure:
    """Narrow `outer` by DeepPoly, which substitutes back to the source's shared variables."""
    sources, rows, _ = _sources(source)
    inputs = []
    if rows.size and settings.uses_star:
        with suppress(InputError):
            inputs.append(_parameterised(program, sources, rows, settings.arithmetic)[:2])
    # Only the box of the inputs sees what constraints and intervals have cut off.
    if not inputs or not source.implied or source.predicate.groups:
        inputs.append((program, Box(source.lower, source.upper)))
    for program, box in inputs:
        outer = outer.within(
            *load("domains.deeppoly").output_bounds(program, box, settings, deadline)
        )
    return outer


def _has_blown_up(result: Enclosure, source: Enclosure, program: Program, deep: bool) -> bool:
    """Tell whether relaxation errors make up too much of the width (the wrapping effect)."""
    forms = result.forms
    linear = abs(forms.generators) @ np.isin(forms.variables, source.forms.variables).astype(float)
    if deep:
        widths = result.upper / 2 - result.lower / 2
        return not (linear >= HEURISTICS.reach_deep_linear_share * widths).all()
    errors = forms.spread + forms.error - NEGLIGIBLE * forms.size
    share = HEURISTICS.reach_linear_share[
        bool(pack(program).work[-1] >= HEURISTICS.reach_costly_work)
    ]
    return not linear.sum() >= share * errors.sum()


def _weights(graph: Graph) -> tuple[tuple[Array, int], ...]:
    """Return the arrays that hold a graph's coefficients, each with a hash of its content.

    A model whose weights are edited gives a new graph, so each graph is hashed only once.
    """
    if graph not in _hashed:
        arrays = {}
        for node in graph.nodes:
            for value in vars(node).values():
                if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                    whole = value.base if isinstance(value.base, np.ndarray) else value
                    arrays[id(whole)] = whole
        _hashed[graph] = tuple((array, hash(array.tobytes())) for array in arrays.values())
    return _hashed[graph]


def _chained(first: Graph, rows: Ints, graph: Graph) -> Graph:
    """Return the graph that computes `graph` of these rows of the first one's flat output."""
    own = np.arange(first.starts[-1], first.starts[-1] + graph.starts[-1] - graph.input_size)
    slot = np.concatenate([first.output.ravel()[rows], own])
    repeats = (Repeat(r.step, r.first + len(first.nodes), slot[r.x]) for r in graph.repeats)
    return replace(
        graph,
        input_shape=first.input_shape,
        nodes=(*first.nodes, *(node.renumbered(slot) for node in graph.nodes)),
        sources=first.sources + graph.sources,
        output=slot[graph.output],
        logits=slot[graph.logits],
        programs={},
        repeats=(*first.repeats, *repeats),
    )


def side_by_side(*parts: Enclosure) -> Enclosure:
    """Join the coordinates of several sets, and keep what each remembers of its origin.

    The joint origin runs their graphs side by side, on their sources together. Sets that are parts
    of one result, as an LSTM's h and c are, share a single copy of its graph.
    """
    joined = Enclosure.stack(parts)
    origins = [x.origin if x.origin and x.origin.is_current else None for x in parts]
    distinct = {(id(o.source), id(o.graph)): o for o in origins if o}
    if not distinct:
        return joined
    plain = [x for x, origin in zip(parts, origins, strict=True) if not origin]
    source = Enclosure.stack([*(origin.source for origin in distinct.values()), *plain])
    graph, outputs, top = Builder((len(source),)).finish(np.empty(0)), {}, 0
    for key, origin in distinct.items():
        rows, top = top + np.arange(len(origin.source)), top + len(origin.source)
        graph = _chained(replace(graph, output=rows), np.arange(len(rows)), origin.graph)
        outputs[key] = graph.output.ravel()
    slots = []
    for x, own in zip(parts, origins, strict=True):
        slots.append(
            outputs[id(own.source), id(own.graph)][own.rows] if own else top + np.arange(len(x))
        )
        top += 0 if own else len(x)
    output = np.concatenate(slots)
    graph = replace(graph, output=output, logits=output, head=None, rows=None)
    layers = sum(origin.layers for origin in distinct.values())
    weights = tuple(pair for origin in distinct.values() for pair in origin.weights)
    return replace(joined, origin=Origin(source, graph, np.arange(len(output)), layers, weights))


def _remembers(settings: Settings) -> bool:
    return settings.arithmetic == "real" and settings.method != "interval"


def _origin(graph: Graph, source: Enclosure, settings: Settings) -> Origin:
    """Return the image's origin: the graph, after any earlier ones that the source remembers."""
    own = Origin(source, graph, np.arange(graph.output.size), 1, _weights(graph))
    earlier = source.origin if _remembers(settings) else None
    if not (earlier and earlier.layers < HEURISTICS.reach_max_layers and earlier.is_current):
        return own
    chain = _chained(earlier.graph, earlier.rows, graph)
    return Origin(
        earlier.source, chain, own.rows, earlier.layers + 1, earlier.weights + own.weights
    )


def _narrowed(
    result: Enclosure, origin: Origin, settings: Settings, deadline: Deadline
) -> Enclosure:
    """Narrow a forward pass's set by DeepPoly, if the method asks for that or the pass blew up."""
    program = program_for(origin.graph, False, settings)
    deep = settings.uses_star and is_deep_and_wide(program)
    may_go_on = deep or settings.method == "auto"
    if settings.method == "deeppoly" or (
        may_go_on and _has_blown_up(result, origin.source, program, deep)
    ):
        return _deeppoly(program, origin.source, result, settings, deadline)
    return result


def _one_star(graph: Graph, source: Enclosure, settings: Settings, deadline: Deadline) -> Enclosure:
    """Return one star around the image of another, by any method but `exact-star`."""
    source = source.settled(settings.solver, deadline.share(0.5))
    result, origin = _forward(graph, source, settings), _origin(graph, source, settings)
    chain = program_for(origin.graph, False, settings)
    if origin.layers > 1 and pack(chain).gradient_size:
        # A vector operation's remainder is an ellipsoid within a pass, but a box in a star.
        whole = _forward(origin.graph, origin.source, settings)
        result = result.within(whole.lower, whole.upper)
    result = _narrowed(result, origin, settings, deadline)
    if settings.method == "star-lp":
        # Constraints carry over to the next layer, but DeepPoly's bounds for smooth functions do
        # not.
        own, star_lp = program_for(graph, False, settings), load("domains.star_lp")
        inputs = (own, source) if own.is_piecewise_linear() else (chain, origin.source)
        found = star_lp.enclose(star_lp.walk_from(*inputs, settings, deadline), deadline).output
        # A pass that the time-out has stopped leaves only a box, and the zonotope says more.
        best, other = (found, result) if len(found.forms.variables) else (result, found)
        result = best.within(other.lower, other.upper)
    return replace(result, origin=origin) if _remembers(settings) else result


def _pieces(
    graph: Graph, star: StarSet, settings: Settings, deadline: Deadline
) -> tuple[list[Enclosure], bool]:
    """Return the stars of `exact-star`, and whether their union is the image."""
    star_lp, unions = load("domains.star_lp"), load("branching.unions")
    program, members = program_for(graph, False, settings), [x.explicit() for x in star.members]
    hull = members[0] if len(members) == 1 else Enclosure.box(*map(np.ravel, star.quick_bounds()))
    walk = star_lp.walk_from(program, hull, settings, deadline)

    def root(walk: Any, deadline: Deadline) -> Any:
        outer = _one_star(graph, walk.source, replace(settings, method="star"), deadline)
        trace = star_lp.enclose(walk, deadline)
        return replace(trace, output=trace.output.within(outer.lower, outer.upper))

    if walk.overflowed:
        return [root(walk, deadline).output], False
    if not walk.is_smooth:
        found: tuple[list[Enclosure], bool] = unions.linear_pieces(
            walk,
            [walk.source] if len(members) == 1 else members,
            lambda: root(walk, deadline).output,
            settings,
            deadline.share(HEURISTICS.reach_splitting_share),
        )
        return found
    pieces: list[Enclosure] = []
    for k, source in enumerate(members):
        share, waiting = deadline.share(1 / (len(members) - k)), len(members) - k - 1
        room = settings.max_stars and max(settings.max_stars - len(pieces) - waiting, 1)
        walk = star_lp.walk_from(program, source, settings, share) if len(members) > 1 else walk
        pieces += unions.refined_pieces(
            walk, root(walk, share), replace(settings, max_stars=room), share
        )
    return pieces, False


def reach(graph: Graph, star: StarSet, settings: Settings) -> Star | StarUnion:
    """Return a set that holds the graph's output for every input in a star or a union.

    It is a union if the input is one, or if the method is `exact-star`.
    """
    if star.size != graph.input_size:
        raise InputError(
            f"the star has shape {star.shape}, but the model takes {graph.input_shape}"
        )
    program, deadline = program_for(graph, False, settings), Deadline(settings.timeout)
    is_union, shape = isinstance(star, StarUnion), program.outputs.shape
    # An affine map of a union is exact, and needs no pass for each member.
    affine = all(isinstance(op, Load | Affine) for op in program.ops)
    if settings.method == "exact-star" or (is_union and affine and settings.method != "interval"):
        members, exact = _pieces(graph, star, settings, deadline)
        exact &= star.exact and settings.arithmetic == "real"
    else:
        sources = [x for x in star.members if not (is_union and x.is_empty(settings.solver))]
        members, exact = [], False
        for k, source in enumerate(sources):
            members.append(
                _one_star(graph, source, settings, deadline.share(1 / (len(sources) - k)))
            )
    if not members:
        raise InputError("the input set is empty")
    is_split = settings.method == "exact-star" and not affine
    if isinstance(star, StarUnion) and len(members) == len(star) and not is_split:
        return star.with_members(members, shape, exact)
    stars = [Star.from_parts(x, shape) for x in members]
    return (
        StarUnion(stars, exact=exact) if is_union or settings.method == "exact-star" else stars[0]
    )


def star_around(inputs: InputSet) -> Star:
    """Return a star around a set of inputs. It is that set itself where the set is a polytope."""
    star = Star.from_bounds(inputs.offset.lower, inputs.offset.upper)
    if not len(inputs.basis):
        return star
    moving: Any = Star.from_bounds(inputs.parameters.lower, inputs.parameters.upper)
    if inputs.limits is not None:
        moving = moving.intersect(*inputs.limits)
    if inputs.coefficient_graph is not None:
        moving = reach(inputs.coefficient_graph, moving, Settings(method="star"))
    if inputs.saturation is None:
        moving = moving.affine_map(inputs.basis.reshape(len(inputs.basis), -1).T)
    else:
        moving = reach(inputs.saturated_graph(), moving, Settings(method="star"))
    star += moving.reshape(inputs.shape)
    error = np.broadcast_to(inputs.error, inputs.shape).ravel()
    return Star.from_parts(star.parts.widened(error), inputs.shape)
