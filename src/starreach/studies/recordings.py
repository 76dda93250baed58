"""Goes through long recordings a piece at a time, and joins the pieces' verdicts into rows.

A `RecordingRow` stays in the caller's process. It hands out tasks, which may run in any worker, and
keeps the row's time-out. The work is in rounds. A scan for counterexamples goes first, and then
each round gives the open steps more effort than the last. After every task the row is stored, and
then a checkpoint of where the rounds stand, so a later run goes on from there.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from starreach import __version__
from starreach.base import clock
from starreach.base.arrays import Array
from starreach.claims.cases import Case
from starreach.claims.pieces import SHORT, DividedRecording, RecordingPiece
from starreach.engines.settings import TEST
from starreach.results.folder import Folder
from starreach.results.rows import Key, Result, Row
from starreach.results.steps import joined
from starreach.studies.context import Context
from starreach.studies.piece_tasks import PieceResult, PieceTask, WindowProof, WindowScan
from starreach.studies.workers.pool import Task

if TYPE_CHECKING:
    from starreach.studies.carried_states import Carried

#: The preparation of the data, and a scan, take at most these shares of the time-out.
PREPARATION_SHARE, SCAN_SHARE = 1 / 4, 1 / 3
#: One task scans this many pieces of independent windows.
SCANNED_PIECES = 8
#: A piece gets this many times its even share of the time that is left, and at least these seconds.
SHARES, LEAST_SECONDS = 4, 0.5
#: However long the time-out, no piece holds up the others for longer than this many times that.
MOST_TIMES_LEAST = 60
#: The start of a stream with states gets this share of the time that is left.
START_SHARE = 1 / 3
#: In the first round, that is at most this.
_MOST_START_SECONDS = 120
#: A stream with states is gone through at most this often.
MOST_ROUNDS = 6
_TIME_IS_UP = "the time was up, and the same command goes on from the open steps"
_ATTACKING_METHODS = ("auto", TEST)
#: The bound on a proved step whose own bound was not kept, as from an earlier run.
_POSITIVE = float(np.finfo(float).tiny)


@dataclass
class _Position:
    """Where the rounds stand: the next window to scan and to prove, and a piece's least time."""

    round: int = 0
    scanned: int = 0
    proved: int = 0
    least_seconds: float = LEAST_SECONDS
    #: Whether this round has met a step that more effort might decide.
    again: bool = False
    #: Whether the start of a recording with states has had its turn as an ordinary query.
    started: bool = False


