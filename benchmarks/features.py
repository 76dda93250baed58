"""Times each feature in Python and on the command line, beside its bare runtime or arithmetic.

The models and the data are random, with a fixed seed, in a small and a large size. Times are CPU
time on one thread. The exit status is 1 if a query ends in an error or a command fails.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import common
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import soundfile
from onnx.helper import make_node, make_tensor_value_info
from onnxruntime.quantization import quantize_static

import starreach as sr
from starreach.importers.tflite.trial import interpreter
from starreach.model.quantised import QuantisedInput
from starreach.studies.evidence import TEST_POINTS

ROOT = Path(__file__).resolve().parents[1]
CLASSES, SAMPLES, EPS = 4, 5, 0.002
#: A call is repeated until it has had this much time.
LEAST_SECONDS = 0.2
#: The seconds for a search that need not end by itself.
TIMEOUT = 2
#: The samples of audio in a second, and from one frame to the next.
RATE, FRAME_STEP = 16000, 320


class Size(NamedTuple):
    """The shape of a sequence, and the width of the network that reads it."""

    steps: int
    features: int
    units: int


SIZES = {"small": Size(8, 3, 8), "large": Size(50, 10, 64)}
TINY = Size(1, 4, 8)
_folders = map("out{}".format, itertools.count())


def session(path):
    """Return the function that runs a file in onnxruntime or LiteRT alone."""
    if path.endswith(".tflite"):
        net = interpreter(Path(path).read_bytes(), "xnnpack")
        net.allocate_tensors()
        (port,), (result,) = net.get_input_details(), net.get_output_details()

        def invoke(x):
            net.set_tensor(port["index"], x)
            net.invoke()
            return net.get_tensor(result["index"])

        return invoke
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    run = onnxruntime.InferenceSession(path, options).run
    return lambda x: run(None, {"x": x})[0]


@cache
def network(kind, size, bits=24):
    """Write an "lstm" or an "mlp" with weights of so many bits, and return the file's name."""
    (steps, features, units), rng = size, np.random.default_rng(1)
    if kind == "lstm":
        shapes = {"w": (1, 4 * units, features), "r": (1, 4 * units, units)}
        nodes = [
            make_node("Transpose", ["x"], ["t"], perm=[1, 0, 2]),
            make_node("LSTM", ["t", "w", "r"], ["", "h"], hidden_size=units),
            make_node("Flatten", ["h"], ["z"], axis=2),
        ]
    else:
        shapes = {"w": (units, steps * features), "b": (units,)}
        nodes = [
            make_node("Flatten", ["x"], ["t"]),
            make_node("Gemm", ["t", "w", "b"], ["h"], transB=1),
            make_node("Relu", ["h"], ["z"]),
        ]
    nodes.append(make_node("Gemm", ["z", "v", "c"], ["y"], transB=1))
    weights, levels = [], 2 ** (bits - 1)
    for name, shape in (shapes | {"v": (CLASSES, units), "c": (CLASSES,)}).items():
        values = np.round(rng.uniform(-1, 1, shape) * levels) / levels / np.sqrt(shape[-1])
        weights.append(onnx.numpy_helper.from_array(np.float32(values), name))
    x = make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, steps, features])
    y = make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, CLASSES])
    graph = onnx.helper.make_graph(nodes, kind, [x], [y], weights)
    opsets, path = [onnx.helper.make_opsetid("", 17)], f"{kind}-{steps}-{bits}.onnx"
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def sequences(size, count):
    return np.random.default_rng(2).normal(size=(count, *size[:2])).astype(np.float32)


def clips(size, count):
    """Noise that the front end turns into so many steps."""
    return sequences(((size.steps + 1) * FRAME_STEP, 1), count)[..., 0] / 10


@cache
def mfcc(path):
    return sr.MFCC.from_toml(path)


def on_clip(front_end, run, clip):
    """Run a front end in numpy, and then the network."""
    return run(mfcc(front_end)(clip)[None].astype(np.float32))


@cache
def labelled(path, size, count, front_end=None):
    """Write samples with the model's own answers as labels, and return the file's name."""
    run, name = session(path), f"{path}-{count}{'-clips' if front_end else ''}.npz"
    if front_end:
        xs = clips(size, count)
        np.savez(name, x=xs, y=[on_clip(front_end, run, x).argmax() for x in xs], sample_rate=RATE)
    else:
        xs = sequences(size, count)
        np.savez(name, x=xs, y=[run(x[None]).argmax() for x in xs])
    return name


def as_toml(**keys):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def seconds(function):
    """The mean CPU time of a call."""
    start, calls = time.process_time(), 0
    while (spent := time.process_time() - start) < LEAST_SECONDS:
        function()
        calls += 1
    return spent / calls


