"""HTTP requests that cost little CPU, since the same two cores must decode what arrives.

The usual answer, a body of stated length, is read from a kept-alive socket in two or three system
calls. Redirects, proxies, passwords and chunked bodies go to urllib.
"""

from __future__ import annotations

import base64
import functools
import http.client
import os
import re
import socket
import ssl
import struct
import time
import urllib.error
import urllib.parse
import urllib.request
from typing import NamedTuple

from gpuaug._errors import BadSample, StorageFailure
from gpuaug.storage.failures import check_size, cut_short

TIMEOUT_SECONDS = 20.0
_MOST_IDLE_CONNECTIONS = 64
_MOST_ORIGINS = 8
_LONGEST_HEAD = 1 << 16
_FIRST_READ = 1 << 18

_URL = re.compile(r"([^:]+://[^/?#]*)([^#]*)")
_NEEDS_QUOTING = re.compile(r"[^!-~]")
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) (\d{3})")
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,18})[ \t]*\r\n", re.IGNORECASE)
_HEADERS = {"User-Agent": "gpuaug", "Accept": "*/*", "Accept-Encoding": "identity"}


class Answer(NamedTuple):
    status: int
    head: bytes
    body: bytes

    def header(self, name: bytes) -> str:
        """The value of the header with this lower-case name, or an empty string."""
        start = self.head.lower().find(b"\r\n" + name + b":")
        if start < 0:
            return ""
        return self.head[start + len(name) + 3 :].partition(b"\r\n")[0].strip().decode("latin-1")


def ask(method: str, url: str, span: tuple[int, int] | None = None) -> Answer:
    """Make one request. `span` is the first and the last byte wanted."""
    match = _URL.match(url)
    assert match is not None
    prefix, target = match.groups()
    if _NEEDS_QUOTING.search(target):
        target = _NEEDS_QUOTING.sub(lambda bad: urllib.parse.quote(os.fsencode(bad[0])), target)
    if not target.startswith("/"):
        target = "/" + target
    try:
        origin = _origins.get(prefix) or _add_origin(prefix)
        answer = origin.ask_directly(method, target, span) if origin.is_plain else None
        return answer or origin.ask_urllib(method, target, span)
    except ssl.SSLCertVerificationError as error:
        raise StorageFailure(
            f"the server's certificate was rejected ({error.verify_message}). If a private "
            "authority signed it, name that authority's file in SSL_CERT_FILE."
        ) from None
    except BadSample:
        raise
    except (ValueError, http.client.InvalidURL):
        raise BadSample("this is not a valid URL. Check its host and its port.") from None
    except http.client.HTTPException as error:
        raise OSError(f"the answer was broken: {type(error).__name__}") from error


def close_idle_connections() -> None:
    while _origins:
        try:
            _origins.popitem()[1].retire()
        except KeyError:  # Another thread took the last.
            return


