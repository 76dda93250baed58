"""A graph builder that knows which inputs the graph is for."""

from collections.abc import Sequence

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import UnsupportedError
from starreach.graph.tensor import Builder, Tensor
from starreach.specs.box import Box


class Tracer(Builder):
    """Lets a model compare input-dependent values, as masking does, by bounding them over `box`.

    `decisions` records each outcome: the graph is valid only where all of them hold. With
    `concrete`, the box is one point and values are computed, not bounded.
    """

    def __init__(self, shape: Sequence[int], box: Box | None, *, concrete: bool = False) -> None:
        super().__init__(shape)
        self.box = box
        self.concrete = concrete
        self.decisions: list[bytes] = []

    def bounds(self, x: Tensor) -> tuple[Floats, Floats]:
        if self.box is None:
            raise UnsupportedError(
                f"{self.source}: compares values that depend on the input, so the graph needs a "
                "box of inputs"
            )
        if (x.slots < self.input.slots.size).all():
            return self.box.lower.ravel()[x.slots], self.box.upper.ravel()[x.slots]
        graph = self.finish(x)
        if self.concrete:
            value = np.asarray(graph.evaluate(self.box.lower))
            return value, value
        from starreach.engines.forward import star_ranges
        from starreach.graph.lowering import lower

        # A comparison must come out the same way over the reals and in the deployed model.
        program = lower(graph, logits=False)
        ranges = star_ranges(program, self.box, "float32", variables=False)
        return ranges.lower[program.outputs], ranges.upper[program.outputs]
