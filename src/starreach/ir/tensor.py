"""Symbolic tensors: numpy-like arithmetic that records the nodes of a graph.

Layers and ONNX operators are written against `Tensor`. A tensor is an array of slots, so indexing
and reshaping record nothing.

Example:
    >>> builder = Builder((1, 3))
    >>> graph = builder.finish((builder.input.linear(np.ones((2, 3))) + 1).relu())
    >>> graph.evaluate(np.array([[1.0, 2.0, 3.0]]))
    array([[7., 7.]])
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from operator import add
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from starreach.base import clock
from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError, TooLargeError
from starreach.ir.nodes import Binary, Graph, Linear, Node, Repeat, Sum, Unary, Vector
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.vectors.attention import MASKED, MatrixProduct, Softmax

MAX_SLOTS = 50_000_000
MAX_NODES = 500_000
#: The results of one product of two matrices that both vary, such as 4 heads over 512 steps.
MAX_SCORES = 2**20
#: The most values in one softmax of attention.
MAX_ATTENDED = 1024
#: Longer sums are chained, so that an engine can forget each step's values as it goes.
WIDEST_SUM = 8
#: Every operation's allowance for rounding covers any order of addition of this many terms.
SHORT_SUM = 128

Operand: TypeAlias = "Tensor | Array | float"
Axes: TypeAlias = int | Sequence[int] | None


class Builder:
    """Collects the nodes of one graph. Set `source` to the layer or ONNX node being traced."""

    def __init__(self, input_shape: Sequence[int]) -> None:
        self.source = "input"
        self.not_float32: str | None = None
        #: Whether there has been a product of two matrices, or a mask for a softmax.
        self.attends = False
        #: The inputs from this slot on are weights. A product with a matrix of them is one node.
        self.first_weight: int | None = None
        self.weights_move = False
        self._nodes: list[Node] = []
        self._sources: list[str] = []
        self._matrices: dict[Any, tuple[Array, Floats]] = {}
        self._repeats: list[Repeat] = []
        self._size = 0
        self._input_slots = self._reserve(int(np.prod(input_shape))).reshape(input_shape)

    @property
    def input(self) -> Tensor:
        """The graph's input. Storing it would make a cycle, which keeps the weights in memory."""
        return Tensor(self, self._input_slots)

    def _reserve(self, size: int, nodes: int = 1) -> Ints:
        self._check_room(size, nodes)
        self._size += size
        return np.arange(self._size - size, self._size)

    def _check_room(self, size: int, nodes: int = 1) -> None:
        clock.check()
        if self._size + size > MAX_SLOTS or len(self._nodes) + nodes > MAX_NODES:
            raise TooLargeError(
                f"{self.source}: the unrolled model is past the limit of {MAX_SLOTS:,} values or "
                f"{MAX_NODES:,} operations; use shorter sequences"
            )

    def add(self, node: Node) -> Ints:
        """Append a node and return its slots."""
        slots = self._reserve(node.size)
        if node.size:
            self._nodes.append(node)
            self._sources.append(self.source)
        return slots

    def for_step(self, input_shape: Sequence[int]) -> Builder:
        """Return a builder for a step that this one will repeat."""
        builder = Builder(input_shape)
        builder.source, builder._matrices = self.source, self._matrices
        return builder

    def reserve_copies(self, step: Graph, count: int) -> Ints:
        """Reserve the slots [copy, slot] of a step's copies. `add_copies` must come next."""
        size = step.starts[-1] - step.input_size
        return self._reserve(count * size, count * len(step.nodes)).reshape(count, size)

    def add_copies(self, step: Graph, x: Ints, nodes: Sequence[Node]) -> None:
        """Append the nodes of all the copies of a step. Copy t has the inputs x[t]."""
        if nodes:
            self._repeats.append(Repeat(step, len(self._nodes), x))
            self._nodes += nodes
            self._sources += step.sources * len(x)
            self.not_float32 = self.not_float32 or step.not_float32

    def finite(self, values: Array | float) -> Floats:
        """Return constants in float64, or raise InputError if one is NaN or infinite."""
        array = np.asarray(values, np.float64)
        if not np.isfinite(array).all():
            raise InputError(f"{self.source}: a weight or constant is NaN or infinite")
        return array

    def matrix(self, weight: Array) -> Floats:
        """Return weights in float64. Views of the same memory give one shared object."""
        key = (weight.ctypes.data, weight.shape, weight.strides, weight.dtype)
        if key not in self._matrices:
            self._matrices[key] = weight, np.ascontiguousarray(self.finite(weight))
        return self._matrices[key][1]

    def is_weight_matrix(self, value: Operand) -> bool:
        """Tell whether a value is a matrix of the inputs that `first_weight` marks as weights."""
        if self.first_weight is None or not isinstance(value, Tensor) or value.ndim != 2:
            return False
        slots = value.slots
        return bool(self.first_weight <= slots.min() <= slots.max() < self.input.slots.size)

    def tensor(self, value: Operand) -> Tensor:
        """Return a tensor as it is, and make anything else a constant."""
        if isinstance(value, Tensor):
            return value
        bias = self.finite(value)
        node = Sum(np.empty((0, bias.size)), np.empty((0, bias.size), np.int64), bias.ravel())
        return Tensor(self, self.add(node).reshape(bias.shape))

    def partial_sum(self, terms: Sequence[Operand], whole: int) -> Tensor:
        """Add up some of the `whole` terms of a longer sum."""

        def make(*x: Ints) -> Sum:
            return Sum(np.ones((len(x), len(x[0]))), np.array(x), np.zeros(len(x[0])), whole)

        return self.elementwise(make, *(self.tensor(term).slots for term in terms))

    def either(self, value: Array, other: Array) -> Tensor:
        """Make the constant `value`, with bounds that also take in `other`."""
        undecided = self.tensor(np.zeros(value.shape)).apply(Fn.STEP, 1.0)
        return self.combine([(self.finite(other) - value, undecided)], value)

    def move(self, function: Callable[..., Any], *operands: Operand) -> Tensor:
        """Apply a numpy function that only moves data, such as np.where with a fixed mask."""
        return Tensor(self, np.asarray(function(*(self.tensor(x).slots for x in operands))))

    def concatenate(self, parts: Sequence[Operand], axis: int = 0) -> Tensor:
        return self._join(lambda arrays: np.concatenate(arrays, axis), parts)

    def stack(self, parts: Sequence[Operand], axis: int = 0) -> Tensor:
        return self._join(lambda arrays: np.stack(arrays, axis), parts)

    def _join(self, join: Callable[[list[Any]], Ints], parts: Sequence[Operand]) -> Tensor:
        tensors = [self.tensor(part) for part in parts]
        slots, heads = join([x.slots for x in tensors]), [x.head for x in tensors if x.head]
        if len(heads) < len(tensors) or len({(head.name, head.width) for head in heads}) > 1:
            return Tensor(self, slots)
        logits = join([head.logits for head in heads])
        rows = None if heads[0].rows is None else join([head.rows for head in heads])
        return Tensor(self, slots, replace(heads[0], logits=logits, rows=rows))

    def elementwise(self, make: Callable[..., Node], first: Ints, *others: Array) -> Tensor:
        """Add `make(*flat arrays)`, with outputs in the order of the slots of `first`.

        Keeping that order keeps each time step's values together, whatever the axes' order.
        """
        arrays = np.broadcast_arrays(first, *others)
        self._check_room(arrays[0].size)
        order = np.argsort(arrays[0], axis=None, kind="stable")
        slots = np.empty(len(order), np.int64)
        slots[order] = self.add(make(*(array.ravel()[order] for array in arrays)))
        return Tensor(self, slots.reshape(arrays[0].shape))

    def combine(self, terms: Sequence[tuple[Operand, Tensor]], bias: Operand = 0.0) -> Tensor:
        """Make bias + Σ scale·tensor over the terms, with broadcasting."""
        fixed = [(1.0, s * x) if isinstance(s, Tensor) else (s, x) for s, x in terms]
        if isinstance(bias, Tensor):
            fixed, bias = [*fixed, (1.0, bias)], 0.0
        k = len(fixed)
        return self.elementwise(
            lambda *flat: Sum(np.array(flat[k:-1]), np.array(flat[:k]), flat[-1]),
            *(tensor.slots for _, tensor in fixed),
            *(self.finite(scale) for scale, _ in fixed),
            self.finite(bias),
        )

    def finish(self, output: Operand) -> Graph:
        """Return the graph so far, with this output. The builder can go on afterwards."""
        result = self.tensor(output)
        head = result.head if result.head and result.head.is_whole(result.slots) else None
        return Graph(
            self.input.shape,
            tuple(self._nodes),
            tuple(self._sources),
            output=result.slots,
            logits=head.logits if head else result.slots,
            head=head.name if head else None,
            rows=head.rows if head else None,
            not_float32=self.not_float32,
            weights_move=self.weights_move,
            repeats=tuple(self._repeats),
        )


