"""The role of each input of an ONNX file, and the values that those besides the data get.

One input is the data, which is perturbed. Each other one is a state, a length, a value that the
user fixed, or an array that comes with each sample. Only a state has a default, which is zero.
"""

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
from starreach.importers.onnx.operators.recurrent import CELLS
from starreach.importers.onnx.parsed import Body
from starreach.importers.onnx.parsed_file import ParsedFile
from starreach.importers.onnx.protos import PASSING, Port, input_ports
from starreach.importers.onnx.quantisation import input_quantiser
from starreach.importers.onnx.states import INITIAL_STATES, moved_inputs, shown_states
from starreach.model.shapes import Declared, Shape, check_size, conform, fits, show

FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
BYTES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


@dataclass(frozen=True)
class Inputs:
    """The inputs of a file, by their roles. Perturbations apply to `data` alone."""

    data: Port
    others: dict[str, Port]
    #: The inputs that the user gave a value. For a state, it is the first one.
    fixed: dict[str, Array]
    #: For each state, the output that is its next value. It starts at zero unless it is given.
    states: dict[str, str]
    #: For each other input that the user has not called constant, the spare outputs that fit it.
    possible_states: dict[str, list[str]]
    #: Inputs that count the data's steps, and the axis that they count.
    lengths: dict[str, int]
    #: For each input that goes with a sample, the name of its array in the data.
    sources: dict[str, str]
    #: One sample's arrays, by those names. None stands for ones, which serve to find shapes.
    arrays: Mapping[str, Array] | None = field(default_factory=dict)

    def for_data(self, names: Collection[str] | None) -> Inputs:
        """Feed each input, or a state's first value, from the data's array of the same name."""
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
            f'`inputs={{"{missing[0]}": ...}}`{self.state_advice(missing[0])}'
        )

    def state_advice(self, name: str) -> str:
        """Return a clause that says how to call this input a state, if an output fits it."""
        if not (outputs := self.possible_states.get(name)):
            return ""
        output = outputs[0] if len(outputs) == 1 else "OUTPUT"
        return (
            f"; if {name!r} is a state, with its next value in {' or '.join(map(repr, outputs))}, "
            f'give `states={{"{name}": "{output}"}}`'
        )

    def check_streamable(self) -> None:
        """Ask whether an input is a state before a stream keeps its value in every window."""
        for name in self.possible_states:
            raise InputError(
                f"the input {name!r} may be a state: to keep its value in every window, give "
                f'`states={{"{name}": "{name}"}}`{self.state_advice(name)}'
            )

    def values(self, shape: Shape, batch: int = 1) -> dict[str, Array]:
        """Return the value of each input besides the data.

        Args:
            shape: The shape of the data input, which settles the free sizes of the others.
            batch: The size of the batch, which one sample's values are repeated to fill.
        """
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
    """Fit a value to an input. A number fills it, and an array may lack unit and batch axes."""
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
    file: ParsedFile, chosen: tuple[str, ...], given: Mapping[str, Any], paired: Mapping[str, str]
) -> Inputs:
    """Give each input of a file its role.

    Args:
        file: The parsed file.
        chosen: The outputs that are verified.
        given: The user's value for some inputs, or the name of their array in the data.
        paired: The user's word on states. It maps a state to its next value, and an input that is
            no state to itself.

    Raises:
        InputError: A name is unknown, or no input is left for the data.
        UnsupportedError: The data is not of floats, or a setting has no value.
    """
    ports = {port.name: port for port in input_ports(file.flat.graph)}
    if unknown := [name for name in (*given, *paired) if name not in ports]:
        raise InputError(f"the model has no input {unknown[0]!r}; its inputs are {listed(ports)}")
    body, pairs = file.body(chosen), dict(paired)
    if len(ports) > 1:
        whole = file.body(tuple(port.name for port in file.outputs))
        shown = shown_states(list(ports.values()), file.outputs, whole, given)
        pairs = {name: new for name, new in shown.items() if new not in paired.values()} | pairs
    states = {name: pairs[name] for name in ports if pairs.get(name, name) != name}
    free = [port for name, port in ports.items() if name not in given and name not in pairs]
    if not free:
        raise InputError("the model has no input" + (" left for the data" if ports else ""))
    cells = (node for node in body.nodes if node.op in CELLS)
    starts = _moved_from(body, {n for node in cells for n in node.inputs[INITIAL_STATES[node.op]]})
    data = min(free, key=lambda port: (_is_switch(port), port.name in starts))
    if data.kind not in BYTES or not input_quantiser(file.flat.graph, data.name, data.dtype):
        _check_type(data, body)
    rest = [port for port in free if port is not data]
    lengths = _lengths(body, data, rest)
    extra = [port for port in rest if port.name in body.used_inputs and port.name not in lengths]
    _refuse_constants(data, extra, body)
    sources = {name: value for name, value in given.items() if isinstance(value, str)}
    fed = {*body.used_inputs, *states, *given} - {data.name}
    spare = [
        output
        for k, output in enumerate(file.outputs)
        if (k or output.name not in chosen) and output.name not in states.values()
    ]
    return Inputs(
        data,
        others={name: port for name, port in ports.items() if name in fed},
        fixed={name: _typed(v, ports[name]) for name, v in given.items() if name not in sources},
        states=states,
        possible_states={
            name: fitting
            for name, port in ports.items()
            if name in fed and name not in pairs and name not in lengths
            if (fitting := [output.name for output in spare if port.fits(output)])
        },
        lengths=lengths,
        sources=sources | {port.name: port.name for port in extra},
    )


