"""The input parameterisation: a set of inputs put in front of a program.

The composed program's inputs are the set's parameters, so every abstract domain and the attack work
on a box of few numbers. The set's coefficients are scaled to α ∈ [−1, 1]ᵐ. All that the model
computes linearly from its input, such as a spectrum, is then a fixed c + G·α. One pass precomputes
that for the sample, and every branch starts from there. A value that can saturate is not linear in
α, so it is clipped inside the program, and what depends on it is left as the model computes it.
docs/parameters.md has the derivations.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.base.errors import UnsupportedError
from starreach.base.rounding import TINY, down, gamma, up
from starreach.engines.amplitudes import Amplitudes, amplitudes
from starreach.engines.domains.zonotope.passes import LIMITS, ZonotopePass, model_limits
from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.engines.domains.zonotope.state import SOURCE
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.lowering import lower
from starreach.ir.nodes import Unary
from starreach.ir.ops import Affine, Energy, Load, Program, ProgramWriter, reads
from starreach.perturbations.inputs import InputSet, Saturation
from starreach.properties.linear import Property
from starreach.relaxations.functions import Fn
from starreach.relaxations.norms import Norm, length
from starreach.sets.ball import Ball
from starreach.sets.box import Box
from starreach.solvers.matrices import dense

#: What messages call the operations that come before the model's own.
_SOURCE = "the set of inputs"


class Parameterisation(NamedTuple):
    """A program whose inputs are a set's parameters θ, and then any noise δ − `centre`.

    Attributes:
        program: The composed program.
        box: The ranges of its inputs.
        parameters: How many of the inputs are θ.
        centre: The middle of δ's range, flat.
        constraints: Atoms that hold where the inputs break an input constraint. They read outputs
            that follow the model's.
        ball: The ball in which the last inputs lie, as in a `Problem`.
        runs: With both box noise and a ball this is 2, and δ is the sum of two runs of inputs.
    """

    program: Program
    box: Box
    parameters: int = 0
    centre: Floats | float = 0.0
    constraints: Property | None = None
    ball: Ball | None = None
    runs: int = 1

    def split(self, point: Floats) -> tuple[Floats, Floats]:
        """Splits a point of the composed program's inputs into θ and δ."""
        noise = point[self.parameters :].reshape(self.runs, -1).sum(axis=0)
        noise = noise if len(noise) else np.zeros(1)
        return point[: self.parameters], np.asarray(self.centre + noise)


class _LinearPrefix(NamedTuple):
    """The operations of a program that are precomputed for a sample.

    Attributes:
        precomputed: For each operation, whether it is one of them.
        frames: For each operation, whether it is a frame of precomputed values, whose band
            energies are then written as sums of a few squares.
        wanted: For each slot, whether the rest of the program reads it.
        program: The precomputed operations, whose outputs are what the rest and the frames read.
        place: For each slot, its place among those outputs.
    """

    precomputed: Bools
    frames: Bools
    wanted: Bools
    program: Program
    place: Ints


_prefixes: WeakKeyDictionary[Program, dict[tuple[bool, bool], _LinearPrefix]] = WeakKeyDictionary()


def _linear_prefix(program: Program, maps: bool, energies: bool, clipped: Bools) -> _LinearPrefix:
    """Finds what can be precomputed. Samples in which nothing saturates share the answer.

    Args:
        program: The model's program.
        maps: Whether to take all that follows linearly from the input, and not only the loads and
            the constants.
        energies: Whether to take frames.
        clipped: For each input, whether it can saturate. Only its load is then precomputed.
    """
    cache = {} if clipped.any() else _prefixes.setdefault(program, {})
    if (known := cache.get((maps, energies))) is not None:
        return known
    size, first = program.first[-1], program.first
    precomputed, frames = np.zeros((2, len(program.ops)), np.bool_)
    linear, wanted, framed = np.zeros((3, size), np.bool_)
    writer, slot = ProgramWriter(_SOURCE), np.full(size, -1)
    for i, op in enumerate(program.ops):
        x, own = reads(op), slice(first[i], first[i + 1])
        follows = bool(linear[x].all())
        if isinstance(op, Load) or (isinstance(op, Affine) and follows and (maps or not len(x))):
            precomputed[i], slot[own] = True, writer.copy(op, slot)
            linear[own] = ~clipped[op.positions] if isinstance(op, Load) else True
        else:
            frames[i] = isinstance(op, Energy) and follows and energies
            (framed if frames[i] else wanted)[x] = True
    wanted[program.outputs] = True
    kept = (slot >= 0) & (wanted | framed)
    part = writer.program(clipped.shape, slot[kept], program.fused_scale)
    cache[maps, energies] = _LinearPrefix(precomputed, frames, wanted, part, np.cumsum(kept) - 1)
    return cache[maps, energies]


