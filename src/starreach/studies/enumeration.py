"""Decides a statically quantised model on a set, by running every code vector that it can give.

`engines.enumeration` lists the vectors of each cell of the parameters' range, and each distinct one
is run once under every kernel set. A cell whose vectors all pass is proved. A vector that fails
refutes nothing until a point of the set is seen to fail, from end to end. docs/enumeration.md has
the derivation.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Bools, Floats
from starreach.base.clock import Deadline
from starreach.base.rounding import gamma, up
from starreach.engines.enumeration.cells import Enumerator, Precision, Vectors
from starreach.engines.enumeration.scalar_program import PARAMETERS, scalar_programs
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.query import Outcome
from starreach.engines.sampling import Sampler
from starreach.model.quantised import quantised_input
from starreach.perturbations.distribution import Distribution, Mass
from starreach.perturbations.inputs import InputSet
from starreach.perturbations.signal import Signal
from starreach.sets.box import Box
from starreach.studies.cross_check import CROSS_CHECK, ROUNDED_TO_PCM
from starreach.studies.evidence import TEST_POINTS, Evidence, Judgement

ENUMERATION = "enumeration"
#: The most distinct code vectors that are run for one member of a set.
MAX_VECTORS = 1_000_000
#: The most codes that may be in doubt at one case of a finite set.
MAX_AMBIGUOUS = 10

# These tuning values cannot affect soundness.
#: No form's error needs to be under half this share of a step, on the first way through the range.
LEAST_TOLERANCE = 1e-4
#: `Precision.share` for one parameter and for two, and `Precision.depth` for a set with noise.
SHARES, NOISY_DEPTH = (0.3, 0.4), 10
#: The listing ends after this many cells with too many vectors.
MAX_UNCOVERED = 256
#: For each batch of cells, the search for a failing point ends after this many that pass.
MAX_MISSES = 8
#: The runtime cross-check takes this many of the vectors with the least margins.
WEAKEST = 2
#: For a probability, cells that pass in part are halved up to this many times, until they are
#: under this share of those that fail.
HALVINGS, MIXED_SHARE = 8, 0.01
#: Vectors are run in chunks, which grow while they take under this many seconds.
CHUNK_SECONDS = 0.02

NO_POINT = (
    "an input that the model fails on lies within the slack of the set, but no point of the set "
    "was found that gives it"
)
WRAPS = "the set may give the quantiser a value so large that LiteRT wraps it around"
TOO_AMBIGUOUS = "too many combinations of codes are possible at once"
NOISY = f"{TOO_AMBIGUOUS}, as the set has noise or more than {PARAMETERS} parameters"
MISSED = f"{CROSS_CHECK}: at an input of the set, the model's output is not one that was enumerated"


class CodeRunner:
    """Runs code vectors under every kernel set, and judges them.

    Args:
        evidence: The query's model and goal.
        shape: That of the model's input.
        slack: How far the deployed front end may be from the exact one, in steps of the quantiser.
        box: The inputs that the front end's graph must hold for, if it depends on them.
    """

    def __init__(
        self, evidence: Evidence, shape: tuple[int, ...], slack: float, box: Box | None = None
    ) -> None:
        self._evidence, self.front = evidence, quantised_input(evidence.replayer.model)
        quantiser = self.quantiser = self.front.quantiser
        with clock.paused():
            self.graph = self.front.graph(shape, box)
        self.thresholds = quantiser.thresholds
        #: How far a feature may be from its exact value, as the quantiser sees it.
        self.band = slack * quantiser.scale * self.front.has_front_end + quantiser.tolerance

    def codes(self, levels: Array) -> Array:
        """Turn the levels [vectors, features] into the file's inputs."""
        codes = levels.astype(np.int32) + np.iinfo(self.quantiser.dtype).min
        return codes.astype(self.quantiser.dtype).reshape(len(levels), *self.graph.output.shape)

    def judge(self, levels: Array) -> Judgement:
        """Run vectors of levels [vectors, features]. One fails if any kernel set says so."""
        codes, sets = self.codes(levels), self._evidence.replayer.kernel_sets
        outputs = (self.front.outputs(codes, kernels) for kernels in sets)
        return reduce(Judgement.worst, map(self._evidence.judge, outputs))

    def levels_at(self, points: Array) -> tuple[Array, Array]:
        """Return the least and greatest levels [points, features] that these inputs may give."""
        features = self.graph.evaluate(points).reshape(len(points), -1)
        least = np.searchsorted(self.thresholds, features - self.band, "left")
        most = np.searchsorted(self.thresholds, features + self.band, "right")
        return np.where(np.isnan(features), 0, least), most

    def judge_points(self, points: Array) -> Judgement:
        """Judge each input by every code vector that it may give."""
        vectors, owners = [], []
        least, most = self.levels_at(points)
        is_listed = np.log2(most - least + 1).sum(axis=1) <= MAX_AMBIGUOUS
        for k, (low, high) in enumerate(zip(least, most, strict=True)):
            at = np.flatnonzero((low < high) & is_listed[k])
            for choice in itertools.product(*map(range, low[at], high[at] + 1)):
                vectors.append(low.copy())
                vectors[-1][at] = choice
                owners.append(k)
        doubtful, margins = self.judge(np.array(vectors))
        starts = np.searchsorted(owners, np.arange(len(points)))
        doubtful = np.logical_or.reduceat(doubtful, starts) | ~is_listed[:, None]
        return Judgement(doubtful, np.fmin.reduceat(margins, starts))


