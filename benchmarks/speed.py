"""How fast one pass is, on one thread of an idle machine, and what float32 proofs cost.

It exits with 1 if a bound is above a margin that an attack reached, a query ends in an error, the
long sequences lose a proof, or a second run compiles. Time and memory are only printed.
"""

import io
import os
import subprocess
import sys
import tempfile
import timeit
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

import common
import numpy as np
from common import Task, check, print_header, print_row, verify, verify_alone

from starreach import case_studies, cli

REPEATS = 3
TIMES = "First run, ms", f"Best of {REPEATS}, ms"


def timed(task, samples, method="star"):
    """A run, and a query's mean time in the first and in the fastest of several.

    The first may also prepare the program for each sequence length, which later ones reuse.
    """
    runs = [verify(task, samples, method=method) for _ in range(REPEATS)]
    return runs[0], runs[0].milliseconds, min(run.milliseconds for run in runs)


def best_seconds(function):
    return min(timeit.repeat(function, number=1, repeat=REPEATS))


def bare_products(lengths, features, units, dtype):
    """Mean milliseconds for the recurrent products R @ V of an LSTM's star, and nothing else.

    Each step adds a variable for every feature, and for every unit's c and h. The newest of h's
    are a diagonal, which needs no product.
    """
    rng = np.random.default_rng(0)
    recurrent, steps = rng.random((4 * units, units), dtype), []
    for step in range(1, max(lengths)):
        width = step * (features + 2 * units) - units
        generators, out = rng.random((units, width), dtype), np.empty((4 * units, width), dtype)
        steps.append(best_seconds(partial(np.matmul, recurrent, generators, out=out)))
    return 1000 * fmean(sum(steps[: length - 1]) for length in lengths)


def products(samples):
    """`star` on vowels_lstm at MFAI 5%, against its bare products."""
    task = Task("vowels_lstm", "mfai", 0.05)
    run, first, best = timed(task, samples)
    sequences = task.load()[1].sequences
    lengths = [len(sequences[row.sample]) for row in run.rows]
    print_header("What", "Mean ms", "Ratio")
    print_row(f"star, best of {REPEATS} ({run.count()} verified)", f"{best:.2f}", "-")
    print_row("star, first run", f"{first:.2f}", "-")
    for dtype in (np.float64, np.float32):
        bare = bare_products(lengths, sequences[0].shape[1], 100, dtype)
        ratio = f"star takes {best / bare:.2f} times as long"
        print_row(f"R @ V in {dtype.__name__}", f"{bare:.2f}", ratio)


def one_step(samples):
    """`star` with noise on the last step only."""
    print_header("Network", "Set", "Correct", "Verified", *TIMES)
    for network in ("vowels_lstm", "vowels_cnn_lstm", "noise_lstm"):
        for task in (Task(network, "sfsi", 0.5), Task(network, "mfsi", 0.5)):
            run, first, best = timed(task, samples)
            print_row(*task.cells, len(run.rows), run.count(), f"{first:.2f}", f"{best:.2f}")


def clips(samples):
    """One pass over a clip of fsdd_waveform at −80 dB."""
    print_header("Method", "Correct", "Verified", *TIMES)
    for method in ("star", "deeppoly"):
        run, first, best = timed(Task("fsdd_waveform", "db", -80), samples, method)
        print_row(method, len(run.rows), run.count(), f"{first:.1f}", f"{best:.1f}")


def long_sequences(samples):
    """`star` on noise_lstm at MFAI 2%, and with each sequence played ten times."""
    task = Task("noise_lstm", "mfai", 0.02)
    short, long = (verify_alone(replace(task, repeats=n), samples, method="star") for n in (1, 10))
    print_header("Steps", "Correct", "Verified", "Mean ms", "Ratio", "Peak MB")
    for run in (short, long):
        steps = len(run.task.load()[1].sequences[0])
        times = f"{run.milliseconds:.1f}", f"{run.milliseconds / short.milliseconds:.1f}"
        print_row(steps, len(run.rows), run.count(), *times, f"{run.megabytes:.0f}")
    check(long.count() >= short.count(), "the long sequences lose a proof")


