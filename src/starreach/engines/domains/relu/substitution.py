"""Bounds on a ReLU network on one branch, by back-substitution with optimised α and β.

This follows β-CROWN (Wang, Zhang, Xu, Lin, Jana, Hsieh and Kolter, NeurIPS 2021), and
docs/star-methods.md has the proof. A branch is a matrix with a column for each value, and these
rows:

- LOWER and UPPER are the pre-activation bounds. For the inputs they are the box.
- ALPHA is the slope of each neuron's lower line.
- BETA is 0, except for a neuron that has been split. Its sign is then that of z, and its size is
  the split's Lagrange multiplier.
- BOUND starts with a bound on each clause, and ends with the lowest margin seen nearby.

The kernels take scratch space `work`, [WORK_ROWS, value].
"""

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.relu.network import ReluNetwork
from starreach.jit.compiler import allocating_kernel, kernel, summing_kernel

LOWER, UPPER, ALPHA, BETA, BOUND = range(5)
#: The ascent on slopes and multipliers is Adam's, with a step that decays.
FIRST_STEP, DECAY, MOMENTUM = 0.25, 0.88, 0.6
#: Rows of scratch space.
KEPT, PLANE, VALUE, MIX, ALPHAS, BETAS, MEAN, SQUARES, WORK_ROWS = range(9)


@summing_kernel
def _add_row(c: Floats, factor: float, weight: Floats, j: int, start: int, stop: int) -> None:
    for k in range(np.uint64(start), np.uint64(stop)):  # unsigned, so that it vectorises
        c[k] += factor * weight[j, k]


@summing_kernel
def dot_row(v: Floats, weight: Floats, j: int, start: int, stop: int) -> float:
    """Return weight[j, start:stop] @ v[start:stop]."""
    total = 0.0
    for k in range(np.uint64(start), np.uint64(stop)):
        total += weight[j, k] * v[k]
    return total


@kernel
def _substitute(net: ReluNetwork, branch: Floats, work: Floats, first: int, last: int) -> float:
    """Bound Σ c[j]·z[j] for first ≤ j < last from below, where c = work[PLANE] is 0 before those.

    It leaves in c each neuron's coefficient, and those of a plane under the sum, whose least value
    on the box is at least the bound.
    """
    weight, bias, error, start, stop = net.weight, net.bias, net.error, net.start, net.stop
    c, total, size = work[PLANE], 0.0, 0.0
    for j in range(last - 1, net.inputs - 1, -1):
        factor, l, u = c[j], branch[LOWER, j], branch[UPPER, j]
        if j < first:
            if u <= 0:
                factor = 0.0
            elif l < 0:
                size += abs(factor) * (u - l)
                if factor > 0:
                    factor *= work[ALPHAS, j]
                else:
                    factor *= u / (u - l)
                    total -= factor * l
            if abs(work[BETAS, j]) > TINY:
                factor -= work[BETAS, j]
        if factor != 0:
            total += factor * bias[j] - abs(factor) * error[j]
            size += abs(factor) * (abs(bias[j]) + error[j])
            _add_row(c, factor, weight, j, start[j], stop[j])
    for i in range(net.inputs):
        total += c[i] * branch[LOWER if c[i] > 0 else UPPER, i]
        size += abs(c[i]) * max(-branch[LOWER, i], branch[UPPER, i])
    bound = total - 8 * (last + 4) * UNIT * size - net.tiny
    return bound if np.isfinite(bound) else -np.inf


@kernel
def tighten(net: ReluNetwork, branch: Floats, work: Floats, influence: Floats) -> None:
    """Tighten the pre-activation bounds of the unstable neurons.

    `influence` [neuron, input] gets each input's share in the width of each, for input splitting.
    """
    lower, upper, c = branch[LOWER], branch[UPPER], work[PLANE]
    work[BETAS] = 0.0
    for j in range(net.inputs, net.clauses[0]):
        if lower[j] < 0 < upper[j]:
            influence[j] = 0.0
            likely = 1.0 if upper[j] > -lower[j] else -1.0  # the side that may settle its sign
            for sign in (likely, -likely):
                c[:j], c[j] = 0.0, sign
                bound = _substitute(net, branch, work, j, j + 1)
                if sign > 0:
                    lower[j] = max(lower[j], bound)
                else:
                    upper[j] = min(upper[j], -bound)
                for i in range(influence.shape[1]):
                    influence[j, i] += abs(c[i]) * (upper[i] - lower[i])
                if bound >= 0:
                    break
            branch[ALPHA, j] = work[ALPHAS, j] = 1.0 if upper[j] > -lower[j] else 0.0


