"""Reading an ONNX file, with its external data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx.external_data_helper import load_external_data_for_model

from starreach.base.errors import InputError, UnsupportedError
from starreach.graph.tensor import MAX_NODES

#: The file and its external data together.
MAX_BYTES = 2**30
OLDEST_OPSET = 7
#: Formats that people mistake for ONNX. Several are pickles, which are never opened.
EXPORT_FIRST = {
    **dict.fromkeys([".pt", ".pth", ".pt2", ".ckpt", ".safetensors"], "torch.onnx.export"),
    **dict.fromkeys([".keras", ".h5", ".hdf5"], 'model.export(path, format="onnx")'),
    **dict.fromkeys([".pb", ".tflite"], "tf2onnx"),
    ".mat": "exportONNXNetwork",
}
#: What numpy and onnx raise on a node that is malformed, or does not fit its inputs.
MISFITS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    AssertionError,
)


@contextmanager
def naming_damage() -> Iterator[None]:
    """A file can decode and still hold nonsense, such as a name that is not text."""
    try:
        yield
    except InputError:
        raise
    except MISFITS as error:
        raise InputError(f"the model is damaged; export it again ({first_line(error)})") from error


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all those nested in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in graphs(model.graph):
        yield from graph.initializer
        for node in graph.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def first_line(error: BaseException) -> str:
    """Another library's message, short enough to quote in one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


@naming_damage()
def read_onnx(source: str | os.PathLike[str]) -> onnx.ModelProto:
    path = Path(source)
    try:
        _check_bytes(path, path.stat().st_size)
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from error
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        exporter = EXPORT_FIRST.get(path.suffix.lower())
        fix = f"; export it to ONNX with {exporter}" if exporter else ", or is damaged"
        raise InputError(f"{path} is not an ONNX model{fix}")
    _load_external_data(model, path)
    return model


def opset(model: onnx.ModelProto) -> int:
    return max((e.version for e in model.opset_import if e.domain in ("", "ai.onnx")), default=1)


def normalised(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its own functions written out, in an opset that onnxruntime runs."""
    try:
        if model.functions:
            _check_inlined_size(model)
            model = onnx.inliner.inline_local_functions(model)
        if opset(model) < OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except (
        RuntimeError,
        onnx.checker.ValidationError,
        onnx.version_converter.ConvertError,
    ) as error:
        raise UnsupportedError(
            f"the model is damaged or too old; export it again: {first_line(error)}"
        ) from error
    return model


def _check_inlined_size(model: onnx.ModelProto) -> None:
    """Functions that call functions can double the graph at each level."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def nodes(graph: Any) -> int:
        return sum(size((n.domain, n.op_type, n.overload)) for g in graphs(graph) for n in g.node)

    @cache
    def size(key: tuple[str, str, str]) -> int:
        return nodes(functions[key]) if key in functions else 1

    if nodes(model.graph) > MAX_NODES:
        raise UnsupportedError(
            f"the model's functions expand past the limit of {MAX_NODES:,} nodes"
        )


def _check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UnsupportedError(f"{path} takes {size:,} bytes, past the limit of {MAX_BYTES:,}")


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    folder, total = path.parent.resolve(), 0
    for tensor in tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            name = entries.get("location", "")
            if "\0" in name or not (data := (folder / name).resolve()).is_relative_to(folder):
                raise UnsupportedError(
                    f"{path} keeps weights in {name!r}, outside its own folder; save the model "
                    "with its data beside it"
                )
            if not data.is_file():
                raise InputError(f"{path} keeps its weights in {name!r}; copy that file beside it")
            length = entries.get("length", "")
            total += int(length) if length.isdecimal() else data.stat().st_size
            _check_bytes(path, total)
    try:
        load_external_data_for_model(model, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"cannot read the external data of {path}: {first_line(error)}") from error
