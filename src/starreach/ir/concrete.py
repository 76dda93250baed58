"""The values and gradients of a program at a batch of points, in float64.

The attack and the plots use this. Nothing here is rounded outward, so nothing here is a proof.
"""

from itertools import zip_longest

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.ir.matrices import add_rows, apply_terms
from starreach.ir.nodes import Vector
from starreach.ir.ops import Program
from starreach.ir.packed import OpKind, Packed
from starreach.ir.packing import pack
from starreach.jit.compiler import kernel
from starreach.relaxations.functions import TWO
from starreach.relaxations.lookup import slope, tangent, value
from starreach.relaxations.vectors import Primitive


@kernel
def _forward(
    program: Packed, ops: Ints, x: Floats, values: Floats, slopes: Floats, rows: Ints
) -> None:
    """Run these operations, none of them a vector operation, on a batch of points.

    Args:
        program: The packed program.
        ops: The indices of the operations, in order.
        x: The inputs, [position, point].
        values: The results, [slot, point].
        slopes: Gets each elementwise result's derivatives, [element, operand, point].
        rows: The row of each slot in `values`.
    """
    reads, q = program.reads, values.shape[1]
    for i in ops:
        op = program.ops[i]
        f = op.function
        for r in range(op.size):
            slot, at = op.first + r, op.reads + r
            if op.kind != OpKind.ELEMENTWISE:
                for k in range(q):
                    start = x[reads[at], k] if op.kind == OpKind.LOAD else program.slots[slot].bias
                    values[slot, k] = start
                continue
            for k in range(q):
                u, v = values[reads[at], k], values[reads[at + op.size * (f >= TWO)], k]
                if f < TWO:
                    y, a, b = value(f, u, op.p, op.q), slope(f, u, op.p, op.q), 0.0
                else:
                    y, a, b = tangent(f, u, v)
                values[slot, k], slopes[op.elements + r, 0, k], slopes[op.elements + r, 1, k] = (
                    y,
                    a,
                    b,
                )
        if op.kind == OpKind.AFFINE:
            apply_terms(program, i, program.weights, values, rows, False)


@kernel
def _backward(
    program: Packed, ops: Ints, slopes: Floats, adjoints: Floats, rows: Ints, out: Floats
) -> None:
    """Propagate `adjoints` [slot, point] back through these operations, to `out` [input, point]."""
    reads, q = program.reads, adjoints.shape[1]
    for i in ops[::-1]:
        op = program.ops[i]
        if op.kind == OpKind.AFFINE:
            apply_terms(program, i, program.weights, adjoints, rows, True)
        for r in range(op.size if op.kind != OpKind.AFFINE else 0):
            for side in range(op.read_count // op.size):
                x = reads[op.reads + side * op.size + r]
                for k in range(q):
                    if op.kind == OpKind.LOAD:
                        out[x, k] = adjoints[op.first + r, k]
                    else:
                        adjoints[x, k] += (
                            slopes[op.elements + r, side, k] * adjoints[op.first + r, k]
                        )


class Evaluator:
    """Runs a program on `batch` flat inputs, and differentiates it in reverse mode.

    Compiled sweeps run the stretches between its vector operations, which numpy runs.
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
        """Return the flat outputs [output, point] for the inputs x [position, point]."""
        x = np.ascontiguousarray(x)
        for ops, step in zip_longest(self._stretches, self._vectors):
            _forward(self._packed, ops, x, self._values, self._slopes, self._rows)
            if step:
                step.forward(self._values)
        return self._values[self._packed.outputs]

    def gradients(self, weights: Floats) -> Floats:
        """Return the gradient of weights[:, k] @ outputs[:, k] at each of the last points run.

        It overwrites the stored values, so each call needs a call of `outputs` before it.
        """
        adjoints, out = self._values, np.zeros((self._inputs, weights.shape[1]))
        adjoints[:] = 0.0
        np.add.at(adjoints, self._packed.outputs, weights)
        for ops, step in zip_longest(self._stretches[::-1], self._vectors[::-1]):
            _backward(self._packed, ops, self._slopes, adjoints, self._rows, out)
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
