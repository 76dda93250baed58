"""A matrix with few entries in each row, as a few diagonals that each gather their operands."""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints

MAX_DIAGONALS = 8
#: A matrix product is about this many times as fast for each entry, zeros included.
DENSE_ADVANTAGE = 16


class Diagonals(NamedTuple):
    """(weight @ x)[i] = Σₖ scales[k][i] · x[columns[k, i]]."""

    scales: tuple[Floats, ...]
    columns: Ints


def diagonals(weight: Floats) -> Diagonals | None:
    """None for a matrix that is faster as it is.

    Every column is still read, if only times 0: a NaN there would reach the model's own result.
    """
    height, width = weight.shape
    most = min(MAX_DIAGONALS, width // DENSE_ADVANTAGE)
    if not most or np.count_nonzero(weight[height // 2]) > most:
        return None
    entries = np.flatnonzero(weight.ravel() != 0)
    if len(entries) > most * height:
        return None
    rows, columns = np.divmod(entries, width)
    counts = np.bincount(rows, minlength=height)
    unread = np.setdiff1d(np.arange(width), columns)
    depth = max(counts.max(), -(-(len(entries) + len(unread)) // height))
    if depth > most:
        return None
    table, scales = np.full((depth, height), -1), np.zeros((depth, height))
    places = np.arange(len(entries)) - (np.cumsum(counts) - counts)[rows]
    table[places, rows], scales[places, rows] = columns, weight[rows, columns]
    table.flat[np.flatnonzero(table < 0)[: len(unread)]] = unread
    # What is left reads the row's first operand again, and so needs no further value.
    return Diagonals(tuple(scales), np.where(table < 0, np.maximum(table[0], 0), table))
