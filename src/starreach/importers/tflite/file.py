"""A TFLite flatbuffer, read with the schema that LiteRT ships.

A file keeps its streaming state in variable tensors or in resource variables. LiteRT can neither
read nor reset the latter, so they are made inputs and outputs of the file. The operators that this
removes only copy values, and the result is compared with the original before it is used.
"""

from __future__ import annotations

import os
import struct
from collections import Counter
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.file import MAX_BYTES, read_bytes
from starreach.importers.tflite.runtime import Interpreter, litert
from starreach.model.agreement import probe, rounding_allowance
from starreach.model.runtimes import Quantiser
from starreach.model.shapes import Declared

#: A flatbuffer has its schema's identifier after the offset of its root.
IDENTIFIER = b"TFL3"
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
#: Quantising after one of these is the same as quantising before it, except at a tie.
_MOVES = (*_RESHAPES, "TRANSPOSE", "STRIDED_SLICE", "SLICE", "PAD", "GATHER", "UNPACK")
_RESOURCES = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
_CALLERS = ("WHILE", "IF", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE", "STABLEHLO_CASE")
_NUMBERS = "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_COMPARED_STEPS = 8


def is_tflite(source: str | os.PathLike[str]) -> bool:
    """Tell a TFLite file by its name or by its identifier."""
    path = Path(source)
    if path.name.lower().removesuffix(".gz").endswith((".tflite", ".lite")):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(8)[4:] == IDENTIFIER


def read_tflite(source: str | os.PathLike[str]) -> bytes:
    """Read a flatbuffer, which may be gzipped."""
    content = read_bytes(Path(source))
    if content[4:8] != IDENTIFIER:
        raise InputError(f"{source} is not a TFLite model, or is damaged")
    return content


def enum_name(enum: str, value: int) -> str:
    """Return the schema's name for a value, such as "RELU" of "ActivationFunctionType"."""
    names = vars(getattr(litert("schema_py_generated"), enum))
    return next((n for n, v in names.items() if n[0].isupper() and v == value), str(value))


def indices(vector: Any) -> list[int]:
    """Return a vector of integers, which the file may leave out, as a list."""
    return [] if vector is None else [int(n) for n in vector]


class TensorInfo(NamedTuple):
    """One tensor of a subgraph."""

    #: The file's name for it, made unique.
    name: str
    type_name: str
    shape: tuple[int, ...]
    #: The shape with None for each axis that may be resized, other than the batch.
    declared: Declared
    #: The affine map of an integer tensor, if it has one scale.
    quantiser: Quantiser | None
    is_variable: bool
    is_constant: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type_name not in _NUMBERS.split():
            raise UnsupportedError(f"the tensor {self.name!r} has the type {self.type_name}")
        return np.dtype(self.type_name)

    def encoded(self, values: Array) -> Array:
        """Return real values as the tensor holds them."""
        return self.quantiser(values) if self.quantiser else np.asarray(values, self.type_name)

    def decoded(self, held: Array) -> Array:
        """Return the real values that the tensor's content stands for."""
        return self.quantiser.values(held) if self.quantiser else held


class TfliteOperator(NamedTuple):
    """One operator of a subgraph. An input that is left out is -1."""

    kind: str
    inputs: list[int]
    outputs: list[int]
    options: Any


class TfliteState(NamedTuple):
    """A value that one run leaves for the next, by the tensors that hold it before and after."""

    before: int
    after: int
    initial: Array


class Subgraph:
    """The tensors and operators of one subgraph, in plain Python values."""

    def __init__(self, model: Any, index: int) -> None:
        self._model, self.index, self._raw = model, index, model.subgraphs[index]
        self.inputs, self.outputs = indices(self._raw.inputs), indices(self._raw.outputs)
        codes = [max(c.builtinCode, c.deprecatedBuiltinCode) for c in model.operatorCodes or ()]
        kinds = [enum_name("BuiltinOperator", code) for code in codes]
        self.operations = [
            TfliteOperator(
                kinds[op.opcodeIndex], indices(op.inputs), indices(op.outputs), op.builtinOptions
            )
            for op in self._raw.operators or ()
        ]
        raw = self._raw.tensors or []
        names = [(tensor.name or b"tensor").decode(errors="replace") for tensor in raw]
        counts = Counter(names)
        self.tensors = [
            self._info(tensor, name if counts[name] == 1 else f"{name} #{k}")
            for k, (tensor, name) in enumerate(zip(raw, names, strict=True))
        ]

    def _info(self, tensor: Any, name: str) -> TensorInfo:
        kind, shape = enum_name("TensorType", tensor.type).lower(), tuple(indices(tensor.shape))
        free = [k for k, n in enumerate(indices(tensor.shapeSignature)) if n < 0 and k]
        declared = tuple(None if k in free else n for k, n in enumerate(shape))
        quantiser, stated = None, tensor.quantization
        scales: Any = () if stated is None or stated.scale is None else stated.scale
        if kind in ("int8", "uint8", "int16") and len(scales) == 1 and 0 < scales[0] < np.inf:
            zero, *_ = *indices(stated.zeroPoint), 0
            quantiser = Quantiser(float(scales[0]), zero, np.dtype(kind))
        data = self._model.buffers[tensor.buffer].data if tensor.buffer else None
        is_constant = data is not None and len(data) > 0
        return TensorInfo(name, kind, shape, declared, quantiser, tensor.isVariable, is_constant)

    def constant(self, index: int) -> Array:
        """Return the content of a constant tensor."""
        tensor, info = self._raw.tensors[index], self.tensors[index]
        if tensor.sparsity is not None:
            raise UnsupportedError(f"the tensor {info.name!r} is sparse")
        data = self._model.buffers[tensor.buffer].data
        return np.frombuffer(data, info.dtype.newbyteorder("<")).reshape(info.shape)

    def dequantised(self, index: int) -> Array:
        """Return stored weights, of float16 or an integer type, in float32."""
        held, stated = self.constant(index), self._raw.tensors[index].quantization
        if held.dtype.kind == "f":
            return held.astype(np.float32)
        along = [-1 if axis == stated.quantizedDimension else 1 for axis in range(held.ndim)]
        shape = along if len(stated.scale) > 1 else ()
        steps = held.astype(np.float32) - np.reshape(stated.zeroPoint, shape).astype(np.float32)
        return np.asarray(steps * np.reshape(stated.scale, shape), np.float32)

    def ends_in_sigmoid(self, index: int) -> bool:
        """Tell whether a tensor is a sigmoid's, but for its shape and its quantisation."""
        for kind, inputs, outputs, _ in reversed(self.operations):
            if index in outputs:
                if kind not in (*_MOVES, "QUANTIZE", "DEQUANTIZE"):
                    return bool(kind == "LOGISTIC")
                index = inputs[0]
        return False

    def _readers(self, index: int) -> tuple[list[TfliteOperator], set[int]]:
        """Return the operators that read a tensor's values, and the tensors that they move to."""
        holding, readers = {index}, []
        for op in self.operations:
            if not holding.isdisjoint(op.inputs) and op.kind != "SHAPE":
                readers.append(op)
                if op.kind in _MOVES and holding.isdisjoint(op.inputs[1:]):
                    holding.update(op.outputs)
        return readers, holding

    def is_reordered(self, index: int) -> bool:
        """Tell whether a tensor's values change places before anything computes on them."""
        return any(op.kind in _MOVES and op.kind not in _RESHAPES for op in self._readers(index)[0])

    def quantiser_behind(self, index: int) -> Quantiser | None:
        """Return the one quantiser that gives each value of a float tensor one code, if any."""
        readers, holding = self._readers(index)
        ends = [op for op in readers if holding.isdisjoint(op.outputs)]
        found = {self.tensors[y[0]].quantiser if k == "QUANTIZE" else None for k, _, y, _ in ends}
        # LiteRT rounds a tie by its position, so a value that is read in two places has two codes.
        is_copied = len(ends) > 1 or any(op.kind == "GATHER" for op in readers)
        # A state's next value is an output too.
        if (is_copied and self.is_reordered(index)) or not holding.isdisjoint(self.outputs):
            return None
        return found.pop() if len(found) == 1 else None


class TfliteFile:
    """A flatbuffer that has passed its trial, with its states made explicit.

    Attributes:
        main: The first subgraph, which is the one that LiteRT runs.
        inputs: The tensors of the file's own inputs, without the states.
        outputs: Those of its own outputs.
        states: Its variable tensors and resource variables.
    """

    def __init__(self, content: bytes) -> None:
        self._original = self._content = content
        try:
            self._model = litert("schema_py_generated").ModelT.InitFromPackedBuf(content, 0)
        except struct.error as error:
            raise InputError("the model is damaged or cut short; convert it again") from error
        self._inline_buffers()
        self.main = self.subgraph(0)
        self.inputs, self.outputs = self.main.inputs, self.main.outputs
        self.states = [
            TfliteState(k, k, np.zeros(tensor.shape, np.float32))
            for k, tensor in enumerate(self.main.tensors)
            if tensor.is_variable
        ]
        self._interpreters: dict[tuple[str, int | None], Interpreter] = {}
        self._check_state_is_in_main()
        if any(op.kind == "READ_VARIABLE" for op in self.main.operations):
            self._expose_resources()

    def subgraph(self, index: int) -> Subgraph:
        return Subgraph(self._model, index)

    def _inline_buffers(self) -> None:
        """Point to the weights that a converter stored after the end of the flatbuffer."""
        buffers = self._model.buffers or ()
        for buffer in buffers:
            if buffer.offset > 1:
                buffer.data = np.frombuffer(self._original, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        if sum(len(buffer.data) for buffer in buffers if buffer.data is not None) > MAX_BYTES:
            raise UnsupportedError(f"the model's weights are past the limit of {MAX_BYTES:,} bytes")

    def called_subgraphs(self) -> list[Subgraph]:
        """Return the subgraphs that a loop, a branch or a composite operator may run."""
        calls = (op for op in self.main.operations if op.kind == "CALL_ONCE")
        initialisers = {op.options.initSubgraphIndex for op in calls}
        if not any(op.kind in _CALLERS for op in self.main.operations):
            return []
        others = range(1, len(self._model.subgraphs))
        return [self.subgraph(index) for index in others if index not in initialisers]

    def _check_state_is_in_main(self) -> None:
        changes = any(op.kind == "ASSIGN_VARIABLE" for op in self.main.operations)
        for inner in self.called_subgraphs():
            kinds = {op.kind for op in inner.operations}
            has_state = "ASSIGN_VARIABLE" in kinds or (changes and "READ_VARIABLE" in kinds)
            if has_state or any(tensor.is_variable for tensor in inner.tensors):
                raise UnsupportedError(
                    "the model keeps state inside a loop or a branch, where it cannot be reset; "
                    "convert it with its states as inputs and outputs"
                )

    def _expose_resources(self) -> None:
        """Make each resource variable an input for its old value and an output for its new one."""
        graph, operations = self._model.subgraphs[0], self.main.operations
        variables, first, latest, same = {}, {}, dict[Any, int](), dict[int, int]()
        kept, starting = list[Any](), list[Any]()
        for raw, (kind, inputs, outputs, options) in zip(graph.operators, operations, strict=True):
            inputs = [same.get(k, k) for k in inputs]
            if kind == "VAR_HANDLE":
                variables[outputs[0]] = options.container or b"", options.sharedName
            elif kind == "ASSIGN_VARIABLE":
                latest[variables[inputs[0]]] = inputs[1]
                continue
            elif kind == "READ_VARIABLE":
                if (variable := variables[inputs[0]]) in latest:
                    same[outputs[0]] = latest[variable]
                    continue
                first[variable] = latest[variable] = outputs[0]
            raw.inputs = inputs
            (starting if kind in _RESOURCES else kept).append(raw)
        before, after = list(first.values()), [latest[variable] for variable in first]
        reader = self._packed(operators=starting, inputs=[], outputs=before)
        for old, new, held in zip(
            before, after, Interpreter(reader, "optimised")({}, before), strict=True
        ):
            graph.tensors[old].shape = list(held.shape)
            self.states.append(TfliteState(old, new, self.main.tensors[old].decoded(held)))
        own, self.outputs = self.outputs, [same.get(k, k) for k in self.outputs]
        graph.operators, graph.inputs = kept, self.inputs + before
        graph.outputs = list(dict.fromkeys(self.outputs + after))
        self._content, self.main = self._packed(), self.subgraph(0)
        self._compare_with_original(own)

    def _compare_with_original(self, outputs: Sequence[int]) -> None:
        """Run a few steps of a stream through the file as it was, and as it is now."""
        original, tensors = Interpreter(self._original, "optimised"), self.main.tensors
        states = {s.before: tensors[s.before].encoded(s.initial) for s in self.states}
        wanted = [*(state.after for state in self.states), *self.outputs]
        steps = {k: 4 * probe((_COMPARED_STEPS, *tensors[k].shape)) for k in self.inputs}
        for step in range(_COMPARED_STEPS):
            feeds = {k: tensors[k].encoded(values[step]) for k, values in steps.items()}
            results = self.interpreter("optimised")(feeds | states, wanted)
            states = dict(zip(states, results, strict=False))
            for ours, theirs in zip(results[len(states) :], original(feeds, outputs), strict=True):
                allowed = (
                    rounding_allowance(theirs, theirs.dtype) if theirs.dtype.kind == "f" else 0
                )
                if not np.allclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True):
                    raise UnsupportedError(
                        "the model's resource variables cannot be reset; convert it with its "
                        "states as inputs and outputs"
                    )

    def _packed(self, **changes: Any) -> bytes:
        """Write the flatbuffer again, with these fields of the main subgraph changed."""
        import flatbuffers

        model, graph = copy(self._model), copy(self._model.subgraphs[0])
        vars(graph).update(changes)
        # Signatures and metadata name tensors and operators by position, which may have changed.
        model.subgraphs, model.signatureDefs = [graph, *model.subgraphs[1:]], None
        model.metadata = [m for m in model.metadata or () if m.name == b"reduced_precision_support"]
        builder = flatbuffers.Builder(len(self._original) + 1024)
        builder.Finish(model.Pack(builder), IDENTIFIER)
        return bytes(builder.Output())

    def interpreter(self, kernels: str, logits: int | None = None) -> Interpreter:
        """Return the interpreter for a kernel set. It also keeps the tensor `logits`, if given."""
        if (kernels, logits) not in self._interpreters:
            content = self._content
            if logits is not None and logits not in self.main.outputs:
                content = self._packed(outputs=[*self.main.outputs, logits])
            self._interpreters[kernels, logits] = Interpreter(content, kernels)
        return self._interpreters[kernels, logits]
