"""Where the files leave a reading open, a run asks. Each answer then gives the right verdict."""

import numpy as np
import onnx
import pytest
import soundfile

import starreach as sr
from tests.importers.oracles import model, node

pytestmark = pytest.mark.filterwarnings("ignore:(the data has no labels|the clean acc)")


def verdicts(*arguments, **options):
    return [row.verdict for row in sr.verify(*arguments, **options).rows]


@pytest.fixture
def saved(tmp_path):
    def save(*arguments, **keywords):
        onnx.save(model(*arguments, **keywords), path := tmp_path / "model.onnx")
        return path

    return save


def running_sum(saved, length):
    """One step of a stream. Class 1 starts once the sum of all samples so far passes 1."""
    nodes = [
        node("ReduceSum", "x axes", "s", keepdims=0),
        node("Add", "s state_in", "state_out"),
        node("Gemm", "state_out w b"),
    ]
    constants = {"axes": [1], "w": [[0, 1.0]], "b": [1.0, 0]}
    ports = {"inputs": {"state_in": [1, 1]}, "outputs": {"y": [1, 2], "state_out": [1, 1]}}
    return saved(nodes, [1, length, 1], constants, **ports)


def test_a_step_with_a_fixed_window_needs_a_stream_or_a_first_state(saved):
    path, chunk, noise = running_sum(saved, 2), sr.Dataset(np.zeros((1, 2, 1)), [0]), sr.Linf(0.4)
    with pytest.raises(sr.InputError, match=r'window=N.*`inputs=\{"state_in": 0\}`'):
        sr.verify(path, chunk, noise)
    for first, verdict in ((0, "verified"), (0.5, "falsified")):
        assert verdicts(sr.load_model(path, inputs={"state_in": first}), chunk, noise) == [verdict]
    stream, clip = sr.Stream(sr.load_model(path), 2), sr.Dataset(np.zeros((1, 4, 1)), [0])
    assert verdicts(stream, clip, noise, output_step=-1) == ["falsified"]


def test_a_step_of_any_length_takes_a_whole_sample_from_zero(saved):
    report = sr.verify(running_sum(saved, "T"), sr.Dataset(np.zeros((1, 4, 1)), [0]), sr.Linf(0.4))
    assert report.rows[0].verdict == "falsified"
    assert "the state state_in starts at 0" in " ".join(report.claim.sentences())


def test_a_score_fitted_to_0_and_1_needs_a_threshold():
    fitted, data = sr.Dense([[0.5, 0.5]]), sr.Dataset([[1.0, 1.0], [0.0, 0.0]], [1, 0])
    with pytest.raises(sr.InputError, match=r"`threshold=0`.*`threshold=0.5`"):
        sr.verify(fitted, data, sr.Linf(0.7))
    assert verdicts(fitted, data, sr.Linf(0.7), threshold=0.5) == ["falsified"] * 2
    assert verdicts(fitted, data, sr.Linf(0.3), threshold=0.5) == ["verified"] * 2


def test_a_series_with_one_axis_is_not_shifted_as_audio(saved):
    constants = {"w": [[1.0, 0], [0, 0], [0, 0], [0, 0]], "b": [0, 5.0]}
    path = saved([node("Flatten", "x", "f"), node("Gemm", "f w b")], [1, 4, 1], constants)
    data = sr.Dataset([[10.0, 11, 12, 11]], [0])
    with pytest.raises(sr.InputError, match=r'one axis.*`layout="bt1"`.*`layout="bf1"`'):
        sr.verify(path, data, sr.Shift(1))
    assert verdicts(path, data, sr.Shift(1), layout="bt1") == ["verified"]
    assert verdicts(path, data, sr.Shift(1), sample_rate=8000) == ["falsified"]


@pytest.mark.parametrize("kind", [sr.Scale(0.1), sr.Bias(0.1), sr.Linf(0).then(sr.Scale(0.1))])
def test_one_axis_is_time_or_features_as_the_user_says(saved, kind):
    path = saved([node("Gemm", "x w")], [1, 2], {"w": np.eye(2)})
    data = sr.Dataset([[1.1, 1.0]], [0])
    with pytest.raises(sr.InputError, match=r'`layout="bt"` for a series, `layout="bf"` for'):
        sr.verify(path, data, kind)
    assert verdicts(path, data, kind, layout="bt") == ["verified"]
    assert verdicts(path, data, kind, layout="bf") == ["falsified"]
    assert verdicts(path, data, sr.Linf(0.01)) == ["verified"]


def scores(*answers, classes):
    return np.eye(classes)[list(answers)]


@pytest.mark.parametrize("samples", [None, [8]])
def test_names_in_sorted_order_are_refused_if_another_fits_much_better(samples):
    names = [*"abcdefgh", "silence", "other"]
    given = sr.Dense(np.eye(10)), sr.Dataset(np.eye(10), names), sr.Linf(0.1)
    with pytest.raises(sr.InputError, match=f'8 of .* order 10.*`classes="{",".join(names)}"`'):
        sr.verify(*given, samples=samples)
    assert sr.verify(*given, classes=names, samples=samples).cells[0].certified_accuracy == 100


