"""The graph in PyTorch, against onnxruntime on the file with the same weights."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

torch = pytest.importorskip("torch")

import starreach as sr  # noqa: E402
from starreach.claims.options import split_options  # noqa: E402
from starreach.ir.nodes import Graph, Vector  # noqa: E402
from starreach.relaxations.functions import Fn, Fn2, apply, apply2  # noqa: E402
from starreach.relaxations.vectors.attention import Softmax  # noqa: E402
from starreach.studies.study import Study  # noqa: E402
from starreach.training import operations  # noqa: E402
from starreach.training.network import TorchCoefficients, TorchNetwork  # noqa: E402
from starreach.training.recipes import RECIPES  # noqa: E402
from starreach.training.train import AudioExamples, untrained  # noqa: E402
from starreach.training.trainer import TangentLoss, TrainingBatch  # noqa: E402
from starreach.training.training_set import TrainingSet  # noqa: E402

#: A model for each way of storing or using weights, and the trained-looking tensors that must stay.
ZOO = {
    "battery_lstm_learned_state": {"mean", "std"},
    "ecg_cnn_bn_pool": {"net.0.weight", "net.0.bias"}
    | {f"net.{k}.running_{what}" for k in (0, 7) for what in ("mean", "var")},
    "har_bigru_mean_ln": set(),
    "har_lstmcell_unrolled": set(),
    "keras_har_lstm_loop": set(),
    "keras_rul_masking_lstm": set(),
    "kws_bilstm_hn_concat": set(),
    "kws_dscnn_groups": set(),
    "kws_wave_convstft_mfcc_lstm": {"basis", "mel", "dct"},
    "kws_wave_torchstft_gru": {"mel", "val_31"},
    "har_transformer_encoder": set(),
}
DESIGN = RECIPES["dac_fsdd"].front_end


def training_set(model, sequences, perturbation, labels=None, device="cpu", **options):
    options = split_options(options or {"tolerance": 1.0})
    study = Study(model, sr.Dataset(sequences, labels), [perturbation], *options)
    return TrainingSet(study, study.perturbations[0], [], torch.device(device))


def batch(samples, position=0):
    return TrainingBatch([samples.item(position, np.random.default_rng(0))])


def check_other_weights(samples, inputs):
    old = samples.weights.values
    change = 0.3 * old * np.random.default_rng(0).normal(size=len(old))
    samples.coefficients.set(samples.coefficients.tensor(change))
    given, changed = samples.weights.model, samples.weights.model_with(old + change)
    for i, x in enumerate(inputs):
        expected, one = changed.replay(x, False).ravel(), batch(samples, i)
        assert np.abs(expected - given.replay(x, False).ravel()).max() > 1e-3
        np.testing.assert_allclose(one.network(one.clean).ravel(), expected, atol=2e-5)
        output, _ = one.network.with_width_penalty(one.clean, one.radius())
        np.testing.assert_allclose(output.ravel(), expected, atol=2e-5)


def from_the_zoo(evidence, name, device="cpu"):
    path = next((evidence / "zoo").rglob(f"{name}.onnx"))
    model, inputs = sr.load_model(path), np.load(path.with_suffix(".npz"))["x"][2:]
    axes = model.layouts()[0]
    own = "".join(axis for axis in "tf" if axis in axes)
    sequences = [np.einsum(f"{axes.replace('1', 'u')}->{own}", x) for x in inputs]
    options = {"device": device, "tolerance": 1.0, "layout": axes}
    return path, inputs, training_set(model, sequences, sr.Linf(1e-3), **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA GPU")
@pytest.mark.parametrize("name", ZOO)
def test_a_gpu_gives_the_cpus_loss_and_gradient(evidence, name):
    results = []
    for device in "cpu", "cuda":
        *_, samples = from_the_zoo(evidence, name, device)
        change = samples.coefficients.tensor(0.1 * samples.weights.values).requires_grad_()
        samples.coefficients.set(change)
        loss = TangentLoss(strength=0.1)(batch(samples)).loss.sum()
        results.append(
            [each.numpy(force=True) for each in (loss, *torch.autograd.grad(loss, change))]
        )
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_follows_its_weights_and_keeps_its_front_ends(evidence, name):
    path, inputs, samples = from_the_zoo(evidence, name)
    check_other_weights(samples, inputs)
    varied = {
        tensor.name
        for tensor in onnx.load(path).graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT
        and len(np.unique(numpy_helper.to_array(tensor))) > 2
    }
    assert varied - {tensor.name for tensor in samples.weights.tensors} == ZOO[name]


def dense_model(nodes, **arrays):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 4]) for name in "xy")
    stored = [numpy_helper.from_array(array.astype("f4"), name) for name, array in arrays.items()]
    made = [helper.make_node(op, inputs.split(), [output]) for op, inputs, output in nodes]
    graph = helper.make_graph(made, "g", [x], [y], stored)
    opsets = [helper.make_opsetid("", 17)]
    return sr.load_model(helper.make_model(graph, opset_imports=opsets, ir_version=8))


def test_copies_stay_tied_and_zeros_masks_and_weights_used_otherwise_stay_fixed():
    rng = np.random.default_rng(0)
    w, v, bias = np.triu(rng.normal(size=(4, 4))), rng.normal(size=(4, 4)), rng.normal(size=4)
    nodes = [
        ("MatMul", "x w", "a"),
        ("Mul", "a mask", "b"),
        ("Tanh", "b", "c"),
        ("Transpose", "copy", "turned"),
        ("MatMul", "c turned", "d"),
        ("Exp", "v", "positive"),
        ("MatMul", "d positive", "e"),
        ("Add", "e bias", "y"),
    ]
    model = dense_model(nodes, w=w, copy=w, v=v, bias=bias, mask=np.array([1, 0, 1, 1]))
    inputs = rng.normal(size=(2, 1, 4)).astype("f4")
    samples = training_set(model, inputs[:, 0], sr.Linf(0.1))
    assert [tensor.name for tensor in samples.weights.tensors] == ["w", "bias"]
    check_other_weights(samples, inputs)
    file = onnx.load_model_from_string(samples.weights.file(2 * samples.weights.values))
    new = {tensor.name: numpy_helper.to_array(tensor) for tensor in file.graph.initializer}
    for name, expected in {"w": 2 * w, "copy": 2 * w, "v": v}.items():
        np.testing.assert_array_equal(new[name], expected.astype("f4"))


@pytest.mark.parametrize(
    "perturbation", [sr.Linf(0.1), sr.L2(0.1), sr.L1(0.1), sr.Bias(0.1), sr.Scale(0.1)], ids=repr
)
def test_on_a_linear_model_the_tangent_is_the_verifiers_bound(perturbation):
    rng = np.random.default_rng(1)
    model = dense_model([("MatMul", "x w", "y")], w=rng.normal(size=(4, 4)))
    x = rng.normal(size=(1, 1, 4))
    prop = sr.Property(np.array([[1.0, -1.0, 0.0, 2.0]]), np.array([50.0]), np.array([0]))
    samples = training_set(model, x, perturbation, prop=prop)
    with torch.no_grad():
        margins = TangentLoss()(batch(samples))
    [row] = sr.verify(model, sr.Dataset(x), perturbation, prop=prop, method="star").rows
    assert margins.worst.item() == pytest.approx(row.margin_lower, abs=1e-4)
    assert margins.worst.item() < margins.clean.item() - 0.01


def test_every_function_has_the_graphs_values():
    x, y = np.linspace(0.05, 3.3, 12), np.linspace(-2, 2, 12)
    for function in Fn:
        at = x if function in (Fn.LOG, Fn.SQRT) else x - 1.7
        if function in (Fn.ASIN, Fn.ACOS, Fn.ATANH, Fn.ACOSH):
            at = x + 1 if function is Fn.ACOSH else at / 2
        found = operations.UNARY_FUNCTIONS[function](torch.tensor(at), 0.6, 1.0)
        np.testing.assert_allclose(found, apply(function, at, 0.6, 1.0), atol=1e-12)
    for function in Fn2:
        found = operations.BINARY_FUNCTIONS[function](torch.tensor(x), torch.tensor(y))
        np.testing.assert_allclose(found, apply2(function, x, y), atol=1e-12)


def test_a_function_that_pytorch_lacks_gets_its_slope_from_the_table():
    x = torch.linspace(-2, 2, 9, requires_grad=True)
    operations.UNARY_FUNCTIONS[Fn.SIN](x, 0.0, 0.0).sum().backward()
    np.testing.assert_allclose(x.grad, x.detach().cos(), atol=1e-6)


def test_an_unknown_vector_operation_is_refused():
    class Sorting(Softmax):
        pass

    graph = Graph((3,), (Vector(Sorting(), np.arange(3)[None]),), ("",), *[np.arange(3, 6)] * 2)
    with pytest.raises(sr.UnsupportedError, match="Sorting is not supported"):
        TorchNetwork(graph, {}, TorchCoefficients(0, torch.device("cpu")))


def test_training_sees_the_clipped_audio():
    model, x = dense_model([("MatMul", "x w", "y")], w=np.eye(4) + 0.1), np.array([0.9, 0.1, 0, 0])
    item = training_set(model, [x], sr.Gain(20 * np.log10(2)), tolerance=1.0, sample_rate=8).item(
        0, np.random.default_rng(0)
    )
    np.testing.assert_allclose(
        item.directions[:2, 0], [(1 - 0.45) / 2, (0.2 - 0.05) / 2], atol=1e-6
    )


@pytest.mark.parametrize("radius", [0, 0.01, 0.5])
def test_intervals_are_under_every_sampled_margin_and_exact_on_a_point(radius):
    model = sr.load_model(untrained(RECIPES["vowels_cnn_lstm"], np.ones(3), np.ones(3), "abcd"))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1, 3, 3))
    one = batch(training_set(model, x, sr.Linf(radius), [0], classes="0..3"))
    bound = one.network.lower_bounds(one.centre, one.box, one.weight, one.bias).numpy()
    for _ in range(20):
        logits = model.replay(x + radius * np.sign(rng.normal(size=x.shape)))
        margins = logits[:, :1] - logits[:, 1:]
        assert (bound <= margins + 1e-6).all()
    assert np.allclose(bound, margins, atol=1e-6) == (radius == 0)


def tone():
    return np.sin(np.arange(900) * 0.3) * (np.arange(900) < 400)  # it ends in digital silence


@pytest.mark.parametrize("db", [-60, -20])
def test_feature_intervals_hold_the_loudest_noises_and_are_not_far_off(db):
    x, front_end = tone(), sr.MFCC(**vars(DESIGN))
    [(clean, lower, upper)] = AudioExamples(
        sr.Dataset([x], [0], sample_rate=8000), DESIGN
    ).features(db)
    np.testing.assert_allclose(clean, front_end(x), atol=1e-5)
    # Square waves put the most energy that the box allows into one band.
    waves = np.sign(np.cos(np.outer(np.linspace(0, np.pi, 150), np.arange(len(x)))))
    features = front_end(x + np.abs(x).max() * 10 ** (db / 20) * np.vstack([waves, -waves]))
    assert (lower - 1e-5 <= features).all()
    assert (features <= upper + 1e-5).all()
    assert (upper - features.max(axis=0))[-1].max() < np.log(4)


def test_sets_reach_the_network_through_the_front_end():
    model = sr.load_model(untrained(RECIPES["dac_fsdd"], np.zeros(10), np.ones(10), "ab", DESIGN))
    x = np.random.default_rng(0).normal(size=700)
    louder, noisy, energy = (
        training_set(model, [x], kind).item(0, np.random.default_rng(0))
        for kind in (sr.Gain(1), sr.Decibel(-60), sr.SNR(-40))
    )
    np.testing.assert_allclose(louder.clean, sr.MFCC(**vars(DESIGN))(x).ravel(), atol=1e-4)
    np.testing.assert_allclose(louder.directions, np.log(10) / 10, rtol=0.01)
    assert louder.box.max() < 0.01
    examples = AudioExamples(sr.Dataset([x], [0], sample_rate=8000), DESIGN)
    [(_, lower, upper)] = examples.features(-60)
    assert 0.2 < np.median(2 * noisy.box / (upper - lower).ravel()) < 1.01
    assert energy.box.max() < 1e-4 < energy.ball.min() <= energy.ball.max() < 1
