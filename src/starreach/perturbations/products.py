"""The graph in front of a model, for a chain whose parameters multiply."""

from functools import lru_cache

import numpy as np

from starreach.ir.nodes import Graph
from starreach.ir.tensor import Builder, Tensor


@lru_cache(maxsize=64)
def products(count: int, monomials: tuple[tuple[int, ...], ...]) -> Graph:
    """From the parameters to these products of them. Samples share it, so it is lowered once."""
    builder = Builder((count,))
    builder.source = "the perturbation"
    slots: dict[tuple[int, ...], int] = {(i,): slot for i, slot in enumerate(builder.input.slots)}
    for degree in range(2, max(map(len, monomials)) + 1):
        wanted = sorted({monomial[:degree] for monomial in monomials if len(monomial) >= degree})
        left = Tensor(builder, np.array([slots[monomial[:-1]] for monomial in wanted]))
        product = left * builder.input[[monomial[-1] for monomial in wanted]]
        slots.update(zip(wanted, product.slots, strict=True))
    return builder.finish(Tensor(builder, np.array([slots[m] for m in monomials])))