@kernel
def _ascend(net: ReluNetwork, branch: Floats, work: Floats, turn: int) -> None:
    """Take one step of gradient ascent on α and β.

    It runs the relaxed network from the plane's lowest corner, where each z is the bound's
    gradient.
    """
    weight, start, stop, c, v = net.weight, net.start, net.stop, work[PLANE], work[VALUE]
    rate = FIRST_STEP * DECAY**turn * np.sqrt(turn + 1) / (1 - MOMENTUM ** (turn + 1))
    for i in range(net.inputs):
        v[i] = branch[LOWER if c[i] > 0 else UPPER, i]
    for j in range(net.inputs, len(v)):
        l, u, beta, neuron = branch[LOWER, j], branch[UPPER, j], work[BETAS, j], j < net.clauses[0]
        dead = neuron and u <= 0
        z = 0.0 if dead and not beta else dot_row(v, weight, j, start[j], stop[j]) + net.bias[j]
        v[j] = 0.0 if dead else z
        if neuron and (beta or l < 0 < u):
            work[MEAN, j] = MOMENTUM * work[MEAN, j] + (1 - MOMENTUM) * z
            work[SQUARES, j] += z * z
            step = rate * work[MEAN, j] / np.sqrt(work[SQUARES, j] + TINY)
            # These comparisons also keep a NaN out, as the proof needs.
            if beta:
                moved = beta - step * (abs(c[j]) + abs(beta))
                work[BETAS, j] = moved if moved * np.sign(beta) > TINY else TINY * np.sign(beta)
            elif c[j] > 0:
                v[j], moved = work[ALPHAS, j] * z, work[ALPHAS, j] + step
                work[ALPHAS, j] = min(moved, 1.0) if moved > 0 else 0.0
            else:
                v[j] = u * (z - l) / (u - l)


@kernel
def _contract_box(d: int, c: Floats, room: float, lower: Floats, upper: Floats) -> None:
    """Keep the part of the box where the plane c is within `room` of its least value."""
    for i in range(d):
        if abs(c[i]) * (upper[i] - lower[i]) > room:
            step = room / abs(c[i]) * (1 + 8 * UNIT)
            if c[i] > 0:
                upper[i] = min(upper[i], np.nextafter(lower[i] + step, np.inf))
            else:
                lower[i] = max(lower[i], np.nextafter(upper[i] - step, -np.inf))


@allocating_kernel
def bound_clause(
    net: ReluNetwork, branch: Floats, work: Floats, k: int, floor: float, steps: int
) -> float:
    """Bound clause k, and contract the box to where the clause may be under `floor`.

    It takes up to `steps` steps on α, β and the convex combination of the clause's atoms, and
    leaves the best plane in work[KEPT].
    """
    c, mix, first, last = work[PLANE], work[MIX], net.clauses[k], net.clauses[k + 1]
    singles = last - first if last - first > 1 else 0
    best, leader = -np.inf, first
    for j in range(len(c)):
        work[ALPHAS, j], work[BETAS, j] = branch[ALPHA, j], branch[BETA, j]
        work[MEAN, j] = work[SQUARES, j] = 0.0
    for turn in range(-singles, steps):  # first each atom alone, then from the best of them
        if turn <= 0:
            mix[first:last] = 0.0
            mix[last + turn if turn else leader] = 1.0
        for j in range(last):
            c[j] = mix[j] if j >= first else 0.0
        bound = _substitute(net, branch, work, first, last)
        if bound > best or turn == -singles:
            best, leader = bound, last + turn if turn < 0 else leader
            for j in range(first):
                work[KEPT, j], branch[ALPHA, j], branch[BETA, j] = (
                    c[j],
                    work[ALPHAS, j],
                    work[BETAS, j],
                )
        if bound > 0 or bound == -np.inf:
            break
        if turn >= 0:
            _ascend(net, branch, work, turn)
            # Move weight to the atom that is best at that corner, keeping the sum exactly 1.
            top = first + work[VALUE, first:last].argmax()
            for j in range(first, last):
                moved = np.floor(mix[j] * 2.0**20 / (turn + 3)) * 2.0**-20
                mix[j] -= moved
                mix[top] += moved
        _contract_box(net.inputs, c, floor - bound, branch[LOWER], branch[UPPER])
    return best
