import numpy as np
import pandas as pd
import pytest

from starreach.base.errors import InputError, UnsupportedError
from starreach.datasets import load_dataset, map_labels
from starreach.datasets.options import NoSuchSplitError

LONG = "id,time,a,b,label\ns2,10,1.5,-2,yes\ns1,0,5,6e-1,no\ns2,9,0.25,4,yes\n"
TS = "# note\n@problemName p\n@dimensions 2\n@classLabel true no yes\n@data\n"
TS += "0.25,1.5:4,-2:yes\n5:6e-1:no\n"
UCR = "2\t0.25\t1.5\n1\t5\tNaN\n"
SEQUENCES = [[[0.25, 4], [1.5, -2]], [[5, 0.6]]]

ANY_FORMAT = {
    "clean": lambda s: s,
    "byte-order mark": lambda s: "\ufeff" + s,
    "crlf": lambda s: s.replace("\n", "\r\n"),
    "cr": lambda s: s.replace("\n", "\r"),
    "blank rows": lambda s: "\n" + s.replace("\n", "\n\n"),
    "title": lambda s: "Test set of 2024\n\n" + s,
    "upper case": str.upper,
    "no last newline": str.rstrip,
    "padded cells": lambda s: s.replace(",", " , "),
}
CSV_ONLY = {
    "decimal commas": lambda s: "sep=;\n" + s.replace(",", ";").replace(".", ","),
    "tabs": lambda s: s.replace(",", "\t"),
    "quoted": lambda s: '"' + s.replace(",", '","').replace("\n", '"\n"')[:-1],
    "empty cells": lambda s: "Sample,export,,,,,\n" + s.replace("\n", ",,\n,,,,,,\n"),
    "row numbers": lambda s: "".join(f"{i or ''},{r}\n" for i, r in enumerate(s.split())),
    "header again": lambda s: s.replace("s1,", "id,time,a,b,label\ns1,"),
    "units": lambda s: s.replace("id,time", "Sample ID,Time (s)"),
    "dates": lambda s: (
        s.replace(",10,", ",2024-01-10,")
        .replace(",9,", ",2024-01-09 23:00,")
        .replace(",0,", ",2024-01-01T00:00Z,")
    ),
    "remarks": lambda s: s.replace("\n", ",note\n"),
    "labels as typed": lambda s: s.replace("4,yes", "4,Yes."),
    "label once": lambda s: s.replace("4,yes", "4,"),
}


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_dataset(tmp_path / name, **options)

    return load


def check(data, sequences=SEQUENCES):
    assert [x.tolist() for x in data.sequences] == sequences
    assert map_labels(data, 2).labels.tolist() == [1, 0]


@pytest.mark.parametrize("variant", ANY_FORMAT | CSV_ONLY)
def test_long_csv(load, variant):
    check(load("d.csv", (ANY_FORMAT | CSV_ONLY)[variant](LONG)))


@pytest.mark.parametrize("variant", ANY_FORMAT)
def test_ts(load, variant):
    check(load("d.TS", ANY_FORMAT[variant](TS)))


@pytest.mark.parametrize(
    "content",
    [change(UCR) for change in ANY_FORMAT.values()]
    + [UCR.replace(".", ","), UCR.replace("\t", "   "), UCR.replace("NaN", "")]
    + ["label\t0\t1\n" + UCR, UCR.replace("\n1", "\n-1").replace("2\t", "1\t")],
)
def test_ucr(load, content):
    check(load("d.tsv", content), [[[0.25], [1.5]], [[5]]])


def test_ts_classes_are_in_the_order_of_the_header(load):
    data = load("d.ts", TS.replace("no yes", "yes maybe no"))
    assert map_labels(data, 3).labels.tolist() == [0, 2]


def test_ts_with_timestamps_and_targets(load):
    content = (
        "@timeStamps true\n@targetLabel true\n@data\n(2024-01-01 10:00:00,1),(5,2):(0,3),(1,4):7\n"
    )
    data = load("d.ts", content)
    assert (data.sequences[0].tolist(), data.targets) == ([[1, 3], [2, 4]], [7])


