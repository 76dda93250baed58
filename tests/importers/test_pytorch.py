import pickle
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import starreach as sr
from starreach.cli import main

torch = pytest.importorskip("torch")
nn = torch.nn


class Network(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.run, self.layers = forward, nn.ModuleDict(layers)

    def forward(self, x):
        return self.run(x, **self.layers)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def agree(model, module, steps):
    x = torch.randn(1, steps, 3)
    np.testing.assert_allclose(
        model.evaluate(x.numpy()), module.eval()(x).detach().numpy(), atol=1e-5
    )


def test_a_stock_lstm_takes_any_length_and_is_left_in_training_mode():
    module = Network(
        lambda x, rnn, drop, fc: fc(drop(rnn(x)[0][:, -1])),
        rnn=nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        drop=nn.Dropout(),
        fc=nn.Linear(8, 2),
    )
    model = sr.load_model(module, torch.zeros(1, 5, 3, requires_grad=True))
    assert module.training
    assert model.layouts() == ["btf"]
    for steps in (1, 5, 9):
        agree(model, module, steps)


def test_a_python_loop_over_time_is_fixed_at_the_example_s_length():
    def forward(x, cell):
        h = torch.zeros(1, 4)
        for t in range(x.size(1)):
            h = cell(x[:, t], h)
        return h

    module = Network(forward, cell=nn.GRUCell(3, 4))
    model = sr.load_model(module, np.zeros((1, 5, 3)))
    agree(model, module, 5)
    with pytest.raises(sr.InputError, match=r"not \[1, 6, 3\]"):
        model(np.zeros((1, 6, 3)))


def test_a_branch_on_the_data_is_not_frozen_by_tracing():
    pytest.importorskip("onnxscript")
    module = Network(lambda x, fc: fc(x) if x.max() < 100 else -fc(x), fc=nn.Linear(3, 2))
    with pytest.raises(sr.UnsupportedError, match="PyTorch cannot export"):
        sr.load_model(module, torch.zeros(1, 3))


def copied_in_place(x):
    y = torch.zeros(1, 3)
    y[:] = x
    return y


@pytest.mark.parametrize(
    "holds",
    [
        lambda x: torch.equal(x, x.clamp(-2, 2)),
        lambda x: x.allclose(x.clamp(-2, 2)),
        lambda x: torch.equal(copied_in_place(x) > 2, torch.zeros(1, 3, dtype=bool)),
        lambda x: np.asarray(x).max() < 2,
        lambda x: "True" not in str(x > 2),
    ],
)
def test_a_branch_that_raises_no_warning_is_refused(holds):
    with pytest.raises(sr.UnsupportedError, match="reads values that depend on its input"):
        sr.load_model(Network(lambda x: x if holds(x) else -x), torch.zeros(1, 3))


def test_a_branch_on_constants_loads_and_data_is_followed():
    one = torch.ones(1)
    module = Network(lambda x: x + (x.data > 2) if torch.equal(one, one) else -x)
    assert sr.load_model(module, torch.zeros(1, 2)).evaluate([[1.0, 3.0]]).tolist() == [[1, 4]]


def test_convolutions_norms_and_activations():
    stack = nn.Sequential(
        *(nn.Conv1d(3, 6, 3, padding=1, padding_mode="reflect"), nn.GELU(), nn.GroupNorm(2, 6)),
        *(nn.ConvTranspose1d(6, 4, 3, 2, groups=2), nn.PReLU(4), nn.BatchNorm1d(4), nn.SiLU()),
        *(nn.Upsample(scale_factor=2), nn.Hardswish(), nn.AvgPool1d(3, 2, 1), nn.Softplus()),
    )
    module = Network(lambda x, stack: stack(x.transpose(1, 2)).amax(2), stack=stack)
    model = sr.load_model(module, torch.zeros(1, 5, 3))
    for steps in (5, 8):
        agree(model, module, steps)


def test_the_example_is_required_and_must_fit():
    with pytest.raises(sr.InputError, match="needs an example"):
        sr.load_model(nn.Linear(3, 2))
    with pytest.raises(sr.InputError, match="cannot run on the example"):
        sr.load_model(nn.Linear(3, 2), np.zeros((1, 4)))


@pytest.mark.filterwarnings("ignore")
def test_the_lengths_of_a_packed_sequence_are_filled_in(tmp_path):
    class Packed(nn.LSTM):
        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True)
            return nn.utils.rnn.pad_packed_sequence(super().forward(packed)[0], True)[0].sum(1)

    module, axes = Packed(3, 4), {"x": {0: "batch", 1: "time"}, "lengths": {0: "batch"}}
    example = torch.zeros(2, 5, 3), torch.tensor([5, 3])
    options = {"input_names": list(axes), "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(module, example, tmp_path / "m.onnx", **options)
    x = torch.randn(1, 7, 3)
    expected = module(x, torch.tensor([7])).detach().numpy()
    np.testing.assert_allclose(
        sr.load_model(tmp_path / "m.onnx").evaluate(x.numpy()), expected, atol=1e-6
    )


@pytest.mark.filterwarnings("ignore")
def test_the_manual_takes_a_module_to_a_pr_table(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if not re.search("keras|silero|okay_nabu", block):  # These need a third party.
            exec(block, scope)
    assert "MFAI" in capsys.readouterr().out
    for command in re.findall(r"^starreach ((?:inspect|verify) .*)", page, re.MULTILINE):
        assert main(command.split()) == 0
    assert len((tmp_path / "results" / "results.csv").read_text().splitlines()) == 1 + 10 * 4


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_as_temporal_convolutions_use_it_and_an_example_in_a_tuple():
    conv = nn.utils.weight_norm(nn.Conv1d(3, 2, 2))
    module = Network(lambda x, conv: conv(x.transpose(1, 2))[:, :, -1], conv=conv)
    agree(sr.load_model(module, (torch.ones(1, 5, 3),)), module, 6)
    with pytest.raises(sr.UnsupportedError, match="has 2 arguments"):
        sr.load_model(module, (torch.ones(1, 5, 3), torch.tensor([5])))


def test_a_trace_that_fails_at_free_lengths_prints_nothing(capfd):
    module = Network(lambda x, pool: pool(x.transpose(1, 2)), pool=nn.AdaptiveAvgPool1d(3))
    agree(sr.load_model(module, torch.ones(1, 6, 3)), module, 6)
    assert capfd.readouterr().out == ""


def test_data_as_pytorch_keeps_it():
    x, y = torch.randn(3, 4, 2, requires_grad=True), torch.tensor([2, 0, 1])
    pairs = torch.utils.data.TensorDataset(x, y)
    for source in (x, y), pairs, torch.utils.data.Subset(pairs, range(3)):
        data = sr.load_dataset(source)
        np.testing.assert_array_equal(data.sequences, x.detach())
        assert data.labels.tolist() == [2, 0, 1]
    with pytest.raises(sr.InputError, match=r"loader\.dataset"):
        sr.load_dataset(torch.utils.data.DataLoader(pairs))


def edited(edit):
    def forward(x):
        edit(y := x.clone())
        return y * torch.tensor([1, 1.5])

    return Network(forward)


def read_after_its_base_is_edited(x):
    y = x.clone()
    view = y.T
    y.clamp_(-1, 1)
    return view.T


def assigned(y):
    y[:, 0] = y[:, 0].clamp(-1, 1)


@pytest.mark.parametrize(
    "module",
    [
        edited(lambda y: y.data.clamp_(-1, 1)),
        edited(lambda y: y.detach().clamp_(-1, 1)),
        edited(lambda y: y.chunk(2, 1)[0].clamp_(-1, 1)),
        edited(lambda y: nn.functional.hardtanh(y[:, :1], inplace=True)),
        edited(assigned),
        Network(read_after_its_base_is_edited),
    ],
)
def test_torch_in_place_on_a_view(module):
    """No edit changes the example, so a comparison there cannot see that one is lost."""
    pytest.importorskip("onnxscript")
    model, x = sr.load_model(module, torch.tensor([[0.9, 0.5]])), torch.tensor([[1.7, -3.0]])
    np.testing.assert_allclose(model.evaluate(x.numpy()), module(x), rtol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_an_edit_that_no_exporter_follows_is_refused():
    class Scripted(nn.Module):
        def forward(self, x):
            y = x.clone()
            y.detach().clamp_(-1, 1)
            return y

    with pytest.raises(sr.UnsupportedError, match="edits a view in place"):
        sr.load_model(torch.jit.script(Scripted()), torch.zeros(1, 2))
    with pytest.raises(sr.UnsupportedError, match=r"assigns to a tensor's `\.data`"):
        sr.load_model(edited(lambda y: setattr(y, "data", y.clamp(-1, 1))), torch.zeros(1, 2))


def with_except(x):
    try:
        torch.linalg.cholesky(2 - x[:, :1])
    except RuntimeError:
        return -x
    return x * 1.5


def with_suppress(x):
    with suppress(IndexError):
        return x + 0 * torch.zeros(3)[x[0, 0].long()]
    return -x


@pytest.mark.parametrize("forward", [with_except, with_suppress])
@pytest.mark.parametrize("example", [1.8, 5.0])
def test_torch_except_branch(forward, example):
    with pytest.raises(sr.UnsupportedError, match="catches an error from"):
        sr.load_model(Network(forward), torch.tensor([[example, 0]]))


def test_a_block_that_catches_nothing_is_exported():
    def forward(x):
        with torch.no_grad():
            return x.relu_() + 1

    assert sr.load_model(Network(forward), torch.ones(1, 2)).evaluate([[-1.0, 1]]).tolist() == [
        [1, 2]
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scripted", [False, True])
def test_the_module_itself_is_what_runs_also_in_a_worker(scripted, monkeypatch):
    layers = nn.Sequential(nn.Linear(3, 50), nn.Tanh(), nn.Linear(50, 2))
    module = torch.jit.script(layers) if scripted else Network(lambda x, f: f(x), f=layers)
    x = torch.randn(1, 3)
    model = pickle.loads(pickle.dumps(sr.load_model(module, x)))
    monkeypatch.delattr("starreach.importers.onnx.runtime.Runtime.__call__")
    np.testing.assert_array_equal(model.replay(x.numpy()), module(x).detach())
    assert model.provenance()["files"][0]["runtime"] == "PyTorch"


class Step(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.fc = cell, nn.Linear(4, 2)

    def forward(self, x, *states):
        new = self.cell(x, states if len(states) == 2 else states[0])
        new = new[1] if isinstance(self.cell, nn.RNNBase) else new
        new = new if isinstance(new, tuple) else (new,)
        return self.fc(new[0].reshape(-1, 4)[-1:]), *new


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    ("cell", "shapes"),
    [
        (nn.LSTM(3, 4, 2, batch_first=True), [(1, 1, 3), (2, 1, 4), (2, 1, 4)]),
        (nn.GRU(3, 4, 2), [(1, 1, 3), (2, 1, 4)]),
        (nn.LSTMCell(3, 4), [(1, 3), (1, 4), (1, 4)]),
        (nn.GRUCell(3, 4), [(1, 3), (1, 4)]),
    ],
)
def test_the_usual_exports_of_a_step_show_their_states(cell, shapes, dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    step, path, clip = Step(cell), tmp_path / "step.onnx", torch.randn(3, 3)
    x, *states = map(torch.zeros, shapes)
    torch.onnx.export(step, (x, *states), path, dynamo=dynamo)
    for row, found in zip(clip, sr.Stream(sr.load_model(path), 1).evaluate(clip), strict=True):
        y, *states = step(row.reshape(x.shape), *states)
        np.testing.assert_allclose(found, y.detach()[0], atol=1e-6)


def test_a_module_with_no_bound_is_only_run():
    module = Network(lambda x: x.sort(dim=1).values[:, 1:] * torch.tensor([2.0, 1.0]))
    model, data = sr.load_model(module, torch.zeros(1, 3)), sr.Dataset([[3.0, 1.0, 2.0]], [0])
    with pytest.raises(sr.UnsupportedError, match=r"TopK.*test"):
        sr.verify(model, data, sr.Linf(0.1))
    report = sr.verify(model, data, [sr.Linf(0.1), sr.Linf(1)], method="test")
    assert [row.verdict for row in report.rows] == ["unknown", "falsified"]
    x = torch.tensor(report.counterexample(report.rows[1]))
    assert module(x).argmax() == 1
    assert model.provenance()["files"][0]["runtime"] == "PyTorch"


def test_a_module_that_quantises_is_refused():
    module = Network(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127))
    with pytest.raises(sr.UnsupportedError, match="QuantizeLinear"):
        sr.load_model(module, torch.zeros(1, 3))
