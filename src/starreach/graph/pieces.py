"""Cuts a draft into operations about one time step wide, and merges their affine parts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.graph.draft import Draft, Step
from starreach.graph.nodes import Binary, Linear, Sum, Unary
from starreach.graph.ops import Affine, Energy, Load, Op, reads

#: An elementwise function of n inputs costs n² generators, so inputs are loaded in short runs.
WIDEST_LOAD = 256
MAX_TERMS = 8
#: The most sums that one operation stands for, which bounds the roundings in its bias.
MAX_MERGED = 12
UNREAD = -1


@dataclass(frozen=True, eq=False)
class Piece:
    """An operation that writes the draft's slots `out`. `rank` orders the nodes they came from."""

    op: Op
    out: Ints
    rank: int


def _readers(draft: Draft, outputs: Ints) -> tuple[Ints, Ints]:
    """For each slot, a label of the first matrix product that needs it, and its number of uses."""
    reader = np.full(draft.size, UNREAD)
    reader[outputs] = draft.size
    used = [outputs.ravel()]
    for node, start in zip(draft.nodes[::-1], draft.starts[::-1], strict=True):
        labels = reader[start : start + node.size]
        if isinstance(node, Linear | Energy):
            frames = np.atleast_2d(node.x)
            rows = np.flatnonzero((labels != UNREAD).reshape(len(frames), -1).any(axis=1))[::-1]
            x, labels = frames[rows], start + rows[:, None]
        else:
            x, labels = node.x[..., labels != UNREAD], labels[labels != UNREAD]
        reader[x] = labels
        used.append(x.ravel())
    return reader, np.bincount(np.concatenate(used), minlength=draft.size)


def _groups(labels: Ints) -> list[Ints]:
    """The places of each distinct label."""
    if (labels == labels[0]).all():
        return [np.arange(len(labels))]
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


class _Cutter:
    def __init__(self, draft: Draft, outputs: Ints) -> None:
        self.reader, self.uses = _readers(draft, outputs)
        self.pieces: list[Piece] = []
        self.depth: Counter[int] = Counter()
        self.owner = np.zeros(draft.size, np.int64)
        self.place = np.zeros(draft.size, np.int64)
        self._row_subsets: dict[tuple[int, bytes], tuple[Floats, Floats]] = {}

    def add(self, op: Op, out: Ints, rank: int) -> None:
        self.owner[out], self.place[out] = len(self.pieces), np.arange(len(out))
        self.pieces.append(Piece(op, out, rank))

    def rows(self, op: Affine, rows: Ints) -> Affine:
        """Some rows of an operation. Steps that take the same rows still share one matrix."""
        if len(rows) == op.size and (rows[1:] > rows[:-1]).all():
            return op
        terms = []
        for weight, x in op.terms:
            if weight.ndim == 1:
                terms.append((weight[rows], x[rows]))
                continue
            if (key := (id(weight), rows.tobytes())) not in self._row_subsets:
                self._row_subsets[key] = weight, weight[rows]
            terms.append((self._row_subsets[key][1], x))
        return Affine(tuple(terms), op.bias[rows], op.bias_size[rows])

    def merged(self, node: Sum, places: Ints) -> Affine:
        """A sum, with the terms of each affine operand that nothing else uses written into it."""
        terms: list[tuple[Floats, Ints]] = []
        bias = node.bias[places]
        size, depth = np.abs(bias), 1
        for scale, x in zip(node.scale[:, places], node.x[:, places], strict=True):
            inner = self.pieces[self.owner[x[0]]].op
            if (
                isinstance(inner, Affine)
                and len(terms) + len(inner.terms) + len(node.x) <= MAX_TERMS
                and depth + self.depth[self.owner[x[0]]] <= MAX_MERGED
                and (scale == 1).all()
                and (self.uses[x] == 1).all()
                and (self.owner[x] == self.owner[x[0]]).all()
            ):
                inner = self.rows(inner, self.place[x])
                terms += inner.terms
                depth += self.depth[self.owner[x[0]]]
                bias, size = bias + inner.bias, size + inner.bias_size
            else:
                terms.append((scale, x))
        self.depth[len(self.pieces)] = depth
        return Affine(tuple(terms), bias, size)

    def cut(self, node: Step, out: Ints) -> Iterator[tuple[Op, Ints]]:
        needed = self.reader[out] != UNREAD
        if not needed.any():
            return
        if isinstance(node, Energy):
            yield node, out
        elif isinstance(node, Linear):
            zero, rows = np.zeros(len(node.weight)), out.reshape(len(node.x), -1)
            for r in np.flatnonzero(needed.reshape(rows.shape).any(axis=1)):
                yield Affine(((node.weight, node.x[r]),), zero, zero), rows[r]
        else:
            alive = np.flatnonzero(needed)
            labels = np.zeros(len(alive), np.int64)
            for x in np.atleast_2d(node.x):
                labels = labels * 1_000_003 + self.owner[x[alive]]
            for group in _groups(labels):
                places = alive[group]
                if isinstance(node, Sum):
                    yield self.merged(node, places), out[places]
                else:
                    yield replace(node, x=node.x[..., places]), out[places]

    def trimmed(self, piece: Piece, needed: Bools) -> Piece:
        """The piece without the rows that were merged into others, or that nothing needs."""
        op, rows = piece.op, np.flatnonzero(needed)
        if isinstance(op, Affine):
            return Piece(self.rows(op, rows), piece.out[rows], piece.rank)
        if isinstance(op, Unary | Binary):
            return Piece(replace(op, x=op.x[..., rows]), piece.out[rows], piece.rank)
        return piece


def cut(draft: Draft, outputs: Ints) -> list[Piece]:
    """The pieces that the outputs need, in an order of evaluation."""
    cutter = _Cutter(draft, outputs)
    for group in _groups(cutter.reader[: draft.input_size]):
        for start in range(0, len(group), WIDEST_LOAD):
            positions = group[start : start + WIDEST_LOAD]
            cutter.add(Load(positions), positions, -1)
    for rank, (node, start) in enumerate(zip(draft.nodes, draft.starts, strict=True)):
        for op, out in cutter.cut(node, np.arange(start, start + node.size)):
            cutter.add(op, out, rank)
    needed = np.zeros(draft.size, np.bool_)
    needed[outputs] = True
    kept = []
    for piece in cutter.pieces[::-1]:
        if (wanted := needed[piece.out]).any():
            kept.append(piece if wanted.all() else cutter.trimmed(piece, wanted))
            needed[reads(kept[-1].op)] = True
    return kept[::-1]
