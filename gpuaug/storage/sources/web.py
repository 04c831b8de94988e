"""Files on HTTP servers, through urllib3's kept-alive connections."""

from __future__ import annotations

import base64
import contextlib
import functools
import gzip
import html.parser
import http.client
import io
import os
import re
import socket
import ssl
import string
import urllib.request
import zlib
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from gpuaug._errors import BadSample, StorageFailure
from gpuaug.storage.failures import Busy, check_size, shortage
from gpuaug.storage.sources import Folder, NoRanges, Status

TIMEOUT_SECONDS = 20.0
_MOST_IDLE_CONNECTIONS = 64
_MOST_SERVERS = 8
_MOST_REDIRECTS = 10

_URL = re.compile(r"([^/?#]*(?://[^/?#]*)?)/?([^#]*)")
_HEADERS = {"User-Agent": "gpuaug", "Accept": "*/*", "Accept-Encoding": "identity"}
_PATH = ":path"
"""Carries the path and query among the headers, which urllib3 hands to `_Connection` intact."""


def read(name: str, is_stamped: bool = False) -> tuple[bytes, str]:
    response, body = _ask("GET", name)
    return body, _status(response).stamp if is_stamped else ""


def read_range(name: str, start: int, count: int) -> bytes:
    response, body = _ask("GET", name, f"{start}-{start + count - 1}")
    if response.status != 206:
        raise NoRanges(
            "the server cannot send a part of a file, so its archives cannot be read in place. "
            "Download the archive first."
        )
    return body


def status(name: str) -> Status:
    # Signed URLs and small servers allow GET alone.
    head, _ = _ask("HEAD", name, tolerated=(400, 401, 403, 405, 501))
    found = _status(head) if head.status < 300 else None
    if found and found.size:
        return found
    # HEAD need not state a length, but a part of the file does. An empty file has no part.
    part, _ = _ask("GET", name, "0-0", tolerated=(416,))
    size, stamp = (0, "") if part.status == 416 else _status(part)
    return Status(size, found.stamp if found else stamp)


def _status(response: BaseHTTPResponse) -> Status:
    length = response.headers.get("content-length", "")
    if (whole := response.headers.get("content-range", "").rpartition("/")[2]).isdecimal():
        length = whole
    marks = [mark for name in ("etag", "last-modified") if (mark := response.headers.get(name))]
    stamp = " ".join([length, *marks]) if marks else ""
    return Status(int(length) if length.isdecimal() else 0, stamp)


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
    response, body = _ask("GET", base)
    if "html" not in response.headers.get("content-type", ""):
        raise NotADirectoryError
    links = _Links()
    links.feed(body.decode(errors="replace"))
    start = unquote(base)
    listing = Folder([], [], name)
    for target in links.targets:
        url = unquote(urljoin(base, target))
        child = url[len(start) :].removesuffix("/")
        is_child = url.startswith(start) and child not in ("", ".", "..") and "/" not in child
        if is_child and "?" not in target and "#" not in target:
            # Names become class names, so only what would change the URL's meaning stays quoted.
            child = re.sub(r"[%?#]", lambda mark: quote(mark[0]), child)
            (listing.folders if url.endswith("/") else listing.files).append(child)
    return listing


def _ask(
    method: str, url: str, span: str = "", tolerated: tuple[int, ...] = ()
) -> tuple[BaseHTTPResponse, bytes]:
    """The last answer to a request and its body. `span` is a range of bytes, such as "0-9"."""
    try:
        response, body = _follow(method, url, span)
    except BadSample:
        raise
    except (ValueError, http.client.InvalidURL):
        raise BadSample("this is not a valid URL. Check its host and its port.") from None
    except exceptions.HTTPError as error:
        cause = error.__cause__ or error.__context__ or error
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise StorageFailure(
                shortage(error)
                or f"the server's certificate was rejected ({cause.verify_message}). If a private "
                "authority signed it, name that authority's file in SSL_CERT_FILE."
            ) from None
        # Never the cause itself: a PermissionError, say, would pass for the server's verdict.
        raise OSError(f"{type(cause).__name__}: {cause}") from error
    if response.status >= 300 and response.status not in tolerated:
        raise _refusal(response)
    # Object stores send a file that was uploaded compressed as it is, whatever was asked for.
    encoding = response.headers.get("content-encoding", "").lower()
    if body and encoding in ("deflate", "br", "zstd"):
        raise StorageFailure(
            f"the server sent it compressed as {encoding}, unasked. Store it plain, or as gzip."
        )
    if not span and "gzip" in encoding and b"\x1f\x8b".startswith(body[:2]):
        try:
            # urllib3's decoder takes a stream that is cut short for a whole one.
            body = _read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(body)))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise OSError(f"the compressed answer was cut short or broken: {error}") from error
    return response, body


def _refusal(response: BaseHTTPResponse) -> Exception:
    status, seconds = response.status, 0.0
    said = f"the server answered HTTP {status}"
    if status in (404, 410):
        return FileNotFoundError(said)
    if status in (401, 403, 407):
        return PermissionError(said)
    if status in (408, 425, 429) or status >= 500:
        with contextlib.suppress(exceptions.InvalidHeader, ValueError, OverflowError):
            seconds = urllib3.Retry().get_retry_after(response) or 0.0
        return Busy(said, seconds)
    return BadSample(f"{said}. Check the URL.")


def _read_within_limit(file: Any) -> bytes:
    """All of a stream that may be endless."""
    parts, total = [], 0
    while part := file.read(1 << 20):
        parts.append(part)
        check_size(total := total + len(part))
    return b"".join(parts)


