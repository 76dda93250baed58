"""The check that a graph computes what the deployed model does."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.errors import MismatchError
from starreach.ir.nodes import Graph

#: Two results agree within this many machine epsilons of the largest output: 1.2e-4, or 1.6e-2 in
#: float16.
EPSILONS = {2: 16, 4: 1024, 8: 2**39}
#: Or within this many times what one rounding error in every node does to the output.
CONDITIONING = 64
#: Points are evaluated together, up to this many values.
MAX_VALUES = 2**22
NO_CHECK = "the model gives NaN or infinity there, so it cannot be compared with its runtime"


def probe(shape: tuple[int, ...]) -> Floats:
    """A fixed input with no symmetry, so that a misplaced axis or sign shows."""
    return np.random.default_rng(0).uniform(-1, 1, shape)


def rounding_allowance(y: Array, dtype: np.dtype[Any]) -> float:
    """How far a well-conditioned model that runs in this type may be from the result y."""
    size = float(np.abs(y).max(initial=0.01))
    return EPSILONS[dtype.itemsize] * float(np.finfo(dtype).eps) * size


def check_agreement(graph: Graph, x: Array, output: Array, logits: Array) -> bool:
    """Refuse a graph that differs at x from the deployed output or logits by more than rounding.

    Returns:
        Whether all the values were finite, and so all were compared.
    """
    (found,) = _compare(graph, x[None], [output], [logits])
    if found.difference:
        raise MismatchError(_message(graph, found.difference))
    return found.complete


def disagreements(
    graph: Graph, points: Array, outputs: Sequence[Array], logits: Sequence[Array]
) -> list[str]:
    """For each point, why the deployed model's output and logits do not confirm the graph, or "".

    The points are stacked on a first axis, in the model's own type. A value that is not finite
    confirms nothing.
    """
    return [
        _message(graph, found.difference)
        if found.difference
        else ""
        if found.complete
        else NO_CHECK
        for found in _compare(graph, np.asarray(points), outputs, logits)
    ]


class _Comparison(NamedTuple):
    #: How the two differ, or "".
    difference: str
    #: Overflow, or a logarithm of a negative number, says nothing either way.
    complete: bool


def _compare(
    graph: Graph, points: Array, outputs: Sequence[Array], logits: Sequence[Array]
) -> Iterator[_Comparison]:
    epsilon = float(np.finfo(points.dtype).eps)
    for x, ours, *given in zip(points, _results(graph, points), outputs, logits, strict=True):
        difference, complete = "", True
        for k, own in enumerate(ours):
            theirs = np.asarray(given[k], np.float64)
            if theirs.shape != own.shape:
                difference = f"shape {list(own.shape)} against {list(theirs.shape)}"
                break
            defined = np.isfinite(theirs) & np.isfinite(own)
            complete &= bool(defined.all())
            gap = np.abs(own[defined] - theirs[defined]).max(initial=0)
            allowed = rounding_allowance(theirs[defined], x.dtype)
            if gap > allowed:
                shaken = next(_results(graph, x[None], max(epsilon, 2.0**-23)))[k]
                if gap > allowed + CONDITIONING * np.abs(shaken[defined] - own[defined]).max():
                    difference = f"by {gap:.3g}"
        yield _Comparison(difference, complete)


def _results(graph: Graph, points: Array, noise: float = 0.0) -> Iterator[list[Floats]]:
    """Each point's output and any logits, with each node's result off by a relative `noise`."""
    random = np.random.default_rng(0)
    slots = graph.input_size + sum(node.size for node in graph.nodes)
    step = max(MAX_VALUES // slots, 1)
    for batch in (points[k : k + step] for k in range(0, len(points), step)):
        values, at = np.empty((len(batch), slots)), graph.input_size
        values[:, :at] = batch.reshape(len(batch), -1)
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                clock.check()
                result = values[:, at : at + node.size]
                result[:] = node.evaluate(values)
                if noise:
                    result *= 1 + noise * random.standard_normal(node.size)
                at += node.size
        wanted = [graph.output, graph.logits] if graph.head else [graph.output]
        yield from ([np.asarray(row[part]) for part in wanted] for row in values)


def _message(graph: Graph, difference: str) -> str:
    return (
        f"at input shape {list(graph.input_shape)}, starreach's evaluation of the model differs "
        f"from its runtime's ({difference}), so a proof would not be about the deployed model; "
        "try another exporter or opset"
    )