class RecordingRow(ABC):
    """The work on one divided recording under one perturbation.

    Args:
        context: The model, the goal and the method.
        case: The recording.
        key: The perturbation, in `Context.perturbations`.
        stored: The row that an earlier run left, if any.
        folder: Where checkpoints are kept, if anywhere.
        prepared: This row's share of the seconds that reading and hashing the data took. They grow
            with a long recording, so they count towards its time-out.
    """

    def __init__(
        self,
        context: Context,
        case: Case,
        key: Key,
        stored: Row | None,
        folder: Folder[Any] | None,
        prepared: float,
    ) -> None:
        self._context, self._case, self._key, self._folder = context, case, key, folder
        self._recording = cast(DividedRecording, case.recording)
        self._perturbation = context.perturbations[key]
        self.key = (case.sample, *key)
        self._letters = bytearray((stored.steps if stored else "").encode())
        if len(self._letters) != self._recording.steps:
            self._letters = bytearray(b"u" * self._recording.steps)
        self._margin = _POSITIVE if b"v" in self._letters else np.inf
        self._has_refutation = bool(stored and stored.parameters)
        if stored and folder and folder.has_lost(stored):
            self._letters, self._has_refutation = self._letters.replace(b"f", b"u"), False
        most = 0.0 if self._recording.is_short else PREPARATION_SHARE * context.settings.timeout
        self._spent, self._scan_spent = min(prepared, most), 0.0
        self._stage = stored.stage if stored else ""
        self._note, self._is_error = "", False
        self._running: list[RecordingPiece] = []
        self._workers = 1
        self._at, self._is_over, self._has_timed_out = _Position(), False, False
        arrays = folder.checkpoint(self.key) if folder else {}
        # A checkpoint has passed steps whose verdicts only the row knows.
        is_whole = stored is not None and stored.steps.encode() == self._letters
        if is_whole and arrays.get("made for") == self._signature:
            self._restore(arrays)
            self._has_timed_out = True
        self._save()

    @property
    def _signature(self) -> str:
        return f"{__version__} {self._recording.size} {self._recording.lead}"

    def _restore(self, arrays: dict[str, Array]) -> None:
        self._at = _Position(**{name: arrays[name].item() for name in asdict(self._at)})

    def _arrays(self) -> dict[str, Array]:
        values = asdict(self._at) | {"made for": self._signature}
        return {name: np.array(value) for name, value in values.items()}

    def _save(self) -> None:
        if self._folder:
            self._folder.save_checkpoint(self.key, self._arrays())

    @property
    def _left(self) -> float:
        return self._context.settings.timeout - self._spent

    @property
    def _may_scan(self) -> bool:
        settings = self._context.settings
        is_due = (
            self._at.scanned < self._recording.windows and settings.method in _ATTACKING_METHODS
        )
        return is_due and self._scan_spent < SCAN_SHARE * settings.timeout

    def next_task(self, workers: int) -> PieceTask | None:
        """Return a task that can start now, if there is one."""
        if self._is_error or self._is_over or self._left <= 0 or b"u" not in self._letters:
            return None
        self._workers = workers
        if (task := self._next(workers)) is not None:
            self._running.append(task.piece)
        return task

    @abstractmethod
    def _next(self, workers: int) -> PieceTask | None: ...

    @abstractmethod
    def _advance(self, result: PieceResult) -> None:
        """Move the position on, after a task."""

    def _task(
        self, kind: type[PieceTask], piece: RecordingPiece, seconds: float, *more: Any
    ) -> PieceTask:
        known = self._letters[self._recording.steps_of(piece)].decode()
        case = self._case.cut(piece, self._perturbation)
        return kind(case, piece, self._key, known, min(seconds, self._left), *more)

    @property
    def is_waiting(self) -> bool:
        return bool(self._running)

    def take(self, result: PieceResult) -> Iterator[Result[Row]]:
        """Add a task's result, and yield the row so far if that has changed."""
        start, outcome, steps = clock.now(), result.outcome, self._recording.steps_of(result.piece)
        # Tasks that run side by side share the clock.
        seconds = outcome.seconds / min(len(self._running), self._workers)
        self._running.remove(result.piece)
        self._spent += seconds
        self._scan_spent += seconds * result.is_scan
        self._has_timed_out |= outcome.timed_out
        if "v" in result.letters:
            self._margin = min(self._margin, max(outcome.margin_lower, _POSITIVE))
        if not self._is_error:
            self._is_error = outcome.verdict == "error"
            self._note = self._note if outcome.timed_out else outcome.note or self._note
        self._stage = self._stage if self._has_refutation else outcome.stage or self._stage
        old = self._letters[steps].decode()
        self._letters[steps] = (new := joined(old, result.letters)).encode()
        if result.refutation and not self._has_refutation:
            excerpt, original, columns, step, details = result.refutation
            self._has_refutation, self._stage = True, columns["stage"]
            row = replace(self.row(), **columns, moment=self._context.moment(step))
            yield Result(row, excerpt, original, details)
        elif new != old:
            yield Result(self.row())
        self._advance(result)
        self._save()
        self._spent += (clock.now() - start) / (len(self._running) + 1)

    def row(self) -> Row:
        """Return the row as it stands, without its counterexample."""
        letters, verdict = self._letters, "verified"
        for letter, name in ((b"u", "unknown"), (b"f", "falsified"), (b"m", "misclassified")):
            verdict = name if letter in letters else verdict
        margin = self._margin if verdict == "verified" else -np.inf
        return Row(
            **self._case.identity(self._perturbation, self._context.settings),
            eps=self._perturbation.eps,
            verdict="error" if self._is_error else verdict,
            margin_lower=float(margin),
            seconds=round(self._spent, 6),
            stage=self._stage,
            note=self._note,
            timed_out=int(self._has_timed_out or not self._is_over),
            steps=letters.decode(),
        )

    def finish(self) -> Iterator[Result[Row]]:
        """Yield the last row of this run. The checkpoint stays if more time could decide more."""
        first = self._case.cut(self._recording.piece(0, self._recording.size), self._perturbation)
        note = self._note if self._is_error or b"u" in self._letters else ""
        if b"u" in self._letters and not (self._is_over or self._is_error):
            note = "; ".join(filter(None, [note, _TIME_IS_UP if self._folder else ""]))
        if not (note or self._perturbation.description.audio) and first.x.any():
            note = first.note(self._perturbation)
        self._note = self._context.note(first, self._perturbation, note)
        yield Result(self.row())
        if self._folder and (self._is_over or b"u" not in self._letters):
            self._folder.save_checkpoint(self.key, None)


