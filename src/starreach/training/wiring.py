"""Moves values between a graph's nodes in PyTorch.

Slots are the first axis of every tensor. Each node's output is split once, where its readers'
ranges end, so that neither a read nor its gradient costs more than its own size.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from starreach.base.arrays import Ints


class Wiring:
    """The slots, cut into segments. Writer i fills slots starts[i] to starts[i] + sizes[i]."""

    def __init__(self, starts: Sequence[int], sizes: Sequence[int], reads: Sequence[Ints]) -> None:
        ends = np.add(starts, sizes)
        bounds, edges = np.unique([*starts, *ends]), [*starts, *ends]
        for slots in map(np.unique, reads):
            changes = np.flatnonzero(np.diff(bounds.searchsorted(slots, "right")))
            for own in np.split(slots, changes + 1):
                if 2 * len(own) > own[-1] - own[0]:  # A strided read would only shred the others.
                    edges += own[0], own[-1] + 1
        self.edges = np.unique(edges)
        self.sizes: list[int] = np.diff(self.edges).tolist()
        firsts, lasts = (self.edges.searchsorted(each).tolist() for each in (starts, ends))
        self.writers = [slice(*pair) for pair in zip(firsts, lasts, strict=True)]

    def write(self, segments: dict[int, Tensor], writer: int, value: Tensor) -> None:
        own = self.writers[writer]
        parts = torch.split(value, self.sizes[own]) if own.stop - own.start > 1 else [value]
        segments.update(enumerate(parts, own.start))


class Reader:
    """Some slots, in a flat order."""

    def __init__(self, wiring: Wiring, slots: Ints, device: torch.device) -> None:
        slots = slots.ravel()
        segment = wiring.edges.searchsorted(slots, "right") - 1
        used, which = np.unique(segment, return_inverse=True)
        self._segments: list[int] = used.tolist()
        starts = np.cumsum([0, *(wiring.sizes[k] for k in self._segments)])
        places = starts[which] + slots - wiring.edges[segment]
        in_order = np.array_equal(places, np.arange(starts[-1]))
        self._places = None if in_order else torch.as_tensor(places, device=device)

    def read(self, segments: dict[int, Tensor]) -> Tensor:
        parts = [segments[k] for k in self._segments]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined if self._places is None else joined.index_select(0, self._places)
