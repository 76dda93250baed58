"""The tensors that an ONNX file stores: finding them, changing them and making them symbolic."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from starreach.base.arrays import Array
from starreach.base.errors import UnsupportedError
from starreach.importers.onnx.model import OnnxModel
from starreach.importers.onnx.operators import QUANTISED
from starreach.importers.onnx.parsed import Body
from starreach.importers.onnx.protos import PASSING, graphs, nodes
from starreach.ir.tensor import Builder, Tensor

FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16
_BYTES = TensorProto.INT8, TensorProto.UINT8, TensorProto.INT4, TensorProto.UINT4
#: An operator's inputs that hold the statistics of a normalisation.
STATISTICS = {"BatchNormalization": (3, 4), "Sub": (1,), "Div": (1,)}
#: These operators' constants are settings, such as masks and sizes.
_SETTINGS = {
    *("Where", "Shape", "ConstantOfShape"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
}
#: So are these operators' constants, but for the first input, which is their data.
_SETTINGS_AFTER_DATA = {"Resize", "Upsample", "Clip", "Pad", "Pow", "STFT"}
#: A number that is added to the result of one of these is a bias.
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
#: In these, even a tensor of one value is a weight.
_LAYERS = (*_PRODUCTS, "Normalization", "LSTM", "GRU", "RNN", "PRelu")


def stored(proto: onnx.ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """Yield initializers and `Constant` nodes, in subgraphs and functions too."""
    for graph in (each for owner in (proto.graph, *proto.functions) for each in graphs(owner)):
        yield from ((tensor.name, tensor) for tensor in getattr(graph, "initializer", ()))
        for node in graph.node:
            if node.op_type == "Constant":
                yield from ((node.output[0], a.t) for a in node.attribute if a.HasField("t"))


def overwrite(tensor: TensorProto, array: Array) -> None:
    """Give a stored tensor other values, of its own type and shape."""
    for field in ("float_data", "double_data", "int32_data"):
        tensor.ClearField(field)
    tensor.raw_data = numpy_helper.from_array(array).raw_data


def quantised_weight(proto: onnx.ModelProto) -> str | None:
    """Name a tensor that is quantised, if there is one."""
    names = [
        *(name for name, t in stored(proto) if t.data_type in _BYTES and len(t.dims) > 1),
        *(n.input[0] for n in nodes(proto) if any(word in n.op_type for word in QUANTISED)),
    ]
    return next(iter(names), None)


def sources(proto: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, list[str], bool]]:
    """Yield each node, its inputs traced back past reshapes and casts, and if one is a product."""
    makers = {name: node for node in nodes(proto) for name in node.output}

    def source(name: str) -> str:
        for _ in makers:  # Subgraphs may use one name twice, so this could go round.
            if name not in makers or makers[name].op_type not in PASSING:
                break
            name = makers[name].input[0]
        return name

    for node in nodes(proto):
        inputs = list(map(source, node.input))
        yield node, inputs, any(makers[n].op_type in _PRODUCTS for n in makers.keys() & inputs)


def float_tensors(model: OnnxModel) -> tuple[dict[str, Array], list[str]]:
    """Return the file's finite float tensors by name, and the names of the trained ones.

    To leave a weight out would weaken a claim, so a tensor counts as trained unless it is only
    used as a setting or a statistic, or is a lone number outside any layer.
    """
    proto = model._file.flat
    if name := quantised_weight(proto):
        raise UnsupportedError(f"the weight {name!r} is quantised; give the float model")
    arrays = {n: numpy_helper.to_array(t) for n, t in stored(proto) if t.data_type in FLOATS}
    arrays = {name: x for name, x in arrays.items() if x.size and np.isfinite(x).all()}
    trained = set()
    for node, inputs, follows_product in sources(proto):
        op = node.op_type
        in_layer = any(word in op for word in _LAYERS) or (op == "Add" and follows_product)
        data = inputs[:1] if op in _SETTINGS_AFTER_DATA else inputs
        for k, name in enumerate(data if op not in (*_SETTINGS, *PASSING) else ()):
            if name in arrays and k not in STATISTICS.get(op, ()):
                trained.update([name] if in_layer or arrays[name].size > 1 else [])
    return arrays, [name for name in arrays if name in trained]


def check_all_are_tensors(model: OnnxModel) -> None:
    """Refuse a file that keeps some weights where they cannot move, as skl2onnx's does."""
    proto = model._file.flat
    fixed = [sparse.values.name for g in graphs(proto.graph) for sparse in g.sparse_initializer]
    for node in nodes(proto):
        for a in node.attribute:
            is_list = a.name == "value_floats" and len(a.floats) > 1
            if is_list or a.name in ("coefficients", "sparse_value"):
                fixed.append(node.name or node.op_type)
    if fixed:
        raise UnsupportedError(
            f"the weights of {fixed[0]!r} are not stored as a plain tensor, so they cannot move; "
            "store them as an initializer, or move only others with `tensors=`"
        )


def _with_content(model: OnnxModel, proto: onnx.ModelProto) -> OnnxModel:
    other = copy(model)  # This keeps the choices of inputs and outputs, and no cache.
    other.content = proto.SerializeToString()
    return other


def with_values(model: OnnxModel, values: Mapping[str, Array]) -> OnnxModel:
    """Return the model of the same file, but with other values in these tensors."""
    proto = onnx.load_model_from_string(model.content)
    for name, tensor in stored(proto):
        if name in values:
            overwrite(tensor, values[name])
    return _with_content(model, proto)


class _SymbolicWeights(OnnxModel):
    """A file that is only traced, with symbolic tensors in place of some initializers."""

    symbols: Mapping[str, Tensor]

    def _walk(
        self, builder: Builder, body: Body, feeds: Mapping[str, Any], count: int
    ) -> tuple[Tensor, list[Tensor]]:
        assert all(symbol.builder is builder for symbol in self.symbols.values())
        return super()._walk(builder, body, {**feeds, **self.symbols}, count)


def check_movable(model: OnnxModel, names: Collection[str]) -> None:
    """Refuse tensors that a name does not identify, in the file or once functions are inlined."""
    proto = onnx.load_model_from_string(model.content)
    del proto.functions[:]
    for version in (proto, model._file.flat):
        counts = Counter(name for name, _ in stored(version))
        if odd := [name for name in names if counts[name] != 1]:
            raise UnsupportedError(
                f"the tensor {odd[0]!r} is stored twice or inside a function; store it as an "
                "initializer, or choose others with `tensors=`"
            )


def with_symbols(model: OnnxModel, symbols: Mapping[str, Tensor]) -> OnnxModel:
    """Return a model whose `build` reads these symbolic tensors in place of the stored ones."""
    proto, moved = onnx.load_model_from_string(model.content), []
    for name, tensor in stored(proto):
        if name in symbols:
            moved.append(numpy_helper.from_array(numpy_helper.to_array(tensor), name))
    for graph in list(graphs(proto.graph))[::-1]:  # Subgraphs see the outer graph's names.
        for k in reversed(range(len(graph.initializer))):
            if graph.initializer[k].name in symbols:
                del graph.initializer[k]
        for k in reversed(range(len(graph.node))):
            if graph.node[k].op_type == "Constant" and graph.node[k].output[0] in symbols:
                del graph.node[k]
    proto.graph.initializer.extend(moved)
    other = object.__new__(_SymbolicWeights)
    vars(other).update(vars(_with_content(model, proto)), symbols=symbols)
    return other
