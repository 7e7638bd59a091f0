"""Writing a file whole, and showing a user's text as text."""

import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

PARTIAL = ".partial"

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def write_whole(path: str | Path, data: bytes) -> None:
    """If it fails, the file that was there stays as it was."""
    path = Path(os.path.realpath(path))
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error


def printable(text: str) -> str:
    """With the characters that a terminal would obey spelled out, such as \\x1b. Tabs and line ends stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """As plain text, with the first column flush left and the others flush right."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(name, justify="right" if k else "left") for k, name in enumerate(header))
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*row)
    console = Console(
        file=(text := io.StringIO()), width=1 << 16, markup=False, emoji=False, color_system=None, force_jupyter=False
    )
    console.print(grid)
    return text.getvalue().rstrip("\n")
