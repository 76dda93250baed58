"""Every supported operator, and what to tell the user about the others."""

from starreach.importers.onnx import (  # noqa: F401 (importing them fills the table)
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
    windows,
)
from starreach.importers.onnx.registry import OPERATORS
from starreach.importers.onnx.runtime import QUANTISED

__all__ = ["OPERATORS", "QUANTISED", "refusal"]

RANDOM = ("Random", "Bernoulli", "Multinomial")
ADVICE = {
    **dict.fromkeys(
        ["ArgMax", "ArgMin", "TopK", "Hardmax"],
        "picks a class, which has no useful bound; export the scores, and name them with `output=`",
    ),
    **dict.fromkeys(
        ["Mod", "Shrink"],
        "is discontinuous; move it out of the model, into the preparation of the data",
    ),
}


def refusal(op: str, variable: bool) -> str | None:
    """Why an operator that is not in the table cannot be used. On constants, most can."""
    if op.startswith(RANDOM):
        return "is random, so the model has no one answer; export it in evaluation mode"
    if any(word in op for word in QUANTISED) and (variable or "." in op):
        if "NBits" in op:
            return "is a quantised kernel of onnxruntime's own; export the float model"
        return (
            "the model's activations are quantised, and only quantised weights are supported; "
            "export the float model, before quantisation"
        )
    if "." in op:
        return "is not a standard ONNX operator; export with standard operators and no optimiser"
    if variable:
        return ADVICE.get(
            op, "is not supported on values that depend on the input; see docs/models.md"
        )
    return None
