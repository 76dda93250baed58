"""The handlers of `ai.onnx.ml`, the domain in which skl2onnx writes scalers and linear models.

Their inputs are [samples, features]. `../labels.py` deals with the operators that only turn scores
into labels.
"""

from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import UnsupportedError
from starreach.importers.onnx.operators.elementwise import scaled, shifted
from starreach.importers.onnx.operators.reductions import REDUCTIONS
from starreach.importers.onnx.protos import ML
from starreach.importers.onnx.registry import Call, operator
from starreach.ir.tensor import Tensor
from starreach.relaxations.functions import Fn

_NORMS = {"L1": "ReduceL1", "L2": "ReduceL2", "MAX": "ReduceMax"}


def _check_float32(call: Call) -> None:
    if call.walker.dtype is not np.float32:
        raise UnsupportedError("gives float32 for any input; export the model in float32")


@operator(f"{ML}.Scaler")
def _scaler(call: Call, x: Tensor) -> Tensor:
    _check_float32(call)
    return scaled(shifted(x, -np.array(call.get("offset"))), np.array(call.get("scale")))


def _scores(call: Call, x: Tensor) -> Tensor:
    """Apply a linear model's coefficients, intercepts and final transform."""
    _check_float32(call)
    rows, intercepts = x.reshape(-1, x.shape[-1]), call.get("intercepts")
    weight = np.reshape(call.get("coefficients"), (-1, x.shape[-1]))
    y = rows.linear(weight, np.array(intercepts) if intercepts else None)
    match call.get("post_transform", "NONE"):
        case "NONE":
            return y
        case "LOGISTIC" if len(weight) > 1:
            return y.sigmoid()
        case "SOFTMAX" if len(weight) > 1:
            return y.softmax()
        case other:
            raise UnsupportedError(f"its post_transform {other} is not supported on these scores")


@operator(f"{ML}.LinearRegressor")
def _linear_regressor(call: Call, x: Tensor) -> Tensor:
    return _scores(call, x)


@operator(f"{ML}.LinearClassifier")
def _linear_classifier(call: Call, x: Tensor) -> tuple[None, Tensor]:
    if call.node.outputs[0] in call.node.used:
        raise UnsupportedError("its label has no bound, unless it goes straight to an output")
    if len(call.get("coefficients")) == x.shape[-1]:
        raise UnsupportedError("onnxruntime makes two scores of its one row; verify its label")
    return None, _scores(call, x)


@operator(f"{ML}.Normalizer")
def _normalizer(call: Call, x: Tensor) -> Tensor:
    _check_float32(call)
    norm, head = call.get("norm", "MAX"), x.head
    is_softmax = head and head.name == "softmax" and x.slots.size == head.width == x.shape[-1]
    if norm == "L1" and is_softmax:
        # skl2onnx ends a logistic regression so. The sum is 1, and dividing by it loosens bounds.
        x.builder.not_float32 = f"{call.node.label}: float32 proofs do not cover it; use the label"
        return x
    return x / REDUCTIONS[_NORMS[norm]](x, [-1])


@operator(f"{ML}.ArrayFeatureExtractor", always=True)
def _feature_extractor(call: Call, x: Any, indices: Array) -> Any:
    chosen = x[..., indices.ravel()]
    return chosen.reshape(1, -1) if x.ndim == 1 else chosen


@operator(f"{ML}.Imputer")
def _imputer(call: Call, x: Tensor) -> Tensor:
    if not np.isnan(missing := call.get("replaced_value_float", 0.0)):
        raise UnsupportedError(f"jumps where a value is {missing:g}; mark missing values as NaN")
    return x  # Nothing is proved where a value can be NaN.


@operator(f"{ML}.Binarizer")
def _binarizer(call: Call, x: Tensor) -> Tensor:
    return (x - float(call.get("threshold", 0.0))).apply(Fn.STEP)
