"""The baseline against the worked example in Appendix C of the DAC paper."""

import numpy as np
import pytest

from starreach.relaxations import dac
from starreach.relaxations.functions import Fn, Fn2, apply, apply2
from starreach.relaxations.planes import box_bounds

# Each plane is (slope in x, slope in y, offset).
APPENDIX_C = [
    (Fn.SQUARE, (1, 3), (4, 0, -4), (4, 0, -3)),
    (Fn.SQUARE, (-4, -2), (-6, 0, -9), (-6, 0, -8)),
    (Fn.LOG, (3, 34), (0.0783, 0, 0.8637), (0.0541, 0, 1.9178)),
    (Fn.LOG, (9, 57), (0.0384, 0, 1.8511), (0.0303, 0, 2.4965)),
    (Fn2.GATE, (0.875 / 4, 5.5605 / 4, 0.9, 1), (0.1891, 0, 0.4576), (0.1596, 0, 0.5787)),
    (
        Fn2.GATE_TANH,
        (1.8, 2, 0.9 - 12.8321 / 4, 1 - 0.1708 / 4),
        (0, 0.0341, -0.7847),
        (0, 0.3945, 0.2769),
    ),
    (Fn2.GATE_TANH, (0.9, 1, -0.3644, 1.4551), (0, 0.4906, -0.0764), (0, 0.1433, 0.4471)),
]


@pytest.mark.parametrize(("function", "box", "lower", "upper"), APPENDIX_C)
def test_planes_are_the_papers(function, box, lower, upper):
    below, above = dac.planes(function, box_bounds(*box))
    np.testing.assert_allclose(np.ravel([below.a, below.b, below.low]), lower, atol=2e-3)
    np.testing.assert_allclose(np.ravel([above.a, above.b, above.high]), upper, atol=2e-3)


@pytest.mark.parametrize("function", [Fn.SQUARE, Fn.LOG, Fn2.GATE, Fn2.GATE_TANH], ids=repr)
def test_planes_contain_the_function(function):
    rng = np.random.default_rng(0)
    low, width = rng.normal(size=(2, 400)) * 3, 10 ** rng.uniform(-6, 1, (2, 400))
    width[rng.random(width.shape) < 0.1] = 0
    if function is Fn.LOG:
        low = np.abs(low)
    below, above = dac.planes(
        function, box_bounds(low[0], (low + width)[0], low[1], (low + width)[1])
    )
    share = np.array(np.meshgrid(*[np.linspace(0, 1, 21)] * 2)).reshape(2, -1, 1)
    x, y = low[:, None] + width[:, None] * share
    f = apply(function, x) if isinstance(function, Fn) else apply2(function, x, y)
    assert np.isfinite([below.low, above.high]).all()
    assert (below.a * x + below.b * y + below.low <= f).all()
    assert (f <= above.a * x + above.b * y + above.high).all()


def test_the_line_under_a_square_is_never_negative():
    low, high = np.sort(np.random.default_rng(0).normal(size=(2, 200)), axis=0)
    below = dac.planes(Fn.SQUARE, box_bounds(low, high))[0]
    assert (np.minimum(below.a * low, below.a * high) + below.low > -1e-9).all()
