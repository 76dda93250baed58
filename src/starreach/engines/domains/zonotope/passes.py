"""The Python interface to a zonotope pass, which can be paused, inspected, forked and resumed.

DeepPoly, branch and bound and `reach` all build on it. It owns the arrays of a `State`, and does
what the compiled loop pauses for.
"""

import threading
from collections.abc import Callable, Iterator
from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Array, Bools, Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY, UNIT, up
from starreach.engines.domains.zonotope.affine import GATHERED
from starreach.engines.domains.zonotope.clauses import Clauses, released
from starreach.engines.domains.zonotope.driver import copy_rows, run
from starreach.engines.domains.zonotope.margins import BEST, bound_group
from starreach.engines.domains.zonotope.order_reduction import first_period, reduce_order
from starreach.engines.domains.zonotope.state import (
    BLOCK,
    CONTROL,
    DONE,
    FRESH,
    FULL,
    REDUCE,
    SCRATCH_ROWS,
    SOURCE,
    VALUE,
    VECTOR,
    Scratch,
    State,
)
from starreach.engines.domains.zonotope.vectors import apply_vector
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.ir.nodes import Vector
from starreach.ir.ops import Program
from starreach.ir.packed import Packed
from starreach.ir.packing import pack
from starreach.jit.simd import PANEL, TILE
from starreach.relaxations.balls import FIELDS
from starreach.relaxations.binary import WORKSPACE
from starreach.relaxations.vectors import Linearisation
from starreach.sets.box import Box

#: Unit roundoff, and twice the smallest normal number.
LIMITS = {np.float32: (2.0**-24, 2.0**-125), np.float64: (UNIT, TINY)}
CHANGING = ("control", "values", "blocks", "live", "origins", "balls")


class _Spare(threading.local):
    """The last arena of each type: fresh memory would cost more in page faults than a pass."""

    def __init__(self) -> None:
        self.arenas: dict[type, Array] = {}


_spare = _Spare()
_single_weights: WeakKeyDictionary[Program, Array] = WeakKeyDictionary()


