"""A file in memory, with all that is made from it once: parsed graphs, weights and sessions."""

from collections.abc import Mapping

import onnx

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.importers.onnx.file import normalised
from starreach.importers.onnx.heads import Tail, find_tail, show_scores
from starreach.importers.onnx.parsed import Body, parse_model
from starreach.importers.onnx.protos import Port, opset, reads
from starreach.importers.onnx.registry import Prepared
from starreach.importers.onnx.runtime import Runtime

Names = tuple[str, ...]


class Loaded:
    """Proofs read `flat`, which has no functions and a supported opset. Runs use the `original`."""

    def __init__(self, content: bytes, config: Mapping[str, str] | None = None) -> None:
        self._config = config
        with clock.paused():
            self.original = onnx.load_model_from_string(content)
            #: For each output that was an `ArgMax` and is now its scores, the axis of the classes.
            self.class_axes = show_scores(self.original)
            self.flat = normalised(self.original)
        self.outputs = [Port.of(value) for value in self.original.graph.output]
        if not self.outputs or not all(port.name for port in self.outputs):
            raise InputError("the model is damaged: it has no output, or one with no name")
        self.prepared = Prepared()
        self._bodies: dict[Names, Body] = {}
        self._tails: dict[Names, Tail | None] = {}
        self._runtimes: dict[tuple[Names, Names], list[Runtime]] = {}

    def body(self, outputs: Names) -> Body:
        if outputs not in self._bodies:
            with clock.paused():
                self._bodies[outputs] = parse_model(self.flat, outputs)
        return self._bodies[outputs]

    def tail(self, outputs: Names) -> Tail | None:
        if outputs not in self._tails:
            self._tails[outputs] = find_tail(self.body(outputs)) if len(outputs) == 1 else None
        return self._tails[outputs]

    @property
    def narrowed(self) -> bool:
        return any(runtime.narrowed for each in self._runtimes.values() for runtime in each)

    def runtimes(self, outputs: Names, states: Names) -> list[Runtime]:
        """Their results, in turn, are the outputs, the states and any logits."""
        if (outputs, states) not in self._runtimes:
            wanted, tail = [*outputs, *states], self.tail(outputs)
            extra = tail.for_logits() if tail else []
            logits = [node.output[0] for node in extra[-1:]]
            if self._can_add(extra):
                made = [Runtime(self.original, wanted + logits, extra, self._config)]
            else:
                made = [
                    Runtime(self.original, wanted, (), self._config),
                    Runtime(self.flat, logits, extra, self._config),
                ]
            self._runtimes[outputs, states] = made
        return self._runtimes[outputs, states]

    def _can_add(self, extra: list[onnx.NodeProto]) -> bool:
        """Logits inside a function have no name in the original."""
        if self.flat is self.original or not extra:
            return True
        own, flat = (
            {name for node in model.graph.node for name in node.output}
            for model in (self.original, self.flat)
        )
        hidden = any(reads(node) & (flat - own) for node in extra)
        return opset(self.flat) == opset(self.original) and not hidden

    def run(
        self, outputs: Names, states: Names, feeds: Mapping[str, Array]
    ) -> tuple[list[Array], Array | None]:
        """The outputs and then the states, and the logits if there is a trailing activation."""
        values = [value for runtime in self.runtimes(outputs, states) for value in runtime(feeds)]
        logits = values.pop() if self.tail(outputs) else None
        return values, logits
