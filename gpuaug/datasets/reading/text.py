"""Bytes to text and lines."""

from __future__ import annotations

import functools
import io
import json
import os
from collections.abc import Iterator

from gpuaug._errors import BadSample
from gpuaug.codecs.limits import limits
from gpuaug.storage import read_bytes
from gpuaug.storage.failures import persist
from gpuaug.storage.sources import local
from gpuaug.storage.sources.archive_index import RangeFile

Line = tuple[int, str]
"""A line's number, from 1, and its text without the ending."""

_CHUNK = 2**20
_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def decoded(data: bytes, encoding: str | None = None) -> str:
    try:
        return data.decode(_encoding(data[:4], encoding))
    except UnicodeError as error:
        raise _not_text(error, 1) from error


def lines_in(data: bytes, encoding: str | None = None) -> Iterator[Line]:
    return _lines(io.BufferedReader(io.BytesIO(data)), encoding)


def lines_of(source: str, encoding: str | None = None) -> Iterator[Line]:
    """A file's lines. A local file is never held whole."""
    if not os.path.isfile(source):
        return lines_in(read_bytes(source), encoding)

    def read_range(start: int, count: int) -> bytes:
        return persist(functools.partial(local.read_range, start=start, count=count), source)

    file = RangeFile(read_range, persist(local.status, source).size)
    return _lines(io.BufferedReader(file, _CHUNK), encoding)


def _encoding(start: bytes, given: str | None) -> str:
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise BadSample("this is a workbook or an archive, not text. Save it as CSV, or unpack it.")
    found = json.detect_encoding(start)
    return given if given and found not in _MARKED else found


def _lines(file: io.BufferedReader, encoding: str | None) -> Iterator[Line]:
    text, number = io.TextIOWrapper(file, _encoding(file.peek(4)[:4], encoding)), 0
    try:
        while line := text.readline(limits.max_line_length + 1):
            number += 1
            line = line.removesuffix("\n")
            if len(line) > limits.max_line_length:
                found = f"line {number} has {len(line):,} characters or more"
                raise limits._exceeded("max_line_length", found)
            if "\0" in line:
                raise BadSample(
                    f"line {number}: this is binary data, or UTF-16 with no byte-order mark. "
                    "Check the file's name, or save it as UTF-8."
                )
            # Files that were joined keep their marks, and DOS ends a file with Ctrl-Z.
            yield number, line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError as error:
        raise _not_text(error, number + 1) from error


def _not_text(error: UnicodeError, first_line: int) -> BadSample:
    before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
    line = first_line + before.count(b"\n")
    return BadSample(
        f"line {line}: this is not {getattr(error, 'encoding', 'valid')} text. Save the file as "
        "UTF-8. ImageList also takes its encoding, as in encoding='cp1252'."
    )
