"""Splitting the input box of a ReLU network, with back-substitution for every bound.

A *branch* is one row of numbers: the lower and upper bound of every z (for the inputs, the box), a
bound on each clause, then the lowest margin seen nearby. docs/stars.md derives the rounding.
"""

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.jit import kernel, summing_kernel
from starreach.base.rounding import UNIT
from starreach.engines.exact.network import Network

#: Steps of ascent on the lower slopes, and on the weights of a clause's atoms.
ASCENT_STEPS = 6


@summing_kernel
def _add_row(c: Floats, factor: float, weight: Floats, j: int, start: int, stop: int) -> None:
    for k in range(np.uint64(start), np.uint64(stop)):  # unsigned, so that it vectorises
        c[k] += factor * weight[j, k]


@summing_kernel
def _dot_row(v: Floats, weight: Floats, j: int, start: int, stop: int) -> float:
    total = 0.0
    for k in range(np.uint64(start), np.uint64(stop)):
        total += weight[j, k] * v[k]
    return total


@kernel
def _substitute(
    net: Network, c: Floats, first: int, last: int, lower: Floats, upper: Floats, slopes: Floats
) -> float:
    """A lower bound on Σ c[j]·z[j] for first ≤ j < last, over the box. Lower c must start at 0.

    It leaves in c each neuron's coefficient, and those of a plane under the sum, whose least
    value on the box is at least the bound.
    """
    weight, bias, error, start, stop = net.weight, net.bias, net.error, net.start, net.stop
    total = size = 0.0
    for j in range(last - 1, net.inputs - 1, -1):
        factor, l, u = c[j], lower[j], upper[j]
        if factor == 0 or (u <= 0 and j < first):
            continue
        if l < 0 and j < first:
            size += abs(factor) * (u - l)
            if factor > 0:
                factor *= slopes[j]
            else:
                factor *= u / (u - l)
                total -= factor * l
        if factor != 0:
            total += factor * bias[j] - abs(factor) * error[j]
            size += abs(factor) * (abs(bias[j]) + error[j])
            _add_row(c, factor, weight, j, start[j], stop[j])
    for i in range(net.inputs):
        total += c[i] * (lower[i] if c[i] > 0 else upper[i])
        size += abs(c[i]) * max(-lower[i], upper[i])
    bound = total - 8 * (last + 4) * UNIT * size - net.tiny
    return bound if np.isfinite(bound) else -np.inf


@kernel
def _tighten(
    net: Network, lower: Floats, upper: Floats, slopes: Floats, c: Floats, pull: Floats
) -> None:
    """New bounds for the neurons of unknown sign, and in `pull` each input's share of them."""
    d = net.inputs
    for j in range(d, net.clauses[0]):
        if lower[j] < 0 < upper[j]:
            pull[j] = 0.0
            likely = 1.0 if upper[j] > -lower[j] else -1.0  # the side that may settle its sign
            for sign in (likely, -likely):
                c[:j], c[j] = 0.0, sign
                bound = _substitute(net, c, j, j + 1, lower, upper, slopes)
                if sign > 0:
                    lower[j] = max(lower[j], bound)
                else:
                    upper[j] = min(upper[j], -bound)
                for i in range(d):
                    pull[j, i] += abs(c[i]) * (upper[i] - lower[i])
                if bound >= 0:
                    break
            slopes[j] = 1.0 if upper[j] > -lower[j] else 0.0


@kernel
def _margin(net: Network, v: Floats, suspect: Floats) -> float:
    """The margin at the inputs v[:d], in plain float64. `suspect` keeps the lowest: (v[:d], it)."""
    weight, start, stop, clauses = net.weight, net.start, net.stop, net.clauses
    for j in range(net.inputs, len(v)):
        z = _dot_row(v, weight, j, start[j], stop[j]) + net.bias[j]
        v[j] = z if j >= clauses[0] else max(z, 0.0)
    margin = np.inf
    for k in range(len(clauses) - 1):
        margin = min(margin, v[clauses[k] : clauses[k + 1]].max())
    if margin < suspect[-1]:
        for i in range(net.inputs):
            suspect[i] = v[i]
        suspect[-1] = margin
    return margin


@kernel
def probe(net: Network, points: Floats, suspect: Floats) -> None:
    v = np.empty(len(net.bias))
    for k in range(len(points)):
        for i in range(net.inputs):
            v[i] = points[k, i]
        _margin(net, v, suspect)


@kernel
def _ascend(
    net: Network, c: Floats, lower: Floats, upper: Floats, slopes: Floats, v: Floats, step: float
) -> None:
    """Run the relaxed network from the plane's lowest corner, and move the slopes uphill."""
    weight, start, stop = net.weight, net.start, net.stop
    for i in range(net.inputs):
        v[i] = lower[i] if c[i] > 0 else upper[i]
    for j in range(net.inputs, len(v)):
        l, u, neuron = lower[j], upper[j], j < net.clauses[0]
        z = 0.0 if neuron and u <= 0 else _dot_row(v, weight, j, start[j], stop[j]) + net.bias[j]
        v[j] = z
        if neuron and l < 0 < u:
            v[j] = slopes[j] * z if c[j] > 0 else u * (z - l) / (u - l)
            if c[j] > 0:
                slopes[j] = min(slopes[j] + step, 1.0) if z > 0 else max(slopes[j] - step, 0.0)