def _moved_from(body: Body, names: Iterable[str]) -> set[str]:
    """Return these values, and all those that they are rearranged from."""
    found = set(names)
    for node in reversed(body.nodes):
        if not found.isdisjoint(node.outputs):
            found.update(moved_inputs(node))
    return found


def _is_switch(port: Port) -> bool:
    return port.shape == () or port.kind == onnx.TensorProto.BOOL


def _check_type(data: Port, body: Body) -> None:
    if data.kind in FLOATS:
        return
    if "float" in data.type_name:
        raise UnsupportedError(
            f"the input {data.name!r} has type {data.type_name}, whose rounding no proof covers; "
            "export the model in float32"
        )
    readers = [f", read by {node.label}," for node in body.nodes if data.name in node.inputs]
    if data.kind in BYTES or any("Quant" in reader for reader in readers):
        advice = "the file gives it no single scale, so export the model with a float input"
    elif data.kind in (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
        advice = "for integer tokens, export the part after the embedding"
    else:
        advice = "export the model with a float input"
    raise UnsupportedError(
        f"the input {data.name!r}{''.join(readers[:1])} has type {data.type_name}, and noise is "
        f"defined on floats only; {advice}"
    )


def _refuse_constants(data: Port, extra: list[Port], body: Body) -> None:
    """Ask for a scalar input, or for a mean that is subtracted: neither comes with a sample."""
    subtractions = [node.inputs for node in body.nodes if node.op == "Sub"]
    subtracted = (
        {b for a, b in subtractions if data.name in _moved_from(body, [a])} if extra else ()
    )
    means = [p for p in extra if p.name in subtracted and sum(n > 1 for n in p.smallest) <= 1]
    if constants := [*means, *(port for port in extra if port.shape == ())]:
        keras = " (Keras 3 exports the statistics of a Normalization layer as inputs)"
        raise UnsupportedError(
            f"besides {data.name!r} the model has the inputs {listed(p.name for p in extra)}"
            f"{keras if means else ''}; give each its value, as in "
            f'`inputs={{"{constants[0].name}": ...}}`'
        )


def _lengths(body: Body, data: Port, others: list[Port]) -> dict[str, int]:
    """Find the inputs that become `sequence_lens`, as in a packed sequence, and their axes."""
    names = {name for node in body.nodes if node.op in CELLS for name in node.inputs[4:5]}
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
