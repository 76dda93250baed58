"""Transformers: one pass, beside auto_LiRPA's CROWN where it can be imported, and deciding.

It exits with 1 if a bound is above a margin that an attack reached, or a query ends in an error.
The vision Transformers of VNN-COMP are `python benchmarks/vnncomp.py vit --timeout 40`.
"""

import time
from importlib.util import find_spec

import common
import compare
import numpy as np
from common import Task, print_header, print_row

NEAR, FAR = (Task("vowels_transformer", "linf", eps) for eps in (0.005, 0.01))
LSTM = Task("vowels_lstm", "mfai", 0.05)
#: CROWN takes many seconds a sample, and its memory grows with the batch.
CROWN_SAMPLES = 2


def star(task, samples):
    """The run, and the CPU milliseconds of a query. A first run builds the graphs."""
    common.verify(task, samples, method="star")
    began = time.process_time()
    run = common.verify(task, samples, method="star")
    return run, 1000 * (time.process_time() - began) / len(run.rows)


def one_pass(samples):
    """One `star` pass, against that of vowels_lstm."""
    print_header("Network", "Set", "Correct", "Verified", "CPU ms", "Over the LSTM's")
    unit = None
    for task in (LSTM, NEAR, FAR):
        run, milliseconds = star(task, samples)
        unit = unit or milliseconds
        cost = f"{milliseconds:.0f}", f"{milliseconds / unit:.2f}"
        print_row(*task.cells, len(run.rows), run.count(), *cost)


def crown(samples):
    """CROWN on the first samples, one at a time."""
    if not find_spec("auto_LiRPA"):
        print("skipped: auto_LiRPA is not installed")
        return
    print_header("Sample", "CROWN's margin", "ms", "Peak MB", "`star`'s margin", "ms", "Ratio")
    for row in star(NEAR, min(samples or CROWN_SAMPLES, CROWN_SAMPLES))[0].rows:
        [margin], [seconds], _, megabytes = compare.run_peer(NEAR, [row.sample])
        theirs = f"{margin:.2f}", f"{1000 * seconds:.0f}", f"{megabytes:.0f}"
        ours = f"{row.margin_lower:.2f}", f"{1000 * row.seconds:.0f}"
        print_row(row.sample, *theirs, *ours, f"{seconds / row.seconds:.0f}")


def deciding(samples):
    """`auto`, with 10 seconds a query."""
    run = common.verify(FAR, samples, timeout=10)
    survive = sum(common.attack_margins(FAR)[row.sample] > 0 for row in run.rows)
    verdicts = "verified", "falsified", "unknown"
    print_header("Network", "Set", "Survive attack", *map(str.title, verdicts), "Median s")
    median = np.median([row.seconds for row in run.rows])
    print_row(*FAR.cells, survive, *map(run.count, verdicts), f"{median:.2f}")
    print_header("Open sample", "Bound", "Attack")
    for row in run.rows:
        if row.verdict == "unknown":
            attack = common.attack_margins(FAR)[row.sample]
            print_row(row.sample, f"{row.margin_lower:.2f}", f"{attack:.2f}")


if __name__ == "__main__":
    common.run_sections(__doc__, one_pass, crown, deciding)
