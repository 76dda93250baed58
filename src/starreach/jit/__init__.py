"""The compilation of kernels with numba. No other folder imports numba or llvmlite.

A kernel is a function under one of the decorators in `compiler`. `structs`, `tables`, `blas` and
`simd` give kernels what numba's public interface lacks. `linking`, `cache`, `sources` and `store`
keep compilation short and rare, and `notice` tells the user when it happens. Under
`NUMBA_DISABLE_JIT=1`, `interpreter` runs the same kernels as plain Python.
"""
