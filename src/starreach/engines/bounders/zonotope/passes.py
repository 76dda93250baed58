"""One pass of the star, or of intervals, that can be paused, inspected and resumed."""

import threading
from copy import copy
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY, UNIT, gamma, up
from starreach.engines.bounders.zonotope.driver import copy_rows, run
from starreach.engines.bounders.zonotope.energy import energy_strip
from starreach.engines.bounders.zonotope.folding import PERIOD, fold
from starreach.engines.bounders.zonotope.state import (
    BANDS,
    BLOCK,
    CONTROL,
    DONE,
    FOLD,
    FRESH,
    FULL,
    SCRATCH_ROWS,
    SOURCE,
    VALUE,
    Scratch,
    State,
)
from starreach.graph.ops import Energy, Program
from starreach.graph.packing import pack
from starreach.relaxations.products import WORKSPACE
from starreach.specs.box import Box
from starreach.specs.property import Property

#: Unit roundoff, and twice the smallest normal number.
LIMITS = {np.float32: (2.0**-24, 2.0**-125), np.float64: (UNIT, TINY)}
#: Programs with this many multiplications use float32 generators, which are twice as fast.
LARGE = 20_000
#: A pass looks at the clock after about this many multiplications of one column.
STRIDE = 1_000_000
CHANGING = ("control", "values", "blocks", "live", "origins", "gradients", "energies")


class _Spare(threading.local):
    """The last arena of each type: fresh memory would cost more in page faults than a pass."""

    def __init__(self) -> None:
        self.arenas: dict[type, Array] = {}


_spare = _Spare()
_single_weights: WeakKeyDictionary[Program, Array] = WeakKeyDictionary()


class Bounds(NamedTuple):
    """Lower bounds on a property's atoms, and each atom's generators."""

    lower: Floats
    rows: Floats


def box_sources(lower: Floats, upper: Floats) -> Array:
    """One variable for each input of non-zero width."""
    sources = np.zeros(lower.size, SOURCE)
    lower, upper = sources["lower"], sources["upper"] = lower.ravel(), upper.ravel()
    centre = sources["centre"] = np.where(lower < upper, lower / 2 + upper / 2, lower)
    sources["own"] = np.where(lower < upper, up(np.maximum(upper - centre, centre - lower)), 0)
    return sources


def generator_types(program: Program) -> list[type[np.floating]]:
    """The types to try, in order: float32 may overflow where float64 does not."""
    return [np.float32, np.float64] if pack(program).work[-1] >= LARGE else [np.float64]


