"""Pictures, a loopback server and a failing drive for the storage tests."""

import contextlib
import errno
import functools
import http.server
import io
import os
import select
import socket
import threading
import time

import numpy as np
import PIL.Image
import pytest

from gpuaug.codecs.types import Reading
from gpuaug.storage import failures
from gpuaug.storage.sources import reading as sources

RGB, LABELS, UNCHANGED = Reading("RGB"), Reading("labels"), Reading("unchanged")


def noise(seed, shape=(24, 32, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def encode(pixels, kind="PNG", **options):
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def write_images(folder, count, shape=(24, 32, 3), kind="PNG"):
    """Paths of files whose pixels are `noise(0)`, `noise(1)` and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.{kind.lower()}" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(encode(noise(number, shape), kind))
    return [str(path) for path in paths]


def pixels_of(store, source, reading=RGB):
    return store.request(source, reading).open().patch().pixels


def one_pass(store, paths, reading=RGB):
    requests = [store.request(path, reading) for path in paths]
    return [request.open().patch().pixels for request in requests]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def read_threads():
    return {thread for thread in threading.enumerate() if thread.name == "gpuaug-read"}


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves a folder, with ranges. `server.script` lists answers to give instead, in turn.

    Once those are spent, `server.rule` may give one for a method and a target.
    """

    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        self.server.connections += 1

    def finish(self):
        self.server.hung_up += 1
        super().finish()

    def send_head(self):
        self.server.requests.append((self.command, self.path, self.headers))
        script = self.server.script
        step = script.pop(0) if script else self.server.rule(self.command, self.path)
        if isinstance(step, int):
            return self.send_error(step)
        if step is not None:
            self.wfile.write(step)
            self.close_connection = True
            return None
        path = self.translate_path(self.path)
        if not (self.server.has_ranges and "Range" in self.headers and os.path.isfile(path)):
            return super().send_head()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(path, "rb") as file:
            whole = file.read()
        part = whole[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(part)))
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(whole)}")
        self.send_header("Last-Modified", self.date_time_string(os.path.getmtime(path)))
        self.end_headers()
        return io.BytesIO(part)

    def do_CONNECT(self):
        """Act as a proxy, to another server on this machine."""
        self.server.requests.append((self.command, self.path, self.headers))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.connection: far, far: self.connection}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, directory=str(folder)))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.script = [], []
        self.connections = self.hung_up = 0
        self.rule = lambda method, target: None
        self.has_ranges = True

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.

    def count(self, method):
        return sum(request[0] == method for request in self.requests)


@contextlib.contextmanager
def serving(folder, tls=None):
    with Server(folder) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            sources.close_idle_connections()
            server.shutdown()
            thread.join()


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as running:
        yield running


class Drive:
    """Makes a folder behave like a mounted drive: opening a file in it can fail, lag or hang."""

    def __init__(self, folder):
        self.folder = str(folder)
        self.failures = {}
        self.errno = errno.EIO
        self.delay = 0
        self.gate = threading.Event()
        self.gate.set()
        self.opened = []
        self._open = os.open

    def open(self, path, *arguments, **options):
        if isinstance(path, str) and path.startswith(self.folder):
            self.opened.append(path)
            self.gate.wait()
            if self.delay:
                time.sleep(self.delay)
            if self.failures.get(path, 0) > 0:
                self.failures[path] -= 1
                raise OSError(self.errno, os.strerror(self.errno), path)
        return self._open(path, *arguments, **options)


@pytest.fixture
def drive(tmp_path, monkeypatch):
    mounted = Drive(tmp_path / "drive")
    monkeypatch.setattr(os, "open", mounted.open)
    yield mounted
    mounted.gate.set()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(failures, "PAUSES", (0.001,) * len(failures.PAUSES))
