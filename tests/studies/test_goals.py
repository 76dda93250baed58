"""Thresholds, the top k, every step and a class that never fires, on models that pass scores on."""

import itertools

import numpy as np
import onnx.parser
import pytest
import scipy.sparse

import starreach as sr
from starreach import cli
from starreach.properties import decisions
from starreach.properties.decisions import Accepted, Detector, ExpectedClasses, NeverTop, TopK
from tests.studies.models import save_onnx

pytestmark = pytest.mark.filterwarnings("ignore:(the data has no labels|the clean acc)")


def verdicts(model, x, labels, eps, **options):
    rows = sr.verify(model, sr.Dataset(x, labels), sr.Linf(eps), **{"timeout": 1} | options).rows
    return [row.verdict for row in rows]


def scores(n, *head):
    return sr.Sequential(sr.Dense(np.eye(n)), *map(sr.Activation, head))


def rules(n):
    plain = {"logits": False, "head": None}
    yield from (TopK(scores=n, k=k, **plain) for k in range(1, n))
    yield Accepted(scores=n, threshold=0.3, exclusive=False, **plain)
    yield NeverTop(scores=n, barred=1, **plain)
    for stream in (False, True):
        yield Detector(scores=1, off=-0.4, on=0.5, stream=stream, by_default=False, **plain)


@pytest.mark.parametrize("rule", list(rules(4)), ids=repr)
def test_the_property_holds_exactly_where_the_rule_is_right(rule):
    random, seen = np.random.default_rng(0), set()
    for _ in range(200):
        clean = random.normal(size=(3, rule.scores))
        classes = rule.decide(clean) * (not isinstance(rule, NeverTop))
        if isinstance(rule, Detector) and (classes < 0).any():
            continue
        held, y = (
            ExpectedClasses(classes, np.ones(3, bool), clean),
            clean + random.normal(size=clean.shape),
        )
        holds = rule.prop(held, np.arange(y.size), y.size).margin(y) > 0
        assert holds != rule.broken(held, y.ravel())
        seen.add(holds)
    assert seen == {True, False}


def test_a_step_counts_as_proved_only_if_every_history_gets_it_right():
    rule = Detector(
        scores=1, logits=False, head=None, off=-0.5, on=0.5, stream=True, by_default=False
    )
    random, count = np.random.default_rng(0), 0
    for clean in random.normal(size=(60, 6, 1)):
        held = ExpectedClasses(rule.decide(clean), np.ones(6, bool), clean)
        prop = rule.prop(held, np.arange(6), 6)
        proved = rule.step_margins(held, prop.weight @ clean[:, 0] + prop.bias - 0.4) > 0
        for signs in itertools.product((-0.4, 0.4), repeat=6):
            assert not (rule.wrong_steps(held, clean[:, 0] + signs) & proved).any()
        count += proved.sum()
    assert count > 200


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_a_threshold_is_on_the_output_after_its_sigmoid(arithmetic):
    sigmoid, x = scores(1, "sigmoid"), [[3.3], [3.1], [1.1], [2.0]]  # σ(2.197) is 0.9.
    found = verdicts(sigmoid, x, [1, 1, 0, 1], 1, threshold=0.9, arithmetic=arithmetic)
    assert found == ["verified", "falsified", "verified", "misclassified"]


def test_a_lone_decision_must_clear_the_band():
    found = verdicts(scores(1), [[2.1], [1.5], [0.0], [-2.1]], [1, 1, 0, 0], 1, threshold=(-1, 1))
    assert found == ["verified", "falsified", "misclassified", "verified"]


def test_the_highest_of_several_scores_must_pass_the_threshold():
    softmax, x = scores(3, "softmax"), [[5.0, 0, 0], [3.0, 0, 0], [2.0, 0, 0]]
    found = verdicts(softmax, x, [0, 0, 0], 0.5, threshold=0.8)
    assert found == ["verified", "falsified", "misclassified"]


