"""How ε and parameters read, and what a kind of perturbation says about itself.

The command line, the tables and the radius search work from a kind's `Description`, so that no code
outside this package knows a kind by name.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from typing import Any, Literal

from starreach.base.rounding import LIBM, TINY, UNIT

_ROUNDING = {"nearest": ROUND_HALF_EVEN, "down": ROUND_FLOOR, "up": ROUND_CEILING}
#: The fields that a results folder keeps, which are all that its reports need.
_STORED = ("title", "axis", "unit", "snr", "whole")


def amplitude(decibels: float) -> tuple[float, float]:
    """Returns a lower and an upper bound on 10^(decibels/20)."""
    if decibels == 0:
        return 1.0, 1.0
    # Rounding the exponent moves the power by a relative UNIT·|decibels|·ln(10)/20.
    slack = 2 * LIBM + abs(decibels) * UNIT
    value = math.pow(10.0, decibels / 20)
    return max(value * (1 - slack) - TINY, 0.0), value * (1 + slack) + TINY


def in_decibels(factor: float) -> float:
    return 20 * math.log10(abs(factor)) if factor else -math.inf


def number_text(value: float) -> str:
    """Writes a parameter's value with three digits or more, and a decimal point.

    Example:
        >>> [number_text(value) for value in (-5.2, 6, -23.456, 0.012345)]
        ['-5.2', '6.0', '-23.46', '0.0123']
    """
    if abs(value) >= 1:
        return repr(round(float(value), 2))
    return repr(float(f"{value:.3g}") + 0.0)


@dataclass(frozen=True)
class Flag:
    """A command-line flag that a kind takes.

    Attributes:
        name: The flag without its dashes.
        parsing: Keywords for argparse's `add_argument`.
        keywords: Turns the flag's value into arguments of the kind. By default the value is the
            argument of the same name.
        required: The kind cannot be made without it.
    """

    name: str
    parsing: Mapping[str, Any] = field(default_factory=dict)
    keywords: Callable[[Any], Mapping[str, Any]] | None = None
    required: bool = False


@dataclass(frozen=True, kw_only=True)
class Description:
    """How a kind's ε reads, and what it may be.

    Attributes:
        title: The kind's name in tables and legends, if that is not its `name`.
        definition: One line that defines the set, for `--help`. A claim puts the size for its "ε".
        axis: The label of ε's axis. Kinds with one label share a panel.
        unit: What follows the number. With "%", the ε 0.5 reads as 50%.
        level: ε is 20·log₁₀ of an amplitude, so it may be negative, and 6 more doubles the radius.
        snr: −ε is a signal-to-noise ratio.
        whole: ε is a whole number.
        highest: The largest ε.
        guess: The ε at which `radius` starts when it is given the class.
        default: The ε that the command line takes when it is given none.
        audio: The kind disturbs a waveform, which then saturates at full scale. It is refused on
            sequences of features.
        by_feature: The set depends on which of the sample's axes is time.
        flags: The kind's flags on the command line.

    Example:
        >>> percent = Description(unit="%")
        >>> percent.text(0.07), percent.parse("7%")
        ('7%', 0.07)
    """

    title: str | None = None
    definition: str = ""
    axis: str = "ε"
    unit: str = ""
    level: bool = False
    snr: bool = False
    whole: bool = False
    highest: float = math.inf
    guess: float | None = None
    default: float | None = None
    audio: bool = False
    by_feature: bool = False
    flags: tuple[Flag, ...] = ()

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Description":
        return cls(**{name: stored[name] for name in _STORED if name in stored})

    def number(
        self, eps: float, digits: int = 10, rounding: Literal["nearest", "down", "up"] = "nearest"
    ) -> str:
        """Writes ε without its unit, to at most `digits` significant digits."""
        # In decimal, so that 0.07 is 7% and not a little more.
        exact = Decimal(repr(float(eps))).scaleb(2 if self.unit == "%" else 0)
        rounded = float(Context(17 if self.whole else digits, _ROUNDING[rounding]).plus(exact))
        return repr(rounded + 0.0).removesuffix(".0")

    def text(
        self, eps: float, digits: int = 10, rounding: Literal["nearest", "down", "up"] = "nearest"
    ) -> str:
        """Writes ε with its unit, as in "-20 dB"."""
        if not math.isfinite(eps):
            return "none"
        unit = "step" if self.unit == "steps" and eps == 1 else self.unit
        return self.number(eps, digits, rounding) + (unit if unit in ("", "%") else f" {unit}")

    def reading(self, eps: float) -> str:
        """Writes ε with its unit and any signal-to-noise ratio, as in "-20 dB (20 dB SNR)"."""
        return f"{self.text(eps)} ({self.text(-eps)} SNR)" if self.snr else self.text(eps)

    def parse(self, text: str) -> float:
        """Reads ε from a number with or without its unit.

        Raises:
            ArithmeticError: The text is not such a number.
        """
        word = text.strip().lower().replace("−", "-")
        number = Decimal(word.removesuffix(self.unit.lower()))
        return float(number.scaleb(-2) if word.endswith("%") else number)

    @property
    def example(self) -> str:
        """What ε looks like, for a message about one that cannot be read."""
        if self.unit == "%":
            return "a fraction, as in 0.5 or 50%"
        if self.unit == "dB":
            return f"in decibels, as in {self.guess:g}"
        return "a whole number" if self.whole else "a plain number"

    def bracket(self, proved: float, refuted: float) -> str:
        """Puts two radii into words, each rounded so that it claims no more than is known.

        Example:
            >>> Description(unit="dB", snr=True).bracket(-14.0, -13.8)
            'holds down to 14 dB SNR, fails at 13.8'
        """
        if self.snr:
            holds = f"down to {self.text(-proved, 4, 'up')} SNR"
            fails = self.number(-refuted, 4, "down")
            fails += "" if math.isfinite(proved) else f" {self.unit} SNR"
        else:
            holds, fails = f"up to {self.text(proved, 4, 'down')}", self.text(refuted, 4, "up")
        parts = [f"holds {holds}" if math.isfinite(proved) else "nothing is proved"]
        parts.append(f"fails at {fails}" if math.isfinite(refuted) else "no failure found")
        return ", ".join(parts)
