"""Corners and random draws of a set, which are run in batches by the deployed model.

They are the cheapest way to a counterexample, and the count of draws without one grades an open
query. Nothing here needs the model's graph.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Bools, Floats
from starreach.base.clock import Deadline
from starreach.engines.heuristics import HEURISTICS
from starreach.perturbations.distribution import Distribution


class SampledPoint(NamedTuple):
    """An input of the set in the model's type, with its parameters."""

    x: Array
    theta: Floats
    #: Whether it was drawn from the distribution, as a corner is not.
    is_draw: bool


class Sampler:
    """Runs a seeded sequence of a set's points. Each call goes on where the last one stopped.

    Args:
        distribution: The set and its distribution.
        dtype: The model's input type.
        fails: Says at which of the inputs [points, *input shape] the deployed model fails.
        corners: Whether the sequence starts with corners, or has only draws.
        seed: The seed of the sequence.

    Attributes:
        draws: How many draws have been run without a failure.
        failed_draws: How many draws have failed.
        seconds: The time that all calls have taken.
    """

    def __init__(
        self,
        distribution: Distribution,
        dtype: type[np.floating],
        fails: Callable[[Array], Bools],
        *,
        corners: bool = True,
        seed: int = 0,
    ) -> None:
        self._distribution, self._dtype, self._fails = distribution, dtype, fails
        self._rng = np.random.default_rng(seed)
        self._points = self._sequence(corners)
        self._tried, self.draws, self.failed_draws, self.seconds = 0, 0, 0, 0.0

    @cached_property
    def _ends(self) -> tuple[Array, Array] | None:
        """A box's outermost points of the model's type. What lies between them rounds into it."""
        if not (inputs := self._distribution.inputs).is_box:
            return None
        box = inputs.offset
        low, high = box.snap(box.lower, self._dtype), box.snap(box.upper, self._dtype)
        return None if low is None or high is None else (low, high)

    def _point(self, theta: Floats, delta: Floats, is_draw: bool) -> SampledPoint | None:
        inputs = self._distribution.inputs
        if self._ends is not None:
            return SampledPoint(delta.clip(*self._ends).astype(self._dtype), theta, is_draw)
        if (allowed := inputs.allowed(theta)) is None:
            return None
        x = inputs.point(allowed, delta, self._dtype)
        return None if x is None else SampledPoint(x, allowed, is_draw)

    def _sequence(self, corners: bool) -> Iterator[SampledPoint | None]:
        """Yield three corners for each draw while they last, and None for a point outside."""
        distribution, rng = self._distribution, self._rng
        most = min(distribution.corner_count, HEURISTICS.sampled_corners) if corners else 0
        for number in count():
            if number < most:
                yield self._point(*distribution.corner(rng, number), is_draw=False)
            if most == 1:  # The set is one point.
                return
            if number >= most or number % 3 == 2:
                yield self._point(*distribution.draw(rng), is_draw=True)

    def _batch_size(self, deadline: Deadline) -> int:
        """Batches grow from a few points, and shrink again so as to end by the deadline."""
        least, most = HEURISTICS.sampling_batch
        fitting = HEURISTICS.sampling_values // self._distribution.inputs.offset.lower.size
        in_time = deadline.left * self._tried / self.seconds if self.seconds else least
        return int(max(min(in_time, 4 * self._tried or least, most, fitting), 1))

    def failures(self, deadline: Deadline, most: float = math.inf) -> Iterator[SampledPoint]:
        """Run at least one batch and at most `most` points, and yield each batch's first failure.

        Args:
            deadline: No further batch starts once this has passed.
            most: The greatest number of points to try.
        """
        while most > 0:
            began = clock.now()
            taken = list(islice(self._points, int(min(self._batch_size(deadline), most))))
            failed = self._run([point for point in taken if point is not None])
            most, self._tried = most - len(taken), self._tried + len(taken)
            self.seconds += clock.now() - began
            yield from failed[:1]
            if deadline.passed or not taken:
                break

    def _run(self, points: list[SampledPoint]) -> list[SampledPoint]:
        wrong: Iterable[bool] = self._fails(np.array([p.x for p in points])) if points else ()
        failed = [point for point, fails in zip(points, wrong, strict=True) if fails]
        failed_draws = sum(point.is_draw for point in failed)
        self.failed_draws += failed_draws
        self.draws += sum(point.is_draw for point in points) - failed_draws
        return failed
