"""The soundness campaigns (docs/soundness.md). The exit status is 1 on any finding.

python benchmarks/campaign.py --cases 5000    the engines, against high precision
python benchmarks/campaign.py --files 2000    ONNX files end to end, against onnxruntime
python benchmarks/campaign.py --files 500 --tflite    float TFLite files, against LiteRT
python benchmarks/campaign.py --files 300 --quantised    quantised files, against dense grids
"""

import argparse
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

from common import print_header, print_row

sys.path.insert(0, str(Path(__file__).parents[1]))

from joblib import Parallel, delayed

from tests.campaign import runner as engines
from tests.campaign.files import runner as files

BATCH = 500


def total_of(run, count, options):
    """The sum of the batches' tallies. Findings are printed as they come."""
    indices, began, total = range(options.first, options.first + count), time.time(), None
    batches = [indices[at : at + BATCH] for at in range(0, count, BATCH)]
    tasks = (delayed(run)(options.seed, batch) for batch in batches)
    for k, tally in enumerate(Parallel(options.jobs, return_as="generator")(tasks), 1):
        total = total + tally if total else tally
        for line in tally.findings:
            print(line, flush=True)
        print(f"{min(k * BATCH, count):,} in {time.time() - began:.0f} s", file=sys.stderr)
    return total


def check_engines(options):
    total = total_of(partial(engines.run, effort=options.effort), options.cases, options)
    print_header("Check", "Runs", "With a finite bound")
    for name in engines.CHECKS:
        print_row(name, f"{total.runs[name]:,}", f"{total.bounded[name]:,}")
    print(
        f"\n{total.cases:,} cases, {total.points:,} points, {total.seconds:.0f} s of CPU: "
        f"{len(total.escapes)} escapes, {len(total.crashes)} crashes"
    )
    return total


def check_files(options):
    run = files.run
    if options.tflite:
        from tests.campaign.files.tflite import random_tflite

        run = partial(run, only=["verify"], draw=random_tflite)
    if options.quantised:
        from tests.campaign.files.quantised import run
    total = total_of(run, options.files, options)
    print_header("Question", "Refuted by a known point", "Answer", "Count")
    for (question, refuted, answer), count in sorted(total.answers.items()):
        print_row(question, "yes" if refuted else "no", answer, f"{count:,}")
    print_header("Refusals", "First file", "Reason")
    first = dict(reversed(total.refusals))
    for reason, count in Counter(reason for reason, _ in total.refusals).most_common():
        print_row(count, first[reason], reason[:160])
    print(
        f"\n{total.files:,} files, {total.seconds:.0f} s of CPU: "
        f"{len(total.false)} false verdicts, "
        f"{len(total.stopped)} proofs stopped by the cross-check, {len(total.crashes)} crashes, "
        f"{len(total.refusals):,} questions refused"
    )
    return total


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--cases", type=int, default=5000)
    size.add_argument("--files", type=int)
    parser.add_argument("--tflite", action="store_true", help="with --files, draw TFLite files")
    parser.add_argument("--quantised", action="store_true", help="with --files, draw int8 files")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the first case's or file's number")
    parser.add_argument("--effort", type=float, default=1.0, help="multiplies each check's share")
    options = parser.parse_args()
    return 1 if (check_files if options.files else check_engines)(options).findings else 0


if __name__ == "__main__":
    sys.exit(main())
