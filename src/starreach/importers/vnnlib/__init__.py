"""Reads VNN-LIB 2.0, and 1.0 as VNN-COMP uses it, into the cases that `studies.vnnlib` decides.

A file describes what is unsafe. Its assertions are multiplied out (`formulas`, or `typed` where
they round), simplified (`constraints`) and grouped by their box of inputs (`cases`). `binding` and
`joining` then match the variables with the models. docs/vnnlib.md describes the language.
"""

import gzip
import re
import zlib
from collections.abc import Iterable
from fractions import Fraction
from itertools import chain, product
from os import PathLike, fspath
from typing import NamedTuple

from starreach.base.arrays import Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.vnnlib.cases import UnsafeCase, VariablePositions
from starreach.importers.vnnlib.constraints import Comparison, Conjunction, contradict
from starreach.importers.vnnlib.declarations import DeclaredQuery, TensorDeclaration, read_query
from starreach.importers.vnnlib.formulas import (
    Bracket,
    Formula,
    FormulaReader,
    all_of,
    check_size,
    commands,
    line_at,
)
from starreach.importers.vnnlib.typed import TypedReader, holds

MAX_CHARACTERS = 2**27

_VARIABLE = re.compile(r"[XYxy](_(0|[1-9][0-9]{0,8}))+")
_ENDINGS = ("check-sat", "exit")
_IGNORED = ("set-logic", "set-info", "set-option", "get-model", "get-value", "get-info", "echo")


class VnnlibFile(NamedTuple):
    """A file that was read. It is satisfiable if any of its cases is."""

    variables: VariablePositions
    cases: list[UnsafeCase]
    #: A file of version 2.0.
    query: DeclaredQuery | None = None
    #: Whether its assertions round. The cases are then a little wider than they are.
    is_typed: bool = False

    def fixed_value(self, element: str) -> Fraction | None:
        """Return the value that every case gives an input of version 2.0, if there is one."""
        values = {case.fixed_value(f"X:{element}") for case in self.cases} or {Fraction(0)}
        return values.pop() if len(values) == 1 else None

    def confirms(self, x: Floats, y: Floats) -> bool:
        """Tell whether flat inputs and outputs that meet some case meet the typed assertions."""
        if self.query is None or not self.is_typed:
            return True
        names, types = chain(self.variables.inputs, self.variables.outputs), self.query.types
        values = dict(zip(names, chain(x.tolist(), y.tolist()), strict=True))
        return all(holds(assertion, values, types) for assertion in self.query.assertions)


def _obey(command: Bracket, reader: FormulaReader, declared: set[str]) -> Formula | None:
    """Carry out a command of version 1.0, and return its formula if it is an assertion."""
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
            raise InputError("a file of VNN-LIB 2.0 must start with (vnnlib-version <2.0>)")
        case [str(name), *_] if name in (*_IGNORED, *_ENDINGS):
            pass
        case _:
            raise InputError("expected (declare-const NAME Real) or (assert FORMULA)")
    return None


def _numbered(declared: set[str], letter: str) -> tuple[dict[str, int], tuple[int, ...]]:
    """Return the position of each name in row-major order, and the shape that the names fill."""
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


def _cases(variables: VariablePositions, shared: Conjunction, choices: Formula) -> list[UnsafeCase]:
    """Group the disjuncts `choices` into cases, one for each set of bounds and equations."""
    missing = [key for key in product(variables.inputs, (-1, 1)) if key not in shared.own]
    cases: dict[object, UnsafeCase] = {}
    for choice in choices:
        whole = Conjunction(choice, shared)
        unbounded = whole.close(missing)
        if not (whole.is_false or contradict(whole.atoms)):
            case = UnsafeCase(variables, whole.limits, whole.eliminated, unbounded)
            case = cases.setdefault((frozenset(whole.own.values()), case.elimination_key), case)
            case.add(tuple(whole.atoms))
    return list(cases.values())


class _Assertions:
    """The assertions so far. What every case shares, usually the whole box, is kept once."""

    def __init__(self) -> None:
        self.always: list[Comparison] = []
        self.choices: Formula = [()]

    def add(self, formula: Formula) -> None:
        if len(formula) == 1:
            self.always += formula[0]
        else:
            self.choices = all_of([self.choices, formula])

    def cases(self, variables: VariablePositions) -> list[UnsafeCase]:
        shared = Conjunction(self.always)
        check_size(len(self.choices), len(self.choices) * len(shared.atoms))
        return _cases(variables, shared, self.choices)


def _version_1(text: str) -> VnnlibFile:
    reader, declared, ending, assertions = FormulaReader(), set[str](), None, _Assertions()
    for position, command in commands(text):
        try:
            formula = _obey(command, reader, declared)
            if formula is None:
                ending = command[0] if command[0] in _ENDINGS else ending
            elif ending:  # it would shrink the question already asked
                raise UnsupportedError(f"an assertion follows ({ending}); ask one question a file")
            else:
                assertions.add(formula)
        except InputError as error:
            raise type(error)(f"{line_at(text, position)}: {error}") from None
    (inputs, shape), (outputs, _) = _numbered(declared, "X"), _numbered(declared, "Y")
    variables = VariablePositions(inputs, outputs, shape)
    return VnnlibFile(variables, assertions.cases(variables))


def _positions(letter: str, tensors: Iterable[TensorDeclaration]) -> dict[str, int]:
    elements = chain.from_iterable(tensor.elements() for tensor in tensors)
    return {f"{letter}:{element}": k for k, element in enumerate(elements)}


def _version_2(text: str, as_real: bool) -> VnnlibFile:
    query = read_query(text)
    inputs = _positions("X", chain(*(network.inputs for network in query.networks)))
    outputs = _positions("Y", chain(*(network.results for network in query.networks)))
    types = query.types
    is_typed = not as_real and "real" not in types.values()
    if is_typed and (half := [name for name in types if types[name] == "float16"]):
        raise UnsupportedError(
            f"{half[0]} is float16, whose rounding no proof covers; declare the type real"
        )
    reader, assertions = TypedReader(types) if is_typed else FormulaReader(), _Assertions()
    reader.names = {name: {name: Fraction(1)} for name in chain(inputs, outputs)}
    for number, expression in enumerate(query.assertions, 1):
        try:
            assertions.add(reader.formula(expression))
        except InputError as error:
            raise type(error)(f"assertion {number}: {error}") from None
    variables = VariablePositions(inputs, outputs, (len(inputs),))
    return VnnlibFile(variables, assertions.cases(variables), query, is_typed)


def parse(text: str, as_real: bool = False) -> VnnlibFile:
    """Read the text of a VNN-LIB file of either version.

    Args:
        text: The text.
        as_real: Whether assertions of version 2.0 are exact, whatever their declared types.

    Raises:
        InputError: The text is malformed, or is past a limit.
        TimeoutError: An enclosing `clock.limit` has ended.

    Example:
        >>> len(parse('''(declare-const X_0 Real) (declare-const Y_0 Real)
        ...              (assert (or (<= 0 X_0 1) (<= 2 X_0 3))) (assert (>= Y_0 5))''').cases)
        2
    """
    match next(commands(text), None):
        case _, ["vnnlib-version", *_]:
            return _version_2(text, as_real)
    return _version_1(text)


def read(path: str | PathLike[str], as_real: bool = False) -> VnnlibFile:
    """Read a file as `parse` reads a text. One whose name ends in .gz is decompressed."""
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
        return parse(text, as_real)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
