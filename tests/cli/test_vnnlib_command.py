import csv
import re
from fractions import Fraction

import numpy as np
import onnx
import onnxruntime
import pytest

import starreach as sr
from starreach.cli import main
from starreach.importers.vnnlib.cases import UnsafeCase
from starreach.model.base import RunResult

DECLARED = "(declare-const X_0 Real)(declare-const X_1 Real)(declare-const Y_0 Real)"


@pytest.fixture
def run(tmp_path, capsys):
    """The command on y = relu(x₀ + x₁), with a free batch axis."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {1, 1}> {
            z = MatMul(x, w)
            y = Relu(z)
        }""")
    onnx.save(model, tmp_path / "m.onnx")

    def command(assertions, *options):
        (tmp_path / "p.vnnlib").write_text(DECLARED + assertions)
        paths = (tmp_path / "m.onnx", tmp_path / "p.vnnlib", *options)
        return main(["vnnlib", *map(str, paths)]), *capsys.readouterr()

    return command


def assignment(text):
    return {name: Fraction(number) for name, number in re.findall(r"\((\w+) ([-\d.]+)\)", text)}


SQUARE = "(assert (<= 0 X_0 0.1))(assert (<= 0 X_1 0.3))"
AROUND_0 = "(assert (<= -1 X_0 1))(assert (<= -1 X_1 1))"


@pytest.mark.parametrize(
    ("assertions", "answer"),
    [
        (SQUARE + "(assert (>= Y_0 0.41))", "unsat"),
        (SQUARE + "(assert (>= (* 0.1 Y_0) 0.041))", "unsat"),
        (SQUARE + "(assert (>= Y_0 0.2))(assert (<= Y_0 0.1))", "unsat"),
        (SQUARE + "(assert (>= X_0 0.2))", "unsat"),
        (SQUARE + "(assert (<= 0.2 Y_0 0.20001))", "sat"),
        (SQUARE, "sat"),
        (SQUARE + "(assert (<= (+ X_0 X_1) 0.2))(assert (>= Y_0 0.201))", "unsat"),
        (SQUARE + "(assert (<= (+ X_0 X_1) 0.2))(assert (>= Y_0 0.199))", "sat"),
        (SQUARE + "(assert (= X_0 X_1))(assert (>= Y_0 0.201))", "unsat"),
        (SQUARE + "(assert (< X_0 X_1))(assert (>= X_0 X_1))", "unsat"),
        (SQUARE + "(assert (>= Y_0 (+ X_1 0.101)))", "unsat"),
        (SQUARE + "(assert (>= Y_0 (+ X_1 0.099)))", "sat"),
        (AROUND_0 + "(assert (< Y_0 0))", "unsat"),
        (AROUND_0 + "(assert (or (< Y_0 0) (> Y_0 1.9)))", "sat"),
        (AROUND_0 + "(assert (<= Y_0 0))", "sat"),
        (
            SQUARE
            + "(assert (or (and (<= X_1 0.1) (>= Y_0 0.3)) (and (>= X_1 0.2) (<= Y_0 0.1))))",
            "unsat",
        ),
        (
            SQUARE
            + "(assert (or (and (<= X_1 0.1) (>= Y_0 0.3)) (and (>= X_1 0.2) (<= Y_0 0.21))))",
            "sat",
        ),
    ],
)
@pytest.mark.parametrize("method", ["auto", "exact-star"])
def test_answers(run, assertions, answer, method):
    status, out, _ = run(assertions, "--method", method)
    assert (status, out.splitlines()[0]) == (0, answer)


def test_a_counterexample_on_the_edge_is_inside_the_decimals(run, tmp_path):
    _, out, _ = run(SQUARE + "(assert (>= Y_0 0.3999999))", "--out", tmp_path / "new/result.txt")
    assert out == (tmp_path / "new/result.txt").read_text()
    assert re.fullmatch(r"sat\n\(\(X_0 \S+\)\n \(X_1 \S+\)\n \(Y_0 \S+\)\)\n", out)
    x0, x1, y = assignment(out).values()
    assert x0 <= Fraction("0.1")
    assert x1 <= Fraction("0.3")
    assert float(np.float32(x0) + np.float32(x1)) == float(y) >= 0.3999999


