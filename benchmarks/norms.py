"""Noise with a budget of energy, and front ends whose errors share one.

It exits with 1 if a bound is above a margin that an attack reached, a query ends in an error, a
counterexample leaves its ball or does not replay, or CROWN proves more than the star. Counts that
depend on the machine's speed are only printed.
"""

from importlib.util import find_spec
from statistics import median

import common
import numpy as np
import streams
from common import Task, check, print_header, print_row, verify

import starreach as sr

VERDICTS = "verified", "falsified", "unknown"
RADII = 0.05, 0.1, 0.15
#: Silero's outputs must stay within this, and the search for the loudest noise has these ends.
TOLERANCE, QUIETEST, LOUDEST = 0.1, -128, -96


def _replayed(run):
    path, data = run.task.load()
    outputs = common.onnxruntime_outputs(path, run.counterexamples.values())
    for (sample, found), y in zip(run.counterexamples.items(), outputs, strict=True):
        x = data.sequences[sample].astype(np.float32).astype(float)
        inside = np.linalg.norm(found[0] - x) <= np.linalg.norm(x) * 10 ** (run.task.eps / 20)
        check(inside and y.argmax() != data.labels[sample], f"{run.task}: sample {sample}")


def snr(samples):
    """Prover's FSDD under any noise down to a signal-to-noise ratio: `auto` in 2 seconds."""
    print_header("Set", "Correct", *map(str.capitalize, VERDICTS), "Mean s")
    for db in (-80, -70, -60, -50, -40, -30):
        run = verify(task := Task("fsdd_waveform", "snr", db), samples, timeout=2)
        _replayed(run)
        seconds = f"{run.milliseconds / 1000:.2f}"
        print_row(task.cells[1], len(run.rows), *map(run.count, VERDICTS), seconds)


def _crown(task, chosen):
    import crown  # Only the peer's process is to hold PyTorch.

    path, data = task.load()
    points = [data.sequences[i].astype(np.float32) for i in chosen]
    logits = common.onnxruntime_outputs(path, [x[None] for x in points])
    queries = list(zip(points, points, data.labels[chosen], logits, strict=True))
    return crown.bound(path, queries, task.eps)[:2]


def l2(samples):
    """vowels_lstm in a 2-ball, beside auto_LiRPA's CROWN with norm 2 if that can be imported."""
    print_header("Set", "Correct", "Method", "Verified", "Mean ms", "CROWN's ms / ours")
    for radius in RADII:
        task, peer = Task("vowels_lstm", "l2", radius), None
        runs = {method: verify(task, samples, method=method) for method in ("star", "deeppoly")}
        chosen = [row.sample for row in runs["star"].rows]
        start = task.cells[1], len(chosen)
        if find_spec("auto_LiRPA"):
            margins, seconds = common.in_new_process(_crown, task, chosen)
            peer = 1000 * seconds.mean()
            print_row(*start, "CROWN", (margins > 0).sum(), f"{peer:.0f}", "-")
            check(runs["star"].count() >= (margins > 0).sum(), f"{task}: CROWN proves more")
        for method, run in runs.items():
            ratio = f"{peer / run.milliseconds:.0f}" if peer else "-"
            print_row(*start, method, run.count(), f"{run.milliseconds:.1f}", ratio)


def silero(samples):
    """Silero over one second: the loudest `db` at which `star` keeps every output within 0.1."""
    print_header("Clip", "Loudest dB")
    vad, data, levels = streams.silero(), streams.clips(samples), []
    options = {"tolerance": TOLERANCE, "method": "star", "timeout": 600}
    for clip in range(len(data)):
        low, high = QUIETEST - 1, LOUDEST
        while high - low > 1:
            middle = (low + high + 1) // 2
            (row,) = sr.verify(vad, data, sr.Decibel(middle), samples=[clip], **options).rows
            check(row.verdict != "error", f"Silero, clip {clip}: {row.note}")
            low, high = (middle, high) if row.verdict == "verified" else (low, middle)
        levels.append(low)
        print_row(clip, low if low >= QUIETEST else f"under {QUIETEST}")
    print_row("Median", median(levels))


if __name__ == "__main__":
    common.run_sections(__doc__, snr, l2, silero)
