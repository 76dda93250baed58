"""Trace partitioning: each time step's inputs are split, and the parts are joined again later.

Input splitting keeps every split to the end, so its cost is exponential in the number of steps. A
recurrent network forgets, so a split stops mattering a few steps after it was made. Here the states
are held as a union of zonotopes. At each step every one of them is run on every part of that step's
inputs, and then those that differ only in the splits that matter least are joined. So the cost is
linear in the number of steps, and every pass is on a narrow set.

The idea is that of Mauborgne and Rival, "Trace Partitioning in Abstract Interpretation Based Static
Analyzers", ESOP, 2005. docs/differences.md derives the join.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY, gamma
from starreach.engines.domains import Bounds
from starreach.engines.domains.zonotope.passes import (
    LIMITS,
    ZonotopePass,
    box_sources,
    generator_types,
)
from starreach.engines.domains.zonotope.state import SOURCE, VALUE
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.ir.nodes import Vector
from starreach.ir.ops import Affine, Load, Program, ProgramWriter, reads

# These tuning values cannot affect soundness.
#: A program that hands more states than this from step to step is left to other methods.
MAX_STATES = 512
#: A set of states keeps this many shared noise symbols. The others join each state's own.
MAX_SYMBOLS = 256
#: All the sets of one step together have at most about this many generators' entries.
MAX_GENERATORS = 2**25
#: At most this many splits are made at one step, or joined at once.
MAX_JOINED = 8
#: Each input is bisected once, and once more for this many doublings of a step's passes.
FINER_EVERY = 10
#: The passes are planned to take this share of the time, since an unfinished run gives no bound.
PLANNED_SHARE = 0.85


class _TimeStep(NamedTuple):
    """The operations from one load of inputs to the next, as a program of their own.

    Attributes:
        program: Its inputs are the states before it and then its own. Its outputs are the states
            after it and then the wanted outputs that it computes.
        positions: Where its own inputs lie in the whole program's.
        states: How many states it hands on. A state is any value that a later step reads.
        outputs: Which of the wanted outputs it computes.
    """

    program: Program
    positions: Ints
    states: int
    outputs: Ints


class Zonotopes(NamedTuple):
    """A union of sets of states. Each binary digit of a member's index is one split's side.

    Attributes:
        sources: SOURCE records, [member, state]. Each state's error is its own noise symbol.
        rows: The shared generators, [member, state, noise symbol].
    """

    sources: Array
    rows: Array


class _PassError(Exception):
    """A pass overflowed or left a function's domain, or the time is up."""


def _time_steps(program: Program, wanted: Ints) -> Iterator[_TimeStep]:
    """Cut a program before each run of loads. `wanted` holds the slots of the outputs."""
    ops, first = program.ops, program.first
    loads = [isinstance(op, Load) for op in ops]
    cuts = [i for i in range(1, len(ops)) if loads[i] and not loads[i - 1]]
    last_read, slot = np.full((2, first[-1]), -1)
    for i, op in enumerate(ops):
        last_read[reads(op)] = i
    states = np.empty(0, np.int64)
    for start, stop in pairwise([0, *cuts, len(ops)]):
        clock.check()
        writer, positions = ProgramWriter(), np.empty(0, np.int64)
        if len(states):
            slot[states] = writer.add(Load(np.arange(len(states))))
        for i in range(start, stop):
            op, own = ops[i], slice(first[i], first[i + 1])
            if isinstance(op, Load):
                places = len(states) + len(positions) + np.arange(op.size)
                op, positions = Load(places), np.append(positions, op.positions)
            elif isinstance(op, Affine) and program.slack is not None:
                writer.allow(program.slack[own])
            slot[own] = writer.copy(op, slot)
        shape = (len(states) + len(positions),)
        states = np.append(states, np.arange(first[start], first[stop]))
        states = states[last_read[states] >= stop]
        outputs = np.flatnonzero((first[start] <= wanted) & (wanted < first[stop]))
        results = slot[np.append(states, wanted[outputs])]
        step = writer.program(shape, results, program.fused_scale)
        yield _TimeStep(step, positions, len(states), outputs)


def _digits(count: int) -> Ints:
    """Return the binary digits of every number that has this many, [number, digit]."""
    return (np.arange(2**count)[:, None] >> np.arange(count)) & 1


def joined(values: Array, rows: Array) -> tuple[Array, Array]:
    """Enclose 2ⁿ zonotopes in one, which has a further noise symbol for each digit of their index.

    Args:
        values: Their VALUE records, [member, state]. The centres, errors and intervals are read.
        rows: Their generators, [member, state, noise symbol].

    Returns:
        A SOURCE record and a row of generators for each state.
    """
    (unit, tiny), centres = LIMITS[rows.dtype.type], values["centre"]
    signs = 2.0 * _digits(len(rows).bit_length() - 1) - 1
    mean, new = rows.mean(axis=0), (signs.T @ centres / len(rows)).astype(rows.dtype)
    spread = np.abs(rows - mean).sum(axis=2, dtype=np.float64) * (1 + 2 * unit)
    spread += values["error"] + rows.shape[2] * tiny
    size = np.abs(centres) + np.abs(new).sum(axis=0, dtype=np.float64) + spread
    spread += gamma(rows.shape[2] + len(new) + 4) * size + TINY
    rest = centres - signs @ new
    if not np.isfinite(rest + spread).all() or not np.isfinite(rest - spread).all():
        raise _PassError
    sources = box_sources((rest - spread).min(axis=0), (rest + spread).max(axis=0))
    sources["lower"], sources["upper"] = values["lower"].min(axis=0), values["upper"].max(axis=0)
    return sources, np.hstack([mean, new.T])


