"""The builder that `Model.graph` traces with.

Beyond a plain `Builder`, it knows the box of inputs that the graph is for, so that it can decide
comparisons, and the type that the model is deployed in, so that it can cover absorption: the loss
of a small term that is added to a huge one in floating point.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.errors import UnsupportedError
from starreach.ir.lowering import lower
from starreach.ir.nodes import Graph, Linear, Node, Sum, Unary
from starreach.ir.scale_fusion import with_fused_scale
from starreach.ir.tensor import Builder, Tensor
from starreach.model.agreement import probe
from starreach.relaxations.functions import Fn
from starreach.sets.box import Box

#: The nodes that all of a trace's bounds may run: this many, and the graph this many times over.
FREE_NODES, BOUNDS_PER_NODE = 2000, 8
#: A constant is huge if the floats around it are this far apart, and it is at least this large.
HUGE_SPACING, LEAST_HUGE = 2.0**-6, 256.0
#: A sum with a huge constant may err by this many machine epsilons of it, which is four roundings.
ABSORPTION = 2


class UndecidedError(UnsupportedError):
    """No one graph computes the model on the whole set. Each point still has a graph of its own."""


def has_rounding_terms(graph: Graph) -> bool:
    """Tell whether `Builder.either` has widened a value, as it does past a huge constant."""
    return any(isinstance(n, Unary) and n.function == Fn.STEP and n.p == 1 for n in graph.nodes)


class Tracer(Builder):
    """A builder that lets a model compare input-dependent values, by bounding them over a box.

    Each bound runs all the nodes so far, so one at every step would take quadratic time. The tracer
    therefore has a budget, and leaves the comparisons beyond it open.

    Args:
        shape: The shape of the input.
        box: The inputs that the graph is for, or None for all.
        concrete: Whether the box is one point, at which values are computed and not bounded.
        thorough: Whether to ignore the budget.

    Attributes:
        decisions: The outcome of each comparison. The graph is valid only where all of them hold.
        skipped: Whether the budget left a comparison open.
        epsilon: The machine epsilon of the deployed arithmetic, or 0. `deployed_in` sets it.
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
        self.epsilon = 0.0
        self._has_open_mask = False
        # The slots that hold huge constants, in order, and their magnitudes.
        self._huge_slots, self._huge_sizes = np.empty(0, np.int64), np.empty(0)

    def for_step(self, input_shape: Sequence[int]) -> "Tracer":
        step = Tracer(input_shape, None)
        step.source, step._matrices, step.epsilon = self.source, self._matrices, self.epsilon
        return step

    def add(self, node: Node) -> Ints:
        """Append a node. Where it adds a huge constant, widen its bounds by the rounding error.

        Over the reals, s − 1e9 keeps all of s. In float32 it keeps nothing, and a later softmax,
        norm or subtraction shows the difference. So such a result gets a term that is 0 when the
        graph is evaluated, and is bounded by the error that the deployed sum can have.
        """
        slots = super().add(node)
        if not (self.epsilon and node.size):
            return slots
        self._has_open_mask |= isinstance(node, Unary) and node.function == Fn.STEP
        if not isinstance(node, Sum | Linear):
            return slots
        huge, sizes = max(HUGE_SPACING / self.epsilon, LEAST_HUGE), self._constant_sizes(node)
        if isinstance(node, Sum) and len(node.x) + node.bias.any() <= 1:  # Nothing is added yet.
            self._huge_slots = np.append(self._huge_slots, slots[sizes >= huge])
            self._huge_sizes = np.append(self._huge_sizes, sizes[sizes >= huge])
        elif (at := sizes >= huge).any():
            slots[at] = self._with_error(slots[at], sizes[at], relative=False)
        # A mask that depends on the input switches its constant on and off, and the error with it.
        if self._has_open_mask and isinstance(node, Sum):
            at = np.abs(node.scale).max(axis=0, initial=0) >= huge
            if at.any():
                slots[at] = self._with_error(slots[at], np.ones(at.sum()), relative=True)
        return slots

    def _constant_sizes(self, node: Sum | Linear) -> Floats:
        """For each result, add up the magnitudes of its bias and of the huge constants it reads."""
        sizes = np.abs(node.bias) if isinstance(node, Sum) else np.zeros(node.size)
        if not (self._huge_slots.size and node.x.size):
            return sizes
        at = np.searchsorted(self._huge_slots[:-1], node.x)
        read = np.where(self._huge_slots[at] == node.x, self._huge_sizes[at], 0)
        if isinstance(node, Sum):
            return np.asarray(sizes + (np.abs(node.scale) * read).sum(axis=0))
        return (read @ np.abs(node.weight).T).ravel() if read.any() else sizes

    def _with_error(self, slots: Ints, sizes: Floats, *, relative: bool) -> Ints:
        """Add an unknown rounding error of sums of these sizes, or of the values' own size."""
        radius, y = ABSORPTION * self.epsilon * sizes, Tensor(self, slots)
        with deployed_in(self, None):
            error = self.either(0 * radius, radius) - self.either(0 * radius, radius)
            return (y + (y * error if relative else error)).slots

    def is_input(self, x: Tensor) -> bool:
        return bool((x.slots < self.input.slots.size).all())

    def bounds(self, x: Tensor) -> Iterator[tuple[Floats, Floats]]:
        """Yield bounds on x, each costlier and tighter: intervals, and then a zonotope's."""
        if self.box is None or not (self.concrete or self.is_input(x) or self._affords_bound()):
            yield np.full(x.shape, -np.inf), np.full(x.shape, np.inf)
        elif self.is_input(x):
            yield self.box.lower.ravel()[x.slots], self.box.upper.ravel()[x.slots]
        elif self.concrete:
            value = np.asarray(self._evaluate(self.box.lower)[x.slots])
            yield value, value
        else:
            from starreach.engines.domains.zonotope.ranges import star_ranges

            # A comparison must come out the same way over the reals and in the deployed model.
            graph = self.finish(x)
            program = with_fused_scale(lower(graph, logits=False), graph)
            for variables in (False, True):
                ranges = star_ranges(program, self.box, "float32", symbols=variables)
                yield ranges.lower[program.outputs], ranges.upper[program.outputs]

    def _affords_bound(self) -> bool:
        spent = self._nodes_bounded + len(self._nodes)
        if not self.thorough and spent > FREE_NODES + BOUNDS_PER_NODE * len(self._nodes):
            self.skipped = True
            return False
        self._nodes_bounded = spent
        return True

    def _evaluate(self, point: Floats) -> Floats:
        """Return every slot's value at the point. Only the nodes that are new are evaluated."""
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
        """Tell whether x is finite at a few inputs. This is a test, and no proof rests on it."""
        if self.box is None:
            points = [scale * probe(self.input.shape) for scale in (-1, 0, 1)]
        else:
            points = [self.box.lower, self.box.centre, self.box.upper]
        return bool(np.isfinite(self.finish(x).evaluate(np.array(points))).all())


@contextmanager
def deployed_in(builder: Builder, dtype: type[np.floating] | None) -> Iterator[None]:
    """State the type that the nodes of this block run in. None is for nodes that absorb nothing."""
    if not isinstance(builder, Tracer):
        yield
        return
    before, builder.epsilon = builder.epsilon, float(np.finfo(dtype).eps) if dtype else 0.0
    try:
        yield
    finally:
        builder.epsilon = before
