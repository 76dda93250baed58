"""The points that a sampler runs."""

import numpy as np
import pytest

import starreach as sr
from starreach.base.clock import Deadline
from starreach.engines.sampling import Sampler
from starreach.perturbations.conversion import input_set
from starreach.perturbations.distribution import Distribution


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_corners_and_draws_of_a_box_stay_inside_it_after_rounding(dtype):
    x, seen = np.random.default_rng(0).normal(size=(5, 3)), []
    (member,) = sr.Linf(0.01).signals(sr.perturbations.Sample(x))
    inputs = input_set(member, lambda values: values)

    def fails(points):
        seen.extend(points)
        return np.zeros(len(points), bool)

    assert not list(Sampler(Distribution(member, inputs), dtype, fails).failures(Deadline(), 200))
    assert len(seen) == 200
    assert all(point.dtype == dtype and inputs.offset.contains(point) for point in seen)
    assert (np.ptp(seen, axis=0) > 0.015).all()
