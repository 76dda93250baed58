"""A DeepPoly pass. It runs in step with a star or interval pass, and each tightens the other."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints, runs
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY, down, gamma
from starreach.engines.domains.deeppoly.substitution import Relaxation, Rounding, substitute
from starreach.engines.domains.deeppoly.triage import Triage, straddles
from starreach.engines.domains.deeppoly.vectors import Linearisations
from starreach.engines.domains.zonotope.clauses import Clauses
from starreach.engines.domains.zonotope.passes import Pass, problem_sources
from starreach.engines.problem import Problem
from starreach.ir.nodes import Binary, Unary
from starreach.ir.packed import Kind, Packed
from starreach.relaxations import dac, planes
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.planes import LinearRelaxation
from starreach.relaxations.polygon import DL, KX, KY, SL, XL, XU, YL, YU

#: Forms substituted together: enough for BLAS, few enough to stay in cache.
CHUNK = 192
#: A value this narrow has nothing to gain from substitution.
FLAT = 1e-5
NO_ROWS = np.empty(0, np.int64)

Transformer = Callable[[Fn | Fn2, Floats, float, float], tuple[LinearRelaxation, LinearRelaxation]]
TRANSFORMERS: dict[str, Transformer] = {"joint": planes.planes, "dac": dac.planes}


def _rounding(packed: Packed) -> Rounding:
    """A coefficient gathers a product from each result that reads its value, and from the form."""
    ops = packed.ops
    results = np.where(ops["dense"] | (ops["kind"] == Kind.VECTOR), ops["size"], 1)
    results[ops["kind"] == Kind.LOAD] = 0
    fan_out = np.bincount(packed.reads, np.repeat(results, ops["read_count"])).max(initial=0)
    repeats = np.bincount(packed.outputs).max(initial=0)
    return Rounding(
        gamma(int(fan_out) + repeats + packed.widest + 8), gamma(len(ops) + 2 * packed.widest + 8)
    )


class DeepPoly:
    """Planes for every non-linear value of a program over a box.

    With a `triage`, substitution narrows only the ranges that it chooses.
    """

    def __init__(
        self, problem: Problem, dtype: type[np.floating], triage: Triage | None = None
    ) -> None:
        self._triage = triage
        settings = self._settings = problem.settings
        self.prop, self._clauses = problem.prop, Clauses(problem.program, problem.prop)
        self._sources = problem_sources(problem)
        self.forward = Pass(
            problem.program,
            self._sources,
            dtype=dtype,
            arithmetic=settings.arithmetic,
            variables=settings.uses_star,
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
        self._forms = np.zeros((packed.homes.max() + 1) * CHUNK)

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

    def relaxation(self) -> Relaxation:
        """With planes for all that has been measured."""
        ops, regions = self._packed.ops, self.forward.state.regions
        transformer = TRANSFORMERS[self._settings.transformers]
        while self._waiting:
            (function, p, q), waiting = self._waiting.popitem()
            at = runs(ops["curves"][waiting], ops["size"][waiting])
            self.planes[at] = np.transpose(transformer(function, regions[at], p, q), (2, 0, 1))
        return Relaxation(self.forward.state.values, self.planes, self._vectors, self._sources)

    def opaque(self) -> Bools:
        """For each finished operation, whether substitution stops at its intervals."""
        self._catch_up()
        done = self.forward.op
        opaque = self._flat[:done].copy()
        if self._settings.depth is not None and done:
            steps = self._packed.ops["step"][:done]
            opaque |= steps < steps[-1] - self._settings.depth
        return opaque

    def _substitute(
        self,
        relaxed: Relaxation,
        starts: Ints,
        slots: Ints,
        weights: Floats,
        deadline: Deadline,
        kept_rows: Ints = NO_ROWS,
    ) -> tuple[Floats, Floats]:
        """For each k, a lower bound on Σ weights[j] · slot[slots[j]], for j from starts[k] to
        starts[k + 1], which is −inf if there was no time. Then the coefficients that were kept."""
        packed, opaque, count = self._packed, self.opaque(), len(starts) - 1
        height, parts = kept_rows.max(initial=-1) + 1, []
        bounds, form = np.full(count, -np.inf), np.repeat(np.arange(count), np.diff(starts))
        edges = np.linspace(0, count, -(-count // CHUNK) + 1).astype(int).tolist()
        for first, last in pairwise(edges):
            if first and deadline.passed:
                break
            part, size = slice(starts[first], starts[last]), last - first
            forms = self._forms[: len(self._forms) // CHUNK * size].reshape(-1, size)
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
        relaxed: Relaxation | None = None,
        deadline: Deadline | None = None,
    ) -> tuple[Floats, Floats]:
        """After `run`: bounds on these atoms, and a column for each with the coefficients that its
        form had. Those on slot s are in row kept_rows[s], unless that is −1."""
        table = self._clauses.table
        counts = table.terms[atoms + 1] - table.terms[atoms]
        terms, starts = runs(table.terms[atoms], counts), np.r_[0, np.cumsum(counts)]
        forms = starts, table.slots[terms], table.weights[terms]
        bounds, kept = self._substitute(
            relaxed or self.relaxation(), *forms, deadline or Deadline(), kept_rows
        )
        return down(bounds + table.bias[atoms]), kept

    def _tighten(
        self, op: Unary | Binary, regions: Floats, wide: Bools, deadline: Deadline
    ) -> None:
        """Substitute for the sides of each region that bound its `wide` operands."""
        x = np.atleast_2d(op.x)
        if not wide.any():
            return
        one, zero, kx, ky = np.ones(op.size), np.zeros(op.size), regions[:, KX], regions[:, KY]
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
        regions[rows, columns] = np.maximum(regions[rows, columns], bounds[: len(rows)])
        regions[rows, columns + 1] = np.minimum(regions[rows, columns + 1], -bounds[len(rows) :])

    def _narrow(self, i: int, op: Unary | Binary, deadline: Deadline) -> None:
        regions = self.forward.regions(i)
        if self._triage is None:
            wide = regions[:, [XU, YU]] - regions[:, [XL, YL]] > FLAT
            if (chosen := straddles(op, regions)) is not None:
                wide &= chosen[:, None]
            self._tighten(op, regions, wide, deadline)
        elif (chosen := self._triage.choose(i, op, regions)) is not None:
            wide = (regions[:, [XU, YU]] > regions[:, [XL, YL]]) & chosen[:, None]
            self._tighten(op, regions, wide, deadline)
            self._triage.note(i, op, regions)

    def run(self, deadline: Deadline, narrowing: Deadline | None = None) -> bool:
        """False on overflow or when time is up. After `narrowing`, ranges are the pass's own."""
        forward, narrowing = self.forward, narrowing or deadline
        for i in np.flatnonzero(self._packed.ops["kind"] == Kind.ELEMENTWISE).tolist():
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
        """After `run`: a lower bound on each clause, the forward pass's or a better one.

        Of very many clauses, those that the pass has taken above `enough` are left at that.
        """
        table, lower = self._clauses.table, self.forward.lower.copy()
        if not self.finished:
            return lower
        chosen = (lower <= enough) | (len(table.bias) <= CHUNK)
        atoms = np.flatnonzero(chosen[self.prop.clause])
        self.atom_bounds[atoms], _ = self.traced(atoms, deadline=deadline)
        return np.asarray(np.maximum(lower, self.prop.clause_margins(self.atom_bounds)))
