"""A `torch.nn.Module` as a `Model`: its ONNX export is traced, and the module itself is run.

`pytorch_audit.py` finds what an export would drop. Whatever that misses still meets the runtime
cross-check, which compares each proof with the module.
"""

import copy
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

import cloudpickle
import numpy as np
import onnx
import torch
from torch.utils._pytree import tree_leaves

from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.reading import real_array
from starreach.importers.onnx.file import first_line
from starreach.importers.onnx.model import OnnxModel
from starreach.importers.pytorch_audit import audit, data_as_detach
from starreach.model.agreement import probe

#: The operator behind `item`, `bool`, `int` and `float`.
SINGLE_VALUE = "_local_scalar_dense"


class _Deployed:
    """A copy of the user's module, with the file that it was exported as."""

    def __init__(self, module: torch.nn.Module, content: bytes) -> None:
        self.module, self.content = module, content

    def __deepcopy__(self, memo: object) -> "_Deployed":
        return self  # Nothing edits it.

    def __reduce__(self) -> Any:
        """Pickle the module for a worker, with classes that it could not import and TorchScript."""
        file = io.BytesIO()
        _ModulePickler(file).dump(self.module)
        return _unpickled, (file.getvalue(), self.content)


class _ModulePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, file := io.BytesIO())
            return torch.jit.load, (io.BytesIO(file.getvalue()),)
        return super().reducer_override(value)


def _unpickled(module: bytes, content: bytes) -> _Deployed:
    return _Deployed(cloudpickle.loads(module), content)


class TorchModel(OnnxModel):
    """An exported module whose outputs come from the module itself.

    Only the logits before a trailing softmax or sigmoid, which the module does not return, come
    from the export. A copy with other weights, as hardening makes, is an ONNX file like any other.
    """

    def __init__(self, proto: onnx.ModelProto, module: torch.nn.Module) -> None:
        super().__init__(proto)
        self._deployed = _Deployed(module, self.content)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_deployed": self._deployed}

    def _execute(
        self, feeds: Mapping[str, Array], carried: tuple[str, ...]
    ) -> tuple[list[Array], Array | None]:
        if self._deployed.content != self.content:
            return super()._execute(feeds, carried)
        try:
            ys = _outputs(self._deployed.module, feeds[self.inputs.data.name])
        except Exception as error:  # The module is the user's, and may raise anything.
            raise InputError(f"the module cannot run: {first_line(error)}") from error
        named = dict(zip((port.name for port in self._file.outputs), ys, strict=False))
        logits = super()._execute(feeds, carried)[1] if self._file.tail(self.outputs) else None
        return [named[name] for name in self.outputs], logits

    def _without_graph(self, reason: str) -> Self:
        model = super()._without_graph(reason)
        if model.has_kernel_sets:  # Its codes would go to onnxruntime, and not to the module.
            raise UnsupportedError(reason)
        return model

    def _add_provenance(self, record: dict[str, Any]) -> None:
        super()._add_provenance(record)
        if self._deployed.content == self.content:
            runtime = {"runtime": "PyTorch", "runtime_version": str(torch.__version__)}
            record["files"][-1] |= {"source": "pytorch", **runtime}


def from_module(original: torch.nn.Module, example: Any) -> tuple[TorchModel, Array]:
    """Export a copy of a module in evaluation mode.

    An axis is left free only if the export matches the module at two other sizes of it, because
    tracing silently freezes a Python loop over time at the example's length.

    Returns:
        The model, and the example as an array.

    Raises:
        UnsupportedError: No export computes what the module does.
    """
    module, x = _copied(original).cpu().eval(), _example(example)
    try:
        _outputs(module, x)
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
    return TorchModel(proto, module), x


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
    """Resize the example along one axis, with steps that differ even if it is all zeros."""
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return np.asarray(x.take(np.arange(size) % x.shape[axis], axis) + probe(shape) * (x.std() or 1))


def _tensor(module: torch.nn.Module, x: Array) -> torch.Tensor:
    floats = (p.dtype for p in module.parameters() if p.is_floating_point())
    return torch.tensor(x, dtype=next(floats, torch.float32))


def _outputs(module: torch.nn.Module, x: Array) -> list[Array]:
    """Run the module, and list the tensors that it returns in the order of an export's outputs."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        ys = module(_tensor(module, x))
    return [y.detach().numpy().copy() for y in tree_leaves(ys) if torch.is_tensor(y)]


def _accepts(module: torch.nn.Module, inputs: Sequence[Array]) -> bool:
    try:
        for x in inputs:
            _outputs(module, x)
    except Exception:  # The module is the user's, and may raise anything.
        return False
    return True


def _matches(model: OnnxModel, module: torch.nn.Module, inputs: Sequence[Array]) -> bool:
    for x in inputs:
        wanted = _outputs(module, x)[0]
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
    """Export by tracing, which keeps the `free` axes free, or else with `torch.export`."""
    inputs = (_tensor(module, x),)
    with warnings.catch_warnings(action="ignore"):
        reads, edits_alias, assigns_data, caught = audit(module, _tensor(module, x))
    if caught:
        raise UnsupportedError(
            f"the module catches an error from `{caught}`, and an export holds only the path that "
            "the example takes; remove the `try`, or choose with torch.where or torch.cond"
        )
    if assigns_data:
        raise UnsupportedError(
            "the module assigns to a tensor's `.data`, which an export drops; use a new tensor"
        )
    # TorchScript keeps a branch on a single value. Otherwise the newer exporter must judge it.
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        reads -= {SINGLE_VALUE}
    if frozen := sorted(reads - {SINGLE_VALUE}):
        raise UnsupportedError(
            f"the module reads values that depend on its input into Python, by `{frozen[0]}`, and "
            "an export would freeze them; choose with torch.where or torch.cond instead"
        )
    # Only torch.export rewrites an edit in place for all the views of its memory.
    for axes in () if reads or edits_alias else (free, []):
        with suppress(Exception), _silenced(), warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            file: Any = io.BytesIO()
            names = {"x": {axis: f"axis{axis}" for axis in axes}}
            with data_as_detach():
                torch.onnx.export(
                    module, inputs, file, input_names=["x"], dynamic_axes=names, dynamo=False
                )
            if any(_froze_a_value(warning) for warning in raised):
                break
            return onnx.load_model_from_string(file.getvalue())
    try:
        with warnings.catch_warnings(action="ignore"), data_as_detach(), _quiet_log():
            program: Any = torch.onnx.export(
                module, (_tensor(module, x),), dynamo=True, verbose=False
            )
    except Exception as error:
        which = ", which edits a view in place," if edits_alias else ""
        cause = first_line(error.__cause__ or error)
        raise UnsupportedError(
            f"PyTorch cannot export the module{which} to ONNX: {cause}"
        ) from error
    proto: onnx.ModelProto = program.model_proto
    return proto


@contextmanager
def _silenced() -> Iterator[None]:
    """Hide standard output, where C++ prints the whole graph of a trace that fails."""
    with open(os.dup(1), "wb") as saved, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 1)


@contextmanager
def _quiet_log() -> Iterator[None]:
    """Hide the exporter's notices about optional packages, such as torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _froze_a_value(warning: warnings.WarningMessage) -> bool:
    """Tell whether the user's code took a tensor for a Python value, as in `if x.sum() > 0`."""
    own = not warning.filename.startswith(tuple(torch.__path__))
    return own and issubclass(warning.category, torch.jit.TracerWarning)  # type: ignore[attr-defined]
