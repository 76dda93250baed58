"""Each float operator of TFLite in ONNX nodes. `writer.py` explains how to add one.

TFLite keeps channels last, and ONNX's convolutions and pools keep them first. The transposes
around those cost nothing, since tracing only moves indices.
"""

from dataclasses import replace

import numpy as np
from onnx import helper

from starreach.base.errors import UnsupportedError
from starreach.importers.tflite.file import indices
from starreach.importers.tflite.writer import CLIPS, Operand, OperatorCall, Writer, translates

__all__ = ["Writer"]

#: Operators that ONNX has too, with the same inputs.
SAME = {
    **{kind: kind.capitalize() for kind in ("ADD", "SUB", "MUL", "DIV", "POW", "ABS", "NEG")},
    **{kind: kind.capitalize() for kind in ("EXP", "LOG", "SQRT", "SIN", "COS", "TANH", "ELU")},
    **{kind: kind.capitalize() for kind in ("RELU", "FLOOR", "CEIL", "ROUND", "SIGN", "EQUAL")},
    **{"LOGISTIC": "Sigmoid", "HARD_SWISH": "HardSwish", "PRELU": "PRelu", "ADD_N": "Sum"},
    **{"MAXIMUM": "Max", "MINIMUM": "Min", "SELECT_V2": "Where", "LOG_SOFTMAX": "LogSoftmax"},
    **{"LESS": "Less", "LESS_EQUAL": "LessOrEqual", "GREATER": "Greater"},
    **{"GREATER_EQUAL": "GreaterOrEqual", "LOGICAL_AND": "And", "LOGICAL_OR": "Or"},
    "LOGICAL_NOT": "Not",
}
REDUCTIONS = {"MEAN": "ReduceMean", "SUM": "ReduceSum"} | {
    f"REDUCE_{name.upper()}": f"Reduce{name}" for name in ("Max", "Min", "Prod")
}
_END = np.iinfo(np.int64).max
#: The constants in LiteRT's kernels for L2_NORMALIZATION, and for an LSTM's layer normalisation.
_LEAST_NORM, _VARIANCE_FLOOR = 1e-6, 1e-8


@translates(*SAME)
def _same(call: OperatorCall) -> str:
    return call(SAME[call.operation.kind], *call.all())


@translates(*CLIPS)
def _clip(call: OperatorCall) -> str:
    return call.writer.activated(call[0], call.operation.kind)


@translates("LEAKY_RELU")
def _leaky_relu(call: OperatorCall) -> str:
    return call("LeakyRelu", call[0], alpha=float(call.option("alpha")))


@translates("GELU")
def _gelu(call: OperatorCall) -> str:
    return call("Gelu", call[0], approximate="tanh" if call.option("approximate") else "none")


@translates("SQUARE", "SQUARED_DIFFERENCE")
def _square(call: OperatorCall) -> str:
    x = call("Sub", call[0], call[1]) if call.has(1) else call[0]
    return call("Mul", x, x)


@translates("RSQRT")
def _reciprocal_root(call: OperatorCall) -> str:
    return call("Reciprocal", call("Sqrt", call[0]))


@translates("NOT_EQUAL")
def _not_equal(call: OperatorCall) -> str:
    return call("Not", call("Equal", call[0], call[1]))


@translates("SELECT")
def _select(call: OperatorCall) -> str:
    """Unlike in SELECT_V2, a condition of one axis chooses along the first."""
    spare = list(range(1, len(call.shape(1)))) if len(call.shape(0)) == 1 else []
    return call("Where", call("Unsqueeze", call[0], spare) if spare else call[0], call[1], call[2])


@translates("SOFTMAX")
def _softmax(call: OperatorCall) -> str:
    beta = float(call.option("beta"))
    return call("Softmax", call[0] if beta == 1 else call("Mul", call[0], beta))


@translates("L2_NORMALIZATION")
def _normalise(call: OperatorCall) -> str:
    return call("Div", call[0], call("Max", call("ReduceL2", call[0], [-1]), _LEAST_NORM))


@translates(*REDUCTIONS)
def _reduce(call: OperatorCall) -> str:
    op, keep = REDUCTIONS[call.operation.kind], int(call.option("keepDims"))
    return call(op, call[0], call.integers(1), keepdims=keep, noop_with_empty_axes=1)


@translates("CUMSUM")
def _cumulative_sum(call: OperatorCall) -> str:
    options = {name: int(call.option(name)) for name in ("exclusive", "reverse")}
    return call("CumSum", call[0], call.array(1).item(), **options)


@translates("CAST")
def _cast(call: OperatorCall) -> str:
    return _as_output_type(call, call[0])


