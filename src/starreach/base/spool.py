"""Long arrays that lie in a temporary file, and are read a block at a time.

A spooled array is an ordinary numpy array on a memory map, so any code can use it. Code that goes
through `blocks` and `excerpt` also hands the pages back as it goes, and so needs the same memory
for a recording of any length. The file has no name, and goes when its array or its process does.
"""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from starreach.base.arrays import Array

#: An array of more bytes than this is spooled.
MOST_IN_MEMORY = 2**24
#: The values in one block.
BLOCK = 2**18


class _Pages(mmap.mmap):
    """A shared map of our own file. A user's private map would lose its edits with its pages."""


def spooled(parts: Iterable[Array]) -> Array:
    """Join one or more arrays of one type along their first axis, in a file if they are long."""
    first, size, rest = [], 0, iter(parts)
    for part in rest:
        first.append(part)
        if (size := size + part.nbytes) > MOST_IN_MEMORY:
            break
    else:
        return first[0] if len(first) == 1 else np.concatenate(first)
    with tempfile.TemporaryFile() as file:
        for part in chain(first, rest):
            file.write(part.tobytes())
        file.flush()
        pages = _Pages(file.fileno(), 0)
    return np.frombuffer(pages, first[0].dtype).reshape(-1, *first[0].shape[1:])


def excerpt(x: Array, start: int, stop: int) -> Array:
    """Return x[start:stop]. From a spooled array that is a copy, and no page stays in memory."""
    owner: object = x
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not (isinstance(owner, memoryview) and isinstance(owner.obj, _Pages)):
        return x[start:stop]
    part = x[start:stop].copy()
    if hasattr(mmap, "MADV_DONTNEED"):
        owner.obj.madvise(mmap.MADV_DONTNEED)
    return part


def blocks(x: Array) -> Iterator[Array]:
    """Yield consecutive parts of an array along its first axis. There is always at least one."""
    rows = max(BLOCK * len(x) // max(x.size, 1), 1) if x.ndim else 0
    if not x.ndim or len(x) <= rows:
        yield x
    else:
        yield from (excerpt(x, start, start + rows) for start in range(0, len(x), rows))


def peak(x: Array) -> float:
    """Return the largest magnitude in an array, or 0 if it is empty."""
    return float(np.max([np.abs(block).max(initial=0) for block in blocks(x)]))
