"""An ONNX file as a `Model`: `Walker` traces its graph, and onnxruntime runs it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from math import prod
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple, Self

import numpy as np
import onnx

from starreach.base.arrays import Array
from starreach.base.errors import (
    InputError,
    MismatchError,
    NoBoundError,
    TooLargeError,
    UnsupportedError,
)
from starreach.base.reading import real_array
from starreach.importers.onnx.cuts import LayerGraph, cut
from starreach.importers.onnx.file import fingerprint, naming_damage
from starreach.importers.onnx.inputs import listed, read_inputs
from starreach.importers.onnx.layer import OnnxLayer
from starreach.importers.onnx.operators import QUANTISED, RANDOM, unsupported
from starreach.importers.onnx.operators.masks import computed, undecided_error
from starreach.importers.onnx.parsed import Body
from starreach.importers.onnx.parsed_file import ParsedFile, Tail
from starreach.importers.onnx.protos import nodes
from starreach.importers.onnx.quantisation import ends_in_sigmoid, input_quantiser, same_steps
from starreach.importers.onnx.runtime import runtime_version
from starreach.importers.onnx.walker import Walker
from starreach.ir.nodes import Graph
from starreach.ir.tensor import Builder, Tensor
from starreach.model.agreement import probe
from starreach.model.axes import batch_axis
from starreach.model.base import Model, RunResult, listing
from starreach.model.batches import rows_are_independent
from starreach.model.runtimes import ONLY_RUNS, Quantiser, RuntimeModel
from starreach.model.shapes import Shape, check_size, conform, fits, show, trial_lengths
from starreach.model.tracer import Tracer, deployed_in

#: An output of these types is a class or a count, which a goal would take for a score.
CLASS_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.STRING)
#: From this many points on, they are run `BATCH` at a time, which pays for checking that they may.
LEAST_BATCHED, BATCH = 256, 32
#: A model with more values than this in a batch gains little from one.
MAX_BATCH_VALUES = 1_000_000
#: One output's name, or several, or `...` for all. Several are flattened and joined.
Outputs = str | Sequence[str] | EllipsisType | None


class FixedBatch(NamedTuple):
    """A batch whose size, above 1, is fixed in the file."""

    size: int
    input_axis: int
    output_axis: int

    @property
    def first_row(self) -> tuple[slice, ...]:
        """The index of the first sample's part of the output."""
        return (*[slice(None)] * self.output_axis, slice(1))


