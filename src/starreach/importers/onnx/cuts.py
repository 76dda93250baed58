"""Where a graph of the importer's nodes is cut into layers, and what each layer is called.

A graph is cut wherever one floating-point tensor carries all that later nodes need of the input.
Those nodes may also read the sizes of earlier tensors, as in `x.view(batch, -1)`. The cut then
stands only if shape inference finds each such size in the tensor at the cut. Nodes that only move
data, and a bias after its weights, stay with the layer that they serve.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

import onnx

from starreach.importers.onnx.inputs import FLOATS, Inputs
from starreach.importers.onnx.parsed import Body, Node
from starreach.importers.onnx.protos import PASSING, SELECTING, Port
from starreach.model.shapes import Declared, Shape

#: These read the size of a tensor, and not its values.
MEASURING = ("Shape", "Size")
MOVING = (*PASSING, *SELECTING, "Pad", "Split", "Concat", "CastLike")
ARITHMETIC = ("Add", "Sub", "Mul", "Div")
WEIGHTED = ("MatMul", "Gemm", "Conv", "ConvTranspose")
MEANS = ("ReduceMean", "GlobalAveragePool")
RECURRENT = ("LSTM", "GRU", "RNN", "Loop", "Scan")


@dataclass(frozen=True, eq=False)
class LayerGraph:
    """The part of a graph from one cut to the next.

    Attributes:
        body: Its nodes and weights.
        port: The tensor that it starts from, with its inferred shape.
        measured: The earlier tensors whose sizes it reads. A free axis bears its name in `port`.
        title: What it is, as in "LSTM(12 → 100)".
    """

    body: Body
    port: Port
    measured: tuple[Port, ...]
    title: str

    def shape_of(self, measured: Port, shape: Shape) -> Shape:
        """Return an earlier tensor's shape from that at the cut, with 1 where nothing reads it."""
        sizes = dict(zip(self.port.shape or (), shape, strict=False))
        return tuple(n if isinstance(n, int) else sizes.get(n, 1) for n in measured.shape or ())


def cut(model: onnx.ModelProto, body: Body, inputs: Inputs) -> list[LayerGraph]:
    """Cut a model's parsed graph into pieces that compute it when they are applied in turn."""
    graph = _Dataflow(body, inputs, _inferred(model, inputs))
    ends, layers = [inputs.data.name], list[list[Node]]()
    # Nodes that only move data wait for the next layer, unless they pick a recurrence's output.
    waiting: list[Node] = []
    for nodes, end in graph.segments():
        computing = [node for node in nodes if not _only_moves(node)]
        waiting += nodes
        if layers and graph.continues(layers[-1], computing):
            layers[-1] += computing
            ends[-1], waiting = end, []
        elif computing:
            layers.append(computing)
            ends.append(end)
            waiting = []
    outputs = [[end] for end in ends[1:-1]] + [body.outputs]
    return [
        graph.piece(start, names, nodes)
        for start, names, nodes in zip(ends, outputs, layers or [waiting], strict=False)
    ]


def _inferred(model: onnx.ModelProto, inputs: Inputs) -> dict[str, Port]:
    """Infer each tensor's type and shape. Those that the file states may be only its example's."""
    model = deepcopy(model)
    graph = model.graph
    graph.ClearField("value_info")
    graph.ClearField("output")
    for value in graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value <= 0:
                dim.dim_param = f"{value.name}[{axis}]"
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph.ClearField("value_info")  # With no types, the model stays in one piece.
    ports = {value.name: Port.of(value) for value in (*graph.input, *graph.value_info)}
    weights = (Port(t.name, t.data_type, tuple(t.dims)) for t in graph.initializer)
    return {inputs.data.name: inputs.data} | ports | {port.name: port for port in weights}


def _only_moves(node: Node) -> bool:
    if node.op == "If":  # This is how PyTorch writes a squeeze.
        inner = (each for branch in node.bodies for each in branch.nodes)
        return all(each.op == "Constant" or _only_moves(each) for each in inner)
    return node.op in MOVING


