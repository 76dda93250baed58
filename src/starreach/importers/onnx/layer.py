"""One layer of a loaded model, as a `Model` of its own. `cuts` finds the layers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from starreach.base.arrays import Array
from starreach.base.errors import InputError, NoBoundError, UnsupportedError
from starreach.importers.onnx.cuts import LayerGraph
from starreach.importers.onnx.parsed_file import Tail
from starreach.importers.onnx.runtime import Runtime
from starreach.ir.tensor import Tensor
from starreach.model.base import RunResult
from starreach.model.shapes import Shape, conform
from starreach.model.wrappers import Wrapper


class OnnxLayer(Wrapper):
    """The nodes of an `OnnxModel` between two cuts, which onnxruntime runs alone.

    Its input and output have the axes that the file has at those points. If the file has a fixed
    batch, the first layer fills it with one sample, and the last returns that sample's row.

    Args:
        model: The whole model.
        position: The layer's place in it, from 0.
        has_runtime: Whether onnxruntime runs it. If not, it runs as its graph, in float64.
    """

    model: Any

    def __init__(self, model: Any, position: int, has_runtime: bool = True) -> None:
        self.model, self.position, self.has_runtime = model, position, has_runtime
        self.dtype = self._piece.port.dtype.type
        self.input_shape = self._piece.port.shape if position else model.input_shape
        self.sample_rate = None if position else model.sample_rate
        self.class_names = model.class_names if self._is_last else None

    def __repr__(self) -> str:
        return self._piece.title

    @property
    def _piece(self) -> LayerGraph:
        piece: LayerGraph = self.model.pieces[self.position]
        return piece

    @property
    def _is_last(self) -> bool:
        return self.position == len(self.model.pieces) - 1

    @property
    def picks_class(self) -> bool:
        return self._is_last and self.model.picks_class

    @property
    def carries_state(self) -> bool:
        return any(name in self.model.inputs.states for name in self._piece.body.inputs)

    def initial_states(self, shape: Shape) -> dict[str, Array]:
        if self.carries_state:
            raise UnsupportedError(
                f"{self!r} is cut from a model with states, which it would start afresh in each "
                "window; stream the whole model"
            )
        return {}

    def _feeds(self, x: Array) -> tuple[Array, dict[str, Array]]:
        """Return x in the shape at the cut, and the values of the layer's other inputs."""
        piece, model = self._piece, self.model
        try:
            x = x.reshape(conform(x.shape, self.input_shape))
        except InputError as error:
            raise InputError(f"{self!r}: {error}") from None
        x = x if self.position else model._filled(x)[0]
        # Only the sizes of these are read.
        feeds = {p.name: np.zeros(piece.shape_of(p, x.shape), p.dtype) for p in piece.measured}
        if not model.inputs.others.keys().isdisjoint(piece.body.inputs):
            shape = feeds[model.inputs.data.name].shape if self.position else x.shape
            feeds |= model._others(shape, piece.body.inputs)
        return x, feeds

    @property
    def _row(self) -> tuple[Any, ...]:
        """The index of the sample's part of the output."""
        batch = self.model.batch
        return batch.first_row if batch and self._is_last else (...,)

    @property
    def _tail(self) -> Tail | None:
        tail: Tail | None = self.model._file.tail(self.model.outputs)
        return tail if self._is_last and tail and tail.head in self._piece.body.nodes else None

    def build(self, x: Tensor) -> Tensor:
        if self.model.no_bound:  # The runtime may quantise across cuts, so no part has a bound.
            raise NoBoundError(self.model.no_bound)
        (slots, others), body = self._feeds(x.slots), self._piece.body
        feeds = {**others, self._piece.port.name: Tensor(x.builder, slots)}
        y: Tensor = self.model._walk(x.builder, body, feeds, len(body.outputs))[0][self._row]
        return self.model._with_head(y) if self._tail else Tensor(y.builder, y.slots)

    @cached_property
    def _runtime(self) -> Runtime:
        piece, model = self._piece, self.model
        body, flat = piece.body, model._file.flat
        ports = {p.name: p for p in (*model.inputs.others.values(), *piece.measured, piece.port)}
        graph = helper.make_graph(
            [node.proto for node in body.nodes],
            "layer",
            [helper.make_tensor_value_info(name, ports[name].kind, None) for name in body.inputs],
            [],
            [numpy_helper.from_array(array, name) for name, array in body.constants.items()],
        )
        version = max(flat.ir_version, 4)  # Before that, weights had to be inputs too.
        proto = helper.make_model(graph, opset_imports=flat.opset_import, ir_version=version)
        extra = self._tail.for_logits() if self._tail else []
        logits = [node.output[0] for node in extra[-1:]]
        return Runtime(proto, body.outputs + logits, extra, model.session_config)

    def run(self, x: Array, states: Mapping[str, Array] | None = None) -> RunResult:
        if not self.has_runtime:
            return super().run(x)
        x, feeds = self._feeds(np.asarray(x, self.dtype, order="C"))
        ys = self._runtime({**feeds, self._piece.port.name: x})
        logits = ys.pop() if self._tail else None
        y = ys[0] if len(ys) == 1 else np.concatenate([np.ravel(part) for part in ys])
        logits = y if logits is None else logits
        return RunResult(y[self._row], logits[self._row], narrowed=self._runtime.narrowed)
