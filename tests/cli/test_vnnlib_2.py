"""VNN-LIB 2.0, through both executables. onnxruntime and the `vnnlib` package are the oracles."""

import gzip
import math
import operator
from functools import reduce

import numpy as np
import onnx
import onnxruntime
import pytest

import starreach as sr
from starreach.cli import main, solver
from starreach.importers.vnnlib import parse
from starreach.importers.vnnlib.cases import ExactPoint
from starreach.importers.vnnlib.typed import nearest
from starreach.sets.box import Box

vnnlib = pytest.importorskip("vnnlib")

MODELS = {
    "sum": "(float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {1, 1}>"
    "{z = MatMul(x, w) y = Relu(z)}",
    "scaled": "(float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {1, 1.5}>"
    "{z = MatMul(x, w) y = Relu(z)}",
    "same": "(float[1, 2] x) => (float[1, 2] y) {y = Identity(x)}",
    "double": "(double[1, 2] x) => (double[1, 2] y) {y = Relu(x)}",
    "half": "(float16[1, 2] x) => (float16[1, 2] y) {y = Relu(x)}",
    "absorbing": "(float[1, 2] x) => (float[1, 2] y) <float big = {16777216}>"
    "{z = Add(x, big) y = Sub(z, big)}",
    "two": "(float[2] a, float b) => (float[2] p, float[2] q) {p = Sub(a, b) q = Neg(a)}",
    "stored": "(float[2] a, float b) => (float[2] p) <float b = {0}> {p = Sub(a, b)}",
    "best": "(float[1, 2] x) => (int64[1, 1] y) {y = ArgMax<axis = 1>(x)}",
}
VERSION = "(vnnlib-version <2.0>)\n"


def network(name="f", x="A", y="B", kind="real", outputs="[1,1]", before="", hidden=""):
    return (
        f"(declare-network {name} {before} (declare-input {x} {kind} [1,2]) {hidden} "
        f"(declare-output {y} {kind} {outputs}))\n"
    )


def within(low, high, *names):
    return "".join(f"(assert (and (>= {n} {low}) (<= {n} {high})))\n" for n in names)


BOX = within("-1.0", "1.0", "A[0,0]", "A[0,1]")
TIED = "(assert (== C[0,0] A[0,0]))(assert (== A[0,1] C[0,1]))"
EQUAL = network() + network("g", "C", "D", before="(equal-to f)") + BOX
OTHER = network() + network("g", "C", "D", before="(isomorphic-to f)") + BOX
SAME = network(kind="float32", outputs="[1,2]")
HIDDEN = network(hidden='(declare-hidden Z real [1,1] "z")') + BOX
TWO = (
    "(declare-network f (declare-input A real [2]) (declare-input S real [])"
    "(declare-output P real [2]) (declare-output Q real [2]))"
    + within("0.0", "1.0", "A[0]", "A[1]")
    + within("2.0", "3.0", "S")
)


@pytest.fixture
def files(tmp_path):
    def write(text, *models):
        (tmp_path / "q.vnnlib").write_text(VERSION + text, encoding="utf-8")
        for name in models:
            source = f'<ir_version: 8, opset_import: ["" : 17]> net {MODELS[name]}'
            onnx.save(onnx.parser.parse_model(source), tmp_path / f"{name}.onnx")
        return tmp_path / "q.vnnlib", [tmp_path / f"{name}.onnx" for name in models]

    return write


def decide(files, text, *models, **options):
    query, (first, *rest) = files(text, *models)
    return sr.verify_vnnlib(first, query, networks=dict(zip("g", rest, strict=False)), **options)


def value(node, tensors):
    """A node of the package's syntax tree, in numpy's arithmetic of the tensors' own type."""
    if isinstance(node, vnnlib.Var):
        return tensors[node.name][tuple(node.indices)]
    if isinstance(node, vnnlib.Literal):
        return next(iter(tensors.values())).dtype.type(node.value)
    operands = [value(child, tensors) for child in node.children()]
    if isinstance(node, vnnlib.Negate):
        return -operands[0]
    names = {"Plus": "add", "Minus": "sub", "Multiply": "mul", "And": "and_", "Or": "or_"}
    names |= {"LessThan": "lt", "LessEqual": "le", "GreaterThan": "gt", "GreaterEqual": "ge"}
    names |= {"Equal": "eq", "NotEqual": "ne"}
    return reduce(getattr(operator, names[type(node).__name__]), operands)


