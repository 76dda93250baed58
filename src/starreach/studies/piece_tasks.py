"""The tasks that work on one piece of a recording, for a stream whose windows are independent.

A piece is an ordinary `Case` with a short clip, so it gets every method, the cross-check and the
enumeration of quantised models. A task holds only its excerpt, and can go to any worker.
`studies.carried_states` has the tasks for a stream with states.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Bools, Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.text import one_line
from starreach.claims.cases import Case
from starreach.claims.pieces import DividedRecording, RecordingPiece
from starreach.engines.query import Outcome
from starreach.model.trace_cache import unchanging
from starreach.perturbations.conversion import input_set
from starreach.perturbations.inputs import InputSet
from starreach.properties.decisions import Decision
from starreach.results.rows import Key
from starreach.studies.context import Context, describe
from starreach.studies.sweep import step_letters

#: A scan takes its points from at most this many members of a union.
SCANNED_MEMBERS = 4
NOT_FINITE = "the model gives NaN or infinity on this sample, without noise"


class Refutation(NamedTuple):
    """A counterexample on one piece.

    Attributes:
        excerpt: The disturbed piece, in the model's input shape.
        original: The clean one.
        columns: What a row says of it, but for the time.
        step: The first step of the recording that it breaks.
        details: The parameters' exact values, and what else reproduces it from the excerpt.
    """

    excerpt: Array
    original: Array
    columns: dict[str, Any]
    step: int
    details: dict[str, Array]


@dataclass(frozen=True, eq=False)
class PieceResult:
    """What a task found on its piece.

    Attributes:
        key: The row.
        piece: The piece.
        is_scan: Whether the task only looked for counterexamples.
        letters: The verdict of each of its steps, or "" if none is known.
        outcome: The stage, the note, the time, and a bound on the steps that were asked about.
        refutation: A counterexample, if one was met.
        carried: For a stream with states, what the next task starts from.
    """

    key: Key
    piece: RecordingPiece
    is_scan: bool
    letters: str = ""
    outcome: Outcome = field(default_factory=Outcome)
    refutation: Refutation | None = None
    carried: Any = None


@dataclass(eq=False)
class PieceTask(ABC):
    """One turn of work on one piece, under one perturbation.

    Attributes:
        case: The piece, as `Case.cut` gives it.
        piece: Where it lies.
        key: The perturbation, in `Context.perturbations`.
        known: The letters of the piece's steps so far.
        seconds: The time that it may take.
    """

    is_scan: ClassVar[bool] = False

    case: Case
    piece: RecordingPiece
    key: Key
    known: str
    seconds: float
    done: bool = field(default=False, init=False)

    @property
    def recording(self) -> DividedRecording:
        return cast(DividedRecording, self.case.recording)

    def step(self, context: Context) -> list[PieceResult]:
        # On a long recording, tracing and lowering count too, so that the time-out holds.
        now = clock.now if self.recording.is_short else clock.now_with_set_up
        start = now()
        try:
            with unchanging(context.run):
                result = self._work(context.with_padding(self.piece.pad))
        except UnsupportedError as error:
            result = self._result(outcome=Outcome(note=one_line(str(error))))
        except Exception as error:
            words = str(error) if isinstance(error, InputError) else describe(error)
            return self.fail(context, one_line(words))
        self.done = True
        return [replace(result, outcome=replace(result.outcome, seconds=now() - start))]

    def fail(self, context: Context, message: str) -> list[PieceResult]:
        self.done = True
        return [self._result(outcome=Outcome(note=message, fixed_verdict="error"))]

    @abstractmethod
    def _work(self, context: Context) -> PieceResult:
        """Do the turn, in a context whose stream has this piece's padding."""

    def _result(self, **found: Any) -> PieceResult:
        return PieceResult((self.case.sample, *self.key), self.piece, self.is_scan, **found)

    def _has(self, letters: str) -> Bools:
        return np.isin(list(self.known), list(letters))

    def _held_to(self, goal: Decision, clean: Array) -> Case:
        """Return the piece's case, held to what the model's output without noise shows."""
        selected = self.recording.selected(self.piece)
        y = np.asarray(clean, np.float64).ravel()[selected]
        if not np.isfinite(y).all():
            raise InputError(NOT_FINITE)
        held = goal.hold(self.recording.labels, goal.means(y, len(self.known)))
        return replace(self.case, selected=selected, outputs=clean.size, expected=held)

    def _run_clean(self, context: Context) -> Case:
        x, model = context.layout.to_model(self.case.x), context.model_for(self.case)
        context.warm_up(model, x)
        return self._held_to(cast(Decision, context.goal), model.replay(x, logits=False))

    def _refutation(
        self, context: Context, found: Outcome, step: int, columns: dict[str, Any], **more: Array
    ) -> Refutation:
        """Record a counterexample that first breaks this step of the piece."""
        assert found.counterexample is not None
        assert found.member is not None
        details = {
            "names": np.array([parameter.name for parameter in found.member.parameters], str),
            "parameters": np.asarray(found.parameters),
            "pad": np.array(self.piece.pad),
        }
        return Refutation(
            found.counterexample,
            context.layout.to_model(self.case.x),
            columns | {"stage": found.stage, "excerpt_start": self.piece.start},
            self.case.first_step + step,
            details | more,
        )

    def _independent_refutation(
        self, context: Context, case: Case, found: Outcome
    ) -> Refutation | None:
        if found.counterexample is None:
            return None
        step = int(context.replayer(case).wrong_steps(found.counterexample).argmax())
        return self._refutation(context, found, step, context.finding(case, found))


