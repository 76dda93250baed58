"""What each input of a model is for, and the values that those besides the data get."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.movement import PASSING, SELECTING
from starreach.importers.onnx.parsed import Body
from starreach.importers.onnx.protos import Port, input_ports
from starreach.importers.onnx.recurrent import KINDS
from starreach.layers.windows import check_size
from starreach.model.shapes import Declared, Shape, conform, fits, show

#: Where each operator takes an initial state.
STATE_INPUTS = {"LSTM": slice(5, 7), "GRU": slice(5, 6), "RNN": slice(5, 6), "Loop": slice(2, None)}
FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
BYTES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


@dataclass(frozen=True)
class Inputs:
    """Noise goes on `data` alone."""

    data: Port
    others: dict[str, Port]
    #: The inputs that the user gave a value. For a state, it is the first one.
    fixed: dict[str, Array]
    #: These start at zero, unless they are given.
    states: tuple[str, ...]
    #: Inputs that count the data's steps, and the axis that they count.
    lengths: dict[str, int]
    #: For each input that goes with a sample, the name of its array in the data.
    sources: dict[str, str]
    #: One sample's arrays, by those names. None stands for ones, which serve to find shapes.
    arrays: Mapping[str, Array] | None = field(default_factory=dict)

    def for_data(self, names: Collection[str] | None) -> Inputs:
        """An array with an input's name feeds that input, also if it was taken for a state."""
        names = {*self.others, *self.sources.values()} if names is None else names
        if missing := [name for name, source in self.sources.items() if source not in names]:
            raise self._missing(missing, names)
        named = {n: n for n in self.others if n in names and n not in (*self.fixed, *self.lengths)}
        return replace(self, sources=named | self.sources)

    def describe(self, name: str) -> dict[str, Any] | None:
        """Say where an input's value comes from, for `Model.provenance`. None is a zero state."""
        if name in self.sources:
            return {"from_data": self.sources[name]}
        if name in self.lengths:
            return {"length_of_axis": self.lengths[name]}
        if (array := self.fixed.get(name)) is None:
            return None
        if array.size == 1:
            return {"value": array.item()}
        return {"shape": list(array.shape), "sha256": hashlib.sha256(array.tobytes()).hexdigest()}

    def _missing(self, missing: list[str], found: Collection[str] = ()) -> InputError:
        if (first := self.data.name) in found:
            return InputError(
                f"the model's input {first!r} would get the samples and the noise, but the data "
                "has a further array of that name; to feed it that one, give "
                f'`inputs={{"{first}": "{first}"}}`'
            )
        wanted = listed(self.sources[name] for name in missing)
        instead = f" (it has {listed(found)})" if found else ""
        return InputError(
            f"besides {self.data.name!r} the model needs {listed(missing)}: store {wanted} in the "
            f"data, with an entry for each sample{instead}, or give one value for all, as in "
            f'`inputs={{"{missing[0]}": ...}}`'
        )

    def values(self, shape: Shape, batch: int = 1) -> dict[str, Array]:
        """The other inputs, for data of this shape. One sample's values fill a `batch`."""
        if self.sources and self.arrays is not None:
            self.for_data(self.arrays)
        sizes = {n: size for n, size in zip(self.data.shape or (), shape, strict=False) if n}
        values = {}
        for name, port in self.others.items():
            if name in self.sources:
                value: Any = 1 if self.arrays is None else self.arrays[self.sources[name]]
            else:
                value = shape[self.lengths[name]] if name in self.lengths else 0
            declared = port.shape and tuple(sizes.get(n or "", n) for n in port.shape)
            values[name] = _shaped(_typed(self.fixed.get(name, value), port), port, declared, batch)
        return values


def _typed(value: Any, port: Port) -> Array:
    check_size(getattr(value, "shape", ()))
    with suppress(ValueError, TypeError, OverflowError), np.errstate(all="ignore"):
        given = np.asarray(value)
        if given.dtype.kind in "biuf":
            array = given.astype(port.dtype, order="C")
            if np.isfinite(array).all() if port.kind in FLOATS else (array == given).all():
                return array
    raise InputError(f"the input {port.name!r} takes finite numbers of type {port.type_name}")


def _shaped(array: Array, port: Port, declared: Declared | None, batch: int) -> Array:
    """A number fills the input. An array may lack its unit axes, and the batch axis."""
    if declared is None or fits(array.shape, declared):
        return array
    single = [(*declared[:k], 1, *declared[k + 1 :]) for k, n in enumerate(declared) if n == batch]
    for target in (declared, *single) if array.ndim else [(1,) * len(declared)]:
        with suppress(InputError):
            array = array.reshape(conform(array.squeeze().shape, target))
            break
    else:
        raise InputError(
            f"the input {port.name!r} takes the shape {show(declared)}, not {show(array.shape)}"
        )
    shape = [n if isinstance(n, int) else own for n, own in zip(declared, array.shape, strict=True)]
    check_size(shape)
    return np.broadcast_to(array, shape).copy()