def test_chosen_features_and_targets(load):
    content = "id,f2,note,f1,target\n1,1,a,2,0.5\n1,3,b,4,1.5\n2,5,c,6,2\n"
    data = load("d.csv", content, features="F1,f2")
    assert data.sequences[0].tolist() == [[2, 1], [4, 3]]
    assert [t.tolist() for t in data.targets] == [[0.5, 1.5], [2]]


def test_y_beside_x_is_a_feature(load):
    assert load("d.csv", "id,x,y\n1,2,3\n").sequences[0].tolist() == [[2, 3]]
    assert load("d.csv", "id,a,y\n1,2,3\n").labels.tolist() == [3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", "", "empty"),
        ("d.csv", "1,2,3\n", "no row is a header"),
        ("d.csv", "id,a,label\n", "no rows"),
        ("d.csv", LONG.encode("utf-16"), "not UTF-8"),
        ("d.csv", LONG.replace("1.5", "NaN"), "line 2 has a missing value or NaN"),
        ("d.csv", LONG.replace("1.5", "1_5"), "line 2 has '1_5'"),
        ("d.csv", LONG.replace("1.5", "1,5"), "line 2 has 6 cells"),
        ("d.csv", LONG.replace("1.5", '"1,5"'), "one decimal mark"),
        ("d.csv", 'id,a\n1,"1,234"\n', "'1,234', which may be a decimal or thousands"),
        ("d.csv", "id;a\n1;1.234\n", "'1.234', which may be a decimal or thousands"),
        ("d.csv", LONG.replace("10", "9"), "lines 2 and 4"),
        ("d.csv", LONG.replace("10", "01/02/2024"), "line 2 has the time"),
        ("d.csv", LONG.replace("4,yes", "4,no") + "s2,3,1,1,\n", "'s2' has different labels"),
        ("d.csv", LONG.replace(",no", ",N/A"), "line 3 has no label"),
        ("d.csv", LONG.replace("yes", "1"), "line 3 has the only label that is not a number"),
        ("d.csv", LONG.replace("s1", ""), "line 3 has no id"),
        ("d.csv", LONG + "Total,,6.75,2.6,\n", "line 5"),
        ("d.csv", LONG.replace("a,b", "f2,f1"), "not in the order"),
        ("d.csv", LONG.replace("a,b", "a,label"), "two columns"),
        ("d.csv", LONG.replace("label", "who"), "'who' has no plain numbers"),
        ("d.ts", TS.replace("@data", ""), "no @data"),
        ("d.ts", TS.replace("1.5", "?"), "line 6 has a missing value"),
        ("d.ts", TS.replace(",-2", ""), "line 6 has features of 1 and of 2 steps"),
        ("d.ts", TS.replace("5:6e-1", "5"), "line 7 has 1 features, but the header says 2"),
        ("d.ts", TS.replace(":no", ":7"), "line 7 has the label '7'"),
        ("d.ts", "@equalLength true\n@seriesLength 2\n" + TS, "line 9 has 1 steps"),
        ("d.tsv", UCR.replace("0.25", "NaN"), "line 1 has a missing value"),
        ("d.tsv", UCR.replace("0.25", "oops"), "line 1 has 'oops'"),
        ("d.tsv", UCR.replace("\tNaN", ""), "line 2 has 2 cells"),
        ("d.tsv", "a\tb\tlabel\n" + UCR, "says which sample or step a row is"),
    ],
)
def test_the_cause_is_named(load, name, content, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        load(name, content)


def test_text_size_is_limited(load):
    with pytest.raises(UnsupportedError, match="limit"):
        load("d.csv", LONG, max_bytes=100)


def test_ts_agrees_with_the_reference_arrays(evidence):
    text = load_dataset(evidence / "reference/vowels_test_tenth.ts")
    arrays = load_dataset(evidence / "reference/vowels_sample.npz")
    assert map_labels(text, 9).labels.tolist() == arrays.labels.tolist()
    for a, b in zip(text.sequences, arrays.sequences, strict=True):
        np.testing.assert_array_equal(a.astype(np.float32), b)


def test_an_accent_matches_whether_composed_or_not(tmp_path):
    path = tmp_path / "d.ts"
    path.write_text("@classLabel true tea cafe\u0301\n@data\n1,2:caf\u00e9\n", "utf-8")
    assert load_dataset(path).labels.tolist() == [1]


def test_ids_that_differ_only_in_unicode_form_are_one_sample(load):
    check(load("d.csv", LONG.replace("s2", "\u00e9", 1).replace("s2", "e\u0301")))


@pytest.mark.parametrize("name", ["null", "NA", "nan"])
def test_a_class_may_have_the_name_of_a_missing_value(load, name):
    with pytest.warns(UserWarning, match=f"'{name}' is read as a class"):
        check(load("d.csv", LONG.replace(",no", f",{name}")))
    with pytest.raises(InputError, match="line 3 has no label"):
        load("d.csv", LONG.replace(",no", f",{name}").replace("yes", "1"))


def test_ts_as_aeon_writes_it(load):
    unlabelled = load("d.ts", "@targetlabel false\n@data\n0.25,1.5:4,-2:\n5:6e-1:\n")
    assert [x.tolist() for x in unlabelled.sequences] == SEQUENCES
    spaced = "@classLabel true lie sit sit down walk up stairs\n@data\n1:walk up stairs\n2:sit\n"
    data = load("d.ts", spaced + "3:sit down\n")
    assert data.class_names == ("lie", "sit", "sit down", "walk up stairs")
    assert data.labels.tolist() == [3, 1, 2]
    with pytest.raises(InputError, match="cannot be told apart"):
        load("d.ts", spaced)


SPLIT = "id,time,a,label,Split\n0,0,1,cat,train\n1,0,2,dog,Val\n2,0,3,eel,test\n2,1,4,eel,test\n"


def test_a_split_column_chooses_the_rows(load):
    test = load("d.csv", SPLIT)
    assert (test.names, test.feature_names) == (("2",), ("a",))
    assert (test.class_names, test.labels.tolist()) == (("cat", "dog", "eel"), [2])
    assert load("d.csv", SPLIT, split="validation").names == ("1",)
    assert len(load("d.csv", SPLIT, split="all")) == 3
    with pytest.raises(InputError, match="line 3 has the split 'holdout'"):
        load("d.csv", SPLIT.replace("Val", "holdout"))
    for content, splits in (SPLIT.replace("train", "val"), ("validation", "test")), (LONG, ()):
        with pytest.raises(NoSuchSplitError) as caught:
            load("d.csv", content, split="train")
        assert caught.value.splits == splits


def test_a_column_called_set_may_be_a_feature(load):
    assert load("d.csv", "id,set,label\na,3,0\n").feature_names == ("set",)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,label,t0,t1,t2\na,0,1,2,3\nb,1,4,5,6\n", {}),
        ("Export\nstep_1;step_2;step_3;Class\n1;2;3;0\n4;5;6;1\n", {}),
        ("id,t10,t2,t1,label\na,3,2,1,0\nb,6,5,4,1\n", {}),
        ("id,0,1,2,label\na,1,2,3,0\nb,4,5,6,1\n", {}),
        ("id,0.25,0.5,1.0,label\na,1,2,3,0\nb,4,5,6,1\n", {}),
        ("id,t-3,t-2,t-1,label\na,1,2,3,0\nb,4,5,6,1\n", {}),
        ("0,1.0,2,3\n1,4,5,6\n", {"label": "first"}),
        ("0,1,2,3\n1.0,2,3,0\n4,5,6,1\n", {"label": "last"}),
    ],
)
def test_a_wide_table_has_a_column_for_each_step(load, content, options):
    data = load("d.csv", content, **options)
    assert np.array(data.sequences).tolist() == [[[1], [2], [3]], [[4], [5], [6]]]
    assert data.labels.tolist() == [0, 1]


