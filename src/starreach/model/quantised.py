"""A model with a statically quantised file, cut in two at that file's quantiser.

All before the cut is the front end, which has a graph and can be bounded. All after it is a
function of the integer codes alone, and is only run. `studies.enumeration` joins the two.
"""

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import UnsupportedError
from starreach.ir.tensor import Tensor
from starreach.model.base import Model, Sequential
from starreach.model.runtimes import Quantiser, RuntimeModel, has_graph, under
from starreach.model.stream import Stream
from starreach.model.wrappers import Arranged


class QuantisedInput(Model):
    """The values that a model's quantised file gets, as [runs of the file, *its input shape].

    There is one run, or in a stream one for each window.

    Args:
        model: A quantised file, alone or inside any of `Sequential`, `Arranged` and one `Stream`.

    Attributes:
        has_front_end: Whether those values are computed, and not just those of the model's input.
        limit: The magnitude up to which the quantiser is sure to saturate, and not to wrap around.

    Raises:
        UnsupportedError: The model's output is not known to depend on integer codes alone.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.has_front_end = model, False
        #: The parts from the whole model in to the file, each with the layers before and after it.
        self._path: list[tuple[Model, tuple[Model, ...], tuple[Model, ...]]] = []
        self._streams = 0
        while not isinstance(model, RuntimeModel):
            if type(model) is Sequential:
                k = next((k for k, part in enumerate(model.models) if not has_graph(part)), 0)
                before, (inner, *after) = model.models[:k], model.models[k:]
            elif type(model) is Arranged or (type(model) is Stream and not self._streams):
                before, inner, after = (), model.model, []
            else:
                raise UnsupportedError(f"the file is inside a {type(model).__name__}")
            if self._streams and any(part.carries_state for part in (*before, *after)):
                raise UnsupportedError("another part of the stream's step has states too")
            self._path.append((model, before, tuple(after)))
            self._streams += type(model) is Stream
            self.has_front_end |= bool(before)
            model = inner
        if not model.no_bound or model.quantiser is None:
            raise UnsupportedError("its input is not statically quantised")
        self._file: RuntimeModel = model
        self.quantiser: Quantiser = model.quantiser
        self.limit = 2.0**30 * self.quantiser.scale if model.quantiser_wraps else np.inf

    def build(self, x: Tensor) -> Tensor:
        runs = [x]
        for part, before, _ in self._path:
            for layer in before:
                runs = [layer.build(each) for each in runs]
            if isinstance(part, Arranged):
                runs = [each.move(part.arranged) for each in runs]
            elif isinstance(part, Stream):
                windows = part.windows(runs[0])
                runs = [windows[k] for k in range(windows.shape[0])]
        values = Tensor(x.builder, np.stack([each.slots for each in runs]))
        # Equal inputs are taken to get equal codes, and values that are computed never are.
        return values if self._file.quantises_in_order else values * 1.0

    def outputs(self, codes: Array, kernels: str | None) -> Floats:
        """Run the rest of the model under one kernel set. Each stream starts from its first states.

        Args:
            codes: [vectors, runs of the file, *its input shape].
            kernels: The kernel set.

        Returns:
            The whole model's flat output for each vector.
        """
        with under(kernels):
            ys = self._file_outputs(codes)
            for part, _, after in reversed(self._path):
                for layer in after:
                    ys = layer.run_batch(ys).output
                if isinstance(part, Stream):
                    ys = ys.reshape(*codes.shape[:2], *np.atleast_1d(ys[0].squeeze()).shape)
        return np.asarray(ys, np.float64).reshape(len(codes), -1)

    def _file_outputs(self, codes: Array) -> Array:
        """Return the file's output for each run of each vector, on one first axis."""
        count, runs = codes.shape[:2]
        if runs == 1:
            return self._file.run_codes(codes[:, 0])
        if self._file.carries_state:
            return np.concatenate([self._file.run_codes(each, carry=True) for each in codes])
        # Neighbouring vectors differ in few windows, so only those are run again.
        is_new = np.ones((count, runs), np.bool_)
        is_new[1:] = (codes[1:] != codes[:-1]).reshape(count - 1, runs, codes[0, 0].size).any(2)
        latest = np.maximum.accumulate(is_new * (np.cumsum(is_new).reshape(count, runs) - 1))
        return np.asarray(self._file.run_codes(codes[is_new])[latest.ravel()])


def quantised_input(model: Model) -> QuantisedInput:
    """Return a model's `QuantisedInput`, which keeps its graphs for as long as the model does."""
    facts = model._traces.of(model).facts
    if QuantisedInput not in facts:
        facts[QuantisedInput] = QuantisedInput(model)
    found: QuantisedInput = facts[QuantisedInput]
    return found


def is_enumerable(model: Model) -> bool:
    """Tell whether a model's output depends on its input through one file's codes alone."""
    try:
        quantised_input(model)
    except UnsupportedError:
        return False
    return True
