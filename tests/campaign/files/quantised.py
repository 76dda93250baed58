"""Random statically quantised files, asked through `verify` and judged by a dense grid.

The grid's points come from each set's definition, and are quantised and run without starreach. Only
the front end's values are its own. A file is a *needle* or a perceptron. A needle fails on exactly
one code vector, which is the grid's rarest, or in an easy trial one that is far from the set. A
perceptron is held to a tolerance that only the grid's farthest output breaks, or to twice that.
"""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import starreach as sr
from tests.campaign.files.runner import Tally

RATE, GRID, ZERO, EASY = 800, 20_000, 3, 0.3
#: The share of files that are TFLite, which take far longer to load.
TFLITE = 0.25
FRONT_END = {"sample_rate": RATE, "frame_length": 16, "frame_step": 8, "filters": 4}
FRONT_END |= {"coefficients": 2, "low_hz": 20, "high_hz": 400}


def _rms(x):
    return np.sqrt(np.mean(x**2))


def gain(rng, x):
    eps = rng.uniform(1, 14)
    return sr.Gain(eps), 1, lambda s: (x * 10 ** (eps * (2 * s - 1) / 20)).clip(-1, 1)


def mix(rng, x):
    eps, noise = rng.uniform(-20, 0), rng.normal(size=len(x))
    loudest = noise / _rms(noise) * _rms(x) * 10 ** (eps / 20)
    return sr.Mix(eps, noise), 1, lambda s: (x + s * loudest).clip(-1, 1)


def hum(rng, x):
    eps, angles = rng.uniform(-25, -12), 2 * np.pi * 130 / RATE * np.arange(len(x))
    peak = np.sqrt(2) * _rms(x) * 10 ** (eps / 20)
    return (
        sr.Hum(eps, hz=130),
        2,
        lambda s: (x + s[:, :1] * peak * np.sin(angles + 2 * np.pi * s[:, 1:])).clip(-1, 1),
    )


def sensors(rng, x):
    count, eps, ramp = rng.integers(1, 3), rng.uniform(0.05, 0.3), np.linspace(0, 1, len(x))
    kind, direction = [(sr.Bias, 1), (sr.Scale, x), (sr.Drift, ramp[:, None])][rng.integers(3)]
    mask = np.eye(count, x.shape[1])
    return (
        kind(eps, features=range(count)),
        count,
        lambda s: x + (eps * (2 * s - 1) @ mask)[:, None] * direction,
    )


