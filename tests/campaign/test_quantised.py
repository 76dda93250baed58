"""A quick slice of the campaign of quantised files, and faults that it must find."""

import numpy as np
import pytest

from starreach.engines.enumeration import cells, scalar_program
from starreach.model.runtimes import Quantiser
from starreach.studies import enumeration
from tests.campaign.files import quantised


@pytest.mark.parametrize(("share", "count"), [(0, 40), (1, 8)], ids=["onnx", "tflite"])
def test_no_verdict_is_false(monkeypatch, share, count):
    monkeypatch.setattr(quantised, "TFLITE", share)
    tally = quantised.run(share, range(count))
    assert tally.findings == []
    # A verifier that gave up everywhere would be sound too.
    assert tally.answers["verify", True, "falsified"] > count / 4
    assert tally.answers["verify", False, "verified"] > count / 10
    assert sum(n for key, n in tally.answers.items() if key[2] == "unknown") <= count / 20


def thresholds_half_a_step_off(patch):
    exact = Quantiser.thresholds.fget
    patch.setattr(Quantiser, "thresholds", property(lambda self: exact(self) + self.scale / 2))


def samples_never_saturate(patch):
    patch.setattr(
        scalar_program, "_less_excess", lambda _, inputs, __: np.full(inputs.offset.lower.size, -1)
    )


def range_a_tenth_short(patch):
    vectors = cells.Enumerator.vectors
    shorter = [[0.95, 0.05], [0.05, 0.95]]
    patch.setattr(
        cells.Enumerator, "vectors", lambda self, box, given: vectors(self, box @ shorter, given)
    )


def one_point_of_each_cell(patch):
    vectors = cells.Enumerator.vectors

    def sampled(self, box, precision):
        for batch in vectors(self, box, precision):
            _, rows = np.unique(batch.owners, return_index=True)
            yield cells.Vectors(*(each[rows] for each in batch[:4]), *batch[4:])

    patch.setattr(cells.Enumerator, "vectors", sampled)


MUTANTS = thresholds_half_a_step_off, samples_never_saturate, range_a_tenth_short
MUTANTS += (one_point_of_each_cell,)


@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_fault_is_found(monkeypatch, mutant):
    monkeypatch.setattr(quantised, "TFLITE", 0)
    monkeypatch.setattr(enumeration.Enumeration, "_cross_check", lambda _: "")
    with monkeypatch.context() as fault:
        mutant(fault)
        found = next((k for k in range(60) if quantised.run(2, [k]).false), None)
    assert found is not None
    assert quantised.run(2, [found]).findings == []
