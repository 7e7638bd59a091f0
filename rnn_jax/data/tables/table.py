"""A file's columns as arrays in time order."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rnn_jax.data.tables.cells import Cells, name_key
from rnn_jax.data.tables.clock import format_times, ticks
from rnn_jax.data.tables.dates import TIME_COLUMNS, Times, find_times
from rnn_jax.data.tables.numbers import as_numbers, read_both_ways, refuse_sentinel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """Columns by `name_key`, targets first: floats with NaN for a missing value, or text with "" for one."""

    columns: dict[str, np.ndarray]
    names: dict[str, str]  # as the file spells them
    times: np.ndarray | None
    time_name: str

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))


def read_table(
    path: str | Path,
    targets: Sequence[str],
    inputs: Sequence[str] | None = None,
    *,
    missing: Sequence[str] = (),
    keep_extremes: bool = False,
    decimal: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Read the targets and the inputs; by default, every numeric column but the time and a row counter."""
    cells = Cells(path, [*targets, *(inputs or ())], encoding)
    target_keys = list(dict.fromkeys(map(name_key, targets)))
    readings = {key: read_both_ways(cells, key, missing) for key in cells.names}
    numeric = [key for key, r in readings.items() if r.numeric or key in target_keys]
    in_file = {decimal} if decimal else set().union(*(readings[key].evidence() for key in numeric))
    wanted = numeric if inputs is None else [*target_keys, *map(name_key, inputs), *TIME_COLUMNS]
    numbers = {key: as_numbers(cells, key, readings[key], in_file, missing) for key in numeric if key in wanted}
    free = [key for key in cells.names if key not in target_keys and (key in numbers or key not in numeric)]
    times = find_times(cells, numbers, free, date_format)
    order = np.arange(len(cells.rows)) if times is None else _time_order(times)
    if inputs is None:
        keys = _default_inputs(cells, numbers, [key for key in free if not (times and key in times.columns)])
    else:
        keys = sorted(set(map(name_key, inputs)) - set(target_keys))
    columns = {}
    for key in [*target_keys, *keys]:
        if key in numbers and not keep_extremes:
            refuse_sentinel(cells.names[key], numbers[key])
        if key in numbers or readings[key].blank.all():
            columns[key] = numbers.get(key, readings[key].point)[order]
        else:
            columns[key] = np.where(readings[key].blank, "", cells.select(key, ["lower(s)"])[0].filled(""))[order]
    name = "step" if times is None else cells.names[times.columns[0]] if len(times.columns) == 1 else "date"
    return Table(columns, {key: cells.names[key] for key in columns}, times and times.values[order], name)


def _default_inputs(cells: Cells, numbers: dict[str, np.ndarray], candidates: list[str]) -> list[str]:
    """Sorted by name, so that the columns' order does not matter."""
    kept = []
    for key in sorted(candidates):
        if key not in numbers:
            log.info(
                "The column %r holds no numbers and is not used; to use its categories, name it in --inputs.",
                cells.names[key],
            )
        elif len(cells.rows) > 2 and set(np.unique(np.diff(numbers[key]))) in ({1}, {-1}):
            log.info("The column %r counts the rows and is not used.", cells.names[key])
        else:
            kept.append(key)
    return kept


def _time_order(times: Times) -> np.ndarray:
    """A newest-first file is turned round first, so that rows with equal times keep their true order."""
    order = np.arange(len(times.values))
    order = order[::-1] if times.values[0] > times.values[-1] else order
    order = order[np.argsort(times.values[order], kind="stable")]
    ordered = times.values[order]
    _, values, step = ticks(ordered)
    steps = np.diff(values)
    for what, found in (("repeated times", steps == 0), ("gaps in time", steps > 1.5 * step)):
        if found.any():
            (where,) = format_times(ordered[found.argmax()][None], ordered)
            log.warning(
                "There are %d %s, first after %s. The rows are taken as consecutive steps.", found.sum(), what, where
            )
    return order
