"""Recurrent layers. They take [..., time, features], and weights as PyTorch stores them."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from numpy.typing import ArrayLike

from starreach.base.errors import InputError
from starreach.base.reading import real_array
from starreach.ir.tensor import Tensor
from starreach.layers import cells
from starreach.layers.activations import Activation
from starreach.layers.dense import bias_vector
from starreach.layers.states import Stateful


class Recurrent(Stateful):
    """The base class of `LSTM`, `GRU` and `RNN`.

    Args:
        weight: The matrix W on the input, [gates · units, features].
        recurrence: The matrix R on the state, [gates · units, units].
        bias: The bias b that goes with W, [gates · units].
        recurrent_bias: The bias b′ that goes with R.
        sequences: Whether the output is every h, as [..., time, units], or only the last.
        reverse: Whether to read the steps from the end.
        activation: The function that replaces tanh.
        gate_activation: The function that replaces the sigmoid σ.
    """

    gates: ClassVar[int]
    states: ClassVar[int] = 1
    reset_after = True

    def __init__(
        self,
        weight: ArrayLike,
        recurrence: ArrayLike,
        bias: ArrayLike | None = None,
        recurrent_bias: ArrayLike | None = None,
        *,
        sequences: bool = False,
        reverse: bool = False,
        activation: str | Activation = "tanh",
        gate_activation: str | Activation = "sigmoid",
    ) -> None:
        self.weight = real_array(weight, "weight", 2)
        self.recurrence = real_array(recurrence, "recurrence", 2)
        rows = self.gates * self.recurrence.shape[1]
        if not len(self.weight) == len(self.recurrence) == rows > 0:
            raise InputError(
                f"{type(self).__name__} takes weights [{self.gates} · units, features] and "
                f"[{self.gates} · units, units], not {list(self.weight.shape)} and "
                f"{list(self.recurrence.shape)}; Keras stores their transposes"
            )
        self.bias = bias_vector(bias, "bias", rows)
        self.recurrent_bias = bias_vector(recurrent_bias, "recurrent_bias", rows)
        self.sequences, self.reverse = sequences, reverse
        self.activation, self.gate_activation = (
            Activation(f) if isinstance(f, str) else f for f in (activation, gate_activation)
        )

    def _summary(self) -> list[str]:
        sizes = f"{self.weight.shape[1]} → {self.recurrence.shape[1]}"
        options = self._changed_options(sequences=False, reverse=False, reset_after=True)
        functions = (
            ("activation", self.activation, "tanh"),
            ("gate_activation", self.gate_activation, "sigmoid"),
        )
        return [
            sizes,
            *options,
            *(f"{key}={f!r}" for key, f, name in functions if repr(f) != repr(Activation(name))),
        ]

    def flat_states(self, states: Any) -> list[tuple[Any, int]]:
        units = self.recurrence.shape[1]
        if states is None:
            return [(None, units)] * self.states
        if self.states == 1:
            return [
                (states[0] if isinstance(states, tuple) and len(states) == 1 else states, units)
            ]
        return [(part, units) for part in _pair(states, "(h, c)", self)]

    def nested_states(self, flat: Iterator[Any]) -> Any:
        return next(flat) if self.states == 1 else (next(flat), next(flat))

    def unroll(self, x: Tensor, states: cells.State) -> tuple[Tensor, tuple[Tensor, ...]]:
        features = self.weight.shape[1]
        if x.ndim < 2 or x.shape[-1] != features:
            raise InputError(
                f"{type(self).__name__} takes {features} features a step, as [..., time, "
                f"{features}], not an input of shape {list(x.shape)}"
            )
        gate, candidate = self.gate_activation.build, self.activation.build
        step, functions = {
            4: (cells.lstm_step, [gate, candidate, candidate]),
            3: (cells.gru_step, [gate, candidate]),
            1: (cells.rnn_step, [candidate]),
        }[self.gates]
        weights = self.weight, self.recurrence, self.bias, self.recurrent_bias
        cell = cells.RecurrentCell(*weights, functions, reset_after=self.reset_after)
        every, final = cells.unroll(step, cell, x, states, reverse=self.reverse)
        return every if self.sequences else Tensor(x.builder, final[0].slots), final


class LSTM(Recurrent):
    """c′ = σ(f)·c + σ(i)·tanh(g) and h′ = σ(o)·tanh(c′), with (i, f, g, o) = W·x + b + R·h + b′.

    `weight` is W, [4·units, features], and `recurrence` is R, [4·units, units], as in PyTorch.
    `bias` is b and `recurrent_bias` is b′. The output is the last h, or with
    `sequences` every h. States start at zero, unless `reach` or a call is given `initial`.
    With `reverse` the steps are read from the end. `activation` replaces tanh,
    and `gate_activation` replaces σ. Stack layers with `Sequential` and `sequences=True`.

    Example:
        >>> import numpy as np
        >>> LSTM(np.ones((8, 3)), np.ones((8, 2)), sequences=True)(np.zeros((5, 3))).shape
        (5, 2)
    """

    gates, states = 4, 2


class GRU(Recurrent):
    """h′ = (1 − z)·n + z·h, with rows in the order reset r, update z, new n.

    n = tanh(Wₙ·x + bₙ + r·(Rₙ·h + b′ₙ)), or without `reset_after` tanh(Wₙ·x + bₙ + Rₙ·(r·h) + b′ₙ).
    The other arguments are those of `LSTM`, with 3·units rows.

    Example:
        >>> import numpy as np
        >>> GRU(np.ones((6, 3)), np.ones((6, 2)))(np.zeros((5, 3)))
        array([0., 0.])
    """

    gates = 3

    def __init__(self, *weights: Any, reset_after: bool = True, **options: Any) -> None:
        super().__init__(*weights, **options)
        self.reset_after = reset_after


class RNN(Recurrent):
    """h′ = activation(W·x + b + R·h + b′). The arguments are those of `LSTM`, with a row a unit.

    Example:
        >>> RNN([[1.0]], [[1.0]], activation="relu")([[1.0], [2.0]])
        array([3.])
    """

    gates = 1


class Bidirectional(Stateful):
    """Two recurrent layers side by side, the second made with `reverse=True`.

    Example:
        >>> forward = RNN([[1.0]], [[0.0]], activation="relu")
        >>> backward = RNN([[1.0]], [[0.0]], activation="relu", reverse=True)
        >>> Bidirectional(forward, backward)([[1.0], [2.0]])
        array([2., 1.])
    """

    def __init__(self, forward: Recurrent, backward: Recurrent) -> None:
        if forward.reverse or not backward.reverse or forward.sequences != backward.sequences:
            raise InputError(
                "Bidirectional takes a forward layer, then one with reverse=True, both with the "
                "same `sequences`"
            )
        self.forward, self.backward = forward, backward

    def flat_states(self, states: Any) -> list[tuple[Any, int]]:
        first, second = (
            (None, None) if states is None else _pair(states, "(forward, backward)", self)
        )
        return self.forward.flat_states(first) + self.backward.flat_states(second)

    def nested_states(self, flat: Iterator[Any]) -> Any:
        return self.forward.nested_states(flat), self.backward.nested_states(flat)

    def unroll(self, x: Tensor, states: cells.State) -> tuple[Tensor, tuple[Tensor, ...]]:
        y, first = self.forward.unroll(x, states[: self.forward.states])
        z, second = self.backward.unroll(x, states[self.forward.states :])
        return x.builder.concatenate([y, z], -1), first + second

    def build(self, x: Tensor) -> Tensor:
        return x.builder.concatenate([self.forward.build(x), self.backward.build(x)], -1)


def _pair(states: Any, spelling: str, layer: Stateful) -> Sequence[Any]:
    if not isinstance(states, tuple | list) or len(states) != 2:
        raise InputError(f"{type(layer).__name__} takes its states as a pair, initial={spelling}")
    return states
