"""A check of every proof against the deployed model, before it is called `verified`.

A proof is about our graph of the model and our inequalities for the goal. So the user's own file is
run at a few inputs of the set. The graph must agree with it there, and its real output must meet
the goal. This is a test, which can only take a proof away.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.engines.query import Query
from starreach.model.agreement import NO_CHECK, disagreements, rounding_allowance
from starreach.model.base import Model
from starreach.model.trace_cache import is_ours
from starreach.perturbations.inputs import InputSet

SECOND_OPINION = "second opinion"
BROKEN = (
    "second opinion: the bound holds for the network over the reals, but the model's own output "
    "breaks the goal at an input of the set"
)


class Disagreement(UnsupportedError):
    """The deployed model does not confirm the graph. The query is then `unknown`."""


class Probe(NamedTuple):
    #: In the model's shape and type.
    x: Array
    #: Its parameters, or None if it cannot serve as a counterexample.
    theta: Floats | None


def probes(
    inputs: InputSet, weakest: Floats | None, dtype: type[np.floating], sample: Array | None = None
) -> list[Probe]:
    """The sample or else the set's centre, the corner that the bound points to, and a random one.

    If the engine names no corner, the one opposite the random one stands in.
    """
    random = np.random.default_rng(0)
    boxes = inputs.parameters, inputs.offset
    sides = [random.random(box.lower.shape) < 0.5 for box in boxes]

    def corner(flipped: bool) -> Probe:
        pairs = zip(sides, boxes, strict=True)
        return at(*(np.where(side != flipped, box.lower, box.upper) for side, box in pairs))

    def at(theta: Floats, delta: Floats) -> Probe:
        allowed = inputs.allowed(theta)
        if allowed is not None and (x := inputs.point(allowed, delta, dtype)) is not None:
            return Probe(x, allowed)
        return first if first is not None else rounded(delta)

    def rounded(x: Floats) -> Probe:
        with np.errstate(over="ignore"):
            return Probe(x.reshape(inputs.shape).astype(dtype), None)

    first = None if sample is None else Probe(sample, None)
    if inputs.is_box and np.array_equal(inputs.offset.lower, inputs.offset.upper):
        return [at(np.empty(0), inputs.offset.lower)]
    first = first or at(*(box.centre for box in boxes))
    if weakest is None:
        return [first, corner(True), corner(False)]
    return [first, at(np.empty(0), weakest) if inputs.is_plain else rounded(weakest), corner(False)]


def real_outputs(model: Model, query: Query, points: Sequence[Array]) -> list[Floats]:
    """The deployed model's output at each point, with any softmax. Raises `Disagreement`.

    An output that holds a NaN confirms nothing, so it is a disagreement too.
    """
    graph, stacked = query.graph, np.array(points)
    try:
        if model.has_runtime:
            outputs, logits = zip(*map(model.run_both, points), strict=True)
            quick = _program_agrees(query, stacked, logits if query.logits else outputs)
            agreed = quick and all(np.isfinite(y).all() for y in outputs)
            reasons = [] if agreed else disagreements(graph, stacked, outputs, logits)
        else:  # The graph is the model, unless a subclass says otherwise.
            own = is_ours(model)
            outputs = tuple(
                graph.evaluate(stacked) if own else [model.replay(x, False) for x in points]
            )
            reasons = [NO_CHECK for y in outputs if not np.isfinite(y).all()]
    except InputError as error:
        raise Disagreement(f"second opinion: at an input of the set, {error}") from error
    # A difference says more than a NaN does.
    if reasons := sorted(filter(None, reasons), key=NO_CHECK.__eq__):
        undefined = "the model gives NaN or infinity at an input of the set"
        raise Disagreement(f"second opinion: {undefined if reasons[0] == NO_CHECK else reasons[0]}")
    return [np.asarray(y, np.float64) for y in outputs]


def _program_agrees(query: Query, points: Array, values: Sequence[Array]) -> bool:
    """Whether the compiled program of the proof gives these values, which is ten times quicker to
    see than whether the graph does. If not, the graph is asked, with its conditioning in mind."""
    with clock.paused():
        from starreach.ir.concrete import Evaluator
        from starreach.ir.lowering import lower
        from starreach.ir.packing import pack

    program = lower(query.graph, logits=query.logits)
    if pack(program).gradient_size or any(y.shape != program.outputs.shape for y in values):
        return False  # Band energies have bounds but no values.
    columns = points.reshape(len(points), -1).T.astype(np.float64)
    ours = Evaluator(program, len(points)).outputs(columns).T.reshape(np.shape(values))
    return all(
        np.isfinite(y).all() and np.abs(own - y).max() <= rounding_allowance(y, points.dtype)
        for own, y in zip(ours, values, strict=True)
    )
