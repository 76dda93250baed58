"""Brackets and proved shares of random queries, against draws that onnxruntime judges.

The draws come from the campaign's own definitions of the disturbances, so a wrong unit, a wrong
weight for a union's member, or a part that is proved in error all show as a bracket that misses.
"""

from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
from scipy.stats import binomtest, truncnorm

import starreach as sr
from starreach.perturbations import distribution
from starreach.studies import probabilities
from starreach.studies.replays import Replayer
from tests.campaign import disturbances as kinds
from tests.campaign.dice import Dice

DRAWS, SECONDS = 1500, 0.5
SERIES = "har_lstm_last", "keras_har_lstm", "battery_gru_per_step", "har_rnn_relu_unrolled"
AUDIO = "kws_wave_torchstft_gru", "kws_wave_convstft_mfcc_lstm"
STAGES = {
    2: (kinds.bias, kinds.scale, kinds.drift, kinds.directions),
    1: (kinds.gain, kinds.mix, kinds.hum, kinds.equaliser, kinds.echo, kinds.reverb),
}


def drawn(stage, count, dice, normal):
    """Draws of θ in [−1, 1]ᵏ. A hum's stage takes a point of the disc for amplitude and phase."""
    t = dice.rng.uniform(-1, 1, (DRAWS, count))
    shaped = truncnorm.ppf((t + 1) / 2, -3, 3) / 3 if normal else t
    if stage is kinds.hum:
        z = (shaped[:, ::2] + 1) / 2 * np.exp(1j * np.pi * t[:, 1::2])
        return np.stack([z.real, z.imag], axis=-1).reshape(DRAWS, count)
    return shaped


def trial(folder, index, stage=None, size=0.5):
    """Return a query, its options, and a confidence interval for the probability that it fails."""
    dice = Dice(np.random.default_rng([7, index]))
    name = dice.pick(AUDIO if stage else SERIES + AUDIO * 2)
    x = np.load(folder / f"{name}.npz")["x"][0][0].astype(float)
    stage, normal = stage or STAGES[x.ndim][index % len(STAGES[x.ndim])], index % 3 == 2
    perturbation, count, move = stage(dice, x, size)
    session = onnxruntime.InferenceSession(folder / f"{name}.onnx")

    def output(point):
        feeds = {session.get_inputs()[0].name: point[None].astype(np.float32)}
        return session.run(None, feeds)[0].ravel()

    ys = np.array([output(move(x, theta)) for theta in drawn(stage, count, dice, normal)])
    changes = np.abs(ys - output(x)).max(axis=1)
    tolerance = float(np.quantile(changes, dice.between(0.3, 0.9)))
    options = {"tolerance": tolerance, "timeout": SECONDS, "layout": "btf"[: x.ndim + 1]}
    options |= {} if x.ndim > 1 else {"sample_rate": kinds.RATE, "full_scale": np.inf}
    interval = binomtest(int((changes > tolerance).sum()), DRAWS).proportion_ci(1 - 1e-6)
    return (folder / f"{name}.onnx", sr.Dataset([x]), perturbation), options, normal, interval


def bracket(query, options, normal):
    """The row, with the product's own check against its draws switched off."""
    with patch.object(probabilities, "CERTAINTY", 1.0):
        shape = "normal" if normal else "uniform"
        return sr.probability(*query, distribution=shape, **options).rows[0]


def blind_share(query, options):
    """The proved share, in a search that goes on because it is shown no failure."""
    with (
        patch.object(Replayer, "violates", lambda *_: False),
        patch.object(Replayer, "failing", lambda _, points: np.zeros(len(points), bool)),
    ):
        (row,) = sr.verify(*query, **options).rows
    assert row.verdict == "unknown"
    return row.proved_share


def test_no_bracket_or_share_misses_the_runtime(evidence):
    widths, shares = [], []
    for index in range(18):
        query, options, normal, (least, most) = trial(evidence / "zoo", index)
        row = bracket(query, options, normal)
        assert row.verdict in ("tight", "unknown"), (index, row.note)
        assert row.low <= most, index
        assert least <= row.high, index
        estimate = binomtest(row.failed_draws, row.draws).proportion_ci(1 - 1e-6)
        assert max(estimate.low, least) <= min(estimate.high, most), index
        widths.append(row.high - row.low)
        if not normal:
            shares.append(blind_share(query, options))
            assert shares[-1] <= 1 - least, index
    # Bounds of 0 and 1 would be sound too.
    assert np.median(widths) < 0.5
    assert np.median(shares) > 0.1


@pytest.mark.parametrize("fault", ["uniform in the factor", "three deviations are one"])
def test_the_campaign_can_fail(evidence, monkeypatch, fault):
    is_normal = "deviations" in fault
    query, options, normal, (least, most) = trial(evidence / "zoo", 2 * is_normal, kinds.gain, 9.0)
    options["timeout"] = 60
    row = bracket(query, options, normal)
    assert row.low <= most
    assert least <= row.high
    if is_normal:
        monkeypatch.setattr(distribution, "DEVIATIONS", 1.0)
    else:
        monkeypatch.setattr(distribution, "_unit", lambda *_: float)
    row = bracket(query, options, normal)
    assert row.low > most or least > row.high
