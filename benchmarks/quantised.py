"""Quantised models and finite sets: their verdicts, and their time beside bare runs."""

import time
from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from statistics import median
from unittest.mock import patch

import common
import numpy as np

import starreach as sr
from starreach.importers.tflite.trial import interpreter
from starreach.model.quantised import QuantisedInput
from starreach.model.runtimes import runtime_files

WORDS = ["yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go"]
ARM_CLASSES, MLPERF_CLASSES = ["silence", "unknown", *WORDS], [*sorted(WORDS), "silence", "unknown"]
ARM = {"preset": "tensorflow", "frame_length": 640, "frame_step": 320, "coefficients": 10}
MLPERF = {"preset": "tf.signal", "normalise": "max", "frame_length": 480, "frame_step": 320}
MLPERF |= {"filters": 40, "low_hz": 20, "high_hz": 4000, "coefficients": 10}
DS_CNN = "ds_cnn_s_quantized.tflite"
#: The reference verdicts are for these kernels alone. Without the entry, onnxruntime's integer
#: kernels overflow on a processor that lacks VNNI.
KERNELS, SESSION = {"tflite": "xnnpack", "onnx": "optimised"}, {"session.x64quantprecision": "1"}
#: A query may take this many times as long as its bare runs, and this many seconds more.
FACTOR, ALLOWANCE = 1.5, 0.1


@cache
def _model(name):
    path = common.public(f"tflite/{name}")
    model = sr.load_model(path, session_config=SESSION if name.endswith(".onnx") else None)
    if name.startswith("vowels"):
        return model
    settings = MLPERF if name.startswith("kws_ref") else ARM
    settings = settings | ({"frame_step": 640} if name.startswith("dnn") else {})
    return sr.MFCC(sample_rate=16000, **settings).before(model)


@cache
def _speech_commands():
    return sr.load_dataset(common.public("speech_commands"), split="all")


def _data(name, clips):
    if name.startswith("vowels"):
        data = sr.load_dataset(common.located("reference/vowels_sample.npz"))
        return data.subset([int(clip.split("[")[1][:-1]) for clip in clips])
    data, classes = _speech_commands(), MLPERF_CLASSES if "kws_ref" in name else ARM_CLASSES
    chosen = data.subset([data.names.index(clip) for clip in clips])
    labels = [classes.index(clip.split("/")[0]) for clip in clips]
    return chosen.replace(labels=labels, class_names=None)


def _perturbation(text):
    kind, eps = text.split()[0].split(":")
    if kind == "mix":
        return sr.Mix(float(eps), common.public("tflite/kws_babble.wav"), offsets=[0])
    if kind in ("bias", "scale"):
        return {"bias": sr.Bias, "scale": sr.Scale}[kind](float(eps), features=[0])
    return {"gain": sr.Gain, "hum": sr.Hum, "shift": sr.Shift}[kind](float(eps))


@contextmanager
def _queries():
    """Record the processor time and the number of code vectors of each query, by its sample."""
    from starreach.studies.context import Context

    found, counts, ask, outputs = {}, [], Context.ask, QuantisedInput.outputs

    def counted(self, codes, kernels):
        counts.append(len(codes))
        return outputs(self, codes, kernels)

    def timed(self, case, *arguments, **options):
        counts.clear()
        start = time.process_time()
        outcome = ask(self, case, *arguments, **options)
        found[case.sample] = time.process_time() - start, sum(counts)
        return outcome

    with patch.object(Context, "ask", timed), patch.object(QuantisedInput, "outputs", counted):
        yield found


def _verify(model, data, text, **options):
    """Return the rows and each query's seconds and vectors, after a query that is not timed."""
    options |= {"progress": False} | ({"full_scale": np.inf} if text[:3] in "gain mix hum" else {})
    sr.verify(model, data, _perturbation(text), **options | {"samples": [0], "timeout": 0.05})
    with _queries() as queries:
        return sr.verify(model, data, _perturbation(text), **options).rows, queries


