"""A targeted, multi-start gradient attack. Only a replayed counterexample leaves it."""

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.clock import Deadline
from starreach.engines.query import Query
from starreach.graph.concrete import Evaluator
from starreach.graph.lowering import lower
from starreach.specs.box import Box

#: Points that descend together, fewer if the program is so large that they would fill memory.
BATCH = 8
MAX_VALUES = 2**24
#: Steps shrink between these shares of the box's width.
FIRST_STEP, LAST_STEP = 0.5, 0.01
MOMENTUM = 0.6


class Attack:
    """Keeps, across rounds, the lowest margin reached for each clause and the point behind it."""

    def __init__(self, query: Query) -> None:
        self.query, self._rng = query, np.random.default_rng(0)
        slots = lower(query.graph, logits=query.logits).first[-1]
        self._batch = int(np.clip(MAX_VALUES // slots, 1, BATCH))
        self._evaluator = Evaluator(query.graph, self._batch, logits=query.logits)
        centre = query.box.centre.reshape(-1, 1)
        self.best = np.nan_to_num(
            self._margins(np.repeat(centre, self._batch, 1))[1][:, 0], nan=np.inf
        )
        self._points = dict.fromkeys(range(len(self.best)), centre[:, 0])
        self._rounds = 0

    @np.errstate(all="ignore")
    def _margins(self, x: Floats) -> tuple[Floats, Floats]:
        prop = self.query.prop
        atoms = prop.weight @ self._evaluator.outputs(x) + prop.bias[:, None]
        return atoms, prop.clause_margins(atoms.T).T

    @np.errstate(all="ignore")
    def descend(
        self, x: Floats, clauses: Ints, steps: int, deadline: Deadline, box: Box | None = None
    ) -> Array | None:
        """Projected sign descent with momentum from the columns of x, each on its own clause."""
        prop, box = self.query.prop, box or self.query.box
        low, high = box.lower.reshape(-1, 1), box.upper.reshape(-1, 1)
        picks = np.arange(self._batch) % len(clauses)
        x, aimed = np.clip(x[:, picks], low, high), prop.clause[:, None] == clauses[picks]
        velocity = np.zeros_like(x)
        for size in [*np.geomspace(FIRST_STEP, LAST_STEP, steps), 0.0]:
            atoms, margins = self._margins(x)
            margins[np.isnan(margins)] = np.inf
            for clause in np.flatnonzero(margins.min(axis=1) < self.best).tolist():
                k = margins[clause].argmin()
                self.best[clause], self._points[clause] = margins[clause, k], x[:, k].copy()
            k = margins.min(axis=0).argmin()
            if margins[:, k].min() <= 0 and (found := self.query.witness(x[:, k])) is not None:
                return found
            if size == 0 or deadline.passed:
                break
            atom = np.where(aimed, atoms, -np.inf).argmax(axis=0)
            gradient = np.nan_to_num(self._evaluator.gradients(prop.weight[atom].T))
            norm = (np.abs(gradient) * (high - low)).sum(axis=0)
            velocity = MOMENTUM * velocity + np.nan_to_num(gradient / norm)
            x = np.clip(x - size * (high - low) * np.sign(velocity), low, high)
        return None

    def from_point(
        self, start: Floats, clauses: Ints, steps: int, deadline: Deadline, box: Box
    ) -> Array | None:
        """One batch from this point, inside a part of the query's box, at the closest rivals."""
        ranked = clauses[np.argsort(self.best[clauses], kind="stable")]
        aims = ranked[np.arange(self._batch) // 2 % len(ranked)]
        x = np.repeat(start[:, None], self._batch, axis=1)
        x[:, 1::2] += (
            self._rng.normal(size=x[:, 1::2].shape) * (box.upper - box.lower).reshape(-1, 1) / 2
        )
        return self.descend(x, aims, steps, deadline, box)

    def round(self, clauses: Ints, steps: int, deadline: Deadline) -> Array | None:
        """One batch. The first starts at the centre; later ones mix fresh starts with the best."""
        box, rng, batch = self.query.box, self._rng, self._batch
        ranked = clauses[np.argsort(self.best[clauses], kind="stable")]
        self._rounds += 1
        low, high = box.lower.reshape(-1, 1), box.upper.reshape(-1, 1)
        share = rng.random((len(low), batch))
        corners = np.where(share < 0.5, low, high)
        x = np.where(np.arange(batch) % 2, corners, low * (1 - share) + high * share)
        if self._rounds == 1:
            x[:, : len(ranked)] = box.centre.reshape(-1, 1)
            return self.descend(x, np.resize(ranked, batch), steps, deadline)
        # Close rivals get most turns, but a rival that looks far can be the one that wins.
        odds = 1 / np.arange(1, len(ranked) + 1)
        aims = rng.choice(ranked, batch, p=odds / odds.sum())
        for k in range(batch // 4):
            kept = rng.random(len(low)) < 0.8
            x[kept, k] = self._points[aims[k]][kept]
        # A drift that lasts through time can reach states that white noise never does.
        for k in range(batch // 4, batch // 2):
            walk = rng.normal(size=box.lower.shape)
            for axis in rng.permutation(walk.ndim)[: rng.integers(1, walk.ndim + 1)]:
                walk = walk.cumsum(axis)
            x[:, k] = np.where(walk > 0, box.upper, box.lower).ravel()
        return self.descend(x, aims, steps, deadline)
