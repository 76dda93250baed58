"""What `starreach inspect` prints of an ONNX file, also of one that cannot be verified."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.importers.onnx.file import naming_damage, read_onnx
from starreach.importers.onnx.model import OnnxModel
from starreach.importers.onnx.operators import unsupported
from starreach.importers.onnx.parsed import Body, Node
from starreach.importers.onnx.parsed_file import ParsedFile
from starreach.importers.onnx.protos import RESHAPING, SELECTING, Port, input_ports
from starreach.model.agreement import probe
from starreach.model.base import Model
from starreach.model.layout import Layout
from starreach.model.shapes import show
from starreach.model.stream import Stream

PLUMBING = (*RESHAPING, *SELECTING, "Identity", "Cast", "Concat", "Split", "Dropout", "Shape")
SHOWN = (
    *("hidden_size", "direction", "activations", "kernel_shape", "strides", "dilations", "group"),
    *("pads", "mode"),
)
#: An unrolled cell repeats for every step, so past this many lines the rest are only counted.
MAX_LINES = 40


@naming_damage()
def summarise(
    path: str | os.PathLike[str], deploy: Callable[[Model], Model] | None = None, **choices: Any
) -> tuple[list[str], list[str]]:
    """Describe a file's inputs, outputs and layers.

    Args:
        path: The ONNX file.
        deploy: A function that wraps the model as it is deployed, such as in a `Stream`.
        **choices: The keywords of `load_model`.

    Returns:
        The lines of the description, and a line for each thing that stops verification.
    """
    proto = read_onnx(path)
    file = ParsedFile(proto.SerializeToString())
    inputs, names = input_ports(proto.graph), [port.name for port in file.outputs]
    chosen = choices["output"] if choices.get("output") in names else names[0]
    body = file.body((chosen,))
    producer = (
        f"{proto.producer_name} {proto.producer_version.partition(' ')[0]}".strip()
        or "an unnamed exporter"
    )
    opsets = ", ".join(f"{entry.domain} {entry.version}".strip() for entry in proto.opset_import)
    lines = [f"model: {path}, from {producer}, opset {opsets}"]
    lines += [f"input: {_value(port)}" for port in inputs]
    for port in file.outputs:
        lines.append(f"output{'' if port.name == chosen else ' (not verified)'}: {_value(port)}")
    variable = {port.name for port in inputs}
    problems: list[str] = []
    try:
        model = OnnxModel(proto, **choices)
        variable = {model.inputs.data.name}
        lines += facts(model, deploy)
    except InputError as error:
        others = (line for line in unsupported(body, variable) if line not in str(error))
        problems = list(dict.fromkeys([str(error), *others]))
    return lines + layer_lines(list(_layers(body, variable, {}, "  "))), problems


def layer_lines(layers: list[tuple[str, str]]) -> list[str]:
    """List the first of a file's layers, each given as (operator, line), and count the rest."""
    lines = ["layers:", *(line for _, line in layers[:MAX_LINES])]
    if rest := Counter(op for op, _ in layers[MAX_LINES:]):
        lines.append(f"  and {', '.join(f'{n} {op}' for op, n in rest.most_common())}")
    return lines


def _value(port: Port) -> str:
    shape = "of any shape" if port.shape is None else show(port.shape)
    return f"{port.name!r}, {port.type_name} {shape}"


def facts(model: OnnxModel, deploy: Callable[[Model], Model] | None) -> Iterator[str]:
    """Say what kind of file a model is, what can be asked of it, and how it is fed."""
    model = model.checked()
    yield from _kind(model)
    yield from _feeding(model)
    yield from _stream_facts(deploy(model) if deploy else model, has_graph=not model.no_bound)
    if model.no_bound and not model.quantiser:
        model.check()  # It raises the reason.


def _kind(model: OnnxModel) -> Iterator[str]:
    if not model.no_bound:
        yield "kind: float, so every method and every set can be used"
    elif model.quantiser:
        yield (
            "kind: statically quantised, so sets of one or two parameters (such as gain, mix or "
            "one feature's bias) and finite sets (shift, drop) are decided by running every "
            "input; other sets can only be refuted"
        )
    else:
        yield (
            'kind: runs, but has no bound, so only `method="test"` can be used; it decides finite '
            "sets (shift, drop), and can only refute others"
        )
    if len(model.kernel_sets) > 1:
        yield f"kernels: {', '.join(model.kernel_sets)}; `kernels=` picks one of them"


