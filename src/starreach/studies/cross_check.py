"""The runtime cross-check, which ties a proof to the model as it is deployed.

An engine proves a property of our graph of the model, by default over the real numbers. Before that
counts, the user's own file is run at a few probe points of the set. Three things must hold there:

1. The graph agrees with the runtime, up to rounding. This catches a model that was misread.
2. The runtime's output meets the goal. This catches inequalities that misstate the goal.
3. The proved margin exceeds the measured gap between runtime and graph `CLEARANCE` times over.

A search stops as soon as its bound is above 0, so the third condition is put into the query. The
cross-check is a test: it can take a proof away, but adds nothing to one. `verify`, `radius` and
VNN-LIB queries all reach the engines through `CrossCheck.decide`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.base.rounding import down
from starreach.engines.query import TIE, Outcome, Query
from starreach.engines.settings import Settings
from starreach.model.agreement import NO_CHECK, disagreements, rounding_allowance
from starreach.perturbations.inputs import InputSet
from starreach.properties.linear import Property
from starreach.sets.box import Box

if TYPE_CHECKING:
    from starreach.engines.methods import Stage

#: A proof over the reals counts only if its margin is this many times the measured rounding error.
CLEARANCE = 32
#: A search aims at this multiple of the clearance, since the last probe point, which its own bound
#: picks, may show a larger error than the others.
HEADROOM = 3
#: The bounds of these methods do not depend on the margin that they are asked for.
_ONE_PASS = ("interval", "star")

CROSS_CHECK = "runtime cross-check"
BROKEN = (
    f"{CROSS_CHECK}: the bound holds for the network over the reals, but the model's own output "
    "breaks the goal at an input of the set"
)
UNDEFINED = f"{CROSS_CHECK}: the model gives NaN or infinity at an input of the set"
ROUNDED_TO_PCM = (
    f"{CROSS_CHECK}: the goal holds on the set, but fails once a point of it is rounded to the "
    "resolution of the clip's file"
)
TOO_NARROW = (
    f"the goal holds over the reals, but the proved margin is under {CLEARANCE} times the model's "
    "measured rounding error"
)


class Execution(NamedTuple):
    """One run of the deployed model.

    Attributes:
        x: The input at which the query's graph should give the same, in the model's type.
        output: The output, after any trailing softmax or sigmoid, in the graph's output shape.
        logits: The values before that function, or the output again.
    """

    x: Array
    output: Array
    logits: Array


class _Probe(NamedTuple):
    x: Array
    #: Its parameters, or None if it may lie outside the set and so is no counterexample.
    theta: Floats | None


class CrossCheck:
    """Decides one query, and accepts a proof only if the deployed model bears it out.

    Args:
        query: The query.
        execute: Runs the deployed model at each of the inputs, which are stacked on a first axis.
            With several kernel sets, it lists the runs of each set in turn.
        contradicts: Given a probe point, the deployed output there and the proved bound on each
            clause, it says whether that output breaks something that was proved. By default the
            point is replayed with `query.violates`.
        sample: The clean sample, if it lies in the set. It is then probed in place of the centre.
        has_runtime: Whether an outside runtime runs the model. If none does, the graph is the
            model, so there is no gap to measure and only the goal is judged.
        pcm_step: The resolution of the sample's audio file, or 0. With one, the goal is also judged
            at the probe points as such a file would hold them.
    """

    def __init__(
        self,
        query: Query,
        execute: Callable[[Array], Sequence[Execution]],
        contradicts: Callable[[Array, Array, Floats], bool] | None = None,
        *,
        sample: Array | None = None,
        has_runtime: bool = True,
        pcm_step: float = 0.0,
    ) -> None:
        self._query, self._execute, self._has_runtime = query, execute, has_runtime
        self._contradicts = contradicts or (lambda x, *_: query.violates(x))
        self._inputs = InputSet(query.inputs) if isinstance(query.inputs, Box) else query.inputs
        self._sample, self._pcm_step = sample, pcm_step
        #: The probe points so far, each with the deployed model's output.
        self._seen: list[tuple[_Probe, Array]] = []
        #: The largest gap so far in each value that the property is about.
        self._error = np.zeros(query.graph.output.size)
        #: Why no proof can be accepted, once a probe point has shown that.
        self._doubt = ""

    def decide(self, settings: Settings, stages: Sequence["Stage"] = ()) -> Outcome:
        """Run the engines on the query, and check whatever they prove.

        Args:
            settings: The method and its time-out, which covers the check too.
            stages: The stages to run in place of the method's own.

        Returns:
            The outcome. Its bounds are on the property's own margin, but are at most 0 unless they
            clear the rounding error. Its note says why a proof was not accepted.
        """
        deadline = clock.Deadline(settings.timeout)
        factor = self._factor(settings)
        if factor and not stages and settings.method not in _ONE_PASS:
            self._observe(self._first_probes)
        each = self._query.broken is not None
        for is_last in (each, True):
            asked = HEADROOM * factor * self._atom_errors()
            outcome, lower = self._bound(asked, settings, stages)
            proved = lower + self._least(asked) > 0
            if proved.any() if each else proved.all() and outcome.counterexample is None:
                checked = self.confirm(replace(outcome, clause_lower=lower + self._least(asked)))
                if checked.clause_lower is None:
                    return checked
            spare = self._least(asked - factor * self._atom_errors())
            cleared = lower + spare > 0
            # A second attempt is of use only if the first one aimed too low.
            if is_last or deadline.passed or not proved.all() or (cleared | (spare >= 0)).all():
                break
            settings = replace(settings, timeout=max(deadline.left, 1e-3))
        lower = np.where(asked.any(), down(lower + self._least(asked)), lower)
        lower = np.where(cleared, lower, np.minimum(lower, 0.0))
        note = TOO_NARROW if proved.all() and not cleared.all() else outcome.note
        note = "" if note == TIE and cleared.all() else note  # It tied only with the headroom.
        if outcome.proved_share and (proved.all() or (not cleared.all() and self.doubt())):
            outcome = replace(outcome, proved_share=0.0)
        return replace(outcome, margin_lower=float(lower.min()), clause_lower=lower, note=note)

    def doubt(self) -> str:
        """Say why the graph cannot stand for the deployed model on this set, if it cannot."""
        if not self._seen:
            self._observe(self._first_probes)
        return self._doubt

    def with_clearance(self, props: Sequence[Property], settings: Settings) -> list[Property]:
        """Make properties of the query's values ask for room for those values' rounding."""
        self._observe([*([] if self._seen else self._first_probes), self._weakest(None)])
        return [_lowered(prop, self._factor(settings) * self._atom_errors(prop)) for prop in props]

    def _factor(self, settings: Settings) -> int:
        """A float32 proof bounds the rounding error itself, and so needs no clearance."""
        return CLEARANCE if self._has_runtime and settings.arithmetic == "real" else 0

    def confirm(self, proof: Outcome) -> Outcome:
        """Run the deployed model at the probe points, and compare it with a proof.

        Returns:
            `proof` itself if it stands. Otherwise it loses its bounds, and gains a note and any
            counterexample that the check met.
        """
        self._observe([*([] if self._seen else self._first_probes), self._weakest(proof.weakest)])
        rejected = replace(proof, margin_lower=-np.inf, clause_lower=None, proved_share=0.0)
        lower = np.array([proof.margin_lower]) if proof.clause_lower is None else proof.clause_lower
        wrong = [
            probe
            for probe, y in self._seen
            if not np.isnan(y).any() and self._contradicts(probe.x, y, lower)
        ]
        for x, theta in wrong:
            if theta is not None and self._query.violates(x):
                found = replace(rejected, counterexample=x, parameters=theta)
                return replace(found, stage=CROSS_CHECK, note=BROKEN)
        if self._doubt or wrong:
            return replace(rejected, note=self._doubt or BROKEN)
        return replace(rejected, note=ROUNDED_TO_PCM) if self._fails_as_pcm(lower) else proof

    def _fails_as_pcm(self, lower: Floats) -> bool:
        """Whether a probe point breaks what was proved, once it is rounded to the file's steps.

        Rounding takes a point out of a set of a few parameters, so this refutes nothing. A box
        is about the files that lie in it, so there a sample is never rounded outwards.
        """
        if not (step := self._pcm_step):
            return False
        points = np.unique([probe.x for probe, _ in self._seen], axis=0)
        stored = np.round(points.astype(np.float64) / step) * step
        if self._inputs.is_plain:
            low, high = self._inputs.offset.lower, self._inputs.offset.upper
            stored += step * (stored < low) - step * (stored > high)
            stored = np.where((low <= stored) & (stored <= high), stored, points)
        stored = stored.astype(points.dtype)
        moved = stored[(stored != points).reshape(len(points), -1).any(axis=1)]
        runs = self._execute(moved) if len(moved) else ()
        return any(
            not np.isnan(run.output).any() and self._contradicts(run.x, run.output, lower)
            for run in runs
        )

    def _bound(
        self, asked: Floats, settings: Settings, stages: Sequence["Stage"]
    ) -> tuple[Outcome, Floats]:
        """Ask the engines whether each atom exceeds `asked`, and give each clause's bound too."""
        with clock.paused():
            from starreach.engines.decide import decide

        query, prop = self._query, self._query.prop
        if asked.any():
            query = replace(query, prop=_lowered(prop, asked))
        outcome = decide(query, settings, stages) if stages else decide(query, settings)
        lower = outcome.clause_lower
        lower = np.full(prop.clause_count, outcome.margin_lower) if lower is None else lower
        if np.isnan(lower).any():
            raise ArithmeticError(f"stage {outcome.stage} gave a bound of NaN")
        return outcome, lower

    def _atom_errors(self, prop: Property | None = None) -> Floats:
        """How far the measured gaps can move each atom of a property, by default the query's."""
        prop = prop or self._query.prop
        atoms, outputs, weights = prop.entries
        moves = np.abs(weights) * self._error[outputs]
        return np.bincount(atoms, moves, len(prop.bias)).astype(np.float64)

    def _least(self, atoms: Floats) -> Floats:
        """The least of each clause's values, since any of its atoms may be the one that holds."""
        return -self._query.prop.clause_margins(-atoms)

    def _observe(self, probes: Sequence[_Probe]) -> None:
        """Run the deployed model at these points, and record its outputs and its gaps."""
        try:
            executions = self._execute(np.array([probe.x for probe in probes]))
        except InputError as error:
            self._doubt = f"{CROSS_CHECK}: at an input of the set, {error}"
            return
        self._seen += [(probe, run.output) for probe, run in zip(cycle(probes), executions)]
        doubt = "" if all(np.isfinite(run.output).all() for run in executions) else UNDEFINED
        if self._has_runtime:
            doubt = self._compare(executions) or doubt
        self._doubt = self._doubt or doubt

    def _compare(self, executions: Sequence[Execution]) -> str:
        """Measure the gaps between runtime and graph, and say why they disagree if they do."""
        query, (inputs, outputs, logits) = self._query, zip(*executions, strict=True)
        points, theirs = np.array(inputs), np.array(logits if query.logits else outputs)
        ours = _real_values(query, points)
        gaps = np.abs(ours - theirs) if ours.shape == theirs.shape else np.full(len(ours), np.inf)
        pairs = zip(gaps, theirs, strict=True)
        allowed = all(gap.max() <= rounding_allowance(y, points.dtype) for gap, y in pairs)
        if not (allowed and np.isfinite(gaps).all()):
            # Poor conditioning may explain a large gap. The margin must clear it all the same.
            reasons = disagreements(query.graph, points, outputs, logits)
            if reason := next((r for r in reasons if r not in ("", NO_CHECK)), ""):
                return f"{CROSS_CHECK}: {reason}"
        if not np.isfinite(gaps).all():
            return UNDEFINED
        # A few points may happen to round exactly, so no error is taken to be under one rounding.
        # A trailing softmax or sigmoid rounds too, and ties logits that are closer than that.
        sizes = np.maximum(np.abs(ours), 1.0 if query.logits and query.graph.head else 0.0)
        errors = np.maximum(gaps, sizes * float(np.finfo(theirs.dtype).eps) / 2)
        self._error = np.maximum(self._error, errors.max(axis=0).ravel())
        return ""

    @cached_property
    def _first_probes(self) -> list[_Probe]:
        """The sample or else the set's centre, and a random corner."""
        centre = self._inputs.parameters.centre, self._inputs.offset.centre
        first = _Probe(self._sample, None) if self._sample is not None else self._at(*centre)
        first = first or self._rounded(centre[1])
        return [first, self._corner(opposite=False) or first]

    def _weakest(self, x: Floats | None) -> _Probe:
        """The point where the bound is weakest, or else the corner opposite the random one."""
        if x is None:
            return self._corner(opposite=True) or self._first_probes[0]
        return (self._at(np.empty(0), x) if self._inputs.is_plain else None) or self._rounded(x)

    def _corner(self, *, opposite: bool) -> _Probe | None:
        random = np.random.default_rng(0)
        theta, delta = (
            np.where((random.random(box.lower.shape) < 0.5) != opposite, box.lower, box.upper)
            for box in (self._inputs.parameters, self._inputs.offset)
        )
        return self._at(theta, delta)

    def _at(self, theta: Floats, delta: Floats) -> _Probe | None:
        if (allowed := self._inputs.allowed(theta)) is None:
            return None
        x = self._inputs.point(allowed, delta, self._query.dtype)
        return None if x is None else _Probe(x, allowed)

    def _rounded(self, x: Floats) -> _Probe:
        with np.errstate(over="ignore"):
            return _Probe(x.reshape(self._inputs.shape).astype(self._query.dtype), None)


def _lowered(prop: Property, by: Floats) -> Property:
    """The property that each atom exceeds its entry of `by`."""
    return replace(prop, bias=np.where(by > 0, down(prop.bias - by), prop.bias))


def _real_values(query: Query, points: Array) -> Floats:
    """The values that the property is about, in float64, at points stacked on a first axis."""
    with clock.paused():
        from starreach.ir.concrete import Evaluator
        from starreach.ir.lowering import lower
        from starreach.ir.packing import pack

        program = lower(query.graph, logits=query.logits)
    # The compiled program is ten times quicker, but its band energies have bounds and no values.
    if pack(program).gradient_size:
        return query.graph.evaluate(points, logits=query.logits)
    columns = points.reshape(len(points), -1).T.astype(np.float64)
    values = Evaluator(program, len(points)).outputs(columns).T
    return np.asarray(values.reshape(len(points), *program.outputs.shape))
