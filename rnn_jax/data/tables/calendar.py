"""The regular steps of a series. Times are microseconds since 1970, or millionths of a plain number."""

import functools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

SECOND, HOUR, DAY, WEEK, YEAR = (10**6 * seconds for seconds in (1, 3600, 86_400, 604_800, 31_556_952))
MONDAY = 4 * DAY
TOLERANCE = 0.2  # of a step: how far a logger's clock or a holiday may move a row
_UNITS = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": 60 * SECOND, "second": SECOND}
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
# Days of a month: pandas' names for them, or a number.
_RULES = {"ME": "the last day"} | {str(day): f"day {day}" for day in range(1, 31)}
_RULES |= {"BME": "the last weekday", "BMS": "the first weekday"}
_RULES |= {f"WOM-{k}{day.upper()}": f"{day} number {k}" for k in range(1, 5) for day in _WEEKDAYS}
_RULES |= {f"LWOM-{day.upper()}": f"the last {day}" for day in _WEEKDAYS}


def different(values: np.ndarray) -> np.ndarray:
    """np.unique by sorting, which is many times faster than its hash table on a million times."""
    return np.unique(values, return_counts=True)[0]


def commonest(values: np.ndarray) -> int:
    found, counts = np.unique(values, return_counts=True)
    return found[counts.argmax()].item()


def month_of(times: ArrayLike) -> np.ndarray:
    return np.asarray(times).astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)


def start_of(months: ArrayLike) -> np.ndarray:
    return np.asarray(months).astype("datetime64[M]").astype("datetime64[us]").astype(np.int64)


def _day_in(months: np.ndarray, rule: str) -> np.ndarray:
    import pandas as pd

    if rule.isdigit():
        return np.minimum(start_of(months) + (int(rule) - 1) * DAY, start_of(months + 1) - DAY)
    offset, eves = pd.tseries.frequencies.to_offset(rule), (start_of(months) - DAY).astype("datetime64[us]")
    return np.array([pd.Timestamp(eve) + offset for eve in eves], "datetime64[us]").astype(np.int64)