def satisfies(query, tensors):
    return all(value(assertion.expr, tensors) for assertion in query.assertions)


def check_witness(path, models, tensors):
    query = vnnlib.parse_query_file(str(path))
    for k, net in enumerate(query.networks):
        session = onnxruntime.InferenceSession(models[min(k, len(models) - 1)])
        ports = [*session.get_inputs(), *session.get_overridable_initializers()]
        feeds = {
            port.name: tensors[x.name].astype("f8" if "double" in port.type else "f4")
            for port, x in zip(ports, net.inputs, strict=False)
        }
        for y, declared in zip(session.run(None, feeds), net.outputs, strict=True):
            np.testing.assert_array_equal(tensors[declared.name].ravel(), y.ravel())
    assert satisfies(query, tensors)


@pytest.mark.parametrize(
    ("text", "models", "answer"),
    [
        (network() + BOX + "(assert (< B[0,0] 0.0))", "sum", "unsat"),
        (network() + BOX + "(assert (<= B[0,0] 0.0))", "sum", "sat"),
        (network() + BOX + "(assert (== B[0,0] 0.0))", "sum", "sat"),
        (network() + BOX + "(assert (!= B[0,0] 0.0))", "sum", "sat"),
        (network() + BOX + "(assert (== B[0,0] 2.5))", "sum", "unsat"),
        (network() + BOX + "(assert (!= A[0,0] 0.5))(assert (== A[0,0] 0.5))", "sum", "unsat"),
        (network() + BOX + "(assert (> A[0,0] 1.0))", "sum", "unsat"),
        (network() + BOX + "(assert (>= A[0,0] 1.0))", "sum", "sat"),
        (network() + BOX + "(assert (>= A[0,0] 1.00000000000000000001))", "sum", "unsat"),
        (network() + BOX + "(assert (> (- 5.0 B[0,0] 1.0 (- 0.5)) 4.6))", "sum", "unsat"),
        (network() + BOX + "(assert (> (- 5.0 B[0,0] 1.0 (- 0.5)) 4.4))", "sum", "sat"),
        (EQUAL + TIED + "(assert (> D[0,0] (+ B[0,0] 0.000001)))", "sum", "unsat"),
        (EQUAL + BOX.replace("A", "C") + "(assert (> D[0,0] (+ B[0,0] 1.9)))", "sum", "sat"),
        (OTHER + TIED + "(assert (> (- D[0,0] B[0,0]) 0.51))", "sum scaled", "unsat"),
        (OTHER + TIED + "(assert (> (- D[0,0] B[0,0]) 0.49))", "sum scaled", "sat"),
        (HIDDEN + "(assert (< Z[0,0] -1.9))", "sum", "sat"),
        (HIDDEN + "(assert (> Z[0,0] (+ B[0,0] 0.01)))", "sum", "unsat"),
        (HIDDEN.replace('"z"', '"y"') + "(assert (< Z[0,0] -0.1))", "sum", "unsat"),
        (TWO + "(assert (or (> P[0] -0.9) (> Q[1] 0.1)))", "two", "unsat"),
        (TWO + "(assert (< P[1] -2.9))(assert (< Q[0] -0.9))", "two", "sat"),
        # A declared input is free, whatever value the file stores for it.
        (TWO.replace(" (declare-output Q real [2])", ""), "stored", "sat"),
        # Each of these is unsatisfiable over the reals, and satisfiable in the declared type.
        (SAME + BOX + "(assert (>= A[0,0] 1.00000001))", "same", "sat"),
        (SAME + BOX + "(assert (>= B[0,0] 1.00000001))", "same", "sat"),
        (SAME + BOX + "(assert (>= (+ B[0,0] 4096.0) 4097.0002))", "same", "sat"),
        (SAME + BOX + "(assert (>= B[0,0] (+ B[0,1] 2.00000001)))", "same", "sat"),
        (SAME + BOX + "(assert (> A[0,0] 0.5))(assert (< B[0,0] 0.1))", "absorbing", "sat"),
        # And these are the same in both.
        (SAME + BOX + "(assert (== A[0,0] 0.1))(assert (>= B[0,0] 0.1))", "same", "sat"),
        (SAME + BOX + "(assert (> B[0,0] (+ B[0,1] 2.001)))", "same", "unsat"),
        (SAME.replace("32", "64") + BOX + "(assert (>= B[0,0] 1.001))", "double", "unsat"),
        (SAME.replace("32", "64") + BOX + "(assert (== A[0,0] 0.1))", "double", "sat"),
    ],
)
def test_answers(files, text, models, answer):
    result = decide(files, text, *models.split(), timeout=60)
    assert result.answer == answer
    if answer == "sat":
        check_witness(*files(text, *models.split()), result.assignment)


