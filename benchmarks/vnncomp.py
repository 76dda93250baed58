"""VNN-COMP 2021's ACAS Xu and ERAN sigmoid instances, against the entrants' answers.

python benchmarks/vnncomp.py acasxu [--every 9] [--jobs 2] [--timeout 30] [--verbose]
python benchmarks/vnncomp.py eran_sigmoid --timeout 10
"""

import argparse
import csv
import sys
import time
from collections import Counter

from common import peak_megabytes, print_header, print_row, shared

import starreach as sr

#: nnenum's CPU seconds for every ninth ACAS Xu instance, recorded on the same kind of machine.
NNENUM_SECONDS = 61


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=["acasxu", "eran_sigmoid"], nargs="?", default="acasxu")
    parser.add_argument("--every", type=int, default=1, help="take every nth, from the first")
    parser.add_argument("--timeout", type=float, help="default: each instance's own")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="print a row for each instance")
    arguments = parser.parse_args()

    folder = shared() / "public" / arguments.suite
    with open(folder / "expected.csv") as file:
        expected = {(row["onnx"], row["vnnlib"]): row["expected"] for row in csv.DictReader(file)}
    with open(folder / "instances.csv") as file:
        instances = list(csv.reader(file))[:: arguments.every]

    def run(network, prop, timeout):
        timeout = arguments.timeout or float(timeout)
        return sr.verify_vnnlib(
            folder / network, folder / prop, timeout=timeout, jobs=arguments.jobs
        )

    run(*instances[0])  # imports and compiles
    answers, wrong, seconds, began = Counter(), 0, [], time.process_time()
    if arguments.verbose:
        print_header("Network", "Property", "Expected", "Answer", "Seconds")
    for network, prop, timeout in instances:
        result, truth = run(network, prop, timeout), expected[network, prop]
        answers[result.answer] += 1
        wrong += {result.answer, truth} == {"sat", "unsat"}
        seconds.append(result.seconds)
        if arguments.verbose:
            print_row(network, prop, truth, result.answer, f"{result.seconds:.2f}")

    cpu = time.process_time() - began
    kinds = ["unsat", "sat", "unknown", "timeout"]
    print_header("Instances", *kinds, "Wrong", "Slowest (s)", "Total (s)", "CPU (s)", "Peak (MB)")
    figures = [f"{value:.1f}" for value in (max(seconds), sum(seconds), cpu)]
    print_row(
        len(instances), *(answers[k] for k in kinds), wrong, *figures, round(peak_megabytes())
    )
    if (arguments.suite, arguments.every) == ("acasxu", 9):
        print(f"\nnnenum's recorded CPU time on these instances is {NNENUM_SECONDS} s.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
