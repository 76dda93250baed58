"""Puts a set of inputs in front of a program, so that the engines see only its parameters.

The set's small graph gives coefficients, scaled to α ∈ [−1, 1]ᵐ. All that the model then computes
linearly from its input, such as a spectrum, is a fixed c + G·α. One pass works that out for the
sample, and every branch starts from there. docs/parameters.md has the derivation.
"""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.base.errors import UnsupportedError
from starreach.base.rounding import TINY, down, gamma, up
from starreach.engines.amplitudes import Amplitudes, amplitudes
from starreach.engines.domains.zonotope.passes import LIMITS, Pass
from starreach.engines.domains.zonotope.state import SOURCE
from starreach.engines.forward import star_ranges
from starreach.engines.problem import MAX_GUARDED
from starreach.ir.lowering import lower
from starreach.ir.nodes import Unary
from starreach.ir.ops import Affine, Energy, Load, Op, Program, reads
from starreach.perturbations.inputs import InputSet
from starreach.properties.linear import Property
from starreach.relaxations.functions import Fn
from starreach.relaxations.norms import Norm, length
from starreach.sets.ball import Ball
from starreach.sets.box import Box
from starreach.solvers.matrices import dense

#: With more coefficients than this, working ahead would cost more than it saves.
MAX_COEFFICIENTS = 32
#: Box noise whose norm is under this share of a ball's radius is added to that radius.
ABSORBED = 1e-3


class Parameterisation(NamedTuple):
    """A program whose inputs are a set's parameters θ and then any noise, δ − `centre`.

    With both box noise and a ball, that is the sum of two runs of inputs.
    """

    program: Program
    box: Box
    #: How many of the inputs are θ.
    parameters: int = 0
    centre: Floats | float = 0.0
    #: Atoms that hold where θ breaks a constraint. They read outputs that follow the model's.
    guards: Property | None = None
    #: What the last inputs lie in, as in a `Problem`.
    ball: Ball | None = None
    runs: int = 1

    def split(self, point: Floats) -> tuple[Floats, Floats]:
        """θ and δ."""
        noise = point[self.parameters :].reshape(self.runs, -1).sum(axis=0)
        noise = noise if len(noise) else np.zeros(1)
        return point[: self.parameters], np.asarray(self.centre + noise)


class _Writer:
    """A program that is being put together."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.sources: list[str] = []
        self.source = "the set of inputs"
        self._first = [0]
        self._slack: list[tuple[int, Floats]] = []

    def add(self, op: Op) -> Ints:
        self.ops.append(op)
        self.sources.append(self.source)
        self._first.append(self._first[-1] + op.size)
        return np.arange(*self._first[-2:])

    def allow(self, slack: Floats) -> None:
        """The next operation's values may be this far from its formula."""
        self._slack.append((self._first[-1], slack))

    def affine(
        self, terms: list[tuple[Floats, Ints]], bias: Floats, slack: Floats | None = None
    ) -> Ints:
        if slack is not None:
            self.allow(slack)
        used = tuple((np.ascontiguousarray(weight), x) for weight, x in terms if weight.any())
        return self.add(Affine(used, bias, np.abs(bias)))

    def copy(self, op: Op, slot: Ints) -> Ints:
        """Another program's operation, whose operands are now at slot[x]."""
        if isinstance(op, Affine):
            return self.add(replace(op, terms=tuple((w, slot[x]) for w, x in op.terms)))
        return self.add(op if isinstance(op, Load) else replace(op, x=slot[op.x]))

    def program(self, inputs: int, outputs: Ints, front: int = 0) -> Program:
        slack = np.zeros(self._first[-1])
        for start, values in self._slack:
            slack[start : start + len(values)] = values
        first = np.array(self._first)
        return Program(
            (inputs,), tuple(self.ops), tuple(self.sources), first, outputs, front, slack
        )


class _Prefix(NamedTuple):
    """The operations of a program that are worked out ahead. It is the same for every sample."""

    ahead: Bools
    #: Frames whose band energies are written as sums of a few squares.
    frames: Bools
    #: For each slot, whether the rest of the program reads it.
    wanted: Bools
    #: Those operations as a program, whose outputs are what the rest and the frames read.
    program: Program
    #: For each slot, its place among these outputs.
    place: Ints


_prefixes: WeakKeyDictionary[Program, dict[tuple[bool, bool], _Prefix]] = WeakKeyDictionary()


