"""How `starreach verify` scales: the speed-up of --jobs 2, and memory at ten times the samples.

Run it on a machine with two idle cores. It uses the bundled vowel LSTM and its whole test set.
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import numpy as np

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


def main(folder):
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
