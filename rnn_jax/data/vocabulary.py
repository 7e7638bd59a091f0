"""Tokens and their ids."""

import functools
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

type Unit = Literal["char", "word"]

UNKNOWN = "<unk>"
LINE_END = "<eos>"
_PIECE = 1 << 20  # characters handled at once, so that a long text needs no long temporaries
_SPACE = re.compile(r"\s")


def _pieces(text: str, unit: Unit) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + _PIECE
        if unit == "word":
            space = _SPACE.search(text, end)
            end = space.end() if space else len(text)
        yield text[start:end]
        start = end


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _words(text: str) -> list[str]:
    return text.replace("\n", f" {LINE_END} ").split()


@dataclass(frozen=True)
class Vocabulary:
    """Characters, or words split at white space with `<eos>` for a line's end. Id 0 is `<unk>`, for any other token.

    Args:
        tokens: the tokens in the order of their ids, with `<unk>` first.
        unit: `"char"` or `"word"`.
    """

    tokens: tuple[str, ...]
    unit: Unit = "char"

    @classmethod
    def build(cls, text: str, unit: Unit = "char", max_size: int | None = None) -> Vocabulary:
        """The vocabulary of a text's tokens, most frequent first.

        Args:
            text: the text whose tokens are counted.
            unit: `"char"` or `"word"`.
            max_size: the most tokens to keep, `<unk>` included. By default all.
        """
        counts: Counter[str] = Counter()
        for piece in _pieces(text, unit):
            if unit == "word":
                counts.update(_words(piece))
            else:
                seen = np.bincount(_code_points(piece))
                counts.update({chr(code): int(seen[code]) for code in np.flatnonzero(seen)})
        del counts[UNKNOWN]
        return cls((UNKNOWN, *sorted(counts, key=lambda token: (-counts[token], token)))[:max_size], unit)

    def __len__(self) -> int:
        """The number of tokens, `<unk>` included."""
        return len(self.tokens)

    def encode(self, text: str) -> np.ndarray:
        """A text's ids [length], in the smallest unsigned type that holds them.

        Args:
            text: the text to split into tokens.
        """
        pieces = _pieces(text, self.unit)
        parts = (self.ids(_words(p)) if self.unit == "word" else self._by_code_point[_code_points(p)] for p in pieces)
        return np.concatenate([self.ids([]), *parts])

    def ids(self, tokens: Iterable[str]) -> np.ndarray:
        """The ids [length] of tokens, in the smallest unsigned type that holds them.

        Args:
            tokens: characters or words that are already split. An unknown one gets 0.
        """
        index = self._index
        return np.array([index.get(token, 0) for token in tokens], np.min_scalar_type(len(self)))

    def decode(self, ids: Iterable[int]) -> str:
        """The text that ids stand for. Words are joined by spaces, and `<eos>` becomes a line's end.

        Args:
            ids: an array or a list, [length].
        """
        tokens = [self.tokens[i] for i in np.asarray(ids).tolist()]
        if self.unit == "char":
            return "".join(tokens)
        return re.sub(f" ?{LINE_END} ?", "\n", " ".join(tokens))

    def count(self, ids: np.ndarray) -> np.ndarray:
        """How often each id occurs, [vocabulary size].

        Args:
            ids: an encoded text, [length].
        """
        counts = np.zeros(len(self), np.int64)
        for start in range(0, len(ids), _PIECE):
            counts += np.bincount(ids[start : start + _PIECE], minlength=len(self))
        return counts

    @functools.cached_property
    def _index(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.tokens)}

    @functools.cached_property
    def _by_code_point(self) -> np.ndarray:
        table = np.zeros(sys.maxunicode + 1, np.min_scalar_type(len(self)))
        table[[ord(token) for token in self.tokens[1:]]] = np.arange(1, len(self))
        return table
