"""Builds perturbations from --perturb, --eps and the flags that each kind declares.

No kind is known here by name. Each brings its flags in its `Description`.
"""

import argparse
import re
from collections import defaultdict
from functools import reduce
from typing import Any, NamedTuple

from starreach.base.errors import InputError
from starreach.cli.arguments import group, section
from starreach.perturbations import KINDS, Perturbation
from starreach.perturbations.description import Flag

_PERTURB_HELP = (
    "one or more of the kinds below; KIND:E has an eps of its own, and + chains kinds, as in "
    "gain:6+hum:-20"
)
_EPS_HELP = "the sizes to try, in each kind's own unit, as in 5%%, 0.01, -20dB or 2"
_KINDS_TITLE = "kinds of perturbation (eps is the size)"


class _Link(NamedTuple):
    """One kind in a chain, with the text of its own ε if it has one."""

    kind: str
    eps: str | None


def _chain(text: str) -> list[_Link]:
    parts = []
    for word in re.split(r"\+(?![\d.])", text.lower()):  # 1e+2 is a number
        kind, colon, eps = word.partition(":")
        if kind.strip() not in KINDS:
            raise argparse.ArgumentTypeError(
                f"invalid choice: {kind!r} (choose from {', '.join(KINDS)})"
            )
        parts.append(_Link(kind.strip(), eps if colon else None))
    return parts


def _flags() -> dict[str, dict[str, Flag]]:
    """Return the kinds' flags by name, and then by the kind that takes each."""
    flags: defaultdict[str, dict[str, Flag]] = defaultdict(dict)
    for name, kind in KINDS.items():
        for flag in kind.description.flags:
            flags[flag.name][name] = flag
    return flags


def _listed(kinds: Any) -> str:
    *others, last = kinds
    return f"{', '.join(others)} and {last}" if others else str(last)


def _defined(kind: str) -> str:
    """Return the line of `--help` that defines a kind, with the unit of its ε."""
    about = KINDS[kind].description
    size = "eps" if about.unit in ("", "%") else f"eps {about.unit}"
    return f"{kind:<11} {about.definition.replace('ε', size)}{' (SNR -eps)' * about.snr}"


def add_perturbations(
    parser: argparse.ArgumentParser, eps_help: str = _EPS_HELP, required: bool = True
) -> None:
    """Add --perturb, --eps and each kind's flags, under a line that defines each kind."""
    add = group(parser, _KINDS_TITLE)
    many = {"nargs": "+", "action": "extend"}
    add("--perturb", type=_chain, metavar="KIND", required=required, help=_PERTURB_HELP, **many)
    add("--eps", metavar="E", help=eps_help, **many)
    section(parser, _KINDS_TITLE).description = "\n".join(map(_defined, KINDS))
    for name, takers in _flags().items():
        parsing = dict(next(iter(takers.values())).parsing)
        add(f"--{name}", **parsing | {"help": f"for {_listed(takers)}: {parsing['help']}"})


def parse_eps(text: str, kind: str) -> float:
    """Read ε in the unit of this kind."""
    about = KINDS[kind].description
    try:
        return about.parse(text)
    except (ArithmeticError, ValueError):
        raise InputError(f"cannot read --eps {text} for {kind}: it is {about.example}") from None


def _keywords(kind: str, given: dict[str, Any]) -> dict[str, Any]:
    """Turn the given flags of a kind into its keyword arguments."""
    keywords: dict[str, Any] = {}
    for flag in KINDS[kind].description.flags:
        if flag.name in given:
            value = given[flag.name]
            keywords |= flag.keywords(value) if flag.keywords else {flag.name: value}
        elif flag.required:
            what = f"{flag.parsing['metavar']}: {flag.parsing['help']}"
            raise InputError(f"--perturb {kind} needs --{flag.name} {what}")
    return keywords


def _made(part: _Link, given: dict[str, Any], texts: list[str], guess: bool) -> list[Perturbation]:
    """Build a kind at its own ε, or else at each ε in `texts`, or else at its default."""
    kind: Any = KINDS[part.kind]
    keywords = _keywords(part.kind, given)
    sizes = [parse_eps(text, part.kind) for text in (texts if part.eps is None else [part.eps])]
    default = kind.description.guess if guess else kind.description.default
    if not sizes and default is None:
        raise InputError(f"--perturb {part.kind} needs --eps")
    first = kind(**keywords, eps=sizes[0] if sizes else default)
    return [first, *map(first.at, sizes[1:])]


def read_perturbations(arguments: argparse.Namespace, *, guess: bool = False) -> list[Perturbation]:
    """Build every kind or chain at every ε.

    Args:
        arguments: The parsed command line.
        guess: Whether a kind that has no ε takes its first guess for a radius.
    """
    given, chains = vars(arguments), arguments.perturb
    for name, takers in _flags().items():
        if name in given and not any(part.kind in takers for chain in chains for part in chain):
            raise InputError(f"--{name} applies only to --perturb {_listed(takers)}")
    if "eps" in given and all(chain[-1].eps is not None for chain in chains):
        raise InputError("--eps is not used, since each --perturb has an eps of its own")
    made = []
    for *before, last in chains:
        for part in before:
            if part.eps is None and (about := KINDS[part.kind].description).default is None:
                raise InputError(
                    f"--eps is that of a chain's last part; give {part.kind} its own, as in "
                    f"{part.kind}:{about.guess:g}+{last.kind}"
                )
        start = [_made(part, given, [], guess=False)[0] for part in before]
        for end in _made(last, given, given.get("eps", []), guess):
            made.append(reduce(Perturbation.then, [*start, end]))
    return made
