"""Values and gradients of a program at a batch of points, in float64. Nothing here is a proof."""

import numpy as np

from starreach.base.arrays import Floats
from starreach.graph.ops import Program
from starreach.graph.packing import pack
from starreach.graph.sweeps import backward, forward


class Evaluator:
    """Runs a program on `batch` flat inputs, which are the columns of a matrix."""

    def __init__(self, program: Program, batch: int) -> None:
        packed = pack(program)
        assert not packed.gradient_size, "band energies are for bounds: lower with bands=False"
        self._packed, self._inputs = packed, int(np.prod(program.input_shape))
        self._rows = np.arange(len(packed.slots))
        self._values = np.empty((len(packed.slots), batch))
        self._slopes = np.empty((packed.curve_count, 2, batch))

    def outputs(self, x: Floats) -> Floats:
        forward(self._packed, np.ascontiguousarray(x), self._values, self._slopes, self._rows)
        return self._values[self._packed.outputs]

    def gradients(self, weights: Floats) -> Floats:
        """The gradient of weights[:, k] @ outputs[:, k] for each k, at the last points run."""
        adjoints, out = self._values, np.zeros((self._inputs, weights.shape[1]))
        adjoints[:] = 0.0
        np.add.at(adjoints, self._packed.outputs, weights)
        backward(self._packed, self._slopes, adjoints, self._rows, out)
        return out
