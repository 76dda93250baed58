"""What `starreach inspect` prints of a TFLite file."""

import os
from collections.abc import Callable
from typing import Any

from starreach.base.errors import InputError
from starreach.importers.onnx.summary import facts, layer_lines
from starreach.importers.tflite.file import Subgraph, TensorInfo, TfliteOperator
from starreach.importers.tflite.model import load_tflite
from starreach.model.base import Model
from starreach.model.shapes import show


def summarise(
    path: str | os.PathLike[str], deploy: Callable[[Model], Model] | None = None, **choices: Any
) -> tuple[list[str], list[str]]:
    """Describe a TFLite file, as the ONNX importer's `summarise` describes one of its own."""
    model = load_tflite(path, **choices)
    file, main = model.tflite, model.tflite.main
    lines = [f"model: {path}, a TFLite file"]
    lines += [f"input: {_value(main.tensors[k])}" for k in file.inputs]
    for tensor in (main.tensors[k] for k in file.outputs):
        verified = tensor.name in model.outputs
        lines.append(f"output{'' if verified else ' (not verified)'}: {_value(tensor)}")
    problems = []
    try:
        lines += facts(model, deploy)
    except InputError as error:
        problems.append(str(error))
    layers = [(op.kind, f"  {_describe(op, main)}") for op in main.operations]
    return lines + layer_lines(layers), problems


def _value(tensor: TensorInfo) -> str:
    codes = tensor.quantiser
    scale = f", with scale {codes.scale:g} and zero point {codes.zero_point}" if codes else ""
    return f"{tensor.name!r}, {tensor.type_name} {show(tensor.declared)}{scale}"


def _describe(operation: TfliteOperator, graph: Subgraph) -> str:
    read = (graph.tensors[k] for k in operation.inputs if k >= 0)
    weights = [f"{t.type_name} {show(t.shape)}" for t in read if t.is_constant and t.shape[1:]]
    return operation.kind + (f": weights {', '.join(weights)}" if weights else "")
