"""An ONNX file as a model."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.graph.nodes import Graph
from starreach.graph.tensor import Tensor
from starreach.importers.onnx import signature
from starreach.importers.onnx.file import naming_damage, normalised
from starreach.importers.onnx.logic import decided
from starreach.importers.onnx.parsed import Body, parse_model
from starreach.importers.onnx.registry import Prepared
from starreach.importers.onnx.runtime import Runtime
from starreach.importers.onnx.walker import Walker
from starreach.layers.agreement import probe
from starreach.layers.axes import batch_axis
from starreach.layers.model import Model, Shape, real_array
from starreach.layers.shapes import conform, fits, trial_lengths
from starreach.layers.windows import check_size

Result = TypeVar("Result")


class Batch(NamedTuple):
    """A batch whose size, above 1, is fixed in the file."""

    size: int
    input_axis: int
    output_axis: int


class OnnxModel(Model):
    """The first output of an ONNX graph, as a function of its data input.

    `input_shape` is the file's `declared` shape, but with 1 for a fixed batch.
    """

    has_runtime = True

    @naming_damage()
    def __init__(self, proto: onnx.ModelProto) -> None:
        proto = normalised(proto)
        self._body = body = parse_model(proto)
        self.content: bytes = proto.SerializeToString()
        data, states, self.lengths = signature.split_inputs(proto.graph, body)
        if lines := signature.unsupported(body, {data.name}):
            raise UnsupportedError(lines[0])
        self.input_name: str = data.name
        self.input_shape = self.declared = signature.declared_shape(data)
        self.batch: Batch | None = None
        self.dtype = _dtype(data).type
        self.states = {v.name: (signature.declared_shape(v) or (), _dtype(v)) for v in states}
        head = signature.trailing_head(body)
        self.head: str | None = None if head is None else head.outputs[0]
        self._read_metadata({entry.key: entry.value for entry in proto.metadata_props})

    def _read_metadata(self, metadata: dict[str, str]) -> None:
        try:
            rate, names = (
                json.loads(metadata.get(k, "null")) for k in ("sample_rate", "class_names")
            )
            if rate is not None and not (rate > 0 and rate == int(rate)):
                raise ValueError(rate)
            if not isinstance(names, list | None):
                raise ValueError(names)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(
                "in the model's metadata, sample_rate must be a whole number and class_names a "
                "JSON list"
            ) from error
        self.sample_rate = None if rate is None else int(rate)
        self.class_names = None if names is None else tuple(map(str, names))

    @cached_property
    def _body(self) -> Body:
        with clock.paused():
            return parse_model(onnx.load_model_from_string(self.content))

    @cached_property
    def _prepared(self) -> Prepared:
        return Prepared()

    @cached_property
    def _runtimes(self) -> dict[str | None, Runtime]:
        return {}

    def _feeds(self, x: Any) -> dict[str, Any]:
        sizes = dict(zip(self.declared or (), x.shape, strict=False))
        feeds = {self.input_name: x}
        for name, (declared, dtype) in self.states.items():
            shape = [n if isinstance(n, int) else sizes.get(n or "", 1) for n in declared]
            check_size(shape)
            steps = x.shape[self.lengths[name]] if name in self.lengths else 0
            feeds[name] = np.full(shape, steps, dtype)
        return feeds

    def _run(self, x: Array, evaluate: Callable[[Array], Result]) -> Result:
        """Evaluate on x in the declared shape. One sample is repeated to fill a fixed batch."""
        if self.batch is None or (self.declared and fits(x.shape, self.declared)):
            return evaluate(x.reshape(conform(x.shape, self.declared)))
        one = x.reshape(conform(x.shape, self.input_shape))
        y: Any = evaluate(one.repeat(self.batch.size, self.batch.input_axis))
        first: Result = y[(*[slice(None)] * self.batch.output_axis, slice(1))]
        return first

    def build(self, x: Tensor) -> Tensor:
        def evaluate(slots: Array) -> Tensor:
            walker = Walker(x.builder, self.dtype, self._prepared)
            (y,) = walker.run(self._body, self._feeds(Tensor(x.builder, slots)), {})
            if isinstance(y, list):
                raise UnsupportedError("the first output is a sequence, not a tensor; stack it")
            result = x.builder.tensor(decided(y))
            classes, rows = walker.softmax_sizes.get(self.head or ""), result.slots.squeeze()
            if classes is not None and rows.ndim == 1 and len(rows) != classes:
                raise UnsupportedError(
                    f"the trailing softmax {self.head!r} runs over {classes} of the {len(rows)} "
                    "outputs, so it does not keep their order; check its axis, or export the logits"
                )
            return result if self.head else Tensor(x.builder, result.slots)

        return self._run(x.slots, evaluate)

    def _runtime(self, logits: bool) -> Runtime:
        skip = self.head if logits else None
        if skip not in self._runtimes:
            self._runtimes[skip] = Runtime(self.content, skip)
        return self._runtimes[skip]

    def run_outside(self, x: Array, logits: bool) -> Array:
        runtime = self._runtime(logits)
        return self._run(np.asarray(x, self.dtype, order="C"), lambda v: runtime(self._feeds(v)))

    def replay(self, x: Array, logits: bool = True) -> Array:
        y = self.run_outside(x, logits)
        # After narrowing, only our own evaluation is in the model's precision.
        return super().replay(x, logits) if self._runtime(logits).narrowed else y

    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def check(self, example: Any = None) -> Shape | None:
        """Trace the model, and so compare it with onnxruntime. Gives the shape used, if any."""
        given = [] if example is None else [real_array(example, "the example")]
        if given and self.declared and not fits(given[0].shape, self.declared):
            self.check()  # The example may be one sample of a fixed batch.
        for x in given or map(probe, self._trial_shapes()):
            try:
                self._find_fixed_batch(self.graph_at(x))
                return x.shape
            except InputError as error:
                # A free axis may need a length that only the data knows.
                if isinstance(error, UnsupportedError) or given or x.shape == self.declared:
                    raise
        self._runtime(False)
        return None

    def _find_fixed_batch(self, graph: Graph) -> None:
        declared = self.declared or ()
        if len(declared) != len(graph.input_shape):
            return
        # A batch comes first, or second after time.
        for axis, size in enumerate(graph.input_shape[: min(len(declared) - 1, 2)]):
            output_axis = batch_axis(graph, axis) if size > 1 else None
            if output_axis is not None and isinstance(declared[axis], int):
                self.batch = Batch(size, axis, output_axis)
                self.input_shape = (*declared[:axis], 1, *declared[axis + 1 :])
            if output_axis is not None or size == 1:
                return

    def _trial_shapes(self) -> Iterator[Shape]:
        if self.declared is None:
            return
        base = tuple(n if isinstance(n, int) else 1 for n in self.declared)
        check_size(base)
        free = [k for k, n in enumerate(self.declared) if not isinstance(n, int)]
        if not free:
            yield base
        for length in trial_lengths(self.declared):
            for axis in reversed(free):
                yield (*base[:axis], length, *base[axis + 1 :])


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
