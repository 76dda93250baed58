"""From a graph as it was written to the fused program that engines run."""

from dataclasses import replace
from typing import Any

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Ints
from starreach.graph.bands import fuse_bands
from starreach.graph.draft import Draft
from starreach.graph.gates import fuse_gates
from starreach.graph.nodes import Graph, Linear, Unary
from starreach.graph.ops import Affine, Load, Op, Program, reads
from starreach.graph.pieces import Piece, cut
from starreach.relaxations.functions import Fn


def _fused(graph: Graph, bands: bool) -> Draft:
    draft, start = Draft(graph), graph.input_size
    digests: dict[int, Any] = {}
    squared = False
    for node, draft.source in zip(graph.nodes, graph.sources, strict=True):
        if bands and squared and isinstance(node, Linear):
            parts = list(fuse_bands(draft, node, digests))
        else:
            parts = [fuse_gates(draft, node)]  # type: ignore[list-item]
        for part in parts:
            squared |= isinstance(part, Unary) and part.function == Fn.SQUARE
            draft.add(part, start)
            start += part.size
    return draft


def _in_time_order(pieces: list[Piece], outputs: Ints, size: int) -> list[Piece]:
    """Depth first from the outputs, the latest node first.

    A step's state then comes before its input, so each input is loaded just before its first use
    and values are forgotten soon after they are made.
    """
    owner = np.zeros(size, np.int64)
    for i, piece in enumerate(pieces):
        owner[piece.out] = i

    def needs(slots: Ints) -> list[int]:
        return sorted(set(owner[slots].tolist()), key=lambda i: (pieces[i].rank, -i))

    order, seen = [], set()
    stack = [(-1, needs(outputs.ravel()))]
    while stack:
        if not stack[-1][1]:
            order.append(stack.pop()[0])
        elif (i := stack[-1][1].pop()) not in seen:
            seen.add(i)
            stack.append((i, needs(reads(pieces[i].op))))
    return [pieces[i] for i in order[:-1]]


def _renumbered(op: Op, slot: Ints) -> Op:
    if isinstance(op, Affine):
        return Affine(tuple((weight, slot[x]) for weight, x in op.terms), op.bias, op.bias_size)
    return op if isinstance(op, Load) else replace(op, x=slot[op.x])


def _lower(graph: Graph, outputs: Ints, bands: bool) -> Program:
    draft = _fused(graph, bands)
    pieces = _in_time_order(cut(draft, outputs), outputs, draft.size)
    first = np.cumsum([0, *(piece.op.size for piece in pieces)])
    slot = np.zeros(draft.size, np.int64)
    slot[np.concatenate([piece.out for piece in pieces])] = np.arange(first[-1])
    return Program(
        graph.input_shape,
        tuple(_renumbered(piece.op, slot) for piece in pieces),
        tuple(draft.sources[piece.rank] if piece.rank >= 0 else "input" for piece in pieces),
        first,
        np.asarray(slot[outputs]),
    )


def lower(graph: Graph, *, logits: bool = True, bands: bool = True) -> Program:
    """The program for a graph's logits, or for its output. `bands=False` squares bin by bin."""
    key = (logits or graph.head is None, bands)
    if key not in graph.programs:
        with clock.paused():
            graph.programs[key] = _lower(graph, graph.logits if logits else graph.output, bands)
    program: Program = graph.programs[key]
    return program
