"""Which array of a file is which part, and what becomes of the others."""

import numpy as np
import onnx
import pytest
from scipy.io import savemat
from scipy.sparse import csc_array

import starreach as sr
from starreach import InputError, load_dataset
from starreach.cli import main

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(24, dtype=np.float32).reshape(3, 4, 2)
Y, LENGTHS = [2, 0, 1], [4, 1, 3]
CLEAN = load_dataset({"x": X, "y": Y, "lengths": LENGTHS}).digest()
CELLS = np.fromiter((x.T for x in X), object)


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "d.npz", **arrays)
        return tmp_path / "d.npz"

    return save


@pytest.mark.parametrize(
    "names",
    [
        "x_test y_test lengths",
        "x y seq_length",
        "X-test labels Sequence_Lengths",
        "x y_test test_lens",
        "testing_x testing_y n_frames",
    ],
)
def test_lengths_are_found_under_any_usual_name(npz, names):
    arrays = dict(zip(names.split(), (X, Y, LENGTHS), strict=True))
    assert load_dataset(npz(**arrays)).digest() == load_dataset(arrays).digest() == CLEAN


def test_lengths_without_a_split_go_to_the_only_one_that_they_fit(npz):
    path = npz(x_test=X, y_test=Y, x_val=X[:2], y_val=Y[:2], lengths=LENGTHS)
    assert load_dataset(path, split="test").digest() == CLEAN
    with pytest.warns(UserWarning, match="not used: lengths"):
        assert load_dataset(path, split="validation").sequences[1].shape == (4, 2)
    with pytest.warns(UserWarning, match="x_test as sequences.* not used: x_val, y_val"):
        load_dataset(path)
    with pytest.raises(InputError, match="lengths may belong to x_test or to x_train"):
        load_dataset(npz(x_test=X, y_test=Y, x_train=X, y_train=Y, lengths=LENGTHS))


@pytest.mark.parametrize("other", [LENGTHS, ["a", "b", "c"], 7, np.zeros((2, 2)), [{}, {}, {}]])
def test_an_unused_array_is_named_and_changes_nothing(npz, other):
    with pytest.warns(UserWarning, match="not used: durations"):
        data = load_dataset(npz(x=X, y=Y, durations=other))
    assert data.digest() == load_dataset(X, Y).digest()


@pytest.mark.parametrize("truth", [[1, 0, 1], [[1.0], [0], [1]], ["b", "a", "b"]])
def test_an_array_that_may_be_the_labels_is_not_dropped(npz, truth):
    path = npz(x_test=X, truth_test=truth)
    with pytest.raises(InputError, match='give `label="truth"`'):
        load_dataset(path)
    assert load_dataset(path, label="truth").labels.tolist() == [1, 0, 1]
    assert load_dataset(path, extras=["truth"]).labels is None
    with pytest.warns(UserWarning, match="not used: truth_test"):
        assert load_dataset(path, label="none").labels is None
    with pytest.warns(UserWarning, match="not used: truth_test"):
        assert load_dataset(path, Y).labels.tolist() == Y
    with pytest.raises(InputError, match="no array is called wrong"):
        load_dataset(path, label="wrong")


def test_a_named_array_holds_the_targets():
    data = load_dataset({"x": X, "life": [30, 20, 30]}, target="life")
    assert (data.labels, np.ravel(data.targets).tolist()) == (None, [30, 20, 30])


@pytest.mark.parametrize("fill", [0, -1])
def test_padding_is_not_taken_for_data_beside_its_lengths(npz, fill):
    padded = np.where(np.arange(4)[:, None] < np.reshape(LENGTHS, (3, 1, 1)), X, fill)
    path = npz(x=padded, y=Y, durations=LENGTHS)
    with pytest.raises(InputError, match="padded past the lengths in durations"):
        load_dataset(path)
    assert load_dataset(path, extras=["durations"]).sequences[1].shape == (4, 2)


def test_one_length_for_all_is_no_list_of_lengths(npz):
    assert load_dataset(npz(x=X, y=Y, seq_length=4)).digest() == load_dataset(X, Y).digest()


def test_extras_follow_their_samples(npz):
    mask = X[..., 0] > 9
    path = npz(x_test=X, y_test=Y, lengths=LENGTHS, mask_test=mask, x_train=X[:1], mask_train=mask)
    data = load_dataset(path, split="test", extras=["mask"])
    assert data.digest() == CLEAN != data.digest(["mask"])
    relabelled = load_dataset(data.subset([2, 1]), [0, 1])
    assert [m.tolist() for m in relabelled.extras["mask"]] == [[True] * 3, [False]]
    with pytest.raises(InputError, match="3 samples but 2 entries in mask"):
        sr.Dataset(X, extras={"mask": mask[:2]})


