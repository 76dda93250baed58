"""Input splitting with the mesh domain, for sets with one to a few parameters.

A pass is dear and fails outright on too large a box, so each box is first *probed*: the program is
evaluated on a coarse mesh, with no bounds. The probe finds counterexamples, and measures the box's
*length* along each axis, which is how much the slopes of the program's functions change across it.
A box that is longer than those that passes have proved is split at once. Any other gets a pass, on
a mesh whose cells are about equally long, and keeps only the cells that stay open.
"""

import math
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Bools, Floats, Ints
from starreach.base.clock import Deadline
from starreach.engines.branching.strategy import Branch, Progress
from starreach.engines.domains.mesh.passes import MeshPass
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.ir.packing import pack
from starreach.sets.box import Box

#: A phase's cells span at most this angle, so that their chords stay close to the circle.
WIDEST_ANGLE = 1.6
#: This covers the rounding of a phase's step, of its cosine, and of a product with that.
CHORD_PAD = 1 - 2.0**-40
#: A box with at most this share of the whole range on every axis is bounded, whatever its length.
TINY_SHARE = 2.0**-20


class _Axis(NamedTuple):
    """One parameter's range in a box, and how its length accumulates along that range.

    Attributes:
        low: The start of the range.
        high: Its end.
        knee: The parameter's knee.
        lengths: The length up to each of some points that are evenly spaced on the knee's scale.
    """

    low: float
    high: float
    knee: float
    lengths: Floats
    bend: float = 0.0

    def at(self, shares: Floats) -> Floats:
        """Return the points, in order, that have these rising shares of the length before them."""
        even = np.linspace(0, 1, len(self.lengths))
        where = np.interp(shares * self.lengths[-1], self.lengths, even)
        low, high, knee = self.low, self.high, self.knee
        if max(-low, high) > knee:
            start, end = math.asinh(low / knee), math.asinh(high / knee)
            points = knee * np.sinh(start + where * (end - start))
        else:
            points = low * (1 - where) + high * where
        return np.maximum.accumulate(np.clip(np.nan_to_num(points), low, high))

    def ticks(self, cells: int) -> Floats:
        """Cut the whole range into this many cells of equal length."""
        return np.concatenate([[self.low], self.at(np.arange(1, cells) / cells), [self.high]])


_EVEN = np.array([0.0, 1.0])


def _length(axes: list[_Axis]) -> float:
    return math.fsum(axis.lengths[-1] for axis in axes)


def _cell_counts(lengths: Floats, least: Ints, nodes: int) -> Ints:
    """Share out the nodes among the axes, so that the longest step is as short as it can be."""
    cells = least.copy()
    while True:
        axis = int(np.argmax(lengths / cells))
        more = 1 + cells[axis] // 16
        if np.prod(cells + 1) / (cells[axis] + 1) * (cells[axis] + 1 + more) > nodes:
            return cells
        cells[axis] += more


