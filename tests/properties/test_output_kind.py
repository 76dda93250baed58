"""A single output gets a threshold only where the graph leaves no doubt."""

import numpy as np
import pytest

import starreach as sr
from starreach.properties.output_kind import output_kind
from starreach.relaxations.functions import Fn

RANDOM = np.random.default_rng(0)
HIDDEN, LAST = RANDOM.normal(size=(6, 2)), RANDOM.normal(size=(2, 6))


class Ending(sr.Model):
    """Two logits at each step, and then `end`."""

    def __init__(self, end):
        self.end = end

    def build(self, x):
        return self.end(x.linear(HIDDEN).tanh().linear(LAST * 3, np.array([0.1, -0.1])))


def exp(z):
    return z.apply(Fn.EXP)


def last(z):
    return z[:, -1, :1]


ENDINGS = {
    "probability": {
        "sigmoid": lambda z: last(z).sigmoid(),
        "complement": lambda z: 1 - last(z).sigmoid(),
        "softmax column": lambda z: z[:, -1].softmax()[:, 1:],
        "column by a matrix": lambda z: z[:, -1].softmax().linear(np.array([[0.0, 1]])),
        "written out": lambda z: 1 / (1 + exp(-last(z))),
        "as a ratio": lambda z: exp(last(z)) / (1 + exp(last(z))),
        "softmax written out": lambda z: (e := exp(z[:, -1]))[:, :1] / e.sum(1, True),
        "exp of log-softmax": lambda z: exp(z[:, -1].softmax(log=True)[:, :1]),
        "mean of sigmoids": lambda z: z[..., 0].sigmoid().mean(1),
        "maximum of sigmoids": lambda z: z[..., 0].sigmoid().max(1),
        "clipped sigmoid": lambda z: last(z).sigmoid().apply(Fn.CLIP, 1e-7, 1 - 1e-7),
        "from tanh": lambda z: last(z).tanh() * 0.5 + 0.5,
    },
    None: {
        "dense": last,
        "difference": lambda z: z[:, -1, 1:] - z[:, -1, :1],
        "mean over time": lambda z: z[..., 0].mean(1),
        "maximum over time": lambda z: z[..., 0].max(1),
        "attention": lambda z: (z[..., 0].softmax() * z[..., 1]).sum(1),
        "expected sign": lambda z: z[:, -1].softmax().linear(np.array([[-1.0, 1]])),
        "temperature": lambda z: last(z) / 2.5 + 0.1,
        "hard sigmoid": lambda z: sr.Activation("hard_sigmoid").build(last(z)),
        "bell": lambda z: exp(-last(z).apply(Fn.SQUARE)),
        "squared tanh": lambda z: last(z).tanh().apply(Fn.SQUARE),
        "inverse distance": lambda z: 1 / (1 + last(z).apply(Fn.SQUARE)),
        "percentage": lambda z: last(z).sigmoid() * 100,
        "percentage by a matrix": lambda z: last(z).sigmoid().linear(np.array([[100.0]])),
        "never above a half": lambda z: last(z).sigmoid() * 0.4,
        "calibrated": lambda z: last(z).sigmoid().linear(np.array([[1.04]]), np.array([-0.02])),
        "all classes but some": lambda z: (
            z[:, :3, 0].softmax().linear(np.array([[0.0, -1, -1]]), np.ones(1))
        ),
        "votes": lambda z: z[..., 0].sigmoid().sum(1),
        "log-softmax column": lambda z: z[:, -1].softmax(log=True)[:, 1:],
        "log-sigmoid": lambda z: last(z) - last(z).apply(Fn.SOFTPLUS),
        "log-softmax written out": lambda z: last(z) - exp(z[:, -1]).sum(1, True).apply(Fn.LOG),
        "tanh": lambda z: last(z).tanh(),
        "mean of tanh": lambda z: z[..., 0].tanh().mean(1),
        "relu": lambda z: last(z).relu(),
        "exp": lambda z: exp(last(z)),
        "squared error": lambda z: z[:, -1].apply(Fn.SQUARE).mean(1),
        "always positive": lambda z: last(z) + 1000,
    },
}


@pytest.mark.parametrize(("kind", "name"), [(k, name) for k in ENDINGS for name in ENDINGS[k]])
@pytest.mark.parametrize("steps", [3, 12])
def test_the_reading(kind, name, steps):
    graph = Ending(ENDINGS[kind][name]).graph((1, steps, 2))
    read = output_kind(graph, np.arange(1))
    assert read.is_probability == (kind == "probability")
    y = graph.evaluate(RANDOM.normal(size=(200, 1, steps, 2)) * 3)
    assert read.low - 1e-9 <= y.min() <= y.max() <= read.high + 1e-9


def test_a_ramp_from_0_to_1_is_no_probability():
    ramp = [sr.Dense([[1.0], [1.0]], [0, -1]), sr.Activation("relu"), sr.Dense([[1.0, -1.0]])]
    assert not output_kind(sr.Sequential(*ramp).graph((1, 1)), np.arange(1)).is_probability


def test_an_uncertain_output_is_asked_about_and_a_threshold_settles_it():
    percent = sr.Sequential(sr.Activation("sigmoid"), sr.Dense([[100.0]]))
    data = sr.Dataset([[2.0], [0.5], [-2.0]], [1, 1, 0])
    with pytest.raises(sr.InputError, match=r"from 0 to 100.*`threshold=0`"):
        sr.verify(percent, data, sr.Linf(1))
    rows = sr.verify(percent, data, sr.Linf(1), threshold=50).rows
    assert [row.verdict for row in rows] == ["verified", "falsified", "verified"]
