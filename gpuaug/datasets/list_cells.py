"""Splits one line of a list file into cells."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from gpuaug.datasets.files import IMAGE_EXTENSIONS
from gpuaug.datasets.text import Line
from gpuaug.storage.limits import limits

SPACE = " "
"""The delimiter that stands for any run of spaces and tabs."""

_DELIMITERS = "\t;,|"
_ENDING = rf"\.(?:{'|'.join(IMAGE_EXTENSIONS)})(?:\?[^\s\"']{{0,4096}}?)?"
NAME_END = re.compile(rf"{_ENDING}[\"'”]?(?=[\s,;|]|$)", re.IGNORECASE)
"""The end of an image's name: what tells a path with spaces in it from its label."""
_CELL_END = re.compile(rf"{_ENDING}$", re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_BACKSLASH_QUOTED = re.compile(r'"((?:\\"|[^"])*+)"')


def names_image(cell: str) -> bool:
    return _CELL_END.search(cell) is not None


def guess_delimiter(lines: list[str]) -> str:
    """What most often follows an image's name, or else what every line holds."""
    votes: Counter[str] = Counter()
    named = []
    for line in lines:
        if end := NAME_END.search(line):
            named.append(line)
            if after := line[end.end() :].rstrip(" "):
                mark = after.lstrip(" ")[0]
                votes[mark if mark in _DELIMITERS else SPACE] += 1
    if votes:
        winner = votes.most_common(1)[0][0]
        return SPACE if winner == "\t" and votes[SPACE] else winner
    rows = named or lines[len(lines) // 2 :]  # The first lines may be titles.
    return next((mark for mark in _DELIMITERS if all(mark in row for row in rows)), SPACE)


def unquoted(cell: str) -> str:
    if cell[:1] != '"':
        return cell
    if match := _QUOTED.fullmatch(cell):
        return match[1].replace('""', '"')
    match = _BACKSLASH_QUOTED.fullmatch(cell)
    return match[1].replace('\\"', '"') if match else cell


def split(line: str, delimiter: str, quotes: bool) -> list[str]:
    """The cells, trimmed. A quote that does not wrap a whole cell is a part of its text."""
    if not (quotes and '"' in line):
        if delimiter == SPACE:
            return line.split()
        return [cell.strip() for cell in line.split(delimiter)]
    return [unquoted(cell.strip()) for cell in _cell_pattern(delimiter).findall(line)]


@functools.cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    quoted = r'(?:"(?:[^"]|"")*+"|"(?:\\"|[^"])*+")'
    if delimiter == SPACE:
        return re.compile(rf"{quoted}(?=\s|$)|\S+")
    mark = re.escape(delimiter)
    return re.compile(rf"(?:^|(?<={mark}))(?: *+{quoted} *+(?={mark}|$)|[^{mark}]*)")


def with_quoted_breaks(lines: Iterable[Line], delimiter: str) -> Iterator[Line]:
    """Join the lines of a quoted cell. A quote that is not closed before the next row is text."""
    opens = re.compile(rf'(?:^|{re.escape(delimiter)}) ?"(?:[^"]|"")*+$')
    held: list[Line] = []
    length = 0
    for line in lines:
        text = line[1]
        is_next_row = held and NAME_END.search(text) and NAME_END.search(held[0][1])
        if is_next_row or (held and length > limits.max_line_length):
            yield from held
            held = []
        if held:
            held.append(line)
            length += len(text) + 1
            if text.count('"') % 2:
                yield held[0][0], "\n".join(part for _, part in held)
                held = []
        elif text.count('"') % 2 and opens.search(text):
            held, length = [line], len(text)
        else:
            yield line
    yield from held
