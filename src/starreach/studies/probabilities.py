"""The tasks of `probability`: proved bounds on how likely a failure is, and a sampled estimate.

The bounds come from a `Partition` of each member of the set, and the estimate from random draws in
the deployed model. The two share only the distribution, so each also checks the other. Tran, Choi,
Okamoto, Hoxha, Fainekos and Prokhorov bound such probabilities for ReLU networks in "Quantitative
Verification for Neural Networks using ProbStars", HSCC 2023.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Ints
from starreach.base.clock import Deadline
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.rounding import gamma
from starreach.base.text import one_line
from starreach.claims.cases import Case
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.query import Outcome
from starreach.engines.sampling import Sampler
from starreach.engines.settings import TEST
from starreach.perturbations import Perturbation
from starreach.perturbations.conversion import input_set
from starreach.perturbations.distribution import Distribution, Mass
from starreach.perturbations.signal import Signal
from starreach.results.rows import Key, ProbabilityRow, Result
from starreach.studies.context import Context, describe
from starreach.studies.cross_check import CROSS_CHECK

#: The confidence of a row's interval, and that at which draws are taken to contradict a bracket.
CONFIDENCE, CERTAINTY = 0.95, 1 - 1e-9
CONTRADICTED = f"{CROSS_CHECK}: the share of random draws that fail is outside the proved bracket"
ANY = Mass(0.0, 1.0)


def clopper_pearson(failed: int, draws: int, confidence: float = CONFIDENCE) -> tuple[float, float]:
    """Return the exact two-sided confidence interval for the probability of a failure.

    It is that of Clopper and Pearson, "The Use of Confidence or Fiducial Limits Illustrated in the
    Case of the Binomial", Biometrika 1934.

    Example:
        >>> [round(end, 4) for end in clopper_pearson(0, 1000)]
        [0.0, 0.0037]
    """
    with clock.paused():
        from scipy.special import betaincinv

    tail, passed = (1 - confidence) / 2, draws - failed
    low = betaincinv(failed, passed + 1, tail) if failed else 0.0
    return float(low), 1 - float(betaincinv(passed, failed + 1, tail)) if passed else 1.0


class FailureProbability:
    """The probability that one sample's goal fails under one perturbation.

    Args:
        context: What the queries share. Its time-out is for all the work together.
        case: The sample.
        perturbation: The set around it. The members of a union are equally likely.
        normal: Whether parameters are normal in place of uniform.
        precision: A bracket is tight once its ends are within the ratio 1 + `precision`.

    Attributes:
        note: Why some part of the set has no bound, if there is a reason.
        found: The first draw that failed, if any did.

    Raises:
        UnsupportedError: The set has no distribution.
    """

    def __init__(
        self,
        context: Context,
        case: Case,
        perturbation: Perturbation,
        normal: bool,
        precision: float,
    ) -> None:
        self._context, self._case, self._perturbation = context, case, perturbation
        self._normal, self._precision = normal, precision
        self._deadline = Deadline(context.settings.timeout)
        self.note, self.found, self._count = "", Outcome(), 0
        for _, distribution in self._members():
            if distribution.undefined:
                raise UnsupportedError(
                    f"{perturbation.name} has no probability distribution, because "
                    f"{distribution.undefined}; use verify, or a set of independent parameters"
                )
            self._count += 1
        if not self._count:
            raise InputError(f"{perturbation.name} gives no set for this sample")

    def _members(self) -> Iterator[tuple[Signal, Distribution]]:
        for member in self._case.members(self._perturbation):
            inputs = input_set(member, self._context.layout.to_model)
            yield member, Distribution(member, inputs, self._normal)

    def is_tight(self, bracket: Mass) -> bool:
        return bracket.high <= bracket.low * (1 + self._precision)

    def bracket(self) -> Mass:
        """Prove a lower and an upper bound. Each member gets its share of the time that is left."""
        deadline, brackets = self._deadline.share(1 - HEURISTICS.estimate_share), list[Mass]()
        for left, pair in zip(range(self._count, 0, -1), self._members(), strict=True):
            if brackets and deadline.passed:
                brackets += [ANY] * left
                break
            try:
                brackets.append(self._member_bracket(*pair, deadline.share(1 / left)))
            except UnsupportedError as error:
                brackets.append(ANY)
                self.note = one_line(str(error))
        if len(set(brackets)) == 1:
            return brackets[0]
        low, high = (math.fsum(ends) / self._count for ends in zip(*brackets, strict=True))
        return Mass(low * (1 - gamma(4)), min(high * (1 + gamma(4)), 1.0))

    def _member_bracket(
        self, member: Signal, distribution: Distribution, deadline: Deadline
    ) -> Mass:
        context, case, settings = self._context, self._case, self._context.settings
        is_run = member.point is not None and settings.arithmetic == "real" and context.has_graph
        if settings.method == TEST or is_run:
            return self._by_one_run(member)
        if not context.has_graph:
            return context.enumeration(case, member).failure_probability(distribution, deadline)
        # Splitting boxes gets nowhere with many parameters, but other methods may prove the whole.
        positions, splits = _positions(distribution), settings.method == "auto"
        if not splits or _dimensions(distribution) > HEURISTICS.few_parameters:
            seconds = max(deadline.left * (0.6 if splits and len(positions) else 1.0), 1e-3)
            outcome = context.decide_member(case, settings, (), False, member, seconds)
            if outcome.verdict == "verified":
                return Mass(0.0, 0.0)
            self.note = outcome.note if outcome.verdict == "unknown" else self.note
        if not splits:
            return ANY
        with clock.paused():
            from starreach.engines.branching.partition import Partition
            from starreach.engines.findings import Findings

        query, failures = context.two_sided(case, member)
        findings = Findings(replace(query, distribution=distribution), settings)
        partition = Partition(findings, failures, positions, findings.mass)
        partition.run(deadline.share(1.0), lambda: self.is_tight(partition.bracket()))
        return partition.bracket()

    def _by_one_run(self, member: Signal) -> Mass:
        """Decide a member that is a single point, and know nothing of any other."""
        if member.point is None:
            return ANY
        x = self._context.layout.to_model(member.point).astype(self._case.x.dtype)
        if (replayer := self._context.replayer(self._case)).violates(x):
            return Mass(1.0, 1.0)
        return Mass(0.0, 0.0) if np.isfinite(replayer.output(x)).all() else ANY

    def draw(self, most: int) -> tuple[int, int]:
        """Run independent draws from the whole set, and return how many failed, and of how many.

        Their number is fixed beforehand, from the time that a few others take. So it does not
        depend on their results, as the confidence interval requires.
        """
        context, dtype = self._context, self._case.x.dtype.type
        fails, least = context.replayer(self._case).failing, HEURISTICS.first_samples
        trial = Sampler(next(self._members())[1], dtype, fails, corners=False)
        seconds = max(self._deadline.left, HEURISTICS.estimate_share * context.settings.timeout / 2)
        for _ in trial.failures(Deadline(seconds / 8), most // 8):
            pass
        rate = (trial.draws + trial.failed_draws) / max(trial.seconds, 1e-6)
        total = int(np.clip(rate * (seconds - trial.seconds), least, most))
        counts = np.random.default_rng(0).multinomial(total, [1 / self._count] * self._count)
        failed = passed = 0
        for seed, (member, distribution) in enumerate(self._members(), 1):
            sampler = Sampler(distribution, dtype, fails, corners=False, seed=seed)
            for x, theta, _ in sampler.failures(Deadline(), int(counts[seed - 1])):
                if self.found.counterexample is None:
                    self.found = Outcome(counterexample=x, parameters=theta, member=member)
            failed, passed = failed + sampler.failed_draws, passed + sampler.draws
        return failed, failed + passed

    def columns(self) -> dict[str, Any]:
        """Do all the work, and return what it adds to a row."""
        bracket = self.bracket()
        is_tight = self.is_tight(bracket)
        failed, draws = self.draw(HEURISTICS.tight_draws if is_tight else HEURISTICS.max_draws)
        least, most = clopper_pearson(failed, draws, CERTAINTY)
        if least > bracket.high or most < bracket.low or (bracket.low == 1 and failed < draws):
            bracket, is_tight, self.note = ANY, False, CONTRADICTED
        interval = clopper_pearson(failed, draws)
        return {
            "verdict": "tight" if is_tight else "unknown",
            **bracket._asdict(),
            "estimate": failed / draws if draws else None,
            **dict(zip(("estimate_low", "estimate_high"), interval, strict=True)),
            "draws": draws,
            "failed_draws": failed,
        }


def _noisy_values(distribution: Distribution) -> Ints:
    offset = distribution.inputs.offset
    return np.flatnonzero((offset.lower < offset.upper) & distribution.has_box_noise)


def _dimensions(distribution: Distribution) -> int:
    return len(distribution.marginals) + len(_noisy_values(distribution))


def _positions(distribution: Distribution) -> Ints:
    """Choose what to split among a problem's parameters, in which any noise follows θ."""
    count, most = len(distribution.marginals), HEURISTICS.max_split_parameters
    if _dimensions(distribution) > most:
        return np.arange(min(count, most))
    return np.concatenate([np.arange(count), count + _noisy_values(distribution)])


