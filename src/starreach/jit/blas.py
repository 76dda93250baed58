"""BLAS's matrix product for kernels, on blocks inside flat arrays.

numba's own np.dot needs contiguous matrices and cannot accumulate. Calling through a named symbol,
not a pointer, keeps kernels cacheable.
"""

from typing import Any

import numpy as np
from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from starreach.base.arrays import Array
from starreach.jit.compiler import kernel
from starreach.jit.interpreter import compiled_as


def _external(name: str) -> types.ExternalFunction:
    address = get_cython_function_address("scipy.linalg.cython_blas", name)
    binding.add_symbol(f"starreach_{name}", address)
    return types.ExternalFunction(f"starreach_{name}", types.void(*[types.uintp] * 13))


_sgemm, _dgemm = _external("sgemm"), _external("dgemm")


def _on_the_stack(_: object, value: types.Type) -> Any:
    def generate(context: Any, builder: Any, _: object, arguments: list[Any]) -> Any:
        pointer = cgutils.alloca_once_value(builder, arguments[0])
        return builder.ptrtoint(pointer, context.get_value_type(types.uintp))

    return types.uintp(value), generate


#: The address of a copy of a number, which lasts until the calling kernel returns.
_address = intrinsic(_on_the_stack)


@kernel
def _gemm(
    c: Array, ldc: int, a: Array, lda: int, b: Array, ldb: int, m: int, n: int, k: int, flip: bool
) -> None:
    if m == 0 or n == 0 or k == 0:
        return
    # Fortran sees every matrix transposed, so it is asked for Cᵀ += Bᵀ Aᵀ.
    if max(m, n, k, lda, ldb, ldc) >= 2**31:
        raise OverflowError("a matrix is too large for BLAS")
    tb, ta = _address(np.uint8(78)), _address(np.uint8(84 if flip else 78))  # "N" and "T"
    pn, pm, pk = _address(np.int32(n)), _address(np.int32(m)), _address(np.int32(k))
    sb, sa, sc = _address(np.int32(ldb)), _address(np.int32(lda)), _address(np.int32(ldc))
    one, pa, pb, pc = _address(c.dtype.type(1)), a.ctypes.data, b.ctypes.data, c.ctypes.data
    if c.itemsize == 4:
        _sgemm(tb, ta, pn, pm, pk, one, pb, sb, pa, sa, one, pc, sc)
    else:
        _dgemm(tb, ta, pn, pm, pk, one, pb, sb, pa, sa, one, pc, sc)


@compiled_as(_gemm)
def add_product(
    c: Array, ldc: int, a: Array, lda: int, b: Array, ldb: int, m: int, n: int, k: int, flip: bool
) -> None:
    """Do C[m, n] += A[m, k] @ B[k, n], with A stored as [k, m] if `flip`.

    Each matrix starts at its flat array's first element, and its rows are `ld` elements apart.
    """

    def matrix(flat: Array, rows: int, columns: int, ld: int) -> Array:
        strides = ld * flat.itemsize, flat.itemsize
        return np.lib.stride_tricks.as_strided(flat, (rows, columns), strides)

    left = matrix(a, k, m, lda).T if flip else matrix(a, m, k, lda)
    matrix(c, m, n, ldc)[:] += left @ matrix(b, k, n, ldb)
