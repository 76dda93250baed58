"""Matches a file's numbered variables with a model's input shape and outputs.

A file of version 1.0 only counts its inputs and outputs. `ModelBinding` finds what they stand for,
and extends the model so that a case's constraints between inputs become part of the graph.
"""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.operators.elementwise import power
from starreach.importers.vnnlib.cases import UnsafeCase, is_copy
from starreach.importers.vnnlib.constraints import ONE, Term, below, factors
from starreach.ir.nodes import Graph
from starreach.ir.tensor import Tensor
from starreach.model.axes import couples
from starreach.model.base import Model
from starreach.model.shapes import Declared, Shape, fits, show
from starreach.model.tracer import UndecidedError
from starreach.sets.box import Box


class _ExtendedModel(Model):
    """A model that computes its eliminated inputs, and adds what is constrained to its outputs."""

    def __init__(self, model: Model, case: UnsafeCase) -> None:
        self.model, self.eliminated, self.constrained = (
            model,
            dict(case.eliminated),
            case.constrained,
        )
        self.positions, self.outputs = case.variables.inputs, case.variables.outputs

    def _value(self, x: Tensor, name: str, term: Term) -> Tensor:
        addends = [(below(c), x[self.positions[n]]) for n, c in term.items() if n != ONE]
        if is_copy(term):
            return addends[0][1]
        distance = x[self.positions[name]]
        return x.builder.combine(
            [*addends, (1.0, distance)], below(term[ONE]) if ONE in term else 0
        )

    def build(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1)
        slots = flat.slots.copy()
        for name, term in self.eliminated.items():
            slots[self.positions[name]] = self._value(flat, name, term).slots
        y = self.model.build(Tensor(x.builder, slots.reshape(x.shape)))
        y, inputs = y.reshape(-1), Tensor(x.builder, slots)

        def variable(name: str) -> Tensor:
            return y[self.outputs[name]] if name in self.outputs else inputs[self.positions[name]]

        def column(name: str) -> Tensor:
            degrees = Counter(factors(name)).items()
            return reduce(mul, (power(variable(n), float(degree)) for n, degree in degrees))

        added = [column(name).slots.ravel() for name in self.constrained]
        return Tensor(x.builder, np.concatenate([y.slots, *added]))


def _shapes(model: Model, inputs: int) -> Iterator[Shape]:
    """Yield the shapes of this many inputs, as a batch or one sample, with one long free axis."""
    one = (None,) if model.input_shape is None else model.input_shape
    for declared in (getattr(model, "declared", None) or one, one):
        base = tuple(n if isinstance(n, int) else 1 for n in declared)
        free = [k for k, n in enumerate(declared) if not isinstance(n, int)][::-1]
        shapes = [(*base[:k], inputs // max(prod(base), 1), *base[k + 1 :]) for k in free]
        yield from (shape for shape in shapes or [base] if prod(shape) == inputs)


def _squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def _some_graph(model: Model, box: Box) -> Graph:
    """Trace the model on the box, or at its centre if need be, to learn its shapes."""
    try:
        return model.graph(box.lower.shape, box)
    except UndecidedError:
        return model.graph_at(box.centre)


class _Candidate(NamedTuple):
    """What a file's variables could stand for. It has no graph if starreach cannot verify it."""

    model: Model
    shape: Shape
    graph: Graph | UnsupportedError


def _candidates(
    model: Model, case: UnsafeCase, declared: Declared, dtype: type[np.floating]
) -> Iterator[_Candidate]:
    """Yield the candidates of the file's sizes, with the first output and then with all."""
    inputs, outputs, named = case.variables
    shapes = list(dict.fromkeys(_shapes(model, len(inputs))))
    if len(named) > 1:
        alike = [shape for shape in shapes if _squeezed(shape) == _squeezed(named)]
        shapes = alike if alike and len(named) != len(declared) else [named]
    problem: InputError | None = InputError(
        f"the property has {len(inputs)} inputs, but the model takes the shape {show(declared)}"
    )
    for choice in dict.fromkeys([model, model.with_all_outputs()]):
        if choice.picks_class:  # its graph has the scores in place of the file's output
            problem = problem and UnsupportedError(
                "an output of the model is a class, from an ArgMax, so a property has no scores "
                "to be about; export them"
            )
            break
        for shape in shapes:
            try:
                graph: Graph | UnsupportedError = _some_graph(choice, case.box(shape, dtype))
            except UnsupportedError as error:
                graph = error
            except InputError as error:
                problem = problem and error
                continue
            if isinstance(graph, UnsupportedError) or (size := graph.output.size) == len(outputs):
                problem = None
                yield _Candidate(choice, shape, graph)
            elif problem:
                problem = InputError(f"the property has {len(outputs)} outputs, the model {size}")
        if problem is None and len(shapes) == 1:
            return
    if problem:
        raise problem


def _choose(readings: list[_Candidate], declared: Declared) -> _Candidate:
    """Choose a whole batch before one sample, and a sequence before a batch of single steps."""
    readings = [r for r in readings if fits(r.shape, declared)] or readings
    free = [k for k, n in enumerate(declared) if not isinstance(n, int)]
    sequences = {
        r.shape: r
        for r in reversed(readings)
        if isinstance(r.graph, Graph) and len(readings) > 1
        if any(r.shape[k] > 1 and couples(r.graph, k) for k in free)
    }
    if len(sequences) > 1:
        raise InputError(
            f"the inputs could have the shapes {' or '.join(map(show, sequences))}; give their "
            "names an index for each axis, as in X_0_1_2"
        )
    for _, shape, graph in readings:
        # A shape that cannot be verified may still be the one that is meant.
        is_other = shape != readings[0].shape or graph is readings[0].graph
        if isinstance(graph, UnsupportedError) and is_other and not sequences:
            raise graph
    return next(iter(sequences.values()), readings[0])


class ModelBinding:
    """Finds the input shape and the outputs that a file's variables stand for, from one case."""

    def __init__(self, model: Model, case: UnsafeCase, dtype: type[np.floating]) -> None:
        self.dtype, self._extended = dtype, dict[object, Model]()
        declared = getattr(model, "declared", None) or model.input_shape or ()
        self.model, self.shape, _ = _choose(
            list(_candidates(model, case.within(1), declared, dtype)), declared
        )

    def for_case(self, case: UnsafeCase) -> tuple[Model, Box]:
        """Return the model that the engines see for a case, and the box of its inputs."""
        model, box = self.model, case.box(self.shape, self.dtype)
        if case.eliminated or case.constrained:
            key = case.elimination_key, *case.constrained
            model = self._extended.setdefault(key, _ExtendedModel(model, case))
        return model, box
