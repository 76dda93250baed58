"""Random streams over recordings of many pieces, judged by a numpy loop and the sets' definitions.

The threshold lies just inside what one known point of the set does to one step, so a state set that
is a little too small proves that step.
"""

import numpy as np
import pytest

import starreach as sr
from starreach.claims import pieces
from starreach.engines import state_sets
from starreach.studies import carried_states
from tests.campaign.dice import Dice
from tests.campaign.disturbances import RATE, Disturbed
from tests.importers.oracles import model, node


def findings(seed):
    """Counts the steps that are proved, and those among them that a known point changes."""
    dice = Dice(rng := np.random.default_rng([24, seed]))
    window, hop, pad, average = (
        dice.count(2, 4),
        dice.count(1, 4),
        dice.count(0, 5),
        dice.count(1, 3),
    )
    w, r, d = rng.normal(size=(window, 3)), rng.normal(size=(3, 3)), rng.normal(size=(3, 1))
    r *= dice.pick([0, 0.6, 0.9]) / np.abs(np.linalg.eigvals(r)).max()
    w, r, d = (a.astype(np.float32).astype(float) for a in (w, r, d))
    # A state that has not forgotten its past: h is a running mean.
    nodes = [node("MatMul", "x W", "a"), node("MatMul", "h_in R", "b"), node("Add", "a b", "c")]
    nodes += [node("Tanh", "c", "t"), node("Add", "t h_in", "s"), node("Mul", "s half", "h_out")]
    nodes += [node("MatMul", "h_out D")]
    ports = {"inputs": {"h_in": [1, 3]}, "outputs": {"y": [1, 1], "h_out": [1, 3]}}
    step = sr.load_model(model(nodes, [1, window], {"W": w, "R": r, "D": d, "half": 0.5}, **ports))
    x = rng.uniform(-0.9, 0.9, 45 * hop).astype(np.float32)
    disturbed = Disturbed.draw(dice, x.astype(float), 10 ** dice.between(-2, -0.7))

    def means(clip):
        clip, h, scores = np.r_[np.zeros(pad), clip], np.zeros(3), []
        for start in range(0, len(clip) - window + 1, hop):
            h = (np.tanh(clip[start : start + window] @ w + h @ r) + h) / 2
            scores.append((h @ d).item())
        return np.array([np.mean(scores[: k + 1][-average:]) for k in range(len(scores))])

    corners = np.clip(rng.uniform(-3, 3, (24, disturbed.variables)), -1, 1)
    clean, moved = means(x), np.array([means(disturbed.at(theta)) for theta in corners])
    k = dice.count(len(clean) // 2, len(clean) - 1)
    worst = dice.pick([moved[:, k].min(), moved[:, k].max()])
    threshold = clean[k] + 0.98 * (worst - clean[k])
    options = {"method": dice.pick(["star", "auto"]), "arithmetic": dice.pick(["real", "float32"])}
    stream, data = sr.Stream(step, window, hop, pad, layout="bt"), sr.Dataset([x], sample_rate=RATE)
    goal = {"every_step": True, "threshold": threshold, "average": average, "sample_rate": RATE}
    (row,) = sr.verify(stream, data, disturbed.perturbation, timeout=0.5, **goal, **options).rows
    assert row.verdict != "error", row.note
    proved = np.array(list(row.steps)) == "v"
    changed = ((moved - threshold) * np.sign(clean - threshold) < -1e-5).any(axis=0)
    return np.array([proved.sum(), (proved & changed).sum()])


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_WINDOWS", 3)


def test_no_proved_step_can_change():
    proved, false = sum(map(findings, range(24)))
    assert proved > 400
    assert not false


@pytest.mark.parametrize("part", ["slope", "axes"])
def test_a_state_set_that_loses_a_part_is_caught(monkeypatch, part):
    reduced = state_sets._reduced

    def faulty(*given):
        return (found := reduced(*given)) and found._replace(**{part: 0 * getattr(found, part)})

    monkeypatch.setattr(state_sets, "_reduced", faulty)
    monkeypatch.setattr(carried_states, "scan_point", lambda *_: None)
    assert any(findings(seed)[1] for seed in range(60))
