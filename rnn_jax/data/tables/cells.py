"""A CSV file, a workbook or a data frame as columns of text under their header."""

import contextlib
import csv
import functools
import io
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rnn_jax.data.files import checked_file, decode
from rnn_jax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

type Source = str | Path | pd.DataFrame

MAX_COLUMNS, EDGE_ROWS, CHUNK_CELLS = 2000, 100, 1 << 18
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
UNNAMED = "(unnamed)"  # a first column without a name, as pandas saves an index
END = "\0"  # no text holds it
_VALUE = re.compile(r"[-+−$€£¥( ]*[.,]?\d|[^\W\d]{1,9}[-.,' ]*\d[\d:,./ -]*$|.*\d[-/.:]\d+[-/.:]\d+$")
_REMARK = re.compile(r"(?i)(grand |sub-?)?(totals?|sum(me)?|gesamt|average|mean|sources?|notes?|copyright)\b|©")

log = logging.getLogger(__name__)


def name_key(name: str) -> str:
    return " ".join(name.split()).casefold()


def distinct(cells: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each cell's place among the different ones, and those in the order of their first appearance."""
    import pandas as pd

    places, different = pd.factorize(np.array(cells, object))
    return places.astype(np.int32), different.tolist()


@dataclass
class Column:
    name: str
    text: str  # the cells joined by END: a tenth of a list's memory, and one call translates them all
    rows: np.ndarray  # each cell's row in the file
    source: str

    def cells(self) -> list[str]:
        return self.text.split(END)

    @functools.cached_property
    def shapes(self) -> tuple[np.ndarray, list[str]]:
        """`distinct`, with 9 for any digit but 0. A pattern is matched once for each shape, not for each cell."""
        return distinct(self.text.translate(str.maketrans("12345678", "9" * 8)).split(END))

    def matches(self, pattern: str) -> np.ndarray:
        return np.array([bool(re.fullmatch(pattern, shape, re.I)) for shape in self.shapes[1]])[self.shapes[0]]

    def error(self, row: int | np.integer, problem: str) -> InputError:
        place = f"in the column {self.name!r}, row {self.rows[row]} of {self.source}"
        return InputError(f"{self.cells()[row][:60]!r} {place}, {problem}")

    def refuse(self, cells: np.ndarray, problem: str) -> None:
        if cells.any():
            raise self.error(cells.argmax(), problem)


def read_cells(
    source: Source, wanted: Sequence[str], encoding: str | None, usual: str | None
) -> tuple[dict[str, Column], str, str | None]:
    """The columns by `name_key`, the separator, and what `decode` says of the encoding. The header has `wanted`."""
    keys, separator, legacy = set(map(name_key, wanted)), "", None
    if not isinstance(source, str | os.PathLike):
        label, (header, chunks) = "the data frame", _from_frame(source)
    elif Path(source).suffix.lower() in WORKBOOKS:
        label, (header, chunks) = str(source), _from_workbook(checked_file(Path(source)), keys)
    else:
        text, legacy = decode(Path(source), encoding, usual)
        label = f"{source}" + f" (read as --encoding {legacy})" * bool(legacy)
        separator, header, chunks = _from_text(text, keys, label)
        del text
    names = {place: name.strip() for place, name in enumerate(header) if name.strip(",; \t")}
    found = list(map(name_key, names.values()))
    if lacking := [name for name in wanted if name_key(name) not in found]:
        raise InputError(f"{label} has no column {lacking[0]!r}. Its columns are {str([*names.values()][:60])[1:-1]}")
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{label} has over {MAX_COLUMNS:,} columns: keep the ones that you need")
    if twice := [key for key in found if found.count(key) > 1]:
        raise InputError(f"{label} has two columns named {twice[0]!r}: rename one")
    if 0 not in names:
        names = {0: UNNAMED} | names
    pieces, rows = [], [np.zeros(0, int)]
    for chunk in chunks:
        numbers, spare = chunk.index.to_numpy() + 1, chunk.iloc[:, max(names) + 1 :].to_numpy(object)
        if re.search(r"\d", "".join(spare.ravel().tolist())):
            row = next(row for row, cells in zip(numbers, spare, strict=True) if re.search(r"\d", "".join(cells)))
            advice = f"Name every column, and quote any value that holds {separator or ','!r}"
            raise InputError(f"row {row} of {label} has more fields than the header. {advice}")
        cells = [list(map(str.strip, column)) for column in chunk.to_numpy(object).T[list(names)].tolist()]
        if len(cells) > 1 and not any(map(all, cells)):  # alone, a column's empty row is a missing value
            used = list(map(any, zip(*cells, strict=True)))
            cells, numbers = [list(itertools.compress(column, used)) for column in cells], numbers[used]
        if len(numbers):
            pieces.append(list(map(END.join, cells)))
            rows.append(numbers)
    texts, kept = _without_remarks([END.join(v) for v in zip(*pieces, strict=True)], np.concatenate(rows), label)
    columns = {name_key(name): Column(name, t, kept, label) for name, t in zip(names.values(), texts, strict=True)}
    for column in (column for column in columns.values() if separator and "\n" in column.text):
        swallowed = column.matches(rf"(?s).*\n([^\n{separator}]*[{separator}]){{{len(names) - 1}}}.*")
        column.refuse(swallowed & column.matches(r"(?s).*\n.*\d.*"), "opens a quote that takes in later rows: close it")
    return {key: v for key, v in columns.items() if key != UNNAMED or v.text.strip(END)}, separator, legacy


def _likeness(row: Sequence[str], keys: set[str]) -> tuple[int, int, int]:
    """How much a row is like the header: the wanted names that it has, its cells with a letter, and its width."""
    return len(keys & set(map(name_key, row))), sum(bool(re.match(r"\W*[^\W\d]", cell)) for cell in row), len(row)


def _from_text(text: str, keys: set[str], label: str) -> tuple[str, list[str], Iterator[pd.DataFrame]]:
    """The separator is the one under which a row is most like the header."""
    import pandas as pd

    lines, heads = text[: 1 << 22].split("\n", EDGE_ROWS)[:EDGE_ROWS], []
    for separator in "\t;|,":
        reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
        with contextlib.suppress(csv.Error):  # an overlong cell ends the search
            for top, row in enumerate(reader):
                heads.append((separator, top, reader.line_num, row))
    separator, top, end, header = max(heads, key=lambda v: _likeness(v[3], keys), default=(",", 0, 1, []))
    width, data = max([0, *(len(v[3]) for v in heads if v[0] == separator)]) + 2, text.rstrip().encode(errors="replace")
    data = b"\n" * (top + 1) + b"".join(data.split(b"\n", end)[end:])  # the rows keep their numbers

    def chunks() -> Iterator[pd.DataFrame]:
        options = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
        try:
            stream, size = io.BytesIO(data), EDGE_ROWS + CHUNK_CELLS // width
            for chunk in pd.read_csv(stream, sep=separator, names=range(width), chunksize=size, **options):
                yield chunk.loc[top + 1 :]
        except pd.errors.ParserError as error:
            if opened := re.search(r"inside string starting at row (\d+)", str(error)):
                raise InputError(f"row {int(opened[1]) + 1} of {label} opens a quote that never closes") from error
            raise InputError(f"{label} is not a well-formed table: {str(error).strip()}") from error

    return separator if len(header) > 1 else "", header, chunks()


def _from_workbook(path: Path, keys: set[str]) -> tuple[list[str], Iterator[pd.DataFrame]]:
    """The first sheet that has the wanted names."""
    import pandas as pd

    try:
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    except Exception as error:
        raise InputError(f"{path} is not a workbook that can be read ({error}): save it again, or as CSV") from error
    heads = {
        (name, top): list(map(str, row)) for name, v in sheets.items() for top, row in enumerate(v.values[:EDGE_ROWS])
    }
    if not heads:
        raise InputError(f"{path} is empty")
    name, _ = max(heads, key=lambda place: _likeness(heads[place], keys)[0])
    top = max((top for sheet, top in heads if sheet == name), key=lambda top: _likeness(heads[name, top], keys))
    if len(sheets) > 1:
        log.info("Reading the sheet %r of %s.", name, path)
    return heads[name, top], _as_text(sheets[name].iloc[top + 1 :])


def _from_frame(frame: pd.DataFrame) -> tuple[list[str], Iterator[pd.DataFrame]]:
    """An index counts as a column, unless it only numbers the rows."""
    import pandas as pd

    frame = pd.DataFrame(frame)
    named = any(name is not None and name not in frame for name in frame.index.names)
    frame = frame.reset_index(drop=not named and (frame.index.name is not None or frame.index.dtype.kind in "iu"))
    return [UNNAMED if name == "index" and not named else str(name) for name in frame.columns], _as_text(frame)


def _as_text(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    def spell(value: object) -> str:
        value = value.total_seconds() if isinstance(value, timedelta) else value
        if isinstance(value, float):  # 1.2340 cannot be taken for thousands
            text = repr(float(value)).removesuffix(".0")
            return text + "0" * (text[-4:-3] == ".")
        return str(getattr(value, "start_time", value)).replace(END, "")

    for start in range(0, len(frame), size := CHUNK_CELLS // frame.shape[1]):
        chunk = frame.iloc[start : start + size].astype(object)
        yield chunk.where(chunk.notna(), "").map(spell)


def _without_remarks(texts: list[str], rows: np.ndarray, label: str) -> tuple[list[str], np.ndarray]:
    """Leave out units above the data, and totals and captions below it. A word that recurs is a category."""

    def is_remark(row: Sequence[str]) -> bool:
        first, text = next(((cell, text) for cell, text in zip(row, texts, strict=True) if cell), ("", ""))
        return not any(map(_VALUE.match, row)) or bool(_REMARK.match(first) and text.count(first) < 3)

    head = zip(*(text.split(END, EDGE_ROWS)[:EDGE_ROWS] for text in texts), strict=True)
    foot = zip(*(text.rsplit(END, EDGE_ROWS)[::-1][:EDGE_ROWS] for text in texts), strict=True)
    above, below = (list(itertools.takewhile(is_remark, edge)) for edge in (head, foot))
    if len(above) + len(below) >= len(rows):
        raise InputError(f"{label} has no rows of data under its header")
    if remarks := [" ".join(row).strip() for row in above + below if any(row)]:
        log.info("%d rows above or below the data are left out, such as %r.", len(remarks), remarks[0][:60])
    texts = [text.split(END, len(above))[-1].rsplit(END, len(below))[0] for text in texts]
    return texts, rows[len(above) : len(rows) - len(below)]