def test_the_attack_finds_what_is_unsafe_only_through_rounding(files):
    """Neither the centre nor the two corners, which are replayed first, is unsafe here."""
    unsafe = "(assert (>= A[0,0] (+ A[0,1] 1.5)))(assert (< B[0,0] 0.1))(assert (> A[0,0] 0.5))"
    result = decide(files, SAME + BOX + unsafe, "absorbing", timeout=5)
    assert result.answer == "sat"
    check_witness(*files(SAME + BOX + unsafe, "absorbing"), result.assignment)


def test_real_arithmetic_can_be_asked_for(files):
    text = SAME + BOX + "(assert (>= A[0,0] 1.00000001))"
    assert decide(files, text, "same", arithmetic="real").answer == "unsat"


def test_a_witness_keeps_to_the_decimals_where_it_can(files):
    text = SAME + within("0.0", "0.1", "A[0,0]", "A[0,1]") + "(assert (>= B[0,0] 0.09999998))"
    assert float(decide(files, text, "same").assignment["A"][0, 0]) < 0.1


def test_an_input_bounded_only_by_its_distance_from_another(files):
    near = "(assert (<= C[0,{0}] (+ A[0,{0}] 0.1)))(assert (<= (- A[0,{0}] C[0,{0}]) 0.1))"
    text = EQUAL.replace("real", "float32") + near.format(0) + near.format(1)
    assert decide(files, text + "(assert (> D[0,0] 2.21))", "sum").answer == "unsat"
    assert decide(files, text + "(assert (> D[0,0] 2.19))", "sum").answer == "sat"


def test_a_pinned_input_and_its_copy_are_one_number(files):
    text = EQUAL + TIED + "(assert (== A[0,0] 0.1))(assert (>= B[0,0] 0.0))"
    found = decide(files, text, "sum").assignment
    assert found["A"][0, 0] == found["C"][0, 0] == 0.1


def test_a_serialised_tensor_replaces_only_an_earlier_one(files, tmp_path, capsys):
    query, (model,) = files(network() + BOX + "(assert (>= B[0,0] 0.0))", "sum")
    words = ["verify", query, "--network", f"f={model}", "--serialise-assignments", tmp_path]
    assert [solver.main(list(map(str, words))) for _ in range(2)] == [0, 0]
    (tmp_path / "A.pb").unlink()
    (tmp_path / "B.pb").write_bytes(model.read_bytes())
    assert solver.main(list(map(str, words))) == 2
    assert "B.pb exists and is not a tensor called B" in capsys.readouterr().err
    assert (tmp_path / "B.pb").read_bytes() == model.read_bytes()
    assert not (tmp_path / "A.pb").exists()


def test_a_decimal_is_rounded_once():
    just_over_a_tie = "1.000000059604644775390625000000001"
    assert nearest(just_over_a_tie, np.float32) > 1 == nearest(just_over_a_tie[:-1], np.float32)


