"""Files on HTTP servers."""

from __future__ import annotations

import gzip
import html.parser
import io
import re
import urllib.parse
import zlib

import urllib3

from gpuaug._errors import BadSample, Misuse
from gpuaug.storage.failures import Busy
from gpuaug.storage.sources.http_client import Answer, ask, read_within_limit
from gpuaug.storage.sources.places import Folder, Status

_NO_SUCH_PART = 416


def _checked(answer: Answer) -> Answer:
    status = answer.status
    if status < 300:
        return answer
    said = f"the server answered HTTP {status}"
    if status in (404, 410):
        raise FileNotFoundError(said)
    if status in (401, 403, 407):
        raise PermissionError(said)
    if status in (408, 425, 429) or status >= 500:
        raise Busy(said, _wait_asked_for(answer))
    raise BadSample(f"{said}. Check the URL.")


def _wait_asked_for(answer: Answer) -> float:
    try:
        return urllib3.Retry().parse_retry_after(answer.headers.get("retry-after", "0"))
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0.0


def _content(answer: Answer) -> bytes:
    # Object stores send a file that was uploaded compressed as it is, whatever was asked for.
    is_packed = "gzip" in answer.headers.get("content-encoding", "")
    if not (is_packed and b"\x1f\x8b".startswith(answer.body[:2])):
        return answer.body
    try:
        # urllib3's decoder takes a stream that is cut short for a whole one.
        return read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(answer.body)))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise OSError(f"the compressed answer was cut short or broken: {error}") from error


def _status(answer: Answer) -> Status:
    length = answer.headers.get("content-length", "")
    if (whole := answer.headers.get("content-range", "").rpartition("/")[2]).isdecimal():
        length = whole
    marks = [mark for name in ("etag", "last-modified") if (mark := answer.headers.get(name))]
    stamp = " ".join([length, *marks]) if marks else ""
    return Status(int(length) if length.isdecimal() else 0, stamp)


def read(name: str) -> bytes:
    return _content(_checked(ask("GET", name)))


def read_stamped(name: str) -> tuple[bytes, str]:
    answer = _checked(ask("GET", name))
    return _content(answer), _status(answer).stamp


def read_range(name: str, start: int, count: int) -> bytes:
    answer = _checked(ask("GET", name, (start, start + count - 1)))
    if answer.status != 206:
        raise Misuse(
            "the server cannot send a part of a file, so its archives cannot be read in place. "
            "Download the archive first."
        )
    return answer.body


def status(name: str) -> Status:
    found = _status(_head(name))
    if found.size:
        return found
    # HEAD need not state a length, but a part of the file does.
    part = ask("GET", name, (0, 0))
    return (
        found if part.status == _NO_SUCH_PART else found._replace(size=_status(_checked(part)).size)
    )


def _head(name: str) -> Answer:
    answer = ask("HEAD", name)
    # Signed URLs and small servers allow GET alone.
    return _checked(ask("GET", name, (0, 0)) if answer.status in (400, 403, 405, 501) else answer)


def exists(name: str) -> bool:
    _head(name)
    return True


class _Links(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: set[str] = set()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.add(target)


def folder(name: str) -> Folder:
    """The links of an index page that lead to its own children."""
    if "?" in name:  # A child's name would land in the query.
        raise NotADirectoryError
    base = name.rstrip("/") + "/"
    answer = _checked(ask("GET", base))
    if "html" not in answer.headers.get("content-type", ""):
        raise NotADirectoryError
    links = _Links()
    links.feed(_content(answer).decode(errors="replace"))
    start = urllib.parse.unquote(base)
    listing = Folder([], [], name)
    for target in links.targets:
        url = urllib.parse.unquote(urllib.parse.urljoin(base, target))
        child = url[len(start) :].removesuffix("/")
        is_child = url.startswith(start) and child not in ("", ".", "..") and "/" not in child
        if is_child and "?" not in target and "#" not in target:
            # Names become class names, so only what would change the URL's meaning stays quoted.
            child = re.sub(r"[%?#]", lambda mark: urllib.parse.quote(mark[0]), child)
            (listing.folders if url.endswith("/") else listing.files).append(child)
    return listing
