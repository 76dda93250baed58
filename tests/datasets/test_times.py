"""The order of steps, from times as people write them."""

import pytest

from starreach import InputError, load_dataset

#: Three times each, in rising order.
RISING = [
    "9:59:59|10:00:00|10:00:00.5",
    "9:05|9:30|10:00",
    "12:30:00 AM|11:00:00 am|1:00:00 PM",
    "00:09.5|00:10.0|01:00.0",
    "2024/1/2|2024/01/10|2024/02/01",
    "2024/01/02 9:00|2024/01/02 10:00|2024/01/03 00:00:00",
    "2024.12.31|2025.01.01|2025.01.02",
    "1700000000000000001|1700000000000000002|1700000000000000010",
    "2024-01-02 10:00:00.000000001|2024-01-02T10:00:00.000000002Z|2024-01-02 10:00:00.00000001",
    "2024-01-02 12:00+03:00|2024-01-02 10:00 UTC|2024-01-02T06:00:00-0500",
    "20240102T090000|20240102T100000|20240103T000000",
    "0 days 23:00:00|1 days 00:00:00|10 days",
    "31.01.2024|01.02.2024|02.02.2024",
    "1/31/2024 23:00|2/1/2024 0:00|2/1/2024 1:00",
    "01/02/2024 9:00|01/02/2024 9:01|01/02/2024 10:00",
    "31 Jan 2024|01-Feb-2024|March 1, 2024",
    "5 ms|10 ms|100ms",
    "5 ms|1 s|1 min",
    "11/02/24|12/02/24|13/02/24",
    "01/02/2024|12/02/2024|13/02/2024",
    "t_2|t_10|t_11",
]


def table(folder, times, header="time"):
    rows = "".join(f'a,"{time}",{value}\n' for value, time in times)
    (folder / "d.csv").write_text(f"id,{header},v\n{rows}")
    return load_dataset(folder / "d.csv").sequences[0].ravel().tolist()


def ts(folder, *features):
    line = ":".join(",".join(f"({time},{value})" for value, time in f) for f in features)
    (folder / "d.ts").write_text(f"@timeStamps true\n@data\n{line}\n")
    return load_dataset(folder / "d.ts").sequences[0].T.tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("times", RISING)
def test_steps_are_sorted(tmp_path, times):
    first, second, third = enumerate(times.split("|"))
    assert table(tmp_path, [third, first, second]) == [0, 1, 2]
    if "," not in times:
        assert ts(tmp_path, [third, first, second], [second, third, first]) == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ("01/02/2024|02/01/2024", "line 2 .* two ways"),
        ("13/01/2024|01/13/2024", "lines 2 and 3"),
        ("23:59:59|00:00:00", "clock may have started again"),
        ("59:59.9|00:00.0", "clock may have started again"),
        ("59:58|00:03", "clock may have started again"),
        ("10:00:00|2024-01-01 10:00:00", "line 3 has the time"),
        ("10:00:00|", "line 3 has the time"),
        ("1 s|soon", "line . has the time"),
        ("24-01-31|24-02-01", "two ways"),
        ("10:00|10:00:00", "lines 2 and 3"),
    ],
)
def test_an_order_in_doubt_is_refused(tmp_path, times, message):
    with pytest.raises(InputError, match=message):
        table(tmp_path, enumerate(times.split("|")))


def test_a_column_called_date_orders_the_steps(tmp_path):
    assert table(tmp_path, [(1, "2024-01-02"), (0, "2024-01-01")], "Date") == [0, 1]


def test_a_ts_file_may_repeat_a_time_only_if_it_is_in_order(tmp_path):
    assert ts(tmp_path, [(0, 1), (1, 1), (2, 5)]) == [[0, 1, 2]]
    with pytest.raises(InputError, match="line 3 gives one sample two steps at the time 1"):
        ts(tmp_path, [(0, 1), (2, 5), (1, 1)])