class _Origin:
    """One server, with its idle connections. Lists need no lock for `append` and `pop`."""

    def __init__(self, prefix: str) -> None:
        parts = urllib.parse.urlsplit(prefix)
        if not parts.hostname:
            raise ValueError("no host")
        host = parts.netloc.rpartition("@")[2].encode("idna").decode()
        self._parts = parts
        self._base = f"{parts.scheme}://{host}"
        self._address = (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))
        self._headers = "".join(f"{k}: {v}\r\n" for k, v in {"Host": host, **_HEADERS}.items())
        self._idle: list[socket.socket] = []
        self._retired = False
        self._quickest_connect = TIMEOUT_SECONDS
        has_proxy = parts.scheme in urllib.request.getproxies()
        proxied = has_proxy and not urllib.request.proxy_bypass(host)
        self.is_plain = not proxied and parts.username is None

    def retire(self) -> None:
        self._retired = True
        while connection := self._take_idle():
            connection.close()

    def _take_idle(self) -> socket.socket | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def ask_directly(self, method: str, target: str, span: tuple[int, int] | None) -> Answer | None:
        """The answer, or None if it is of a kind that is left to urllib."""
        wanted = f"Range: bytes={span[0]}-{span[1]}\r\n" if span else ""
        connection, start = self._send(f"{method} {target} HTTP/1.1\r\n{self._headers}{wanted}\r\n")
        reusable = False
        try:
            answer, reusable = self._receive(connection, start, method, span is not None)
            return answer
        finally:
            if reusable and len(self._idle) < _MOST_IDLE_CONNECTIONS:
                self._idle.append(connection)
                if self._retired:
                    self.retire()
            else:
                connection.close()

    def _send(self, request: str) -> tuple[socket.socket, bytes]:
        """A connection that took the request, and the first bytes of its answer."""
        while True:
            idle = self._take_idle()
            connection = idle or self._connect()
            try:
                connection.sendall(request.encode())
                return connection, _receive_some(connection, _FIRST_READ)
            except BaseException as error:
                connection.close()
                # Servers drop idle connections when they please, which is no failure.
                if not (idle and isinstance(error, ConnectionError | ssl.SSLError)):
                    raise

    def _receive(
        self, connection: socket.socket, data: bytes, method: str, is_part: bool
    ) -> tuple[Answer | None, bool]:
        """The answer, and whether the connection can take another request."""
        while (end := data.find(b"\r\n\r\n", 0, _LONGEST_HEAD)) < 0 and len(data) < _LONGEST_HEAD:
            data += _receive_some(connection, _FIRST_READ)
        line = _STATUS_LINE.match(data)
        if end < 0 or line is None or (status := int(line[2])) < 200 or 300 <= status < 400:
            return None, False
        head = data[: end + 2]
        if status >= 400 or (is_part and status != 206):
            return Answer(status, head, b""), False
        lowered = head.lower()
        reusable = line[1] == b"1" and b"connection: close" not in lowered
        if method == "HEAD":
            return Answer(status, head, b""), reusable and len(data) == end + 4
        length = _LENGTH.search(head)
        if length is None or b"\ntransfer-encoding:" in lowered:
            self.is_plain = False
            return None, False
        check_size(size := int(length[1]))
        start = memoryview(data)[end + 4 :]
        body = _receive_body(connection, start[:size], size)
        return Answer(status, head, body), reusable and len(start) <= size

    def _connect(self) -> socket.socket:
        connection = self._reach()
        if self._parts.scheme == "https":
            connection.settimeout(TIMEOUT_SECONDS)
            return _tls().wrap_socket(connection, server_hostname=self._address[0])
        if os.name != "posix":
            connection.settimeout(TIMEOUT_SECONDS)
            return connection
        # Python's own timeouts poll before every call. The kernel's cost nothing.
        connection.settimeout(None)
        timeout = struct.pack("ll", *divmod(round(TIMEOUT_SECONDS * 1e6), 1_000_000))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, timeout)
        return connection

    def _reach(self) -> socket.socket:
        # A server with a short backlog, such as Python's, drops a burst of connections, and the
        # kernel would wait a whole second before asking again.
        patience = max(0.02, 4 * self._quickest_connect)
        while True:
            timeout = patience if patience < 1 else TIMEOUT_SECONDS
            began = time.monotonic()
            try:
                connection = socket.create_connection(self._address, timeout)
            except TimeoutError:
                if patience >= 1:
                    raise
                patience *= 2
            else:
                self._quickest_connect = min(self._quickest_connect, time.monotonic() - began)
                return connection

    @functools.cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        return urllib.request.build_opener(urllib.request.HTTPSHandler(context=_tls()))

    def ask_urllib(self, method: str, target: str, span: tuple[int, int] | None) -> Answer:
        request = urllib.request.Request(self._base + target, headers=_HEADERS, method=method)
        if span:
            request.add_header("Range", f"bytes={span[0]}-{span[1]}")
        if self._parts.username is not None:
            login = f"{self._parts.username}:{self._parts.password or ''}"
            token = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        try:
            with self._opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                head = "".join(f"\r\n{name}: {value}" for name, value in response.headers.items())
                wanted = method == "GET" and (span is None or response.status == 206)
                body = _read_response(response) if wanted else b""
                return Answer(response.status, head.encode("latin-1", "replace"), body)
        except urllib.error.HTTPError as error:
            error.close()
            return Answer(error.code, b"", b"")
        except urllib.error.URLError as error:
            raise (error.reason if isinstance(error.reason, OSError) else error) from None


def _receive_some(connection: socket.socket, most: int, flags: int = 0) -> bytes:
    try:
        data = connection.recv(most, flags)
    except BlockingIOError:
        raise TimeoutError(f"timed out after {TIMEOUT_SECONDS:g} s") from None
    if not data:
        raise ConnectionResetError("the server hung up before its answer was complete")
    return data


def _receive_body(connection: socket.socket, start: memoryview, size: int) -> bytes:
    parts: list[bytes | memoryview] = [start]
    missing = size - len(start)
    if missing and not start and hasattr(socket, "TCP_QUICKACK"):
        # A server that sent the head alone may hold the body until that is acknowledged: 40 ms.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
    # TLS hands over one record a call, and takes no flags.
    most, flags = (size, socket.MSG_WAITALL) if connection.gettimeout() is None else (1 << 16, 0)
    while missing:
        parts.append(_receive_some(connection, min(missing, most), flags))
        missing -= len(parts[-1])
    return b"".join(parts)


def _read_response(response: http.client.HTTPResponse) -> bytes:
    check_size(expected := getattr(response, "length", None) or 0)
    parts, total = [], 0
    while part := response.read(1 << 20):
        parts.append(part)
        check_size(total := total + len(part))
    if total < expected:
        raise cut_short(total, expected)
    return b"".join(parts)


@functools.cache
def _tls_trusting(authorities: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=authorities)


def _tls() -> ssl.SSLContext:
    return _tls_trusting(os.environ.get("SSL_CERT_FILE") or None)


_origins: dict[str, _Origin] = {}


def _add_origin(prefix: str) -> _Origin:
    # A list of URLs from all over the web must not use up the descriptors.
    for oldest in list(_origins)[: -_MOST_ORIGINS + 1]:
        if (origin := _origins.pop(oldest, None)) is not None:
            origin.retire()
    return _origins.setdefault(prefix, _Origin(prefix))


if hasattr(os, "register_at_fork"):
    # Two processes that shared a connection would read each other's answers.
    os.register_at_fork(after_in_child=close_idle_connections)
