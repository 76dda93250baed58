"""`starreach compare`: the proofs that a second run lost and gained, as a gate for CI."""

import argparse
from pathlib import Path

from starreach.cli.terminal import complain, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", type=Path, help="the baseline's results folder")
    parser.add_argument("after", metavar="AFTER", type=Path, help="the folder to judge")
    parser.add_argument(
        "--fail-on-loss",
        action="store_true",
        help="exit with 3 if BEFORE has any proof that AFTER lacks",
    )


def run(arguments: argparse.Namespace) -> int:
    from starreach.reports.comparison import Comparison

    comparison = Comparison(arguments.before, arguments.after)
    say(f"before: {arguments.before}", f"after:  {arguments.after}", *comparison.claims(), "")
    print(f"{comparison.table().to_text()}\n")
    for heading, pairs in ("lost", comparison.lost), ("gained", comparison.gained):
        if pairs:
            print(f"{heading}:\n{comparison.listing(pairs).to_text()}\n")
    say(comparison.after.legend[0], *(f"note: {note}" for note in comparison.notes()))
    lost, missing = len(comparison.lost), len(comparison.not_repeated)
    absent = f", {missing} proved before but not run after" if missing else ""
    print(f"in all: {lost} lost, {len(comparison.gained)} gained{absent}")
    if arguments.fail_on_loss and (lost or missing):
        complain(f"{lost} lost{absent}")
        return 3
    return 0
