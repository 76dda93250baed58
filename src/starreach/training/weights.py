"""The tensors of an ONNX file that may be weights, and the same model with other values in them.

`candidates` chooses tensors by how they look and how they are used. A `WeightVector` joins some of
them into the one vector that the trainer changes, and writes such a vector back into the file.
"""

from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.model import OnnxModel
from starreach.importers.onnx.weights import (
    FLOATS,
    STATISTICS,
    overwrite,
    quantised_weight,
    sources,
    stored,
)
from starreach.model.base import Model


@dataclass(frozen=True, eq=False)
class WeightTensor:
    """A stored tensor, with any exact copies. Its zeros stay zeros, as a pruned model needs."""

    name: str
    #: Where `stored` lists each copy.
    places: tuple[int, ...]
    array: Array

    @property
    def values(self) -> Floats:
        return np.asarray(self.array[self.array != 0], np.float64)


class WeightVector:
    """Some weights of a model, whose values are joined into one vector."""

    def __init__(self, model: Model, tensors: Sequence[WeightTensor]) -> None:
        self.model, self.tensors = model, tuple(tensors)
        parts = [tensor.values for tensor in tensors]
        self.values = np.concatenate([np.empty(0), *parts])
        #: For each value, the position of its tensor.
        self.owners: Ints = np.repeat(np.arange(len(parts)), [len(part) for part in parts])

    def sizes(self) -> Floats:
        """Returns, for each value, the root mean square of its tensor."""
        squares = np.bincount(self.owners, self.values**2) / np.bincount(self.owners)
        return np.asarray(np.sqrt(squares)[self.owners])

    def groups(self) -> Ints:
        """Numbers each value's tensor, and its places along the longest two axes, as [3, value]."""
        found, count = [], 0
        for tensor in self.tensors:
            array = tensor.array[None, None]
            axes = np.argsort(array.shape)[-2:]
            starts = count + np.cumsum([0, 1, *np.take(array.shape, axes)])
            places = np.take(np.nonzero(array), [0, *axes], axis=0)
            found.append(starts[:-1, None] + places)
            count = starts[-1]
        return np.hstack(found)

    def file(self, values: Array) -> bytes:
        """Returns the ONNX file with these values. Only the tensors' data is not the original's."""
        proto = onnx.load_model_from_string(onnx_part(self.model).content)
        tensors = [tensor for _, tensor in stored(proto)]
        for k, weight in enumerate(self.tensors):
            array = weight.array.copy()
            array[array != 0] = values[self.owners == k]
            for place in weight.places:
                overwrite(tensors[place], array)
        content: bytes = proto.SerializeToString()
        return content

    def model_with(self, values: Array, *, checked: bool = True) -> Model:
        """Returns the model with these values, inside the same front end or stream."""
        return self.model_in(self.file(values), checked=checked)

    def model_in(self, content: bytes, *, checked: bool = True) -> Model:
        """Does the same for a file with the same graph. Unless `checked`, no runtime loads it."""
        old = onnx_part(self.model)
        new = copy(old)  # This keeps the choices of inputs and outputs, and no cache.
        new.content, new.has_runtime = content, checked
        return deepcopy(self.model, {id(old): new})


def onnx_part(model: Model) -> OnnxModel:
    """Returns the one ONNX file inside a model, such as the network behind a front end."""
    found = [part for part in model.submodels() if isinstance(part, OnnxModel)]
    if len(found) != 1:
        raise InputError(
            f"hardening writes one ONNX file, but the model is made from {len(found) or 'none'}; "
            "give an ONNX file, or a PyTorch module through load_model"
        )
    return found[0]


def candidates(model: Model) -> list[WeightTensor]:
    """Lists the tensors that look trained.

    Raises:
        UnsupportedError: The model has quantised weights.
    """
    proto = onnx.load_model_from_string(onnx_part(model).content)
    if name := quantised_weight(proto):
        raise UnsupportedError(
            f"the weight {name!r} is quantised, and training would take it off its grid; "
            "harden the float model, and then quantise and verify that"
        )
    statistics, biases = set[str](), set[str]()
    for node, inputs, follows_product in sources(proto):
        statistics.update(inputs[k] for k in STATISTICS.get(node.op_type, ()))
        if node.op_type in ("Gemm", "Conv"):
            biases.update(inputs[2:])
        if node.op_type == "Add" and follows_product:
            biases.update(inputs)

    found: dict[Any, WeightTensor] = {}
    for place, (name, tensor) in enumerate(stored(proto)):
        if tensor.data_type not in FLOATS or name in statistics:
            continue
        array = numpy_helper.to_array(tensor)
        if _looks_trained(array, name in biases):
            first = found.get(key := (array.dtype, array.shape, array.tobytes()))
            places = (*first.places, place) if first else (place,)
            found[key] = WeightTensor(first.name if first else name, places, array)
    return list(found.values())


def _looks_trained(array: Array, is_bias: bool) -> bool:
    """Tells weights from masks, scales and tables of sines, which are full of round numbers."""
    if not (array.any() and np.isfinite(array).all()) or (array.size == 1 and not is_bias):
        return False
    wide = array.astype(np.float64)
    levels = np.unique(np.abs(wide[wide != 0]))
    is_table = levels[-1] == 1 and (wide == 1).sum() >= min(wide.shape[-1:], default=2) // 2 > 1
    is_round = (wide * 16 == np.round(wide * 16)).all()
    return not (is_table or is_round or (len(levels) == 1 and array.size > 2))