def _normalises(nodes: Sequence[Node]) -> bool:
    """Tell whether nodes divide by a deviation, as a layer norm that is written out does."""
    ops = {node.op for node in nodes}
    return "Sqrt" in ops and not ops.isdisjoint(MEANS) and ops.isdisjoint(WEIGHTED)


class _Dataflow:
    """A graph, with the tensors whose values depend on its input."""

    def __init__(self, body: Body, inputs: Inputs, ports: Mapping[str, Port]) -> None:
        self.body, self.inputs, self.ports = body, inputs, ports
        self.variable = {inputs.data.name}
        for node in body.nodes:
            if self.operands(node):
                self.variable.update(node.used)

    def operands(self, node: Node) -> set[str]:
        """Return the input-dependent tensors whose values a node reads."""
        return set() if node.op in MEASURING else node.reads & self.variable

    def segments(self) -> list[tuple[list[Node], str]]:
        """List the input-dependent nodes from each possible cut to the next, and where they end."""
        live, found = self.variable.intersection(self.body.outputs), [(list[Node](), "")]
        for node in reversed(self.body.nodes):
            if live.isdisjoint(node.used):
                continue
            if len(live) == 1 and found[-1][0] and self._can_cut(name := min(live)):
                found.append(([], name))
            found[-1][0].append(node)
            live = (live - node.used) | self.operands(node)
        return [(nodes[::-1], end) for nodes, end in reversed(found)]

    def _can_cut(self, name: str) -> bool:
        if (port := self.ports.get(name)) is None or port.kind not in FLOATS:
            return False
        known = {n for n in port.shape or () if n is not None}
        nodes, measured = self._between(name, self.body.outputs)
        for tensor in measured:
            if tensor not in self.ports or (shape := self.ports[tensor].shape) is None:
                return False
            sizes = (shape[axis] for axis in self._axes_read(tensor, len(shape), nodes))
            if not all(isinstance(n, int) or n in known for n in sizes):
                return False
        return True

    def _between(self, start: str, outputs: Sequence[str]) -> tuple[list[Node], set[str]]:
        """Return the nodes from a tensor to the outputs, and the earlier tensors they measure."""
        later = {start}
        for node in self.body.nodes:
            if (operands := self.operands(node)) and operands <= later:
                later |= node.used
        earlier, needed, nodes = self.variable - later, set(outputs), []
        for node in reversed(self.body.nodes):
            if (node.used & needed) - earlier - {start}:
                nodes.append(node)
                needed |= node.reads
        if not needed.isdisjoint(self.inputs.others):  # They are shaped after the data.
            needed.add(self.inputs.data.name)
        return nodes[::-1], needed & earlier

    def _axes_read(self, tensor: str, rank: int, nodes: Sequence[Node]) -> set[int]:
        """Return the axes of a tensor on whose sizes these nodes depend."""
        axes, inputs, among = set[int](), self.inputs, set(nodes)
        for node in nodes:
            if node.op in MEASURING and node.inputs[0] == tensor:
                own = range(rank)[node.get("start") : node.get("end")]
                for reader in node.readers:
                    if reader is None or reader in among:
                        index = self._index(reader) if node.op == "Shape" else None
                        axes.update(own if index is None else (own[k] for k in index))
            for name in node.reads & inputs.others.keys() if tensor == inputs.data.name else ():
                names = {n for n in inputs.others[name].shape or () if isinstance(n, str)}
                axes.update(k for k, n in enumerate(inputs.data.shape or ()) if n in names)
                axes.update([inputs.lengths[name]] if name in inputs.lengths else [])
        return axes

    def _index(self, node: Node | None) -> Iterable[int] | None:
        """Return the constant positions that a Gather takes, or None for any other node."""
        if node is None or node.op != "Gather":
            return None
        name = node.inputs[1]
        makers = (n for n in self.body.nodes if n.op == "Constant" and n.outputs[0] == name)
        index = next((n.get("value") for n in makers), self.body.constants.get(name))
        return None if index is None else list(map(int, index.flat))

    def _has_constant(self, node: Node) -> bool:
        """Tell whether a node adds, subtracts, multiplies or divides by a constant."""
        return node.op in ARITHMETIC and [n in self.variable for n in node.inputs].count(True) == 1

    def continues(self, layer: Sequence[Node], nodes: Sequence[Node]) -> bool:
        """Tell whether these computing nodes, of which there may be none, belong to that layer."""
        if not nodes:
            return any(node.op in RECURRENT for node in layer)
        if len(layer) == len(nodes) == 1 and layer[0].op in WEIGHTED and nodes[0].op == "Add":
            return self._has_constant(nodes[0]) and len(layer[0].inputs) == 2
        if len(layer) == 2 and layer[0].op in MEANS and layer[1].op == "Sub":
            return _normalises(nodes)
        return all(map(self._has_constant, nodes if _normalises(layer) else [*layer, *nodes]))

    def piece(self, start: str, outputs: list[str], computing: Sequence[Node]) -> LayerGraph:
        nodes, measured = self._between(start, outputs)
        read = set(outputs).union(*(node.reads for node in nodes))
        constants = {name: value for name, value in self.body.constants.items() if name in read}
        used = [start, *sorted(read & (measured | self.inputs.others.keys()) - constants.keys())]
        body = Body(used, outputs, constants, nodes, set(), used)
        ports = tuple(self.ports[name] for name in sorted(measured))
        return LayerGraph(body, self.ports[start], ports, self._title(computing))

    def _shape(self, name: str) -> Declared:
        return (self.ports[name].shape or ()) if name in self.ports else ()

    def _title(self, nodes: Sequence[Node]) -> str:
        """Name a layer by its computing nodes, in the words of our own layers where they apply."""
        ops = Counter(node.op for node in nodes)
        if len(nodes) == 1 or (len(nodes) == 2 and self.continues(nodes[:1], nodes[1:])):
            if title := self._sized(nodes[0]):
                return title
            if nodes[0].op == "Mul" and len(set(nodes[0].inputs)) == 1:
                return "Square()"
            if len(nodes) == 1 and nodes[0].op not in (*ARITHMETIC, "Loop", "Scan"):
                return f"{nodes[0].op}()"
        parts = ", ".join(f"{n} {op}" if n > 1 else op for op, n in ops.items())
        return f"{self._kind(nodes, ops)}({parts})"

    def _sized(self, node: Node) -> str:
        """Name a layer that has weights, with its sizes, or return "" if it is no such layer."""
        if len(node.inputs) < 2 or node.inputs[1] in self.variable:
            return ""
        weight = ["?" if not isinstance(n, int) else n for n in self._shape(node.inputs[1])]
        if node.op in ("MatMul", "Gemm") and len(weight) == 2:
            return "Dense({} → {})".format(*weight[:: -1 if node.get("transB") else 1])
        if node.op == "Conv" and len(weight) > 2:
            outputs, inputs, *kernel = weight
            inputs *= node.get("group", 1) if inputs != "?" else 1
            return f"Conv{len(kernel)}D({inputs} → {outputs}, size={'×'.join(map(str, kernel))})"
        if node.op in RECURRENT and node.get("hidden_size"):
            way = {"bidirectional": ", bidirectional", "reverse": ", reverse=True"}
            sizes = f"{weight[-1] if weight else '?'} → {node.get('hidden_size')}"
            return f"{node.op}({sizes}{way.get(node.get('direction'), '')})"
        return ""

    def _kind(self, nodes: Sequence[Node], ops: Counter[str]) -> str:
        """Name a layer that the exporter wrote out as several nodes."""
        products = [node for node in nodes if node.op in WEIGHTED]
        weights = Counter(n.inputs[1] for n in products if n.inputs[1] not in self.variable)
        if all(map(self._has_constant, nodes)):
            return "ElementwiseAffine"
        if not ops.keys().isdisjoint(RECURRENT) or max(weights.values(), default=0) > 1:
            return "Recurrent"
        if "Attention" in ops or ("Softmax" in ops and products):
            return "Attention"
        if products and nodes[-1].op == "Add" and len(self.operands(nodes[-1])) == 2:
            return "Residual"
        if _normalises(nodes):
            return "Normalisation"
        return "Block" if products or ops.keys() - {*ARITHMETIC, "Pow"} else "Elementwise"