@dataclass(frozen=True, eq=False)
class Head:
    """The sigmoid, softmax or log-softmax that made a tensor. Its arrays have the tensor's shape.

    A softmax normalises `width` values together, and `rows` gives those one label.
    """

    name: str
    logits: Ints
    rows: Ints | None = None
    width: int = 1

    def move(self, function: Callable[[Ints], Any]) -> Head:
        rows = None if self.rows is None else np.asarray(function(self.rows))
        return Head(self.name, np.asarray(function(self.logits)), rows, self.width)

    def is_whole(self, slots: Ints) -> bool:
        """Tell whether the slots hold whole rows, since a part of a softmax is no softmax."""
        return self.rows is None or np.unique(slots).size == np.unique(self.rows).size * self.width


@dataclass(frozen=True, eq=False)
class Tensor:
    """A symbolic array, on which a layer's `build` writes its mathematics.

    Its operators and methods follow numpy's, and record the nodes of a graph. It holds the slots of
    its values, and the result of a softmax or sigmoid also remembers that `head`.

    Example:
        >>> import starreach as sr
        >>> class Gate(sr.Model):
        ...     def build(self, x: sr.Tensor) -> sr.Tensor:
        ...         return x[..., :1] * x[..., 1:].sigmoid()
        >>> Gate()([3.0, 0.0])
        array([1.5])
    """

    builder: Builder
    slots: Ints
    head: Head | None = None

    __array_ufunc__ = None  # so that `array * tensor` comes here

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slots.shape

    @property
    def ndim(self) -> int:
        return self.slots.ndim

    def move(self, function: Callable[[Ints], Any]) -> Tensor:
        """Apply a numpy function that only moves or copies this tensor's elements."""
        head = None if self.head is None else self.head.move(function)
        return Tensor(self.builder, np.asarray(function(self.slots)), head)

    def copied(self, builder: Builder, slots: Ints) -> Tensor:
        """Return this tensor in copies of its graph, where slot s became slots[..., s]."""
        return replace(self.move(lambda own: slots.take(own, -1)), builder=builder)

    def __getitem__(self, index: Any) -> Tensor:
        return self.move(lambda slots: slots[index])

    def reshape(self, *shape: int) -> Tensor:
        return self.move(lambda slots: slots.reshape(shape))

    def transpose(self, *axes: int) -> Tensor:
        return self.move(lambda slots: slots.transpose(*axes))

    def linear(self, weight: Array | Tensor, bias: Array | Tensor | None = None) -> Tensor:
        """Apply weight @ x + bias along the last axis. The weight is [output, input]."""
        if weight.ndim != 2 or self.shape[-1:] != weight.shape[1:]:
            raise InputError(
                f"{self.builder.source}: weights of shape {list(weight.shape)} (outputs, inputs) "
                f"do not fit a value of shape {list(self.shape)}"
            )
        builder, rows = self.builder, self.slots.reshape(-1, self.shape[-1])
        if not isinstance(weight, Tensor):
            slots = builder.add(Linear(builder.matrix(weight), rows))
        elif builder.is_weight_matrix(weight):
            operands = np.vstack([rows, weight.slots])
            slots = builder.add(Vector(MatrixProduct(), operands, weight.shape[0]))
        else:
            builder._check_room(len(rows) * weight.slots.size)
            slots = (weight * self[..., None, :]).sum(-1).slots
            if rows.shape[1] > SHORT_SUM:  # A kernel may add the products onto a bias.
                builder.not_float32 = (
                    f"{builder.source}: float32 proofs cover at most {SHORT_SUM} inputs to a "
                    "layer whose weights vary"
                )
        result = Tensor(builder, slots.reshape(*self.shape[:-1], weight.shape[0]))
        return result if bias is None else result + bias

    def __matmul__(self, other: Tensor) -> Tensor:
        """Multiply two matrices, or stacks of them, that both depend on the input."""
        builder, (rows, terms), columns = self.builder, self.shape[-2:], other.shape[-1]
        if terms != other.shape[-2]:
            raise InputError(
                f"{builder.source}: shapes {list(self.shape)} and {list(other.shape)} do not "
                "multiply"
            )
        lead = np.broadcast_shapes(self.shape[:-2], other.shape[:-2])
        if (size := prod(lead) * rows * columns) > MAX_SCORES:
            raise TooLargeError(
                f"{builder.source}: attention of shape {[*lead, rows, columns]} has {size:,} "
                f"scores, past the limit of {MAX_SCORES:,} in one layer; use shorter sequences"
            )
        builder.attends = True
        a, b = (np.broadcast_to(x, lead + x.shape[-2:]) for x in (self.slots, other.slots.mT))
        operands = np.concatenate([a, b], axis=-2).reshape(-1, rows + columns, terms)
        slots = [builder.add(Vector(MatrixProduct(), x, columns)) for x in operands]
        return Tensor(builder, np.reshape(slots, (*lead, rows, columns)))

    def masked(self, bias: Array) -> Tensor:
        """Add a bias that may be −∞. Only a softmax may read the result.

        A masked score becomes a number so low that its weight is lost in the rounding.
        """
        bias = np.asarray(bias, np.float64)  # A softmax knows MASKED by its exact value.
        self.builder.attends, hidden = True, np.isneginf(bias)
        return self.builder.combine([(1.0 * ~hidden, self)], np.where(hidden, MASKED, bias))

    def __add__(self, other: Operand) -> Tensor:
        if isinstance(other, Tensor):
            return self.builder.combine([(1.0, self), (1.0, other)])
        return self.builder.combine([(1.0, self)], other)

    def __sub__(self, other: Operand) -> Tensor:
        if isinstance(other, Tensor):
            return self.builder.combine([(1.0, self), (-1.0, other)])
        return self + -np.asarray(other, np.float64)

    def __rsub__(self, other: Array | float) -> Tensor:
        return self.builder.combine([(-1.0, self)], other)

    def __neg__(self) -> Tensor:
        return self.builder.combine([(-1.0, self)])

    def __mul__(self, other: Operand) -> Tensor:
        if isinstance(other, Tensor):
            return self._binary(Fn2.PRODUCT, other)
        return self.builder.combine([(other, self)])

    def __truediv__(self, other: Operand) -> Tensor:
        if isinstance(other, Tensor):
            return self * other.apply(Fn.RECIPROCAL)
        with np.errstate(all="ignore"):
            return self * (1 / np.asarray(other, np.float64))

    def __rtruediv__(self, other: Array | float) -> Tensor:
        return self.apply(Fn.RECIPROCAL) * other

    __radd__ = __add__
    __rmul__ = __mul__

    def _binary(self, function: Fn2, other: Tensor) -> Tensor:
        return self.builder.elementwise(
            lambda x, y: Binary(function, np.array([x, y])), self.slots, other.slots
        )

    def apply(self, function: Fn, p: float = 0.0, q: float = 0.0) -> Tensor:
        """Apply an elementwise function with the parameters p and q."""
        result = self.builder.elementwise(
            lambda x: Unary(function, x, float(p), float(q)), self.slots
        )
        if function == Fn.SIGMOID:
            return Tensor(self.builder, result.slots, Head("sigmoid", self.slots))
        return result

    def relu(self) -> Tensor:
        return self.apply(Fn.LEAKY_RELU)

    def sigmoid(self) -> Tensor:
        return self.apply(Fn.SIGMOID)

    def tanh(self) -> Tensor:
        return self.apply(Fn.TANH)

    def maximum(self, other: Operand) -> Tensor:
        if not isinstance(other, Tensor) and np.ndim(other) == 0:
            return self.apply(Fn.CLIP, float(other), np.inf)
        return self._binary(Fn2.MAXIMUM, self.builder.tensor(other))

    def _reduce(self, axis: Axes, keepdims: bool, last: Callable[[Tensor], Tensor]) -> Tensor:
        """Merge the given axes into a new last one, for `last` to remove."""
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        kept = [k for k in range(self.ndim) if k not in axes]
        merged = self.slots.transpose(*kept, *axes).reshape(*(self.shape[k] for k in kept), -1)
        result = last(Tensor(self.builder, merged))
        return result.move(lambda slots: np.expand_dims(slots, axes)) if keepdims else result

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce(axis, keepdims, _sum_last)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce(axis, keepdims, lambda x: _sum_last(x) / x.shape[-1])

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce(axis, keepdims, lambda x: _in_pairs(x, Tensor.maximum))

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce(axis, keepdims, lambda x: _in_pairs(x, Tensor.__mul__))

    def softmax(self, axis: int = -1, *, log: bool = False) -> Tensor:
        """Apply softmax, or its logarithm, along an axis. The result remembers its logits."""
        x = self.move(lambda slots: np.moveaxis(slots, axis, -1))
        n = x.shape[-1]
        if self.builder.attends and not log and n <= MAX_ATTENDED:
            slots = self.builder.add(Vector(Softmax(), x.slots.reshape(-1, n))).reshape(x.shape)
        else:
            slots = _softmax_last(x, log).slots
        rows = np.broadcast_to(slots[..., :1], x.shape)
        head = Head("log-softmax" if log else "softmax", x.slots, rows, n)
        return Tensor(self.builder, slots, head).move(lambda s: np.moveaxis(s, -1, axis))


