"""`Model.provenance` names the files and the settings that a verdict depends on."""

import gzip
import hashlib
import json
import pickle

import numpy as np
import onnxruntime

import starreach as sr
from tests.importers.oracles import model, node, save
from tests.model.test_stream import lstm_step


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_file_s_own_hash_shows_behind_a_front_end_and_in_a_stream(tmp_path):
    path = save(lstm_step(None), tmp_path / "step.onnx")
    step = sr.load_model(path, inputs={"c0": 0.5})
    front = sr.MFCC(sample_rate=8000, frame_length=64, frame_step=32, filters=6, coefficients=3)
    inside, outside = sr.Stream(front.before(step), 96, 64), front.before(sr.Stream(step, 2))
    for whole, after in ((inside, False), (outside, True)):
        record = json.loads(json.dumps(pickle.loads(pickle.dumps(whole)).provenance()))
        (file,) = record["files"]
        assert (file["sha256"], file["runtime_version"]) == (sha256(path), onnxruntime.__version__)
        assert file["states"]["c0"]["first"] == {"value": 0.5}
        assert (record["front_end"]["filters"], record["stream"]["after_front_end"]) == (6, after)
        assert whole.unstated_states == ("h0",)


def test_external_data_and_a_gzipped_file_are_hashed_as_they_are_stored(tmp_path):
    proto = model([node("MatMul", "x w")], [1, 40], {"w": np.ones((40, 40))})
    zipped = tmp_path / "m.onnx.gz"
    zipped.write_bytes(gzip.compress(proto.SerializeToString()))
    assert sr.load_model(zipped).provenance()["files"][0]["sha256"] == sha256(zipped)
    path = save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    (file,) = sr.load_model(path).provenance()["files"]
    assert file["sha256"] == sha256(path)
    assert file["external_data"] == {"w.bin": sha256(tmp_path / "w.bin")}