class OnnxModel(RuntimeModel):
    """Some outputs of an ONNX graph, by default the first, as a function of its data input.

    The arguments after the file are those of `load_model`.

    Attributes:
        content: The serialised file, with its external data.
        declared: The shape that the file states for its data input.
        input_shape: That shape, but with 1 for a fixed batch.
        inputs: The role of each input.
        outputs: The names of the outputs that are verified.
    """

    #: How the application rounds an integer input; see `Quantiser`.
    rounding = "nearest"
    #: Whether the runtime has several ways to compute the file, even if only one is chosen.
    has_kernel_sets = False
    #: The file that it was read from, if any. It is no part of the digest.
    path: str | None = None
    #: The `content` that was read from there, and the hashes of the files that held it.
    as_read: tuple[bytes, dict[str, Any]] | None = None

    @naming_damage()
    def __init__(
        self,
        proto: onnx.ModelProto,
        inputs: Mapping[str, Any] | None = None,
        output: Outputs = None,
        states: Mapping[str, str] | None = None,
        session_config: Mapping[str, Any] | None = None,
    ) -> None:
        self.session_config = {str(k): str(v) for k, v in (session_config or {}).items()}
        self.content: bytes = proto.SerializeToString()
        self.named_states = dict(states or {})
        self.outputs = self._chosen(output)
        self._chosen([new for name, new in self.named_states.items() if new != name] or None)
        self.inputs = read_inputs(self._file, self.outputs, inputs or {}, self.named_states)
        if lines := unsupported(self._file.body(self.outputs), {self.inputs.data.name}):
            self.no_bound = lines[0]
        self.input_shape = self.declared = self.inputs.data.shape
        self.batch: FixedBatch | None = None
        self.dtype = (
            self.inputs.data.dtype.type if self.inputs.data.dtype.kind == "f" else np.float32
        )
        self._read_metadata({entry.key: entry.value for entry in proto.metadata_props})

    def _chosen(self, output: Outputs) -> tuple[str, ...]:
        names = [port.name for port in self._file.outputs]
        if output is None or isinstance(output, EllipsisType):
            return tuple(names[:1] if output is None else names)
        chosen = tuple(output) if isinstance(output, list | tuple) and output else (output,)
        if unknown := [name for name in chosen if name not in names]:
            raise InputError(
                f"the model has no output {unknown[0]!r}; its outputs are {listed(names)}"
            )
        return tuple(map(str, chosen))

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
        if names is None and len(self.outputs) == 1:
            names = self._file.class_names.get(self.outputs[0])
        self.class_names = None if names is None else tuple(map(str, names))

    @property
    def _file(self) -> ParsedFile:
        if "_loaded" not in vars(self):
            self._loaded = ParsedFile(self.content, self.session_config)
        return self._loaded

    def _changed(self, **attributes: Any) -> Self:
        """Return a changed copy, which shares the parsed file and its sessions but no graph."""
        other = copy(self)  # This goes through __getstate__, which drops the caches.
        vars(other).update(attributes, _loaded=self._file, _cuts=self._cuts)
        return other

    @cached_property
    def _cuts(self) -> dict[tuple[str, ...], list[LayerGraph]]:
        return {}

    @property
    def pieces(self) -> list[LayerGraph]:
        """The parts of the graph that `layers` stand for."""
        if self.outputs not in self._cuts:
            self._cuts[self.outputs] = cut(
                self._file.flat, self._file.body(self.outputs), self.inputs
            )
        return self._cuts[self.outputs]

    def as_layers(self) -> tuple[Model, ...]:
        return self._layers

    @cached_property
    def _layers(self) -> tuple[Model, ...]:
        return tuple(OnnxLayer(self, position) for position in range(len(self.pieces)))

    def __repr__(self) -> str:
        source = [repr(Path(self.path).name)] if self.path else []
        shape = [f"input={show(self.input_shape)}"] if self.input_shape else []
        return listing(self, ", ".join(source + shape))

    @property
    def sample_inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.inputs.sources.values()))

    def for_data(self, names: Collection[str] | None) -> OnnxModel:
        inputs = self.inputs.for_data(names)
        return self if inputs.sources == self.inputs.sources else self._changed(inputs=inputs)

    def given(self, arrays: Mapping[str, Array] | None) -> OnnxModel:
        if not self.inputs.sources:
            return self
        return self._changed(inputs=replace(self.inputs, arrays=arrays))

    def with_all_outputs(self) -> OnnxModel:
        every = self._chosen(...)
        if every == self.outputs:
            return self
        return self.unbatched()._changed(outputs=every)

    def unbatched(self) -> OnnxModel:
        return self._changed(batch=None, input_shape=self.declared) if self.batch else self

    def _filled(self, x: Array) -> tuple[Array, tuple[Any, ...]]:
        """Return x in the declared shape, repeated to fill a fixed batch, and its row's index."""
        if self.batch is None or (self.declared and fits(x.shape, self.declared)):
            return x.reshape(conform(x.shape, self.declared)), (...,)
        one = x.reshape(conform(x.shape, self.input_shape))
        return one.repeat(self.batch.size, self.batch.input_axis), self.batch.first_row

    def _others(self, shape: Shape, names: Collection[str] | None = None) -> dict[str, Array]:
        """Return the values of the inputs besides the data, or of those among `names`."""
        inputs = self.inputs
        if names is not None:
            inputs = replace(inputs, others={n: p for n, p in inputs.others.items() if n in names})
        return inputs.values(shape, self.batch.size if self.batch else (*shape, 1)[0])

    @property
    def carries_state(self) -> bool:
        return bool(self.inputs.states)

    @property
    def picks_class(self) -> bool:
        return any(name in self._file.class_axes for name in self.outputs)

    def initial_states(self, shape: Shape) -> dict[str, Array]:
        self.inputs.check_streamable()
        values = self._others(self._filled(np.empty(shape, bool))[0].shape)
        return {name: values[name] for name in self.inputs.states}

    def build(self, x: Tensor) -> Tensor:
        return self.step(x, {})[0]

    def step(self, x: Tensor, states: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        self._require_graph()
        builder, (slots, first) = x.builder, self._filled(x.slots)
        body = self._file.body((*self.outputs, *(self.inputs.states[name] for name in states)))
        feeds = {**self._others(slots.shape), **states}
        feeds[self.inputs.data.name] = Tensor(builder, slots)
        y, new = self._walk(builder, body, feeds, len(self.outputs))
        carried = {name: Tensor(builder, s.slots) for name, s in zip(states, new, strict=True)}
        return self._with_head(y[first]), carried

    def _walk(
        self, builder: Builder, body: Body, feeds: Mapping[str, Any], count: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Trace a part of the file. Return its first `count` outputs, joined, and the others."""
        _check_fed(body, feeds)
        walker = Walker(builder, self.dtype, self._file.prepared)
        with deployed_in(builder, self.dtype):
            values = walker.run(body, feeds, {})
        for name, value in zip(body.outputs, values, strict=True):
            if isinstance(value, list):
                raise UnsupportedError(f"the output {name!r} is a sequence, not a tensor; stack it")
        results = [builder.tensor(computed(value)) for value in values]
        ys, new = results[:count], results[count:]
        for name, scores in zip(body.outputs, ys, strict=False):
            if name in self._file.class_axes:
                _check_class_axis(name, scores.shape, self._file.class_axes[name])
        y = ys[0] if len(ys) == 1 else builder.concatenate([part.reshape(-1) for part in ys])
        if not y.slots.size:
            raise InputError(
                f"the model's output is empty, with the shape {show(y.shape)}, at input shape "
                f"{show(builder.input.shape)}"
            )
        # The side of a choice that is not taken may be a logarithm of a negative number.
        if walker.left_open and isinstance(builder, Tracer) and not builder.seems_defined(y):
            raise undecided_error(walker.left_open)
        return y, new

    @property
    def tail(self) -> Tail | None:
        """The trailing activation that margins are taken before, if the model has one."""
        return None if self.no_bound else self._file.tail(self.outputs)

    def _require_graph(self) -> None:
        if self.no_bound:
            raise NoBoundError(f"{self.no_bound}; {ONLY_RUNS}")

    def _with_head(self, y: Tensor) -> Tensor:
        """Mark y's trailing activation only if onnxruntime can be asked for the same logits."""
        tail = self._file.tail(self.outputs)
        if tail is None:
            return Tensor(y.builder, y.slots)
        if y.head is None:
            raise UnsupportedError(
                f"{tail.head.label}: the output is not always its result; export the logits"
            )
        scores = y.slots.squeeze()
        if y.head.rows is not None and scores.ndim == 1 and len(scores) != y.head.width:
            raise UnsupportedError(
                f"the trailing softmax {tail.head.outputs[0]!r} runs over {y.head.width} of the "
                f"{len(scores)} outputs, so it does not keep their order; check its axis, or "
                "export the logits"
            )
        return y

    def run(self, x: Array, states: Mapping[str, Array] | None = None) -> RunResult:
        states = states or {}
        filled, first = self._filled(np.asarray(x, self.dtype, order="C"))
        feeds = self._others(filled.shape) if self.inputs.others else {}
        feeds |= {n: np.asarray(v, self.inputs.others[n].dtype) for n, v in states.items()}
        feeds[self.inputs.data.name] = filled
        values, logits = self._execute(feeds, tuple(self.inputs.states[name] for name in states))
        ys, new = values[: len(self.outputs)], values[len(self.outputs) :]
        y = ys[0] if len(ys) == 1 else np.concatenate([np.ravel(part) for part in ys])
        logits = y if logits is None else logits
        carried = dict(zip(states, new, strict=True))
        return RunResult(y[first], logits[first], carried, self._file.narrowed)

    def run_batch(self, points: Sequence[Array] | Array) -> RunResult:
        if len(points) < LEAST_BATCHED or (axis := self._batch_axis(points[0].shape)) is None:
            return super().run_batch(points)
        # Every batch has the one size that was checked, so the last is filled up.
        rows = np.arange(-(-len(points) // BATCH) * BATCH).reshape(-1, BATCH) % len(points)
        runs = [self.run(np.concatenate([points[k] for k in row], axis)) for row in rows]
        outputs, logits, *_ = zip(*runs, strict=True)
        ys = (np.concatenate(each)[: len(points), None] for each in (outputs, logits))
        return RunResult(next(ys), next(ys), narrowed=self._file.narrowed)

    def _batch_axis(self, shape: Shape) -> int | None:
        """Find an axis along which `BATCH` inputs of this shape each get their own result."""
        facts, declared = self._traces.of(self).facts, self.declared or ()
        if type(self) is not OnnxModel or self.inputs.others or len(declared) != len(shape):
            return None
        if (key := ("batch axis", shape)) not in facts:
            facts[key] = None
            for axis in (k for k, n in enumerate(declared[:2]) if not isinstance(n, int)):
                with suppress(InputError):
                    single = self.graph(shape)
                    if shape[axis] == 1 and single.starts[-1] * BATCH <= MAX_BATCH_VALUES:
                        batch = self.graph((*shape[:axis], BATCH, *shape[axis + 1 :]))
                        facts[key] = axis if rows_are_independent(single, batch, axis) else None
                        break
        found: int | None = facts[key]
        return found

    def _execute(
        self, feeds: Mapping[str, Array], carried: tuple[str, ...]
    ) -> tuple[list[Array], Array | None]:
        """Call the runtime for the outputs followed by the `carried` ones, and for any logits."""
        if not self.no_bound:
            return self._file.run(self.outputs, carried, feeds)
        if self.takes_codes:
            name = self.inputs.data.name
            feeds = {**feeds, name: self._known_quantiser(feeds[name])}
        values = self._file.session((*self.outputs, *carried), self.kernels)(feeds)
        for name, scores in zip(self.outputs, values, strict=False):
            if name in self._file.class_axes:
                _check_class_axis(name, scores.shape, self._file.class_axes[name])
        return values, None

    @property
    def takes_codes(self) -> bool:
        """Whether the file's input is an integer, which the application quantises."""
        return self.inputs.data.dtype.kind != "f"

    @property
    def quantiser(self) -> Quantiser | None:
        if "_quantiser" not in vars(self):
            data = self.inputs.data
            found = input_quantiser(self._file.flat.graph, data.name, data.dtype)
            for kernels in self.kernel_sets if found and not self.takes_codes else ():
                # The optimiser may drop or merge quantisers, and floats then get further.
                runs = self._file.session(self.outputs, kernels).optimised().graph
                if found and not same_steps(found, input_quantiser(runs, data.name, data.dtype)):
                    found = None
            self._quantiser = found and replace(found, rounding=self.rounding)
        return self._quantiser

    @property
    def ends_in_sigmoid(self) -> bool:
        return all(ends_in_sigmoid(self._file.flat.graph, name) for name in self.outputs)

    @property
    def _known_quantiser(self) -> Quantiser:
        if (quantiser := self.quantiser) is None:
            raise UnsupportedError("the model's input is not statically quantised")
        return quantiser

    def _code_rows(self, codes: Array, kernels: str | None) -> Array:
        """Check the arguments of `run_codes`, and give each row the shape of the file's input."""
        if kernels not in (None, *self.kernel_sets):
            raise InputError(f"the model's kernel sets are {listed(self.kernel_sets)}")
        if codes.dtype != self._known_quantiser.dtype or not len(codes):
            raise InputError(f"the codes must be rows of type {self._known_quantiser.dtype}")
        fixed = tuple(n if isinstance(n, int) else 1 for n in self.declared or ())
        flat = codes.shape[1:] == (prod(fixed),)
        shape = fixed if flat else conform(codes.shape[1:], self.declared)
        return np.ascontiguousarray(codes).reshape(len(codes), *shape)

    def run_codes(self, codes: Array, kernels: str | None = None, *, carry: bool = False) -> Array:
        rows, states = self._code_rows(codes, kernels), self.inputs.states if carry else {}
        session = self._file.session((*self.outputs, *states.values()), kernels or self.kernels)
        feeds, name, count = self._others(rows.shape[1:]), self.inputs.data.name, len(self.outputs)
        ys = []
        for row in rows if self.takes_codes else self._known_quantiser.values(rows):
            feeds[name] = row
            values = session(feeds)
            feeds.update(zip(states, values[count:], strict=True))
            ys.append(values[0] if count == 1 else np.concatenate(values[:count], axis=None))
        return np.stack(ys)

    def with_runtime(self, kernels: str | None = None, rounding: str | None = None) -> Self:
        if kernels not in (None, *self.kernel_sets):
            raise InputError(f"for this file, `kernels=` must be among {listed(self.kernel_sets)}")
        if rounding not in (None, self.rounding) and not self.takes_codes:
            raise InputError("`input_rounding=` is for a file whose input is an integer")
        chosen = (kernels,) if kernels else self.kernel_sets
        return self._changed(kernel_sets=chosen, rounding=rounding or self.rounding)

    def _add_provenance(self, record: dict[str, Any]) -> None:
        if self.as_read and self.as_read[0] == self.content:
            source, hashes = "file", deepcopy(self.as_read[1])
        else:  # This is the hash of the file that `onnx.save` would write.
            sha256 = hashlib.sha256(self.content).hexdigest()
            source, hashes = "memory", {"sha256": sha256, "external_data": {}}
        inputs = self.inputs
        values = {name: inputs.describe(name) for name in inputs.others}
        states = {
            name: {"next": new, "first": values.pop(name)} for name, new in inputs.states.items()
        }
        record["files"].append(
            {"format": "onnx", "source": source, **hashes}
            | {"runtime": "onnxruntime", "runtime_version": runtime_version()}
            | {"session_config": dict(self.session_config)}
            | {"input": inputs.data.name, "outputs": list(self.outputs)}
            | {"states": states, "fixed_inputs": values}
        )
        if self.has_kernel_sets:
            record["files"][-1]["kernels"] = list(self.kernel_sets)
        if self.no_bound and (codes := self.quantiser):
            record["files"][-1]["quantiser"] = vars(codes) | {
                "dtype": codes.dtype.name,
                "in_file": not self.takes_codes,
            }

    def digest(self) -> str:
        """Hash the file, and each choice of inputs and outputs that is not the default."""
        inputs, digest = self.inputs, self._fingerprint()
        arrays = {**inputs.fixed, **{f"data {k}": v for k, v in (inputs.arrays or {}).items()}}
        choices = [
            sorted((k, str(v.dtype), v.shape, v.tobytes().hex()) for k, v in arrays.items()),
            sorted(inputs.sources.items()),
            sorted(self.named_states.items()),
            self.outputs if self.outputs != self._chosen(None) else (),
        ]
        if not any(choices):
            return digest
        return hashlib.sha256(json.dumps([digest, *choices]).encode()).hexdigest()

    def _fingerprint(self) -> str:
        return fingerprint(self.content)

    def checked(self, example: Any = None) -> Self:
        """Return the model after `check`, or with no graph if it has no bound but can be run."""
        try:
            self.check(example)
        except MismatchError:
            raise
        except UnsupportedError as error:
            if isinstance(error, TooLargeError) and example is not None:
                raise
            reason = self.no_bound or str(error)
            scores = [port.name for port in self._file.outputs if port.kind not in CLASS_TYPES]
            if not set(self.outputs) <= set(scores):
                if scores:
                    reason += f'; `method="test"` can run it with `output="{scores[0]}"`'
                raise UnsupportedError(reason) from None
            try:
                return self._without_graph(reason)
            except InputError:
                raise (UnsupportedError(reason) if self.no_bound else error) from None
        return self

    def _without_graph(self, reason: str) -> Self:
        """Return the model that only runs, if onnxruntime loads it and it has one answer."""
        kinds = set()
        for node in nodes(self._file.flat):
            trains = node.op_type == "Dropout" and any(node.input[2:])
            if trains or node.op_type.startswith(RANDOM):
                raise UnsupportedError(reason)
            kinds.add(node.op_type)
        quantised = any(word in kind for kind in kinds for word in QUANTISED)
        sets = ("optimised", "reference") if quantised else self.kernel_sets
        for kernels in sets:
            self._file.session(self.outputs, kernels)
        return self._changed(no_bound=reason, kernel_sets=sets, has_kernel_sets=quantised)

    def check(self, example: Any = None) -> Shape | None:
        """Trace the model, and so compare it with onnxruntime.

        Args:
            example: An input to trace at. Without one, a few shapes that fit the file are tried.

        Returns:
            The shape that was traced, or None if none of those was accepted.
        """
        self._require_graph()
        given = [] if example is None else [real_array(example, "the example")]
        if given and self.declared and not fits(given[0].shape, self.declared):
            self.check()  # The example may be one sample of a fixed batch.
        for k, x in enumerate(given or map(probe, self._trial_shapes())):
            try:
                self._find_fixed_batch(self.given(None).graph_at(x))
                return x.shape
            except TooLargeError:
                if not k:
                    raise
                return None  # Shorter inputs did not fit, and longer ones are larger still.
            except InputError as error:
                # A free axis may need a length that only the data knows.
                if isinstance(error, UnsupportedError) or given or x.shape == self.declared:
                    raise
        self._file.runtimes(self.outputs, ())
        return None

    def _find_fixed_batch(self, graph: Graph) -> None:
        declared = self.declared or ()
        if len(declared) != len(graph.input_shape):
            return
        # A batch comes first, or second after time.
        for axis, size in enumerate(graph.input_shape[: min(len(declared) - 1, 2)]):
            output_axis = batch_axis(graph, axis) if size > 1 else None
            if output_axis is not None and isinstance(declared[axis], int):
                self.batch = FixedBatch(size, axis, output_axis)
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


def _check_class_axis(name: str, shape: Shape, axis: int) -> None:
    """Refuse an ArgMax along another axis than the one that goals take for the classes."""
    if not shape or shape[axis] == 1 or max(shape[axis:][1:], default=1) > 1:
        raise MismatchError(
            f"the ArgMax behind {name!r} runs along axis {axis} of {show(shape)}, which is not the "
            "last; export the scores"
        )


def _check_fed(body: Body, feeds: Collection[str]) -> None:
    """Ask for an input that only a further output reads, and that so has no role yet."""
    for name in body.used_inputs:
        if name not in feeds:
            raise InputError(f'the input {name!r} needs a value, as in `inputs={{"{name}": ...}}`')
