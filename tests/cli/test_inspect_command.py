from starreach.cli import main
from tests.importers.oracles import model, node, save, spellings


def test_a_supported_model(tmp_path, capsys):
    native, unrolled, loop = spellings("LSTM", steps=5, features=3, units=4)
    expected = [
        (native, "LSTM node 'h': hidden_size=4, weights [1, 16, 3] [1, 16, 4] [1, 32]"),
        (unrolled, "\n  and "),
        (loop, "\n    MatMul node 'xwk': weights [3, 16]"),
    ]
    for proto, line in expected:
        assert main(["inspect", str(save(proto, tmp_path / "m.onnx"))]) == 0
        out = capsys.readouterr().out
        assert line in out
        assert "input axes: time, batch, feature (--layout tbf)\n" in out
        assert "check: matches onnxruntime at input shape [5, 1, 3]" in out
        assert out.endswith("unsupported: nothing\n")


def test_every_unsupported_node_is_listed(tmp_path, capsys):
    proto = model([node("Det", "x", "a"), node("Relu", "a", "b"), node("LRN", "b")], [1, 3])
    assert main(["inspect", str(save(proto, tmp_path / "m.onnx"))]) == 2
    out, err = capsys.readouterr()
    problems = out.split("unsupported:\n")[1].splitlines()
    assert [line.split()[0] for line in problems] == ["Det", "LRN"]
    assert err.count("\n") == 1


def test_a_missing_file(tmp_path, capsys):
    assert main(["inspect", str(tmp_path / "absent.onnx")]) == 2
    assert "absent.onnx" in capsys.readouterr().err