def test_an_input_pinned_between_two_floats(run):
    _, out, _ = run("(assert (= X_0 0.1))(assert (<= -1 X_1 1))(assert (>= Y_0 1))")
    assert assignment(out)["X_0"] == Fraction("0.1")


@pytest.mark.parametrize("limits", ["(= X_0 0.1)", "(<= -1e300 X_0 0.1)"])
def test_a_float32_proof_covers_the_cast_of_the_input(tmp_path, limits):
    """As a float32, 0.1 is 0.1000000015."""
    text = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[1] x) => (float[1] y) { y = Identity(x) }"""
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "m.onnx")
    (prop := tmp_path / "p.vnnlib").write_text(
        "(declare-const X_0 Real)(declare-const Y_0 Real)"
        f"(assert {limits})(assert (>= Y_0 0.100000001))"
    )
    bounded = sr.verify_vnnlib(model, prop, method="interval", arithmetic="float32")
    assert (bounded.answer, bounded.note) == ("unknown", "")
    if "1e300" not in limits:
        # The file as it runs is unsafe, and that outranks a proof over the reals.
        for arithmetic in ("real", "float32"):
            assert sr.verify_vnnlib(model, prop, arithmetic=arithmetic).answer == "sat"


def test_a_rounded_coefficient_is_paid_for_at_the_float32_output(run, monkeypatch):
    sizes, safe = [], UnsafeCase.safe
    monkeypatch.setattr(UnsafeCase, "safe", lambda case, s, d: sizes.append(s) or safe(case, s, d))
    box = "(assert (= X_0 1))(assert (= X_1 (/ 3 33554432)))"  # the sum rounds up
    run(box + "(assert (>= (* 0.1 Y_0) 1))", "--arithmetic", "float32")
    assert sizes[0] >= 1 + 2.0**-23


@pytest.mark.parametrize(("a", "b", "c"), [(1, -1, 0), (1, 1, 0.75), (3, -5, 0), (1, 10, 0.5)])
@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_a_witness_meets_an_equation_exactly(run, a, b, c, arithmetic):
    equation = f"(assert (= (+ (* {a} X_0) (* {b} X_1)) {c}))(assert (<= -0.7 X_0 0.7))"
    _, out, _ = run(AROUND_0 + equation + "(assert (>= Y_0 0.6))", "--arithmetic", arithmetic)
    x0, x1, y = (float(value) for value in assignment(out).values())
    assert np.float32([x0, x1]).tolist() == [x0, x1]
    assert a * Fraction(x0) + b * Fraction(x1) == c
    assert abs(x0) <= 0.7
    assert y >= 0.6


@pytest.mark.parametrize("relation", ["=", "<="])
def test_a_float32_proof_covers_the_casts_of_constrained_inputs(tmp_path, relation):
    """X_1 = 1.1 is cast to 1.10000002."""
    text = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[2] x) => (float[1] y) <int64[1] k = {1}> { y = Gather(x, k) }"""
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "m.onnx")
    (prop := tmp_path / "p.vnnlib").write_text(
        f"{DECLARED}(assert (<= 0 X_0 1))(assert (<= 0 X_1 2))"
        f"(assert ({relation} X_1 (+ X_0 0.1)))(assert (>= Y_0 1.10000001))"
    )
    bounded = sr.verify_vnnlib(model, prop, method="star", arithmetic="float32")
    assert (bounded.answer, bounded.note) == ("unknown", "")
    if relation == "=":
        assert sr.verify_vnnlib(model, prop, arithmetic="float32").answer == "sat"
    prop.write_text(prop.read_text().replace("1.10000001", "1.1001"))
    assert sr.verify_vnnlib(model, prop, arithmetic="float32").answer == "unsat"


