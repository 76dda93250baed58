"""A model's trailing softmax, sigmoid or ArgMax, and how onnxruntime is shown what is before it."""

from copy import deepcopy
from typing import NamedTuple

import onnx
from onnx import helper

from starreach.importers.onnx.movement import PASSING
from starreach.importers.onnx.parsed import Body, Node
from starreach.importers.onnx.protos import STANDARD, reads, subgraphs

HEADS = ("Softmax", "LogSoftmax", "Sigmoid")
SUFFIX = "/of the logits"


class Tail(NamedTuple):
    """A head, and the nodes after it, which only rearrange its result. The last comes first."""

    head: Node
    after: list[Node]

    def for_logits(self) -> list[onnx.NodeProto]:
        """A copy with new names that leaves the head out. Its last node gives the logits."""
        start = self.head.outputs[0]
        nodes = [helper.make_node("Identity", self.head.inputs, [start + SUFFIX])]
        renamed = {start}
        for node in reversed(self.after):
            nodes.append(deepcopy(node.proto))
            _rename(nodes[-1], renamed)
        return nodes


def _rename(node: onnx.NodeProto, renamed: set[str]) -> None:
    """Follow the data, which is the first input. A node that reads a renamed value is renamed."""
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


def show_scores(model: onnx.ModelProto) -> dict[str, int]:
    """Make each output that picks the best class give the scores. Returns their classes' axes."""
    graph, axes = model.graph, {}
    makers = {
        node.output[0]: node for node in graph.node if node.output and node.domain in STANDARD
    }
    read = set().union(*map(reads, graph.node))
    for output in graph.output:
        node = last = makers.get(output.name)
        for _ in makers:  # a damaged file may have a circle
            if node is None or node.op_type not in PASSING or not node.input:
                break
            node = makers.get(node.input[0])
        if last is None or node is None or node.op_type != "ArgMax" or output.name in read:
            continue
        options = {a.name: a.i for a in node.attribute}
        if not options.get("select_last_index"):  # ties would go the other way
            axes[output.name] = options.get("axis", 0)
            last.CopyFrom(helper.make_node("Identity", node.input[:1], [output.name]))
            output.ClearField("type")
    return axes


def find_tail(body: Body) -> Tail | None:
    name, after = _origin(body, body.outputs[0], (*PASSING, "Gather", "Slice"))
    head = next((node for node in body.nodes if name in node.outputs), None)
    if head is None or head.op not in HEADS:
        return None
    # A part of a softmax is not the softmax of that part of the logits.
    whole = name == _origin(body, body.outputs[0], PASSING)[0]
    return Tail(head, after) if whole or head.op == "Sigmoid" else None


def _origin(body: Body, name: str, through: tuple[str, ...]) -> tuple[str, list[Node]]:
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
