"""`Perturbation.star` against points that are drawn from each kind's definition."""

from dataclasses import dataclass

import numpy as np
import pytest

import starreach as sr
from tests.perturbations import definitions as d
from tests.perturbations.test_disturbances import CLIP, SERIES, SINGLES

CHAINS = [
    (CLIP, d.gain(6), d.hum(-10, 50)),
    (8 * CLIP, d.gain(6), d.shift(1)),
    (SERIES, d.bias(0.1), d.scale(0.2, [0, 2]), d.drop(1)),
]


@pytest.mark.parametrize("case", SINGLES + CHAINS, ids=lambda c: "+".join(s[0].name for s in c[1:]))
def test_the_star_holds_the_set(case):
    (perturbation, draw), x, rng = d.chain(*case[1:]), case[0], np.random.default_rng(0)
    star = perturbation.star(x, d.RATE if x.ndim == 1 else None)
    assert star.shape == x.shape
    for _ in range(10):
        y = draw(x, rng)
        assert not star.within(y - 1e-12, y + 1e-12).is_empty()
    assert x + 10 not in star


def test_a_polytope_is_not_widened():
    assert SERIES + 0.05 in (biased := sr.Bias(0.1).star(SERIES))
    assert SERIES + 0.05 * np.eye(5, 3) not in biased
    shifted = sr.Shift(1).star(SERIES)
    assert (len(shifted), shifted.exact) == (3, True)
    assert not sr.Shift(1).then(sr.L2(0.1)).star(SERIES).exact
    triangle = sr.Star.from_bounds([0, 0], [1, 1]).intersect([1, 1], 1)
    assert sr.UserStar(star=triangle, relative=True).at(2).star([5, 5]).volume() == pytest.approx(2)


@pytest.mark.parametrize(("kind", "x"), [(sr.MFAI(0.1), SERIES), (sr.Gain(3), CLIP)])
def test_a_batch_axis_changes_nothing(kind, x):
    box = kind.box(x)
    np.testing.assert_allclose(kind.star(x[None]).bounds(), [[box.lower], [box.upper]], atol=1e-12)
    with pytest.raises(sr.InputError, match=r"must be \[time, feature\]"):
        kind.star(np.ones((2, 3, 4)))


def test_a_kind_of_the_user():
    @dataclass(frozen=True)
    class Tilt(sr.Perturbation):
        name = "tilt"
        eps: float

        def disturb(self, signal, sample):
            return signal + sr.Parameter("tilt", -self.eps, self.eps) * sample.along_time([-1, 1])

    star = Tilt(0.5).star([[1.0], [2.0]])
    np.testing.assert_allclose(star.bounds(), [[[0.5], [1.5]], [[1.5], [2.5]]])
    np.testing.assert_allclose((star[0] + star[1]).bounds(), 3)
