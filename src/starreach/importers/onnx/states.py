"""Finds the inputs that a file shows to be states, and the output that is each one's next value.

A state starts at zero and is carried from window to window, so a wrong guess would prove something
about another network. A shared shape is therefore no evidence, since a speaker's embedding has one
too. The file must show a state by its wiring or by its names, and otherwise the user is asked.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import permutations
from typing import TypeAlias

from starreach.importers.onnx.parsed import Body, Node
from starreach.importers.onnx.protos import PASSING, SELECTING, Port

#: Where each operator takes its initial states. Their final values are outputs in the same order.
INITIAL_STATES = {
    "LSTM": slice(5, 7),
    **dict.fromkeys(["GRU", "RNN"], slice(5, 6)),
    "Loop": slice(2, None),
}
#: One of these words in a name says that it is a state.
STATE_WORDS = {"state", "states", "hidden", "cell", "cache", "caches", "h", "c", "hx", "cx"}
#: Exporters add these words to a state's name, to tell its input from its output.
ROLE_WORDS = {
    *("in", "input", "init", "initial", "prev", "previous", "old", "past"),
    *("out", "output", "final", "next", "new", "updated", "present", "n"),
}

#: The inputs that a value holds, each with the last recurrent operator that updated it, or "".
Origins: TypeAlias = frozenset[tuple[str, str]]


def shown_states(
    inputs: Sequence[Port], outputs: Sequence[Port], body: Body, given: Collection[str]
) -> dict[str, str]:
    """Pair each input that the file shows to be a state with its next value.

    The wiring shows a state if the input starts an LSTM, GRU, RNN, Loop or Scan, or a cell that is
    written out, and the final value of that state is an output. The names show one if they call it
    a state and differ only in its role, as `h0` and `hn` or `cache_in` and `cache_out` do.

    Args:
        inputs: The file's inputs, without its weights.
        outputs: The file's outputs.
        body: The graph of all those outputs.
        given: The inputs to which the user gave a value.

    Returns:
        For each state, the name of its output. An input with several such outputs is left out.
    """
    origins = _origins(body, {port.name: frozenset({(port.name, "")}) for port in inputs})
    pairs = {}
    for state in inputs:
        # A file's only output is its answer, unless a first value says that it is a cell's.
        if len(outputs) == 1 and state.name not in given:
            continue
        # The data may start a loop, and enters a cell's gates as h does. It usually comes first.
        updates = {"LSTM", "GRU", "RNN", *(() if state is inputs[0] else ("Loop", "Scan", "cell"))}
        wired = [
            output.name
            for output, held in zip(outputs, origins, strict=True)
            if state.fits(output) and any((state.name, op) in held for op in updates)
        ]
        named = [o.name for o in outputs if state.fits(o) and _are_namesakes(state.name, o.name)]
        # A cell's answer is often a copy of its state, and comes first.
        later = [name for name in wired if name != outputs[0].name]
        for found in (wired, named, later):
            if len(found) == 1:
                pairs[state.name] = found[0]
                break
    taken = list(pairs.values())
    return {name: output for name, output in pairs.items() if taken.count(output) == 1}


def _origins(body: Body, outer: Mapping[str, Origins]) -> list[Origins]:
    """Follow the inputs to each output, through moves of data and the states of recurrent nodes."""
    held, cells = dict(outer), _WrittenCells()

    def of(*names: str) -> Origins:
        return frozenset().union(*(held.get(name, ()) for name in names))

    for node in body.nodes:
        if node.op == "If":
            yes, no = (_origins(branch, held) for branch in node.bodies)
            held.update(zip(node.outputs, map(frozenset.union, yes, no), strict=False))
        elif moved := moved_inputs(node):
            held.update(dict.fromkeys(filter(None, node.outputs), of(*moved)))
        for start, end in _carried(node):
            held[end] = frozenset((name, node.op) for name, _ in of(start))
        if starts := cells.add(node):
            held[node.outputs[0]] = frozenset((name, "cell") for name, _ in of(*starts))
    return [of(name) for name in body.outputs]


class _WrittenCells:
    """Recognises LSTM and GRU cells that are written out, as PyTorch exports `nn.LSTMCell`."""

    def __init__(self) -> None:
        self._makers: dict[str, Node] = {}
        self._lstm_memories: set[Node | None] = set()

    def add(self, node: Node) -> set[str]:
        """Take the next node. If it gives a state's next value, return the values it may follow."""
        self._makers.update(dict.fromkeys(node.outputs, node))
        for gate, value in self._gated(node):
            tanh = self._maker(value, "Tanh")
            if tanh and self._maker(tanh.inputs[0], "Add") in self._lstm_memories:
                return self._summands(gate)  # h′ = σ(W·x + R·h)·tanh(c′)
        for kept, new in permutations(node.inputs, 2) if node.op == "Add" else ():
            gated = self._gated(self._maker(new, "Mul"))
            candidate = next(filter(None, (self._maker(v, "Tanh") for _, v in gated)), None)
            candidate = candidate or self._maker(new, "Tanh")
            for gate, value in self._gated(self._maker(kept, "Mul")) if candidate else ():
                state = sub.inputs[0] if (sub := self._maker(value, "Sub")) else value
                if self._maker(state, "Tanh"):
                    continue
                if state not in self._summands(gate) and gated:
                    self._lstm_memories.add(node)
                    return {state}  # c′ = f·c + i·tanh(·)
                if state in self._summands(gate) & self._summands(candidate):
                    return {state}  # h′ = z·h + (1 − z)·n, or n + z·(h − n)
        return set()

    def _maker(self, name: str, *ops: str) -> Node | None:
        node = self._makers.get(name)
        return node if node and node.op in ops else None

    def _gated(self, product: Node | None) -> list[tuple[Node, str]]:
        """If the node is σ·v or (1 − σ)·v, list the sigmoid's node with v."""
        found = []
        for gate, value in (
            permutations(product.inputs, 2) if product and product.op == "Mul" else ()
        ):
            name = sub.inputs[1] if (sub := self._maker(gate, "Sub")) else gate
            if sigmoid := self._maker(name, "Sigmoid", "HardSigmoid"):
                found.append((sigmoid, value))
        return found

    def _summands(self, activation: Node | None) -> set[str]:
        """Collect the values that reach an activation without passing through another one."""
        found, waiting = set(), list(activation.inputs if activation else ())
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                node = self._makers.get(name)
                if node and (moved_inputs(node) or node.op in ("Add", "Mul", "MatMul", "Gemm")):
                    waiting += node.inputs
        return found