def test_a_wide_table_of_several_features_or_of_unclear_columns(load):
    data = load("d.csv", "id,ax_t0,ay_t0,ax_t1,ay_t1\na,1,2,3,4\n")
    assert (data.sequences[0].tolist(), data.feature_names) == ([[1, 2], [3, 4]], ("ax", "ay"))
    assert load("d.csv", "id,v1,v2\na,1,2\n").sequences[0].shape == (2,)
    assert load("d.csv", "id,f1,f2\na,1,2\n").sequences[0].shape == (1, 2)
    with pytest.raises(InputError, match="'age' is no step"):
        load("d.csv", "id,age,t0,t1\na,1,2,3\n")
    with pytest.raises(InputError, match="same steps"):
        load("d.csv", "id,ax_t0,ax_t1,ay_t0\na,1,2,3\n")


def test_a_table_with_times_and_no_id_is_one_sequence(load):
    data = load("d.csv", "time,a\n2,5\n1,4\n")
    assert [x.tolist() for x in data.sequences] == [[[4], [5]]]


def test_a_frame_and_its_file_with_named_columns(load):
    frame = pd.DataFrame(
        {"unit": [7, 7, 3], "cycle": [2, 1, 1], "s1": [0.1, 1 / 3, 1e-9], "rul": [0, 1, 5]}
    )
    named = {"id": "unit", "time": "cycle", "target": "rul"}
    data = load_dataset(frame, **named)
    assert (data.names, data.feature_names, data.labels) == (("7", "3"), ("s1",), None)
    assert [x.tolist() for x in data.sequences] == [[[1 / 3], [0.1]], [[1e-9]]]
    assert [y.tolist() for y in data.targets] == [[1, 0], [5]]
    assert load("d.csv", frame.to_csv(), **named).digest() == data.digest()
    assert load_dataset(frame.set_index(["unit", "cycle"]), **named).digest() == data.digest()
    dated = frame.assign(cycle=pd.to_datetime(frame.cycle, unit="D"), rul=["x", "x", "y"])
    assert load_dataset(dated, id="unit", time="cycle", label="rul").labels.tolist() == [0, 1]
    with pytest.raises(InputError, match="no one column is called 'engine'"):
        load_dataset(frame, id="engine")
    with pytest.raises(InputError, match="row 1 has a missing value"):
        load_dataset(frame.assign(s1=[1, np.nan, 2]), **named)