def _prefix(program: Program, maps: bool, energies: bool) -> _Prefix:
    """The loads and constants, and with `maps` all that follows from them linearly."""
    if (known := _prefixes.setdefault(program, {}).get((maps, energies))) is not None:
        return known
    size, first = program.first[-1], program.first
    ahead, frames = np.zeros((2, len(program.ops)), np.bool_)
    linear, wanted, framed = np.zeros((3, size), np.bool_)
    writer, slot = _Writer(), np.zeros(size, np.int64)
    for i, op in enumerate(program.ops):
        x = reads(op)
        follows = bool(linear[x].all())
        if isinstance(op, Load) or (isinstance(op, Affine) and follows and (maps or not len(x))):
            ahead[i] = linear[first[i] : first[i + 1]] = True
            slot[first[i] : first[i + 1]] = writer.copy(op, slot)
        else:
            frames[i] = isinstance(op, Energy) and follows and energies
            (framed if frames[i] else wanted)[x] = True
    wanted[program.outputs] = True
    kept = linear & (wanted | framed)
    part = writer.program(int(np.prod(program.input_shape)), slot[kept])
    known = _prefixes[program][maps, energies] = _Prefix(
        ahead, frames, wanted, part, np.cumsum(kept) - 1
    )
    return known


def _coefficients(writer: _Writer, inputs: InputSet) -> tuple[Ints, Ints, Floats, Floats]:
    """The slots of θ and of α, and the middle and radius of each coefficient."""
    box = inputs.parameters
    theta = values = writer.add(Load(np.arange(box.lower.size)))
    low, high = box.lower, box.upper
    if inputs.front is not None:
        front = lower(inputs.front, logits=False, bands=False)
        slot, outputs = np.zeros(front.first[-1], np.int64), front.outputs.ravel()
        for op, start in zip(front.ops, front.first, strict=False):
            result = theta[op.positions] if isinstance(op, Load) else writer.copy(op, slot)
            slot[start : start + op.size] = result
        ranges = star_ranges(front, box, variables=False)
        values, low, high = slot[outputs], ranges.lower[outputs], ranges.upper[outputs]
    middle = low / 2 + high / 2
    reach = np.maximum(up(np.maximum(high - middle, middle - low)), 1e-6 * np.abs(middle) + 1e-30)
    if not (reach < 1e100).all():
        raise UnsupportedError("the parameters of the set are too large; lower eps")
    radius = np.ldexp(1.0, np.frexp(reach)[1])  # a power of two, so that scaling is exact
    return theta, writer.affine([(1 / radius, values)], -middle / radius), middle, radius


def _guards(writer: _Writer, inputs: InputSet, theta: Ints, outputs: int) -> tuple[Ints, Property]:
    """Further outputs, and the atoms on them that say that θ is outside the set."""
    k = len(theta)
    weight, bias = np.zeros((len(inputs.balls), 2 * k)), np.full(len(inputs.balls), -1.0)
    for row, ball in zip(weight, inputs.balls, strict=True):
        row[k + np.array(ball)] = 1.0
    if inputs.limits is not None:
        weight = np.vstack([weight, np.pad(inputs.limits.matrix, ((0, 0), (0, k)))])
        bias = np.concatenate([bias, -inputs.limits.bound])
    slots = np.concatenate([theta, writer.add(Unary(Fn.SQUARE, theta)) if inputs.balls else theta])
    guards = Property(weight, bias, np.zeros(len(bias), np.int64))
    return slots, guards.at_outputs(outputs + np.arange(2 * k), outputs + 2 * k)


@np.errstate(all="ignore")
def _worked_out(
    prefix: Program, inputs: InputSet, middle: Floats, radius: Floats, noise: Floats, mode: str
) -> tuple[Floats, Floats]:
    """Rows [G, c] with each of the prefix's outputs within an error of G·α + c, at δ's centre."""
    centre = inputs.offset.centre.ravel()
    basis = np.ascontiguousarray(inputs.basis.reshape(len(middle), len(centre)).T)
    size = np.abs(centre) + np.abs(basis) @ (np.abs(middle) + radius)
    error = np.broadcast_to(inputs.error, inputs.shape).ravel() + gamma(len(middle)) * size + TINY
    if mode == "float32":  # the deployed model gets the input rounded
        unit, tiny = LIMITS[np.float32]
        error = error + unit * (size + noise + error) + tiny
    sources, rows = np.zeros(len(centre), SOURCE), basis * radius
    sources["centre"], sources["error"] = centre + basis @ middle, error * (1 + gamma(4))
    reach = (np.abs(rows).sum(axis=1) + sources["error"]) * (1 + gamma(len(middle)))
    sources["lower"] = down(sources["centre"] - reach)
    sources["upper"] = up(sources["centre"] + reach)
    forward = Pass(prefix, sources, arithmetic=mode, variables=False, source_rows=rows)
    generators = forward.rows(prefix.outputs) if forward.run() else rows
    if forward.failed:
        raise UnsupportedError("the model overflows on this set of inputs; lower eps")
    values = forward.state.values[prefix.outputs]
    return np.column_stack([generators, values["centre"]]), values["error"].copy()


