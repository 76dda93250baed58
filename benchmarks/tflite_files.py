"""Loads every published TFLite and quantised ONNX file, and compares it with its bare runtime.

Each file runs on 20 random inputs under each kernel set. A file with a state also runs them as one
stream, beside a new interpreter that is never reset. The exit status is 1 on any difference.
"""

import sys
import time

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from common import print_header, print_row
from folders import PUBLIC, absence

import starreach as sr
from starreach.importers.onnx.runtime import AS_WRITTEN
from starreach.model.runtimes import under

RESOLVERS = {
    "xnnpack": OpResolverType.BUILTIN,
    "optimised": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
POINTS = 20


def litert(path, kernels, steps):
    """The real values of the output at each step, from one new interpreter."""
    net = Interpreter(str(path), experimental_op_resolver_type=RESOLVERS[kernels])
    net.allocate_tensors()
    (takes,), (gives,) = net.get_input_details(), net.get_output_details()
    for x in steps:
        scale, zero = takes["quantization"]
        net.set_tensor(
            takes["index"], (np.round(x / scale) + zero if scale else x).astype(takes["dtype"])
        )
        net.invoke()
        y, (scale, zero) = net.get_tensor(gives["index"]).astype("f"), gives["quantization"]
        yield (y - zero) * np.float32(scale) if scale else y


def session(path, kernels, steps):
    options = onnxruntime.SessionOptions()
    for entry in AS_WRITTEN.items() if kernels == "reference" else ():
        options.add_session_config_entry(*entry)
    net = onnxruntime.InferenceSession(path, options)
    return [net.run(None, {net.get_inputs()[0].name: x})[0] for x in steps]


def compared(path):
    """Print a file's row, and return its largest difference from the bare runtime."""
    began = time.perf_counter()
    model = sr.load_model(path)
    seconds, bare = time.perf_counter() - began, session if path.suffix == ".onnx" else litert
    rng, codes = np.random.default_rng(0), model.quantiser
    shape = [n if isinstance(n, int) else 9 for n in model.input_shape]
    points = np.float32(rng.normal(size=(POINTS, *shape)))
    if codes:
        points = codes.values(rng.integers(-128, 128, points.shape))
    gap, outputs = 0.0, []
    for kernels in model.kernel_sets:
        with under(kernels):
            ours = [model(x) for x in points]
            theirs = [y for x in points for y in bare(path, kernels, [x])]
            outputs.append(np.array(ours))
            if model.carries_state:
                stream = sr.Stream(model, window=shape[1], layout="btf")
                ours += list(stream(points.reshape(-1, shape[2]))[:, None])
                theirs += bare(path, kernels, points)
        gap = max(gap, np.abs(np.subtract(ours, theirs)).max())
    graph = (
        ""
        if model.no_bound
        else f"{np.abs([model.evaluate(x) - model(x) for x in points]).max():.0e}"
    )
    kind = "static" if codes else "dynamic" if model.no_bound else "float"
    spread = np.ptp(outputs, axis=0).max()
    print_row(f"`{path.name}`", kind, f"{seconds:.2f}", f"{gap:g}", f"{spread:.2g}", graph)
    return gap


def main():
    paths = sorted(p for p in (PUBLIC / "tflite").glob("*") if p.suffix in (".tflite", ".onnx"))
    if not paths:
        sys.exit(absence("tflite"))
    sr.load_model(paths[0])  # The imports are no part of a file's time.
    print_header("File", "Kind", "Load, s", "From the runtime", "Between kernel sets", "Graph")
    return int(max([*map(compared, paths)]) > 0)


if __name__ == "__main__":
    sys.exit(main())
