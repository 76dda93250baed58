"""Goals, which say what "robust" means for a sample. Those about classes are in decisions.py.

A goal has two sides that share no code: a `Property` for the engines to prove, and a judgement of
the deployed model's real output. `expected` is what it holds one sample to, such as the centre of
a tolerance. `selected` has the flat positions of the outputs that it is about.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.errors import InputError
from starreach.ir.nodes import Graph
from starreach.properties.linear import Property
from starreach.solvers.matrices import sparse


class Goal(Protocol):
    """What must hold of the model's output on the whole set around a sample."""

    @property
    def logits(self) -> bool:
        """Whether the property is about the values before a trailing softmax or sigmoid."""

    def check(self, graph: Graph, selected: Ints) -> None:
        """Refuse a graph whose outputs do not mean what the property takes them for."""

    def prop(self, expected: Any, selected: Ints, outputs: int) -> Property:
        """Return a property of all `outputs` values that implies the goal for one sample."""

    def failures(self, expected: Any, selected: Ints, outputs: int) -> Property:
        """Return the ways in which the goal is sure to fail, each in the place of a clause.

        The goal fails wherever *all* the atoms of one way are above 0. That may say less than the
        negation of `prop`, since `prop` may ask for more than the goal.
        """

    def broken(self, expected: Any, y: Floats) -> bool:
        """Tell whether y, the selected values of a real output with no NaN, is a wrong answer."""


def differences(
    plus: Ints, minus: Ints, bias: Floats, clause: Ints, outputs: int, slope: Floats | float = 1.0
) -> Property:
    """Return the property whose atoms are y[plus] − slope·y[minus] + bias > 0.

    Each array has an entry for each atom, and a position of −1 leaves its term out. `clause` has
    each atom's clause, and `outputs` is the length of y.
    """
    positions = np.array([plus, minus]).T
    weights = np.array([np.ones(len(plus)), -slope * np.ones(len(plus))]).T
    at = np.nonzero(positions >= 0)
    return Property.from_entries(at[0], positions[at], weights[at], outputs, bias, clause)


class _OnOutputs:
    """A goal about the outputs as they are, after any softmax or sigmoid."""

    logits = False

    def check(self, graph: Graph, selected: Ints) -> None:
        """Any output will do."""

    def failures(self: Goal, expected: Any, selected: Ints, outputs: int) -> Property:
        prop = self.prop(expected, selected, outputs)
        return replace(prop, weight=-prop.weight, bias=-prop.bias)


@dataclass(frozen=True, eq=False)
class Within(_OnOutputs):
    """The goal of a regression: each output stays near its clean value or its target.

    Attributes:
        sizes: [..., 2, 2]: for falling and for rising, an absolute tolerance and a share of the
            centre's magnitude, which add up. The leading axes broadcast against the output.
        around: "output" or "target".
        words: The goal in words, up to its centre.
        positions: If only some outputs of a step are held, the position of each row of `sizes`.
        width: How many outputs a step must have for those positions to be right, or 0 for any.
    """

    sizes: Floats
    around: str
    words: str
    positions: Sequence[int] = ()
    width: int = 0

    def __post_init__(self) -> None:
        if self.around not in ("output", "target"):
            raise InputError(f"around must be 'output' or 'target', not {self.around!r}")

    def __str__(self) -> str:
        centre = "its value without noise" if self.around == "output" else "its target"
        return f"{self.words} of {centre}"

    def _each(self, centre: Floats) -> Floats:
        """Return how far each flat output may fall and rise, [2, outputs]."""
        sizes, shape = self.sizes, centre.squeeze().shape or (1,)
        if self.positions:
            shape = centre.shape or (1,)
            if self.width not in (0, shape[-1]) or max(self.positions) >= shape[-1]:
                raise InputError(
                    f"the tolerance names outputs among {self.width or max(self.positions) + 1}, "
                    f"but the output has the shape {list(shape)}, with {shape[-1]} on its last axis"
                )
            sizes = np.tile([np.inf, 0.0], (shape[-1], 2, 1))
            sizes[list(self.positions)] = self.sizes
        try:
            absolute, relative = np.broadcast_to(sizes, (*shape, 2, 2)).reshape(-1, 2, 2).T
        except ValueError:
            raise InputError(
                f"there are {sizes.size // 4} tolerances, but the output has the shape "
                f"{list(centre.shape)}; give one, or one for each output"
            ) from None
        return np.asarray(absolute + relative * np.abs(centre.ravel()))

    def limits(self, centre: Floats) -> tuple[Floats, Floats]:
        """Return the flat ends of the tolerance around `centre`, which has the output's shape."""
        below, above = self._each(centre)
        return centre.ravel() - below, centre.ravel() + above

    def prop(self, expected: Floats, selected: Ints, outputs: int) -> Property:
        (lower, upper), none = self.limits(expected), np.full(len(selected), -1)
        plus, minus, bias = np.r_[selected, none], np.r_[none, selected], np.r_[-lower, upper]
        held = bias != np.inf
        return differences(plus[held], minus[held], bias[held], np.arange(held.sum()), outputs)

    def broken(self, expected: Floats, y: Floats) -> bool:
        change = y - expected.ravel()
        return bool((np.array([-change, change]) > self._each(expected)).any())


@dataclass(frozen=True, eq=False)
class Holds(_OnOutputs):
    """The goal that a user's `Property` holds. Making one checks that property."""

    given: Property

    def __post_init__(self) -> None:
        if not isinstance(self.given, Property):
            raise InputError(f"prop must be a Property, not {type(self.given).__name__}")
        weight: Any = self.given.weight
        is_sparse = hasattr(weight, "tocsr")
        weight = sparse().csr_array(weight, dtype=float) if is_sparse else np.asarray(weight, float)
        bias, clause = np.asarray(self.given.bias, np.float64), np.asarray(self.given.clause)
        if (
            weight.ndim != 2
            or 0 in weight.shape
            or not bias.shape == clause.shape == weight.shape[:1]
        ):
            raise InputError("a Property needs a weight [atoms, outputs], bias and clause [atoms]")
        if not (
            np.isfinite(weight.data if is_sparse else weight).all() and np.isfinite(bias).all()
        ):
            raise InputError("a weight or bias of the Property is NaN or infinite")
        if clause[0] != 0 or not np.isin(np.diff(clause), (0, 1)).all():
            raise InputError("a Property's clauses must be numbered in order from 0, with no gaps")
        object.__setattr__(self, "given", Property(weight, bias, clause.astype(np.int64)))

    def __str__(self) -> str:
        weight = self.given.weight
        weights = (weight,) if isinstance(weight, np.ndarray) else self.given.entries
        parts = *weights, self.given.bias, self.given.clause
        digest = hashlib.sha256(repr([part.tolist() for part in parts]).encode()).hexdigest()
        return f"the given property ({digest[:12]}) holds"

    def prop(self, expected: None, selected: Ints, outputs: int) -> Property:
        return self.given.at_outputs(selected, outputs)

    def broken(self, expected: None, y: Floats) -> bool:
        if (width := self.given.weight.shape[1]) != y.size:
            raise InputError(f"the property is about {width} outputs, but the model has {y.size}")
        with np.errstate(invalid="ignore", over="ignore"):
            false = self.given.weight @ y + self.given.bias <= 0
        return not np.bincount(self.given.clause, ~false).all()
