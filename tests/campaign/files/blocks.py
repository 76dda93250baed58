"""Pieces of a network. Each maps x, of shape [batch, time, feature], to another such value.

Attributes are drawn freely, and onnxruntime rejects the draws that are invalid.
"""

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from tests.campaign.files.sketch import value

#: Each activation's first opset, and the ranges of its attributes.
ACTIVATIONS = {
    **{name: (1, {}) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "Abs", "Neg")},
    "Erf": (9, {}),
    "HardSwish": (14, {}),
    "Mish": (18, {}),
    "LeakyRelu": (1, {"alpha": (-1, 2)}),
    "Elu": (1, {"alpha": (-1, 2)}),
    "Celu": (12, {"alpha": (-2, 2)}),
    "Selu": (1, {"alpha": (-1, 2), "gamma": (-1, 2)}),
    "HardSigmoid": (1, {"alpha": (-1, 1), "beta": (0, 1)}),
    "Clip": (1, {"min": (-1, 0.3), "max": (-0.3, 1)}),
}
JUMPING = {
    **{name: (1, {}) for name in ("Sign", "Floor", "Ceil", "Sin", "Cos")},
    **{name: (9, {}) for name in ("Atan", "Asinh")},
    "Round": (11, {}),
    "ThresholdedRelu": (10, {"alpha": (-1, 1)}),
    "Shrink": (9, {"bias": (-1, 1), "lambd": (0, 1)}),
}
#: Functions that are defined, and moderate, between −1 and 1.
NEAR_0 = ["Tan", "Asin", "Acos", "Atanh", "Sinh", "Cosh"]
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "SumSquare", "L1", "L2", "LogSumExp", "LogSum", "Prod"]
#: The share of blocks that are inside a local function.
FUNCTIONS = 0.2
WINDOWS = {"Conv": 2, "ConvTranspose": 1, "MaxPool": 2, "AveragePool": 1}
COMPARISONS = {"Less": 9, "Greater": 9, "LessOrEqual": 12, "GreaterOrEqual": 12}


def axis_of(s, rank=3):
    """Seldom the batch's, and counted from either end."""
    axis = 0 if s.chance(0.04) else s.count(1, rank - 1)
    return axis - rank * (s.opset >= 11 and s.chance(0.4))


def swapped(s, x):
    return s.op("Transpose", x, perm=[0, 2, 1])


def positive(s, x):
    if s.chance(0.5):
        return s.op("Add", s.op("Mul", x, x), s.between(0.3, 2))
    return s.op("Add", s.op(s.pick(["Abs", "Softplus", "Sigmoid"]), x), s.between(0.3, 2))


def dense(s, x, shape, width=None):
    """Keeps the shape, unless given a width."""
    weight = s.normal(shape[-1], width or shape[-1]) / np.sqrt(shape[-1])
    if s.opset >= 12 and s.chance(0.3):
        equation = s.pick(["btf,fo->bto", "...f,fo->...o", "a b c , c d -> a b d", "abc,cd"])
        return s.op("Einsum", x, weight, equation=equation)
    return s.op("Add", s.op("MatMul", x, weight), s.normal(weight.shape[1]) / 2)


def activation(s, x, shape, table=None):
    table = table or ACTIVATIONS
    name = s.pick([name for name, (since, _) in table.items() if since <= s.opset])
    ranges = table[name][1].items()
    return s.op(name, x, **{key: s.between(*ends) for key, ends in ranges if s.chance(0.8)})


def curve(s, x, shape):
    ways = [
        lambda: activation(s, x, shape, JUMPING),
        lambda: s.op("PRelu", x, s.normal(*s.pick([(1,), shape[2:], (shape[1], 1)]))),
        lambda: s.op(s.pick(["Log", "Sqrt", "Reciprocal"]), positive(s, x)),
        lambda: s.op("Exp", s.op("Tanh", x)),
        lambda: s.since(9) or s.op(s.pick(NEAR_0), s.op("Mul", s.op("Tanh", x), 0.875)),
        lambda: s.since(9) or s.op("Acosh", s.op("Add", positive(s, x), s.between(1, 2))),
        lambda: s.since(10) or s.op("Mod", x, s.between(0.5, 3), fmod=1),
        lambda: s.op("Pow", positive(s, x), s.op("Tanh", x)),
        lambda: s.op("Pow", s.op("Tanh", x), float(s.count(0, 5))),
        lambda: s.op("Pow", positive(s, x), s.pick([-2.0, -0.5, 0.3, 0.5, 1.5])),
        lambda: s.op("Pow", s.between(0.5, 3), s.op("Tanh", x)),
        lambda: s.since(20) or s.op("Gelu", x, **s.some(approximate="tanh")),
    ]
    return s.pick(ways)()