def in_some_case(specification, x, y):
    """Whether the cases that a proof is about hold this point."""
    point, at = ExactPoint(np.float64(x), {}), specification.variables.inputs

    def total(term):
        return sum(c * (point(at[name]) if name else 1) for name, c in term.items())

    return any(
        case.is_unsafe(point, y)
        and all(total(term) == point(at[name]) for name, term in case.eliminated.items())
        and all(total(k.term) < 0 if k.strict else total(k.term) <= 0 for k in case.limits.values())
        for case in specification.cases
    )


def test_the_cases_hold_every_point_that_satisfies_a_rounded_comparison():
    """Each comparison is set to hold with nothing to spare, in float32."""
    random, head = np.random.default_rng(0), SAME + within("-8.0", "8.0", "A[0,0]", "A[0,1]")
    leaves = ["A[0,0]", "A[0,1]", "B[0,0]", "0.1", "-1.0", "1000.3", "0.0"]

    def term(depth):
        if not depth:
            return random.choice(leaves)
        kind, parts = random.choice(list("+-*")), range(random.integers(1, 4))
        words = [random.choice(leaves[3:]) if kind == "*" and k else term(depth - 1) for k in parts]
        return f"({kind} {' '.join(random.permutation(words))})"

    tried = 0
    for _ in range(400):
        a, b = random.uniform(-8, 8, (2, 1, 2)).astype("f4") * np.float32(random.choice([1, 1e-4]))
        if "[" not in (left := term(random.integers(3))):
            continue
        query = vnnlib.parse_query_string(f"{VERSION}{SAME}(assert (<= {left} 0.0))")
        reached = value(query.assertions[0].expr.lhs, {"A": a, "B": b})
        relation, towards = [("==", 0), ("<", 1), (">", -1)][random.integers(3)]
        limit = np.nextafter(reached, np.float32(towards * np.inf)) if towards else reached
        right = np.format_float_positional(limit, trim="0")
        if random.random() < 0.3:
            right, b[0, 1] = "B[0,1]", limit
        text = f"{VERSION}{head}(assert ({relation} {left} {right}))"
        assert satisfies(vnnlib.parse_query_string(text), {"A": a, "B": b})
        specification, tried = parse(text), tried + 1
        assert in_some_case(specification, a[0], b[0]), text
        assert specification.confirms(a[0], b[0]), text
    assert tried > 150


SAFE = "(assert (< B[0,0] -1.0))"


@pytest.mark.parametrize(
    ("text", "models", "words"),
    [
        (OTHER + TIED, "sum", "network g .* needs a model of its own"),
        (EQUAL + TIED, "sum scaled", "network g is declared equal-to f"),
        (network() + BOX, "sum scaled", "no network is named 'g'"),
        (network() + network("f", "C", "D") + BOX, "sum", "two networks have the name f"),
        (network() + network("g", "C", "D", "float32") + BOX, "sum sum", "may have no other"),
        (network(kind="float64") + BOX, "sum", "A is declared float64, but .* is float32"),
        (network(kind="float64") + BOX + "(assert (> A[0,0] 2.0))", "sum", "declared float64"),
        (network(kind="float16", outputs="[1,2]") + BOX, "half", "A is float16"),
        (network(kind="int32") + "(assert (< B[0,0] 1))", "sum", "A is declared int32"),
        (network(kind="Float32") + BOX, "sum", "A has the type Float32"),
        (network() + BOX, "same", r"B is declared \[1, 1\], but 'y' is \[1, 2\]"),
        (network() + BOX, "two", "1 inputs are declared, but the model has 2"),
        (network(outputs="[1,2]") + BOX, "best", "'y', which B stands for, is not of floats"),
        (HIDDEN.replace('"z"', '"w"'), "sum", "no node has the output 'w'"),
        (network() + BOX + "(assert (< B[0,1] 0.0))", "sum", "line 5: .* out of bounds"),
        (network() + BOX + "(assert (< A[0,-1] 0.0))", "sum", "line 5: an index is negative"),
        (network() + BOX + "(assert (< A[0,0.5] 0.0))", "sum", "not whole"),
        (network() + BOX + "(assert (< B[0,0] 1e-3))", "sum", "syntax error at line 5"),
        (network() + BOX + "(assert (< B[0,0] é))", "sum", "not ASCII"),
        (network() + BOX + "; \0\n" + SAFE, "sum", "line 5: a NUL"),
        (network() + BOX + "(assert" + "(and" * 10**5, "sum", "nest past"),
        (network(outputs="[100000,100000]") + BOX, "sum", "past the limit"),
        (SAME + BOX + f"(assert (> (* 0.5 {10**30}.0 B[0,0]) 1.0))", "same", "may overflow"),
    ],
    ids=lambda part: part[-40:],
)
def test_refusals(files, text, models, words):
    with pytest.raises(sr.InputError, match=words):
        decide(files, text, *models.split())


