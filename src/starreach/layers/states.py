"""Running and reaching a recurrent layer from given states, and reading its final ones.

The input and the states are joined into one flat set, in which shared variables stay shared. A
model of that one set then gives the output and the final states, again as one.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Ints
from starreach.base.errors import InputError
from starreach.base.options import lists_options
from starreach.base.reading import real_array
from starreach.engines.settings import Settings
from starreach.ir.tensor import Builder, Tensor
from starreach.layers.cells import State
from starreach.model.base import Model
from starreach.model.shapes import Shape, show
from starreach.sets.algebra import StarSet
from starreach.sets.star import Star


class Stateful(Model):
    """A layer with states: h for a GRU or an RNN, (h, c) for an LSTM, and a pair for two layers."""

    @abstractmethod
    def flat_states(self, states: Any) -> list[tuple[Any, int]]:
        """List the parts of the states as a user gives them, each with its number of units."""

    @abstractmethod
    def nested_states(self, flat: Iterator[Any]) -> Any:
        """Take this layer's parts from a flat list, and group them as a user gives them."""

    @abstractmethod
    def unroll(self, x: Tensor, states: State) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the output and the flat final states, from flat initial ones. None is zero."""

    def build(self, x: Tensor) -> Tensor:
        return self.unroll(x, (None,) * len(self.flat_states(None)))[0]

    def __call__(self, x: ArrayLike, *, initial: Any = None, final: bool = False) -> Any:
        """Return the output for one sequence. The keywords are those of `reach`, with arrays."""
        if initial is None and not final:
            return super().__call__(x)
        point = real_array(x, "the input")
        states = [
            (None if value is None else real_array(value, "an initial state"), units)
            for value, units in self.flat_states(initial)
        ]
        joint = _Joint(self, point.shape, states, final)
        arrays = [point, *(value for value, _ in states if value is not None)]
        y = joint(np.concatenate([array.ravel() for array in arrays]))
        return joint.grouped([y[index] for index in joint.outputs])

    @lists_options(Settings)
    def reach(
        self,
        star: StarSet,
        method: str = "auto",
        *,
        initial: Any = None,
        final: bool = False,
        **options: Any,
    ) -> Any:
        """Return a set that contains the output for every input sequence and initial state.

        Args:
            star: The sequences, [..., time, features].
            method: As for `starreach.reach`.
            initial: The states to start from: h for a GRU or an RNN, (h, c) for an LSTM, and
                (forward, backward) for `Bidirectional`. Each is a star, a union or an array of the
                shape [..., units], or None for zeros. A variable that several of these sets have,
                or that the input has too, takes one value in all.
            final: Whether to return (output, final states). These can be the `initial` of the
                sequence's next piece.

        Example:
            >>> import starreach as sr
            >>> total = sr.RNN([[1.0]], [[1.0]], activation="relu")
            >>> x = sr.Star.from_bounds([[1.0], [1.0]], [[2.0], [2.0]])
            >>> _, h = total.reach(x[:1], final=True)
            >>> np.round(total.reach(x[1:], initial=h).bounds(), 9).ravel()
            array([2., 4.])
        """
        from starreach.engines.reach import side_by_side

        if (initial is None and not final) or not isinstance(star, StarSet):
            return super().reach(star, method, **options)
        states = [(_as_set(value), units) for value, units in self.flat_states(initial)]
        joint = _Joint(self, star.shape, states, final)
        sets = [star, *(value for value, _ in states if value is not None)]
        inputs = StarSet._combined(sets, side_by_side, (sum(each.size for each in sets),))
        y = joint.reach(inputs, method, **options)
        return joint.grouped([y.project(index) for index in joint.outputs])


def _as_set(value: Any) -> StarSet | None:
    if value is None or isinstance(value, StarSet):
        return value
    point = real_array(value, "an initial state")
    return Star.from_bounds(point, point)


class _Joint(Model):
    """A layer as a function from its input and states, flattened and joined, to its results.

    Attributes:
        sequence: The positions of the sequence in that input.
        states: Those of each state, or None for zeros.
        outputs: The positions of the output and of any final states in the result.
    """

    def __init__(
        self, layer: Stateful, shape: Shape, states: Sequence[tuple[Any, int]], final: bool
    ) -> None:
        self.layer, self.final = layer, final
        self.sequence, top = _positions(0, shape), prod(shape)
        self.states: list[Ints | None] = []
        for value, units in states:
            if value is not None:
                self.states.append(_fitted(_positions(top, value.shape), (*shape[:-2], units)))
                top += value.size
            else:
                self.states.append(None)
        shapes = [part.shape for part in self._results(Builder((top,)).input)]
        tops = np.cumsum([0, *map(prod, shapes)])
        self.outputs = list(map(_positions, tops, shapes))

    def _results(self, x: Tensor) -> list[Tensor]:
        states = tuple(None if index is None else x[index] for index in self.states)
        y, final = self.layer.unroll(x[self.sequence], states)
        return [y, *final] if self.final else [y]

    def build(self, x: Tensor) -> Tensor:
        parts = [Tensor(x.builder, part.slots.ravel()) for part in self._results(x)]
        return x.builder.concatenate(parts)

    def grouped(self, results: Sequence[Any]) -> Any:
        """Return the output alone, or with the final states as a user gives initial ones."""
        return (
            (results[0], self.layer.nested_states(iter(results[1:]))) if self.final else results[0]
        )


def _positions(first: int, shape: Shape) -> Ints:
    return first + np.arange(prod(shape)).reshape(shape)


def _fitted(index: Ints, shape: Shape) -> Ints:
    """Broadcast a state to its shape. PyTorch's leading axis for one layer is dropped."""
    state = index[0] if index.ndim == len(shape) + 1 and len(index) == 1 else index
    if state.shape not in (shape, shape[-1:], ()):
        raise InputError(
            f"an initial state must have the shape {show(shape)}, not {show(index.shape)}"
        )
    return np.broadcast_to(state, shape)