def _shares(sizes: Floats) -> Floats:
    """Divide each state's row of magnitudes by its sum, so that all states count alike."""
    return np.asarray(sizes / (sizes.sum(axis=1, keepdims=True) + TINY))


class _StepPasses:
    """The zonotope passes of one time step, for each set of states and each part of its inputs.

    Args:
        step: The time step.
        before: The states before it.
        problem: The problem that it is a part of.
        splits: How often its inputs are bisected.
        deadline: When to give up.

    Attributes:
        digits: The number of binary digits in a pass's index. The lowest are this step's splits.
        lower: The least value so far of each output that the step computes, as `upper` is the most.
        count: The number of passes so far.
    """

    def __init__(
        self, step: _TimeStep, before: Zonotopes, problem: Problem, splits: int, deadline: Deadline
    ) -> None:
        self._step, self._before, self._deadline, self.count = step, before, deadline, 0
        (members, states), inputs = before.sources.shape, len(step.positions)
        self._forward = ZonotopePass(
            step.program,
            np.zeros(states + inputs, SOURCE),
            dtype=before.rows.dtype.type,
            arithmetic=problem.settings.arithmetic,
            source_rows=np.zeros((states + inputs, before.rows.shape[2]), before.rows.dtype),
        )
        #: All that a pass changes and the next one reads, so that one `ZonotopePass` serves all.
        self._start = self._forward.state.control.copy(), self._forward.state.origins.copy()
        # One pass on the whole box tells which inputs move the results most.
        low, high = problem.box.lower[None, step.positions], problem.box.upper[None, step.positions]
        self._parts = box_sources(low, high)[None]
        shares = _shares(np.abs(self._run(0)[1], dtype=np.float64)).sum(axis=0)
        origins = self._forward.state.origins[: len(shares)]
        effects = (origins == states + np.arange(inputs)[:, None]) @ shares
        for _ in range(splits):
            here = np.arange(inputs) == effects.argmax()
            middle = np.clip(low / 2 + high / 2, low, high)
            low = np.vstack([low, np.where(here, middle, low)])
            high = np.vstack([np.where(here, middle, high), high])
            effects[here] /= 2
        self._parts = box_sources(low, high).reshape(low.shape)
        self.digits = (members * len(low)).bit_length() - 1
        self.lower = np.full(len(step.outputs), np.inf)
        self.upper = -self.lower

    def _run(self, index: int) -> tuple[Array, Array]:
        """Make one pass, and return the VALUE records and the generators of its results."""
        forward, (member, part) = self._forward, divmod(index, len(self._parts))
        state, states = forward.state, self._before.sources.shape[1]
        state.control[:], state.origins[:] = self._start
        state.sources[:states] = self._before.sources[member]
        state.sources[states:] = self._parts[part]
        state.source_rows[:states] = self._before.rows[member]
        if self._deadline.passed or not forward.finish(self._deadline):
            raise _PassError
        rows = forward.rows(self._step.program.outputs)
        if forward.failed:
            raise _PassError
        self.count += 1
        return forward.state.values[self._step.program.outputs], rows

    def _ranked(self) -> tuple[Ints, Ints]:
        """Order the splits and the noise symbols by how much they matter, the least first.

        A few passes stand for all. A noise symbol counts by what it has beyond its largest state,
        since a generator with one entry loses nothing by joining the error.
        """
        states, flips = self._step.states, 1 << np.arange(self.digits)
        moves, sizes = np.zeros((states, self.digits)), np.zeros((states, len(self._start[1])))
        for index in np.random.default_rng(0).integers(2**self.digits, size=2).tolist():
            values, rows = self._run(index)
            sizes[:, : rows.shape[1]] += np.abs(rows[:states])
            for digit, flip in enumerate(flips.tolist()):
                other, _ = self._run(index ^ flip)
                moves[:, digit] += np.abs(other["centre"] - values["centre"])[:states]
        shares = _shares(sizes)
        worth = shares.sum(axis=0) - shares.max(axis=0, initial=0.0)
        symbols = np.argsort(worth)[np.count_nonzero(worth <= 0) :]
        return np.argsort(_shares(moves).sum(axis=0)), symbols

    def after(self, kept: int) -> Zonotopes:
        """Make every pass, and join their states so that only this many splits are kept."""
        (splits, symbols), states = self._ranked(), self._step.states
        symbols = np.sort(symbols[-MAX_SYMBOLS:])
        merged, apart = np.split(splits, [self.digits - kept])
        group, groups = (_digits(len(digits)) @ (1 << digits) for digits in (merged, apart))
        dtype, width = self._before.rows.dtype, len(symbols) + len(merged)
        shape = len(groups), states
        result = Zonotopes(np.empty(shape, SOURCE), np.empty((*shape, width), dtype))
        values = np.empty((len(group), self._step.program.outputs.size), VALUE)
        for member, base in enumerate(groups.tolist()):
            rows = np.zeros((len(group), states, len(symbols)), dtype)
            for k, index in enumerate((base + group).tolist()):
                values[k], own = self._run(index)
                own, held = own[:states], symbols[symbols < own.shape[1]]
                rows[k, :, : len(held)] = own[:, held]
                own[:, held] = 0  # What is left is boxed.
                error = values["error"][k, :states]
                error += np.abs(own).sum(axis=1, dtype=np.float64)
                error *= 1 + gamma(own.shape[1])
            self.lower = np.minimum(self.lower, values["lower"][:, states:].min(axis=0))
            self.upper = np.maximum(self.upper, values["upper"][:, states:].max(axis=0))
            result.sources[member], result.rows[member] = joined(values[:, :states], rows)
        return result


