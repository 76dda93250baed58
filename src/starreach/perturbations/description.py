"""What a kind of perturbation says about itself, so that no other code knows kinds by name."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from typing import Any, Literal

_ROUNDING = {"nearest": ROUND_HALF_EVEN, "down": ROUND_FLOOR, "up": ROUND_CEILING}
#: The fields that a results folder keeps, which are all that its reports need.
_STORED = ("title", "axis", "unit", "snr", "whole")


@dataclass(frozen=True)
class Flag:
    """A command-line flag. `keywords` turns its value into arguments of the kind."""

    name: str
    #: For argparse's `add_argument`.
    parsing: Mapping[str, Any] = field(default_factory=dict)
    keywords: Callable[[Any], Mapping[str, Any]] | None = None
    required: bool = False


@dataclass(frozen=True, kw_only=True)
class Description:
    """How a kind's ε reads and what it may be.

    `title` names the kind in tables, `axis` labels ε in plots, and `unit` follows the number. With
    `level`, ε is 20·log₁₀ of an amplitude, and with `snr`, −ε is a signal-to-noise ratio. ε is at
    most `highest`, and with `whole` a whole number. `radius` starts at `guess`. A kind with `audio`
    is refused on sequences of features.

    >>> percent = Description(unit="%")
    >>> percent.text(0.07), percent.parse("7%")
    ('7%', 0.07)
    """

    #: The kind's name in tables and legends, if it is not its `name`.
    title: str | None = None
    #: One line that defines the set, for `--help` and claims. A claim puts the size for "ε".
    definition: str = ""
    #: The label of ε's axis. Kinds with one label share a panel.
    axis: str = "ε"
    #: What follows the number. With "%", the ε 0.5 reads as 50%.
    unit: str = ""
    #: ε is 20·log₁₀ of an amplitude, so it may be negative, and 6 more is twice the radius.
    level: bool = False
    #: −ε is a signal-to-noise ratio.
    snr: bool = False
    whole: bool = False
    highest: float = math.inf
    #: Where `radius` starts, and the ε that the command line takes if it is given none.
    guess: float | None = None
    default: float | None = None
    #: It is refused on feature sequences.
    audio: bool = False
    #: The set depends on which of the sample's axes is time.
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
        # In decimal, so that 0.07 is 7% and not a little more.
        exact = Decimal(repr(float(eps))).scaleb(2 if self.unit == "%" else 0)
        rounded = float(Context(17 if self.whole else digits, _ROUNDING[rounding]).plus(exact))
        return repr(rounded + 0.0).removesuffix(".0")

    def text(
        self, eps: float, digits: int = 10, rounding: Literal["nearest", "down", "up"] = "nearest"
    ) -> str:
        """ε with its unit, as in "-20 dB"."""
        if not math.isfinite(eps):
            return "none"
        unit = "step" if self.unit == "steps" and eps == 1 else self.unit
        return self.number(eps, digits, rounding) + (unit if unit in ("", "%") else f" {unit}")

    def reading(self, eps: float) -> str:
        """Writes ε with its unit and any signal-to-noise ratio, as in "-20 dB (20 dB SNR)"."""
        return f"{self.text(eps)} ({self.text(-eps)} SNR)" if self.snr else self.text(eps)

    def parse(self, text: str) -> float:
        """ε from a number with or without its unit. Raises ValueError or ArithmeticError."""
        word = text.strip().lower().replace("−", "-")
        number = Decimal(word.removesuffix(self.unit.lower()))
        return float(number.scaleb(-2) if word.endswith("%") else number)

    @property
    def example(self) -> str:
        if self.unit == "%":
            return "a fraction, as in 0.5 or 50%"
        if self.unit == "dB":
            return f"in decibels, as in {self.guess:g}"
        return "a whole number" if self.whole else "a plain number"

    def bracket(self, proved: float, refuted: float) -> str:
        """Two radii in words, each rounded so that it claims no more than is known.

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
