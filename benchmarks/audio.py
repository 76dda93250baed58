"""Certify Prover's two speech models from the waveform, 100 clips each.

It exits with 1 if a bound is above a margin that an attack reached, a query ends in an error, or a
count is under its floor. Time and memory are only printed.

python benchmarks/audio.py --only prover --prover PYTHON FOLDER [--samples 3]
"""

import time

import common
import peers
from common import Task, check, print_header, print_row, verify_alone

import starreach as sr

OPTIONS = common.parser(__doc__)
peers.add_prover_option(OPTIONS)


def table(network, floors, samples):
    """`floors` has, for each noise level, the fewest clips that `deeppoly` must prove."""
    counts = "Correct", "Verified", "Floor", "Not refuted", "Bounds above an attack"
    print_header("Network", "Set", *counts, "Mean s", "Peak MB")
    for db, floor in floors.items():
        task = Task(network, "db", db)
        run, margins = verify_alone(task, samples, method="deeppoly"), common.attack_margins(task)
        attacked = "-", "-"
        if margins:
            attacked = sum(margins[row.sample] > 0 for row in run.rows), len(run.unsound)
        cost = f"{run.milliseconds / 1000:.3f}", f"{run.megabytes:.0f}"
        print_row(*task.cells, len(run.rows), run.count(), floor or "-", *attacked, *cost)
        check(samples or run.count() >= floor, f"{task}: under the floor of {floor}")


def fsdd(samples):
    """`deeppoly` on spoken digits."""
    table("fsdd_waveform", {-90: 90, -80: 82, -70: 41}, samples)


def gsc(samples):
    """`deeppoly` on Speech Commands."""
    table("gsc_waveform", dict.fromkeys((-110, -100, -90, -80), 0), samples)


def prover(samples):
    """`deeppoly` beside Prover's `lp` on the first spoken digits at −80 dB, by CPU time."""
    if not (installation := OPTIONS.parse_args().prover):
        print("skipped: it needs --prover")
        return
    task, count = Task("fsdd_waveform", "db", -80), samples or peers.PROVER_CLIPS
    options = {"method": "deeppoly", "classes": "0..9"}
    common.verify(task, count, **options)  # loads the kernels, and checks the bounds
    path, data = task.load(count)
    model, ours, theirs = sr.load_model(path), [], []  # loaded anew, so that building is timed
    print_header("Clip", "starreach", "CPU (s)", "Prover", "CPU (s)", "Ratio")
    for index, peer in enumerate(peers.prover(*installation, task.eps, count)):
        clip, began = data.subset([index]), time.process_time()
        (row,) = sr.verify(model, clip, task.perturbation, jobs=1, **options).rows
        ours.append(peers.Outcome(row.verdict, time.process_time() - began))
        theirs.append(peer)
        print_pair(index, ours[-1], peer)
    print_pair("Mean", peers.summary(ours), peers.summary(theirs))


def print_pair(name, ours, peer):
    cells = ours.answer, f"{ours.seconds:.3f}", peer.answer, f"{peer.seconds:.1f}"
    print_row(name, *cells, f"{peer.seconds / ours.seconds:.0f}")


if __name__ == "__main__":
    common.run_sections(__doc__, fsdd, gsc, prover, options=OPTIONS)
