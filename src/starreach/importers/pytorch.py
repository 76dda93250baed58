"""A `torch.nn.Module` as an ONNX model, checked against the module itself."""

import copy
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnx
import torch

from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.file import first_line
from starreach.importers.onnx.model import OnnxModel
from starreach.importers.pytorch_reads import data_as_detach, python_reads
from starreach.model.agreement import probe
from starreach.model.base import real_array

#: The operator behind `item`, `bool`, `int` and `float`.
SINGLE_VALUE = "_local_scalar_dense"


def from_module(original: torch.nn.Module, example: Any) -> tuple[OnnxModel, Array]:
    """The module in evaluation mode, and the example as an array.

    An axis is left free only if the export matches the module at two other sizes of it: tracing
    silently freezes a Python loop over time at the example's length.
    """
    module, x = _copied(original).cpu().eval(), _example(example)
    try:
        _run(module, x)
    except Exception as error:
        raise InputError(f"the module cannot run on the example: {first_line(error)}") from error
    others = {
        axis: [_resized(x, axis, n) for n in (size + 1, 2 * size + 3)]
        for axis, size in enumerate(x.shape)
    }
    free = [axis for axis, inputs in others.items() if _accepts(module, inputs)]
    proto = _export(module, x, free)
    loose = OnnxModel(proto)
    if not _matches(loose, module, [x, probe(x.shape)]):
        raise UnsupportedError(
            "the module's ONNX export does not match the module on the example; look for "
            "randomness or for state that changes between calls"
        )
    for axis in free:
        if not _matches(loose, module, others[axis]):
            proto.graph.input[0].type.tensor_type.shape.dim[axis].dim_value = x.shape[axis]
    return OnnxModel(proto), x


def _copied(module: torch.nn.Module) -> torch.nn.Module:
    # weight_norm and pruning keep computed tensors as attributes, which deepcopy refuses.
    attributes = (value for part in module.modules() for value in vars(part).values())
    computed = {id(t): t.detach().clone() for t in attributes if getattr(t, "grad_fn", None)}
    try:
        return copy.deepcopy(module, computed)
    except Exception as error:
        raise UnsupportedError(
            f"the module cannot be copied ({first_line(error)}); export it with torch.onnx.export"
        ) from error


def _example(example: Any) -> Array:
    if example is None:
        raise InputError("a PyTorch module needs an example input: load_model(module, example)")
    if isinstance(example, tuple):  # the arguments of forward, as torch.onnx.export takes them
        if len(example) != 1:
            raise UnsupportedError(
                f"the example has {len(example)} arguments, and a module may take only the data; "
                "export one with states or lengths with torch.onnx.export, and load the file"
            )
        (example,) = example
    return real_array(
        example.detach().cpu() if torch.is_tensor(example) else example, "the example"
    )


def _resized(x: Array, axis: int, size: int) -> Array:
    """The example at another size, with steps that differ even if it is all zeros."""
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return np.asarray(x.take(np.arange(size) % x.shape[axis], axis) + probe(shape) * (x.std() or 1))


def _tensor(module: torch.nn.Module, x: Array) -> torch.Tensor:
    floats = (p.dtype for p in module.parameters() if p.is_floating_point())
    return torch.as_tensor(x, dtype=next(floats, torch.float32))


def _run(module: torch.nn.Module, x: Array) -> Array:
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        y = module(_tensor(module, x))
    while isinstance(y, tuple | list | dict):
        y = next(iter(y.values() if isinstance(y, dict) else y))
    return np.asarray(y)


def _accepts(module: torch.nn.Module, inputs: Sequence[Array]) -> bool:
    try:
        for x in inputs:
            _run(module, x)
    except Exception:  # The module is the user's, and may raise anything.
        return False
    return True


def _matches(model: OnnxModel, module: torch.nn.Module, inputs: Sequence[Array]) -> bool:
    for x in inputs:
        wanted = _run(module, x)
        try:
            found = model.replay(x, logits=False)
        except InputError:
            return False
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.01)
        tolerance = max(1e-4, 16 * float(np.finfo(model.dtype).eps)) * scale
        if found.shape != wanted.shape or not np.allclose(found, wanted, 0, tolerance, True):
            return False
    return True


def _export(module: torch.nn.Module, x: Array, free: Sequence[int]) -> onnx.ModelProto:
    """By tracing if that records the whole module, since only tracing keeps lengths free."""
    inputs = (_tensor(module, x),)
    with warnings.catch_warnings(action="ignore"):
        reads = python_reads(module, _tensor(module, x))
    # TorchScript keeps a branch on a single value. Otherwise the newer exporter must judge it.
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        reads -= {SINGLE_VALUE}
    if frozen := sorted(reads - {SINGLE_VALUE}):
        raise UnsupportedError(
            f"the module reads values that depend on its input into Python, by `{frozen[0]}`, and "
            "an export would freeze them; choose with torch.where or torch.cond instead"
        )
    for axes in () if reads else (free, []):
        with suppress(Exception), _silenced(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            file: Any = io.BytesIO()
            names = {"x": {axis: f"axis{axis}" for axis in axes}}
            with data_as_detach():
                torch.onnx.export(
                    module, inputs, file, input_names=["x"], dynamic_axes=names, dynamo=False
                )
            if any(_froze_a_value(warning) for warning in caught):
                break
            return onnx.load_model_from_string(file.getvalue())
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(module, inputs, dynamo=True, verbose=False)
    except Exception as error:
        raise UnsupportedError(
            f"PyTorch cannot export the module to ONNX: {first_line(error.__cause__ or error)}"
        ) from error
    proto: onnx.ModelProto = program.model_proto
    return proto


@contextmanager
def _silenced() -> Iterator[None]:
    """A failed trace prints its whole graph from C++, even when the next attempt succeeds."""
    with open(os.dup(1), "wb") as saved, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 1)


def _froze_a_value(warning: warnings.WarningMessage) -> bool:
    """Whether the user's own code took a tensor for a Python value, as in `if x.sum() > 0`."""
    own = not warning.filename.startswith(tuple(torch.__path__))
    return own and issubclass(warning.category, torch.jit.TracerWarning)  # type: ignore[attr-defined]
