"""Programs: the fused operations that the abstract domains and the attack run.

`ir.lowering.lower` makes a program from a graph, and every pass that makes one does so with a
`ProgramWriter`.

A program numbers its slots afresh: operation i writes slots first[i] to first[i + 1] and reads only
earlier ones. Operations are about one time step wide and come in time order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.ir.nodes import Binary, Unary, Vector, live
from starreach.relaxations.functions import is_piecewise_linear
from starreach.relaxations.vectors import Primitive
from starreach.relaxations.vectors.energy import Bands


@dataclass(frozen=True, eq=False)
class Load:
    """out[i] = the flattened input at positions[i]."""

    positions: Ints

    @property
    def size(self) -> int:
        return len(self.positions)

    def renumbered(self, slot: Ints) -> "Load":
        """Return the load itself, since it reads no slots."""
        return self


@dataclass(frozen=True, eq=False)
class Affine:
    """out = bias + Σ weight @ slot[x] over the terms (weight, x). A 1-D weight is a diagonal.

    `bias_size` is the sum of the magnitudes of the biases that were merged into `bias`. `whole`
    is that of a `Sum`.
    """

    terms: tuple[tuple[Floats, Ints], ...]
    bias: Floats
    bias_size: Floats
    whole: int = 0

    @property
    def size(self) -> int:
        return len(self.bias)

    def renumbered(self, slot: Ints) -> "Affine":
        """Return the same operation reading slot[s] wherever it read s."""
        terms = tuple([(weight, slot[x]) for weight, x in self.terms])
        return Affine(terms, self.bias, self.bias_size, self.whole)


@dataclass(frozen=True, eq=False)
class Energy(Vector):
    """The band energies of one frame, slot[x], as one operation."""

    function: Bands

    @property
    def bands(self) -> Bands:
        return self.function


Op = Load | Affine | Unary | Binary | Vector


def reads(op: Op) -> Ints:
    """Return every slot that an operation reads, once for each use."""
    if isinstance(op, Load) or (isinstance(op, Affine) and not op.terms):
        return np.empty(0, np.int64)
    return np.concatenate([x for _, x in op.terms]) if isinstance(op, Affine) else op.x.ravel()


@dataclass(frozen=True, eq=False)
class Program:
    """Operations in order. `outputs` holds the slots of the result, in its own shape."""

    input_shape: tuple[int, ...]
    ops: tuple[Op, ...]
    sources: tuple[str, ...]
    first: Ints
    outputs: Ints
    #: How many operations at the start work on a set's parameters, which every step then reads.
    parameter_ops: int = 0
    #: For each slot of an `Affine`: how far its true value may be from the formula's.
    slack: Floats | None = None
    #: A float32 proof narrows that type's range by this factor at both ends (`ir.scale_fusion`).
    fused_scale: float = 1.0

    @cached_property
    def is_fused(self) -> bool:
        """Whether some vector operation has only bounds, so the program cannot be evaluated."""
        return any(
            isinstance(op, Vector) and not isinstance(op.function, Primitive) for op in self.ops
        )

    def is_piecewise_linear(self, indices: Iterable[int] | None = None) -> bool:
        """Tell whether the operations with these indices, or all, are piecewise linear."""
        return all(
            isinstance(op, Load | Affine)
            or (isinstance(op, Unary | Binary) and is_piecewise_linear(op.function))
            for op in (self.ops if indices is None else map(self.ops.__getitem__, indices))
        )

    def rewritten(self, ops: Sequence[Op]) -> "Program":
        """Return the program with other operations, less those that the outputs no longer need.

        Args:
            ops: A replacement for each operation, with as many results. Loads are always kept. The
                program must have no `parameter_ops` or `slack`, as it has none after lowering.
        """
        steps = [(self.first[i], op.size, reads(op)) for i, op in enumerate(ops)]
        loads = (i for i, op in enumerate(ops) if isinstance(op, Load))
        writer, slot = ProgramWriter(), np.zeros(self.first[-1], np.int64)
        for i in sorted({*live(steps, self.outputs), *loads}):
            writer.source = self.sources[i]
            slot[self.first[i] : self.first[i + 1]] = writer.copy(ops[i], slot)
        return writer.program(self.input_shape, slot[self.outputs], self.fused_scale)


class ProgramWriter:
    """Builds a program one operation at a time, and numbers its slots.

    Attributes:
        ops: The operations so far.
        source: The layer or ONNX node that the next operations are attributed to in messages.
    """

    def __init__(self, source: str = "") -> None:
        self.ops: list[Op] = []
        self.source = source
        self._sources: list[str] = []
        self._first = [0]
        self._slack: list[tuple[int, Floats]] = []

    @property
    def size(self) -> int:
        """The number of slots written so far."""
        return self._first[-1]

    def append(self, op: Op) -> None:
        """Append an operation. It writes the slots from `size` on."""
        self.ops.append(op)
        self._sources.append(self.source)
        self._first.append(self._first[-1] + op.size)

    def add(self, op: Op) -> Ints:
        """Append an operation, and return the slots that it writes."""
        self.append(op)
        return np.arange(*self._first[-2:])

    def copy(self, op: Op, slot: Ints) -> Ints:
        """Append another program's operation, whose operand s is now in slot[s]."""
        return self.add(op.renumbered(slot))

    def allow(self, slack: Floats) -> None:
        """Let the values of the next operation, an `Affine`, be this far from its formula."""
        self._slack.append((self.size, slack))

    def affine(
        self, terms: list[tuple[Floats, Ints]], bias: Floats, slack: Floats | None = None
    ) -> Ints:
        """Append bias + Σ weight @ slot[x] ± slack, without the terms whose weight is zero."""
        if slack is not None:
            self.allow(slack)
        used = tuple((np.ascontiguousarray(weight), x) for weight, x in terms if weight.any())
        return self.add(Affine(used, bias, np.abs(bias)))

    def program(
        self,
        input_shape: tuple[int, ...],
        outputs: Ints,
        fused_scale: float,
        parameter_ops: int = 0,
    ) -> Program:
        """Return the finished program. The arguments are its fields."""
        slack = np.zeros(self.size) if self._slack else None
        for start, values in self._slack:
            assert slack is not None
            slack[start : start + len(values)] = values
        ops, sources, first = tuple(self.ops), tuple(self._sources), np.array(self._first)
        outputs = np.asarray(outputs)
        return Program(input_shape, ops, sources, first, outputs, parameter_ops, slack, fused_scale)