def test_one_score_of_several():
    x = [[9.0, 3.0, 0], [9.0, 2.2, 0], [9.0, 1.0, 0]]
    options = {"threshold": 2, "score": "Yes", "classes": "no,yes,stop"}
    found = verdicts(scores(3), x, ["yes", "yes", "stop"], 0.5, **options)
    assert found == ["verified", "falsified", "verified"]


def test_the_top_k_lets_rivals_take_turns(monkeypatch):
    # Either rival can pass the label, but not both at once.
    turns = sr.Dense([[0.0], [1.0], [-1.0], [0.0]], [0.5, 0, 0, -9])
    assert verdicts(turns, [[0.0]], [0], 1) == ["falsified"]
    assert verdicts(turns, [[0.0]], [0], 1, top_k=2, timeout=10) == ["verified"]
    x = [[2.0, 9, 0], [0.5, 9, 0], [-1.0, 9, 0]]
    expected = ["verified", "falsified", "misclassified"]
    assert verdicts(scores(3), x, [0] * 3, 0.5, top_k=2) == expected
    monkeypatch.setattr(decisions, "MOST_ATOMS", 1)
    assert verdicts(scores(4), [[*row, -5] for row in x], [0] * 3, 0.5, top_k=2) == expected


def test_a_class_that_never_fires():
    quiet, close, loud = ([[5.0, 0], [5.0, score], [5.0, 0]] for score in (1.0, 4.5, 6.0))
    options = {"never": "wake", "classes": "rest,wake"}
    found = verdicts(scores(2), [quiet, close, loud], ["noise"] * 3, 0.5, **options)
    assert found == ["verified", "falsified", "misclassified"]
    assert verdicts(scores(2), [quiet], None, 0.5, threshold=1.2, **options) == ["falsified"]
    stream = sr.Stream(sr.Dense([[1.0, 1.0]]), window=2)
    assert verdicts(
        stream, [[-1.0] * 6, [-1, -1, -1, 0.5, -1, -1]], None, 0.4, never=1, threshold=0
    ) == ["verified", "falsified"]


CLIP = np.array([[3.0], [0.2], [-3.0], [-0.2], [3.0]])


def steps(data, perturbation=None, **options):
    perturbation = perturbation or sr.Linf(0.5)
    return sr.verify(scores(1), data, perturbation, every_step=True, **{"threshold": 0} | options)


def test_every_step_gets_a_verdict(tmp_path):
    report = steps(sr.Dataset([CLIP, CLIP[:3:2]]), [sr.Linf(0.1), sr.Linf(0.5)], out=tmp_path)
    assert [(row.verdict, row.steps) for row in report.rows] == [
        ("verified", "vvvvv"),
        ("falsified", "vfvfv"),
        ("verified", "vv"),
        ("verified", "vv"),
    ]
    assert report.rows[1].becomes in ("0 at step 1", "1 at step 3")
    stored = sr.load_report(tmp_path)
    assert stored.rows == report.rows
    assert (stored.cells[1].steps_verified, stored.cells[1].steps_falsified) == (5, 2)
    assert "steps proved" in str(stored)
    assert stored.plot_steps().axes[1].get_title().endswith("5 of 7 steps proved")
    assert "step&#x27;s verdict over time" in stored.to_html()
    assert steps(sr.Dataset([CLIP]), method="star").rows[0].steps == "vuvuv"


def test_hysteresis_holds_the_steps_inside_its_band():
    assert steps(sr.Dataset([CLIP]), threshold=(-1, 1)).rows[0].steps == "vvvvv"


def test_a_step_is_proved_only_on_every_member_of_a_union():
    clip = np.array([[3.0]] * 3 + [[-3.0]] * 3)
    assert steps(sr.Dataset([clip]), sr.Shift(1)).rows[0].steps == "vvffvv"


def test_a_false_wake_without_noise_fails_the_gate(tmp_path, capsys):
    model = save_onnx(tmp_path / "m.onnx", [("Sigmoid", "x", "y", {})], (1, "time", 1))
    np.savez(tmp_path / "d.npz", x=[[[-3.0], [-3.0]], [[-3.0], [3.0]]])
    words = f"verify {model} {tmp_path}/d.npz --perturb linf:0.1 --never 1 --out {tmp_path}/r"
    assert cli.main([*words.split(), "--require-pr", "50"]) == 0
    assert cli.main([*words.split(), "--require-pr", "100"]) == 3
    assert "1 wrong without noise" in capsys.readouterr().err