def _as_output_type(call: OperatorCall, x: str) -> str:
    dtype = call.graph.tensors[call.operation.outputs[0]].dtype
    return call("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


@translates("FULLY_CONNECTED")
def _dense(call: OperatorCall) -> str:
    if call.option("weightsFormat"):
        raise UnsupportedError("its weights are shuffled")
    x = call[0] if call.option("keepNumDims") else call("Reshape", call[0], [-1, call.shape(1)[1]])
    y = call("MatMul", x, call.transposed(1, 1, 0))
    return call("Add", y, call[2]) if call.has(2) else y


@translates("BATCH_MATMUL")
def _product(call: OperatorCall) -> str:
    def side(k: int, adjoint: bool) -> str:
        *leading, rows, columns = range(len(call.shape(k)))
        return call.transposed(k, *leading, columns, rows) if adjoint else call[k]

    return call("MatMul", side(0, call.option("adjX")), side(1, call.option("adjY")))


def _pair(call: OperatorCall, name: str) -> list[int]:
    """Read an option for the height and the width, whose name has {} for H or W."""
    return [call.option(name.format(axis), 1) for axis in "HW"]


def _windowed(call: OperatorCall, op: str, *weights: str, **attributes: object) -> str:
    padding = "VALID" if call.option("padding") else "SAME_UPPER"
    x, strides = call.transposed(0, 0, 3, 1, 2), _pair(call, "stride{}")
    y = call(op, x, *weights, auto_pad=padding, strides=strides, **attributes)
    return call("Transpose", y, perm=[0, 2, 3, 1])


@translates("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolve(call: OperatorCall) -> str:
    if call.operation.kind == "CONV_2D":  # Its weights are [out, height, width, in].
        weight, groups = call.transposed(1, 0, 3, 1, 2), call.shape(0)[3] // call.shape(1)[3]
    else:  # Its weights are [1, height, width, out].
        weight, groups = call.transposed(1, 3, 0, 1, 2), call.shape(0)[3]
    bias, dilations = [call[2]] if call.has(2) else [], _pair(call, "dilation{}Factor")
    return _windowed(call, "Conv", weight, *bias, group=groups, dilations=dilations)


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(call: OperatorCall) -> str:
    op = "MaxPool" if call.operation.kind == "MAX_POOL_2D" else "AveragePool"
    return _windowed(
        call, op, kernel_shape=[call.option("filterHeight"), call.option("filterWidth")]
    )


@translates("TRANSPOSE_CONV")
def _convolve_transposed(call: OperatorCall) -> str:
    strides, wanted = np.array(_pair(call, "stride{}")), call.array(0)[1:3].astype(np.int64)
    full = (np.array(call.fixed_shape(2)[1:3]) - 1) * strides + call.shape(1)[1:3]
    cut = np.maximum(full - wanted, 0)
    y = call(
        "ConvTranspose",
        call.transposed(2, 0, 3, 1, 2),
        call.transposed(1, 3, 0, 1, 2),
        *([call[3]] if call.has(3) else []),
        strides=strides.tolist(),
        pads=[*(cut // 2).tolist(), *(cut - cut // 2).tolist()],
        output_padding=(wanted + cut - full).tolist(),
    )
    return call("Transpose", y, perm=[0, 2, 3, 1])


@translates("RESHAPE")
def _reshape(call: OperatorCall) -> str:
    if call.has(1) and len(call.shape(1)) == 1:
        return call("Reshape", call[0], call.integers(1))
    return call("Reshape", call[0], np.array(indices(call.option("newShape", None)), np.int64))


@translates("SQUEEZE")
def _squeeze(call: OperatorCall) -> str:
    axes = indices(call.option("squeezeDims", None))
    return call("Squeeze", call[0], *([axes] if axes else []))


@translates("EXPAND_DIMS", "TILE", "BROADCAST_TO")
def _with_sizes(call: OperatorCall) -> str:
    op = {"EXPAND_DIMS": "Unsqueeze", "TILE": "Tile", "BROADCAST_TO": "Expand"}[call.operation.kind]
    return call(op, call[0], call.integers(1))


@translates("TRANSPOSE")
def _transpose(call: OperatorCall) -> str:
    order = call.array(1)
    return call("Transpose", call[0], perm=(order % len(order)).tolist())


@translates("CONCATENATION")
def _concatenate(call: OperatorCall) -> str:
    return call("Concat", *call.all(), axis=call.option("axis"))


@translates("PACK")
def _stack(call: OperatorCall) -> str:
    axis = call.option("axis")
    return call("Concat", *(call("Unsqueeze", x, [axis]) for x in call.all()), axis=axis)


@translates("UNPACK")
def _unstack(call: OperatorCall) -> list[str]:
    steps = range(len(call.operation.outputs))
    return [call("Gather", call[0], k, axis=call.option("axis")) for k in steps]


@translates("SPLIT")
def _split(call: OperatorCall) -> list[str]:
    count = len(call.operation.outputs)
    return call.several("Split", count, call[1], axis=call.array(0).item(), num_outputs=count)


@translates("SPLIT_V")
def _split_unevenly(call: OperatorCall) -> list[str]:
    sizes, axis = call.array(1).astype(np.int64), call.array(2).item()
    if (sizes < 0).any():
        sizes[sizes < 0] = call.fixed_shape(0)[axis] - sizes[sizes >= 0].sum()
    return call.several("Split", len(sizes), call[0], sizes, axis=axis)


@translates("GATHER")
def _gather(call: OperatorCall) -> str:
    if call.option("batchDims"):
        raise UnsupportedError("batch_dims is not supported")
    return call("Gather", call[0], call[1], axis=call.option("axis"))


@translates("SLICE")
def _slice(call: OperatorCall) -> str:
    begin, size = call.integers(1), call.integers(2)
    end = call("Where", call("Less", size, 0), _END, call("Add", begin, size))
    return call("Slice", call[0], begin, end)


@translates("STRIDED_SLICE")
def _strided_slice(call: OperatorCall) -> str:
    """Follow Python's indexing, which the five masks spell out with a bit for each entry."""
    strides, begin, end = call.array(3).astype(np.int64), call.integers(1), call.integers(2)
    whole_begin, whole_end, ellipsis, new, shrink = (
        (call.option(f"{name}Mask") >> np.arange(len(strides))) & 1 == 1
        for name in ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
    )
    new &= ~ellipsis
    shrink &= ~(ellipsis | new)
    skipped = len(call.shape(0)) - np.count_nonzero(~(ellipsis | new))
    widths = np.where(ellipsis, skipped, 1)
    axes, places = (np.cumsum(w) - w for w in (widths * ~new, widths * ~shrink))
    x, sliced = call[0], np.flatnonzero(~(ellipsis | new | shrink))
    if len(sliced):
        end = call("Add", begin, end) if call.option("offset") else end
        starts = call("Where", whole_begin, np.where(strides > 0, 0, -1), begin)
        ends = call("Where", whole_end, np.where(strides > 0, _END, -_END), end)
        limits = (call("Gather", each, sliced) for each in (starts, ends))
        x = call("Slice", x, *limits, axes[sliced], strides[sliced])
    for k in np.flatnonzero(shrink)[::-1].tolist():
        at = 0 if whole_begin[k] else call("Gather", begin, k)
        x = call("Gather", x, at, axis=int(axes[k]))
    return call("Unsqueeze", x, places[new]) if new.any() else call("Identity", x)


@translates("REVERSE_V2")
def _reverse(call: OperatorCall) -> str:
    axes = call.array(1).astype(np.int64).ravel()
    return call("Slice", call[0], [-1] * len(axes), [-_END] * len(axes), axes, [-1] * len(axes))


@translates("PAD", "PADV2", "MIRROR_PAD")
def _pad(call: OperatorCall) -> str:
    if call.option("mode"):
        raise UnsupportedError("symmetric padding is not supported")
    mode = "reflect" if call.operation.kind == "MIRROR_PAD" else "constant"
    widths = call.array(1).astype(np.int64).T.ravel()
    return call("Pad", call[0], widths, *([call[2]] if call.has(2) else []), mode=mode)


@translates("SPACE_TO_BATCH_ND")
def _space_to_batch(call: OperatorCall) -> str:
    """With BATCH_TO_SPACE_ND, this is how TensorFlow writes a dilated convolution."""
    blocks, pads = call.array(1).astype(np.int64), np.pad(call.array(2), ((1, 1), (0, 0)))
    batch, *lengths, channels = call.fixed_shape(0) + pads.sum(axis=1)
    counts, n = np.array(lengths) // blocks, len(blocks)
    x = call("Pad", call[0], pads.astype(np.int64).T.ravel())
    x = call("Reshape", x, [batch, *np.c_[counts, blocks].ravel(), channels])
    order = [*range(2, 2 * n + 1, 2), 0, *range(1, 2 * n + 2, 2)]
    return call("Reshape", call("Transpose", x, perm=order), [-1, *counts, channels])


@translates("BATCH_TO_SPACE_ND")
def _batch_to_space(call: OperatorCall) -> str:
    blocks, crops = call.array(1).astype(np.int64), call.array(2).astype(np.int64)
    (_, *counts, channels), n = call.fixed_shape(0), len(blocks)
    x = call("Reshape", call[0], [*blocks, -1, *counts, channels])
    order = [n, *(axis for k in range(n) for axis in (n + 1 + k, k)), 2 * n + 1]
    lengths = blocks * counts
    x = call("Reshape", call("Transpose", x, perm=order), [-1, *lengths, channels])
    return call("Slice", x, crops[:, 0], lengths - crops[:, 1], np.arange(1, n + 1))


@translates("RESIZE_NEAREST_NEIGHBOR")
def _repeat(call: OperatorCall) -> str:
    x = call[0]
    for axis, (old, new) in enumerate(zip(call.fixed_shape(0)[1:3], call.array(1), strict=True), 1):
        if new % old or call.option("alignCorners") or new > old * 2**10:
            raise UnsupportedError("only upsampling by a whole factor is supported")
        x = call("Gather", x, np.arange(new) // (new // old), axis=axis)
    return x


@translates("SHAPE")
def _shape(call: OperatorCall) -> str:
    return _as_output_type(call, call("Shape", call[0]))


@translates("FILL")
def _fill(call: OperatorCall) -> str:
    return call("Expand", call[1], call.integers(0))


@translates("ZEROS_LIKE")
def _zeros_like(call: OperatorCall) -> str:
    return _as_output_type(call, call("ConstantOfShape", call("Shape", call[0])))


@translates("WHILE")
def _while(call: OperatorCall) -> list[str]:
    """Write a Loop, with the condition both before it and at the end of its body."""

    def called(writer: Writer, which: str, names: list[str]) -> list[str]:
        graph = writer.file.subgraph(call.option(f"{which}SubgraphIndex"))
        values = writer.write(graph, dict(zip(graph.inputs, names, strict=True)), call.depth + 1)
        return [values[k] for k in graph.outputs]

    inner, first = call.writer.inner(), call.all()
    trip, going, *carried = (inner.fresh("carried") for _ in range(len(first) + 2))
    results = called(inner, "body", carried)
    body = inner.body([trip, going, *carried], [*called(inner, "cond", results), *results])
    return call.several(
        "Loop", len(first), "", *called(call.writer, "cond", first), *first, body=body
    )


@translates("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(call: OperatorCall) -> str:
    """Write a Scan, since ONNX's LSTM can neither clip its cell state nor project its output.

    The inputs are the sequence; four weights for it and four for h, in the order input, forget,
    cell, output; three peepholes; four biases; a projection and its bias; the variables h and c;
    and four scales for layer normalisation. Without the input gate's, that gate is 1 − forget.
    """
    if call.option("diagonalRecurrentTensors"):
        raise UnsupportedError("diagonal recurrent weights are not supported")
    step = replace(call, writer=call.writer.inner())
    h, c, x = (step.writer.fresh(name) for name in "hcx")
    gates, normalised = range(0 if call.has(1) else 1, 4), call.has(21)

    def joined(first: int) -> Operand:
        return np.concatenate([call.array(first + k) for k in gates]).T

    total = step("Add", step("MatMul", x, joined(1)), step("MatMul", h, joined(5)))
    total = total if normalised else step("Add", total, joined(12))
    parts = step.several("Split", len(gates), total, axis=-1, num_outputs=len(gates))

    def gate(k: int, cell: str) -> str:
        z, peephole = parts[k - 4], {0: 9, 1: 10, 3: 11}.get(k)
        if peephole and call.has(peephole):
            z = step("Add", z, step("Mul", cell, call[peephole]))
        if normalised:
            z = step("LayerNormalization", z, call[20 + k], call[12 + k], epsilon=_VARIANCE_FLOOR)
        return step.writer.activated(z, call.activation) if k == 2 else step("Sigmoid", z)

    def clipped(value: str, limit: float) -> str:
        return step("Clip", value, -limit, limit) if limit > 0 else value

    forget = gate(1, c)
    write = gate(0, c) if call.has(1) else step("Sub", 1.0, forget)
    new_c = step("Add", step("Mul", forget, c), step("Mul", write, gate(2, c)))
    new_c = clipped(new_c, float(call.option("cellClip")))
    new_h = step("Mul", gate(3, new_c), step.writer.activated(new_c, call.activation))
    if call.has(16):
        new_h = step("MatMul", new_h, call.transposed(16, 1, 0))
        new_h = step("Add", new_h, call[17]) if call.has(17) else new_h
        new_h = clipped(new_h, float(call.option("projClip")))
    time, body = (
        [int(not call.option("timeMajor"))],
        step.writer.body([h, c, x], [new_h, new_c, new_h]),
    )
    axes = {"num_scan_inputs": 1, "scan_input_axes": time, "scan_output_axes": time}
    *last, every = call.several("Scan", 3, call[18], call[19], call[0], body=body, **axes)
    call.values.update(zip(call.operation.inputs[18:20], last, strict=True))
    return call("Identity", every)
