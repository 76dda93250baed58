"""What a graph's wiring says about the axes of its input."""

from bisect import bisect
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Bools, Ints
from starreach.ir.nodes import Graph, Linear, Vector

#: Inference asks about the same few slots of a graph several times.
_known: WeakKeyDictionary[Graph, dict[bytes, Ints]] = WeakKeyDictionary()


def depths(graph: Graph, slots: Ints) -> Ints:
    """For each input, the most matrices on a path from it to these slots; −1 if there is none."""
    known, key = _known.setdefault(graph, {}), slots.tobytes()
    if key not in known:
        known[key] = _depths(graph, slots)
    return known[key]


def _depths(graph: Graph, slots: Ints) -> Ints:
    starts = np.cumsum([graph.input_size, *(node.size for node in graph.nodes)]).tolist()
    depth = np.full(starts[-1], -1, np.int32)
    depth[slots] = 0
    for i in reversed(range(bisect(starts, slots.max()))):
        clock.check()
        node, own = graph.nodes[i], depth[starts[i] : starts[i + 1]]
        if isinstance(node, Linear):
            # A single row of weights is a sum, which every path takes once or not at all.
            own = own.reshape(len(node.x), -1).max(axis=1)
            own = (own + ((own >= 0) & (len(node.weight) > 1))).repeat(node.x.shape[1])
        elif isinstance(node, Vector):
            own = own.reshape(node.shape)
            own = np.append(own.max(axis=1), own.max(axis=0)[: node.columns]).repeat(
                node.x.shape[1]
            )
        else:
            # Always a copy: given a view of `depth`, `at` would copy all of that for each node.
            own = own[None].repeat(node.x.size // len(own), axis=0).ravel()
        np.maximum.at(depth, node.x.ravel(), own)
    return depth[: graph.input_size].reshape(graph.input_shape).copy()


def _others(ndim: int, axis: int) -> tuple[int, ...]:
    return tuple(k for k in range(ndim) if k != axis)


def read_along(graph: Graph, slots: Ints, axis: int) -> Bools:
    """For each index of this input axis, whether these slots depend on it."""
    return np.asarray((depths(graph, slots) >= 0).any(_others(len(graph.input_shape), axis)))


def couples(graph: Graph, axis: int) -> bool:
    """Whether a value of the output joins two indices of this axis, as it never does in a batch."""
    ends = graph.output.reshape(-1, 1)[[0, graph.output.size // 2, -1]]
    return any(read_along(graph, end, axis).sum() > 1 for end in ends)


def batch_axis(graph: Graph, axis: int) -> int | None:
    """The axis of the output that goes row by row with this axis of the input, if there is one."""
    size = graph.input_shape[axis]
    for k in np.flatnonzero(np.equal(graph.output.shape, size)).tolist():
        rows = [np.flatnonzero(read_along(graph, graph.output.take([i], k), axis)) for i in (0, -1)]
        if [row.tolist() for row in rows] == [[0], [size - 1]]:
            return int(k)
    return None


def time_axis(graph: Graph, pair: tuple[int, int]) -> tuple[int | None, bool]:
    """Which of two input axes the model runs along, where the graph tells, and whether it is sure.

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
    """The indices of this input axis that the first matrix reads at once."""
    for node in graph.nodes:
        if isinstance(node, Linear) and len(node.weight) > 1:
            read = read_along(graph, node.x[len(node.x) // 2], axis)
            if read.any():
                return read
    return np.zeros(graph.input_shape[axis], bool)
