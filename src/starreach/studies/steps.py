"""A verdict for each step of a sample, for `every_step`."""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Bools, Floats
from starreach.claims.cases import Case
from starreach.engines.query import Outcome
from starreach.engines.settings import Settings
from starreach.model.tracer import UndecidedError
from starreach.perturbations import Perturbation
from starreach.perturbations.signal import Signal
from starreach.properties.decisions import Decision, Held
from starreach.results.rows import STEP_LETTERS, Result, Row
from starreach.studies.answers import Answer, guarded
from starreach.studies.context import Context
from starreach.studies.cross_check import BROKEN, SECOND_OPINION, Disagreement
from starreach.studies.sweep import Sweep


def with_right_steps_open(case: Case) -> Case:
    """A step that is wrong without noise does not keep the others from being counted."""
    partly_right = case.verdict == "misclassified" and case.expected.counted.any()
    return replace(case, verdict=None) if partly_right else case


def _letters(held: Held, proved: Bools | bool, refuted: Bools | bool) -> str:
    marks = {"misclassified": ~held.counted, "falsified": refuted, "verified": proved}
    conditions = [np.broadcast_to(mark, held.counted.shape) for mark in marks.values()]
    return "".join(np.select(conditions, [STEP_LETTERS[v] for v in marks], STEP_LETTERS["unknown"]))


class _Tally:
    """A step is proved if it is on every member of the set, and refuted if it is on any."""

    def __init__(self, context: Context, case: Case) -> None:
        self._context, self._case = context, case
        self._goal, self._held = cast(Decision, context.goal), cast(Held, case.expected)
        self._step_of_clause = self._goal.clause_steps(self._held)
        self._margins = np.full(len(self._held.counted), np.inf)
        self._refuted = np.zeros(len(self._margins), bool)
        self._answer = Answer("unknown", np.inf)

    def count(self, perturbation: Perturbation, settings: Settings) -> Answer:
        deadline = clock.Deadline(settings.timeout)
        left = perturbation.combinations(self._case.seen_by(perturbation))
        for turn, member in enumerate(self._case.members(perturbation)):
            if deadline.passed and turn:
                self._margins[:] = -np.inf
                self._answer = self._answer._replace(margin_lower=-np.inf, timed_out=True)
                break
            seconds = max(deadline.left / max(left - turn, 1), 1e-3)
            self._add(member, replace(settings, timeout=seconds))
        # With no member at all, the margins are still infinite.
        proved = (self._margins > 0) & bool(self._answer.stage)
        steps = _letters(self._held, proved, self._refuted)
        found = self._answer.counterexample is not None
        verdict = "falsified" if found else "verified" if proved.all() else "unknown"
        return self._answer._replace(verdict=verdict, steps=steps)

    def _wrong(self, x: Array) -> Bools:
        y = self._context.output(self._case, x)
        return self._goal.wrong_steps(self._held, y) & ~np.isnan(y).any()

    def _add(self, member: Signal, settings: Settings) -> None:
        with clock.paused():
            from starreach.engines.decide import decide

        context, case = self._context, self._case
        try:
            query = context.query(case, member)
        except UndecidedError as error:
            self._margins[:] = -np.inf
            self._keep(context.refutation(case, member, settings, error), member)
            return
        query = replace(query, broken=lambda x: self._wrong(x)[self._step_of_clause])
        outcome = decide(query, settings)
        lower: Floats | None = outcome.clause_lower
        if lower is None:
            lower = np.full(len(self._step_of_clause), outcome.margin_lower)
        if np.isnan(lower).any():
            raise ArithmeticError(f"stage {outcome.stage} gave a bound of NaN")
        if outcome.clause_refuted is not None:
            self._refuted[self._step_of_clause[outcome.clause_refuted]] = True
        self._keep(outcome, member)
        margins = self._goal.step_margins(self._held, lower)
        looks = (
            context.second_look(case, member, query, outcome.weakest) if margins.max() > 0 else []
        )
        for (x, theta), y in looks:
            if (self._goal.wrong_steps(self._held, y) & (margins > 0)).any():
                if theta is None or not query.violates(x):
                    raise Disagreement(BROKEN)
                # No other part of this proof is to be trusted either.
                margins[:] = -np.inf
                self._keep(Outcome(-np.inf, SECOND_OPINION, x, parameters=theta), member)
                self._answer = self._answer._replace(reason=BROKEN)
        self._margins = np.minimum(self._margins, margins)

    def _keep(self, outcome: Outcome, member: Signal) -> None:
        """The least bound and the first counterexample."""
        before, new = self._answer, self._context.answer(self._case, outcome, member)
        if new.counterexample is not None:
            self._refuted |= self._wrong(new.counterexample)
        self._answer = (new if before.counterexample is None else before)._replace(
            margin_lower=min(before.margin_lower, new.margin_lower),
            timed_out=before.timed_out or new.timed_out,
            reason=before.reason,
        )


class StepSweep(Sweep):
    """A counterexample at one ε leaves the steps at a larger one uncounted, so it settles none."""

    def _ask(self, context: Context, perturbation: Perturbation) -> Answer:
        return guarded(partial(_Tally(context, self._case).count, perturbation, context.settings))

    def _implied(self, context: Context, asked: Perturbation, answer: Answer) -> list[Result[Row]]:
        return super()._implied(context, asked, answer) if answer.verdict == "verified" else []

    def _result(self, context: Context, perturbation: Perturbation, answer: Answer) -> Result[Row]:
        result, held = super()._result(context, perturbation, answer), self._case.expected
        steps = answer.steps or _letters(held, answer.verdict == "verified", False)
        right = held.counted.all() or answer.verdict == "error"
        verdict = answer.verdict if right else "misclassified"
        return result._replace(row=replace(result.row, verdict=verdict, steps=steps))
