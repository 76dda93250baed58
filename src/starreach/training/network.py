"""A graph as a PyTorch function of its input and of the file's weights, on points and on sets."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from starreach.base.arrays import Array, Floats, Ints
from starreach.ir.draft import Draft
from starreach.ir.gates import fuse_gates
from starreach.ir.nodes import Binary, Graph, Linear, Node, Sum, Unary, Vector
from starreach.ir.vectors import fuse_vectors
from starreach.relaxations.vectors.norm import Normalisation
from starreach.relaxations.vectors.product import MatrixProduct
from starreach.training import steps, vector_steps
from starreach.training.steps import Coefficients, Operands, Step
from starreach.training.weight_map import Link, coefficients
from starreach.training.wiring import Reader, Wiring

#: Widths grow exponentially along an unbounded recurrence, and must stay finite.
WIDEST = 1e12

Run = Callable[[Step, Operands, Operands], tuple[Tensor, Tensor]]


class _Follower(NamedTuple):
    start: Tensor
    weight: Tensor
    factor: Tensor


class Parameters:
    """The change to the weights, and the arrays of coefficients that follow it.

    Graphs of different lengths share an array wherever its values and links are the same.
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

    def array(self, values: Floats, link: Link | None) -> Coefficients:
        digest = hashlib.sha256(repr(values.shape).encode())
        for part in (values, *(link or ())):
            digest.update(part.tobytes())
        if (found := self._arrays.get(digest.digest())) is None:
            found = self._arrays[digest.digest()] = Coefficients(self.tensor(values))
            if link is not None:
                index = torch.tensor(link.weight.ravel(), device=self.device)
                self._followers[found] = _Follower(found.value, index, self.tensor(link.factor))
        return found

    def refresh(self, arrays: list[Coefficients]) -> None:
        for array in arrays:
            if array in self._followers and array not in self._fresh:
                start, index, factor = self._followers[array]
                array.set(start.addcmul(factor, self._change.index_select(0, index).view_as(start)))
                self._fresh.add(array)


def _fused(graph: Graph, links: dict[int, Link]) -> list[tuple[int, Node]]:
    """The nodes that the star would relax, each with its first slot."""
    draft, start = Draft(graph), graph.input_size
    for node in graph.nodes:
        trained = any(id(array) in links for array in coefficients(node))
        draft.add(
            node if trained else fuse_vectors(draft, node, real=False) or fuse_gates(draft, node),
            start,
        )
        start += node.size
    needed, kept = np.zeros(draft.size, bool), []
    needed[graph.output] = True
    for start, entry in zip(reversed(draft.starts), reversed(draft.nodes), strict=True):
        assert isinstance(entry, Node)
        if needed[start : start + entry.size].any():
            needed[entry.x] = True
            kept.append((start, entry))
    return kept[::-1]


def _operands(node: Node) -> list[Ints]:
    if isinstance(node, Vector):
        return [node.left, node.right] if node.columns else [node.left]
    if isinstance(node, Sum | Binary):
        return list(node.x) or [np.zeros(1, np.int64)]
    return [node.x]


