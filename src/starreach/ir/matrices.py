"""Kernels that apply a packed affine operation to many columns at once, or its transpose.

A column is a point for `concrete`, and a linear form for DeepPoly's back-substitution.
"""

from typing import Any

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.ir.packed import Packed
from starreach.jit.blas import add_product
from starreach.jit.compiler import allocating_kernel, kernel, summing_kernel


@summing_kernel
def add_row(table: Floats, target: int, a: float, source: Floats, row: int) -> None:
    """Add a·source[row] to table[target]."""
    out, x = table[target], source[row]
    for k in range(len(out)):
        out[k] += a * x[k]


@kernel
def add_rows(table: Floats, targets: Ints, source: Floats) -> None:
    """Add each row of `source` to its row of the table. A target may come more than once."""
    for row in range(len(targets)):
        add_row(table, targets[row], 1.0, source, row)


@allocating_kernel
def apply_terms(
    program: Packed, i: int, matrices: Floats, table: Floats, rows: Ints, transposed: bool
) -> None:
    """Add the terms of operation i to its own rows of the table, without its bias.

    Args:
        program: The packed program.
        i: The index of an affine operation.
        matrices: The program's weights.
        table: The values, [row, column].
        rows: The row of each slot in the table.
        transposed: Whether to go backward, adding the operation's rows to those of its operands.
    """
    first: Any = np.int64(0)  # A literal would get a build of its own.
    apply_part(program, i, first, program.ops[i].size, matrices, table, rows, transposed)


@allocating_kernel
def apply_part(
    program: Packed,
    i: int,
    start: int,
    stop: int,
    matrices: Floats,
    table: Floats,
    rows: Ints,
    transposed: bool,
) -> None:
    """Do as `apply_terms`, for the operation's results from `start` to `stop` alone."""
    op, q, flat = program.ops[i], table.shape[1], table.reshape(-1)
    size, own = stop - start, rows[op.first + start]
    for term in program.terms[op.terms : op.terms + op.term_count]:
        k = term.width
        weight = matrices[term.weights + start * max(k, 1) :]
        x = program.reads[term.reads + (0 if k else start) :]
        if k == 0:
            for r in range(size):
                target, source = (rows[x[r]], own + r) if transposed else (own + r, rows[x[r]])
                add_row(table, target, weight[r], table, source)
            continue
        adjacent = True
        for j in range(k):
            adjacent &= rows[x[j]] == rows[x[0]] + j
        spare = np.zeros((0 if adjacent else k, q))
        operands = flat[rows[x[0]] * q :] if adjacent else spare.reshape(-1)
        if transposed:
            add_product(operands, q, weight, k, flat[own * q :], q, k, q, size, True)
        for j in range(len(spare)):
            if transposed:
                add_row(table, rows[x[j]], 1.0, spare, j)
            else:
                add_row(spare, j, 1.0, table, rows[x[j]])
        if not transposed:
            add_product(flat[own * q :], q, weight, k, operands, q, size, q, k, False)
