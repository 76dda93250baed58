import numpy as np
import pytest

from starreach.base.errors import InputError, UnsupportedError
from starreach.engines.forward import star_ranges
from starreach.graph.concrete import Evaluator
from starreach.graph.lowering import lower
from starreach.graph.nodes import Unary
from starreach.graph.ops import Energy, Load, reads
from starreach.graph.tensor import Builder
from starreach.relaxations.functions import Fn, Fn2
from tests.networks import around, gru, log_bands, lstm, traced

WEIGHT = np.random.default_rng(0).normal(size=(5, 4))


def mixed(x):
    h = x.linear(WEIGHT, WEIGHT[:, 0]).transpose().apply(Fn.ELU, 1.3)
    padded = x.builder.concatenate([np.ones((5, 2)), h], 1)
    return (padded.max(1) * h.mean(1) + h[:, 0] * h[:, 0] + h[:, 0]).softmax()


GRAPHS = {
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
    evaluator = Evaluator(graph, 3, logits=False)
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
