"""Checks on the arrays that users give to sets."""

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError


def numbers(values: ArrayLike, name: str, *, infinite: bool = False) -> Floats:
    """A float64 copy, so that a later change to the user's array cannot change a set."""
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of real numbers") from None
    if (np.isnan(array) if infinite else ~np.isfinite(array)).any():
        raise InputError(f"{name} has a NaN{'' if infinite else ' or infinite'} entry")
    return array


def broadcast(a: Array, b: Array, shape: tuple[int, ...] | None = None) -> tuple[Array, Array]:
    try:
        common = np.broadcast_shapes(a.shape, b.shape) if shape is None else shape
        return np.broadcast_to(a, common), np.broadcast_to(b, common)
    except ValueError:
        target = "each other" if shape is None else shape
        raise InputError(f"the shapes {a.shape} and {b.shape} do not fit {target}") from None


def rows_of(
    matrix: ArrayLike, vector: ArrayLike, columns: int, matrix_name: str, vector_name: str
) -> tuple[Floats, Floats]:
    """A matrix with this many columns, and one number for each of its rows."""
    rows, values = np.atleast_2d(numbers(matrix, matrix_name)), numbers(vector, vector_name)
    if rows.ndim != 2 or rows.shape[1] != columns:
        raise InputError(f"{matrix_name} has shape {rows.shape}, but needs {columns} columns")
    if values.size not in (1, len(rows)):
        raise InputError(f"{vector_name} has {values.size} entries, but needs {len(rows)}")
    return rows, np.broadcast_to(values.ravel(), len(rows)).copy()
