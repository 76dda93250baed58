"""Infers from a graph's dependencies which axis of its input is time, and which is the batch.

`layout.py` chooses a layout with these analyses. All of them rest on `depths`.
"""

from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Array, Bools, Ints
from starreach.ir.nodes import Binary, Graph, Linear, Node, Sum, Unary, Vector

#: Inference asks about the same few slots of a graph several times.
_known: WeakKeyDictionary[Graph, dict[bytes, Ints]] = WeakKeyDictionary()


def depths(graph: Graph, slots: Ints) -> Ints:
    """Count the most matrices on a path from each input to these slots.

    Returns:
        An array in the shape of the input, with −1 where the slots do not depend on it.
    """
    known, key = _known.setdefault(graph, {}), slots.tobytes()
    if key not in known:
        known[key] = _depths(graph, slots)
    return known[key]


def _depths(graph: Graph, slots: Ints) -> Ints:
    depth: Array = np.full(graph.starts[-1], -1, np.int32)
    depth[slots] = 0

    def pass_back(node: Node, by_operand: Array) -> None:
        np.maximum.at(depth, node.x.ravel(), by_operand)

    def linear(node: Linear, own: slice) -> None:
        rows = depth[own].reshape(len(node.x), -1).max(axis=1)
        # A single row of weights is a sum, which every path takes once or not at all.
        pass_back(node, (rows + ((rows >= 0) & (len(node.weight) > 1))).repeat(node.x.shape[1]))

    def vector(node: Vector, own: slice) -> None:
        results = depth[own].reshape(node.shape)
        lines = np.append(results.max(axis=1), results.max(axis=0)[: node.columns])
        pass_back(node, lines.repeat(node.x.shape[1]))

    def elementwise(node: Node, own: slice) -> None:
        # This is always a copy. Given a view of `depth`, `at` would copy all of it for each node.
        pass_back(node, depth[None, own].repeat(node.x.size // node.size, axis=0).ravel())

    others = dict.fromkeys([Sum, Unary, Binary], elementwise)
    graph.traverse({Linear: linear, Vector: vector, **others}, backward=True)
    return depth[: graph.input_size].reshape(graph.input_shape).copy()


def _others(ndim: int, axis: int) -> tuple[int, ...]:
    return tuple(k for k in range(ndim) if k != axis)


def read_along(graph: Graph, slots: Ints, axis: int) -> Bools:
    """Tell for each index of this input axis whether these slots depend on it."""
    return np.asarray((depths(graph, slots) >= 0).any(_others(len(graph.input_shape), axis)))


def couples(graph: Graph, axis: int) -> bool:
    """Tell whether an output depends on two indices of this axis, which rules out a batch."""
    ends = graph.output.reshape(-1, 1)[[0, graph.output.size // 2, -1]]
    return any(read_along(graph, end, axis).sum() > 1 for end in ends)


def batch_axis(graph: Graph, axis: int) -> int | None:
    """Find the axis of the output that goes row by row with this axis of the input, if any."""
    size = graph.input_shape[axis]
    for k in np.flatnonzero(np.equal(graph.output.shape, size)).tolist():
        rows = [np.flatnonzero(read_along(graph, graph.output.take([i], k), axis)) for i in (0, -1)]
        if [row.tolist() for row in rows] == [[0], [size - 1]]:
            return int(k)
    return None


def time_axis(graph: Graph, pair: tuple[int, int]) -> tuple[int | None, bool]:
    """Find which of two input axes is time, or None, and whether that is certain.

    A recurrence makes paths longer from one end of time. A convolution reads all the features of
    a few steps. A matrix on single steps is only a hint: it could as well be mixing time.
    """
    depth = depths(graph, graph.output)
    profiles = [depth.max(_others(depth.ndim, axis)) for axis in pair]
    varies = [len(set(profile[profile >= 0])) > 2 for profile in profiles]
    if varies[0] != varies[1]:
        return pair[varies.index(True)], True
    read = [first_read(graph, axis) for axis in pair]
    if read[0].all() == read[1].all():
        return None, False
    k = int(read[0].all())
    return pair[k], bool(read[k].sum() > 1)


def first_read(graph: Graph, axis: int) -> Bools:
    """Mark the indices of this input axis that the first matrix reads at once."""
    for node in graph.nodes:
        if isinstance(node, Linear) and len(node.weight) > 1:
            read = read_along(graph, node.x[len(node.x) // 2], axis)
            if read.any():
                return read
    return np.zeros(graph.input_shape[axis], bool)
