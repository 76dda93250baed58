"""One branch's pass: the star under its cuts, watched for where its errors get out of hand."""

from copy import copy
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.engines.branching.hyperplanes.bands import BandCut
from starreach.engines.branching.hyperplanes.duals import Slabs
from starreach.engines.branching.hyperplanes.slabs import (
    StateCut,
    narrow,
    ranges,
    reaches,
    with_cut,
)
from starreach.engines.domains.zonotope.order_reduction import MAX_COLUMNS
from starreach.engines.domains.zonotope.passes import Pass
from starreach.ir.packed import Kind
from starreach.properties.linear import Property
from starreach.solvers.matrices import dense

#: A step is in trouble, and then lost, when fresh error makes up these shares of an output.
TROUBLE, LOST = 0.2, 0.7
#: Behind a front end, whose errors no cut of the state can narrow, trouble starts sooner.
EARLY_TROUBLE = 0.12
#: This many of the weakest clauses are bounded under the slabs.
MAX_CLAUSES = 64


class Trouble(NamedTuple):
    """The generators that need narrowing, and the slabs that they were under."""

    rows: Array
    slabs: Slabs | None


class CutPass:
    """A pass that can be forked, so that both halves of a branch share the steps before the cut."""

    def __init__(self, forward: Pass, cuts: tuple[StateCut, ...], deadline: Deadline) -> None:
        self.forward, self._cuts, self._deadline = forward, cuts, deadline
        forward.state.control["fold_at"] = MAX_COLUMNS
        self.slabs: Slabs | None = None
        self.trouble: Trouble | None = None
        #: For each non-linear operation that sees the state: its index and the columns before it.
        self.marks: list[tuple[int, int]] = []
        self._rough = self._rough_before = 0.0  # the worst of this step and of the one before
        self._step = self._folds = 0
        self._tolerated = TROUBLE
        #: The operands of the last mark.
        self._operands: Trouble | None = None
        self._bands = [cut for cut in cuts if isinstance(cut, BandCut)]
        for cut in self._bands:
            cut.impose(forward)

    def fork(self, cut: StateCut) -> "CutPass":
        twin = copy(self)
        twin.forward, twin.marks = self.forward.fork(), self.marks.copy()
        twin._cuts = (*self._cuts, cut)
        return twin

    @np.errstate(all="ignore")
    def _weighted(self, i: int, operands: Trouble) -> Trouble:
        """The operands of a finished operation, each pair as long as the error that it caused.

        Those of a curve that is about to run count as much, as that error grows there.
        """
        forward, ops = self.forward, self.forward.packed.ops
        op, rows = ops[i], operands.rows
        results = forward.state.values[op["first"] :][: op["size"]]
        lengths = reaches(rows, forward.balls).reshape(-1, op["size"]).sum(axis=0)
        weights = np.resize((results["own"] + results["error"]) / (lengths + 1e-30), len(rows))
        rows = rows * weights[:, None].astype(rows.dtype)
        if forward.op == len(ops) or ops["kind"][forward.op] != Kind.ELEMENTWISE:
            return operands._replace(rows=rows)
        coming = forward.rows(forward.operands(forward.op))
        parts = np.pad(rows, ((0, 0), (0, coming.shape[1] - rows.shape[1]))), coming
        return Trouble(np.vstack([p / (np.linalg.norm(p) + 1e-30) for p in parts]), self.slabs)

    def _narrow(self, i: int, rows: Array) -> None:
        forward = self.forward
        if self.slabs is not None:
            x, regions = forward.operands(i), forward.regions(i)
            narrow(self.slabs, forward, rows, forward.state.values, x, regions)

    def _reach(self, i: int, measure: bool) -> bool:
        """Run up to operation i, and take up the cuts that belong there."""
        if self._deadline.passed or not self.forward.run(i, measure=measure):
            return False
        if self.forward.folds != self._folds:  # the columns have new numbers
            self._folds, self.slabs, self.trouble, self.marks = self.forward.folds, None, None, []
        if self.marks:
            self._rough = max(self._rough, self.forward.state.blocks[self.marks[-1][0]]["rough"])
            if self._rough > self._tolerated and self.trouble is None and self._operands:
                self.trouble = self._weighted(self.marks[-1][0], self._operands)
        for cut in [cut for cut in self._cuts if cut.op == i]:
            self.slabs = with_cut(self.slabs, self.forward, cut)
        self._cuts = tuple(cut for cut in self._cuts if cut.op > i)
        return not self.forward.failed

    def advance(self, stop: int, *, persist: bool = False) -> bool:
        """Run up to `stop`. False on overflow, time-out or, unless `persist`, two lost steps."""
        forward, ops = self.forward, self.forward.packed.ops
        curves = forward.op + np.flatnonzero(ops["kind"][forward.op : stop] == Kind.ELEMENTWISE)
        for i, step in zip(curves.tolist(), ops["step"][curves].tolist(), strict=True):
            bands = sorted({cut.op for cut in self._bands if forward.op < cut.op < i})
            if not (all(self._reach(at, False) for at in bands) and self._reach(i, measure=True)):
                return False
            block = forward.state.blocks[i]
            if block["local"] or not block["width"]:  # only its own bands' cuts tell a frame more
                self._tolerated = EARLY_TROUBLE if block["local"] else self._tolerated
                if bands:
                    self._narrow(i, forward.rows(forward.operands(i)))
                continue
            x = forward.operands(i)
            if step != self._step:
                if min(self._rough, self._rough_before) > LOST and not persist:
                    return False
                if self._rough <= self._tolerated:
                    self.trouble = None
                self._step, self._rough, self._rough_before = step, 0.0, self._rough
            self.marks.append((i, forward.columns))
            self._operands = Trouble(forward.rows(x), self.slabs)
            self._narrow(i, self._operands.rows)
        return self._reach(stop, measure=False)

    def finish(self, prop: Property, known: Floats) -> Floats:
        """Lower bounds on the clauses. Afterwards `trouble` is what to narrow next, if anything."""
        forward = self.forward
        if not self.advance(len(forward.packed.ops)):
            return known
        lower = np.maximum(forward.lower, known)
        if self.slabs is not None:
            weakest = np.zeros(len(lower), np.bool_)
            weakest[np.argsort(lower, kind="stable")[:MAX_CLAUSES]] = True
            part = prop.only(weakest)
            outputs = np.unique(part.entries[1])
            slots, weight = forward.packed.outputs[outputs], dense(part.weight[:, outputs])
            if len(slots):
                cut = ranges(self.slabs, forward, slots, weight, forward.rows(slots))[:, 0]
                atoms = np.fmax(np.nextafter(cut + part.bias, -np.inf), -np.inf)
                lower[weakest] = np.maximum(lower[weakest], part.clause_margins(atoms))
        if self.trouble is None or self._rough < LOST:
            row = forward.clause_row(int(lower.argmin()))
            self.trouble = Trouble(row[None].astype(forward.state.arena.dtype), self.slabs)
        return known if forward.failed else lower
