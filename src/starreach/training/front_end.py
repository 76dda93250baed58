"""Tells a model's fixed front end from the network behind it, by the graph alone.

Hardening must leave a spectrum or a filter bank as it is, and need not run one at every step.
`behind_front_end` says which tensors to train, and `split` cuts the graph in two.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.ir.nodes import Graph, Linear, Node, Sum, Unary, rule_for
from starreach.relaxations.functions import Fn, Fn2
from starreach.training.weight_map import MappedGraph, coefficients

#: What a spectrum, a filter bank and their normalisation are made of.
_SIGNAL_PROCESSING = (
    *(Linear, Sum, Fn.SQUARE, Fn.SQRT, Fn.LOG, Fn.CLIP, Fn.RECIPROCAL),
    *(Fn2.PRODUCT, Fn2.MAXIMUM, Fn2.HYPOT),
)
_IS_ACTIVATION: dict[Any, Callable[[Any], bool]] = {
    **dict.fromkeys(_SIGNAL_PROCESSING, lambda node: False),
    Fn.LEAKY_RELU: lambda node: node.p != -1,  # With that slope it is a magnitude.
    object: lambda node: True,
}
#: Rows of a stored DCT are orthogonal to within this, and those of a trained matrix are not.
ORTHOGONAL = 1e-3


class _Dependencies:
    """Which of a graph's nodes depend on which.

    A set of nodes is an array of booleans with one more entry at its end, for the input.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._reads = [np.unique(graph.owners(node.x)) for node in graph.nodes]

    def where(self, test: Callable[[Node], object]) -> Bools:
        return np.array([*(bool(test(node)) for node in self.graph.nodes), False])

    def after(self, marked: Bools) -> Bools:
        """Returns the marked nodes, and all that depend on one."""
        marked = marked.copy()
        for i, reads in enumerate(self._reads):
            marked[i] |= marked[reads].any()
        return marked

    def before(self, marked: Bools, stops: Bools | None = None) -> Bools:
        """Returns the marked nodes, and all that they depend on other than through `stops`."""
        marked = marked.copy()
        for i, reads in reversed(list(enumerate(self._reads))):
            if marked[i] and (stops is None or not stops[i]):
                marked[reads] = True
        return marked

    def of(self, slots: Ints) -> Bools:
        """Returns the nodes that write these slots."""
        marked = np.zeros(len(self._reads) + 1, bool)
        marked[self.graph.owners(slots)] = True
        return marked

    def unactivated(self) -> Bools:
        """Returns the nodes that come before any activation."""
        return ~self.after(self.where(_is_activation))

    def applying(self, *functions: Fn) -> Bools:
        return self.where(lambda node: isinstance(node, Unary) and node.function in functions)


def _is_activation(node: Node) -> bool:
    return rule_for(_IS_ACTIVATION, node)(node)


def _is_orthogonal(matrix: Floats) -> bool:
    rows = matrix / np.linalg.norm(matrix, axis=1, keepdims=True).clip(min=1e-300)
    return len(rows) > 1 and bool(np.abs(np.triu(rows @ rows.T, 1)).max() < ORTHOGONAL)


def _reached(mapped: MappedGraph, nodes: Iterable[Node], owners: Ints) -> set[int]:
    arrays = {id(array) for node in nodes for array in coefficients(node)}
    maps = (mapped.maps[key] for key in arrays & mapped.maps.keys())
    return {
        k
        for weight_map in maps
        for k in np.unique(owners[weight_map.weight[weight_map.factor != 0]]).tolist()
    }


def _is_mapped(mapped: MappedGraph, node: Node) -> bool:
    return any(id(array) in mapped.maps for array in coefficients(node))


def behind_front_end(mapped: MappedGraph, owners: Ints) -> set[int]:
    """Returns the positions of the tensors that only the network uses.

    The front end is all that reaches the output only through a square or a logarithm, before any
    activation; then any filter bank and DCT; and then what scales or shifts the input ahead of the
    first trained matrix.

    Args:
        mapped: The model's graph, with its weight maps.
        owners: For each weight, the position of its tensor.
    """
    flow = _Dependencies(mapped.graph)
    plain, output = flow.unactivated(), flow.of(mapped.graph.logits)
    needed, detectors = flow.before(output), plain & flow.applying(Fn.SQUARE, Fn.LOG)
    spectral = needed & ~flow.before(output, detectors)
    designed = plain & flow.after(spectral) & flow.where(_is_bank_or_dct)
    matrices = flow.where(lambda node: _is_mapped(mapped, node) and _mixes(node))
    network = flow.after(matrices & ~spectral & ~designed)
    # A learned first state or class token does not depend on the input.
    source = flow.of(np.arange(mapped.graph.input_size))
    front = needed & ~network & (flow.after(source) | spectral)
    inside, outside = (
        _reached(mapped, (flow.graph.nodes[i] for i in np.flatnonzero(marked[:-1])), owners)
        for marked in (needed & ~front, front)
    )
    return inside - outside


def _mixes(node: Node) -> bool:
    """Whether a node is a matrix, or the weighted sum of a depthwise convolution."""
    return isinstance(node, Linear) or (len(node.x) > 1 and bool((node.x[0] != node.x[1]).any()))


def _is_bank_or_dct(node: Node) -> bool:
    if not isinstance(node, Linear):
        return False
    return node.weight.min() >= 0 or (
        len(node.weight) <= node.weight.shape[1] <= 1024 and _is_orthogonal(node.weight)
    )


class _CutGraph(NamedTuple):
    """A graph as `network` after `front`. With no front, the network takes the flat input."""

    front: Graph | None
    network: Graph


def split(mapped: MappedGraph, outputs: Ints) -> _CutGraph:
    """Cuts a graph after the last non-linear step of a fixed spectral front end, if any."""
    graph, flow = mapped.graph, _Dependencies(mapped.graph)
    needed = flow.before(flow.of(outputs))
    fixed = needed & flow.unactivated() & ~flow.after(flow.where(lambda n: _is_mapped(mapped, n)))
    filtered = flow.after(flow.where(lambda n: isinstance(n, Linear) and len(n.weight) > 1))
    ends = np.zeros_like(fixed)
    if (fixed & filtered & flow.applying(Fn.SQUARE)).any():
        ends = fixed & flow.where(lambda node: not isinstance(node, Linear | Sum))
    front = flow.before(ends)
    front[-1] = True
    kept = np.flatnonzero(needed & ~front).tolist()
    if not ends.any():
        return _CutGraph(None, graph.subgraph(np.arange(graph.input_size), kept, outputs))
    read = np.unique(np.concatenate([outputs.ravel(), *(graph.nodes[i].x.ravel() for i in kept)]))
    cut, before = read[front[graph.owners(read)]], np.flatnonzero(front[:-1]).tolist()
    ahead = graph.subgraph(np.arange(graph.input_size), before, cut)
    return _CutGraph(
        replace(ahead, input_shape=graph.input_shape), graph.subgraph(cut, kept, outputs)
    )
