"""The declarations and assertions of VNN-LIB 2.0, parsed by the standard's `vnnlib` package.

The package also checks the types. Its syntax tree becomes the expressions that `formulas` reads.
"""

import json
import re
from importlib.util import find_spec
from itertools import product
from math import prod
from typing import Any, NamedTuple

from starreach.base import clock
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.vnnlib.formulas import Expression, commands, line_at
from starreach.model.shapes import Shape

#: The elements of all the declared tensors together.
MAX_VARIABLES = 2**22
#: Each spelling that is read, and its meaning. The standard's example files write `Real`.
TYPES = {"Real": "real"} | {name: name for name in ("real", "float16", "float32", "float64")}
#: An input may have one of these too, if the assertions fix its value.
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

_OPERATORS = {
    **{"And": "and", "Or": "or", "Equal": "==", "NotEqual": "!="},
    **{"LessThan": "<", "LessEqual": "<=", "GreaterThan": ">", "GreaterEqual": ">="},
    **{"Negate": "-", "Minus": "-", "Plus": "+", "Multiply": "*"},
}
#: The package ends the text at a NUL, lets X[-1] pass and reads X[1.5] as X[1].
_MISREAD = re.compile(r'"(?:[^"\\]|\\.)*"|;[^\n]*|(\[(?:[\s0-9,]|;[^\n]*)*+[-.])')


class TensorDeclaration(NamedTuple):
    """A tensor. A hidden one has the name of the `node` output that it stands for."""

    name: str
    type: str
    shape: Shape
    node: str | None

    def elements(self) -> list[str]:
        clock.check()
        return [_element(self.name, index) for index in product(*map(range, self.shape))]


class NetworkDeclaration(NamedTuple):
    name: str
    #: The network whose model this one has: itself, unless it is declared `equal-to` another.
    source: str
    inputs: list[TensorDeclaration]
    hidden: list[TensorDeclaration]
    outputs: list[TensorDeclaration]

    @property
    def results(self) -> list[TensorDeclaration]:
        return [*self.hidden, *self.outputs]

    @property
    def tensors(self) -> list[TensorDeclaration]:
        return [*self.inputs, *self.results]


class DeclaredQuery(NamedTuple):
    """A whole query. Its assertions call an input's element "X:A[0,1]", and others "Y:B[2]"."""

    networks: list[NetworkDeclaration]
    assertions: list[Expression]

    @property
    def types(self) -> dict[str, str]:
        return {tensor.name: tensor.type for n in self.networks for tensor in n.tensors}


def _element(name: str, index: Any) -> str:
    return f"{name}[{','.join(map(str, index))}]" if index else name


def _parsed(text: str) -> Any:
    if not find_spec("vnnlib"):
        raise UnsupportedError(
            "VNN-LIB 2.0 is read by the vnnlib package, which has no wheel for this platform or "
            "was left out; build it from github.com/VNNLIB/VNNLIB-Python, or write version 1.0"
        )
    import vnnlib

    for _ in commands(text):  # This limits the nesting, on which the package recurses.
        pass
    if "\0" in text:
        raise InputError(f"{line_at(text, text.index(chr(0)))}: a NUL character is not text")
    if found := next((match for match in _MISREAD.finditer(text) if match[1]), None):
        raise InputError(f"{line_at(text, found.start())}: an index is negative or not whole")
    try:
        return vnnlib.parse_query_string(text + "\n")
    except vnnlib.VNNLibException as error:
        raise InputError(_complaint(str(error))) from None
    except UnicodeDecodeError:
        raise InputError("a character outside comments and quotes is not ASCII") from None
    except (IndexError, ValueError):
        raise UnsupportedError("a number is past the range that can be read") from None


def _complaint(report: str) -> str:
    """Return the first error in the package's report, which is JSON unless the syntax is wrong."""
    if not report.startswith("{"):
        return f"the vnnlib package refuses it: {report[:200]}"
    first = json.loads(report)["errors"][0]
    advice = " Write the type as real, in lower case." if "'Unknown'" in first["hint"] else ""
    return (
        f"line {first['line']}: the vnnlib package refuses {first['offendingSymbol'][:40]!r}: "
        f"{first['message'].rstrip('.')}. {first['hint'][:200]}{advice}"
    )


def _declaration(definition: Any) -> TensorDeclaration:
    # Its `dtype` is the same for `Real` and for a misspelt type.
    spelling = str(definition).split()[2]
    if spelling not in (*TYPES, *INTEGERS):
        raise UnsupportedError(
            f"{definition.name} has the type {spelling[:40]}; only real, float and integer types "
            "are read"
        )
    node = definition.onnx_name and re.sub(r'\\(["\\])', r"\1", definition.onnx_name[1:-1])
    kind = TYPES.get(spelling, spelling)
    return TensorDeclaration(definition.name, kind, tuple(definition.shape), node)


def _network(network: Any) -> NetworkDeclaration:
    parts = network.inputs, network.hidden, network.outputs
    inputs, hidden, outputs = ([_declaration(each) for each in part] for part in parts)
    return NetworkDeclaration(
        network.name, network.equal_to or network.name, inputs, hidden, outputs
    )


def _check(query: DeclaredQuery) -> None:
    """Enforce the standard's rules that the package does not, and the limit on the size."""
    names = [network.name for network in query.networks]
    if len(set(names)) < len(names):
        raise InputError(f"two networks have the name {max(names, key=names.count)}; rename one")
    if "real" in (types := set(query.types.values())) and len(types) > 1:
        raise InputError("a query with the type real may have no other; declare all as real")
    if sum(prod(t.shape) for network in query.networks for t in network.tensors) > MAX_VARIABLES:
        raise UnsupportedError(f"the tensors are past the limit of {MAX_VARIABLES:,} elements")


def _expression(node: Any, inputs: set[str]) -> Expression:
    """Convert a node of the package's tree. Numbers stay as text, since its values are rounded."""
    if (kind := type(node).__name__) == "Var":
        return ("X:" if node.name in inputs else "Y:") + _element(node.name, node.indices)
    if kind not in _OPERATORS:
        return str(node.lexeme)
    clock.check()
    return [_OPERATORS[kind], *(_expression(child, inputs) for child in node.children())]


def read_query(text: str) -> DeclaredQuery:
    parsed = _parsed(text)
    query = DeclaredQuery([_network(network) for network in parsed.networks], [])
    _check(query)
    inputs = {tensor.name for network in query.networks for tensor in network.inputs}
    query.assertions.extend(_expression(each.expr, inputs) for each in parsed.assertions)
    return query
