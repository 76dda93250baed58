"""What a graph cannot do, as far as that shows before it is run."""

from starreach.importers.onnx.logic import COMPARISONS, TESTS
from starreach.importers.onnx.operators import OPERATORS, refusal
from starreach.importers.onnx.parsed import Body

#: Their results may be constant though an input is not. A loop's outputs may be counters, and a
#: cast may make a mask: tracing will tell.
MAY_BE_CONSTANT = (*COMPARISONS, *TESTS, "Shape", "Size", "Loop", "If", "CastLike")


def unsupported(body: Body, variable: set[str]) -> list[str]:
    """A line for each node that no input shape can make work, given the input-dependent names."""
    variable, lines = set(variable), []
    for node in body.nodes:
        depends = bool(variable & node.reads)
        if node.op not in OPERATORS and (reason := refusal(node.op, depends)):
            lines.append(f"{node.label}: {reason}")
        for inner in node.bodies:
            lines += unsupported(inner, variable)
        if depends and node.op not in MAY_BE_CONSTANT:
            variable.update(node.outputs)
    return lines
