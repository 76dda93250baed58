"""Which values of a draft its outputs need, and what reads each of them."""

from dataclasses import dataclass

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Bools, Ints
from starreach.ir.draft import Copies, Draft
from starreach.ir.nodes import Linear, Vector

UNREAD = -1


@dataclass(frozen=True)
class Part:
    """What every copy of a step must give, and the inputs that this takes, in the step's slots."""

    outputs: Ints
    inputs: Ints


@dataclass(frozen=True)
class Demand:
    #: For each slot, a label of the first matrix product that needs it, or UNREAD.
    reader: Ints
    #: For each slot, how often it is read.
    uses: Ints
    #: The needed part of each `Copies`, by its place in the draft.
    parts: dict[int, Part]


def demand(draft: Draft, outputs: Ints) -> Demand:
    reader = np.full(draft.size, UNREAD)
    reader[outputs] = draft.size
    used, parts = [outputs], {}
    for rank in reversed(range(len(draft.nodes))):
        clock.check()
        node, start = draft.nodes[rank], draft.starts[rank]
        labels = reader[start : start + node.size]
        needed = labels != UNREAD
        if not (count := np.count_nonzero(needed)):
            continue
        # The earliest reader is written last.
        if isinstance(node, Copies):
            wanted = needed.reshape(len(node.x), -1).any(axis=0)
            part = parts[rank] = _part(node, start, wanted)
            x, labels = node.x[::-1, part.inputs], start + np.arange(len(node.x))[::-1, None]
        elif isinstance(node, Linear):
            rows = np.flatnonzero(needed.reshape(len(node.x), -1).any(axis=1))[::-1]
            x, labels = node.x[rows], start + rows[:, None]
        elif isinstance(node, Vector):
            rows = np.flatnonzero(needed.reshape(node.shape).any(axis=1))
            x, labels = node.rows(rows).x, np.array(start)
        else:
            x, labels = node.x if count == node.size else node.x[..., needed], labels[needed]
        reader[x] = labels
        used.append(x)
    uses = np.bincount(np.concatenate(used, axis=None), minlength=draft.size)
    return Demand(reader, uses, parts)


def _part(copies: Copies, start: int, wanted: Bools) -> Part:
    """The wanted values of a step, with the states that they depend on in later copies."""
    width = copies.step.input_size
    while True:
        outputs = width + np.flatnonzero(wanted)
        inputs = np.flatnonzero(demand(copies.step, outputs).reader[:width] != UNREAD)
        x = copies.x[:, inputs]
        carried = (x[x >= start] - start) % len(wanted)
        if wanted[carried].all():
            return Part(outputs, inputs)
        wanted[carried] = True