class IndependentWindows(RecordingRow):
    """A recording whose pieces can be decided in any order, and side by side."""

    _misses = _hits = 0

    def _next(self, workers: int) -> PieceTask | None:
        at, recording, frames = self._at, self._recording, len(self._recording.table)
        if self._may_scan:
            piece = recording.piece(at.scanned, SCANNED_PIECES * recording.size)
            at.scanned = piece.stop
            return self._task(WindowScan, piece, np.inf)
        if (step := self._letters.find(b"u", at.proved * frames)) < 0:
            if self._running:
                return None
            if not at.again:  # The time that is left may still go to the scan.
                self._is_over = not self._scan_spent or at.scanned == recording.windows
                self._scan_spent = -np.inf
                return None if self._is_over else self._next(workers)
            self._at = _Position(at.round + 1, at.scanned, 0, 4 * at.least_seconds)
            return self._next(workers)
        # Branching on several windows at once repeats all of them for the sake of one.
        size = max(recording.lead, 1) if at.round else recording.size
        piece = recording.piece(step // frames, size)
        pieces = self._letters.count(b"u", step) / (frames * size)
        at.proved = piece.stop
        share = self._left * min(SHARES * workers / pieces, 1.0 if pieces <= workers else 0.5)
        seconds = np.clip(share, at.least_seconds, MOST_TIMES_LEAST * at.least_seconds)
        return self._task(WindowProof, piece, float(seconds))

    def _advance(self, result: PieceResult) -> None:
        if result.is_scan:
            return
        is_open = b"u" in self._letters[self._recording.steps_of(result.piece)]
        missed = is_open and result.outcome.timed_out
        self._at.again |= missed
        self._misses, self._hits = self._misses + missed, self._hits + (not is_open)
        if missed and self._misses > self._hits + 1:  # Most pieces need longer than they get.
            self._at.least_seconds *= 2
            self._misses = self._hits = 0

    def _restore(self, arrays: dict[str, Array]) -> None:
        super()._restore(arrays)
        self._at.again = True  # The pieces that were running when that run ended are still open.


class SequentialWindows(RecordingRow):
    """A recording that must be followed from its start, so that it has one task at a time."""

    def __init__(self, *given: Any) -> None:
        with clock.paused():
            from starreach.studies import carried_states

        self._tasks = carried_states
        self._scan: Carried = carried_states.Carried()
        self._proof: Carried = carried_states.Carried()
        super().__init__(*given)

    def _next(self, workers: int) -> PieceTask | None:
        at, recording = self._at, self._recording
        if self._running:
            return None
        # Nothing after the last open step matters.
        end = self._letters.rfind(b"u") // len(recording.table) + 1
        at.scanned = recording.windows if at.scanned >= end else at.scanned
        if at.proved >= end or (at.started and self._context.settings.method == TEST):
            self._scan_spent = -np.inf
            if not self._may_scan:
                self._is_over = not at.again or at.round + 1 == MOST_ROUNDS
                if self._is_over:
                    return None
                self._at, self._scan_spent = _Position(at.round + 1), 0.0
                self._scan, self._proof = self._tasks.Carried(), self._tasks.Carried()
                return self._next(workers)
        # The first piece must reach past the padding, and leave the next one its lead.
        size = max(recording.size, -(-recording.pad // recording.hop) + recording.lead + 1)
        if self._may_scan:
            piece = recording.piece(at.scanned, SCANNED_PIECES * size)
            return self._task(self._tasks.StateScan, piece, np.inf, self._scan, at.round)
        if not at.started:  # Its first states are known exactly, so every method applies to it.
            return self._task(
                WindowProof,
                recording.piece(0, SHORT * size),
                min(START_SHARE * self._left, _MOST_START_SECONDS * 4**at.round),
            )
        piece = recording.piece(at.proved, size)
        step = recording.steps_of(piece).start
        follows_proof = not step or self._letters[step - 1 : step] == b"v"
        more = self._proof, at.round, follows_proof
        return self._task(self._tasks.StateProof, piece, np.inf, *more)

    def _advance(self, result: PieceResult) -> None:
        at, carried, end = self._at, result.carried, self._recording.windows
        if result.outcome.verdict == "error":
            return
        if result.is_scan:
            self._scan, at.scanned = (carried, result.piece.stop) if carried else (self._scan, end)
            return
        if not at.started:
            at.started = True
            return
        at.again |= result.outcome.timed_out
        self._proof = carried or self._tasks.Carried()
        if carried is None or result.outcome.stage:
            at.proved = result.piece.stop if carried else end

    def _restore(self, arrays: dict[str, Array]) -> None:
        super()._restore(arrays)
        self._scan, self._proof = (
            self._tasks.Carried.from_arrays(
                {k.removeprefix(name): v for k, v in arrays.items() if k.startswith(name)}
            )
            for name in ("scan ", "proof ")
        )

    def _arrays(self) -> dict[str, Array]:
        both = {"scan ": self._scan.to_arrays(), "proof ": self._proof.to_arrays()}
        return super()._arrays() | {n + k: v for n, own in both.items() for k, v in own.items()}


class PieceSchedule:
    """The tasks of a study, as an iterator that may have more after it has once had none.

    Args:
        tasks: The tasks of whole samples, which go first.
        rows: The divided recordings. Each is started when a worker has nothing else to do.
        workers: How many tasks can run at once.
    """

    def __init__(self, tasks: Iterable[Task], rows: Iterable[RecordingRow], workers: int) -> None:
        self._tasks, self._waiting, self._workers = iter(tasks), iter(rows), workers
        #: The rows that have been started and not finished, by key.
        self._started: dict[Key, RecordingRow] = {}
        self._ended: deque[RecordingRow] = deque()

    def __iter__(self) -> "PieceSchedule":
        return self

    def __next__(self) -> Task:
        if (task := next(self._tasks, None)) is not None:
            return task
        rows = list(self._started.values())
        while (row := rows.pop(0) if rows else next(self._waiting, None)) is not None:
            self._started[row.key] = row
            if (piece := row.next_task(self._workers)) is not None:
                return piece
            if not row.is_waiting:
                self._ended.append(self._started.pop(row.key))
        raise StopIteration

    def rows(self, results: Iterable[Any]) -> Iterator[tuple[Result[Any], bool]]:
        """Turn the tasks' results into rows, each with whether it is the last for its key."""
        for result in results:
            yield from self._last_rows()
            if isinstance(result, PieceResult):
                yield from ((each, False) for each in self._started[result.key].take(result))
            else:
                yield result, True
        yield from self._last_rows()

    def _last_rows(self) -> Iterator[tuple[Result[Any], bool]]:
        while self._ended:
            yield from ((each, True) for each in self._ended.popleft().finish())


def recording_row(context: Context, case: Case, *given: Any) -> RecordingRow:
    """Start or resume the work on a divided recording. The arguments are `RecordingRow`'s."""
    is_sequential = cast(DividedRecording, case.recording).is_sequential
    return (SequentialWindows if is_sequential else IndependentWindows)(context, case, *given)