def command_seconds(command):
    """The CPU time of a command, with its start-up and any processes that it starts."""
    before = sum(os.times()[2:4])
    done = subprocess.run(
        [sys.executable, "-m", "starreach", *command.split()], capture_output=True, text=True
    )
    common.check(done.returncode == 0, f"starreach {command}: {done.stderr}")
    return sum(os.times()[2:4]) - before


def milliseconds(value):
    return f"{1000 * value:,.0f}" if value >= 0.1 else f"{1000 * value:.3g}"


def row(feature, given, ours, beside, bare, command=None):
    """Print the times of two functions that have each run before, and of a command."""
    mine, floor = seconds(ours), seconds(bare)
    whole = f"{command_seconds(command):.1f}" if command else "-"
    times = milliseconds(mine), beside, milliseconds(floor), f"{mine / floor:,.1f}"
    common.print_row(feature, given, whole, *times)


def header():
    names = "Feature", "Input", "Command, s", "Python, ms", "Beside", "Its ms", "Ratio"
    common.print_header(*names)


def study(feature, given, path, size, count, noise, flags, runs=1, front_end=None, **options):
    """Time `verify`, `radius` or `probability`, beside so many runs of the model on each sample."""
    name, file = feature.split()[0].strip("`"), labelled(path, size, count, front_end)
    model, data, run, reports = sr.load_model(path), sr.load_dataset(file), session(path), []
    points = list(sequences(size, count)[:, None]) * runs
    if front_end:
        model, points = mfcc(front_end).before(model), list(clips(size, count)) * runs
        run, flags = partial(on_clip, front_end, run), f"{flags} --front-end {front_end}"
    call = partial(getattr(sr, name), model, data, noise, **options)
    call(samples=slice(SAMPLES))
    row(
        feature,
        given,
        lambda: reports.append(call()),
        f"{len(points):,} runs" if len(points) > 1 else "1 run",
        lambda: list(map(run, points)),
        f"{name} {path} {file} --perturb {flags} --out {next(_folders)}",
    )
    verdicts = Counter(found.verdict for found in reports[-1].rows)
    common.check("error" not in verdicts, f"{feature}, {given}: a query ended in an error")
    print(f"{feature}, {given}: {dict(verdicts)}", file=sys.stderr)


def models(_):
    """Loading and running a model."""
    header()
    for name, size in SIZES.items():
        path, x = network("lstm", size), sequences(size, 1)
        model, run = sr.load_model(path), session(path)
        common.check(np.allclose(model(x), run(x), atol=1e-5), f"model(x) differs, {name}")
        row("`model(x)`", name, partial(model, x), "onnxruntime", partial(run, x))
        load, bare = partial(sr.load_model, path), partial(session, path)
        row("`load_model`, `inspect`", name, load, "onnxruntime", bare, f"inspect {path}")


def files(_):
    """Loading tables and audio."""
    header()
    for count in (20, 5000):
        size, path = SIZES["large"], f"table-{count}.csv"
        table = pd.DataFrame(sequences(size, count).reshape(-1, size.features).round(4))
        ids, times = np.divmod(np.arange(len(table)), size.steps)
        table.add_prefix("s").assign(id=ids, time=times, label=ids % 2).to_csv(path, index=False)
        load, bare = partial(sr.load_dataset, path), partial(pd.read_csv, path)
        load()
        row("`load_dataset`, CSV", f"{len(table):,} rows", load, "pandas", bare)
    for count in (4, 500):
        paths = [Path(f"clips-{count}", str(k % 2), f"{k}.wav") for k in range(count)]
        for path, clip in zip(paths, sequences((16000, 1), count) / 10, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, clip, 16000)

        def load(count=count):
            return list(sr.load_dataset(f"clips-{count}").sequences)

        def bare(paths=paths):
            return [soundfile.read(path, dtype="float32") for path in paths]

        load()
        row("`load_dataset`, WAV", f"{count} clips of 1 s", load, "soundfile", bare)


def tiny(samples):
    """The fixed cost of a query."""
    header()
    for count in (1, samples or 10_000):
        task = network("mlp", TINY), TINY, count
        study("`verify`", f"{count:,} tiny", *task, sr.Linf(EPS), f"linf:{EPS}")


