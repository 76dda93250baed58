"""Lower bounds on a property's clauses over a constrained star, by linear programming.

`star-lp` and ReLU splitting both end a pass with this.
"""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.properties.linear import Property
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import Forms, Variables, positions
from starreach.sets.predicate import Optimiser, Predicate


class Point(NamedTuple):
    """Values of some variables. All others are 0."""

    variables: Variables
    values: Floats

    def of(self, forms: Forms) -> Floats:
        """Evaluate affine forms at this point."""
        alpha = np.append(self.values, 0.0)[positions(forms.variables, self.variables)]
        return np.asarray(forms.centre + forms.generators @ alpha)


class ClauseBounds(NamedTuple):
    """A bound on each clause, then the lowest clause's atoms and where its LP was least."""

    bounds: Floats
    atoms: Forms
    point: Point | None


def _best_atom(atoms: Enclosure, solver: str) -> Optimiser:
    """Return the LP that minimises t subject to every atom ≤ t, which bounds a disjunction."""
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
) -> ClauseBounds:
    """Bound each clause from below. LPs go only to those that could be the lowest.

    Args:
        output: The set of the flattened outputs.
        prop: The property.
        solver: The name of the LP solver.
        deadline: When to stop.
        known: Bounds on the clauses that hold already, [clauses].
        enough: A clause whose bound is above this needs no LP.
    """
    atoms = output.mapped(prop.weight, prop.bias)
    bounds = np.maximum(prop.clause_margins(atoms.lower), known)
    if atoms.predicate.is_impossible:
        return ClauseBounds(np.full(len(bounds), np.inf), atoms.forms, None)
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
            own[0] if len(own) == 1 else 0, deadline.share(0.5 if rivals else 1.0), enough
        )
        bounds[slice(None) if bound == np.inf else clause] = max(bounds[clause], bound)
        if bounds[clause] < lowest:
            lowest, rows = bounds[clause], own
            point = None if alpha is None else Point(optimiser.variables, alpha)
    return ClauseBounds(bounds, atoms.forms.take(rows), point)
