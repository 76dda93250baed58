"""A file in memory, with all that is made from it once: parsed graphs, weights and sessions.

It also finds the file's trailing softmax, sigmoid or ArgMax. Margins are taken on the logits before
that node, so onnxruntime is given further nodes that return them.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import NamedTuple

import onnx
from onnx import helper

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.importers.onnx.file import normalised
from starreach.importers.onnx.labels import show_scores
from starreach.importers.onnx.parsed import HEADS, Body, Node, parse_model
from starreach.importers.onnx.protos import PASSING, Port, opset, reads, subgraphs
from starreach.importers.onnx.registry import WeightCache
from starreach.importers.onnx.runtime import AS_WRITTEN, Runtime

Names = tuple[str, ...]
SUFFIX = "/of the logits"


class Tail(NamedTuple):
    """A trailing activation, and the nodes after it that rearrange its result, the last first."""

    head: Node
    after: list[Node]

    def for_logits(self) -> list[onnx.NodeProto]:
        """Copy the tail under new names without its activation, so that it ends in the logits."""
        start = self.head.outputs[0]
        nodes = [helper.make_node("Identity", self.head.inputs, [start + SUFFIX])]
        renamed = {start}
        for node in reversed(self.after):
            nodes.append(deepcopy(node.proto))
            _rename(nodes[-1], renamed)
        return nodes


def _rename(node: onnx.NodeProto, renamed: set[str]) -> None:
    """Rename a node's outputs if its data, which is its first input, has been renamed."""
    follows = bool(node.input) and node.input[0] in renamed and node.op_type != "If"
    if follows:
        node.input[0] += SUFFIX
    for branch in subgraphs(node):
        own = set(renamed)
        for inner in branch.node:
            if inner.op_type in (*PASSING, "Gather", "Slice", "If"):
                _rename(inner, own)
        for value in branch.output:
            if value.name in own:
                value.name, follows = value.name + SUFFIX, True
    if follows:
        renamed.update(filter(None, node.output))
        node.output[:] = [name and name + SUFFIX for name in node.output]
    node.ClearField("name")


def _find_tail(body: Body) -> Tail | None:
    name, after = _origin(body, body.outputs[0], (*PASSING, "Gather", "Slice"))
    head = next((node for node in body.nodes if name in node.outputs), None)
    if head is None or head.op not in HEADS:
        return None
    # A part of a softmax is not the softmax of that part of the logits.
    whole = name == _origin(body, body.outputs[0], PASSING)[0]
    return Tail(head, after) if whole or head.op == "Sigmoid" else None


def _origin(body: Body, name: str, through: tuple[str, ...]) -> tuple[str, list[Node]]:
    """Follow a value back to its source, and list the nodes passed."""
    path = []
    for node in reversed(body.nodes):
        if name != node.outputs[0]:
            continue
        ends = {node.inputs[0]} if node.op in through else set()
        if node.op == "If":  # as PyTorch writes a squeeze
            ends = {_origin(branch, branch.outputs[0], through)[0] for branch in node.bodies}
        if len(ends) == 1:
            name = ends.pop()
            path.append(node)
    return name, path


class ParsedFile:
    """An ONNX file, parsed once for all the models that choose among its inputs and outputs.

    Args:
        content: The serialised file.
        config: The configuration entries of the onnxruntime session that it is deployed in.

    Attributes:
        original: The file as onnxruntime gets it.
        flat: The file as it is traced, with its functions written out and a supported opset.
    """

    def __init__(self, content: bytes, config: Mapping[str, str] | None = None) -> None:
        self._config = dict(config or {})
        with clock.paused():
            self.original = onnx.load_model_from_string(content)
            #: The outputs that were classes and are now scores, as `ClassOutputs` describes them.
            self.class_axes, self.class_names = show_scores(self.original)
            self.flat = normalised(self.original)
        self.outputs = [Port.of(value) for value in self.original.graph.output]
        if not self.outputs or not all(port.name for port in self.outputs):
            raise InputError("the model is damaged: it has no output, or one with no name")
        self.prepared = WeightCache()
        self._bodies: dict[Names, Body] = {}
        self._tails: dict[Names, Tail | None] = {}
        self._runtimes: dict[tuple[Names, Names, str], list[Runtime]] = {}

    def body(self, outputs: Names) -> Body:
        """Return the part of the graph that these outputs need."""
        if outputs not in self._bodies:
            with clock.paused():
                self._bodies[outputs] = parse_model(self.flat, outputs)
        return self._bodies[outputs]

    def tail(self, outputs: Names) -> Tail | None:
        """Return the trailing activation of a single output, if it has one."""
        if outputs not in self._tails:
            self._tails[outputs] = _find_tail(self.body(outputs)) if len(outputs) == 1 else None
        return self._tails[outputs]

    @property
    def narrowed(self) -> bool:
        return any(runtime.narrowed for each in self._runtimes.values() for runtime in each)

    def session(self, outputs: Names, kernels: str) -> Runtime:
        """Return the session of a model with no graph, as it is deployed or as it is written."""
        if (key := (outputs, (), kernels)) not in self._runtimes:
            config = self._config | (AS_WRITTEN if kernels == "reference" else {})
            self._runtimes[key] = [Runtime(self.original, outputs, (), config, for_graph=False)]
        return self._runtimes[key][0]

    def runtimes(self, outputs: Names, states: Names) -> list[Runtime]:
        """Return sessions whose results, in turn, are the outputs, the states and any logits."""
        if (key := (outputs, states, "")) not in self._runtimes:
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
            self._runtimes[key] = made
        return self._runtimes[key]

    def _can_add(self, extra: list[onnx.NodeProto]) -> bool:
        """Tell whether the original can take these nodes. It cannot name a function's values."""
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
        """Compute the outputs followed by the states, and the logits of any trailing activation."""
        values = [value for runtime in self.runtimes(outputs, states) for value in runtime(feeds)]
        logits = values.pop() if self.tail(outputs) else None
        return values, logits
