"""The networks of a VNN-LIB 2.0 query side by side, as one model of one flat input."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from fractions import Fraction
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers import load_model
from starreach.importers.onnx.file import read_onnx
from starreach.importers.onnx.inputs import FLOATS
from starreach.importers.onnx.protos import Port, input_ports
from starreach.importers.onnx.runtime import Runtime
from starreach.importers.vnnlib.declarations import INTEGERS, NetworkDeclaration, TensorDeclaration
from starreach.ir.tensor import Tensor
from starreach.model.agreement import probe
from starreach.model.base import Model, RunResult
from starreach.model.shapes import Declared, Shape, conform, show

_FLAT = "all the declared inputs"
#: A witness holds its integers among floats, and float32 has every whole number up to this.
MAX_INTEGER = 2**24
#: Gives the value to which the assertions fix an input's element, or None.
FixedValue = Callable[[str], Fraction | None]


class _NetworkModel(NamedTuple):
    """A model from a network's inputs, in this shape, to its hidden values and outputs."""

    model: Model
    shape: Shape


class JoinedNetworks(Model):
    """A model from each network's inputs in turn to each one's hidden values and outputs."""

    def __init__(self, parts: list[_NetworkModel]) -> None:
        self.parts = parts
        self.input_shape = (sum(prod(part.shape) for part in parts),)
        # Every model can take a value of the narrowest type.
        self.dtype = min((part.model.dtype for part in parts), key=lambda t: np.finfo(t).bits)
        self.has_runtime = any(part.model.has_runtime for part in parts)

    @property
    def picks_class(self) -> bool:
        return any(part.model.picks_class for part in self.parts)

    def _shares(self, x: Array) -> Iterator[tuple[Model, Array]]:
        start = 0
        for model, shape in self.parts:
            yield model, x[start : start + prod(shape)].reshape(shape)
            start += prod(shape)

    def build(self, x: Tensor) -> Tensor:
        built: dict[tuple[Model, bytes], Array] = {}  # Equal networks on equal inputs are one.
        outputs = []
        for model, slots in self._shares(x.slots):
            if (key := (model, slots.tobytes())) not in built:
                built[key] = model.build(Tensor(x.builder, slots)).slots.ravel()
            outputs.append(built[key])
        return Tensor(x.builder, np.concatenate(outputs))

    def run(self, x: Array, states: Mapping[str, Array] | None = None) -> RunResult:
        runs = [model.run(own) for model, own in self._shares(x)]
        y = np.concatenate([run.output.ravel() for run in runs])
        return RunResult(y, y, narrowed=any(run.narrowed for run in runs))


def _fitted(tensor: TensorDeclaration, shape: Declared | None, dtype: Any, where: str) -> Shape:
    """Return the model's shape for a declared tensor, which may differ in unit axes, or be flat."""
    if tensor.type not in ("real", found := np.dtype(dtype).name):
        raise InputError(f"{tensor.name} is declared {tensor.type}, but {where} is {found}")
    long = tuple(n for n in tensor.shape if n != 1)
    for given in (tensor.shape, long):
        with suppress(InputError):
            return conform(given, shape)
    fixed = tuple(n if isinstance(n, int) else 1 for n in shape or ())
    if prod(fixed) == prod(long) and 1 in (len(long), sum(n > 1 for n in fixed)):
        return fixed
    raise InputError(
        f"{tensor.name} is declared {show(tensor.shape)}, but {where} is {show(shape or ())}"
    )


def _check_count(kind: str, declared: list[TensorDeclaration], count: int) -> None:
    if len(declared) != count:
        raise InputError(f"{len(declared)} {kind}s are declared, but the model has {count}")


def _input_shapes(graph: onnx.GraphProto, network: NetworkDeclaration) -> dict[Port, Shape]:
    """Return each input's shape. Those with a stored value are all free, or all weights."""
    if len(input_ports(graph)) < len(network.inputs) == len(graph.input):
        free = {value.name for value in graph.input}
        for k in reversed(range(len(graph.initializer))):
            if graph.initializer[k].name in free:
                del graph.initializer[k]
    ports = input_ports(graph)
    _check_count("input", network.inputs, len(ports))
    varying = [port for port in ports if port.type_name not in INTEGERS] or ports
    if odd := [port for port in varying if port.kind not in FLOATS or port.kind != varying[0].kind]:
        raise UnsupportedError(
            f"the input {odd[0].name!r} has type {odd[0].type_name}; a network's inputs must all "
            "have one float type, apart from integers that the assertions fix"
        )
    return {
        port: _fitted(tensor, port.shape, port.dtype, f"the input {port.name!r}")
        for tensor, port in zip(network.inputs, ports, strict=True)
    }


def _integers(
    network: NetworkDeclaration, shapes: dict[Port, Shape], fixed: FixedValue
) -> dict[str, Array]:
    """Return the value of each of the model's integer inputs."""
    arrays = {}
    for tensor, (port, shape) in zip(network.inputs, shapes.items(), strict=True):
        if port.kind in FLOATS:
            continue
        held = np.iinfo(port.dtype)
        least, most, values = max(held.min, -MAX_INTEGER), min(held.max, MAX_INTEGER), []
        for element in tensor.elements():
            if (value := fixed(element)) is None or value % 1 or not least <= value <= most:
                raise UnsupportedError(
                    f"the input {port.name!r} is an integer, so {element} needs one whole value "
                    f"from {least:,} to {most:,}, as in (assert (== {element} 1))"
                )
            values.append(int(value))
        arrays[port.name] = np.array(values, port.dtype).reshape(shape)
    return arrays


