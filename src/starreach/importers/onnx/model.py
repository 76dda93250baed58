"""An ONNX file as a model."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.graph.tensor import Tensor
from starreach.importers.onnx import signature
from starreach.importers.onnx.logic import decided
from starreach.importers.onnx.parsed import Body, parse
from starreach.importers.onnx.registry import Prepared
from starreach.importers.onnx.runtime import Runtime
from starreach.importers.onnx.walker import Walker
from starreach.layers.agreement import probe
from starreach.layers.model import Model, Shape, real_array
from starreach.layers.shapes import conform

#: Lengths to try for a free axis when checking a model at load.
TRIAL_LENGTHS = (8, 64, 1024)


class OnnxModel(Model):
    """The first output of an ONNX graph, as a function of its data input."""

    has_runtime = True

    def __init__(self, proto: onnx.ModelProto) -> None:
        if proto.functions:
            proto = onnx.inliner.inline_local_functions(proto)
        self._body = body = _parse(proto)
        self.content: bytes = proto.SerializeToString()
        data, states = signature.split_inputs(proto.graph, body)
        if lines := signature.unsupported(body, {data.name}):
            raise UnsupportedError(lines[0])
        self.input_name: str = data.name
        self.input_shape = signature.declared_shape(data)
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
            return _parse(onnx.load_model_from_string(self.content))

    @cached_property
    def _prepared(self) -> Prepared:
        return Prepared()

    @cached_property
    def _runtimes(self) -> dict[str | None, Runtime]:
        return {}

    def _feeds(self, x: Any) -> dict[str, Any]:
        sizes = dict(zip(self.input_shape or (), x.shape, strict=False))
        feeds = {self.input_name: x}
        for name, (declared, dtype) in self.states.items():
            shape = [n if isinstance(n, int) else sizes.get(n or "", 1) for n in declared]
            feeds[name] = np.zeros(shape, dtype)
        return feeds

    def build(self, x: Tensor) -> Tensor:
        x = x.reshape(*conform(x.shape, self.input_shape))
        walker = Walker(x.builder, self.dtype, self._prepared)
        y = x.builder.tensor(decided(walker.run(self._body, self._feeds(x), {})[0]))
        return y if self.head else Tensor(y.builder, y.slots)

    def replay(self, x: Array, logits: bool = True) -> Array:
        skip = self.head if logits else None
        if skip not in self._runtimes:
            self._runtimes[skip] = Runtime(self.content, skip)
        x = np.asarray(x, self.dtype, order="C")
        return self._runtimes[skip](self._feeds(x.reshape(conform(x.shape, self.input_shape))))

    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def check(self, example: Any = None) -> None:
        """Trace the model, and so compare it with onnxruntime, at a shape that it accepts."""
        if example is not None:
            self.graph_at(real_array(example, "the example"))
            return
        shapes = list(self._trial_shapes())
        for shape in shapes:
            try:
                self.graph_at(probe(shape))
                return
            except UnsupportedError:
                raise
            except InputError:
                # A free axis may need a length that only the data knows.
                if len(shapes) == 1:
                    raise

    def _trial_shapes(self) -> Iterator[Shape]:
        if self.input_shape is None:
            return
        base = tuple(n if isinstance(n, int) else 1 for n in self.input_shape)
        free = [k for k, n in enumerate(self.input_shape) if not isinstance(n, int)]
        if not free:
            yield base
        for length in TRIAL_LENGTHS:
            for axis in reversed(free):
                yield (*base[:axis], length, *base[axis + 1 :])


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _parse(proto: onnx.ModelProto) -> Body:
    versions = [entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
    body = parse(proto.graph, max(versions, default=1), outputs=1)
    if body.captured or not body.outputs:
        raise InputError(f"the model is damaged: it never defines {sorted(body.captured)[:3]}")
    return body
