"""The handlers of LSTM, GRU and RNN, which reorder ONNX's gates for `layers/cells.py`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.operators.elementwise import UNARY
from starreach.importers.onnx.registry import Call, operator
from starreach.ir.tensor import Tensor
from starreach.layers import cells
from starreach.layers.activations import clip


@dataclass(frozen=True)
class CellOperator:
    """A recurrent operator: its step, its default activations and its number of states."""

    step: cells.Step
    #: Where each of the cell's gates is in ONNX's order (iofc for an LSTM, zrh for a GRU).
    order: tuple[int, ...]
    activations: tuple[str, ...]
    states: int = 1


CELLS = {
    "LSTM": CellOperator(cells.lstm_step, (0, 2, 3, 1), ("Sigmoid", "Tanh", "Tanh"), states=2),
    "GRU": CellOperator(cells.gru_step, (1, 0, 2), ("Sigmoid", "Tanh")),
    "RNN": CellOperator(cells.rnn_step, (0,), ("Tanh",)),
}
NAMED = "Relu Tanh Sigmoid LeakyRelu HardSigmoid Elu Softsign Softplus"
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    **{name.lower(): UNARY[name] for name in NAMED.split()},
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, {"alpha": 1.0, "beta": 1.0}),
}


def _activations(call: Call, kind: CellOperator, directions: int) -> Iterator[cells.Function]:
    # Each activation that has an alpha or a beta takes the next of the list.
    given = {name: iter(call.get(f"activation_{name}", ())) for name in ("alpha", "beta")}
    for position, name in enumerate(call.get("activations", kind.activations * directions)):
        if name.lower() not in ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, defaults = ACTIVATIONS[name.lower()]
        values = [float(np.float32(next(given[key], value))) for key, value in defaults.items()]
        # `clip` limits the gates' inputs, but not the cell state on its way out.
        limit = None if position % len(kind.activations) == 2 else call.get("clip")
        yield _bound(function, values, limit)


def _bound(function: Callable[..., Tensor], values: list[float], limit: Any) -> cells.Function:
    return lambda x: function(x if limit is None else clip(x, -limit, limit), *values)


def _reordered(weight: Array, order: tuple[int, ...]) -> Floats:
    blocks = weight.reshape(len(weight), len(order), -1)[:, order]
    return np.array(blocks, np.float64, order="C").reshape(weight.shape)


def _check_units(call: Call, kind: CellOperator, directions: int, *values: Any) -> None:
    weight, recurrence, *states = values
    units = call.get("hidden_size", recurrence.shape[-1])
    rows = (directions, len(kind.order) * units)
    if (weight.shape[:-1], recurrence.shape) != (rows, (*rows, units)) or any(
        state.shape[-1] != units for state in states if state is not None
    ):
        shapes = ", ".join(str(list(value.shape)) for value in values if value is not None)
        raise UnsupportedError(
            f"its weights and states ({shapes}) disagree with hidden_size={units}, as when "
            "nn.LSTM(proj_size=...) is exported; ONNX has no projection, so write the cell out or "
            "leave proj_size at 0"
        )


def _cells(
    call: Call, kind: CellOperator, directions: int, *weights: Any
) -> Iterator[cells.RecurrentCell]:
    weight, recurrence, bias, peepholes = weights
    units = recurrence.shape[-1]
    rows = len(kind.order) * units
    weight, recurrence = (call.rearranged(w, _reordered, kind.order) for w in weights[:2])
    functions, each = list(_activations(call, kind, directions)), len(kind.activations)
    for d in range(directions):
        biases = np.zeros((2, rows)) if bias is None else bias[d].reshape(2, rows)
        biases = call.rearranged(biases, _reordered, kind.order)
        first, second = (
            b if isinstance(b, Tensor) or b.any() else None for b in (biases[0], biases[1])
        )
        yield cells.RecurrentCell(
            weight[d],
            recurrence[d],
            first,
            second,
            functions[d * each : (d + 1) * each],
            peepholes=None if peepholes is None else peepholes[d].reshape(3, units)[[0, 2, 1]],
            coupled=bool(call.get("input_forget")),
            reset_after=bool(call.get("linear_before_reset")),
        )


@operator(*CELLS, variable=(0, 1, 2, 3, 5, 6, 7), always=True)
def _recurrent(call: Call, x: Any, *rest: Any) -> tuple[Tensor, ...]:
    given: list[Any] = [*rest, *[None] * 7]
    weight, recurrence, bias, lengths, h, c, peepholes = given[:7]
    kind, builder, batch_first = CELLS[call.node.op], call.builder, bool(call.get("layout"))
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reverses = directions[call.get("direction", "forward")]
    _check_units(call, kind, len(reverses), weight, recurrence, h, c)
    x = builder.tensor(x).transpose(*((0, 1, 2) if batch_first else (1, 0, 2)))
    if x.shape[2] != weight.shape[-1]:
        raise InputError(f"takes {weight.shape[-1]} features a step, not {x.shape[2]}")
    initial = [s if s is None or not batch_first else s.transpose(1, 0, 2) for s in (h, c)]
    runs = []
    for d, cell in enumerate(
        _cells(call, kind, len(reverses), weight, recurrence, bias, peepholes)
    ):
        expected = (len(reverses), x.shape[0], recurrence.shape[-1])
        if wrong := [s.shape for s in initial if s is not None and s.shape != expected]:
            raise ValueError(f"its initial state has shape {list(wrong[0])}, not {list(expected)}")
        state = tuple(
            builder.tensor(s[d]) if isinstance(s, Tensor) or (s is not None and s.any()) else None
            for s in initial[: kind.states]
        )
        runs.append(_run(kind, cell, x, state, lengths, reverses[d]))
    every = builder.stack([run[0] for run in runs], 2)
    final = [
        builder.stack([run[1][k] for run in runs], int(batch_first)) for k in range(kind.states)
    ]
    return every if batch_first else every.transpose(1, 2, 0, 3), *final


def _run(
    kind: CellOperator,
    cell: cells.RecurrentCell,
    x: Tensor,
    state: cells.State,
    lengths: Any,
    reverse: bool,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Unroll a cell over x [batch, time, features]. A row gives zeros after its own length."""
    batch, steps = x.shape[:2]
    if lengths is not None and (
        lengths.shape != (batch,) or not 0 < min(lengths) <= max(lengths) <= steps
    ):
        raise InputError(f"its sequence_lens {lengths.tolist()} do not fit {steps} steps")
    if lengths is None or (lengths == steps).all():
        return cells.unroll(kind.step, cell, x, state, reverse=reverse)
    rows, finals = [], []
    for b, n in enumerate(lengths):
        own = tuple(None if s is None else s[b] for s in state)
        every, final = cells.unroll(kind.step, cell, x[b, :n], own, reverse=reverse)
        rows.append(x.builder.concatenate([every, np.zeros((steps - n, every.shape[1]))]))
        finals.append(final)
    return x.builder.stack(rows), tuple(map(x.builder.stack, zip(*finals, strict=True)))
