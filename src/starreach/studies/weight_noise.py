"""Decides the queries of `WeightNoise`, alone or with a set of inputs.

The model is traced once with its weights as further inputs. That graph is exact, with one set of
weights for all time steps, so the attack runs on it, and with few weights so does every proof.
With many, proofs use `ir.uncertain_weights`. A replay writes the weights into the model's file, and
runs that in the real runtime.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.rounding import down, up
from starreach.claims.cases import Case
from starreach.claims.weights import MovingWeights, WeightsAsInputs
from starreach.engines.methods import ATTACK_ALONE, Stage
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings
from starreach.ir.uncertain_weights import with_uncertain_weights
from starreach.perturbations import Perturbation
from starreach.perturbations.conversion import input_set
from starreach.perturbations.inputs import InputSet
from starreach.perturbations.signal import Signal
from starreach.perturbations.weights import WeightNoise, weight_noise
from starreach.sets.box import Box
from starreach.studies.context import Context
from starreach.studies.cross_check import CrossCheck
from starreach.studies.unions import decide_union

#: Up to this many weights are each a parameter of the proof.
FEW_WEIGHTS = 64
#: With more, the attack on them may take this share of the time.
ATTACK_SHARE = 0.5


class WeightContext(Context):
    """The context of a study in which some perturbation moves weights."""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_weights"}

    def _under_weight_noise(
        self, case: Case, perturbation: Perturbation, settings: Settings, stages: Sequence[Stage]
    ) -> Outcome:
        queries = _WeightQueries(self, case, weight_noise(perturbation))
        count = max(perturbation.combinations(case.seen_by(perturbation)), 1)
        decide = partial(queries.decide, settings, stages)
        return decide_union(partial(case.members, perturbation), count, decide, settings.timeout)


class _WeightQueries:
    """The queries of one sample under some noise on the weights."""

    def __init__(self, context: Context, case: Case, noise: Sequence[WeightNoise]) -> None:
        self._context, self._case, self._noise = context, case, noise
        self._model, self._shape = context.model_for(case), context.layout.shape(case.x.shape)
        key = self._model, self._shape, [part.tensors for part in noise]
        if vars(context).get("_weights", (None,))[0] != key:  # The last is kept, for its graph.
            with clock.paused():
                weights = MovingWeights(self._model, noise)
                by_matrix = len(weights.centre) > FEW_WEIGHTS
                joint = WeightsAsInputs(self._model, weights, self._shape, by_matrix)
            vars(context)["_weights"] = key, weights, joint
        self._weights: MovingWeights = vars(context)["_weights"][1]
        self._joint: WeightsAsInputs = vars(context)["_weights"][2]

    def _with_weights(self, box: Box) -> Box:
        centre, radius = self._weights.centre, self._weights.outer_radius(self._noise)
        ends = down(centre - radius), up(centre + radius)
        return Box(np.append(box.lower, ends[0]), np.append(box.upper, ends[1]))

    def _joint_inputs(self, inputs: InputSet) -> InputSet:
        """Append the box of weights to a set of inputs. A ball is enclosed, but for replays."""
        n, dtype, extra = (
            inputs.offset.lower.size,
            self._case.x.dtype.type,
            self._weights.centre.size,
        )
        radius = self._weights.radius(self._noise)

        def realise(theta: Floats, near: Floats) -> Floats:
            x = inputs.point(theta, near[:n], dtype)
            weights = self._weights.snapped(near[n:], radius, dtype)
            return np.append(np.full(n, np.nan) if x is None else x, weights)

        return replace(
            inputs,
            offset=self._with_weights(inputs.offset),
            basis=np.pad(inputs.basis.reshape(len(inputs.basis), n), [(0, 0), (0, extra)]),
            error=np.pad(np.broadcast_to(inputs.error, self._shape).ravel(), (0, extra)),
            realise=realise,
            ball=None,
        )

    def _is_allowed(self, x: Array) -> bool:
        weights = np.concatenate(list(self._joint.split(x)[1].values()), axis=None)
        moves = np.abs(weights - self._weights.centre)
        return bool((moves <= self._weights.radius(self._noise)).all())

    def _exactly(self, query: Query, settings: Settings, stages: Sequence[Stage]) -> Outcome:
        """Decide a query on the graph with weights as inputs, and split any counterexample."""
        context, case = replace(self._context, model=self._joint, trace=None), self._case
        violates = context.violates(case)
        query = replace(query, violates=lambda x: self._is_allowed(x) and violates(x), failing=None)
        execute = partial(context._execute, case, query.graph)
        check = CrossCheck(query, execute, has_runtime=self._model.has_runtime)
        outcome = replace(check.decide(settings, stages), weakest=None)
        if outcome.counterexample is None:
            return outcome
        x, tensors = self._joint.split(outcome.counterexample)
        return replace(outcome, counterexample=x, weights=tensors, counterexamples=())

    def decide(
        self, settings: Settings, stages: Sequence[Stage], member: Signal, seconds: float
    ) -> Outcome:
        """Decide one member of the set of inputs, as `Context.decide_member` does."""
        context, case, weights = self._context, self._case, self._weights
        inputs = input_set(member, context.layout.to_model)
        with clock.paused():
            context._check_copy()
            hull = self._with_weights(context._hull(member))
            graph = self._joint.graph(hull.lower.shape, hull)
        deadline = clock.Deadline(seconds)
        exact = context._query(case, self._joint_inputs(inputs), graph)

        def within(share: float, method: str = settings.method) -> Settings:
            return replace(settings, method=method, timeout=max(deadline.left * share, 1e-3))

        if stages or len(weights.centre) <= FEW_WEIGHTS:
            outcome = self._exactly(exact, within(1), stages)
        else:
            radius = weights.outer_radius(self._noise)
            with clock.paused():
                enclosure = with_uncertain_weights(graph, self._shape, weights.centre, radius)
            check = context._cross_check(case, member, context._query(case, inputs, enclosure))
            is_auto = settings.method == "auto"
            outcome = check.decide(within(1, "star" if is_auto else settings.method))
            if is_auto and outcome.verdict == "unknown":
                found = self._exactly(exact, within(ATTACK_SHARE), ATTACK_ALONE)
                outcome = found if found.verdict == "falsified" else check.decide(within(1))
        if outcome.counterexample is not None and outcome.weights is None:
            outcome = replace(outcome, weights=weights.tensors(weights.centre))
        if outcome.weights is not None:
            changed = weights.model_with(outcome.weights)
            outcome = replace(outcome, model=changed, model_file=weights.file_with(outcome.weights))
        return context._located(case, member, replace(outcome, proved_share=0.0, draws=0))
