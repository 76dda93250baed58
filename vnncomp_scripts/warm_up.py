"""Compiles the kernels that VNN-LIB queries use, by asking made-up networks made-up questions."""

import re
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import onnx

import starreach as sr

#: Each takes x, of [1, 4, n, n], to h, with four channels. A weight's name gives its shape.
LAYERS = {
    "relu": "z = Conv<pads = [1, 1, 1, 1]>(x, w4x4x3x3) h = Relu(z)",
    "sigmoid": "z = Conv<pads = [1, 1, 1, 1]>(x, w4x4x3x3) h = Sigmoid(z)",
    "recurrent": "s = Reshape(x, steps) h = LSTM<hidden_size = 4>(s, w1x16x4, w1x16x4)",
    "attention": """s = Reshape(x, rows) n = LayerNormalization(s, w4) t = Transpose(n)
        k = MatMul(n, t) p = Softmax(k) h = MatMul(p, n)""",
}
#: Few inputs and many take different searches, and a pass over very many folds its generators.
NETWORKS = [*product(LAYERS, (1, 4)), ("sigmoid", 2), ("sigmoid", 24)]
#: A search gets the time of this many passes of DeepPoly, as measured on the machine at hand. With
#: a fixed time, a slow machine would not reach the later stages, and so would not compile them.
PASSES = 40
LEAST_SECONDS = 0.5
UNLIMITED = 3600


def network(layer, side):
    """Its two outputs are equal, but do not share their last layer."""
    random, size = np.random.default_rng(0), 4 * side**2
    body = f"""{layer} f = Reshape(h, flat) g = MatMul(f, w{size}x24) r = Relu(g)
        u = MatMul(r, w24x24) v = Relu(u) a = MatMul(v, w24x1)
        m = Neg(u) q = Relu(m) o = Add(u, q) b = MatMul(o, w24x1) y = Concat<axis = 1>(a, b)"""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        net (float[1, 4, {side}, {side}] x) => (float[1, 2] y)
        <int64[2] flat = {{1, -1}}, int64[2] rows = {{-1, 4}}, int64[3] steps = {{-1, 1, 4}}>
        {{{body}}}""")
    for name in sorted(set(re.findall(r"\bw\d[\dx]*", body))):
        weight = random.normal(size=[int(n) for n in name[1:].split("x")]).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight / 3, name))
    return sr.load_model(model)


def question(inputs):
    """Neither a bound nor an attack settles it, so every stage gets its turn."""
    box = (f"(declare-const X_{k} Real)(assert (<= -1 X_{k} 1))" for k in range(inputs))
    return "".join(box) + (
        "(declare-const Y_0 Real)(declare-const Y_1 Real)"
        "(assert (or (>= (* 0.1 Y_0) (+ (* 0.1 Y_1) 1e-5)) (and (> Y_0 Y_1) (> Y_1 Y_0 0))))"
    )


def compile_for(model, path):
    """Run DeepPoly to its end, and then the search for a time that suits this machine's speed."""
    for _ in range(2):  # The first run also loads the kernels.
        one_pass = sr.verify_vnnlib(model, path, method="deeppoly", timeout=UNLIMITED)
    sr.verify_vnnlib(model, path, timeout=max(LEAST_SECONDS, PASSES * one_pass.seconds))


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "question.vnnlib")
        for name, side in NETWORKS:
            path.write_text(question(4 * side**2), encoding="utf-8")
            model = network(LAYERS[name], side)
            compile_for(model, path)
            print(f"compiled for {name} layers on {4 * side**2} inputs", flush=True)


if __name__ == "__main__":
    main()
