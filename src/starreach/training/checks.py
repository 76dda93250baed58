"""Asks `verify` how a model stands on the validation samples. Nothing else here makes a claim."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from starreach.base import clock
from starreach.layers.model import Model
from starreach.specs.perturbations import Perturbation
from starreach.studies.questions.options import split_options
from starreach.studies.questions.study import Study
from starreach.studies.run import verify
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

    def __call__(self, model: Model) -> Standing:
        start = clock.now_with_set_up()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The whole study has given them once.
            every = split_options(self._options | {"samples": self._samples})
            right = sum(case.verdict is None for case in Study(model, self._data, [], *every).cases)
            proved = self._proved(model, self._samples[: self._checked or LEAST_CHECKED])
            if not self._checked:
                proved += self._extend(model, start)
        self.seconds = clock.now_with_set_up() - start
        return Standing(len(self._samples), right, self._checked, proved)

    def _extend(self, model: Model, start: float) -> int:
        """Double the samples for as long as that should fit."""
        most, proved = min(len(self._samples), MOST_CHECKED), 0
        done = min(most, LEAST_CHECKED)
        while done < most and 2 * (clock.now_with_set_up() - start) < self._allowed:
            proved += self._proved(model, self._samples[done : (done := min(2 * done, most))])
        self._checked = done
        return proved

    def _proved(self, model: Model, samples: Sequence[int]) -> int:
        options: dict[str, Any] = self._options | {"samples": samples}
        return verify(model, self._data, self._perturbation, **options).cells[0].verified