def scan_point(inputs: InputSet, number: int) -> Floats | None:
    """Return the parameters of a scan's point: the two extreme corners, and then random ones."""
    box, random = inputs.parameters, np.random.default_rng(number)
    share = random.random(box.lower.shape) if number > 1 else np.full(box.lower.shape, 1.0 - number)
    for _, phase in inputs.phasors if number < 2 else ():  # A hum is worth a run only when loud.
        share[:], share[phase] = 1.0, number / 2
    return inputs.allowed(box.lower * (1 - share) + box.upper * share)


class WindowScan(PieceTask):
    """Runs the deployed model on a piece without noise, and at the ends of the set."""

    is_scan = True

    def _work(self, context: Context) -> PieceResult:
        case, found = self._run_clean(context), Outcome()
        refuted, replayer = np.zeros(len(self.known), bool), context.replayer(case)
        members = list(islice(case.members(context.perturbations[self.key]), SCANNED_MEMBERS))
        for member in members:
            inputs = input_set(member, context.layout.to_model)
            for number in range(2 if len(members) == 1 else 1):
                signs = np.random.default_rng(number).random(inputs.shape) < 0.5
                delta = np.where(signs, inputs.offset.lower, inputs.offset.upper)
                theta = scan_point(inputs, number)
                x = None if theta is None else inputs.point(theta, delta, case.x.dtype)
                # Where a level starts at 0, the lower corner is the clean clip.
                if x is None or np.array_equal(x.ravel(), context.layout.to_model(case.x).ravel()):
                    continue
                if (wrong := replayer.wrong_steps(x)).any() and not refuted.any():
                    found = Outcome(-np.inf, "scan", x, parameters=theta, member=member)
                refuted |= wrong
        return self._result(
            letters=step_letters(case.expected.counted, Outcome(clause_refuted=refuted)),
            refutation=self._independent_refutation(context, case, found),
        )


class WindowProof(PieceTask):
    """Decides the open steps of a piece by the study's method."""

    def _work(self, context: Context) -> PieceResult:
        case, perturbation = self._run_clean(context), context.perturbations[self.key]
        right, asked = case.expected.counted, case.expected.counted & self._has("u")
        if not asked.any():
            return self._result(letters=step_letters(right, Outcome()))
        case = replace(case, expected=case.expected._replace(counted=asked))
        settings = replace(context.settings, timeout=self.seconds)
        outcome = context.ask(case, perturbation, settings, each_step=True)
        letters = np.where(right & ~asked, "u", list(step_letters(asked, outcome)))
        return self._result(
            letters="".join(letters),
            outcome=Outcome(
                outcome.margin_lower,
                outcome.stage,
                timed_out=outcome.timed_out,
                note=outcome.note,
                fixed_verdict=outcome.fixed_verdict,
            ),
            refutation=self._independent_refutation(context, case, outcome),
        )
