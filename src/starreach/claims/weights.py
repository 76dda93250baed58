"""The weights that `WeightNoise` moves, and the model that takes them as further inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from math import prod
from typing import Any, NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.rounding import gamma
from starreach.importers.onnx import weights as onnx_weights
from starreach.importers.onnx.inputs import listed
from starreach.importers.onnx.model import OnnxModel
from starreach.ir.nodes import Graph
from starreach.ir.tensor import Tensor
from starreach.layers.attention import ClassToken, Positions
from starreach.layers.convolution import Conv1D
from starreach.layers.dense import Dense
from starreach.layers.norms import BatchNorm, LayerNorm, RMSNorm
from starreach.layers.recurrent import Recurrent
from starreach.model.agreement import probe
from starreach.model.base import Model, RunResult
from starreach.model.shapes import Shape
from starreach.model.stream import Stream
from starreach.model.trace_cache import is_ours
from starreach.model.wrappers import Arranged
from starreach.perturbations.weights import WeightNoise
from starreach.sets.box import Box

#: The attributes in which our layers hold trained weights.
_TRAINED = {
    Dense: ("weight", "bias"),
    Conv1D: ("matrix", "bias"),
    Recurrent: ("weight", "recurrence", "bias", "recurrent_bias"),
    BatchNorm: ("scale", "bias"),
    LayerNorm: ("scale", "bias"),
    RMSNorm: ("scale",),
    Positions: ("table",),
    ClassToken: ("token",),
}


class _Stored(NamedTuple):
    """A tensor's values, and the ONNX model that stores them, if one does."""

    array: Array
    file: OnnxModel | None


def _tensors(model: Model) -> tuple[dict[str, _Stored], list[str]]:
    """Return every tensor that could move, by name, and the names of the trained ones.

    A layer's tensor is named by the layer's position among those with weights, as in "0.weight".
    """
    found: dict[str, _Stored] = {}
    trained, files, layers = list[str](), 0, 0
    for part in model.submodels():
        is_converted = part.has_runtime and type(part).__module__.startswith("starreach.importers")
        if type(part) is OnnxModel and not files:
            arrays, names = onnx_weights.float_tensors(part)
            found |= {name: _Stored(array, part) for name, array in arrays.items()}
            trained, files = trained + names, 1
        elif is_converted or isinstance(part, Stream) or not is_ours(part):
            raise UnsupportedError(
                "weights is for one ONNX file and the built-in layers, and not for a stream, but "
                f"the model has a {type(part).__name__}{' besides' * (type(part) is OnnxModel)}"
            )
        elif names := [n for kind in _TRAINED if isinstance(part, kind) for n in _TRAINED[kind]]:
            for name in names:
                array = getattr(part, name)
                if np.ndim(array) and all(array is not other for other, _ in found.values()):
                    found[f"{layers}.{name}"] = _Stored(array, None)
                    trained.append(f"{layers}.{name}")
            layers += 1
    return found, trained


