"""The compiled search of a ReLU network, which halves the box or cuts a neuron at each branch."""

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY
from starreach.engines.domains.relu.network import Network
from starreach.engines.domains.relu.substitution import (
    BOUND,
    KEPT,
    LOWER,
    PUSH,
    UPPER,
    VALUE,
    WORK_ROWS,
    bound_clause,
    dot_row,
    tighten,
)
from starreach.jit.compiler import allocating_kernel, kernel

#: Steps of ascent for each clause of a branch.
BOX_STEPS, NEURON_STEPS = 6, 12


@allocating_kernel
def _margin(net: Network, v: Floats, suspect: Floats) -> float:
    """The margin at the inputs v[:d], in plain float64. `suspect` keeps the lowest: (v[:d], it)."""
    weight, start, stop, clauses = net.weight, net.start, net.stop, net.clauses
    for j in range(net.inputs, len(v)):
        z = dot_row(v, weight, j, start[j], stop[j]) + net.bias[j]
        v[j] = z if j >= clauses[0] else max(z, 0.0)
    margin = np.inf
    for k in range(len(clauses) - 1):
        margin = min(margin, v[clauses[k] : clauses[k + 1]].max())
    if margin < suspect[-1]:
        for i in range(net.inputs):
            suspect[i] = v[i]
        suspect[-1] = margin
    return margin


@allocating_kernel
def probe(net: Network, points: Floats, suspect: Floats) -> None:
    v = np.empty(len(net.bias))
    for k in range(len(points)):
        for i in range(net.inputs):
            v[i] = points[k, i]
        _margin(net, v, suspect)


@kernel
def _gap(branch: Floats, j: int) -> float:
    """The height of neuron j's triangle."""
    l, u = branch[LOWER, j], branch[UPPER, j]
    return u * l / (l - u) if l < 0 < u else 0.0


@allocating_kernel
def _score_inputs(net: Network, branch: Floats, c: Floats, pull: Floats, score: Floats) -> None:
    """Share out what each neuron's relaxation costs the bound, among the inputs that widen it."""
    for i in range(net.inputs):
        score[i] += 0.01 * abs(c[i]) * (branch[UPPER, i] - branch[LOWER, i])
    for j in range(net.inputs, net.clauses[0]):
        cost = abs(c[j]) * _gap(branch, j)
        if cost > 0:
            total = pull[j].sum() + TINY
            for i in range(pull.shape[1]):
                score[i] += cost * (pull[j, i] / total)


@kernel
def _costliest_neuron(net: Network, branch: Floats, c: Floats) -> int:
    """A neuron of unknown sign, or −1. One that is bounded by its chord costs the most."""
    best, choice = 0.0, -1
    for j in range(net.inputs, net.clauses[0]):
        cost = (max(-c[j], 0.1 * c[j]) + 1e-30) * _gap(branch, j)
        if cost > best:
            best, choice = cost, j
    return choice


@allocating_kernel
def _bound_branch(
    net: Network,
    branch: Floats,
    work: Floats,
    pull: Floats,
    box: Floats,
    floor: float,
    steps: int,
    suspect: Floats,
    closed: Floats,
) -> None:
    """Bound the open clauses and shrink the box around them. `closed` bounds what is dropped.

    box[4] ends as the inputs' scores.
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
            _score_inputs(net, branch, work[KEPT], pull, score)
            for corner in (0.0, 1.0):
                for i in range(net.inputs):
                    share = 0.5 - 0.5 * corner * np.sign(work[KEPT, i])
                    v[i] = lower[i] * (1 - share) + upper[i] * share
                    hull_low[i], hull_high[i] = (
                        min(hull_low[i], lower[i]),
                        max(hull_high[i], upper[i]),
                    )
                bounds[-1] = min(bounds[-1], _margin(net, v, suspect))
        for i in range(net.inputs):
            lower[i], upper[i] = low[i], high[i]
    for i in range(net.inputs):
        lower[i], upper[i] = hull_low[i], hull_high[i]
        score[i] = (score[i] + TINY) * ((upper[i] - lower[i]) / (high[i] - low[i] + TINY))


@allocating_kernel
def explore(
    net: Network,
    stack: Floats,
    height: int,
    budget: int,
    floor: float,
    boxes: bool,
    suspect: Floats,
) -> tuple[int, Floats, int]:
    """Work on up to `budget` branches from the top of the stack, while it has room.

    Returns the new height, a bound on each clause over all that was dropped, and how many branches
    it took. It stops soon after `suspect` gains a margin that is not positive. Without `boxes` it
    cuts neurons while it can.
    """
    d, n, closed, count = net.inputs, len(net.bias), np.full(len(net.clauses) - 1, np.inf), 0
    work, pull, box = np.zeros((WORK_ROWS, n)), np.zeros((n, d if boxes else 0)), np.empty((5, d))
    for turn in range(budget):
        if height == 0 or height == len(stack) or (turn and suspect[d] <= 0):
            break
        branch, other = stack[height - 1], stack[height]
        if boxes:
            tighten(net, branch, work, pull)
        steps = BOX_STEPS if boxes else NEURON_STEPS
        _bound_branch(net, branch, work, pull, box, floor, steps, suspect, closed)
        count += 1
        least = branch[BOUND, : len(net.clauses) - 1].min()
        j, at = -1 if boxes else _costliest_neuron(net, branch, work[KEPT]), 0.0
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
            under[PUSH, j], over[PUSH, j] = -TINY, TINY
        height += 1
    return height, closed, count
