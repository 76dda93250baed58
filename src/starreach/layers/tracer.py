"""A graph builder that knows which inputs the graph is for."""

from collections.abc import Iterator, Sequence

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import UnsupportedError
from starreach.graph.lowering import lower
from starreach.graph.tensor import Builder, Tensor
from starreach.layers.agreement import probe
from starreach.specs.box import Box


class UndecidedError(UnsupportedError):
    """No one graph computes the model on the whole set. Each point still has a graph of its own."""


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

    def is_input(self, x: Tensor) -> bool:
        return bool((x.slots < self.input.slots.size).all())

    def bounds(self, x: Tensor) -> Iterator[tuple[Floats, Floats]]:
        """Bounds on x, each costlier and tighter than the last: intervals, and then the star."""
        if self.box is None:
            yield np.full(x.shape, -np.inf), np.full(x.shape, np.inf)
        elif self.is_input(x):
            yield self.box.lower.ravel()[x.slots], self.box.upper.ravel()[x.slots]
        elif self.concrete:
            value = np.asarray(self.finish(x).evaluate(self.box.lower))
            yield value, value
        else:
            from starreach.engines.forward import star_ranges

            # A comparison must come out the same way over the reals and in the deployed model.
            program = lower(self.finish(x), logits=False)
            for variables in (False, True):
                ranges = star_ranges(program, self.box, "float32", variables=variables)
                yield ranges.lower[program.outputs], ranges.upper[program.outputs]

    def seems_defined(self, x: Tensor) -> bool:
        """Whether x is finite at a few inputs. This is no proof, and no proof rests on it."""
        if self.box is None:
            points = [scale * probe(self.input.shape) for scale in (-1, 0, 1)]
        else:
            points = [self.box.lower, self.box.centre, self.box.upper]
        return bool(np.isfinite(self.finish(x).evaluate(np.array(points))).all())
