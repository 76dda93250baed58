"""Readers of other tools' formats: ONNX models, PyTorch modules and VNN-LIB properties."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from starreach.base.errors import InputError

if TYPE_CHECKING:
    from starreach.layers.model import Model


def load_model(source: Any, example: Any = None) -> Model:
    """A model from an ONNX file, an `onnx.ModelProto`, or a `torch.nn.Module` and an example input.

    The model is checked against onnxruntime at the example's shape, or at one that it accepts, and
    again at each new shape. What cannot be verified raises `UnsupportedError`, naming the node.
    """
    import onnx

    from starreach.importers.onnx.file import read_onnx
    from starreach.importers.onnx.model import OnnxModel
    from starreach.layers.model import Model

    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        model = OnnxModel(read_onnx(source))
    elif isinstance(source, onnx.ModelProto):
        model = OnnxModel(source)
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
