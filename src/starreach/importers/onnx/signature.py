"""What a graph says before it is run: its inputs, its trailing activation, what it cannot do."""

import onnx

from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.logic import COMPARISONS, TESTS
from starreach.importers.onnx.movement import RESHAPING, SELECTING
from starreach.importers.onnx.operators import OPERATORS, refusal
from starreach.importers.onnx.parsed import Body, Node
from starreach.importers.onnx.recurrent import KINDS
from starreach.layers.model import Declared

HEADS = ("Softmax", "LogSoftmax", "Sigmoid")
PASSING = (*RESHAPING, "Identity", "Cast", "Dropout")
#: Where each operator takes an initial state.
STATE_INPUTS = {"LSTM": slice(5, 7), "GRU": slice(5, 6), "RNN": slice(5, 6), "Loop": slice(2, None)}
FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


def declared_shape(value: onnx.ValueInfoProto) -> Declared | None:
    kind = value.type.tensor_type
    if not kind.HasField("shape"):
        return None
    return tuple(d.dim_value if d.dim_value > 0 else d.dim_param or None for d in kind.shape.dim)


def _fixed(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    return tuple(n if isinstance(n, int) else 1 for n in declared_shape(value) or ())


def split_inputs(
    graph: onnx.GraphProto, body: Body
) -> tuple[onnx.ValueInfoProto, list[onnx.ValueInfoProto], dict[str, int]]:
    """The input that carries the data, the others, and the time axis for those that are lengths.

    The rest are recurrent states, which start at zero.
    """
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    if not inputs:
        raise InputError("the model has no input")
    starts = {name for n in body.nodes for name in n.inputs[STATE_INPUTS.get(n.op, slice(0))]}
    for node in reversed(body.nodes):
        if node.op in (*PASSING, *SELECTING, "Split", "Concat") and starts & set(node.outputs):
            starts.update(node.inputs if node.op == "Concat" else node.inputs[:1])
    # A streaming model hands each state back as a further output of the same shape.
    returned = [_fixed(value) for value in graph.output[1:]]
    others = [v for v in inputs if v.name not in starts and _fixed(v) not in returned]
    data = (others or [v for v in inputs if v.name not in starts] or inputs)[0]
    used = set(body.outputs).union(*(node.reads for node in body.nodes))
    lengths = _lengths(body, data, [value for value in others if value is not data])
    if extra := [repr(v.name) for v in others if v.name in used.difference([data.name], lengths)]:
        raise UnsupportedError(
            f"besides {data.name!r} the model has the inputs {', '.join(extra)}, which are not "
            "recurrent states; store them in the file as constants (Keras 3 exports the mean and "
            "variance of a Normalization layer as inputs: use Rescaling instead)"
        )
    if data.type.tensor_type.elem_type not in FLOATS:
        kind = onnx.TensorProto.DataType.Name(data.type.tensor_type.elem_type).lower()
        readers = [f", read by {n.label}," for n in body.nodes if data.name in n.inputs]
        raise UnsupportedError(
            f"the input {data.name!r}{''.join(readers[:1])} has type {kind}, and noise is defined "
            "on floats only; for integer tokens, export the part after the embedding"
        )
    return data, [value for value in inputs if value is not data], lengths


def _lengths(
    body: Body, data: onnx.ValueInfoProto, others: list[onnx.ValueInfoProto]
) -> dict[str, int]:
    """Inputs that become `sequence_lens`, as in a packed sequence, and the axis they count."""
    names = {name for node in body.nodes if node.op in KINDS for name in node.inputs[4:5]}
    for node in reversed(body.nodes):
        if node.op in (*PASSING, "TopK", "Gather") and names & set(node.outputs):
            names.add(node.inputs[0])
    found = {}
    for value in (value for value in others if value.name in names):
        batch = declared_shape(value) or ()
        axes = enumerate(declared_shape(data) or ())
        time = [k for k, n in axes if not isinstance(n, int) and n not in batch]
        if len(time) == 1:
            found[value.name] = time[0]
    return found


def trailing_head(body: Body) -> Node | None:
    """The softmax, log-softmax or sigmoid that the output only rearranges."""
    name = _origin(body, body.outputs[0], (*PASSING, "Gather", "Slice"))
    node = next((node for node in body.nodes if name in node.outputs), None)
    if node is None or node.op not in HEADS:
        return None
    # A part of a softmax is not the softmax of that part of the logits.
    return node if node.op == "Sigmoid" or name == _origin(body, body.outputs[0], PASSING) else None


def _origin(body: Body, name: str, through: tuple[str, ...]) -> str:
    for node in reversed(body.nodes):
        if name == node.outputs[0]:
            if node.op in through:
                name = node.inputs[0]
            elif node.op == "If":
                ends = {_origin(branch, branch.outputs[0], through) for branch in node.bodies}
                name = ends.pop() if len(ends) == 1 else name
    return name


def unsupported(body: Body, variable: set[str]) -> list[str]:
    """A line for each node that no input shape can make work, given the input-dependent names."""
    variable, lines = set(variable), []
    for node in body.nodes:
        depends = bool(variable & node.reads)
        if node.op not in OPERATORS and (reason := refusal(node.op, depends)):
            lines.append(f"{node.label}: {reason}")
        for inner in node.bodies:
            lines += unsupported(inner, variable)
        # A loop's outputs may be counters, and a cast may make a mask: tracing will tell.
        if depends and node.op not in (
            *COMPARISONS,
            *TESTS,
            "Shape",
            "Size",
            "Loop",
            "If",
            "CastLike",
        ):
            variable.update(node.outputs)
    return lines