@pytest.mark.parametrize(("samples", "limit", "answer"), [(1, 4.1, "unsat"), (3, 4.1, "sat")])
def test_a_fixed_batch_is_filled_or_stands_for_one_sample(tmp_path, samples, limit, answer):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[3, 2] x) => (float[3, 1] y) <float[2, 1] w = {1, 1}> { y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "m.onnx")
    (prop := tmp_path / "p.vnnlib").write_text(
        "".join(f"(declare-const X_{k} Real)(assert (<= 0 X_{k} {k}))" for k in range(2 * samples))
        + "".join(f"(declare-const Y_{k} Real)" for k in range(samples))
        + f"(assert (>= Y_{samples - 1} {limit}))"
    )
    assert sr.verify_vnnlib(model, prop).answer == answer


@pytest.mark.parametrize(
    ("outputs", "limit", "options", "answer"),
    [
        (3, 2.1, {}, "unsat"),
        (3, 1.9, {}, "sat"),
        (2, 1.1, {}, "unsat"),
        (1, 1.9, {"output": "z"}, "sat"),
    ],
)
def test_outputs_are_numbered_in_order(tmp_path, outputs, limit, options, answer):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[1, 2] x) => (float[1, 2] y, float[1, 1] z) { y = Relu(x) z = ReduceSum(x) }"""
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "m.onnx")
    (prop := tmp_path / "p.vnnlib").write_text(
        "".join(f"(declare-const Y_{k} Real)" for k in range(outputs))
        + f"{DECLARED}{AROUND_0}(assert (>= Y_{outputs - 1} {limit}))"
    )
    assert sr.verify_vnnlib(model, prop, **options).answer == answer


class Misread(sr.Model):
    """Traced as x₀ + x₁, but deployed as `deployed` of that."""

    has_runtime = True

    def __init__(self, deployed):
        self.deployed = deployed

    def _check(self, *_):
        """Leave it to the cross-check to notice."""

    def build(self, x):
        return x.linear(np.ones((1, 2)))

    def run(self, x, states=None):
        y = self.deployed(x.sum(keepdims=True))
        return RunResult(y, y)


@pytest.mark.parametrize(
    ("deployed", "answer", "note"),
    [
        (np.positive, "unsat", ""),
        (np.sin, "unknown", "differs"),
        (np.exp, "sat", ""),
        (lambda y: y * np.nan, "unknown", "NaN"),
    ],
)
@pytest.mark.parametrize("constraint", ["true", "(= X_1 (* 2 X_0))", "(<= X_0 X_1)"])
def test_a_proof_needs_the_deployed_model_to_agree(tmp_path, deployed, answer, note, constraint):
    (prop := tmp_path / "p.vnnlib").write_text(
        f"{DECLARED}{SQUARE}(assert {constraint})(assert (>= Y_0 0.5))"
    )
    result = sr.verify_vnnlib(Misread(deployed), prop)
    assert (result.answer, note in result.note) == (answer, True)


@pytest.mark.parametrize("steps", ["3", "T"])
def test_time_first_inputs_are_not_taken_for_a_batch(tmp_path, steps):
    """Read as a batch of three single steps, the last output would be tanh(0)."""
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
        net (float[{steps}, N, 1] x) => (float[{steps}, 1, N, 1] y) <float[1, 1, 1] w = {{1}}> {{
            y = RNN <hidden_size = 1> (x, w, w)
        }}"""
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "m.onnx")
    (prop := tmp_path / "p.vnnlib").write_text(
        "".join(f"(declare-const {c}_{k} Real)" for c in "XY" for k in range(3))
        + "(assert (and (= X_0 1) (= X_1 1) (= X_2 0) (>= Y_2 0.5)))"
    )
    assert sr.verify_vnnlib(model, prop).answer == "sat"


