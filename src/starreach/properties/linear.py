"""`Property`, the form in which every goal reaches the engines. Users may state their own."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array, Bools, Floats, Ints
from starreach.solvers.matrices import Matrix, sparse

#: Past this many outputs, the properties made here have a sparse weight.
MOST_DENSE = 1024


@dataclass(frozen=True, eq=False)
class Property:
    """Linear inequalities on a model's output, in conjunctive normal form.

    Every clause must hold, and a clause holds when one of its atoms does. Atom i says
    weight[i] @ y + bias[i] > 0 of the flattened output y.

    Args:
        weight: [atoms, outputs], as a numpy array or a scipy.sparse.csr_array.
        bias: [atoms].
        clause: [atoms], the clause of each atom. Clauses are numbered from 0 with no gaps, and the
            atoms of one are adjacent.

    Example:
        >>> either_above_1 = Property(np.eye(2), np.array([-1.0, -1.0]), np.array([0, 0]))
        >>> either_above_1.margin(np.array([3.0, 0.0]))
        2.0
    """

    weight: Matrix
    bias: Floats
    clause: Ints

    @classmethod
    def from_entries(
        cls, atoms: Ints, outputs: Ints, values: Floats, width: int, bias: Floats, clause: Ints
    ) -> "Property":
        """Make the property of `width` outputs whose weight[atoms[j], outputs[j]] is values[j]."""
        if width > MOST_DENSE:
            weight = sparse().csr_array((values, (atoms, outputs)), (len(bias), width))
        else:
            weight = np.zeros((len(bias), width))
            np.add.at(weight, (atoms, outputs), values)
        return cls(weight, bias, clause)

    @cached_property
    def entries(self) -> tuple[Ints, Ints, Floats]:
        """The atom, the output and the value of each weight that is not 0, atom by atom."""
        if isinstance(self.weight, np.ndarray):
            atoms, outputs = np.nonzero(self.weight)
            return atoms, outputs, np.asarray(self.weight[atoms, outputs], np.float64)
        table = self.weight.tocsr().tocoo()
        return table.row.astype(np.int64), table.col.astype(np.int64), table.data.astype(np.float64)

    @property
    def clause_count(self) -> int:
        return int(self.clause[-1]) + 1

    def at_outputs(self, positions: Ints, width: int) -> "Property":
        """Return the same property, about these positions of `width` outputs."""
        atoms, outputs, values = self.entries
        return self.from_entries(atoms, positions[outputs], values, width, self.bias, self.clause)

    @classmethod
    def classified_as(cls, label: int, outputs: int) -> "Property":
        """Make the property that the label's logit beats all others. One logit z means (0, z)."""
        if outputs == 1:
            return cls(np.array([[1.0 if label else -1.0]]), np.zeros(1), np.arange(1))
        atoms, rivals = np.arange(outputs - 1), np.delete(np.arange(outputs), label)
        places = np.concatenate([np.full(len(atoms), label), rivals])
        signs = np.repeat([1.0, -1.0], len(atoms))
        bias = np.zeros(len(atoms))
        return cls.from_entries(np.tile(atoms, 2), places, signs, outputs, bias, atoms)

    @classmethod
    def between(cls, lower: ArrayLike, upper: ArrayLike) -> "Property":
        """Make the property that every output lies strictly between its two limits."""
        low, high = np.broadcast_arrays(np.asarray(lower, float), np.asarray(upper, float))
        n, bias = low.size, np.concatenate([-low.ravel(), high.ravel()])
        atoms = np.arange(2 * n)
        return cls.from_entries(atoms, atoms % n, np.repeat([1.0, -1.0], n), n, bias, atoms)

    def clause_margins(self, atoms: Floats) -> Floats:
        """Turn values or lower bounds of the atoms [..., atoms] into those of the clauses."""
        starts = np.searchsorted(self.clause, np.arange(self.clause_count))
        return np.maximum.reduceat(atoms, starts, axis=-1)

    def margin(self, y: Array) -> float:
        """Return the least clause at the output y. It is positive exactly if the property holds."""
        return float(self.clause_margins(self.weight @ y.ravel() + self.bias).min())

    def only(self, clauses: Bools) -> "Property":
        """Return the property made of the marked clauses, of which there must be one or more."""
        kept = clauses[self.clause]
        renumbered = (np.cumsum(clauses) - 1)[self.clause[kept]]
        return Property(self.weight[np.flatnonzero(kept)], self.bias[kept], renumbered)
