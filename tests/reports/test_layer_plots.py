import numpy as np
import pytest
from matplotlib.path import Path

import starreach as sr

normal = np.random.default_rng(0).normal
MODEL = sr.Sequential(
    *(sr.Dense(normal(size=(4, 3))), sr.Activation("relu"), sr.Dense(normal(size=(2, 4)))),
    sr.Dense(normal(size=(1, 2))),
)
BOX = sr.Star.from_bounds(-np.ones(3), np.ones(3))


@pytest.mark.parametrize("method", ["star", "approx-star"])
def test_each_panel_holds_its_true_values(method):
    *panels, last = sr.plot_layers(MODEL, BOX, method, points=40).axes
    assert len(panels) == 4
    for ax in panels:
        (patch,), points = ax.patches, ax.lines[-1].get_xydata()
        assert len(points) == 40
        assert Path(patch.get_xy()).contains_points(points, radius=1e-6).all()
    assert last.get_title() == "3: Dense(2 → 1)"
    ends = np.ravel(MODEL.reach(BOX, method).bounds())
    np.testing.assert_allclose(np.sort(last.patches[0].get_xy()[:, 0])[[0, -1]], ends, atol=1e-6)


def test_an_unbounded_set_and_bad_dims():
    class Inverse(sr.Model):
        def build(self, x):
            return 1 / x

    assert sr.plot_layers(Inverse(), BOX).axes[1].texts[0].get_text() == "the set is unbounded"
    with pytest.raises(sr.InputError, match="two of a layer's 2 coordinates"):
        sr.plot_layers(MODEL, BOX, dims=(0, 2))
