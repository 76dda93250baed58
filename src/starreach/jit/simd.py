"""SIMD arithmetic on tiles, which are runs of `TILE` numbers in a row of a matrix.

The compiler would leave such short loops scalar. Products and sums may be fused, which the bounds
on rounding allow.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from starreach.base.arrays import Array, Ints
from starreach.jit.interpreter import compiled_as

#: A tile has this many numbers, which in float32 fill one cache line.
TILE = 16
#: `add_panel` makes this many rows at once. Their sums fill 12 of AVX2's 16 registers.
PANEL = 6


def _tile(builder: Any, data: Any, at: Any) -> Any:
    vector = ir.VectorType(data.type.pointee, TILE)
    return builder.bitcast(builder.gep(data, [at]), vector.as_pointer())


def _accumulate(builder: Any, target: Any, a: Any, x: Any) -> None:
    """*target += a·x, for a number a and a vector x."""
    total = builder.load(target, align=1)
    x = x if x.type == total.type else builder.fpext(x, total.type)
    a = builder.insert_element(total.type(None), a, ir.IntType(32)(0))
    a = builder.shuffle_vector(a, a, ir.VectorType(ir.IntType(32), TILE)(None))
    x = builder.fmul(a, x, flags=["contract"])
    builder.store(builder.fadd(total, x, flags=["contract"]), target, align=1)


def _unpacked(context: Any, builder: Any, form: Any, arguments: Any) -> list[Any]:
    """The arguments, with each array as its address."""
    return [
        context.make_array(kind)(context, builder, x).data if isinstance(kind, types.Array) else x
        for kind, x in zip(form.args, arguments, strict=True)
    ]


def _add_tile(_: Any, out: Any, at: Any, a: Any, x: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, form: Any, arguments: Any) -> None:
        out, at, a, x, start = _unpacked(context, builder, form, arguments)
        tile = builder.load(_tile(builder, x, start), align=1)
        _accumulate(builder, _tile(builder, out, at), a, tile)

    return types.void(out, types.intp, out.dtype, x, types.intp), generate


def _add_panel(
    _: Any, out: Any, width: Any, rows: Any, weight: Any, k: Any, x: Any, length: Any, used: Any
) -> Any:
    def generate(context: Any, builder: Any, form: Any, arguments: Any) -> None:
        out, width, rows, weight, k, x, length, used = _unpacked(context, builder, form, arguments)
        count = context.make_array(form.args[-1])(context, builder, arguments[-1]).nitems
        results = [builder.load(cgutils.gep(builder, rows, n)) for n in range(PANEL)]
        targets = [_tile(builder, out, builder.mul(r, width)) for r in results]
        sums = [cgutils.alloca_once_value(builder, builder.load(t, align=1)) for t in targets]
        weights = [builder.gep(weight, [builder.mul(r, k)]) for r in results]
        with cgutils.for_range(builder, count) as loop:
            j = builder.load(builder.gep(used, [loop.index]))
            tile = builder.load(_tile(builder, x, builder.mul(j, length)), align=1)
            for total, row in zip(sums, weights, strict=True):
                _accumulate(builder, total, builder.load(builder.gep(row, [j])), tile)
        for total, target in zip(sums, targets, strict=True):
            builder.store(builder.load(total), target, align=1)

    n = types.intp
    return types.void(out, n, rows, weight, n, x, n, used), generate


@compiled_as(intrinsic(_add_tile))
def add_tile(out: Array, at: int, a: float, x: Array, start: int) -> None:
    """Add `a` times the tile of `x` at `start` to the tile of `out` at `at`."""
    out[at : at + TILE] += out.dtype.type(a) * x[start : start + TILE]


@compiled_as(intrinsic(_add_panel))
def add_panel(
    out: Array, width: int, rows: Ints, weight: Array, k: int, x: Array, length: int, used: Ints
) -> None:
    """Do out[r] += Σⱼ weight[r, j]·x[j] on the first tile of each row.

    Args:
        out: A flat matrix.
        width: The distance between the rows of `out`.
        rows: Its first `PANEL` entries are the values of r. One that repeats is done once.
        weight: A flat matrix.
        k: The distance between the rows of `weight`.
        x: A flat matrix.
        length: The distance between the rows of `x`.
        used: The values of j.
    """
    columns = used.astype(np.intp)
    tiles = x[columns[:, None] * length + np.arange(TILE)]
    for r in set(rows[:PANEL].tolist()):
        out[r * width : r * width + TILE] += weight[r * k + columns] @ tiles
