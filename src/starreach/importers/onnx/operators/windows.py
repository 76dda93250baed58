"""The handlers of convolution and pooling, which put channels last for `layers/windows.py`."""

from dataclasses import replace
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import MismatchError
from starreach.importers.onnx.operators.elementwise import shifted
from starreach.importers.onnx.registry import Call, operator
from starreach.ir.tensor import Tensor
from starreach.layers import windows
from starreach.layers.windows import Window
from starreach.model.shapes import check_size


def _channels_last(x: Tensor) -> Tensor:
    return x.move(lambda slots: np.moveaxis(slots, 1, -1))


def _channels_first(x: Tensor) -> Tensor:
    return x.move(lambda slots: np.moveaxis(slots, -1, 1))


def _halves(total: int, mode: str) -> tuple[int, int]:
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return before, total - before


def _windows(call: Call, x: Tensor, sizes: tuple[int, ...]) -> list[Window]:
    """Read a node's strides, dilations and padding, as a window for each spatial axis of x."""
    rank, mode = len(sizes), call.get("auto_pad", "NOTSET")
    pads = call.get("pads", [0] * 2 * rank) if mode != "VALID" else [0] * 2 * rank
    strides, dilations = (call.get(name, [1] * rank) for name in ("strides", "dilations"))
    found = []
    for k, (size, length) in enumerate(zip(sizes, x.shape[2:], strict=True)):
        ceil = bool(call.get("ceil_mode"))
        window = Window(size, strides[k], dilations[k], pads[k], pads[rank + k], ceil)
        if mode.startswith("SAME"):
            before, after = _halves(window.same_padding(length), mode)
            window = replace(window, before=before, after=after)
        found.append(window)
    return found


@operator("Conv", variable=(0, 1, 2))
def _conv(call: Call, operand: Any, weight: Any, bias: Any = None) -> Tensor:
    x, matrix = call.builder.tensor(operand), call.rearranged(weight, windows.kernel_matrix)
    shape = _windows(call, x, weight.shape[2:])
    y = windows.convolve(_channels_last(x), matrix, shape, call.get("group", 1))
    return _channels_first(shifted(y, bias))


def _transposed_matrix(weight: Array, groups: int) -> Floats:
    kernel = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    kernel = kernel.reshape(-1, *kernel.shape[2:])
    return windows.kernel_matrix(np.flip(kernel, tuple(range(2, kernel.ndim))))


@operator("ConvTranspose", variable=(0, 1, 2))
def _conv_transpose(call: Call, operand: Any, weight: Any, bias: Any = None) -> Tensor:
    """Convolve the flipped kernel with the input, which is first spread out by the stride."""
    x = call.builder.tensor(operand)
    groups, mode = call.get("group", 1), call.get("auto_pad", "NOTSET")
    slots, plain = _channels_last(x).slots, []
    for k, window in enumerate(_windows(call, x, weight.shape[2:])):
        n = x.shape[2 + k]
        full = (n - 1) * window.stride + window.span + call.get("output_padding", [0] * x.ndim)[k]
        before, length = window.before, full - window.before - window.after
        if mode.startswith("SAME") or call.get("output_shape"):
            asked = call.get("output_shape")
            length = asked[k - len(weight.shape[2:])] if asked else n * window.stride
            before = _halves(max(full - length, 0), mode)[0]
        check_size([slots.size // n, length + window.span])
        source, off = np.divmod(np.arange(1 - window.span, length) + before, window.stride)
        real = (off == 0) & (source >= 0) & (source < n)
        spread = np.moveaxis(slots, 1 + k, -1)[..., np.where(real, source, 0)]
        slots = np.moveaxis(np.where(real, spread, -1), -1, 1 + k)
        plain.append(Window(window.size, dilation=window.dilation))
    matrix = call.rearranged(weight, _transposed_matrix, groups)
    y = windows.convolve(Tensor(x.builder, slots), matrix, plain, groups)
    return _channels_first(shifted(y, bias))


@operator("MaxPool", always=True)
def _max_pool(call: Call, operand: Tensor | Array) -> Tensor:
    x = call.builder.tensor(operand)
    shape = _windows(call, x, call.get("kernel_shape"))
    return _channels_first(windows.max_pool(_channels_last(x), shape))


@operator("AveragePool", always=True)
def _average_pool(call: Call, operand: Tensor | Array) -> Tensor:
    x = call.builder.tensor(operand)
    shape, padding = _windows(call, x, call.get("kernel_shape")), call.get("count_include_pad")
    same = call.get("auto_pad", "").startswith("SAME")
    if any(window.dilation > 1 and (same or (padding and window.ceil)) for window in shape):
        raise MismatchError(
            "onnxruntime and the ONNX standard disagree on dilations with SAME padding, or with "
            "ceil_mode and count_include_pad; pad explicitly instead"
        )
    return _channels_first(windows.average_pool(_channels_last(x), shape, count_padding=padding))
