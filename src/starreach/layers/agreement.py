"""The check that a graph computes what the deployed model does."""

from collections.abc import Callable

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import UnsupportedError
from starreach.graph.nodes import Graph

#: Two results agree within this many machine epsilons of the largest output: 1.2e-4, or 1.6e-2 in
#: float16.
EPSILONS = {2: 16, 4: 1024, 8: 2**39}
#: Or within this many times what one rounding error in every node does to the output.
CONDITIONING = 64


def probe(shape: tuple[int, ...]) -> Floats:
    """A fixed input with no symmetry, so that a misplaced axis or sign shows."""
    return np.random.default_rng(0).uniform(-1, 1, shape)


def check_agreement(graph: Graph, x: Array, replay: Callable[[Array, bool], Array]) -> bool:
    """Refuse a graph whose output or logits at x differ from `replay`'s by more than rounding.

    Gives whether they were all finite, and so all compared.
    """
    epsilon = float(np.finfo(x.dtype).eps)
    ours = _values(graph, x, 0.0)
    for logits in (False, True) if graph.head else (False,):
        slots = graph.logits if logits else graph.output
        theirs = np.asarray(replay(x, logits), np.float64)
        if theirs.shape != slots.shape:
            raise _disagreement(graph, f"shape {list(slots.shape)} against {list(theirs.shape)}")
        # Overflow, or a logarithm of a negative number, says nothing either way.
        defined = np.isfinite(theirs) & np.isfinite(ours[slots])
        slots, theirs = slots[defined], theirs[defined]
        gap = np.abs(ours[slots] - theirs).max(initial=0)
        allowed = EPSILONS[x.itemsize] * epsilon * np.abs(theirs).max(initial=0.01)
        if gap > allowed:
            shaken = _values(graph, x, max(epsilon, 2.0**-23))
            if gap > allowed + CONDITIONING * np.abs(shaken - ours)[slots].max():
                raise _disagreement(graph, f"by {gap:.3g}")
    return bool(defined.all())


def _values(graph: Graph, x: Array, noise: float) -> Floats:
    """Every slot's value, with each node's result off by a relative `noise`."""
    random = np.random.default_rng(0)
    at = graph.input_size
    values = np.empty((1, at + sum(node.size for node in graph.nodes)))
    values[0, :at] = x.ravel()
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            error = noise * random.standard_normal(node.size) if noise else 0.0
            values[:, at : at + node.size] = node.evaluate(values) * (1 + error)
            at += node.size
    return np.asarray(values[0])


def _disagreement(graph: Graph, how: str) -> UnsupportedError:
    return UnsupportedError(
        f"at input shape {list(graph.input_shape)}, starreach's evaluation of the model differs "
        f"from onnxruntime's ({how}), so a proof would not be about the deployed model; try "
        "another exporter or opset"
    )
