"""How `verify` scales: with ten times the steps or outputs, with --jobs 2, and with the samples.

`workers` needs two idle cores. It uses the bundled vowel LSTM and its whole test set.
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import common
import numpy as np
from onnx import helper, numpy_helper

import starreach as sr

SWEEP = "--perturb sfsi sfai mfsi mfai --eps 50% 60% 70% 80% 90% --method star"
#: Half of these are falsified, so that counterexamples would pile up if they were kept.
MIXED = "--perturb sfsi mfai --eps 90%"


def save(path, data, copies=1):
    lengths = [len(x) for x in data.sequences]
    x = [np.pad(x, [(0, max(lengths) - len(x)), (0, 0)]) for x in data.sequences]
    np.savez(path, x=x * copies, y=np.tile(data.labels, copies), lengths=lengths * copies)
    return path


def run(folder, data, options):
    """Wall time, the peak memory of the largest process, and the verdicts."""
    out, model = tempfile.mkdtemp(dir=folder), sr.case_studies.model_path("vowels_lstm")
    command = [sys.executable, "-m", "starreach", "verify", model, data, "--out", out]
    start = time.perf_counter()
    process = subprocess.Popen([*command, *options.split()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"starreach verify {options} failed")
    with open(Path(out) / "results.csv", newline="", encoding="utf-8") as file:
        verdicts = [row["verdict"] for row in csv.DictReader(file)]
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), verdicts


def workers(_):
    """The speed-up of two jobs, and the memory at ten times the samples."""
    with tempfile.TemporaryDirectory() as folder:
        compare_jobs(Path(folder))


def compare_jobs(folder):
    vowels = sr.case_studies.vowels()
    whole = save(folder / "whole.npz", vowels)
    run(folder, whole, f"{MIXED} --samples 0:4")  # Compiles.

    one, _, expected = run(folder, whole, f"{SWEEP} --jobs 1")
    two, _, verdicts = run(folder, whole, f"{SWEEP} --jobs 2")
    common.print_header("queries", "--jobs 1", "--jobs 2", "speed-up", "same verdicts")
    cells = len(verdicts), f"{one:.1f} s", f"{two:.1f} s", f"{one / two:.2f}"
    common.print_row(*cells, "yes" if verdicts == expected else "NO")

    common.print_header("samples", "peak memory of the largest process")
    for copies in (1, 10):
        _, megabytes, _ = run(
            folder, save(folder / "copies.npz", vowels, copies), f"{MIXED} --jobs 2"
        )
        common.print_row(copies * len(vowels), f"{megabytes:.0f} MB")


def lstm(every_step, outputs):
    """An ONNX LSTM of 32 units on 12 features, with a dense layer on each step or on the last."""
    random = np.random.default_rng(0)
    sizes = {"w": (1, 128, 12), "r": (1, 128, 32), "dense": (32, outputs)}
    weights = {name: 0.1 * random.standard_normal(size, "f") for name, size in sizes.items()}
    weights["axis"] = np.array([int(every_step)])
    nodes = [
        helper.make_node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        helper.make_node("LSTM", ["steps", "w", "r"], ["all", "last"], hidden_size=32),
        helper.make_node("Squeeze", ["all" if every_step else "last", "axis"], ["h"]),
        helper.make_node("MatMul", ["h", "dense"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(*port) for port in [("x", 1, [1, "t", 12]), ("y", 1, None)]
    )
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "lstm", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def on_lstm(steps, per_step, outputs, eps=1e-4, **options):
    data = sr.Dataset(np.random.default_rng(0).standard_normal((1, steps, 12)))
    return sr.verify(lstm(per_step, outputs), data, sr.Linf(eps), **options).rows[0]


def reach(steps):
    model = sr.Sequential(sr.Dense(np.ones((20, 2))), sr.Activation("tanh"))
    star = sr.Star.from_bounds(np.zeros((steps, 2)), np.full((steps, 2), 0.1))
    return f"{sr.reach(model, star, method='deeppoly', timeout=100).bounds()[0].size} ranges"


#: A call, and the smaller of its two sizes.
GROWTH = {
    "LSTM classifier, steps": (lambda n: on_lstm(n, False, 9, timeout=100), 80),
    "the same with `every_step`": (
        lambda n: on_lstm(n, True, 1, every_step=True, threshold=0, timeout=100),
        80,
    ),
    "regression, steps of 12 outputs": (lambda n: on_lstm(n, True, 12, tolerance=0.1), 50),
    "regression, outputs at 50 steps": (lambda n: on_lstm(50, True, n, tolerance=0.1), 12),
    "`reach` by DeepPoly, steps of 20 outputs": (reach, 200),
}


def measure(name, size):
    """CPU seconds of the whole call, from loading the model on, once the kernels are loaded."""
    call, least = GROWTH[name]
    warnings.simplefilter("ignore")
    call(least // 2)
    start = time.process_time()
    answer = call(size)
    seconds = time.process_time() - start
    return seconds, common.peak_megabytes(), getattr(answer, "verdict", answer)


def growth(_):
    """Ten times the steps or the outputs."""
    common.print_header("call", "size", "CPU", "at ten times", "ratio", "peak memory", "answer")
    for name, (_, size) in GROWTH.items():
        small, _, _ = common.in_new_process(measure, name, size)
        large, megabytes, answer = common.in_new_process(measure, name, 10 * size)
        times = f"{small:.2f} s", f"{large:.2f} s", f"{large / small:.1f}"
        common.print_row(name, size, *times, f"{megabytes:.0f} MB", answer)
        common.check(large <= 15 * small and megabytes < 1024, f"{name} grows too fast")
    row = on_lstm(500, True, 12, eps=0.14, tolerance=0.1, timeout=1)
    print(f"\n500 × 12 outputs with a timeout of 1 s: {row.verdict} after {row.seconds:.2f} s")


if __name__ == "__main__":
    common.run_sections(__doc__, growth, workers)
