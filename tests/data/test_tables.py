from datetime import datetime, timedelta

import numpy as np
import pytest

import rnn_jax as rnn
from rnn_jax.data import read_table
from rnn_jax.data.series import Scaling, split_rows
from rnn_jax.data.tables.clock import continue_times, format_times

DAYS = [datetime(2021, 3, 1) + timedelta(k) for k in range(40)]
TEMP, LOAD = np.arange(40) % 7 - 2.5, 1200.25 + np.arange(40) ** 2


def table_text(separator=",", date="%Y-%m-%d", number="{}".format, header=("date", "temp", "load"), order=1):
    rows = [(day.strftime(date), number(t), number(v)) for day, t, v in zip(DAYS, TEMP, LOAD, strict=True)]
    return "".join(separator.join(row) + "\n" for row in [header, *rows[::order]])


CLEAN = table_text()
VARIANTS = {
    "clean": CLEAN,
    "tabs": table_text("\t"),
    "decimal commas": table_text(";", number=lambda v: str(v).replace(".", ",")),
    "thousands commas": table_text(number='"{:,}"'.format),
    "thousands points": table_text(";", number=lambda v: f"{v:,}".translate(str.maketrans(",.", ".,"))),
    "day first": table_text(date="%d/%m/%Y"),
    "month first": table_text(date="%m/%d/%y 12:00 AM"),
    "month names": table_text(date="%d %b %Y"),
    "compact dates": table_text(date="%Y%m%d"),
    "date in parts": table_text(date="%Y,%m,%d", header=("year", "month", "day", "temp", "load")),
    "date and time": table_text(";", date="%d.%m.%Y;00.00.00", header=("Date", "Time", "temp", "load")),
    "newest first": table_text(order=-1),
    "letter case and spaces": table_text(", ", header=("DATE", "Temp ", "Load")),
    "title and units": "Readings\n\n" + CLEAN.replace("load\n", "load\n,C,kW\n"),
    "empty rows and a caption": CLEAN.replace("\n2021-03-05", "\n,,\n\n2021-03-05") + ",,\nSource: meter 7, 2021,\n",
    "a total": CLEAN + "Total,12,99999\n",
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "a row counter": "".join(f"{k or 'No'},{line}\n" for k, line in enumerate(CLEAN.splitlines())),
}


def read(tmp_path, text, targets=("temp",), **options):
    path = tmp_path / "it's [a] *.csv"
    path.write_text(text, encoding="utf-8")
    return read_table(path, targets, **options)


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_files_as_people_save_them(tmp_path, text):
    table = read(tmp_path, text)
    assert list(table.columns) == ["temp", "load"] and table.times.tolist() == DAYS
    np.testing.assert_array_equal(list(table.columns.values()), [TEMP, LOAD])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("temp", "heat"), "no column 'temp'.*'date', 'heat', 'load'"),
        (CLEAN.replace("1204.25", "about 3"), "'about 3' in the column 'load', row 4"),
        (CLEAN.replace("1204.25", "1,204.25"), "row 4.*more fields"),
        (CLEAN.replace("2021-03-09", "soon"), "'soon'.*not a date"),
        (CLEAN.replace("-2.5", "-999"), "--missing -999"),
        (CLEAN.replace("load", "TEMP"), "two columns"),
        ("date,temp\n", "no rows"),
        ("date,temp\n" + "".join(f"01/{k:02}/2020,{k % 3}\n" for k in range(1, 13)), "--date-format"),
        ("temp;load\n1,234;5\n2,345;7\n", "--decimal"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, text, message):
    with pytest.raises(rnn.InputError, match=message):
        read(tmp_path, text)


def test_missing_values_are_filled_from_the_past_and_flagged(tmp_path):
    table = read(tmp_path, "temp,wind\n1,N\n3,S\nNA,\n-200,n\n***,S\n50,W\n", missing=["-200"], inputs=["WIND"])
    series = Scaling.fit(table, 1, rows=5).apply(table)
    assert series.inputs.T.tolist() == [
        [-1, 1, 1, 1, 1, 48],
        [0, 0, 1, 1, 1, 0],
        [1, 0, 0, 1, 0, 0],
        [0, 1, 0, 0, 1, 0],
    ]
    assert np.isnan(series.targets[:, 0]).tolist() == [False, False, True, True, True, False]


def test_names_never_become_sql(tmp_path):
    name = "a'); DROP TABLE cells; --"
    assert read(tmp_path, CLEAN.replace("temp", name), [name]).names[name.casefold()] == name


def test_gaps_and_repeats_are_reported(tmp_path, caplog):
    read(tmp_path, CLEAN.replace("2021-03-09", "2021-03-08"))
    assert "1 repeated times, first after 2021-03-08" in caplog.text and "1 gaps" in caplog.text


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["1960-10-01", "1960-11-01", "1960-12-01"], ["1961-01-01", "1961-02-01"]),
        (["2023-11-30", "2023-12-31", "2024-01-31"], ["2024-02-29", "2024-03-31"]),
        (["2024-01-01T21", "2024-01-01T22", "2024-01-01T23"], ["2024-01-02 00:00:00", "2024-01-02 01:00:00"]),
        (np.busday_offset("2024-01-01", np.arange(15)), ["2024-01-22", "2024-01-23"]),
    ],
)
def test_dates_continue(times, expected):
    times = np.array(times, "datetime64[us]")
    assert format_times(continue_times(times, 2), times) == expected


def test_a_short_file_is_told_the_rows_it_needs():
    with pytest.raises(rnn.InputError, match="needs 46"):
        split_rows(45, (0.7, 0.15, 0.15), 12, None)
    assert split_rows(46, (0.7, 0.15, 0.15), 12, None) == [22, 34, 46]
