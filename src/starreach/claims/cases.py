"""One sample, made ready for queries."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Ints
from starreach.base.text import one_line
from starreach.engines.settings import Settings
from starreach.perturbations import Perturbation, Sample, described
from starreach.perturbations.signal import Signal


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Case:
    """A sample in the model's own type, with what its run without noise showed."""

    sample: int
    name: str
    x: Array
    #: The model's further inputs for this sample, such as a mask.
    extras: dict[str, Array]
    pcm_step: float
    rate: int | None = None
    #: The data has one axis, which the model takes as one step's features.
    flat: bool = False
    #: Which of the model's `outputs` flattened outputs the goal is about.
    watched: Ints
    outputs: int
    expected: Any
    label: int | None
    predicted: int | None
    class_name: str
    #: The verdict at every ε, if the run without noise settles it.
    verdict: str | None

    def identity(self, perturbation: Perturbation, settings: Settings) -> dict[str, Any]:
        """The columns that say which query a row answers."""
        return {
            "sample": self.sample,
            "perturbation": perturbation.name,
            "options": perturbation.options,
            "label": self.label,
            "predicted": self.predicted,
            "timeout": float(settings.timeout),
            "name": one_line(self.name),
            "class_name": one_line(self.class_name),
        }

    def seen_by(self, perturbation: Perturbation) -> Sample:
        if not self.flat:
            return Sample(self.x, self.rate)
        # As one step it could not be shifted, and the sample alone would pass for the set.
        tabular = self.rate is None and not described(perturbation).audio
        return Sample(self.x[0], self.rate, as_row=True, tabular=tabular)

    def members(self, perturbation: Perturbation) -> Iterator[Signal]:
        """The sets whose union is the set around the sample."""
        return perturbation.signals(self.seen_by(perturbation))

    def note(self, perturbation: Perturbation) -> str:
        """Says when a verdict means less than it seems to."""
        if self.verdict == "error":
            return "the model gives NaN or infinity on this sample, without noise"
        radius = 0.0
        for box in map(Signal.box, self.members(perturbation)):
            radius = max(radius, np.maximum(box.upper - self.x, self.x - box.lower).max())
            if radius and radius >= self.pcm_step:
                return ""
        if radius:
            return (
                "the radius is under one step of the file's PCM resolution, so no other file of "
                "that format lies in the set"
            )
        if self.x.ndim == 1 and not self.x.any():
            return "the clip is silent, so the radius is 0 and only the clip itself is checked"
        return "the radius is 0, so only the sample itself is checked"