class MeshSplitting:
    """A `BoxSplitting` strategy that bounds each box on a mesh.

    Args:
        problem: The problem to split, whose program must not be fused.
        positions: The parameters to split. The others keep their whole range.
        in_order: Whether each clause gets a verdict of its own. A pass then counts as a success if
            it proves the earliest open ones.
    """

    needs_processes = False
    prior = 1.0

    def __init__(self, problem: Problem, positions: Ints, in_order: bool = False) -> None:
        self._problem, self._positions, self._in_order = problem, positions, in_order
        self._whole = Box(problem.box.lower[positions], problem.box.upper[positions])
        self._knees = np.broadcast_to(problem.knees, problem.box.lower.shape)[positions]
        self._idle: SimpleQueue[MeshPass] = SimpleQueue()
        rows = int(pack(problem.program).homes.max()) + 1
        self._nodes = min(HEURISTICS.mesh_nodes[len(positions) - 1], HEURISTICS.mesh_values // rows)
        #: A box that is longer than this is split without a pass.
        self._longest = HEURISTICS.mesh_first_length
        self.branch_bytes = 8 * problem.prop.clause_count + 800

    def roots(self, lower: Floats, deadline: Deadline) -> Progress:
        return self.split(Branch(lower, self._whole), deadline)

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        total, end = Progress(list(stack), np.inf, 0, []), clock.now() + seconds
        while True:
            step = self.split(total.open.pop(), deadline)
            total = Progress(
                total.open + step.open,
                np.minimum(total.closed, step.closed),
                total.bounded + step.bounded,
                step.candidates,
            )
            if step.candidates or not total.open or deadline.passed or clock.now() >= end:
                return total

    def box_around(self, branch: Branch) -> Box:
        low, high = self._problem.box.lower.copy(), self._problem.box.upper.copy()
        low[self._positions], high[self._positions] = branch.content.lower, branch.content.upper
        return Box(low, high)

    def attack_start(self, branch: Branch) -> tuple[Floats, Box] | None:
        """Return a start only if there is noise, since the nodes already try the parameters."""
        if len(self._positions) == len(self._problem.free):
            return None
        box = self.box_around(branch)
        return box.centre, box

    def split(self, branch: Branch, deadline: Deadline) -> Progress:
        """Bound a branch unless it is too long, and split what stays open."""
        try:
            domain = self._idle.get_nowait()
        except Empty:
            domain = MeshPass(self._problem, self._positions)
        box, lower, clauses = branch.content, branch.lower, np.flatnonzero(branch.lower <= 0)
        if not len(clauses):
            return Progress([], lower, 0, [])
        axes, margins = self._probe(domain, box, clauses)
        progress = Progress([branch], np.inf, 0, self._candidates(domain, margins))
        # Around a kink a box may be as long at every scale, so a tiny one gets its pass anyway.
        widths, whole = (each.upper / 2 - each.lower / 2 for each in (box, self._whole))
        is_short = _length(axes) <= self._longest or bool((widths <= TINY_SHARE * whole).all())
        if is_short and not (progress.candidates and box is self._whole):
            progress = self._bound(domain, branch, axes, deadline)
        self._idle.put(domain)
        if deadline.passed or len(progress.open) != 1:
            return progress
        (rest,) = progress.open
        kept = (rest.content.upper / 2 - rest.content.lower / 2) / (box.upper / 2 - box.lower / 2)
        if np.nanprod(kept) < 0.5:
            return progress
        if halves := self._halves(rest, axes):
            return progress._replace(open=halves)
        return progress._replace(open=[], closed=np.minimum(progress.closed, rest.lower))

    def _probe(self, domain: MeshPass, box: Box, clauses: Ints) -> tuple[list[_Axis], Floats]:
        """Return the box's axes, and these clauses' margins on a coarse mesh."""
        axes = [_Axis(*side, _EVEN) for side in zip(box.lower, box.upper, self._knees, strict=True)]
        cells = HEURISTICS.mesh_probe_cells[len(axes) - 1]
        steps, margins = domain.probe([axis.ticks(cells) for axis in axes], clauses)
        whole = self._whole
        shares = (box.upper / 2 - box.lower / 2) / (whole.upper / 2 - whole.lower / 2)
        for k, ((later, local), share) in enumerate(zip(steps, shares, strict=True)):
            # No part of an axis goes without nodes, and no axis stays unsplit for ever.
            each = later + HEURISTICS.mesh_local_length * local + 1e-3 * share / cells
            each = np.r_[0.0, np.cumsum(each + each.mean() / 2) / 1.5]
            axes[k] = axes[k]._replace(
                lengths=each, bend=each[-1] + HEURISTICS.mesh_local_nodes * local.sum()
            )
        return axes, margins

    def _candidates(self, domain: MeshPass, margins: Floats) -> list[Floats]:
        """Return the lowest node of each clause that may fail, or of the worst one."""
        margins = np.nan_to_num(margins, nan=np.inf)
        failing = np.argsort(margins.min(axis=1))[: (margins.min(axis=1) <= 0).sum()]
        nodes = dict.fromkeys(margins[failing].argmin(axis=1).tolist())
        points = np.tile(self._problem.box.centre, (len(nodes), 1))
        points[:, self._positions] = domain.mesh.coordinates[:, list(nodes)].T
        return list(points[: None if self._in_order else 1])

    def _ticks(self, domain: MeshPass, axes: list[_Axis]) -> tuple[list[Floats], Floats]:
        """Lay a mesh over the box.

        Returns:
            Its ticks, and for each axis a factor. A point of the box is in a cell whose lower tick,
            times that factor, is not above it. The factor is 1 but for a phasor's amplitude.
        """
        least, factors = np.ones(len(axes), np.int64), np.ones(len(axes))
        lengths, axes = np.array([axis.lengths[-1] for axis in axes]), list(axes)
        for _, phase in domain.phasors:
            axes[phase] = axes[phase]._replace(lengths=_EVEN)
            least[phase] = max(math.ceil((axes[phase].high - axes[phase].low) / WIDEST_ANGLE), 1)
        # A short box needs no finer cells than a long one.
        nodes = self._nodes * max(
            min(HEURISTICS.mesh_short_nodes * lengths.sum() / self._longest, 1.0) ** len(axes),
            1 / 8,
        )
        counts = _cell_counts(np.array([axis.bend for axis in axes]), least, int(nodes)).tolist()
        ticks = [axis.ticks(cells) for axis, cells in zip(axes, counts, strict=True)]
        for amplitude, phase in domain.phasors:
            factors[amplitude] = math.cos(np.diff(ticks[phase]).max() / 2) * CHORD_PAD
            ticks[amplitude][1:] /= factors[amplitude]
        return ticks, factors

    def _bound(
        self, domain: MeshPass, branch: Branch, axes: list[_Axis], deadline: Deadline
    ) -> Progress:
        """Run a pass on the branch, and contract it to the hull of the cells that stay open."""
        ticks, factors = self._ticks(domain, axes)
        lower, candidates = branch.lower.copy(), list[Floats]()
        unseen, open_cells = lower <= 0, np.zeros([len(each) - 1 for each in ticks], np.bool_)
        proved, room, is_too_long = np.where(unseen, np.inf, lower), np.inf, None
        for clauses, cells, estimate in domain.bounds(ticks, np.flatnonzero(unseen), deadline):
            flat = cells.reshape(len(cells), -1)
            lower[clauses] = np.maximum(lower[clauses], flat.min(axis=1))
            proved[clauses] = np.where(flat > 0, flat, np.inf).min(axis=1)
            unseen[clauses] = False
            open_cells |= (cells <= 0).any(axis=0)
            with np.errstate(all="ignore"):  # This is each clause's largest margin over its error.
                ratios = np.abs(estimate).max(axis=1) / (estimate.min(axis=1) - flat.min(axis=1))
            room = float(np.fmin(room, np.abs(ratios).min()))
            is_too_long = room < 1 if is_too_long is None or not self._in_order else is_too_long
            if estimate.min() <= 0 and (self._in_order or not candidates):
                candidates += self._candidates(domain, estimate)
        if deadline.passed:
            return Progress([branch._replace(lower=lower)], np.inf, 1, candidates)
        if is_too_long is None or is_too_long or (unseen.any() and not self._in_order):
            self._longest = min(self._longest, HEURISTICS.mesh_shortening * _length(axes))
        elif not unseen.any():
            growth = min(room**HEURISTICS.mesh_room_power, HEURISTICS.mesh_growth)
            self._longest = max(self._longest, growth * _length(axes))
        if unseen.any():
            skipped = 1 - domain.zonotope.op / len(self._problem.program.ops)
            return Progress([Branch(lower, branch.content, skipped)], np.inf, 1, candidates)
        if not open_cells.any():
            return Progress([], lower, 1, candidates)
        edges, open_cells = _in_box(branch.content, ticks, factors, open_cells)
        boxes = (
            Box(*np.transpose([along[[a, b]] for along, a, b in zip(edges, *block, strict=True)]))
            for block in _cover(open_cells, np.zeros(len(axes), np.int64))
        )
        dropped = np.inf if open_cells.all() else proved
        return Progress([Branch(lower.copy(), box) for box in boxes], dropped, 1, candidates)

    def _halves(self, branch: Branch, axes: list[_Axis]) -> list[Branch]:
        """Split the longest axis that can be split. Either half may be split again at once."""
        low, high = branch.content.lower, branch.content.upper
        for k in np.argsort([-axis.lengths[-1] for axis in axes]).tolist():
            axis, share = axes[k], 0.5
            if len(axes) == 1:  # The parts can then all come out near the longest length.
                parts = np.clip(np.ceil(axis.lengths[-1] / self._longest), 2, 64)
                share = parts // 2 / parts
            for cut in (axis.at(np.array([share]))[0], low[k] / 2 + high[k] / 2):
                if low[k] < cut < high[k]:
                    here = np.arange(len(low)) == k
                    sides = (np.where(here, cut, low), high), (low, np.where(here, cut, high))
                    return [Branch(branch.lower.copy(), Box(*s), branch.skipped) for s in sides]
        return []


def _cover(cells: Bools, origin: Ints) -> list[tuple[Ints, Ints]]:
    """Cover the true cells, of which there is at least one, with blocks that they mostly fill.

    Returns:
        The index at which each block starts and stops along each axis, counted from `origin`.
    """
    used = np.array(np.nonzero(cells))
    start, stop = used.min(axis=1), used.max(axis=1) + 1
    cells, origin = cells[tuple(map(slice, start, stop))], origin + start
    if cells.mean() >= HEURISTICS.mesh_fill:
        return [(origin, origin + cells.shape)]
    axis = int(np.argmax(cells.shape))
    first, second = np.split(cells, [cells.shape[axis] // 2], axis)
    step = first.shape[axis] * (np.arange(cells.ndim) == axis)
    return _cover(first, origin) + _cover(second, origin + step)


def _in_box(
    box: Box, ticks: list[Floats], factors: Floats, cells: Bools
) -> tuple[list[Floats], Bools]:
    """Cut a box into a grid, and mark the parts of it that the marked cells of its mesh may hold.

    The cells of a phasor hold ranges of its amplitude that overlap. The parts must not, since a
    `Partition` adds up their masses. So that axis is cut at both ends of every cell's range.

    Returns:
        The grid's edges along each axis, and its marks.
    """
    edges = list(ticks)
    for k in np.flatnonzero(factors < 1):
        ends = np.r_[ticks[k][:-1] * factors[k], ticks[k][1:]]
        order = np.argsort(ends, kind="stable")
        (start, stop), part = np.argsort(order).reshape(2, -1, 1), np.arange(len(ends) - 1)
        cells = np.moveaxis(np.moveaxis(cells, k, -1) @ ((start <= part) & (part < stop)), -1, k)
        edges[k] = np.clip(ends[order], box.lower[k], box.upper[k])
    return edges, cells
