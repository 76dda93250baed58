"""Turns the outputs that are classes back into scores, and reads the names of those classes.

A class has no bound, but the scores that it is the best of do. PyTorch and Keras end in an
`ArgMax`. skl2onnx follows that with a look-up of the label, or uses a `LinearClassifier`, and puts
its probabilities into dictionaries with a `ZipMap`.
"""

from copy import deepcopy
from typing import Any, NamedTuple

import onnx
from onnx import helper, numpy_helper

from starreach.importers.onnx.protos import ML, PASSING, STANDARD, reads


class ClassOutputs(NamedTuple):
    """What `show_scores` found, by the name of the output."""

    #: For each output that was a class and is now its scores, the axis of the classes.
    axes: dict[str, int]
    #: The labels in the order of the scores, where the file has them.
    names: dict[str, tuple[str, ...]]


def _kind(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}"


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}


def _texts(labels: Any) -> tuple[str, ...]:
    return tuple(x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in labels)


def _class_labels(node: onnx.NodeProto) -> tuple[str, ...]:
    listed = (value for key, value in _attributes(node).items() if key.startswith("classlabels"))
    return _texts(next(filter(None, listed), ()))


def _raw_scores(classifier: onnx.NodeProto, output: str) -> onnx.NodeProto:
    """Copy a `LinearClassifier` without its transform, as its label is the best score before that.

    One row of weights gives the second label where its score s is above 0, as (−s, s) does.
    """
    options: dict[str, Any] = _attributes(classifier) | {"post_transform": "NONE"}
    if len(options.get("intercepts", ())) == 1:
        for key in ("coefficients", "intercepts"):
            options[key] = [-value for value in options[key]] + options[key]
    outputs = [f"{output}/as a label", output]
    return helper.make_node(classifier.op_type, classifier.input, outputs, domain=ML, **options)


def show_scores(model: onnx.ModelProto) -> ClassOutputs:
    """Change the model so that each output that is a class, or a dictionary, gives the scores."""
    graph, found = model.graph, ClassOutputs({}, {})
    makers = {node.output[0]: deepcopy(node) for node in graph.node if node.output and node.input}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    read = set().union(*map(reads, graph.node))

    def source(name: str) -> onnx.NodeProto:
        """Follow a value back through the nodes that only pass it on."""
        for _ in makers:  # A damaged file may have a circle.
            if name not in makers or _kind(makers[name]) not in PASSING:
                break
            name = makers[name].input[0]
        node: onnx.NodeProto = makers.get(name, onnx.NodeProto())
        return node

    for output in graph.output:
        if output.name in read:
            continue
        node, names = source(output.name), _texts(())
        if _kind(node) == f"{ML}.ArrayFeatureExtractor" and node.input[0] in stored:
            labels = numpy_helper.to_array(stored[node.input[0]])
            node, names = source(node.input[1]), _texts(labels.ravel().tolist())
            if _kind(node) != "ArgMax":
                continue
        scores = helper.make_node("Identity", node.input[:1], [output.name])
        if _kind(node) == "ArgMax" and not _attributes(node).get("select_last_index"):
            axis = _attributes(node).get("axis", 0)  # With that option, ties go the other way.
        elif _kind(node) == f"{ML}.LinearClassifier":
            axis, names, scores = -1, _class_labels(node), _raw_scores(node, output.name)
        elif _kind(node) == f"{ML}.ZipMap":
            axis, names = None, _class_labels(node)
        else:
            continue
        if len(set(names)) < len(names):  # Another best score need not be another label.
            continue
        last = next(node for node in graph.node if node.output[:1] == [output.name])
        last.output[0] = f"{output.name}/as it was"
        graph.node.append(scores)
        output.ClearField("type")
        found.axes.update({} if axis is None else {output.name: axis})
        found.names.update({output.name: names} if names else {})
    if found.names and not any(entry.domain in STANDARD for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    return found