class _Coefficients(NamedTuple):
    """The slots of θ and of α. Coefficient j of the set is middle[j] + radius[j]·α[j]."""

    theta: Ints
    alpha: Ints
    middle: Floats
    radius: Floats

    def forms(self, basis: Floats, centre: Floats) -> tuple[Floats, Floats, Floats]:
        """Rewrites the values centre + φ @ basis as G·α + c.

        Args:
            basis: [coefficients, values].
            centre: [values].

        Returns:
            G as [values, coefficients], which is exact; c; and a bound on each value's magnitude.
            The error of c is at most gamma(coefficients) times that bound.
        """
        columns = np.ascontiguousarray(basis.T)
        size = np.abs(centre) + np.abs(columns) @ (np.abs(self.middle) + self.radius)
        return columns * self.radius, centre + columns @ self.middle, size


def _coefficients(writer: ProgramWriter, inputs: InputSet) -> _Coefficients:
    """Writes the operations that load θ and compute α from it."""
    box = inputs.parameters
    theta = values = writer.add(Load(np.arange(box.lower.size)))
    low, high = box.lower, box.upper
    if inputs.coefficient_graph is not None:
        phi = lower(inputs.coefficient_graph, logits=False, bands=False)
        slot, outputs = np.zeros(phi.first[-1], np.int64), phi.outputs.ravel()
        for op, start in zip(phi.ops, phi.first, strict=False):
            result = theta[op.positions] if isinstance(op, Load) else writer.copy(op, slot)
            slot[start : start + op.size] = result
        ranges = star_ranges(phi, box, symbols=False)
        values, low, high = slot[outputs], ranges.lower[outputs], ranges.upper[outputs]
    middle = low / 2 + high / 2
    reach = np.maximum(up(np.maximum(high - middle, middle - low)), 1e-6 * np.abs(middle) + 1e-30)
    if not (reach < 1e100).all():
        raise UnsupportedError("the parameters of the set are too large; lower eps")
    radius = np.ldexp(1.0, np.frexp(reach)[1])  # Scaling by a power of two is exact.
    alpha = writer.affine([(1 / radius, values)], -middle / radius)
    return _Coefficients(theta, alpha, middle, radius)


@np.errstate(all="ignore")
def _precomputed(
    prefix: Program, inputs: InputSet, phi: _Coefficients, noise: Floats, arithmetic: str
) -> tuple[Floats, Floats]:
    """Runs the linear prefix on the set, with δ at its centre and nothing saturated.

    Args:
        prefix: The program of a `_LinearPrefix`.
        inputs: The set.
        phi: Its coefficients.
        noise: How far δ moves each input, which adds to the rounding under float32.
        arithmetic: "real" or "float32".

    Returns:
        A row [G, c] for each of the prefix's outputs, and how far that may be from G·α + c.
    """
    centre, m = inputs.offset.centre.ravel(), len(phi.middle)
    rows, centre, size = phi.forms(inputs.basis.reshape(m, len(centre)), centre)
    error = np.broadcast_to(inputs.error, inputs.shape).ravel() + gamma(m) * size + TINY
    if arithmetic == "float32":  # The deployed model gets the input rounded.
        unit, tiny = LIMITS[np.float32]
        error = error + unit * (size + noise + error) + tiny
    sources = np.zeros(len(centre), SOURCE)
    sources["centre"], sources["error"] = centre, error * (1 + gamma(4))
    reach = (np.abs(rows).sum(axis=1) + sources["error"]) * (1 + gamma(m))
    sources["lower"], sources["upper"] = down(centre - reach), up(centre + reach)
    forward = ZonotopePass(prefix, sources, arithmetic=arithmetic, symbols=False, source_rows=rows)
    generators = forward.rows(prefix.outputs) if forward.run() else rows
    if forward.failed:
        raise UnsupportedError("the model overflows on this set of inputs; lower eps")
    values = forward.state.values[prefix.outputs]
    return np.column_stack([generators, values["centre"]]), values["error"].copy()