@dataclass(frozen=True)
class Calendar:
    """Equal steps; or those of them that are `opening` times in each week; or `days` of every so many `months`.

    Steps are numbered by arithmetic, so a span costs nothing. `anchor` is any time that is on the calendar.
    """

    step: float
    dated: bool = True
    opening: list[list[int]] = field(default_factory=list)  # each stretch's first and last time, from Monday 00:00
    months: int = 0
    days: list[str] = field(default_factory=list)

    @functools.cached_property
    def _slots(self) -> np.ndarray:
        return np.concatenate([np.arange(first, last + 1, int(self.step)) for first, last in self.opening])

    def time(self, steps: np.ndarray, anchor: int) -> np.ndarray:
        if self.opening:
            return MONDAY + steps // len(self._slots) * WEEK + self._slots[steps % len(self._slots)]
        if self.months:
            months = month_of(anchor) + steps // len(self.days) * self.months
            return np.choose(steps % len(self.days), [_day_in(months, rule) for rule in self.days]) + anchor % DAY
        return anchor + np.round(steps * self.step).astype(np.int64)

    def number(self, times: np.ndarray, anchor: int) -> np.ndarray:
        """Each time's nearest step."""
        if self.opening:
            weeks, within = np.divmod(times + int(TOLERANCE * self.step) - MONDAY, WEEK)
            return weeks * len(self._slots) + np.searchsorted(self._slots, within, "right") - 1
        if self.months:
            first = (month_of(times) - month_of(anchor)) // self.months * len(self.days)
            return first + np.argmin([abs(self.time(first + k, anchor) - times) for k in range(len(self.days))], 0)
        return np.round((times - anchor) / self.step).astype(np.int64)

    def place(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """Each time's step, its distance from that in steps, and an anchor."""
        recent = times[-1 if self.months else -15 :]  # so a table's last rows are placed as the whole table is
        anchor = int(recent[np.argsort((recent - times[-1] + self.step / 2) % self.step)[len(recent) // 2]])
        steps = self.number(times, anchor)
        return steps, np.abs(self.time(steps, anchor) - times) / self.step, anchor

    def misfit(self, times: np.ndarray) -> float:
        """Roughly the nats that describe the times, given the calendar: which steps are missing, which rows are off."""
        steps, distance, _ = self.place(times)
        count, present = np.ptp(steps) + 1, 1 + np.count_nonzero(np.diff(steps))
        entropy = -sum(part * np.log(part / count) for part in (present, count - present) if part > 0)
        return float(entropy + np.sum(distance > 0) + 20 * (np.sum(distance > TOLERANCE) + len(times) - present))

    def may_repeat(self, local: np.ndarray) -> np.ndarray:
        """The times that may come twice as summer time ends: early on a Sunday, in either hemisphere's autumn."""
        night = (local - MONDAY - 6 * DAY + HOUR) % WEEK < 5 * HOUR
        fine = self.dated and SECOND <= self.step <= HOUR
        return night & np.isin(month_of(local) % 12 + 1, (3, 4, 9, 10, 11)) & fine

    @property
    def season(self) -> int | None:
        """The steps in a day, a week or a year: the shortest of them that holds several."""
        if self.opening:
            each_day = set(np.unique(self._slots // DAY, return_counts=True)[1].tolist())
            return min(each_day) if len(each_day) == 1 and min(each_day) > 1 else len(self._slots)
        lengths = [round(period / self.step) for period in (DAY, WEEK, YEAR) if self.dated]
        return next((length for length in lengths if length >= 2), None)

    def __str__(self) -> str:
        if not self.dated:
            return f"steps of {self.step / SECOND:.6g}"
        unit = next((name for name, length in _UNITS.items() if self.step % length == 0), "second")
        count, unit = (self.months, "month") if self.months else (self.step / _UNITS[unit], unit)
        text = f"every {unit}" if count == 1 else f"every {count:.10g} {unit}s"
        text = {"every 3 months": "every quarter", "every 12 months": "every year"}.get(text, text)
        if self.opening:
            days, clocks = (np.unique(v) for v in np.divmod(self._slots, DAY))
            hours = [
                [f"{v // HOUR:02}:{v * 60 // HOUR % 60:02}" for v in ends] for ends in _stretches(clocks, self.step)
            ]
            names = ", ".join(_WEEKDAYS[day] for day in days)
            if len(clocks) == 1:
                return f"every {names}"
            return f"{text} in {', '.join(map('-'.join, hours[:6]))}" + f" on {names}" * (len(days) < 7)
        return text + f" on {' and '.join(_RULES[rule] for rule in self.days)}" * (self.days not in ([], ["1"]))


def fit_calendar(times: np.ndarray, dated: bool) -> Calendar:
    """The calendar that describes these different, ascending times most briefly."""
    gaps = np.diff(times) if len(times) > 1 else np.array([DAY if dated else SECOND])
    step, usual = commonest(gaps), int(np.quantile(gaps, 0.5, method="lower"))
    even = np.mean(gaps % step == 0) >= 0.9
    if dated and usual >= 14 * DAY and (monthly := _monthly(times[-48:], usual)):
        distance = monthly.place(times)[1]
        if np.mean(distance <= TOLERANCE) >= 0.9 and not (even and distance.any() and usual < 360 * DAY):
            return monthly
    if not even:  # the clock wavers
        step = gaps[np.abs(gaps / usual - 1) < 0.4].mean().item()
        whole = [round(step / unit) * unit for unit in _UNITS.values() if dated]
        step = next((v for v in whole if abs(v / step - 1) < 0.02), step)
    plain = Calendar(step, dated)
    steps, distance, anchor = plain.place(times)
    choices = [(plain.misfit(times), plain)]
    if dated and usual < WEEK and choices[0][0] > 0:
        for seen in [times] + [plain.time(steps, anchor)] * bool(0 < distance.max() <= TOLERANCE):
            choices += [(calendar.misfit(times) + cost, calendar) for cost, calendar in _weekly(seen)]
    return min(choices, key=lambda choice: choice[0])[1]


def _monthly(times: np.ndarray, gap: int) -> Calendar | None:
    """On one day of a month, or on two: those that most times fall on."""
    months, left, rules = month_of(times), np.ones(len(times), bool), []
    hits = {rule: _day_in(months, rule) == times - times % DAY for rule in _RULES}
    for _ in range(1 + (gap < 20 * DAY)):
        rules.append(max(hits, key=lambda rule: np.sum(hits[rule] & left)))
        left &= ~hits[rules[-1]]
    count = 1 if len(rules) > 1 else commonest(np.diff(months))
    rules.sort(key=lambda rule: _day_in(months[:1], rule)[0])
    return Calendar(YEAR / 12 * count / len(rules), True, [], count, rules) if count else None


def _weekly(times: np.ndarray) -> list[tuple[float, Calendar]]:
    """Opening times, each with the nats that describe it: alike on all days, alike on some days, or as they come."""
    step = max(1, int(np.quantile(np.diff(times), 0.2, method="lower")))
    slots, counts = np.unique((times - MONDAY) % WEEK, return_counts=True)
    days, clocks = np.unique(slots // DAY), np.unique(slots % DAY)
    if len(times) < 2 * len(clocks):
        return []
    choices: list[tuple[float, np.ndarray]] = [(len(_stretches(clocks, step)), np.arange(7)[:, None] * DAY + clocks)]
    if np.ptp(times) >= 2 * WEEK:  # a day that is missing once is not closed
        choices += [(choices[0][0] + 0.5, days[:, None] * DAY + clocks)]
        if 3 * counts.min() >= counts.max():  # one late evening is no pattern
            choices += [(len(_stretches(slots, step)) + 1, slots)]
    return [(4 * count, Calendar(step, opening=_stretches(slots.ravel(), step))) for count, slots in choices]


def _stretches(times: np.ndarray, step: float) -> list[list[int]]:
    """The first and last time of each unbroken run."""
    breaks = np.flatnonzero(np.diff(times) != step)
    return np.stack([times[np.append(0, breaks + 1)], times[np.append(breaks, -1)]], 1).tolist()
