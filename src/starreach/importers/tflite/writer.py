"""The table of TFLite operators, and what the function that translates one is given.

To add an operator, write a function in `operators.py` with `@translates("NAME")` above it. It takes
a `OperatorCall`, adds ONNX nodes through it, and returns the name of its result, or a list of
several. A fused activation is then added for it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from starreach.base.arrays import Array
from starreach.base.errors import UnsupportedError
from starreach.importers.tflite.file import Subgraph, TfliteFile, TfliteOperator, enum_name

#: The name of an ONNX value, or a constant. Python floats are float32, and integers are int64.
Operand: TypeAlias = Any
Translation: TypeAlias = Callable[["OperatorCall"], str | list[str]]

TRANSLATIONS: dict[str, Translation] = {}
#: The bounds of each activation that clips. As operators, they have the same names.
CLIPS = {"RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}
QUANTISED = "the model's activations are quantised"
HYBRID = "its weights are integers, so LiteRT quantises its input at run time"
#: Loops inside loops, and operators in all. A small file could otherwise expand without end.
MAX_DEPTH, MAX_OPERATIONS = 4, 200_000


def translates(*kinds: str) -> Callable[[Translation], Translation]:
    """Register the translation of these operators."""

    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(kinds, function))
        return function

    return register


class Values(dict[int, str]):
    """The ONNX name of each tensor of a subgraph. A constant is written when it is first read."""

    def __init__(self, writer: Writer, graph: Subgraph) -> None:
        self._writer, self._graph = writer, graph
        #: The constants that DEQUANTIZE has made of stored weights.
        self.widened: dict[int, Array] = {}

    def array(self, index: int) -> Array | None:
        """Return a tensor's content if it is a constant."""
        if index in self.widened or index < 0 or index in self._graph.inputs:
            return self.widened.get(index)
        return self._graph.constant(index) if self._graph.tensors[index].is_constant else None

    def __missing__(self, index: int) -> str:
        name = self._graph.tensors[index].name
        if (array := self.array(index)) is None:
            raise UnsupportedError(f"the tensor {name!r} is read before it has a value")
        self[index] = self._writer.constant(array, name)
        return self[index]


