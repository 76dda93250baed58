"""The point of the relaxed program at which a substituted bound is met. It is only ever a guide."""

import math

import numpy as np

from starreach.base.arrays import Array, Bools, Floats
from starreach.engines.domains.deeppoly.substitution import Relaxation
from starreach.engines.domains.deeppoly.vectors import unpack
from starreach.ir.matrices import apply_terms
from starreach.ir.packed import Kind, Packed
from starreach.jit.compiler import allocating_kernel
from starreach.relaxations.polygon import HIGH, LOW, OVER, SLOPE, UNDER


@allocating_kernel
def _vector(program: Packed, i: int, relaxed: Relaxation, pulls: Floats, point: Floats) -> None:
    op, x = program.ops[i], program.reads[program.ops[i].reads :]
    width, k, gradient, mixing, factors = unpack(program, i, relaxed.vectors)
    push = np.zeros(width)
    for r in range(op.rows):
        first, factor, length = op.first + r * width, factors[r * width * width :], 1e-300
        for j in range(width if op.balls else 0):
            push[j] = 0.0
            for c in range(width):
                push[j] += factor[c * width + j] * pulls[first + c]
            length += push[j] ** 2
        for c in range(width):
            total = relaxed.vectors.strips[first + c, 0 if pulls[first + c] > 0 else 1]
            for j in range(k):
                total += gradient[(r * width + c) * k + j] * point[x[r * k + j]]
                total += mixing[r * k + j] * point[x[(op.rows + c) * k + j]] if op.columns else 0.0
            for j in range(width if op.balls else 0):
                total -= factor[c * width + j] * push[j] / math.sqrt(length)
            point[first + c] = total


@allocating_kernel
def _dual(program: Packed, sources: Array, pulls: Floats) -> float:
    """The dual norm of the coefficients on the inputs that are in a ball."""
    squares, peak = 1e-300, 0.0
    for op in program.ops:
        for r in range(op.size if op.kind == Kind.LOAD else 0):
            order, pull = sources[program.reads[op.reads + r]].order, abs(pulls[op.first + r])
            squares, peak = squares + pull * pull * (order == 2), max(peak, pull * (order == 1))
    return max(math.sqrt(squares), peak)


@allocating_kernel
def witness(program: Packed, relaxed: Relaxation, opaque: Bools, pulls: Floats) -> Floats:
    """A value for each slot, given the coefficient that the form had on it."""
    point, rows = np.zeros(len(pulls)), np.arange(len(pulls))
    dual = _dual(program, relaxed.sources, pulls)
    for i in range(len(opaque)):
        op = program.ops[i]
        stop = opaque[i] or op.kind == Kind.LOAD
        for r in range(op.size):
            slot = op.first + r
            v, pull = relaxed.values[slot], pulls[slot]
            if op.kind == Kind.LOAD and relaxed.sources[program.reads[op.reads + r]].order:
                source = relaxed.sources[program.reads[op.reads + r]]
                moves = source.order == 2 or abs(pull) == dual
                point[slot] = source.centre - source.own * moves * pull / dual
            elif stop:
                point[slot] = v.lower if pull > 0 else v.upper if pull < 0 else v.centre
            elif op.kind == Kind.AFFINE:
                point[slot] = program.slots[slot].bias
            elif op.kind == Kind.ELEMENTWISE:
                plane = relaxed.planes[op.curves + r, UNDER if pull > 0 else OVER]
                point[slot] = plane[LOW if pull > 0 else HIGH]
                for side in range(op.read_count // op.size):
                    x = program.reads[op.reads + side * op.size + r]
                    point[slot] += plane[SLOPE + side] * point[x]
        if not stop and op.kind == Kind.AFFINE:
            apply_terms(program, i, program.weights, point.reshape(-1, 1), rows, False)
        elif not stop and op.kind == Kind.VECTOR:
            _vector(program, i, relaxed, pulls, point)
    return point
