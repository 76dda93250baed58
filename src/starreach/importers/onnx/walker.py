"""The partial evaluator: runs an ONNX graph on values that are constant or depend on the input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError, TooLargeError, UnsupportedError
from starreach.importers.onnx.confirmation import confirm, doubts, runs_alone
from starreach.importers.onnx.control import CARRYING
from starreach.importers.onnx.file import MISFITS, first_line
from starreach.importers.onnx.folding import Folded, fold
from starreach.importers.onnx.limits import MAX_COPIED, MAX_KEPT, MAX_STEPS, check_growth
from starreach.importers.onnx.logic import as_operand, propagate
from starreach.importers.onnx.masks import Undecided, undecided_error
from starreach.importers.onnx.operators import OPERATORS, refusal
from starreach.importers.onnx.parsed import Body, Node
from starreach.importers.onnx.registry import Prepared
from starreach.ir.tensor import Builder, Tensor
from starreach.model.tracer import UndecidedError


class Walker:
    """One trace. A value is an array, a `Tensor`, an `Undecided` mask or a list (a sequence)."""

    def __init__(self, builder: Builder, dtype: type[np.floating], prepared: Prepared) -> None:
        self.builder = builder
        self.dtype = dtype
        self.prepared = prepared
        self.steps = 0
        self.trips = 0
        self.copied = 0
        self._kept: dict[Node, int] = {}
        self._room = 0
        #: The first comparison that was not decided, if any.
        self.left_open = ""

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

    def keep(self, node: Node, results: Sequence[Array], values: Sequence[Any]) -> None:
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
        call = Call(self, node, scope)
        entry = OPERATORS.get(node.op)
        if any(isinstance(value, Undecided) for value in values) and node.op not in CARRYING:
            check_growth(node, values)
            if (propagated := propagate(call, values)) is not None:
                return propagated
            values = list(map(as_operand, values))
        variable = [k for k, value in enumerate(values) if isinstance(value, Tensor)]
        if entry is None and (reason := refusal(node.op, bool(variable))):
            raise UnsupportedError(reason)
        if entry is None or not (variable or entry.always):
            return call.fold(values)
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


@dataclass(frozen=True)
class Call:
    """A node being evaluated, as its handler sees it."""

    walker: Walker
    node: Node
    scope: Mapping[str, Any]

    @property
    def builder(self) -> Builder:
        return self.walker.builder

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.get(attribute, default)

    def run(self, attribute: str, inputs: Sequence[Any]) -> list[Any]:
        """Evaluate the subgraph in this attribute."""
        body = self.node.attributes[attribute]
        outputs = self.walker.run(body, dict(zip(body.inputs, inputs, strict=True)), self.scope)
        self.builder.source = self.node.label
        return outputs

    def reference(self, *values: Array | None) -> list[Array]:
        """The node's outputs on concrete inputs."""
        check_growth(self.node, values)
        given = values[: len(self.node.alone.input)]
        with np.errstate(all="ignore"):
            results = [np.asarray(result) for result in self.node.reference.run(*given)]
        self.walker.copied += sum(result.size for result in results if result.flags.owndata)
        return results

    def fold(self, values: Sequence[Array | None]) -> Sequence[Any]:
        node, walker = self.node, self.walker
        if node.folded is None or any(
            a is not b for a, b in zip(node.folded[0], values, strict=True)
        ):
            node.folded = values, fold(self, values)
        folded: Folded = node.folded[1]
        walker.keep(node, folded.results, values)
        if folded.ordered:
            self.builder.not_float32 = (
                f"{node.label}: float32 proofs do not cover a sum of constants; store its result"
            )
        if folded.real is not None:
            return [self.builder.either(folded.results[0], folded.real)]
        return folded.results
