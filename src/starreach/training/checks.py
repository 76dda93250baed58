"""Asks `verify` how a model stands on the validation samples. Nothing else here makes a claim."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from starreach.api import verify
from starreach.base import clock
from starreach.claims.options import split_options
from starreach.model.base import Model
from starreach.perturbations import Perturbation
from starreach.studies.study import Study
from starreach.training.plans import Standing

#: The samples that a check verifies however long it takes, and the most.
LEAST_CHECKED, MOST_CHECKED = 2, 128


class Checker:
    """The first check verifies as many samples as fit in `seconds`, and later ones the same."""

    def __init__(
        self,
        study: Study,
        perturbation: Perturbation,
        samples: Sequence[int],
        options: Mapping[str, Any],
        seconds: float,
    ) -> None:
        self._data, self._perturbation, self._samples = study.data, perturbation, samples
        self._options = {**options, "progress": False, "layout": study.layout.axes}
        self._allowed, self._checked = seconds, 0
        #: How long the last check took.
        self.seconds = 0.0

    def __call__(self, model: Model, share: float = 1.0) -> tuple[Standing, int]:
        """Also gives how many samples are proved on this share of the set."""
        start, smaller = clock.now_with_set_up(), self._perturbation.scaled(share)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The whole study has given them once.
            every = split_options(self._options | {"samples": self._samples})
            right = sum(case.verdict is None for case in Study(model, self._data, [], *every).cases)
            if self._checked:
                partly, proved = self._proved(model, self._samples[: self._checked], smaller)
            else:
                partly = proved = self._first(model, start)
        self.seconds = clock.now_with_set_up() - start
        return Standing(len(self._samples), right, self._checked, proved), partly

    def _first(self, model: Model, start: float) -> int:
        """Double the samples for as long as that should fit."""
        most, proved = min(len(self._samples), MOST_CHECKED), 0
        while self._checked < most:
            end = min(2 * self._checked or LEAST_CHECKED, most)
            proved += self._proved(model, self._samples[self._checked : end], self._perturbation)[1]
            self._checked = end
            if 2 * (clock.now_with_set_up() - start) > self._allowed:
                break
        return proved

    def _proved(self, model: Model, samples: Sequence[int], smaller: Perturbation) -> list[int]:
        options: dict[str, Any] = self._options | {"samples": samples}
        both = smaller, self._perturbation
        rows = verify(model, self._data, both, **options).rows
        return [sum(r.verdict == "verified" and r.eps == each.eps for r in rows) for each in both]
