"""What `verify` and `radius` accept as perturbations."""

from collections.abc import Iterable
from dataclasses import is_dataclass
from inspect import signature
from typing import Any

from starreach.base.errors import InputError
from starreach.perturbations.base import Chain, Perturbation
from starreach.perturbations.directions import UserStar
from starreach.sets.star import Star


def _each(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) else [given]


def listed(given: Any) -> list[Perturbation]:
    """One perturbation or several. A star stands for itself."""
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
    """As `listed`, but a class stands for its own first guess."""
    guesses = listed([_guess(p) for p in _each(given)])
    if any(p.eps == 0 and not (p.description.level or p.description.whole) for p in guesses):
        raise InputError("the first guess at a radius must be above 0")
    return guesses
