"""Splits a range of few parameters into boxes that are proved, refuted or open."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import brentq

from starreach.base.clock import Deadline
from starreach.engines.domains import zonotope
from starreach.engines.findings import Findings
from starreach.engines.problem import Problem
from starreach.engines.query import Query
from starreach.engines.settings import Settings
from starreach.perturbations.inputs import InputSet
from starreach.properties.linear import Property
from starreach.sets.box import Box

#: How often a range is halved at most, by the number of its parameters: about a pixel, or a few.
HALVINGS = (0, 9, 14)
#: From a parameter to its place on an axis. It never falls.
Scale = Callable[[float], float]


class _Judge:
    """Judges a box by one zonotope pass, which bounds clauses from below and atoms from above."""

    def __init__(self, query: Query, settings: Settings) -> None:
        problem = Findings(query, settings).unguarded
        self._prop = prop = problem.prop
        (atoms, outputs, values), count = prop.entries, len(prop.bias)
        both = Property.from_entries(
            np.concatenate([atoms, count + atoms]),
            np.tile(outputs, 2),
            np.concatenate([values, -values]),
            problem.program.outputs.size,
            np.concatenate([prop.bias, -prop.bias]),
            np.concatenate([prop.clause, prop.clause_count + np.arange(count)]),
        )
        self._problem: Problem = replace(problem, prop=both)

    def __call__(self, part: Box, deadline: Deadline) -> str:
        whole, k = self._problem.box, part.lower.size
        # Any box noise follows the parameters.
        box = Box(np.r_[part.lower, whole.lower[k:]], np.r_[part.upper, whole.upper[k:]])
        lower = zonotope.bound(replace(self._problem, box=box), deadline).lower
        clauses, negated = np.split(lower, [self._prop.clause_count])
        if clauses.min() > 0:
            return "proved"
        return "refuted" if self._prop.clause_margins(-negated).min() < 0 else "open"


def _halves(box: Box, axis: int, scale: Scale) -> Iterator[Box]:
    """Cut where the picture has the middle, which for decibels is not that of the parameter."""
    low, high = box.lower[axis], box.upper[axis]
    middle = (scale(low) + scale(high)) / 2
    cut = brentq(lambda theta: scale(theta) - middle, low, high, xtol=1e-300, disp=False)
    here = np.arange(box.lower.size) == axis
    yield Box(box.lower, np.where(here, cut, box.upper))
    yield Box(np.where(here, cut, box.lower), box.upper)


def _meets(box: Box, inputs: InputSet) -> bool:
    if inputs.limits is None:
        return True
    matrix, bound = inputs.limits
    return bool((np.minimum(matrix * box.lower, matrix * box.upper).sum(axis=1) <= bound).all())


def partition(
    queries: Sequence[Query], sets: Sequence[InputSet], scales: Sequence[Scale], settings: Settings
) -> Iterator[tuple[int, str, Box]]:
    """Yield boxes that cover each query's parameters, with that query's position and a verdict.

    Open ones are halved, the largest first, until `timeout`.
    """
    deadline, judges = Deadline(settings.timeout), [_Judge(query, settings) for query in queries]
    queue = deque((k, inputs.parameters, 0) for k, inputs in enumerate(sets))
    while queue:
        k, box, depth = queue.popleft()
        verdict = "open" if deadline.passed else judges[k](box, deadline)
        if verdict != "open" or depth == HALVINGS[len(scales)] or deadline.passed:
            yield k, verdict, box
            continue
        axis = depth % len(scales)
        halves = _halves(box, axis, scales[axis])
        queue.extend((k, half, depth + 1) for half in halves if _meets(half, sets[k]))
