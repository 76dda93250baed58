"""One branch's pass: the star under its cuts, watched for where its errors get out of hand."""

from copy import copy
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.engines.branching.cuts import Cut, narrow, ranges, with_cut
from starreach.engines.branching.duals import Slabs
from starreach.engines.star.folding import MAX_COLUMNS
from starreach.engines.star.passes import Pass
from starreach.graph.nodes import Binary, Unary
from starreach.graph.packed import Kind
from starreach.specs.property import Property

#: The share of a step's output that is fresh error, at which it is in trouble and at which it is lost.
TROUBLE, LOST = 0.2, 0.7


class Trouble(NamedTuple):
    """The generators that need narrowing, and the slabs that they were under."""

    rows: Array
    slabs: Slabs | None


class Walk:
    """A pass that can be forked, so that both halves of a branch share the steps before the cut."""

    def __init__(self, forward: Pass, cuts: tuple[Cut, ...], deadline: Deadline) -> None:
        self.forward, self._cuts, self._deadline = forward, cuts, deadline
        forward.state.control["fold_at"] = MAX_COLUMNS
        self.slabs: Slabs | None = None
        self.trouble: Trouble | None = None
        #: For each non-linear operation that sees the state: its index and the columns before it.
        self.marks: list[tuple[int, int]] = []
        self._worst = self._worst_before = 0.0
        self._step = self._folds = 0

    def fork(self, cut: Cut) -> "Walk":
        twin = copy(self)
        twin.forward, twin.marks = self.forward.fork(), self.marks.copy()
        twin._cuts = (*self._cuts, cut)
        return twin

    def reach(self, i: int) -> bool:
        """Run up to operation i, and take up the cuts that belong there."""
        if self._deadline.passed or not self.forward.run(i):
            return False
        if self.forward.folds != self._folds:  # the columns have new numbers
            self._folds, self.slabs, self.trouble, self.marks = self.forward.folds, None, None, []
        for cut in self._cuts:
            if cut.op == i:
                self.slabs = with_cut(self.slabs, self.forward, cut)
        self._cuts = tuple(cut for cut in self._cuts if cut.op > i)
        return not self.forward.failed

    def _relax(self, i: int) -> bool:
        forward, op = self.forward, self.forward.program.ops[i]
        assert isinstance(op, Unary | Binary)
        x, columns = op.x.ravel(), forward.columns
        if not forward.run(i, measure=True):
            return False
        _, start, width = forward.state.blocks[i].item()
        if start or not width:  # a front end sees only its own frame, so cuts tell it nothing
            return forward.run(i + 1)
        rows, values = forward.rows(x), forward.state.values
        if self.slabs is not None:
            facts = np.array([values[name][x] for name in ("centre", "error", "radius")]).T
            narrow(self.slabs, forward, rows, facts, forward.regions(i), 4 if op.x.ndim > 1 else 1)
            forward.adopt_regions(i)
        if not forward.run(i + 1):
            return False
        self.marks.append((i, columns))
        out = values[forward.program.first[i] : forward.program.first[i + 1]]
        share = (
            2 * (out["error"] + out["own"]).sum() / ((out["upper"] - out["lower"]).sum() + 1e-300)
        )
        if share > TROUBLE and max(self._worst, self._worst_before) <= TROUBLE:
            self.trouble = Trouble(rows, self.slabs)
        self._worst = max(self._worst, share)
        return True

    def advance(self, stop: int, *, persist: bool = False) -> bool:
        """Run up to `stop`. False on overflow, time-out or, unless `persist`, two lost steps."""
        packed, start = self.forward.packed, self.forward.op
        for i in (start + np.flatnonzero(packed.ops["kind"][start:stop] == Kind.CURVE)).tolist():
            if (step := packed.ops["step"][i]) != self._step:
                if min(self._worst, self._worst_before) > LOST and not persist:
                    return False
                self._step, self._worst, self._worst_before = step, 0.0, self._worst
                if self._worst_before <= TROUBLE:
                    self.trouble = None
            if not (self.reach(i) and self._relax(i)):
                return False
        return self.reach(stop)

    def finish(self, prop: Property, *, persist: bool = False) -> Floats:
        """Lower bounds on the atoms. Afterwards `trouble` is what to narrow next, if anything."""
        forward = self.forward
        if not self.advance(len(forward.packed.ops), persist=persist):
            return np.full(len(prop.bias), -np.inf)
        lower, generators = forward.bound(prop)
        if self.slabs is not None and not forward.failed:
            outputs = forward.packed.outputs
            cut = ranges(self.slabs, forward, outputs, prop.weight, forward.rows(outputs))[:, 0]
            lower = np.fmax(lower, np.nextafter(cut + prop.bias, -np.inf))
        if self.trouble is None or self._worst < LOST:
            worst = prop.clause == prop.clause_margins(lower).argmin()
            self.trouble = Trouble(generators[worst].astype(forward.state.arena.dtype), self.slabs)
        return lower
