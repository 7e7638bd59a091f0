"""Text from a file, whatever its encoding and line ends."""

import codecs
import functools
import logging
import unicodedata
from pathlib import Path

from rnn_jax.errors import InputError

MAX_FILE_BYTES = 2 << 30
ENCODING_ADVICE = "name its encoding with --encoding, such as cp1252 for Western Windows"
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SEVEN_BIT = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext")  # their bytes are valid UTF-8, and are read as that

log = logging.getLogger(__name__)


def normalise(text: str) -> str:
    """One spelling for line ends and for accented letters."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def checked_file(path: str | Path) -> Path:
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist: check the path")
    if path.is_dir():
        raise InputError(f"{path} is a folder: give one file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GB: give a part of it")
    return path


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """A file's text, without a byte-order mark and with `"\\n"` for line ends.

    Args:
        path: the file.
        encoding: such as `"cp1252"`. It is detected unless given.
    """
    return decode(path, encoding)[0]


def decode(path: str | Path, encoding: str | None, usual: str | None = None) -> tuple[str, str | None]:
    """`read_text`, and the encoding that it used, unless that is Unicode's. A `usual` one is the only other tried."""
    import chardet

    data = checked_file(path).read_bytes()
    detect = functools.partial(chardet.detect, data, max_bytes=len(data) + 1)
    if usual:
        detect = functools.partial(detect, include_encodings=(*_UNICODE, usual), no_match_encoding=usual)
    else:
        detect = functools.partial(detect, encoding_era=chardet.EncodingEra.MODERN_WEB, exclude_encodings=_SEVEN_BIT)
    try:
        used = encoding or detect()["encoding"] or "utf-8"
        text = codecs.decode(data, used)
    except (LookupError, ValueError) as error:
        raise InputError(f"{path} is not a text file that can be read ({error}): {ENCODING_ADVICE}") from error
    if not isinstance(text, str) or "\0" in text:
        raise InputError(f"{path} is not a text file. If it is, {ENCODING_ADVICE}")
    legacy = None if used.lower().startswith(("utf", "ascii")) else used
    if legacy and not (encoding or usual):
        log.info("Reading %s as %s. If that is wrong, %s.", path, used, ENCODING_ADVICE)
    text = normalise(text.removeprefix("\ufeff"))
    if not text or text.isspace():
        raise InputError(f"{path} is empty")
    return text, legacy