@kernel
def _shrink(d: int, c: Floats, room: float, lower: Floats, upper: Floats) -> None:
    """Keep the part of the box where the plane c is within `room` of its least value."""
    for i in range(d):
        reach = room / abs(c[i]) * (1 + 8 * UNIT)
        if c[i] > 0:
            upper[i] = min(upper[i], np.nextafter(lower[i] + reach, np.inf))
        elif c[i] < 0:
            lower[i] = max(lower[i], np.nextafter(upper[i] - reach, -np.inf))


@kernel
def _bound_clause(
    net: Network, k: int, lower: Floats, upper: Floats, floor: float, work: Floats
) -> float:
    """Shrink the box to where clause k may be under `floor`, and bound the clause there.

    Any mean of its atoms is under the best one. work[0] ends as the best mean's coefficients.
    """
    kept, c, slopes, v, mix = work[0], work[1], work[2], work[3], work[4]
    first, last = net.clauses[k], net.clauses[k + 1]
    singles = last - first if last - first > 1 else 0
    best, leader = -np.inf, first
    for j in range(net.inputs, net.clauses[0]):
        slopes[j] = 1.0 if upper[j] > -lower[j] else 0.0
    for turn in range(singles + ASCENT_STEPS):
        if turn <= singles:
            mix[first:last] = 0.0
            mix[first + turn if turn < singles else leader] = 1.0
        c[:first] = 0.0
        for j in range(first, last):
            c[j] = mix[j]
        bound = _substitute(net, c, first, last, lower, upper, slopes)
        if bound > best or turn == 0:
            best, leader = bound, first + turn if turn < singles else leader
            for j in range(first):
                kept[j] = c[j]
        if bound > 0 or bound == -np.inf:
            break
        if turn >= singles - 1:
            _ascend(net, c, lower, upper, slopes, v, 0.5 * 0.7 ** max(turn - singles, 0))
        if turn >= singles:
            # Move weight to the atom that is best at that corner, keeping the sum exactly 1.
            top = first + v[first:last].argmax()
            for j in range(first, last):
                moved = np.floor(mix[j] * 2.0**20 / (turn - singles + 3)) * 2.0**-20
                mix[j] -= moved
                mix[top] += moved
        _shrink(net.inputs, c, floor - bound, lower, upper)
    return best


@kernel
def explore(
    net: Network, stack: Floats, height: int, budget: int, floor: float, suspect: Floats
) -> tuple[int, float]:
    """Work on up to `budget` branches from the top of the stack, which needs a spare row.

    Returns the new height, and a bound on the margin over all that was dropped. It stops soon after
    `suspect` gains a margin that is not positive.
    """
    d, n, count = net.inputs, len(net.bias), len(net.clauses) - 1
    work, pull, box = np.zeros((5, n)), np.zeros((n, d)), np.empty((5, d))
    low, high, hull_low, hull_high, score = box[0], box[1], box[2], box[3], box[4]
    settled = np.inf
    for turn in range(budget):
        if height == 0 or height == len(stack) or (turn and suspect[d] <= 0):
            break
        branch = stack[height - 1]
        lower, upper, bounds, v = branch[:n], branch[n : 2 * n], branch[2 * n : -1], work[3]
        _tighten(net, lower, upper, work[2], work[1], pull)
        for i in range(d):
            low[i], high[i], hull_low[i], hull_high[i] = lower[i], upper[i], np.inf, -np.inf
        score[:], branch[-1] = 0.0, np.inf
        for k in range(count):
            if bounds[k] > 0:
                continue
            bounds[k] = max(bounds[k], _bound_clause(net, k, lower, upper, floor, work))
            settled = min(settled, floor, bounds[k] if bounds[k] > 0 else np.inf)
            if bounds[k] <= 0:
                _score(net, work[0], lower, upper, pull, score)
                for corner in (0.0, 1.0):
                    for i in range(d):
                        share = 0.5 - 0.5 * corner * np.sign(work[0, i])
                        v[i] = lower[i] * (1 - share) + upper[i] * share
                    branch[-1] = min(branch[-1], _margin(net, v, suspect))
            for i in range(d):
                if bounds[k] <= 0:
                    hull_low[i], hull_high[i] = (
                        min(hull_low[i], lower[i]),
                        max(hull_high[i], upper[i]),
                    )
                lower[i], upper[i] = low[i], high[i]
        if bounds.min() > 0:
            height -= 1
            continue
        for i in range(d):
            lower[i], upper[i] = hull_low[i], hull_high[i]
            score[i] = (score[i] + 1e-300) * (upper[i] - lower[i]) / (high[i] - low[i] + 1e-300)
        axis = score.argmax()
        middle = lower[axis] / 2 + upper[axis] / 2
        if not lower[axis] < middle < upper[axis]:
            height, settled = height - 1, min(settled, bounds.min())
            continue
        for j in range(len(branch)):
            stack[height, j] = branch[j]
        # The half that the plane points to goes first.
        near = work[0, axis] > 0
        stack[height, n + axis if near else axis] = middle
        branch[axis if near else n + axis] = middle
        height += 1
    return height, settled


@kernel
def _score(
    net: Network, c: Floats, lower: Floats, upper: Floats, pull: Floats, score: Floats
) -> None:
    """Share out what each neuron's relaxation costs the bound, among the inputs that widen it."""
    d = net.inputs
    for i in range(d):
        score[i] += 0.01 * abs(c[i]) * (upper[i] - lower[i])
    for j in range(d, net.clauses[0]):
        if lower[j] < 0 < upper[j]:
            cost = abs(c[j]) * upper[j] * lower[j] / (lower[j] - upper[j])
            total = pull[j].sum() + 1e-300
            for i in range(d):
                score[i] += cost * (pull[j, i] / total)