@dataclass
class Writer:
    """The nodes of one ONNX graph. Those inside it share its constants and its supply of names."""

    file: TfliteFile
    #: The names that are in use, starting with those of the file's own tensors.
    taken: set[str]
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=count)
    operations: Iterator[int] = field(default_factory=count)

    @classmethod
    def of(cls, file: TfliteFile) -> Writer:
        return cls(file, {tensor.name for tensor in file.main.tensors})

    def inner(self) -> Writer:
        """Return the writer of a loop's body."""
        return replace(self, nodes=[])

    def fresh(self, stem: str) -> str:
        while (name := f"{stem}:{next(self.numbers)}") in self.taken:
            pass
        self.taken.add(name)
        return name

    def constant(self, value: Any, stem: str = "constant") -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, name := self.fresh(stem)))
        return name

    def add(self, op: str, *inputs: Operand, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Add an ONNX node, and return the name of its first output."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = outputs or [self.fresh(op)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs[0]

    def body(self, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.GraphProto:
        """Close the body of a loop."""
        ends = [self.add("Identity", name) for name in outputs]
        takes, gives = ([onnx.ValueInfoProto(name=n) for n in side] for side in (inputs, ends))
        return helper.make_graph(self.nodes, "body", takes, gives)

    def write(self, graph: Subgraph, inputs: dict[int, str], depth: int = 0) -> Values:
        """Translate a subgraph whose inputs have these names, and return all of its names."""
        values = Values(self, graph)
        values.update(inputs)
        for operation in graph.operations:
            name = graph.tensors[operation.outputs[0]].name if operation.outputs else ""
            try:
                if depth > MAX_DEPTH or next(self.operations) > MAX_OPERATIONS:
                    raise UnsupportedError("the model's loops are past the limit on their size")
                self._translate(OperatorCall(self, graph, values, operation, depth))
            except UnsupportedError as error:
                raise UnsupportedError(f"{operation.kind} {name[-60:]!r}: {error}") from error
        return values

    def _translate(self, call: OperatorCall) -> None:
        (kind, inputs, outputs, _), tensors = call.operation, call.graph.tensors
        if kind == "DEQUANTIZE" and tensors[inputs[0]].is_constant:
            call.values.widened[outputs[0]] = call.graph.dequantised(inputs[0])
            return
        narrow = [
            tensors[k]
            for k in (*inputs, *outputs)
            if k >= 0 and tensors[k].type_name not in ("float32", "int32", "int64", "bool")
        ]
        if other := [t.type_name for t in narrow if "int" not in t.type_name]:
            raise UnsupportedError(f"it computes in {other[0]}")
        if narrow:
            raise UnsupportedError(HYBRID if all(t.is_constant for t in narrow) else QUANTISED)
        if kind in ("ARG_MAX", "ARG_MIN", "TOPK_V2"):
            raise UnsupportedError("it picks a class; convert the model with its scores as output")
        if kind not in TRANSLATIONS:
            raise UnsupportedError("this operator has no bound; see docs/tflite.md")
        results = TRANSLATIONS[kind](call)
        results = [results] if isinstance(results, str) else results
        if "LSTM" not in kind and call.option("fusedActivationFunction"):
            if (name := call.activation) not in ("RELU", *CLIPS):
                raise UnsupportedError(f"most of LiteRT's kernels ignore a fused {name}")
            results = [self.activated(results[0], name)]
        is_new = outputs[0] not in call.values
        call.values.update(zip(outputs, results, strict=True))
        # The last node takes the tensor's own name, so that messages can show it.
        last, own = self.nodes[-1].output, tensors[outputs[0]].name
        if not call.graph.index and list(last) == results and is_new:
            last[0] = call.values[outputs[0]] = own

    def activated(self, x: str, name: str) -> str:
        if name in CLIPS:
            return self.add("Clip", x, *CLIPS[name])
        if name not in ("RELU", "TANH"):
            raise UnsupportedError(f"the activation {name} is not supported")
        return self.add(name.capitalize(), x)


@dataclass(frozen=True)
class OperatorCall:
    """An operator being translated. `call[k]` is the ONNX name of its input k."""

    writer: Writer
    graph: Subgraph
    values: Values
    operation: TfliteOperator
    depth: int

    def __getitem__(self, k: int) -> str:
        return self.values[self.operation.inputs[k]]

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        return self.writer.add(op, *inputs, **attributes)

    def all(self) -> list[str]:
        return [self.values[index] for index in self.operation.inputs]

    def has(self, k: int) -> bool:
        return k < len(self.operation.inputs) and self.operation.inputs[k] >= 0

    def option(self, name: str, default: Any = 0) -> Any:
        return getattr(self.operation.options, name, default)

    @property
    def activation(self) -> str:
        return enum_name("ActivationFunctionType", self.option("fusedActivationFunction"))

    def shape(self, k: int) -> tuple[int, ...]:
        """Return the shape that the file states for input k."""
        return self.graph.tensors[self.operation.inputs[k]].shape

    def fixed_shape(self, k: int) -> tuple[int, ...]:
        if None in self.graph.tensors[self.operation.inputs[k]].declared:
            raise UnsupportedError("it is supported only at a fixed shape")
        return self.shape(k)

    def array(self, k: int) -> Array:
        """Return input k, which must be a constant."""
        if (array := self.values.array(self.operation.inputs[k])) is None:
            raise UnsupportedError(f"its input {k} is computed, and only a constant is supported")
        return array

    def integers(self, k: int) -> Operand:
        """Return input k as a flat int64 vector, as ONNX wants sizes and axes."""
        if (array := self.values.array(self.operation.inputs[k])) is not None:
            return array.astype(np.int64).ravel()
        return self("Reshape", self("Cast", self[k], to=onnx.TensorProto.INT64), [-1])

    def transposed(self, k: int, *order: int) -> str:
        """Return input k with its axes in this order, as a new constant if it is one."""
        index = self.operation.inputs[k]
        if (array := self.values.array(index)) is None:
            return self("Transpose", self[k], perm=order)
        return self.writer.constant(array.transpose(order), self.graph.tensors[index].name)

    def several(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        """Add a node with several outputs, and return their names."""
        outputs = [self.writer.fresh(op) for _ in range(count)]
        self(op, *inputs, outputs=outputs, **attributes)
        return outputs
