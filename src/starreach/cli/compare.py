"""`starreach compare`: the proofs that a second run lost and gained, as a gate for CI."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from starreach.base.errors import InputError
from starreach.cli.terminal import complain, say

if TYPE_CHECKING:
    from starreach.reports.comparison import Comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "the baseline's results folder or sign-off"
    parser.add_argument("before", metavar="BEFORE", type=Path, help=text)
    parser.add_argument("after", metavar="AFTER", type=Path, help="the folder to judge")
    parser.add_argument("--out", metavar="FILE.html", type=Path, help="write a page for a reviewer")
    parser.add_argument(
        "--fail-on-loss",
        action="store_true",
        help="exit with 3 if AFTER lacks any proof of BEFORE, or no longer meets a requirement",
    )


def run(arguments: argparse.Namespace) -> int:
    from starreach.reports.changes import Changes

    if (out := arguments.out) and out.suffix.lower() != ".html":
        raise InputError(f"cannot write {out}: its name must end in .html")
    changes = Changes(arguments.before, arguments.after)
    if out:
        changes.to_html(out)
    say(f"before: {arguments.before}", f"after:  {arguments.after}")
    for each in changes.requirements:
        if each.name:
            old, new = (side.outcome if side else "absent" for side in (each.before, each.after))
            say("", f"{each.name}: {old} before, {new} after; {each.summary}")
        if each.comparison is not None:
            _show(each.comparison, whole_claim=not each.name)
    say(f"in all: {changes.summary}", *([f"wrote {out}"] if out else []))
    if arguments.fail_on_loss and changes.has_loss:
        complain(changes.summary)
        return 3
    return 0


def _show(comparison: "Comparison", whole_claim: bool) -> None:
    """Print two runs side by side, under their claims or under what differs between those."""
    say(*(comparison.claims() if whole_claim else comparison.differences()), "")
    print(f"{comparison.table().to_text()}\n")
    for heading, pairs in ("lost", comparison.lost), ("gained", comparison.gained):
        if pairs:
            print(f"{heading}:\n{comparison.listing(pairs).to_text()}\n")
    for line in comparison.after.legend[:whole_claim] + [f"note: {n}" for n in comparison.notes()]:
        say(line)