@pytest.mark.parametrize(
    ("names", "answer"), [("0 1", None), ("0_0 1_0", "sat"), ("0_0 0_1", "unsat")]
)
def test_two_free_axes_need_names_that_tell_them_apart(tmp_path, names, answer):
    text = """<ir_version: 8, opset_import: ["" : 17]> net (float[H, W] x) => (float[1, 1] y) {
        rows = ReduceMax <axes = [1]> (x)
        y = ReduceSum(rows)
    }"""
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "m.onnx")
    (prop := tmp_path / "p.vnnlib").write_text(
        "".join(f"(declare-const X_{k} Real)(assert (<= 0 X_{k} 1))" for k in names.split())
        + "(declare-const Y_0 Real)(assert (>= Y_0 1.5))"
    )
    if answer:
        assert sr.verify_vnnlib(model, prop).answer == answer
    else:
        with pytest.raises(sr.InputError, match="an index for each axis"):
            sr.verify_vnnlib(model, prop)


def test_an_error_leaves_no_earlier_answer(run, tmp_path):
    out = tmp_path / "result.txt"
    run(SQUARE + "(assert (>= Y_0 1))", "--out", out)
    assert out.read_text() == "unsat\n"
    assert run("(assert", "--out", out)[0] == 2
    assert out.read_text() == ""


@pytest.mark.parametrize("content", [b"\x08\x09:onnx", b"unsatisfied customers\n"])
def test_the_result_replaces_no_file_of_another_kind(run, tmp_path, content):
    (out := tmp_path / "other").write_bytes(content)
    status, _, err = run(SQUARE, "--out", out)
    assert (status, out.read_bytes()) == (2, content)
    assert "is not the result of a VNN-LIB query" in err
    out.unlink()
    assert [run(SQUARE, "--out", out)[0] for _ in range(2)] == [0, 0]


def test_a_witness_must_hold_after_its_cast(run):
    """As written, X_0 = 0.1 is less than the output at its float32, which equals that float32."""
    pinned = "(assert (= X_0 0.1))(assert (= X_1 0))"
    assert run(pinned + "(assert (> Y_0 X_0))")[:2] == (0, "unknown\n")
    assert run(pinned + "(assert (>= Y_0 X_0))")[1].startswith("sat\n")


def test_undecided_answers(run):
    false = SQUARE + "(assert (<= 0.25 Y_0 0.26))"
    assert run(false, "--method", "star")[:2] == (0, "unknown\n")
    assert run(false, "--timeout", "1e-9")[:2] == (0, "timeout\n")


@pytest.mark.parametrize(
    ("assertions", "options", "cause"),
    [
        (SQUARE + "(declare-const Y_1 Real)", [], "2 outputs"),
        (SQUARE + "(declare-const X_2 Real)(assert (= X_2 0))", [], "3 inputs"),
        (SQUARE + "(assert", [], "p.vnnlib: line 1"),
        (SQUARE, ["--timeout", "-1"], "timeout"),
    ],
)
def test_bad_input_is_one_line(run, assertions, options, cause):
    status, out, err = run(assertions, *options)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_the_result_never_overwrites_an_input(run, tmp_path):
    assert run(SQUARE, "--out", tmp_path / "m.onnx")[0] == 2
    assert run(SQUARE)[0] == 0


def test_acas_xu(public):
    folder = public("acasxu")
    with open(folder / "expected.csv") as file:
        rows = list(csv.DictReader(file))
    for row in rows[::18]:
        result = sr.verify_vnnlib(folder / row["onnx"], folder / row["vnnlib"], timeout=116)
        assert result.answer == row["expected"], row
        if result.answer == "sat":  # all of these are property 2: the first output is the largest
            session = onnxruntime.InferenceSession(folder / row["onnx"])
            (y,) = session.run(None, {"input": result.x.astype(np.float32)})
            assert y.argmax() == 0
