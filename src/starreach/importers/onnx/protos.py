"""Helpers that read ONNX's protobuf messages: ports, opsets, subgraphs, nodes and tensors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx

from starreach.model.shapes import Declared

#: The two spellings of ONNX's own domain.
STANDARD = ("", "ai.onnx")
#: The domain of classical machine learning.
ML = "ai.onnx.ml"
#: These operators keep every element exactly once.
RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
#: These pass a value on, perhaps in another shape.
PASSING = (*RESHAPING, "Identity", "Cast", "Dropout")
#: These pick, repeat or reorder the elements of their first input.
SELECTING = (
    *("Gather", "GatherElements", "GatherND", "Slice", "Compress", "Expand", "Tile"),
    *("DepthToSpace", "SpaceToDepth", "ReverseSequence"),
)


class Port(NamedTuple):
    """An input or output as the file declares it. `kind` is one of ONNX's element types."""

    name: str
    kind: int
    shape: Declared | None

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "Port":
        tensor = value.type.tensor_type
        shape = tuple(
            d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim
        )
        return cls(value.name, tensor.elem_type, shape if tensor.HasField("shape") else None)

    @property
    def dtype(self) -> np.dtype[Any]:
        return onnx.helper.tensor_dtype_to_np_dtype(self.kind)

    @property
    def type_name(self) -> str:
        return str(onnx.TensorProto.DataType.Name(self.kind)).lower()

    @property
    def smallest(self) -> tuple[int, ...]:
        """The shape with 1 for each free axis."""
        return tuple(n if isinstance(n, int) else 1 for n in self.shape or ())

    def fits(self, output: "Port") -> bool:
        """Tell whether an output could be fed to this input. A free size fits any other."""
        if self.shape is None or output.shape is None:
            return self.kind == output.kind
        sizes = zip(self.shape, output.shape, strict=False)
        clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
        return self.kind == output.kind and len(self.shape) == len(output.shape) and not clash


def input_ports(graph: onnx.GraphProto) -> list[Port]:
    """List a graph's inputs without its weights, which older exporters list as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {tensor.values.name for tensor in graph.sparse_initializer}
    return [Port.of(value) for value in graph.input if value.name not in weights]


def opset(owner: onnx.ModelProto | onnx.FunctionProto, default: int = 1) -> int:
    """Return the version of the standard operators that a model or a function imports."""
    return max((e.version for e in owner.opset_import if e.domain in STANDARD), default=default)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs(graph: Any) -> Iterator[Any]:
    """Yield a graph or a function, and all the graphs nested in it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node of the model, those in subgraphs and functions included."""
    for owner in (model.graph, *model.functions):
        for graph in graphs(owner):
            yield from graph.node


def reads(node: onnx.NodeProto) -> set[str]:
    """Collect every name that a node or its subgraphs read."""
    names = set(node.input)
    for inner in subgraphs(node):
        names.update((value.name for value in inner.output), *map(reads, inner.node))
    return names


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every stored tensor of the model: initializers, and the attributes of nodes."""
    for graph in (g for owner in (model.graph, *model.functions) for g in graphs(owner)):
        yield from getattr(graph, "initializer", ())
        for node in graph.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
