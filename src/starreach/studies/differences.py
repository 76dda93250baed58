"""`difference`: how far one model's output can be from another's, on a set of inputs.

The two run side by side on one input. An attack finds a large difference, and the engines then try
to prove that none is much larger. Whatever bound they have when the time is up is the answer.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError, NoBoundError, UnsupportedError
from starreach.base.rounding import up
from starreach.engines.query import Query
from starreach.engines.settings import Settings
from starreach.importers import load_model
from starreach.ir.tensor import Tensor
from starreach.model.base import Model, RunResult
from starreach.model.runtimes import ONLY_RUNS
from starreach.model.trace_cache import unchanging
from starreach.perturbations import Description, UserStar
from starreach.perturbations.conversion import input_set
from starreach.properties.linear import Property
from starreach.sets.box import Box
from starreach.sets.star import Star, StarUnion
from starreach.studies.cross_check import CrossCheck, Execution
from starreach.studies.radii import check_precision

#: The share of the time for the attacks that come before any proof.
ATTACK_SHARE = 0.15
#: The end of the refusal of a model that can only be run.
BOTH_BOUNDED = (
    "`difference` needs bounds on both models, so compare a copy that computes in floating point, "
    "with only its weights rounded"
)


@dataclass(frozen=True, eq=False)
class Difference:
    """Two bounds on the largest absolute difference between two models, in any one output.

    Attributes:
        proved: No input of the set gives a larger difference. It is infinite if nothing is proved.
        reached: The deployed models differ by this much at `x`.
        x: An input of the set, or None if no point of the models' type was found in it.
        seconds: The time that it took.

    Example:
        >>> print(Difference(0.002, 0.001, None))
        The outputs differ by at most 0.002 (proved); an attack reached 0.001.
    """

    proved: float
    reached: float
    x: Array | None
    seconds: float = 0.0

    def __str__(self) -> str:
        text = Description().text
        most = f"at most {text(self.proved, 4, 'up')} (proved)"
        most = most if math.isfinite(self.proved) else "an amount for which no bound was proved"
        return f"The outputs differ by {most}; an attack reached {text(self.reached, 4, 'down')}."


class _SideBySide(Model):
    """Two models on one input. The output has a row for each one's, flat."""

    def __init__(self, *models: Model) -> None:
        if any(model.picks_class for model in models):
            raise InputError("a model's output is a class, from an ArgMax; export the scores")
        self.models, self.has_runtime = models, any(model.has_runtime for model in models)
        self.dtype = min((model.dtype for model in models), key=lambda t: np.finfo(t).bits)

    def build(self, x: Tensor) -> Tensor:
        try:
            rows = [model.build(x).slots.ravel() for model in self.models]
        except NoBoundError as error:  # The advice for `verify` does not apply here.
            reason = str(error).removesuffix(f"; {ONLY_RUNS}")
            raise NoBoundError(f"{reason}; {BOTH_BOUNDED}") from None
        if len(rows[0]) != len(rows[1]):
            raise InputError(f"the models have {len(rows[0])} and {len(rows[1])} outputs")
        return Tensor(x.builder, np.stack(rows))

    def run(self, x: Array, states: Any = None) -> RunResult:
        y = np.stack([model.replay(x, logits=False).ravel() for model in self.models])
        return RunResult(y, y)


def _within(limit: float, outputs: int) -> Property:
    """Make the property that each output of the second model is within `limit` of the first's."""
    atoms, signs = np.arange(2 * outputs), np.repeat([1.0, -1.0], outputs)
    places = np.concatenate([atoms % outputs, outputs + atoms % outputs])
    entries = np.tile(atoms, 2), places, np.concatenate([signs, -signs])
    return Property.from_entries(*entries, 2 * outputs, np.full(len(atoms), limit), atoms)


