"""The goals that are about a class: the rules by which deployed systems turn scores into one.

The watched outputs are a table [steps, scores], and most goals have one step. `decide` is the rule,
run on the model's real output. `clauses` says in inequalities that the rule gives a class.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.base.errors import UnsupportedError
from starreach.base.rounding import UNIT
from starreach.claims.output_kind import meaning
from starreach.ir.nodes import Graph
from starreach.properties.goals import differences
from starreach.properties.linear import Property

#: The decision where no class is reported, and the position of a term that is left out.
NONE = -1
SAME_CLASS = "the class stays the same"
#: The most inequalities for "within the top k" at one step.
MOST_ATOMS = 2048


class Atom(NamedTuple):
    """score[plus] − score[minus] + bias > 0."""

    plus: int
    minus: int
    bias: float = 0.0


Clause = tuple[Atom, ...]


class Held(NamedTuple):
    """What one sample is held to, at each step."""

    classes: Ints
    #: False at the steps that are wrong without noise, of which nothing is asked.
    counted: Bools
    #: The scores without noise, [steps, scores].
    clean: Floats


@dataclass(frozen=True, kw_only=True)
class Decision(ABC):
    scores: int
    logits: bool
    #: The trailing softmax or sigmoid that the proof leaves out, if any.
    head: str | None
    #: The size of logit from which that sigmoid may round two scores to a tie.
    saturation: float = math.inf

    @abstractmethod
    def decide(self, y: Floats) -> Ints:
        """The class at each step, from the real scores [steps, scores]."""

    @abstractmethod
    def clauses(self, held: Held, step: int) -> Iterator[Clause]:
        """All hold only if the step's decision is right."""

    def wrong(self, classes: Ints, y: Floats) -> Bools:
        return np.asarray(self.decide(y) != classes)

    def wrong_steps(self, held: Held, y: Floats) -> Bools:
        return self.wrong(held.classes, y.reshape(-1, self.scores)) & held.counted

    def broken(self, expected: Held, y: Floats) -> bool:
        return bool(self.wrong_steps(expected, y).any())

    def check(self, graph: Graph, watched: Ints) -> None:
        rows = watched.reshape(-1, self.scores)
        if self.logits and not (graph.head == self.head and all(map(graph.keeps_order, rows))):
            raise UnsupportedError(
                "the model ends in another function here than for the other samples; export the "
                "same kind of score on every branch"
            )

    def prop(self, expected: Held, watched: Ints, outputs: int) -> Property:
        steps, clauses = zip(*self._all_clauses(expected), strict=True)
        sizes = list(map(len, clauses))
        plus, minus, bias = map(np.array, zip(*(a for c in clauses for a in c), strict=True))
        # A last column of NONE maps NONE to itself.
        table = np.pad(watched.reshape(-1, self.scores), [(0, 0), (0, 1)], constant_values=NONE)
        step, clause = np.repeat(steps, sizes), np.repeat(np.arange(len(sizes)), sizes)
        return differences(table[step, plus], table[step, minus], bias, clause, outputs)

    def clause_steps(self, held: Held) -> Ints:
        """The step of each clause of `prop`."""
        return np.array([step for step, _ in self._all_clauses(held)])

    def step_margins(self, held: Held, margins: Floats) -> Floats:
        """From bounds on the clauses of `prop`: positive at each step that is proved."""
        least = np.where(held.counted, np.inf, -np.inf)
        np.minimum.at(least, self.clause_steps(held), margins)
        return least

    def _all_clauses(self, held: Held) -> Iterator[tuple[int, Clause]]:
        for step in np.flatnonzero(held.counted).tolist():
            clauses = list(self.clauses(held, step))
            clauses += dict.fromkeys(guard for c in clauses for guard in self._unsaturated(c))
            yield from ((step, clause) for clause in clauses)

    def _unsaturated(self, clause: Clause) -> Iterator[Clause]:
        """A larger logit gives a larger score only if the two are not both far out on one side.

        A comparison's atoms share one side, so all three clauses hold for its best atom.
        """
        if self.saturation < math.inf:
            yield tuple(dict.fromkeys(Atom(NONE, a.minus, self.saturation) for a in clause))
            yield tuple(dict.fromkeys(Atom(a.plus, NONE, self.saturation) for a in clause))


