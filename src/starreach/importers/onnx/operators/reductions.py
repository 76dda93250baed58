"""The handlers of reductions, of softmax and of normalisation layers."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import UnsupportedError
from starreach.importers.onnx.operators.elementwise import scaled, shifted
from starreach.importers.onnx.registry import Call, axes_of, operator
from starreach.ir.tensor import SHORT_SUM, Tensor
from starreach.layers.activations import leaky_relu
from starreach.layers.norms import standardised, unit_power
from starreach.model.tracer import deployed_in
from starreach.relaxations.functions import Fn

EPSILON = float(np.float32(1e-5))


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Compute log Σ exp(x). Runtimes take the maximum out first, so it rounds as a softmax does."""
    total = x.apply(Fn.EXP).sum(axes, True)
    return total.apply(Fn.LOG, x.slots.size // total.slots.size + 4)


#: Each takes a tensor and its axes, and keeps those axes.
REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceMean": lambda x, axes: x.mean(axes, True),
    "ReduceMax": lambda x, axes: x.max(axes, True),
    "ReduceMin": lambda x, axes: -(-x).max(axes, True),
    "ReduceProd": lambda x, axes: x.prod(axes, True),
    "ReduceSumSquare": lambda x, axes: x.apply(Fn.SQUARE).sum(axes, True),
    "ReduceL1": lambda x, axes: leaky_relu(x, -1).sum(axes, True),
    "ReduceL2": lambda x, axes: x.apply(Fn.SQUARE).sum(axes, True).apply(Fn.SQRT),
    "ReduceLogSum": lambda x, axes: x.sum(axes, True).apply(Fn.LOG),
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(*REDUCTIONS)
def _reduce(call: Call, x: Tensor, axes: Array | None = None) -> Tensor:
    chosen = axes_of(call, axes) or (() if call.get("noop_with_empty_axes") else range(x.ndim))
    result = REDUCTIONS[call.node.op](x, chosen)
    return result if call.get("keepdims", 1) else result.move(lambda s: s.squeeze(tuple(chosen)))


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call, x: Tensor) -> Tensor:
    return (x.max if call.node.op == "GlobalMaxPool" else x.mean)(range(2, x.ndim), True)


@operator("CumSum")
def _cumulative_sum(call: Call, x: Tensor, axis: Array) -> Tensor:
    along, order = axis.item(), -1 if call.get("reverse") else 1
    moved = x.move(lambda slots: np.moveaxis(slots, along, 0))
    if len(moved.slots) > SHORT_SUM:
        moved = x.builder.partial_sum([moved], len(moved.slots))
    sums: list[Any] = list(accumulate(moved[k] for k in range(moved.shape[0])[::order]))
    if call.get("exclusive"):
        sums = [np.zeros(sums[0].shape), *sums[:-1]]
    return x.builder.stack(sums[::order], along)


@operator("Softmax", "LogSoftmax")
def _softmax(call: Call, x: Tensor) -> Tensor:
    # Before opset 13, all the axes from `axis` on were taken as one.
    old = call.node.opset < 13
    axis = call.get("axis", 1 if old else -1)
    rows, axis = (x.reshape(*x.shape[:axis], -1), -1) if old else (x, axis)
    with deployed_in(x.builder, None):  # A score that is a huge constant has no weight to lose.
        return rows.softmax(axis, log=call.node.op == "LogSoftmax").reshape(*x.shape)


def _per_channel(values: Any, x: Tensor, repeats: int = 1) -> Any:
    def spread(array: Array) -> Array:
        return array.repeat(repeats).reshape(-1, *[1] * (x.ndim - 2))

    return values.move(spread) if isinstance(values, Tensor) else spread(values.astype(np.float64))


@operator("BatchNormalization", variable=(0, 1, 2))
def _batch_norm(call: Call, operand: Any, *parameters: Any) -> Tensor:
    x = call.builder.tensor(operand)
    if call.get("training_mode") or any(call.node.outputs[1:]):
        raise UnsupportedError("is in training mode; call model.eval() before exporting")
    # With spatial=0, of opsets before 9, each position has its own statistics.
    scale, bias, mean, variance = (
        _per_channel(values, x)
        if values.ndim == 1
        else _per_channel(values, x).reshape(*values.shape)
        for values in parameters
    )
    return standardised(x, scale, bias, mean, variance, call.get("epsilon", EPSILON))


@operator("LayerNormalization", "RMSNormalization", variable=(0, 1, 2))
def _layer_norm(call: Call, x: Any, scale: Any, bias: Any = None) -> Tensor:
    x = call.builder.tensor(x)
    axes = range(call.get("axis", -1) % x.ndim, x.ndim)
    centred = x if call.node.op == "RMSNormalization" else x - x.mean(axes, True)
    return shifted(scaled(unit_power(centred, axes, call.get("epsilon", EPSILON)), scale), bias)


@operator("InstanceNormalization", "GroupNormalization", variable=(0, 1, 2))
def _group_norm(call: Call, operand: Any, scale: Any, bias: Any) -> Tensor:
    x = call.builder.tensor(operand)
    batch, channels = x.shape[:2]
    groups = x.reshape(batch, call.get("num_groups", channels), -1)
    normal = unit_power(groups - groups.mean(2, True), [2], call.get("epsilon", EPSILON))
    # Opset 18 has one scale for each group, and later ones have one for each channel.
    scale, bias = (_per_channel(v, x, channels // v.shape[0]) for v in (scale, bias))
    return shifted(scaled(normal.reshape(*x.shape), scale), bias)


@operator("LpNormalization")
def _lp_norm(call: Call, x: Tensor) -> Tensor:
    norm = REDUCTIONS["ReduceL1" if call.get("p", 2) == 1 else "ReduceL2"]
    # The floor gives 0 for a vector of zeros, as the operator does.
    return x / norm(x, [call.get("axis", -1)]).maximum(np.finfo(float).tiny)
