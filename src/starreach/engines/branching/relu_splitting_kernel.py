"""The compiled loop of `relu_splitting`, which bisects an input or splits a ReLU at each branch.

A *candidate* is an array of the inputs with the lowest margin that has been seen, and then that
margin. The rows of a branch's table and of the work space are named in `domains.relu.substitution`.
"""

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY
from starreach.engines.domains.relu.network import ReluNetwork
from starreach.engines.domains.relu.substitution import (
    BETA,
    BOUND,
    KEPT,
    LOWER,
    UPPER,
    VALUE,
    WORK_ROWS,
    bound_clause,
    dot_row,
    tighten,
)
from starreach.jit.compiler import allocating_kernel, kernel


@allocating_kernel
def _margin(net: ReluNetwork, v: Floats, candidate: Floats) -> float:
    """Run the network on the inputs at the start of v, and return the margin, unrounded."""
    weight, start, stop, clauses = net.weight, net.start, net.stop, net.clauses
    for j in range(net.inputs, len(v)):
        z = dot_row(v, weight, j, start[j], stop[j]) + net.bias[j]
        v[j] = z if j >= clauses[0] else max(z, 0.0)
    margin = np.inf
    for k in range(len(clauses) - 1):
        margin = min(margin, v[clauses[k] : clauses[k + 1]].max())
    if margin < candidate[-1]:
        for i in range(net.inputs):
            candidate[i] = v[i]
        candidate[-1] = margin
    return margin


@allocating_kernel
def try_points(net: ReluNetwork, points: Floats, candidate: Floats) -> None:
    """Update the candidate with these points, of shape [count, inputs]."""
    v = np.empty(len(net.bias))
    for k in range(len(points)):
        for i in range(net.inputs):
            v[i] = points[k, i]
        _margin(net, v, candidate)


@kernel
def _gap(branch: Floats, j: int) -> float:
    """Return the height of the triangle relaxation of neuron j."""
    l, u = branch[LOWER, j], branch[UPPER, j]
    return u * l / (l - u) if l < 0 < u else 0.0


@allocating_kernel
def _score_inputs(
    net: ReluNetwork, branch: Floats, c: Floats, influence: Floats, score: Floats
) -> None:
    """Share out what each neuron's relaxation costs the bound, among the inputs that widen it."""
    for i in range(net.inputs):
        score[i] += 0.01 * abs(c[i]) * (branch[UPPER, i] - branch[LOWER, i])
    for j in range(net.inputs, net.clauses[0]):
        cost = abs(c[j]) * _gap(branch, j)
        if cost > 0:
            total = influence[j].sum() + TINY
            for i in range(influence.shape[1]):
                score[i] += cost * (influence[j, i] / total)


@kernel
def _costliest_neuron(net: ReluNetwork, branch: Floats, c: Floats) -> int:
    """Return the unstable neuron whose relaxation costs the bound most, or −1 if there is none.

    `c` has the bound's coefficient on each neuron. A negative one means that its chord is used.
    """
    best, choice = 0.0, -1
    for j in range(net.inputs, net.clauses[0]):
        cost = (max(-c[j], 0.1 * c[j]) + 1e-30) * _gap(branch, j)
        if cost > best:
            best, choice = cost, j
    return choice


