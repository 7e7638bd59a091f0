"""The regular step of a column of times: its gaps, its season, and how it goes on."""

from typing import Any, NamedTuple

import numpy as np

DAY = np.timedelta64(1, "D")
YEAR = np.timedelta64(31_556_952, "s")


class Ticks(NamedTuple):
    """Times as numbers in the unit that makes their steps equal."""

    unit: str  # "month", "weekday", "time" (microseconds) or "number"
    values: np.ndarray
    step: Any  # the most frequent one


def ticks(times: np.ndarray) -> Ticks:
    unit, values = "number", times
    if times.dtype.kind == "M":
        days, months = times.astype("datetime64[D]"), times.astype("datetime64[M]")
        unit, values = "time", times.astype(np.int64)
        if _constant(times - days) and (_constant(days - months) or _month_ends(days)):
            unit, values = "month", months.astype(np.int64)
        elif (
            _constant(times - days)
            and len(days) > 10
            and np.is_busday(days).all()
            and np.median(np.abs(np.diff(days))) == DAY
        ):
            unit, values = "weekday", np.busday_count(days.min(), days)
    steps = np.abs(np.diff(values))
    sizes, counts = np.unique(steps[steps > 0], return_counts=True)
    return Ticks(unit, values, sizes[counts.argmax()] if sizes.size else 1)


def _constant(values: np.ndarray) -> bool:
    return bool((values == values[0]).all())


def _month_ends(days: np.ndarray) -> bool:
    return bool(((days + DAY).astype("datetime64[M]") != days.astype("datetime64[M]")).all())


def irregular_steps(times: np.ndarray) -> int:
    _, values, step = ticks(times)
    return int((np.abs(np.diff(values)) != step).sum())


def continue_times(times: np.ndarray, count: int) -> np.ndarray:
    unit, _, step = ticks(times)
    last, ahead = times[-1], step * np.arange(1, count + 1)
    if unit == "number":
        return last + ahead
    if unit == "time":
        return last + ahead.astype("timedelta64[us]")
    day, month = last.astype("datetime64[D]"), last.astype("datetime64[M]")
    if unit == "weekday":
        return np.busday_offset(day, ahead) + (last - day)
    ends = (month + (ahead + 1).astype("timedelta64[M]")).astype("datetime64[D]") - DAY
    same_day = (month + ahead.astype("timedelta64[M]")).astype("datetime64[D]") + (day - month)
    return (ends if _month_ends(times.astype("datetime64[D]")) else np.minimum(same_day, ends)) + (last - day)


def format_times(times: np.ndarray, like: np.ndarray) -> list[str]:
    """In ISO form, as finely as they and the times `like` them need."""
    if times.dtype.kind != "M":
        return [f"{v:.12g}" for v in times]
    both = np.concatenate([times, like])
    unit: Any = next(u for u in ("D", "s", "us") if (both == both.astype(f"datetime64[{u}]")).all())
    return [text.replace("T", " ") for text in np.datetime_as_string(times, unit)]


def calendar_season(times: np.ndarray) -> int | None:
    """The steps in a day, a week or a year: the shortest of them that holds several."""
    unit, _, step = ticks(times)
    if unit != "time":
        return {"month": 12 // int(step or 1) if step <= 6 else None, "weekday": 5}.get(unit)
    lengths = (round(period / np.timedelta64(int(step), "us")) for period in (DAY, 7 * DAY, YEAR))
    return next((length for length in lengths if length >= 2), None)


def calendar_periods(times: np.ndarray) -> list[float]:
    """Of a day, a week and a year, in seconds: those that the times resolve, and cover twice."""
    if times.dtype.kind != "M":
        return []
    step, span = np.median(np.diff(times)), np.ptp(times)
    return [float(p / np.timedelta64(1, "s")) for p in (DAY, 7 * DAY, YEAR) if 3 * step <= p <= span / 2]
