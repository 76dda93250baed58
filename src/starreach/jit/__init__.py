"""The compilation of kernels with numba, and every use of its internals."""
