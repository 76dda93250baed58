import gzip
import operator
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from starreach.base import clock
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.vnnlib import parse, read

DECLARED = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1"))
HEAD = DECLARED + "(assert (<= -2 X_0 2)) (assert (<= -2 X_1 2))\n"
RELATIONS = {
    "<=": operator.le,
    "<": operator.lt,
    ">=": operator.ge,
    ">": operator.gt,
    "=": operator.eq,
    "==": operator.eq,
    "distinct": operator.ne,
}

numbers = st.sampled_from(
    ["0", "1", "-1", "1.", "+.5", "5e-1", "0.1", ["-", "0.5"], ["/", "1", "3"]]
)
outputs = st.recursive(
    st.sampled_from(["Y_0", "Y_1"]) | numbers,
    lambda inner: (
        st.tuples(st.sampled_from("+-"), inner, inner) | st.tuples(st.just("*"), numbers, inner)
    ),
    max_leaves=3,
)
relations, inputs = st.sampled_from(list(RELATIONS)), st.sampled_from(["X_0", "X_1"])
sums = st.tuples(st.sampled_from("+-"), inputs | numbers, st.tuples(st.just("*"), inputs, numbers))
formulas = st.recursive(
    st.tuples(relations, outputs, outputs)
    | st.tuples(relations, inputs, numbers)
    | st.tuples(relations, sums, inputs | outputs)
    | st.tuples(st.just("="), inputs, sums | inputs)
    | st.tuples(relations, numbers, st.tuples(st.just("*"), inputs, numbers)),
    lambda inner: (
        st.tuples(st.sampled_from(["and", "or", "=>"]), inner, inner)
        | st.tuples(st.just("not"), inner)
    ),
    max_leaves=6,
)


def written(tree, space):
    return tree if isinstance(tree, str) else f"({space.join(written(t, space) for t in tree)})"


def value(tree, values):
    if isinstance(tree, str):
        return values[tree] if tree in values else Fraction(tree)
    functions = {
        **RELATIONS,
        "+": operator.add,
        "-": lambda a, b=None: -a if b is None else a - b,
        "*": operator.mul,
        "/": operator.truediv,
        "and": operator.and_,
        "or": operator.or_,
        "not": operator.not_,
        "=>": operator.le,
    }
    return functions[tree[0]](*(value(t, values) for t in tree[1:]))


@settings(max_examples=150)
@given(st.lists(formulas, min_size=1, max_size=2), st.sampled_from([" ", "\r\n\t", " ; (or\n"]))
def test_cases_mean_what_the_formula_means(trees, space):
    cases = parse(HEAD + "".join(written(("assert", tree), space) for tree in trees)).cases
    forms = [(case, case.box((2,)), case.safe(np.ones(2))) for case in cases]
    grid = [-1.0, 0.0, 0.5, 1.0]
    for numbers in list(product(grid, repeat=4))[::5]:
        x, y = np.reshape(numbers, (2, 2))
        values = dict(zip(("X_0", "X_1", "Y_0", "Y_1"), map(Fraction, numbers), strict=True))
        found = False
        for case, box, prop in forms:
            point = case.point(x, np.float64)
            moved = values | {"X_0": point(0), "X_1": point(1)}
            if case.is_unsafe(point, y):
                assert all(value(tree, moved) for tree in trees)
            if moved == values and case.is_unsafe(point, y):
                found, free = True, [name not in case.eliminated for name in ("X_0", "X_1")]
                assert box.contains(x * free)
                assert prop.margin(np.r_[y, [float(values[n]) for n in case.constrained]]) <= 1e-15
        assert found == all(value(tree, values) for tree in trees)


TOKENS = [*"()()()-*/0|;", '"', "assert", "or", "and", "not", "<=", "X_0", "Y_1", "1e9"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TOKENS)))
def test_any_text_is_read_or_refused_in_one_line(tokens):
    try:
        message = str(parse(f"{HEAD}(assert ({' '.join(tokens)}))").variables.shape)
    except InputError as error:
        message = str(error)
    assert message == "(2,)" or (message.startswith("line ") and "\n" not in message)


def test_spellings_and_outward_rounding(tmp_path):
    path = tmp_path / "p.vnnlib"
    text = (
        f"; é\r\n(set-logic QF_LRA){DECLARED}(assert (>= X_0 -5e-324))(assert(<= X_0 1e-3))\r\n"
        "(assert (<= (- 0.5) X_1))(assert (>= 0.1 X_1)) ; )\r\n"
        "(assert (or (<= Y_0 Y_1) (and (>= Y_0 0.1) (>= Y_1 2))))(check-sat)"
    )
    path.write_bytes(text.encode("utf-8-sig"))
    (case,) = read(path).cases
    box, prop = case.box((2,)), case.safe(np.zeros(2))
    assert box.lower.tolist() == [-1e-323, -0.5]
    assert np.nextafter(box.upper[1], 0) < Fraction("0.1") <= box.upper[1]
    assert float(case.point(np.ones(2), np.float32).x[1]) < Fraction("0.1")
    assert prop.weight.tolist() == [[1, -1], [-1, 0], [0, -1]]
    assert prop.clause.tolist() == [0, 1, 1]
    assert prop.bias[1] < Fraction("0.1")


