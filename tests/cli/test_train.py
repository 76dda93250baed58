import numpy as np
import pytest
import soundfile

from starreach.cli import main
from starreach.datasets import case_studies
from starreach.importers import load_model

pytest.importorskip("torch")


def train(out, *words):
    return main(["train", *map(str, words), "--out", str(out)])


def tones(folder, rate=8000, samples=900):
    """Two classes in FSDD's layout. Only a quiet tone, under a loud one, tells them apart."""
    rng, t = np.random.default_rng(0), np.arange(samples)
    for label, pitch in enumerate([1.0, 2.0]):
        for take in range(25):
            x = 0.5 * np.sin(0.2 * t) + 0.1 * np.sin(pitch * t + rng.uniform(0, 6))
            soundfile.write(folder / f"{label}_a_{take}.wav", x, rate)
    return folder


def test_a_seed_fixes_the_file(tmp_path):
    files = [tmp_path / f"{k}.onnx" for k in range(3)]
    for path, seed in zip(files, [1, 1, 2], strict=True):
        assert train(path, "vowels_cnn_lstm", "--epochs", 1, "--seed", seed) == 0
    assert files[0].read_bytes() == files[1].read_bytes() != files[2].read_bytes()


def test_the_printed_accuracy_is_the_exported_models(tmp_path, capsys):
    assert train(tmp_path / "m.onnx", "vowels_lstm", "--epochs", 8) == 0
    model, data = load_model(tmp_path / "m.onnx"), case_studies.vowels()
    right = np.mean([model.replay(x[None]).argmax() for x in data.sequences] == data.labels)
    assert right > 0.4
    assert capsys.readouterr().out.endswith(f"accuracy {right:.2%}\n")


def test_provable_training_makes_intervals_succeed_where_they_failed(tmp_path, capsys):
    from starreach.engines.domains.zonotope.ranges import star_ranges
    from starreach.ir.lowering import lower
    from starreach.perturbations import Decibel

    def proved(name, *words):
        common = ["fsdd_plain", "--data", tmp_path, "--epochs", 30, "--batch-size", 10]
        assert train(tmp_path / name, *common, *words) == 0
        box = Decibel(-42).box(soundfile.read(tmp_path / "0_a_0.wav")[0][None])
        program = lower(load_model(tmp_path / name).graph((1, 900)), logits=False)
        ranges, (label, *rivals) = star_ranges(program, box, symbols=False), program.outputs[0]
        return ranges.lower[label] > ranges.upper[rivals].max()

    tones(tmp_path)
    assert not proved("plain.onnx")
    assert proved("defended.onnx", "--defend", -42, "--stages", 5)
    assert capsys.readouterr().out.endswith("intervals hold 100.00% at -42.0 dB\n")


def test_an_unfinished_schedule_is_reported(tmp_path, capsys):
    words = ["dac_fsdd", "--data", tones(tmp_path), "--defend", -71, "--epochs", 1]
    assert train(tmp_path / "m.onnx", *words) == 0
    assert "rose only to -200.0 of -71 dB" in capsys.readouterr().out


def test_the_speech_commands_preset_on_a_folder_for_each_class(tmp_path):
    for k, word in enumerate(["no", "yes"]):
        (tmp_path / word).mkdir()
        soundfile.write(tmp_path / word / "a.wav", np.sin(np.arange(2000) * (k + 1)) / 2, 16000)
    words = ["dac_speech_commands", "--data", tmp_path, "--test-data", tmp_path, "--epochs", 2]
    assert train(tmp_path / "m.onnx", *words) == 0
    model = load_model(tmp_path / "m.onnx")
    assert (model.sample_rate, list(model.class_names)) == (16000, ["no", "yes"])


@pytest.mark.parametrize(
    ("words", "audio", "cause"),
    [
        (["vowels_lstm", "--defend", -60], None, "audio front end"),
        (["vowels_lstm", "--epochs", 0], None, "epochs must be above 0"),
        (["vowels_lstm", "--seed", -1], None, "seed"),
        (["vowels_lstm", "--learning-rate", "nan"], None, "learning rate"),
        (["vowels_lstm", "--learning-rate", "1e37", "--epochs", 1], None, "diverged"),
        (["vowels_lstm", "--data", "x.npz"], None, "--test-data"),
        (["dac_fsdd", "--defend", 60], None, "between -200 and 0 dB"),
        (["dac_fsdd", "--stages", 5], None, "add --defend"),
        (["dac_fsdd"], {"rate": 16000}, "16000 Hz"),
        (["dac_fsdd"], {"samples": 100}, "fewer than one frame"),
    ],
)
def test_bad_input_gets_one_line_and_keeps_the_old_file(tmp_path, capsys, words, audio, cause):
    out = tmp_path / "m.onnx"
    out.write_bytes(old := case_studies.model_path("vowels_lstm").read_bytes())
    data = ["--data", tones(tmp_path, **audio)] if audio else []
    assert train(out, *words, *data) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert out.read_bytes() == old


@pytest.mark.parametrize(("features", "label", "cause"), [(3, 1, "[3]"), (2, 2, "the label 2")])
def test_test_data_that_does_not_fit_is_refused_first(tmp_path, capsys, features, label, cause):
    np.savez(seen := tmp_path / "a.npz", x=np.ones((2, 4, 2)), y=[0, 1])
    np.savez(unseen := tmp_path / "b.npz", x=np.ones((2, 4, features)), y=[0, label])
    assert train(tmp_path / "m.onnx", "vowels_lstm", "--data", seen, "--test-data", unseen) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "m.onnx").exists()
