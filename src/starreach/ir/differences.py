"""Differential bounding: a program that runs two networks also computes how their values differ.

Bounded side by side, two runs each pay for their own relaxations, however alike they are. Here each
value of the second run is paired with its twin in the first, and their difference δ gets operations
of its own. The errors of those are in proportion to δ, so what the runs share cancels. The result
is an ordinary program, so every abstract domain and branching strategy applies to it.

The idea is that of Paulsen, Wang and Wang, "ReluDiff: Differential Verification of Deep Neural
Networks", ICSE, 2020, and for gates that of Mohammadinejad, Paulsen, Deshmukh and Wang, "DiffRNN:
Differential Verification of Recurrent Neural Networks", FORMATS, 2021. docs/differences.md derives
each rule.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats, Ints
from starreach.base.rounding import gamma
from starreach.ir.nodes import Binary, Unary
from starreach.ir.ops import Affine, Op, Program, ProgramWriter, reads
from starreach.relaxations.functions import Fn, Fn2

#: For slots (s, t): a number that the value of t less that of s is taken not to exceed.
Limits = Mapping[tuple[int, int], float]


class _Arithmetic(ProgramWriter):
    """Writes elementwise operations on arrays of slots."""

    def sum(self, *terms: tuple[float, Ints], bias: float = 0.0) -> Ints:
        ones = np.ones(len(terms[0][1]))
        return self.affine([(scale * ones, x) for scale, x in terms], bias * ones)

    def apply(self, function: Fn, x: Ints, p: float = 0.0, q: float = 0.0) -> Ints:
        return self.add(Unary(function, x, p, q))

    def times(self, x: Ints, y: Ints) -> Ints:
        return self.add(Binary(Fn2.PRODUCT, np.array([x, y])))

    def gate(self, x: Ints, y: Ints) -> Ints:
        return self.add(Binary(Fn2.GATE, np.array([x, y])))

    def unknown(self, size: int, low: float, high: float) -> Ints:
        """Write values of which nothing is known but their range."""
        radius = (high - low) / 2 + gamma(2) * max(-low, high)
        return self.affine([], np.full(size, (low + high) / 2), np.full(size, radius))

    def between(self, x: Ints, delta: Ints) -> Ints:
        """Write an unknown point between x and x + δ."""
        return self.sum((1, x), (1, self.times(self.unknown(len(x), 0, 1), delta)))

    def ramp_slope(self, x: Ints, other: Ints, kink: float = 0.0) -> Ints:
        """Write the slope of a chord of max(·, kink), which lies between those at its ends."""
        ends = [self.sum((1, end), bias=-kink) if kink else end for end in (x, other)]
        first, second = (self.apply(Fn.STEP, end) for end in ends)
        return self.apply(Fn.CLIP, self.between(first, self.sum((1, second), (-1, first))), 0, 1)

    def tanh_slope(self, x: Ints, scale: float = 1.0) -> Ints:
        """Write the derivative of scale·tanh(scale·x). At the scale ½ it is a sigmoid's."""
        tanh = self.apply(Fn.TANH, x if scale == 1 else self.sum((scale, x)))
        return self.sum((-scale * scale, self.apply(Fn.SQUARE, tanh)), bias=scale * scale)


#: Functions that have a derivative on the whole line, and how to write it.
_DERIVATIVES: dict[Fn, Callable[[_Arithmetic, Ints], Ints]] = {
    Fn.TANH: _Arithmetic.tanh_slope,
    Fn.SIGMOID: lambda w, x: w.tanh_slope(x, 0.5),
    Fn.SOFTPLUS: lambda w, x: w.apply(Fn.SIGMOID, x),
    Fn.EXP: lambda w, x: w.apply(Fn.EXP, x),
    Fn.SIN: lambda w, x: w.apply(Fn.COS, x),
    Fn.COS: lambda w, x: w.sum((-1, w.apply(Fn.SIN, x))),
}
#: Other functions, and a range that holds the slope of every chord.
_SLOPES = {
    Fn.ERF: (0.0, 1.13),
    Fn.GELU: (-0.13, 1.13),
    Fn.GELU_TANH: (-0.13, 1.13),
    Fn.SOFTSIGN: (0.0, 1.0),
    Fn.ATAN: (0.0, 1.0),
    Fn.ASINH: (0.0, 1.0),
}
_OWN_RULES = (Fn.LEAKY_RELU, Fn.CLIP, Fn.ELU, Fn.SQUARE, Fn.RECIPROCAL)
_BINARY = (Fn2.PRODUCT, Fn2.GATE, Fn2.GATE_TANH, Fn2.MAXIMUM)