def _arena(dtype: type[np.floating], size: int) -> Array:
    """Return an arena of at least this size, whose tiles start at cache lines."""
    if len(spare := _spare.arenas.pop(dtype, np.empty(0))) >= size:
        return spare
    memory = np.empty(size + TILE, dtype)
    return memory[-memory.ctypes.data % 64 // memory.itemsize :][:size]


def box_sources(lower: Floats, upper: Floats) -> Array:
    """Return a SOURCE record for each input of a box. One that varies gets a noise symbol."""
    sources = np.zeros(lower.size, SOURCE)
    lower, upper = sources["lower"], sources["upper"] = lower.ravel(), upper.ravel()
    centre = sources["centre"] = np.where(lower < upper, lower / 2 + upper / 2, lower)
    sources["own"] = np.where(lower < upper, up(np.maximum(upper - centre, centre - lower)), 0)
    return sources


def problem_sources(problem: Problem, box: Box | None = None) -> Array:
    """Return the SOURCE records of a problem's parameters, or of those in a part of its box.

    A parameter whose range has been cut leaves the ball, so that its new ends count.
    """
    whole = problem.box
    box = box or whole
    sources = box_sources(box.lower, box.upper)
    if (ball := problem.ball) is not None:
        uncut = ((box.lower == whole.lower) & (box.upper == whole.upper))[problem.in_ball]
        members = sources[problem.in_ball]
        members["centre"][uncut] = ball.core.lower[uncut]
        members["own"][uncut], members["order"][uncut] = ball.norm.radius, ball.norm.order
    return sources


def model_limits(program: Program, arithmetic: str) -> tuple[float, float]:
    """Return the model's unit roundoff and its loss to underflow, or zeros over the reals."""
    unit, tiny = LIMITS[np.float32] if arithmetic == "float32" else (0.0, 0.0)
    return unit, tiny * program.fused_scale


def generator_types(program: Program) -> list[type[np.floating]]:
    """List the types of generators to try in turn. float32 is faster, but may overflow."""
    return (
        [np.float32, np.float64]
        if pack(program).work[-1] >= HEURISTICS.float32_min_work
        else [np.float64]
    )


class ZonotopePass:
    """One forward pass of a zonotope through a program.

    Args:
        program: The program to bound.
        sources: The set of inputs, as a box or as a SOURCE record for each input.
        dtype: The type of the generators. Centres and errors are always float64.
        arithmetic: "real", or "float32" to cover the rounding of a model that runs in float32.
        symbols: Whether to use noise symbols. Without them, this is interval arithmetic.
        keep_preactivations: Whether to keep every elementwise function's pre-activation bounds.
        source_rows: Further generators of the inputs, [input, noise symbol].
        clauses: A property. Each clause is bounded as soon as its outputs are there.
        packed: The program's tables, if they differ from `pack`'s in how long values live.
        max_columns: A lower limit on the zonotope's order than the usual one.

    Attributes:
        failed: Whether a value overflowed or left a function's domain, so that nothing more is
            known.
        lower: A lower bound on each clause so far.
        corner: For each input, −1, 0 or 1: the corner of the box where the lowest bound is met.
        reductions: How often the order was reduced, which renumbers the noise symbols.
    """

    def __init__(
        self,
        program: Program,
        sources: Array | Box,
        *,
        dtype: type[np.floating] = np.float64,
        arithmetic: str = "real",
        symbols: bool = True,
        keep_preactivations: bool = False,
        source_rows: Floats | None = None,
        clauses: Clauses | None = None,
        packed: Packed | None = None,
        max_columns: int | None = None,
    ) -> None:
        packed = self.packed = packed or (pack(program) if clauses is None else clauses.packed)
        self.clauses, self._groups, self._max_columns = clauses, 0, max_columns
        self.program, self.failed, self.reductions = program, False, 0
        #: Is told each vector operation's index and linearisation.
        self.listener: Callable[[int, Linearisation], None] | None = None
        #: Vector operations that stand in for the program's, as they know more about a branch.
        self.replaced: dict[int, Vector] = {}
        self.limits = LIMITS[dtype]
        if isinstance(sources, Box):
            sources = box_sources(sources.lower, sources.upper)
        if not symbols:
            sources = sources.copy()
            sources["error"], sources["own"] = up(sources["error"] + np.abs(sources["own"])), 0
        if dtype is np.float32 and program not in _single_weights:
            with np.errstate(over="ignore"):
                _single_weights[program] = packed.weights.astype(np.float32)
        rows = np.empty((len(sources), 0), dtype) if source_rows is None else source_rows
        columns, slots = rows.shape[1], len(packed.slots)
        control = np.zeros(1, CONTROL)
        record = control[0]
        record["columns"] = record["head"] = columns
        record["parameter_ops"], record["reduce_at"] = (
            program.parameter_ops,
            columns + first_period(packed),
        )
        record["measured"], record["reduced"], record["symbols"] = -1, -1, symbols
        record["keep_preactivations"] = keep_preactivations
        record["payback"] = HEURISTICS.reduction_payback
        record["crowded"] = HEURISTICS.reduction_max_entries
        record["sweep"] = HEURISTICS.reduction_sweep
        record["unit"], record["tiny"] = self.limits
        record["model_unit"], record["model_tiny"] = model_limits(program, arithmetic)
        self.lower = np.full(0 if clauses is None else len(clauses.table.ready), -np.inf)
        self.corner, self._lowest = np.zeros(len(sources), np.int8), np.inf
        rounded = (
            packed.ops[packed.ops["balls"] + packed.ops["budget"] > 0]
            if packed.gradient_size
            else packed.ops[:0]
        )
        # A run of the noise's ball ends with its operation, or at an input that is not in it.
        inside = np.count_nonzero(sources["order"])
        runs = min(inside, len(packed.ops) + len(sources) - inside)
        balls = np.empty((rounded["rows"].sum() + runs + 1, FIELDS), np.int64)
        origins = np.empty(columns + slots + rounded["size"].sum() + 64, np.int64)
        origins[:columns] = len(sources) + np.arange(columns)
        tiles = len(origins) // TILE + 1
        self.state = State(
            control,
            np.empty(slots, VALUE),
            np.empty(len(packed.ops), BLOCK),
            np.empty(len(packed.ops), np.int64),
            _arena(dtype, 1024),
            _single_weights[program] if dtype is np.float32 else packed.weights,
            sources,
            rows,
            origins,
            np.empty((packed.elementwise_count if keep_preactivations else 0, 10)),
            balls,
            Scratch(
                numbers=np.empty((SCRATCH_ROWS, packed.widest + 3)),
                indices=np.empty((2, packed.widest), np.uint64),
                tiles=np.empty(tiles, dtype),
                marks=np.zeros(tiles, np.bool_),
                places=np.empty(tiles, np.int64),
                results=np.empty(packed.widest + PANEL, np.int64),
                used=np.empty(packed.widest, np.int64),
                gathered=np.empty(GATHERED, np.int64),
                gathered_places=np.empty(tiles, np.int64),
                workspace=np.empty(WORKSPACE),
                balls=np.empty_like(balls),
            ),
        )

    def __del__(self) -> None:
        if hasattr(self, "state") and self.state.arena.nbytes <= 2**27:
            _spare.arenas[self.state.arena.dtype.type] = self.state.arena

    @property
    def op(self) -> int:
        """The index of the next operation to run."""
        return int(self.state.control["op"][0])

    @property
    def columns(self) -> int:
        """The number of noise symbols."""
        return int(self.state.control["columns"][0])

    @property
    def balls(self) -> Ints:
        """The runs of noise symbols that lie in balls, as in `relaxations.balls`."""
        return self.state.balls[: self.state.control["balls"][0]]

    def reserve(self, size: int) -> None:
        """Grow the arena to at least this size."""
        if size > len(old := self.state.arena):
            self.state = self.state._replace(arena=_arena(old.dtype.type, size + size // 2))
            self.state.arena[: len(old)] = old

    def run(self, stop: int | None = None, *, measure: bool = False) -> bool:
        """Run the operations before `stop`, or all. False means that the pass has failed.

        With `measure`, it also finds the pre-activation bounds of operation `stop`.
        """
        stop = len(self.packed.ops) if stop is None else stop
        for ready, group in self.clauses.groups(self._groups, stop) if self.clauses else ():
            if not self._run(ready, False):
                return False
            self._bound(group)
        return self._run(stop, measure)

    def _run(self, stop: int, measure: bool) -> bool:
        while not self.failed and (status := run(self.packed, self.state, stop, measure)) != DONE:
            self.serve(status)
        return not self.failed

    def serve(self, status: int) -> None:
        """Do what the kernel has paused for."""
        if status == FULL:
            self.reserve(int(self.state.control["needed"][0]))
        elif status == VECTOR:
            self._apply_vector()
        elif status == REDUCE:
            self._reduce()
        else:
            self.failed = True

    def _reduce(self) -> Bools:
        self.reductions += 1
        with np.errstate(all="ignore"):
            return reduce_order(self.packed, self.state, self._max_columns)

    def _bound(self, group: Ints) -> None:
        assert self.clauses is not None
        work, table = np.empty((2, self.columns)), self.clauses.table
        self._lowest = bound_group(
            self.packed, self.state, table, group, work, self.lower, self.corner, self._lowest
        )
        self._groups += 1

    def _apply_vector(self) -> None:
        op = self.replaced.get(self.op, self.program.ops[self.op])
        assert isinstance(op, Vector)
        linear = apply_vector(self.packed, self.state, op)
        if self.listener:
            self.listener(self.op, linear)

    def finish(self, deadline: Deadline, stop: int | None = None) -> bool:
        """Run to `stop`, or to the end. False if the pass failed or ran out of time."""
        work = self.packed.work
        stop = len(work) - 1 if stop is None else stop
        while work[stop] - work[self.op] > HEURISTICS.deadline_stride:
            pause = int(np.searchsorted(work, work[self.op] + HEURISTICS.deadline_stride))
            if deadline.passed or not self.run(pause):
                return False
        return self.run(stop)

    def fork(self) -> "ZonotopePass":
        """Return an independent copy. The pass must not be paused at a measured operation."""
        twin, state, ops = copy(self), self.state, self.packed.ops
        live = state.live[: state.control["live"][0]]
        widths = state.blocks["width"][live]
        ends = state.blocks["offset"][live] + widths * ops["size"][live] + widths // TILE
        arena = _arena(state.arena.dtype.type, len(state.arena))
        used = ends.max(initial=0)
        arena[:used] = state.arena[:used]
        own = {name: getattr(state, name).copy() for name in CHANGING}
        twin.state = state._replace(
            arena=arena, preactivations=np.empty_like(state.preactivations), **own
        )
        twin.lower, twin.corner = self.lower.copy(), self.corner.copy()
        return twin

    def preactivations(self, i: int) -> Floats:
        """Return a measured operation's pre-activation bounds, [element, 10].

        They are a view, so narrowing them narrows the pass.
        """
        op = self.packed.ops[i]
        return self.state.preactivations[op["elements"] :][: op["size"]]

    def operands(self, i: int) -> Ints:
        """Return the slots that operation i reads."""
        op = self.packed.ops[i]
        return self.packed.reads[op["reads"] :][: op["read_count"]]

    def makers(self, columns: Ints) -> Ints:
        """Return the operation that made each of these noise symbols."""
        return np.asarray(FRESH - self.state.origins[columns])

    def rows(self, slots: Ints) -> Array:
        """Return live values' generators, [value, noise symbol], and narrow their intervals."""
        out = np.empty((len(slots), self.columns), self.state.arena.dtype)
        self.failed |= not copy_rows(self.packed, self.state, slots, out)
        return out

    def clause_row(self, clause: int) -> Floats:
        """Return the generators behind a clause's bound, while its outputs are alive."""
        assert self.clauses is not None
        work, table = np.empty((2, self.columns)), self.clauses.table
        scratch = self.lower.copy(), self.corner.copy()
        bound_group(self.packed, self.state, table, np.array([clause]), work, *scratch, np.inf)
        return np.asarray(work[BEST])


def attempts(program: Program, symbols: bool) -> list[tuple[type[np.floating], bool]]:
    """List the passes to try until one does not overflow.

    Each is the type of its generators, and whether it has noise symbols.
    """
    tries = [(dtype, symbols) for dtype in generator_types(program)]
    return [*tries, (np.float64, False)] if symbols else tries


class OutputPass(ZonotopePass):
    """A pass for `reach`, whose memory does not grow with the number of outputs."""

    def __init__(self, program: Program, sources: Array | Box, **options: Any) -> None:
        packed = pack(program)
        #: The outputs' slots, each once and in order.
        self.slots = np.unique(packed.outputs)
        self._owners = packed.slots["owner"][self.slots]
        self.finished = False
        self._names, self._named = np.empty(0, np.int64), 0
        packed = released(packed, self.slots, self._owners)
        super().__init__(program, sources, packed=packed, **options)

    def names(self) -> Ints:
        """Return a number for each noise symbol that stays with it through order reduction."""
        new = np.arange(self.columns - len(self._names))
        return np.concatenate([self._names, self._named + new])

    def _reduce(self) -> Bools:
        names = self.names()
        self._named += len(names) - len(self._names)
        kept = super()._reduce()
        self._names = names[kept]
        return kept

    def outputs(self, deadline: Deadline) -> Iterator[tuple[Ints, Array]]:
        """Yield the slots and the generators of each operation's outputs, in order.

        Unless the pass is `finished` afterwards, what was yielded is incomplete.
        """
        owners, starts = np.unique(self._owners, return_index=True)
        for owner, slots in zip(owners.tolist(), np.split(self.slots, starts[1:]), strict=True):
            if not self.finish(deadline, owner + 1):
                return
            yield slots, self.rows(slots)
        self.finished = self.finish(deadline)
