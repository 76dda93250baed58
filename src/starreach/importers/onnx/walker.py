"""The partial evaluator, which turns an ONNX graph into one of ours at a given input shape.

A node that reads a value which depends on the input goes to its handler in `operators/`, which adds
nodes to the graph. A node on constants is computed now (constant folding), and its result counts as
a weight of the deployed model. Control flow is executed, so loops come out unrolled.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import is_not
from typing import Any, NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError, TooLargeError, UnsupportedError
from starreach.importers.onnx.confirmation import confirm, doubts, runs_alone
from starreach.importers.onnx.file import MISFITS, first_line
from starreach.importers.onnx.limits import (
    MAX_COPIED,
    MAX_KEPT,
    MAX_STEPS,
    check_constant,
    check_growth,
)
from starreach.importers.onnx.operators import OPERATORS, refusal
from starreach.importers.onnx.operators.control import CARRYING
from starreach.importers.onnx.operators.logic import as_operand, propagate
from starreach.importers.onnx.operators.masks import Undecided, undecided_error
from starreach.importers.onnx.parsed import HEADS, Body, Node
from starreach.importers.onnx.protos import RESHAPING, SELECTING
from starreach.importers.onnx.registry import Call, Tracing
from starreach.importers.onnx.runtime import node_runtime
from starreach.ir.tensor import Builder, Tensor
from starreach.model.tracer import UndecidedError

#: These are exact or correctly rounded, so numpy gives the same bits as any runtime.
PLAIN = {
    *RESHAPING,
    *SELECTING,
    *("Constant", "ConstantOfShape", "Concat", "Split", "Where", "Cast", "CastLike"),
    *("Add", "Sub", "Mul", "Div", "Sqrt", "Neg", "Abs", "Max", "Min", "Floor", "Ceil"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or", "Xor", "Not"),
}
PLAIN_ON_INTEGERS = {"Range", "ReduceProd", "ReduceSum", "ReduceMax", "ReduceMin"}
#: Sums, of terms or of products, whose results depend on the order of addition.
LINEAR_SUMS = {"MatMul", "Gemm", "Einsum", "ReduceSum", "CumSum", "Sum"}
SUMS = {
    *LINEAR_SUMS,
    *("Conv", "ConvTranspose", "DFT", "STFT", "Mean", "GlobalAveragePool", "Softmax", "LogSoftmax"),
    *("ReduceMean", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp"),
}
#: Past this share of the largest result, rounding has eaten a sum.
CANCELLED = 2.0**-13


@dataclass(eq=False)
class Walker(Tracing):
    """One trace. A value is an array, a `Tensor`, an `Undecided` mask or a list (a sequence)."""

    #: The nodes evaluated so far.
    steps: int = 0
    #: The size of each node's folded constants, and how many more values may be kept.
    _kept: dict[Node, int] = field(default_factory=dict)
    _room: int = 0

    def run(self, body: Body, inputs: Mapping[str, Any], outer: Mapping[str, Any]) -> list[Any]:
        if not self.steps:
            self._room = MAX_KEPT + 4 * body.weight_count
        scope = {**{name: outer[name] for name in body.captured}, **body.constants, **inputs}
        for node in body.nodes:
            clock.check()
            self.steps += 1
            self.builder.source = node.label
            try:
                if self.steps > MAX_STEPS or self.copied > MAX_COPIED:
                    raise TooLargeError(
                        f"the unrolled model is past the limit of {MAX_STEPS:,} ONNX nodes or "
                        f"{MAX_COPIED:,} copied values; use shorter sequences"
                    )
                values = [scope[name] if name else None for name in node.inputs]
                results = self._apply(node, values, scope)
                scope.update(zip(node.outputs, results, strict=False))
                if missing := node.used.intersection(node.outputs[len(results) :]):
                    raise UnsupportedError(f"its output {min(missing)!r} is not supported")
            except InputError as error:
                # With every comparison decided, as at a single point, the node might run.
                if self.left_open and not isinstance(error, UndecidedError):
                    raise undecided_error(self.left_open) from error
                if str(error).startswith(self.builder.source):
                    raise
                raise type(error)(f"{self.builder.source}: {error}") from error
            except MemoryError as error:
                raise UnsupportedError(f"{node.label} needs more memory than there is") from error
            except MISFITS as error:
                if self.left_open:
                    raise undecided_error(self.left_open) from error
                ours = runs_alone(node, [scope.get(name) for name in node.inputs])
                raise (UnsupportedError if ours else InputError)(
                    f"{node.label} cannot run on an input of shape "
                    f"{list(self.builder.input.shape)}: {first_line(error)}"
                ) from error
        return [scope[name] for name in body.outputs]

    def fold(self, call: Call, values: Sequence[Array | None]) -> Sequence[Any]:
        node = call.node
        if node.folded is None or any(map(is_not, node.folded[0], values)):
            node.folded = values, _fold(call, values)
        folded: Folded = node.folded[1]
        self._keep(node, folded.results, values)
        if folded.ordered:
            self.builder.not_float32 = (
                f"{node.label}: float32 proofs do not cover a sum of constants; store its result"
            )
        if folded.real is not None:
            return [self.builder.either(folded.results[0], folded.real)]
        return folded.results

    def _keep(self, node: Node, results: Sequence[Array], values: Sequence[Any]) -> None:
        """Count the constants that a node now holds, beyond views of its inputs."""
        source = values[0] if values else None
        size = sum(x.size for x in results if not np.may_share_memory(x, source))
        self._room -= size - self._kept.get(node, 0)
        self._kept[node] = size
        if self._room < 0:
            raise UnsupportedError(
                f"the constants that the model computes are past the limit of {MAX_KEPT:,} values"
            )

    def _apply(self, node: Node, values: list[Any], scope: Mapping[str, Any]) -> Sequence[Any]:
        """Evaluate one node: by folding, by the logic of masks, or by its handler."""
        call = Call(self, node, scope)
        entry = OPERATORS.get(node.op)
        if any(isinstance(value, Undecided) for value in values) and node.op not in CARRYING:
            check_growth(node, values)
            if (propagated := propagate(call, values)) is not None:
                return propagated
            values = list(map(as_operand, values))
        if node.op in HEADS and node.is_trailing:
            # Decided comparisons can make the logits constant, and margins still need them.
            values = [self.builder.tensor(values[0])]
        variable = [k for k, value in enumerate(values) if isinstance(value, Tensor)]
        if entry is None and (reason := refusal(node.op, bool(variable))):
            raise UnsupportedError(reason)
        if entry is None or not (variable or entry.always):
            return self.fold(call, values)
        if wrong := [k for k in variable if k not in entry.variable]:
            raise UnsupportedError(
                f"its input {node.inputs[wrong[0]]!r} depends on the model's input, and only a "
                "constant is supported there"
            )
        check_growth(node, values)
        results = _as_tuple(entry.handler(call, *values))
        if variable and doubts(node):

            def trace(builder: Builder, operands: list[Any]) -> Sequence[Any]:
                alone = Call(Walker(builder, self.dtype, self.prepared), node, {})
                return _as_tuple(entry.handler(alone, *operands))

            confirm(node, values, trace)
        return results


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


class Folded(NamedTuple):
    """The outputs of a node on constants."""

    results: list[Array]
    #: Whether another order of addition could give other results.
    ordered: bool = False
    #: The first result over the reals, if it is far from onnxruntime's.
    real: Floats | None = None


def _fold(call: Call, values: Sequence[Any]) -> Folded:
    """Compute a node on constants, with the bits that onnxruntime gives."""
    node, given = call.node, [x for x in values if x is not None]
    floats = any(x.dtype.kind == "f" for x in given)
    if (entry := OPERATORS.get(node.op)) and entry.folds:
        return Folded([np.asarray(entry.handler(call, *values))])
    if node.op in PLAIN or (node.op in PLAIN_ON_INTEGERS and not floats):
        return Folded(call.reference(*values))
    check_constant(node, values)
    results = _deployed(node, values) or call.reference(*values)
    call.walker.copied += sum(result.size for result in results)
    if node.op not in SUMS or not floats or _adds_exactly(node.op, given):
        return Folded(results)
    if node.op not in (*LINEAR_SUMS, "ReduceMean", "Mean"):
        return Folded(results, ordered=True)
    wide = (x if x is None or x.dtype.kind != "f" else x.astype(np.float64) for x in values)
    real = call.reference(*wide)[0]
    far = np.abs(real - results[0]).max(initial=0) > CANCELLED * np.abs(real).max(initial=0)
    return Folded(results, ordered=True, real=real if far else None)


def _deployed(node: Node, values: Sequence[Any]) -> list[Array] | None:
    """Return onnxruntime's results, or None if it lacks the kernel for these types."""
    try:
        runtime = node_runtime(node, values)
        results = iter(runtime({}))
    except InputError:
        return None
    if runtime.narrowed:
        return None
    return [next(results) if name else np.empty(0) for name in node.outputs]


def _adds_exactly(op: str, operands: Sequence[Array]) -> bool:
    """Tell whether a sum cannot round, as in a product with zeros or the count of a mask."""
    floats = [np.abs(x, dtype=np.float64) for x in operands if x.dtype.kind == "f"]
    if op in ("MatMul", "Gemm") and not (floats[0].any() and floats[1].any()):
        return True
    whole = op in LINEAR_SUMS and all((x == x.round()).all() for x in floats)
    return whole and bool(np.prod([x.sum() + 1 for x in floats]) < 2**24)
