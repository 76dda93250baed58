"""Float32 proofs cover orders of addition, and errors of exp, that the graph does not write."""

import numpy as np
import pytest

import starreach as sr
from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.ir.lowering import lower
from starreach.sets.box import Box
from tests.importers.oracles import model, node, run

N = 2048
#: After a 1, each of these is lost in float32. The graph's own order of addition loses none.
SMALL = 2.0**-24


def bounds(nodes, x, constants=None):
    traced = sr.load_model(model(nodes, list(x.shape), constants)).graph(x.shape)
    program = lower(traced, logits=False)
    ranges = star_ranges(program, Box(x, x), "float32")
    return ranges.lower[program.outputs].ravel(), ranges.upper[program.outputs].ravel()


def in_order(terms):
    return np.add.accumulate(np.asarray(terms, np.float32))[-1]


@pytest.mark.parametrize(
    "layer", [node("ReduceSum", "x zero"), node("CumSum", "x axis")], ids=lambda n: n.op_type
)
def test_a_long_strided_sum_whose_large_term_comes_last(layer):
    terms = np.r_[np.full(N, SMALL), 1]
    low, high = bounds([layer], np.c_[terms, terms], {"zero": [0], "axis": 0})
    assert in_order(terms[::-1]) == 1
    assert low[-1] <= 1 < in_order(terms) <= high[-1] < 1.001


@pytest.mark.parametrize("operands", ["x ones c", "row column c"])
def test_gemm_may_add_its_products_onto_c(operands):
    nodes = [node("Transpose", "x", "column"), node("Gemm", operands, alpha=0.5)]
    constants = {"ones": np.ones((N, 1)), "row": np.ones((1, N)), "c": [1.0]}
    low, high = bounds(nodes, np.full((1, N), 2 * SMALL), constants)
    assert low <= in_order([1, *[SMALL] * N]) < 1 + N * SMALL <= high < 1.001


def test_einsum_may_sum_a_lone_axis_first():
    x = np.full((N, 2), SMALL)
    x[0], x[1:, 1] = 1, 0
    x[1::2, 1] = 2 * SMALL
    einsum = node("Einsum", "x w", equation="ij,j->")
    low, high = bounds([einsum], x, {"w": [1.0, -1]})
    assert low <= in_order(x[:, 0]) - in_order(x[:, 1]) < -1e-4 < x.sum(0) @ [1, -1] <= high


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_a_softmax_covers_the_absolute_error_of_exp(op):
    x = np.r_[0, np.full(99, -30.0)]
    low, high = bounds([node(op, "x")], x)
    exponentials = np.exp(x) + 2.0**-20
    deployed = exponentials / exponentials.sum()
    checked = deployed if op == "Softmax" else x - np.log(exponentials.sum())
    assert ((low <= checked) & (checked <= high) & (high - low < 0.01)).all()


@pytest.mark.parametrize("scale", [2, 4, 0.5, 3])
def test_linear_resizing_is_covered_where_its_weights_are_exact(scale):
    x = np.random.default_rng(0).normal(size=(1, 1, 6, 40)).astype(np.float32)
    nodes = [node("Resize", "x _ scales", mode="linear")]
    constants = {"scales": [1.0, 1, scale, scale]}
    proto = model(nodes, list(x.shape), constants)
    assert bool(sr.load_model(proto).graph(x.shape).not_float32) == (scale == 3)
    if scale != 3:
        (low, high), y = bounds(nodes, x.astype(float), constants), run(proto, x).ravel()
        assert ((low <= y) & (y <= high) & (high - low < 1e-3)).all()


HUGE = {"mask": [-1e9, -1e9], "minus": [1e9, 1e9], "eye": np.eye(2), "fill": [[-1e9, -1e9]]}
HUGE |= {"twice": np.r_[np.eye(2), np.eye(2)], "zeros": [0.0, 0], "ones": [1.0, 1], "far": 2.9}
#: Ways to put a = s − 1e9, in which float32 keeps nothing of s.
ABSORBING = {
    "Add": [node("Add", "s mask", "a")],
    "Sub": [node("Sub", "s minus", "a")],
    "Sum": [node("Sum", "s mask zeros", "a")],
    "Gemm": [node("Gemm", "s eye mask", "a")],
    "BatchNorm": [node("BatchNormalization", "s ones mask zeros ones", "a")],
    "Concat": [node("Concat", "s fill", "both", axis=1), node("MatMul", "both twice", "a")],
    "open mask": [
        node("ReduceMax", "s", "top"),
        node("Greater", "top far", "hide"),
        node("Where", "hide mask zeros", "bias"),
        node("Add", "s bias", "a"),
    ],
}
REVEALING = {
    "LogSoftmax": [node("LogSoftmax", "a", "l"), node("Exp", "l", "p")],
    "Softmax": [node("Softmax", "a", "p")],
    "centring": [node("ReduceMean", "a", "mean"), node("Sub", "a mean", "p")],
}


@pytest.mark.parametrize("revealing", REVEALING)
@pytest.mark.parametrize("absorbing", ABSORBING)
def test_default_bounds_cover_a_huge_constant_that_absorbs_a_value(absorbing, revealing):
    nodes = [node("Neg", "x", "s"), *ABSORBING[absorbing], *REVEALING[revealing], node("Neg", "p")]
    proto, x = model(nodes, [1, 2], HUGE), np.array([[-3, 0]], np.float32)
    loaded = sr.load_model(proto)
    low, high = loaded.reach(sr.Star.from_bounds(x - 0.2, x + 0.2)).bounds()
    deployed, real = run(proto, x), loaded.evaluate(x)
    assert np.abs(deployed - real).min() > 0.4
    assert ((low <= np.minimum(deployed, real)) & (np.maximum(deployed, real) <= high)).all()


@pytest.mark.parametrize("case", [("Add", "LogSoftmax"), ("Gemm", "Softmax")])
def test_mask_before_log_softmax(case):
    """In float32 the class is 1 near u = 0, though over the reals it is 0 in the whole box."""
    nodes = [node("Split", "x", "s u", axis=1, num_outputs=2), *ABSORBING[case[0]]]
    nodes += [*REVEALING[case[1]], node("Abs", "u", "v"), node("Concat", "p v", "c", axis=1)]
    constants = HUGE | {"w": [[1.0, 0], [0, 0], [0, -1], [0, 0]], "b": [0, 0.6]}
    proto = model([*nodes, node("Gemm", "c w b")], [1, 4], constants)
    assert run(proto, np.array([[3, 0, 0, 0]], np.float32)).argmax() == 1
    data = sr.Dataset([np.array([3, 0, 0.3, 0], np.float32)], [0])
    assert sr.verify(proto, data, sr.Linf(0.5), timeout=20).rows[0].verdict == "falsified"


def test_a_mask_that_leaves_some_scores_does_not_widen_the_bounds():
    nodes = [node("Gemm", "x eye mask", "a"), node("ReduceMax", "a")]
    loaded = sr.load_model(model(nodes, [1, 3], {"eye": np.eye(3), "mask": [0, 0, -1e9]}))
    low, high = loaded.reach(sr.Star.from_bounds([[-0.01] * 3], [[0.01] * 3])).bounds()
    assert -0.021 < low.item() <= -0.01 < 0.01 <= high.item() < 0.021
