"""What "robust" means for a sample: its class stays, its outputs stay close, or a property holds.

A goal sees the model's outputs as one vector y. `expected` is what it holds a sample to: a label,
the centre of the tolerance, or nothing.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.specs.property import Property


class Goal(Protocol):
    #: Whether y is taken before a trailing softmax or sigmoid.
    logits: ClassVar[bool]

    def prop(self, expected: Any, outputs: int) -> Property: ...

    def broken(self, expected: Any, y: Array) -> bool:
        """Whether y, which holds no NaN, is a wrong answer."""


def answer(y: Array, threshold: float) -> int:
    """The class that outputs name. A single one names class 1 when it is above the threshold."""
    return int(y[0] > threshold) if y.size == 1 else int(np.argmax(y))


@dataclass(frozen=True)
class SameClass:
    logits: ClassVar[bool] = True
    #: Where a single output passes from class 0 to class 1.
    threshold: float = 0.0

    def __str__(self) -> str:
        return "the class stays the same"

    def prop(self, expected: int, outputs: int) -> Property:
        prop = Property.classified_as(expected, outputs)
        return replace(prop, bias=-self.threshold * prop.weight[:, 0]) if self.threshold else prop

    def broken(self, expected: int, y: Array) -> bool:
        return answer(y, self.threshold) != expected


@dataclass(frozen=True, eq=False)
class Within:
    """`tolerance` is one number, or one for each output of a step."""

    logits: ClassVar[bool] = False
    tolerance: Floats
    around: str

    def __post_init__(self) -> None:
        if self.around not in ("output", "target"):
            raise InputError(f"around must be 'output' or 'target', not {self.around!r}")
        if not (self.tolerance.size and np.all((self.tolerance > 0) & (self.tolerance < np.inf))):
            raise InputError(f"the tolerance must be finite and above 0, not {self._text()}")

    def _text(self) -> str:
        return ", ".join(map(repr, self.tolerance.ravel().tolist()))

    def __str__(self) -> str:
        centre = "its value without noise" if self.around == "output" else "its target"
        return f"each output stays within {self._text()} of {centre}"

    def limits(self, centre: Floats) -> tuple[Floats, Floats]:
        """The flattened ends of the tolerance around `centre`, which has the output's shape."""
        try:
            tolerance = np.broadcast_to(self.tolerance.squeeze(), centre.squeeze().shape).ravel()
        except ValueError:
            raise InputError(
                f"there are {self.tolerance.size} tolerances, but the output has the shape "
                f"{list(centre.shape)}; give one, or one for each output"
            ) from None
        return centre.ravel() - tolerance, centre.ravel() + tolerance

    def prop(self, expected: Floats, outputs: int) -> Property:
        return Property.between(*self.limits(expected))

    def broken(self, expected: Floats, y: Array) -> bool:
        lower, upper = self.limits(expected)
        return bool(((y < lower) | (y > upper)).any())


@dataclass(frozen=True, eq=False)
class Holds:
    logits: ClassVar[bool] = False
    given: Property

    def __post_init__(self) -> None:
        if not isinstance(self.given, Property):
            raise InputError(f"prop must be a Property, not {type(self.given).__name__}")
        weight = np.asarray(self.given.weight, np.float64)
        bias, clause = np.asarray(self.given.bias, np.float64), np.asarray(self.given.clause)
        if (
            weight.ndim != 2
            or not weight.size
            or not bias.shape == clause.shape == weight.shape[:1]
        ):
            raise InputError("a Property needs a weight [atoms, outputs], bias and clause [atoms]")
        if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
            raise InputError("a weight or bias of the Property is NaN or infinite")
        if clause[0] != 0 or not np.isin(np.diff(clause), (0, 1)).all():
            raise InputError("a Property's clauses must be numbered in order from 0, with no gaps")
        object.__setattr__(self, "given", Property(weight, bias, clause.astype(np.int64)))

    def __str__(self) -> str:
        parts = self.given.weight, self.given.bias, self.given.clause
        digest = hashlib.sha256(repr([part.tolist() for part in parts]).encode()).hexdigest()
        return f"the given property ({digest[:12]}) holds"

    def prop(self, expected: None, outputs: int) -> Property:
        if (width := self.given.weight.shape[1]) != outputs:
            raise InputError(f"the property is about {width} outputs, but the model has {outputs}")
        return self.given

    def broken(self, expected: None, y: Array) -> bool:
        with np.errstate(invalid="ignore", over="ignore"):
            return self.prop(None, y.size).margin(y) <= 0
