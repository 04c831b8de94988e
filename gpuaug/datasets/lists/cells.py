"""Splits one line of a list file into cells."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from gpuaug._errors import BadSample
from gpuaug.codecs.limits import limits
from gpuaug.datasets.findings import shown
from gpuaug.datasets.reading.files import IMAGE_EXTENSIONS
from gpuaug.datasets.reading.text import Line

SPACE = " "
"""The delimiter that stands for any run of spaces and tabs."""

_DELIMITERS = "\t;,|"
_ENDING = rf"\.(?:{'|'.join(IMAGE_EXTENSIONS)})(?:\?[^\s\"']{{0,4096}}?)?"
NAME_END = re.compile(rf"{_ENDING}[\"'”]?(?=[\s,;|]|$)", re.IGNORECASE)
"""The end of an image's name: what tells a path with spaces in it from its label."""
_CELL_END = re.compile(rf"{_ENDING}$", re.IGNORECASE)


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
    cells = _csv_cells(cell, ",") if cell[:1] == cell[-1:] == '"' else []
    return cells[0] if len(cells) == 1 else cell


def split(line: str, delimiter: str, quotes: bool) -> list[str]:
    """The cells, trimmed. A quote that does not wrap a whole cell is a part of its text."""
    quotes = quotes and '"' in line
    if quotes and (cells := _csv_cells(_without_tabs(line, delimiter).strip(SPACE), delimiter)):
        # Spaces inside quotes are a part of the cell.
        return [c if '"' + c.replace('"', '""') + '"' in line else c.strip() for c in cells]
    cells = line.split() if delimiter == SPACE else [cell.strip() for cell in line.split(delimiter)]
    return list(map(unquoted, cells)) if quotes else cells


def _without_tabs(line: str, delimiter: str) -> str:
    """`csv` takes one delimiter, so tabs between cells become spaces where either may part them."""
    if delimiter != SPACE:
        return line
    parts = line.split('"')
    parts[::2] = [part.replace("\t", SPACE) for part in parts[::2]]
    return '"'.join(parts)


def _csv_cells(text: str, delimiter: str) -> list[str]:
    """Empty if the quotes are not CSV's, even allowing for padding and for backslash escapes."""
    unpadded = re.sub(f'" +(?={re.escape(delimiter)})', '"', text)
    for form in (text, unpadded, unpadded.replace('\\"', '""')):
        try:
            return next(csv.reader([form], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            if "limit" in str(error):
                raise BadSample(
                    f"{shown(text)} has a cell of over {csv.field_size_limit():,} characters. If "
                    "that is expected, raise csv.field_size_limit()."
                ) from None
    return []


def with_quoted_breaks(lines: Iterable[Line], delimiter: str) -> Iterator[Line]:
    """Join the lines of a quoted cell. A quote that is not closed before the next row is text."""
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
        elif text.count('"') % 2 and _csv_cells(text + '\n"', delimiter):
            held, length = [line], len(text)
        else:
            yield line
    yield from held