class Pass:
    """The state of one pass. `failed` means overflow or an undefined function: nothing is known."""

    def __init__(
        self,
        program: Program,
        sources: Array | Box,
        *,
        dtype: type[np.floating] = np.float64,
        arithmetic: str = "real",
        variables: bool = True,
        keep_regions: bool = False,
        source_rows: Floats | None = None,
    ) -> None:
        packed = self.packed = pack(program)
        self.program, self.failed, self.folds = program, False, 0
        self.limits = LIMITS[dtype]
        if isinstance(sources, Box):
            sources = box_sources(sources.lower, sources.upper)
        if not variables:
            sources = sources.copy()
            sources["error"], sources["own"] = up(sources["error"] + np.abs(sources["own"])), 0
        if dtype is np.float32 and program not in _single_weights:
            with np.errstate(over="ignore"):
                _single_weights[program] = packed.weights.astype(np.float32)
        rows = np.empty((len(sources), 0), dtype) if source_rows is None else source_rows
        columns, slots = rows.shape[1], len(packed.slots)
        model = LIMITS[np.float32] if arithmetic == "float32" else (0.0, 0.0)
        control = (0, columns, 0, 0, columns + PERIOD, -1, variables, keep_regions)
        origins = np.empty(columns + slots + 64, np.int64)
        origins[:columns] = len(sources) + np.arange(columns)
        self.state = State(
            np.array([(*control, *self.limits, *model)], CONTROL),
            np.empty(slots, VALUE),
            np.empty(len(packed.ops), BLOCK),
            np.empty(len(packed.ops), np.int64),
            _spare.arenas.pop(dtype, np.empty(1024, dtype)),
            _single_weights[program] if dtype is np.float32 else packed.weights,
            sources,
            rows,
            origins,
            np.empty((packed.curve_count if keep_regions else 0, 10)),
            np.empty(packed.gradient_size),
            np.empty((slots if packed.gradient_size else 0, 5)),
            Scratch(
                np.empty((SCRATCH_ROWS, packed.widest + 3)),
                np.empty((2, packed.widest), np.uint64),
                np.empty(WORKSPACE),
                np.empty(0, dtype),
                np.empty(0),
            ),
        )

    def __del__(self) -> None:
        if hasattr(self, "state") and self.state.arena.nbytes <= 2**27:
            _spare.arenas[self.state.arena.dtype.type] = self.state.arena

    @property
    def op(self) -> int:
        return int(self.state.control["op"][0])

    @property
    def columns(self) -> int:
        return int(self.state.control["columns"][0])

    def reserve(self, size: int) -> None:
        if size > len(old := self.state.arena):
            self.state = self.state._replace(arena=np.empty(size + size // 2, old.dtype))
            self.state.arena[: len(old)] = old

    def run(self, stop: int | None = None, *, measure: bool = False) -> bool:
        """Run the operations before `stop`, and with `measure` fill in that one's regions."""
        stop = len(self.packed.ops) if stop is None else stop
        while not self.failed and (status := run(self.packed, self.state, stop, measure)) != DONE:
            if status == FULL:
                self.reserve(int(self.state.control["needed"][0]))
            elif status == BANDS:
                self._bound_bands()
            elif status == FOLD:
                with np.errstate(all="ignore"):
                    fold(self.packed, self.state)
                self.folds += 1
            else:
                self.failed = True
        return not self.failed

    def _bound_bands(self) -> None:
        op, record, control = (
            self.program.ops[self.op],
            self.packed.ops[self.op],
            self.state.control,
        )
        assert isinstance(op, Energy)
        x, model = self.state.values[op.x], control[["model_unit", "model_tiny"]].item()
        gradient, *rest = energy_strip(op.bands, x["lower"], x["upper"], *model)
        at = self.packed.terms[record["terms"]]["weights"]
        self.state.gradients[at : at + gradient.size] = gradient.ravel()
        self.state.energies[record["first"] :][: op.size] = np.transpose(rest)
        with np.errstate(over="ignore"):
            rounded = gradient.astype(self.state.arena.dtype).ravel()
        scratch = self.state.scratch._replace(gradient=rounded, transposed=gradient.T.ravel())
        self.state = self.state._replace(scratch=scratch)

    def finish(self, deadline: Deadline) -> bool:
        """Run to the end. False if the pass failed or ran out of time."""
        work = self.packed.work
        while work[-1] - work[self.op] > STRIDE:
            stop = int(np.searchsorted(work, work[self.op] + STRIDE))
            if deadline.passed or not self.run(stop):
                return False
        return self.run()

    def fork(self) -> "Pass":
        """An independent pass in the same state. It must not be paused at a measured operation."""
        twin, state, ops = copy(self), self.state, self.packed.ops
        live = state.live[: state.control["live"][0]]
        ends = state.blocks["offset"][live] + state.blocks["width"][live] * ops["size"][live]
        arena = _spare.arenas.pop(state.arena.dtype.type, state.arena[:0])
        arena = arena if len(arena) >= len(state.arena) else np.empty_like(state.arena)
        used = ends.max(initial=0)
        arena[:used] = state.arena[:used]
        own = {name: getattr(state, name).copy() for name in CHANGING}
        twin.state = state._replace(arena=arena, regions=np.empty_like(state.regions), **own)
        return twin

    def regions(self, i: int) -> Floats:
        """The operands' joint ranges at a measured operation. Narrowing them narrows the pass."""
        op = self.packed.ops[i]
        return self.state.regions[op["curves"] :][: op["size"]]

    def operands(self, i: int) -> Ints:
        op = self.packed.ops[i]
        return self.packed.reads[op["reads"] :][: op["read_count"]]

    def makers(self, columns: Ints) -> Ints:
        """The operations that made these fresh variables."""
        return np.asarray(FRESH - self.state.origins[columns])

    def rows(self, slots: Ints) -> Array:
        """The generators of live values, one column for each variable. Their intervals narrow."""
        out = np.empty((len(slots), self.columns), self.state.arena.dtype)
        self.failed |= not copy_rows(self.packed, self.state, slots, out)
        return out

    def bound(self, prop: Property) -> Bounds:
        """After a finished pass: the better of the star's and the intervals' bound on each atom."""
        outputs = self.packed.outputs
        with np.errstate(all="ignore"):
            rows = prop.weight @ self.rows(outputs)
            y, size = self.state.values[outputs], np.abs(prop.weight)
            slack = gamma(len(outputs) + self.columns + 4)
            mass = (
                np.abs(y["centre"]) + y["radius"] + y["error"] + np.maximum(-y["lower"], y["upper"])
            )
            star = prop.weight @ y["centre"] - np.abs(rows).sum(axis=1) - size @ y["error"]
            box = np.minimum(prop.weight * y["lower"], prop.weight * y["upper"]).sum(axis=1)
            lower = np.maximum(star, box) + prop.bias
            lower -= slack * (size @ mass + np.abs(prop.bias)) + TINY
        return Bounds(np.where(np.isfinite(lower) & (not self.failed), lower, -np.inf), rows)


def finished_pass(
    program: Program, box: Box, arithmetic: str, deadline: Deadline, *, variables: bool = True
) -> Pass | None:
    """The best pass that does not overflow: float32 generators, float64 ones, or none at all."""
    attempts = [(dtype, variables) for dtype in generator_types(program)]
    for dtype, star in attempts + [(np.float64, False)] * variables:
        result = Pass(program, box, dtype=dtype, arithmetic=arithmetic, variables=star)
        if result.finish(deadline):
            result.rows(result.packed.outputs)  # the outputs' rows may be what overflows
            if not result.failed:
                return result
        if deadline.passed:
            break
    return None