def _energies(writer: _Writer, frame: Amplitudes, alpha: Ints, noise: Ints) -> Ints:
    """Each band's energy as the sum of the squares of its few components."""
    terms = [(frame.rows[:, :-1], alpha)]
    if frame.noise_rows is not None:
        terms.append((frame.noise_rows[:, noise >= 0], noise[noise >= 0]))
    components = writer.affine(terms, frame.rows[:, -1], frame.error)
    squares = writer.add(Unary(Fn.SQUARE, components)).reshape(-1, frame.bands)
    ones = np.ones(frame.bands)
    return writer.affine([(ones, x) for x in squares], np.zeros(frame.bands))


def _widened(inputs: InputSet, arithmetic: str) -> Box:
    """A set without parameters, as a flat box. One that is not exact covers its rounding too."""
    low, high = inputs.offset.lower, inputs.offset.upper
    if np.any(error := inputs.error) or not inputs.is_box:
        if arithmetic == "float32":
            unit, tiny = LIMITS[np.float32]
            error = up(error + 2 * unit * (np.maximum(-low, high) + error) + tiny)
        low, high = down(low - error), up(high + error)
    return Box(low.ravel(), high.ravel())


def composed(program: Program, inputs: InputSet, arithmetic: str) -> Parameterisation:
    """The program over this set. For a box it is the program itself, as it is for most balls."""
    front = _over_box(program, inputs, arithmetic)
    return front if inputs.ball is None else _over_ball(front, inputs.ball, inputs, arithmetic)


def _over_ball(
    front: Parameterisation, ball: Ball, inputs: InputSet, arithmetic: str
) -> Parameterisation:
    """From the program over the box around the ball."""
    core, k, (order, radius) = ball.core, front.parameters, ball.norm
    centre, size = core.centre.ravel(), core.lower.size
    reach = np.maximum(core.upper.ravel() - centre, centre - core.lower.ravel()) * (1 + gamma(1))
    if k:  # The inputs are δ − centre, and the program pays for their rounding.
        centre = centre - front.centre
        reach = reach + gamma(1) * np.abs(centre)
    elif arithmetic == "float32" and not inputs.is_plain:
        unit, tiny = LIMITS[np.float32]
        reach = (reach + 2 * unit * (np.abs(centre) + reach + radius) + tiny) * (1 + gamma(4))
    if not k and np.any(inputs.error):
        reach = up(reach + 2 * np.broadcast_to(inputs.error, inputs.shape).ravel())
    low, high = [front.box.lower[:k]], [front.box.upper[:k]]
    if (extra := float(length(reach, order))) <= ABSORBED * radius:
        norm = ball.norm.plus(Norm(order, extra)) if extra else ball.norm
    else:
        low, high = [*low, down(centre - reach)], [*high, up(centre + reach)]
        norm, centre = ball.norm, np.zeros(size)
        front = front._replace(runs=2)
    flat = Ball(Box(centre, centre), norm)
    box = Box(np.concatenate([*low, flat.hull.lower]), np.concatenate([*high, flat.hull.upper]))
    front = front._replace(box=box, ball=flat)
    return _rewritten(front, flat) if front.runs > 1 or size <= MAX_GUARDED else front


