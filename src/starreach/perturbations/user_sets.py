"""Sets that the user gives as data: a box, some directions, or a star.

Each has a flag that reads it from a file, and enters `options` by a digest of its content.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.reading import read_arrays
from starreach.base.rounding import gamma
from starreach.perturbations.base import Perturbation, Sample
from starreach.perturbations.description import Description, Flag
from starreach.perturbations.identity import digest
from starreach.perturbations.noise import BoxKind
from starreach.perturbations.signal import MOST_VALUES, Parameter, Signal
from starreach.sets.box import Box

if TYPE_CHECKING:
    from starreach.sets.star import Star


def _read_box(path: str) -> dict[str, Any]:
    return dict(zip(("lower", "upper"), read_arrays(path, "lower", "upper"), strict=True))


def _read_basis(path: str) -> dict[str, Any]:
    return {"basis": read_arrays(path, "basis")[0]}


def _read_star(path: str) -> dict[str, Any]:
    from starreach.sets.star import Star

    return {"star": Star.load(path)}


_RELATIVE = Flag("relative", {"action": "store_true", "help": "it holds offsets from the sample"})
_BOX = Flag(
    "box", {"metavar": "FILE.npz", "help": "the arrays lower and upper"}, _read_box, required=True
)
_BASIS = Flag(
    "basis",
    {"metavar": "FILE.npy", "help": "[directions, *the sample's shape]"},
    _read_basis,
    required=True,
)
_STAR = Flag("star", {"metavar": "FILE.npz", "help": "from Star.save"}, _read_star, required=True)


@dataclass(frozen=True, eq=False)
class UserBox(BoxKind):
    """Your own bounds, which broadcast against the sample and must contain it.

    With `relative`, they are offsets from the sample. An ε other than 1 scales the box about the
    sample.

    Example:
        >>> UserBox([0, -1], [2, 0], relative=True).box([[5, 5]]).upper.tolist()
        [[7.0, 5.0]]
    """

    name = "box"
    description = Description(
        definition="the sample lies anywhere in the given box, scaled by ε",
        axis="ε (scale of the box)",
        guess=1.0,
        default=1.0,
        flags=(_BOX, _RELATIVE),
    )
    lower: ArrayLike
    upper: ArrayLike
    _: KW_ONLY
    relative: bool = False
    eps: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            ends = np.array(np.broadcast_arrays(self.lower, self.upper), np.float64)
        except ValueError as error:
            raise InputError(f"the box's bounds must be numbers of one shape: {error}") from None
        box = Box(*ends)
        object.__setattr__(self, "lower", box.lower)
        object.__setattr__(self, "upper", box.upper)

    @cached_property
    def _worded(self) -> dict[str, str]:
        ends = np.array([self.lower, self.upper])
        both = f"{'offsets' if self.relative else 'bounds'}={digest(ends)}"
        return {"lower": both, "upper": "", "relative": ""}

    def overlap(self, rate: int | None) -> tuple[int, int] | None:
        return None if np.ndim(self.lower) else (0, 0)  # An array may have a bound for each step.

    def _sides(self, sample: Sample) -> tuple[Floats, Floats]:
        x = sample.x
        try:
            lower, upper = (np.broadcast_to(end, x.shape) for end in (self.lower, self.upper))
        except ValueError:
            raise InputError(
                f"the box has shape {np.shape(self.lower)}, but the sample has shape {x.shape}"
            ) from None
        origin = 0.0 if self.relative else x
        if (lower > origin).any() or (upper < origin).any():
            raise InputError("the box does not contain the sample; widen it")
        if self.eps == 1 and not self.relative:
            return lower, upper
        return x + self.eps * (lower - origin), x + self.eps * (upper - origin)


@dataclass(frozen=True, eq=False)
class Directions(Perturbation):
    """x + Σ aᵢ·basis[i], with |aᵢ| ≤ ε. Each basis[i] has the sample's shape.

    Example:
        >>> Directions(0.5, [[1, -2]]).box([3, 3]).upper.round(9).tolist()
        [3.5, 4.0]
    """

    name = "directions"
    description = Description(
        definition="the sample moves by up to ε times each given direction",
        guess=0.01,
        flags=(_BASIS,),
    )
    eps: float
    basis: ArrayLike

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            basis = np.asarray(self.basis).astype(np.float64, order="C", casting="same_kind")
        except (TypeError, ValueError):
            raise InputError("the basis must be real numbers, in directions of one shape") from None
        if basis.ndim < 2 or not basis.size:
            raise InputError(
                f"the basis has the shape {list(basis.shape)}; give [directions, *the sample's "
                "shape], even for one direction"
            )
        if not np.isfinite(basis).all():
            raise InputError("the basis holds a NaN or an infinite value")
        object.__setattr__(self, "basis", basis)

    @cached_property
    def _worded(self) -> dict[str, str]:
        return {"basis": f"basis={digest(np.asarray(self.basis))}"}

    def disturb(self, signal: Signal, sample: Sample) -> Signal:
        basis, shape = np.asarray(self.basis), sample.x.shape
        if [n for n in basis.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            raise InputError(
                f"the basis has the shape {list(basis.shape)}, but this sample needs "
                f"[directions, {', '.join(map(str, shape))}]"
            )
        return signal.plus(
            Parameter(f"direction {i} times", -self.eps, self.eps) * direction.reshape(shape)
            for i, direction in enumerate(basis)
        )


@dataclass(frozen=True, eq=False, init=False)
class UserStar(Perturbation):
    """Your own `Star`, in the sample's shape or flat, which must contain the sample.

    With `relative` it holds offsets from each sample. An ε other than 1 scales it about the sample.

    Example:
        >>> from starreach import Star
        >>> UserStar(Star([0, 0], [[1], [-2]]), relative=True).box([3, 3]).upper.round(9).tolist()
        [4.0, 5.0]
    """

    name = "star"
    description = Description(
        definition="the sample lies anywhere in the given star, scaled by ε",
        axis="ε (scale of the star)",
        guess=1.0,
        default=1.0,
        flags=(_STAR, _RELATIVE),
    )
    #: The argument `star`, whose name is that of a method of every kind.
    given: Star
    relative: bool
    eps: float

    def __init__(self, star: Star, *, relative: bool = False, eps: float = 1.0) -> None:
        from starreach.sets.star import Star

        if not isinstance(star, Star):
            raise InputError(f"UserStar takes a Star, not {type(star).__name__}")
        vars(self).update(given=star, relative=relative, eps=eps)
        self.__post_init__()

    def at(self, eps: float) -> Self:
        other = type(self)(self.given, relative=self.relative, eps=eps)
        vars(other)["_binding"] = self._binding
        return other

    def _arrays(self) -> tuple[Any, ...]:
        """Returns c, V, the error, C and d of {c + Vα ± error : Cα ≤ d, |α| ≤ 1}."""
        from starreach.solvers.matrices import dense, sparse

        parts = self.given.parts.explicit()
        variables, matrix, limit = parts.predicate.over(parts.forms.variables)
        if len(limit) * len(variables) > MOST_VALUES:
            raise UnsupportedError(f"the star's constraints are past {MOST_VALUES:,} values")
        columns = sparse().csc_array(parts.forms.generators, copy=True)
        columns.resize(self.given.size, len(variables))
        return parts.forms.centre, columns, parts.forms.error, dense(matrix), limit

    @cached_property
    def _worded(self) -> dict[str, str]:
        centre, columns, *rest = self._arrays()
        where = (columns.indices.astype(float), columns.indptr.astype(float))
        content = digest(centre, columns.data, *where, *rest)
        return {"given": f"{'offsets' if self.relative else 'set'}={content}", "relative": ""}

    def _record(self) -> dict[str, Any]:
        return {"kind": self.name, "star": self._own_options(), "relative": self.relative}

    def disturb(self, signal: Signal, sample: Sample) -> Signal:
        star, shape = self.given, sample.x.shape
        sizes = [n for n in star.shape if n != 1]
        if star.size != sample.x.size or (len(sizes) > 1 and sizes != [n for n in shape if n != 1]):
            raise InputError(
                f"the star has the shape {list(star.shape)}, but the sample has {list(shape)}"
            )
        origin = np.zeros(star.shape) if self.relative else sample.x.reshape(star.shape)
        slack = np.abs(origin) * 2.0**-23  # The sample was rounded to the model's type.
        if star.within(origin - slack, origin + slack).is_empty():
            raise InputError("the star does not contain the sample; widen it, or choose `samples=`")
        return signal + self.offsets(origin.reshape(shape)) * self.eps

    def offsets(self, origin: Floats) -> Signal:
        """Returns the star less `origin`, in the shape of that array."""
        shape, (centre, columns, error, matrix, limit) = origin.shape, self._arrays()
        # A variable that moves one value and meets no constraint is box noise, which costs less.
        alone = (np.diff(columns.indptr) <= 1) & ~matrix.any(axis=0)
        spread = abs(columns[:, alone]).sum(axis=1) * (1 + gamma(int(alone.sum())))
        alphas = {j: Parameter(f"star variable {j} at", -1.0, 1.0) for j in np.flatnonzero(~alone)}
        change = (Signal.of(centre.reshape(shape), error.reshape(shape)) - origin).plus(
            alpha * columns[:, [j]].toarray().reshape(shape) for j, alpha in alphas.items()
        )
        if spread.any():
            change = change.noisy(-spread.reshape(shape), spread.reshape(shape), name="star noise")
        rows = ({alphas[j]: float(row[j]) for j in np.flatnonzero(row)} for row in matrix)
        return replace(change, limits=tuple(zip(rows, limit.tolist(), strict=True)))
