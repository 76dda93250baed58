"""Properties of a model's outputs."""

from dataclasses import dataclass

import numpy as np

from starreach.base.arrays import Array, Bools, Floats, Ints


@dataclass(frozen=True, eq=False)
class Property:
    """Every clause must hold; a clause holds when one of its atoms does.

    Atom i says weight[i] @ y + bias[i] > 0 of the flattened output y, and belongs to clause
    clause[i]. Clauses are numbered from 0 with no gaps, and their atoms are adjacent.
    """

    weight: Floats
    bias: Floats
    clause: Ints

    @classmethod
    def classified_as(cls, label: int, outputs: int) -> "Property":
        """The label's logit beats every rival's. A single logit z means the logits (0, z)."""
        if outputs == 1:
            weight = np.array([[1.0 if label else -1.0]])
        else:
            weight = -np.delete(np.eye(outputs), label, axis=0)
            weight[:, label] = 1.0
        return cls(weight, np.zeros(len(weight)), np.arange(len(weight)))

    @classmethod
    def between(cls, lower: Floats, upper: Floats) -> "Property":
        """Every output lies strictly between its two limits."""
        identity = np.eye(lower.size)
        bias = np.concatenate([-lower.ravel(), upper.ravel()])
        return cls(np.vstack([identity, -identity]), bias, np.arange(len(bias)))

    def clause_margins(self, atoms: Floats) -> Floats:
        """Each clause's best atom. Lower bounds on the atoms give lower bounds on the clauses."""
        starts = np.searchsorted(self.clause, np.arange(self.clause[-1] + 1))
        return np.maximum.reduceat(atoms, starts, axis=-1)

    def margin(self, y: Array) -> float:
        """Positive exactly where the property holds; for a classifier, label minus best rival."""
        return float(self.clause_margins(self.weight @ y.ravel() + self.bias).min())

    def only(self, clauses: Bools) -> "Property":
        """The property made of the marked clauses, of which there must be one or more."""
        kept = clauses[self.clause]
        renumbered = (np.cumsum(clauses) - 1)[self.clause[kept]]
        return Property(self.weight[kept], self.bias[kept], renumbered)