def _rewritten(front: Parameterisation, ball: Ball) -> Parameterisation:
    """With loads of both runs of noise, and with a guard if the ball has few values."""
    old, size, writer = front.program, ball.core.lower.size, _Writer()
    slot, loaded = np.zeros(old.first[-1], np.int64), np.full(size, -1)
    for i, (op, writer.source) in enumerate(zip(old.ops, old.sources, strict=True)):
        own = slice(old.first[i], old.first[i + 1])
        if isinstance(op, Affine) and old.slack is not None:
            writer.allow(old.slack[own])
        slot[own] = noise = writer.copy(op, slot)
        if isinstance(op, Load) and i >= old.front:
            if front.runs > 1:
                noise, ones = writer.add(Load(op.positions + size)), np.ones(op.size)
                slot[own] = writer.affine([(ones, slot[own].copy()), (ones, noise)], 0 * ones)
            loaded[op.positions - front.parameters] = noise
    outputs, guards, used = slot[old.outputs.ravel()], front.guards, loaded >= 0
    if size <= MAX_GUARDED and used.any():
        order, radius = ball.norm
        steps = writer.affine([(np.ones(used.sum()), loaded[used])], -ball.core.lower[used])
        sizes = writer.add(
            Unary(Fn.SQUARE, steps) if order == 2 else Unary(Fn.LEAKY_RELU, steps, -1.0)
        )
        weight = np.r_[np.zeros(len(outputs)), np.ones(len(sizes))][None]
        bias, outputs = -up([radius * radius if order == 2 else radius]), np.r_[outputs, sizes]
        if guards is not None:
            weight = np.vstack([np.pad(dense(guards.weight), ((0, 0), (0, len(sizes)))), weight])
            bias = np.r_[guards.bias, bias]
        guards = Property(weight, bias, np.zeros(len(bias), np.int64))
    program = writer.program(front.box.lower.size, outputs, old.front)
    return front._replace(program=program, guards=guards)


def _over_box(program: Program, inputs: InputSet, arithmetic: str) -> Parameterisation:
    offset, k = inputs.offset, inputs.parameters.lower.size
    low, high = offset.lower.ravel(), offset.upper.ravel()
    if not k:
        return Parameterisation(program, _widened(inputs, arithmetic))
    centre, noisy = offset.centre.ravel(), bool((low < high).any())
    low, high = np.where(low < high, [down(low - centre), up(high - centre)], 0.0)
    writer = _Writer()
    theta, alpha, middle, radius = _coefficients(writer, inputs)
    extra, guards = np.empty(0, np.int64), None
    if inputs.balls or inputs.limits is not None:
        extra, guards = _guards(writer, inputs, theta, program.outputs.size)
    front, few = len(writer.ops), len(alpha) <= MAX_COEFFICIENTS
    prefix, reach = _prefix(program, few and not noisy, few), np.maximum(-low, high)
    forms, errors = _worked_out(prefix.program, inputs, middle, radius, reach, arithmetic)
    # For each slot: where it is now and, if it is an input with noise, the slot and size of that.
    slot, noise = np.full((2, program.first[-1]), -1)
    noise_size = np.zeros(len(slot))
    for op, start in zip(program.ops, program.first, strict=False):
        if isinstance(op, Load):
            noise_size[start : start + op.size] = reach[op.positions]
    frames = amplitudes(
        [op for i in np.flatnonzero(prefix.frames) if isinstance(op := program.ops[i], Energy)],
        lambda x: (forms[prefix.place[x]], errors[prefix.place[x]], noise_size[x]),
        LIMITS[np.float32] if arithmetic == "float32" else (0.0, 0.0),
        None if inputs.ball is None else inputs.ball.norm,
    )
    for i, (op, writer.source) in enumerate(zip(program.ops, program.sources, strict=True)):
        own = np.arange(program.first[i], program.first[i + 1])
        if isinstance(op, Energy) and prefix.frames[i]:
            slot[own] = _energies(writer, frames[op], alpha, noise[op.x])
        elif not prefix.ahead[i]:
            slot[own] = writer.copy(op, slot)
        else:
            if isinstance(op, Load) and noise_size[own].any():
                noise[own] = writer.add(Load(k + op.positions))
            if len(own := own[prefix.wanted[own]]):
                rows = forms[prefix.place[own]]
                terms = [(rows[:, :-1], alpha), (1.0 * (noise[own] >= 0), noise[own])]
                slot[own] = writer.affine(terms, rows[:, -1], errors[prefix.place[own]])
    box = inputs.parameters
    if noisy:
        box = Box(np.concatenate([box.lower, low]), np.concatenate([box.upper, high]))
    outputs = np.concatenate([slot[program.outputs.ravel()], extra])
    return Parameterisation(writer.program(box.lower.size, outputs, front), box, k, centre, guards)
