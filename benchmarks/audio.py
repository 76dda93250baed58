"""Certify Prover's two speech models from the waveform, 100 clips each.

It exits with 1 if a bound is above a margin that an attack reached, a query ends in an error, or a
count is under its floor. Time and memory are only printed.
"""

import common
from common import Task, check, print_header, print_row, verify_alone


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


if __name__ == "__main__":
    common.run_sections(__doc__, fsdd, gsc)
