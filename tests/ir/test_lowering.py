from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import starreach as sr
from starreach.base import clock
from starreach.base.errors import InputError, UnsupportedError
from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.ir.concrete import Evaluator
from starreach.ir.lowering import lower
from starreach.ir.nodes import Unary
from starreach.ir.ops import Affine, Energy, Load, reads
from starreach.ir.packing import pack
from starreach.ir.repeats import TracedStep
from starreach.ir.sparsity import Diagonals, cheaper_form
from starreach.ir.tensor import Builder
from starreach.relaxations.functions import Fn, Fn2
from tests.networks import around, gru, log_bands, lstm, traced

WEIGHT = np.random.default_rng(0).normal(size=(5, 4))


def mixed(x):
    h = x.linear(WEIGHT, WEIGHT[:, 0]).transpose().apply(Fn.ELU, 1.3)
    padded = x.builder.concatenate([np.ones((5, 2)), h], 1)
    return (padded.max(1) * h.mean(1) + h[:, 0] * h[:, 0] + h[:, 0]).softmax()


def sparse_matrix(height=60, width=128):
    """Rows of 0 to 3 entries, and columns of none."""
    rng, weight = np.random.default_rng(1), np.zeros((height, width))
    for i, row in enumerate(weight):
        row[rng.choice(width, i % 4, replace=False)] = rng.normal(size=i % 4)
    return weight


def banded_matrix(size=240, channels=8):
    """A convolution over three steps, written out as one matrix."""
    step = np.arange(size) // channels
    return np.random.default_rng(1).normal(size=(size, size)) * (abs(step[:, None] - step) <= 1)


def delay_line(x):
    """A step whose first state is an earlier input, and whose second is read two steps later."""

    def step(x, states):
        before, slow, slower = states
        return (x * before + slower).tanh(), (x, (x + slow).sigmoid(), slow)

    zero = x.builder.tensor(np.zeros(2))
    traced_step = TracedStep.trace(step, [(2,)] * 4, x.builder.for_step)
    return traced_step.repeat(x, [zero] * 3)[0][-2:, 0]


