"""A TFLite file as a `Model`: its translation to ONNX gives the graph, and LiteRT runs it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from onnx import TensorProto
from onnx.helper import make_tensor_value_info

from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.file import naming_damage
from starreach.importers.onnx.layer import OnnxLayer
from starreach.importers.onnx.model import OnnxModel, Outputs
from starreach.importers.onnx.runtime import Runtime
from starreach.importers.tflite.file import TensorInfo, TfliteFile, read_tflite
from starreach.importers.tflite.labels import packed_labels
from starreach.importers.tflite.runtime import litert, naming_litert, working_kernel_sets
from starreach.importers.tflite.translation import NEXT, interface, translated
from starreach.model.base import Model
from starreach.model.runtimes import Quantiser
from starreach.model.shapes import show


class _Logits(NamedTuple):
    """The tensor that goes into a trailing activation."""

    tensor: int
    name: str
    #: Applies the softmax's factor and any moves that follow the activation, if there are some.
    arrange: Runtime | None


class TfliteModel(OnnxModel):
    """Some outputs of a TFLite file, by default the first, as a function of its data input.

    The model takes and gives real values. It quantises them for an integer input, and dequantises
    an integer output, with the scale and the zero point that the file states.

    Args:
        flatbuffer: The file.
        name: What messages call it.
        inputs: As for `load_model`.
        output: As for `load_model`.
        states: As for `load_model`. The file's own variables are states already.

    Attributes:
        flatbuffer: The file.
        translation: Its ONNX form, or only its inputs and outputs. A copy whose `content` differs,
            as hardening makes, is an ONNX file like any other.
    """

    has_kernel_sets = True

    @naming_damage()
    def __init__(
        self,
        flatbuffer: bytes,
        name: str = "the model",
        inputs: Mapping[str, Any] | None = None,
        output: Outputs = None,
        states: Mapping[str, str] | None = None,
    ) -> None:
        working = working_kernel_sets(flatbuffer, name)
        self.flatbuffer = flatbuffer
        file, first, pairs = self.tflite, {}, {}
        for state in file.states:
            key, values = file.main.tensors[state.before].name, np.unique(state.initial)
            first[key], pairs[key] = values[0] if len(values) == 1 else state.initial, key + NEXT
        try:
            proto, no_bound = translated(file), ""
        except UnsupportedError as error:
            proto, no_bound = interface(file), str(error)
        super().__init__(proto, {**first, **(inputs or {})}, output, {**pairs, **(states or {})})
        self.kernel_sets, self.no_bound = working, no_bound or self.no_bound
        self.translation = self.content
        shapes = {tensor.name: tensor.shape for tensor in file.main.tensors}
        if len(self.outputs) == 1 and (shape := shapes.get(self.outputs[0])):
            self.class_names = packed_labels(flatbuffer, shape[-1])

    @property
    def tflite(self) -> TfliteFile:
        """The parsed flatbuffer, with its interpreters."""
        if "_tflite" not in vars(self):
            self._tflite = TfliteFile(self.flatbuffer)
        return self._tflite

    def _changed(self, **attributes: Any) -> Self:
        return super()._changed(_tflite=self.tflite, **attributes)

    def __repr__(self) -> str:
        if not self.no_bound:
            return super().__repr__()
        source = f"{Path(self.path).name!r}, " if self.path else ""
        return f"{type(self).__name__}({source}input={show(self.input_shape or ())})"

    def as_layers(self) -> tuple[Model, ...]:
        """LiteRT cannot run a part of a file, so a layer is only its graph, if the file has one."""
        if self.no_bound:
            return (self,)
        return tuple(OnnxLayer(self, k, has_runtime=False) for k in range(len(self.pieces)))

    @property
    def _ports(self) -> dict[str, tuple[int, TensorInfo]]:
        """For each input and output, the index of its tensor, and how its values are encoded."""
        if "_named" not in vars(self):
            file, tensors = self.tflite, self.tflite.main.tensors
            named = {tensors[k].name: (k, tensors[k]) for k in file.main.inputs + file.outputs}
            for before, after, _ in file.states:
                named[tensors[before].name] = before, tensors[before]
                named[tensors[before].name + NEXT] = after, tensors[before]
            index, data = named[self.inputs.data.name]
            if data.quantiser:
                quantiser = replace(data.quantiser, rounding=self.rounding)
                named[data.name] = index, data._replace(quantiser=quantiser)
            self._named = named
        return self._named

    @property
    def takes_codes(self) -> bool:
        return self._ports[self.inputs.data.name][1].quantiser is not None

    @property
    def quantiser(self) -> Quantiser | None:
        index, data = self._ports[self.inputs.data.name]
        return data.quantiser or self.tflite.main.quantiser_behind(index)

    @property
    def quantises_in_order(self) -> bool:
        index, _ = self._ports[self.inputs.data.name]
        return self.takes_codes or not self.tflite.main.is_reordered(index)

    @property
    def quantiser_wraps(self) -> bool:
        return not self.takes_codes and self.kernel_sets != ("xnnpack",)

    @property
    def ends_in_sigmoid(self) -> bool:
        return all(self.tflite.main.ends_in_sigmoid(self._ports[name][0]) for name in self.outputs)

    def _execute(
        self, feeds: Mapping[str, Array], carried: tuple[str, ...]
    ) -> tuple[list[Array], Array | None]:
        if self.content != self.translation:
            return super()._execute(feeds, carried)
        wanted, logits = [self._ports[name] for name in (*self.outputs, *carried)], self._logits
        indices = [k for k, _ in wanted] + ([logits.tensor] if logits else [])
        interpreter = self.tflite.interpreter(self.kernels, logits.tensor if logits else None)
        held = interpreter(self._encoded(feeds), indices)
        values = [info.decoded(x) for (_, info), x in zip(wanted, held, strict=False)]
        if logits and logits.arrange:
            return values, logits.arrange({**feeds, logits.name: held[-1]})[0]
        return values, held[-1] if logits else None

    @property
    def _logits(self) -> _Logits | None:
        """Where LiteRT holds the input of a trailing softmax or sigmoid, if there is one."""
        if (tail := self.tail) is None:
            return None
        if "_found_logits" not in vars(self):
            main = self.tflite.main
            makers = {main.tensors[k].name: op for op in main.operations for k in op.outputs}
            index = makers[tail.head.outputs[0]].inputs[0]
            name, arrange = main.tensors[index].name, None
            if tail.after or tail.head.inputs[0] != name:
                rest, extra = deepcopy(self._file.flat), tail.for_logits()
                for k in [k for k, node in enumerate(rest.graph.node) if name in node.output]:
                    del rest.graph.node[k]
                    rest.graph.input.append(make_tensor_value_info(name, TensorProto.FLOAT, None))
                arrange = Runtime(rest, extra[-1].output[:1], extra)
            self._found_logits = _Logits(index, name, arrange)
        return self._found_logits

    def _encoded(self, feeds: Mapping[str, Array]) -> dict[int, Array]:
        ports = self._ports
        return {ports[name][0]: ports[name][1].encoded(x) for name, x in feeds.items()}

    def run_codes(self, codes: Array, kernels: str | None = None, *, carry: bool = False) -> Array:
        rows, ports = self._code_rows(codes, kernels), self._ports
        if not self.takes_codes:
            rows = self._known_quantiser.values(rows)
        data, others = ports[self.inputs.data.name][0], self._encoded(self._others(rows.shape[1:]))
        outputs = [ports[name] for name in self.outputs]
        carried = [(ports[a], ports[b]) for a, b in self.inputs.states.items()] if carry else []
        interpreter = self.tflite.interpreter(kernels or self.kernels)
        shapes = [y.shape for y in interpreter({data: rows[0], **others}, [k for k, _ in outputs])]
        results = [
            np.empty((len(rows), *shape), info.dtype)
            for shape, (_, info) in zip(shapes, outputs, strict=True)
        ]
        net = interpreter.net
        set_tensor, invoke, get_tensor = net.set_tensor, net.invoke, net.get_tensor
        with naming_litert():
            for k, row in enumerate(rows):
                set_tensor(data, row)
                for index, value in others.items():
                    set_tensor(index, value)
                invoke()
                for result, (index, _) in zip(results, outputs, strict=False):
                    result[k] = get_tensor(index)
                for (old, takes), (new, gives) in carried:
                    value = get_tensor(new)
                    others[old] = value if takes is gives else takes.encoded(gives.decoded(value))
        ys = [info.decoded(y) for y, (_, info) in zip(results, outputs, strict=True)]
        return ys[0] if len(ys) == 1 else np.hstack([y.reshape(len(y), -1) for y in ys])

    def _chosen(self, output: Outputs) -> tuple[str, ...]:
        if output is ...:  # The next values of its variables are not among the file's own outputs.
            return tuple(
                dict.fromkeys(self.tflite.main.tensors[k].name for k in self.tflite.outputs)
            )
        return super()._chosen(output)

    def _add_provenance(self, record: dict[str, Any]) -> None:
        super()._add_provenance(record)
        if self.content != self.translation:
            return
        own = {"format": "tflite", "source": "file" if self.path else "memory"}
        own |= {"sha256": hashlib.sha256(self.flatbuffer).hexdigest()}
        record["files"][-1] |= own | {"runtime": "LiteRT", "runtime_version": litert().__version__}

    def _fingerprint(self) -> str:
        if self.content != self.translation:
            return super()._fingerprint()
        return hashlib.sha256(self.flatbuffer).hexdigest()

    def _without_graph(self, reason: str) -> Self:
        graphs = self.tflite.main, *self.tflite.called_subgraphs()
        kinds = (op.kind for graph in graphs for op in graph.operations)
        if random := [kind for kind in kinds if kind.startswith(("RANDOM", "MULTINOM"))]:
            raise UnsupportedError(f"{random[0]} is random, so the model has no one answer")
        return self._changed(no_bound=reason)


def load_tflite(path: Any, session_config: Any = None, **choices: Any) -> TfliteModel:
    """Read a file. The arguments are those of `load_model`."""
    if session_config:
        raise InputError("`session_config=` is for ONNX files; for LiteRT, give `kernels=`")
    model = TfliteModel(read_tflite(path), str(path), **choices)
    model.path = os.path.realpath(path)
    return model
