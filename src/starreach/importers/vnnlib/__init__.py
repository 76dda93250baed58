"""VNN-LIB 1.0, as VNN-COMP uses it (docs/vnnlib.md). A file describes the unsafe case."""

import gzip
import re
import zlib
from fractions import Fraction
from itertools import product
from os import PathLike, fspath
from typing import NamedTuple

from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.vnnlib.cases import Case, Variables
from starreach.importers.vnnlib.conjunctions import Conjunction
from starreach.importers.vnnlib.formulas import Formula, Reader, all_of, check_size
from starreach.importers.vnnlib.linear import Comparison
from starreach.importers.vnnlib.syntax import Bracket, commands, line_at

MAX_CHARACTERS = 2**27

_VARIABLE = re.compile(r"[XYxy](_(0|[1-9][0-9]{0,8}))+")
_ENDINGS = ("check-sat", "exit")
_IGNORED = ("set-logic", "set-info", "set-option", "get-model", "get-value", "get-info", "echo")


class Specification(NamedTuple):
    """Satisfiable if any of its cases is."""

    variables: Variables
    cases: list[Case]


def _obey(command: Bracket, reader: Reader, declared: set[str]) -> Formula | None:
    """Gives the formula of an assertion."""
    match command:
        case ["assert", expression]:
            return reader.formula(expression)
        case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"]:
            if not _VARIABLE.fullmatch(name):
                raise UnsupportedError(
                    f"name inputs X_0, X_1, … and outputs Y_0, …, not {name[:40]!r}"
                )
            term = {name.upper(): Fraction(1)}
            if name.swapcase() in reader.names or reader.names.setdefault(name, term) != term:
                raise InputError(f"{name} is declared twice, with two meanings; rename one")
            declared.add(name.upper())
        case ["define-const", str(name), "Real", body] | [
            "define-fun",
            str(name),
            [],
            "Real",
            body,
        ]:
            if name in reader.names or not re.match(r"[^\W\d]", name):
                raise InputError(f"the name {name[:40]!r} is taken; choose another")
            reader.names[name] = reader.term(body)
        case ["vnnlib-version" | "declare-network", *_]:
            raise UnsupportedError("this is VNN-LIB 2.0; write the property in version 1.0")
        case [str(name), *_] if name in (*_IGNORED, *_ENDINGS):
            pass
        case _:
            raise InputError("expected (declare-const NAME Real) or (assert FORMULA)")
    return None


def _numbered(declared: set[str], letter: str) -> tuple[dict[str, int], tuple[int, ...]]:
    """The position of each name in row-major order, and the shape that the names fill."""
    indices = [tuple(map(int, name.split("_")[1:])) for name in declared if name[0] == letter]
    if len(set(map(len, indices))) > 1:
        raise InputError(f"give every {letter} the same number of indices")
    shape = tuple(max(axis) + 1 for axis in zip(*indices, strict=True)) or (1,)
    positions: dict[str, int] = {}
    for index in product(*(range(min(size, len(indices) + 1)) for size in shape)):
        if (name := "_".join([letter, *map(str, index)])) not in declared:
            raise InputError(f"{name} is not declared; number the variables from 0, no gaps")
        positions[name] = len(positions)
    return positions, shape


def _cases(variables: Variables, shared: Conjunction, choices: Formula) -> list[Case]:
    """Choices with the same limits and ties become the clauses of one case."""
    missing = [key for key in product(variables.inputs, (-1, 1)) if key not in shared.own]
    cases: dict[object, Case] = {}
    for choice in choices:
        whole = Conjunction(choice, shared)
        whole.close(missing)
        if not whole.is_false:
            case = Case(variables, whole.limits, whole.ties)
            case = cases.setdefault((frozenset(whole.own.values()), case.tie_key), case)
            case.add(tuple(whole.atoms))
    return list(cases.values())


def parse(text: str) -> Specification:
    """Raises TimeoutError at the end of an enclosing `clock.limit`.

    >>> len(parse('''(declare-const X_0 Real) (declare-const Y_0 Real)
    ...              (assert (or (<= 0 X_0 1) (<= 2 X_0 3))) (assert (>= Y_0 5))''').cases)
    2
    """
    reader, declared, ending = Reader(), set[str](), None
    # What every case shares, usually the whole box, is kept once.
    always: list[Comparison] = []
    choices: Formula = [()]
    for position, command in commands(text):
        try:
            formula = _obey(command, reader, declared)
            if formula is None:
                ending = command[0] if command[0] in _ENDINGS else ending
            elif ending:  # it would shrink the question already asked
                raise UnsupportedError(f"an assertion follows ({ending}); ask one question a file")
            elif len(formula) == 1:
                always += formula[0]
            else:
                choices = all_of([choices, formula])
        except InputError as error:
            raise type(error)(f"{line_at(text, position)}: {error}") from None
    (inputs, shape), (outputs, _) = _numbered(declared, "X"), _numbered(declared, "Y")
    variables, shared = Variables(inputs, outputs, shape), Conjunction(always)
    check_size(len(choices), len(choices) * len(shared.atoms))
    return Specification(variables, _cases(variables, shared, choices))


def read(path: str | PathLike[str]) -> Specification:
    """A file whose name ends in .gz is decompressed."""
    opener = gzip.open if fspath(path).lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text; save it as UTF-8, or name it .gz if it is gzipped"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None
    try:
        if len(text) > MAX_CHARACTERS:
            raise UnsupportedError(f"it is past the limit of {MAX_CHARACTERS // 2**20} MiB")
        return parse(text)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
