"""A graph while lowering rewrites it, and the analysis of which of its values are needed.

In a `Draft`, a node can be replaced by a fused one that writes the same slots. The nodes that it
replaced are then dead, and `demand` finds that no output needs them.
"""

from dataclasses import dataclass

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Bools, Ints
from starreach.ir.nodes import Graph, Linear, Node, Vector, live
from starreach.ir.ops import Program

INPUT = -1


@dataclass(frozen=True, eq=False)
class Copies:
    """A step's nodes, once for each row of x, which holds the slots of that copy's inputs."""

    step: "Draft"
    x: Ints
    size: int


Entry = Node | Copies


class Draft:
    """Nodes with their first slots and sources, in an order of evaluation."""

    def __init__(self, graph: Graph) -> None:
        self.input_shape, self.input_size = graph.input_shape, graph.input_size
        self.size = graph.starts[-1]
        self.nodes: list[Entry] = []
        self.starts: list[int] = []
        self.sources: list[str] = []
        self.source = ""
        #: For the draft of a step: its programs, by their outputs.
        self.programs: dict[bytes, Program] = {}
        #: Whether it has a norm that can be fused over the reals only, as it cancels in float32.
        self.cancels = False
        self._owner = np.full(self.size, INPUT)

    def add(self, node: Entry, start: int | None = None) -> Ints:
        """Append a node that writes the slots from `start` on, or new ones."""
        if start is None:
            start, self.size = self.size, self.size + node.size
            if self.size > len(self._owner):
                self._owner = np.resize(self._owner, self.size + self.size // 4)
        self._owner[start : start + node.size] = len(self.nodes)
        self.nodes.append(node)
        self.starts.append(start)
        self.sources.append(self.source)
        return np.arange(start, start + node.size)

    def live_nodes(self, outputs: Ints) -> list[tuple[int, Node]]:
        """List the nodes that these slots need, each after its first slot. It takes no `Copies`."""
        nodes = [node for node in self.nodes if not isinstance(node, Copies)]
        steps = [(at, node.size, node.x) for at, node in zip(self.starts, nodes, strict=True)]
        return [(self.starts[i], nodes[i]) for i in live(steps, outputs)]

    def owners(self, slots: Ints) -> Ints:
        """Return the index of the node that writes each slot, or INPUT."""
        return self._owner[slots]

    def producer(self, slots: Ints) -> tuple[Entry | None, Ints]:
        """Find the one node that writes all these slots. Fusion matches its patterns with this.

        Returns:
            The node and the slots' places among its results, or None and the slots if there is no
            such node.
        """
        owners = self._owner[slots]
        owner = owners.flat[0]
        if owner == INPUT or (owners != owner).any():
            return None, slots
        return self.nodes[owner], slots - self.starts[owner]


UNREAD = -1


@dataclass(frozen=True)
class StepDemand:
    """What every copy of a step must give, and the inputs that this takes, in the step's slots."""

    outputs: Ints
    inputs: Ints


@dataclass(frozen=True)
class Demand:
    """What reads each slot of a draft."""

    #: For each slot, a label of the first matrix product that needs it, or UNREAD.
    reader: Ints
    #: For each slot, how often it is read.
    uses: Ints
    #: The needed part of each `Copies`, by its place in the draft.
    parts: dict[int, StepDemand]


def demand(draft: Draft, outputs: Ints) -> Demand:
    """Find the slots that these outputs need, by a liveness analysis from the last node back."""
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


def _part(copies: Copies, start: int, wanted: Bools) -> StepDemand:
    """Find the wanted values of a step, with the states that they need from earlier copies."""
    width = copies.step.input_size
    while True:
        outputs = width + np.flatnonzero(wanted)
        inputs = np.flatnonzero(demand(copies.step, outputs).reader[:width] != UNREAD)
        x = copies.x[:, inputs]
        carried = (x[x >= start] - start) % len(wanted)
        if wanted[carried].all():
            return StepDemand(outputs, inputs)
        wanted[carried] = True