def _alike(op: Op, other: Op) -> bool:
    """Tell whether two operations differ at most in their operands and weights, and have a rule."""
    if op.size != other.size:
        return False
    if isinstance(op, Affine) and isinstance(other, Affine):
        return [w.shape for w, _ in op.terms] == [w.shape for w, _ in other.terms]
    if isinstance(op, Unary) and isinstance(other, Unary):
        has_rule = op.function in (*_DERIVATIVES, *_SLOPES, *_OWN_RULES)
        return has_rule and (op.function, op.p, op.q) == (other.function, other.p, other.q)
    if isinstance(op, Binary) and isinstance(other, Binary):
        return op.function == other.function and op.function in _BINARY
    return False


def _owners(program: Program, slots: Ints) -> Ints:
    return np.asarray(np.searchsorted(program.first, slots, "right") - 1)


def twins(program: Program, first: Ints, second: Ints) -> dict[int, int]:
    """Pair the operations behind two arrays of slots, from the outputs back.

    Any pairing is sound, since the rules are identities. It only decides what cancels.

    Returns:
        For each paired operation behind `first`, the index of its twin.
    """
    pairs: dict[int, int] = {}
    waiting = [(first, second)]
    while waiting:
        clock.check()
        x, y = waiting.pop()
        own, other = _owners(program, x), _owners(program, y)
        aligned = (own != other) & (x - program.first[own] == y - program.first[other])
        for i, j in sorted(set(zip(own[aligned].tolist(), other[aligned].tolist(), strict=True))):
            if i not in pairs and _alike(program.ops[i], program.ops[j]):
                pairs[i] = j
                waiting.append((reads(program.ops[i]), reads(program.ops[j])))
    return pairs


