"""Lowering: from a graph as its author wrote it to the program that the abstract domains run.

It fuses patterns of nodes, cuts the result into pieces about one time step wide, and orders those
so that each value dies soon after it is made. A repeated step is lowered once and then copied.
docs/lowering.md describes the stages.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Ints
from starreach.ir.bands import fuse_bands
from starreach.ir.draft import Copies, Draft
from starreach.ir.gates import fuse_gates
from starreach.ir.nodes import Graph, Linear, Node, Unary
from starreach.ir.ops import Load, Program, ProgramWriter, reads
from starreach.ir.pieces import Copy, Piece, cut
from starreach.ir.vectors import fuse_vectors, sums_of_norms
from starreach.relaxations.functions import Fn


def _fused(graph: Graph, bands: bool, real: bool) -> Draft:
    """Run the fusion passes over the graph's nodes. The arguments are those of `lower`."""
    draft, start = Draft(graph), graph.input_size
    repeats = {repeat.first: repeat for repeat in graph.repeats}
    digests: dict[int, Any] = {}
    squared, i, norms = False, 0, sums_of_norms(graph)
    while i < len(graph.nodes):
        clock.check()
        node, draft.source = graph.nodes[i], graph.sources[i]
        if repeat := repeats.get(i):
            step, copies = repeat.step, len(repeat.x)
            if (key := ("draft", bands, real)) not in step.programs:
                step.programs[key] = _fused(step, bands, real)
            draft.cancels |= step.programs[key].cancels
            size = copies * (step.starts[-1] - step.input_size)
            draft.add(Copies(step.programs[key], repeat.x, size), start)
            start, i = start + size, i + copies * len(step.nodes)
            continue
        if bands and squared and isinstance(node, Linear) and i not in norms:
            parts: Sequence[Node] = fuse_bands(draft, node, digests)
        else:
            parts = [(bands and fuse_vectors(draft, node, real)) or fuse_gates(draft, node)]
        for part in parts:
            squared |= isinstance(part, Unary) and part.function == Fn.SQUARE
            draft.add(part, start)
            start += part.size
        i += 1
    return draft


def _in_time_order(pieces: list[Piece], outputs: Ints, size: int) -> list[Piece]:
    """Sort the pieces that the outputs need, depth first, and drop the others.

    The search visits the latest node first, and its earliest piece. A step's state then comes
    before its input, so each input is loaded just before its first use and values are forgotten
    soon after they are made.
    """
    pieces = [pieces[i] for i in np.argsort([-piece.rank for piece in pieces], stable=True)[::-1]]
    count, owner = len(pieces), np.zeros(size, np.int64)
    sizes = [len(piece.out) for piece in pieces]
    owner[np.concatenate([piece.out for piece in pieces])] = np.repeat(np.arange(count), sizes)
    operands = [op.x[op.part.inputs] if isinstance(op, Copy) else reads(op) for op, *_ in pieces]
    operands.append(outputs.ravel())  # read by one more piece, where the search starts
    edges = owner[np.concatenate(operands)]
    edges += np.repeat(np.arange(count + 1) * count, [len(x) for x in operands])
    readers, read = np.divmod(np.unique(edges[np.diff(edges, prepend=-1) != 0]), count)
    # Piece i still has to visit needs[starts[i] : ends[i]], from the end.
    bounds = np.searchsorted(readers, np.arange(count + 2)).tolist()
    needs, starts, ends = read.tolist(), bounds[:-1], bounds[1:]
    order, seen, stack = [], [False] * count, [count]
    while stack:
        if ends[i := stack[-1]] == starts[i]:
            order.append(stack.pop())
            continue
        ends[i] -= 1
        if not seen[needed := needs[ends[i]]]:
            seen[needed] = True
            stack.append(needed)
    return [pieces[i] for i in order[:-1]]


class _Body:
    """A step's program without its loads, which each copy replaces by the slots that it reads."""

    def __init__(self, copy: Copy) -> None:
        step, outputs = copy.step, copy.part.outputs
        if (key := outputs.tobytes()) not in step.programs:
            step.programs[key] = _program(step, outputs)
        program = step.programs[key]
        loads = [op.positions for op in program.ops if isinstance(op, Load)]
        computes = [not isinstance(op, Load) for op in program.ops]
        self.ops = list(compress(program.ops, computes))
        self.sources = list(compress(program.sources, computes))
        self.positions = np.concatenate([np.empty(0, np.int64), *loads])
        computed = np.repeat(computes, np.diff(program.first))
        self.loaded, self.outputs = np.flatnonzero(~computed), program.outputs
        #: Each slot's place among the computed ones.
        self.places = np.cumsum(computed) - 1


def _program(draft: Draft, outputs: Ints) -> Program:
    """Cut and order a draft, and number its slots afresh."""
    writer, slot = ProgramWriter(), np.zeros(draft.size, np.int64)
    bodies: dict[int, _Body] = {}
    for op, out, rank, _ in _in_time_order(cut(draft, outputs), outputs, draft.size):
        clock.check()
        if isinstance(op, Copy):
            body = bodies.get(rank) or bodies.setdefault(rank, _Body(op))
            own = writer.size + body.places
            own[body.loaded] = slot[op.x[body.positions]]
            for each, writer.source in zip(body.ops, body.sources, strict=True):
                writer.append(each.renumbered(own))
            slot[out] = own[body.outputs]
        else:
            writer.source = draft.sources[rank] if rank >= 0 else "input"
            slot[out] = writer.copy(op, slot)
    return writer.program(draft.input_shape, slot[outputs], fused_scale=1.0)


def lower(graph: Graph, *, logits: bool = True, bands: bool = True, real: bool = False) -> Program:
    """Return the program for a graph. It is made once, and kept on the graph.

    Args:
        graph: The model at one input shape.
        logits: Whether to stop before a trailing softmax or sigmoid.
        bands: Whether to fuse vector operations. They serve only bounds, so a program that is to be
            evaluated needs False.
        real: Whether the model runs over the reals, so that its own rounding need not be covered.
    """
    key = (logits or graph.head is None, bands)
    if (key, real) not in graph.programs:
        with clock.paused():
            draft = _fused(graph, bands, real)
            program = _program(draft, graph.logits if logits else graph.output)
            for each in [real] if draft.cancels else [False, True]:
                graph.programs[key, each] = program
    lowered: Program = graph.programs[key, real]
    return lowered
