"""Values and gradients of a program at a batch of points, in float64. Nothing here is a proof."""

from itertools import zip_longest

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.ir.matrices import add_rows
from starreach.ir.nodes import Vector
from starreach.ir.ops import Program
from starreach.ir.packing import pack
from starreach.ir.sweeps import backward, forward
from starreach.relaxations.vectors import Primitive


class Evaluator:
    """Runs a program on `batch` flat inputs, which are the columns of a matrix.

    Compiled sweeps run the stretches between its vector operations.
    """

    def __init__(self, program: Program, batch: int) -> None:
        assert not program.is_fused, "fused operations are for bounds: lower with bands=False"
        packed = self._packed = pack(program)
        self._inputs, self._rows = int(np.prod(program.input_shape)), np.arange(len(packed.slots))
        self._values = np.empty((len(packed.slots), batch))
        self._slopes = np.empty((packed.elementwise_count, 2, batch))
        self._stretches: list[Ints] = []
        self._vectors: list[_VectorStep] = []
        start = 0
        for i, op in enumerate(program.ops):
            if isinstance(op, Vector):
                self._stretches.append(np.arange(start, i))
                self._vectors.append(_VectorStep(op, program.first[i]))
                start = i + 1
        self._stretches.append(np.arange(start, len(program.ops)))

    def outputs(self, x: Floats) -> Floats:
        x = np.ascontiguousarray(x)
        for ops, step in zip_longest(self._stretches, self._vectors):
            forward(self._packed, ops, x, self._values, self._slopes, self._rows)
            if step:
                step.forward(self._values)
        return self._values[self._packed.outputs]

    def gradients(self, weights: Floats) -> Floats:
        """The gradient of weights[:, k] @ outputs[:, k] for each k, at the last points run."""
        adjoints, out = self._values, np.zeros((self._inputs, weights.shape[1]))
        adjoints[:] = 0.0
        np.add.at(adjoints, self._packed.outputs, weights)
        for ops, step in zip_longest(self._stretches[::-1], self._vectors[::-1]):
            backward(self._packed, ops, self._slopes, adjoints, self._rows, out)
            if step:
                step.backward(adjoints)
        return out


class _VectorStep:
    """A vector operation, which keeps its operands for the way back."""

    def __init__(self, op: Vector, first: int) -> None:
        assert isinstance(op.function, Primitive)
        self._function, self._operands, self._shape = op.function, (op.left, op.right), op.shape
        self._own = slice(first, first + op.size)

    @np.errstate(all="ignore")
    def forward(self, values: Floats) -> None:
        self._x, self._y = (np.ascontiguousarray(values.T[:, slots]) for slots in self._operands)
        values[self._own] = self._function.value(self._x, self._y).reshape(len(self._x), -1).T

    @np.errstate(all="ignore")
    def backward(self, adjoints: Floats) -> None:
        own = np.ascontiguousarray(adjoints[self._own].T).reshape(-1, *self._shape)
        parts = self._function.pullback(self._x, self._y, own)
        for slots, part in zip(self._operands, parts, strict=True):
            add_rows(adjoints, slots.ravel(), part.reshape(len(part), -1).T.copy())
