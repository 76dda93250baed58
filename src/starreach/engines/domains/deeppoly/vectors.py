"""Back-substitution through a vector operation, by the linearisation that the pass has made."""

import math
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.ir.matrices import add_row
from starreach.ir.packed import Packed
from starreach.jit.blas import add_product
from starreach.jit.compiler import allocating_kernel
from starreach.jit.structs import by_address
from starreach.relaxations.balls import LOST_ROOT
from starreach.relaxations.vectors import Linearisation, ellipsoids

LENGTH = 2


@by_address
class Linearisations(NamedTuple):
    #: From each operation's `linear` on: its gradient, any mixing, and any ellipsoids' factors.
    matrices: Floats
    #: For each slot of a VECTOR: `low`, `high`, and the length of its row of the factor, or its
    #: generator in a budget.
    strips: Floats

    @classmethod
    def blank(cls, program: Packed) -> "Linearisations":
        slots = len(program.slots) if program.gradient_size else 0
        return cls(np.empty(program.gradient_size), np.empty((slots, 3)))

    @np.errstate(all="ignore")
    def keep(self, program: Packed, i: int, linear: Linearisation) -> None:
        op, parts, lengths = program.ops[i], [linear.gradient], linear.ball_radii()
        if linear.mixing is not None:
            parts.append(linear.mixing)
        if linear.shapes is not None:
            parts.append(ellipsoids.factors(linear.shapes))
            lengths = np.abs(parts[-1]).sum(axis=2)
        numbers = np.concatenate(parts, axis=None)
        self.matrices[op["linear"] :][: len(numbers)] = numbers
        strips = np.stack([linear.low, linear.high, lengths], axis=-1)
        self.strips[op["first"] :][: op["size"]] = strips.reshape(-1, 3)


@allocating_kernel
def unpack(
    program: Packed, i: int, vectors: Linearisations
) -> tuple[int, int, Floats, Floats, Floats]:
    """Decode what `Linearisations.keep` stored for vector operation i.

    Returns:
        The number of results and of operands k in a row, and three flat arrays: the gradient [row,
        result, k], the mixing matrix [row, k] and the ellipsoids' factors [row, result, result].
        The last two have a meaning only if the operation has `columns` or `balls`.
    """
    op = program.ops[i]
    width, k = op.size // op.rows, op.read_count // (op.rows + op.columns)
    gradient = vectors.matrices[op.linear :]
    mixing = gradient[op.size * k :]
    return width, k, gradient, mixing, mixing[op.rows * k if op.columns else 0 :]


@allocating_kernel
def substitute_vector(
    program: Packed, i: int, vectors: Linearisations, forms: Floats, bounds: Floats
) -> None:
    """Add operation i's rows of the forms to its operands' rows, and its balls to the bounds."""
    op, homes, q = program.ops[i], program.homes, forms.shape[1]
    width, k, gradient, mixing, factors = unpack(program, i, vectors)
    own, x = forms.reshape(-1)[homes[op.first] * q :], program.reads[op.reads :]
    spare = np.empty((max(k * max(op.columns, 1), width), q))
    flat = spare.reshape(-1)
    for r in range(op.rows):
        row = own[r * width * q :]
        spare[:k] = 0.0
        add_product(flat, q, gradient[r * width * k :], k, row, q, k, q, width, True)
        for j in range(k):
            add_row(forms, homes[x[r * k + j]], 1.0, spare, j)
        if op.balls:
            spare[:width] = 0.0
            add_product(flat, q, factors[r * width * width :], width, row, q, width, q, width, True)
            for form in range(q):
                squares = 0.0
                for j in range(width):
                    squares += spare[j, form] ** 2
                bounds[form] -= math.sqrt(squares) + LOST_ROOT
    for form in range(q if op.budget else 0):
        peak = 0.0
        for j in range(width):
            peak = max(peak, abs(own[j * q + form]) * vectors.strips[op.first + j, LENGTH])
        bounds[form] -= peak
    if op.columns:
        spare[:] = 0.0
        add_product(flat, width * q, mixing, k, own, width * q, k, width * q, op.rows, True)
        for j in range(k):
            for c in range(width):
                add_row(forms, homes[x[(op.rows + c) * k + j]], 1.0, spare, j * width + c)