def uneven_frames(x):
    """Frames of which some differ from the first in their scales, and some in their wiring."""
    scaled = x * np.where(np.arange(80) // 10 == 3, 2.0, 1.0)
    frames = np.arange(0, 76, 3)[:, None] + np.arange(4)
    frames[20, 1] = frames[20, 0]
    return scaled[frames].linear(WEIGHT).apply(Fn.SQUARE).linear(np.abs(WEIGHT.T))


def layer(kind, gates, inputs, **options):
    rng = np.random.default_rng(inputs)
    shapes = (gates * 4, inputs), (gates * 4, 4), gates * 4
    return kind(*(rng.normal(size=shape) for shape in shapes), **options)


STACK = sr.Sequential(layer(sr.GRU, 3, 3, sequences=True), layer(sr.LSTM, 4, 4))
PADDED = sr.Conv1D(np.random.default_rng(0).normal(size=(2, 3, 5)), padding="same")

GRAPHS = {
    "sparse": traced((2, 128), lambda x: (x.tanh().linear(sparse_matrix()) + 1).relu()),
    "banded": traced((2, 240), lambda x: (x.tanh().linear(banded_matrix() / 8) + 1).relu()),
    "delay line": traced((6, 2), delay_line),
    "uneven frames": traced((80,), uneven_frames),
    "stacked": STACK.graph((2, 5, 3)),
    "padded": PADDED.graph((1, 3, 3)),
    "lstm": lstm(),
    "gru": gru(False),
    "unrolled gru": gru(True),
    "bands": log_bands(),
    "mixed": traced((11, 4), mixed),
    "repeated outputs": traced((3,), lambda x: x[[2, 0, 2]]),
}


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_a_program_has_the_values_and_gradients_of_its_graph(graph):
    rng = np.random.default_rng(0)
    x, step = rng.normal(size=(2, 3, *graph.input_shape))
    evaluator = Evaluator(lower(graph, logits=False, bands=False), 3)
    y = evaluator.outputs(x.reshape(3, -1).T)
    np.testing.assert_allclose(y.T, graph.evaluate(x).reshape(3, -1), atol=1e-12)
    weights = rng.normal(size=y.shape)
    rates = (graph.evaluate(x + 1e-7 * step) - graph.evaluate(x - 1e-7 * step)).reshape(
        3, -1
    ) / 2e-7
    ours = (evaluator.gradients(weights).T * step.reshape(3, -1)).sum(axis=1)
    np.testing.assert_allclose(ours, (rates * weights.T).sum(axis=1), rtol=1e-5, atol=1e-6)


def test_an_lstm_becomes_gates_in_time_order():
    program = lower(lstm(steps=3))
    assert not any(isinstance(op, Unary) for op in program.ops)
    loads = [i for i, op in enumerate(program.ops) if isinstance(op, Load)]
    assert [program.ops[i].positions[0] for i in loads] == [0, 3, 6]
    assert all(program.first[i] in reads(program.ops[i + 1]) for i in loads)
    assert sum(getattr(op, "function", None) is Fn2.GATE_TANH for op in program.ops) == 6


def test_both_spellings_of_a_gru_get_the_same_bounds():
    box, widths = around(gru(True), 0.1), []
    for program in (lower(gru(True)), lower(gru(False))):
        ranges = star_ranges(program, box)
        widths.append((ranges.upper - ranges.lower)[program.outputs])
    np.testing.assert_allclose(*widths, rtol=1e-9)


def test_frames_share_one_set_of_bands_over_the_raw_samples():
    energies = [op for op in lower(log_bands()).ops if isinstance(op, Energy)]
    assert [len(op.x) for op in energies] == [17, 17, 17]
    assert len({id(op.bands) for op in energies}) == 1


def test_a_difference_of_squares_is_no_band_energy():
    def build(x):
        squares = x.linear(WEIGHT).apply(Fn.SQUARE)
        return (squares[1:] - squares[:-1]).linear(np.ones((1, 4)))

    assert not any(isinstance(op, Energy) for op in lower(traced((4,), build)).ops)


def test_bad_weights_and_huge_graphs_are_refused_by_name():
    builder = Builder((4,))
    builder.source = "dense_1"
    with pytest.raises(InputError, match=r"dense_1.*NaN"):
        builder.input.linear(WEIGHT * np.nan)
    with pytest.raises(UnsupportedError, match="limit"):
        Builder((10**9,))


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_a_program_encloses_its_graph_tightly_at_a_point(graph):
    box, program = around(graph, 1e-9), lower(graph, logits=False)
    ranges, y = star_ranges(program, box), graph.evaluate(box.centre)
    low, high = ranges.lower[program.outputs], ranges.upper[program.outputs]
    assert ((low <= y) & (y <= high) & (high - low < 1e-5)).all()


def test_a_repeated_step_lowers_as_its_copies_do():
    graph = STACK.graph((1, 6, 3))
    assert [len(repeat.x) for repeat in graph.repeats] == [5, 5]
    ours, flat = pack(lower(graph)), pack(lower(replace(graph, repeats=(), programs={})))
    for name in ("ops", "slots", "reads", "outputs"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(flat, name))
    assert len(ours.weights) == len(pack(lower(STACK.graph((1, 60, 3)))).weights)


def test_unused_rows_of_a_batch_cost_nothing():
    first = traced((3, 5, 3), lambda x: STACK.build(x)[0])
    assert lower(first).first[-1] == lower(STACK.graph((1, 5, 3))).first[-1]


def test_zeros_cost_no_products():
    terms = [t for op in lower(GRAPHS["padded"]).ops if isinstance(op, Affine) for t in op.terms]
    assert [weight.shape for weight, _ in terms] == [(2, 9)] * 3
    assert not pack(lower(GRAPHS["sparse"])).ops["dense"].any()
    assert pack(lower(GRAPHS["banded"])).work[-1] < 2 * 240**2 / 2


@pytest.mark.parametrize("rows", [slice(None), slice(3)])
@pytest.mark.parametrize("weight", [sparse_matrix(), banded_matrix()], ids=["sparse", "banded"])
def test_a_value_that_is_multiplied_by_zero_is_still_computed(weight, rows):
    def build(x):
        logarithms = x.builder.concatenate(
            [x[k : k + 1].apply(Fn.LOG) for k in range(len(x.slots))]
        )
        return logarithms.linear(weight)[rows]

    program = lower(traced(weight.shape[1:], build))
    assert sum(isinstance(op, Unary) for op in program.ops) == weight.shape[1]


def test_a_cheaper_form_is_the_same_matrix():
    rng, found = np.random.default_rng(0), Counter()
    for _ in range(200):
        height, width = rng.integers(1, 300, 2)
        gaps = np.arange(height)[:, None] * width / height - np.arange(width)
        kept = (abs(gaps) < rng.uniform(0, 30)) & (rng.random(gaps.shape) < rng.random())
        weight = rng.normal(size=gaps.shape) * kept * (rng.random((height, 1)) < 0.9)
        form, rebuilt, read = cheaper_form(weight), np.zeros_like(weight), np.zeros(width, bool)
        found[type(form)] += 1
        if isinstance(form, Diagonals):
            np.add.at(rebuilt, (np.arange(height), form.columns), form.scales)
            read[form.columns] = True
        elif form is not None:
            assert [i for block in form for i in range(height)[block.rows]] == list(range(height))
            for block in form:
                rebuilt[block.rows, block.columns], read[block.columns] = block.matrix, True
        assert form is None or (read.all() and (rebuilt == weight).all())
    assert min(found[Diagonals], found[list]) >= 10


def test_live_values_never_share_a_home():
    packed = pack(lower(GRAPHS["stacked"]))
    owner = packed.slots["owner"]
    for i in range(len(packed.ops)):
        homes = packed.homes[(owner <= i) & (packed.ops["last_use"][owner] >= i)]
        assert len(set(homes)) == len(homes)
    assert packed.homes.max() < len(owner) / 4


def test_set_up_obeys_a_time_limit_and_keeps_nothing_half_built():
    graph = lstm()
    with pytest.raises(TimeoutError), clock.limit(0):
        lower(graph)
    program = lower(graph)
    with pytest.raises(TimeoutError), clock.limit(0):
        pack(program)
    np.testing.assert_array_equal(pack(program).reads, pack(lower(lstm())).reads)