@allocating_kernel
def _bound_branch(
    net: ReluNetwork,
    branch: Floats,
    work: Floats,
    influence: Floats,
    box: Floats,
    floor: float,
    steps: int,
    candidate: Floats,
    closed: Floats,
) -> None:
    """Bound a branch's open clauses, and contract its box to where they are open.

    Args:
        net: The network.
        branch: The branch's table, which is updated.
        work: Work space.
        influence: How far each input moves each neuron, of shape [units, inputs].
        box: Work space of shape [5, inputs]. Its last row ends as the inputs' branching scores.
        floor: The part of the box whose bound is above this is dropped.
        steps: The number of steps of ascent on α and β.
        candidate: The candidate counterexample, which is updated.
        closed: A bound on each clause over all that has been dropped, which is updated.
    """
    low, high, hull_low, hull_high, score = box[0], box[1], box[2], box[3], box[4]
    lower, upper, bounds, v = branch[LOWER], branch[UPPER], branch[BOUND], work[VALUE]
    for i in range(net.inputs):
        low[i], high[i], hull_low[i], hull_high[i] = lower[i], upper[i], np.inf, -np.inf
    score[:], bounds[-1] = 0.0, np.inf
    for k in range(len(net.clauses) - 1):
        if bounds[k] <= 0:
            bounds[k] = max(bounds[k], bound_clause(net, branch, work, k, floor, steps))
            closed[k] = min(closed[k], floor)
        if bounds[k] > 0:
            closed[k] = min(closed[k], bounds[k])
        else:
            _score_inputs(net, branch, work[KEPT], influence, score)
            for corner in (0.0, 1.0):
                for i in range(net.inputs):
                    share = 0.5 - 0.5 * corner * np.sign(work[KEPT, i])
                    v[i] = lower[i] * (1 - share) + upper[i] * share
                    hull_low[i], hull_high[i] = (
                        min(hull_low[i], lower[i]),
                        max(hull_high[i], upper[i]),
                    )
                bounds[-1] = min(bounds[-1], _margin(net, v, candidate))
        for i in range(net.inputs):
            lower[i], upper[i] = low[i], high[i]
    for i in range(net.inputs):
        lower[i], upper[i] = hull_low[i], hull_high[i]
        score[i] = (score[i] + TINY) * ((upper[i] - lower[i]) / (high[i] - low[i] + TINY))


@allocating_kernel
def explore(
    net: ReluNetwork,
    stack: Floats,
    height: int,
    budget: int,
    floor: float,
    splits_inputs: bool,
    steps: int,
    candidate: Floats,
) -> tuple[int, Floats, int]:
    """Work on up to `budget` branches from the top of the stack, while it has room.

    It stops soon after the candidate's margin falls to 0. Unless `splits_inputs`, it splits ReLUs
    for as long as any is unstable. `_bound_branch` explains the other arguments.

    Returns:
        The stack's new height, a bound on each clause over all that was dropped, and the number of
        branches that were bounded.
    """
    d, n, closed, count = net.inputs, len(net.bias), np.full(len(net.clauses) - 1, np.inf), 0
    work, influence, box = (
        np.zeros((WORK_ROWS, n)),
        np.zeros((n, d if splits_inputs else 0)),
        np.empty((5, d)),
    )
    for turn in range(budget):
        if height == 0 or height == len(stack) or (turn and candidate[d] <= 0):
            break
        branch, other = stack[height - 1], stack[height]
        if splits_inputs:
            tighten(net, branch, work, influence)
        _bound_branch(net, branch, work, influence, box, floor, steps, candidate, closed)
        count += 1
        least = branch[BOUND, : len(net.clauses) - 1].min()
        j, at = -1 if splits_inputs else _costliest_neuron(net, branch, work[KEPT]), 0.0
        if j < 0:
            j = box[4].argmax()
            at = branch[LOWER, j] / 2 + branch[UPPER, j] / 2
        if least > 0 or not branch[LOWER, j] < at < branch[UPPER, j]:
            height -= 1
            for k in range(len(closed)):
                closed[k] = min(closed[k], branch[BOUND, k])
            continue
        for row in range(len(branch)):
            for column in range(n):
                other[row, column] = branch[row, column]
        # The half that the plane points to goes on top.
        under, over = (other, branch) if work[KEPT, j] > 0 else (branch, other)
        under[UPPER, j] = over[LOWER, j] = at
        if j >= d:
            under[BETA, j], over[BETA, j] = -TINY, TINY
        height += 1
    return height, closed, count
