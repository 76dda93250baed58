"""The tasks of `radius`: bisection for one sample's robust radius, under one deadline.

Proofs raise the lower end of a bracket and counterexamples lower the upper end. A query that stays
unknown moves neither, so each edge of the undecided range between them is bisected by itself.

The search works on levels. Level k is the first guess with its radius multiplied by 2ᵏ, and where ε
is a whole number, it is its own level.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from starreach.base import clock
from starreach.base.errors import InputError
from starreach.claims.cases import Case
from starreach.engines.query import Outcome
from starreach.engines.settings import TEST
from starreach.perturbations import Perturbation, Sample
from starreach.perturbations.containment import beyond, holds
from starreach.perturbations.conversion import input_set
from starreach.perturbations.signal import Signal
from starreach.perturbations.weights import weight_noise
from starreach.results.rows import Key, RadiusRow, Result
from starreach.studies.context import Context, describe

#: The range of levels that is searched.
LOWEST, HIGHEST = -24.0, 12.0
#: More slabs than this around a proved set cost about as much as the whole.
MOST_SLABS = 4
#: The methods that can take long and can refute, with the cheap ones to try before each.
_CHEAP = {"auto": ("star", "attack"), "exact-star": ("star",), TEST: ()}


def check_precision(precision: float) -> None:
    """Refuse a ratio 1 + `precision` that no search between two bounds could reach."""
    if not 1e-9 <= precision < math.inf:
        raise InputError(f"the precision must be at least 1e-9, not {precision}")


class GeometricLevels:
    """The levels of a perturbation whose ε is a real number, from `lowest` to `highest`."""

    def __init__(self, guess: Perturbation, precision: float) -> None:
        self.guess, about = guess, guess.description
        #: Levels this close are as good as one.
        self.precision = math.log2(1 + precision)
        self.lowest, self.highest = LOWEST, HIGHEST
        if math.isfinite(about.highest) and about.level:
            self.highest = (about.highest - guess.eps) / 20 * math.log2(10)
        elif math.isfinite(about.highest):
            self.highest = math.log2(about.highest / guess.eps)

    def at(self, level: float) -> Perturbation:
        top = self.guess.description.highest
        if level >= self.highest and math.isfinite(top):  # scaling would miss it by a rounding
            return self.guess.at(top)
        return self.guess.scaled(2.0**level)

    def between(self, low: float, high: float) -> float:
        """The next level to try: the middle, or a growing step towards an infinite end."""
        if math.isfinite(high - low):
            return (low + high) / 2
        if math.isfinite(low):
            return min(low + max(2, low), self.highest)
        return max(high - max(2, -high), self.lowest) if math.isfinite(high) else 0.0


class WholeLevels(GeometricLevels):
    """The levels of a whole-numbered ε. They are raised slowly, since their sets grow fast."""

    def __init__(self, guess: Perturbation, steps: int) -> None:
        self.guess, self.precision = guess, 1
        self.lowest, self.highest = 0, min(max(steps, guess.eps), guess.description.highest)

    def at(self, level: float) -> Perturbation:
        return self.guess.at(level)

    def between(self, low: float, high: float) -> float:
        if math.isfinite(high):
            return (max(low, -1) + high) // 2
        return min(low + max(low // 2, 1), self.highest) if low >= 0 else self.guess.eps


class SetDifference(Perturbation):
    """A set that holds all of `outer` outside the proved `inner`, and is far less to search."""

    def __init__(self, outer: Perturbation, inner: Perturbation) -> None:
        vars(self).update(name=outer.name, description=outer.description, eps=outer.eps)
        self._outer, self._inner = outer, inner

    def combinations(self, sample: Sample) -> int:
        return self._outer.combinations(sample)

    def signals(self, sample: Sample) -> Iterator[Signal]:
        proved, new = self._inner.signals(sample), False
        for member in self._outer.signals(sample):
            inner = next(proved, None)
            if inner is None or not holds(inner, member):
                new = True
                yield from [member] if inner is None else beyond(member, inner, MOST_SLABS)
        if not new:
            yield member  # Nothing is new, but a query needs a set.


class Bracket:
    """The highest level proved and the lowest refuted, for one sample and perturbation.

    Args:
        context: What decides each query. Its time-out is for the whole search.
        case: The sample.
        guess: The perturbation at level 0.
        precision: The search ends when the two radii are within the ratio 1 + `precision`.
    """

    def __init__(self, context: Context, case: Case, guess: Perturbation, precision: float) -> None:
        self._context, self._case, self._whole = context, case, guess.description.whole
        self._levels = (
            WholeLevels(guess, len(case.seen_by(guess).x))
            if self._whole
            else GeometricLevels(guess, precision)
        )
        self._precision = self._levels.precision
        self._deadline = clock.Deadline(context.settings.timeout)
        self._slowest = 0.0
        #: The levels that each method has left open, when it was given that many seconds.
        self._undecided: dict[tuple[str, float], list[float]] = {}
        self.proved, self.refuted = -math.inf, math.inf
        #: The outcome at the lowest level refuted.
        self.refutation = Outcome()
        self.error, self.reason = False, ""

    @property
    def tight(self) -> bool:
        return self.refuted - self.proved <= self._precision

    def eps(self, level: float) -> float:
        return self._levels.at(level).eps if math.isfinite(level) else level

    def close(self) -> None:
        """Narrow the bracket. Cheap, coarse rounds go first, so any deadline leaves both ends."""
        method, timeout = self._context.settings.method, self._context.settings.timeout
        cheap = _CHEAP.get(method, (method,))
        if not self._context.has_graph:  # Its first stage would bound nothing.
            cheap = cheap[1:]
        for width in (max(0.5, self._precision), self._precision):
            for name in cheap:
                self._round(name, math.inf, width)
        if method in _CHEAP:
            # An undecided query takes all its time, so time-outs start short and grow.
            seconds = max(min(timeout, 60) / 32, 3 * self._slowest)
            while self._round(method, seconds, self._coarse()):
                seconds *= 4
            self._round(method, seconds, self._precision)
        if self.proved >= self._levels.highest:
            self.reason = "it is proved at the largest eps tried"

    def _coarse(self) -> float:
        return max(self._precision, min((self.refuted - self.proved) / 8, 0.25))

    def _round(self, name: str, seconds: float, width: float) -> bool:
        """Bisect each edge of the undecided range that a method can move.

        Args:
            name: The method, or "attack" for the attack alone.
            seconds: The time-out of each query.
            width: An edge is left alone once it is known to within this many levels.

        Returns:
            Whether some query timed out, so that a round with more time could do more.
        """
        undecided = self._undecided.setdefault((name, seconds), [])
        timed_out = False
        while (left := self._deadline.left) > 0 and not self.error:
            inside = [level for level in undecided if self.proved < level < self.refuted]
            gaps = [(self.proved, min(inside, default=self.refuted))] * (name != "attack")
            if name in ("attack", *_CHEAP):
                gaps.append((max(inside, default=self.proved), self.refuted))
            lowest, highest = self._levels.lowest, self._levels.highest
            gaps = [(a, b) for a, b in gaps if b - a > width and a < highest and b > lowest]
            if not gaps:
                return timed_out
            level = self._levels.between(*max(gaps, key=lambda gap: gap[1] - gap[0]))
            outcome = self._ask(level, name, min(seconds, left))
            if outcome.verdict == "unknown":
                undecided.append(level)
                timed_out |= outcome.timed_out
        return False

    def _ask(self, level: float, name: str, seconds: float) -> Outcome:
        with clock.paused():
            from starreach.engines.methods import ATTACK_ALONE

        method, stages = ("auto", ATTACK_ALONE) if name == "attack" else (name, ())
        settings = replace(self._context.settings, method=method, timeout=seconds)
        asked = self._levels.at(level)
        is_cheap = self._context.settings.method in _CHEAP
        if is_cheap and math.isfinite(self.proved) and not weight_noise(asked):
            asked = SetDifference(asked, self._levels.at(self.proved))
        outcome = self._context.ask(self._case, asked, settings, stages=stages)
        self.error, self.reason = outcome.verdict == "error", outcome.note or self.reason
        if name == "star":
            self._slowest = max(self._slowest, outcome.seconds)
        if outcome.verdict == "verified":
            self.proved = level
        elif outcome.counterexample is not None:
            self.refuted, self.refutation = level, outcome
            if not self._whole and outcome.weights is None:
                self._shrink(outcome)
        return outcome

    def _shrink(self, outcome: Outcome) -> None:
        """Pull a counterexample into smaller sets for as long as it works, which takes no proof."""
        found, wide, arrange = outcome.counterexample, outcome.member, self._context.layout.to_model
        if found is None or wide is None or outcome.parameters is None:
            return
        violates, inputs = self._context.violates(self._case), input_set(wide, arrange)
        delta = found.astype(float)
        if outcome.parameters.size:
            delta -= inputs.moved(outcome.parameters)
        low = max(self.proved, self.refuted - 8)
        while self.refuted - low > self._precision / 4:
            level = (low + self.refuted) / 2
            member = _counterpart(wide, self._case.members(self._levels.at(level)))
            theta = point = None
            if member is not None:
                inputs = input_set(member, arrange)
                theta = inputs.allowed(outcome.parameters)
                point = None if theta is None else inputs.point(theta, delta, found.dtype)
            if point is not None and violates(point):
                self.refuted = level
                self.refutation = replace(
                    outcome, counterexample=point, member=member, parameters=theta
                )
            else:
                low = level


def _counterpart(wide: Signal, members: Iterator[Signal]) -> Signal | None:
    """The member that has had the same done to it as `wide`, at another ε."""
    return next((member for member in members if member.outline == wide.outline), None)


def is_too_coarse(row: RadiusRow, perturbation: Perturbation, precision: float | None) -> bool:
    """Whether a stored row is called tight although its radii are not within `precision`."""
    if row.verdict != "tight" or precision is None or perturbation.description.whole:
        return False
    ratio = (1 + precision) * (1 + 1e-8)  # A spreadsheet may have rounded the radii.
    if perturbation.description.level:
        return row.refuted - row.proved > 20 * math.log10(ratio)
    return row.refuted > row.proved * ratio


class RadiusSearch:
    """The task of one sample, which closes a bracket for one perturbation in each step."""

    def __init__(self, case: Case, guesses: list[Key], precision: float) -> None:
        self._case, self._guesses, self._precision = case, list(guesses), precision

    @property
    def done(self) -> bool:
        return not self._guesses

    def step(self, context: Context) -> list[Result[RadiusRow]]:
        case, guess, start = self._case, context.perturbations[self._guesses.pop(0)], clock.now()
        row = RadiusRow(
            **case.identity(guess, context.settings),
            verdict=case.verdict or "unknown",
            note=case.note(guess),
        )
        if case.verdict is not None:
            return [Result(row)]
        bracket = Bracket(context, case, guess, self._precision)
        try:
            bracket.close()
        except Exception as error:
            bracket.error, bracket.reason = True, describe(error)
        proved = bracket.eps(bracket.proved)
        is_plain = math.isfinite(proved) and not weight_noise(guess)
        note = case.note(guess.at(proved)) if is_plain else ""
        row = replace(
            row,
            proved=proved,
            refuted=bracket.eps(bracket.refuted),
            verdict="error" if bracket.error else "tight" if bracket.tight else "unknown",
            seconds=round(clock.now() - start, 6),
            note=context.note(
                case, guess, bracket.reason if bracket.error else note or bracket.reason
            ),
            **context.finding(case, bracket.refutation),
        )
        found, original = bracket.refutation, context.layout.to_model(case.x)
        return [Result(row, found.counterexample, original, found.weights, found.model_file)]

    def fail(self, context: Context, message: str) -> list[Result[RadiusRow]]:
        guess = context.perturbations[self._guesses.pop(0)]
        identity = self._case.identity(guess, context.settings)
        return [Result(RadiusRow(**identity, verdict="error", note=message))]
