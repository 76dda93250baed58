"""The tasks that work on one piece of a recording, for a stream that carries states.

Such a stream is followed from its start. A scan carries the deployed model's own states for a few
points of the set. A proof also carries a set of states for each cell of the parameters
(`engines.state_sets`), and a step is proved once every cell has proved it. The proof's own points
are its runtime cross-check: their failures outrank its bounds, and its margins must clear the gap
between the runtime and the graph, which each carry their states all the way.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Any, NamedTuple, Self, cast

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Bools, Floats, Ints
from starreach.base.errors import UnsupportedError
from starreach.base.rounding import down
from starreach.base.text import one_line
from starreach.claims.cases import Case
from starreach.engines.query import Outcome
from starreach.engines.state_sets import PieceBounds, StateSet, hull_of
from starreach.model.base import RunResult
from starreach.model.runtimes import kernel_sets, under
from starreach.model.stream import Stream
from starreach.perturbations.conversion import input_set
from starreach.perturbations.inputs import InputSet
from starreach.perturbations.signal import Signal
from starreach.properties.decisions import Decision, Detector
from starreach.properties.linear import Property
from starreach.studies.context import Context
from starreach.studies.cross_check import BROKEN, CLEARANCE, UNDEFINED
from starreach.studies.piece_tasks import (
    SCANNED_MEMBERS,
    PieceResult,
    PieceTask,
    Refutation,
    scan_point,
)
from starreach.studies.sweep import step_letters

#: In the first round, a cell is split while its states' error is over this share of their size.
#: Each further round starts again from the recording's start, with a quarter of that.
TOLERANCE = 2.0**-7
#: With an error of this share, the bounds have blown up.
BLOWN_UP = 0.25
#: The first round has at most this many cells, and each further one four times as many.
MOST_CELLS = 64
#: The limits on the bytes of all cells' sets, on the values in a state, and on a union's members.
MOST_BYTES, MOST_STATES, MOST_MEMBERS = 2**27, 2048, 64
#: A proof hands back what it has after this many seconds, so that a checkpoint can keep it.
TURN = 2.0
#: The noise of a scan's point is drawn for blocks of this many steps.
_NOISE_BLOCK = 4096


class MemberCell(NamedTuple):
    """A set of states, with the position in the union of the member that it belongs to."""

    member: int
    states: StateSet


@dataclass(frozen=True, eq=False)
class Carried:
    """What one piece hands to the next. It is empty at the start of the recording.

    Attributes:
        runs: The deployed model's states, [runs, states]. The first run is the one without noise.
        exact: The graph's states in the same runs, for a proof.
        last: Each run's last decision, [runs].
        waiting: The cells that have still to cross the piece.
        crossed: Those that have, with the states after it.
        least: The least bound that those gave on each of the piece's clauses.
    """

    runs: Floats = field(default_factory=lambda: np.empty(0))
    exact: Floats = field(default_factory=lambda: np.empty(0))
    last: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    waiting: tuple[MemberCell, ...] = ()
    crossed: tuple[MemberCell, ...] = ()
    least: Floats = field(default_factory=lambda: np.empty(0))

    def to_arrays(self) -> dict[str, Array]:
        cells = self.waiting + self.crossed
        arrays = {name: getattr(self, name) for name in ("runs", "exact", "last", "least")}
        for member, name in product({cell.member for cell in cells}, StateSet._fields):
            # Members may differ in their number of parameters.
            own = (cell.states for cell in cells if cell.member == member)
            arrays[f"{name} {member}"] = [getattr(states, name) for states in own]
        arrays |= {"members": [cell.member for cell in cells], "count": len(self.waiting)}
        return {name: np.asarray(value) for name, value in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        members, count = arrays["members"].tolist(), arrays["count"]
        sets = {
            k: map(StateSet, *(arrays[f"{name} {k}"] for name in StateSet._fields))
            for k in set(members)
        }
        cells = tuple(MemberCell(k, next(sets[k])) for k in members)
        runs, exact, last, least = (arrays[name] for name in ("runs", "exact", "last", "least"))
        return cls(runs, exact, last, cells[:count], cells[count:], least)


class _Run(NamedTuple):
    """One point of the set, or the clean clip, under one kernel set."""

    x: Array
    kernels: str | None
    member: Signal | None = None
    theta: Floats | None = None


@dataclass(eq=False)
class StateScan(PieceTask):
    """Follows a few points of the set through a piece, in the deployed model.

    Attributes:
        carried: What the last task left.
        round: How often the recording has been gone through. Each round has other points.
    """

    is_scan = True

    carried: Carried
    round: int

    def _work(self, context: Context) -> PieceResult:
        case, _, refuted, found, carried = self._follow(context, self._runs(context))
        letters = step_letters(case.expected.counted, Outcome(clause_refuted=refuted))
        return self._result(letters=letters, refutation=found, carried=carried)

    @property
    def _until(self) -> int:
        """After how many of this piece's windows the next piece starts to read."""
        return max(self.piece.lead + self.piece.stop - self.piece.first - self.recording.lead, 1)

    def _numbers(self) -> range:
        return range(2 ** (self.round + 1), 2 ** (self.round + 2)) if self.round else range(2)

    def _runs(self, context: Context) -> list[_Run]:
        """List the runs, which are the same on every piece of a round."""
        kernels, arrange = kernel_sets(context.model) or (None,), context.layout.to_model
        runs = [_Run(arrange(self.case.x), kernels[0])]
        for member in islice(self.case.members(context.perturbations[self.key]), SCANNED_MEMBERS):
            inputs = input_set(member, arrange)
            for number, name in product(self._numbers(), kernels):
                if (theta := scan_point(inputs, number)) is None:
                    continue
                delta = self._noise(context, inputs, number)
                if (x := inputs.point(theta, delta, self.case.x.dtype)) is None:
                    raise UnsupportedError("the set has no input of the model's type at one step")
                runs.append(_Run(x, name, member, theta))
        return runs

    def _noise(self, context: Context, inputs: InputSet, number: int) -> Floats:
        """Return an offset that neighbouring pieces agree on, so that it is one whole input's.

        Its signs depend on the position alone. A ball's norm is for the whole recording, and a
        filter takes noise from outside the piece, so those get the centre.
        """
        (start, end), offset = (self.piece.start, self.piece.end), inputs.offset
        perturbation = context.perturbations[self.key]
        if inputs.ball is not None or perturbation.total_overlap(self.case.rate) != (0, 0):
            return offset.centre
        numbers = range(start // _NOISE_BLOCK, (end - 1) // _NOISE_BLOCK + 1)
        shape = _NOISE_BLOCK, *self.case.x.shape[1:]
        drawn = np.concatenate([np.random.default_rng([number, k]).random(shape) for k in numbers])
        signs = context.layout.to_model(drawn[start % _NOISE_BLOCK :][: end - start] < 0.5)
        return np.where(signs, offset.lower, offset.upper)

    def _stream(self, context: Context) -> tuple[Stream, dict[str, Array], Floats]:
        """Return the stream, its first states by name, and those as one vector."""
        stream = cast(Stream, context.model_for(self.case))
        first = stream.first_states(self.case.x.shape[1:])
        return stream, first, np.concatenate([np.empty(0), *first.values()], axis=None)

    def _goal(self, context: Context, run: int) -> Decision:
        goal, last = cast(Decision, context.goal), self.carried.last
        has_memory = isinstance(goal, Detector) and len(last)
        return replace(cast(Detector, goal), before=int(last[run])) if has_memory else goal

    def _follow(
        self, context: Context, runs: list[_Run]
    ) -> tuple[Case, list[RunResult], Bools, Refutation | None, Carried]:
        """Make the runs.

        Returns:
            The case, held to the clean run; each run's result; which steps any of them breaks; the
            first counterexample; and `carried` with the runs' next states.
        """
        (stream, first, flat), refuted = self._stream(context), np.zeros(len(self.known), bool)
        ends, found = np.cumsum([value.size for value in first.values()], dtype=int), None
        results, last, case = [], [], self.case
        for k, run in enumerate(runs):
            values = np.split(self.carried.runs[k] if len(self.carried.last) else flat, ends[:-1])
            pairs = zip(first.items(), values, strict=False)
            states = {name: new.reshape(old.shape).astype(old.dtype) for (name, old), new in pairs}
            with under(run.kernels):
                context.warm_up(stream, run.x)
                results.append(result := stream.resumed(run.x, states, self._until))
            goal = self._goal(context, k)
            case = case if k else self._held_to(goal, result.output)
            y = np.asarray(result.output, np.float64).ravel()[case.selected]
            decided = goal.decide(goal.means(y, len(self.known)))
            wrong = goal.wrong_steps(case.expected, y) & ~np.isnan(y).any()
            if wrong.any() and not refuted.any() and run.member and run.theta is not None:
                step = int(wrong.argmax())
                outcome = Outcome(-np.inf, "scan", run.x, parameters=run.theta, member=run.member)
                columns = {
                    "parameters": one_line(run.member.words(run.theta)),
                    "becomes": context.decision_words(case, int(decided[step]), step),
                }
                named = {f"state {name}": value for name, value in states.items()}
                found = self._refutation(context, outcome, step, columns, **named)
            refuted |= wrong
            last.append(decided[-1])
        kept = [np.concatenate([np.empty(0), *r.states.values()], axis=None) for r in results]
        carried = replace(self.carried, runs=np.array(kept), last=np.array(last))
        return case, results, refuted, found, carried


@dataclass(eq=False)
class StateProof(StateScan):
    """Takes the cells across a piece, as far as one turn allows.

    The result's `carried` has cells `waiting` and some `crossed` if the piece is not finished. It
    is None if this round can prove no more. Its outcome has `timed_out` if another round might.

    Attributes:
        before_is_proved: Whether the step before the piece is proved, for a band of hysteresis.
    """

    is_scan = False

    before_is_proved: bool

    def _numbers(self) -> range:
        return range(1)

    def _work(self, context: Context) -> PieceResult:
        deadline, turn = clock.Deadline(self.seconds), clock.Deadline(TURN)
        stream, _, first = self._stream(context)
        perturbation, arrange = context.perturbations[self.key], context.layout.to_model
        members = list(islice(self.case.members(perturbation), MOST_MEMBERS + 1))
        if len(members) > MOST_MEMBERS or len(first) > MOST_STATES:
            raise UnsupportedError(
                f"a proof carries up to {MOST_STATES:,} values of states through a long recording, "
                f"for up to {MOST_MEMBERS} cases of a set"
            )
        sets, runs = [input_set(member, arrange) for member in members], self._runs(context)
        with clock.paused():
            graph, slots = stream.resumed_graph(runs[0].x.shape, self._until)
        case, results, refuted, found, following = self._follow(context, runs)
        goal, held = self._goal(context, 0), case.expected
        goal.check(graph, case.selected)
        if isinstance(goal, Detector):
            goal = replace(goal, before_is_proved=self.before_is_proved)
        exact = self.carried.exact if len(self.carried.last) else np.tile(first, (len(runs), 1))
        points = np.hstack([np.reshape([run.x for run in runs], (len(runs), -1)), exact])
        both = np.concatenate([(graph.logits if goal.logits else graph.output).ravel(), slots])
        ours, exact = np.hsplit(replace(graph, output=both).evaluate(points), [case.outputs])
        prop, steps, wanted = None, np.empty(0, np.int64), np.empty(0, bool)
        if held.counted.any():
            prop, steps = goal.prop(held, case.selected, case.outputs), goal.clause_steps(held)
            prop = _with_clearance(prop, context, ours, results, bool(graph.head))
            wanted = (self._has("u") & ~refuted)[steps]

        waiting, crossed = list(self.carried.waiting), list(self.carried.crossed)
        if not len(self.carried.last) and not waiting:
            waiting = [
                MemberCell(k, StateSet.first(s.parameters, first)) for k, s in enumerate(sets)
            ]
        lower = self.carried.least if crossed else np.full(len(steps), np.inf)
        hull, passes = hull_of([cell.states for cell in waiting]), dict[int, _Passes]()
        most = min(MOST_CELLS * 4**self.round, MOST_BYTES // (8 * len(first) ** 2 + 1))
        while waiting and not (passes and turn.passed):
            member, given = waiting[0]
            if member not in passes:
                inputs, settings = sets[member], context.settings
                bounds = PieceBounds(graph, slots, inputs, hull, prop, goal.logits, settings)
                passes[member] = _Passes(bounds, inputs, deadline, self.round, context)
            result = passes[member].cross(
                given, wanted & (lower > 0), len(waiting + crossed) < most
            )
            if deadline.passed:
                break
            del waiting[0]
            if isinstance(result, list):
                waiting += [MemberCell(member, half) for half in result]
            elif result is None:
                return self._result(outcome=Outcome(timed_out=passes[member].can_split))
            else:
                lower = np.minimum(lower, result[0])
                crossed.append(MemberCell(member, result[1]))
        if waiting:
            unfinished = replace(
                self.carried, waiting=(*waiting,), crossed=(*crossed,), least=lower
            )
            letters = step_letters(held.counted, Outcome(clause_refuted=refuted))
            return self._result(letters=letters, refutation=found, carried=unfinished)

        margins = goal.step_margins(held, lower) if prop else np.full(len(refuted), -np.inf)
        if (refuted & (margins > 0)).any():
            letters = step_letters(held.counted, Outcome(clause_refuted=refuted))
            return self._result(letters=letters, outcome=Outcome(note=BROKEN), refutation=found)
        letters = step_letters(held.counted, Outcome(clause_lower=margins, clause_refuted=refuted))
        is_open = (self._has("u") & (np.array(list(letters)) == "u")).any()
        again = bool(is_open) and any(each.can_split for each in passes.values())
        is_lost = (
            again and "v" not in letters and any(c.states.looseness > BLOWN_UP for c in crossed)
        )
        carried = Carried(following.runs, exact, following.last, tuple(crossed))
        least = float(margins[held.counted & self._has("u")].min(initial=np.inf))
        return self._result(
            letters=letters,
            outcome=Outcome(least, "carried states", timed_out=again),
            refutation=found,
            carried=None if is_lost else carried,
        )


def _with_clearance(
    prop: Property, context: Context, ours: Floats, runs: list[RunResult], has_head: bool
) -> Property:
    """Return the property with room for the rounding error, as `CrossCheck` asks of a proof.

    Args:
        prop: The property of a piece.
        context: It gives the arithmetic, and says which values the property is about.
        ours: The graph's values in each run, [runs, outputs].
        runs: The deployed model's results.
        has_head: Whether a softmax or sigmoid follows the logits, which ties those that are close.
    """
    logits = context.goal.logits
    theirs = np.array([np.ravel(run.logits if logits else run.output) for run in runs])
    if not np.isfinite(gaps := np.abs(ours - theirs)).all():
        raise UnsupportedError(UNDEFINED)
    if not context.model.has_runtime or context.settings.arithmetic != "real":
        return prop
    sizes = np.maximum(np.abs(ours), float(logits and has_head))
    # The runs are few, so each value takes the largest error that the piece shows in any.
    error = np.maximum(gaps, sizes * float(np.finfo(theirs.dtype).eps) / 2).max()
    atoms, _, weights = prop.entries
    room = CLEARANCE * error * np.bincount(atoms, np.abs(weights), len(prop.bias))
    return replace(prop, bias=down(prop.bias - room))


class _Passes:
    """Chooses the passes by which the cells of one member cross a piece."""

    def __init__(
        self, bounds: PieceBounds, inputs: InputSet, deadline: Any, round: int, context: Context
    ) -> None:
        self._bounds, self._deadline, self._round = bounds, deadline, round
        self._widths = inputs.parameters.upper - inputs.parameters.lower
        self._knees = np.broadcast_to(inputs.knees, self._widths.shape)
        self.can_split = bool(self._widths.any()) and context.settings.method in SPLITTING_METHODS

    def cross(
        self, given: StateSet, wanted: Bools, has_room: bool
    ) -> tuple[Floats, StateSet] | list[StateSet] | None:
        """Bound the piece for one cell.

        Args:
            given: The cell, with its states before the piece.
            wanted: The clauses that are worth further passes.
            has_room: Whether there may be another cell.

        Returns:
            The clauses' bounds and the next states; or two halves that are to cross in the cell's
            place, since error that has once entered the states stays; or None after an overflow.
        """
        result = self._bounds.bound(given, self._deadline)
        loose = result[1].looseness if result else 1.0
        grown = loose > max(TOLERANCE / 4**self._round, 1.5 * given.looseness)
        if grown and has_room and self.can_split and given.looseness < BLOWN_UP:
            best = self._bounds.bound(given.at_centre(), self._deadline)
            if best and 2 * best[1].looseness < loose:
                return self._halves(given, result)
        if result is None or not self.can_split:
            return result
        return self._refined(given, result, wanted, 4 + 2 * self._round), result[1]

    def _refined(
        self, given: StateSet, result: tuple[Floats, StateSet], wanted: Bools, depth: int
    ) -> Floats:
        """Raise the bounds of a cell by splitting it for this piece alone."""
        lower, least = result[0], np.full(len(wanted), np.inf)
        if not (depth and (wanted := wanted & (lower <= 0)).any()) or given.looseness > BLOWN_UP:
            return lower
        for half in self._halves(given, result):
            if (own := self._bounds.bound(half, self._deadline)) is None:
                return lower
            least = np.minimum(least, self._refined(half, own, wanted, depth - 1))
            if not (wanted := wanted & (least > 0)).any():
                return lower
        return np.asarray(np.maximum(lower, least))

    def _halves(self, given: StateSet, result: tuple[Floats, StateSet] | None) -> list[StateSet]:
        """Split the parameter that moves the states most, unless it is much the narrowest."""
        widths = given.end - given.start
        moves = np.abs((result[1] if result else given).slope).sum(axis=0) * widths
        shares = np.divide(widths, self._widths, np.zeros(len(widths)), where=self._widths > 0)
        axis = int(np.argmax(shares * (moves / (moves.max() or 1) + 1 / 16)))
        return given.halves(axis, self._knees[axis])


#: The methods that divide the range of the parameters. Any other makes one pass.
SPLITTING_METHODS = ("auto", "exact-star")
