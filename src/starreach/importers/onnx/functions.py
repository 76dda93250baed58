"""Inlines a model's own functions, so that the tracer meets only standard operators.

The `onnx` package's inliner loses default attributes, and refuses a function with another opset.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import cache
from typing import Any

import onnx
from onnx import helper

from starreach.base import clock
from starreach.base.errors import UnsupportedError
from starreach.importers.onnx.protos import STANDARD, graphs, opset, subgraphs
from starreach.ir.tensor import MAX_NODES

#: The opsets in which these operators took on another meaning with the same inputs and attributes.
#: The standard reads a function in its own opset, and onnxruntime in the model's.
CHANGED = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], 13),
    **{"Resize": 11, "RoiAlign": 16, "DFT": 20, "GroupNormalization": 21},
}
#: All the copies of the functions' nodes, with the weights that those hold.
MAX_BYTES = 2**28

FunctionKey = tuple[str, str, str]


def inlined(original: onnx.ModelProto) -> onnx.ModelProto:
    """Copy a model, with each call of one of its functions replaced by that function's nodes."""
    functions = {(f.domain, f.name, f.overload): f for f in original.functions}
    _check_size(original, functions)
    model = deepcopy(original)
    model.ClearField("functions")
    version = opset(model, onnx.defs.onnx_opset_version())
    if not opset(model, 0):
        model.opset_import.append(helper.make_opsetid("", version))

    def expand(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        clock.check()
        if (function := functions.get(_key(node))) is None:
            for inner in subgraphs(node):
                rewrite(inner)
            yield node
        elif any(node.output):
            for part in _instance(function, node):
                _check_opset(part, function, version)
                yield from expand(part)

    def rewrite(graph: onnx.GraphProto) -> None:
        nodes = [new for node in graph.node for new in expand(node)]
        graph.ClearField("node")
        graph.node.extend(nodes)

    rewrite(model.graph)
    return model


def _key(node: onnx.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def _instance(function: onnx.FunctionProto, call: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Yield the function's nodes, in the caller's names and with the caller's attributes."""
    if function.domain in STANDARD and onnx.defs.has(function.name):
        raise UnsupportedError(
            f"the model's function {function.name!r} has a standard operator's name, so runtimes "
            "may run either; give it a domain of its own"
        )
    prefix = f"{function.name}({next(filter(None, call.output))})/"
    given = dict.fromkeys(["", *function.input], "")
    given.update(zip(function.input, call.input, strict=False))
    attributes = {a.name: a for a in (*function.attribute_proto, *call.attribute)}

    def rename(name: str) -> str:
        return given.get(name, prefix + name)

    for node in map(deepcopy, function.node):
        _substitute(node, rename, attributes)
        yield node
    for own, name in zip(function.output, call.output, strict=False):
        if name:
            yield helper.make_node("Identity", [rename(own)], [name])


def _substitute(
    node: onnx.NodeProto, rename: Callable[[str], str], attributes: Mapping[str, Any]
) -> None:
    node.name = rename(node.name)
    for names in (node.input, node.output):
        names[:] = list(map(rename, names))
    for graph in subgraphs(node):
        sparse = (tensor.values for tensor in graph.sparse_initializer)
        for value in (*graph.input, *graph.output, *graph.initializer, *sparse):
            value.name = rename(value.name)
        graph.ClearField("value_info")
        for inner in graph.node:
            _substitute(inner, rename, attributes)
    for attribute in [a for a in node.attribute if a.ref_attr_name]:
        if attribute.ref_attr_name in attributes:
            name = attribute.name
            attribute.CopyFrom(attributes[attribute.ref_attr_name])
            attribute.name = name
        else:
            node.attribute.remove(attribute)


def _check_opset(node: onnx.NodeProto, function: onnx.FunctionProto, version: int) -> None:
    own, change = opset(function, version), CHANGED.get(node.op_type, 0)
    # Along the last axis, the old softmax and the new agree.
    last = change == 13 and any(a.name == "axis" and a.i == -1 for a in node.attribute)
    if node.domain in STANDARD and (own < change) != (version < change) and not last:
        raise UnsupportedError(
            f"{node.op_type} means one thing in opset {own}, of the function {function.name!r}, "
            f"and another in the model's {version}, which onnxruntime takes; export in one opset"
        )
    for inner in (inner for graph in subgraphs(node) for inner in graph.node):
        _check_opset(inner, function, version)


def _check_size(
    model: onnx.ModelProto, functions: Mapping[FunctionKey, onnx.FunctionProto]
) -> None:
    """Refuse functions that expand too far. Nested calls can double the graph at each level."""

    def calls(owner: Any) -> list[tuple[int, int]]:
        return [size(_key(node)) for graph in graphs(owner) for node in graph.node]

    @cache
    def size(key: FunctionKey) -> tuple[int, int]:
        if key not in functions:
            return 1, 0
        inner = calls(functions[key])
        return sum(n for n, _ in inner), functions[key].ByteSize() + sum(b for _, b in inner)

    every = calls(model.graph)
    if sum(n for n, _ in every) > MAX_NODES or sum(b for _, b in every) > MAX_BYTES:
        raise UnsupportedError(
            f"the model's functions expand past the limit of {MAX_NODES:,} nodes or "
            f"{MAX_BYTES:,} bytes"
        )
