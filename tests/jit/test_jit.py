"""Every rounding analysis rests on each kernel keeping its own arithmetic, whoever calls it."""

import numpy as np

from starreach.jit.compiler import kernel, summing_kernel

#: Its square is 1 + 2⁻²⁹ + 2⁻⁶⁰, and only a fused product keeps the last term.
X = 1 + 2.0**-30


@kernel
def rounded_square_minus(x, y):
    return x * x - y


@kernel
def total_in_order(values):
    total = 0.0
    for k in range(len(values)):
        total += values[k]
    return total


@summing_kernel
def from_a_summing_kernel(x, y, values):
    return rounded_square_minus(x, y), total_in_order(values)


@kernel
def quotient(x, y):
    return x / y


@kernel
def from_a_kernel(x, y):
    return quotient(x, y)


def test_a_strict_kernel_is_neither_fused_nor_reordered_inside_a_summing_one():
    values = np.array([2.0**53, *[1.0] * 255])  # in order, every 1 is lost
    assert from_a_summing_kernel(X, X * X, values) == (0.0, 2.0**53)
    assert (rounded_square_minus(X, X * X), total_in_order(values)) == (0.0, 2.0**53)


def test_division_by_zero_gives_infinity():
    assert quotient(1.0, 0.0) == from_a_kernel(1.0, 0.0) == np.inf