def test_steps_with_labels_on_the_command_line(tmp_path, capsys):
    model = save_onnx(tmp_path / "m.onnx", [("Sigmoid", "x", "y", {})], (1, "time", 1))
    # The second row could be read as one-hot.
    np.savez(tmp_path / "d.npz", x=[CLIP, CLIP], y=[[1, 1, 0, 0, 1], [1, 0, 0, 0, 0]])
    words = (
        f"verify {model} {tmp_path}/d.npz --perturb linf --eps 0.1 --every-step --out {tmp_path}/r"
    )
    assert cli.main([*words.split(), "--require-pr", "100", "--require-accuracy", "50"]) == 0
    rows = sr.load_report(tmp_path / "r").rows
    assert [(r.verdict, r.steps) for r in rows] == [
        ("verified", "vvvvv"),
        ("misclassified", "vmvvm"),
    ]
    assert cli.main([*words.split(), "--require-accuracy", "51"]) == 3
    assert "certified accuracy of linf at 0.1 is 50.00%" in capsys.readouterr().err


def test_a_radius_is_that_of_all_steps():
    (row,) = sr.radius(scores(1), sr.Dataset([CLIP]), sr.Linf, every_step=True, threshold=0).rows
    assert 0.198 < row.proved < 0.2 <= row.refuted < 0.202


def test_many_outputs_make_a_sparse_property():
    x = np.zeros((1, 600, 2))
    assert verdicts(scores(2), x, None, 0.1, tolerance=0.2) == ["verified"]
    assert verdicts(scores(2), x, None, 0.3, tolerance=0.2) == ["falsified"]
    positive = sr.Property(scipy.sparse.eye_array(1200), np.ones(1200), np.arange(1200))
    assert verdicts(scores(2), x, None, 0.5, prop=positive) == ["verified"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"threshold": 50}, "cannot cross the threshold 50"),
        ({"threshold": "high"}, "takes a number"),
        ({"threshold": 0.2}, "always above 0.2.*`score=`"),
        ({"threshold": (0.6, 0.7)}, "for one score"),
        ({"top_k": 3}, "under the number of classes"),
        ({"top_k": 0}, "whole number from 1"),
        ({"top_k": 2, "never": 0}, "not both"),
        ({"never": "yes"}, "the model's are 0, 1, 2"),
        ({"every_step": True, "tolerance": 1}, "not both"),
    ],
)
def test_a_goal_that_cannot_be_meant_is_refused(options, cause):
    with pytest.raises(sr.InputError, match=cause):
        verdicts(scores(3, "softmax"), [[5.0, 0, 0]], [0], 0.1, **options)


def test_labels_must_be_one_for_each_step():
    with pytest.raises(sr.InputError, match="3 labels, but the model decides 5 steps"):
        steps(sr.Dataset([CLIP], targets=[[1, 0, 1]]))


def fixed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> model {text}')


@pytest.mark.parametrize(
    "mixing",
    ["y = Identity(z)", "m = ReduceMean<axes=[1]>(z) s = Sub(m, m) h = Add(z, s) y = MatMul(h, e)"],
)
def test_steps_of_a_fixed_length_are_found_by_the_wiring(mixing):
    """Three steps in, and two steps of three classes out."""
    model = fixed(f"""(float[1,3,1] x) => (float[1,2,3] y)
        <float[3,1,2] w = {{1,1,1,-1,-1,1}}, float[3,3] e = {{1,0,0,0,1,0,0,0,1}}> {{
        a = Transpose<perm=[0,2,1]>(x) b = Conv(a, w) z = Transpose<perm=[0,2,1]>(b) {mixing} }}""")
    options = {"x": [[[2], [0.1], [1]]], "labels": [0], "layout": "btf", "output_step": 0}
    assert verdicts(model, eps=0.2, **options) == ["falsified"]
    assert verdicts(model, eps=0.05, **options) == ["verified"]