def _softmax_last(x: Tensor, log: bool) -> Tensor:
    """Write softmax as 1 / Σⱼ exp(xⱼ − xᵢ), so that what the logits share cancels.

    It costs n² values, but a class's probability gets a tighter range than from a `Softmax`.
    """
    n = x.shape[-1]
    x.builder._check_room(x.slots.size * (n - 1))
    others = (np.arange(n)[:, None] + np.arange(1, n)) % n
    ratios = (x[..., others] - x[..., :, None]).apply(Fn.EXP)
    total = ratios.sum(-1) + 1.0 if n > 1 else x.builder.tensor(np.ones(x.shape))
    # Runtimes divide exp(xᵢ − max) by a sum of n such, which is at least 1. An absolute error
    # in each is then one of up to n + 4 times that in the result.
    return -total.apply(Fn.LOG, n + 4) if log else total.apply(Fn.RECIPROCAL, n + 4)


def _sum_last(x: Tensor) -> Tensor:
    """Sum the last axis, by a matrix if its slots are adjacent or else by short sums."""
    n = x.shape[-1]
    if n > WIDEST_SUM and (np.diff(x.slots) == 1).all():
        return x.linear(np.ones((1, n)))[..., 0]
    if n > SHORT_SUM:
        parts = np.array_split(np.arange(n), -(-n // WIDEST_SUM))
        return reduce(add, (x.builder.partial_sum([x[..., k] for k in part], n) for part in parts))
    total = x[..., 0]
    for start in range(1, n, WIDEST_SUM - 1):
        terms = [x[..., k] for k in range(start, min(start + WIDEST_SUM - 1, n))]
        total = x.builder.combine([(1.0, term) for term in (total, *terms)])
    return total


def _in_pairs(x: Tensor, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Reduce the last axis as a balanced tree."""
    while (n := x.shape[-1]) > 1:
        pairs = join(x[..., 0 : n - 1 : 2], x[..., 1:n:2])
        x = x.builder.concatenate([pairs, x[..., n - n % 2 :]], -1)
    return x[..., 0]
