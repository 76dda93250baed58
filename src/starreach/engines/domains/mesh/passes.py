"""The Python interface to a mesh pass: it lays out a problem once, and then bounds it on meshes.

A mesh is given by its *ticks*, which are the rising coordinates of its nodes along each axis.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from starreach.base.arrays import Array, Bools, Floats, Ints, runs
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY, down, gamma, up
from starreach.engines.domains.mesh.driver import advance
from starreach.engines.domains.mesh.state import (
    BLOWN_UP,
    CONTROL,
    INPUT,
    NO_AXIS,
    ROLE,
    SCRATCH_ROWS,
    VALUE,
    Mesh,
)
from starreach.engines.domains.mesh.transformers import measure, transform
from starreach.engines.domains.mesh.vectors import DeviationFunction
from starreach.engines.domains.zonotope import ellipsoidal_reduction
from starreach.engines.domains.zonotope.clauses import Clauses
from starreach.engines.domains.zonotope.driver import run
from starreach.engines.domains.zonotope.passes import (
    ZonotopePass,
    generator_types,
    model_limits,
    problem_sources,
)
from starreach.engines.domains.zonotope.state import DONE, VECTOR
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.ir.nodes import Vector
from starreach.ir.packed import TERM, OpKind, Packed
from starreach.ir.packing import pack
from starreach.jit.linking import address_of
from starreach.properties.linear import Property
from starreach.relaxations.binary import WORKSPACE
from starreach.relaxations.functions import TWO, Fn, Fn2
from starreach.relaxations.vectors import Primitive

#: For each type of generators, where the kernels are that `advance` calls.
_addresses: dict[np.dtype[np.floating], tuple[int, int]] = {}


class CellBounds(NamedTuple):
    """What a pass has found out about some clauses.

    Attributes:
        clauses: Their indices.
        lower: A lower bound on each of them in each cell, [clause, *cells along each axis].
        estimate: Their margins at the nodes with no deviation, [clause, node].
    """

    clauses: Ints
    lower: Floats
    estimate: Floats


def _roles(packed: Packed, head: int, noisy: Bools) -> Array:
    """Choose which operations have local values, and return their ROLE records.

    Radii cannot cancel, so a local value goes through a matrix with negative entries only straight
    from the parameters, or on its way to a magnitude. That keeps a front end local to its log.

    Args:
        packed: The program.
        head: The number of its operations that work on a set's parameters.
        noisy: For each input, whether it has a noise symbol.
    """
    ops, terms, count = packed.ops, packed.terms, len(packed.ops)
    readers = np.repeat(np.arange(count), ops["read_count"])
    loaded = ops["kind"][readers] == OpKind.LOAD
    barred = ops["kind"] == OpKind.VECTOR
    barred[readers[loaded][noisy[packed.reads[loaded]]]] = True
    pairs = readers[~loaded] * count + packed.slots["owner"][packed.reads[~loaded]]
    readers, writers = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], count)
    magnitude = (ops["kind"] == OpKind.ELEMENTWISE) & np.isin(
        ops["function"], [Fn.SQUARE, Fn2.HYPOT]
    )
    signed, past_head, other_reader = np.zeros((3, count), np.bool_)
    signed[np.repeat(np.arange(count), ops["term_count"])[terms["signed"] * terms["width"] > 0]] = (
        True
    )
    past_head[readers[writers >= head]] = other_reader[writers[~magnitude[readers]]] = True
    other_reader[packed.slots["owner"][packed.outputs]] = True
    local = (~(barred | (signed & past_head & other_reader))).tolist()
    for reader, writer in zip(readers.tolist(), writers.tolist(), strict=True):
        local[reader] &= local[writer]
    roles = np.zeros(count, ROLE)
    roles["local"] = local
    roles["in_zonotope"] = ~roles["local"]
    roles["in_zonotope"][writers[~roles["local"][readers]]] = True
    roles["in_zonotope"][packed.slots["owner"][packed.outputs]] = True
    return roles


def _deviation_program(packed: Packed, local: Bools) -> Packed:
    """Lay out the program of the deviations, whose slopes and slacks a pass fills in.

    An elementwise function becomes a diagonal term for each operand, and a local operation has no
    terms at all.
    """
    ops, slots = packed.ops.copy(), packed.slots.copy()
    slots["bias"] = slots["bias_size"] = slots["slack"] = slots["shared"] = 0
    slots["floor"] = -np.inf
    bent = np.flatnonzero(ops["kind"] == OpKind.ELEMENTWISE)
    terms = np.zeros((len(bent), 2), TERM)
    terms["reads"] = ops["reads"][bent, None] + ops["size"][bent, None] * [0, 1]
    terms["weights"], terms["signed"] = len(packed.weights) + packed.widest * np.arange(2), 1
    ops["terms"][bent] = len(packed.terms) + 2 * np.arange(len(bent))
    ops["term_count"][bent] = 1 + (ops["function"][bent] >= TWO)
    ops["kind"][bent] = ops["kind"][local] = OpKind.AFFINE
    ops["term_count"][local] = ops["read_count"][local] = ops["dense"][local] = 0
    return packed._replace(
        ops=ops,
        slots=slots,
        terms=np.concatenate([packed.terms, terms.ravel()]),
        weights=np.concatenate([packed.weights, np.zeros(2 * packed.widest)]),
    )


def _cell_minima(x: Floats) -> Floats:
    """Return the least corner of each cell, for nodes [row, *nodes along each axis]."""
    for axis in range(1, x.ndim):
        lead = (slice(None),) * axis
        x = np.minimum(x[(*lead, slice(1, None))], x[(*lead, slice(-1))])
    return x


class MeshPass:
    """Bounds one problem on any number of meshes, one at a time.

    Args:
        problem: The problem, whose program must not be fused.
        axes: The parameters along which the meshes run. The others keep their whole range.

    Attributes:
        phasors: The axes of each amplitude and its phase. Along such a phase, a mesh follows the
            chords of the circle. So it holds amplitudes only up to its last tick times the cosine
            of half the phase's longest step, which must be under π.
        mesh: The state of the latest pass.
        zonotope: The zonotope of its deviations.
    """

    def __init__(self, problem: Problem, axes: Ints) -> None:
        program, prop, listed = problem.program, problem.prop, axes.tolist()
        self._program, self._packed, self._prop = program, pack(program), prop
        packed, atoms = self._packed, np.arange(len(prop.bias))
        sources, inputs = problem_sources(problem), np.zeros(problem.box.lower.size, INPUT)
        sources[axes], centre = 0, sources["centre"]
        inputs["axis"], inputs["centre"], inputs["radius"] = NO_AXIS, centre, sources["own"]
        inputs["axis"][axes], varies = np.arange(len(axes)), sources["own"] != 0
        sources["lower"] = np.where(varies, down(sources["lower"] - centre), 0.0)
        sources["upper"] = np.where(varies, up(sources["upper"] - centre), 0.0)
        sources["centre"], self._sources = 0.0, sources
        noisy = np.zeros(len(inputs), np.bool_)
        noisy[problem.free], noisy[axes] = True, False
        roles, self.phasors = _roles(packed, program.parameter_ops, noisy), []
        if all(p in listed for pair in problem.phasors for p in pair) and roles["local"][0]:
            self.phasors = [(listed.index(a), listed.index(b)) for a, b in problem.phasors]
        if self.phasors:
            head = packed.ops[: program.parameter_ops]
            waves = np.isin(head["function"], [Fn.COS, Fn.SIN])
            roles["polygon"][: len(head)] = waves & (head["kind"] == OpKind.ELEMENTWISE)
        # The zonotope bounds the deviation of each atom, as if that were a clause.
        self._atoms = Clauses(program, Property(prop.weight, np.zeros(len(atoms)), atoms))
        self._first_atoms = np.searchsorted(prop.clause, np.arange(prop.clause_count + 1))
        self._ready = np.maximum.reduceat(self._atoms.table.ready, self._first_atoms[:-1])
        self._pauses = np.unique(self._atoms.table.ready)
        self._deviations = _deviation_program(self._atoms.packed, roles["local"])
        self._vectors = np.flatnonzero(packed.ops["kind"] == OpKind.VECTOR).tolist()
        self._reduces = problem.has_few_parameters and ellipsoidal_reduction.pays(packed)
        control = np.zeros(1, CONTROL)
        limits = model_limits(program, problem.settings.arithmetic)
        control["model_unit"], control["model_tiny"] = limits
        control["symbol_share"] = HEURISTICS.mesh_symbol_share
        control["blow_up"] = HEURISTICS.mesh_blow_up
        self._memory, none = np.empty(0), np.empty((0, 0))
        self.mesh = Mesh(
            control=control,
            roles=roles,
            values=np.empty(len(packed.slots), VALUE),
            slots=np.arange(len(packed.slots)),
            inputs=inputs,
            nodes=none,
            radii=none,
            coordinates=none,
            strides=axes,
            inner=none,
            magnitudes=np.abs(packed.weights),
            scratch=none,
            operands=np.empty(2 * packed.widest),
            workspace=np.empty(WORKSPACE),
        )

    def _lay_out(self, ticks: Sequence[Floats]) -> tuple[int, ...]:
        """Put the mesh's nodes at these ticks, and return how many there are along each axis."""
        shape, rows = tuple(map(len, ticks)), int(self._packed.homes.max()) + 1
        indices = np.indices(shape).reshape(len(shape), -1)
        if self._memory.size < 2 * rows * (count := indices.shape[1]):
            self._memory = np.empty(2 * rows * count)
        nodes, radii = self._memory[: 2 * rows * count].reshape(2, rows, count)
        self.mesh = self.mesh._replace(
            nodes=nodes,
            radii=radii,
            coordinates=np.array([each[at] for each, at in zip(ticks, indices, strict=True)]),
            strides=count // np.cumprod(shape),
            inner=(indices < np.array(shape)[:, None] - 1).astype(np.float64),
            scratch=np.empty((SCRATCH_ROWS, count)),
        )
        return shape

    def _at_nodes(self, clauses: Ints) -> tuple[Ints, Ints, Floats, Floats]:
        """Evaluate the atoms of these clauses at the nodes.

        Returns:
            The atoms, where each clause starts among them, their values as [atom, node], and a
            bound on the rounding of each.
        """
        table, counts = self._atoms.table, np.diff(self._first_atoms)[clauses]
        atoms = runs(self._first_atoms[clauses], counts)
        lengths = np.diff(table.terms)[atoms]
        terms = runs(table.terms[atoms], lengths)
        slots, weights = table.slots[terms], table.weights[terms]
        matrix = csr_array(
            (weights, self._packed.homes[slots], np.r_[0, np.cumsum(lengths)]),
            shape=(len(atoms), len(self.mesh.nodes)),
        )
        bias, sizes = self._prop.bias[atoms], np.abs(weights) * self.mesh.values["size"][slots]
        size = np.bincount(np.repeat(np.arange(len(atoms)), lengths), sizes, len(atoms))
        rounding = gamma(int(lengths.max()) + 4) * (size + np.abs(bias)) + TINY
        return atoms, np.cumsum(counts) - counts, matrix @ self.mesh.nodes + bias[:, None], rounding

    @np.errstate(all="ignore")
    def probe(self, ticks: Sequence[Floats], clauses: Ints) -> tuple[list[Floats], Floats]:
        """Evaluate the program at the nodes of a mesh. Nothing here is a proof.

        Returns:
            For each axis, how much the slopes of the program's functions change between each tick
            and the next, as a share of their size. That is a root mean square over the operations,
            as [whether they are local, tick]. Then the margins, as [clause, node].
        """
        shape, homes, start = self._lay_out(ticks), self._packed.homes, 0
        mesh, end = self.mesh, int(self._ready[clauses].max())
        changes, squares = np.empty(mesh.inner.shape), np.zeros((2, *mesh.inner.shape))
        for stop in (*(i for i in self._vectors if i < end), end):
            measure(self._packed, mesh, np.arange(start, stop), changes, squares)
            if stop < end:
                op, first, start = self._program.ops[stop], self._program.first[stop], stop + 1
                assert isinstance(op, Vector)
                assert isinstance(op.function, Primitive)
                x, y = (np.moveaxis(mesh.nodes[homes[side]], -1, 0) for side in (op.left, op.right))
                out = op.function.value(x, y).reshape(len(x), -1)
                mesh.nodes[homes[first : first + op.size]] = out.T
        _, starts, atoms, _ = self._at_nodes(clauses)
        bent = self._packed.ops["kind"][:end] == OpKind.ELEMENTWISE
        counts = np.bincount(mesh.roles["local"][:end][bent], minlength=2).clip(1)
        squares = np.nan_to_num(squares / counts[:, None, None], posinf=0.0).reshape(2, -1, *shape)
        along = [np.moveaxis(squares[:, k], k + 1, 1)[:, :-1] for k in range(len(shape))]
        steps = [np.sqrt(each.reshape(2, each.shape[1], -1).mean(axis=2)) for each in along]
        return steps, np.maximum.reduceat(atoms, starts)

    def _advance(self, stop: int, deadline: Deadline) -> bool:
        """Run the operations before `stop`. False means that the pass has ended early."""
        forward, work, mesh = self.zonotope, self._packed.work, self.mesh
        addresses = _addresses[forward.state.arena.dtype]
        while forward.op < stop and not (forward.failed or deadline.passed):
            pause = int(np.searchsorted(work, work[forward.op] + HEURISTICS.deadline_stride))
            # An output's deviation lives only until its atoms are ready, so they are bounded then.
            pause = min(pause, int(self._pauses[np.searchsorted(self._pauses, forward.op + 1)]))
            status = advance(self._packed, self._deviations, forward.state, mesh, addresses, pause)
            if status == VECTOR:
                op, first = self._program.ops[forward.op], self._program.first[forward.op]
                assert isinstance(op, Vector)
                function = DeviationFunction(op, first, mesh, self._packed.homes)
                forward.replaced[forward.op] = replace(op, function=function)
            if status == BLOWN_UP:
                return False
            if status == DONE:
                forward.run(pause)
            else:
                forward.serve(status)
        return forward.op >= stop and forward.run(stop)

    def bounds(
        self, ticks: Sequence[Floats], clauses: Ints, deadline: Deadline
    ) -> Iterator[CellBounds]:
        """Run one pass, and yield bounds on these clauses as their outputs become ready.

        It ends early if time runs out, a value overflows or the deviations blow up.
        """
        shape, program = self._lay_out(ticks), self._program
        kind = ellipsoidal_reduction.EllipsoidalPass if self._reduces else ZonotopePass
        vars(self).pop("zonotope", None)  # This hands its arena on to the new one.
        forward = self.zonotope = kind(
            program,
            self._sources,
            dtype=generator_types(program)[0],
            clauses=self._atoms,
            packed=self._deviations,
        )
        forward.state.control["parameter_ops"], self.mesh.control["transformed"] = 0, -1
        if (dtype := forward.state.arena.dtype) not in _addresses:
            _addresses[dtype] = (
                address_of(transform, self._packed, self._deviations, self.mesh, 0),
                address_of(run, self._deviations, forward.state, 0, False),
            )
        clauses = clauses[np.argsort(self._ready[clauses], kind="stable")]
        for group in np.split(clauses, np.flatnonzero(np.diff(self._ready[clauses])) + 1):
            if not self._advance(int(self._ready[group[0]]), deadline):
                return
            with np.errstate(all="ignore"):
                atoms, starts, values, rounding = self._at_nodes(group)
                lower = values + down(forward.lower[atoms] - rounding)[:, None]
                lower = np.where(np.isfinite(lower), down(lower), -np.inf)
            cells = np.maximum.reduceat(_cell_minima(lower.reshape(-1, *shape)), starts)
            yield CellBounds(group, cells, np.maximum.reduceat(values, starts))
