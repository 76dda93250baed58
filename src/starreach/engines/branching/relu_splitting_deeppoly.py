"""ReLU splitting for networks of any size, with DeepPoly and optimised slopes as the bound.

No choice of slopes helps where a bound uses the chord over a kink. Each side of the kink is linear,
though, so two branches lose nothing there. A bound costs several back-substitutions, so this
strategy takes one clause, goes depth first, and gives up at the first branch that it cannot close.
docs/convolutions.md has the derivation.
"""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints, runs
from starreach.base.clock import Deadline
from starreach.engines.branching.strategy import Branch, Progress
from starreach.engines.domains.deeppoly.analysis import DeepPoly
from starreach.engines.domains.deeppoly.slopes import Slopes
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.packed import OpKind
from starreach.relaxations import planes
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.polygon import DL, HIGH, LOW, OVER, UNDER, XL

_KINKED = {int(f): f for f in (Fn.LEAKY_RELU, Fn.CLIP, Fn2.MAXIMUM)}


class _SplitPath(NamedTuple):
    """The splits that lead to a branch, and the planes that its parent ended with."""

    #: Each split names a kink, a column of its pre-activation bounds, and that column's new value.
    splits: tuple[tuple[int, int, float], ...]
    planes: Floats


class DeepPolyReluSplitting:
    """A `BranchingStrategy` that bounds one atom, and so its clause. Only one thread may run it.

    Args:
        analysis: A finished DeepPoly analysis of the whole set.
        atom: The atom to bound.
        enough: A branch is closed once its bound is above this.
    """

    needs_processes, prior = False, 1.0
    #: The search is depth first, so it holds only one branch for each level.
    branch_bytes = 0

    def __init__(self, analysis: DeepPoly, atom: int, enough: float = 0.0) -> None:
        self._slopes, self._enough, self._given_up = Slopes(analysis, atom), enough, False
        self._own = np.arange(analysis.prop.clause_count) == analysis.prop.clause[atom]
        ops, relaxations = analysis.forward.packed.ops, analysis.planes
        ops = ops[ops["kind"] == OpKind.ELEMENTWISE]
        owners = np.repeat(np.arange(len(ops)), ops["size"])
        units = runs(ops["elements"], ops["size"])
        # Exact planes are never split, so they hold in every branch and need not be saved.
        inexact = (relaxations[units, :, HIGH] - relaxations[units, :, LOW]).max(1) > planes.FLAT
        kinks = inexact & np.isin(ops["function"], list(_KINKED))[owners]
        self._inexact, self._kinks, self._ops = units[inexact], units[kinks], ops[owners[kinks]]
        self._slots = runs(ops["first"], ops["size"])[kinks]
        self._preactivations = self._slopes.preactivations[self._kinks]

    def roots(self, lower: Floats, deadline: Deadline) -> Progress:
        whole = _SplitPath((), self._slopes.planes[self._inexact])
        root = Branch(np.where(self._own, lower, np.inf), whole)
        return Progress([root], np.where(self._own, np.inf, -np.inf), 0, [])

    def attack_start(self, branch: Branch) -> None:
        """A branch has the whole box of inputs, which has been attacked already."""

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        *rest, branch = stack
        if self._given_up:
            return Progress(rest, branch.lower, 0, [])
        splits, bound = branch.content.splits, self._bound(branch.content, deadline)
        lower = np.maximum(branch.lower, bound)
        if bound > self._enough:
            return Progress(rest, lower, 1, [])
        costs, columns, places = self._chords()
        largest = np.sort(costs)[::-1][: HEURISTICS.deeppoly_splits - len(splits)].sum()
        if deadline.passed or not bound + HEURISTICS.chord_yield * largest > self._enough:
            self._given_up = True
            return Progress(rest, lower, 1, [])
        k, inherited = int(costs.argmax()), self._slopes.planes[self._inexact]
        for side in (1, 0):
            path = _SplitPath((*splits, (k, columns[k] + side, places[k])), inherited)
            rest.append(Branch(lower.copy(), path, rank=-len(path.splits)))
        return Progress(rest, np.inf, 1, [])

    def _bound(self, path: _SplitPath, deadline: Deadline) -> float:
        """Relax the latest kink on its own side, and optimise the slopes from the parent's."""
        slopes, steps = self._slopes, HEURISTICS.first_slope_steps
        slopes.preactivations[self._kinks] = self._preactivations
        slopes.planes[self._inexact] = path.planes
        for k, column, place in path.splits:
            slopes.preactivations[self._kinks[k], column] = place
        if path.splits:
            k, steps = path.splits[-1][0], HEURISTICS.later_slope_steps
            at, op = self._kinks[k], self._ops[k]
            part = slopes.preactivations[at : at + 1]
            both = planes.planes(_KINKED[op["function"]], part, op["p"], op["q"])
            slopes.planes[at] = np.array(both)[:, :, 0]
        return slopes.optimise(steps, deadline, self._enough)

    @np.errstate(all="ignore")
    def _chords(self) -> tuple[Floats, Ints, Floats]:
        """Return the branching score of each kink, and the column and place of its split.

        The score is the most that the chord over the kink can cost the last bound.
        """
        slopes, function = self._slopes, self._ops["function"]
        weights, is_clip = slopes.coefficients[self._slots], function == Fn.CLIP
        columns = np.where(function == Fn2.MAXIMUM, DL, XL)
        places = np.where(is_clip, np.where(weights > 0, self._ops["q"], self._ops["p"]), 0.0)
        low, high = (slopes.preactivations[self._kinks, columns + side] for side in (0, 1))
        used = slopes.planes[self._kinks, np.where(weights > 0, UNDER, OVER)]
        costs = np.abs(weights) * (used[:, HIGH] - used[:, LOW])
        useful = (low < places) & (places < high) & ((weights < 0) | is_clip) & (costs > 0)
        return np.where(useful, costs, 0.0), columns, places
