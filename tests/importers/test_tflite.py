"""TFLite files as models: their runtime, their states, their codes and their damage."""

import gzip
import pickle
import sys
import zipfile

import numpy as np
import pytest

import starreach as sr
from starreach.base.errors import NoBoundError
from starreach.cli import main
from starreach.importers.tflite import file as flatbuffer
from starreach.model.runtimes import Quantiser, under
from tests.importers.tflite_files import (
    RESOLVERS,
    Graph,
    buffered,
    lstm,
    options,
    perceptron,
    run,
)

RNG = np.random.default_rng(0)
WEIGHTS = [RNG.normal(size=(9, 12)) / 3, RNG.normal(size=(3, 9))]
BIASES = [RNG.normal(size=9), RNG.normal(size=3)]
POINTS = np.float32(RNG.normal(size=(20, 1, 4, 3)))


def dense(folder, shape=(1, 4, 3), **choices):
    return perceptron(folder / "m.tflite", shape, WEIGHTS, BIASES, **choices)


def streaming(folder, kind):
    """One step of a stream, which takes [1, 2, 3] and keeps a state."""
    graph, codes = Graph(), {"dtype": "int8", "quantisation": (0.05, 3)} if kind == "int8" else {}
    x = graph.input((1, 2, 3), **codes)
    if kind == "lstm":
        held = lstm(graph, x, 3, 6, np.random.default_rng(1))
    else:
        first = np.arange(6, dtype=codes.get("dtype", "f")).reshape(1, 2, 3)
        held = buffered(graph, x, first, quantisation=codes.get("quantisation"))
    weight = graph.constant(np.int8(50 * WEIGHTS[0]), (0.01, 0)) if codes else WEIGHTS[0]
    return graph.save(folder / "m.tflite", graph.dense(held, weight, **codes))


def test_a_float_file_gives_litert_s_outputs_and_logits_under_each_kernel_set(tmp_path):
    model = pickle.loads(pickle.dumps(sr.load_model(path := dense(tmp_path, softmax=True))))
    assert model.kernel_sets == tuple(RESOLVERS)
    x = POINTS[0]
    logits = WEIGHTS[1] @ np.maximum(WEIGHTS[0] @ x.ravel() + BIASES[0], 0) + BIASES[1]
    for kernels in RESOLVERS:
        with under(kernels):
            np.testing.assert_array_equal([model(x) for x in POINTS], run(path, POINTS, kernels))
            np.testing.assert_allclose(model.replay(x), [logits], atol=1e-5)


def test_logits_follow_the_softmax_s_factor_and_the_moves_after_it(tmp_path):
    graph = Graph()
    y = graph.softmax(graph.dense(graph.input((1, 12)), WEIGHTS[0]), beta=0.5)
    model = sr.load_model(graph.save(tmp_path / "m.tflite", graph.op("RESHAPE", [y, [9, 1]])))
    x = POINTS[0].reshape(1, 12)
    np.testing.assert_allclose(model.replay(x), WEIGHTS[0] @ x.T / 2, atol=1e-5)


def test_a_free_time_axis_is_resized(tmp_path):
    graph = Graph()
    steps = graph.op("TANH", [graph.input((1, None, 3))])
    y = graph.op("MEAN", [steps, [1]], options("Reducer"))
    model = sr.load_model(graph.save(tmp_path / "m.tflite", y))
    for x in (POINTS[0], POINTS[1, :, :2]):
        for found in (model(x), model.evaluate(x)):
            np.testing.assert_allclose(found, np.tanh(x).mean(axis=1), atol=1e-6)


@pytest.mark.parametrize("float_ends", [False, True])
def test_a_quantised_file_runs_on_values_and_on_codes_but_has_no_graph(tmp_path, float_ends):
    path = dense(tmp_path, step=0.03, float_ends=float_ends, softmax=True)
    model = sr.load_model(path)
    assert model.quantiser == Quantiser(float(np.float32(0.03)), 3, np.dtype("int8"))
    codes = np.clip(np.round(POINTS / 0.03) + 3, -128, 127).astype(np.int8)
    for kernels in RESOLVERS:
        expected = run(path, POINTS if float_ends else codes, kernels)
        expected = expected if float_ends else (expected + 128.0) / 256
        assert np.ptp(expected, axis=0).max() > 0.2
        np.testing.assert_array_equal(model.run_codes(codes.reshape(20, -1), kernels), expected)
        with under(kernels):
            np.testing.assert_array_equal([model(x) for x in POINTS], expected)
    with pytest.raises(NoBoundError, match=r'activations are quantised; `method="test"`'):
        model.graph((1, 4, 3))