def _saturate(
    writer: ProgramWriter,
    saturation: Saturation,
    phi: _Coefficients,
    positions: Ints,
    loaded: tuple[Floats, Floats],
    arithmetic: str,
) -> tuple[Floats, Floats, Ints]:
    """Writes clip(u) for some inputs that can saturate, and takes u out of their linear forms.

    An input is its linear form less the excess u − clip(u). The excess has a slope of at most 1,
    so the rounding of u's own form moves the input by no more than it moves u.

    Args:
        writer: The composed program so far.
        saturation: That of the set.
        phi: The set's coefficients.
        positions: The inputs, all of which are among the saturation's positions.
        loaded: Their rows [G, c] and their errors, from `_precomputed`.
        arithmetic: Under "float32", the excess too is rounded on its way into the model.

    Returns:
        The new rows and errors, and the slots of clip(u), which are to be added to those forms.
    """
    at, level = np.searchsorted(saturation.positions, positions), saturation.level
    rows, centre, size = phi.forms(saturation.basis[:, at], saturation.centre[at])
    before = writer.affine([(rows, phi.alpha)], centre)
    rest = loaded[0] - np.column_stack([rows, centre])
    unit = LIMITS[np.float32][0] if arithmetic == "float32" else 0.0
    error = loaded[1] + (gamma(len(phi.middle)) + unit) * size + gamma(1) * np.abs(rest).sum(axis=1)
    clipped = writer.add(Unary(Fn.CLIP, before, -level, level))
    return rest, (error + TINY) * (1 + gamma(len(phi.middle) + 8)), clipped


def _energies(writer: ProgramWriter, frame: Amplitudes, alpha: Ints, noise: Ints) -> Ints:
    """Writes each band's energy as the sum of the squares of its few components."""
    terms = [(frame.rows[:, :-1], alpha)]
    if frame.noise_rows is not None:
        terms.append((frame.noise_rows[:, noise >= 0], noise[noise >= 0]))
    components = writer.affine(terms, frame.rows[:, -1], frame.error)
    squares = writer.add(Unary(Fn.SQUARE, components)).reshape(-1, frame.bands)
    ones = np.ones(frame.bands)
    return writer.affine([(ones, x) for x in squares], np.zeros(frame.bands))


def _widened(inputs: InputSet, arithmetic: str) -> Box:
    """Returns a set without parameters as a flat box. An inexact one covers its rounding too."""
    low, high = inputs.offset.lower, inputs.offset.upper
    if np.any(error := inputs.error) or not inputs.is_box:
        if arithmetic == "float32":
            unit, tiny = LIMITS[np.float32]
            error = up(error + 2 * unit * (np.maximum(-low, high) + error) + tiny)
        low, high = down(low - error), up(high + error)
    return Box(low.ravel(), high.ravel())


def composed(program: Program, inputs: InputSet, arithmetic: str) -> Parameterisation:
    """Puts a set of inputs in front of a program. A box leaves it as it is, as do most balls.

    Args:
        program: The model's program, whose input has the set's shape.
        inputs: The set.
        arithmetic: With "float32", the result also covers rounding the input to float32.

    Raises:
        UnsupportedError: The set is so large that the precomputed values overflow.
    """
    boxed = _over_box(program, inputs, arithmetic)
    return boxed if inputs.ball is None else _over_ball(boxed, inputs.ball, inputs, arithmetic)


