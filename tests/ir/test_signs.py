import numpy as np

from starreach.ir.signs import exact_ranges
from starreach.ir.tensor import Builder
from starreach.relaxations.functions import Fn


def test_ranges_hold_every_value_and_many_are_finite():
    rng, finite = np.random.default_rng(0), 0
    steps = [
        lambda x: x.linear(rng.integers(-1, 2, (3, 3)) * (rng.random((3, 3)) < 0.6)),
        lambda x: x * rng.integers(-2, 3, 3) + rng.integers(-1, 2, 3) * rng.integers(2),
        lambda x: x * x[::-1],
        lambda x: x.maximum(x[[1, 2, 0]]),
        lambda x: x.apply(Fn.LEAKY_RELU, rng.choice([-1, 0, 0.5])),
        lambda x: x.apply(Fn.CLIP, *np.sort(rng.integers(-2, 3, 2))),
        lambda x: x.apply(rng.choice([Fn.SQUARE, Fn.TANH, Fn.SIGMOID, Fn.SOFTPLUS, Fn.ELU])),
    ]
    for _ in range(400):
        builder = Builder((3,))
        x = builder.input
        for k in rng.integers(len(steps), size=3):
            x = steps[k](x)
        graph, (lower, upper) = builder.finish(x), np.sort(rng.integers(-2, 3, (2, 3)), axis=0)
        low, high = exact_ranges(graph, lower, upper, real=True)
        y = graph.evaluate(np.clip(rng.normal(size=(50, 3)) * 2, lower, upper))
        assert ((low <= y) & (y <= high)).all()
        finite += np.isfinite(low).sum() + np.isfinite(high).sum()
    assert finite > 1000
