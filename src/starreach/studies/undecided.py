"""The attack on a set for which no one graph computes the model, so that no proof is possible."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.ir.nodes import Graph
from starreach.perturbations.inputs import InputSet

Found = TypeVar("Found")

#: Points that are replayed, for at most this share of the time.
REPLAYS, REPLAY_SHARE = 256, 0.25
#: The first points whose own graphs are attacked.
TRACED = 4


def find_counterexample(
    inputs: InputSet,
    dtype: type[np.floating],
    seconds: float,
    *,
    replay: Callable[[Array, Floats], Found | None],
    graph_at: Callable[[Array], Graph],
    attack: Callable[[Graph, float], Found | None],
) -> Found | None:
    """Replay points of the set, given with their parameters, and then attack some of their graphs.

    Such a graph is wrong elsewhere in the set, so `attack` must report only what it has replayed.
    """
    deadline = Deadline(seconds)
    starts: list[Array] = []
    replays = deadline.share(REPLAY_SHARE)
    for x, theta in _points(inputs, dtype):
        if (found := replay(x, theta)) is not None:
            return found
        if len(starts) < TRACED:
            starts.append(x)
        if replays.passed:
            break
    graphs = list(dict.fromkeys(map(graph_at, starts)))
    for k, graph in enumerate(graphs):
        if (left := deadline.left) and (found := attack(graph, left / (len(graphs) - k))):
            return found
    return None


def _points(inputs: InputSet, dtype: type[np.floating]) -> Iterator[tuple[Array, Floats]]:
    """The centre, the two extreme corners, and then random corners and inner points in turn."""
    random = np.random.default_rng(0)
    for k in range(REPLAYS):
        ends = []
        for box in (inputs.parameters, inputs.offset):
            share = (0.5, 0.0, 1.0)[k] if k < 3 else random.random(box.lower.shape)
            share = np.round(share) if k % 2 else share
            ends.append(box.lower * (1 - share) + box.upper * share)
        theta = inputs.allowed(ends[0])
        if theta is not None and (x := inputs.point(theta, ends[1], dtype)) is not None:
            yield x, theta