def read_inputs(
    graph: onnx.GraphProto, body: Body, given: Mapping[str, Any], paired: Mapping[str, str]
) -> Inputs:
    """`given` maps inputs to values, or to the names of arrays in the data. `paired` maps states
    to their next values, and an input that is no state to itself."""
    ports = {port.name: port for port in input_ports(graph)}
    if unknown := [name for name in (*given, *paired) if name not in ports]:
        raise InputError(f"the model has no input {unknown[0]!r}; its inputs are {listed(ports)}")
    starts = feeding(body, {n for node in body.nodes for n in state_inputs(node.op, node.inputs)})
    # A streaming model hands each state back as a further output of the same shape.
    further = [Port.of(v) for k, v in enumerate(graph.output) if k or v.name not in body.outputs]
    returned = {(port.kind, port.smallest) for port in further if [port.name] != body.outputs}
    # Its sizes are often left free, and then only the names tell.
    every = list(map(Port.of, graph.output))
    named = {
        name
        for name, port in ports.items()
        if any(map(port.returns_as, every if name in given else further))
    }
    shaped = {name for name, port in ports.items() if (port.kind, port.smallest) in returned}
    states = [
        name
        for name in ports
        if name in {*starts, *paired, *named, *shaped}
        if paired.get(name) != name
    ]
    free = [port for name, port in ports.items() if name not in given and name not in paired]
    if not free:
        raise InputError("the model has no input" + (" left for the data" if ports else ""))
    data = min(free, key=lambda p: (_is_switch(p), *(p.name in s for s in (starts, states, named))))
    # A loop's first value may as well be the data, so that is no reason to pass an input over.
    cells = (node for node in body.nodes if node.op in KINDS)
    certain = feeding(body, {name for node in cells for name in state_inputs(node.op, node.inputs)})
    for port in free[: free.index(data)] if data.name in states else ():
        if not _is_switch(port) and port.name not in {*certain, *named, *shaped}:
            raise InputError(
                f"either of the inputs {port.name!r} and {data.name!r} may be the data, and the "
                f'other a state; give the state a first value, as in `inputs={{"{data.name}": 0}}`'
            )
    _check_type(data, body)
    used = body.used_inputs
    rest = [p for name, p in ports.items() if p is not data and name not in (*states, *given)]
    lengths = _lengths(body, data, rest)
    extra = [port for port in rest if port.name in used and port.name not in lengths]
    _refuse_constants(data, extra, body)
    sources = {name: value for name, value in given.items() if isinstance(value, str)}
    return Inputs(
        data,
        others={
            name: port
            for name, port in ports.items()
            if port is not data and (name in used or name in states or name in given)
        },
        fixed={name: _typed(v, ports[name]) for name, v in given.items() if name not in sources},
        states=tuple(name for name in states if name != data.name),
        lengths=lengths,
        sources=sources | {port.name: port.name for port in extra},
    )


def state_inputs(op: str, inputs: list[str]) -> list[str]:
    return inputs[STATE_INPUTS.get(op, slice(0))]


def feeding(body: Body, names: Iterable[str]) -> set[str]:
    """These values, and all that they are rearranged from."""
    found = set(names)
    for node in reversed(body.nodes):
        if node.op in (*PASSING, *SELECTING, "Split", "Concat") and found & set(node.outputs):
            found.update(node.inputs if node.op == "Concat" else node.inputs[:1])
    return found


def _is_switch(port: Port) -> bool:
    return port.shape == () or port.kind == onnx.TensorProto.BOOL


def _check_type(data: Port, body: Body) -> None:
    if data.kind in FLOATS:
        return
    readers = [f", read by {node.label}," for node in body.nodes if data.name in node.inputs]
    if data.kind in BYTES or any("Quant" in reader for reader in readers):
        advice = "its activations are quantised, so export the float model"
    elif data.kind in (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
        advice = "for integer tokens, export the part after the embedding"
    else:
        advice = "export the model with a float input"
    raise UnsupportedError(
        f"the input {data.name!r}{''.join(readers[:1])} has type {data.type_name}, and noise is "
        f"defined on floats only; {advice}"
    )


def _refuse_constants(data: Port, extra: list[Port], body: Body) -> None:
    """A scalar is a setting, and a vector taken from the data is its mean. No sample has one."""
    subtractions = [node.inputs for node in body.nodes if node.op == "Sub"]
    subtracted = {b for a, b in subtractions if data.name in feeding(body, [a])} if extra else ()
    means = [p for p in extra if p.name in subtracted and sum(n > 1 for n in p.smallest) <= 1]
    if constants := [*means, *(port for port in extra if port.shape == ())]:
        keras = " (Keras 3 exports the statistics of a Normalization layer as inputs)"
        raise UnsupportedError(
            f"besides {data.name!r} the model has the inputs {listed(p.name for p in extra)}"
            f"{keras if means else ''}; give each its value, as in "
            f'`inputs={{"{constants[0].name}": ...}}`'
        )


def _lengths(body: Body, data: Port, others: list[Port]) -> dict[str, int]:
    """Inputs that become `sequence_lens`, as in a packed sequence, and the axis they count."""
    names = {name for node in body.nodes if node.op in KINDS for name in node.inputs[4:5]}
    for node in reversed(body.nodes):
        if node.op in (*PASSING, "TopK", "Gather") and names & set(node.outputs):
            names.add(node.inputs[0])
    found = {}
    for port in (port for port in others if port.name in names):
        axes = enumerate(data.shape or ())
        time = [k for k, n in axes if not isinstance(n, int) and n not in (port.shape or ())]
        if len(time) == 1:
            found[port.name] = time[0]
    return found
