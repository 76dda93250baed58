"""VNN-LIB 1.0, as VNN-COMP uses it (docs/vnnlib.md). A file describes the unsafe case."""

import re
from collections import ChainMap
from collections.abc import Iterable
from fractions import Fraction
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from starreach.base.clock import Deadline
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.vnnlib.cases import Case, Limit, Limits, index
from starreach.importers.vnnlib.formulas import Atom, Formula, all_of, formula
from starreach.importers.vnnlib.syntax import Expression, commands

MAX_BYTES = 2**27

_VARIABLE = re.compile(r"[XY]_(0|[1-9][0-9]{0,8})")
_ENDINGS = ("check-sat", "exit")
_IGNORED = ("set-logic", "set-info", "set-option", "get-model", "get-value", *_ENDINGS)


class Specification(NamedTuple):
    """Satisfiable if any of its cases is."""

    inputs: int
    outputs: int
    cases: list[Case]


def _obey(command: list[Expression], declared: set[str], asserted: list[Formula]) -> None:
    match command:
        case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"]:
            if not _VARIABLE.fullmatch(name):
                raise UnsupportedError(
                    f"name inputs X_0, X_1, … and outputs Y_0, …, not {name[:40]!r}"
                )
            declared.add(name)
        case ["assert", expression]:
            asserted.append(formula(expression, declared))
        case ["vnnlib-version" | "declare-network", *_]:
            raise UnsupportedError("this is VNN-LIB 2.0; write the property in version 1.0")
        case [str(name), *_] if name in _IGNORED:
            pass
        case _:
            raise InputError("expected (declare-const NAME Real) or (assert FORMULA)")


def _count(declared: set[str], letter: str) -> int:
    count = sum(name[0] == letter for name in declared)
    for k in range(max(count, 1)):
        if f"{letter}_{k}" not in declared:
            raise InputError(f"{letter}_{k} is not declared; number the variables from 0, no gaps")
    return count


def _sorted(
    atoms: Iterable[Atom], given: Limits
) -> tuple[dict[tuple[int, int], Limit], list[Atom]]:
    """The limits on inputs that tighten the given ones, and the atoms about outputs."""
    limits: dict[tuple[int, int], Limit] = {}
    outputs = []
    for atom in atoms:
        name, coefficient = atom.coefficients[0]  # sorted, so any input comes first
        if name[0] == "Y":
            outputs.append(atom)
            continue
        if len(atom.coefficients) > 1:
            raise UnsupportedError(
                f"a comparison ties {name} to {atom.coefficients[1][0]}; "
                "an input may only be compared with a number"
            )
        key = index(name), 1 if coefficient > 0 else -1
        limit = Limit(-atom.constant / abs(coefficient), not atom.strict)
        if (old := limits.get(key) or given.get(key)) is None or limit < old:
            limits[key] = limit
    return limits, outputs


def _is_empty(limits: Limits, inputs: Iterable[int]) -> bool:
    pairs = ((limits.get((i, -1)), limits.get((i, 1))) for i in inputs)
    return any(
        Limit(low.value + high.value, low.closed and high.closed) < Limit(Fraction(0), True)
        for low, high in pairs
        if low and high
    )


def _cases(inputs: int, asserted: list[Formula], deadline: Deadline) -> list[Case]:
    # What every case shares, usually the whole box, is kept once.
    shared, always = _sorted((a for part in asserted if len(part) == 1 for a in part[0]), {})
    if _is_empty(shared, range(inputs)):
        return []
    missing = [(i, side) for i in range(inputs) for side in (-1, 1) if (i, side) not in shared]
    cases: dict[object, Case] = {}
    for atoms in all_of([[tuple(always)], *(part for part in asserted if len(part) != 1)]):
        if deadline.passed:
            raise TimeoutError
        own, outputs = _sorted(atoms, shared)
        limits = ChainMap(own, shared)
        if _is_empty(limits, (i for i, _ in own)):
            continue
        for i, side in (key for key in missing if key not in own):
            raise InputError(f"X_{i} has no {'upper' if side > 0 else 'lower'} bound; give it one")
        cases.setdefault(frozenset(own.items()), Case(inputs, limits)).clauses.append(
            tuple(outputs)
        )
    return list(cases.values())


def parse(text: str, deadline: Deadline | None = None) -> Specification:
    """Raises TimeoutError if the deadline passes first.

    >>> parse('''(declare-const X_0 Real) (declare-const Y_0 Real)
    ...          (assert (or (<= 0 X_0 1) (<= 2 X_0 3))) (assert (>= Y_0 5))''')[:2]
    (1, 1)
    """
    deadline = deadline or Deadline()
    declared: set[str] = set()
    asserted: list[Formula] = []
    choices: Formula = [()]
    ending = None
    for line, command in commands(text):
        if deadline.passed:
            raise TimeoutError
        try:
            _obey(command, declared, asserted)
            if command[0] in _ENDINGS:
                ending = command[0]
            elif ending and command[0] == "assert":  # it would shrink the question already asked
                raise UnsupportedError(f"an assertion follows ({ending}); ask one question a file")
            if asserted and len(asserted[-1]) != 1:  # multiplied out now, to be refused early
                choices = all_of([choices, asserted.pop()])
        except InputError as error:
            raise type(error)(f"line {line}: {error}") from None
    inputs, outputs = _count(declared, "X"), _count(declared, "Y")
    return Specification(inputs, outputs, _cases(inputs, [*asserted, choices], deadline))


def read(path: str | PathLike[str], deadline: Deadline | None = None) -> Specification:
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise UnsupportedError(f"it is past the limit of {MAX_BYTES // 2**20} MiB")
        return parse(Path(path).read_text(encoding="utf-8-sig"), deadline)
    except TimeoutError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; decompress it, or save it as UTF-8") from None
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
