"""Reads an ONNX file with its external data, hashes it, and converts it to a supported opset."""

import gzip
import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx.external_data_helper import load_external_data_for_model

from starreach.base import clock
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.functions import inlined
from starreach.importers.onnx.protos import opset, tensors

#: The file and its external data together.
MAX_BYTES = 2**30
CHUNK = 2**24
OLDEST_OPSET = 7
ORT_IDENTIFIER = b"ORTM"
CONVERSION_ERRORS = (
    RuntimeError,
    onnx.checker.ValidationError,
    onnx.version_converter.ConvertError,
)
#: Formats that people mistake for ONNX. Several are pickles, which are never opened.
EXPORT_FIRST = {
    **dict.fromkeys([".pt", ".pth", ".pt2", ".ckpt", ".safetensors"], "torch.onnx.export"),
    **dict.fromkeys([".keras", ".h5", ".hdf5"], 'model.export(path, format="onnx")'),
    ".pb": "tf2onnx",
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
    """Report damage in a file that decodes but holds nonsense, such as a name that is not text."""
    try:
        yield
    except InputError:
        raise
    except MISFITS as error:
        raise InputError(f"the model is damaged; export it again ({first_line(error)})") from error


def first_line(error: BaseException) -> str:
    """Shorten another library's message, to quote it in one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def read_onnx(source: str | os.PathLike[str]) -> onnx.ModelProto:
    """Read a model, which may be gzipped, with its external data."""
    return read_with_hashes(source)[0]


@naming_damage()
def read_with_hashes(source: str | os.PathLike[str]) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """Read a model, and hash its files as `sha256sum` does.

    Returns:
        The model with its external data loaded, and a dictionary with the file's `sha256` and,
        under `external_data`, the SHA-256 of each file of weights by its name.

    Raises:
        InputError: The file is missing, damaged, too large or not ONNX.
    """
    path = Path(source)
    try:
        content = read_bytes(path)
        zipped = path.suffix.lower() == ".gz"
        sha256 = _sha256(path) if zipped else hashlib.sha256(content).hexdigest()
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    if content[4:8] == ORT_IDENTIFIER:
        raise UnsupportedError(
            f"{path} is in onnxruntime's own ORT format, which starreach does not read; give the "
            ".onnx file that it was converted from"
        )
    if not model.graph.output:
        exporter = EXPORT_FIRST.get(path.suffix.lower())
        fix = f"; export it to ONNX with {exporter}" if exporter else ", or is damaged"
        raise InputError(f"{path} is not an ONNX model{fix}")
    names = _external_names(model)
    _load_external_data(model, path)
    external = {name: _sha256(path.parent / name) for name in names}
    return model, {"sha256": sha256, "external_data": external}


def external_files(path: Path) -> list[Path]:
    """List the files that hold a model's weights. A model that cannot be read has none."""
    try:
        model = onnx.load_model_from_string(read_bytes(path))
    except (InputError, DecodeError):
        return []
    return [path.parent / name for name in _external_names(model)]


def _external_names(model: onnx.ModelProto) -> list[str]:
    external = (t for t in tensors(model) if t.data_location == onnx.TensorProto.EXTERNAL)
    return sorted({e.value for t in external for e in t.external_data if e.key == "location"})


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def normalised(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with its own functions written out, in an opset that onnxruntime runs."""
    if (version := opset(model)) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"the model is in opset {version}, and onnx {onnx.__version__} defines the operators "
            f"only up to opset {newest}; upgrade the onnx package, or export in an older opset"
        )
    model = inlined(model) if model.functions else model
    try:
        return _in_supported_opset(model)
    except CONVERSION_ERRORS as error:
        raise UnsupportedError(
            f"the model is damaged or too old; export it again: {first_line(error)}"
        ) from error


def _in_supported_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    if opset(model) >= OLDEST_OPSET:
        return model
    return onnx.version_converter.convert_version(model, OLDEST_OPSET)


def fingerprint(content: bytes) -> str:
    """Hash the `onnx` package's normal form of a file. Stored results folders are keyed by this."""
    model = onnx.load_model_from_string(content)
    with suppress(*CONVERSION_ERRORS):
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        model = _in_supported_opset(model)
    return hashlib.sha256(model.SerializeToString()).hexdigest()


def read_bytes(path: Path) -> bytes:
    """Read a model's file, which may be gzipped, unless it is past the limit."""
    try:
        return _unzipped(path)
    except TimeoutError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from error


def _unzipped(path: Path) -> bytes:
    _check_bytes(path, path.stat().st_size)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    parts: list[bytes] = []
    try:
        with gzip.open(path) as packed:
            while part := packed.read(CHUNK):
                clock.check()
                _check_bytes(path, len(parts) * CHUNK + len(part))
                parts.append(part)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a gzip file, or is damaged: {error}") from error
    return b"".join(parts)


def _check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UnsupportedError(f"{path} is past the limit of {MAX_BYTES:,} bytes")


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