class _DifferenceSearch:
    """The search on one star, which keeps the largest difference that any replay has shown."""

    def __init__(self, pair: _SideBySide, star: Star, known: Difference, precision: float) -> None:
        if star.is_empty():
            raise InputError("the input set is empty")
        self._pair, self.best, self._precision = pair, known, precision
        signal = UserStar(star).offsets(np.zeros(star.size))
        self._inputs, hull = input_set(signal, lambda x: x.reshape(star.shape)), signal.box()
        hull = Box(hull.lower.reshape(star.shape), hull.upper.reshape(star.shape))
        self._graph = pair.graph(star.shape, hull)

    def _exceeds(self, limit: float, x: Array) -> bool:
        first, second = self._pair.replay(x).astype(np.float64)
        if (gap := float(np.abs(second - first).max())) > self.best.reached or self.best.x is None:
            self.best = replace(self.best, reached=gap, x=x) if gap >= 0 else self.best
        return gap > limit

    def _query(self) -> tuple[Query, CrossCheck, float]:
        """Ask whether every difference is within the precision of the largest so far."""
        pair, limit = self._pair, self.best.reached * (1 + self._precision)
        prop, violates = _within(limit, self._graph.output.shape[1]), partial(self._exceeds, limit)
        query = Query(self._graph, self._inputs, prop, violates, pair.dtype, logits=False)

        def execute(points: Array) -> list[Execution]:
            return [Execution(x, *pair.run(x)[:2]) for x in points]

        return query, CrossCheck(query, execute, has_runtime=pair.has_runtime), limit

    def run(self, settings: Settings, deadline: clock.Deadline) -> float:
        """Return a proved bound on the difference."""
        with clock.paused():
            from starreach.engines.decide import decide
            from starreach.engines.methods import ATTACK_ALONE

        attacking, proved = deadline.share(ATTACK_SHARE), math.inf
        while not attacking.passed:
            left = replace(settings, timeout=max(attacking.left, 1e-3))
            if decide(self._query()[0], left, 4 * ATTACK_ALONE).counterexample is None:
                break
        while True:
            query, check, limit = self._query()
            (prop,) = check.with_clearance([query.prop], settings)
            if doubt := check.doubt():
                raise UnsupportedError(doubt)
            # The room for the runtime's rounding is added to the answer, and not searched for.
            room = float((query.prop.bias - prop.bias).max())
            outcome = decide(query, replace(settings, timeout=max(deadline.left, 1e-3)))
            proved = min(proved, float(up(up(limit - outcome.margin_lower) + room)))
            if outcome.counterexample is None or deadline.passed:
                return proved


def difference(
    model: Any,
    other: Any,
    inputs: Star | StarUnion,
    *,
    precision: float = 0.05,
    timeout: float = 10.0,
    arithmetic: str = "real",
) -> Difference:
    """Bound how far two models' outputs can be apart, on the same input from a set.

    The bound is tight when the two have one structure and near weights, as a model and its
    compressed copy do, since what they share then cancels.

    Args:
        model: A `Model`, or what `load_model` takes.
        other: Another, with the same input and as many outputs.
        inputs: The set, in the shape of the models' input.
        precision: The search ends when the two bounds are within the ratio 1 + `precision`.
        timeout: Otherwise it ends after this many seconds.
        arithmetic: "float32" also covers the rounding of every float32 execution.

    Raises:
        InputError: The models do not fit the set or each other, or one has no bounds.

    Example:
        >>> import starreach as sr
        >>> models = [sr.Sequential(sr.Dense([[w]]), sr.Activation("tanh")) for w in (1, 1.01)]
        >>> found = sr.difference(*models, sr.Star.from_bounds([-2], [2]))
        >>> 0.004 < found.reached <= found.proved < 0.005
        True
    """
    if not isinstance(inputs, Star | StarUnion):
        raise InputError("the input set must be a Star, as in Star.from_bounds(lower, upper)")
    check_precision(precision)
    settings = Settings(timeout=timeout, arithmetic=arithmetic)
    pair = _SideBySide(load_model(model), load_model(other))
    if arithmetic == "float32" and pair.dtype is np.float16:
        raise InputError("a model runs in float16, which float32 arithmetic does not cover")
    stars = [inputs] if isinstance(inputs, Star) else list(inputs)
    start, deadline, best = clock.now(), clock.Deadline(timeout), Difference(0.0, 0.0, None)
    with unchanging(object()):
        for k, star in enumerate(stars):
            search = _DifferenceSearch(pair, star, best, precision)
            proved = search.run(settings, deadline.share(1 / (len(stars) - k)))
            best = replace(search.best, proved=max(best.proved, proved))
    # A replay outranks a proof, as everywhere.
    proved = best.proved if best.proved >= best.reached else math.inf
    return replace(best, proved=proved, seconds=clock.now() - start)
