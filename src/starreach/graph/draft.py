"""A graph while it is being rewritten: nodes can be replaced, and keep their slots."""

import numpy as np

from starreach.base.arrays import Ints
from starreach.graph.nodes import Graph, Node
from starreach.graph.ops import Energy

Step = Node | Energy
INPUT = -1


class Draft:
    """Nodes with their first slots and sources, in an order of evaluation."""

    def __init__(self, graph: Graph) -> None:
        self.input_size = graph.input_size
        self.size = self.input_size + sum(node.size for node in graph.nodes)
        self.nodes: list[Step] = []
        self.starts: list[int] = []
        self.sources: list[str] = []
        self.source = ""
        self._owner = np.full(self.size, INPUT)

    def add(self, node: Step, start: int | None = None) -> Ints:
        """Append a node that writes the slots from `start` on, or new ones."""
        if start is None:
            start, self.size = self.size, self.size + node.size
            if self.size > len(self._owner):
                self._owner = np.resize(self._owner, 2 * self.size)
        self._owner[start : start + node.size] = len(self.nodes)
        self.nodes.append(node)
        self.starts.append(start)
        self.sources.append(self.source)
        return np.arange(start, start + node.size)

    def owners(self, slots: Ints) -> Ints:
        return self._owner[slots]

    def producer(self, slots: Ints) -> tuple[Step | None, Ints]:
        """The node that writes all these slots, if one does, and their places in its output."""
        owners = self._owner[slots]
        owner = owners.flat[0]
        if owner == INPUT or (owners != owner).any():
            return None, slots
        return self.nodes[owner], slots - self.starts[owner]