class _Judged(NamedTuple):
    """A batch of cells whose vectors have all been run."""

    vectors: Vectors
    #: [vectors, parts], whether each vector fails.
    doubtful: Bools

    def failing_parts(self) -> Bools:
        """Tell which parts may fail in each cell, [cells, parts]. All may in an uncovered one."""
        parts = np.repeat(~self.vectors.covered[:, None], self.doubtful.shape[1], axis=1)
        rows, columns = np.nonzero(self.doubtful)
        parts[self.vectors.owners[rows], columns] = True
        return parts


class Enumeration:
    """The enumeration of one member of a set.

    Args:
        evidence: Gets what is found.
        member: The set.
        inputs: The same set in the model's shape.
        hull: A box around it, in that shape.
        slack: As for `CodeRunner`.

    Raises:
        UnsupportedError: The model is not statically quantised, or its front end has no bound.
    """

    def __init__(
        self, evidence: Evidence, member: Signal, inputs: InputSet, hull: Box, slack: float
    ) -> None:
        self._evidence, self._member, self._inputs = evidence, member, inputs
        self._runner = runner = CodeRunner(evidence, inputs.shape, slack, hull)
        self._distribution = Distribution(member, inputs)
        self._dtype = evidence.replayer.case.x.dtype.type
        self._sampler = Sampler(self._distribution, self._dtype, evidence.replayer.failing)
        # With more parameters, only a box around the set is listed, which can prove a small one.
        self._is_enclosed = len(inputs.parameters.lower) > PARAMETERS
        listed = InputSet(hull) if self._is_enclosed else inputs
        self._count = count = len(listed.parameters.lower)
        self._is_noisy = bool((listed.offset.lower < listed.offset.upper).any())
        self._root = np.zeros((PARAMETERS, 2))
        self._root[:count] = np.column_stack([listed.parameters.lower, listed.parameters.upper])
        limits = np.empty((0, PARAMETERS + 1))
        if listed.limits is not None:
            matrix, bound = listed.limits
            limits = np.column_stack([np.pad(matrix, [(0, 0), (0, PARAMETERS - count)]), bound])
        _, self._program = programs = scalar_programs(runner.graph, listed)
        self._enumerator = Enumerator(programs, runner.thresholds, limits)
        #: It lists in the same way, between thresholds that it is given.
        self._new_enumerator = partial(Enumerator, programs, limits=limits)
        #: Whether every feature is known to stay in the range where the quantiser saturates.
        self._saturates = False
        #: By its digest, where each vector that has been run fails. None stands for nowhere.
        self._known: dict[bytes, Bools | None] = {}
        #: The least margins so far, each with parameters near which it is met.
        self._weakest: list[tuple[float, tuple[float, ...]]] = []
        self._chunk, self._uncovered, self._is_undefined = 4, 0, False
        #: Why the last listing ended early, if it did.
        self._stopped = ""

    @cached_property
    def _precisions(self) -> tuple[Precision, Precision, Precision]:
        """One for the whole range, one for cells that are left, and one that only finds points."""
        band = self._runner.band
        least = max(band, LEAST_TOLERANCE * self._runner.quantiser.scale)
        first = Precision(band, least / 2, SHARES[self._count > 1])
        if self._is_noisy:  # No halving takes the noise out of a form's error.
            first = first._replace(depth=NOISY_DEPTH)
            return first, first._replace(depth=0), first._replace(band=0.0, depth=0)
        return first, Precision(band, band / 32, 0.0), Precision(0.0, band / 32, 0.0)

    def _listed(self, box: Floats, precision: Precision, deadline: Deadline) -> Iterator[_Judged]:
        """List and run the vectors of a box. If it ends early, `_stopped` says why."""
        for vectors in self._enumerator.vectors(box, precision):
            keys = [hashlib.sha256(row).digest() for row in vectors.levels]
            new = {key: k for k, key in enumerate(keys) if key not in self._known}
            self._uncovered += int((~vectors.covered).sum())
            if self._may_wrap(vectors.levels, deadline):
                self._stopped = WRAPS if not deadline.passed else "the time was up"
                return
            if len(self._known) + len(new) > MAX_VECTORS:
                self._stopped = f"the set gives more than {MAX_VECTORS:,} different inputs"
            elif self._uncovered > MAX_UNCOVERED:
                self._stopped = NOISY if self._is_noisy else TOO_AMBIGUOUS
            elif deadline.passed or not self._run(vectors, new, deadline):
                self._stopped = f"the time was up after {len(self._known):,} different inputs"
            if self._stopped:
                return
            doubtful = np.zeros((len(keys), len(self._evidence.refuted)), np.bool_)
            for k, key in enumerate(keys):
                if (parts := self._known[key]) is not None:
                    doubtful[k] = parts
            yield _Judged(vectors, doubtful)

    def _may_wrap(self, levels: Array, deadline: Deadline) -> bool:
        """Once a code saturates, check that no feature of the set can overflow the quantiser."""
        limit, top = self._runner.front.limit, len(self._runner.thresholds)
        if self._saturates or limit == math.inf or not ((levels == 0) | (levels == top)).any():
            return False
        precision = Precision(self._runner.band, limit / 4, 0.0, self._precisions[0].depth)
        batches = self._new_enumerator(np.array([-limit, limit])).vectors(self._root, precision)
        self._saturates = all(
            (each.levels == 1).all() and each.covered.all() and not deadline.passed
            for each in batches
        )
        return not self._saturates

    def _run(self, vectors: Vectors, new: dict[bytes, int], deadline: Deadline) -> bool:
        """Run the vectors in these rows, in chunks, and say whether there was time for all."""
        keys, rows = list(new), list(new.values())
        while keys and not deadline.passed:
            began, count = clock.now(), self._chunk
            levels = vectors.levels[rows[:count]].take(self._program.copies, axis=1)
            doubtful, margins = self._runner.judge(levels)
            fails = doubtful.any(axis=1)
            self._is_undefined |= not np.isfinite(margins).all()
            self._known.update(dict.fromkeys(keys[:count]))
            self._known.update((keys[k], doubtful[k]) for k in np.flatnonzero(fails))
            self._evidence.passed(margins[~fails])
            for k in np.argsort(margins, kind="stable")[:WEAKEST].tolist():
                self._weakest.append((float(margins[k]), tuple(vectors.centres[rows[k]])))
            self._weakest = sorted(self._weakest)[:WEAKEST]
            if len(keys) >= count and clock.now() - began < CHUNK_SECONDS:
                self._chunk *= 4
            keys, rows = keys[count:], rows[count:]
        return not keys

    def _point(self, centre: Floats, levels: Array | None = None) -> tuple[Array, Floats] | None:
        """Return the input at these parameters, with any noise aimed at these levels."""
        inputs, graph = self._inputs, self._runner.graph
        theta = inputs.parameters.centre if self._is_enclosed else centre[: self._count]
        if (allowed := inputs.allowed(theta)) is None:
            return None
        delta = inputs.offset.centre.ravel()
        if levels is not None and self._is_noisy:
            edges, scale = self._runner.thresholds, self._runner.quantiser.scale
            middles = np.convolve(np.r_[edges[0] - scale, edges, edges[-1] + scale], [0.5, 0.5])
            wanted, slots = middles[1:][levels[self._program.copies]], graph.output.ravel()
            moved = inputs.moved(allowed).ravel() if len(allowed) else 0 * delta
            own = slots < graph.input_size
            delta[slots[own]] = wanted[own] - moved[slots[own]]
        x = inputs.point(allowed, delta, self._dtype)
        return None if x is None else (x, allowed)

    def _find_points(self, judged: _Judged) -> None:
        """Replay a point for each failing vector, from the one with the largest part of a cell."""
        vectors, evidence, misses = judged.vectors, self._evidence, 0
        rows = np.flatnonzero(judged.doubtful.any(axis=1))
        sizes = np.diff(vectors.boxes[rows, : self._count]).prod(axis=(1, 2))
        for row in rows[np.argsort(-sizes, kind="stable")]:
            if misses < MAX_MISSES and (sought := judged.doubtful[row] & ~evidence.refuted).any():
                if point := self._point(vectors.centres[row], vectors.levels[row]):
                    evidence.replay(*point, self._member, ENUMERATION)
                misses += bool((sought & ~evidence.refuted).any())

    def _cover(self, deadline: Deadline) -> tuple[list[Floats], bool]:
        """Go through the whole range, and then more closely through the cells that are left.

        Returns:
            Arrays of the cells that are proved, and whether every cell was reached.
        """
        evidence, proved, early = self._evidence, list[Floats](), deadline.share(0.1)
        left = [(self._root, ~evidence.refuted)]
        for turn, precision in enumerate(self._precisions):
            boxes, left = left, []
            for box, sought in boxes:
                if not (sought & ~evidence.refuted).any():
                    continue
                for judged in self._listed(box, precision, deadline):
                    self._find_points(judged)
                    if early.passed and not (evidence.settled or self._sampler.seconds):
                        evidence.sample(
                            self._sampler,
                            self._member,
                            deadline.share(0.1),
                            HEURISTICS.first_samples,
                        )
                    if evidence.settled:
                        return proved, False
                    parts, cells = judged.failing_parts(), judged.vectors.cells
                    fails = parts.any(axis=1)
                    left += zip(cells[fails], parts[fails], strict=True)
                    if precision.band:
                        proved.append(cells[~fails])
                    if turn == 1:
                        evidence.doubted |= parts.any(axis=0)
                if self._stopped:
                    return proved, not precision.band
        return proved, True

    def decide(self, deadline: Deadline) -> Outcome:
        """Prove or refute the query. Otherwise the outcome has the share that was proved."""
        evidence = self._evidence
        proved, complete = self._cover(deadline.share(1 - HEURISTICS.branch_sampling_share))
        note = self._stopped
        if not note and (evidence.doubted & ~evidence.refuted).any():
            note = NO_POINT if not self._uncovered else NOISY if self._is_noisy else TOO_AMBIGUOUS
        if complete and not (evidence.doubted | evidence.refuted).all():
            note = self._cross_check() or note
        outcome = evidence.outcome(ENUMERATION, complete=complete)
        if outcome.verdict == "unknown":
            evidence.sample(self._sampler, self._member, deadline, TEST_POINTS)
            outcome = evidence.outcome(ENUMERATION, complete=complete)
        if outcome.verdict != "unknown":
            return replace(outcome, branches=len(self._known))
        share = 0.0 if note in (MISSED, ROUNDED_TO_PCM) else self._mass(self._distribution, proved)
        late = self._stopped.startswith("the time")
        draws = self._sampler.draws
        return replace(outcome, note=note, timed_out=late, proved_share=share, draws=draws)

    def _mass(self, distribution: Distribution, cells: list[Floats]) -> float:
        """Bound from below the probability of cells, which overlap only in their edges."""
        boxes = np.concatenate([np.empty((0, PARAMETERS, 2)), *cells])
        if not len(boxes) or self._inputs.limits is not None:
            return 0.0
        masses = np.ones(len(boxes))
        for d, marginal in enumerate(distribution.marginals[: self._count]):
            ranges, which = np.unique(boxes[:, d], axis=0, return_inverse=True)
            each = np.array([marginal.mass(*ends).low for ends in ranges.tolist()])
            masses *= each[which.ravel()]
        return math.fsum(masses) * (1 - gamma(4))

    def _cross_check(self) -> str:
        """Test a proof at a few points from end to end, and say why it is not accepted, if so.

        Each point must give a vector that was run, and the same output as that gave. For a clip
        from a PCM file, the weakest points and the ends are also run at that file's resolution.
        """
        evidence, runner, replayer = self._evidence, self._runner, self._evidence.replayer
        weakest = [point for _, centre in self._weakest if (point := self._point(np.array(centre)))]
        drawn = self._root[:, 0] + np.diff(self._root).ravel() * np.random.default_rng(0).random(2)
        for x, theta in filter(None, [*weakest[:1], self._point(drawn)]):
            least, most = runner.levels_at(x[None])
            if (least < most).any():  # Its codes are in doubt, so it only has to pass.
                evidence.replay(x, theta, self._member, CROSS_CHECK)
                continue
            levels = np.zeros(len(self._program.features), np.uint16)
            levels[self._program.copies] = least[0]
            ours = runner.front.outputs(runner.codes(least), replayer.kernel_sets[0])[0]
            same = np.allclose(ours[replayer.case.selected], replayer.output(x), 1e-5, 1e-7)
            if not (same and hashlib.sha256(levels.data).digest() in self._known):
                evidence.replay(x, theta, self._member, CROSS_CHECK)
                evidence.doubted[:] = True
                return MISSED
        note = ""
        ends = filter(None, map(self._point, self._root.T))
        for x, _ in (*weakest, *ends) if (step := replayer.case.pcm_step) else ():
            wrong = evidence.wrong_parts((np.round(x / step) * step).astype(x.dtype))
            if (wrong & ~(evidence.doubted | evidence.refuted)).any():
                evidence.doubted, note = evidence.doubted | wrong, ROUNDED_TO_PCM
        return note

    def failure_probability(self, distribution: Distribution, deadline: Deadline) -> Mass:
        """Bound the probability of a failure, by where all vectors fail and where all pass."""
        passing, failing, is_whole = list[Floats](), list[Floats](), [True, True]
        boxes = [self._root]
        for _ in range(HALVINGS + 1):
            mixed: list[Floats] = []
            for box in boxes:
                for judged in self._listed(box, self._precisions[0], deadline):
                    sides = self._sides(judged)
                    for k, found in enumerate((passing, failing, mixed)):
                        found += sides[k]
                    for k in range(2):
                        is_whole[k] &= len(sides[k][0]) == len(judged.vectors.cells)
                if self._stopped:
                    break
            left = self._mass(distribution, mixed)
            if self._stopped or left <= MIXED_SHARE * self._mass(distribution, failing):
                break
            boxes = [part for cell in np.concatenate(mixed) for part in _quarters(cell)]
        if self._is_undefined or (not self._stopped and self._cross_check() == MISSED):
            return Mass(0.0, 1.0)
        holds, fails_surely = (
            1.0 if whole and not self._stopped else self._mass(distribution, cells)
            for whole, cells in zip(is_whole, (passing, failing), strict=True)
        )
        return Mass(fails_surely, 0.0 if holds == 1 else min(float(up(1 - holds)), 1.0))

    def _sides(self, judged: _Judged) -> tuple[list[Floats], list[Floats], list[Floats]]:
        """Return arrays of boxes that pass, that fail, and that are worth halving.

        The first array of each has whole cells. With one parameter, a cell that has vectors of both
        kinds is divided at once, by where each vector can occur.
        """
        vectors, fails = judged.vectors, judged.doubtful.any(axis=1)
        cells, owners = vectors.cells, vectors.owners
        bad, good = (np.bincount(owners[k], minlength=len(cells)) for k in (fails, ~fails))
        passing, failing = ([cells[vectors.covered & (others == 0)]] for others in (bad, good))
        for k in np.flatnonzero(bad * good * (self._count == 1)):
            passing.append(_gaps(cells[k], vectors.boxes[(owners == k) & fails]))
            failing.append(_gaps(cells[k], vectors.boxes[(owners == k) & ~fails]))
        return passing, failing, [cells[bad * good * (self._count > 1) > 0]]


def _quarters(cell: Floats) -> list[Floats]:
    halves = [[(a, a / 2 + b / 2), (a / 2 + b / 2, b)] for a, b in cell.tolist()]
    return [np.array(box) for box in itertools.product(*map(dict.fromkeys, halves))]


def _gaps(cell: Floats, boxes: Floats) -> Floats:
    """Return the parts of a cell of one parameter that lie in none of these boxes."""
    ranges = boxes[np.argsort(boxes[:, 0, 0]), 0]
    starts = np.maximum.accumulate(np.r_[cell[0, 0], ranges[:, 1]])
    ends = np.minimum(np.r_[ranges[:, 0], cell[0, 1]], cell[0, 1])
    gaps = np.tile(cell, (len(starts), 1, 1))
    gaps[:, 0] = np.column_stack([starts, ends])
    return np.asarray(gaps[starts < ends])