def test_an_argmax_s_scores_are_not_taken_for_the_file_s_outputs(tmp_path):
    """The class and two more values are as many as the three scores."""
    model = sr.load_model(
        onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["" : 17]> net (float[3] x) => (int64[1] c, float[2] e)'
            "<int64[2] at = {0, 1}> {c = ArgMax(x) e = Gather(x, at)}"
        )
    )
    first = "".join(f"(declare-const {n}_{k} Real)" for n in "XY" for k in range(3))
    first += within("0.0", "1.0", "X_0", "X_1", "X_2") + "(assert (>= Y_0 1.5))"
    second = VERSION + "(declare-network f (declare-input A real [3]) (declare-output B real [3]))"
    second += within("0.0", "1.0", "A[0]", "A[1]", "A[2]") + "(assert (>= B[0] 1.5))"
    for text in (first, second):
        (path := tmp_path / "q.vnnlib").write_text(text, encoding="utf-8")
        with pytest.raises(sr.UnsupportedError, match="from an ArgMax"):
            sr.verify_vnnlib(model, path)


def test_without_the_package(files, monkeypatch):
    monkeypatch.setattr("starreach.importers.vnnlib.declarations.find_spec", lambda _: None)
    with pytest.raises(sr.UnsupportedError, match="vnnlib package, which has no wheel"):
        decide(files, network() + BOX, "sum")


def test_a_model_built_in_python(files):
    query, _ = files(network() + BOX + "(assert (> B[0,0] 2.9))")
    assert sr.verify_vnnlib(sr.Dense([[1.0, 1.0]]), query).answer == "unsat"
    assert sr.verify_vnnlib(sr.Dense([[1.0, 2.0]]), query).assignment["B"] > 2.9


@pytest.mark.parametrize("name", ["single", "prop"])
def test_one_gzipped_file_serves_equal_networks(evidence, tmp_path, capsys, name):
    paths = [tmp_path / "model.onnx.gz", tmp_path / f"{name}.vnnlib.gz"]
    for path in paths:
        path.write_bytes(gzip.compress((evidence / "cases/vnnlib-2" / path.stem).read_bytes()))
    assert main(["vnnlib", *map(str, paths), "--timeout", "60"]) == 0
    assert capsys.readouterr() == ("unsat\n", "")


def test_both_executables_give_the_standard_s_assignment(files, tmp_path, capfd):
    hidden = '(declare-hidden Z float32 [1,1] "z")'
    text = network(kind="float32", hidden=hidden) + network("g", "C", "D", "float32")
    text += within("0.5", "0.5", "A[0,0]", "A[0,1]") + TIED
    query, (f, g) = files(text, "sum", "scaled")
    expected = {"A": [0.5, 0.5], "Z": [1.0], "B": [1.0], "C": [0.5, 0.5], "D": [1.25]}
    lines = [[f"{name} float32 [1,{len(v)}]", *map(str, v)] for name, v in expected.items()]
    printed = "\n".join(["sat", *reduce(operator.add, lines), ""]), ""
    assert main(["vnnlib", str(f), str(query), "--network", f"g={g}"]) == 0
    assert capfd.readouterr() == printed
    words = ["verify", str(query), "--network", f"g={g}", "--network", f"f={f}"]
    assert (solver.main(words), capfd.readouterr()) == (0, printed)

    assert solver.main([*words, "--serialise-assignments", str(tmp_path / "out")]) == 0
    assert capfd.readouterr() == ("sat\n", "")
    for name, values in expected.items():
        stored = onnx.numpy_helper.to_array(onnx.load_tensor(tmp_path / "out" / f"{name}.pb"))
        assert (stored.dtype, stored.tolist()) == (np.float32, [values])

    assert solver.main([*words, "--timeout", "1e-9"]) == 0
    assert capfd.readouterr().out == "timed-out\n"
    assert solver.main(words[:-2]) == 2
    out, error = capfd.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert "--network f=..." in error