def three_steps(nodes):
    weights = "float[3,3] w = {1,0,0,0,2,0,0,0,3}, float[3,1] v = {1,-0.5,0}"
    return fixed(f"(float[1,3,3] x) => (float[1,3] y) <{weights}> {{ {nodes} y = Flatten(z) }}")


@pytest.mark.parametrize(
    "nodes",
    [
        "h = MatMul(x, w) z = MatMul(h, v)",
        "m = ReduceMean<axes=[1]>(x) h = Add(x, m) s = MatMul(h, v) z = Sigmoid(s)",
        "s = MatMul(x, v) m = ReduceMean<axes=[1]>(s) z = Add(s, m)",
        "m = ReduceMean<axes=[1]>(x) h = Add(x, m) z = ReduceMean<axes=[2]>(h)",
    ],
)
def test_a_score_for_each_of_a_fixed_number_of_steps_is_not_read_as_classes(nodes):
    x = [[[3.0, 0, 0], [1.0, 0, 0], [2.0, 0, 0]]]
    with pytest.raises(sr.InputError, match="at every step"):
        verdicts(three_steps(nodes), x, [0], 0.1, layout="btf")
    goal = {"never": 1, "threshold": None if "Sigmoid" in nodes else 0}
    assert verdicts(three_steps(nodes), x, None, 0.1, layout="btf", **goal) == ["misclassified"]


@pytest.mark.parametrize(
    "nodes",
    [
        "z = ReduceMean<axes=[1]>(x)",
        "h = MatMul(x, w) z = ReduceMax<axes=[1]>(h)",
        "m = ReduceMean<axes=[1]>(x) h = MatMul(m, w) e = Exp(h) s = ReduceSum(e) z = Div(e, s)",
    ],
)
def test_as_many_classes_as_steps_are_still_classes(nodes):
    x = [[[3.0, 0, 0], [1.0, 0, 0], [2.0, 0, 0]]]
    for goal in ({}, {"never": 1}):
        assert verdicts(three_steps(nodes), x, [0], 0.1, layout="btf", **goal) == ["verified"]


BRANCHES = """(float[1,2] x) => (float[1,1] y)
    <float[2,1] w = {1,0}, float[2,1] v = {2,0}, float[2,1] u = {0,1}, float zero = {0}> {
    s = MatMul(x, u) c = Greater(s, zero)
    y = If(c) <then_branch = a () => (float[1,1] p) { z = MatMul(x, w) p = Sigmoid(z) },
               else_branch = b () => (float[1,1] q) { t = MatMul(x, v) q = %s(t) }> }"""


def test_a_sigmoid_on_each_branch_is_a_probability():
    x = [[3.0, 5], [3.0, 0.1], [0.5, -5], [-3.0, -0.1]]  # The second and the last reach both.
    found = verdicts(fixed(BRANCHES % "Sigmoid"), x, [1, 1, 1, 0], 1)
    assert found == ["verified", "verified", "falsified", "verified"]


def test_branches_of_two_kinds_are_not_given_one_threshold():
    data = sr.Dataset([[3.0, -5], [3.0, 5]], [1, 1])
    logit, probability = sr.verify(fixed(BRANCHES % "Identity"), data, sr.Linf(1)).rows
    assert (logit.verdict, probability.verdict) == ("unknown", "verified")
    assert "`threshold=`" in logit.note


def test_a_stream_that_never_leaves_the_band_stays_in_class_0():
    stream, goal = sr.Stream(scores(1), 1), {"never": 0, "threshold": (0.35, 0.5)}
    clips = [[0.45, 0.45], [0.52, 0.45], [0.6, 0.45], [0.6, 0.37]]
    found = verdicts(stream, clips, None, 0.05, **goal)
    assert found == ["misclassified", "falsified", "verified", "falsified"]


def test_a_folder_is_about_one_output_whatever_it_is_called(tmp_path):
    goal = {"score": "a", "threshold": 0.5, "out": tmp_path}
    assert verdicts(scores(2), [[3, 0.55]], None, 0.2, classes="a,b", **goal) == ["verified"]
    with pytest.raises(sr.InputError, match="another property"):
        verdicts(scores(2), [[3, 0.55]], None, 0.2, classes="b,a", **goal)


