"""The computation graph: a model unrolled at one input shape, as its author wrote it.

Layers and importers build a `Graph` through `ir.tensor`, and `ir.lowering` turns it into the
program that the abstract domains run. An analysis of a graph is a table of rules for
`Graph.traverse`.

Every scalar has a *slot*. The input holds the first slots, in C order, and each node appends its
outputs. Operands are arrays of slots, so moving data costs no node.

A coefficient of `Linear` or `Sum`, bias included, may differ from the model's true one by a
relative COEFFICIENT_ERROR. That covers 1/3 in a mean or a cosine in a DFT. It does not cover a
coefficient computed with cancellation: write such a step as two nodes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Self, TypeVar

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import UnsupportedError
from starreach.base.rounding import UNIT
from starreach.relaxations.functions import Fn, Fn2, apply, apply2
from starreach.relaxations.vectors import Primitive, VectorFunction

#: How far a stored coefficient may be from the model's, relatively (docs/rounding.md).
COEFFICIENT_ERROR = 16 * UNIT

Rule = TypeVar("Rule")


class _Operands:
    """What all nodes share: the slots of their operands are one array, `x`."""

    x: Ints

    def with_operands(self, x: Ints) -> Self:
        """Return the same node reading the slots x, which have the shape of `self.x`."""
        node = object.__new__(type(self))  # `dataclasses.replace` would dominate unrolling.
        vars(node).update(vars(self), x=x)
        return node

    def renumbered(self, slot: Ints) -> Self:
        """Return the same node reading slot[s] wherever it read s."""
        return self.with_operands(slot[self.x])

    def operands_of(self, result: int) -> Ints:
        """Return the slots that one result reads. Results are counted from 0."""
        return self.x[..., result].ravel()


@dataclass(frozen=True, eq=False)
class Linear(_Operands):
    """out[r, o] = Σₖ weight[o, k] · slot[x[r, k]]: one matrix, applied to each row of x."""

    weight: Floats
    x: Ints

    @property
    def size(self) -> int:
        return len(self.x) * len(self.weight)

    def operands_of(self, result: int) -> Ints:
        return np.asarray(self.x[result // len(self.weight)])

    def evaluate(self, values: Floats) -> Floats:
        return (values[:, self.x] @ self.weight.T).reshape(len(values), -1)


@dataclass(frozen=True, eq=False)
class Sum(_Operands):
    """out[i] = bias[i] + Σₖ scale[k, i] · slot[x[k, i]]. With no terms it is a constant.

    If these terms are part of a long sum, `whole` counts all of its terms. A runtime may add them
    in any order, so in float32 each may pass through that many roundings.
    """

    scale: Floats
    x: Ints
    bias: Floats
    whole: int = 0

    @property
    def size(self) -> int:
        return len(self.bias)

    def evaluate(self, values: Floats) -> Floats:
        return np.asarray((values[:, self.x] * self.scale).sum(axis=1) + self.bias)


@dataclass(frozen=True, eq=False)
class Unary(_Operands):
    """out[i] = function(slot[x[i]]; p, q)."""

    function: Fn
    x: Ints
    p: float = 0.0
    q: float = 0.0

    @property
    def size(self) -> int:
        return len(self.x)

    def evaluate(self, values: Floats) -> Floats:
        return apply(self.function, values[:, self.x], self.p, self.q)


@dataclass(frozen=True, eq=False)
class Binary(_Operands):
    """out[i] = function(slot[x[0, i]], slot[x[1, i]])."""

    function: Fn2
    x: Ints

    @property
    def size(self) -> int:
        return int(self.x.shape[1])

    def evaluate(self, values: Floats) -> Floats:
        return apply2(self.function, values[:, self.x[0]], values[:, self.x[1]])


@dataclass(frozen=True, eq=False)
class Vector(_Operands):
    """out = function(slot[left], slot[right]), a matrix whose row r reads left[r] and all of right.

    `x` has the rows of `left`, and then the `columns` columns of `right`, if there are any.
    """

    function: VectorFunction
    x: Ints
    columns: int = 0

    @property
    def left(self) -> Ints:
        x = np.atleast_2d(self.x)
        return x[: len(x) - self.columns]

    @property
    def right(self) -> Ints:
        return np.atleast_2d(self.x)[len(self.left) :].T

    @property
    def shape(self) -> tuple[int, int]:
        rows = len(np.atleast_2d(self.x)) - self.columns
        return rows, self.function.width(self.x.shape[-1], self.columns)

    @property
    def size(self) -> int:
        rows, width = self.shape
        return rows * width

    def operands_of(self, result: int) -> Ints:
        row, column = divmod(result, self.shape[1])
        return np.append(self.left[row], self.right[:, column : column + 1])

    def rows(self, chosen: Ints) -> "Vector":
        """Return the node that computes only the chosen rows of the result."""
        x = np.vstack([self.left[chosen], self.right.T])
        return self if len(chosen) == self.shape[0] else self.with_operands(x)

    def evaluate(self, values: Floats) -> Floats:
        assert isinstance(self.function, Primitive), "a fused function is for bounds alone"
        result = self.function.value(values[:, self.left], values[:, self.right])
        return result.reshape(len(values), -1)


Node = Linear | Sum | Unary | Binary | Vector


def rule_for(rules: Mapping[Any, Rule], node: Node) -> Rule:
    """Look up the most specific rule that a table has for a node.

    Args:
        rules: A table whose keys are tried in this order: the node's function (a member of `Fn` or
            `Fn2`, or the class of a vector function), the node's class, and `object`.
        node: The node to look up.

    Raises:
        UnsupportedError: The table has no rule for the node.
    """
    keys: list[Any] = [*type(node).__mro__]
    if isinstance(node, Unary | Binary | Vector):
        keys.insert(0, type(node.function) if isinstance(node, Vector) else node.function)
    for key in keys:
        if key in rules:
            return rules[key]
    name = keys[0].name if isinstance(keys[0], Fn | Fn2) else keys[0].__name__
    raise UnsupportedError(f"the operation {name} is not supported here")


def live(steps: Sequence[tuple[int, int, Ints]], outputs: Ints) -> list[int]:
    """Find the steps that some outputs need, which is dead-code elimination.

    Args:
        steps: For each node or operation, in an order of evaluation: its first slot, its number of
            results and the slots that it reads.
        outputs: The slots that are wanted.

    Returns:
        The indices of the needed steps, in order. A step is kept or dropped whole.
    """
    ends = (start + size for start, size, _ in steps)
    needed, kept = np.zeros(max([outputs.max(initial=0) + 1, *ends]), np.bool_), []
    needed[outputs] = True
    for i, (start, size, operands) in reversed(list(enumerate(steps))):
        if needed[start : start + size].any():
            needed[operands] = True
            kept.append(i)
    return kept[::-1]


@dataclass(frozen=True, eq=False)
class Repeat:
    """A graph's nodes from `first` on are copies of `step`'s. Copy t has the inputs x[t]."""

    step: "Graph"
    first: int
    x: Ints


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order of evaluation. `sources[i]` names the layer or ONNX node behind node i.

    `logits` is `output` before a trailing softmax, log-softmax or sigmoid, which `head` names.
    Both hold slots, in the tensor's own shape. After a softmax, `rows` has that shape too, and is
    equal for the outputs that were normalised together.
    """

    input_shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    sources: tuple[str, ...]
    output: Ints
    logits: Ints
    head: str | None = None
    #: Why proofs cannot cover float32, if runtimes do not compute some node as it is written here.
    not_float32: str | None = None
    rows: Ints | None = None
    #: Whether some weights vary over the set, so that the nodes do not show how small they can be.
    weights_move: bool = False
    #: Programs lowered from this graph, which live as long as it does.
    programs: dict[Any, Any] = field(default_factory=dict, repr=False)
    #: Runs of nodes that need lowering only once.
    repeats: tuple[Repeat, ...] = field(default=(), repr=False)

    @property
    def input_size(self) -> int:
        return int(np.prod(self.input_shape))

    @cached_property
    def starts(self) -> list[int]:
        """Node i writes the slots from starts[i] to starts[i + 1]. The last is their count."""
        return list(accumulate((node.size for node in self.nodes), initial=self.input_size))

    def owners(self, slots: Ints | int) -> Ints:
        """Return the index of the node that writes each slot, or −1 for an input."""
        return np.asarray(np.searchsorted(self.starts, slots, "right") - 1)

    def traverse(
        self, rules: Mapping[Any, Callable[[Any, slice], object]], *, backward: bool = False
    ) -> None:
        """Run an analysis by calling each node's rule, in the order of evaluation or its reverse.

        Args:
            rules: The analysis, with keys as for `rule_for`. A rule is called with the node and the
                slice of slots that it writes. It keeps its facts in arrays of `starts[-1]` entries,
                where those of the operands are at `node.x`.
            backward: Whether to start from the last node.
        """
        order, starts = range(len(self.nodes)), self.starts
        for i in reversed(order) if backward else order:
            clock.check()
            node = self.nodes[i]
            rule_for(rules, node)(node, slice(starts[i], starts[i + 1]))

    def subgraph(self, inputs: Ints, kept: Sequence[int], outputs: Ints) -> "Graph":
        """Cut some nodes out as a graph of their own. They keep their arrays of coefficients.

        Args:
            inputs: The slots that become the new graph's flat input.
            kept: The indices of the nodes, in order. They read only `inputs` and each other.
            outputs: The slots that become its output.
        """
        old = np.concatenate([inputs, *(np.arange(*self.starts[i : i + 2]) for i in kept)])
        slot = np.zeros(self.starts[-1], np.int64)
        slot[old] = np.arange(len(old))
        nodes = tuple(self.nodes[i].renumbered(slot) for i in kept)
        sources = tuple(self.sources[i] for i in kept)
        return Graph((len(inputs),), nodes, sources, slot[outputs], slot[outputs])

    def keeps_order(self, positions: Ints) -> bool:
        """Tell whether the logits at these flat positions are in the same order as the outputs.

        A softmax keeps order within one row only, and says nothing of one value alone.
        """
        if self.rows is None:
            return True
        rows = self.rows.ravel()[np.unique(positions)]
        return rows.size > 1 and bool((rows == rows[0]).all())

    def evaluate(self, x: Array, *, logits: bool = False) -> Floats:
        """Compute the output in float64, for one input or several stacked on a first axis."""
        batch = np.asarray(x, np.float64).reshape(-1, self.input_size)
        values = np.empty((len(batch), self.starts[-1]))
        values[:, : self.input_size] = batch
        with np.errstate(all="ignore"):
            for node, start in zip(self.nodes, self.starts, strict=False):
                values[:, start : start + node.size] = node.evaluate(values)
        result = values[:, self.logits if logits else self.output]
        return result if np.ndim(x) > len(self.input_shape) else np.asarray(result[0])
