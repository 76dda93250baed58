"""The weight map: which weight of the file is behind each coefficient of the graph.

Importing a weight moves it about, and may scale it or add a constant, so a coefficient is
offset + factor·w[index]. To find those without knowing any operator, the model is traced with its
weights replaced. A trace with all of them low and one with all high give the factor. Weights that
spell their own positions, one digit in each trace, give the index. The real weights check both.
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
from starreach.training.weights import WeightTensor, WeightVector

#: Probe weights lie from LOW to 2·LOW, away from the 0 and 1 that importers leave out.
LOW = 0.25
#: The bits of a probe weight that carry no digit, and absorb the rounding of folded constants.
SPARE_BITS = 6
MOST_BITS = 12


class WeightMap(NamedTuple):
    """An array of coefficients moves by factor·Δw[weight]. The factor is 0 for a fixed one."""

    weight: Ints
    factor: Floats


class MappedGraph(NamedTuple):
    """A graph, and the weight map of each array of coefficients that a weight reaches."""

    graph: Graph
    #: The keys are the arrays' ids.
    maps: dict[int, WeightMap]


class TracedInput(NamedTuple):
    """An input in the model's shape, with the model's further inputs."""

    x: Array
    extras: Mapping[str, Array]


def coefficients(node: Node) -> tuple[Floats, ...]:
    if isinstance(node, Sum):
        return node.scale, node.bias
    return (node.weight,) if isinstance(node, Linear) else ()


def trace(model: Model, example: TracedInput, *, at_point: bool) -> Graph:
    """Returns the graph for every input of this shape, or with comparisons decided `at_point`."""
    x = np.asarray(example.x, np.float64)
    tracer = Tracer(x.shape, Box(x, x) if at_point else None, concrete=at_point)
    return tracer.finish(model.given(example.extras).build(tracer.input))


def needs_point(model: Model, example: TracedInput) -> bool:
    """Whether the graph depends on the input's values, as a loop over unmasked steps does."""
    try:
        trace(model, example, at_point=False)
    except UnsupportedError:
        return True
    return False


class WeightMapper:
    """Traces a model at an input, and finds the weight maps of that graph.

    Args:
        weights: The weights to look for, with their model.
        at_point: Whether comparisons in the model are decided at the input's values.

    Raises:
        UnsupportedError: On a call, if some coefficient does not follow one weight linearly.
    """

    def __init__(self, weights: WeightVector, *, at_point: bool) -> None:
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

    def __call__(self, example: TracedInput) -> MappedGraph:
        models = self.weights.model, *self._probes
        graph, *others = (trace(model, example, at_point=self.at_point) for model in models)
        maps: dict[int, WeightMap] = {}
        seen: set[tuple[int, ...]] = set()
        for arrays in _matching(graph, others):
            if (key := tuple(map(id, arrays))) not in seen:
                seen.add(key)
                if weight_map := self._weight_map(*arrays):
                    maps[key[0]] = weight_map
        return MappedGraph(graph, maps)

    def _weight_map(
        self, real: Floats, low: Floats, high: Floats, *digits: Floats
    ) -> WeightMap | None:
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
        return WeightMap(index, factor)


def _matching(graph: Graph, others: Sequence[Graph]) -> Iterator[tuple[Floats, ...]]:
    """Yields each array of coefficients in all the graphs, which must be wired alike."""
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


def mappable(
    model: Model,
    tensors: Sequence[WeightTensor],
    examples: Sequence[TracedInput],
    *,
    at_point: bool,
) -> list[WeightTensor]:
    """Returns as many of the tensors as can be mapped together, the large ones by preference."""

    def works(chosen: list[WeightTensor]) -> bool:
        try:
            mapper = WeightMapper(WeightVector(model, chosen), at_point=at_point)
            return all(mapper(example).graph for example in examples)
        except InputError:  # Other values in a tensor that is no weight may break anything.
            return False

    kept: list[WeightTensor] = []
    waiting = [sorted(tensors, key=lambda tensor: -tensor.array.size)] if tensors else []
    while waiting:
        if works(kept + (part := waiting.pop())):
            kept += part
        elif len(part) > 1:
            waiting += part[len(part) // 2 :], part[: len(part) // 2]
    return [tensor for tensor in tensors if tensor in kept]
