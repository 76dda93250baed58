"""A readable account of an ONNX file, also of one that cannot be verified."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import onnx

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.importers.onnx import signature
from starreach.importers.onnx.file import naming_damage, normalised, read_onnx
from starreach.importers.onnx.model import OnnxModel
from starreach.importers.onnx.movement import RESHAPING, SELECTING
from starreach.importers.onnx.parsed import Body, Node, parse_model
from starreach.layers.shapes import show

PLUMBING = (*RESHAPING, *SELECTING, "Identity", "Cast", "Concat", "Split", "Dropout", "Shape")
SHOWN = (
    *("hidden_size", "direction", "activations", "kernel_shape", "strides", "dilations", "group"),
    *("pads", "mode"),
)
#: An unrolled cell repeats for every step, so past this many lines the rest are only counted.
MAX_LINES = 40


@naming_damage()
def summarise(path: str | os.PathLike[str]) -> tuple[list[str], list[str]]:
    """Lines that describe the model, and a line for each thing that stops it being verified."""
    proto = normalised(read_onnx(path))
    body = parse_model(proto)
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in weights]
    producer = (
        f"{proto.producer_name} {proto.producer_version.partition(' ')[0]}".strip()
        or "an unnamed exporter"
    )
    opsets = ", ".join(f"{entry.domain} {entry.version}".strip() for entry in proto.opset_import)
    lines = [f"model: {path}, from {producer}, opset {opsets}"]
    lines += [f"input: {_value(value)}" for value in inputs]
    lines += [f"output: {_value(proto.graph.output[0])}"]
    lines += [f"output (not verified): {_value(value)}" for value in proto.graph.output[1:]]
    variable = {value.name for value in inputs}
    problems = signature.unsupported(body, variable)
    try:
        lines += _facts(OnnxModel(proto), body)
    except InputError as error:
        problems = list(dict.fromkeys([str(error), *problems]))
    layers = list(_layers(body, variable, {}, "  "))
    lines += ["layers:", *(line for _, line in layers[:MAX_LINES])]
    if rest := Counter(op for op, _ in layers[MAX_LINES:]):
        lines.append(f"  and {', '.join(f'{n} {op}' for op, n in rest.most_common())}")
    return lines, problems


def _value(value: onnx.ValueInfoProto) -> str:
    shape = signature.declared_shape(value)
    kind = onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()
    return f"{value.name!r}, {kind} {'of any shape' if shape is None else show(shape)}"


def _facts(model: OnnxModel, body: Body) -> Iterator[str]:
    checked = model.check()
    layouts = model.layouts()
    yield f"layout: {' or '.join(layouts) or 'known only with the data, or from --layout'}"
    if model.batch:
        yield f"batch: fixed at {model.batch.size}; each sample is repeated to fill it"
    if states := [name for name in model.states if name not in model.lengths]:
        yield f"states that start at zero: {', '.join(map(repr, states))}"
    for name, axis in model.lengths.items():
        yield f"length: {name!r} is set to the size of axis {axis}"
    if head := signature.trailing_head(body):
        yield f"margins are taken before: {head.label}"
    if model.sample_rate:
        yield f"sample rate: {model.sample_rate} Hz"
    if model.class_names:
        yield f"classes: {', '.join(map(repr, model.class_names))}"
    if checked is None:
        yield "check: waits for the data, as no trial shape fits"
    else:
        yield f"check: matches onnxruntime at input shape {show(checked)}"


def _layers(
    body: Body, outer: set[str], constants: dict[str, Array], indent: str
) -> Iterator[tuple[str, str]]:
    """The operator and a line for each node that computes on the input."""
    variable, constants = outer | set(body.inputs) - set(body.constants), constants | body.constants
    for node in body.nodes:
        if variable & node.reads and node.op not in ("Shape", "Size"):
            variable.update(node.outputs)
            if node.op not in PLUMBING:
                yield node.op, indent + _describe(node, constants)
            for inner in node.bodies:
                # A loop's first two inputs are its counter and its condition.
                skipped = inner.inputs[:2] if node.op == "Loop" else []
                own = replace(inner, inputs=[n for n in inner.inputs if n not in skipped])
                yield from _layers(own, variable, constants, indent + "  ")


def _describe(node: Node, constants: dict[str, Array]) -> str:
    details = [f"{name}={node.get(name)}" for name in SHOWN if name in node.attributes]
    shapes = [
        show(constants[n].shape) for n in node.inputs if n in constants and constants[n].size > 1
    ]
    if shapes:
        details.append(f"weights {' '.join(shapes)}")
    return f"{node.label}: {', '.join(details)}" if details else node.label
