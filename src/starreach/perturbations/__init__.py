"""How a sample may be disturbed. A sample is an array [time, feature], or [samples] for audio.

Each kind subclasses `base.Perturbation`, and works on a `signal.Signal`, which tracks parameters,
noise and rounding along a chain. The engines get the result as an `inputs.InputSet`. To add a
built-in kind, write its class with a `Description`, and list it in `KINDS` below and in the
package's `__init__.pyi`. Its flags, its `--help` and its sentence in a claim follow from that.
"""

from collections.abc import Iterable
from dataclasses import is_dataclass
from inspect import signature
from typing import Any

from starreach.base.errors import InputError
from starreach.perturbations.audio import Echo, Equaliser, Gain, Hum, Mix, Reverb
from starreach.perturbations.base import Chain, Perturbation, Sample
from starreach.perturbations.description import Description
from starreach.perturbations.noise import L1, L2, MFAI, MFSI, SFAI, SFSI, SNR, Decibel, Linf
from starreach.perturbations.series import Bias, Drift, Drop, Scale, Shift
from starreach.perturbations.user_sets import Directions, UserBox, UserStar
from starreach.perturbations.weights import WeightNoise

__all__ = [
    "KINDS",
    "L1",
    "L2",
    "MFAI",
    "MFSI",
    "SFAI",
    "SFSI",
    "SNR",
    "Bias",
    "Chain",
    "Decibel",
    "Description",
    "Directions",
    "Drift",
    "Drop",
    "Echo",
    "Equaliser",
    "Gain",
    "Hum",
    "Linf",
    "Mix",
    "Perturbation",
    "Reverb",
    "Sample",
    "Scale",
    "Shift",
    "UserBox",
    "UserStar",
    "WeightNoise",
    "first_guesses",
    "listed",
]


#: The kinds that the command line offers, in the order that tables list them.
KINDS: dict[str, type[Perturbation]] = {
    kind.name: kind
    for kind in (
        *(SFSI, SFAI, MFSI, MFAI, Linf, Decibel, UserBox),
        *(L2, L1, SNR),
        *(Gain, Mix, Hum, Equaliser, Echo, Reverb),
        *(Bias, Scale, Drift, Shift, Drop, Directions, UserStar),
        WeightNoise,
    )
}


def _each(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) else [given]


def listed(given: Any) -> list[Perturbation]:
    """Checks what `verify` is given: one perturbation or several. A star stands for itself."""
    from starreach.sets.star import Star  # It is slow to load, and `--help` has no need of it.

    found = [UserStar(p) if isinstance(p, Star) else p for p in _each(given)]
    if not found or not all(isinstance(p, Perturbation) for p in found):
        raise InputError(f"give perturbations such as Gain(6) or MFAI(0.1), not {given!r}")
    for part in (part for p in found for part in (p.parts if isinstance(p, Chain) else [p])):
        if not (is_dataclass(part) and hasattr(part, "name") and hasattr(part, "eps")):
            raise InputError(f"{type(part).__name__} must be a dataclass with a name and an eps")
    return found


def _guess(given: Any) -> Any:
    if not (isinstance(given, type) and issubclass(given, Perturbation)):
        return given
    kind: Any = given
    needed = [p.name for p in signature(kind).parameters.values() if p.default is p.empty]
    if (guess := kind.description.guess) is None or set(needed) - {"eps"}:
        raise InputError(f"give {kind.__name__}({', '.join(needed)}), whose eps is the first guess")
    return kind(eps=guess)


def first_guesses(given: Any) -> list[Perturbation]:
    """Checks what `radius` is given, where a class also stands for its own first guess."""
    guesses = listed([_guess(p) for p in _each(given)])
    if any(p.eps == 0 and not (p.description.level or p.description.whole) for p in guesses):
        raise InputError("the first guess at a radius must be above 0")
    return guesses
