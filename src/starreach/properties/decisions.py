"""The goals that are about a class: the rules by which deployed systems turn scores into one.

The selected outputs are a table [steps, scores], and most goals have one step. Each rule has two
sides that share no code. `decide` applies it to the model's real output, and `clauses` says in
linear inequalities, for the engines to prove, that it gives a certain class.

A rule may decide on the mean of the last few steps' scores. The table then has a row for each step
that a mean reads, so its first rows may belong to steps about which nothing is asked.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, islice, pairwise
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.base.errors import UnsupportedError
from starreach.base.rounding import UNIT
from starreach.ir.nodes import Graph
from starreach.properties.goals import differences
from starreach.properties.linear import Property
from starreach.properties.output_kind import output_kind

#: The decision where no class is reported, and the position of a term that is left out.
NONE = -1
SAME_CLASS = "the class stays the same"
#: The most inequalities for "within the top k" at one step.
MOST_ATOMS = 2048
#: How far under the logit of saturation `separating_lines` puts its vertices.
_VERTICES = (10.0, 5.0, 0.7)
#: Stands for the logit of a threshold that a rounded sigmoid may never cross.
_UNREACHABLE = 1e30


class Atom(NamedTuple):
    """The inequality score[plus] − slope·score[minus] + bias > 0."""

    plus: int
    minus: int
    bias: float = 0.0
    slope: float = 1.0


Clause = tuple[Atom, ...]


class ExpectedClasses(NamedTuple):
    """The decisions that one sample must keep, at each step."""

    classes: Ints
    #: False at the steps that are wrong without noise, of which nothing is asked.
    counted: Bools
    #: The scores without noise, [steps, scores].
    clean: Floats


@cache
def separating_lines(gap: float) -> tuple[float, list[tuple[float, float]]]:
    """Bound from inside, by a polygon, the logits (a, b) for which σ(a) − σ(b) > gap.

    That region is a > g(b), where g(b) = log((1 + gap)·eᵇ + gap) − log(1 − gap − gap·eᵇ). Both
    terms are convex, so the region is convex, and it holds the polygon through any points of its
    edge. It also holds the rays that go on from the last point with a larger a, and from the first
    with a smaller b. It is symmetric under (a, b) → (−b, −a).

    Returns:
        A limit and a list of (slope, bias). The polygon is b < limit, a > −limit and, for each
        pair, a − slope·b + bias > 0.
    """
    saturated = math.log((1 - gap) / gap)
    rivals = [saturated - under for under in _VERTICES if under < saturated]
    upper = [
        (b + math.log1p(gap * (1 + math.exp(-b))) - math.log1p(-gap * (1 + math.exp(b))), b)
        for b in rivals
    ]
    points = [(-b, -a) for a, b in reversed(upper)] + upper
    slopes = [((a2 - a1) / (b2 - b1), a1, b1) for (a1, b1), (a2, b2) in pairwise(points)]
    return rivals[-1], [(slope, slope * b - a) for slope, a, b in slopes]


@dataclass(frozen=True, kw_only=True)
class Decision(ABC):
    """A rule that gives a class at each step, as a `Goal`."""

    #: How many scores each step has.
    scores: int
    #: Whether the proof is about the values before a trailing softmax or sigmoid.
    logits: bool
    #: That softmax or sigmoid, if the model ends in one.
    head: str | None
    #: The most by which the deployed runtime's trailing sigmoid is off. 0 if there is none.
    sigmoid_error: float = 0.0
    #: A step is decided on the mean scores of this many steps, or of as many as there have been.
    average: int = 1
    #: Whether a score that equals a rival's or a threshold is wrong, as quantised scores often do.
    ties_fail: bool = False

    @abstractmethod
    def decide(self, y: Floats) -> Ints:
        """Return the class at each step, from the real scores [steps, scores]."""

    @abstractmethod
    def clauses(self, held: ExpectedClasses, step: int) -> Iterator[Clause]:
        """Yield clauses that all hold only if the decision at this step is the expected one."""

    @property
    def may_tie(self) -> bool:
        """Whether scores that it compares can round to one although their logits are far apart."""
        return self.scores > 1 and bool(self.sigmoid_error)

    def necessary_clauses(self, held: ExpectedClasses, step: int) -> Iterator[Clause]:
        """Yield those of `clauses` without which this step or an earlier one is wrong."""
        return self.clauses(held, step)

    def wrong(self, classes: Ints, y: Floats) -> Bools:
        """Tell at which steps the scores [steps, scores] do not give `classes` [steps]."""
        return np.asarray(self.decide(y) != classes)

    def wrong_steps(self, held: ExpectedClasses, y: Floats) -> Bools:
        return self.wrong(held.classes, self.decided_scores(held.classes, y)) & held.counted

    def decided_scores(self, classes: Ints, y: Floats) -> Floats:
        """Return the scores [steps, scores] that the steps with these classes are judged on."""
        return self._against(classes, self.means(y, len(classes)), y)

    def _against(self, classes: Ints, y: Floats, terms: Floats) -> Floats:
        """If ties fail, move each score by the least amount, so that all go against `classes`.

        Codes with equal sums give means that differ by the rounding of their `terms` to float32.
        So a mean is moved by more than that.
        """
        if not self.ties_fail:
            return y
        way = np.where(self._favouring(classes), -1.0, 1.0)
        if self.average > 1:
            y = y + way * 2.0**-23 * np.abs(terms[np.isfinite(terms)]).max(initial=0)
        return np.asarray(np.nextafter(y, way * np.inf))

    def _favouring(self, classes: Ints) -> Bools:
        """Mark the scores [steps, scores] whose rise favours these classes."""
        return np.asarray(np.arange(self.scores) == classes[:, None])

    def means(self, y: Floats, steps: int) -> Floats:
        """Return the scores [steps, scores] that the last steps are decided on, from real ones."""
        y = total = y.reshape(-1, self.scores)
        if self.average == 1:
            return y[len(y) - steps :].astype(np.float64)
        for lag in range(1, min(self.average, len(y))):
            total = np.concatenate([total[:lag], total[lag:] + y[:-lag]])
        counts = np.minimum(np.arange(1, len(y) + 1), self.average)
        return np.asarray(total / counts[:, None])[len(y) - steps :]

    def hold(self, labels: Ints | None, clean: Floats) -> ExpectedClasses:
        """Return what a sample is held to.

        Args:
            labels: The decision that is right at each step. By default it is the clean one.
            clean: The scores that the steps are decided on without noise, [steps, scores].
        """
        decided = self.decide(clean)
        labels = decided if labels is None else labels
        counted = ~self.wrong(labels, self._against(labels, clean, clean))
        return ExpectedClasses(np.where(counted, labels, decided), counted, clean)

    def broken(self, expected: ExpectedClasses, y: Floats) -> bool:
        return bool(self.wrong_steps(expected, y).any())

    def check(self, graph: Graph, selected: Ints) -> None:
        rows = selected.reshape(-1, self.scores)
        if self.logits and not (graph.head == self.head and all(map(graph.keeps_order, rows))):
            raise UnsupportedError(
                "the model ends in another function here than for the other samples; export the "
                "same kind of score on every branch"
            )

    def prop(self, expected: ExpectedClasses, selected: Ints, outputs: int) -> Property:
        return self._property(self._all_clauses(expected), expected, selected, outputs)

    def failures(self, expected: ExpectedClasses, selected: Ints, outputs: int) -> Property:
        """A way to fail is a necessary clause with each atom reversed.

        It too must survive the rounding of a sigmoid, which now counts in the other direction.
        """

        def reversed_atoms(atom: Atom) -> Iterator[Atom]:
            slack = 64 * UNIT * (1 + abs(atom.bias)) if atom.bias else 0.0
            for clause in self._after_rounding((Atom(atom.minus, atom.plus, -atom.bias - slack),)):
                yield from clause

        lenient = replace(self, sigmoid_error=-self.sigmoid_error)
        ways = (
            (step, tuple(each for atom in clause for each in reversed_atoms(atom)))
            for step in np.flatnonzero(expected.counted).tolist()
            for clause in lenient.necessary_clauses(expected, step)
        )
        return self._property(ways, expected, selected, outputs)

    def _property(
        self,
        listed: Iterator[tuple[int, Clause]],
        held: ExpectedClasses,
        selected: Ints,
        outputs: int,
    ) -> Property:
        steps, clauses = zip(*listed, strict=True)
        sizes = list(map(len, clauses))
        plus, minus, bias, slope = map(np.array, zip(*(a for c in clauses for a in c), strict=True))
        # A last column of NONE maps NONE to itself.
        table = np.full((selected.size // self.scores, self.scores + 1), NONE)
        table[:, :-1] = selected.reshape(-1, self.scores)
        step, clause = np.repeat(steps, sizes), np.repeat(np.arange(len(sizes)), sizes)
        step += len(table) - len(held.classes)
        count, entries = np.minimum(step + 1, self.average), []
        for lag in range(count.max()):
            earlier = np.maximum(step - lag, 0)
            wins, loses = (np.where(lag < count, table[earlier, e], NONE) for e in (plus, minus))
            entries.append(differences(wins, loses, bias, clause, outputs, slope).entries)
        atoms, places, weights = map(np.concatenate, zip(*entries, strict=True))
        return Property.from_entries(atoms, places, weights / count[atoms], outputs, bias, clause)

    def clause_steps(self, held: ExpectedClasses) -> Ints:
        """Return the step of each clause of `prop`."""
        return np.array([step for step, _ in self._all_clauses(held)])

    def step_margins(self, held: ExpectedClasses, margins: Floats) -> Floats:
        """Turn lower bounds on the clauses of `prop` into one for each step, positive if proved."""
        least = np.where(held.counted, np.inf, -np.inf)
        np.minimum.at(least, self.clause_steps(held), margins)
        return least

    def _all_clauses(self, held: ExpectedClasses) -> Iterator[tuple[int, Clause]]:
        for step in np.flatnonzero(held.counted).tolist():
            clauses = (each for c in self.clauses(held, step) for each in self._after_rounding(c))
            yield from ((step, clause) for clause in dict.fromkeys(clauses))

    def _after_rounding(self, clause: Clause) -> Iterator[Clause]:
        """Yield clauses which imply that a comparison of sigmoids survives their rounding.

        A sigmoid flattens out, so a larger logit can round to the same score, or to a lower one.
        The atoms of a clause share one side, and each line rises with the logit that should win
        and falls with the other. So if all the new clauses hold, they hold for one best atom.
        """
        compares = NONE not in (clause[0].plus, clause[0].minus)
        if not (self.sigmoid_error and compares):
            yield clause
        elif not self.logits:
            yield tuple(atom._replace(bias=-2 * self.sigmoid_error) for atom in clause)
        else:
            limit, lines = separating_lines(2 * self.sigmoid_error)
            for slope, bias in lines:
                yield tuple(atom._replace(bias=bias, slope=slope) for atom in clause)
            yield tuple(dict.fromkeys(Atom(NONE, atom.minus, limit) for atom in clause))
            yield tuple(dict.fromkeys(Atom(atom.plus, NONE, limit) for atom in clause))


@dataclass(frozen=True, kw_only=True)
class TopK(Decision):
    """The class is among the k highest scores."""

    k: int = 1
    #: Behind a softmax: by how much the label's logit must beat a rival's, and how far under the
    #: highest it may be. Lower scores underflow, and then tie.
    lead: float = 0.0
    depth: float = math.inf

    def __str__(self) -> str:
        return SAME_CLASS if self.k == 1 else f"the class stays within the top {self.k}"

    def decide(self, y: Floats) -> Ints:
        return np.asarray(y.argmax(axis=1))

    def wrong(self, classes: Ints, y: Floats) -> Bools:
        top = np.argsort(-y, axis=1, kind="stable")[:, : self.k]
        return np.asarray((top != classes[:, None]).all(axis=1))

    def clauses(self, held: ExpectedClasses, step: int) -> Iterator[Clause]:
        """The label must beat one of any k rivals.

        If there are too many such sets, they are drawn from the rivals that are strongest without
        noise, and the label must beat each of the others.
        """
        label, k = int(held.classes[step]), self.k
        rivals = [r for r in range(self.scores) if r != label]
        strong = len(rivals)
        if k > 1:
            rivals.sort(key=lambda r: -held.clean[step, r])
            while strong > k and k * math.comb(strong, k) > MOST_ATOMS:
                strong -= 1
        beats = [Atom(label, rival, -self.lead if self.lead else 0.0) for rival in rivals]
        yield from combinations(beats[:strong], k)
        yield from ((atom,) for atom in beats[strong:])
        if self.depth < math.inf:
            yield from ((Atom(label, rival, self.depth),) for rival in rivals[:strong])

    def necessary_clauses(self, held: ExpectedClasses, step: int) -> Iterator[Clause]:
        """A rival whose score underflows may tie with the label, and so lose to it.

        Each clause therefore also holds if one of its rivals is past the `depth`. Those atoms are
        many, so only the clauses of the strongest rivals are kept.
        """
        lenient = replace(self, lead=-self.lead, depth=math.inf)
        clauses = (clause for clause in lenient.clauses(held, step) if len(clause) == self.k)
        if self.depth == math.inf:
            yield from clauses
            return
        for clause in islice(clauses, 1 + 16 * MOST_ATOMS // (self.k * self.scores)):
            yield clause + tuple(
                Atom(other, atom.minus, -self.depth)
                for atom in clause
                for other in range(self.scores)
                if other not in (atom.plus, atom.minus)
            )

    @property
    def may_tie(self) -> bool:
        return super().may_tie or bool(self.lead)


@dataclass(frozen=True, kw_only=True)
class Accepted(Decision):
    """The highest score names the class if it is above the threshold, and otherwise none does."""

    threshold: float
    #: Whether the scores sum to 1.
    exclusive: bool

    def __str__(self) -> str:
        return f"{SAME_CLASS}, and needs a score above {self.threshold!r}"

    def decide(self, y: Floats) -> Ints:
        return np.where(y.max(axis=1) > self.threshold, y.argmax(axis=1), NONE)

    def clauses(self, held: ExpectedClasses, step: int) -> Iterator[Clause]:
        label = int(held.classes[step])
        rivals = [r for r in range(self.scores) if r != label]
        if label == NONE:
            yield from ((Atom(NONE, r, self.threshold - self.sigmoid_error),) for r in rivals)
            return
        yield (Atom(label, NONE, -self.threshold - self.sigmoid_error),)
        if not (self.exclusive and self.threshold >= 0.5):
            yield from ((Atom(label, rival),) for rival in rivals)


@dataclass(frozen=True, kw_only=True)
class NeverTop(Decision):
    """One class never has the highest score. The decision is 1 where it has."""

    barred: int

    def decide(self, y: Floats) -> Ints:
        return np.asarray(y.argmax(axis=1) == self.barred, np.int64)

    def _favouring(self, classes: Ints) -> Bools:
        return np.asarray((np.arange(self.scores) == self.barred) == (classes[:, None] == 1))

    def clauses(self, held: ExpectedClasses, step: int) -> Iterator[Clause]:
        yield tuple(Atom(r, self.barred) for r in range(self.scores) if r != self.barred)


@dataclass(frozen=True, kw_only=True)
class Detector(Decision):
    """One score, which means class 1 above `on`, and class 0 at or under `off`.

    Between the two, a step of a stream keeps the class of the one before, which is 0 at the start.
    A lone decision must be right whatever came before, so there it has no class.
    """

    off: float
    on: float
    stream: bool
    #: Whether the threshold is the default, which holds only while the score is a probability.
    by_default: bool
    #: For a later part of a recording: the class before its first step, and whether that is proved.
    before: int = 0
    before_is_proved: bool = True

    def __str__(self) -> str:
        return SAME_CLASS

    def decide(self, y: Floats) -> Ints:
        score = y[:, 0]
        own = np.select([score > self.on, score <= self.off], [1, 0], NONE)
        if not self.stream:
            return own
        last = np.maximum.accumulate(np.where(own == NONE, -1, np.arange(len(own))))
        return np.where(last < 0, self.before, own[last])

    def _favouring(self, classes: Ints) -> Bools:
        return np.asarray(classes[:, None] == 1)

    def hold(self, labels: Ints | None, clean: Floats) -> ExpectedClasses:
        held = super().hold(labels, clean)
        return held._replace(counted=held.counted & (held.classes != NONE))

    def check(self, graph: Graph, selected: Ints) -> None:
        super().check(graph, selected)
        if self.by_default and not output_kind(graph, selected).in_unit_range:
            raise UnsupportedError(
                "the output is a probability for other samples, but may be none here; say where "
                "class 1 starts with `threshold=`"
            )

    def clauses(self, held: ExpectedClasses, step: int) -> Iterator[Clause]:
        """The step before is taken to be right, so only a switch must cross the whole band."""
        yield (self._atom(int(held.classes[step]), self._switches(held, step)),)

    def step_margins(self, held: ExpectedClasses, margins: Floats) -> Floats:
        """After a step that is not proved, a step must clear the whole band."""
        least = super().step_margins(held, margins)
        for step in range(len(least)):
            is_open = least[step - 1] <= 0 if step else not self.before_is_proved
            if is_open and self.on > self.off and not self._switches(held, step):
                near, far = (self._atom(int(held.classes[step]), s).bias for s in (False, True))
                least[step] -= (near - far) * (1 + 4 * UNIT)
        return least

    def _switches(self, held: ExpectedClasses, step: int) -> bool:
        before = held.classes[step - 1] if step else self.before
        return not self.stream or held.classes[step] != before

    def _atom(self, label: int, switches: bool) -> Atom:
        """Return the inequality that keeps the score on the side of `label`."""
        sign = 1 if label == 1 else -1
        cut = self.on if switches == (label == 1) else self.off
        if self.head == "sigmoid" and self.logits:
            cut = _logit(cut + sign * self.sigmoid_error)
            # p/(1 − p) is rounded twice, and its logarithm is within 8 ulps.
            cut += sign * 32 * UNIT * (1 + abs(cut))
        return Atom(0, NONE, -cut) if label == 1 else Atom(NONE, 0, cut)


def _logit(p: float) -> float:
    return math.log(p / (1 - p)) if 0 < p < 1 else math.copysign(_UNREACHABLE, p - 0.5)
