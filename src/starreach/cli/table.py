"""`starreach table`: results folders side by side, with ε by perturbation, for a paper."""

import argparse
from pathlib import Path

from starreach.base.errors import InputError
from starreach.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", metavar="DIR", type=Path, nargs="+", help="a results folder for each model")
    add("--names", nargs="+", metavar="NAME", help="the models' headings (default: the folders')")
    add(
        "--columns",
        nargs="+",
        default=["pr", "seconds"],
        metavar="C",
        help="of pr, proved, not_refuted, accuracy and seconds (default: pr seconds)",
    )
    add("--out", metavar="FILE", type=Path, help="also write the table as a .md or .tex file")
    add("--booktabs", action="store_true", help="use the rules of LaTeX's booktabs package")


def run(arguments: argparse.Namespace) -> int:
    from starreach.reports.comparison import opened_report, pr_table

    folders, out = arguments.folders, arguments.out
    names = arguments.names or [folder.resolve().name for folder in folders]
    if not len(set(names)) == len(names) == len(folders):
        raise InputError("give each folder a name of its own, with --names")
    suffix = out and out.suffix.lower()
    if suffix not in (None, ".md", ".tex"):
        raise InputError(f"cannot write {out}: its name must end in .md or .tex")
    if arguments.booktabs and suffix != ".tex":
        raise InputError("--booktabs needs --out FILE.tex")
    reports = dict(zip(names, map(opened_report, folders), strict=True))
    is_named = arguments.names or len(folders) > 1
    table = pr_table(reports if is_named else reports[names[0]], arguments.columns)
    if suffix == ".tex":
        table.to_latex(out, booktabs=arguments.booktabs)
    elif suffix == ".md":
        table.to_markdown(out)
    print(f"{table.to_text()}\n")
    say("PR is percentage robustness. A range runs from the share proved to that not refuted.")
    for name, report in reports.items():
        for note in report.notes:
            say(f"note on {name}: {note}")
    if out:
        say(f"wrote {out}")
    return 0