def queries(_):
    """Each kind of question about a few samples."""
    header()
    for name, size in SIZES.items():
        task = name, network("lstm", size), size, SAMPLES
        noise, flags = sr.Linf(EPS), f"linf:{EPS}"
        study("`verify`", *task, noise, flags)
        study(
            "`verify --method test`",
            *task,
            noise,
            f"{flags} --method test",
            TEST_POINTS,
            method="test",
        )
        bias = sr.Bias(4, features=[0]), f"bias:4 --feature 0 --timeout {TIMEOUT}"
        for feature in ("`radius`", "`probability`"):
            study(feature, *task[:-1], 1, *bias, timeout=TIMEOUT)


def audio(_):
    """An LSTM behind an MFCC front end, under a gain, beside numpy and onnxruntime."""
    header()
    for name, size in SIZES.items():
        keys = {"version": 2, "preset": "tensorflow", "sample_rate": RATE}
        keys |= {"frame_length": 2 * FRAME_STEP, "frame_step": FRAME_STEP}
        Path(toml := f"mfcc-{name}.toml").write_text(as_toml(**keys, coefficients=size.features))
        task = name, network("lstm", size), size, SAMPLES
        study("`verify` on audio", *task, sr.Gain(1), "gain:1", front_end=toml)


def enumerated(feature, given, path, size):
    """Time an int8 model under a bias on one feature, beside as many runs as its proofs make."""
    bias, outputs = (sr.Bias(0.1, features=[0]), "bias:0.1 --feature 0"), QuantisedInput.outputs
    with patch.object(QuantisedInput, "outputs", autospec=True, side_effect=outputs) as spy:
        sr.verify(path, labelled(path, size, SAMPLES), bias[0])
    runs = sum(len(call.args[1]) for call in spy.call_args_list) // SAMPLES
    study(feature, given, path, size, SAMPLES, *bias, runs)


def quantised(_):
    """An int8 ONNX file."""
    header()
    for name, size in SIZES.items():
        feeds, path = ({"x": x[None]} for x in sequences(size, 50)), f"int8-{name}.onnx"
        reader = type("Reader", (), {"get_next": partial(next, feeds, None)})
        quantize_static(network("mlp", size), path, reader())
        enumerated("`verify` in int8", name, path, size)


def tflite(_):
    """An int8 .tflite file under each of LiteRT's kernel sets, beside XNNPACK alone."""
    if not find_spec("ai_edge_litert"):
        print("skipped: install starreach[tflite]")
        return
    sys.path.append(str(ROOT))
    from tests.importers.tflite_files import perceptron

    header()
    for name, size in SIZES.items():
        w, b, v, c = map(
            onnx.numpy_helper.to_array, onnx.load(network("mlp", size)).graph.initializer
        )
        path = f"int8-{name}.tflite"
        perceptron(Path(path), (1, *size[:2]), (w, v), (b, c), step=1 / 32, float_ends=True)
        enumerated("`verify` of int8 .tflite", name, path, size)


def sets(_):
    """`reach` and `difference` on the box around one sample."""
    header()
    for name, size in SIZES.items():
        paths, x = [network("lstm", size, bits) for bits in (24, 8)], sequences(size, 1)
        model, other = map(sr.load_model, paths)
        box, data = sr.Star.from_bounds(x - EPS, x + EPS), labelled(paths[0], size, 1)
        reach = partial(sr.reach, model, box)
        verify = partial(sr.verify, model, sr.load_dataset(data), sr.Linf(EPS))
        difference = partial(sr.difference, model, other, box, precision=1)
        reach(), verify(), difference()
        row("`reach`", name, reach, "`verify`", verify)
        np.save("low.npy", x - EPS), np.save("high.npy", x + EPS)
        command = f"difference {' '.join(paths)} --lower low.npy --upper high.npy --precision 1"
        row("`difference`", name, difference, "`reach`", reach, command)


def stored(samples):
    """Resuming a finished sign-off, and writing its page."""
    header()
    for count in (SAMPLES, samples or 2000):
        path, plan, out = network("mlp", TINY), Path(f"plan-{count}.toml"), next(_folders)
        keys = {"version": 1, "model": path, "data": labelled(path, TINY, count)}
        requirement = as_toml(name="noise", perturb=f"linf:{EPS}", pr=50)
        plan.write_text(f"{as_toml(**keys)}[[requirement]]\n{requirement}")
        signoff = partial(sr.signoff, plan, out)
        signoff()
        (table,) = Path(out).rglob("results.csv")
        given, bare = f"{count:,} rows", ("pandas", partial(pd.read_csv, table))
        row("`signoff`, resumed", given, signoff, *bare, f"signoff {plan} --out {out}")

        def page(folder=table.parent):
            return sr.load_report(folder).to_html()

        page()
        row("`report`", given, page, *bare, f"report {table.parent}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        common.run_sections(
            __doc__, models, files, tiny, queries, audio, quantised, tflite, sets, stored
        )
