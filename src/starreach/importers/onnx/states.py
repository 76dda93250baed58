"""Which output of a streaming model is the next value of each state."""

import re
from collections.abc import Callable, Mapping, Sequence

from starreach.base.errors import InputError
from starreach.importers.onnx.inputs import feeding, listed, state_inputs
from starreach.importers.onnx.parsed import Body
from starreach.importers.onnx.protos import Port

#: What exporters add to a state's name to tell its input from its output.
ROLES = {
    *("in", "input", "init", "initial", "prev", "previous", "old", "past"),
    *("out", "output", "final", "next", "new", "updated", "present", "n"),
}


def pair_states(
    states: Sequence[Port], outputs: Sequence[Port], body: Body, given: Mapping[str, str]
) -> dict[str, str]:
    """By the user's word, by shape, by the wiring of recurrent nodes, then by name. Never by order.

    `body` computes all the `outputs`.
    """
    sources = {port.name: feeding(body, [port.name]) for port in outputs}
    carried = [
        (feeding(body, [start]), end)
        for node in body.nodes
        for start, end in zip(
            state_inputs(node.op, node.inputs), node.outputs[node.op != "Loop" :], strict=False
        )
    ]

    def wired(state: Port, output: Port) -> bool:
        return any(state.name in starts and end in sources[output.name] for starts, end in carried)

    def named(state: Port, output: Port) -> bool:
        # As in h0 and hn, where the 0 is no layer's number.
        first = state.name.removesuffix("0") + "n" == output.name.lower()
        return first or _stem(state.name) == _stem(output.name)

    pairs = dict(given)
    rules: list[Callable[[Port, Port], bool]] = [_same_shape, wired, named, _same_shape]
    for rule in rules:
        matches = [
            (state.name, output.name)
            for state in states
            for output in outputs
            if state.name not in pairs and output.name not in pairs.values()
            if _fits(state, output) and rule(state, output)
        ]
        names = [name for match in matches for name in match]
        pairs.update(match for match in matches if max(map(names.count, match)) == 1)
    for state in (state for state in states if state.name not in pairs):
        left = [o.name for o in outputs if _fits(state, o) and o.name not in pairs.values()]
        if not left:
            raise InputError(
                f"no output gives the next value of the state {state.name!r}, so it cannot be "
                "carried; export the model with its new states as outputs"
            )
        raise InputError(
            f"the next value of the state {state.name!r} could be {listed(left)}; say which, as "
            f'in `states={{"{state.name}": "{left[0]}"}}`'
        )
    return pairs


def _same_shape(state: Port, output: Port) -> bool:
    return output.shape is not None and state.smallest == output.smallest


def _fits(state: Port, output: Port) -> bool:
    """Exporters often leave an output's sizes free."""
    if state.shape is None or output.shape is None:
        return state.kind == output.kind
    sizes = zip(state.shape, output.shape, strict=False)
    clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    return state.kind == output.kind and len(state.shape) == len(output.shape) and not clash


def _stem(name: str) -> list[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)
    return [word.lower() for word in words if word.lower() not in ROLES]
