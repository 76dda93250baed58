"""BLAS's matrix product for kernels, on blocks inside flat arrays.

numba's own np.dot needs contiguous matrices and cannot accumulate. Calling through a named symbol,
not a pointer, keeps kernels cacheable.
"""

import numpy as np
from llvmlite import binding
from numba import types
from numba.extending import get_cython_function_address

from starreach.base.arrays import Array
from starreach.base.jit import kernel


def _external(name: str) -> types.ExternalFunction:
    address = get_cython_function_address("scipy.linalg.cython_blas", name)
    binding.add_symbol(f"starreach_{name}", address)
    return types.ExternalFunction(f"starreach_{name}", types.void(*[types.uintp] * 13))


_sgemm, _dgemm = _external("sgemm"), _external("dgemm")


@kernel
def add_product(
    c: Array, ldc: int, a: Array, lda: int, b: Array, ldb: int, m: int, n: int, k: int, flip: bool
) -> None:
    """C[m, n] += A[m, k] @ B[k, n], or with A stored as [k, m] if `flip`.

    Each matrix starts at its flat array's first element, with rows `ld` elements apart.
    """
    if m == 0 or n == 0 or k == 0:
        return
    # Fortran sees every matrix transposed, so it is asked for Cᵀ += Bᵀ Aᵀ.
    sizes = np.empty(8, np.int32)
    sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5] = n, m, k, ldb, lda, ldc
    sizes[6], sizes[7] = 0x4E4E4E4E, 0x54545454 if flip else 0x4E4E4E4E  # "N" and "T"
    one = np.ones(1, c.dtype)
    s, w, step = sizes.ctypes.data, one.ctypes.data, np.uintp(4)
    s1, s2 = s + step, s + step + step
    s3, s4, s5 = s2 + step, s2 + step + step, s2 + step + step + step
    s6, s7 = s5 + step, s5 + step + step
    pa, pb, pc = a.ctypes.data, b.ctypes.data, c.ctypes.data
    if c.itemsize == 4:
        _sgemm(s6, s7, s, s1, s2, w, pb, s3, pa, s4, w, pc, s5)
    else:
        _dgemm(s6, s7, s, s1, s2, w, pb, s3, pa, s4, w, pc, s5)
    # numba frees an array after its last use, and an address is not one.
    if sizes[0] != n or one[0] != 1:
        raise OverflowError("a matrix is too large for BLAS")
