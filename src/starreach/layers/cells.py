"""The mathematics of recurrent cells, shared by the layers and the ONNX importer.

Gates are stacked in PyTorch's order: input, forget, cell, output for an LSTM, and reset, update,
new for a GRU. A state of None is zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from starreach.base.arrays import Array
from starreach.ir.repeats import TracedStep
from starreach.ir.tensor import Tensor

Function: TypeAlias = Callable[[Tensor], Tensor]
State: TypeAlias = tuple[Tensor | None, ...]


@dataclass(frozen=True, eq=False)
class RecurrentCell:
    """A cell's weights [gates · units, inputs] and [gates · units, units], biases and options."""

    weight: Array | Tensor
    recurrence: Array | Tensor
    bias: Array | Tensor | None
    recurrent_bias: Array | Tensor | None
    activations: Sequence[Function]
    #: LSTM: [3, units], for the input, forget and output gates.
    peepholes: Array | Tensor | None = None
    #: LSTM: the forget gate is 1 − the input gate.
    coupled: bool = False
    #: GRU: the reset gate multiplies R·h + b, not h.
    reset_after: bool = True

    def gates(self, x: Tensor, h: Tensor | None, rows: slice = slice(None)) -> Tensor:
        """Compute W·x + b + R·h + b′ for these rows of the weights."""
        terms = [(1.0, x.linear(self.weight[rows]))]
        if h is not None:
            terms.append((1.0, h.linear(self.recurrence[rows])))
        total = x.builder.combine(terms, 0.0 if self.bias is None else self.bias[rows])
        return total if self.recurrent_bias is None else total + self.recurrent_bias[rows]

    def split(self, gates: Tensor) -> list[Tensor]:
        n = self.recurrence.shape[1]
        return [gates[..., start : start + n] for start in range(0, gates.shape[-1], n)]


def rnn_step(cell: RecurrentCell, x: Tensor, state: State) -> tuple[Tensor, ...]:
    return (cell.activations[0](cell.gates(x, state[0])),)


def lstm_step(cell: RecurrentCell, x: Tensor, state: State) -> tuple[Tensor, ...]:
    """Advance (h, c) by one step.

    See Hochreiter and Schmidhuber, "Long Short-Term Memory", Neural Computation, 1997.
    """
    gate, candidate, read = cell.activations
    h, c = state
    i, f, g, o = cell.split(cell.gates(x, h))
    if cell.peepholes is not None and c is not None:
        i, f = i + c * cell.peepholes[0], f + c * cell.peepholes[1]
    new = gate(i) * candidate(g)
    if c is not None:
        new = (1 - gate(i) if cell.coupled else gate(f)) * c + new
    if cell.peepholes is not None:
        o = o + new * cell.peepholes[2]
    return gate(o) * read(new), new


def gru_step(cell: RecurrentCell, x: Tensor, state: State) -> tuple[Tensor, ...]:
    """Advance h by one step.

    See Cho et al., "Learning Phrase Representations using RNN Encoder-Decoder for Statistical
    Machine Translation", EMNLP, 2014.
    """
    gate, candidate = cell.activations
    (h,) = state
    units = cell.recurrence.shape[1]
    last = slice(2 * units, None)
    r, z = map(gate, cell.split(cell.gates(x, h, slice(2 * units))))
    if cell.reset_after:
        n = x.linear(cell.weight[last], None if cell.bias is None else cell.bias[last])
        bias = None if cell.recurrent_bias is None else cell.recurrent_bias[last]
        carried = bias if h is None else h.linear(cell.recurrence[last], bias)
        n = n if carried is None else n + r * carried
    else:
        n = cell.gates(x, None if h is None else r * h, last)
    new = (1 - z) * candidate(n)
    return (new if h is None else new + z * h,)


Step: TypeAlias = Callable[[RecurrentCell, Tensor, State], tuple[Tensor, ...]]


def unroll(
    step: Step, cell: RecurrentCell, x: Tensor, state: State, *, reverse: bool = False
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Run a cell over a sequence.

    Args:
        step: The function that advances the cell, such as `lstm_step`.
        cell: Its weights.
        x: The sequence, [..., time, inputs].
        state: The initial state, with each part [..., units], or None for zeros.
        reverse: Whether to read the steps from the end.

    Returns:
        Every h, as [..., time, units], and the final state.
    """
    order = -1 if reverse else 1
    xs = x.move(lambda slots: np.moveaxis(slots, -2, 0)[::order])
    # The first step stands apart, as it may have no state to read.
    last = step(cell, xs[0], state)
    every = last[0][None]
    if any(isinstance(part, Tensor) for part in vars(cell).values()):
        # A step that is traced apart could not read weights that are values of this graph.
        outputs = [last[0]]
        for t in range(1, xs.shape[0]):
            last = step(cell, xs[t], last)
            outputs.append(last[0])
        every = x.builder.stack(outputs)
    elif xs.shape[0] > 1:

        def advance(x: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
            new = step(cell, x, tuple(state))
            return new[0], new

        shapes = [xs.shape[1:], *(each.shape for each in last)]
        rest, last = TracedStep.trace(advance, shapes, x.builder.for_step).repeat(xs[1:], last)
        every = x.builder.concatenate([every, rest])
    return Tensor(x.builder, np.moveaxis(every.slots[::order], 0, -2)), last
