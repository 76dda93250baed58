import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from starreach.datasets import Dataset
from starreach.importers import load_model
from starreach.layers.mfcc import MFCC
from starreach.training.examples import AudioExamples
from starreach.training.export import to_onnx
from starreach.training.network import Classifier
from starreach.training.recipes import RECIPES

SHAPES = [(), ((6, 1),), ((4, 3), (5, 2))]
DESIGN = RECIPES["dac_fsdd"].front_end


def network(features, convolutions):
    torch.manual_seed(0)
    result = Classifier(features, convolutions, 7, 4).requires_grad_(False)
    for weight in result.parameters():
        weight *= 3
    result.mean, result.deviation = torch.randn(features), 1 + torch.rand(features)
    return result


def exported(tmp_path, *arguments):
    (tmp_path / "m.onnx").write_bytes(to_onnx(*arguments, "abcd").SerializeToString())
    return load_model(tmp_path / "m.onnx")


def clips():
    rng = np.random.default_rng(0)
    tone = np.sin(np.arange(900) * 0.3) * (np.arange(900) < 400)  # it ends in digital silence
    return Dataset([tone, 0.01 * rng.normal(size=256)], [0, 1], sample_rate=8000)


@pytest.mark.parametrize("convolutions", SHAPES)
@pytest.mark.parametrize("radius", [0, 0.01, 0.5])
def test_margins_are_under_every_sampled_one_and_exact_on_a_point(convolutions, radius):
    net = network(3, convolutions).double()
    x = torch.randn(3, 5, 3, dtype=torch.double)
    lengths, labels = torch.tensor([5, 1, 3]), torch.tensor([0, 3, 1])
    bound = net.margins(x - radius, x + radius, lengths, labels)
    for _ in range(50):
        logits = net(x + radius * torch.randn_like(x).sign(), lengths)
        margins = logits.gather(1, labels[:, None]) - logits
        assert (bound <= margins + 1e-12).all()
    assert torch.allclose(bound, margins) == (radius == 0)


@pytest.mark.parametrize("convolutions", SHAPES)
def test_onnxruntime_agrees_with_pytorch_at_any_length(tmp_path, convolutions):
    net = network(3, convolutions)
    model = exported(tmp_path, net, None)
    x = torch.randn(1, 9, 3)
    for length in (1, 4, 9):
        expected = net(x, torch.tensor([length]))  # what follows `length` is padding
        np.testing.assert_allclose(model.replay(x[:, :length].numpy()), expected, atol=1e-5)
    assert (list(model.class_names), model.sample_rate) == (list("abcd"), None)


def test_training_the_export_and_the_layer_share_one_front_end(tmp_path):
    data, net = clips(), network(10, [(6, 1)])
    batch = AudioExamples(data, DESIGN).batch(np.arange(2))
    model = exported(tmp_path, net, DESIGN)
    logits = net(batch.features(), batch.lengths)
    for i, x in enumerate(data.sequences):
        features = MFCC(**vars(DESIGN))(x)
        np.testing.assert_allclose(batch.features()[i, : len(features)], features, atol=1e-5)
        np.testing.assert_allclose(model.replay(x[None].astype("f4"))[0], logits[i], atol=1e-3)
    assert model.sample_rate == 8000


@pytest.mark.parametrize("db", [-60, -20])
def test_feature_intervals_hold_the_loudest_noises_and_are_not_far_off(db):
    data = clips()
    x, front_end = data.sequences[0], MFCC(**vars(DESIGN))
    lower, upper = (end[0].numpy() for end in AudioExamples(data, DESIGN).batch([0]).bounds(db))
    # Square waves put the most energy that the box allows into one band.
    waves = np.sign(np.cos(np.outer(np.linspace(0, np.pi, 150), np.arange(len(x)))))
    features = front_end(x + np.abs(x).max() * 10 ** (db / 20) * np.vstack([waves, -waves]))
    assert (lower - 1e-5 <= features).all()
    assert (features <= upper + 1e-5).all()
    assert (upper - features.max(axis=0))[-1].max() < np.log(4)