def arithmetic(s, x, shape):
    sizes = [n if s.chance(0.5) else 1 for n in shape[s.count(1, 3) :]]
    other = s.pick([lambda: s.normal(*sizes), lambda: dense(s, x, shape), lambda: x])()
    kind = s.pick(["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean"])
    if kind == "Div":
        return s.op("Div", *s.pick([(x, positive(s, other)), (other, positive(s, x))]))
    more = [s.normal(shape[2])] * (kind in ("Max", "Min", "Sum", "Mean") and s.chance(0.4))
    return s.op(kind, *[x, other][:: s.pick([1, -1])], *more)


def softmax(s, x, shape):
    return s.op(s.pick(["Softmax", "LogSoftmax"]), x, **s.some(axis=axis_of(s)))


def reduction(s, x, shape):
    kind, axes = s.pick(REDUCTIONS), s.pick([[axis_of(s)], [axis_of(s)], [1, 2]])
    source = positive(s, x) if kind == "LogSum" else s.op("Tanh", x) if kind == "Prod" else x
    options = {"axes": axes, **s.some(keepdims=1)}
    if s.opset >= 18 and s.chance(0.15):
        options = {"noop_with_empty_axes": s.count(0, 1)}
    return s.op(s.pick(["Add", "Mul"]), x, s.op(f"Reduce{kind}", source, **options))


def normalisation(s, x, shape):
    def each(*sizes):
        return s.normal(*sizes), s.normal(*sizes)

    epsilon, n, axis = {"epsilon": s.between(0.05, 1)}, shape[1], s.count(1, 2)
    kind = s.pick(["Batch", "Instance", "Layer", "RMS", "Group", "Lp"])
    s.since({"Layer": 17, "RMS": 23, "Group": 21}.get(kind, 1))
    if kind == "Lp":
        x, inputs, options = positive(s, x), [], s.some(axis=axis, p=s.count(1, 2))
    elif kind in ("Layer", "RMS"):
        inputs = each(*shape[axis:])[: 1 + (kind == "Layer" and s.chance(0.7))]
        options = {"axis": axis - s.pick([0, 3]), **epsilon}
    elif kind == "Batch":
        inputs, options = [*each(n), s.normal(n), s.rng.uniform(0.2, 2, n)], s.some(**epsilon)
    else:
        groups = {"num_groups": s.pick([k for k in (1, 2, 3) if n % k == 0])}
        inputs, options = each(n), epsilon | (groups if kind == "Group" else {})
    return s.op(f"{kind}Normalization", x, *inputs, **options)


def comparison(s, x, shape):
    kind = s.pick([name for name, since in COMPARISONS.items() if since <= s.opset])
    other = s.pick([lambda: 0.0, lambda: s.normal(shape[2]), lambda: dense(s, x, shape)])()
    mask = s.op(kind, *[x, other][:: s.pick([1, -1])])
    if s.chance(0.2):
        mask = s.op("Not", mask)
    if s.chance(0.3):
        mask = s.op(s.pick(["And", "Or", "Xor"]), mask, s.op("Less", x, s.between(-1, 1)))
    if s.chance(0.4):
        return s.op(s.pick(["Mul", "Add"]), x, s.op("Cast", mask, to=TensorProto.FLOAT))
    other = s.pick([lambda: 0.0, lambda: s.op("Mul", x, 0.1), lambda: s.op("Tanh", x)])()
    return s.op("Where", mask, *[x, other][:: s.pick([1, -1])])


def shuffle(s, x, shape):
    """Moves values about within the shape."""
    axis = s.count(1, 2)
    n, rng = shape[axis], s.rng
    indices = rng.integers(-n * (s.opset >= 11), n, shape)

    def scattered():
        part = s.op("Slice", x, starts=[0], ends=[1], axes=[axis])
        options = {"reduction": s.pick(["add", "mul", "max", "min"][: 2 + 2 * (s.opset >= 18)])}
        options = s.some(**options) if s.opset >= 16 else {}
        return s.op("ScatterElements", x, indices.take([0], axis), part, axis=axis, **options)

    ways = [
        lambda: s.op("Gather", x, rng.integers(-n * (s.opset >= 11), n, n), axis=axis),
        lambda: s.op("GatherElements", x, indices, axis=axis),
        scattered,
        lambda: s.op("CumSum", x, axis_of(s), **s.some(exclusive=1, reverse=1)),
        lambda: s.op("Trilu", x, s.pick([None, s.count(-2, 2)]), **s.some(upper=0)),
        lambda: s.op("Reshape", swapped(s, x), s.op("Shape", x)),
        lambda: s.op("Where", rng.random(shape[2]) < 0.5, x, s.op("Neg", x)),
        lambda: s.op("ReverseSequence", x, rng.integers(1, shape[1] + 1, shape[0]), **BATCH_FIRST),
        lambda: s.op("Dropout", s.op("Cast", s.op("Cast", x, to=TensorProto.DOUBLE), to=1)),
    ]
    return s.pick(ways)()


