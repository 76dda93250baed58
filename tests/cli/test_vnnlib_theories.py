"""VNN-LIB beyond boxes and linear terms: contradictions, products, infinite sides and integers."""

import gc
import weakref
from fractions import Fraction
from itertools import product

import numpy as np
import onnx
import pytest
from scipy.optimize import linprog

import starreach as sr
from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.engines.problem import program_for
from starreach.engines.settings import Settings
from starreach.importers.vnnlib import parse
from starreach.importers.vnnlib.cases import ExactPoint
from starreach.importers.vnnlib.constraints import ONE, comparison, contradict
from starreach.ir.unbounded import cut_unbounded

HEAD = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0"))
BOX = "(assert (<= -1 X_0 1))(assert (<= -1 X_1 1))"
SUM = sr.Dense([[1.0, 1.0]])


@pytest.fixture
def ask(tmp_path):
    def run(model, text, **options):
        (tmp_path / "q.vnnlib").write_text(text, encoding="utf-8")
        return sr.verify_vnnlib(model, tmp_path / "q.vnnlib", timeout=60, **options)

    return run


def onnx_model(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> net {text}')


@pytest.mark.parametrize(
    ("folder", "prop", "answer"),
    [
        ("contradictory-outputs", "prop", "unsat"),
        ("nonlinear-property", "prop", "unsat"),
        ("unbounded-input", "sat", "sat"),
        ("unbounded-input", "unsat", "unsat"),
    ],
)
def test_the_small_cases_have_their_right_answers(evidence, folder, prop, answer):
    files = (evidence / "cases" / folder / name for name in ("model.onnx", f"{prop}.vnnlib"))
    assert sr.verify_vnnlib(*files, timeout=60).answer == answer


def test_contradictions_are_those_of_a_linear_program():
    rng, found = np.random.default_rng(0), 0
    for _ in range(150):
        rows = rng.integers(-1, 2, (rng.integers(2, 7), 4))
        rows, strict = rows[rows[:, :3].any(axis=1)], rng.random(6) < 0.5
        names = "Y_0", "Y_1", "Y_2", ONE
        terms = [{n: Fraction(int(c)) for n, c in zip(names, r, strict=True) if c} for r in rows]
        atoms = list(map(comparison, terms, strict))
        # The greatest slack that all the strict atoms can have together.
        matrix, ranges = np.c_[rows[:, :3], strict[: len(rows)]], [*[(None, None)] * 3, (0, 1)]
        best = linprog([0, 0, 0, -1], matrix, -rows[:, 3], bounds=ranges)
        assert contradict(atoms) == (best.status == 2 or best.fun > -1e-9), rows
        found += contradict(atoms)
    assert found > 10


@pytest.mark.parametrize(
    ("assertions", "answer"),
    [
        (f"{BOX}(assert (>= (* Y_0 Y_0) 4.01))", "unsat"),
        (f"{BOX}(assert (>= (* Y_0 Y_0) 3.9))", "sat"),
        (f"{BOX}(assert (<= (* X_0 Y_0) -0.26))", "unsat"),
        (f"{BOX}(assert (<= (* X_0 Y_0) -0.24))", "sat"),
        (f"{BOX}(assert (= X_0 X_1))(assert (<= (* 0.1 X_0 X_1) -0.001))", "unsat"),
        *(
            (
                f"(assert (<= (+ (* (- X_0 3) (- X_0 3)) (* X_1 X_1)) 1))(assert (>= Y_0 {limit}))",
                answer,
            )
            for limit, answer in ((4.42, "unsat"), (4.4, "sat"))  # The most is 3 + √2.
        ),
    ],
)
def test_products_of_inputs_and_outputs(ask, assertions, answer):
    assert ask(SUM, HEAD + assertions).answer == answer


def test_a_rounded_product_holds_wherever_float32_makes_it_hold():
    rng = np.random.default_rng(0)
    for a, b, c in (rng.normal(size=(60, 3)) * 10.0 ** rng.integers(-22, 3, (60, 3))).astype("f"):
        value = np.format_float_positional(float((a + b) * b * c), trim="0")
        whole = parse(
            "(vnnlib-version <2.0>)(declare-network f (declare-input X float32 [2])"
            "(declare-output Y float32 [1]))"
            f"(assert (== (* (+ X[0] X[1]) X[1] Y[0]) {value}))"
        )
        assert whole.confirms(np.array([a, b], float), np.array([c], float))
        assert whole.cases[0].is_unsafe(ExactPoint(np.array([a, b], float), {}), np.array([c]))


def squashed(activation, scale=1.0):
    hidden = sr.Dense(scale * np.array([[1.0, -1.0], [1.0, 2.0]]))
    return sr.Sequential(hidden, sr.Activation(activation), SUM)


#: |h| + |h − 1| is at least 1, but its intervals reach 0.
DEEP = sr.Sequential(
    *(SUM, sr.Activation("tanh"), sr.Dense([[1.0], [-1], [1], [-1]], [0.0, 0, -1, 1])),
    *(sr.Activation("relu"), sr.Dense([[1.0, 1, 1, 1]])),
)


@pytest.mark.parametrize(
    ("model", "assertions", "answer"),
    [
        (squashed("tanh"), "(assert (>= Y_0 2.1))", "unsat"),
        (squashed("tanh", 1e-9), "(assert (>= Y_0 1.9))", "sat"),
        (DEEP, "(assert (<= Y_0 0.9))", "unsat"),
        (SUM, "(assert (>= X_0 2))(assert (>= X_1 -1))(assert (<= Y_0 0.9))", "unsat"),
        (SUM, "(assert (<= X_0 0))(assert (<= X_1 0))(assert (<= Y_0 -1e12))", "sat"),
        (squashed("relu"), "(assert (< Y_0 0))", "unsat"),
        # Only inputs past every box are unsafe.
        (sr.Dense([[1e-200, 0.0]]), "(assert (>= Y_0 1))", "unknown"),
        (squashed("tanh", 1e-200), "(assert (>= Y_0 1))", "unknown"),
    ],
)
def test_inputs_with_no_limit(ask, model, assertions, answer):
    result = ask(model, HEAD + assertions)
    assert result.answer == answer
    assert ("X_0 has no lower bound" in result.note) == (answer == "unknown")


def test_float32_proves_nothing_of_an_unbounded_input(ask):
    text = HEAD + "(assert (>= Y_0 2.1))"
    assert ask(squashed("tanh"), text, arithmetic="float32").answer == "unknown"


@pytest.mark.parametrize("name", ["relu", "elu", "sigmoid", "gelu", "hard_swish", "softplus"])
def test_infinite_intervals_hold_every_output(name):
    rng, bounded = np.random.default_rng(0), 0
    for last, sides in product(("tanh", name), product((0, np.inf), repeat=2)):
        a, b, c = (sr.Dense(rng.integers(-1, 2, (3, 3)), rng.normal(size=3)) for _ in range(3))
        model = sr.Sequential(a, sr.Activation(name), b, sr.Activation(last), c)
        lower, upper = np.array([-1 - sides[0], 0, -1]), np.array([1, 1 + sides[1], 2])
        cut = cut_unbounded(graph := model.graph((3,)), lower, upper)
        x = np.clip(rng.normal(size=(400, 3)) * 10 ** rng.uniform(-1, 8, (400, 3)), lower, upper)
        y = graph.evaluate(x)
        assert (cut.lower <= y).all()
        assert (y <= cut.upper).all()
        program = program_for(cut.graph, False, Settings())
        kept = np.isfinite(cut.upper - cut.lower)
        ranges, at = star_ranges(program, cut.box, "real"), program.outputs.ravel()[kept]
        assert (ranges.lower[at] <= y[:, kept]).all()
        assert (y[:, kept] <= ranges.upper[at]).all()
        bounded += kept.sum()
    assert bounded >= 12


SCALED = "(int64 n, float[1] x) => (float[1] y) {k = Cast<to = 1>(n) y = Mul(x, k)}"


def scaled_query(assertions, types=("int64", "float32")):
    return (
        f"(vnnlib-version <2.0>)(declare-network f (declare-input N {types[0]} [])"
        f"(declare-input X {types[1]} [1]) (declare-output Y {types[1]} [1]))"
        f"(assert (and (>= X[0] 0.0) (<= X[0] 1.0))){assertions}"
    )


@pytest.mark.parametrize(("types", "three"), [(("int64", "float32"), "3"), (("real",) * 2, "3.0")])
def test_a_fixed_integer_input_has_its_value(ask, types, three):
    model, fixed = onnx_model(SCALED), f"(assert (== N {three}))"
    assert ask(model, scaled_query(fixed + "(assert (>= Y[0] 3.1))", types)).answer == "unsat"
    result = ask(model, scaled_query(fixed + "(assert (>= Y[0] 2.9))", types))
    assert str(result).splitlines()[:3] == ["sat", f"N {types[0]} []", three]


@pytest.mark.parametrize(
    "assertions", ["", "(assert (and (>= N 1) (<= N 2)))", "(assert (or (== N 1) (== N 2)))"]
)
def test_an_integer_input_that_is_not_fixed_is_refused(ask, assertions):
    with pytest.raises(sr.UnsupportedError, match="N needs one whole value"):
        ask(onnx_model(SCALED), scaled_query(assertions))


def test_equal_networks_may_fix_different_integers(ask):
    text = scaled_query("").replace(
        "(assert",
        "(declare-network g (equal-to f) (declare-input M int64 []) (declare-input U float32 [1])"
        "(declare-output V float32 [1]))(assert",
    )
    text += "(assert (and (== N 1) (== M 2) (== U[0] X[0]) (>= (- V[0] Y[0]) 0.5)))"
    assert ask(onnx_model(SCALED), text).answer == "sat"


def test_a_query_lets_go_of_its_weights_without_the_garbage_collector(tmp_path):
    (path := tmp_path / "p.vnnlib").write_text(HEAD + BOX + "(assert (>= Y_0 3))")
    model = sr.Sequential(sr.Dense([[1.0, 1.0]]), sr.Activation("tanh"))
    sr.verify_vnnlib(SUM, path)  # Loading kernels leaves cycles that hold their callers' frames.
    sr.verify_vnnlib(model, path)
    gc.collect()
    gc.disable()
    try:
        assert sr.verify_vnnlib(model, path).answer == "unsat"
        left = [weakref.ref(each) for each in (model, model.graph((2,)).nodes[0])]
        del model
        assert [each() for each in left] == [None, None]
    finally:
        gc.enable()
