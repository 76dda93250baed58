"""Tables that once gave a gate another claim than the one that their user meant."""

import onnx
import pytest

from starreach.cli import main

MODELS = {
    "steps": "(float[1, T, 2] x) => (float[1, T, 2] y) {y = Identity(x)}",
    "one step": "(float[1, 1, 2] x) => (float[1, 2] y) {y = Flatten(x)}",
    "middle": "(float[1, 4] x) => (float[1, 2] y) <int64[2] k = {1, 2}> {y = Gather<axis=1>(x, k)}",
}
STEPS = "id,time,a,b,label\np,0,1,0,{}\np,1,0,1,{}\nq,0,0,1,{}\nq,1,0,1,{}\n"
SPLIT = "unit,cycle,a,b,kind,split\n0,0,3,1,0,train\n1,0,1.2,1,0,test\n"
COLUMNS = "--id unit --time cycle --label kind --perturb linf:0.5 --require-pr 100"
EVERY_STEP = "--every-step --perturb bias:0.1 --require-accuracy 100"


@pytest.mark.parametrize(
    ("model", "table", "flags", "status"),
    [
        ("one step", SPLIT, COLUMNS, 3),
        ("one step", SPLIT, f"{COLUMNS} --split train", 0),
        ("steps", STEPS.format(0, 1, 1, 1), EVERY_STEP, 0),
        ("steps", STEPS.format("no", "yes", "yes", "yes"), EVERY_STEP, 0),
        ("steps", STEPS.format(0, 0, 1, 1), EVERY_STEP, 3),
        ("steps", STEPS.format(0, 1, 1, 1), f"{EVERY_STEP} --labels y.csv", 3),
        ("middle", "id,label,t0,t1,t2,t3\na,0,0,1,0,0\n", "--perturb shift:1 --require-pr 100", 3),
    ],
)
def test_the_gate_judges_what_the_table_says(tmp_path, monkeypatch, model, table, flags, status):
    monkeypatch.chdir(tmp_path)
    source = f'<ir_version: 8, opset_import: ["" : 17]> net {MODELS[model]}'
    onnx.save(onnx.parser.parse_model(source), "m.onnx")
    (tmp_path / "d.csv").write_text(table)
    (tmp_path / "y.csv").write_text("0,1\n0,1\n")
    assert main(["verify", "m.onnx", "d.csv", *flags.split(), "--out", "run"]) == status
