"""A graph as a PyTorch function of its input and of the file's weights, on points and on intervals.

The trainer knows no layers. It runs the graph that `verify` reads, with each node as one of the
`operations`, and with the coefficients tied to the file's weights by a `weight_map`.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from starreach.base.arrays import Array, Floats, Ints
from starreach.ir.draft import Draft
from starreach.ir.gates import fuse_gates
from starreach.ir.nodes import Binary, Graph, Linear, Node, Sum, Unary, Vector, rule_for
from starreach.ir.vectors import fuse_vectors
from starreach.relaxations.vectors.attention import MatrixProduct, Mixture, Softmax
from starreach.relaxations.vectors.norm import Normalisation
from starreach.training import operations
from starreach.training.operations import Coefficients, Operands, Operation
from starreach.training.weight_map import WeightMap, coefficients


class _SlotSegments:
    """The graph's slots, cut into segments that are each held as one tensor.

    Each node's output is split once, where its readers' ranges end, so that neither a read nor its
    gradient costs more than its own size.

    Args:
        starts: The first slot of each writer.
        sizes: How many slots each writer fills.
        reads: Every group of slots that is read together.
    """

    def __init__(self, starts: Sequence[int], sizes: Sequence[int], reads: Sequence[Ints]) -> None:
        ends = np.add(starts, sizes)
        bounds, edges = np.unique([*starts, *ends]), [*starts, *ends]
        for slots in map(np.unique, reads):
            changes = np.flatnonzero(np.diff(bounds.searchsorted(slots, "right")))
            for own in np.split(slots, changes + 1):
                if 2 * len(own) > own[-1] - own[0]:  # A strided read would only shred the others.
                    edges += own[0], own[-1] + 1
        self.edges = np.unique(edges)
        self.sizes: list[int] = np.diff(self.edges).tolist()
        firsts, lasts = (self.edges.searchsorted(each).tolist() for each in (starts, ends))
        self.writers = [slice(*pair) for pair in zip(firsts, lasts, strict=True)]

    def write(self, segments: dict[int, Tensor], writer: int, value: Tensor) -> None:
        own = self.writers[writer]
        parts = torch.split(value, self.sizes[own]) if own.stop - own.start > 1 else [value]
        segments.update(enumerate(parts, own.start))


class _SlotReader:
    """Gathers some slots from the segments, in a flat order."""

    def __init__(self, wiring: _SlotSegments, slots: Ints, device: torch.device) -> None:
        slots = slots.ravel()
        segment = wiring.edges.searchsorted(slots, "right") - 1
        used, which = np.unique(segment, return_inverse=True)
        self._segments: list[int] = used.tolist()
        starts = np.cumsum([0, *(wiring.sizes[k] for k in self._segments)])
        places = starts[which] + slots - wiring.edges[segment]
        in_order = np.array_equal(places, np.arange(starts[-1]))
        self._places = None if in_order else torch.as_tensor(places, device=device)

    def read(self, segments: dict[int, Tensor]) -> Tensor:
        parts = [segments[k] for k in self._segments]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined if self._places is None else joined.index_select(0, self._places)


#: Widths grow exponentially along an unbounded recurrence, and must stay finite.
WIDEST = 1e12

Run = Callable[[Operation, Operands, Operands], tuple[Tensor, Tensor]]


class _Follower(NamedTuple):
    """A `WeightMap` on the device, with the coefficients that the file's own weights give."""

    start: Tensor
    weight: Tensor
    factor: Tensor


