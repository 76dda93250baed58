"""A carried set of states holds the true states, at the same parameters."""

import numpy as np
import pytest
from scipy.optimize import lsq_linear

import starreach as sr
from starreach.base.clock import Deadline
from starreach.engines.settings import Settings
from starreach.engines.state_sets import PieceBounds, StateSet, hull_of
from starreach.perturbations.conversion import input_set
from starreach.perturbations.whole import WholeSample
from tests.importers.oracles import model, node, recurrent_weights

RNG = np.random.default_rng(0)
CLIP = RNG.uniform(-0.9, 0.9, 120)


@pytest.mark.parametrize(
    "kind", [sr.Gain(2), sr.Hum(-22, 13), sr.Linf(0.01), sr.Gain(0.5).then(sr.Linf(0.003))]
)
def test_the_true_states_stay_in_the_set_through_splits(kind):
    nodes = [
        node("Reshape", "x shape", "z"),
        node("LSTM", "z W R B _ h0 c0", "_ hn cn", hidden_size=3),
    ]
    states = {"h0": [1, 1, 3], "c0": [1, 1, 3]}
    outputs = {"y": [1, 1, 3], "hn": [1, 1, 3], "cn": [1, 1, 3]}
    constants = recurrent_weights("LSTM", 2, 3) | {"shape": [1, 1, 2]}
    proto = model(
        [*nodes, node("Identity", "hn")], [1, 2], constants, inputs=states, outputs=outputs
    )
    stream = sr.Stream(sr.load_model(proto), 2, layout="bt")
    (graph, slots), whole = stream.resumed_graph((10,), 5), WholeSample(CLIP)
    everything = input_set(next(kind.signals(sr.Sample(CLIP, 100))))
    cell, box = StateSet.first(everything.parameters, np.zeros(6)), everything.offset
    for start in range(0, 120, 10):
        (member,) = kind.signals(kind.excerpt(whole, 100, start, start + 10))
        if len(cell.start) and start % 30 == 10:
            cell = cell.halves(start % len(cell.start), np.inf)[start % 20 // 10]
        bounds = PieceBounds(
            graph, slots, input_set(member), hull_of([cell]), None, True, Settings()
        )
        _, cell = bounds.bound(cell, Deadline())
        for _ in range(6):
            theta = cell.start + RNG.uniform(-1, 2, len(cell.start)).clip(0, 1) * (
                cell.end - cell.start
            )
            x = everything.point(
                theta, np.where(RNG.random(120) < 0.5, box.lower, box.upper), float
            )
            run = stream.resumed(x[: start + 10], None, (start + 10) // 2)
            true = np.concatenate(list(run.states.values()), axis=None)
            rest = true - cell.centre - cell.slope @ (theta - cell.origin)
            slack = cell.error + 1e-6  # for the runtime's float32
            inverse = np.linalg.inv(cell.axes)
            assert np.linalg.norm(lsq_linear(inverse, inverse @ rest, (-slack, slack)).fun) <= 1
            assert ((cell.lower - 1e-6 <= true) & (true <= cell.upper + 1e-6)).all()
    assert cell.looseness < 0.2