class Network:
    """Inputs and outputs are flat, with the axes [slots, batch]."""

    def __init__(self, graph: Graph, links: dict[int, Link], parameters: Parameters) -> None:
        self.parameters = parameters
        starts, nodes = zip(*_fused(graph, links), strict=True)
        operands = list(map(_operands, nodes))
        sizes = [*(node.size for node in nodes), graph.input_size]  # The input is writer −1.
        reads = [graph.output, *(x for each in operands for x in each)]
        self._wiring = wiring = Wiring([*starts, 0], sizes, reads)
        self._readers = [[Reader(wiring, x, parameters.device) for x in xs] for xs in operands]
        self._output = Reader(wiring, graph.output, parameters.device)
        self._head = _head(graph, starts, nodes)
        made: dict[tuple[int, int | None], Coefficients] = {}

        def array(values: Floats, row: int | None = None, axes: int = 1) -> Coefficients:
            if (key := (id(values), row)) not in made:
                at = (slice(None) if row is None else row, ..., *[None] * axes)
                link = links.get(id(values))
                made[key] = parameters.array(
                    values[at], link and Link(link.weight[at], link.factor[at])
                )
            return made[key]

        def step(node: Node) -> Step:
            if isinstance(node, Linear):
                return steps.Matrix(array(node.weight, axes=0))
            if not isinstance(node, Sum):
                return _fixed_step(node)
            if not len(node.x):
                return steps.Constant(array(node.bias))
            ones = (node.scale == 1).all(axis=1) & (id(node.scale) not in links)
            scales = (None if one else array(node.scale, k) for k, one in enumerate(ones))
            return steps.Terms(tuple(scales), array(node.bias) if node.bias.any() else None)

        self._steps = list(map(step, nodes))
        self._arrays = list(dict.fromkeys(made.values()))
        #: The values that one sample computes.
        self.size = sum(sizes)

    def __call__(self, x: Tensor) -> Tensor:
        self.parameters.refresh(self._arrays)
        values: dict[int, Tensor] = {}
        self._wiring.write(values, -1, x)
        for i, (step, readers) in enumerate(zip(self._steps, self._readers, strict=True)):
            self._wiring.write(values, i, step.value([r.read(values) for r in readers]))
        return self._output.read(values)

    def _pairs(self, x: Tensor, radius: Tensor, run: Run) -> tuple[Tensor, Tensor]:
        self.parameters.refresh(self._arrays)
        both: tuple[dict[int, Tensor], ...] = {}, {}
        for each, part in zip(both, (x, radius), strict=True):
            self._wiring.write(each, -1, part)
        for i, (step, readers) in enumerate(zip(self._steps, self._readers, strict=True)):
            xs, radii = ([r.read(each) for r in readers] for each in both)
            for each, part in zip(both, run(step, xs, radii), strict=True):
                self._wiring.write(each, i, part)
        return self._output.read(both[0]), self._output.read(both[1])

    def strained(self, x: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """The output at x, and each sample's mean of log(1 + strain) over the non-linear operands.

        The widths are those of intervals, but stay centred on the values at x.
        """
        strains: list[Tensor] = []

        def run(step: Step, xs: Operands, radii: Operands) -> tuple[Tensor, Tensor]:
            strains.extend(strain.log1p().mean(0) for strain in step.strain(xs, radii))
            return step.value(xs), step.radius(xs, radii).clamp(max=WIDEST)

        output, _ = self._pairs(x, radius, run)
        return output, torch.stack(strains or [torch.zeros_like(x[0])]).mean(0)

    def lower_bounds(self, x: Tensor, radius: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """[batch, atom]: the least that interval arithmetic allows for each of the `atoms`."""
        last: list[Tensor] = []

        def run(step: Step, xs: Operands, radii: Operands) -> tuple[Tensor, Tensor]:
            if isinstance(step, steps.Elementwise):
                return step.interval(xs, radii)
            if self._head is not None and step is self._steps[self._head]:
                assert isinstance(step, steps.Matrix)
                last.extend([weight @ step.weight.value, radii[0]])
            return step.value(xs), step.radius(xs, radii)

        centre, radius = self._pairs(x, radius, run)
        # An atom and the last matrix are tighter as one linear map than in turn.
        matrix, radius = last or (weight, radius)
        return atoms(centre, weight, bias) - atoms(radius, matrix.abs(), 0.0)


def _head(graph: Graph, starts: Sequence[int], nodes: Sequence[Node]) -> int | None:
    """The node whose matrix gives the output, but for biases."""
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
    """[batch, atom], from weights [batch, atom, output]."""
    return (weight @ output.T[..., None])[..., 0] + bias


def _fixed_step(node: Unary | Binary | Vector) -> Step:
    if isinstance(node, Unary):
        function = partial(steps.UNARY_FUNCTIONS[node.function], p=node.p, q=node.q)
        return steps.Elementwise(function, node.function in steps.SCALE_FREE)
    if isinstance(node, Binary):
        return steps.Elementwise(
            steps.BINARY_FUNCTIONS[node.function], node.function in steps.SCALE_FREE
        )
    columns = node.left.shape[1], node.columns
    if isinstance(node.function, Normalisation):
        return vector_steps.UnitPower(columns, node.function.weight, node.function.epsilon)
    is_product = isinstance(node.function, MatrixProduct)
    return (vector_steps.Product if is_product else vector_steps.Attention)(columns)
