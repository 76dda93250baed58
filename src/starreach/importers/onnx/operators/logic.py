"""Comparisons of input-dependent values, decided from their bounds in three-valued logic.

A comparison with one outcome for the whole box is a constant. Any other gives an `Undecided` mask,
which `propagate` takes through the operators that follow.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Bools
from starreach.base.errors import UnsupportedError
from starreach.importers.onnx.operators.elementwise import extreme
from starreach.importers.onnx.operators.masks import (
    Side,
    Undecided,
    between,
    choose,
    computed,
    decided,
    ends,
)
from starreach.importers.onnx.registry import ANY, OPERATORS, Call, operator
from starreach.ir.tensor import Tensor
from starreach.layers.activations import clip
from starreach.model.tracer import Tracer
from starreach.relaxations.functions import Fn

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
TESTS = ("IsNaN", "IsInf", "Sign")
#: Operators that never decrease as these inputs grow. A product or a cast needs counts from 0.
MONOTONE = {
    **dict.fromkeys(["And", "Or", "Add", "Sum", "Mul", "Max", "Min", "Concat"], ANY),
    **dict.fromkeys(["ReduceSum", "ReduceMax", "ReduceMin", "Cast", "Identity"], range(1)),
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze", "Transpose", "Flatten"], range(1)),
    **dict.fromkeys(["Gather", "Slice", "Split", "Expand", "Tile"], range(1)),
}
#: Every type holds the whole numbers up to this, so a mask's arithmetic is exact.
LARGEST_COUNT = 127
#: A computed value within this many machine epsilons of a threshold may fall on either side.
DOUBT = 8


def _tracer(x: Tensor) -> Tracer:
    if not isinstance(x.builder, Tracer):
        raise UnsupportedError("compares values that depend on the input; use model.graph")
    return x.builder


def _bounds(value: Any) -> Iterator[tuple[Any, Any]]:
    return _tracer(value).bounds(value) if isinstance(value, Tensor) else iter([ends(value)])


def _narrowing(a: Any, b: Any) -> Iterator[tuple[tuple[Any, Any], tuple[Any, Any]]]:
    """Yield ranges of a and b, or of two values with the same difference, the cheapest first."""
    if not isinstance(b, Tensor):
        yield from ((each, ends(b)) for each in _bounds(a))
    elif not isinstance(a, Tensor):
        yield from ((ends(a), each) for each in _bounds(b))
    else:
        yield next(_bounds(a)), next(_bounds(b))
        yield from ((each, (0.0, 0.0)) for each in _bounds(a - b))


def _outcomes(op: str, a: Any, b: Any) -> tuple[Bools, Bools]:
    """Find where a = b, a ≤ b or a < b surely holds, and where it may."""
    surely, possibly = np.array(False), np.array(True)
    for (al, au), (bl, bu) in _narrowing(a, b):
        # Written so that a NaN bound decides nothing.
        if op == "Equal":
            must, may = (au <= bl) & (bu <= al), ~((au < bl) | (bu < al))
        elif op.endswith("OrEqual"):
            must, may = au <= bl, ~(al > bu)
        else:
            must, may = au < bl, ~(al >= bu)
        surely, possibly = surely | must, possibly & may
        if (surely == possibly).all():
            break
    return surely, possibly


def _above(call: Call, a: Any, b: Any) -> Tensor:
    """Build the tensor that is 1 where a > b, and 0 elsewhere."""
    x, threshold = (a, b) if isinstance(a, Tensor) else (b, a)
    rounded = isinstance(x, Tensor) and not _tracer(x).is_input(x)
    size = np.abs(threshold).max() if rounded and isinstance(threshold, np.ndarray) else 0.0
    a, b = (
        v if isinstance(v, Tensor) else np.asarray(v, np.float64) for v in map(computed, (a, b))
    )
    gap: Tensor = a - b
    return gap.apply(Fn.STEP, DOUBT * float(np.finfo(call.walker.dtype).eps) * float(size))


def compare(call: Call, op: str, a: Any, b: Any) -> Any:
    """Compare two values, and return a constant mask or an open one."""
    earlier = [x.source for x in (a, b) if isinstance(x, Undecided)]
    a, b = (b, a) if op.startswith("Greater") else (a, b)

    def compute() -> Tensor:
        if op == "Equal":
            return 1.0 - (_above(call, a, b) + _above(call, b, a))
        return 1.0 - _above(call, a, b) if op.endswith("OrEqual") else _above(call, b, a)

    low, high = _record(call, *_outcomes(op, a, b))
    return between(low, high, earlier[0] if earlier else call.node.label, compute)


def _record(call: Call, low: Array, high: Array) -> tuple[Array, Array]:
    """Note a comparison's outcome, since the graph is valid only where that holds."""
    if isinstance(call.builder, Tracer):
        call.builder.decisions.append(low.tobytes() + high.tobytes())
    if not np.array_equal(low, high):
        call.walker.left_open = call.walker.left_open or call.node.label
    return low, high


@operator(*COMPARISONS, variable=ANY)
def _compare(call: Call, a: Any, b: Any) -> Any:
    op = call.node.op
    mask = compare(call, op, a, b)
    x, zero, direction = (a, b, 1) if isinstance(a, Tensor) else (b, a, -1)
    by_sign = op != "Equal" and isinstance(zero, np.ndarray) and not zero.any()
    if by_sign and isinstance(mask, Undecided) and x.shape == mask.shape:
        return replace(mask, side=Side(x.slots, direction if "Greater" in op else -direction))
    return mask