def test_a_rounded_coefficient_is_paid_for():
    (case,) = parse(HEAD + "(assert (<= (* 0.1 Y_0) Y_1))").cases
    prop = case.safe(np.array([1e6, 1e6]))
    # On the boundary, the file's atom holds, so ours must not be positive.
    assert Fraction(prop.weight[0, 0]) * -(10**6) + 10**5 + Fraction(prop.bias[0]) <= 0


def test_disjuncts_with_one_box_share_a_case():
    either = "(assert (or (<= X_0 -1) (>= X_0 1) (>= X_0 3)))(assert (or (<= Y_0 0) (<= Y_1 0)))"
    assert [len(case.clauses) for case in parse(HEAD + either).cases] == [2, 2]


@pytest.mark.parametrize(
    ("text", "error", "cause"),
    [
        ("", InputError, "X_0 is not declared"),
        (HEAD + "(declare-const X_3 Real)", InputError, "X_2 is not declared"),
        (HEAD + "(assert (<= Y_2 0))", InputError, "line 2: 'Y_2' is neither"),
        (HEAD + "(assert (<= Y_0 nan))", InputError, "neither a number"),
        (HEAD + "(assert (<= Y_0 1e999999999))", InputError, "neither a number"),
        (HEAD + "(assert (<= Y_0 1e999))", UnsupportedError, "past the range"),
        (HEAD + "(assert (<= Y_0 0)", InputError, "never closed"),
        (HEAD + ")", InputError, "outside any bracket"),
        (HEAD + "(assert (<= Y_0 (/ 1 0)))", InputError, "by zero"),
        (HEAD + "(assert (<= (/ Y_0 Y_1) 0))", UnsupportedError, "divides by a variable"),
        (HEAD + f"(assert (<= (*{' Y_0' * 17}) 0))", UnsupportedError, "more than 16 variables"),
        (HEAD + "(declare-const x_0 Real)", InputError, "declared twice"),
        (HEAD + "(declare-const X_0_0 Real)", InputError, "same number of indices"),
        (HEAD + "(define-fun X_0 () Real 1)", InputError, "is taken"),
        (HEAD + "(assert (xor true false))", UnsupportedError, "xor"),
        (HEAD + "(check-sat)(assert (<= Y_0 0))(check-sat)", UnsupportedError, "follows .check"),
        (HEAD + "(exit)(assert false)", UnsupportedError, "line 2: an assertion follows .exit"),
        ("(declare-network f)", InputError, "must start with .vnnlib-version"),
        (HEAD + "(assert " + "(not " * 10_000, UnsupportedError, "nest past"),
        (HEAD + "(assert (and" + "(or (< Y_0 0) (< Y_1 0))" * 60 + "))", UnsupportedError, "limit"),
        (HEAD + "(assert (or (< Y_0 0) (< Y_1 0)))" * 60, UnsupportedError, "limit"),
    ],
    ids=lambda item: item[-24:] if isinstance(item, str) else "",
)
def test_refusals_name_the_cause(text, error, cause):
    with pytest.raises(error, match=cause):
        parse(text)


def test_reading_keeps_the_deadline():
    with pytest.raises(TimeoutError), clock.limit(0):
        parse(HEAD)


def test_other_names_and_definitions():
    names = ["x_1_0", "x_0_1", "x_0_0", "x_1_1"]
    text = "(declare-const y_0 Real)(define-fun eps () Real (/ 1 4))" + "".join(
        f"(declare-const {name} Real)(assert (! (<= {k} {name} (+ {k} eps)) :named a{k}))"
        for k, name in enumerate(names)
    )
    (case,) = parse(text).cases
    assert case.variables.shape == (2, 2)
    assert case.box((4,)).upper.tolist() == [2.25, 1.25, 0.25, 3.25]


@pytest.mark.parametrize(
    ("assertions", "lower", "upper"),
    [
        ("(>= X_0 0) (>= X_1 1) (<= (+ X_0 (* 2 X_1)) 5)", [0, 1], [3, 2.5]),
        ("(<= -1 X_0 1) (<= X_0 X_1 (+ X_0 0.5))", [-1, -1], [1, 1.5]),
        ("(<= -1 X_0 1) (= X_1 (* 2 X_0)) (<= X_1 1)", [-1, 0], [0.5, 0]),
    ],
)
def test_limits_follow_from_constraints(assertions, lower, upper):
    (case,) = parse(f"{DECLARED}(assert (and {assertions}))").cases
    assert (case.box((2,)).lower.tolist(), case.box((2,)).upper.tolist()) == (lower, upper)


def test_gzipped_files(tmp_path, monkeypatch):
    path, packed = tmp_path / "p.vnnlib.GZ", gzip.compress(HEAD.encode())
    path.write_bytes(packed)
    assert len(read(path).cases) == 1
    for damaged in (packed[:-9], packed[:12] + bytes(9) + packed[21:], HEAD.encode()):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="cannot read"):
            read(path)
    path.write_bytes(packed)
    monkeypatch.setattr("starreach.importers.vnnlib.MAX_CHARACTERS", len(HEAD) - 1)
    with pytest.raises(UnsupportedError, match="past the limit"):
        read(path)