def moved_inputs(node: Node) -> list[str]:
    """List the inputs whose elements a node only rearranges. A node that computes has none."""
    if node.op == "Concat":
        return node.inputs
    return node.inputs[:1] if node.op in (*PASSING, *SELECTING, "Split") else []


def _carried(node: Node) -> list[tuple[str, str]]:
    """Pair the names of a recurrent node's initial states with those of their final values."""
    if node.op == "Scan":
        starts = node.inputs[: len(node.inputs) - node.get("num_scan_inputs", 0)]
    else:
        starts = node.inputs[INITIAL_STATES.get(node.op, slice(0))]
    ends = node.outputs if node.op in ("Loop", "Scan") else node.outputs[1:]
    return [(start, end) for start, end in zip(starts, ends, strict=False) if start and end]


def _are_namesakes(state: str, output: str) -> bool:
    stem = _stem(state)
    # In h0 and hn, the 0 is a role and no layer's number.
    by_step = state.lower().removesuffix("0") + "n" == output.lower()
    by_step |= stem[-1:] == ["0"] and output.lower().endswith("n") and stem[:-1] == _stem(output)
    return not STATE_WORDS.isdisjoint(stem) and (by_step or stem == _stem(output))


def _stem(name: str) -> list[str]:
    words = map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name))
    return [word for word in words if word not in ROLE_WORDS]
