"""The numbers that a disturbance leaves open, and how each is put into words."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from starreach.base.errors import InputError
from starreach.base.rounding import LIBM, TINY, UNIT

_serials = count()


def amplitude(decibels: float) -> tuple[float, float]:
    """Bounds on 10^(decibels/20)."""
    if decibels == 0:
        return 1.0, 1.0
    # Rounding the exponent moves the power by a relative UNIT·|decibels|·ln(10)/20.
    slack = 2 * LIBM + abs(decibels) * UNIT
    value = math.pow(10.0, decibels / 20)
    return max(value * (1 - slack) - TINY, 0.0), value * (1 + slack) + TINY


def in_decibels(factor: float) -> float:
    return 20 * math.log10(abs(factor)) if factor else -math.inf


def number_text(value: float) -> str:
    """Three digits or more, and a decimal point.

    >>> [number_text(value) for value in (-5.2, 6, -23.456, 0.012345)]
    ['-5.2', '6.0', '-23.46', '0.0123']
    """
    if abs(value) >= 1:
        return repr(round(float(value), 2))
    return repr(float(f"{value:.3g}") + 0.0)


@dataclass(frozen=True, eq=False)
class Parameter:
    """Any one number from `low` to `high`. It reads as its name, `shown(value)` and its unit.

    >>> Parameter("gain", 0.5, 2, unit="dB", shown=in_decibels).text(0.55)
    'gain -5.19 dB'
    """

    name: str
    low: float
    high: float
    unit: str = field(default="", kw_only=True)
    shown: Callable[[float], float] = field(default=float, kw_only=True)
    #: Parameters are listed in the order of their making.
    serial: int = field(default_factory=_serials.__next__, init=False, repr=False)

    __array_ufunc__ = None  # so that `array * parameter` comes here

    def __post_init__(self) -> None:
        if not -math.inf < self.low <= self.high < math.inf:
            raise InputError(f"the range of {self.name} is {self.low:g} to {self.high:g}")

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def text(self, value: float) -> str:
        if math.isinf(shown := self.shown(value)):
            return f"no {self.name}"
        # Decibels lose the sign of a factor.
        sign = "inverted" if value < 0 and self.shown is in_decibels else ""
        unit = self.unit if self.unit in ("", "%") else f" {self.unit}"
        return f"{self.name} {number_text(shown)}{unit} {sign}".rstrip()

    def words(self, values: Mapping[Any, Any]) -> str:
        return self.text(values[self])

    def __mul__(self, other: Any) -> Any:
        """A `Signal`: this number times an array or another signal."""
        from starreach.perturbations.signal import Signal

        return Signal.of(other).times(self)

    __rmul__ = __mul__


@dataclass(frozen=True, eq=False)
class Phasor:
    """(a·cos φ, a·sin φ), for any phase φ and any amplitude a up to the parameters' `high`."""

    name: str
    cos: Parameter
    sin: Parameter

    @classmethod
    def up_to(cls, name: str, most: float) -> "Phasor":
        parts = (Parameter(f"{name}, a·{part} φ", -most, most) for part in ("cos", "sin"))
        return cls(name, *parts)

    def words(self, values: Mapping[Any, Any]) -> str:
        if not (z := complex(values[self.cos], values[self.sin])):
            return f"no {self.name}"
        level, phase = in_decibels(abs(z)), round(float(np.angle(z, deg=True))) % 360
        return f"{self.name} {number_text(level)} dB at a phase of {phase} degrees"


@dataclass(frozen=True, eq=False)
class Label:
    """What has been done to a signal with no number left open, such as a shift."""

    name: str

    def words(self, values: Mapping[Any, Any]) -> str:
        return self.name


class Direction(Label):
    """A source of noise in a ball. Its value is a point of the unit ball."""
