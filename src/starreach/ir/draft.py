"""A graph while it is being rewritten: nodes can be replaced, and keep their slots."""

from dataclasses import dataclass

import numpy as np

from starreach.base.arrays import Ints
from starreach.ir.nodes import Graph, Node, live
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
        return self._owner[slots]

    def producer(self, slots: Ints) -> tuple[Entry | None, Ints]:
        """The node that writes all these slots, if one does, and their places in its output."""
        owners = self._owner[slots]
        owner = owners.flat[0]
        if owner == INPUT or (owners != owner).any():
            return None, slots
        return self.nodes[owner], slots - self.starts[owner]
