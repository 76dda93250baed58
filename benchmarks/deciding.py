"""What `auto` decides in 10 seconds a query on one core.

It exits with 1 if a bound is above a margin that an attack reached, a query ends in an error, a
known counterexample is missed, or one of ours does not replay. The verified counts depend on the
machine's speed, so they are only printed.
"""

from collections import Counter

import common
import numpy as np
from common import Task, check, print_header, print_row, verify

TIMEOUT = 10
FLOORS = {
    Task("vowels_lstm", "sfai", 0.2): 28,
    Task("vowels_lstm", "sfai", 0.5): 15,
    Task("vowels_lstm", "mfai", 0.05): 26,
    Task("vowels_lstm", "mfai", 0.1): 10,
    Task("noise_lstm", "sfai", 0.5): 24,
    Task("fsdd_waveform", "db", -80): 85,
    Task("fsdd_waveform", "db", -70): 66,
}


def replayed(run):
    """How many counterexamples lie in their set and change onnxruntime's answer."""
    path, data = run.task.load()
    found, count = run.counterexamples, 0
    outputs = common.onnxruntime_outputs(path, found.values())
    for (sample, x), y in zip(found.items(), outputs, strict=True):
        box = run.task.perturbation.box(data.sequences[sample].astype(np.float32))
        inside = ((box.lower <= x[0]) & (x[0] <= box.upper)).all()
        count += bool(inside and y.argmax() != data.labels[sample])
    check(count == len(found), f"{run.task}: {len(found) - count} counterexamples do not replay")
    return count


def stages(run, verdict):
    counts = Counter(row.stage for row in run.rows if row.verdict == verdict)
    return ", ".join(f"{stage} {count}" for stage, count in counts.most_common()) or "-"


def verdicts(samples):
    """The verdicts. The ceiling is the number that the recorded attack left standing."""
    print_header(
        *("Network", "Set", "Correct", "Verified", "Falsified", "Unknown", "Floor", "Ceiling"),
        *("Verified by", "Falsified by", "Mean s", "Longest s"),
    )
    for task, floor in FLOORS.items():
        run, margins = verify(task, samples, timeout=TIMEOUT), common.attack_margins(task)
        replayed(run)
        print_row(
            *(*task.cells, len(run.rows), *map(run.count, ("verified", "falsified", "unknown"))),
            "-" if samples else floor,
            sum(margins[row.sample] > 0 for row in run.rows),
            *(stages(run, "verified"), stages(run, "falsified")),
            f"{run.milliseconds / 1000:.2f}",
            f"{max(row.seconds for row in run.rows):.2f}",
        )


def counterexamples(samples):
    """The correctly classified samples that the recorded attack broke."""
    print_header("Network", "Set", "Broken", "Falsified", "Replayed", "Mean s", "Longest s")
    correct = common.recorded(common.ATTACKS[0], "correct")
    for task, margins in common.recorded(common.ATTACKS[0], "attack_margin").items():
        broken = [i for i, margin in margins.items() if margin < 0 and correct[task][i]][:samples]
        if not broken:
            continue
        run = verify(task, samples=broken, timeout=TIMEOUT)
        missed = sorted(set(broken) - set(run.counterexamples))
        check(not missed, f"{task}: samples {missed} are not falsified")
        times = f"{run.milliseconds / 1000:.2f}", f"{max(row.seconds for row in run.rows):.2f}"
        print_row(*task.cells, len(broken), run.count("falsified"), replayed(run), *times)


if __name__ == "__main__":
    common.run_sections(__doc__, verdicts, counterexamples)