def _feeding(model: OnnxModel) -> Iterator[str]:
    checked, inputs = None if model.no_bound else model.check(), model.inputs
    layouts = model.given(None).layouts()
    spelled = " or ".join(f'{Layout(axes).words} (`layout="{axes}"`)' for axes in layouts)
    yield f"input axes: {spelled or 'known only with the data, or from `layout=`'}"
    if model.batch:
        yield f"batch: fixed at {model.batch.size}; each sample is repeated to fill it"
    for name, output in inputs.states.items():
        start = ", and it starts at zero" if name in model.unstated_states else ""
        yield f"state: the next value of {name!r} is {output!r}{start}"
    for name, value in inputs.fixed.items():
        shown = value.item() if value.size == 1 else f"an array of shape {show(value.shape)}"
        yield f"given: {name!r} is {shown}"
    for name, source in inputs.sources.items():
        yield f"for each sample: {name!r} is the data's array {source!r}{inputs.state_advice(name)}"
    for name, axis in inputs.lengths.items():
        yield f"length: {name!r} is set to the size of axis {axis}"
    if tail := model.tail:
        yield f"margins are taken before: {tail.head.label}"
    if model.sample_rate:
        yield f"sample rate: {model.sample_rate} Hz"
    if model.class_names:
        yield f"classes: {', '.join(map(repr, model.class_names))}"
    if checked is not None:
        yield f"check: matches {_runtime(model)} at input shape {show(checked)}"
    elif not model.no_bound:
        yield "check: waits for the data, as no trial shape fits"


def _runtime(model: Model) -> str:
    return str(model.provenance()["files"][-1]["runtime"])


def _stream_facts(model: Model, *, has_graph: bool) -> Iterator[str]:
    """Describe a stream, and try it on a clip of a few windows."""
    if not isinstance(model, Stream):
        if model.carries_state:
            yield (
                "stream: the model hands its states back, so it is one step of a stream; for whole "
                "clips, give the lengths that it is deployed with, as in "
                "`Stream(model, window=N, hop=N, pad=N)`"
            )
        return
    step = model.model.given(None)
    carried = "carries its states" if step.carries_state else "has no states"
    yield (
        f"stream: a window of {model.window} every {model.hop}, after {model.pad} zeros; the step "
        f"{carried}"
    )
    for axes in step.layouts()[:1] if has_graph else ():
        declared = dict(zip(axes, step.input_shape or (), strict=True))
        # A step with no time axis may be taking a window of a waveform.
        features = [declared["f"]] if "f" in axes and ("t" in axes or model.window == 1) else []
        shape = (model.window + 2 * model.hop, *map(int, filter(None, features)))
        windows = len(model.given(None).graph_at(probe(shape)).output)
        yield f"check: matches a loop in {_runtime(model)} over {windows} windows"


def _layers(
    body: Body, outer: set[str], constants: dict[str, Array], indent: str
) -> Iterator[tuple[str, str]]:
    """Yield the operator and a line of text for each node that computes on the input."""
    variable, constants = set(outer), constants | body.constants
    for node in body.nodes:
        if variable & node.reads and node.op not in ("Shape", "Size"):
            variable.update(node.outputs)
            if node.op not in PLUMBING:
                yield node.op, indent + _describe(node, constants)
            for inner in node.bodies:
                # A loop's first two inputs are its counter and its condition.
                skipped = inner.inputs[:2] if node.op == "Loop" else []
                own = variable | set(inner.inputs).difference(skipped)
                yield from _layers(inner, own, constants, indent + "  ")


def _describe(node: Node, constants: dict[str, Array]) -> str:
    details = [f"{name}={node.get(name)}" for name in SHOWN if name in node.attributes]
    shapes = [
        show(constants[n].shape) for n in node.inputs if n in constants and constants[n].size > 1
    ]
    if shapes:
        details.append(f"weights {' '.join(shapes)}")
    return f"{node.label}: {', '.join(details)}" if details else node.label
