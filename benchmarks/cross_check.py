"""What the runtime cross-check adds to the `star` queries that end in a proof."""

import time
from unittest import mock

import common
from common import Task

from starreach.engines import decide
from starreach.studies.cross_check import CrossCheck

TASKS = [
    *(Task(name, "mfai", 0.05) for name in ("noise_lstm", "vowels_lstm", "vowels_cnn_lstm")),
    Task("fsdd_waveform", "db", -90),
    Task("vowels_lstm", "sfsi", 0.5),
]


def timed(function, seconds):
    """`function`, which now adds the CPU time of each proof to the list."""

    def call(*arguments):
        start = time.process_time()
        outcome = function(*arguments)
        if outcome.verdict == "verified":
            seconds.append(time.process_time() - start)
        return outcome

    return call


def cost(limit):
    """CPU time for each proof."""
    common.print_header("network", "set", "proofs", "star", "cross-check", "share")
    for task in TASKS:
        # The first run loads kernels and lowers each length, which is no part of a query.
        for _ in range(2):
            star, check = [], []
            with (
                mock.patch.object(decide, "decide", timed(decide.decide, star)),
                mock.patch.object(CrossCheck, "confirm", timed(CrossCheck.confirm, check)),
            ):
                common.verify(task, limit or 20, method="star")
        means = (f"{1e3 * sum(seconds) / len(star):.1f} ms" for seconds in (star, check))
        common.print_row(*task.cells, len(star), *means, f"{sum(check) / sum(star):.0%}")


if __name__ == "__main__":
    common.run_sections(__doc__, cost)
