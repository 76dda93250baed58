"""The handlers of the supported ONNX operators, and what to tell the user about the others.

`../registry.py` explains how to add one.
"""

from onnx import TensorProto

from starreach.importers.onnx.operators import (  # noqa: F401 (importing them fills the table)
    attention,
    control,
    elementwise,
    linear,
    logic,
    movement,
    recurrent,
    reductions,
    resizing,
    spectral,
    tabular,
    windows,
)
from starreach.importers.onnx.parsed import Body
from starreach.importers.onnx.protos import ML
from starreach.importers.onnx.registry import OPERATORS
from starreach.importers.onnx.runtime import QUANTISED

__all__ = ["OPERATORS", "QUANTISED", "RANDOM", "refusal", "unsupported"]

RANDOM = ("Random", "Bernoulli", "Multinomial")
ADVICE = {
    **dict.fromkeys(
        ["ArgMax", "ArgMin", "TopK", "Hardmax"],
        "picks a class, which has no useful bound; export the scores, and name them with `output=`",
    ),
}
#: Their results may be constant though an input is not. A loop's outputs may be counters, and a
#: cast may make a mask: tracing will tell.
MAY_BE_CONSTANT = (*logic.COMPARISONS, *logic.TESTS, "Shape", "Size", "Loop", "If", "CastLike")


def refusal(op: str, variable: bool) -> str | None:
    """Say why an operator that has no handler cannot be used. On constants, most can."""
    if op.startswith(RANDOM):
        return "is random, so the model has no one answer; export it in evaluation mode"
    if any(word in op for word in QUANTISED) and (variable or "." in op):
        if "NBits" in op:
            return "is a quantised kernel of onnxruntime's own"
        return "the model's activations are quantised"
    if op.startswith(ML):
        return "is not among the scalers and linear models that have a bound; see docs/models.md"
    if "." in op:
        return "is not a standard ONNX operator; export with standard operators and no optimiser"
    if variable:
        return ADVICE.get(
            op, "is not supported on values that depend on the input; see docs/models.md"
        )
    return None


def unsupported(body: Body, variable: set[str]) -> list[str]:
    """List the nodes that no input shape can make work, given the input-dependent names."""
    variable, lines = set(variable), []
    for node in body.nodes:
        depends = bool(variable & node.reads)
        if node.op not in OPERATORS and (reason := refusal(node.op, depends)):
            lines.append(f"{node.label}: {reason}")
        for inner in node.bodies:
            lines += unsupported(inner, variable)
        is_mask = node.op == "Cast" and node.get("to") == TensorProto.BOOL
        if depends and node.op not in MAY_BE_CONSTANT and not is_mask:
            variable.update(node.outputs)
    return lines
