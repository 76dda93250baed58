"""One branch's pass: the zonotope under the branch's cuts.

Before each elementwise function, the pass tightens the pre-activation bounds under its slabs. It
also notes where its errors begin to grow, which is where `choice` will aim the next split.
"""

from copy import copy
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.engines.branching.hyperplanes.duals import Slabs
from starreach.engines.branching.hyperplanes.slabs import (
    BandCut,
    StateCut,
    narrow,
    ranges,
    supports,
    with_cut,
)
from starreach.engines.domains.zonotope.passes import ZonotopePass
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.packed import OpKind
from starreach.properties.linear import Property
from starreach.solvers.matrices import dense


class SplitTarget(NamedTuple):
    """The generators that the next split should narrow, and the slabs that they were under."""

    rows: Array
    slabs: Slabs | None


class CutPass:
    """A pass that can be forked, so that both halves of a branch share the steps before the cut."""

    def __init__(
        self, forward: ZonotopePass, cuts: tuple[StateCut, ...], deadline: Deadline
    ) -> None:
        self.forward, self._cuts, self._deadline = forward, cuts, deadline
        forward.state.control["reduce_at"] = HEURISTICS.max_symbols
        self.slabs: Slabs | None = None
        self.target: SplitTarget | None = None
        #: For each non-linear operation that sees the state: its index and the symbols before it.
        self.marks: list[tuple[int, int]] = []
        #: The largest share of new error in an output, in this time step and in the one before.
        self._error_share = self._error_share_before = 0.0
        self._step = self._reductions = 0
        self._tolerated = HEURISTICS.first_error_share
        #: The operands of the last mark.
        self._operands: SplitTarget | None = None
        self._bands = [cut for cut in cuts if isinstance(cut, BandCut)]
        for cut in self._bands:
            cut.impose(forward)

    def fork(self, cut: StateCut) -> "CutPass":
        twin = copy(self)
        twin.forward, twin.marks = self.forward.fork(), self.marks.copy()
        twin._cuts = (*self._cuts, cut)
        return twin

    @np.errstate(all="ignore")
    def _weighted(self, i: int, operands: SplitTarget) -> SplitTarget:
        """Scale the operands of a finished operation by the error that each unit made.

        The operands of an elementwise function that is about to run count as much, since that
        error grows there.
        """
        forward, ops = self.forward, self.forward.packed.ops
        op, rows = ops[i], operands.rows
        results = forward.state.values[op["first"] :][: op["size"]]
        lengths = supports(rows, forward.balls).reshape(-1, op["size"]).sum(axis=0)
        weights = np.resize((results["own"] + results["error"]) / (lengths + 1e-30), len(rows))
        rows = rows * weights[:, None].astype(rows.dtype)
        if forward.op == len(ops) or ops["kind"][forward.op] != OpKind.ELEMENTWISE:
            return operands._replace(rows=rows)
        coming = forward.rows(forward.operands(forward.op))
        parts = np.pad(rows, ((0, 0), (0, coming.shape[1] - rows.shape[1]))), coming
        return SplitTarget(np.vstack([p / (np.linalg.norm(p) + 1e-30) for p in parts]), self.slabs)

    def _narrow(self, i: int, rows: Array) -> None:
        forward = self.forward
        if self.slabs is not None:
            x, preactivations = forward.operands(i), forward.preactivations(i)
            narrow(self.slabs, forward, rows, forward.state.values, x, preactivations)

    def _run_to(self, i: int, measure: bool) -> bool:
        """Run up to operation i, and take up the cuts that belong there."""
        if self._deadline.passed or not self.forward.run(i, measure=measure):
            return False
        if self.forward.reductions != self._reductions:  # The noise symbols have new numbers.
            self._reductions, self.slabs, self.target, self.marks = (
                self.forward.reductions,
                None,
                None,
                [],
            )
        if self.marks:
            self._error_share = max(
                self._error_share, self.forward.state.blocks[self.marks[-1][0]]["error_share"]
            )
            if self._error_share > self._tolerated and self.target is None and self._operands:
                self.target = self._weighted(self.marks[-1][0], self._operands)
        for cut in [cut for cut in self._cuts if cut.op == i]:
            self.slabs = with_cut(self.slabs, self.forward, cut)
        self._cuts = tuple(cut for cut in self._cuts if cut.op > i)
        return not self.forward.failed

    def advance(self, stop: int, *, persist: bool = False) -> bool:
        """Run up to operation `stop`.

        Returns:
            False on an overflow or a time-out or, unless `persist`, if the bounds blow up in two
            time steps in a row.

        Raises:
            EmptyBranch: No input meets the cuts.
        """
        forward, ops = self.forward, self.forward.packed.ops
        functions = forward.op + np.flatnonzero(
            ops["kind"][forward.op : stop] == OpKind.ELEMENTWISE
        )
        for i, step in zip(functions.tolist(), ops["step"][functions].tolist(), strict=True):
            bands = sorted({cut.op for cut in self._bands if forward.op < cut.op < i})
            if not (all(self._run_to(at, False) for at in bands) and self._run_to(i, measure=True)):
                return False
            block = forward.state.blocks[i]
            if block["local"] or not block["width"]:  # Only a band's cut can narrow a frame.
                if block["local"]:
                    self._tolerated = HEURISTICS.front_end_error_share
                if bands:
                    self._narrow(i, forward.rows(forward.operands(i)))
                continue
            x = forward.operands(i)
            if step != self._step:
                if (
                    min(self._error_share, self._error_share_before) > HEURISTICS.blow_up_share
                    and not persist
                ):
                    return False
                if self._error_share <= self._tolerated:
                    self.target = None
                self._step, self._error_share, self._error_share_before = (
                    step,
                    0.0,
                    self._error_share,
                )
            self.marks.append((i, forward.columns))
            self._operands = SplitTarget(forward.rows(x), self.slabs)
            self._narrow(i, self._operands.rows)
        return self._run_to(stop, measure=False)

    def finish(self, prop: Property, known: Floats) -> Floats:
        """Run to the end, set `target`, and return bounds on the clauses, no lower than `known`."""
        forward = self.forward
        if not self.advance(len(forward.packed.ops)):
            return known
        lower = np.maximum(forward.lower, known)
        if self.slabs is not None:
            weakest = np.zeros(len(lower), np.bool_)
            weakest[np.argsort(lower, kind="stable")[: HEURISTICS.max_constrained_clauses]] = True
            part = prop.only(weakest)
            outputs = np.unique(part.entries[1])
            slots, weight = forward.packed.outputs[outputs], dense(part.weight[:, outputs])
            if len(slots):
                cut = ranges(self.slabs, forward, slots, weight, forward.rows(slots))[:, 0]
                atoms = np.fmax(np.nextafter(cut + part.bias, -np.inf), -np.inf)
                lower[weakest] = np.maximum(lower[weakest], part.clause_margins(atoms))
        if self.target is None or self._error_share < HEURISTICS.blow_up_share:
            row = forward.clause_row(int(lower.argmin()))
            self.target = SplitTarget(row[None].astype(forward.state.arena.dtype), self.slabs)
        return known if forward.failed else lower
