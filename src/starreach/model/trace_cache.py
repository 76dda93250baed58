"""Keeps a model's stored graphs from outliving the weights that they were traced from.

The mathematics of our own layers depends on their public attributes alone, so those are compared
before a stored graph is used. A user's `build` may read anything, such as a closure or a global,
so it is traced again.
"""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from numbers import Number
from types import EllipsisType
from typing import Any, Self

import numpy as np
from cachetools import LRUCache

from starreach.ir.nodes import Graph

#: Every audio clip has a length, and so a graph, of its own, so a model keeps only the latest.
KEPT_GRAPHS = 64
#: Operand indices and outputs, in all those graphs together.
KEPT_VALUES = 4_000_000
_IMMUTABLE = str | bytes | Number | type | np.dtype | np.generic | EllipsisType | None
_run: ContextVar[object | None] = ContextVar("run", default=None)


@contextmanager
def unchanging(run: object) -> Iterator[None]:
    """Promise that no model is edited during a run, so that each is compared only once in it."""
    token = _run.set(run)
    try:
        yield
    finally:
        _run.reset(token)


def is_ours(value: object) -> bool:
    return type(value).__module__.startswith("starreach.")


def public(value: object) -> dict[str, object]:
    return {name: part for name, part in vars(value).items() if not name.startswith("_")}


class _ArrayState:
    """An array's identity and content. Graphs share its memory, so an equal copy is a change."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._content = array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _ArrayState):
            return False
        return self._array is other._array and self._content == other._content


def snapshot(model: object) -> list[object] | None:
    """List all that a model's graph depends on, or return None if it holds a user's code."""
    parts: list[object] = []
    waiting, seen = [model], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, _IMMUTABLE):
            parts.append(value)
        elif isinstance(value, np.ndarray):
            parts.append(_ArrayState(value))
        elif isinstance(value, list | tuple | Mapping):
            parts.append(len(value))
            waiting += value.items() if isinstance(value, Mapping) else value
        elif is_ours(value) and hasattr(value, "__dict__"):
            parts.append((type(value), id(value)))
            if id(value) not in seen:
                seen.add(id(value))
                waiting.append(public(value))
        else:
            return None
    return parts


def _cached_size(graph: Graph) -> int:
    """Size a graph for the cache. None counts as more than all of it, so the last is kept."""
    values = sum(node.x.size + node.size for node in graph.nodes)
    return min(max(values, KEPT_VALUES // KEPT_GRAPHS), KEPT_VALUES)


class Traces:
    """What a model keeps of its tracing, emptied whenever the model may have changed."""

    def __init__(self) -> None:
        self._snapshot: list[object] | None = None
        self._run: object | None = None
        self._empty()

    def _empty(self) -> None:
        self.graphs: LRUCache[Hashable, Graph] = LRUCache(KEPT_VALUES, getsizeof=_cached_size)
        #: Anything else that follows from the weights, such as a stream's step.
        self.facts: dict[Hashable, Any] = {}

    def of(self, model: object) -> Self:
        """Return this cache, emptied first if the model has changed since it was filled."""
        if (run := _run.get()) is None or run is not self._run:
            now = snapshot(model)
            if now is None or now != self._snapshot:
                self._empty()
            self._snapshot, self._run = now, run
        return self


def graph_digest(graph: Graph) -> str:
    """Hash a graph's operations and weights with SHA-256."""
    # Steps share their weights, which are hashed once.
    known: dict[int, bytes] = {}

    def digest(value: object) -> bytes:
        if isinstance(value, np.ndarray):
            if id(value) not in known:
                known[id(value)] = hashlib.sha256(b"%a" % [value.shape] + value.tobytes()).digest()
            return known[id(value)]
        if is_dataclass(value):
            value = (type(value).__name__, *(getattr(value, f.name) for f in fields(value)))
        parts = map(digest, value) if isinstance(value, tuple) else [repr(value).encode()]
        return hashlib.sha256(b"".join(parts)).digest()

    return digest((graph.input_shape, graph.nodes, graph.output, graph.logits)).hex()