@dataclass(frozen=True, kw_only=True)
class TopK(Decision):
    """The class is among the k highest scores."""

    k: int = 1

    def __str__(self) -> str:
        return SAME_CLASS if self.k == 1 else f"the class stays within the top {self.k}"

    def decide(self, y: Floats) -> Ints:
        return np.asarray(y.argmax(axis=1))

    def wrong(self, classes: Ints, y: Floats) -> Bools:
        top = np.argsort(-y, axis=1, kind="stable")[:, : self.k]
        return np.asarray((top != classes[:, None]).all(axis=1))

    def clauses(self, held: Held, step: int) -> Iterator[Clause]:
        """Of any k rivals, it beats one. If those sets are too many, they are drawn from the rivals
        that are strongest without noise, and it must beat each of the others."""
        label, k = int(held.classes[step]), self.k
        rivals = [r for r in range(self.scores) if r != label]
        strong = len(rivals)
        if k > 1:
            rivals.sort(key=lambda r: -held.clean[step, r])
            while strong > k and k * math.comb(strong, k) > MOST_ATOMS:
                strong -= 1
        beats = [Atom(label, rival) for rival in rivals]
        yield from combinations(beats[:strong], k)
        yield from ((atom,) for atom in beats[strong:])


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

    def clauses(self, held: Held, step: int) -> Iterator[Clause]:
        label = int(held.classes[step])
        rivals = [r for r in range(self.scores) if r != label]
        if label == NONE:
            yield from ((Atom(NONE, rival, self.threshold),) for rival in rivals)
            return
        yield (Atom(label, NONE, -self.threshold),)
        if not (self.exclusive and self.threshold >= 0.5):
            yield from ((Atom(label, rival),) for rival in rivals)


@dataclass(frozen=True, kw_only=True)
class NeverTop(Decision):
    """One class never has the highest score. The decision is 1 where it has."""

    barred: int

    def decide(self, y: Floats) -> Ints:
        return np.asarray(y.argmax(axis=1) == self.barred, np.int64)

    def clauses(self, held: Held, step: int) -> Iterator[Clause]:
        yield tuple(Atom(r, self.barred) for r in range(self.scores) if r != self.barred)


@dataclass(frozen=True, kw_only=True)
class Detector(Decision):
    """One score: class 1 above `on`, and class 0 at or under `off`.

    Between the two, a step of a stream keeps the class of the one before, which is 0 at the start.
    A lone decision must be right whatever came before, so there it has no class.
    """

    off: float
    on: float
    stream: bool
    #: What the score was read as, if that chose the threshold.
    kind: str | None

    def __str__(self) -> str:
        return SAME_CLASS

    def decide(self, y: Floats) -> Ints:
        score = y[:, 0]
        own = np.select([score > self.on, score <= self.off], [1, 0], NONE)
        if not self.stream:
            return own
        last = np.maximum.accumulate(np.where(own == NONE, -1, np.arange(len(own))))
        return np.where(last < 0, 0, own[last])

    def check(self, graph: Graph, watched: Ints) -> None:
        super().check(graph, watched)
        if self.kind is not None and not meaning(graph, watched).allows(self.kind):
            raise UnsupportedError(
                f"the output is a {self.kind} for other samples, but may be none here; say where "
                "class 1 starts with `threshold=`"
            )

    def clauses(self, held: Held, step: int) -> Iterator[Clause]:
        """Given that the step before is right, so that only a switch must cross the band."""
        yield (self._atom(int(held.classes[step]), self._switches(held, step)),)

    def step_margins(self, held: Held, margins: Floats) -> Floats:
        """After a step that is not proved, a step must clear the whole band."""
        least = super().step_margins(held, margins)
        for step in range(1, len(least)):
            if least[step - 1] <= 0 and self.on > self.off and not self._switches(held, step):
                near, far = (self._atom(int(held.classes[step]), s).bias for s in (False, True))
                least[step] -= (near - far) * (1 + 4 * UNIT)
        return least

    def _switches(self, held: Held, step: int) -> bool:
        return not self.stream or held.classes[step] != (held.classes[step - 1] if step else 0)

    def _atom(self, label: int, switches: bool) -> Atom:
        cut, error = self.on if switches == (label == 1) else self.off, 0.0
        if self.head == "sigmoid" and self.logits:
            # p/(1 − p) is rounded twice and its logarithm is within 8 ulps, but for p = 1/2.
            cut = math.log(cut / (1 - cut))
            error = 0.0 if self.on == self.off == 0.5 else 32 * UNIT * (1 + abs(cut))
        return Atom(0, NONE, -cut - error) if label == 1 else Atom(NONE, 0, cut - error)
