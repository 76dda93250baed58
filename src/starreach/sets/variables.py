"""Predicate variables, which are matched by identity and never by position.

A variable is 20 bytes: the random 128-bit identity of the block that it was made in, then its index
there. So stars from different processes and files share only what they have really inherited.
"""

import os
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from starreach.base.arrays import Ints

Variables: TypeAlias = NDArray[np.bytes_]
IDENTITY = np.dtype("S20")


def fresh(count: int) -> Variables:
    """A new block of variables."""
    block = np.empty(count, [("block", "S16"), ("index", ">u4")])
    block["block"], block["index"] = os.urandom(16), np.arange(count)
    return block.view(IDENTITY)


def positions(wanted: Variables, among: Variables) -> Ints:
    """Where each wanted variable stands among the others; −1 if it is not there."""
    if among[: len(wanted)].tobytes() == wanted.tobytes():
        return np.arange(len(wanted))
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    found = order[np.minimum(np.searchsorted(among, wanted, sorter=order), len(among) - 1)]
    return np.where(among[found] == wanted, found, -1)


def merge(lists: Sequence[Variables]) -> tuple[Variables, list[Ints]]:
    """All the variables in order of appearance, and the positions there of each list."""
    merged, places = np.empty(0, IDENTITY), []
    for variables in lists:
        if variables[: len(merged)].tobytes() == merged.tobytes():
            merged, place = variables, np.arange(len(variables))
        else:
            place = positions(variables, merged)
            new = place < 0
            place[new] = len(merged) + np.arange(np.count_nonzero(new))
            merged = np.concatenate([merged, variables[new]])
        places.append(place)
    return merged, places
