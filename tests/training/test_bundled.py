"""The bundled networks, as onnxruntime runs them."""

import numpy as np
import pytest

from starreach.datasets import case_studies, speech
from starreach.importers import load_model


def accuracy(name, data):
    model = load_model(case_studies.model_path(name))
    assert (tuple(model.class_names), model.sample_rate) == (data.class_names, data.sample_rate)
    answers = [model.replay(x[None].astype(np.float32)).argmax() for x in data.sequences]
    return 100 * np.mean(answers == data.labels)


@pytest.mark.parametrize(
    ("name", "data", "paper"),
    [
        ("noise_lstm", case_studies.noise, 100),
        ("vowels_lstm", case_studies.vowels, 93.51),
        ("vowels_cnn_lstm", case_studies.vowels, 96.49),
    ],
)
def test_within_two_points_of_the_fmas_paper(name, data, paper):
    assert accuracy(name, data()) == pytest.approx(paper, abs=2)


@pytest.mark.parametrize(("name", "least"), [("fsdd_plain", 95), ("fsdd_defended", 95)])
def test_spoken_digits(public, name, least):
    assert accuracy(name, speech.fsdd(public("fsdd"))) >= least


def test_the_fmas_case_studies_take_under_3_mb():
    files = [path for path in case_studies.BUNDLED.iterdir() if not path.name.startswith("fsdd")]
    assert 0 < sum(path.stat().st_size for path in files) < 3_000_000