BATCH_FIRST = {"batch_axis": 0, "time_axis": 1}


def attention(s, x, shape):
    if s.chance(0.5):  # each step over all steps
        scores = s.op("MatMul", dense(s, x, shape), swapped(s, x))
        return s.op("MatMul", s.op("Softmax", s.op("Mul", scores, 0.5), axis=2), x)
    scores = s.op("MatMul", x, s.normal(shape[2], 1))
    weights = s.op("Softmax", swapped(s, scores), axis=2)
    return s.op("Add", x, s.op("MatMul", weights, x))


def self_attention(s, x, shape):
    """Written out, with any of the usual masks, or as ONNX's own operator."""
    q, k, v = (s.op("MatMul", x, s.normal(shape[2], shape[2])) for _ in range(3))
    hidden = np.triu(np.ones((shape[1], shape[1]), bool), s.count(1, 2))
    fill = s.pick([-np.inf, -1e9, -30.0])
    if s.opset >= 23 and s.chance(0.7):
        heads = s.pick([1, shape[2]])
        mask = s.pick([None, ~hidden, np.where(hidden, fill, s.normal(*hidden.shape))])
        options = s.some(is_causal=1, scale=s.between(0.1, 1), softcap=s.between(0.5, 3))
        return s.op("Attention", q, k, v, mask, q_num_heads=heads, kv_num_heads=heads, **options)
    scores = s.op("Mul", s.op("MatMul", q, swapped(s, k)), 0.3)
    ways = [
        lambda: scores,
        lambda: s.op("Add", scores, np.where(hidden, fill, 0.0)),
        lambda: s.op("Where", hidden, fill, scores),
    ]
    return s.op("MatMul", s.op("Softmax", s.pick(ways)(), axis=2), v)


