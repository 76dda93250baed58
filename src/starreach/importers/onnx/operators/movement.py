"""The handlers of operators that move data. They make numpy's call on slots, and add no node."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from starreach.base.arrays import Array, Ints
from starreach.base.errors import MismatchError, UnsupportedError
from starreach.importers.onnx.operators.elementwise import is_mask, masked
from starreach.importers.onnx.operators.logic import compare, negated
from starreach.importers.onnx.protos import SELECTING
from starreach.importers.onnx.registry import ANY, Call, axes_of, operator
from starreach.ir.tensor import SHORT_SUM, Operand, Tensor
from starreach.model.shapes import check_size, zero_filled

JOINS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": Tensor.__add__,
    "mul": Tensor.__mul__,
    "max": Tensor.maximum,
    "min": lambda a, b: -(-a).maximum(-b),
}


@operator("Reshape", "Flatten", "Transpose", *set(SELECTING) - {"Slice"})
def _move(call: Call, x: Tensor, *options: Array | None) -> Tensor:
    return x.move(lambda slots: call.reference(slots, *options)[0])


@operator("Slice", folds=True)
def _slice(call: Call, x: Tensor | Array, *options: Array | None) -> Tensor | Array:
    given = [*(options or map(call.get, ("starts", "ends", "axes"))), None, None]
    lists: list[list[int]] = [[] if v is None else np.ravel(v).tolist() for v in given[:4]]
    starts, ends, axes, steps = lists
    index: Any = [slice(None)] * x.ndim
    for k, axis in enumerate(axes or range(len(starts))):
        start, end, step = starts[k], ends[k], steps[k] if steps else 1
        if step < 0 and end in (2**31 - 1, 2**63 - 1):
            raise MismatchError(
                "steps backward to the largest integer, which gives nothing by the ONNX standard "
                "and everything in onnxruntime; end at the smallest integer instead"
            )
        # Python gives nothing from before the first element, where ONNX starts at it.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    whole: Any = (*index, ...)
    return x[whole]


@operator("Squeeze", "Unsqueeze", folds=True)
def _unit_axes(call: Call, x: Tensor | Array, axes: Array | None = None) -> Tensor | Array:
    function: Any = np.squeeze if call.node.op == "Squeeze" else np.expand_dims
    change = partial(function, axis=axes_of(call, axes))
    return x.move(change) if isinstance(x, Tensor) else np.asarray(change(x))


@operator("Split")
def _split(call: Call, x: Tensor, *options: Array | None) -> tuple[Tensor, ...]:
    return tuple(Tensor(x.builder, slots) for slots in call.reference(x.slots, *options))


@operator("Concat", variable=ANY)
def _concat(call: Call, *parts: Operand) -> Tensor:
    return call.builder.concatenate(parts, call.get("axis"))


@operator("Where", variable=(1, 2))
def _where(call: Call, mask: Array, yes: Operand, no: Operand) -> Tensor:
    # A fill value that is never chosen may be infinite, as in masked attention.
    yes, no = (
        x if isinstance(x, Tensor) else np.where(chosen, x, 0)
        for x, chosen in ((yes, mask), (no, ~mask))
    )
    for fill, chosen, x in ((yes, mask, no), (no, ~mask, yes)):
        if isinstance(fill, Tensor) or not isinstance(x, Tensor):
            continue
        if is_mask(call, fill) and (np.isneginf(fill) == chosen).all():
            return masked(x, fill)
    return call.builder.move(lambda a, b: np.where(mask, a, b), yes, no)


@operator("ScatterND", "ScatterElements", variable=(0, 2))
def _scatter(call: Call, data: Operand, indices: Array, updates: Operand) -> Tensor:
    reduction, builder = call.get("reduction", "none"), call.builder
    if reduction == "none":
        return builder.move(lambda a, b: call.reference(a, indices, b)[0], data, updates)
    if reduction not in JOINS:
        raise UnsupportedError(f"reduction={reduction!r} is not supported")
    slots, new = builder.tensor(data).slots.copy(), builder.tensor(updates).slots
    places = np.arange(slots.size).reshape(slots.shape)
    if call.node.op == "ScatterND":
        targets = places[tuple(np.moveaxis(indices, -1, 0))]
    else:
        index = list(np.indices(indices.shape))
        index[call.get("axis", 0)] = indices
        targets = places[tuple(index)]
    targets, new, rounds = targets.ravel(), new.reshape(targets.shape).ravel(), 0
    # Each round takes the first update that is left for each place.
    while targets.size:
        at, first = np.unique(targets, return_index=True)
        old = Tensor(builder, slots.take(at))
        slots.put(at, JOINS[reduction](old, Tensor(builder, new[first])).slots)
        targets, new, rounds = np.delete(targets, first), np.delete(new, first), rounds + 1
    if rounds > SHORT_SUM:
        builder.not_float32 = f"{builder.source}: float32 proofs do not cover so many updates"
    return Tensor(builder, slots)


@operator("Trilu")
def _triangle(call: Call, x: Tensor, *options: Array | None) -> Tensor:
    return zero_filled(x, call.reference(x.slots + 1, *options)[0] - 1)


@operator("Pad", folds=True)
def _pad(
    call: Call, x: Any, pads: Array | None = None, value: Any = None, axes: Array | None = None
) -> Any:
    listed = np.reshape(call.get("pads") if pads is None else pads, (2, -1)).T
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[list(axes_of(call, axes) or range(x.ndim))] = listed
    check_size(np.add(x.shape, widths.sum(axis=1)).tolist())
    # A negative width crops.
    cuts = np.maximum(-widths, 0)
    if (cuts.sum(axis=1) > x.shape).any():
        raise MismatchError("crops more than an axis holds, which runtimes treat differently")
    x = x[tuple(slice(a, n - b) for (a, b), n in zip(cuts, x.shape, strict=True))]
    mode = call.get("mode", "constant")
    fill = call.get("value", 0.0) if value is None or not value.size else value.reshape(())

    def pad(array: Ints, filler: Any = None) -> Array:
        options = {"constant_values": filler} if mode == "constant" else {}
        return np.asarray(np.pad(array, widths + cuts, mode, **options))

    if not isinstance(x, Tensor):
        return pad(x, fill)
    return call.builder.move(pad, x, *([fill] if mode == "constant" else []))


@operator("Shape", always=True)
def _shape(call: Call, x: Tensor | Array) -> Ints:
    return np.array(x.shape[call.get("start", 0) : call.get("end")], np.int64)


@operator("Size", always=True)
def _size(call: Call, x: Tensor | Array) -> Ints:
    return np.array(np.prod(x.shape), np.int64)


@operator("Constant", always=True)
def _constant(call: Call) -> Array:
    value = call.get("value", call.get("sparse_value"))
    return np.asarray(call.walker.fold(call, ())[0] if value is None else value)


@operator("Cast")
def _cast(call: Call, x: Tensor) -> Any:
    if call.get("to") == onnx.TensorProto.BOOL:
        return negated(compare(call, "Equal", x, np.zeros((), call.walker.dtype)))
    return _converted(call, x, onnx.helper.tensor_dtype_to_np_dtype(call.get("to")))


@operator("CastLike", variable=(0, 1))
def _cast_like(call: Call, x: Tensor | Array, like: Tensor | Array) -> Tensor | Array:
    dtype = np.dtype(call.walker.dtype) if isinstance(like, Tensor) else like.dtype
    return _converted(call, x, dtype) if isinstance(x, Tensor) else x.astype(dtype)


def _converted(call: Call, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    own = np.dtype(call.walker.dtype)
    if dtype not in (np.float16, np.float32, np.float64) or dtype.itemsize < own.itemsize:
        raise UnsupportedError(
            f"casting from {own} to {dtype} loses precision, which a proof would not cover; export "
            "the model in one floating-point type"
        )
    return x


@operator("Dropout", always=True)
def _dropout(call: Call, x: Any, ratio: Any = 0.5, training: Any = False) -> tuple[Any, ...]:
    if training and (ratio is None or ratio > 0):
        raise UnsupportedError("is in training mode; call model.eval() before exporting")
    return x, np.ones(x.shape, bool)
