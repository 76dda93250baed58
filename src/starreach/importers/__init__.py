"""Readers of other tools' formats: ONNX, TFLite, PyTorch and VNN-LIB."""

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
    session_config: Mapping[str, str] | None = None,
) -> Model:
    """Load a model from an ONNX file, a TFLite file or a PyTorch module.

    The model is checked against its runtime at the example's shape, or at one that it accepts, and
    again at each new shape. A file that runs but has no bound, such as a quantised one, loads all
    the same, and is refused only where a graph is needed.

    Args:
        source: The path of an ONNX or TFLite file, an `onnx.ModelProto`, or a `torch.nn.Module`.
        example: An input of the model. A PyTorch module needs one.
        inputs: For each other input of a file, a number, an array, or the name of the data's
            array to take for each sample. For a state, this is its first value.
        output: The name of the output to verify. A list, or `...` for all, gives several outputs,
            flattened and joined.
        states: For each state that the file does not show, the output that is its next value. An
            input that is paired with itself is no state, and keeps its value in a stream.
        session_config: The configuration entries of the onnxruntime session that the file is
            deployed in, if that is not the default one.

    Raises:
        InputError: The file cannot be read, or a choice does not fit it.
        UnsupportedError: The model can be neither bounded nor run. The message names the node.

    Example:
        >>> import numpy as np, starreach as sr
        >>> model = sr.load_model(sr.case_studies.model_path("vowels_lstm"))
        >>> model.layouts()[0], model(np.zeros((1, 7, 12))).shape
        ('btf', (1, 9))
    """
    import onnx

    from starreach.importers.onnx.file import read_with_hashes
    from starreach.importers.onnx.model import OnnxModel
    from starreach.importers.tflite.file import is_tflite
    from starreach.importers.tflite.model import load_tflite
    from starreach.model.base import Model

    if not all(isinstance(choice, Mapping | None) for choice in (inputs, states, session_config)):
        raise InputError("inputs, states and session_config must be dictionaries")
    model: OnnxModel
    if isinstance(source, str | os.PathLike) and is_tflite(source):
        model = load_tflite(source, session_config, inputs=inputs, output=output, states=states)
    elif isinstance(source, str | os.PathLike):
        proto, hashes = read_with_hashes(source)
        model = OnnxModel(proto, inputs, output, states, session_config)
        model.path, model.as_read = os.path.realpath(source), (model.content, hashes)
    elif isinstance(source, onnx.ModelProto):
        model = OnnxModel(source, inputs, output, states, session_config)
    elif inputs or states or session_config or output not in (None, ...):
        raise InputError(
            "inputs, states, an output and a session can be chosen only as a file is loaded"
        )
    elif isinstance(source, Model):
        return source.with_all_outputs() if output is ... else source
    elif "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from starreach.importers.pytorch import from_module

        model, example = from_module(source, example)
    else:
        raise InputError(
            f"cannot load a model from a {type(source).__name__}; pass the path of an ONNX file "
            "or a TFLite file, or a torch.nn.Module"
        )
    return model.checked(example)