@operator("Sign")
def _sign(call: Call, x: Tensor) -> Any:
    low, high = np.full(x.shape, -1.0), np.full(x.shape, 1.0)
    for lower, upper in _bounds(x):
        low, high = np.fmax(low, np.sign(lower)), np.fmin(high, np.sign(upper))
        if (low == high).all():
            break
    # Adding 0 turns −0 into 0, so that equal decisions have equal bytes.
    low, high = _record(call, *(np.asarray(end + 0.0, call.walker.dtype) for end in (low, high)))
    return between(low, high, call.node.label, lambda: x.apply(Fn.STEP) - (-x).apply(Fn.STEP))


def _guards_softmax(call: Call, x: Tensor) -> bool:
    """Recognise where(isnan(p), ..., p), with which PyTorch ends a softmax.

    The test can be dropped, because nothing is proved where p can be NaN.
    """
    node = call.node
    return bool(x.head and x.head.name == "softmax") and all(
        reader and reader.op == "Where" and reader.inputs[::2] == [*node.outputs, *node.inputs]
        for reader in node.readers
    )


@operator("IsNaN", "IsInf")
def _not_finite(call: Call, x: Tensor) -> Any:
    if _guards_softmax(call, x):
        return np.zeros(x.shape, bool)
    possibly = np.ones(x.shape, bool)
    for lower, upper in _bounds(x):
        possibly = possibly & ~(np.isfinite(lower) & np.isfinite(upper))
        if not possibly.any():
            break
    low, high = _record(call, np.zeros(x.shape, bool), np.asarray(possibly))
    return between(low, high, call.node.label, lambda: None)


def _continuous(op: str, mask: Undecided, values: Sequence[Any]) -> Tensor | None:
    """Return the result of a choice by the sign of a value if it has no jump, or else None."""
    if mask.side is not None and op == "Mul":
        return mask.side.times(values[values[0] is mask])
    if mask.side is not None and op == "Where" and values[0] is mask:
        sides = zip((mask.side, mask.side.other()), values[1:], strict=True)
        parts = [side.times(x) for side, x in sides if not _is_zero(x, mask.shape)]
        if parts and (first := parts[0]) is not None and (last := parts[-1]) is not None:
            return first if len(parts) == 1 else first + last
    return None


def _is_zero(x: Any, shape: tuple[int, ...]) -> bool:
    return (
        isinstance(x, np.ndarray) and not x.any() and np.broadcast_shapes(x.shape, shape) == shape
    )


def propagate(call: Call, values: Sequence[Any]) -> Sequence[Any] | None:
    """Compute the outputs of a node that reads an open mask, or None to leave it to its handler."""
    op, first = call.node.op, next(value for value in values if isinstance(value, Undecided))
    if op in COMPARISONS:
        return [compare(call, op, *values)]
    if op == "Xor":
        return [negated(compare(call, "Equal", *values))]
    if op == "Not":
        return [negated(first)]
    if (continuous := _continuous(op, first, values)) is not None:
        return [continuous]
    if op == "Where" and values[0] is first:
        return [choose(*values)]
    if op in ("Shape", "Size"):
        return [OPERATORS[op].handler(call, first.low)]
    return _counted(call, values, first) if _is_monotone(call, values) else None


def negated(mask: Any) -> Any:
    if not isinstance(mask, Undecided):
        return np.asarray(~mask)
    tensor = None if mask.tensor is None else 1.0 - mask.tensor
    low, high = np.asarray(~mask.high), np.asarray(~mask.low)
    return Undecided(low, high, mask.source, tensor, mask.side and mask.side.other())


def _is_monotone(call: Call, values: Sequence[Any]) -> bool:
    op, data = call.node.op, MONOTONE.get(call.node.op, ())
    for k, value in enumerate(values):
        if isinstance(value, Tensor) or (isinstance(value, Undecided) and k not in data):
            return False
    ranges = [ends(value) for k, value in enumerate(values) if k in data]
    if any(low.dtype.kind == "f" and (low != low.round()).any() for low, _ in ranges):
        return False
    least = min(float(low.min(initial=0)) for low, _ in ranges)
    most = max(float(high.max(initial=0)) for _, high in ranges)
    if op == "Cast":  # It may wrap around, or make a negative number true.
        kind = np.asarray(call.reference(np.zeros(1, ranges[0][0].dtype))[0]).dtype.kind
        return max(most, -least) <= LARGEST_COUNT and (least == 0 or kind in "fi")
    return max(most, -least) < 2**24 and (op != "Mul" or least == 0)


def _counted(call: Call, values: Sequence[Any], first: Undecided) -> list[Any]:
    """Apply a monotone operator to open masks. Its range runs between its values at their ends."""
    op = call.node.op
    lows, highs = (call.reference(*each) for each in zip(*map(ends, values), strict=True))

    @cache
    def tensors() -> tuple[Tensor, ...]:
        operands = [computed(value) for value in values]
        if op == "Cast":
            narrows = lows[0].dtype == bool and first.high.max() > 1
            return (clip(operands[0], high=1) if narrows else operands[0],)
        if op in ("And", "Or", "Max", "Min"):
            operands = [v if isinstance(v, Tensor) else v.astype(np.float64) for v in operands]
            results = extreme(operands, largest=op in ("Or", "Max"))
        else:
            results = OPERATORS[op].handler(call, *operands)
        return results if isinstance(results, tuple) else (results,)

    results = [
        between(low, high, first.source, partial(lambda k: tensors()[k], k))
        for k, (low, high) in enumerate(zip(lows, highs, strict=True))
    ]
    return [replace(results[0], side=first.side)] if op == "Cast" and first.side else results


def as_operand(value: Any) -> Any:
    """Pass an open mask on to a handler. Only floats can go, as integers divide differently."""
    if isinstance(value, Undecided) and value.low.dtype.kind == "f":
        return computed(value)
    return decided(value)
