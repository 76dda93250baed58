"""Comparisons that the bounds decide, and those that they leave open."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import starreach as sr
from starreach.ir.nodes import Unary
from starreach.model.tracer import UndecidedError
from starreach.relaxations.functions import Fn
from starreach.sets.box import Box
from tests.importers.oracles import graph, model, node, run

FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
CONSTANTS = {
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "fill": -1e30,
    "count": 1,
    "mix": [[1.0, 2], [-1, 1]],
}


def branches(yes, no):
    return {
        f"{side}_branch": graph([body], {}, {body.output[0]: None})
        for side, body in (("then", yes), ("else", no))
    }


def has_steps(traced):
    return any(isinstance(n, Unary) and n.function == Fn.STEP for n in traced.nodes)


def test_the_star_decides_what_intervals_cannot():
    """x − tanh x is small, but its intervals are not."""
    nodes = [
        node("Tanh", "x", "t"),
        node("Sub", "x t", "p"),
        node("GreaterOrEqual", "p half", "on"),
    ]
    nodes.append(
        node("If", "on", **branches(node("Concat", "x x", "a", axis=0), node("Neg", "x", "b")))
    )
    traced = sr.load_model(model(nodes, [1], CONSTANTS), [0.0]).graph((1,), Box([-0.6], [0.6]))
    assert not has_steps(traced)
    assert traced.evaluate(np.array([0.5])) == [-0.5]


OPEN = {
    "sign": [node("Sign", "z")],
    "sign of a sum of signs": [
        node("Sign", "z", "s"),
        node("ReduceSum", "s", "t"),
        node("Sign", "t"),
    ],
    "where": [node("Tanh", "x", "t"), node("Where", "high t z")],
    "where with a huge fill": [node("Where", "high z fill", "w"), node("Max", "w zero")],
    "two variables": [node("LessOrEqual", "x z", "m"), node("Where", "m one z")],
    "equal": [node("Equal", "x zero", "m"), node("Cast", "m", to=FLOAT)],
    "logic": [
        *(node("Less", "x zero", "low"), node("Not", "high", "n"), node("And", "n low", "a")),
        *(node("Xor", "a high", "b"), node("Or", "b low", "c"), node("Where", "c x half")),
    ],
    "product of masks": [
        *(node("Cast", "high", "f", to=FLOAT), node("Sign", "x", "s"), node("Mul", "f s", "p")),
        node("Mul", "p z"),
    ],
    "count": [
        *(node("Cast", "high", "i", to=INT), node("ReduceSum", "i", "n")),
        *(node("Cast", "n", "any", to=BOOL), node("Greater", "n count", "all")),
        *(node("Where", "any x z", "w"), node("Where", "all half w")),
    ],
    "if": [
        *(node("ReduceMax", "z", "top", keepdims=0), node("Greater", "top half", "on")),
        node("If", "on", **branches(node("Neg", "x", "a"), node("Exp", "z", "b"))),
    ],
}


@pytest.mark.parametrize("name", OPEN)
def test_an_open_comparison_gives_an_exact_graph_and_bounds_on_both_sides(name):
    start = [node("MatMul", "x mix", "z"), node("Greater", "z half", "high")]
    proto = model([*start, *OPEN[name]], [1, 2], CONSTANTS)
    loaded, low, high = sr.load_model(proto), np.array([[-1.0, 0]]), np.array([[1.0, 0.5]])
    traced = loaded.graph((1, 2), Box(low, high))
    assert has_steps(traced)
    # Quarters are exact, and land on the thresholds themselves.
    points = [np.array([[a, b]], "f") / 4 for a in range(-4, 5) for b in range(3)]
    outputs = np.array([run(proto, x) for x in points])
    assert len(np.unique(outputs)) > 1
    np.testing.assert_allclose(traced.evaluate(np.array(points)), outputs, atol=1e-6)
    for method in ("interval", "star", "deeppoly"):
        least, most = loaded.reach(sr.Star.from_bounds(low, high), method).bounds()
        assert ((least <= outputs + 1e-6) & (outputs - 1e-6 <= most)).all()


def test_a_sigmoid_on_each_side_of_an_open_if_is_a_probability():
    """A second detector has the last word once the first fires, as in wake-word models."""
    second = node("Sigmoid", "later", "q")
    nodes = [node("Sigmoid", "x", "p"), node("Sub", "x one", "later")]
    nodes.append(node("GreaterOrEqual", "p half", "on"))
    nodes.append(node("If", "on", **branches(second, node("Identity", "p", "same"))))
    data, sets = sr.Dataset([np.array([0.4], "f")], [0]), [sr.Linf(0.2), sr.Linf(0.7)]
    rows = sr.verify(model(nodes, [1, 1], CONSTANTS), data, sets, layout="bf", timeout=1).rows
    assert [row.verdict for row in rows] == ["verified", "falsified"]


def exits_early():
    """Its first score gains 1 on each trip, and the trips stop once x₁ passes 2.2."""
    steps = [node("Add", "s step", "t"), node("ReduceMax", "x", "m", keepdims=0)]
    flag = ([], bool)
    body = graph(
        [*steps, node("Less", "m limit", "on")],
        {"i": ([], np.int64), "go": flag, "s": [1, 2]},
        {"on": flag, "t": [1, 2]},
    )
    constants = {"n": 5, "true": True, "step": [[1.0, 0]], "limit": 2.2}
    return model([node("Loop", "n true x", body=body)], [1, 2], constants)


def guarded_logarithm():
    nodes = [node("Greater", "x zero", "m"), node("Log", "x", "l"), node("Where", "m l one")]
    return model(nodes, [1, 2], CONSTANTS)


@pytest.mark.parametrize(
    ("proto", "x"), [(exits_early(), [0, 2]), (guarded_logarithm(), [-0.1, 2])]
)
def test_a_choice_with_no_one_graph_is_still_attacked(proto, x):
    loaded, x = sr.load_model(proto), np.array([x], "f")
    with pytest.raises(UndecidedError, match="may not come out the same"):
        loaded.graph(x.shape, Box(x - 0.5, x + 0.5))
    data = sr.Dataset([x[0]], [0])
    rows = sr.verify(loaded, data, [sr.Linf(0.05), sr.Linf(0.5)], layout="bf").rows
    assert [row.verdict for row in rows] == ["verified", "falsified"]


def test_with_no_counterexample_such_a_choice_is_unknown_with_its_reason(tmp_path):
    proto = exits_early()
    data = sr.Dataset([np.array([2.1, 1], "f")], [0])
    (row,) = sr.verify(proto, data, sr.Linf(0.2), layout="bf", timeout=1).rows
    assert (row.verdict, "Less node 'on'" in row.note) == ("unknown", True)
    onnx.save(proto, tmp_path / "m.onnx")
    for limit, answer in ((4, "sat"), (1, "unknown")):
        (tmp_path / "p.vnnlib").write_text(
            "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1"))
            + f"(assert (<= 1.9 X_0 2.3)) (assert (<= 0 X_1 1)) (assert (<= Y_0 {limit}))"
        )
        assert sr.verify_vnnlib(tmp_path / "m.onnx", tmp_path / "p.vnnlib").answer == answer


def test_a_sign_layer_is_attacked_and_proved(evidence):
    folder = evidence / "cases" / "sign-no-attack"
    rows = sr.verify(folder / "model.onnx", folder / "data.npz", sr.Linf(0.3), timeout=2).rows
    assert [row.sample for row in rows if row.verdict != "falsified"] == [1, 2]
    for name, answer in (("prop", "sat"), ("far", "unsat")):
        assert sr.verify_vnnlib(folder / "model.onnx", folder / f"{name}.vnnlib").answer == answer


def test_a_property_of_a_sine_is_proved(evidence):
    """A grid reaches 0.282, and the property's limit is 0.332."""
    folder = evidence / "cases" / "sin"
    assert sr.verify_vnnlib(folder / "model.onnx", folder / "prop.vnnlib").answer == "unsat"