def test_labels_for_each_step_of_a_long_table(load):
    data = load("d.csv", LONG.replace("4,yes", "4,no"))
    assert (data.class_names, [y.tolist() for y in data.targets]) == (("no", "yes"), [[0, 1], [0]])
    for data in (
        load("d.csv", LONG, every_step=True),
        load_dataset(load("d.csv", LONG), every_step=True),
    ):
        assert (data.labels, [y.tolist() for y in data.targets]) == (None, [[1, 1], [0]])


@pytest.mark.parametrize(
    "content",
    [
        "1,1,0\n0,0,1\n",
        "Export of May\n1,1,0\n0,0,1\n",
        "1 1 0\n0 0 1\n",
        "on;on;off;\noff;off;on;\n",
        "label\n1\n1\n0\n0\n0\n1\n",
        "t0,t1,t2\n1,1,0\n0,0,1\n",
        "id,t0,t1,t2\np,on,on,off\nq,off,off,on\n",
        "id,time,label\np,2,0\np,0,1\np,1,1\nq,0,0\nq,1,0\nq,2,1\n",
    ],
)
def test_a_file_of_labels_for_each_step(tmp_path, content):
    (tmp_path / "y.csv").write_text(content)
    data = load_dataset(np.zeros((2, 3, 1)), tmp_path / "y.csv", every_step=True)
    assert np.array(data.targets).tolist() == [[1, 1, 0], [0, 0, 1]]
    assert data.class_names == (("off", "on") if "on" in content else None)


@pytest.mark.parametrize(
    "content",
    ["b\na\n", "Labels\n1\n0\n", ",label\n0,1\n1,0\n", "id,label\n8,1\n5,0\n", "0,1\n1,0\n"],
)
def test_a_file_with_a_label_for_each_array(tmp_path, content):
    (tmp_path / "y.csv").write_text(content)
    assert load_dataset(np.zeros((2, 3, 1)), tmp_path / "y.csv").labels.tolist() == [1, 0]


def test_a_comma_in_a_file_of_targets_is_a_decimal_mark(tmp_path):
    (tmp_path / "y.csv").write_text("0,5\n2\n")
    assert load_dataset(np.zeros((2, 3, 1)), tmp_path / "y.csv").targets == [0.5, 2]
