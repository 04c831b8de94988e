"""Cells that hold several classes, and how to tell them from names of several words."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import islice

import numpy as np

from gpuaug.datasets.base import class_name
from gpuaug.datasets.packed import Blobs

# A bar, a mark with no space after it, or a list as Python prints it.
_JOINED = re.compile(r"""\w ?\| ?\w|\w;\w|[^\W\d_],[^\W\d_]|^\[.+,.+\]$""")
_TITLE = re.compile(r"(?i)(?:.*[_ ])?(?:tags|genres|attributes|keywords)")
_WORD = re.compile("[^ |;,+/&]+")
_MOST_TEXTS = 20_000
_OF_PHRASES = frozenset({"and", "in", "of", "on", "the", "to", "with"})


class MultiHot(Blobs):
    """Holds each row's class numbers, and gives 1 at each of them and 0 elsewhere."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def _item(self, index: int) -> np.ndarray:
        row = np.zeros(self._width, np.float32)
        row[np.frombuffer(super()._item(index), np.int32)] = 1
        return row


def names_in(texts: Collection[str], classes: set[str]) -> dict[str, set[str]]:
    """Each cell's names. Spaces part them, unless a mark does anywhere, as in "No Finding|Mass"."""
    # A spreadsheet may end each row with its separator.
    plain = {text: class_name(text).rstrip(",; ") for text in texts}
    mark = "[|;,]" if any(re.search(r"[|;,]|^\['", text) for text in plain.values()) else " "

    def names(text: str) -> set[str]:
        if text in classes and not classes >= set(re.split(mark, text)):
            return {text}
        return {part.strip(" '\"") for part in re.split(mark, text.strip("[]"))} - {""}

    return {text: names(plain[text]) for text in texts}


def made_of_others(names: Collection[str]) -> list[str]:
    """The names of several words, each of which is a name too."""
    known, words = set(names), {name: set(_WORD.findall(name)) for name in names}
    return [name for name, own in words.items() if len(own) > 1 and own <= known]


def joined_label(labels: Iterable[str], title: str, *, is_text: bool) -> str | None:
    """A label that shows the list to be multi-label, if there is cause to think so.

    "golden retriever" and "haze water" look alike, so it is the labels as a whole that tell.
    """
    labels = islice(labels, _MOST_TEXTS) if is_text else dict.fromkeys(labels)
    counts = Counter(map(class_name, labels))
    marked = list(filter(_JOINED.search, counts))
    if marked and (not is_text or 2 * len(marked) >= len(counts)):
        return marked[0]
    # Tags recur, where transcriptions and captions hardly do.
    if is_text and 2 * len(counts) > counts.total() and not _TITLE.fullmatch(title):
        return None
    words = {label: frozenset(_WORD.findall(label)) for label in counts}
    several = [label for label in counts if len(words[label]) > 1]
    if not several or _TITLE.fullmatch(title):
        return next(iter(several), None)
    # However few rows have several classes, each of those is a label elsewhere.
    if 2 * len(made := made_of_others(counts)) >= len(several):
        return made[0]
    sets, shared = set(words.values()), _without_own_words(list(words.values()))

    def is_joined(own: frozenset[str]) -> bool:
        is_extension = any(own - {word} in sets for word in own)
        is_tags = "".join(own).isdecimal() or is_extension or own in shared
        return is_tags and _OF_PHRASES.isdisjoint(map(str.lower, own))

    joined = [label for label in several if is_joined(words[label])]
    return max(joined, key=len) if 2 * len(joined) >= len(counts) else None


def _without_own_words(sets: list[frozenset[str]]) -> set[frozenset[str]]:
    """Those that only recombine each other's words. A name has some word that sets it apart."""
    while True:
        uses = Counter(word for words in sets for word in words)
        rest = [words for words in sets if all(uses[word] > 1 for word in words)]
        if len(rest) == len(sets):
            return set(rest)
        sets = rest