@pytest.mark.parametrize("kernels", RESOLVERS)
def test_the_bounds_of_a_code_hold_litert_s_own_next_to_every_threshold(tmp_path, kernels):
    quantiser = Quantiser(float(np.float32(0.0371)), -7, np.dtype("int8"))
    x = np.float32(np.outer(quantiser.thresholds, 1 + np.arange(-8, 9) * 2.0**-24)).reshape(1, -1)
    graph = Graph()
    y = graph.op("QUANTIZE", [graph.input(x.shape)], dtype="int8", quantisation=(0.0371, -7))
    (codes,) = run(graph.save(tmp_path / "m.tflite", y), [x], kernels)
    low, high = quantiser.bounds(x, x)
    assert ((low <= codes) & (codes <= high) & (high - low <= 1)).all()
    for side in (0, 1):
        clear = quantiser.thresholds + (2 * side - 1) * 1.01 * quantiser.tolerance
        np.testing.assert_array_equal(quantiser.bounds(clear, clear), [np.r_[-128:127] + side] * 2)


def test_an_integer_input_may_be_truncated(tmp_path):
    model = sr.load_model(path := dense(tmp_path, step=0.03)).with_runtime("reference", "truncate")
    codes = np.clip(POINTS / np.float32(0.03) + 3, -128, 127).astype(np.int8)
    expected = model.tflite.main.tensors[-1].decoded(run(path, codes, "reference"))
    np.testing.assert_array_equal([model(x) for x in POINTS], expected)
    with pytest.raises(sr.InputError, match="whose input is an integer"):
        sr.load_model(dense(tmp_path)).with_runtime(rounding="truncate")


def test_integer_weights_on_float_activations_give_no_graph_and_no_codes(tmp_path):
    graph = Graph()
    y = graph.dense(graph.input((1, 12)), graph.constant(np.int8(50 * WEIGHTS[0]), (0.02, 0)))
    model = sr.load_model(graph.save(tmp_path / "m.tflite", y))
    assert "quantises its input at run time" in model.no_bound
    assert model.quantiser is None


@pytest.mark.parametrize("kind", ["lstm", "resource", "int8"])
def test_a_state_is_reset_for_each_run_and_carried_in_a_stream(tmp_path, kind):
    model = sr.load_model(path := streaming(tmp_path, kind))
    steps = POINTS[:6, :, :2]
    given = model.quantiser(steps) if model.quantiser else steps
    decoded = model.quantiser.values if model.quantiser else np.asarray
    carried, fresh = decoded(run(path, given)), decoded(np.vstack([run(path, [x]) for x in given]))
    assert np.abs(carried - fresh).max() > 0.1
    stream, clip = sr.Stream(model, window=2, layout="btf"), steps.reshape(12, 3)
    np.testing.assert_allclose([model(x) for x in steps], fresh, atol=1e-6)
    np.testing.assert_allclose(stream(clip), carried[:, 0], atol=1e-6)
    if model.quantiser:
        np.testing.assert_array_equal(model.run_codes(given), fresh)
        np.testing.assert_array_equal(model.run_codes(given, carry=True), carried)
    else:
        np.testing.assert_allclose(stream.evaluate(clip), carried[:, 0], atol=1e-5)


@pytest.mark.parametrize("step", [None, 0.3])
@pytest.mark.parametrize("shape", [(1, 12), (1, 4, 3, 1)])
def test_a_front_end_s_output_is_reshaped_to_fit(tmp_path, shape, step):
    model = sr.load_model(dense(tmp_path, shape, step=step))
    front_end = sr.MFCC(sample_rate=8000, frame_length=32, frame_step=16, filters=3)
    x = RNG.normal(size=80)
    np.testing.assert_array_equal(front_end.before(model)(x), model(front_end(x).reshape(shape)))


def test_data_is_flattened_only_when_the_layout_says_so(tmp_path):
    path, data = dense(tmp_path, (1, 12)), (POINTS[:2, 0], [0, 0])
    with pytest.raises(sr.InputError, match=r'flattened, step after step, give `layout="btf"`'):
        sr.verify(path, data, sr.Linf(1e-4))
    report = sr.verify(path, data, sr.Linf(1e-4), layout="btf", tolerance=0.1)
    assert [row.verdict for row in report.rows] == ["verified"] * 2


