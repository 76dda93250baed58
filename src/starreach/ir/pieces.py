"""Cuts a draft into operations about one time step wide, and merges their affine parts.

A graph's node may span a whole sequence. Small pieces let a pass run step by step and forget each
step's values, and let a pixel of a convolution carry only its own noise symbols. A bias or a sum is
merged into the product before it where nothing else reads that product.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Bools, Floats, Ints
from starreach.ir.draft import UNREAD, Copies, Draft, StepDemand, demand
from starreach.ir.nodes import Binary, Linear, Sum, Unary, Vector
from starreach.ir.ops import Affine, Load, Op
from starreach.ir.sparsity import Block, Diagonals, cheaper_form

#: An elementwise function of n inputs costs n² generators, so inputs are loaded in short runs.
WIDEST_LOAD = 256
#: Attention needs every step at once, so there rows go together, up to this many values.
WIDEST_VECTOR, FEWEST_ROWS = 256, 4
#: Each piece of a product reads all of its right operand, which so many rows make up for.
ROWS_OF_A_PRODUCT = 32
MAX_TERMS = 8
#: The most sums that one operation stands for, which bounds the roundings in its bias.
MAX_MERGED = 12

Terms = tuple[tuple[Floats, Ints], ...]


@dataclass(frozen=True, eq=False)
class Copy:
    """One copy of a step, which reads the slots x and gives the slots `part.outputs` of its own."""

    step: Draft
    part: StepDemand
    x: Ints


class Piece(NamedTuple):
    """An operation that writes the draft's slots `out`. `rank` orders the nodes they came from."""

    op: Op | Copy
    out: Ints
    rank: int
    #: How many sums were merged into it.
    sums: int = 0


def _grouped(labels: Ints) -> tuple[Ints, list[int]]:
    """Return an order that brings equal labels together, and where its groups start and end."""
    order = np.argsort(labels, kind="stable")
    labels = labels[order]
    return order, [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist(), len(order)]


