"""One sample, made ready for queries. `VerificationProblem` makes a `Case` of each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Ints
from starreach.base.text import one_line
from starreach.claims.pieces import DividedRecording, RecordingPiece
from starreach.engines.settings import Settings
from starreach.perturbations import Perturbation, Sample
from starreach.perturbations.signal import Signal


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Case:
    """A sample in the model's own type, with what its run without noise showed."""

    sample: int
    name: str
    x: Array
    #: The model's further inputs for this sample, such as a mask.
    extras: dict[str, Array]
    #: The resolution of the sample's audio file, or 0.
    pcm_step: float
    rate: int | None = None
    #: The data has one axis, which the model takes as one step's features.
    flat: bool = False
    #: Which of the model's `outputs` flattened outputs the goal is about.
    selected: Ints
    outputs: int
    #: What the goal holds this sample to, such as its class or the centre of a tolerance.
    expected: Any
    label: int | None
    predicted: int | None
    class_name: str
    #: The verdict at every ε, if the run without noise settles it.
    verdict: str | None
    #: If this is given, the fields above are about the recording's first windows alone, and
    #: queries are asked of what `cut` gives.
    recording: DividedRecording | None = None
    #: For such a piece: what its set is made from, and the position of its first step.
    excerpt: Sample | None = None
    first_step: int = 0

    def cut(self, piece: RecordingPiece, perturbation: Perturbation) -> "Case":
        """Return a piece of the recording, for one perturbation. It is held to nothing yet."""
        assert self.recording is not None
        whole = self.recording.whole
        return replace(
            self,
            x=whole.excerpt(piece.start, piece.end),
            expected=None,
            recording=self.recording.for_piece(piece),
            excerpt=perturbation.excerpt(whole, self.rate, piece.start, piece.end),
            first_step=self.recording.steps_of(piece).start,
        )

    def identity(self, perturbation: Perturbation, settings: Settings) -> dict[str, Any]:
        """Return the columns that say which query a row answers."""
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
        """Return the sample in the shape in which this perturbation disturbs it."""
        if self.excerpt is not None:
            return self.excerpt
        assert self.recording is None, "x is only the start of this sample"
        if not self.flat:
            return Sample(self.x, self.rate)
        # It gets one axis, since a single step could not be shifted and would pass for its set.
        tabular = self.rate is None and not perturbation.description.audio
        return Sample(self.x[0], self.rate, as_row=True, tabular=tabular)

    def members(self, perturbation: Perturbation) -> Iterator[Signal]:
        """Yield the sets whose union is the set around the sample."""
        return perturbation.signals(self.seen_by(perturbation))

    def note(self, perturbation: Perturbation) -> str:
        """Say so if a verdict means less than it seems to."""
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
