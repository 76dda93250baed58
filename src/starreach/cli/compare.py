"""starreach compare"""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", type=Path, help="the baseline's results folder")
    parser.add_argument("after", metavar="AFTER", type=Path, help="the folder to judge")
    parser.add_argument(
        "--fail-on-loss",
        action="store_true",
        help="exit with 3 if BEFORE has any proof that AFTER lacks",
    )


def run(arguments: argparse.Namespace) -> int:
    from starreach.base.text import one_line
    from starreach.reports.comparison import Comparison

    comparison = Comparison(arguments.before, arguments.after)
    print(f"before: {arguments.before}\nafter:  {arguments.after}\n")
    print(f"{comparison.table().to_text()}\n")
    for heading, pairs in ("lost", comparison.lost), ("gained", comparison.gained):
        if pairs:
            print(f"{heading}:\n{comparison.listing(pairs).to_text()}\n")
    for note in comparison.notes():
        print(f"note: {one_line(note)}")
    lost, missing = len(comparison.lost), len(comparison.not_repeated)
    absent = f", {missing} proved before but not run after" if missing else ""
    print(f"in all: {lost} lost, {len(comparison.gained)} gained{absent}")
    if arguments.fail_on_loss and (lost or missing):
        print(f"starreach: {lost} lost{absent}", file=sys.stderr)
        return 3
    return 0
