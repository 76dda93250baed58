import numpy as np
import pytest

from starreach.base.errors import InputError, UnsupportedError
from starreach.datasets import load_dataset, map_labels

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
        ("d.csv", LONG.replace("4,yes", "4,no"), "'s2' has different labels"),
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
        ("d.tsv", "a\tb\tlabel\n" + UCR, "label is not its first"),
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