def _over_ball(
    boxed: Parameterisation, ball: Ball, inputs: InputSet, arithmetic: str
) -> Parameterisation:
    """Narrows a parameterisation from the box around the set's ball to the ball itself."""
    core, k, (order, radius) = ball.core, boxed.parameters, ball.norm
    centre, size = core.centre.ravel(), core.lower.size
    reach = np.maximum(core.upper.ravel() - centre, centre - core.lower.ravel()) * (1 + gamma(1))
    if k:  # The inputs are δ − centre, and the program pays for their rounding.
        centre = centre - boxed.centre
        reach = reach + gamma(1) * np.abs(centre)
    elif arithmetic == "float32" and not inputs.is_plain:
        unit, tiny = LIMITS[np.float32]
        reach = (reach + 2 * unit * (np.abs(centre) + reach + radius) + tiny) * (1 + gamma(4))
    if not k and np.any(inputs.error):
        reach = up(reach + 2 * np.broadcast_to(inputs.error, inputs.shape).ravel())
    low, high, runs = [boxed.box.lower[:k]], [boxed.box.upper[:k]], 1
    if (extra := float(length(reach, order))) <= HEURISTICS.absorbed_box_noise * radius:
        norm = ball.norm.plus(Norm(order, extra)) if extra else ball.norm
    else:
        low, high = [*low, down(centre - reach)], [*high, up(centre + reach)]
        norm, centre, runs = ball.norm, np.zeros(size), 2
    flat = Ball(Box(centre, centre), norm)
    box = Box(np.concatenate([*low, flat.hull.lower]), np.concatenate([*high, flat.hull.upper]))
    result = boxed._replace(box=box, ball=flat, runs=runs)
    return _with_ball(result, flat) if runs > 1 or size <= HEURISTICS.few_parameters else result


def _with_ball(given: Parameterisation, ball: Ball) -> Parameterisation:
    """Loads both runs of noise, and makes a ball of few values an input constraint."""
    old, size, writer = given.program, ball.core.lower.size, ProgramWriter(_SOURCE)
    slot, loaded = np.zeros(old.first[-1], np.int64), np.full(size, -1)
    for i, (op, writer.source) in enumerate(zip(old.ops, old.sources, strict=True)):
        own = slice(old.first[i], old.first[i + 1])
        if isinstance(op, Affine) and old.slack is not None:
            writer.allow(old.slack[own])
        slot[own] = noise = writer.copy(op, slot)
        if isinstance(op, Load) and i >= old.parameter_ops:
            if given.runs > 1:
                noise, ones = writer.add(Load(op.positions + size)), np.ones(op.size)
                slot[own] = writer.affine([(ones, slot[own].copy()), (ones, noise)], 0 * ones)
            loaded[op.positions - given.parameters] = noise
    outputs, atoms, used = slot[old.outputs.ravel()], given.constraints, loaded >= 0
    if size <= HEURISTICS.few_parameters and used.any():
        order, radius = ball.norm
        steps = writer.affine([(np.ones(used.sum()), loaded[used])], -ball.core.lower[used])
        sizes = writer.add(
            Unary(Fn.SQUARE, steps) if order == 2 else Unary(Fn.LEAKY_RELU, steps, -1.0)
        )
        weight = np.r_[np.zeros(len(outputs)), np.ones(len(sizes))][None]
        bias, outputs = -up([radius * radius if order == 2 else radius]), np.r_[outputs, sizes]
        if atoms is not None:
            weight = np.vstack([np.pad(dense(atoms.weight), ((0, 0), (0, len(sizes)))), weight])
            bias = np.r_[atoms.bias, bias]
        atoms = Property(weight, bias, np.zeros(len(bias), np.int64))
    program = writer.program(given.box.lower.shape, outputs, old.fused_scale, old.parameter_ops)
    return given._replace(program=program, constraints=atoms)


