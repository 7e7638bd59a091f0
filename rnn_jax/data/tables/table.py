"""A table's columns as arrays on a regular calendar."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict, Unpack

import numpy as np

from rnn_jax.data.files import normalise
from rnn_jax.data.tables.calendar import DAY, HOUR, SECOND, Calendar
from rnn_jax.data.tables.cells import END, UNNAMED, Column, Source, distinct, name_key, read_cells
from rnn_jax.data.tables.numbers import Numbers, refuse_sentinel
from rnn_jax.data.tables.placing import place_rows
from rnn_jax.data.tables.times import find_times
from rnn_jax.errors import InputError

_UNITS: tuple[Literal["D", "s", "us"], ...] = ("D", "s", "us")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """What was decided about a table, and holds for later ones. None leaves a matter open."""

    kinds: dict[str, str]  # by column: "text", "number", or a number's decimal mark, "point" or "comma"
    separator: str | None = None  # "" for a workbook, a data frame or a single column
    encoding: str | None = None  # unless it is one of Unicode's
    time: list[str] | None = None  # the columns that hold it
    date_format: str | None = None
    calendar: Calendar | None = None
    offset: int | None = 0  # from UTC, for times that come without one; None if the table's had none


@dataclass(frozen=True)
class Table:
    """Columns by `name_key`, targets first: floats with NaN for a missing value, or text with "" for one."""

    columns: dict[str, np.ndarray]
    names: dict[str, str]  # as the file spells them
    times: np.ndarray | None  # local datetime64[us], or plain numbers
    time_name: str
    offsets: np.ndarray | None  # of the times from UTC, in microseconds, if the file gives them
    present: np.ndarray  # whether the file has the row
    reading: Reading
    id_name: str | None = None

    def __len__(self) -> int:
        return len(self.present)

    def resized(self, rows: int) -> Table:
        """Its first rows; or all, and then blank ones on the same calendar."""
        if rows <= len(self):
            times, offsets = (None if v is None else v[:rows] for v in (self.times, self.offsets))
            columns = {key: v[:rows] for key, v in self.columns.items()}
            return dataclasses.replace(self, columns=columns, times=times, offsets=offsets, present=self.present[:rows])
        more, times = (0, rows - len(self)), self.times
        if times is not None and (calendar := self.reading.calendar):
            last = (times[-1:] if calendar.dated else np.round(times[-1:] * SECOND)).astype(np.int64)
            ticks = calendar.time(calendar.number(last, last[0]) + np.arange(1, more[1] + 1), last[0])
            times = np.concatenate([times, ticks.astype("datetime64[us]") if calendar.dated else ticks / SECOND])
        blanks = {
            key: np.full(more[1], "" if v.dtype == object else np.nan, v.dtype) for key, v in self.columns.items()
        }
        columns = {key: np.concatenate([v, blanks[key]]) for key, v in self.columns.items()}
        offsets = None if self.offsets is None else np.pad(self.offsets, more, "edge")
        return dataclasses.replace(
            self, columns=columns, times=times, offsets=offsets, present=np.pad(self.present, more)
        )

    def next_times(self, count: int) -> list[str]:
        if (times := self.resized(len(self) + count).times) is None or (calendar := self.reading.calendar) is None:
            return [str(len(self) + k + 1) for k in range(count)]
        texts = spell(times, slice(len(self), None))
        if self.offsets is None or calendar.opening or calendar.step >= DAY:
            return texts
        hours, minutes = divmod(abs(self.offsets[-1]) * 60 // HOUR, 60)
        return [f"{text}{'-' if self.offsets[-1] < 0 else '+'}{hours:02}:{minutes:02}" for text in texts]


def spell(times: np.ndarray, chosen: slice | list[int] | np.ndarray) -> list[str]:
    """The `chosen` ones in ISO form, as finely as all of them need."""
    if times.dtype.kind != "M":
        return [f"{v:.12g}" for v in times[chosen]]
    unit = next(u for u in _UNITS if (times == times.astype(f"datetime64[{u}]")).all())
    return [text.replace("T", " ") for text in np.datetime_as_string(times[chosen], unit)]


class Options(TypedDict, total=False):
    """The keywords of `read_tables` that apply to one series."""

    known: Sequence[str]
    time: str | None
    consecutive: bool
    missing: Sequence[str]
    keep_extremes: bool
    decimal: str | None
    date_format: str | None
    encoding: str | None
    like: Reading | None


def read_table(
    path: Source, targets: Sequence[str], inputs: Sequence[str] | None = None, **options: Unpack[Options]
) -> Table:
    """Read a CSV file, a workbook or a data frame that holds one series.

    Args:
        path: the file, or a pandas data frame.
        targets: the names of the columns to forecast.
        inputs: the other columns to read. By default the numeric ones, but for the time and a row counter.
        **options: those of `read_tables`, for one series.

            - `known`: inputs that are known in advance, which are read in any case.
            - `time`: the column of times, or `"none"` to keep the file's order. By default it is found.
            - `consecutive`: whether to take the rows, in time order, as equal steps, whatever their gaps.
            - `missing`: values that mean missing, such as `"-200"`. Empty cells, NA and the like always do.
            - `keep_extremes`: whether to accept a value that looks like a mark for missing, such as -999, as real.
            - `decimal`: `"point"` or `"comma"`, where the file is ambiguous.
            - `date_format`: such as `"%d/%m/%Y"`, where the file is ambiguous.
            - `encoding`: a text file's. It is detected unless given.
            - `like`: an earlier table's `reading`, whose columns and decisions then hold.

    Returns:
        A table with one row for each step of the calendar. Its `columns` are arrays [rows] by their names in lower
            case, targets first, with NaN or `""` for a missing value. `times` [rows] are None if the file has none,
            and `present` [rows] says which rows the file has.
    """
    return read_tables(path, targets, inputs, **options)[""]


def read_tables(
    path: Source,
    targets: Sequence[str],
    inputs: Sequence[str] | None = None,
    *,
    id: str | None = None,
    known: Sequence[str] = (),
    time: str | None = None,
    consecutive: bool = False,
    missing: Sequence[str] = (),
    keep_extremes: bool = False,
    decimal: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    like: Reading | None = None,
) -> dict[str, Table]:
    """Each series by its value in the column `id`, or the only one by "", with one row for each step of the calendar.

    `inputs` are by default the numeric columns but the time and a row counter; the `known` ones are read in any case.
    `like` is an earlier table's `reading`, whose columns and decisions then hold. `encoding` is a text file's, and
    `SeriesSettings` explains the others.
    """
    inputs, time, like = list(like.kinds) if like else inputs, time and name_key(time), like or Reading({})
    named = [time] if time and time != "none" and time not in (like.time or ()) else []
    named += [*known, *filter(None, [id])]
    cells, separator, encoding = read_cells(path, [*targets, *(inputs or ()), *named], encoding, like.encoding)
    keys = list(dict.fromkeys(map(name_key, targets)))
    if time in keys:
        raise InputError(f"the column {time!r} cannot be both the time and a target")
    id_name, groups = _groups(cells, id, {*keys, *map(name_key, [*known, *(inputs or ())]), time})
    numbers = {key: Numbers(column, missing) for key, column in cells.items()}
    free = {key: column for key, column in cells.items() if key not in keys}
    name = next((key for key in (time, *(like.time or ())) if key in free), None)
    timeless = time == "none" or (name is None and like.time == [])
    times = None if timeless else find_times(free, numbers, name, date_format, like.date_format)

    in_file = {decimal} if decimal else {m for v in numbers.values() for m, n in v.votes.items() if n and v.numeric}
    others = set(free) - {UNNAMED, *(times.columns if times else ())} if inputs is None else set(map(name_key, inputs))
    columns, kinds, asked = {}, {}, {*keys, *map(name_key, known)}
    for key in [*keys, *sorted((others | asked) - set(keys))]:  # sorted, so that the columns' order does not matter
        column, kind, optional = numbers[key], like.kinds.get(key), inputs is None and key not in asked
        if kind == "text" or not (kind or key in keys or column.numeric or (inputs and column.blank.all())):
            if optional:
                log.info("The column %r holds no numbers and is not used; --inputs takes categories.", cells[key].name)
            else:
                words = normalise(cells[key].text).lower().replace("\u00a0", " ").split(END)
                columns[key], kinds[key] = np.where(column.blank, "", np.array(words, object)), "text"
            continue
        alike = separator == like.separator or not (separator or column.votes["point"])  # else another program saved it
        mark = column.decimal(kind if alike and kind != "number" and not decimal else None, in_file, separator)
        values = column.values(mark)
        if optional and len(values) > 2 and any((np.diff(values) == step).all() for step in (1, -1)):
            log.info("The column %r counts the rows and is not used.", cells[key].name)
            continue
        if not keep_extremes:
            refuse_sentinel(cells[key].name, values)
        columns[key], kinds[key] = values, mark or "number"

    names = {key: cells[key].name for key in columns}
    if times is None:
        reading = Reading(kinds, separator, encoding, [], offset=None)
        picked = {
            name: ({k: v[rows] for k, v in columns.items()}, np.ones(len(rows), bool)) for name, rows in groups.items()
        }
        return {
            name: Table(own, names, None, "step", None, present, reading, id_name)
            for name, (own, present) in picked.items()
        }
    time_name = cells[times.columns[0]].name if len(times.columns) == 1 and times.columns != [UNNAMED] else "date"
    tables, reading = {}, like
    for name in sorted(groups, key=lambda name: -len(groups[name])):  # the longest series decides the calendar
        rows, ticks, offsets, calendar = place_rows(
            times, groups[name], reading.calendar, consecutive, free, list(columns.values())
        )
        if reading is like:
            offset = None if offsets is None else int(offsets[-1])
            reading = Reading(kinds, separator, encoding, times.columns, times.form, calendar, offset)
        own = {key: np.where(rows >= 0, v[rows], "" if kinds[key] == "text" else np.nan) for key, v in columns.items()}
        labels = ticks.astype("datetime64[us]") if calendar.dated else ticks / SECOND
        tables[name] = Table(own, names, labels, time_name, offsets, rows >= 0, reading, id_name)
    return {name: tables[name] for name in groups}


def _groups(
    cells: dict[str, Column], id: str | None, taken: set[str | None]
) -> tuple[str | None, dict[str, np.ndarray]]:
    """The id column's name, and each series' rows. The column leaves `cells`."""
    if id is None:
        return None, {"": np.arange(len(next(iter(cells.values())).rows))}
    if name_key(id) in taken:
        raise InputError(f"the column {id!r} tells the series apart, and cannot also be a target, an input or the time")
    column = cells.pop(name_key(id))
    places, ids = distinct(column.cells())
    if "" in ids:
        column.refuse(places == ids.index(""), "leaves the row without a series: fill it in or remove the row")
    return column.name, dict(
        zip(ids, np.split(np.argsort(places, kind="stable"), np.bincount(places).cumsum()[:-1]), strict=True)
    )