class TorchCoefficients:
    """The change to the weights, and the arrays of coefficients that follow it.

    Graphs of different lengths share an array wherever its values and weight maps are the same.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self.device = device
        self._arrays: dict[bytes, Coefficients] = {}
        self._followers: dict[Coefficients, _Follower] = {}
        self.set(torch.zeros(count, device=device))

    def tensor(self, array: Array) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32, device=self.device)

    def set(self, change: Tensor) -> None:
        self._change, self._fresh = change, set[Coefficients]()

    def array(self, values: Floats, weight_map: WeightMap | None) -> Coefficients:
        digest = hashlib.sha256(repr(values.shape).encode())
        for part in (values, *(weight_map or ())):
            digest.update(part.tobytes())
        if (found := self._arrays.get(digest.digest())) is None:
            found = self._arrays[digest.digest()] = Coefficients(self.tensor(values))
            if weight_map is not None:
                index = torch.tensor(weight_map.weight.ravel(), device=self.device)
                self._followers[found] = _Follower(
                    found.value, index, self.tensor(weight_map.factor)
                )
        return found

    def refresh(self, arrays: list[Coefficients]) -> None:
        """Brings these arrays up to date with the latest change."""
        for array in arrays:
            if array in self._followers and array not in self._fresh:
                start, index, factor = self._followers[array]
                array.set(start.addcmul(factor, self._change.index_select(0, index).view_as(start)))
                self._fresh.add(array)


def _fused(graph: Graph, maps: dict[int, WeightMap]) -> list[tuple[int, Node]]:
    """Lists the nodes that the zonotope would relax, each after its first slot."""
    draft = Draft(graph)

    def add(node: Node, own: slice) -> None:
        trained = any(id(array) in maps for array in coefficients(node))
        fused = node if trained else fuse_vectors(draft, node, real=False)
        draft.add(fused or fuse_gates(draft, node), own.start)

    graph.traverse({object: add})
    return draft.live_nodes(graph.output)


def _operands(node: Node) -> list[Ints]:
    if isinstance(node, Vector):
        return [node.left, node.right] if node.columns else [node.left]
    if isinstance(node, Sum | Binary):
        return list(node.x) or [np.zeros(1, np.int64)]
    return [node.x]


class TorchNetwork:
    """A graph in PyTorch. Inputs and outputs are flat, with the axes [slots, batch].

    Args:
        graph: The part of the model that is trained.
        maps: The weight map of each array of coefficients, by the array's id.
        shared: The coefficients that all the networks of one model share.

    Raises:
        UnsupportedError: The graph has a vector operation that training does not know.
    """

    def __init__(self, graph: Graph, maps: dict[int, WeightMap], shared: TorchCoefficients) -> None:
        self.coefficients = shared
        starts, nodes = zip(*_fused(graph, maps), strict=True)
        operands = list(map(_operands, nodes))
        sizes = [*(node.size for node in nodes), graph.input_size]  # The input is writer −1.
        reads = [graph.output, *(x for each in operands for x in each)]
        self._wiring = wiring = _SlotSegments([*starts, 0], sizes, reads)
        self._readers = [[_SlotReader(wiring, x, shared.device) for x in xs] for xs in operands]
        self._output = _SlotReader(wiring, graph.output, shared.device)
        self._head = _head(graph, starts, nodes)
        made: dict[tuple[int, int | None], Coefficients] = {}

        def array(values: Floats, row: int | None = None, axes: int = 1) -> Coefficients:
            if (key := (id(values), row)) not in made:
                at = (slice(None) if row is None else row, ..., *[None] * axes)
                weight_map = maps.get(id(values))
                made[key] = shared.array(
                    values[at],
                    weight_map and WeightMap(weight_map.weight[at], weight_map.factor[at]),
                )
            return made[key]

        def matrix(node: Linear) -> Operation:
            return operations.Matrix(array(node.weight, axes=0))

        def terms(node: Sum) -> Operation:
            if not len(node.x):
                return operations.Constant(array(node.bias))
            ones = (node.scale == 1).all(axis=1) & (id(node.scale) not in maps)
            scales = (None if one else array(node.scale, k) for k, one in enumerate(ones))
            return operations.Terms(tuple(scales), array(node.bias) if node.bias.any() else None)

        rules: dict[Any, Callable[[Any], Operation]] = {Linear: matrix, Sum: terms}
        rules |= _WITHOUT_WEIGHTS
        self._operations = [rule_for(rules, node)(node) for node in nodes]
        self._arrays = list(dict.fromkeys(made.values()))
        #: How many values one sample computes.
        self.size = sum(sizes)

    def __call__(self, x: Tensor) -> Tensor:
        self.coefficients.refresh(self._arrays)
        values: dict[int, Tensor] = {}
        self._wiring.write(values, -1, x)
        for i, (operation, readers) in enumerate(zip(self._operations, self._readers, strict=True)):
            self._wiring.write(values, i, operation.value([r.read(values) for r in readers]))
        return self._output.read(values)

    def _pairs(self, x: Tensor, radius: Tensor, run: Run) -> tuple[Tensor, Tensor]:
        self.coefficients.refresh(self._arrays)
        both: tuple[dict[int, Tensor], ...] = {}, {}
        for each, part in zip(both, (x, radius), strict=True):
            self._wiring.write(each, -1, part)
        for i, (operation, readers) in enumerate(zip(self._operations, self._readers, strict=True)):
            xs, radii = ([r.read(each) for r in readers] for each in both)
            for each, part in zip(both, run(operation, xs, radii), strict=True):
                self._wiring.write(each, i, part)
        return self._output.read(both[0]), self._output.read(both[1])

    def with_width_penalty(self, x: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the network at x, and measures the intervals that its relaxations must span.

        The intervals have the widths of interval arithmetic, but stay centred on the values at x.

        Args:
            x: The inputs, [slots, batch].
            radius: The half-widths of a box around them.

        Returns:
            The outputs, and the interval-width penalty of each sample. That is the mean of
            log(1 + width) over the operands of non-linear functions.
        """
        penalties: list[Tensor] = []

        def run(operation: Operation, xs: Operands, radii: Operands) -> tuple[Tensor, Tensor]:
            penalties.extend(w.log1p().mean(0) for w in operation.relaxed_widths(xs, radii))
            return operation.value(xs), operation.radius(xs, radii).clamp(max=WIDEST)

        output, _ = self._pairs(x, radius, run)
        return output, torch.stack(penalties or [torch.zeros_like(x[0])]).mean(0)

    def lower_bounds(self, x: Tensor, radius: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Bounds a property's atoms from below by interval bound propagation.

        The method is that of Gowal et al., "On the Effectiveness of Interval Bound Propagation for
        Training Verifiably Robust Models", 2018.

        Args:
            x: The inputs, [slots, batch].
            radius: The half-widths of a box around them.
            weight: The atoms' weights, [batch, atom, output].
            bias: Their biases, [batch, atom], which is also the shape of the result.
        """
        last: list[Tensor] = []

        def run(operation: Operation, xs: Operands, radii: Operands) -> tuple[Tensor, Tensor]:
            if isinstance(operation, operations.Elementwise):
                return operation.interval(xs, radii)
            if self._head is not None and operation is self._operations[self._head]:
                assert isinstance(operation, operations.Matrix)
                last.extend([weight @ operation.weight.value, radii[0]])
            return operation.value(xs), operation.radius(xs, radii)

        centre, radius = self._pairs(x, radius, run)
        # An atom and the last matrix are tighter as one linear map than in turn.
        matrix, radius = last or (weight, radius)
        return atoms(centre, weight, bias) - atoms(radius, matrix.abs(), 0.0)


def _head(graph: Graph, starts: Sequence[int], nodes: Sequence[Node]) -> int | None:
    """Finds the node whose matrix gives the output, but for biases."""
    slots = graph.output.ravel()
    for i, node in reversed(list(enumerate(nodes))):
        if not np.array_equal(slots, starts[i] + np.arange(node.size)):
            break
        if isinstance(node, Linear) and len(node.x) == 1:
            return i
        if not isinstance(node, Sum) or len(node.x) != 1 or (node.scale != 1).any():
            break
        slots = node.x[0]
    return None


def atoms(output: Tensor, weight: Tensor, bias: Tensor | float) -> Tensor:
    """Evaluates atoms with the weights [batch, atom, output], as [batch, atom]."""
    return (weight @ output.T[..., None])[..., 0] + bias


def _unary(node: Unary) -> Operation:
    function = partial(operations.UNARY_FUNCTIONS[node.function], p=node.p, q=node.q)
    return operations.Elementwise(function, node.function in operations.SCALE_FREE)


def _binary(node: Binary) -> Operation:
    function = operations.BINARY_FUNCTIONS[node.function]
    return operations.Elementwise(function, node.function in operations.SCALE_FREE)


def _columns(node: Vector) -> tuple[int, int]:
    return node.left.shape[1], node.columns


#: How to run each node that has no weights. `rule_for` refuses any other vector operation.
_WITHOUT_WEIGHTS: dict[Any, Callable[[Any], Operation]] = {
    Unary: _unary,
    Binary: _binary,
    MatrixProduct: lambda node: operations.Product(_columns(node)),
    Softmax: lambda node: operations.Attention(_columns(node)),
    Mixture: lambda node: operations.Attention(_columns(node)),
    Normalisation: lambda node: operations.UnitPower(
        _columns(node), node.function.weight, node.function.epsilon
    ),
}
