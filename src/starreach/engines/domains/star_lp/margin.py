"""Lower bounds on a property's clauses over a constrained star."""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.properties.linear import Property
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import Forms
from starreach.sets.predicate import Optimiser, Predicate
from starreach.sets.variables import Variables, positions


class Point(NamedTuple):
    """Values of some variables. All others are 0."""

    variables: Variables
    values: Floats

    def of(self, forms: Forms) -> Floats:
        alpha = np.append(self.values, 0.0)[positions(forms.variables, self.variables)]
        return np.asarray(forms.centre + forms.generators @ alpha)


class Margins(NamedTuple):
    """A bound on each clause, then the lowest clause's atoms and where its LP was least."""

    bounds: Floats
    atoms: Forms
    point: Point | None


def _best_atom(atoms: Enclosure, solver: str) -> Optimiser:
    """The LP min t, subject to every atom ≤ t."""
    top = Enclosure.box(atoms.lower.max(keepdims=True), atoms.upper.max(keepdims=True)).forms
    below = Predicate.nonpositive(atoms.forms - top.take(np.zeros(len(atoms), np.int64)))
    return Optimiser(top, atoms.predicate & below, solver)


def margins(
    output: Enclosure,
    prop: Property,
    solver: str,
    deadline: Deadline,
    known: Floats | float = -np.inf,
    enough: float = np.inf,
) -> Margins:
    """LPs go only to the clauses that could be the lowest, and that are not above `enough`."""
    atoms = output.mapped(prop.weight) + Enclosure.point(prop.bias)
    bounds = np.maximum(prop.clause_margins(atoms.lower), known)
    if atoms.predicate.is_impossible:
        return Margins(np.full(len(bounds), np.inf), atoms.forms, None)
    shared, lowest, point, rows = None, np.inf, None, np.arange(len(atoms))
    for clause in np.argsort(bounds, kind="stable"):
        if bounds[clause] > enough or bounds[clause] >= lowest or deadline.passed:
            break
        own = np.flatnonzero(prop.clause == clause)
        if len(own) == 1:
            optimiser = shared = shared or Optimiser(atoms.forms, atoms.predicate, solver)
        else:
            optimiser = _best_atom(atoms.take(own), solver)
        rivals = np.count_nonzero(bounds <= min(lowest, enough)) > 1
        bound, alpha = optimiser.minimise(
            own[0] if len(own) == 1 else 0, 1.0, deadline.share(0.5 if rivals else 1.0), enough
        )
        bounds[slice(None) if bound == np.inf else clause] = max(bounds[clause], bound)
        if bounds[clause] < lowest:
            lowest, rows = bounds[clause], own
            point = None if alpha is None else Point(optimiser.variables, alpha)
    return Margins(bounds, atoms.forms.take(rows), point)