class ProbabilitySearch:
    """The task of one sample, which gives a row for one perturbation and ε in each step."""

    def __init__(self, case: Case, keys: list[Key], normal: bool, precision: float) -> None:
        self._case, self._keys, self._options = case, list(keys), (normal, precision)

    @property
    def done(self) -> bool:
        return not self._keys

    def _row(self, context: Context, asked: Perturbation, **columns: Any) -> ProbabilityRow:
        identity = self._case.identity(asked, context.settings)
        return ProbabilityRow(**identity, eps=asked.eps, **columns)

    def step(self, context: Context) -> list[Result[ProbabilityRow]]:
        case, asked, start = self._case, context.perturbations[self._keys.pop(0)], clock.now()
        if case.verdict is not None:
            note = case.note(asked) if case.verdict == "error" else ""
            return [Result(self._row(context, asked, verdict=case.verdict, note=note))]
        found = Outcome()
        try:
            work = FailureProbability(context, case, asked, *self._options)
            columns, note, found = work.columns(), work.note or case.note(asked), work.found
            columns |= context.finding(case, found)
        except UnsupportedError as error:
            columns, note = {"verdict": "unknown"}, one_line(str(error))
        except Exception as error:
            columns, note = {"verdict": "error"}, describe(error)
        seconds, note = round(clock.now() - start, 6), context.note(case, asked, note)
        row = self._row(context, asked, **columns, seconds=seconds, note=note)
        return [Result(row, found.counterexample, context.layout.to_model(case.x))]

    def fail(self, context: Context, message: str) -> list[Result[ProbabilityRow]]:
        asked = context.perturbations[self._keys.pop(0)]
        return [Result(self._row(context, asked, verdict="error", note=message))]