def _show_results(
    proto: onnx.ModelProto,
    network: NetworkDeclaration,
    shapes: dict[Port, Shape],
    integers: Mapping[str, Array],
) -> list[str]:
    """Make the hidden values outputs too, check all outputs, and return their names."""
    graph = proto.graph
    _check_count("output", network.outputs, len(graph.output))
    computed = {name for node in graph.node for name in node.output}
    for tensor in network.hidden:
        if not tensor.node or tensor.node not in computed:
            raise InputError(f"no node has the output {tensor.node!r}, which {tensor.name} names")
    names = [*(str(t.node) for t in network.hidden), *(value.name for value in graph.output)]
    feeds = {port.name: probe(shape).astype(port.dtype) for port, shape in shapes.items()}
    feeds |= integers
    for tensor, name, y in zip(network.results, names, Runtime(proto, names)(feeds), strict=True):
        if not isinstance(y, np.ndarray) or y.dtype.kind != "f":
            raise UnsupportedError(f"{name!r}, which {tensor.name} stands for, is not of floats")
        # A float64 model may have been run in float32, for want of kernels.
        is_wide = tensor.type == "float64" and any(x.dtype == float for x in feeds.values())
        _fitted(tensor, y.shape, float if is_wide else y.dtype, repr(name))
        if all(value.name != name for value in graph.output):
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(float) if is_wide else y.dtype)
            graph.output.append(helper.make_tensor_value_info(name, kind, None))
    return names


def _merge_inputs(
    graph: onnx.GraphProto, shapes: dict[Port, Shape], integers: Mapping[str, Array]
) -> Shape:
    """Give the graph one flat input, from which the floats are gathered. Integers are stored."""
    size, names = 0, {port.name for port in shapes}
    for port, shape in shapes.items():
        where = f"{_FLAT}: {port.name}"
        positions = size + np.arange(prod(shape), dtype=np.int64).reshape(shape)
        stored = numpy_helper.from_array(integers.get(port.name, np.asarray(positions)), where)
        op, reads = ("Identity", [where]) if port.name in integers else ("Gather", [_FLAT, where])
        graph.initializer.append(stored)
        graph.node.insert(0, helper.make_node(op, reads, [port.name]))
        graph.input.append(helper.make_tensor_value_info(where, stored.data_type, shape))
        size += prod(shape)
    for k in reversed(range(len(graph.input))):
        if graph.input[k].name in names:
            del graph.input[k]
    kind = next(port.kind for port in shapes if port.name not in integers)
    graph.input.append(helper.make_tensor_value_info(_FLAT, kind, [size]))
    return (size,)


def _from_onnx(
    proto: onnx.ModelProto, network: NetworkDeclaration, fixed: FixedValue
) -> _NetworkModel:
    shapes = _input_shapes(proto.graph, network)
    integers = _integers(network, shapes, fixed)
    names = _show_results(proto, network, shapes, integers)
    (shape, *others) = shapes.values()
    shape = _merge_inputs(proto.graph, shapes, integers) if others or not shape else shape
    return _NetworkModel(load_model(proto, probe(shape), output=names).unbatched(), shape)


def _from_model(model: Model, network: NetworkDeclaration) -> _NetworkModel:
    if len(network.tensors) > 2:
        raise UnsupportedError("hidden nodes and further inputs or outputs need the ONNX file")
    shape = _fitted(network.inputs[0], model.input_shape, model.dtype, "the model's input")
    output = model.graph_at(probe(shape)).output
    _fitted(network.outputs[0], output.shape, model.dtype, "the model's output")
    return _NetworkModel(model, shape)


@contextmanager
def _naming(network: NetworkDeclaration) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"network {network.name}: {error}") from error


def _check_sources(networks: list[NetworkDeclaration], sources: Mapping[str, Any]) -> None:
    names = [network.name for network in networks]
    if unknown := sources.keys() - names:
        raise InputError(f"no network is named {min(unknown)!r}; the query has {', '.join(names)}")
    for name, source, *_ in networks:
        if source not in sources:
            raise InputError(
                f"network {source} is not declared equal-to another, so it needs a model of its "
                f'own, as in `networks={{"{source}": ...}}`'
            )
        if name != source and name in sources:
            raise InputError(f"network {name} is declared equal-to {source}; give it no model")


def join(
    networks: list[NetworkDeclaration], sources: Mapping[str, Any], fixed: FixedValue
) -> JoinedNetworks:
    """Join the networks, for each of whose names `sources` has a `Model`, ONNX file or proto."""
    _check_sources(networks, sources)
    made: dict[object, _NetworkModel] = {}
    read = cache(read_onnx)
    parts = []
    for network in networks:
        source = sources[network.source]
        key: tuple[object, ...] = network.source, *(tensor[1:] for tensor in network.tensors)
        with _naming(network):
            source = read(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
            is_file = isinstance(source, onnx.ModelProto)
            if is_file and any(Port.of(value).kind not in FLOATS for value in source.graph.input):
                # A model stores its integer inputs, so a copy with other values is another model.
                key += tuple(fixed(name) for tensor in network.inputs for name in tensor.elements())
            if key not in made and is_file:
                made[key] = _from_onnx(deepcopy(source), network, fixed)
            elif key not in made:
                made[key] = _from_model(load_model(source), network)
        parts.append(made[key])
    return JoinedNetworks(parts)
