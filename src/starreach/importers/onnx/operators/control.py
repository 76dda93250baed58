"""The handlers of If, Loop and Scan, which are executed, and of sequences, which are lists."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import MismatchError, TooLargeError, UnsupportedError
from starreach.importers.onnx.limits import MAX_TRIPS
from starreach.importers.onnx.operators.logic import as_operand
from starreach.importers.onnx.operators.masks import Undecided, choose, computed, decided
from starreach.importers.onnx.registry import ANY, Call, operator
from starreach.ir.tensor import Tensor
from starreach.model.shapes import check_size

#: These take an undecided mask as it is.
CARRYING = ("If", "Loop", "SequenceConstruct", "SequenceInsert")


def _count_trips(call: Call, trips: int) -> None:
    call.walker.trips += trips
    if call.walker.trips > MAX_TRIPS:
        raise TooLargeError(
            f"the model's loops are past the limit of {MAX_TRIPS:,} trips; use shorter sequences"
        )


def _joined(call: Call, parts: Sequence[Any], axis: int, *, stack: bool = True) -> Any:
    parts = [as_operand(part) for part in parts]
    check_size([sum(np.prod(part.shape) for part in parts)])
    owner = call.builder if any(isinstance(part, Tensor) for part in parts) else np
    return (owner.stack if stack else owner.concatenate)(parts, axis)


@operator("If", variable=(), always=True)
def _if(call: Call, condition: Array | Undecided) -> tuple[Any, ...]:
    if not isinstance(condition, Undecided):
        return tuple(call.run("then_branch" if condition.item() else "else_branch", []))
    low, high = condition.low.reshape(()), condition.high.reshape(())
    mask = Undecided(low, high, condition.source, computed(condition).reshape())
    sides = zip(call.run("then_branch", []), call.run("else_branch", []), strict=True)
    return tuple(_merged(mask, yes, no) for yes, no in sides)


def _merged(mask: Undecided, yes: Any, no: Any) -> Any:
    """Join one output of the two branches of an If whose condition is open."""
    if yes is no:
        return yes
    if isinstance(yes, list) or yes.shape != no.shape:
        decided(mask)
    same = isinstance(yes, np.ndarray) and isinstance(no, np.ndarray) and np.array_equal(yes, no)
    return yes if same else choose(mask, yes, no)


@operator("Loop", variable=ANY[2:], always=True)
def _loop(call: Call, limit: Array | None, condition: Any, *state: Any) -> tuple[Any, ...]:
    last = np.inf if limit is None else decided(limit).item()
    counted = condition is None
    if counted:
        _count_trips(call, int(min(last, MAX_TRIPS + 1)))
    going = np.array(True) if counted else condition
    carried = list(state)
    rows: list[list[Any]] = []
    while len(rows) < last and decided(going).item():
        _count_trips(call, not counted)
        going, *outputs = call.run("body", [np.array(len(rows), np.int64), going, *carried])
        carried = outputs[: len(state)]
        rows.append(outputs[len(state) :])
    if counted and len(rows) < last:
        raise MismatchError(
            "has no condition input, and its body's condition turns false: the ONNX standard then "
            "goes on, and onnxruntime stops; give the loop a condition input"
        )
    return *carried, *(_joined(call, column, 0) for column in zip(*rows, strict=True))


@operator("Scan", variable=ANY, always=True)
def _scan(call: Call, *inputs: Any) -> tuple[Any, ...]:
    if call.node.opset < 9:
        raise UnsupportedError("is supported from opset 9; export with a later opset")
    n = len(inputs) - call.get("num_scan_inputs")
    zeros = [0] * (len(inputs) + len(call.node.outputs))
    scanned = []
    for k, x in enumerate(inputs[n:]):
        axis = call.get("scan_input_axes", zeros)[k] % x.ndim
        steps = range(x.shape[axis])[:: -1 if call.get("scan_input_directions", zeros)[k] else 1]
        scanned.append([x[(*[slice(None)] * axis, t, ...)] for t in steps])
    _count_trips(call, len(scanned[0]))
    carried, rows = list(inputs[:n]), []
    for items in zip(*scanned, strict=True):
        outputs = call.run("body", [*carried, *items])
        carried = outputs[:n]
        rows.append(outputs[n:])
    axes, backward = (call.get(f"scan_output_{name}", zeros) for name in ("axes", "directions"))
    return *carried, *(
        _joined(call, column[:: -1 if backward[k] else 1], axes[k])
        for k, column in enumerate(zip(*rows, strict=True))
    )


@operator("Identity", variable=ANY, always=True)
def _identity(call: Call, x: Any) -> Any:
    return x


@operator("SequenceEmpty", "SequenceConstruct", variable=ANY, always=True)
def _sequence(call: Call, *items: Any) -> list[Any]:
    return list(items)


@operator("SequenceInsert", variable=(1,), always=True)
def _insert(call: Call, items: list[Any], item: Any, position: Array | None = None) -> list[Any]:
    at = len(items) if position is None else position.item()
    return [*items[:at], item, *items[at:]]


@operator("SequenceAt", always=True)
def _at(call: Call, items: list[Any], position: Array) -> Any:
    return items[position.item()]


@operator("SequenceLength", always=True)
def _length(call: Call, items: list[Any]) -> Array:
    return np.array(len(items), np.int64)


@operator("ConcatFromSequence", always=True)
def _concatenate(call: Call, items: list[Any]) -> Any:
    return _joined(call, items, call.get("axis"), stack=bool(call.get("new_axis")))


@operator("SplitToSequence", always=True)
def _split(call: Call, x: Any, sizes: Array | None = None) -> list[Any]:
    axis = call.get("axis", 0) % x.ndim
    lead, n = [slice(None)] * axis, x.shape[axis]
    if sizes is None or sizes.ndim == 0:
        _count_trips(call, n if sizes is None else n // sizes.item())
    if sizes is None and not call.get("keepdims", 1):
        return [x[(*lead, k, ...)] for k in range(n)]
    if sizes is None or sizes.ndim == 0:
        edges = [*range(0, n, 1 if sizes is None else sizes.item()), n]
    else:
        edges = [0, *np.cumsum(sizes)]
    return [x[(*lead, slice(*edges[k : k + 2]))] for k in range(len(edges) - 1)]
