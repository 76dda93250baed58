"""Unrolls a recurrence by tracing one step, and then copying its nodes for each step.

The graph records where the copies are, so that lowering also handles the step only once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from starreach.base import clock
from starreach.ir.nodes import Graph
from starreach.ir.tensor import Builder, Tensor

#: From one step's input and the states, to its output and the next states.
StepFunction = Callable[[Tensor, Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]


@dataclass(frozen=True, eq=False)
class TracedStep:
    """A graph whose flat input is one step's input and then each state."""

    graph: Graph
    output: Tensor
    states: Sequence[Tensor]

    @classmethod
    def trace(
        cls, function: StepFunction, shapes: Sequence[tuple[int, ...]], new: Callable[..., Builder]
    ) -> "TracedStep":
        """Trace one step.

        Args:
            function: The step.
            shapes: The shape of one step's input, and then that of each state.
            new: Makes a builder for an input shape.
        """
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
        builder = new((int(ends[-1]),))
        parts = zip(np.split(builder.input.slots, ends[:-1]), shapes, strict=True)
        x, *states = (Tensor(builder, slots.reshape(shape)) for slots, shape in parts)
        output, following = function(x, states)
        return cls(builder.finish(output), output, following)

    def repeat(self, xs: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Run the step on xs[0], xs[1] and so on, from these first states.

        Returns:
            The outputs, stacked on a new first axis, and the last states.
        """
        builder, graph, count = xs.builder, self.graph, len(xs.slots)
        own, width = builder.reserve_copies(graph, count), graph.input_size
        # Row t has the builder's slot for each slot of copy t.
        slots = np.hstack([np.empty((count, width), np.int64), own])
        fresh = xs.slots[0].size
        slots[:, :fresh] = xs.slots.reshape(count, fresh)
        if states:
            carried = np.concatenate([state.slots for state in self.states], axis=None)
            slots[0, fresh:width] = np.concatenate([state.slots for state in states], axis=None)
            for t in range(1, count):
                slots[t, fresh:width] = slots[t - 1, carried]
        operands = [slots.take(node.x, axis=1) for node in graph.nodes]
        nodes = []
        for t in range(count):
            clock.check()
            nodes += [
                node.with_operands(x[t]) for node, x in zip(graph.nodes, operands, strict=True)
            ]
        builder.add_copies(graph, slots[:, :width].copy(), nodes)
        last = tuple(state.copied(builder, slots[-1]) for state in self.states)
        return self.output.copied(builder, slots), last
