"""How a stream's recording is divided into pieces, each of which is a few windows.

A goal about every step of a stream is decided a piece at a time, so that memory does not grow with
the recording. A short recording is one piece. `studies.recordings` goes through the others.
"""

from dataclasses import dataclass, replace

import numpy as np

from starreach.base.arrays import Ints
from starreach.model.stream import Stream
from starreach.perturbations.whole import WholeSample

#: A piece's windows hold about this many values together, and are no more than this many.
PIECE_VALUES, MOST_WINDOWS = 2**14, 64
#: So many pieces are a short recording. It is run without noise before the first query, and if
#: its stream has states, it is not divided.
SHORT = 8


def piece_windows(stream: Stream, features: int, average: int) -> int:
    """Return the number of windows in a piece, for a clip with this many values in each step."""
    return max(min(PIECE_VALUES // (stream.window * features), MOST_WINDOWS), average)


def short_length(stream: Stream, features: int, average: int) -> int:
    """Return the length of the longest recording that is short."""
    return SHORT * piece_windows(stream, features, average) * stream.hop + stream.window - 1


@dataclass(frozen=True)
class RecordingPiece:
    """Some consecutive windows of a recording, and the part of it that they read.

    Attributes:
        first: The first window that is decided.
        stop: The window after the last.
        lead: How many windows before `first` are run too, for the mean of the scores.
        start: The first sample or time step that is read.
        end: The one after the last.
        pad: The number of zeros that come before `start`.
    """

    first: int
    stop: int
    lead: int
    start: int
    end: int
    pad: int


@dataclass(frozen=True, eq=False)
class DividedRecording:
    """A sample that is decided in pieces.

    Attributes:
        whole: Its values, and the levels that sets take from them.
        window: The stream's three lengths, with `hop` and `pad`.
        table: The positions of the scores among one window's outputs, [its steps, scores].
        outputs: The number of those outputs.
        size: The number of windows in a piece.
        lead: How many earlier windows a decision reads.
        is_sequential: Whether a decision depends on the whole past, through states or hysteresis.
        is_short: Whether all of it has been run without noise.
        labels: The decision that is right at each step. By default it is the one without noise.
    """

    whole: WholeSample
    window: int
    hop: int
    pad: int
    table: Ints
    outputs: int
    size: int
    lead: int
    is_sequential: bool
    is_short: bool
    labels: Ints | None = None

    @property
    def windows(self) -> int:
        return (self.whole.length + self.pad - self.window) // self.hop + 1

    @property
    def steps(self) -> int:
        return self.windows * len(self.table)

    def piece(self, first: int, count: int) -> RecordingPiece:
        """Return the piece that decides so many windows from this one on, or all that are left."""
        stop, lead = min(first + count, self.windows), min(first, self.lead)
        start = (first - lead) * self.hop - self.pad
        end = (stop - 1) * self.hop - self.pad + self.window
        return RecordingPiece(first, stop, lead, max(start, 0), max(end, 1), max(-start, 0))

    def steps_of(self, piece: RecordingPiece) -> slice:
        return slice(piece.first * len(self.table), piece.stop * len(self.table))

    def selected(self, piece: RecordingPiece) -> Ints:
        """Return the flat positions of the scores in the output for a piece, with its lead."""
        windows = np.arange(piece.lead + piece.stop - piece.first)
        return np.ravel(windows[:, None, None] * self.outputs + self.table)

    def for_piece(self, piece: RecordingPiece) -> "DividedRecording":
        """Return a copy with the labels of one piece alone, which is light enough to travel."""
        return replace(
            self, labels=None if self.labels is None else self.labels[self.steps_of(piece)]
        )
