"""Checks one node against onnxruntime, for the options where runtimes and the standard differ.

The check of the whole model is not enough for these: a later maximum or ReLU can hide a fault.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from starreach.base.errors import InputError, MismatchError
from starreach.importers.onnx.file import MISFITS
from starreach.importers.onnx.limits import check_constant
from starreach.importers.onnx.parsed import Node
from starreach.importers.onnx.runtime import node_runtime
from starreach.ir.tensor import Builder, Tensor
from starreach.model.agreement import NO_CHECK, disagreements

USUAL_ACTIVATIONS = [
    names * directions
    for names in (["sigmoid", "tanh", "tanh"], ["sigmoid", "tanh"], ["tanh"])
    for directions in (1, 2)
]
#: The attributes that call for a check, and the values that do not.
OPTIONS: dict[str, Callable[[Any], bool]] = {
    "auto_pad": lambda mode: mode == "NOTSET",
    "mode": lambda mode: mode in ("constant", "DCR", "CRD"),
    "alpha": lambda alpha: alpha > 0,
    "gamma": lambda gamma: gamma > 0,
    "activations": lambda names: [n.lower() for n in names] in USUAL_ACTIVATIONS,
    "spatial": bool,
    "inverse": lambda inverse: not inverse,
    **dict.fromkeys(["ceil_mode", "output_shape", "clip", "input_forget"], lambda value: not value),
}
ALWAYS = (
    *("Resize", "Upsample", "ScatterND", "ScatterElements", "ConvTranspose", "Attention"),
    "RotaryEmbedding",
)
#: Wide enough to reach past the bends of activations.
SCALE = 4.0


def doubts(node: Node) -> list[str]:
    """List the node's options that call for a check, as text."""
    attributes = node.attributes.items()
    odd = [f"{k}={value}" for k, value in attributes if k in OPTIONS and not OPTIONS[k](value)]
    if node.op == "Conv" and max(node.get("dilations", [1])) == 1:
        return []
    return odd or (["these inputs"] if node.op in ALWAYS else [])


def confirm(
    node: Node, values: Sequence[Any], trace: Callable[[Builder, list[Any]], Sequence[Any]]
) -> None:
    """Refuse the node if `trace`, which evaluates it, differs from onnxruntime on it alone."""
    key = tuple(_describe(value) for value in values)
    if key in node.confirmed:
        return
    random = np.random.default_rng(0)
    at = next(k for k, value in enumerate(values) if isinstance(value, Tensor))
    arrays = [
        random.uniform(-1, 1, value.shape) if isinstance(value, Tensor) else value
        for value in values
    ]
    arrays = [x if x is None or x.dtype.kind != "f" else x.astype(np.float32) for x in arrays]
    shape = values[at].shape
    # A maximum of a ramp shows where each window ends.
    ramp = np.linspace(-1, 1, arrays[at].size).reshape(shape)
    points = SCALE * np.array([ramp, -ramp, *random.uniform(-1, 1, (2, *shape))], np.float32)
    try:
        runtime = node_runtime(node, arrays, variable=at)
        theirs = [runtime({f"input {at}": np.asarray(point)}) for point in points]
    except InputError:
        return  # The whole model's run fails in the same way, or finds an equivalent.
    builder = Builder(shape)
    operands = [
        builder.input if k == at else builder.tensor(x) if isinstance(values[k], Tensor) else x
        for k, x in enumerate(arrays)
    ]
    results = [y for name, y in zip(node.outputs, trace(builder, operands), strict=False) if name]
    for k, y in enumerate(results):
        graph, outputs = builder.finish(Tensor(builder, y.slots)), [run[k] for run in theirs]
        if set(disagreements(graph, points, outputs, outputs)) - {"", NO_CHECK}:
            options = ", ".join(doubts(node))
            raise MismatchError(
                f"onnxruntime and the ONNX standard disagree on it, with {options}; "
                "export it with other options, such as explicit padding"
            )
    node.confirmed.add(key)


def runs_alone(node: Node, values: Sequence[Any]) -> bool:
    """Tell whether onnxruntime takes these values, in which case their shapes are not at fault."""
    arrays = [np.zeros(x.shape, np.float32) if isinstance(x, Tensor) else x for x in values]
    plain = all(x is None or (isinstance(x, np.ndarray) and x.size) for x in arrays)
    if node.bodies or not plain:
        return False
    try:
        check_constant(node, arrays)
        return all(y.size for y in node_runtime(node, arrays)({}))
    except MISFITS:
        return False


def _describe(value: Any) -> Any:
    if value is None or isinstance(value, Tensor):
        return value and value.shape
    is_weight = value.dtype.kind == "f" and value.size > 64
    return value.shape, None if is_weight else value.tobytes()
