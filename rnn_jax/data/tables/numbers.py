"""Columns of text cells as numbers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnn_jax.data.tables.cells import Cells
from rnn_jax.errors import InputError

_BLANK = r"(?i)n/?a|#n/a|nan|null|none|missing|[-–—*?.]+"
_DECORATION = "[\\s\u00a0\u202f'’$€£¥%]"
_NUMBER = r"[+-]?([1-9]\d{{0,2}}([{group}]\d{{3}})+|\d*)([{decimal}]\d*)?([eE][+-]?\d+)?"


class Readings(NamedTuple):
    """A column under both conventions; NaN where a cell is blank or does not fit."""

    point: np.ndarray
    comma: np.ndarray
    blank: np.ndarray

    @property
    def numeric(self) -> bool:
        read = np.isfinite(self.point) | np.isfinite(self.comma)
        return bool(read.any() and read.sum() >= 0.2 * (~self.blank).sum())

    def evidence(self) -> set[str]:
        """The conventions that some cell needs."""
        point, comma = np.isfinite(self.point), np.isfinite(self.comma)
        return {name for name, only in (("point", point & ~comma), ("comma", comma & ~point)) if only.any()}


def read_both_ways(cells: Cells, key: str, missing: Sequence[str]) -> Readings:
    bare = "regexp_replace(replace(s, '−', '-'), $1, '', 'g')"
    point, comma, blank = cells.select(
        key,
        [
            f"CASE WHEN regexp_full_match({bare}, $2) THEN try_cast(replace({bare}, ',', '') AS DOUBLE) END",
            f"CASE WHEN regexp_full_match({bare}, $3) THEN try_cast(translate({bare}, ',.', '.') AS DOUBLE) END",
            "s IS NULL OR regexp_full_match(s, $4) OR list_contains($5::VARCHAR[], s)",
        ],
        [
            _DECORATION,
            _NUMBER.format(group=",", decimal="."),
            _NUMBER.format(group=".", decimal=","),
            _BLANK,
            list(missing),
        ],
    )
    blank = blank.filled(True)
    point, comma = (np.where(blank, np.nan, v.filled(np.nan)) for v in (point, comma))
    return Readings(point, comma, blank)


def as_numbers(cells: Cells, key: str, readings: Readings, in_file: set[str], missing: Sequence[str]) -> np.ndarray:
    """The column's own cells choose the convention; failing that, those that the file's other columns need."""
    own = readings.evidence()
    conventions = own if len(own) == 1 else in_file
    if len(conventions) != 1 and not own and cells.separator != ",":
        thousands = np.abs(readings.point) > np.abs(readings.comma)
        if thousands.any():
            raise cells.error(
                key, thousands.argmax(), "may have a decimal or a thousands comma: give --decimal comma or point"
            )
    if len(own) > 1:
        conventions = {max(own, key=lambda name: np.isfinite(getattr(readings, name)).sum())}
    values = readings.comma if conventions == {"comma"} else readings.point
    if (bad := ~np.isfinite(values) & ~readings.blank).any():
        raise cells.error(
            key, bad.argmax(), "is not a finite number like the others: correct it, or name it with --missing"
        )
    sentinels = [float(v.replace(",", ".")) for v in missing if re.fullmatch(r"[+-]?\d+([.,]\d*)?", v)]
    return np.where(np.isin(values, sentinels), np.nan, values)


def refuse_sentinel(name: str, values: np.ndarray) -> None:
    """A sentinel is an extreme like -200 or 9999 that stands apart from the column's other values."""
    values = values[np.isfinite(values)]
    for extreme in {values.min(), values.max()} if values.size else ():
        others, digits = values[values != extreme], f"{abs(extreme):.10g}"
        nines, repeated = bool(re.fullmatch(r"99+(\.9+)?", digits)), values.size - others.size >= 3
        if len(np.unique(others[:1000])) < 5 or not (
            nines or (repeated and extreme < 0 and re.fullmatch(r"\d0{2,}", digits))
        ):
            continue
        gap = np.abs(others - extreme).min()
        if gap > np.ptp(others) or (repeated and extreme < 0 <= others.min()):
            raise InputError(
                f"the column {name!r} holds {extreme:.10g} in {values.size - others.size:,} rows, and otherwise "
                f"{others.min():.6g} to {others.max():.6g}. If that marks a missing value, add "
                f"--missing {extreme:.10g}; "
                "if it is real, add --keep-extremes"
            )
