"""A bounded store of graphs: every audio clip has a length, and so a graph, of its own."""

from collections.abc import Hashable

from starreach.graph.nodes import Graph

KEPT_GRAPHS = 64
#: Operand indices and outputs, in all the graphs together.
KEPT_VALUES = 4_000_000


class RecentGraphs:
    """Forgets the graphs used longest ago, but never the last one."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Graph, int]] = {}

    def get(self, key: Hashable) -> Graph | None:
        entry = self._entries.pop(key, None)
        if entry is None:
            return None
        self._entries[key] = entry
        return entry[0]

    def put(self, key: Hashable, graph: Graph) -> None:
        self._entries[key] = graph, sum(node.x.size + node.size for node in graph.nodes)
        total = 0
        for kept, (old, (_, size)) in enumerate(reversed(list(self._entries.items()))):
            total += size
            if kept and (kept >= KEPT_GRAPHS or total > KEPT_VALUES):
                self._entries.pop(old, None)