class OnnxFile:
    """Dense layers with ReLUs between them, after a quantiser on the flattened input."""

    def __init__(self, folder, shape, step, weights, biases):
        stored = {"step": np.float32(step), "zero": np.int8(ZERO), "flat": np.array([0, -1])}
        nodes = [
            helper.make_node("QuantizeLinear", ["x", "step", "zero"], ["codes"]),
            helper.make_node("DequantizeLinear", ["codes", "step", "zero"], ["values"]),
            helper.make_node("Reshape", ["values", "flat"], ["h0"]),
        ]
        for k, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            stored |= {f"w{k}": np.float32(weight), f"b{k}": np.float32(bias)}
            nodes.append(helper.make_node("Gemm", [f"h{k}", f"w{k}", f"b{k}"], [f"y{k}"], transB=1))
            nodes.append(helper.make_node("Relu", [f"y{k}"], [f"h{k + 1}"]))
        graph = helper.make_graph(
            nodes[:-1],
            "quantised",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *shape])],
            [helper.make_tensor_value_info(nodes[-2].output[0], TensorProto.FLOAT, None)],
            [numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        self.path = folder / "model.onnx"
        self.path.write_bytes(model.SerializeToString())

    def __call__(self, features):
        session = onnxruntime.InferenceSession(self.path)
        return np.array([session.run(None, {"x": np.float32(x[None])})[0][0] for x in features])


class TfliteFile:
    """The same in int8, with every tensor on the input's scale, so that a needle is exact."""

    def __init__(self, folder, shape, step, weights, biases):
        from tests.importers.tflite_files import RELU, Graph

        graph, codes = Graph(), {"dtype": "int8", "quantisation": (step, ZERO)}
        self._step, self._takes_codes = np.float32(step), shape[0] % 2
        x = graph.input((1, *shape), name="x", **(codes if self._takes_codes else {}))
        x = x if self._takes_codes else graph.op("QUANTIZE", [x], **codes)
        for k, (weight, bias) in enumerate(zip(weights, biases, strict=True), 1):
            bias = graph.constant(np.round(bias * 64 / step).astype("i4"), (step / 64, 0))
            weight = graph.constant(np.round(weight * 64).astype("i1"), (1 / 64, 0))
            x = graph.dense(x, weight, bias, RELU * (k < len(weights)), **codes)
        self.path = graph.save(folder / "model.tflite", x)

    def __call__(self, features):
        from tests.importers.tflite_files import run

        steps = codes_of(features, self._step) if self._takes_codes else features
        return np.float32(run(self.path, steps)[:, 0].astype(int) - ZERO) * self._step


def codes_of(features, step):
    return (np.round(np.float32(features) / np.float32(step)) + ZERO).clip(-128, 127)


def needle(codes, step):
    """Layers whose first output, the distance from these codes, is under the second only there."""
    eye, values = np.eye(codes.size), (codes.ravel() - ZERO) * step
    hidden = np.vstack([eye, -eye]), np.r_[-values, values]
    distance = np.outer([1.5, 0.0], np.ones(2 * codes.size)), np.array([0, step])
    return zip(hidden, distance, strict=True)


class QuantisedTrial:
    """Everything about file `index` follows from it and the seed."""

    def __init__(self, seed, index, folder):
        rng = np.random.default_rng([seed, index])
        self.is_easy, self._front_end, self.options = rng.random() < EASY, None, {}
        if rng.random() < 0.6:
            x, kind = rng.uniform(-0.9, 0.9, rng.choice([32, 40])), rng.choice([gain, mix, hum])
            settings = {"magnitude": rng.random() < 0.5, "normalise": rng.choice(["none", "peak"])}
            settings["normalise"] = "none" if kind is gain else str(settings["normalise"])
            self._front_end = sr.MFCC(preset="tensorflow", **FRONT_END, **settings)
        else:
            x, kind = rng.normal(size=(rng.integers(4, 8), 3)), sensors
        self.x = np.float64(np.float32(x))
        self.perturbation, count, at = kind(rng, self.x)
        step = float(np.float32(10 ** rng.uniform(-1.4, -0.8)))
        features = self.features(at(rng.random((GRID, count))))
        clean = self.features(self.x[None])
        flat = codes_of(features, step).reshape(GRID, -1)
        _, firsts, counts = np.unique(flat, axis=0, return_index=True, return_counts=True)
        make = TfliteFile if rng.random() < TFLITE else OnnxFile
        self.parts = make.__name__, kind.__name__
        if rng.random() < 0.7:
            codes = flat[firsts[counts.argmin()]].copy()
            codes[-1] += self.is_easy * (np.ptp(flat[:, -1]) + 3) * (-1 if codes[-1] > 0 else 1)
            self.file = make(folder, clean.shape[1:], step, *needle(codes, step))
            self._fails = lambda ys: ys[:, 0] <= ys[:, 1]
            self.options["classes"] = ["far", "needle"]
            self.is_right = not self._fails(self.file(clean))[0]
        else:
            weights = [rng.uniform(-0.4, 0.4, shape) for shape in ((6, clean.size), (2, 6))]
            self.file = make(folder, clean.shape[1:], step, weights, [np.ones(6), np.zeros(2)])
            centre, self.is_right = np.float64(self.file(clean)[0]), True
            farthest = np.abs(self.file(features[firsts]) - centre).max()
            tolerance = 2 * farthest + 2 * step if self.is_easy else max(farthest - 1e-4, 1e-4)
            self._fails = lambda ys: (np.abs(ys - centre) > tolerance).any(axis=1)
            self.options["tolerance"] = tolerance
        self.is_refuted = bool(self._fails(self.file(features[firsts])).any())

    def features(self, points):
        return points if self._front_end is None else self._front_end.run_batch(points).output

    def ask(self):
        """Return the row, and what is false about it, if anything is."""
        model = sr.load_model(self.file.path)
        kernels = "xnnpack" if isinstance(self.file, TfliteFile) else "optimised"
        if self._front_end is None:
            self.options["layout"] = "btf"
        else:
            model = self._front_end.before(model, layout="btf")
        data = sr.Dataset([self.x], None if "tolerance" in self.options else [0])
        data = data.replace(class_names=self.options.get("classes"))
        options = self.options | {"kernels": kernels, "timeout": 10, "progress": False}
        report = sr.verify(model, data, self.perturbation, **options)
        (row,) = report.rows
        if (row.verdict == "misclassified") == self.is_right:
            return row, "the runtime answers otherwise without noise"
        if row.verdict == "verified" and self.is_refuted:
            return row, "a point of the grid fails"
        if row.verdict == "falsified":
            point = report.counterexample(row).reshape(1, *self.x.shape)
            if not self._fails(self.file(self.features(point)))[0]:
                return row, "the counterexample breaks nothing"
        return row, ""


def run(seed, indices):
    tally, began = Tally(files=len(indices)), time.process_time()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for index in indices:
            trial = QuantisedTrial(seed, index, Path(folder))
            row, fault = trial.ask()
            where = f"seed {seed}, quantised file {index} {trial.parts}, {row.verdict}"
            tally.parts.update(trial.parts)
            tally.answers["verify", trial.is_refuted, row.verdict] += 1
            tally.false += [f"{where}: {fault}"] * bool(fault)
            tally.stopped += [f"{where}: {row.note}"] * ("cross-check" in row.note + row.stage)
            tally.crashes += [f"{where}: {row.note}"] * (row.verdict == "error")
    tally.seconds = time.process_time() - began
    return tally
