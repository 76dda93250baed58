"""The soundness campaign: random networks and sets against high precision (docs/soundness.md)."""

import argparse
import sys
import time
from pathlib import Path

from common import print_header, print_row

sys.path.insert(0, str(Path(__file__).parents[1]))

from joblib import Parallel, delayed

from tests.campaign.runner import CHECKS, Tally, run

BATCH = 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--effort", type=float, default=1.0, help="multiplies each check's share")
    options = parser.parse_args()
    cases, began = range(options.first, options.first + options.cases), time.time()
    batches = [cases[at : at + BATCH] for at in range(0, len(cases), BATCH)]
    tasks = (delayed(run)(options.seed, batch, effort=options.effort) for batch in batches)
    total = Tally()
    for tally in Parallel(options.jobs, return_as="generator")(tasks):
        total += tally
        for line in tally.escapes + tally.crashes:
            print(line, flush=True)
        print(f"{total.cases:,} cases in {time.time() - began:.0f} s", file=sys.stderr)
    print_header("Check", "Runs", "With a finite bound")
    for name in CHECKS:
        print_row(name, f"{total.runs[name]:,}", f"{total.bounded[name]:,}")
    print(
        f"\n{total.cases:,} cases, {total.points:,} points, {total.seconds:.0f} s of CPU: "
        f"{len(total.escapes)} escapes, {len(total.crashes)} crashes"
    )
    return 1 if total.escapes or total.crashes else 0


if __name__ == "__main__":
    sys.exit(main())
