"""A model unrolled at one input shape, operation by operation as its author wrote it.

Every scalar has a *slot*. The input holds the first slots, in C order, and each node appends its
outputs. Operands are arrays of slots, so moving data costs no node.

A coefficient of `Linear` or `Sum`, bias included, may differ from the model's true one by a
relative COEFFICIENT_ERROR. That covers 1/3 in a mean or a cosine in a DFT. It does not cover a
coefficient computed with cancellation: write such a step as two nodes.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import UNIT
from starreach.relaxations.functions import Fn, Fn2, apply, apply2
from starreach.relaxations.vectors import Primitive, VectorFunction

COEFFICIENT_ERROR = 16 * UNIT


@dataclass(frozen=True, eq=False)
class Linear:
    """out[r, o] = Σₖ weight[o, k] · slot[x[r, k]]: one matrix, applied to each row of x."""

    weight: Floats
    x: Ints

    @property
    def size(self) -> int:
        return len(self.x) * len(self.weight)

    def evaluate(self, values: Floats) -> Floats:
        return (values[:, self.x] @ self.weight.T).reshape(len(values), -1)


@dataclass(frozen=True, eq=False)
class Sum:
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
class Unary:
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
class Binary:
    """out[i] = function(slot[x[0, i]], slot[x[1, i]])."""

    function: Fn2
    x: Ints

    @property
    def size(self) -> int:
        return int(self.x.shape[1])

    def evaluate(self, values: Floats) -> Floats:
        return apply2(self.function, values[:, self.x[0]], values[:, self.x[1]])


@dataclass(frozen=True, eq=False)
class Vector:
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

    @cached_property
    def shape(self) -> tuple[int, int]:
        return len(self.left), self.function.width(self.x.shape[-1], self.columns)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def rows(self, chosen: Ints) -> "Vector":
        """The node that gives only these rows."""
        x = np.vstack([self.left[chosen], self.right.T])
        return self if len(chosen) == self.shape[0] else replace(self, x=x)

    def evaluate(self, values: Floats) -> Floats:
        assert isinstance(self.function, Primitive), "a fused function is for bounds alone"
        result = self.function.value(values[:, self.left], values[:, self.right])
        return result.reshape(len(values), -1)


Node = Linear | Sum | Unary | Binary | Vector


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
    #: Programs lowered from this graph, which live as long as it does.
    programs: dict[Any, Any] = field(default_factory=dict, repr=False)
    #: Runs of nodes that need lowering only once.
    repeats: tuple[Repeat, ...] = field(default=(), repr=False)

    @property
    def input_size(self) -> int:
        return int(np.prod(self.input_shape))

    def keeps_order(self, positions: Ints) -> bool:
        """Whether the logits at these flat positions can stand for the outputs in a comparison.

        A softmax keeps order within one row only, and says nothing of one value alone.
        """
        if self.rows is None:
            return True
        rows = self.rows.ravel()[np.unique(positions)]
        return rows.size > 1 and bool((rows == rows[0]).all())

    def evaluate(self, x: Array, *, logits: bool = False) -> Floats:
        """The output in float64, for one input or for several stacked on a new first axis."""
        batch = np.asarray(x, np.float64).reshape(-1, self.input_size)
        at = self.input_size
        values = np.empty((len(batch), at + sum(node.size for node in self.nodes)))
        values[:, :at] = batch
        with np.errstate(all="ignore"):
            for node in self.nodes:
                values[:, at : at + node.size] = node.evaluate(values)
                at += node.size
        result = values[:, self.logits if logits else self.output]
        return result if np.ndim(x) > len(self.input_shape) else np.asarray(result[0])