def test_the_solver_describes_itself(capsys):
    for flag, line in (("--name", "starreach"), ("--version", sr.__version__)):
        with pytest.raises(SystemExit, match="0"):
            solver.main([flag])
        assert capsys.readouterr().out == line + "\n"
    answers = {}
    for flag in solver.CAPABILITIES:
        assert solver.main(["supports", flag]) == 0
        answers[flag] = capsys.readouterr().out.splitlines()
    oldest, newest = map(int, answers["--onnx-opset-versions"])
    assert oldest < 17 < newest <= onnx.defs.onnx_opset_version()
    text = f'<ir_version: 8, opset_import: ["" : {newest}]> net {MODELS["same"]}'
    onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    assert {"Gemm", "LSTM", "Relu"} < set(answers["--onnx-operators"])
    assert "float16" not in answers["--onnx-element-types"]
    assert solver.main(["supports"]) == 2


def random_model(net, random):
    """A ReLU network with the declared shapes."""
    (x,), (y,) = net.inputs, net.outputs
    width = math.prod(net.hidden[0].shape) if net.hidden else 4
    hidden = net.hidden[0].onnx_name.strip('"') if net.hidden else "h"
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        net (float{x.shape} x) => (float{y.shape or ""} y) {{
            flat = Flatten<axis = 0>(x) z = MatMul(flat, v) {hidden} = Relu(z)
            out = MatMul({hidden}, w) y = Reshape(out, shape)
        }}""")
    weights = {"v": (math.prod(x.shape), width), "w": (width, math.prod(y.shape))}
    arrays = {name: random.normal(size=size).astype("f4") for name, size in weights.items()}
    arrays["shape"] = np.array(y.shape, np.int64)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    return model


def test_the_standard_s_own_examples(public, tmp_path):
    """As published, and with `Real` respelt, which the package rejects in some of them."""
    random, outcomes = np.random.default_rng(0), {}
    for path in sorted(public("vnnlib_standard").glob("*.vnnlib")):
        for spelling in ("Real", "real"):
            (copy := tmp_path / path.name).write_text(path.read_text().replace("Real", spelling))
            try:
                query = vnnlib.parse_query_file(str(copy))
            except vnnlib.VNNLibException:
                with pytest.raises(sr.InputError, match=f"{path.name}.* package refuses"):
                    sr.verify_vnnlib(None, copy)
                continue
            onnx.save(random_model(query.networks[0], random), model := tmp_path / "m.onnx")
            if len(query.networks) > 1:
                with pytest.raises(sr.InputError, match="needs a model of its own"):
                    sr.verify_vnnlib(model, copy)
                continue
            result = sr.verify_vnnlib(model, copy, timeout=60)
            outcomes[path.stem] = result.answer
            if result.answer == "sat":
                check_witness(copy, [model], result.assignment)
            check_cases(query, parse(copy.read_text()), random)
    assert len(outcomes) == 9
    assert set(outcomes.values()) == {"sat", "unsat"}


def check_cases(query, specification, random):
    """Our cases and the package's tree agree at random points, in and around the box."""
    (net,), case = query.networks, next(iter(specification.cases), None)
    ones = np.ones(net.inputs[0].shape)
    box = case.within(1).box(ones.shape) if case else Box(-ones, ones)
    for _ in range(100):
        x = box.lower + (box.upper - box.lower) * random.uniform(-0.05, 1.05, box.lower.shape)
        scale = random.choice([1, 20])
        results = {t.name: random.normal(0, scale, t.shape) for t in net.hidden + net.outputs}
        y = np.concatenate([each.ravel() for each in results.values()])
        expected = satisfies(query, {net.inputs[0].name: x} | results)
        assert in_some_case(specification, x.ravel(), y) == expected
