"""A column of text as times, in microseconds since 1970."""

import operator
import re
from collections.abc import Iterator

import numpy as np

from rnn_jax.data.tables.calendar import DAY, HOUR, SECOND, commonest, month_of, start_of
from rnn_jax.data.tables.cells import Column, distinct
from rnn_jax.errors import InputError

CLOCK = r"\d\d?(?:[:.]\d\d){1,2}(?:[.,]\d+)?(?: ?[ap]\.?m\.?)?|\d\d? ?[ap]m|(?<=\dT)\d\d"
OR_NONE = "give --time none to keep the file's order"
WEEK_WORDS = "week|wk|[ck]?w|woche|semaine|semana"
_PARTS = re.compile(rf"(?is)(.*?)(?:[ T,_]+({CLOCK}) ?([a-z][a-z/_]*|(?:utc|gmt)? ?[+-]\d\d?(?::?\d\d)?|))?")
_ENGLISH = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# The months' names begin so in English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTHS = (
    "j[aä]n|ene|gen f[eé][bv] m(?:aa|[aä])?r a[pvb]r ma[iyg]|mei jun|juin|giu "
    "jul|juil|lug a[ou]?[gû] se[pt] o[ckut]t nov d[eéi][cz]"
)
_DAYS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%Y %m", "%m %Y", "%b %Y", "%Y %b")
_NO_YEAR = ("%b %d", "%d %b", "%d %m", "%m %d")
_FORMATS = (*_DAYS, *(form.replace("Y", "y") for form in _DAYS[:5] + _DAYS[7:]), "%G w %V", "w %V %G", "%G w %V %u")
_COMPACT = ("%Y%m%d", "%d%m%Y", "%m%d%Y", "%y%m%d", "%Y%m", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y")


def tidy(day: str) -> str:
    """Words and numbers between single spaces, without a weekday. A quarter, half or range becomes its start."""
    day = re.sub(r"^(.*\d{4}.*?)( [-–] | to |/(?=\d{4}-)).*\d{4}.*", r"\1", day)
    day = " ".join(re.findall(r"\d+|[^\W\d_年月日]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", day.lower())))
    if not day.replace(" ", "").isdigit():
        day = re.sub(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\b(of|de|m|fy)\b", "", day)
        for name, pattern in zip(_ENGLISH, _MONTHS.split(), strict=True):
            day = re.sub(rf"\b({pattern})\w*", name, day)
        quarter = r"\b(?:q|qtr|quart\w+|t) 0?([1-4])\b|\b([1-4]) (?:q|qtr|quart\w+|t)\b"
        day = re.sub(quarter, lambda found: _ENGLISH[3 * int(found[1] or found[2]) - 3], day)
        day = re.sub(r"\b[hs] ([12])\b", lambda found: _ENGLISH[6 * int(found[1]) - 6], day)
    return " ".join(re.sub(rf"\b({WEEK_WORDS})\b", "w", day).split())


def part_numbers(column: Column) -> np.ndarray:
    """3 for 3, March, Q3 and W3."""
    places, cells = distinct(column.cells())
    found = (re.fullmatch(r"[^\d-]*(\d{1,9})(\.0)?", cell) for cell in cells)
    months = {name: number for number, name in enumerate(_ENGLISH, 1)}
    numbers = np.array([int(f[1]) if f else months.get(tidy(cell), -1) for f, cell in zip(found, cells, strict=True)])
    column.refuse(numbers[places] < 0, f"is not part of a time: correct it, or {OR_NONE}")
    return numbers[places]


def clock_times(column: Column, places: np.ndarray, clocks: list[str]) -> np.ndarray:
    def read(clock: str) -> int:
        hour, minute, second, *_ = *map(int, re.findall(r"\d+", clock)), 0, 0, 0
        fraction = re.search(r"\d\D\d\d\D\d\d[.,](\d+)", clock)
        if half := re.search("[ap]", clock, re.I):
            hour = hour % 12 + 12 * (half[0] in "pP")
        whole = ((hour * 60 + minute) * 60 + second) * SECOND if hour <= 24 and max(minute, second) <= 60 else -DAY
        return whole + (round(float("." + fraction[1]) * SECOND) if fraction else 0)

    times = np.array(list(map(read, clocks)))[places]
    column.refuse(times < 0, "is not a time of day")
    return times


def read_dates(
    column: Column, given: str | None, known: str | None
) -> tuple[np.ndarray, np.ndarray | None, str] | None:
    """Local times, their offsets from UTC if the cells have any, and the days' format. None if these are no dates.

    A `given` format or the `known` one comes first. Among others, the one with the most regular steps is taken.
    """
    (day, days), clocks, (zone, zones) = _split(column)
    spans = (re.fullmatch(r"\D*(\d{4})[-–/](?:\d\d)?(\d\d)", text) for text in days)
    if len(days) > 1 and all(v and (int(v[1]) + 1) % 100 == int(v[2]) for v in spans):  # 2001/02 is a fiscal year
        days = [re.sub(r"[-–/]\d+$", "", text) for text in days]
    if given:
        given = re.sub(r"[ T,_]+%[HIT].*" * any(clocks[1]), "", given.replace("%-", "%"))
        if not re.search("%[YyG]", given):
            raise InputError(f"--date-format {given!r} has no year: add it to the dates, or {OR_NONE}")
    readings = {given: _parse(days, given)} if given else {}
    if not given or np.isnat(readings[given]).all():  # a later file may spell them in another way
        weeks = ("%G %V", "%V %G", "%G%V") * bool(re.search(rf"(?i)(\b|_|year)({WEEK_WORDS})\b", column.name))
        forms = [form for form in _FORMATS + _COMPACT if not (weeks and form in ("%Y %m", "%m %Y", "%Y%m"))]
        if column.matches(r"\d\d\d\d-\d\d-\d\d.*").all():
            forms = forms[:1]
        sample = list(map(tidy, days[:: len(days) // 200 + 1]))
        forms = [form for form in (*forms, *weeks, *_NO_YEAR) if np.isnat(_parse(sample, form)).mean() <= 0.5]
        tidied = list(map(tidy, days if forms else ()))
        readings = {form: _parse(tidied, form) for form in forms}
    nearest = min((np.isnat(v)[day] for v in readings.values()), key=np.sum, default=np.ones(1, bool))
    if nearest.mean() >= 0.5 or (nearest.any() and not given and column.matches(r"[\d.]+").all()):
        return None
    column.refuse(nearest, f"is not a date like the others: correct the row, give --date-format, or {OR_NONE}")
    whole = {form: v.astype(np.int64) for form, v in readings.items() if not np.isnat(v).any()}
    best, *others = [known] if known in whole else sorted(whole, key=lambda form: _irregularity(whole[form], form))
    if best in _NO_YEAR:
        raise column.error(0, f"has no year: add it, or {OR_NONE}")
    for other in (form for form in others if _irregularity(whole[form], form) == _irregularity(whole[best], best)):
        choices = " or ".join(form.replace(" ", next(iter(re.findall(r"\W", days[0])), " ")) for form in (best, other))
        column.refuse((whole[other] != whole[best])[day], f"can be read in two ways: give --date-format {choices}")
    found = [re.search(r"(?i)([+-])(\d\d?):?(\d\d)?$|^(z|utc|gmt)$", text) for text in zones]
    offsets = [int(f[1] + "1") * (int(f[2]) * HOUR + int(f[3] or 0) * HOUR // 60) if f and f[1] else 0 for f in found]
    return whole[best][day] + clock_times(column, *clocks), np.array(offsets)[zone] if all(found) else None, best


def _split(column: Column) -> Iterator[tuple[np.ndarray, list[str]]]:
    """The `distinct` days, clock times and zones. There are few of each, however long the column is."""
    cells, (places, shapes) = column.cells(), column.shapes
    found = [match for match in map(_PARTS.fullmatch, shapes) if match]
    for part in (1, 2, 3):
        if any(match[part] for match in found):
            spans = np.array([slice(*match.span(part)) for match in found])[places].tolist()
            yield distinct(list(map(operator.getitem, cells, spans, strict=True)))
        else:
            yield np.zeros_like(places), [""]


def _parse(days: list[str], form: str) -> np.ndarray:
    import pandas as pd

    if form in _COMPACT or form == "%G%V":  # strptime would take 201811 for 2018-1-1
        days = [day * (len(day) == len(form) + 2 * bool(re.search("[YG]", form))) for day in days]
    # A week stands for its Monday, and a day without a year may be in a leap year.
    weekly = re.search("%[UVW]", form) and not re.search("%[uwaA]", form)
    extra, value = (
        (" %Y", " 2000") if form in _NO_YEAR else (" %u" if "%V" in form else " %w", " 1") if weekly else ("", "")
    )
    try:
        parsed = pd.to_datetime([day + value for day in days], format=form + extra, errors="coerce")
    except (ValueError, re.error) as error:
        raise InputError(f"--date-format {form!r} is not a format like %d/%m/%Y: {error}") from error
    times, years = parsed.to_numpy("datetime64[us]", copy=True), parsed.year.to_numpy(float)
    if "%y" in form and not parsed.hasnans:  # neighbours share a century, and the last is at most ten years ahead
        unbroken = np.unwrap(years, period=100)
        shift = 12 * (unbroken - years + (pd.Timestamp.now().year + 10 - unbroken.max()) // 100 * 100).astype(int)
        ticks = times.astype(np.int64)
        return (start_of(month_of(ticks) + shift) + ticks - start_of(month_of(ticks))).astype("datetime64[us]")
    times[(years < (1700 if form in _COMPACT else 1000)) | (years > 2200)] = np.datetime64("NaT", "us")
    return times


def _irregularity(days: np.ndarray, form: str) -> float:
    """The steps that are not the usual one, in days or in months. Jan-24 may lack its year only among daily dates."""
    steps = [v for v in (np.abs(np.diff(days)), np.abs(np.diff(month_of(days)))) if v.size and v.all()]
    count = min((np.sum(v != commonest(v)) for v in steps), default=len(days))
    if form in _NO_YEAR:
        return count - 1.5 if steps and np.median(steps[0]) < 28 * DAY else np.inf  # 29 February may be lacking
    return count
