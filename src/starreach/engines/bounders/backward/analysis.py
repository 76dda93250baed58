"""A DeepPoly pass. It runs in step with a star or interval pass, and each tightens the other."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY, gamma
from starreach.engines.bounders.backward.substitution import substitute
from starreach.engines.bounders.backward.vectors import Linearisations
from starreach.engines.bounders.zonotope.clauses import Clauses
from starreach.engines.bounders.zonotope.passes import Pass
from starreach.engines.problem import Problem
from starreach.graph.nodes import Binary, Unary
from starreach.graph.packed import Kind
from starreach.relaxations import dac, planes
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.planes import Strip
from starreach.relaxations.polygon import DL, KX, KY, SL, XL, XU, YL, YU

#: Forms substituted together: enough for BLAS, few enough to stay in cache.
CHUNK = 192
#: A value this narrow has nothing to gain from substitution.
FLAT = 1e-5

Transformer = Callable[[Fn | Fn2, Floats, float, float], tuple[Strip, Strip]]
TRANSFORMERS: dict[str, Transformer] = {"joint": planes.planes, "dac": dac.planes}


class DeepPoly:
    """Planes for every non-linear value of a program over a box."""

    def __init__(self, problem: Problem, dtype: type[np.floating]) -> None:
        settings = self._settings = problem.settings
        self._prop, self._clauses = problem.prop, Clauses(problem.program, problem.prop)
        self.forward = Pass(
            problem.program,
            problem.box,
            dtype=dtype,
            arithmetic=settings.arithmetic,
            variables=settings.uses_star,
            keep_regions=True,
            clauses=self._clauses,
        )
        packed = self._packed = self.forward.packed
        self.planes = np.empty((packed.curve_count, 2, 4))
        self._vectors = Linearisations.blank(packed)
        self.forward.listener = partial(self._vectors.keep, packed)
        self._flat = np.zeros(len(packed.ops), np.bool_)
        self._seen, self._underflow = 0, 0.0
        self._rounding = gamma(len(packed.reads) + 2 * len(packed.slots))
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

    def lower_bounds(
        self, starts: Ints, slots: Ints, weights: Floats, deadline: Deadline
    ) -> Floats:
        """For each k, a lower bound on Σ weights[j] · slot[slots[j]], for j from starts[k] to
        starts[k + 1]. Those that there is no time for are −inf."""
        packed, state, done = self._packed, self.forward.state, self.forward.op
        self._catch_up()
        opaque = self._flat[:done].copy()
        if self._settings.depth is not None and done:
            steps = packed.ops["step"][:done]
            opaque |= steps < steps[-1] - self._settings.depth
        count, tables = (
            len(starts) - 1,
            (state.values, self.planes, self._vectors),
        )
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
            substitute(packed, *tables, opaque, slots[part], forms, out, self._rounding)
        with np.errstate(all="ignore"):
            v = state.values[slots]
            mass = np.abs(weights) * np.maximum(-v["lower"], v["upper"])
            bounds -= self._rounding * np.bincount(form, mass, count)
        return np.where(np.isfinite(bounds), bounds, -np.inf)

    def _tighten(self, op: Unary | Binary, regions: Floats, deadline: Deadline) -> None:
        """Substitute for each side of each region that can gain from it."""
        x = np.atleast_2d(op.x)
        wide = regions[:, [XU, YU]] - regions[:, [XL, YL]] > FLAT
        if op.function is Fn.LEAKY_RELU:
            wide[:, 0] &= (regions[:, XL] < 0) & (regions[:, XU] > 0)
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
        bounds = self.lower_bounds(starts, slots, np.concatenate([weights, -weights]), deadline)
        regions[rows, columns] = np.maximum(regions[rows, columns], bounds[: len(rows)])
        regions[rows, columns + 1] = np.minimum(regions[rows, columns + 1], -bounds[len(rows) :])

    def run(self, deadline: Deadline) -> bool:
        """False on overflow or when time is up."""
        forward, transformer = self.forward, TRANSFORMERS[self._settings.transformers]
        for i in np.flatnonzero(self._packed.ops["kind"] == Kind.CURVE).tolist():
            op, at = forward.program.ops[i], self._packed.ops["curves"][i]
            assert isinstance(op, Unary | Binary)
            if deadline.passed or not forward.run(i, measure=True):
                return False
            regions = forward.regions(i)
            self._tighten(op, regions, deadline)
            parameters = (op.p, op.q) if isinstance(op, Unary) else (0.0, 0.0)
            both = transformer(op.function, regions, *parameters)
            self.planes[at : at + op.size] = np.transpose(both, (2, 0, 1))
        return forward.finish(deadline)

    def bound(self, deadline: Deadline, enough: float) -> Floats:
        """After `run`: a lower bound on each clause, the forward pass's or a better one."""
        forward, table, lower = self.forward, self._clauses.table, self.forward.lower.copy()
        if forward.failed or forward.op < len(self._packed.ops):
            return lower
        chosen = (lower <= enough) | (len(table.bias) <= CHUNK)
        if chosen.any():
            prop = self._prop.only(chosen)
            atoms, outputs, weights = prop.entries
            starts = np.searchsorted(atoms, np.arange(len(prop.bias) + 1))
            back = self.lower_bounds(starts, self._packed.outputs[outputs], weights, deadline)
            back = prop.clause_margins(np.nextafter(back + prop.bias, -np.inf))
            lower[chosen] = np.maximum(lower[chosen], back)
        return lower
