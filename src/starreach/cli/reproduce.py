"""`starreach reproduce`: the experiments of the FMAS or the DAC paper, as a Markdown page."""

import argparse
from dataclasses import replace
from pathlib import Path

from starreach.base.errors import InputError
from starreach.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paper", choices=("fmas", "dac"))
    parser.add_argument(
        "--quick", action="store_true", help="a part of each test set: minutes, not up to an hour"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("results"), metavar="DIR", help="default: results"
    )
    parser.add_argument(
        "--jobs", type=int, default=-1, metavar="N", help="worker processes; default: every core"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="for a query of auto",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--data", type=Path, metavar="FOLDER", help="dac: FSDD's folder; default: download it"
    )
    source.add_argument(
        "--synthetic", action="store_true", help="dac: synthesised digits, which need no download"
    )


def run(arguments: argparse.Namespace) -> int:
    from starreach.datasets import case_studies, speech
    from starreach.engines.settings import Settings
    from starreach.papers import dac, fmas
    from starreach.papers.write_up import WriteUp

    paper = fmas if arguments.paper == "fmas" else dac
    setting = paper.QUICK if arguments.quick else paper.FULL
    if arguments.timeout is not None:
        setting = replace(setting, timeout=Settings(timeout=arguments.timeout).timeout)
    page = WriteUp(arguments.paper, arguments.out, setting, arguments.jobs)
    if paper is fmas:
        if arguments.data or arguments.synthetic:
            raise InputError("the data of fmas is bundled; --data and --synthetic are for dac")
        fmas.reproduce(page)
    elif arguments.synthetic:
        # By digit, as FSDD is, so that the quick setting meets every one.
        clips = case_studies.synthetic_digits(30)
        by_digit = clips.subset(sorted(range(len(clips)), key=clips.names.__getitem__))
        dac.reproduce(page, by_digit, " --synthetic")
    else:
        try:
            test = speech.fsdd(arguments.data)
        except InputError as error:
            raise InputError(
                f"{error} (--data takes FSDD's folder; --synthetic needs none)"
            ) from error
        dac.reproduce(page, test)
    say("", f"tables and figures: {page.finish()}")
    if page.errors:
        print(f"{page.errors} queries ended in an error; the results folders say why")
    return int(page.errors > 0)