def close_idle_connections() -> None:
    while _managers:
        with contextlib.suppress(KeyError):  # Another thread took it.
            pools = _managers.popitem()[1].pools
            for key in pools.keys():  # noqa: SIM118 - It cannot be iterated.
                pools[key].close()
    _server.cache_clear()


def _follow(method: str, url: str, span: str) -> tuple[BaseHTTPResponse, bytes]:
    """urllib3's own redirects would keep to the first server's proxy."""
    headers = {**_HEADERS, "Range": f"bytes={span}"} if span else _HEADERS
    logins: dict[tuple[str, str, int], dict[str, str]] = {}
    for _ in range(_MOST_REDIRECTS + 1):
        prefix, path = _URL.findall(url)[0]
        server = _server(prefix)
        login = logins[server.origin] = server.login or logins.get(server.origin, {})
        path = quote(os.fsencode(path), string.punctuation)
        sent = {**headers, **login, _PATH: path}
        try:
            response = _send(server, method, sent)
        except (exceptions.ProtocolError, exceptions.ClosedPoolError):
            # Either end may drop an idle connection just as it is taken.
            response = _send(server, method, sent)
        body = _body(response, bool(span))
        if not (location := response.get_redirect_location()):
            break
        url = urljoin(url, quote(location, string.punctuation, "latin-1"))
    return response, body


def _body(response: BaseHTTPResponse, is_part: bool) -> bytes:
    """Empty for a refusal, and for a whole file where a part was asked for."""
    try:
        if response.get_redirect_location():
            response.read(1 << 16)  # Once read out, its connection can be kept.
        if response.status >= 300 or (is_part and response.status != 206):
            return b""
        check_size(response.length_remaining or 0)
        body = _read_within_limit(response)
        if not body and response.length_remaining is None and not response.chunked:
            raise ConnectionResetError("the answer was cut short")
        return body
    finally:
        response.close()
        response.release_conn()


def _send(server: _Server, method: str, headers: dict[str, str]) -> BaseHTTPResponse:
    return _manager(server.proxy, server.origin[0]).urlopen(
        method,
        server.root,
        headers=headers,
        timeout=TIMEOUT_SECONDS,
        retries=False,
        redirect=False,
        preload_content=False,
        decode_content=False,
    )


class _Server(NamedTuple):
    origin: tuple[str, str, int]
    root: str
    login: dict[str, str]
    proxy: str | None


@functools.lru_cache(256)
def _server(prefix: str) -> _Server:
    parts = urlsplit(prefix)
    if not parts.hostname or parts.scheme not in _POOLS:
        raise ValueError("no HTTP server")
    host = parts.netloc.rpartition("@")[2].encode("idna").decode()
    proxy = urllib.request.getproxies().get(parts.scheme)
    return _Server(
        (parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)),
        f"{parts.scheme}://{host}/",
        _login(prefix, "Authorization"),
        proxy if proxy and not urllib.request.proxy_bypass(host) else None,
    )


def _login(url: str, header: str) -> dict[str, str]:
    parts = urlsplit(url)
    if parts.username is None:
        return {}
    login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return {header: f"Basic {base64.b64encode(login).decode()}"}


_managers: dict[tuple[str | None, ssl.SSLContext | None], urllib3.PoolManager] = {}


def _manager(proxy: str | None, scheme: str) -> urllib3.PoolManager:
    tls = _tls(os.environ.get("SSL_CERT_FILE") or None) if scheme == "https" else None
    if manager := _managers.get((proxy, tls)):
        return manager
    options: dict[str, Any] = {"maxsize": _MOST_IDLE_CONNECTIONS, "ssl_context": tls}
    if proxy is None:
        manager = urllib3.PoolManager(_MOST_SERVERS, **options)
    else:
        url = proxy if "://" in proxy else f"http://{proxy}"
        try:
            options["proxy_headers"] = _login(url, "Proxy-Authorization")
            manager = urllib3.ProxyManager(url, _MOST_SERVERS, **options)
        except ValueError:
            raise StorageFailure(
                f"{scheme}_proxy names no HTTP proxy. Set it as in http://host:3128, or unset it."
            ) from None
    manager.pool_classes_by_scheme = _POOLS
    return _managers.setdefault((proxy, tls), manager)


@functools.cache
def _tls(authorities: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=authorities)


class _FinalResponse(http.client.HTTPResponse):
    def begin(self) -> None:
        """Pass over interim replies, of which the base class knows only 100."""
        super().begin()
        while self.status < 200:
            self.headers = None  # type: ignore[assignment]
            super().begin()


class _Connection(urllib3.connection.HTTPConnection):
    response_class = _FinalResponse

    def request(
        self, method: str, url: str, body: Any = None, headers: Any = None, **options: Any
    ) -> None:
        """Take the path as it stands: urllib3 would respell a URL, and so void its signature."""
        headers = dict(headers)
        super().request(method, url + headers.pop(_PATH), body, headers, **options)
        if self.sock and hasattr(socket, "TCP_QUICKACK"):
            # A server that sends the head alone may hold the body until that is acknowledged.
            self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


class _TlsConnection(_Connection, urllib3.connection.HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


_POOLS: dict[str, Any] = {"http": _Pool, "https": _TlsPool}
_inherited: list[urllib3.PoolManager] = []


def _leave_connections_to_the_parent() -> None:
    """Sharing one would mix the answers. Closing takes locks that a lost thread may hold."""
    _inherited.extend(_managers.values())
    _managers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_connections_to_the_parent)
