"""Which output of a streaming model is the next value of each state."""

from collections.abc import Callable, Mapping, Sequence

from starreach.base.errors import InputError
from starreach.importers.onnx.inputs import Inputs, feeding, listed, state_inputs
from starreach.importers.onnx.loaded import Loaded
from starreach.importers.onnx.parsed import Body
from starreach.importers.onnx.protos import Port


def carried_states(
    file: Loaded, inputs: Inputs, chosen: Sequence[str], given: Mapping[str, str]
) -> dict[str, str]:
    """For each state, the output that is its next value. Asks where an input may be one or not."""
    states = [inputs.others[name] for name in inputs.states]
    outputs = [
        port
        for port in file.outputs
        if port.name not in chosen or any(state.returns_as(port) for state in states)
    ]
    if len(outputs) < len(states):  # A cell's only output can be its state.
        outputs = file.outputs
    body = file.body(tuple(port.name for port in outputs))
    pairs = _pair(states, outputs, body, {k: v for k, v in given.items() if k in inputs.states})
    spare = [
        port
        for k, port in enumerate(file.outputs)
        if (k or port.name not in chosen) and port.name not in pairs.values()
    ]
    for name in (name for name in (*inputs.fixed, *inputs.sources) if name not in given):
        port = inputs.others[name]
        if name not in pairs:
            doubtful = [output.name for output in spare if port.fits(output)]
        else:  # It may share no more than its shape with an output, as a speaker's embedding can.
            output = next(each for each in outputs if each.name == pairs[name])
            recurs = set(file.body((output.name,)).used_inputs) & set(pairs)
            doubtful = [] if recurs or port.returns_as(output) else [output.name]
        if doubtful:
            raise InputError(
                f"the input {name!r} may be a state, with its next value in {listed(doubtful)}; "
                f'to carry it give `states={{"{name}": "{doubtful[0]}"}}`, and to keep its value '
                f'in every window `states={{"{name}": "{name}"}}`'
            )
    return pairs


def _pair(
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

    pairs = dict(given)
    rules: list[Callable[[Port, Port], bool]] = [_same_shape, wired, Port.is_namesake, _same_shape]
    for rule in rules:
        matches = [
            (state.name, output.name)
            for state in states
            for output in outputs
            if state.name not in pairs and output.name not in pairs.values()
            if state.fits(output) and rule(state, output)
        ]
        names = [name for match in matches for name in match]
        pairs.update(match for match in matches if max(map(names.count, match)) == 1)
    for state in (state for state in states if state.name not in pairs):
        left = [o.name for o in outputs if state.fits(o) and o.name not in pairs.values()]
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
