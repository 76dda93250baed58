"""One sample under every perturbation and ε that is asked for."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from starreach.claims.cases import Case
from starreach.perturbations import Perturbation
from starreach.perturbations.signal import Signal
from starreach.results.rows import COUNTEREXAMPLE_AT, PROOF_AT, Result, Row
from starreach.studies.answers import Answer
from starreach.studies.context import Context


def _inside(inner: Iterator[Signal], outer: Iterator[Signal]) -> bool:
    """Whether each inner member lies in an outer one of its own, in the same order."""
    return all(any(wide.holds(member) for wide in outer) for member in inner)


class Sweep:
    """Under `auto`, a proof settles every smaller ε and a counterexample every larger one.

    So the largest ε goes first and the smallest next: they are far from the threshold and cheap,
    and often settle all the rest. The others are bisected.
    """

    def __init__(self, case: Case, perturbations: list[Perturbation]) -> None:
        self._case = case
        ordered = sorted(perturbations, key=lambda p: (p.name, p.options, p.eps))
        self._families = [list(f) for _, f in groupby(ordered, lambda p: (p.name, p.options))]
        self._turn = 0
        #: This family's unknown rows, which a later answer may yet settle.
        self._open: list[tuple[Perturbation, Row]] = []

    @property
    def done(self) -> bool:
        return not self._families

    def step(self, context: Context) -> list[Result[Row]]:
        return self._next(
            context, None if self._case.verdict is None else Answer(self._case.verdict)
        )

    def fail(self, context: Context, message: str) -> list[Result[Row]]:
        return self._next(context, Answer("error", reason=message))

    def _next(self, context: Context, given: Answer | None) -> list[Result[Row]]:
        family = self._families[0]
        asked = family.pop(self._choose(len(family)))
        answer = given or self._ask(context, asked)
        results = [self._result(context, asked, answer)]
        if answer.verdict == "unknown":
            self._open.append((asked, results[0].row))
        results += self._implied(context, asked, answer)
        self._turn += 1
        if not family:
            self._families, self._turn, self._open = self._families[1:], 0, []
        return results

    def _ask(self, context: Context, perturbation: Perturbation) -> Answer:
        return context.ask(self._case, perturbation, context.settings)

    def _choose(self, count: int) -> int:
        return (-1, 0, count // 2)[min(self._turn, 2)]

    def _implied(self, context: Context, asked: Perturbation, answer: Answer) -> list[Result[Row]]:
        return self._settle(context, asked, answer) if context.settings.method == "auto" else []

    def _settle(self, context: Context, asked: Perturbation, answer: Answer) -> list[Result[Row]]:
        case, found = self._case, answer.counterexample

        def covered(other: Perturbation) -> bool:
            # On the sets themselves, so that no verdict rests on how they grow or round with ε.
            if (other.eps > asked.eps) != (found is not None):
                return False
            if found is None or answer.member is None:
                return _inside(case.members(other), case.members(asked))
            return any(map(holds_counterexample, case.members(other)))

        def holds_counterexample(member: Signal) -> bool:
            if member.is_box and found is not None:
                return member.inputs(context.layout.to_model).offset.contains(found)
            return answer.member is not None and member.holds(answer.member)

        if answer.verdict == "verified":
            implied = Answer("verified", answer.margin_lower, stage=f"{PROOF_AT} {asked.eps!r}")
        elif answer.verdict == "falsified":
            stage = f"{COUNTEREXAMPLE_AT} {asked.eps!r}"
            implied = answer._replace(margin_lower=-math.inf, seconds=0.0, stage=stage, reason="")
        else:
            return []
        results = []
        for other in list(filter(covered, self._families[0])):
            self._families[0].remove(other)
            results.append(self._result(context, other, implied))
        for other, row in [pair for pair in self._open if covered(pair[0])]:
            self._open.remove((other, row))
            result = self._result(context, other, implied)
            results.append(result._replace(row=replace(result.row, seconds=row.seconds)))
        return results

    def _result(self, context: Context, perturbation: Perturbation, answer: Answer) -> Result[Row]:
        case = self._case
        row = Row(
            **case.identity(perturbation, context.settings),
            eps=perturbation.eps,
            verdict=answer.verdict,
            margin_lower=answer.margin_lower,
            seconds=round(answer.seconds, 6),
            stage=answer.stage,
            note=answer.reason or case.note(perturbation),
            **context.finding(case, answer),
        )
        if answer.counterexample is None:
            return Result(row)
        return Result(row, answer.counterexample, context.layout.to_model(case.x))


class Bisection(Sweep):
    """For any method: a proof settles every smaller ε, and none is tried above an open one."""

    def _choose(self, count: int) -> int:
        return count // 2

    def _implied(self, context: Context, asked: Perturbation, answer: Answer) -> list[Result[Row]]:
        if answer.verdict != "unknown":
            return self._settle(context, asked, answer)
        family, skipped = (
            self._families[0],
            Answer("unknown", reason="not tried: see a smaller eps"),
        )
        larger = [other for other in family if other.eps > asked.eps]
        del family[len(family) - len(larger) :]
        return [self._result(context, other, skipped) for other in larger]
