"""A program run on stars with constraints, one operation at a time.

`star-lp` makes whole passes with `Walk.run`. ReLU splitting repeats them under cuts, and exact
reachability steps through the operations itself.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.engines.domains.star_lp.vectors import linearised
from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.settings import Settings
from starreach.ir.nodes import Binary, Unary, Vector
from starreach.ir.ops import Affine, Load, Program, reads
from starreach.relaxations.functions import Fn2, kinks
from starreach.sets.box import Box
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import Forms
from starreach.sets.intervals import midpoint_radius
from starreach.sets.nonlinear import gaps, relax
from starreach.sets.predicate import Predicate
from starreach.sets.splitting import Piecewise, cut

#: All the constraints of one pass hold at most this many numbers, and so does any one value.
MAX_ENTRIES = 6_000_000

Values = dict[int, Enclosure]


class Cut(NamedTuple):
    """sign·(v[unit] − at) ≤ 0, where v is an operand of operation `op`, or x − y for a maximum."""

    op: int
    operand: int
    unit: int
    at: float
    sign: float


class Site(NamedTuple):
    """A non-linear operation as one pass saw it."""

    op: int
    operands: Sequence[Enclosure]
    result: Enclosure
    piecewise: Piecewise | None


@dataclass(frozen=True, eq=False)
class Trace:
    """A finished pass: the output, and a range for every slot that holds under its cuts."""

    output: Enclosure
    lower: Floats
    upper: Floats
    sites: list[Site] = field(default_factory=list)


def parameters(op: Unary | Binary) -> tuple[float, float]:
    """Return the parameters p and q of an elementwise function."""
    return (op.p, op.q) if isinstance(op, Unary) else (0.0, 0.0)


def is_piecewise(op: Unary | Binary) -> bool:
    """Tell whether an elementwise function is piecewise linear."""
    return bool(kinks(op.function, *parameters(op)))


class Walk:
    """A program and its input set, ready for passes.

    A zonotope pass goes first. It gives `ranges`, with each operation's rounding, and it stands in
    for the operations that no variable reaches. `moving` lists the others.
    """

    def __init__(
        self, program: Program, source: Enclosure, settings: Settings, deadline: Deadline
    ) -> None:
        self.program, self.source, self.solver = program, source, settings.solver
        self.settings = settings
        box = Box(source.lower, source.upper)
        self.ranges = star_ranges(program, box, settings.arithmetic, deadline=deadline)
        self._plans: dict[bytes, tuple[list[tuple[int, Ints]], Ints]] = {}
        moving = np.zeros(len(program.ops), bool)
        self._last_use = np.zeros(len(program.ops), np.int64)
        for i, op in enumerate(program.ops):
            owners = self._owners(reads(op))
            self._last_use[owners] = i
            moved = source.forms.spread[op.positions] if isinstance(op, Load) else moving[owners]
            moving[i] = moved.any()
        self._last_use[self._owners(program.outputs.ravel())] = len(program.ops)
        self.moving: list[int] = np.flatnonzero(moving).tolist()
        self.is_smooth = not program.is_piecewise_linear(self.moving)
        #: For each non-linear operation, about how many variables it adds.
        self.errors = {
            i: self._bent(op)
            for i in self.moving
            if isinstance(op := program.ops[i], Unary | Binary)
        }

    def _bent(self, op: Unary | Binary) -> int:
        if isinstance(op, Binary) or not is_piecewise(op):
            return op.size
        bends = np.array(kinks(op.function, op.p, op.q))[:, None]
        return int(((self.ranges.lower[op.x] < bends) & (bends < self.ranges.upper[op.x])).sum())

    @property
    def overflowed(self) -> bool:
        """Whether the zonotope pass failed, so that no rounding error is known."""
        return not np.isfinite(self.ranges.slack).all()

    def _owners(self, slots: Ints) -> Ints:
        return np.searchsorted(self.program.first, slots, side="right") - 1

    def slots(self, i: int) -> slice:
        """Return the slots that operation i writes."""
        return slice(self.program.first[i], self.program.first[i + 1])

    def _still(self, slots: Ints) -> Enclosure:
        lower, upper = self.ranges.lower[slots], self.ranges.upper[slots]
        return Enclosure.of(
            Forms.constant(*midpoint_radius(lower, upper)), Predicate(), lower, upper
        )

    def gather(self, values: Values, slots: Ints) -> Enclosure:
        """Return the joint set of these slots, from the results of the operations so far."""
        if (plan := self._plans.get(key := slots.tobytes())) is None:
            owners = self._owners(slots)
            groups = [(i, slots[owners == i]) for i in np.unique(owners).tolist()]
            plan = self._plans[key] = groups, np.argsort(np.argsort(owners, kind="stable"))
        first = self.program.first
        parts = [
            values[i].take(own - first[i]) if i in values else self._still(own)
            for i, own in plan[0]
        ]
        return parts[0] if len(parts) == 1 else Enclosure.stack(parts).take(plan[1])

    def operands(self, op: Unary | Binary, values: Values, known: Predicate) -> list[Enclosure]:
        """Return an elementwise operation's operands, under the constraints that are `known`."""
        return [self.gather(values, slots).given(known) for slots in np.atleast_2d(op.x)]

    def linear(self, i: int, values: Values, source: Enclosure | None = None) -> Enclosure:
        """Apply a load, an affine map or a vector operation, none of which adds a constraint."""
        op = self.program.ops[i]
        if isinstance(op, Load):
            return (self.source if source is None else source).take(op.positions)
        if isinstance(op, Affine):
            terms = [
                self.gather(values, slots).mapped(weight, None if k else op.bias)
                for k, (weight, slots) in enumerate(op.terms)
            ]
            total = sum(terms[1:], terms[0])
        else:
            assert isinstance(op, Vector)
            total = linearised(op, self.gather(values, op.x.ravel()))
        return total.widened(self.ranges.slack[self.slots(i)])

    def store(self, values: Values, i: int, result: Enclosure) -> Values:
        """Return the results that operations after i still need, in a new dictionary."""
        limit = max(MAX_ENTRIES // len(result), 1)
        if isinstance(result.forms.generators, np.ndarray) and len(result.forms.variables) > limit:
            result = replace(result, forms=result.forms.reduced(limit * 3 // 4))
        return {k: v for k, v in {**values, i: result}.items() if self._last_use[k] > i}

    def output(self, values: Values, known: Predicate) -> Enclosure:
        """Return the set of the program's outputs, under the constraints that are `known`."""
        return self.gather(values, self.program.outputs.ravel()).given(known)

    def _tightened(
        self, op: Unary | Binary, operands: list[Enclosure], deadline: Deadline
    ) -> list[Enclosure]:
        """Get LP ranges for the units whose relaxation is widest, as far as time allows."""
        if deadline.passed or not operands[0].predicate.groups:
            return operands
        if self.is_smooth and operands[0].predicate.entries > HEURISTICS.lp_range_entries:
            return operands
        gap = gaps(op.function, operands, *parameters(op))
        units = np.argsort(-gap, kind="stable")[: np.count_nonzero(gap)]
        if not is_piecewise(op):
            units = units[
                np.cumsum(gap[units]) - gap[units] < HEURISTICS.lp_range_share * gap.sum()
            ]
        if not len(units):
            return operands
        rows = (units[:, None] + op.size * np.arange(len(operands))).ravel()
        both = Enclosure.stack(operands).tightened(rows, self.solver, deadline)
        sides = zip(*(b.reshape(len(operands), -1) for b in (both.lower, both.upper)), strict=True)
        return [x.given(both.predicate).within(*s) for x, s in zip(operands, sides, strict=True)]

    def _elementwise(
        self, i: int, operands: list[Enclosure], cuts: Sequence[Cut], room: float
    ) -> Site:
        op, slack = self.program.ops[i], self.ranges.slack[self.slots(i)]
        assert isinstance(op, Unary | Binary)
        if not is_piecewise(op):
            result = relax(op.function, operands, *parameters(op), slack=slack, max_rows=room)
            return Site(i, operands, result, None)
        state = Piecewise.of(op.function, operands, *parameters(op))
        for c in cuts if op.function is Fn2.MAXIMUM else ():
            state = replace(state, switch=cut(state.switch, c.unit, c.at, c.sign))
        return Site(i, operands, state.applied(slack, room), state)

    def run(
        self,
        deadline: Deadline,
        lp_seconds: float = 0.0,
        start: tuple[Floats, Floats] | None = None,
        cuts: Sequence[Cut] = (),
        split_ops: Container[int] = (),
    ) -> Trace | None:
        """Make one pass, or return None if the deadline comes first.

        Args:
            deadline: When to give up.
            lp_seconds: About how long LPs for pre-activation bounds may take in all. With cuts,
                they are solved only from the newest cut onward.
            start: Bounds on every slot that are known already.
            cuts: The half-spaces that the branch is restricted to.
            split_ops: The operations for which the trace keeps a `Site`.
        """
        lower, upper = (bound.copy() for bound in start or self.ranges[:2])
        values: Values = {}
        known, sites, to_come = self.source.predicate, [], len(self.errors)
        errors = sum(self.errors.values())
        rows = MAX_ENTRIES / max(errors + len(self.source.forms.variables), 1)
        for i in self.moving:
            if deadline.passed:
                return None
            op = self.program.ops[i]
            if isinstance(op, Unary | Binary):
                operands, here = self.operands(op, values, known), [c for c in cuts if c.op == i]
                for c in here if op.function is not Fn2.MAXIMUM else ():
                    operands[c.operand] = cut(operands[c.operand], c.unit, c.at, c.sign)
                if lp_seconds > 0 and (not cuts or i >= cuts[-1].op):
                    # Early errors compound, so early operations may take twice their share.
                    share = min(lp_seconds * 2 / (to_come + 1), deadline.left)
                    began = clock.now()
                    operands = self._tightened(op, operands, Deadline(share))
                    lp_seconds -= clock.now() - began
                for slots, x in zip(np.atleast_2d(op.x), operands, strict=True):
                    np.maximum.at(lower, slots, x.lower)
                    np.minimum.at(upper, slots, x.upper)
                room = rows * self.errors[i] / max(errors, 1)
                site = self._elementwise(i, operands, here, room)
                sites += [site] if i in split_ops else []
                result, to_come, errors = site.result, to_come - 1, errors - self.errors[i]
                rows -= max(len(result.predicate) - len(known), 0)
            else:
                result = self.linear(i, values)
            result = result.within(lower[self.slots(i)], upper[self.slots(i)])
            known &= result.predicate
            if known.is_impossible:
                return Trace(self._still(self.program.outputs.ravel()).given(known), lower, upper)
            lower[self.slots(i)], upper[self.slots(i)] = result.lower, result.upper
            values = self.store(values, i, result)
        return Trace(self.output(values, known), lower, upper, sites)
