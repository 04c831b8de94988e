"""JSON, XML and YAML, parsed within `gpuaug.limits`."""

from __future__ import annotations

import codecs
import io
import json
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.codecs.limits import limits
from gpuaug.datasets.findings import shown
from gpuaug.datasets.reading.text import decoded

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]{0,99}encoding\s*=\s*["']([\w.-]+)""")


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