class _Cutter:
    """Cuts each kind of node. Its methods take the node, its slots `out` and its index `rank`."""

    def __init__(self, draft: Draft, outputs: Ints) -> None:
        self.demand = demand(draft, outputs)
        self.pieces: list[Piece] = []
        # For each slot: its piece, its row there, whether that row is kept, and if it is always 0.
        self.owner = np.zeros(draft.size, np.int64)
        self.place = np.zeros(draft.size, np.int64)
        self.needed = self.demand.reader != UNREAD
        self.zero: Bools | None = None
        self._forms: dict[int, Diagonals | list[Block] | None] = {}
        self._submatrices: dict[tuple[int, int, bytes], tuple[Floats, Floats]] = {}

    def add(
        self,
        ops: Iterable[Op | Copy],
        out: Ints,
        bounds: list[int],
        rank: int,
        sums: list[int] | None = None,
    ) -> None:
        """Add a piece for each operation. Piece k writes out[bounds[k] : bounds[k + 1]]."""
        first, count = len(self.pieces), len(bounds) - 1
        for op, (start, end), merged in zip(
            ops, pairwise(bounds), sums or [0] * count, strict=True
        ):
            self.pieces.append(Piece(op, out[start:end], rank, merged))
        if count == 1:
            self.owner[out], self.place[out] = first, np.arange(len(out))
        else:
            sizes = np.diff(bounds)
            self.owner[out] = np.repeat(np.arange(first, first + count), sizes)
            self.place[out] = np.arange(len(out)) - np.repeat(bounds[:-1], sizes)

    def add_rows(self, ops: Iterable[Op | Copy], out: Ints, rank: int) -> None:
        """Add a piece for each row of `out`."""
        self.add(ops, out.ravel(), list(range(0, out.size + 1, out.shape[1])), rank)

    def submatrix(self, weight: Floats, kept: Ints, axis: int) -> Floats:
        """Return some rows or columns. Steps that take the same ones still share one matrix."""
        if (key := (id(weight), axis, kept.tobytes())) not in self._submatrices:
            self._submatrices[key] = weight, weight.take(kept, axis)
        return self._submatrices[key][1]

    def rows(self, op: Affine, rows: Ints) -> Affine:
        """Return the operation that computes only these results."""
        terms = [
            (weight[rows], x[rows]) if weight.ndim == 1 else (self.submatrix(weight, rows, 0), x)
            for weight, x in op.terms
        ]
        return Affine(tuple(terms), op.bias[rows], op.bias_size[rows], op.whole)

    def loads(self, size: int) -> None:
        """Add the loads, with inputs that the same product reads first kept together."""
        order, groups = _grouped(self.demand.reader[:size])
        bounds = [*(k for a, b in pairwise(groups) for k in range(a, b, WIDEST_LOAD)), size]
        self.add((Load(order[a:b]) for a, b in pairwise(bounds)), order, bounds, -1)

    def copies(self, node: Copies, out: Ints, rank: int) -> None:
        """Add a piece for each copy of a repeated step."""
        part = self.demand.parts[rank]
        out = out.reshape(len(node.x), -1)[:, part.outputs - node.step.input_size]
        self.add_rows((Copy(node.step, part, x) for x in node.x), out, rank)

    def products(self, node: Linear, out: Ints, rank: int) -> None:
        """Add a piece for each row of x, and for each block of a sparse matrix."""
        out = out.reshape(len(node.x), -1)
        rows = np.flatnonzero(self.needed[out].any(axis=1))
        weight, xs, out = node.weight, node.x[rows], out[rows]
        if id(weight) not in self._forms:
            self._forms[id(weight)] = cheaper_form(weight)
        # Without some of its rows, a sparse form might not read every column.
        form = self._forms[id(weight)] if self.needed[out].all() else None
        if isinstance(form, Diagonals):
            terms = [tuple(zip(form.scales, x[form.columns], strict=True)) for x in xs]
            self.add_affine(terms, out, rank)
            return
        for block in form or [Block(slice(None), slice(None), weight)]:
            terms = self.unpadded(block.matrix, xs[:, block.columns])
            self.add_affine(terms, out[:, block.rows], rank)

    def vectors(self, node: Vector, out: Ints, rank: int, widest: int) -> None:
        """Add a piece for each run of the needed rows, of about `widest` values."""
        out = out.reshape(node.shape)
        rows = np.flatnonzero(self.needed[out].any(axis=1))
        together = max(widest // max(node.shape[1], node.x.shape[-1]), FEWEST_ROWS if widest else 1)
        together = max(together, ROWS_OF_A_PRODUCT) if node.columns else together
        for run in np.array_split(rows, -(-len(rows) // together)):
            self.add([node.rows(run)], out[run].ravel(), [0, out[run].size], rank)

    def add_affine(self, terms: list[Terms], out: Ints, rank: int) -> None:
        no_bias = np.zeros(out.shape[1])
        self.add_rows((Affine(each, no_bias, no_bias) for each in terms), out, rank)

    def unpadded(self, weight: Floats, xs: Ints) -> list[Terms]:
        """Return the terms of weight @ x for each x, less the columns that meet zero padding."""
        terms: list[Terms] = [((weight, x),) for x in xs]
        if self.zero is not None:
            padding = self.zero[xs]
            for r in np.flatnonzero(padding.any(axis=1)).tolist():
                kept = np.flatnonzero(~padding[r])
                terms[r] = ((self.submatrix(weight, kept, 1), xs[r, kept]),) if len(kept) else ()
        return terms

    def elementwise(self, node: Sum | Unary | Binary, out: Ints, rank: int) -> None:
        """Add a piece for each group of results whose operands come from the same pieces."""
        places = np.flatnonzero(self.needed[out])
        x = node.x if len(places) == len(out) else node.x.take(places, -1)
        owners, bounds = np.atleast_2d(self.owner[x]), [0, len(places)]
        if (owners != owners[:, :1]).any():
            labels = owners[0]
            for row in owners[1:]:
                labels = labels * 1_000_003 + row
            order, bounds = _grouped(labels)
            if (order[1:] < order[:-1]).any():
                places, x, owners = places[order], x.take(order, -1), owners.take(order, -1)
        if isinstance(node, Sum):
            self.sums(node, places, x, owners, bounds, out[places], rank)
        else:
            ops = (node.with_operands(x[..., a:b]) for a, b in pairwise(bounds))
            self.add(ops, out[places], bounds, rank)

    def sums(
        self,
        node: Sum,
        places: Ints,
        x: Ints,
        owners: Ints,
        bounds: list[int],
        out: Ints,
        rank: int,
    ) -> None:
        """Add the pieces of a sum, and merge in each affine operand that nothing else reads.

        Args:
            node: The sum.
            places: Its needed results, in the order of their groups.
            x: Their operands, [term, result].
            owners: The piece that writes each operand.
            bounds: Where the groups start and end.
            out: The slots of the results.
            rank: The index of the node.
        """
        scale, biases, starts = node.scale.take(places, 1), node.bias[places], bounds[:-1]
        if not len(x) and not biases.all():
            self.zero = np.zeros(len(self.owner), np.bool_) if self.zero is None else self.zero
            self.zero[out] = biases == 0

        def throughout(holds: Bools) -> list[list[bool]]:
            """For each group and term, whether this holds in all of the group."""
            return np.logical_and.reduceat(holds, starts, axis=1).T.tolist()  # type: ignore[no-any-return]

        sizes = np.diff(bounds)
        first_owners, own_rows = owners[:, starts], np.arange(len(out)) - np.repeat(starts, sizes)
        sole = throughout(
            (scale == 1)
            & (self.demand.uses[x] == 1)
            & (owners == np.repeat(first_owners, sizes, axis=1))
        )
        in_order = throughout(self.place[x] == own_rows) if any(map(any, sole)) else sole
        padding = None if self.zero is None else throughout(self.zero[x])
        ops, counts, magnitudes = [], [], np.abs(biases)
        for group, inners in enumerate(first_owners.T.tolist()):
            clock.check()
            part = slice(bounds[group], bounds[group + 1])
            terms: list[tuple[Floats, Ints]] = []
            bias, bias_size, count = biases[part], magnitudes[part], 1
            for k, owner in enumerate(inners):
                if padding and padding[group][k]:
                    continue
                inner, written, _, merged = self.pieces[owner]
                if not (
                    sole[group][k]
                    and isinstance(inner, Affine)
                    and not inner.whole
                    and (len(x) == 1 or len(terms) + len(inner.terms) + len(x) <= MAX_TERMS)
                    and count + merged <= MAX_MERGED
                ):
                    terms.append((scale[k, part], x[k, part]))
                    continue
                if len(written) != len(bias) or not in_order[group][k]:
                    inner = self.rows(inner, self.place[x[k, part]])
                self.needed[x[k, part]] = False
                terms += inner.terms
                count += merged
                bias, bias_size = bias + inner.bias, bias_size + inner.bias_size
            ops.append(Affine(tuple(terms), bias, bias_size, node.whole))
            counts.append(count)
        self.add(ops, out, bounds, rank, counts)

    def trimmed(self, piece: Piece) -> Piece:
        """Return the piece less the rows that were merged into others, or that nothing needs."""
        op, rows = piece.op, np.flatnonzero(self.needed[piece.out])
        if isinstance(op, Affine):
            return Piece(self.rows(op, rows), piece.out[rows], piece.rank)
        return piece


def cut(draft: Draft, outputs: Ints) -> list[Piece]:
    """Return the pieces that the outputs may need, in an order of evaluation."""
    cutter = _Cutter(draft, outputs)
    cutter.loads(draft.input_size)
    attends = any(isinstance(node, Vector) and node.columns for node in draft.nodes)
    for rank, (node, start) in enumerate(zip(draft.nodes, draft.starts, strict=True)):
        clock.check()
        if not cutter.needed[start : start + node.size].any():
            continue
        out = np.arange(start, start + node.size)
        if isinstance(node, Copies):
            cutter.copies(node, out, rank)
        elif isinstance(node, Vector):
            cutter.vectors(node, out, rank, WIDEST_VECTOR if attends else 0)
        elif isinstance(node, Linear):
            cutter.products(node, out, rank)
        else:
            cutter.elementwise(node, out, rank)
    counts = np.bincount(cutter.owner[cutter.needed], minlength=len(cutter.pieces)).tolist()
    return [
        piece if count == len(piece.out) else cutter.trimmed(piece)
        for piece, count in zip(cutter.pieces, counts, strict=True)
        if count or isinstance(piece.op, Copy)
    ]
