"""ONNX models made on the spot, and outputs that any bound must enclose."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and _ is one left out."""
    inputs, outputs = ([n.strip("_") for n in names.split()] for names in (inputs, outputs))
    return helper.make_node(op, inputs, outputs, **attributes)


def graph(nodes, inputs, outputs, constants=None, dtype=np.float32):
    """`inputs` and `outputs` map names to shapes, or to (shape, type) for another type."""

    def value(name, shape):
        shape, kind = shape if isinstance(shape, tuple) else (shape, dtype)
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape
        )

    arrays = {name: np.asarray(array) for name, array in (constants or {}).items()}
    weights = [
        numpy_helper.from_array(array.astype(dtype) if array.dtype == float else array, name)
        for name, array in arrays.items()
    ]
    values = ([value(*item) for item in side.items()] for side in (inputs, outputs))
    return helper.make_graph(nodes, "graph", *values, weights)


def model(nodes, shape, constants=None, *, opset=18, dtype=np.float32, inputs=None, outputs=None):
    """A model from x of this shape to y."""
    body = graph(nodes, {"x": shape, **(inputs or {})}, outputs or {"y": None}, constants, dtype)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def run(proto, x, **feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {proto.graph.input[0].name: x, **feeds})[0]


def recurrent_weights(cell, features, units, directions=1):
    rng, rows = np.random.default_rng(1), {"LSTM": 4, "GRU": 3, "RNN": 1}[cell] * units
    shapes = {"W": (rows, features), "R": (rows, units), "B": (2 * rows,)}
    return {name: rng.normal(0, 0.4, (directions, *shape)) for name, shape in shapes.items()}


def _step(cell, x, h, c, tag):
    """One step, as exporters write it out. It makes h{tag} and c{tag}."""
    lines = {
        "RNN": ["Add a b: s", "Tanh s: h", "Identity C: c"],
        "GRU": [
            *("Split a: az ar an", "Split b: bz br bn", "Add az bz: sz", "Add ar br: sr"),
            *("Sigmoid sz: z", "Sigmoid sr: r", "Mul r bn: rb", "Add an rb: sn", "Tanh sn: n"),
            *("Sub ONE z: w", "Mul w n: u", "Mul z H: v", "Add u v: h", "Identity C: c"),
        ],
        "LSTM": [
            *("Add a b: s", "Split s: si so sf sg", "Sigmoid si: i", "Sigmoid so: o"),
            *("Sigmoid sf: f", "Tanh sg: g", "Mul f C: u", "Mul i g: v", "Add u v: c"),
            *("Tanh c: t", "Mul o t: h"),
        ],
    }[cell]
    known = {"X": x, "H": h, "C": c}
    for line in ["MatMul X WT: xw", "Add xw BW: a", "MatMul H RT: hr", "Add hr BR: b", *lines]:
        (op, *inputs), outputs = (part.split() for part in line.split(":"))
        names = (
            [known.get(n, n if n.isupper() else n + tag) for n in s] for s in (inputs, outputs)
        )
        split = {"axis": 1, "num_outputs": len(outputs)} if op == "Split" else {}
        yield helper.make_node(op, *names, **split)


def spellings(cell, steps, features, units):
    """One recurrent layer on x [steps, 1, features]: as its operator, unrolled, and as a Loop."""
    weights, shape = recurrent_weights(cell, features, units), [steps, 1, features]
    options = {"linear_before_reset": 1} if cell == "GRU" else {}
    native = [
        node(cell, "x W R B", "_ h", hidden_size=units, **options),
        node("Squeeze", "h first"),
    ]
    bias, recurrent_bias = np.split(weights["B"][0], 2)
    plain = {"WT": weights["W"][0].T, "RT": weights["R"][0].T, "BW": bias, "BR": recurrent_bias}
    plain |= {"ONE": 1.0, "h0": np.zeros((1, units)), "c0": np.zeros((1, units))}
    unrolled = []
    for t in range(steps):
        unrolled.append(node("Gather", f"x at{t}", f"x{t}"))
        unrolled.extend(_step(cell, f"x{t}", f"h{t}", f"c{t}", str(t + 1)))
    unrolled.append(node("Identity", f"h{steps}"))
    body = graph(
        [
            node("Gather", "x k", "xk"),
            node("Identity", "go", "on"),
            *_step(cell, "xk", "hp", "cp", "k"),
        ],
        {"k": ([], np.int64), "go": ([], bool), "hp": None, "cp": None},
        {"on": ([], bool), "hk": None, "ck": None},
    )
    return (
        model(native, shape, weights | {"first": [0]}),
        model(unrolled, shape, plain | {f"at{t}": t for t in range(steps)}),
        model([node("Loop", "n _ h0 c0", "y last", body=body)], shape, plain | {"n": steps}),
    )


def corner_outputs(network, x, radius):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (100, *x.shape))
    return network.graph_at(x).evaluate(x + radius * signs)


def attacked_outputs(network, x, radius):
    """Each output pushed up and down by sign steps, along finite differences of the plain graph."""
    evaluate = network.graph_at(x).evaluate
    nudges = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)

    def slopes(point):
        return (evaluate(point + nudges) - evaluate(point)).reshape(x.size, -1)

    points = []
    for k, slope in enumerate(slopes(x).T):
        for step in (radius, -radius):
            corner = x + step * np.sign(slope).reshape(x.shape)
            points += [corner, x + step * np.sign(slopes(corner)[:, k]).reshape(x.shape)]
    return evaluate(np.array(points))


def save(proto, path, **options):
    onnx.save_model(proto, path, **options)
    return path
