"""The tasks of `verify`: one sample under every perturbation and ε that is asked for.

A sweep asks `Context` one query at a time, and turns each outcome into rows. Since sets grow with
ε, one outcome may settle several rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from starreach.base.arrays import Bools
from starreach.claims.cases import Case
from starreach.engines.query import TIE, Outcome
from starreach.perturbations import Perturbation
from starreach.perturbations.containment import holds
from starreach.perturbations.conversion import input_set
from starreach.perturbations.signal import Signal
from starreach.perturbations.weights import weight_noise
from starreach.results.rows import COUNTEREXAMPLE_AT, PROOF_AT, Key, Result, Row
from starreach.results.steps import STEP_LETTERS
from starreach.studies.context import Context

#: A query that took this share of its time-out may have had a part cut short: a stage of `auto`,
#: or else a member of a union.
_STAGE_SHARE, _MEMBER_SHARE = 0.1, 0.5


def _inside(inner: Iterator[Signal], outer: Iterator[Signal]) -> bool:
    """Whether each inner member lies in an outer one of its own, in the same order."""
    return all(any(holds(wide, member) for wide in outer) for member in inner)


def _timed_out(context: Context, outcome: Outcome) -> int:
    """Whether the time may have ended a query, or a part of it."""
    settings = context.settings
    share = _STAGE_SHARE if settings.method == "auto" and context.has_graph else _MEMBER_SHARE
    return int(outcome.timed_out or outcome.seconds >= share * settings.timeout)


class Sweep:
    """The queries of one sample, taken one family at a time. A family differs only in ε.

    Under `auto`, a proof settles every smaller ε and a counterexample every larger one. So the
    largest ε goes first and the smallest next: they are far from the threshold and cheap, and often
    settle all the rest. The others are bisected.
    """

    _each_step = False

    def __init__(self, case: Case, keys: list[Key]) -> None:
        self._case = case
        #: The keys in `Context.perturbations` that are left. Each ends in its ε.
        self._families = [list(f) for _, f in groupby(sorted(keys), lambda key: key[:-1])]
        self._turn = 0
        #: This family's unknown rows, which a later answer may yet settle.
        self._open: list[Row] = []

    @property
    def done(self) -> bool:
        return not self._families

    def step(self, context: Context) -> list[Result[Row]]:
        """Answer the next query, and give its row with any others that the answer settles."""
        asked, case = self._next(context), self._case
        if case.verdict is None:
            outcome = context.ask(case, asked, context.settings, each_step=self._each_step)
        else:
            outcome = Outcome(fixed_verdict=case.verdict)
        return self._record(context, asked, outcome)

    def fail(self, context: Context, message: str) -> list[Result[Row]]:
        """Give the next query up, with an error row."""
        return self._record(
            context, self._next(context), Outcome(note=message, fixed_verdict="error")
        )

    def _next(self, context: Context) -> Perturbation:
        family = self._families[0]
        return context.perturbations[family.pop(self._choose(len(family)))]

    def _record(self, context: Context, asked: Perturbation, outcome: Outcome) -> list[Result[Row]]:
        results = [self._result(context, asked, outcome)]
        if results[0].row.verdict == "unknown":
            self._open.append(results[0].row)
        results += self._implied(context, asked, outcome)
        self._turn += 1
        if not self._families[0]:
            self._families, self._turn, self._open = self._families[1:], 0, []
        return results

    def _choose(self, count: int) -> int:
        return (-1, 0, count // 2)[min(self._turn, 2)]

    def _implied(
        self, context: Context, asked: Perturbation, outcome: Outcome
    ) -> list[Result[Row]]:
        return self._settle(context, asked, outcome) if context.settings.method == "auto" else []

    def _settle(self, context: Context, asked: Perturbation, outcome: Outcome) -> list[Result[Row]]:
        """Give the rows at other ε that follow from this outcome."""
        case, found = self._case, outcome.counterexample

        def covered(key: Key) -> bool:
            other = context.perturbations[key]
            # The sets themselves are compared, so that no verdict rests on how they grow with ε.
            if (other.eps > asked.eps) != (found is not None):
                return False
            if found is None or outcome.member is None:
                return _inside(case.members(other), case.members(asked))
            return any(map(holds_counterexample, case.members(other)))

        def holds_counterexample(member: Signal) -> bool:
            if member.is_box and found is not None:
                return input_set(member, context.layout.to_model).offset.contains(found)
            return outcome.member is not None and holds(member, outcome.member)

        if outcome.verdict == "verified":
            implied = Outcome(outcome.margin_lower, f"{PROOF_AT} {asked.eps!r}")
        elif outcome.verdict == "falsified":
            stage = f"{COUNTEREXAMPLE_AT} {asked.eps!r}"
            implied = replace(outcome, margin_lower=-np.inf, seconds=0.0, stage=stage, note="")
        else:
            return []
        results = []
        for key in list(filter(covered, self._families[0])):
            self._families[0].remove(key)
            results.append(self._result(context, context.perturbations[key], implied))
        for row in [row for row in self._open if covered(row.key[1:])]:
            self._open.remove(row)
            result = self._result(context, context.perturbations[row.key[1:]], implied)
            results.append(result._replace(row=replace(result.row, seconds=row.seconds)))
        return results

    def _result(
        self, context: Context, perturbation: Perturbation, outcome: Outcome
    ) -> Result[Row]:
        case = self._case
        # A verdict on the sample alone says much if the weights move.
        remark = "" if weight_noise(perturbation) and not case.verdict else case.note(perturbation)
        # A set that is all but one point, such as a silent clip, explains a tie.
        note = remark if remark and outcome.note in ("", TIE) else outcome.note
        row = Row(
            **case.identity(perturbation, context.settings),
            eps=perturbation.eps,
            verdict=outcome.verdict,
            margin_lower=float(outcome.margin_lower),
            seconds=round(outcome.seconds, 6),
            stage=outcome.stage,
            timed_out=_timed_out(context, outcome),
            proved_share=outcome.proved_share,
            draws=outcome.draws,
            note=context.note(case, perturbation, note),
            **context.finding(case, outcome),
        )
        if outcome.counterexample is None:
            return Result(row)
        original = context.layout.to_model(case.x)
        return Result(row, outcome.counterexample, original, outcome.weights, outcome.model_file)


class Bisection(Sweep):
    """A sweep for any method, in which no ε is tried above one that has stayed open."""

    def _choose(self, count: int) -> int:
        return count // 2

    def _implied(
        self, context: Context, asked: Perturbation, outcome: Outcome
    ) -> list[Result[Row]]:
        if outcome.verdict != "unknown":
            return self._settle(context, asked, outcome)
        family = self._families[0]
        skipped = Outcome(note="not tried: see a smaller eps", timed_out=True)
        larger = [context.perturbations[key] for key in family if key[-1] > asked.eps]
        del family[len(family) - len(larger) :]
        return [self._result(context, other, skipped) for other in larger]


def step_letters(counted: Bools, outcome: Outcome) -> str:
    """The letter of each step, from an outcome for each step and which are right without noise."""
    lower = outcome.clause_lower
    marks = {
        "misclassified": ~counted,
        "falsified": False if outcome.clause_refuted is None else outcome.clause_refuted,
        "verified": outcome.verdict == "verified" if lower is None else lower > 0,
    }
    conditions = [np.broadcast_to(mark, counted.shape) for mark in marks.values()]
    letters = [STEP_LETTERS[verdict] for verdict in marks]
    return "".join(np.select(conditions, letters, STEP_LETTERS["unknown"]))


class StepSweep(Sweep):
    """A sweep that also gives each step a verdict, for a sample that is not divided into pieces."""

    _each_step = True

    @staticmethod
    def opened(case: Case) -> Case:
        """The case without its verdict, if only some of its steps are wrong without noise."""
        has_more = case.recording is not None or case.expected.counted.any()
        partly_right = case.verdict == "misclassified" and has_more
        return replace(case, verdict=None) if partly_right else case

    def _implied(
        self, context: Context, asked: Perturbation, outcome: Outcome
    ) -> list[Result[Row]]:
        # A counterexample at one ε leaves the steps at a larger one uncounted, so it settles none.
        proved = set(self._letters(outcome)) == {STEP_LETTERS["verified"]}
        return super()._implied(context, asked, outcome) if proved else []

    def _letters(self, outcome: Outcome) -> str:
        case = self._case
        if case.verdict == "error":  # Scores that are not finite say nothing of any step.
            steps = case.recording.steps if case.recording else len(case.expected.counted)
            return STEP_LETTERS["unknown"] * steps
        return step_letters(case.expected.counted, outcome)

    def _result(
        self, context: Context, perturbation: Perturbation, outcome: Outcome
    ) -> Result[Row]:
        result = super()._result(context, perturbation, outcome)
        right = self._case.expected.counted.all() or outcome.verdict == "error"
        verdict = outcome.verdict if right else "misclassified"
        steps, timed_out = self._letters(outcome), _timed_out(context, outcome)
        row = replace(result.row, verdict=verdict, steps=steps, timed_out=timed_out)
        if (x := outcome.counterexample) is not None:
            step = int(context.replayer(self._case).wrong_steps(x).argmax())
            row = replace(row, moment=context.moment(step))
        return result._replace(row=row)
