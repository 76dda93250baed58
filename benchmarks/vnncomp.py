"""VNN-COMP's instances, against the entrants' answers.

python benchmarks/vnncomp.py acasxu [--every 9] [--jobs 2] [--timeout 30] [--verbose]
python benchmarks/vnncomp.py acasxu --every 9 --nnenum PYTHON
python benchmarks/vnncomp.py eran_sigmoid --timeout 10
python benchmarks/vnncomp.py 2024 [--skip vit] [--recorded timeout] [--match cardinality]
python benchmarks/vnncomp.py tll nn4sys

The exit status is 1 on a wrong answer, or on an overrun: a run that ends later than its time-out by
over a second and over 10%.
"""

import argparse
import csv
import sys
import time
from collections import Counter
from pathlib import Path

import peers
from common import peak_megabytes, print_header, print_row, public

import starreach as sr

SUITES_2021 = ["acasxu", "eran_sigmoid"]
SUITES_2024 = ["collins_rul", "dist_shift", "safenlp", "tll", "vit", "nn4sys"]
ANSWERS = ["unsat", "sat", "unknown", "timeout", "refused"]


def instances(suite):
    """Rows with the files' paths, the `expected` answer, a `timeout` and the `recorded` answer."""
    folder = public(suite if suite in SUITES_2021 else "vnncomp")
    with open(folder / "expected.csv") as file:
        rows = [row for row in csv.DictReader(file) if row.get("suite", suite) == suite]
    if suite in SUITES_2021:
        known = {(row["onnx"], row["vnnlib"]): row for row in rows}
        with open(folder / "instances.csv") as file:
            rows = [
                known[onnx, prop] | {"timeout": limit} for onnx, prop, limit in csv.reader(file)
            ]
    return [
        {
            "files": (folder / row["onnx"], folder / row["vnnlib"]),
            "expected": row["expected"],
            "timeout": float(row.get("timeout", 30)),
            "recorded": row.get("starreach_900839c"),
        }
        for row in rows
    ]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, suites = parser.add_argument, [*SUITES_2021, *SUITES_2024]
    add("suites", nargs="*", choices=[*suites, "2024"], default="acasxu")
    add("--skip", nargs="+", choices=suites, default=[], help="suites to leave out")
    add("--recorded", nargs="+", help="only those for which version 0.1.0 gave these answers")
    add("--match", default="", help="only those with this text in the property's name")
    add("--every", type=int, default=1, help="take every nth, from the first")
    add("--timeout", type=float, help="default: each instance's own, or 30 for the 2024 suites")
    add("--jobs", type=int, default=1)
    add("--verbose", action="store_true", help="print a row for each instance")
    peers.add_nnenum_option(parser)
    arguments = parser.parse_args()
    named = [arguments.suites] if isinstance(arguments.suites, str) else arguments.suites
    arguments.suites = [s for name in named for s in (SUITES_2024 if name == "2024" else [name])]
    return arguments


def run(files, timeout, jobs):
    """The answer, and the seconds by the wall clock."""
    began = time.perf_counter()
    try:
        answer = sr.verify_vnnlib(*files, timeout=timeout, jobs=jobs).answer
    except sr.UnsupportedError:
        answer = "refused"
    return answer, time.perf_counter() - began


def print_nnenum(arguments, chosen, cpu):
    """nnenum on the instances that took starreach `cpu` seconds."""
    answers, seconds = Counter(), []
    print_header("Network", "Property", "Expected", "nnenum", "CPU (s)")
    for row in chosen:
        peer = peers.nnenum(arguments.nnenum, row["files"], arguments.timeout or row["timeout"])
        answers[peer.answer] += 1
        answers["wrong"] += {peer.answer, row["expected"]} == {"sat", "unsat"}
        seconds.append(peer.seconds)
        names = (path.name for path in row["files"])
        print_row(*names, row["expected"], peer.answer, f"{peer.seconds:.2f}")

    counted, total = ["unsat", "sat", "unknown", "timeout", "wrong"], sum(seconds)
    starts = len(chosen) * peers.nnenum_start(arguments.nnenum)
    print_header("Peer", *counted, "CPU (s)", "With start-ups (s)", "CPU over starreach's")
    figures = (f"{value:.1f}" for value in (total, total + starts, total / cpu))
    print_row("nnenum", *(answers[k] for k in counted), *figures)


def main():
    arguments = parse_arguments()
    chosen = [
        row
        for suite in arguments.suites
        if suite not in arguments.skip
        for row in instances(suite)
        if arguments.match in row["files"][1].name
        and (not arguments.recorded or row["recorded"] in arguments.recorded)
    ][:: arguments.every]
    if not chosen:
        sys.exit("no instance passes these filters")

    run(instances("acasxu")[0]["files"], 3, arguments.jobs)  # imports and compiles
    answers, seconds, began = Counter(), [], time.process_time()
    if arguments.verbose:
        print_header("Network", "Property", "Expected", "Answer", "Seconds", "CPU (s)")
    for row in chosen:
        timeout, before = arguments.timeout or row["timeout"], time.process_time()
        answer, wall = run(row["files"], timeout, arguments.jobs)
        answers[answer] += 1
        answers["wrong"] += {answer, row["expected"]} == {"sat", "unsat"}
        answers["overruns"] += (overran := wall > timeout + max(1, timeout / 10))
        seconds.append(wall)
        if arguments.verbose or overran:
            names = (Path(path).name for path in row["files"])
            cpu, note = time.process_time() - before, " (overrun)" if overran else ""
            print_row(*names, row["expected"], answer, f"{wall:.2f}{note}", f"{cpu:.2f}")

    cpu, counted = time.process_time() - began, [*ANSWERS, "wrong", "overruns"]
    print_header("Instances", *counted, "Slowest (s)", "Total (s)", "CPU (s)", "Peak (MB)")
    figures = [f"{value:.1f}" for value in (max(seconds), sum(seconds), cpu)]
    print_row(len(chosen), *(answers[k] for k in counted), *figures, round(peak_megabytes()))
    if arguments.nnenum:
        print_nnenum(arguments, chosen, cpu)
    return 1 if answers["wrong"] or answers["overruns"] else 0


if __name__ == "__main__":
    sys.exit(main())