@pytest.mark.parametrize("goal", [{"tolerance": 0.5}, {"threshold": 0.5, "score": 1}])
def test_the_scores_behind_an_argmax_are_not_its_values(goal):
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[1, 2] x) => (int64[1, 1] y) '
        "{ y = ArgMax<axis = 1>(x) }"
    )
    picker = sr.load_model(proto)
    for model in (picker, sr.Stream(picker, 2), sr.Sequential(scores(2), picker)):
        with pytest.raises(sr.InputError, match="from an ArgMax"):
            verdicts(model, [[1, 1.05]], None, 0.1, **goal)
    with pytest.raises(sr.InputError, match="must be the last"):
        sr.Sequential(picker, scores(2))


def frame_detector(path, classes=1, head="Sigmoid"):
    """Scores for every second of 4 steps, from the sum of a pair. The last class gets that sum."""
    nodes = [("Conv", "x w", "z", {"strides": [2]}), (head, "z", "y", {})]
    weight = np.r_[np.zeros((classes - 1, 2, 2)), np.ones((1, 2, 2))]
    return sr.load_model(save_onnx(path / "m.onnx", nodes, (1, 2, 4), w=weight))


@pytest.mark.parametrize(
    ("classes", "head", "goal"),
    [(1, "Sigmoid", {"threshold": 0.5}), (1, "Identity", {"threshold": 0}), (3, "Identity", {})],
)
def test_the_frames_of_a_window_are_steps_and_not_classes(tmp_path, classes, head, goal):
    stream, x = (
        sr.Stream(frame_detector(tmp_path, classes, head), 4, layout="bft"),
        -np.ones((8, 2)),
    )
    x[4:6] = -0.01
    goal = goal | {"never": max(classes - 1, 1)}
    assert verdicts(stream, [x], None, 0.1, **goal) == ["falsified"]
    assert verdicts(stream, [x], None, 0.1, output_step=-1, **goal) == ["verified"]
    report = sr.verify(stream, sr.Dataset([x]), sr.Linf(0.1), every_step=True, **goal)
    assert report.rows[0].steps == "vvfv"


def test_a_sigmoid_for_each_frame_of_a_fixed_length_names_no_classes(tmp_path):
    with pytest.raises(sr.InputError, match="an output at every step"):
        verdicts(frame_detector(tmp_path), [np.ones((4, 2))], [0], 0.1, layout="bft")


@pytest.mark.parametrize("goal", [{}, {"threshold": 0.5}])
def test_a_score_that_is_constant_at_one_sample_can_still_cross(tmp_path, goal):
    nodes = [("Sigmoid", "x", "p", {}), ("Greater", "x gate", "on", {})]
    nodes.append(("Where", "on p zero", "y", {}))
    gated = save_onnx(tmp_path / "m.onnx", nodes, (1, 1), gate=-1, zero=0)
    found = verdicts(gated, [[2.0], [0.1], [-3.0]], [1, 1, 0], 0.5, **goal)
    assert found == ["verified", "falsified", "verified"]


def test_outputs_that_may_be_steps_or_classes_are_asked_about():
    """The first step is made in another way than the rest, and all of them read the whole input."""
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        detector (float[1, 3, 1] x) => (float[1, 3, 1] y)
        <bool[1, 3, 1] first = {1, 0, 0}> {
            mean = ReduceMean(x)
            sum = Add(x, mean)
            top = ReduceMax(sum)
            last = Tanh(top)
            both = Mul(last, sum)
            z = Where(first, last, both)
            y = Sigmoid(z)
        }""")
    x, goal = [np.array([[-1.0], [-3.0], [-1.0]])], {"never": 1, "layout": "btf"}
    with pytest.raises(sr.InputError, match="may be classes, or one score at each"):
        verdicts(proto, x, None, 0.1, **goal)
    assert verdicts(proto, x, None, 0.1, every_step=True, **goal) == ["misclassified"]
