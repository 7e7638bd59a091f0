"""Text from a file, whatever its encoding and line ends."""

import codecs
import logging
import unicodedata
from pathlib import Path

import charset_normalizer

from rnn_jax.errors import InputError

MAX_FILE_BYTES = 2 << 30

log = logging.getLogger(__name__)


def normalise(text: str) -> str:
    """One spelling for line ends and for accented letters."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """The file's text, without a byte-order mark and with "\\n" for line ends.

    The encoding is detected unless given.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist: check the path")
    if path.is_dir():
        raise InputError(f"{path} is a folder: give one text file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GB: give a part of it")
    data = path.read_bytes()
    if encoding is None:
        match = charset_normalizer.from_bytes(data).best()
        text, encoding = (None, "") if match is None else (str(match), match.encoding)
    else:
        try:
            text = codecs.decode(data, encoding)
        except (LookupError, UnicodeError) as error:
            raise InputError(f"{path} cannot be read as {encoding}: {error}") from error
    if not isinstance(text, str) or "\0" in text:
        raise InputError(f"{path} is not a text file. If it is text in an unusual encoding, name that with --encoding")
    if not encoding.lower().startswith(("utf", "ascii")):
        log.info("Reading %s as %s; if that is wrong, use --encoding.", path, encoding)
    text = normalise(text.removeprefix("\ufeff"))
    if not text or text.isspace():
        raise InputError(f"{path} is empty")
    return text
