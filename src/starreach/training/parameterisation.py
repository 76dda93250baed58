"""Tells a model's fixed front end from the network behind it, by the graph alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.ir.nodes import Binary, Graph, Linear, Node, Sum, Unary
from starreach.relaxations.functions import Fn, Fn2
from starreach.training.weight_map import Linked, coefficients

#: What a spectrum, a filter bank and their normalisation are made of, besides sums.
SIGNAL_PROCESSING = (
    *(Fn.SQUARE, Fn.SQRT, Fn.LOG, Fn.CLIP, Fn.RECIPROCAL),
    *(Fn2.PRODUCT, Fn2.MAXIMUM, Fn2.HYPOT),
)
#: Rows of a stored DCT are orthogonal to within this, and those of a trained matrix are not.
ORTHOGONAL = 1e-3


class _Flow:
    """Marks that spread along a graph, a node at a time."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.nodes
        sizes = [graph.input_size, *(node.size for node in graph.nodes)]
        #: For each slot, its node. The input counts as one more node, the last.
        self.owner = np.repeat(np.arange(-1, len(self.nodes)), sizes)
        self.reads = [np.unique(self.owner[node.x]) for node in graph.nodes]

    def where(self, test: Callable[[Node], object]) -> Bools:
        return np.array([*(bool(test(node)) for node in self.nodes), False])

    def after(self, marked: Bools) -> Bools:
        """The marked nodes, and all that depend on one."""
        marked = marked.copy()
        for i, reads in enumerate(self.reads):
            marked[i] |= marked[reads].any()
        return marked

    def before(self, marked: Bools, stops: Bools | None = None) -> Bools:
        """The marked nodes, and all that they depend on other than through `stops`."""
        marked = marked.copy()
        for i in reversed(range(len(self.nodes))):
            if marked[i] and (stops is None or not stops[i]):
                marked[self.reads[i]] = True
        return marked

    def of(self, slots: Ints) -> Bools:
        marked = np.zeros(len(self.nodes) + 1, bool)
        marked[self.owner[slots]] = True
        return marked

    def unactivated(self) -> Bools:
        return ~self.after(self.where(_is_activation))

    def applying(self, *functions: Fn) -> Bools:
        return self.where(lambda node: isinstance(node, Unary) and node.function in functions)


def _is_activation(node: Node) -> bool:
    if isinstance(node, Unary) and node.function == Fn.LEAKY_RELU:
        return node.p != -1  # a magnitude
    if isinstance(node, Unary | Binary):
        return node.function not in SIGNAL_PROCESSING
    return not isinstance(node, Linear | Sum)


def _is_orthogonal(matrix: Floats) -> bool:
    rows = matrix / np.linalg.norm(matrix, axis=1, keepdims=True).clip(min=1e-300)
    return len(rows) > 1 and bool(np.abs(np.triu(rows @ rows.T, 1)).max() < ORTHOGONAL)


def _reached(linked: Linked, nodes: Iterable[Node], owners: Ints) -> set[int]:
    arrays = {id(array) for node in nodes for array in coefficients(node)}
    links = (linked.links[key] for key in arrays & linked.links.keys())
    return {k for link in links for k in np.unique(owners[link.weight[link.factor != 0]]).tolist()}


def _is_linked(linked: Linked, node: Node) -> bool:
    return any(id(array) in linked.links for array in coefficients(node))


def behind_front_end(linked: Linked, owners: Ints) -> set[int]:
    """The tensors that only the network uses. `owners` gives the tensor of each weight.

    The front end is all that reaches the output only through a square or a logarithm, before any
    activation; then any filter bank and DCT; and then what scales or shifts the input ahead of the
    first trained matrix.
    """
    flow = _Flow(linked.graph)
    plain, output = flow.unactivated(), flow.of(linked.graph.logits)
    needed, detectors = flow.before(output), plain & flow.applying(Fn.SQUARE, Fn.LOG)
    spectral = needed & ~flow.before(output, detectors)
    designed = plain & flow.after(spectral) & flow.where(_is_bank_or_dct)
    matrices = flow.where(lambda node: _is_linked(linked, node) and _mixes(node))
    network = flow.after(matrices & ~spectral & ~designed)
    # A learned first state or class token does not depend on the input.
    source = flow.of(np.arange(linked.graph.input_size))
    front = needed & ~network & (flow.after(source) | spectral)
    inside, outside = (
        _reached(linked, (flow.nodes[i] for i in np.flatnonzero(marked[:-1])), owners)
        for marked in (needed & ~front, front)
    )
    return inside - outside


def _mixes(node: Node) -> bool:
    """A matrix, or the weighted sum that a depthwise convolution is written as."""
    return isinstance(node, Linear) or (len(node.x) > 1 and bool((node.x[0] != node.x[1]).any()))


def _is_bank_or_dct(node: Node) -> bool:
    if not isinstance(node, Linear):
        return False
    return node.weight.min() >= 0 or (
        len(node.weight) <= node.weight.shape[1] <= 1024 and _is_orthogonal(node.weight)
    )


class Split(NamedTuple):
    """A graph as `network` after `front`. With no front, the network takes the flat input."""

    front: Graph | None
    network: Graph


def split(linked: Linked, outputs: Ints) -> Split:
    """Cut after the last non-linear step of a fixed spectral front end, if there is one."""
    graph, flow = linked.graph, _Flow(linked.graph)
    needed = flow.before(flow.of(outputs))
    fixed = needed & flow.unactivated() & ~flow.after(flow.where(lambda n: _is_linked(linked, n)))
    filtered = flow.after(flow.where(lambda n: isinstance(n, Linear) and len(n.weight) > 1))
    ends = np.zeros_like(fixed)
    if (fixed & filtered & flow.applying(Fn.SQUARE)).any():
        ends = fixed & flow.where(lambda node: not isinstance(node, Linear | Sum))
    front = flow.before(ends)
    front[-1] = True
    kept = np.flatnonzero(needed & ~front).tolist()
    if not ends.any():
        return Split(None, _part(flow, np.arange(graph.input_size), kept, outputs))
    read = np.unique(np.concatenate([outputs.ravel(), *(flow.nodes[i].x.ravel() for i in kept)]))
    cut, before = read[front[flow.owner[read]]], np.flatnonzero(front[:-1]).tolist()
    ahead = _part(flow, np.arange(graph.input_size), before, cut)
    return Split(replace(ahead, input_shape=graph.input_shape), _part(flow, cut, kept, outputs))


def _part(flow: _Flow, inputs: Ints, kept: Sequence[int], outputs: Ints) -> Graph:
    """These nodes as a graph of their own. They keep their arrays, and so their links."""
    old = np.concatenate([inputs, np.flatnonzero(np.isin(flow.owner, kept))])
    new = np.zeros(len(flow.owner), np.int64)
    new[old] = np.arange(len(old))
    nodes = tuple(replace(flow.nodes[i], x=new[flow.nodes[i].x]) for i in kept)
    sources = tuple(flow.graph.sources[i] for i in kept)
    return Graph((len(inputs),), nodes, sources, new[outputs], new[outputs])