def test_a_model_that_takes_the_lengths_gets_the_padding_too(npz):
    data = load_dataset(npz(x=X, y=Y, lengths=LENGTHS), extras=["lengths"])
    assert (data.sequences[1].shape, data.extras["lengths"]) == ((4, 2), LENGTHS)


MASKED = """<ir_version: 8, opset_import: ["": 17]>
masked (float[1, 4, 2] x, float[1, 4, 1] mask) => (float[1, 2] y) {
    kept = Mul(x, mask)
    y = ReduceMean<axes = [1], keepdims = 0>(kept)
}"""


def test_each_sample_is_verified_with_its_own_second_input(npz, tmp_path, capsys):
    onnx.save(onnx.parser.parse_model(MASKED), model := tmp_path / "m.onnx")
    x = np.tile([[1.0, 0], [0.1, 0], [0, 1], [0, 0]], (3, 1, 1))
    mask = np.eye(4)[:3, :, None]
    data, out = npz(x=x, y=[0, 0, 0], mask=mask), tmp_path / "out"
    rows = sr.verify(model, data, sr.Linf(0.2), out=out).to_frame()
    assert rows.verdict.tolist() == ["verified", "falsified", "misclassified"]
    npz(x=x, y=[0, 0, 0], mask=mask[::-1])
    command = ["verify", model, data, "--perturb", "linf", "--eps", 0.2]
    assert main([*map(str, command), "--out", str(out)]) == 2
    assert "data" in capsys.readouterr().err.replace(str(out), "")


def test_names_as_utf_8_bytes_and_with_any_accents(npz):
    names = ["thé", "café", "thé"]
    clean = load_dataset(X, names).digest()
    raw = np.array([name.encode() for name in names])
    assert load_dataset(npz(x=X, y=raw)).digest() == clean
    assert load_dataset(npz(x=X, y=[1, 0, 1], classes=raw[1:])).digest() == clean
    assert load_dataset(X, np.array([*raw[:2], "the\u0301"], object)).digest() == clean
    assert load_dataset(X, np.array(names, "T")).digest() == clean
    assert load_dataset(X, [b"th\xe9", b"a", b"a"]).class_names == ("a", "th\\xe9")


@pytest.mark.parametrize("empty", [np.zeros((0, 0)), np.zeros((3, 0)), np.empty(0, object), ""])
def test_a_mat_file_with_empty_labels_has_none(tmp_path, empty):
    savemat(tmp_path / "d.mat", {"X": CELLS, "Y": empty})
    with pytest.warns(UserWarning, match="not used: Y"):
        assert load_dataset(tmp_path / "d.mat").labels is None


def test_other_shapes_of_labels_in_a_mat_file(tmp_path):
    path = tmp_path / "d.mat"
    savemat(path, {"X": CELLS, "Y": np.array(["a", "", "b"], object)})
    with pytest.raises(InputError, match="sample 1 has no label"):
        load_dataset(path)
    savemat(path, {"XTest": CELLS, "YTest": csc_array(np.eye(3)[Y]), "seq_length": LENGTHS})
    assert load_dataset(path).digest() == CLEAN
    with pytest.raises(InputError, match="labels is empty"):
        load_dataset(X, [])


def test_an_open_npz_file_and_masked_values(npz):
    with np.load(npz(x=X, y=Y, notes=[{}])) as arrays, pytest.warns(UserWarning, match="notes"):
        assert len(load_dataset(arrays)) == 3
    with pytest.raises(InputError, match="sample 1 has masked values"):
        load_dataset(np.ma.masked_equal(X, 9))


def test_an_array_called_split_chooses_the_samples():
    named = {"x": np.zeros((3, 2, 1)), "y": [0, 1, 2], "split": ["train", "test", "train"]}
    assert load_dataset(named).labels.tolist() == [1]
    assert load_dataset(named, split="train").labels.tolist() == [0, 2]


def test_names_for_each_step_lose_their_padding():
    named = {"x": np.zeros((2, 2, 1)), "y": np.array([["b", "a"], ["b", ""]]), "lengths": [2, 1]}
    data = load_dataset(named, every_step=True)
    assert (data.class_names, [y.tolist() for y in data.targets]) == (("a", "b"), [[1, 0], [1]])
