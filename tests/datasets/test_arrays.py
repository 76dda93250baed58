import numpy as np
import pytest
from scipy.io import savemat

from starreach.base.errors import InputError, UnsupportedError
from starreach.datasets import load_dataset, map_labels

X = np.arange(24, dtype=np.float32).reshape(3, 4, 2)
LENGTHS = [4, 1, 3]
RAGGED = [x[:n] for x, n in zip(X, LENGTHS, strict=True)]
Y = [2, 0, 1]


def cells(items):
    array = np.empty((len(items), 1), object)
    for i, item in enumerate(items):
        array[i, 0] = item
    return array


def check(data, sequences=RAGGED):
    assert [x.tolist() for x in data.sequences] == [x.tolist() for x in sequences]
    assert map_labels(data, 3).labels.tolist() == Y


def test_arrays_in_memory():
    check(load_dataset(X, Y), X)
    check(load_dataset((X, np.array(Y))), X)
    check(load_dataset((RAGGED, Y)))
    check(load_dataset(cells(RAGGED).ravel(), ["c", "a", "b"]))
    check(load_dataset({"x": X, "y": Y, "lengths": LENGTHS}))
    assert len(load_dataset((X[0], X[1][:2]))) == 2
    with pytest.raises(InputError, match="must be a path"):
        load_dataset(None)


@pytest.mark.parametrize(
    "names",
    [("x", "y", "lengths"), ("X", "Labels", "seq_len"), ("X_test", "y_test", "test_lengths")],
)
def test_npz_with_any_padding(tmp_path, names):
    x = X.copy()
    x[1, 1:] = np.nan
    np.savez(tmp_path / "d.npz", **dict(zip(names, (x, Y, LENGTHS), strict=True)), notes=[{}])
    check(load_dataset(tmp_path / "d.npz"))


def test_npz_splits(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X, y_train=Y, x_test=X[:1], y_test=[0])
    check(load_dataset(tmp_path / "d.npz", split="train"), X)
    assert len(load_dataset(tmp_path / "d.npz")) == 1
    with pytest.raises(InputError, match="no validation split"):
        load_dataset(tmp_path / "d.npz", split="validation")


def test_npy_with_labels_in_another_file(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    (tmp_path / "y.csv").write_text("Label\r\n3\r\n1\r\n\r\n2\r\n", encoding="utf-8-sig")
    for labels in ("y.npy", "y.csv"):
        check(load_dataset(tmp_path / "x.npy", tmp_path / labels), X)


def test_regression_targets():
    assert load_dataset(X, [0.5, 1, 2]).targets == [0.5, 1, 2]
    assert load_dataset(X, targets=[-5, 1, 2]).targets == [-5, 1, 2]
    data = load_dataset({"x": X, "y": X[..., :1], "lengths": LENGTHS}, regression=True)
    assert data.labels is None
    assert [t.shape for t in data.targets] == [(4, 1), (1, 1), (3, 1)]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "lengths": [4, 5, 1]}, r"lengths\[1\] is 5"),
        ({"x": X, "lengths": [4, 0, 1]}, r"lengths\[1\] is 0"),
        ({"x": X, "lengths": [1.5, 1, 1]}, r"lengths\[0\] is 1.5"),
        ({"x": X, "lengths": [1]}, "3 samples but 1 lengths"),
        ({"a": X, "b": Y}, "no array is called x .found: a, b"),
        ({"x": cells(RAGGED)}, "pickled"),
        ({"x": np.zeros((10**9, 0))}, "more than the limit"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=r"d\.npz: .*" + message):
        load_dataset(tmp_path / "d.npz")


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("variables", "sequences"),
    [
        ({"XTest": cells([x.T for x in RAGGED]), "YTest": np.c_[[3.0, 1, 2]]}, RAGGED),
        ({"XTest": cells([x.T for x in X]).T, "TTest": cells(["c", "a", "bb"])}, X),
        ({"data": cells(RAGGED), "labels": ["c", "a", "bb"]}, RAGGED),
        ({"X": X.T, "Y": [3, 1, 2]}, X),
        ({"x": X, "y": Y}, X),
    ],
)
def test_mat(tmp_path, variables, sequences, compressed):
    savemat(tmp_path / "d.mat", variables, do_compression=compressed)
    check(load_dataset(tmp_path / "d.mat"), sequences)


def test_mat_labels_count_from_1_even_if_classes_are_absent(tmp_path):
    savemat(tmp_path / "d.mat", {"X": cells([x.T for x in X]), "Y": [2, 2, 4]})
    assert map_labels(load_dataset(tmp_path / "d.mat"), 9).labels.tolist() == [1, 1, 3]
    assert load_dataset(tmp_path / "d.mat", regression=True).targets == [2, 2, 4]


def test_mat_that_cannot_be_read(tmp_path):
    (tmp_path / "d.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(400))
    with pytest.raises(UnsupportedError, match="-v7"):
        load_dataset(tmp_path / "d.mat")
    savemat(tmp_path / "d.mat", {"X": np.zeros((3, 5, 3)), "Y": Y})
    with pytest.raises(InputError, match="which axis"):
        load_dataset(tmp_path / "d.mat")


WRITERS = {
    "d.npz": lambda path, x: np.savez_compressed(path, x=x, y=Y),
    "d.npy": np.save,
    "d.mat": lambda path, x: savemat(path, {"X": cells(x), "Y": Y}, do_compression=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_decompressed_size_is_limited(tmp_path, name):
    WRITERS[name](tmp_path / name, np.zeros((3, 500, 100)))
    assert len(load_dataset(tmp_path / name, max_bytes=2**21)) == 3
    with pytest.raises(UnsupportedError, match="limit of 1 MiB"):
        load_dataset(tmp_path / name, max_bytes=2**20)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_cut_short_gets_one_line(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path, X)
    content = path.read_bytes()
    for end in range(0, len(content) - 1, 13):
        path.write_bytes(content[:end])
        with pytest.raises(InputError, match=rf"^[^\n]*{name}: [^\n]+\Z"):
            map_labels(load_dataset(path), 3)


def test_missing_and_unknown_files(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        load_dataset(tmp_path / "d.npz")
    (tmp_path / "d.pkl").write_text("x")
    with pytest.raises(InputError, match="unknown kind"):
        load_dataset(tmp_path / "d.pkl")


def test_a_list_of_pairs_is_samples_with_their_labels():
    check(load_dataset(list(zip(RAGGED, Y, strict=True))))
    # Steps written as tuples are no such pairs.
    assert load_dataset([((1, 2), (3, 4))]).sequences[0].tolist() == [[1, 2], [3, 4]]


def test_columns_of_an_array_are_refused_by_name():
    with pytest.raises(InputError, match="`features=`"):
        load_dataset(X, Y, features="b,a")
