"""Bytes to text and lines, however an editor saved them."""

from __future__ import annotations

import codecs
import functools
import os
import re
from collections.abc import Iterable, Iterator

from gpuaug._errors import BadSample
from gpuaug.storage import local, read_bytes
from gpuaug.storage.failures import persist
from gpuaug.storage.limits import limits

Line = tuple[int, str]
"""A line's number, from 1, and its text without the ending."""

_CHUNK = 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LINE_END = re.compile(r"\r{0,2}\n|\r")


def encoding_of(start: bytes, default: str | None = None) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[:4096:2].count(0), start[1:4096:2].count(0)
    if max(even, odd) > len(start[:4096]) // 8 and not (default or "").lower().startswith("utf"):
        return "utf-16-le" if odd > even else "utf-16-be"
    return default or "utf-8"


def decoded(data: bytes, encoding: str | None = None) -> str:
    return "".join(_decoded_chunks([data], encoding))


def lines_in(data: bytes) -> Iterator[Line]:
    return _lines(_decoded_chunks([data], None))


def lines_of(source: str, encoding: str | None = None) -> Iterator[Line]:
    """A file's lines. A local file is never held whole."""
    return _lines(_decoded_chunks(_chunks(source), encoding))


def _chunks(source: str) -> Iterator[bytes]:
    if not os.path.isfile(source):
        data = read_bytes(source)
        yield from (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))
        return
    start = 0
    while chunk := persist(functools.partial(local.read_range, start=start, count=_CHUNK), source):
        start += len(chunk)
        yield chunk


def _decoded_chunks(chunks: Iterable[bytes], encoding: str | None) -> Iterator[str]:
    decoder, line = None, 1
    try:
        for chunk in chunks:
            if decoder is None:
                _refuse_workbook(chunk)
                encoding = encoding_of(chunk, encoding)
                decoder = codecs.getincrementaldecoder(encoding)()
            text = decoder.decode(chunk)
            line += text.count("\n")
            yield text
        if decoder is not None:
            decoder.decode(b"", final=True)
    except UnicodeError as error:
        before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
        line += before.count(b"\n")
        raise BadSample(
            f"line {line}: this is not {encoding} text. Save the file as UTF-8. "
            "ImageList also takes its encoding, as in encoding='cp1252'."
        ) from error


def _refuse_workbook(start: bytes) -> None:
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise BadSample("this is a workbook or an archive, not text. Save it as CSV, or unpack it.")


def _lines(texts: Iterable[str]) -> Iterator[Line]:
    number, rest = 0, ""
    for text in texts:
        text = rest + text
        held = "\r" if text.endswith("\r") else ""  # Its "\n" may start the next chunk.
        body = text.removesuffix(held)
        *whole, rest = _LINE_END.split(body) if "\r" in body else body.split("\n")
        for line in whole:
            number += 1
            yield number, _checked(line, number)
        _checked(rest, number + 1)
        rest += held
    # DOS ends a file with Ctrl-Z.
    if rest := _checked(rest, number + 1).rstrip("\r\x1a"):
        yield number + 1, rest


def _checked(line: str, number: int) -> str:
    if len(line) > limits.max_line_length:
        raise limits._exceeded(
            "max_line_length", f"line {number} has {len(line):,} characters or more"
        )
    if "\0" in line:
        raise BadSample(f"line {number}: this is binary data, not text. Check the file's name.")
    return line.lstrip("\ufeff")  # Files that were joined keep their marks.
