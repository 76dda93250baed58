"""The base class of every layer and imported model, and their composition."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.options import check_names, lists_options
from starreach.engines.settings import Settings
from starreach.ir.nodes import Graph
from starreach.ir.tensor import Tensor
from starreach.model.agreement import check_agreement, probe
from starreach.model.layout import model_layouts
from starreach.model.shapes import Declared, Shape
from starreach.model.trace_cache import Traces, is_ours, public
from starreach.model.tracer import Tracer
from starreach.sets.box import Box

if TYPE_CHECKING:
    from starreach.sets.algebra import StarSet
    from starreach.sets.star import Star, StarUnion


class Model(ABC):
    """A function of one array. A subclass writes `build`, and inherits the rest.

    Weights may be edited or assigned between calls, wherever `build` finds them.

    >>> class Double(Model):
    ...     def build(self, x):
    ...         return 2 * x
    >>> Double()([1.0, 3.0])
    array([2., 6.])
    """

    #: The declared shape, with None or a name for a free axis; None if the rank is free too.
    input_shape: Declared | None = None
    dtype: type[np.floating] = np.float64
    sample_rate: int | None = None
    class_names: Sequence[str] | None = None
    #: Whether `replay` runs an outside runtime, against which each new graph is then checked.
    has_runtime = False

    @abstractmethod
    def build(self, x: Tensor) -> Tensor:
        """Write the model's maths on a symbolic input."""

    def graph(self, shape: Sequence[int], box: Box | None = None) -> Graph:
        """The model unrolled at this input shape.

        A model that masks steps needs `box`, and its graph is valid for that box only.
        """
        if box is not None and box.lower.shape != tuple(shape):
            raise InputError(f"the box has shape {list(box.lower.shape)}, not {list(shape)}")
        return self._trace(tuple(map(int, shape)), box, concrete=False)

    def graph_at(self, x: Array) -> Graph:
        """The graph that computes the model at the point x."""
        return self._trace(x.shape, Box(x, x), concrete=True)

    def _trace(self, shape: Shape, box: Box | None, *, concrete: bool) -> Graph:
        if 0 in shape:
            raise InputError(f"the input is empty: its shape is {list(shape)}")
        graphs = self._traces.of(self).graphs
        if (known := graphs.get((shape,))) is not None:
            return known
        tracer = Tracer(shape, box, concrete=concrete)
        try:
            graph = tracer.finish(self.build(tracer.input))
        except UnsupportedError:
            if not tracer.skipped:
                raise
            # Some comparisons, such as a loop's condition, cannot stay open.
            tracer = Tracer(shape, box, thorough=True)
            graph = tracer.finish(self.build(tracer.input))
        # Boxes that decide every comparison alike share a graph, and no others do.
        key = (shape, *tracer.decisions)
        if (known := graphs.get(key)) is not None:
            return known
        if self.has_runtime:
            self._check(graph, box if tracer.decisions else None)
        graphs[key] = graph
        return graph

    @cached_property
    def _traces(self) -> Traces:
        return Traces()

    def _check(self, graph: Graph, valid: Box | None) -> None:
        """Compare a new graph with the outside runtime, at a point where the graph is valid."""
        if valid is None:
            x = probe(graph.input_shape).astype(self.dtype)
            if not check_agreement(graph, x, self.run_both):
                # A model that takes logarithms or roots of its input may have no answer there.
                check_agreement(graph, np.abs(x), self.run_both)
        elif valid.contains(x := valid.centre.astype(self.dtype)):
            check_agreement(graph, x, self.run_both)
        else:
            self.graph_at(x)

    def __call__(self, x: ArrayLike) -> Floats:
        """The output in float64, with any trailing softmax or sigmoid."""
        point = real_array(x, "the input")
        return self.graph_at(point).evaluate(point)

    def replay(self, x: Array, logits: bool = True) -> Array:
        """The deployed model's answer in its own precision, before a trailing softmax or sigmoid
        unless `logits` is false."""
        point = real_array(x, "the input")
        return self.graph_at(point).evaluate(point, logits=logits)

    def run_outside(self, x: Array, logits: bool) -> Array:
        """The outside runtime's answer, for a model that has one."""
        return self.replay(x, logits)

    def run_both(self, x: Array) -> tuple[Array, Array]:
        """`run_outside` for the output and for the logits, in one run where that can be."""
        return self.run_outside(x, False), self.run_outside(x, True)

    @property
    def carries_state(self) -> bool:
        """Whether it hands states back to be carried, as one step of a stream does."""
        return False

    @property
    def picks_class(self) -> bool:
        """Whether the deployed output is the position of the highest of these outputs."""
        return False

    def initial_states(self, shape: Shape) -> dict[str, Array]:
        """The first values of what a streaming model carries between inputs of this shape."""
        parts = () if is_ours(self) else vars(self).values()
        if any(isinstance(part, Model) and part.carries_state for part in parts):
            raise UnsupportedError(
                f"{type(self).__name__} holds a model with states, which its `build` would start "
                "afresh in each window; put that model in a Sequential with the rest"
            )
        return {}

    def step(self, x: Tensor, states: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        """`build` from these states, as tensors or arrays: the output and the new states."""
        return self.build(x), {}

    def run_step(
        self, x: Array, states: Mapping[str, Array]
    ) -> tuple[Array, Array, dict[str, Array]]:
        """`run_both` from these states: the output, the logits and the new states."""
        return *self.run_both(x), {}

    def unbatched(self) -> Model:
        """The model with no axis taken for a fixed batch that one sample fills."""
        return self

    def with_all_outputs(self) -> Model:
        """The model whose output is all those of its file, flattened and joined in order."""
        return self

    @property
    def sample_inputs(self) -> tuple[str, ...]:
        """The names of the arrays, such as a mask, that the model takes with each sample."""
        return ()

    def for_data(self, names: Collection[str] | None) -> Model:
        """The model for data whose further arrays have these names, which must be enough.

        None stands for data that has every array which the model could take.
        """
        return self

    def given(self, arrays: Mapping[str, Array] | None) -> Model:
        """The model for one sample's `sample_inputs`. With None it is good only for shapes."""
        return self

    @lists_options(Settings)
    def reach(self, star: StarSet, method: str = "auto", **options: Any) -> Star | StarUnion:
        """Return a set that contains the output for every input in a star or a union.

        The arguments are those of `starreach.reach`.
        """
        from starreach.engines.reach import reach
        from starreach.sets.algebra import StarSet

        if not isinstance(star, StarSet):
            raise InputError("the input set must be a Star, as in Star.from_bounds(lower, upper)")
        check_names(options, Settings)
        settings = Settings(method=method, **options)
        if star.is_empty():
            raise InputError("the input set is empty")
        try:
            graph = self.graph(star.shape, Box(*star.quick_bounds()))
        except UnsupportedError:  # Narrower bounds may decide a comparison that those leave open.
            graph = self.graph(star.shape, Box(*star.bounds()))
        return reach(graph, star, settings)

    def layouts(self) -> list[str]:
        """The layouts of the input that the graph allows, such as "btf", the likeliest first."""
        return [layout.axes for layout in model_layouts(self)]

    def parts(self) -> Iterator[Model]:
        """Yield this model and every model inside it, each before those that it holds."""
        waiting: list[object] = [self]
        seen = set()
        while waiting:
            value = waiting.pop()
            if isinstance(value, Model) and id(value) not in seen:
                seen.add(id(value))
                yield value
                waiting += reversed((public(value) if is_ours(value) else vars(value)).values())
            elif isinstance(value, list | tuple | dict):
                waiting += reversed(value.values() if isinstance(value, dict) else value)

    def provenance(self) -> dict[str, Any]:
        """Describe what is deployed, as a record that JSON can hold. It has no path.

        Returns:
            A dictionary. `files` has an entry for each model file, with its SHA-256, runtime,
            inputs, outputs and states. `front_end` and `stream` hold their settings, or None.
            `parts` names the class of each of `parts()`, and so shows whether the front end is
            inside the stream. Weights that are in no file are covered by `digest` alone.
        """
        record: dict[str, Any] = {"files": [], "front_end": None, "stream": None, "parts": []}
        for part in self.parts():
            record["parts"].append(type(part).__name__)
            part._add_provenance(record)
        return record

    def _add_provenance(self, record: dict[str, Any]) -> None:  # noqa: B027
        """Add this model's own entries to the record, without those of the models inside it."""

    @property
    def unstated_states(self) -> tuple[str, ...]:
        """The states that start at zero because neither the user nor the data gave a value."""
        files = self.provenance()["files"]
        return tuple(n for f in files for n, state in f["states"].items() if state["first"] is None)

    def digest(self) -> str:
        """The SHA-256 of the model's class name and public attributes."""
        total = hashlib.sha256()
        for part in _content([type(self).__name__, self.__getstate__()]):
            total.update(len(part).to_bytes(8, "little") + part)
        return total.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return public(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Our own private attributes are caches, but a user's may hold weights."""
        reduced = super().__reduce_ex__(protocol)
        if is_ours(self) or len(reduced) < 3 or not isinstance(reduced[2], dict | None):
            return reduced
        private = {
            name: value
            for name, value in vars(self).items()
            if name.startswith("_")
            and not isinstance(getattr(type(self), name, None), cached_property)
            and _can_travel(value)
        }
        state: Any = reduced[2] or {}
        return *reduced[:2], private | state, *reduced[3:]

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            is_weight = is_ours(self) and isinstance(vars(self).get(name), np.ndarray)
            if is_weight and not isinstance(value, np.ndarray | None):
                value = real_array(value, name)
            super().__setattr__(name, value)


class Sequential(Model):
    """Models applied one after another.

    >>> from starreach.layers.dense import Dense
    >>> Sequential(Dense([[1.0, 1.0]]), Dense([[2.0]], [1.0]))([1.0, 2.0])
    array([7.])
    """

    def __init__(self, *models: Model) -> None:
        if not models or not all(isinstance(model, Model) for model in models):
            raise InputError("Sequential takes one or more layers or models, as separate arguments")
        if any(model.picks_class for model in models[:-1]):
            raise UnsupportedError("a model that ends in ArgMax must be the last of a Sequential")
        self.models = models
        self.input_shape, self.dtype = models[0].input_shape, models[0].dtype
        self.sample_rate, self.class_names = models[0].sample_rate, models[-1].class_names
        self.has_runtime = any(model.has_runtime for model in models)

    def build(self, x: Tensor) -> Tensor:
        return self.step(x, {})[0]

    @property
    def carries_state(self) -> bool:
        return any(model.carries_state for model in self.models)

    @property
    def picks_class(self) -> bool:
        return self.models[-1].picks_class

    def initial_states(self, shape: Shape) -> dict[str, Array]:
        states: dict[str, Array] = {}
        for position, model in enumerate(self.models, 1):
            states |= _numbered(model.initial_states(shape), position)
            if position < len(self.models):
                shape = model.graph_at(probe(shape)).output.shape
        return states

    def step(self, x: Tensor, states: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        carried: dict[str, Tensor] = {}
        for position, model in enumerate(self.models, 1):
            x.builder.source = f"layer {position} ({type(model).__name__})"
            # Only the last model's softmax or sigmoid is a trailing one.
            x, own = Tensor(x.builder, x.slots), _own(states, position)
            x, new = model.step(x, own) if own else (model.build(x), {})
            carried |= _numbered(new, position)
        return x, carried

    def run_step(
        self, x: Array, states: Mapping[str, Array]
    ) -> tuple[Array, Array, dict[str, Array]]:
        carried: dict[str, Array] = {}
        for position, model in enumerate(self.models, 1):
            own = _own(states, position)
            x, logits, new = model.run_step(x, own) if own else (*model.run_both(x), {})
            carried |= _numbered(new, position)
        return x, logits, carried

    def replay(self, x: Array, logits: bool = True) -> Array:
        if not self.has_runtime:
            return super().replay(x, logits)
        for model in self.models[:-1]:
            x = model.replay(x, False)
        return self.models[-1].replay(x, logits)

    def run_both(self, x: Array) -> tuple[Array, Array]:
        if not self.has_runtime:
            return super().run_both(x)
        for model in self.models[:-1]:
            x = model.run_outside(x, False)
        return self.models[-1].run_both(x)

    @property
    def sample_inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for model in self.models for name in model.sample_inputs))

    def for_data(self, names: Collection[str] | None) -> Model:
        return self._of([model.for_data(names) for model in self.models])

    def given(self, arrays: Mapping[str, Array] | None) -> Model:
        return self._of([model.given(arrays) for model in self.models])

    def _of(self, models: list[Model]) -> Model:
        if all(new is old for new, old in zip(models, self.models, strict=True)):
            return self
        other = copy(self)
        other.models = tuple(models)
        return other


def _numbered(states: Mapping[str, Any], position: int) -> dict[str, Any]:
    """A layer's states, under names that no other layer's have."""
    return {f"{position}/{name}": value for name, value in states.items()}


def _own(states: Mapping[str, Any], position: int) -> dict[str, Any]:
    prefix = f"{position}/"
    return {k.removeprefix(prefix): value for k, value in states.items() if k.startswith(prefix)}


def real_array(values: ArrayLike, name: str, ndim: int | None = None) -> Floats:
    """A finite float64 copy of what a user passed as `name`."""
    try:
        array = np.asarray(values).astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of real numbers") from error
    if ndim is not None and array.ndim != ndim:
        raise InputError(f"{name} must have {ndim} axes, but its shape is {list(array.shape)}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds a NaN or an infinite value")
    return array


def _can_travel(value: object) -> bool:
    """Whether it can be sent to a worker, which a cached session or lock cannot."""
    from joblib.externals.loky.backend.reduction import dumps

    try:
        dumps(value)
    except Exception:  # An object's own pickling may raise anything.
        return False
    return True


def _content(value: object) -> Iterator[bytes]:
    if isinstance(value, Model):
        yield value.digest().encode()
    elif isinstance(value, np.ndarray):
        yield from (f"{value.dtype}{value.shape}".encode(), value.tobytes())
    elif isinstance(value, dict | list | tuple):
        yield f"[{len(value)}]".encode()
        for item in sorted(value.items()) if isinstance(value, dict) else value:
            yield from _content(item)
    else:
        yield value if isinstance(value, bytes) else repr(value).encode()
