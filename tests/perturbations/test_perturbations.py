import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from starreach import MFAI, MFSI, SFAI, SFSI, Decibel, InputError, Linf, UserBox

X = np.array([[-0.2, 1.0], [-0.6, 3.0]])  # The means are −0.4 and 2.


@pytest.mark.parametrize(
    ("perturbation", "radius"),
    [
        (SFSI(0.5), [[0, 0], [0.2, 0]]),
        (SFSI(0.5, feature=1, step=0), [[0, 1], [0, 0]]),
        (SFAI(0.5), [[0.2, 0], [0.2, 0]]),
        (SFAI(0.5, feature=-1), [[0, 1], [0, 1]]),
        (MFSI(0.5), [[0, 0], [0.2, 1]]),
        (MFSI(0.5, step=-2), [[0.2, 1], [0, 0]]),
        (MFAI(0.5), [[0.2, 1], [0.2, 1]]),
        (MFAI(0), 0),
        (Linf(0.1), 0.1),
        (Decibel(-40), 0.03),
        (UserBox([-1, -2], [1, 2], relative=True, eps=0.5), [0.5, 1]),
    ],
)
def test_radii(perturbation, radius):
    box = perturbation.box(X)
    np.testing.assert_allclose(box.lower, X - radius, rtol=1e-14)
    np.testing.assert_allclose(box.upper, X + radius, rtol=1e-14)


def test_the_mean_of_float32_data_is_taken_in_float64():
    x = np.array([[1.0], [2.0**-30]], np.float32)
    assert MFAI(1).box(x).upper[0, 0] == 1.5 + 2.0**-31


def test_clipping_keeps_a_value_that_was_rounded_past_the_limit():
    x = np.array([0.0, 0.05, 0.1], np.float32)
    box = Linf(0.02, clip=(0, 0.1)).box(x)
    assert box.contains(x)
    np.testing.assert_allclose([box.lower, box.upper], [[0, 0.03, 0.08], [0.02, 0.07, 0.1]], 1e-6)


def test_a_box_of_ones_own_is_used_exactly():
    box = UserBox([-0.7, 0.1], [0.3, 3.3]).box(X)
    assert box.lower.tolist() == [[-0.7, 0.1]] * 2
    assert box.upper.tolist() == [[0.3, 3.3]] * 2


@given(
    arrays(float, (3, 2), elements=st.floats(-1e6, 1e6)),
    st.sampled_from([SFSI(0.3), SFAI(0.3), MFSI(0.3), MFAI(0.3), Linf(0.3), Decibel(-30)]),
    st.floats(1, 20),
)
def test_boxes_hold_the_sample_and_grow(x, perturbation, factor):
    small, large = perturbation.box(x), perturbation.scaled(factor).box(x)
    assert small.contains(x)
    assert large.contains(small.lower)
    assert large.contains(small.upper)


def test_options_tell_perturbations_of_one_kind_apart():
    assert SFSI(0.1).options == ""
    assert SFSI(0.1, feature=2, step=0).options == "feature=2 step=0"
    assert UserBox(0, 1).options == UserBox(0.0, 1.0, eps=2).options != UserBox(0, 2).options


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: MFAI(-0.1), "negative"),
        (lambda: Linf(float("nan")), "finite"),
        (lambda: MFAI("5%"), "finite number"),
        (lambda: Decibel(80), "-80"),
        (lambda: Linf(0.1, clip=(1, 0)), "clip"),
        (lambda: Linf(0.1, clip=(0, 1)).box(X), "outside the clipping range"),
        (lambda: SFSI(0.1, feature=2).box(X), "no feature 2"),
        (lambda: MFSI(0.1, step=-3).box(X), "no step -3"),
        (lambda: MFAI(1e308).box(X), "infinite"),
        (lambda: UserBox(0, 1).box(X), "does not contain"),
        (lambda: UserBox([0, 0, 0], 1).box(X), "shape"),
        (lambda: UserBox(1, 0), "above"),
    ],
)
def test_bad_input_names_its_cause(make, cause):
    with pytest.raises(InputError, match=cause):
        make()
