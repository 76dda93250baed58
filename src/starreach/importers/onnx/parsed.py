"""An ONNX graph parsed once: weights as arrays, attributes as values, dead nodes dropped."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.importers.onnx.protos import PASSING, STANDARD, opset
from starreach.model.shapes import check_size

#: Margins are taken before one of these, if it ends the model.
HEADS = ("Softmax", "LogSoftmax", "Sigmoid")
CARRYING_SCORES = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Identity", "Cast", "Where"),
)


@dataclass(eq=False)
class Node:
    """One node. `op` has its domain in front unless that is ONNX's own."""

    op: str
    label: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    opset: int
    proto: onnx.NodeProto
    #: The outputs that something reads.
    used: set[str]
    #: The nodes that read an output, with None for the graph's own outputs.
    readers: list[Node | None] = field(default_factory=list, repr=False)
    #: The last constant inputs and their results, so that weights are folded once for all lengths.
    folded: tuple[Sequence[Any], Any] | None = field(default=None, repr=False)
    #: The shapes and constants at which the node alone has matched onnxruntime.
    confirmed: set[Any] = field(default_factory=set, repr=False)

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    @cached_property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> set[str]:
        """The names that the node uses, those in its subgraphs included."""
        return {name for name in self.inputs if name}.union(*(b.captured for b in self.bodies))

    @property
    def feeds_softmax(self) -> bool:
        """Whether the result is only moved about or overwritten until a softmax reads it."""
        waiting, seen = list(self.readers), set()
        while waiting:
            if (node := waiting.pop()) is None or node.op not in ("Softmax", *CARRYING_SCORES):
                return False
            if node.op != "Softmax" and node not in seen:
                seen.add(node)
                waiting += node.readers
        return True

    @cached_property
    def is_trailing(self) -> bool:
        """Whether the result reaches an output of its graph by being only moved about."""
        waiting, seen = list(self.readers), set()
        while waiting:
            if (node := waiting.pop()) is None:
                return True
            if node.op in (*PASSING, "Gather", "Slice", "If") and node not in seen:
                seen.add(node)
                waiting += node.readers
        return False

    @cached_property
    def alone(self) -> onnx.NodeProto:
        """The node as ONNX's own tools take it: with no domain, and no empty inputs at the end."""
        proto = deepcopy(self.proto)
        proto.domain = ""
        while proto.input and not proto.input[-1]:
            proto.input.pop()
        return proto

    @cached_property
    def reference(self) -> Any:
        """The `onnx` package's own numpy implementation of this node."""
        from onnx.reference import ReferenceEvaluator

        graph = helper.make_graph([self.alone], "node", [], [])
        return ReferenceEvaluator(graph, opsets={"": self.opset}).rt_nodes_[0]


@dataclass(eq=False)
class Body:
    """A graph or subgraph. `captured` holds the names that it does not define itself."""

    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Array]
    nodes: list[Node]
    captured: set[str]
    #: The inputs that something reads, and that no weight stands for.
    used_inputs: list[str]

    @cached_property
    def weight_count(self) -> int:
        arrays = (v for n in self.nodes for v in n.attributes.values() if isinstance(v, np.ndarray))
        inner = sum(body.weight_count for node in self.nodes for body in node.bodies)
        return inner + sum(array.size for array in (*self.constants.values(), *arrays))


def parse_model(model: onnx.ModelProto, outputs: Sequence[str]) -> Body:
    body = parse(model.graph, opset(model), outputs)
    if body.captured:
        raise InputError(f"the model is damaged: no earlier node computes {min(body.captured)!r}")
    return body


def parse(graph: onnx.GraphProto, opset: int, outputs: Sequence[str] | None = None) -> Body:
    """Parse the nodes and weights that these outputs need, by default all the graph's."""
    names = [value.name for value in graph.output] if outputs is None else list(outputs)
    inputs = [value.name for value in graph.input]
    needed, nodes = set(names), []
    readers: dict[str, list[Node | None]] = {name: [None] for name in names}
    for proto in reversed(graph.node):
        clock.check()
        if used := needed.intersection(proto.output):
            nodes.append(node := _node(proto, opset, used))
            node.readers = [reader for name in used for reader in readers.pop(name)]
            needed -= used
            for name in node.reads:
                needed.add(name)
                readers.setdefault(name, []).append(node)
    constants = {t.name: _array(t) for t in graph.initializer if t.name in needed}
    sparse = (t for t in graph.sparse_initializer if t.values.name in needed)
    constants |= {t.values.name: _dense(t) for t in sparse}
    used_inputs = [name for name in inputs if name in needed and name not in constants]
    captured = needed.difference(inputs, constants)
    return Body(inputs, names, constants, nodes[::-1], captured, used_inputs)


def _node(proto: onnx.NodeProto, opset: int, used: set[str]) -> Node:
    op = proto.op_type if proto.domain in STANDARD else f"{proto.domain}.{proto.op_type}"
    attributes = {a.name: _value(helper.get_attribute_value(a), opset) for a in proto.attribute}
    label = f"{op} node {proto.name or next(filter(None, proto.output))!r}"
    return Node(op, label, list(proto.input), list(proto.output), attributes, opset, proto, used)


def _value(value: Any, opset: int) -> Any:
    if isinstance(value, onnx.GraphProto):
        return parse(value, opset)
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    if isinstance(value, onnx.SparseTensorProto):
        return _dense(value)
    if isinstance(value, list):
        return [_value(item, opset) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _dense(tensor: onnx.SparseTensorProto) -> Array:
    """Expand a sparse tensor, whose indices are flat positions or rows of coordinates."""
    check_size(tensor.dims)
    values, indices = _array(tensor.values), _array(tensor.indices)
    dense = np.zeros(tensor.dims, values.dtype)
    dense.put(
        indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape), values
    )
    return dense


def _array(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError(f"the weight {tensor.name!r} is in another file; load the model by path")
    check_size(tensor.dims)
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"the weight {tensor.name!r} is damaged; export the model again"
        ) from error
    if array.dtype.kind == "f" and array.size > 1 and np.isnan(array).any():
        raise InputError(f"the weight {tensor.name!r} holds NaN; the training may have diverged")
    return array
