"""Finds which weight of the file is behind each coefficient of the graph, knowing no operator.

Importing a weight moves it about, and may scale it or add a constant: a coefficient is
offset + factor·w[index]. So the model is traced with its weights replaced. All low and then all
high give the factor, and weights that spell their own positions, a digit a trace, give the index.
The real weights then check the result.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError, UnsupportedError
from starreach.ir.nodes import Graph, Linear, Node, Sum, Unary
from starreach.model.base import Model
from starreach.model.tracer import Tracer
from starreach.sets.box import Box
from starreach.training.weights import Weight, Weights

#: Probe weights lie from LOW to 2·LOW, away from the 0 and 1 that importers leave out.
LOW = 0.25
#: The bits of a probe weight that carry no digit, and absorb the rounding of folded constants.
SPARE_BITS = 6
MOST_BITS = 12


class Link(NamedTuple):
    """An array of coefficients moves by factor·Δw[weight]. The factor is 0 for a fixed one."""

    weight: Ints
    factor: Floats


class Linked(NamedTuple):
    graph: Graph
    #: By the id of an array of coefficients in the graph, if a weight reaches it.
    links: dict[int, Link]


class Example(NamedTuple):
    """An input in the model's shape, with the model's further inputs."""

    x: Array
    extras: Mapping[str, Array]


def coefficients(node: Node) -> tuple[Floats, ...]:
    if isinstance(node, Sum):
        return node.scale, node.bias
    return (node.weight,) if isinstance(node, Linear) else ()


def trace(model: Model, example: Example, *, at_point: bool) -> Graph:
    """The graph for every input of this shape, or with comparisons decided `at_point`."""
    x = np.asarray(example.x, np.float64)
    tracer = Tracer(x.shape, Box(x, x) if at_point else None, concrete=at_point)
    return tracer.finish(model.given(example.extras).build(tracer.input))


def needs_point(model: Model, example: Example) -> bool:
    """Whether the graph depends on the input's values, as a loop over unmasked steps does."""
    try:
        trace(model, example, at_point=False)
    except UnsupportedError:
        return True
    return False


class Linker:
    def __init__(self, weights: Weights, *, at_point: bool) -> None:
        self.weights, self.at_point = weights, at_point
        bits = min(np.finfo(tensor.array.dtype).nmant for tensor in weights.tensors)
        bits = min(bits, np.finfo(weights.model.dtype).nmant)
        self._base, self._roundoff = 2 ** min(bits - SPARE_BITS, MOST_BITS), 2.0**-bits
        positions = np.arange(len(weights.values))
        probes = [0 * positions, 0 * positions + self._base, positions % self._base]
        while (positions := positions // self._base).any():
            probes.append(positions % self._base)
        self._probes = [
            weights.model_with(LOW * (1 + digits / self._base), checked=False) for digits in probes
        ]

    def __call__(self, example: Example) -> Linked:
        models = self.weights.model, *self._probes
        graph, *others = (trace(model, example, at_point=self.at_point) for model in models)
        links: dict[int, Link] = {}
        seen: set[tuple[int, ...]] = set()
        for arrays in _matching(graph, others):
            if (key := tuple(map(id, arrays))) not in seen:
                seen.add(key)
                if link := self._link(*arrays):
                    links[key[0]] = link
        return Linked(graph, links)

    def _link(self, real: Floats, low: Floats, high: Floats, *digits: Floats) -> Link | None:
        if all(np.array_equal(real, other) for other in (low, high, *digits)):
            return None
        span, values = high - low, self.weights.values
        index = np.zeros(real.shape, np.int64)
        for spelt in reversed(digits):
            digit = np.divide(spelt - low, span, out=np.zeros(real.shape), where=span != 0)
            index = index * self._base + np.rint(digit.clip(0, 1) * self._base).astype(np.int64)
        index, factor = index.clip(0, len(values) - 1), span / LOW
        size = np.abs(low) + np.abs(high) + np.abs(real)
        allowed = 8 * self._roundoff * size * (1 + np.abs(values[index]) / LOW)
        if (np.abs(low + factor * (values[index] - LOW) - real) > allowed).any():
            raise UnsupportedError("a coefficient of the graph depends on several weights")
        return Link(index, factor)


def _matching(graph: Graph, others: Sequence[Graph]) -> Iterator[tuple[Floats, ...]]:
    """Each array of coefficients in all the graphs, which must be wired alike."""
    unlike = UnsupportedError("the graph's structure depends on a weight")
    if any(len(other.nodes) != len(graph.nodes) for other in others):
        raise unlike
    for nodes in zip(graph.nodes, *(other.nodes for other in others), strict=True):
        if len(set(map(_wiring, nodes))) > 1:
            raise unlike
        yield from zip(*map(coefficients, nodes), strict=True)


def _wiring(node: Node) -> object:
    parameters = (node.p, node.q) if isinstance(node, Unary) else ()
    return type(node), node.size, node.x.tobytes(), parameters


def linkable(
    model: Model, tensors: Sequence[Weight], examples: Sequence[Example], *, at_point: bool
) -> list[Weight]:
    """As many of the tensors as can be linked together, the large ones by preference."""

    def works(chosen: list[Weight]) -> bool:
        try:
            linker = Linker(Weights(model, chosen), at_point=at_point)
            return all(linker(example).graph for example in examples)
        except InputError:  # Other values in a tensor that is no weight may break anything.
            return False

    kept: list[Weight] = []
    waiting = [sorted(tensors, key=lambda tensor: -tensor.array.size)] if tensors else []
    while waiting:
        if works(kept + (part := waiting.pop())):
            kept += part
        elif len(part) > 1:
            waiting += part[len(part) // 2 :], part[: len(part) // 2]
    return [tensor for tensor in tensors if tensor in kept]
