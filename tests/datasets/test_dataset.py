import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from starreach.base.errors import InputError
from starreach.datasets import Dataset, map_labels


def labelled(labels, class_names=None):
    return Dataset(np.zeros((len(labels), 2, 1)), labels, class_names=class_names)


@pytest.mark.parametrize(
    ("sequences", "labels", "message"),
    [
        ([], None, "no samples"),
        ([[[0.0], [np.nan]]], None, r"sample 0 has NaN at \[1, 0\]"),
        ([[[0.0]], [[np.inf]]], None, "sample 1 has an infinite"),
        ([np.zeros((2, 3)), np.zeros((2, 4))], None, "same features"),
        ([[[1, 2], [3]]], None, "rows of different lengths"),
        ([np.zeros((0, 3))], None, "sample 0 is empty"),
        ([[["a"]]], None, "real numbers"),
        ([[[1j]]], None, "real numbers"),
        ([1.0], None, "one number"),
        ([[[0]]], [0, 1], "1 samples but 2 labels"),
        ([[[0]]], [2**31], "which is out of range"),
        ([[[0]]], [0.5], "not a whole number"),
        ([[[0]]], [np.nan], "NaN"),
        ([[[0]]], [None], "real numbers"),
        ([[[0]]], [" "], "no label"),
        ([[[0]]], [[1, 1]], "one for each sample"),
    ],
)
def test_bad_data_is_named(sequences, labels, message):
    with pytest.raises(InputError, match=message):
        Dataset(sequences, labels)


@pytest.mark.parametrize(
    "labels",
    [
        [1, 0],
        [[1], [0]],
        [1.0, 0.0],
        [True, False],
        [[0, 1], [1, 0]],
        ["y", "n"],
        [b"y", b"n"],
        [1, -1],
    ],
)
def test_forms_of_labels(labels):
    assert labelled(labels).labels.tolist() == [1, 0]


def test_subset_keeps_each_sample_with_what_belongs_to_it():
    x = np.arange(3.0).reshape(3, 1)
    data = Dataset(x, ["c", "b", "a"], targets=[5, 6, 7], sample_rate=8, pcm_steps=[1, 2, 4])
    for choice in ([0, 2], np.array([True, False, True]), slice(None, None, 2), range(0, 3, 2)):
        part = data.subset(choice)
        assert np.ravel(part.sequences).tolist() == [0, 2]
        assert [part.class_names[y] for y in part.labels] == ["c", "a"]
        assert (part.targets, part.pcm_steps.tolist()) == ([5, 7], [1, 4])
        assert (part.names, part.class_names) == (("0", "2"), ("a", "b", "c"))
    with pytest.raises(InputError, match="3 samples"):
        data.subset([3])


def test_digest_follows_the_content_alone():
    x = np.arange(6.0).reshape(1, 3, 2)
    data = Dataset(x, [0])
    assert data.digest() == Dataset(x.astype(np.float32), [0], names=["a"]).digest()
    assert data.digest() == pickle.loads(pickle.dumps(data)).digest()
    others = [Dataset(x + 1e-9, [0]), Dataset(x, [1]), Dataset(x.reshape(1, 2, 3), [0])]
    others += [Dataset(x, [0], sample_rate=8000), Dataset(x, [0], targets=[1])]
    assert len({d.digest() for d in [data, *others]}) == 6


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (labelled([0, 2]), {}, [0, 2]),
        (labelled([1, 3]), {}, [0, 2]),
        (labelled([1, 2]), {"classes": "1..3"}, [0, 1]),
        (labelled([0, 2]), {"classes": [2, 1, 0]}, [2, 0]),
        (labelled([10, 30]), {"classes": "10, 20, 30"}, [0, 2]),
        (labelled([0, 1]), {"model_classes": "123"}, [0, 1]),
        (labelled(["c", "a", "b"]), {}, [2, 0, 1]),
        (labelled(["a"], "cba"), {}, [2]),
        (labelled(["c", "a"]), {"classes": "a,b,c"}, [2, 0]),
        (labelled(["C", "a"]), {"model_classes": "cab"}, [0, 1]),
        (labelled([1, -1, 0]), {}, [2, 0, 1]),
        (labelled([-2, -10, 5]), {}, [1, 0, 2]),
        (labelled([0, -1]), {"model_classes": ["1", "0", "-1"]}, [1, 2]),
        (labelled([0, -1]), {"classes": "-1,0,1"}, [1, 0]),
        (labelled([0, -1]), {"classes": "-1..1"}, [1, 0]),
        (labelled(["1", "3"]), {}, [0, 2]),
        (labelled(["0", "2"]), {}, [0, 2]),
        (labelled(["1", "2"], "123"), {"model_classes": "012"}, [0, 1]),
        (labelled(["1", "2"], "123"), {"model_classes": "321"}, [2, 1]),
    ],
)
def test_mapping(data, options, expected):
    mapping = map_labels(data, 3, **options)
    assert (mapping.labels.tolist(), mapping.doubt == "start") == (expected, False)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (labelled([0, 3]), {}, "sample 1 has the label 3, which is out of range"),
        (labelled([-2, 0]), {}, "2 classes.*model has 3.*`classes=`"),
        (labelled([-1, 0, 1, 2]), {}, "4 classes.*model has 3.*`classes=`"),
        (labelled([0, 1, 99]), {}, "label 99"),
        (labelled([3]), {}, "label 3.*`classes=`"),
        (labelled(["a", "c"]), {}, "2 classes.*model has 3.*`classes=`"),
        (labelled(["a", "b", "x"]), {"model_classes": "abc"}, "label x"),
        (labelled([0]), {"classes": "a,b"}, "2 classes are listed"),
        (labelled([0]), {"classes": "0,0,1"}, "twice"),
        (Dataset([[1.0]]), {}, "no labels"),
        (Dataset([[1.0]], targets=[0.5]), {}, "regression"),
    ],
)
def test_mapping_is_refused(data, options, message):
    with pytest.raises(InputError, match=message):
        map_labels(data, 3, **options)


@given(st.sets(st.integers(0, 4), min_size=1), st.sampled_from(["01234", "12345", "abcde"]))
def test_absent_classes_shift_nothing_silently(outputs, names):
    outputs = sorted(outputs)
    labels = [int(names[i]) if names.isdigit() else names[i] for i in outputs]
    assert map_labels(labelled(labels), 5, classes=list(names)).labels.tolist() == outputs
    try:
        mapping = map_labels(labelled(labels), 5)
    except InputError as error:
        assert "`classes=`" in str(error)  # noqa: PT017
    else:
        assert mapping.labels.tolist() == outputs or mapping.doubt == "start"
