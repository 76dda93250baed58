"""Matrices that are dense, or sparse where they are large and mostly zero.

A star's generators and constraints are such matrices, so that a long box stays a diagonal.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats, Ints

#: A 2-D numpy array or a scipy.sparse.csr_array.
Matrix: TypeAlias = Any

#: Up to this many entries, dense is faster whatever the pattern.
SMALL = 2**16


def sparse() -> Any:
    """Return `scipy.sparse`, which is imported when first needed."""
    with clock.paused():
        import scipy.sparse

    return scipy.sparse


def dense(matrix: Matrix) -> Floats:
    return matrix if isinstance(matrix, np.ndarray) else np.asarray(matrix.toarray())


def stored(matrix: Matrix) -> int:
    """Return how many numbers the matrix holds."""
    return int(matrix.size)


def _suits_dense(shape: tuple[int, int], entries: int) -> bool:
    return shape[0] * shape[1] <= max(SMALL, 8 * entries)


def packed(matrix: Matrix) -> Matrix:
    """Return the result of a sparse operation, in the form that suits it."""
    if isinstance(matrix, np.ndarray) or _suits_dense(matrix.shape, matrix.size):
        return dense(matrix)
    return sparse().csr_array(matrix)


def diagonal(values: Floats, rows: Ints, height: int) -> Matrix:
    """Return the matrix whose column j holds values[j] in row rows[j], and nothing else."""
    shape, columns = (height, len(rows)), np.arange(len(rows))
    if not _suits_dense(shape, len(rows)):
        return sparse().csr_array((values, (rows, columns)), shape)
    matrix = np.zeros(shape)
    matrix[rows, columns] = values
    return matrix


def scale_rows(matrix: Matrix, factors: Floats) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return matrix * factors[:, None]
    return sparse().csr_array(matrix.multiply(factors[:, None]))


def row_sizes(matrix: Matrix) -> Floats:
    """Return Σⱼ |matrix[i, j]|, rounded to nearest."""
    if isinstance(matrix, np.ndarray) and matrix.size < 1024:  # BLAS does not pay yet.
        return np.asarray(np.add.reduce(np.abs(matrix), 1))
    return np.asarray(abs(matrix) @ np.ones(matrix.shape[1]))


def side_by_side(left: Matrix, right: Matrix) -> Matrix:
    """Return the columns of one matrix and then those of another."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return np.concatenate((left, right), axis=1)
    return packed(sparse().hstack([sparse().csr_array(side) for side in (left, right)]))


def assemble(shape: tuple[int, int], parts: Sequence[tuple[int, Ints, Matrix]]) -> Matrix:
    """Return the sum of the parts (first row, columns, block), each in its place among zeros."""
    if _suits_dense(shape, sum(block.size for _, _, block in parts)):
        matrix = np.zeros(shape)
        for top, columns, block in parts:
            run = len(columns) and (columns[1:] - columns[:-1] == 1).all()
            where = slice(columns[0], columns[-1] + 1) if run else columns
            matrix[top : top + block.shape[0], where] += dense(block)
        return matrix
    size, at = sum(map(stored, (block for _, _, block in parts))), 0
    values = np.empty(size)
    i, j = np.empty((2, size), np.int32 if max(shape) < 2**31 else np.int64)
    for top, columns, block in parts:
        entries = sparse().coo_array(block)
        own, at = slice(at, at + entries.nnz), at + entries.nnz
        values[own], i[own], j[own] = entries.data, top + entries.row, columns[entries.col]
    return sparse().csr_array((values[:at], (i[:at], j[:at])), shape)
