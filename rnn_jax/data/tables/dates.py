"""Finding each row's time in a table."""

from typing import NamedTuple

import numpy as np

from rnn_jax.data.tables.cells import Cells
from rnn_jax.data.tables.clock import irregular_steps
from rnn_jax.errors import InputError

ISO = "iso"
# Separators are turned into spaces, and a time of day is split off, before these are tried.
_DAYS = ("%d %m %Y", "%m %d %Y", "%Y %m %d", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%Y %b %d")
_MONTHS = ("%Y %m", "%m %Y", "%b %Y", "%B %Y", "%Y %b")
_FORMATS = (*_DAYS, *_MONTHS, *(f.replace("Y", "y") for f in (*_DAYS, *_MONTHS) if not f.startswith(("%Y", "%m %Y"))))
_CLOCK = r"(?i)(?:^|[\sT,]+)(\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?\s*(?:[ap]m)?)$"
_CLOCK_FORMATS = "['%H:%M:%S', '%H:%M', '%H:%M:%S.%f', '%H.%M.%S', '%I:%M:%S %p', '%I:%M %p', '%I:%M%p']"
_TIME_NAMES = ("date", "datetime", "date time", "date_time", "timestamp", "time", "ds", "day", "month", "period")
_PARTS = {"year": "Y", "month": "M", "day": "D", "hour": "h", "minute": "m", "second": "s"}
TIME_COLUMNS = (*_TIME_NAMES, *_PARTS)
_SAMPLE = 100


class Times(NamedTuple):
    values: np.ndarray  # datetime64[us], or plain numbers for a numeric column of time
    columns: tuple[str, ...]


def find_times(cells: Cells, numbers: dict[str, np.ndarray], free: list[str], date_format: str | None) -> Times | None:
    """From a column of dates and perhaps one of clock times, from year, month, ... columns, or from a numeric time.

    Only the `free` columns, which are not targets, are considered.
    """
    ranked = sorted(free, key=lambda key: key not in _TIME_NAMES)
    for key in (key for key in ranked if key not in numbers or (date_format and key in _TIME_NAMES)):
        if (dates := _parse_dates(cells, key, date_format)) is not None:
            return _with_clock(cells, key, dates, numbers, free)
    parts: list[str] = []
    for part in _PARTS:
        if part not in free or part not in numbers:
            break
        parts.append(part)
    if parts and _within(numbers["year"], 1, 9999):
        return Times(_from_parts(cells, {part: numbers[part] for part in parts}), tuple(parts))
    for key in (key for key in _TIME_NAMES[:7] if key in free):
        if key in numbers:
            return Times(_from_number(cells, key, numbers[key]), (key,))
        if key != "time" and cells.text(key, 0):
            raise cells.error(key, 0, "is not a date that can be read: give --date-format, such as %d/%m/%Y")
    return None


def _within(values: np.ndarray, low: float, high: float) -> bool:
    return bool(low <= np.nanmin(values) and np.nanmax(values) <= high)


def _microseconds(cells: Cells, key: str, form: str, given: bool, limit: int = 0) -> np.ma.MaskedArray:
    if given:
        return cells.select(key, ["epoch_us(try_strptime(s, $1))"], [form], limit)[0]
    if form == ISO:
        return cells.select(
            key, [r"CASE WHEN regexp_matches(s, '^\d{4}-') THEN epoch_us(try_cast(s AS TIMESTAMPTZ)) END"], [], limit
        )[0]
    day = "try_strptime(trim(regexp_replace(regexp_replace(s, $2, ''), '[-/.,\\s年月日]+', ' ', 'g')), $1)"
    if "y" in form:  # a two-digit year is in the past, or at most ten years ahead
        day = f"CASE WHEN {day} > current_date + INTERVAL 10 YEAR THEN {day} - INTERVAL 100 YEAR ELSE {day} END"
    clock = f"CASE WHEN regexp_matches(s, $2) THEN {_clock('regexp_extract(s, $2, 1)')} ELSE 0 END"
    return cells.select(
        key, [f"CASE WHEN year({day}) >= 1000 THEN epoch_us({day}) + {clock} END"], [form, _CLOCK], limit
    )[0]


def _clock(text: str) -> str:
    return f"epoch_us(try_strptime({text}, {_CLOCK_FORMATS})) - epoch_us(TIMESTAMP '1900-01-01')"


def _parse_dates(cells: Cells, key: str, date_format: str | None) -> np.ndarray | None:
    """Where day and month could be either way round, the reading with the more regular steps is taken."""
    import duckdb

    given = date_format is not None
    try:
        forms = [date_format] if date_format else [ISO, *_FORMATS]
        sampled = {form: _microseconds(cells, key, form, given, _SAMPLE).count() for form in forms}
    except duckdb.Error as error:
        raise InputError(f"--date-format {date_format!r} is not a format like %d/%m/%Y: {error}") from error
    if max(sampled.values()) <= min(_SAMPLE, len(cells.rows)) / 2:
        return None
    likely = (
        [ISO]
        if sampled.get(ISO) == max(sampled.values())
        else [f for f in forms if sampled[f] == max(sampled.values())]
    )
    readings = [_microseconds(cells, key, form, given) for form in likely]
    whole = [r.data.astype("datetime64[us]") for r in readings if r.count() == len(r)]
    if not whole:
        nearest = max(readings, key=np.ma.count)
        raise cells.error(
            key, np.ma.getmaskarray(nearest).argmax(), "is not a date like the others: correct or remove the row"
        )
    best, *others = sorted(whole, key=irregular_steps)
    for other in others:
        if (other != best).any() and irregular_steps(other) == irregular_steps(best):
            raise cells.error(
                key,
                (other != best).argmax(),
                "may have the day or the month first: give --date-format, such as %d/%m/%Y",
            )
    return best


def _with_clock(cells: Cells, key: str, dates: np.ndarray, numbers: dict[str, np.ndarray], free: list[str]) -> Times:
    if (dates != dates.astype("datetime64[D]")).any():
        return Times(dates, (key,))
    for other in (other for other in free if other != key):
        if other == "hour" and other in numbers and np.isfinite(numbers[other]).all():
            return Times(dates + (numbers[other] * 3600e6).astype("timedelta64[us]"), (key, other))
        if other not in numbers and cells.select(other, [_clock("s")], limit=1)[0].count():
            (clock,) = cells.select(other, [_clock("s")])
            if clock.count() < len(clock):
                raise cells.error(other, clock.mask.argmax(), "is not a time of day like the others")
            return Times(dates + clock.data.astype("timedelta64[us]"), (key, other))
    return Times(dates, (key,))


def _require_complete(cells: Cells, key: str, values: np.ndarray) -> None:
    if np.isnan(values).any():
        raise cells.error(
            key, int(np.isnan(values).argmax()), "leaves the row without a time: fill it in or remove the row"
        )


def _from_parts(cells: Cells, parts: dict[str, np.ndarray]) -> np.ndarray:
    times = np.datetime64("1970", "Y")
    for name, values in parts.items():
        _require_complete(cells, name, values)
        origin = {"year": 1970, "month": 1, "day": 1}.get(name, 0)
        times = times + (values.astype(np.int64) - origin).astype(f"timedelta64[{_PARTS[name]}]")
        if name == "month":
            times = times.astype("datetime64[D]")
    return np.asarray(times).astype("datetime64[us]")


def _from_number(cells: Cells, key: str, values: np.ndarray) -> np.ndarray:
    """20240131, a spreadsheet's day number, Unix seconds or milliseconds; any other number stays one."""
    _require_complete(cells, key, values)
    if (
        key != "time"
        and _within(values, 18000101, 22001231)
        and (days := _microseconds(cells, key, "%Y%m%d", True)).count() == len(days)
    ):
        return days.data.astype("datetime64[us]")
    if key != "time" and _within(values, 10_000, 80_000):
        return np.datetime64("1899-12-30", "us") + np.round(values * 86400).astype("timedelta64[s]")
    for per_second in (1, 1000):
        if _within(values / per_second, 3e8, 5e9):
            return np.round(values * (1e6 / per_second)).astype("datetime64[us]")
    return values