def _over_box(program: Program, inputs: InputSet, arithmetic: str) -> Parameterisation:
    """Composes the program with the set, taking any ball for the box around it."""
    offset, k = inputs.offset, inputs.parameters.lower.size
    low, high = offset.lower.ravel(), offset.upper.ravel()
    if not k:
        return Parameterisation(program, _widened(inputs, arithmetic))
    centre, noisy = offset.centre.ravel(), bool((low < high).any())
    low, high = np.where(low < high, [down(low - centre), up(high - centre)], 0.0)
    writer = ProgramWriter(_SOURCE)
    phi = _coefficients(writer, inputs)
    extra, constraints = np.empty(0, np.int64), None
    if inputs.limits is not None:  # θ follows the model's outputs, for the atoms that break them.
        (matrix, bound), extra, n = inputs.limits, phi.theta, program.outputs.size
        constraints = Property(matrix, -bound, np.zeros(len(bound), np.int64))
        constraints = constraints.at_outputs(n + np.arange(k), n + k)
    head, few = len(writer.ops), len(phi.alpha) <= HEURISTICS.max_precomputed_coefficients
    clipped, reach = np.zeros(len(centre), np.bool_), np.maximum(-low, high)
    if inputs.saturation is not None:
        clipped[inputs.saturation.positions] = True
    prefix = _linear_prefix(program, few and not noisy, few, clipped)
    forms, errors = _precomputed(prefix.program, inputs, phi, reach, arithmetic)
    # For each of the model's slots: its slot in the composed program and, if it is an input with
    # noise, the slot and the radius of that noise.
    slot, noise = np.full((2, program.first[-1]), -1)
    noise_size = np.zeros(len(slot))
    for op, start in zip(program.ops, program.first, strict=False):
        if isinstance(op, Load):
            noise_size[start : start + op.size] = reach[op.positions]
    frames = amplitudes(
        [op for i in np.flatnonzero(prefix.frames) if isinstance(op := program.ops[i], Energy)],
        lambda x: (forms[prefix.place[x]], errors[prefix.place[x]], noise_size[x]),
        model_limits(program, arithmetic),
        None if inputs.ball is None else inputs.ball.norm,
    )

    def write_forms(own: Ints, positions: Ints | None = None) -> None:
        """Writes precomputed slots. Those that are inputs which can saturate have `positions`."""
        rows, error = forms[prefix.place[own]], errors[prefix.place[own]]
        terms = [(1.0 * (noise[own] >= 0), noise[own])]
        if positions is not None and inputs.saturation is not None:
            rows, error, clips = _saturate(
                writer, inputs.saturation, phi, positions, (rows, error), arithmetic
            )
            terms.append((np.ones(len(own)), clips))
        slot[own] = writer.affine([(rows[:, :-1], phi.alpha), *terms], rows[:, -1], error)

    for i, (op, writer.source) in enumerate(zip(program.ops, program.sources, strict=True)):
        own = np.arange(program.first[i], program.first[i + 1])
        if isinstance(op, Energy) and prefix.frames[i]:
            slot[own] = _energies(writer, frames[op], phi.alpha, noise[op.x])
        elif not prefix.precomputed[i]:
            slot[own] = writer.copy(op, slot)
        else:
            wanted = prefix.wanted[own]
            if isinstance(op, Load):
                if noise_size[own].any():
                    noise[own] = writer.add(Load(k + op.positions))
                if (saturating := wanted & clipped[op.positions]).any():
                    write_forms(own[saturating], op.positions[saturating])
                    wanted = wanted & ~saturating
            if wanted.any():
                write_forms(own[wanted])
    box = inputs.parameters
    if noisy:
        box = Box(np.concatenate([box.lower, low]), np.concatenate([box.upper, high]))
    outputs = np.concatenate([slot[program.outputs.ravel()], extra])
    composition = writer.program(box.lower.shape, outputs, program.fused_scale, head)
    return Parameterisation(composition, box, k, centre, constraints)