def demo():
    with redirect_stdout(io.StringIO()):
        return cli.main(["demo"])


def cpu_seconds(*arguments):
    """The CPU time of a run of Python, with that of the processes that it starts."""
    before = os.times()
    subprocess.check_output([sys.executable, *map(str, arguments)])
    after = os.times()
    return after.children_user + after.children_system - sum(before[2:4])


def one_query():
    """One easy query from the command line, in turns with the imports that it cannot avoid."""
    libraries = "import numpy, scipy.sparse, onnx, onnxruntime, numba"
    first = case_studies.vowels().subset([0])
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "one.npz"), x=first.sequences, y=first.labels)
        query = "verify", case_studies.model_path("vowels_lstm"), data, "--perturb", "linf:0.001"
        turns = [
            (
                cpu_seconds("-c", libraries),
                cpu_seconds("-m", "starreach", *query, "--out", Path(folder, str(turn))),
            )
            for turn in range(8)
        ]
    floor, ours = map(median, zip(*turns[1:], strict=True))  # The first turn may compile.
    print_header("Command", "CPU seconds, median of 7", "Ratio")
    print_row(f"`{libraries}`", f"{floor:.2f}", "1")
    print_row("`starreach verify`, one query", f"{ours:.2f}", f"{ours / floor:.2f}")


def start_up(_):
    """Start-up, with the interpreter's own."""
    print_header("Command", "Seconds")
    for arguments in (["-c", "pass"], ["-c", "import starreach"], ["-m", "starreach", "--help"]):
        command = partial(subprocess.check_output, [sys.executable, *arguments])
        print_row(f"`python {subprocess.list2cmdline(arguments)}`", f"{best_seconds(command):.3f}")
    one_query()
    print_header("`starreach demo`", "Seconds", "Kernels compiled")
    for name in ("with the cache as it was", "again"):
        start = timeit.default_timer()
        status, compiled = common.in_new_process(common.compiling, demo)
        print_row(name, f"{timeit.default_timer() - start:.1f}", compiled)
        check(status == 0, "the demo failed")
    check(not compiled, "a second run compiled kernels")


def float32(samples):
    """What `arithmetic="float32"` costs `star`. The loss is over the samples proved without it."""
    tasks = [
        Task("vowels_lstm", "mfsi", 0.9),
        Task("vowels_lstm", "sfai", 0.2),
        Task("vowels_lstm", "sfai", 0.5),
        Task("vowels_lstm", "mfai", 0.05),
        Task("vowels_cnn_lstm", "mfsi", 0.5),
        Task("vowels_cnn_lstm", "mfai", 0.01),
        Task("noise_lstm", "mfsi", 0.9),
        Task("noise_lstm", "sfai", 0.5),
        Task("fsdd_waveform", "db", -90),
        Task("fsdd_waveform", "db", -80),
    ]
    columns = "PR, real", "PR, float32", "Median loss of margin", "ms, real", "ms, float32"
    print_header("Network", "Set", "Correct", *columns)
    for task in tasks:
        real, rounded = runs = [
            verify_alone(task, samples, method="star", arithmetic=arithmetic)
            for arithmetic in ("real", "float32")
        ]
        pairs = zip(real.rows, rounded.rows, strict=True)
        losses = [a.margin_lower - b.margin_lower for a, b in pairs if a.verdict == "verified"]
        print_row(
            *(*task.cells, len(real.rows)),
            *(f"{run.count() / len(run.rows):.1%}" for run in runs),
            f"{np.median(losses):.2g}" if losses else "-",
            *(f"{run.milliseconds:.1f}" for run in runs),
        )


if __name__ == "__main__":
    common.run_sections(__doc__, products, one_step, clips, long_sequences, start_up, float32)
