"""A model's trailing softmax or sigmoid, and the nodes that show its logits to onnxruntime."""

from copy import deepcopy
from typing import NamedTuple

import onnx
from onnx import helper

from starreach.importers.onnx.movement import PASSING
from starreach.importers.onnx.parsed import Body, Node
from starreach.importers.onnx.protos import subgraphs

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
