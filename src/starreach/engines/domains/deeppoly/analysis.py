"""The DeepPoly abstract domain, run in step with a zonotope pass so that each tightens the other.

Each non-linear value gets one plane under it and one over it. A linear form is bounded by
substituting those planes back towards the input (Singh, Gehr, Püschel and Vechev, "An Abstract
Domain for Certifying Neural Networks", POPL 2019; and as CROWN, Zhang, Weng, Chen, Hsieh and
Daniel, "Efficient Neural Network Robustness Certification with General Activation Functions",
NeurIPS 2018). The zonotope pauses before each elementwise function, back-substitution tightens its
pre-activation bounds, and the zonotope goes on from those.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints, runs
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY, down, gamma
from starreach.engines.domains.deep_networks import Triage, straddles
from starreach.engines.domains.deeppoly.substitution import (
    Linearisations,
    RelaxedProgram,
    Rounding,
    substitute,
)
from starreach.engines.domains.zonotope.clauses import Clauses
from starreach.engines.domains.zonotope.passes import ZonotopePass, problem_sources
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.ir.nodes import Binary, Unary
from starreach.ir.packed import OpKind, Packed
from starreach.relaxations import dac, planes
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.planes import LinearRelaxation
from starreach.relaxations.polygon import DL, KX, KY, SL, XL, XU, YL, YU

NO_ROWS = np.empty(0, np.int64)

Transformer = Callable[[Fn | Fn2, Floats, float, float], tuple[LinearRelaxation, LinearRelaxation]]
TRANSFORMERS: dict[str, Transformer] = {"joint": planes.planes, "dac": dac.planes}


def _rounding(packed: Packed) -> Rounding:
    """Count the longest sums of a back-substitution, as docs/rounding.md does.

    A coefficient gathers a product from each result that reads its value, and from the form.
    """
    ops = packed.ops
    results = np.where(ops["dense"] | (ops["kind"] == OpKind.VECTOR), ops["size"], 1)
    results[ops["kind"] == OpKind.LOAD] = 0
    fan_out = np.bincount(packed.reads, np.repeat(results, ops["read_count"])).max(initial=0)
    repeats = np.bincount(packed.outputs).max(initial=0)
    return Rounding(
        gamma(int(fan_out) + repeats + packed.widest + 8), gamma(len(ops) + 2 * packed.widest + 8)
    )


class DeepPoly:
    """The linear relaxations of a whole program on a problem's set of inputs.

    Args:
        problem: The program, the set and the property.
        dtype: The type of the zonotope's generators.
        triage: Chooses which pre-activation bounds to tighten. Without it, all are that can gain.

    Attributes:
        forward: The zonotope pass.
        planes: The relaxations, [element, UNDER or OVER, (a, b, low, high)].
        atom_bounds: After `bound`, a lower bound on each atom that was substituted.
    """

    def __init__(
        self, problem: Problem, dtype: type[np.floating], triage: Triage | None = None
    ) -> None:
        self._triage = triage
        settings = self._settings = problem.settings
        self.prop, self._clauses = problem.prop, Clauses(problem.program, problem.prop)
        self._sources = problem_sources(problem)
        self.forward = ZonotopePass(
            problem.program,
            self._sources,
            dtype=dtype,
            arithmetic=settings.arithmetic,
            symbols=settings.uses_star,
            keep_preactivations=True,
            clauses=self._clauses,
        )
        packed = self._packed = self.forward.packed
        self.planes = np.empty((packed.elementwise_count, 2, 4))
        self._vectors = Linearisations.blank(packed)
        self.forward.listener = partial(self._vectors.keep, packed)
        self.atom_bounds = np.full(len(problem.prop.bias), -np.inf)
        self._flat = np.zeros(len(packed.ops), np.bool_)
        self._seen, self._underflow = 0, 0.0
        self._rounding = _rounding(packed)
        #: The measured operations that have no planes yet, by their function and its parameters.
        self._waiting: dict[tuple[Fn | Fn2, float, float], list[int]] = {}
        self._forms = np.zeros((packed.homes.max() + 1) * HEURISTICS.substitution_batch)

    def _catch_up(self) -> None:
        """Note which of the newly finished operations are as good as constants."""
        done, first = self.forward.op, self.forward.program.first
        if done > self._seen:
            v = self.forward.state.values[first[self._seen] : first[done]]
            starts = first[self._seen : done] - first[self._seen]
            size = np.maximum(-v["lower"], v["upper"])
            widest = np.maximum.reduceat(v["upper"] - v["lower"], starts)
            self._flat[self._seen : done] = widest <= 1e-9 * np.maximum.reduceat(size, starts)
            self._underflow += TINY * float((size + 1).sum())
            self._seen = done

    def relaxation(self) -> RelaxedProgram:
        """Relax every operation that has been measured, and return the relaxed program."""
        ops, preactivations = self._packed.ops, self.forward.state.preactivations
        transformer = TRANSFORMERS[self._settings.transformers]
        while self._waiting:
            (function, p, q), waiting = self._waiting.popitem()
            at = runs(ops["elements"][waiting], ops["size"][waiting])
            self.planes[at] = np.transpose(
                transformer(function, preactivations[at], p, q), (2, 0, 1)
            )
        return RelaxedProgram(self.forward.state.values, self.planes, self._vectors, self._sources)

    def opaque(self) -> Bools:
        """Tell for each finished operation whether back-substitution stops at its intervals."""
        self._catch_up()
        done = self.forward.op
        opaque = self._flat[:done].copy()
        if self._settings.depth is not None and done:
            steps = self._packed.ops["step"][:done]
            opaque |= steps < steps[-1] - self._settings.depth
        return opaque

    def _substitute(
        self,
        relaxed: RelaxedProgram,
        starts: Ints,
        slots: Ints,
        weights: Floats,
        deadline: Deadline,
        kept_rows: Ints = NO_ROWS,
    ) -> tuple[Floats, Floats]:
        """Bound linear forms from below, in batches.

        Args:
            relaxed: The relaxations to substitute.
            starts: Form k is Σ weights[j]·slot[slots[j]], for j from starts[k] to starts[k + 1].
            slots: The slot of each term.
            weights: The weight of each term.
            deadline: After it, the remaining batches get −inf.
            kept_rows: As in `traced`.

        Returns:
            The bounds, and the coefficients that were kept.
        """
        packed, opaque, count = self._packed, self.opaque(), len(starts) - 1
        height, parts = kept_rows.max(initial=-1) + 1, []
        bounds, form = np.full(count, -np.inf), np.repeat(np.arange(count), np.diff(starts))
        batch = HEURISTICS.substitution_batch
        edges = np.linspace(0, count, -(-count // batch) + 1).astype(int).tolist()
        for first, last in pairwise(edges):
            if first and deadline.passed:
                break
            part, size = slice(starts[first], starts[last]), last - first
            forms = self._forms[: len(self._forms) // batch * size].reshape(-1, size)
            np.add.at(forms, (packed.homes[slots[part]], form[part] - first), weights[part])
            bounds[first:last] = -self._underflow
            out = bounds[first:last]
            parts.append(kept := np.zeros((height, size)))
            substitute(
                packed, relaxed, opaque, slots[part], forms, out, self._rounding, kept, kept_rows
            )
        with np.errstate(all="ignore"):
            v = relaxed.values[slots]
            mass = np.abs(weights) * np.maximum(-v["lower"], v["upper"])
            bounds -= self._rounding.coefficient * np.bincount(form, mass, count)
        kept = np.hstack([np.empty((height, 0)), *parts])
        return np.where(np.isfinite(bounds), bounds, -np.inf), kept

    def traced(
        self,
        atoms: Ints,
        kept_rows: Ints = NO_ROWS,
        relaxed: RelaxedProgram | None = None,
        deadline: Deadline | None = None,
    ) -> tuple[Floats, Floats]:
        """Bound some atoms after `run`, and keep their forms' coefficients on chosen slots.

        Args:
            atoms: The indices of the atoms.
            kept_rows: For each slot, the row that gets its coefficients, or −1.
            relaxed: Relaxations to use in place of the analysis's own.
            deadline: When to stop.

        Returns:
            The bounds, and the coefficients [row, atom].
        """
        table = self._clauses.table
        counts = table.terms[atoms + 1] - table.terms[atoms]
        terms, starts = runs(table.terms[atoms], counts), np.r_[0, np.cumsum(counts)]
        forms = starts, table.slots[terms], table.weights[terms]
        bounds, kept = self._substitute(
            relaxed or self.relaxation(), *forms, deadline or Deadline(), kept_rows
        )
        return down(bounds + table.bias[atoms]), kept

    def _tighten(
        self, op: Unary | Binary, preactivations: Floats, wide: Bools, deadline: Deadline
    ) -> None:
        """Tighten an operation's pre-activation bounds in place, by back-substitution.

        `wide` [element, operand] chooses the operands. Where both are chosen, so are their
        diagonals.
        """
        x = np.atleast_2d(op.x)
        if not wide.any():
            return
        one, zero, kx, ky = (
            np.ones(op.size),
            np.zeros(op.size),
            preactivations[:, KX],
            preactivations[:, KY],
        )
        sides = [(XL, wide[:, 0], one, zero), (YL, wide[:, 1], zero, one)]
        if self._settings.transformers != "dac":
            both = wide[:, 0] & wide[:, 1]
            sides += [(SL, both, kx, ky), (DL, both, kx, -ky)]
        rows = np.concatenate([np.flatnonzero(chosen) for _, chosen, _, _ in sides])
        columns = np.concatenate([np.full(chosen.sum(), column) for column, chosen, _, _ in sides])
        weights = np.hstack([np.array([a, b])[:, chosen] for _, chosen, a, b in sides])
        slots, weights = np.tile(x[[0, -1]][:, rows].T.ravel(), 2), weights.T.ravel()
        starts = np.arange(0, len(slots) + 1, 2)
        weights = np.concatenate([weights, -weights])
        bounds, _ = self._substitute(self.relaxation(), starts, slots, weights, deadline)
        preactivations[rows, columns] = np.maximum(
            preactivations[rows, columns], bounds[: len(rows)]
        )
        preactivations[rows, columns + 1] = np.minimum(
            preactivations[rows, columns + 1], -bounds[len(rows) :]
        )

    def _narrow(self, i: int, op: Unary | Binary, deadline: Deadline) -> None:
        """Choose which of operation i's pre-activation bounds can gain, and tighten those."""
        preactivations = self.forward.preactivations(i)
        if self._triage is None:
            widths = preactivations[:, [XU, YU]] - preactivations[:, [XL, YL]]
            wide = widths > HEURISTICS.substitution_min_width
            if (chosen := straddles(op, preactivations)) is not None:
                wide &= chosen[:, None]
            self._tighten(op, preactivations, wide, deadline)
        elif (chosen := self._triage.choose(i, op, preactivations)) is not None:
            wide = (preactivations[:, [XU, YU]] > preactivations[:, [XL, YL]]) & chosen[:, None]
            self._tighten(op, preactivations, wide, deadline)
            self._triage.note(i, op, preactivations)

    def run(self, deadline: Deadline, narrowing: Deadline | None = None) -> bool:
        """Relax the whole program. False means overflow, or that the deadline passed.

        Once `narrowing` has passed, pre-activation bounds are the zonotope's alone.
        """
        forward, narrowing = self.forward, narrowing or deadline
        for i in np.flatnonzero(self._packed.ops["kind"] == OpKind.ELEMENTWISE).tolist():
            op = forward.program.ops[i]
            assert isinstance(op, Unary | Binary)
            if deadline.passed or not forward.run(i, measure=True):
                return False
            if not narrowing.passed:
                self._narrow(i, op, narrowing)
            parameters = (op.p, op.q) if isinstance(op, Unary) else (0.0, 0.0)
            self._waiting.setdefault((op.function, *parameters), []).append(i)
        self.relaxation()
        return forward.finish(deadline)

    @property
    def finished(self) -> bool:
        return not self.forward.failed and self.forward.op == len(self._packed.ops)

    def bound(self, deadline: Deadline, enough: float) -> Floats:
        """Bound each clause after `run`, by the zonotope or by back-substitution if that is better.

        Of very many clauses, those that the zonotope has taken above `enough` are left at that.
        """
        table, lower = self._clauses.table, self.forward.lower.copy()
        if not self.finished:
            return lower
        chosen = (lower <= enough) | (len(table.bias) <= HEURISTICS.substitution_batch)
        atoms = np.flatnonzero(chosen[self.prop.clause])
        self.atom_bounds[atoms], _ = self.traced(atoms, deadline=deadline)
        return np.asarray(np.maximum(lower, self.prop.clause_margins(self.atom_bounds)))
