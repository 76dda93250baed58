"""With default settings, starreach proves what the user means or asks. A guess would not."""

from collections import Counter

import pytest

from starreach.claims import specification
from starreach.model import tracer
from starreach.studies import cross_check
from tests.campaign.files import deployments as d
from tests.campaign.files.trial import FalseVerdictError

pytestmark = pytest.mark.filterwarnings("ignore:the clean accuracy")

FILES = 16
#: These are refused, or leave no room for a proof.
UNPROVED = d.quantised_weights, d.tied_sigmoids, d.underflowing_softmax, d.absorbing_mask
#: Where a user has nothing to say, the fault is put back by setting a constant to 0.
CONSTANTS = {
    d.tied_sigmoids: (specification, "_SIGMOID_ERROR"),
    d.underflowing_softmax: (specification, "_SOFTMAX_ERROR"),
    d.absorbing_mask: (tracer, "ABSORPTION"),
}


@pytest.mark.parametrize("situation", d.SITUATIONS)
def test_no_verdict_is_false(situation, tmp_path):
    files = [d.Deployment(situation, 0, index) for index in range(FILES)]
    verdicts = Counter((file.is_refuted, file.verify(tmp_path)) for file in files)
    if situation is d.quantised_weights:
        assert all("session_config=" in file.refusal for file in files)
        return
    assert not any(file.refusal for file in files)
    assert verdicts[True, "falsified"] > FILES / 4
    assert situation in UNPROVED or verdicts[False, "verified"] > 0


@pytest.mark.parametrize("situation", d.SITUATIONS)
def test_a_wrong_guess_is_found(situation, tmp_path, monkeypatch):
    if situation in CONSTANTS:
        monkeypatch.setattr(*CONSTANTS[situation], 0)
        monkeypatch.setattr(cross_check.CrossCheck, "confirm", lambda _, proof: proof)
        monkeypatch.setattr(cross_check, "CLEARANCE", 0)
    with pytest.raises(FalseVerdictError, match="verified, but"):
        [d.Deployment(situation, 0, k).verify(tmp_path, guess=True) for k in range(FILES)]