@cache
def _bare_run(name):
    """The seconds of one run in a plain loop over the runtime, at a real input."""
    (file,) = runtime_files(_model(name))
    shape = [n if isinstance(n, int) else 1 for n in file.declared]
    shape = [1, 16, 12] if name.startswith("vowels") else shape
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    if name.endswith(".onnx"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry(*next(iter(SESSION.items())))
        session = onnxruntime.InferenceSession(file.path, options)
        feeds = {session.get_inputs()[0].name: x}

        def run():
            session.run(None, feeds)

    else:
        net = interpreter(file.flatbuffer, "xnnpack")
        net.allocate_tensors()
        (port,), (result,) = net.get_input_details(), net.get_output_details()
        x = x.astype(port["dtype"])

        def run():
            net.set_tensor(port["index"], x)
            net.invoke()
            net.get_tensor(result["index"])

    run()
    start = time.process_time()
    for _ in range(1000):
        run()
    return (time.process_time() - start) / 1000


def _groups(samples):
    rows = sorted(common.read_csv("public/tflite/expected.csv"), key=_task)
    return [(key, list(group)[:samples]) for key, group in groupby(rows, _task)]


def _task(row):
    return row["model"], row["disturbance"]


def reference(samples):
    """Each query of expected.csv with one kernel set. Times are medians over the proofs."""
    names = "Model", "Set", "Verified", "Falsified", "Agree", "Vectors", "Seconds", "Bare runs"
    common.print_header(*names, "Within the limit")
    for (name, text), expected in _groups(samples):
        data, kernels = _data(name, [row["clip"] for row in expected]), KERNELS[name.split(".")[1]]
        rows, queries = _verify(_model(name), data, text, kernels=kernels, timeout=60)
        pairs = [(row, expected[row.sample]) for row in rows]
        differ = [(row, other) for row, other in pairs if row.verdict != other["verdict"]]
        for row, other in differ:
            words = f"{row.verdict}, not {other['verdict']}: {row.note}"
            common.check(False, f"{name}, {text}, {other['clip']}: {words}")
        counts = Counter(row.verdict for row in rows)
        decided = [(*queries[row.sample], row) for row in rows if row.sample in queries]
        limit = [s <= FACTOR * n * _bare_run(name) + ALLOWANCE for s, n, _ in decided]
        proofs = [(s, n) for s, n, row in decided if row.verdict == "verified"] or [(0, 0)]
        seconds, vectors = map(median, zip(*proofs, strict=True))
        common.print_row(
            *(name, text, counts["verified"], counts["falsified"]),
            f"{len(rows) - len(differ)} of {len(rows)}",
            *(f"{vectors:,.0f}", f"{seconds:.2f}", f"{vectors * _bare_run(name):.2f}"),
            f"{sum(limit)} of {len(limit)}",
        )


def _clips(samples):
    (rows,) = (rows for key, rows in _groups(samples) if key == (DS_CNN, "gain:6"))
    return [row["clip"] for row in rows]


def _table(title, rows, queries):
    counts, proofs = Counter(row.verdict for row in rows), [r for r in rows if r.has_proof]
    seconds = [queries[row.sample][0] for row in rows if row.sample in queries]
    runs = median(queries[row.sample][1] for row in proofs) if proofs else 0
    common.print_row(
        title,
        *(counts[verdict] for verdict in ("verified", "falsified", "unknown")),
        f"{runs:,.0f}" if runs else "",
        *(f"{each:.1f}" for each in (median(seconds), max(seconds))),
    )
    return counts, max(seconds)


def _header():
    names = "Verified", "Falsified", "Unknown", "Runs of a proof", "Median seconds", "Most seconds"
    common.print_header("Set", *names)


def all_kernels(samples):
    """ARM's DS-CNN under all three of LiteRT's kernel sets, which is the default."""
    _header()
    for text in ("gain:6", "mix:-20"):
        _table(text, *_verify(_model(DS_CNN), _data(DS_CNN, _clips(samples)), text, timeout=60))


def hum(samples):
    """Two parameters: hum at -20 dB on ARM's DS-CNN, with XNNPACK and 60 s for each clip."""
    _header()
    data = _data(DS_CNN, _clips(samples))
    found = _verify(_model(DS_CNN), data, "hum:-20", kernels="xnnpack", timeout=60)
    counts, _ = _table("hum:-20", *found)
    common.check(5 * counts["unknown"] <= len(data), "under 80% of the hum queries are decided")


def shift(samples):
    """A finite set: every shift of up to 100 ms, on ARM's float GRU."""
    _header()
    front_end = sr.MFCC(sample_rate=16000, **ARM | {"frame_step": 640})
    model = front_end.before(sr.load_model(common.public("kws/arm_gru.onnx")))
    found = _verify(model, _data(DS_CNN, _clips(samples)), "shift:1600", timeout=60)
    counts, most = _table("shift:1600", *found)
    common.check(not counts["unknown"] and most <= 10, "a shift is not decided in 10 s")


if __name__ == "__main__":
    common.run_sections(__doc__, reference, all_kernels, hum, shift)
