"""The search for a counterexample in a set on which no single graph computes the model.

A model whose control flow depends on its input has another graph in each part of such a set, so no
proof is possible. It can still be refuted, by replaying points and by attacking their own graphs.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.ir.nodes import Graph
from starreach.perturbations.inputs import InputSet

Found = TypeVar("Found")

#: This many points are replayed, for at most this share of the time.
REPLAYS, REPLAY_SHARE = 256, 0.25
#: The graphs of this many of the first points are attacked.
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
    """Replay points of the set, and then attack the graphs of a few of them.

    Args:
        inputs: The set.
        dtype: The type of the points.
        seconds: The time for all of it.
        replay: Runs the deployed model at a point, which comes with its parameters.
        graph_at: Traces the model at a point.
        attack: Attacks a graph for the given seconds. The graph is wrong elsewhere in the set, so
            this must report only what it has replayed.

    Returns:
        The first thing that `replay` or `attack` found, if any.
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
