"""`Model`, the base class of every layer and imported file, and `Sequential`, which chains them.

A model has two faces. `build` writes its mathematics on symbolic tensors, which gives the graph
that proofs are about. `run` executes it as it is deployed, which is what counterexamples and the
runtime cross-check use. Each new graph is compared with `run` before it is kept.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from textwrap import indent
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.options import check_names, lists_options
from starreach.base.reading import real_array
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

#: A graph is evaluated at several points together while it has this many values in all.
BATCH_VALUES = 2**17


class RunResult(NamedTuple):
    """What the deployed model gives for one input, in its own precision."""

    #: The output, with any trailing softmax or sigmoid.
    output: Array
    #: The values before that activation, or the output if there is none.
    logits: Array
    #: The next value of each state that was passed in.
    states: Mapping[str, Array] = MappingProxyType({})
    #: Whether the runtime lacks the float64 kernels of this model, and ran it in float32.
    narrowed: bool = False

    @classmethod
    def stacked(cls, runs: Sequence[RunResult]) -> RunResult:
        """Join several runs along a new first axis. The states are dropped."""
        return cls(
            np.stack([run.output for run in runs]),
            np.stack([run.logits for run in runs]),
            narrowed=any(run.narrowed for run in runs),
        )


class Model(ABC):
    """A function of one array. A subclass writes `build`, and inherits the rest.

    Weights may be edited or assigned between calls, wherever `build` finds them. A subclass that
    stands for a deployed file also sets `has_runtime`, and overrides `run` to call its runtime.

    Example:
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
    #: Whether `run` calls an outside runtime, against which each new graph is then checked.
    has_runtime = False

    @abstractmethod
    def build(self, x: Tensor) -> Tensor:
        """Write the model's mathematics on a symbolic input, and return its output."""

    @property
    def layers(self) -> Sequence[Model]:
        """The models that compute this one when they are applied in turn.

        A loaded model is cut wherever one tensor carries everything. A single layer gives itself.

        Example:
            >>> import starreach as sr
            >>> model = sr.load_model(sr.case_studies.model_path("vowels_lstm"))
            >>> model.layers
            (LSTM(12 → 100), Dense(100 → 9))
        """
        layers: Sequence[Model] = (
            vars(self)["layers"] if "layers" in vars(self) else self.as_layers()
        )
        return layers

    @layers.setter
    def layers(self, value: Sequence[Model]) -> None:
        if is_ours(self):
            raise AttributeError("the layers cannot be replaced; make a Sequential of new ones")
        vars(self)["layers"] = value  # A user's subclass may keep its parts under this name.

    def as_layers(self) -> tuple[Model, ...]:
        """Cut the model into its `layers`."""
        return (self,)

    def __getitem__(self, index: int | slice) -> Model:
        """Return one of the layers, or a `Sequential` of a slice of them."""
        layers = self.as_layers()
        if not isinstance(index, slice):
            return layers[index]
        if not (chosen := layers[index]):
            raise InputError(f"the slice holds none of the model's {len(layers)} layers")
        return Sequential(*chosen)

    # With this, and with no __len__, neither Python nor numpy takes a model for a sequence.
    __iter__ = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._summary())})"

    def _summary(self) -> list[str]:
        """List what `repr` shows in brackets. By default that is the models inside this one."""
        return [repr(part) for part in public(self).values() if isinstance(part, Model)]

    def _changed_options(self, **defaults: object) -> list[str]:
        """Spell out those of these attributes that are not at their defaults."""
        values = {name: getattr(self, name) for name in defaults}
        return [f"{name}={value!r}" for name, value in values.items() if value != defaults[name]]

    def graph(self, shape: Sequence[int], box: Box | None = None) -> Graph:
        """Unroll the model at an input shape.

        Args:
            shape: The shape of the input.
            box: The inputs that the graph is for. A model that compares input-dependent values,
                as a mask does, needs it, and its graph is then valid for that box only.

        Raises:
            UnsupportedError: An operation has no bound, or the graph differs from the runtime.
        """
        if box is not None and box.lower.shape != tuple(shape):
            raise InputError(f"the box has shape {list(box.lower.shape)}, not {list(shape)}")
        return self._trace(tuple(map(int, shape)), box, concrete=False)

    def graph_at(self, x: Array) -> Graph:
        """Return a graph that computes the model at the point x."""
        return self._trace(x.shape, Box(x, x), concrete=True)

    def _trace(self, shape: Shape, box: Box | None, *, concrete: bool) -> Graph:
        _check_not_empty(shape)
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

        def compared_in_full(x: Array) -> bool:
            run = self.run(x)
            return check_agreement(graph, x, run.output, run.logits)

        if valid is None:
            x = probe(graph.input_shape).astype(self.dtype)
            if not compared_in_full(x):
                # A model that takes logarithms or roots of its input may have no answer there.
                compared_in_full(np.abs(x))
        elif valid.contains(x := valid.centre.astype(self.dtype)):
            compared_in_full(x)
        else:
            self.graph_at(x)

    def run(self, x: Array, states: Mapping[str, Array] | None = None) -> RunResult:
        """Execute the model as it is deployed. Every other way to run a model calls this one.

        A model with no runtime of its own is deployed as its graph, in float64.

        Args:
            x: One input, in the model's own shape.
            states: For a step of a stream, the values that replace `initial_states`.
        """
        point = real_array(x, "the input")
        graph = self.graph_at(point)
        y = graph.evaluate(point)
        return RunResult(y, graph.evaluate(point, logits=True) if graph.head else y)

    def run_batch(self, points: Sequence[Array] | Array) -> RunResult:
        """Run inputs of one shape, and stack their results on a new first axis.

        Each result is that of its point alone, up to rounding. A runtime may override this to run
        them together only where a batch is known to compute the same.
        """
        if self.has_runtime or not is_ours(self):
            return RunResult.stacked([self.run(x) for x in points])
        batch = real_array(points, "the input")
        graph = self.graph_at(batch[0])
        if (batch[0].shape,) not in self._traces.of(self).graphs:  # It depends on the point.
            return RunResult.stacked([self.run(x) for x in batch])
        both = replace(graph, output=np.stack([graph.output, graph.logits]))
        step = max(BATCH_VALUES // graph.starts[-1], 1)
        ys = np.concatenate(
            [both.evaluate(batch[k : k + step]) for k in range(0, len(batch), step)]
        )
        return RunResult(ys[:, 0], ys[:, 1])

    def replay(self, x: Array, logits: bool = True) -> Array:
        """Return the deployed answer at x, in the model's own precision.

        Args:
            x: One input, in the model's own shape.
            logits: Whether to stop before a trailing softmax or sigmoid.
        """
        run = self.run(x)
        if run.narrowed:  # Only the graph can then be evaluated in the model's float64.
            return self.evaluate(x, logits=logits)
        return run.logits if logits else run.output

    def evaluate(self, x: ArrayLike, *, logits: bool = False) -> Floats:
        """Compute in float64 the function that proofs are about, without the model's runtime."""
        point = real_array(x, "the input")
        return self.graph_at(point).evaluate(point, logits=logits)

    def __call__(self, x: ArrayLike) -> Floats:
        """Return the deployed output, with any trailing softmax or sigmoid, as a float64 array."""
        if not self.has_runtime:
            return self.evaluate(x)
        point = real_array(x, "the input")
        _check_not_empty(point.shape)
        return np.asarray(self.replay(point, logits=False), np.float64)

    @property
    def carries_state(self) -> bool:
        """Whether the model hands states back to be carried, as one step of a stream does."""
        return False

    @property
    def picks_class(self) -> bool:
        """Whether the deployed output is the position of the highest of these outputs."""
        return False

    def initial_states(self, shape: Shape) -> dict[str, Array]:
        """Return the first value of each state that a stream carries, for inputs of this shape."""
        parts = () if is_ours(self) else vars(self).values()
        if any(isinstance(part, Model) and part.carries_state for part in parts):
            raise UnsupportedError(
                f"{type(self).__name__} holds a model with states, which its `build` would start "
                "afresh in each window; put that model in a Sequential with the rest"
            )
        return {}

    def step(self, x: Tensor, states: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        """Like `build`, but start from these states, and also return their next values."""
        return self.build(x), {}

    def unbatched(self) -> Model:
        """Return the model with no axis taken for a fixed batch that one sample fills."""
        return self

    def for_layout(self) -> Model:
        """Return the model whose graph shows which axis of the input is which."""
        return self

    def with_all_outputs(self) -> Model:
        """Return the model whose output is all those of its file, flattened and joined."""
        return self

    @property
    def sample_inputs(self) -> tuple[str, ...]:
        """The names of the arrays, such as a mask, that the model takes with each sample."""
        return ()

    def for_data(self, names: Collection[str] | None) -> Model:
        """Return the model that reads its other inputs from the data's further arrays.

        Args:
            names: The names of those arrays. None stands for data that has every array which the
                model could take.

        Raises:
            InputError: An input has no value, and the data has no array for it.
        """
        return self

    def given(self, arrays: Mapping[str, Array] | None) -> Model:
        """Return the model fed with one sample's `sample_inputs`. None serves to find shapes."""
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
        """List the input layouts that the graph allows, such as "btf", the likeliest first."""
        return [layout.axes for layout in model_layouts(self)]

    def submodels(self) -> Iterator[Model]:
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
            `parts` names the class of each of `submodels()`, and so shows whether the front end is
            inside the stream. Weights that are in no file are covered by `digest` alone.
        """
        record: dict[str, Any] = {"files": [], "front_end": None, "stream": None, "parts": []}
        for part in self.submodels():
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
        """Hash the model's class name and public attributes with SHA-256.

        Stored results folders are keyed by this value, so it must not change between releases.
        """
        total = hashlib.sha256()
        for part in _content([type(self).__name__, self.__getstate__()]):
            total.update(len(part).to_bytes(8, "little") + part)
        return total.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return public(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle a user's private attributes, which may hold weights. Ours are only caches."""
        reduced = super().__reduce_ex__(protocol)
        if is_ours(self) or len(reduced) < 3 or not isinstance(reduced[2], dict | None):
            return reduced
        private = {
            name: value
            for name, value in vars(self).items()
            if name.startswith("_")
            and not isinstance(getattr(type(self), name, None), cached_property)
            and _is_picklable(value)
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

    Example:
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

    def as_layers(self) -> tuple[Model, ...]:
        return self.models

    def __repr__(self) -> str:
        return listing(self)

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

    def run(self, x: Array, states: Mapping[str, Array] | None = None) -> RunResult:
        if not self.has_runtime:
            return super().run(x)
        carried: dict[str, Array] = {}
        narrowed = False
        for position, model in enumerate(self.models, 1):
            last = model.run(x, _own(states or {}, position))
            x, narrowed = last.output, narrowed or last.narrowed
            carried |= _numbered(last.states, position)
        return RunResult(x, last.logits, carried, narrowed)

    def run_batch(self, points: Sequence[Array] | Array) -> RunResult:
        if not self.has_runtime:
            return super().run_batch(points)
        narrowed = False
        for model in self.models:
            last = model.run_batch(points)
            points, narrowed = last.output, narrowed or last.narrowed
        return last._replace(narrowed=narrowed)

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


def listing(model: Model, heading: str = "") -> str:
    """Show a model with each of its layers on a line, after the index that chooses it."""
    lines = [heading] * bool(heading) + [f"{k}: {x!r}" for k, x in enumerate(model.as_layers())]
    return "\n".join([f"{type(model).__name__}(", *(indent(line, "  ") for line in lines), ")"])


def _numbered(states: Mapping[str, Any], position: int) -> dict[str, Any]:
    """Rename a layer's states, so that no other layer's have the same names."""
    return {f"{position}/{name}": value for name, value in states.items()}


def _own(states: Mapping[str, Any], position: int) -> dict[str, Any]:
    prefix = f"{position}/"
    return {k.removeprefix(prefix): value for k, value in states.items() if k.startswith(prefix)}


def _check_not_empty(shape: Shape) -> None:
    if 0 in shape:
        raise InputError(f"the input is empty: its shape is {list(shape)}")


def _is_picklable(value: object) -> bool:
    """Tell whether a value can be sent to a worker, which a session or a lock cannot."""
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
