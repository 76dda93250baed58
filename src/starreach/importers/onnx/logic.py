"""Comparisons of input-dependent values, decided from their bounds in three-valued logic.

Keras masking asks whether *any* feature of a step is non-zero. One feature may be undecided while
the step is not, so an undecided mask is carried as a range until something needs its value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import UnsupportedError
from starreach.graph.tensor import Tensor
from starreach.importers.onnx.kinks import Side
from starreach.importers.onnx.registry import ANY, OPERATORS, operator
from starreach.layers.tracer import Tracer

if TYPE_CHECKING:
    from starreach.importers.onnx.walker import Call

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
TESTS = ("IsNaN", "IsInf", "Sign")
#: Operators that never decrease as these inputs grow, given that masks are counts from 0.
MONOTONE = {
    **dict.fromkeys(["And", "Or", "Add", "Sum", "Max", "Min", "Concat"], ANY),
    **dict.fromkeys(["ReduceSum", "ReduceMax", "ReduceMin", "Cast", "Identity"], range(1)),
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze", "Transpose", "Flatten"], range(1)),
    **dict.fromkeys(["Gather", "Slice", "Split", "Expand", "Tile"], range(1)),
}


class UndecidedError(UnsupportedError):
    """The model's masking differs between inputs of one set. A smaller set may be decided."""


@dataclass(frozen=True, eq=False)
class Undecided:
    """A mask, or a count of one, that lies between `low` and `high`. `source` made it."""

    low: Array
    high: Array
    source: str
    side: Side | None = None


def decided(value: Any) -> Any:
    if isinstance(value, Undecided):
        raise UndecidedError(
            f"needs the mask from {value.source}, which is not the same for every input in the "
            "set, so the model may be discontinuous there; use a smaller radius, or drop the "
            "padded steps from the data"
        )
    return value


def computed(value: Any) -> Any:
    return decided(value)


def _between(low: Array, high: Array, source: str) -> Any:
    low, high = np.asarray(low), np.asarray(high)
    return low if np.array_equal(low, high) else Undecided(low, high, source)


def _ends(value: Any) -> tuple[Any, Any]:
    if isinstance(value, Tensor):
        if not isinstance(value.builder, Tracer):
            raise UnsupportedError("compares values that depend on the input; use model.graph")
        return value.builder.bounds(value)
    return (value.low, value.high) if isinstance(value, Undecided) else (value, value)


def compare(call: Call, op: str, a: Any, b: Any) -> Any:
    (al, au), (bl, bu) = map(_ends, (b, a) if op.startswith("Greater") else (a, b))
    # Written so that a NaN bound decides nothing.
    if op == "Equal":
        surely, possibly = (au <= bl) & (bu <= al), ~((au < bl) | (bu < al))
    elif op.endswith("OrEqual"):
        surely, possibly = au <= bl, ~(al > bu)
    else:
        surely, possibly = au < bl, ~(al >= bu)
    earlier = [x.source for x in (a, b) if isinstance(x, Undecided)]
    return _record(call, surely, possibly, earlier[0] if earlier else call.node.label)


def _record(call: Call, low: Array, high: Array, source: str) -> Any:
    if isinstance(call.builder, Tracer):
        call.builder.decisions.append(low.tobytes() + high.tobytes())
    return _between(low, high, source)


@operator(*COMPARISONS, variable=ANY)
def _compare(call: Call, a: Any, b: Any) -> Any:
    op = call.node.op
    mask = compare(call, op, a, b)
    x, zero, direction = (a, b, 1) if isinstance(a, Tensor) else (b, a, -1)
    by_sign = op != "Equal" and isinstance(zero, np.ndarray) and not zero.any()
    if by_sign and isinstance(mask, Undecided) and x.shape == mask.low.shape:
        return replace(mask, side=Side(x.slots, direction if "Greater" in op else -direction))
    return mask


@operator("Sign")
def _sign(call: Call, x: Tensor) -> Any:
    low, high = _ends(x)
    signs = np.sign([low, high]).astype(call.walker.dtype)
    return _record(call, signs[0], signs[1], call.node.label)


@operator("IsNaN", "IsInf")
def _not_finite(call: Call, x: Tensor) -> Any:
    low, high = _ends(x)
    return _record(call, np.zeros(x.shape, bool), ~np.isfinite(low + high), call.node.label)


def _continuous(op: str, mask: Undecided, values: Sequence[Any]) -> Tensor | None:
    """The result of choosing by the sign of a value, where that has no jump."""
    if mask.side is not None and op == "Mul":
        return mask.side.times(values[values[0] is mask])
    if mask.side is not None and op == "Where" and values[0] is mask:
        yes, no = mask.side.times(values[1]), mask.side.other().times(values[2])
        if yes is not None and no is not None:
            return yes + no
    return None


def propagate(call: Call, values: Sequence[Any]) -> Sequence[Any]:
    """The outputs of a node that has an undecided input."""
    op = call.node.op
    open_at = [k for k, value in enumerate(values) if isinstance(value, Undecided)]
    first = values[open_at[0]]
    if op in COMPARISONS:
        return [compare(call, op, *values)]
    if op == "Not":
        return [Undecided(~first.high, ~first.low, first.source, first.side and first.side.other())]
    if (continuous := _continuous(op, first, values)) is not None:
        return [continuous]
    if op in ("Shape", "Size"):
        return [OPERATORS[op].handler(call, first.low)]
    small = all(values[k].low.min() >= 0 and values[k].high.max() < 128 for k in open_at)
    if (
        any(k not in MONOTONE.get(op, ()) for k in open_at)
        or any(isinstance(value, Tensor) for value in values)
        # A cast is monotone unless it wraps around, or makes a negative number true.
        or (op == "Cast" and not small)
    ):
        decided(first)
    lows, highs = (call.reference(*ends) for ends in zip(*map(_ends, values), strict=True))
    if op == "Cast" and first.side:
        return [replace(first, low=lows[0], high=highs[0])]
    return [_between(low, high, first.source) for low, high in zip(lows, highs, strict=True)]
