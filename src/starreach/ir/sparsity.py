"""Two cheaper forms of a matrix that is mostly zeros: a few diagonals, and small dense blocks.

Both still read every column, if only times 0, since a NaN there reaches the model's own result.
The constants are where a star pass was measured to break even.
"""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints

MAX_DIAGONALS = 32
#: A matrix product is about this many times as fast as diagonals for each entry, zeros included.
DENSE_ADVANTAGE = 32
#: What one more block costs, in entries.
BLOCK_COST = 2048


class Diagonals(NamedTuple):
    """(weight @ x)[i] = Σₖ scales[k][i] · x[columns[k, i]]."""

    scales: tuple[Floats, ...]
    columns: Ints


class Block(NamedTuple):
    """(weight @ x)[rows] = matrix @ x[columns]."""

    rows: slice
    columns: slice
    matrix: Floats


def cheaper_form(weight: Floats) -> Diagonals | list[Block] | None:
    """Return a matrix as diagonals or as blocks, or None if it is faster as it is."""
    height, width = weight.shape
    if 2 * np.count_nonzero(weight[height // 2]) > width:
        return None
    return _diagonals(weight) or _blocks(weight)


def _diagonals(weight: Floats) -> Diagonals | None:
    """Write a matrix with few entries in each row as a few gathered diagonals."""
    height, width = weight.shape
    most, nonzero = min(MAX_DIAGONALS, width // DENSE_ADVANTAGE), weight.ravel() != 0
    if not most or np.count_nonzero(nonzero) > most * height:
        return None
    rows, columns = np.divmod(np.flatnonzero(nonzero), width)
    counts = np.bincount(rows, minlength=height)
    unread = np.setdiff1d(np.arange(width), columns)
    depth = max(counts.max(), -(-(len(rows) + len(unread)) // height))
    if depth > most:
        return None
    table, scales = np.full((depth, height), -1), np.zeros((depth, height))
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    table[places, rows], scales[places, rows] = columns, weight[rows, columns]
    table.flat[np.flatnonzero(table < 0)[: len(unread)]] = unread
    # What is left reads the row's first operand again, and so needs no further value.
    return Diagonals(tuple(scales), np.where(table < 0, np.maximum(table[0], 0), table))


def _blocks(weight: Floats) -> list[Block] | None:
    """Cut a matrix into runs of rows, each with only the columns it spans, if that halves its cost.

    A run is cut in two at the best place, for as long as that saves more than a block costs.
    """
    (height, width), nonzero = weight.shape, weight != 0
    used = nonzero.any(axis=1)
    starts = np.where(used, nonzero.argmax(axis=1), width)
    ends = np.where(used, width - nonzero[:, ::-1].argmax(axis=1), 0)

    def sizes(rows: Ints) -> Ints:
        """The entries in the block of the first of these rows, of the first two, and so on."""
        widths = np.maximum.accumulate(ends[rows]) - np.minimum.accumulate(starts[rows])
        return np.asarray(np.maximum(widths, 1) * np.arange(1, len(rows) + 1))

    spans, waiting = [], [np.arange(height)]
    read = np.zeros(width, np.bool_)
    while waiting:
        rows = waiting.pop()
        upper, lower = sizes(rows), sizes(rows[::-1])[::-1]
        costs = upper[:-1] + lower[1:] + BLOCK_COST
        if len(costs) and costs.min() < upper[-1]:
            waiting += np.split(rows, [costs.argmin() + 1])[::-1]
            continue
        start = min(starts[rows].min(), width - 1)
        columns = slice(start, max(ends[rows].max(), start + 1))
        spans.append((slice(rows[0], rows[-1] + 1), columns))
        read[columns] = True
    if not read.all() or 2 * sum(weight[span].size + BLOCK_COST for span in spans) > weight.size:
        return None
    return [Block(*span, np.ascontiguousarray(weight[span])) for span in spans]
