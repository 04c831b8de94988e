"""Bytes to lines, JSON, XML, YAML and numbers, within `gpuaug.limits`."""

from __future__ import annotations

import codecs
import functools
import io
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs.limits import limits
from gpuaug.datasets.findings import shown
from gpuaug.storage import read_bytes
from gpuaug.storage.failures import persist
from gpuaug.storage.sources import local
from gpuaug.storage.sources.archive_index import RangeFile

Line = tuple[int, str]
"""A line's number, from 1, and its text without the ending."""

_CHUNK = 2**20
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]{0,99}encoding\s*=\s*["']([\w.-]+)""")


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


def parse_json(text: str, object_hook: Callable[[dict[str, Any]], Any]) -> Any:
    _check_depth(_json_depth(text))
    try:
        return json.loads(text, object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise BadSample(
            f"line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). "
            "Mend it, or export or download the file again."
        ) from None
    except BadSample:
        raise
    except (ValueError, RecursionError) as error:
        raise BadSample(f"this JSON cannot be read ({error}). Export it again.") from error


def _json_depth(text: str) -> int:
    if "\\" in text:
        text = text.replace("\\\\", "").replace('\\"', "")
    parts = (text[start : start + 2**22] for start in range(0, len(text), 2**22))
    structure = b"".join(
        part.encode("ascii", "ignore").translate(None, _NOT_STRUCTURE) for part in parts
    )
    marks = np.frombuffer(structure, np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(is_quote | np.logical_xor.accumulate(is_quote))]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.where(opens, 1, -1).cumsum().max(initial=0))


def _check_depth(depth: int) -> None:
    if depth > limits.max_nesting:
        raise limits._exceeded("max_nesting", f"the file nests {depth:,} levels deep")


def parse_xml(data: bytes) -> Element:
    """The root element, with every tag in lower case and without its namespace."""
    from defusedxml import DefusedXmlException, ElementTree

    text = decoded(data, _xml_encoding(data))
    body, depth = text.lstrip(), 0
    try:
        for event, element in ElementTree.iterparse(io.StringIO(body), ("start", "end")):
            depth += 1 if event == "start" else -1
            _check_depth(depth)
            element.tag = element.tag.rpartition("}")[2].lower()
    except DefusedXmlException:
        raise BadSample(
            "the file declares XML entities, which can expand without bound or read other files, "
            "and so are refused. Remove its <!ENTITY> lines and write their values out."
        ) from None
    except ElementTree.ParseError as error:
        line = error.position[0] + text[: len(text) - len(body)].count("\n")
        cause = str(error).partition(":")[0]
        raise BadSample(f"line {line}: this is not valid XML ({cause}). Mend the file.") from None
    return element


def _xml_encoding(data: bytes) -> str | None:
    declared = _DECLARED_ENCODING.match(data)
    try:
        name = codecs.lookup(declared[1].decode()).name if declared else "utf"
        b"a".decode(name, "ignore")  # Some codecs are not for text.
    except (LookupError, UnicodeError):
        return None
    # A declaration that is legible as ASCII is not in the UTF-16 that Windows programs claim.
    return None if name.startswith(("utf", "ascii")) else name


def parse_yaml(data: bytes) -> Any:
    """Every value stays text, so that a class named `no` or `007` keeps its name."""
    import yaml

    text, depth = decoded(data), 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            _check_depth(depth)
        return yaml.load(text, yaml.BaseLoader)
    except BadSample:
        raise
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}: " if mark else ""
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise BadSample(f"{place}this is not valid YAML ({cause}). Mend the file.") from None


def number(value: Any, what: str) -> float:
    """A finite number from a document, which may hold it as text with a decimal comma."""
    if isinstance(value, str) and not re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", value):
        value = value.replace(",", ".")
    try:
        if math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    found = "missing" if value is None else shown(value)
    raise BadSample(f"{what} is {found}, but must be a plain number. Mend it.")


def whole_number(value: Any, what: str) -> int:
    result = number(value, what)
    if result % 1 or not 0 <= result < 2**53:
        raise BadSample(f"{what} is {shown(value)}, but must be a whole number from 0. Mend it.")
    return int(result)


def side_length(value: Any, what: str) -> int:
    """An image's height or width, or 0 where the exporter did not know it and wrote -1 or none."""
    return 0 if number(value or 0, what) <= 0 else min(whole_number(value, what), 2**31)
