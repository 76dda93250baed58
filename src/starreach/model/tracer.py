"""A graph builder that knows which inputs the graph is for."""

from collections.abc import Iterator, Sequence

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import UnsupportedError
from starreach.ir.lowering import lower
from starreach.ir.tensor import Builder, Tensor
from starreach.model.agreement import probe
from starreach.sets.box import Box

#: The nodes that all of a trace's bounds may run: this many, and the graph this many times over.
FREE_NODES, BOUNDS_PER_NODE = 2000, 8


class UndecidedError(UnsupportedError):
    """No one graph computes the model on the whole set. Each point still has a graph of its own."""


class Tracer(Builder):
    """Lets a model compare input-dependent values, as masking does, by bounding them over `box`.

    `decisions` records each outcome: the graph is valid only where all of them hold. With
    `concrete`, the box is one point and values are computed, not bounded.

    Each bound runs all the nodes so far, so one at every step would take quadratic time. Unless it
    is `thorough`, the tracer therefore leaves comparisons open beyond a budget, and has `skipped`.
    """

    def __init__(
        self,
        shape: Sequence[int],
        box: Box | None,
        *,
        concrete: bool = False,
        thorough: bool = False,
    ) -> None:
        super().__init__(shape)
        self.box, self.concrete, self.thorough = box, concrete, thorough
        self.decisions: list[bytes] = []
        self.skipped = False
        self._nodes_bounded = 0
        # At the point: the values of the first slots, and how many nodes and slots those are.
        self._values, self._evaluated = np.empty((1, 0)), (0, 0)

    def is_input(self, x: Tensor) -> bool:
        return bool((x.slots < self.input.slots.size).all())

    def bounds(self, x: Tensor) -> Iterator[tuple[Floats, Floats]]:
        """Bounds on x, each costlier and tighter than the last: intervals, and then the star."""
        if self.box is None or not (self.concrete or self.is_input(x) or self._affords_bound()):
            yield np.full(x.shape, -np.inf), np.full(x.shape, np.inf)
        elif self.is_input(x):
            yield self.box.lower.ravel()[x.slots], self.box.upper.ravel()[x.slots]
        elif self.concrete:
            value = np.asarray(self._evaluate(self.box.lower)[x.slots])
            yield value, value
        else:
            from starreach.engines.forward import star_ranges

            # A comparison must come out the same way over the reals and in the deployed model.
            program = lower(self.finish(x), logits=False)
            for variables in (False, True):
                ranges = star_ranges(program, self.box, "float32", variables=variables)
                yield ranges.lower[program.outputs], ranges.upper[program.outputs]

    def _affords_bound(self) -> bool:
        spent = self._nodes_bounded + len(self._nodes)
        if not self.thorough and spent > FREE_NODES + BOUNDS_PER_NODE * len(self._nodes):
            self.skipped = True
            return False
        self._nodes_bounded = spent
        return True

    def _evaluate(self, point: Floats) -> Floats:
        """Every slot's value at the point. Each node is evaluated once."""
        done, at = self._evaluated
        if self._values.size < self._size:
            self._values = np.resize(self._values, (1, 2 * self._size))
        if not at:
            self._values[0, : (at := point.size)] = point.ravel()
        with np.errstate(all="ignore"):
            for node in self._nodes[done:]:
                self._values[:, at : at + node.size] = node.evaluate(self._values)
                at += node.size
        self._evaluated = len(self._nodes), at
        return np.asarray(self._values[0])

    def seems_defined(self, x: Tensor) -> bool:
        """Whether x is finite at a few inputs. This is no proof, and no proof rests on it."""
        if self.box is None:
            points = [scale * probe(self.input.shape) for scale in (-1, 0, 1)]
        else:
            points = [self.box.lower, self.box.centre, self.box.upper]
        return bool(np.isfinite(self.finish(x).evaluate(np.array(points))).all())