def resize(s, x, shape):
    """Changes the length of an axis."""
    axis = s.count(1, 2)
    n, far = shape[axis], np.iinfo(np.int64).max

    def sliced():
        step = s.pick([1, 1, 2, -1, -2]) if s.opset >= 10 else 1
        start, end = s.pick([0, 1, -2, -n - 3]), s.pick([far, n, -1, n + 2])
        start, end = (start, end) if step > 0 else (s.pick([-1, n + 2, n - 2]), s.pick([-far, 0]))
        steps = {"steps": [step]} if s.opset >= 10 else {}
        return s.op("Slice", x, starts=[start], ends=[end], axes=[axis], **steps)

    def padded():
        pads = [0] * 6
        pads[axis], pads[axis + 3] = s.count(-1, 2), s.count(-1, 2)
        mode = s.pick(["constant", "reflect", "edge", "wrap"][: 3 + (s.opset >= 19)])
        return s.op("Pad", x, pads=pads, mode=mode, **s.some(value=s.between(-1, 1)))

    def split():
        sizes = s.pick([{"split": [1, n - 1]}, {"num_outputs": 2} if s.opset >= 18 else {}])
        first, second = s.op("Split", x, axis=axis, outputs=2, **sizes)
        return s.op("Concat", second, x, first, axis=axis) if s.chance(0.5) else second

    def resampled():
        scales = np.ones(3)
        scales[axis] = s.pick([2, 1.5, 3] + [0.5, 0.6, 0.75] * (s.opset >= 10))
        mode = s.pick(["nearest", "nearest", "nearest", "linear"])
        if s.opset < 11:
            return s.op("Resize" if s.opset == 10 else "Upsample", x, scales, mode=mode)
        frames = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
        options = s.some(
            coordinate_transformation_mode=s.pick(frames),
            nearest_mode=s.pick(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        )
        return s.op("Resize", x, np.empty(0), scales, mode=mode, **options)

    def blocked():
        deep = s.op("Unsqueeze", s.op("Tile", swapped(s, x), [1, 4, 1]), axes=[2])
        deep = s.op("Mul", deep, s.normal(4 * shape[2], 1, 1))
        mode = s.some(mode="CRD") if s.opset >= 11 else {}
        wide = s.op("DepthToSpace", deep, blocksize=2, **mode)
        return swapped(s, s.op("Reshape", wide, [0, 0, -1]))

    def listed():
        parts = s.op("SplitToSequence", x, axis=axis, keepdims=0)
        parts = s.op("SequenceInsert", parts, s.op("SequenceAt", parts, -1), s.count(-1, 1))
        return s.op("ConcatFromSequence", parts, axis=axis, new_axis=1)

    def tiled():
        return s.op("Tile", x, [1, 1 + (axis == 1), 1 + (axis == 2)])

    return s.pick([sliced, sliced, padded, padded, split, resampled, blocked, listed, tiled])()


def window(s, x, shape):
    """A convolution or a pool over time, or over time and feature."""
    axes = 1 + s.chance(0.25)
    x, channels = (s.op("Unsqueeze", x, axes=[1]), 1) if axes == 2 else (swapped(s, x), shape[2])
    size = [s.count(1, 3) for _ in range(axes)]
    kind = s.weighted(WINDOWS)
    options = s.some(strides=[s.count(1, 3) for _ in size])
    if s.opset >= {"MaxPool": 10, "AveragePool": 19}.get(kind, 1):
        options |= s.some(dilations=[s.count(1, 3) for _ in size])
    if s.chance(0.5):
        options["auto_pad"] = s.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        options["pads"] = [s.count(0, k - 1) for k in size * 2]
    if "Pool" in kind:
        options |= s.some(ceil_mode=1) if s.opset >= 10 else {}
        options |= s.some(count_include_pad=1) if kind == "AveragePool" else {}
        y = s.op(kind, x, kernel_shape=size, **options)
    else:
        groups, each = s.pick([1, channels]), s.count(1, 2)
        sizes = (groups * each, channels // groups) if kind == "Conv" else (channels, each)
        if kind == "ConvTranspose" and min(options.get("strides", [1])) > 1:
            options |= s.some(output_padding=[1] * axes)
        bias = s.pick([None, s.normal(groups * each)])
        y = s.op(kind, x, s.normal(*sizes, *size) / 2, bias, group=groups, **options)
    if axes == 1:
        return swapped(s, y)
    return s.op("Reshape", s.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])


def recurrent(s, x, shape):
    kind, units = s.pick(["LSTM", "GRU", "RNN"]), s.count(1, 2)
    direction = s.pick(["forward", "forward", "reverse", "bidirectional"])
    ways, rows = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * units

    def maybe(make):
        return make() if s.chance(0.3) else None

    def state():
        return s.normal(ways, shape[0], units)

    inputs = [s.normal(ways, rows, shape[2]), s.normal(ways, rows, units) / 2]
    inputs += [s.pick([None, s.normal(ways, 2 * rows) / 2])]
    inputs += [maybe(lambda: s.rng.integers(1, shape[1] + 1, shape[0], np.int32)), maybe(state)]
    options = {"clip": s.between(0.3, 2)} if s.chance(0.2) else {}
    if kind == "LSTM":
        inputs += [maybe(state), maybe(lambda: s.normal(ways, 3 * units))]
        options |= {"input_forget": 1} if s.chance(0.2) else {}
    if kind == "GRU":
        options |= s.some(linear_before_reset=1)
    if s.chance(0.3):
        names = ["Sigmoid", "Tanh", "Relu", "Softsign", "HardSigmoid", "LeakyRelu", "Elu"]
        names += ["Affine", "ScaledTanh", "Softplus"]
        chosen = [s.pick(names) for _ in range({"LSTM": 3, "GRU": 2, "RNN": 1}[kind] * ways)]
        numbers = {k: [s.between(0.1, 0.9) for _ in chosen] for k in ("alpha", "beta")}
        options["activations"] = chosen
        options |= s.some(**{f"activation_{k}": values for k, values in numbers.items()})
    x = s.op("Transpose", x, perm=[1, 0, 2])
    every, *last = s.op(
        kind, x, *inputs, outputs=2 + (kind == "LSTM"), hidden_size=units, direction=direction,
        **options,
    )  # fmt: skip
    if s.chance(0.3):
        return s.op("Transpose", s.pick(last), perm=[1, 0, 2])
    return s.op("Reshape", s.op("Transpose", every, perm=[2, 0, 1, 3]), [0, 0, -1])


def _kept(s, x, shape):
    """Any block that keeps the shape, as a subgraph's own value."""
    return s.op("Identity", apply(s, x, shape, KEEPING)[0])


def _test(s, x):
    """A scalar that is constant, follows the shape, or follows the values."""
    ways = [
        lambda: s.stored(np.array(s.chance(0.5))),
        lambda: s.op("Equal", s.op("Gather", s.op("Shape", x), 1), s.count(2, 4)),
        lambda: s.op("Less", s.op("ReduceMean", x, keepdims=0), s.between(-0.5, 0.5)),
        lambda: s.op("Less", s.op("ReduceMax", x, keepdims=0), s.between(0.5, 2)),
    ]
    return s.pick(ways)()


def either(s, x, make):
    """An If, with `make(sketch)` on each branch."""
    test, branches = _test(s, x), {}
    for name in ("then_branch", "else_branch"):
        inner = s.inner()
        branches[name] = inner.graph([], [value(make(inner))])
    return s.op("If", test, **branches)


def branch(s, x, shape):
    return either(s, x, lambda inner: _kept(inner, x, shape))


def loop(s, x, shape):
    body, (trip, going, state) = s.inner(), (s.name() for _ in range(3))
    stepped = body.op("Add", _kept(body, state, shape), body.op("Cast", trip, to=TensorProto.FLOAT))
    stepped = body.op("Mul", stepped, 0.5)
    stop = (
        body.op("Less", trip, s.count(0, 2)) if s.chance(0.5) else _test(body, s.pick([x, state]))
    )
    goes = body.op("Identity", s.pick([going, stop, stop]))
    scalars = [value(trip, TensorProto.INT64, []), value(going, TensorProto.BOOL, [])]
    outputs = [value(goes, TensorProto.BOOL), value(stepped), value(body.op("Tanh", stepped))]
    graph = body.graph([*scalars, value(state)], outputs)
    last, every = s.op("Loop", s.count(1, 3), s.pick([None, True]), x, body=graph, outputs=2)
    return last if s.chance(0.6) else s.op("ReduceSum", every, axes=[0], keepdims=0)


def scan(s, x, shape):
    body, state, step = s.inner(), s.name(), s.name()
    mixed = body.op("Add", body.op("MatMul", state, s.normal(shape[2], shape[2]) / 2), step)
    stepped = activation(body, mixed, shape)
    graph = body.graph(
        [value(state), value(step)], [value(stepped), value(body.op("Neg", stepped))]
    )
    options = s.some(scan_input_directions=[1], scan_output_directions=[1])
    options |= {"scan_input_axes": [1], "scan_output_axes": [1], "num_scan_inputs": 1}
    return s.op("Scan", s.op("Gather", x, 0, axis=1), x, body=graph, outputs=2, **options)[1]


def as_function(s, x, make):
    """A call of a new local function, whose body is `make(sketch, argument)`.

    Some attributes in the body refer to the function's. Their values come from the call, from a
    default, or from the call in spite of a default.
    """
    body, argument, given, defaults = s.inner(closed=True), s.name(), [], []
    result = body.op("Identity", make(body, argument))
    for node in body.nodes:
        for attribute in node.attribute:
            if node.op_type == "Constant" or attribute.HasField("g") or s.chance(0.3):
                continue
            moved = AttributeProto()
            moved.CopyFrom(attribute)
            moved.name = s.name()
            (given if s.chance(0.4) else defaults).append(moved)
            if given[-1:] == [moved] and moved.type == AttributeProto.FLOAT:
                defaults.append(helper.make_attribute(moved.name, moved.f + 0.5))
            attribute.CopyFrom(
                AttributeProto(name=attribute.name, type=attribute.type, ref_attr_name=moved.name)
            )
    name, opsets = s.name(), [helper.make_opsetid("", s.opset), helper.make_opsetid("local", 1)]
    required = sorted({a.name for a in given} - {a.name for a in defaults})
    s.functions.append(
        helper.make_function(
            "local", name, [argument], [result], body.nodes, opsets, required, defaults
        )
    )
    called = s.op(name, x, domain="local")
    s.nodes[-1].attribute.extend(given)
    return called


KEEPING = {
    activation: 5,
    **dict.fromkeys([dense, curve, arithmetic, shuffle], 3),
    **dict.fromkeys([normalisation, reduction, comparison], 2),
    **dict.fromkeys([softmax, self_attention, branch, loop], 1.5),
    **dict.fromkeys([attention, scan], 0.7),
}
BLOCKS = KEEPING | {window: 6, resize: 4, recurrent: 3}


def apply(s, x, shape, blocks=None):
    """A random block, sometimes inside a function. Also says whether it keeps the shape."""
    block = s.weighted(blocks or BLOCKS)
    s.parts.append(block.__name__)
    if s.chance(FUNCTIONS):
        s.parts.append("function")
        return as_function(s, x, lambda body, z: block(body, z, shape)), block in KEEPING
    return block(s, x, shape), block in KEEPING
