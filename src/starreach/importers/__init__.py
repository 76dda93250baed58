"""Readers of other tools' formats: ONNX models, PyTorch modules and VNN-LIB properties."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from starreach.base.errors import InputError

if TYPE_CHECKING:
    from starreach.model.base import Model


def load_model(
    source: Any,
    example: Any = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    output: str | Sequence[str] | EllipsisType | None = None,
    states: Mapping[str, str] | None = None,
) -> Model:
    """A model from an ONNX file, an `onnx.ModelProto`, or a `torch.nn.Module` and an example input.

    The model is checked against onnxruntime at the example's shape, or at one that it accepts, and
    again at each new shape. What cannot be verified raises `UnsupportedError`, naming the node.

    `inputs` gives the other inputs of an ONNX model each a number or an array, which for a state is
    its first value, or the name of the data's array to take for each sample. `output` names the
    output to verify; a list, or `...` for all, gives several, flattened and joined. `states` names
    the output that is each state's next value, where the file does not show it; an input that is
    paired with itself keeps its value.

    >>> import numpy as np, starreach as sr
    >>> model = sr.load_model(sr.case_studies.model_path("vowels_lstm"))
    >>> model.layouts()[0], model(np.zeros((1, 7, 12))).shape
    ('btf', (1, 9))
    """
    import onnx

    from starreach.importers.onnx.file import read_with_hashes
    from starreach.importers.onnx.model import OnnxModel
    from starreach.model.base import Model

    if not all(isinstance(choice, Mapping | None) for choice in (inputs, states)):
        raise InputError("inputs and states must be dictionaries, with the inputs' names as keys")
    if isinstance(source, str | os.PathLike):
        proto, hashes = read_with_hashes(source)
        model = OnnxModel(proto, inputs, output, states)
        model.path, model.as_read = os.path.realpath(source), (model.content, hashes)
    elif isinstance(source, onnx.ModelProto):
        model = OnnxModel(source, inputs, output, states)
    elif inputs or states or output not in (None, ...):
        raise InputError(
            "inputs, states and an output can be chosen only as an ONNX file is loaded"
        )
    elif isinstance(source, Model):
        return source.with_all_outputs() if output is ... else source
    elif "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from starreach.importers.pytorch import from_module

        model, example = from_module(source, example)
    else:
        raise InputError(
            f"cannot load a model from a {type(source).__name__}; pass the path of an ONNX file "
            "or a torch.nn.Module"
        )
    model.check(example)
    return model