def test_a_class_that_must_not_fire_is_not_found_by_a_wrong_order():
    given = sr.Dense(np.eye(3)), sr.Dataset(np.eye(3), ["yes", "no", "quiet"]), sr.Linf(0.1)
    with pytest.raises(sr.InputError, match='`classes="yes,no,quiet"`'):
        sr.verify(*given, never="yes")
    assert verdicts(*given, never=0) == ["misclassified", "verified", "verified"]


def test_a_weak_model_with_its_classes_in_another_order_is_noticed():
    random, order = np.random.default_rng(0), np.array([2, 0, 3, 1, 5, 4])
    labels = random.integers(6, size=600)
    answers = np.where(random.random(600) < 0.3, order[labels], random.integers(6, size=600))
    data = sr.Dataset(scores(*answers, classes=6), np.array(list("abcdef"))[labels])
    with pytest.raises(sr.InputError, match='`classes="b,d,a,c,f,e"`'):
        sr.verify(sr.Dense(np.eye(6)), data, sr.Linf(0.1))


def test_ordinary_mistakes_do_not_put_the_order_in_doubt():
    data = sr.Dataset(scores(0, 0, 1, 1, 1, 0, 2, 2, classes=3), list("aaabbbcc"))
    assert verdicts(sr.Dense(np.eye(3)), data, sr.Linf(0.1)).count("misclassified") == 2
    assert verdicts(sr.Dense(np.eye(3)), data, sr.Linf(0.1), samples=[2]) == ["misclassified"]


def test_numbers_that_fit_better_counted_from_1_are_asked_about():
    given = sr.Dense(np.eye(4)), sr.Dataset(scores(0, 1, 2, classes=4), [1, 2, 3]), sr.Linf(0.1)
    with pytest.raises(sr.InputError, match=r'`classes="1\.\.4"`'):
        sr.verify(*given)
    assert verdicts(*given, classes="1..4") == ["verified"] * 3


def tone_detector():
    """Class 1 is a 1 kHz tone at 8 kHz, in a clip of 800 samples."""
    return sr.Dense([np.zeros(800), np.sin(2 * np.pi * np.arange(800) / 8) / 400], [0.25, 0])


def tone(path, rate, seconds=0.1, channels=1):
    wave = 0.5 * np.sin(2 * np.pi * 1000 * np.arange(round(rate * seconds)) / rate)
    soundfile.write(path, np.tile(wave[:, None], channels), rate)
    return path


@pytest.mark.parametrize("goal", [{}, {"never": 1}])
def test_with_no_labels_the_sample_rate_must_be_stated(tmp_path, goal):
    with pytest.raises(sr.InputError, match=r"no labels confirm it.*`sample_rate=16000`"):
        sr.verify(tone_detector(), tone(tmp_path / "a.wav", 16000, 0.05), sr.Gain(1), **goal)


def test_labels_confirm_a_rate_only_if_the_answers_fit_them():
    clips = np.zeros((20, 800))
    right = sr.Dataset(clips, [0] * 20, sample_rate=8000)
    assert verdicts(tone_detector(), right, sr.Linf(0.01), samples=[0]) == ["verified"]
    with pytest.raises(sr.InputError, match=r"near chance.*`sample_rate=8000`"):
        sr.verify(tone_detector(), sr.Dataset(clips, [0, 1] * 10, sample_rate=8000), sr.Linf(0.01))


@pytest.mark.parametrize("goal", [{}, {"threshold": 0.046}])
def test_an_unlabelled_output_shaped_like_the_input_is_no_list_of_classes(goal):
    halved = sr.Dense(np.eye(20) / 2)
    data = sr.Dataset([np.sin(np.arange(20.0)) + 2 * (np.arange(20) == 3)])
    with pytest.raises(sr.InputError, match=r"reconstruction.*`tolerance=`.*`classes=`"):
        sr.verify(halved, data, sr.Linf(0.005), **goal)
    assert verdicts(halved, data, sr.Linf(0.005), tolerance=0.002) == ["falsified"]
    assert verdicts(halved, data, sr.Linf(0.005), classes="0..19", **goal) == ["verified"]


def test_a_streamed_reconstruction_is_no_list_of_classes():
    stream = sr.Stream(sr.Dense(np.eye(4)), 4, hop=2)
    with pytest.raises(sr.InputError, match="reconstruction"):
        sr.verify(stream, sr.Dataset([np.arange(10.0)]), sr.Linf(0.1), every_step=True)


def test_a_regression_has_an_error_and_no_accuracy_unless_it_is_held_to_its_targets():
    data = sr.Dataset(np.full((4, 2), 500.0), targets=[10.0, 40, 70, 100])
    always_95 = sr.Sequential(sr.Activation("tanh"), sr.Dense([[47.5, 47.5]]))
    report = sr.verify(always_95, data, sr.Linf(1), tolerance=10)
    assert report.cells[0].pr == 100
    assert report.cells[0].certified_accuracy is None
    error = "mean absolute value 42.5, the RMS 52.2 and the maximum 85."
    assert any(line.endswith(error) for line in report.manifest["remarks"])
    held = sr.verify(always_95, data, sr.Linf(1), tolerance=10, around="target")
    assert held.cells[0].certified_accuracy == 25
