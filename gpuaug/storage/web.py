"""Files on HTTP servers."""

from __future__ import annotations

import html.parser
import re
import urllib.parse
import zlib

from gpuaug._errors import BadSample, Misuse
from gpuaug.storage.failures import check_size
from gpuaug.storage.http_client import Answer, ask
from gpuaug.storage.limits import limits
from gpuaug.storage.places import Folder, Status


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
        raise OSError(said)
    raise BadSample(f"{said}. Check the URL.")


def _content(answer: Answer) -> bytes:
    # Object stores send a file that was uploaded compressed as it is, whatever was asked for.
    if not answer.body.startswith(b"\x1f\x8b") or "gzip" not in answer.header(b"content-encoding"):
        return answer.body
    try:
        data = zlib.decompressobj(31).decompress(answer.body, limits.max_file_bytes + 1)
    except zlib.error as error:
        raise OSError(f"the compressed answer was broken: {error}") from error
    check_size(len(data))
    return data


def _status(answer: Answer) -> Status:
    length = answer.header(b"content-length")
    marks = [mark for name in (b"etag", b"last-modified") if (mark := answer.header(name))]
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
    answer = ask("HEAD", name)
    # Signed URLs and small servers allow GET alone.
    if answer.status in (400, 403, 405, 501):
        answer = ask("GET", name, (0, 0))
        size, stamp = _status(_checked(answer))
        if (total := answer.header(b"content-range").rpartition("/")[2]).isdecimal():
            return Status(int(total), stamp and f"{total} {stamp.partition(' ')[2]}")
        return Status(size, stamp)
    return _status(_checked(answer))


def exists(name: str) -> bool:
    status(name)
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
    answer = _checked(ask("GET", name.rstrip("/") + "/"))
    if "html" not in answer.header(b"content-type"):
        raise NotADirectoryError
    links = _Links()
    links.feed(_content(answer).decode(errors="replace"))
    base = name.rstrip("/") + "/"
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