class _DifferenceWriter(_Arithmetic):
    """Copies a program with its two runs interleaved, and adds the differences of twins."""

    def __init__(self, program: Program, slack: Floats, limits: Limits) -> None:
        super().__init__()
        self._old, self._slack_of, self._limits = program, slack, limits
        #: For each old slot: its copy, its twin, and the slot of the twin's value less its own.
        self.slot, self._twin, self._delta = np.full((3, program.first[-1]), -1)

    def _slots(self, i: int) -> Ints:
        return np.arange(*self._old.first[i : i + 2])

    def include(self, index: int) -> None:
        """Copy an operation, after any that it needs, unless that has been done."""
        old, waiting = self._old, [index]
        while waiting:
            op, own = old.ops[i := waiting[-1]], self._slots(i)
            if len(missing := (x := reads(op))[self.slot[x] < 0]):
                waiting += np.unique(_owners(old, missing))[::-1].tolist()
                continue
            waiting.pop()
            if (self.slot[own] < 0).any():
                self.source = old.sources[i]
                if isinstance(op, Affine) and old.slack is not None:
                    self.allow(old.slack[own])
                self.slot[own] = self.copy(op, self.slot)

    def delta(self, x: Ints, y: Ints) -> Ints:
        """Return slots that hold y − x, for old slots. Values that are no twins are subtracted."""
        result = np.where(self._twin[x] == y, self._delta[x], -1)
        if (same := x == y).any():
            result[same] = self.affine([], np.zeros(1))
        if len(rest := np.flatnonzero(result < 0)):
            result[rest] = self.sum((1, self.slot[y[rest]]), (-1, self.slot[x[rest]]))
        ranges: dict[tuple[float, float], list[int]] = {}
        for k in rest.tolist() if self._limits else ():
            low = -self._limits.get((y[k], x[k]), math.inf)
            high = self._limits.get((x[k], y[k]), math.inf)
            if low <= high and min(-low, high) < math.inf:
                ranges.setdefault((low, high), []).append(k)
        for (low, high), places in ranges.items():
            result[places] = self.apply(Fn.CLIP, result[places], low, high)
        return result

    def pair(self, i: int, j: int) -> None:
        """Copy two twin operations, and write the difference of their results."""
        op, other = self._old.ops[i], self._old.ops[j]
        self.include(i)
        self.include(j)
        terms, bias = [], np.zeros(op.size)
        if isinstance(op, Affine) and isinstance(other, Affine):
            bias = other.bias - op.bias
            for (weight, x), (changed, y) in zip(op.terms, other.terms, strict=True):
                terms.append((changed - weight, self.slot[x]))
                terms += [(changed, self.delta(x, y))] if (x != y).any() else []
        elif isinstance(op, Unary) and isinstance(other, Unary):
            x, y, delta = self.slot[op.x], self.slot[other.x], self.delta(op.x, other.x)
            terms = [(bias + 1, self.times(self._chord(op, x, y, delta), delta))]
        elif isinstance(op, Binary) and isinstance(other, Binary):
            terms = [(bias + 1, part) for part in self._binary(op, other)]
        # Each run may be off its formula, by the rounding of a weight or of a float32 execution.
        own, twin = self._slots(i), self._slots(j)
        slack = (self._slack_of[own] + self._slack_of[twin]) * (1 + gamma(1))
        is_whole = not (isinstance(op, Affine) or len(terms) > 1 or slack.any())
        self._delta[own] = terms[0][1] if is_whole else self.affine(terms, bias, slack)
        self._twin[own] = twin

    def _chord(self, op: Unary, x: Ints, y: Ints, delta: Ints) -> Ints:
        """Write the slope of the function's chord from x to y, which is x + δ."""
        match op.function:
            case Fn.LEAKY_RELU:
                ramp = self.ramp_slope(x, y)
                return self.sum((1, ramp), (-op.p, ramp), bias=op.p) if op.p else ramp
            case Fn.CLIP:
                ends = (1, op.p), (-1, op.q)
                ramps = [(s, self.ramp_slope(x, y, end)) for s, end in ends if math.isfinite(end)]
                slope = self.sum((0, x), *ramps, bias=float(op.p == -math.inf))
                return self.apply(Fn.CLIP, slope, 0, 1)
            case Fn.ELU:
                return self.unknown(len(x), 0, max(op.p, 1))
            case Fn.SQUARE:
                return self.sum((1, x), (1, y))
            case Fn.RECIPROCAL:
                inverses = (self.apply(Fn.RECIPROCAL, end) for end in (x, y))
                return self.sum((-1, self.times(*inverses)))
        if op.function in _SLOPES:
            return self.unknown(len(x), *_SLOPES[op.function])
        return _DERIVATIVES[op.function](self, self.between(x, delta))

    def _binary(self, op: Binary, other: Binary) -> list[Ints]:
        """Write two terms whose sum is f(x + δx, y + δy) − f(x, y)."""
        (x, y), (new_x, new_y) = self.slot[op.x], self.slot[other.x]
        dx, dy = map(self.delta, op.x, other.x)
        if op.function == Fn2.PRODUCT:
            return [self.times(new_y, dx), self.times(x, dy)]
        if op.function == Fn2.MAXIMUM:
            leads = self.sum((1, x), (-1, y)), self.sum((1, new_x), (-1, new_y))
            return [dy, self.times(self.ramp_slope(*leads), self.sum((1, dx), (-1, dy)))]
        slope = self.tanh_slope(self.between(x, dx), 0.5)
        if op.function == Fn2.GATE:
            return [self.times(self.times(slope, new_y), dx), self.gate(x, dy)]
        along_x = self.times(slope, self.apply(Fn.TANH, new_y))
        along_y = self.gate(x, self.tanh_slope(self.between(y, dy)))
        return [self.times(along_x, dx), self.times(along_y, dy)]


def with_differences(
    program: Program, first: Ints, second: Ints, slack: Floats, limits: Limits
) -> Program:
    """Give a program the further outputs `second` − `first`, after its own, flat.

    Args:
        program: Two runs side by side.
        first: Slots of one run.
        second: As many slots of the other.
        slack: For each slot, how far its value may be from its operation's formula.
        limits: Bounds on some differences. The new outputs are right only where these hold.
    """
    writer = _DifferenceWriter(program, slack, limits)
    for i in range(program.parameter_ops):
        writer.include(i)
    for i, j in sorted(twins(program, first, second).items()):
        clock.check()
        writer.pair(i, j)
    for i in range(len(program.ops)):
        writer.include(i)
    outputs = np.append(writer.slot[program.outputs], writer.delta(first, second))
    return writer.program(program.input_shape, outputs, program.fused_scale, program.parameter_ops)
