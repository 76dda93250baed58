"""The compiled sweeps behind `concrete.Evaluator`: values forward, and adjoints backward."""

from starreach.base.arrays import Floats, Ints
from starreach.ir.matrices import apply_terms
from starreach.ir.packed import Kind, Packed
from starreach.jit.compiler import kernel
from starreach.relaxations.functions import TWO
from starreach.relaxations.lookup import slope, tangent, value


@kernel
def forward(
    program: Packed, ops: Ints, x: Floats, values: Floats, slopes: Floats, rows: Ints
) -> None:
    reads, q = program.reads, values.shape[1]
    for i in ops:
        op = program.ops[i]
        f = op.function
        for r in range(op.size):
            slot, at = op.first + r, op.reads + r
            if op.kind != Kind.ELEMENTWISE:
                for k in range(q):
                    start = x[reads[at], k] if op.kind == Kind.LOAD else program.slots[slot].bias
                    values[slot, k] = start
                continue
            for k in range(q):
                u, v = values[reads[at], k], values[reads[at + op.size * (f >= TWO)], k]
                if f < TWO:
                    y, a, b = value(f, u, op.p, op.q), slope(f, u, op.p, op.q), 0.0
                else:
                    y, a, b = tangent(f, u, v)
                values[slot, k], slopes[op.curves + r, 0, k], slopes[op.curves + r, 1, k] = y, a, b
        if op.kind == Kind.AFFINE:
            apply_terms(program, i, program.weights, values, rows, False)


@kernel
def backward(
    program: Packed, ops: Ints, slopes: Floats, adjoints: Floats, rows: Ints, out: Floats
) -> None:
    reads, q = program.reads, adjoints.shape[1]
    for i in ops[::-1]:
        op = program.ops[i]
        if op.kind == Kind.AFFINE:
            apply_terms(program, i, program.weights, adjoints, rows, True)
        for r in range(op.size if op.kind != Kind.AFFINE else 0):
            for side in range(op.read_count // op.size):
                x = reads[op.reads + side * op.size + r]
                for k in range(q):
                    if op.kind == Kind.LOAD:
                        out[x, k] = adjoints[op.first + r, k]
                    else:
                        adjoints[x, k] += slopes[op.curves + r, side, k] * adjoints[op.first + r, k]