class TracePartitioning:
    """Bounds a problem's clauses, the more tightly the more time it is given.

    A norm ball or an input constraint is ignored, which only makes the set larger.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, program = problem, problem.program
        wanted, self._places = np.unique(problem.prop.entries[1], return_inverse=True)
        self._wanted = program.outputs.ravel()[wanted]
        self._steps = list(_time_steps(program, self._wanted))
        self._dtype = generator_types(program)[0]
        self._free = [int(np.isin(step.positions, problem.free).sum()) for step in self._steps]
        self._seconds, self._passes = 3e-3, 10  # a first guess at the cost of a pass

    @property
    def suits(self) -> bool:
        """Whether several steps each have few inputs, and the states between them are few."""
        return (
            sum(map(bool, self._free)) > 2
            and max(self._free) <= HEURISTICS.few_parameters
            and max(step.states for step in self._steps) <= MAX_STATES
            and not any(isinstance(op, Vector) for op in self._problem.program.ops)
        )

    def _splits(self, k: int, digits: int) -> int:
        """Return how often to bisect the inputs of step k, if its passes have this many digits."""
        each = 1 + digits / FINER_EVERY
        return min(round(self._free[k] * each), digits // 2, MAX_JOINED)

    def ranges(self, deadline: Deadline, most: float = math.inf) -> tuple[Floats, Floats]:
        """Bound the outputs that the property reads, in their order.

        All get ±∞ if the time is up or any pass fails, as the model may then be undefined.

        Args:
            deadline: Each step takes as many passes as lets all later ones have the same.
            most: The binary logarithm of a limit on the passes of one step. It or the deadline
                must be finite.
        """

        def affordable(steps: int, owed: int = 0) -> int:
            passes = PLANNED_SHARE * deadline.left * self._passes / self._seconds
            return int(min(math.log2(max((passes - owed) / steps, 1)), most))

        lower, upper = np.empty((2, len(self._wanted)))
        states = Zonotopes(np.zeros((1, 0), SOURCE), np.zeros((1, 0, 0), self._dtype))
        splits = self._splits(0, affordable(len(self._steps)))
        with suppress(_PassError), np.errstate(over="ignore", invalid="ignore"):
            for k, step in enumerate(self._steps):
                began, kept = clock.now(), 0
                passes = _StepPasses(step, states, self._problem, splits, deadline)
                if later := len(self._steps) - 1 - k:
                    digits = affordable(later, 2**passes.digits)
                    splits = self._splits(k + 1, digits)
                    room = MAX_GENERATORS // ((step.states + 1) * MAX_SYMBOLS)
                    kept = min(digits - splits, room.bit_length() - 1, passes.digits)
                states = passes.after(max(kept, passes.digits - MAX_JOINED))
                lower[step.outputs], upper[step.outputs] = passes.lower, passes.upper
                self._seconds += clock.now() - began
                self._passes += passes.count
            return lower, upper
        return np.full_like(lower, -np.inf), np.full_like(upper, np.inf)

    def bound(self, deadline: Deadline, most: float = math.inf) -> Bounds:
        """Bound each clause by its best atom, and each atom by the `ranges` of its outputs."""
        prop, (atoms, _, weights) = self._problem.prop, self._problem.prop.entries
        lower, upper = (end[self._places] for end in self.ranges(deadline, most))
        with np.errstate(over="ignore", invalid="ignore"):
            terms = weights * np.where(weights > 0, lower, upper)
            total, size = (np.bincount(atoms, t, len(prop.bias)) for t in (terms, np.abs(terms)))
            least = prop.bias + total - (gamma(len(lower) + 2) * (size + np.abs(prop.bias)) + TINY)
        return Bounds(prop.clause_margins(np.where(np.isfinite(least).all(), least, -np.inf)))