def test_a_file_is_known_by_its_content_and_may_be_gzipped(tmp_path):
    content = dense(tmp_path).read_bytes()
    (tmp_path / "model.bin").write_bytes(content)
    (tmp_path / "M.TFLITE.gz").write_bytes(gzip.compress(content))
    digests = {sr.load_model(path).digest() for path in tmp_path.iterdir()}
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("choices", "words"),
    [({}, "kind: float, so every method"), ({"step": 0.03}, "kind: statically quantised")],
)
def test_inspect_says_what_can_be_asked(tmp_path, capsys, choices, words):
    assert main(["inspect", str(dense(tmp_path, **choices))]) == 0
    printed = capsys.readouterr().out
    assert words in printed
    assert "kernels: xnnpack, optimised, reference" in printed


def unrunnable(kind, *rest, shape=(1, 4), settings=None, **tensor):
    graph = Graph()
    graph.raw.outputs = [graph.op(kind, [graph.input(shape), *rest], settings, **tensor)]
    return graph.packed()


POOL = options("Pool2D", strideH=1, strideW=1, filterHeight=1, filterWidth=1)
BAD = {
    "is not a TFLite model": lambda content: b"",
    "damaged or cut short": lambda content: content[: len(content) // 2],
    "has the custom operator 'Mine'": lambda _: unrunnable("CUSTOM", custom="Mine"),
    "has the custom operator 'FlexErf'": lambda _: unrunnable("CUSTOM", custom="FlexErf"),
    "too large: its tensors are past": lambda _: unrunnable("TANH", shape=(2**20, 2**20)),
    "is damaged": lambda _: unrunnable("CONCATENATION", -1, settings=POOL),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_file_gets_one_line(tmp_path, capfd, words):
    path = dense(tmp_path)
    path.write_bytes(BAD[words](path.read_bytes()))
    capfd.readouterr()
    assert main(["inspect", str(path)]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert words in line


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (path := tmp_path / "m.tflite").open("wb") as file:
        file.truncate(flatbuffer.MAX_BYTES + 1)
    with pytest.raises(sr.UnsupportedError, match="past the limit"):
        sr.load_model(path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = dense(tmp_path)
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(sr.InputError, match=r"pip install 'starreach\[tflite\]'"):
        sr.load_model(path)


def mutated(content, rng):
    """Overwrite a few small integers, which are the sizes, offsets, indices and options."""
    words = np.frombuffer(content[: len(content) // 4 * 4], "<i4").copy()
    small = np.flatnonzero(np.abs(words.astype(np.int64)) < 2**16)
    for k in rng.choice(small[1:], rng.integers(1, 3)):
        words[k] = rng.choice([0, 1, 2, -1, words[k] + 1, words[k] - 1, words[k] + 4, 2**31 - 1])
    return words.tobytes()


def fuzz(folder, seeds):
    """Load and run a mutant for each seed, and return what became of each."""
    makers = [dense, *(lambda f, k=kind: streaming(f, k) for kind in ("lstm", "resource", "int8"))]
    originals, path, fates = [make(folder).read_bytes() for make in makers], folder / "x.tflite", []
    for seed in seeds:
        path.write_bytes(mutated(originals[seed % 4], np.random.default_rng(seed)))
        try:
            model = sr.load_model(path)
            for kernels in model.kernel_sets:
                with under(kernels):
                    model(np.ones([n or 1 for n in model.input_shape]))
            fates.append("runs")
        except sr.InputError as error:
            fates.append(str(error))
    return fates


def test_a_mutated_file_runs_or_is_refused_in_one_line(tmp_path):
    fates = fuzz(tmp_path, range(32))
    assert 0 < fates.count("runs") < len(fates)
    assert not any("\n" in fate for fate in fates)


def test_a_packed_label_file_names_the_classes(tmp_path):
    path = perceptron(tmp_path / "m.tflite", [1, 3], [np.eye(3)], [np.zeros(3)])
    assert sr.load_model(path).class_names is None
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "silence\r\nyes\r\nno\r\n")
        archive.writestr("other_labels.txt", "one\ntwo\n")
    assert sr.load_model(path).class_names == ("silence", "yes", "no")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels_fr.txt", "silence\noui\nnon\n")
    assert sr.load_model(path).class_names is None