class MovingWeights:
    """Some tensors of a model, whose values are joined into one vector.

    Args:
        model: The model.
        noise: The parts of a chain that move weights. Their ε is not read.

    Attributes:
        names: The tensors that move. One of zeros cannot, and is left out.
        centre: Their values as they are stored.

    Raises:
        InputError: A name is unknown, or the model's weights cannot be changed.
    """

    def __init__(self, model: Model, noise: Sequence[WeightNoise]) -> None:
        self._model, (self._stored, self._trained) = model, _tensors(model)
        for part in model.submodels():
            if isinstance(part, OnnxModel) and not all(each.tensors for each in noise):
                onnx_weights.check_all_are_tensors(part)
        asked = {name for part in noise for name in part.tensors or self._trained}
        if unknown := asked - self._stored.keys():
            raise InputError(
                f"the model has no tensor {min(unknown)!r}; its weights are {listed(self._trained)}"
            )
        self.names = [name for name, t in self._stored.items() if name in asked and t.array.any()]
        if not self.names:
            raise InputError("the model has no weights but zeros to move; choose `tensors=`")
        self._arrays = [self._stored[name].array for name in self.names]
        self._in_file = [name for name in self.names if self._stored[name].file]
        self._file = self._stored[self._in_file[0]].file if self._in_file else None
        if self._file:
            onnx_weights.check_movable(self._file, self._in_file)
        self.centre: Floats = np.concatenate(self._arrays, axis=None, dtype=np.float64)

    def radius(self, noise: Sequence[WeightNoise]) -> Floats:
        """Return how far each weight may move. The parts of a chain add up."""
        shares = [
            sum(part.eps for part in noise if name in (part.tensors or self._trained))
            for name in self.names
        ]
        sizes = [float(np.abs(array).max()) for array in self._arrays]
        return np.repeat(np.multiply(shares, sizes), [array.size for array in self._arrays])

    def outer_radius(self, noise: Sequence[WeightNoise]) -> Floats:
        """Return `radius`, rounded up."""
        return self.radius(noise) * (1 + gamma(len(noise) + 1))

    def _parts(self, flat: Any) -> Iterator[tuple[str, Array, Any]]:
        start = 0
        for name, array in zip(self.names, self._arrays, strict=True):
            part = flat[start : start + array.size]
            yield name, array, part.reshape(*array.shape) if array.ndim else part[0]
            start += array.size

    def snapped(self, flat: Array, radius: Floats, dtype: type[np.floating]) -> Floats:
        """Round weights inward, to values that both their tensor's type and `dtype` hold."""
        parts = []
        for (_, array, near), (*_, most) in zip(*map(self._parts, (flat, radius)), strict=True):
            narrow = min(array.dtype, np.dtype(dtype), key=lambda kind: kind.itemsize)
            point = Box(array - most * (1 - 1e-9), array + most * (1 - 1e-9)).snap(
                np.asarray(near), narrow
            )
            parts.append(array if point is None else point)
        return np.concatenate(parts, axis=None, dtype=np.float64)

    def tensors(self, flat: Array) -> dict[str, Array]:
        """Cut a vector of weights into its tensors, each in its stored type."""
        return {name: np.array(part, array.dtype) for name, array, part in self._parts(flat)}

    def _changed(self, values: Mapping[str, Any], change_file: Callable[..., OnnxModel]) -> Model:
        memo = {id(self._stored[n].array): values[n] for n in self.names if n not in self._in_file}
        if self._file:
            memo[id(self._file)] = change_file(self._file, {n: values[n] for n in self._in_file})
        for part in self._model.submodels():  # A front end keeps its graphs.
            inside = (x for each in part.submodels() for x in (each, *vars(each).values()))
            if not any(id(x) in memo for x in inside):
                memo[id(part)] = part
        changed = deepcopy(self._model, memo)
        for part in self._model.submodels():
            if isinstance(part, Arranged):  # A symbolic model could not be traced for its layout.
                vars(memo.get(id(part), part))["_layouts"] = vars(part).setdefault("_layouts", {})
        return changed

    def model_with(self, tensors: Mapping[str, Array]) -> Model:
        """Return the model with these values. An ONNX file is written anew, for its runtime."""
        return self._changed(tensors, onnx_weights.with_values)

    def file_with(self, tensors: Mapping[str, Array]) -> bytes | None:
        """Return the model's ONNX file with these values, if any of them are in one."""
        own = {name: tensors[name] for name in self._in_file}
        return onnx_weights.with_values(self._file, own).content if self._file else None

    def symbolic(self, flat: Tensor) -> Model:
        """Return the model whose `build` reads its weights from a symbolic vector."""
        symbols = {name: part for name, _, part in self._parts(flat)}
        return self._changed(symbols, onnx_weights.with_symbols)


class WeightsAsInputs(Model):
    """A model whose flat input is the data and then some of its weights.

    Args:
        model: The model.
        weights: Those weights.
        shape: The shape of the data.
        by_matrix: Whether a product with a matrix of weights is one node, and not many scalar ones.
    """

    def __init__(self, model: Model, weights: MovingWeights, shape: Shape, by_matrix: bool) -> None:
        self.dtype, self.has_runtime = model.dtype, model.has_runtime
        self._weights, self._shape, self._by_matrix = weights, shape, by_matrix
        self.input_shape = (prod(shape) + len(weights.centre),)
        model.run(np.abs(probe(shape)))  # This settles the layouts of its parts.

    def split(self, x: Array) -> tuple[Array, dict[str, Array]]:
        """Return the data and the tensors in one of this model's inputs."""
        n = prod(self._shape)
        return x[:n].reshape(self._shape), self._weights.tensors(x[n:])

    def build(self, x: Tensor) -> Tensor:
        n = prod(self._shape)
        x.builder.first_weight = n if self._by_matrix else None
        x.builder.weights_move = True
        return self._weights.symbolic(x[n:]).build(x[:n].reshape(*self._shape))

    def run(self, x: Array, states: Mapping[str, Array] | None = None) -> RunResult:
        data, tensors = self.split(np.asarray(x))
        return self._weights.model_with(tensors).run(data)

    def _check(self, graph: Graph, valid: Box | None) -> None:
        """Compare at weights near the stored ones. A weight that the trace missed shows there."""
        centre = self._weights.centre
        x = np.append(np.abs(probe(self._shape)), centre * (1 + probe(centre.shape) / 16))
        x = x.astype(self.dtype)
        super()._check(graph, valid or Box(x, x))
