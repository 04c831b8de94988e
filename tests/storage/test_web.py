import base64
import gzip
import os
import shutil
import socket
import ssl
import subprocess
import traceback

import fsspec.config
import pytest

from gpuaug._errors import BadSample, StorageFailure
from gpuaug.storage import exists, http_client, list_files, read_bytes
from gpuaug.storage.limits import limits
from tests.storage.helpers import noise, serving

BODY = noise(0, 700_000).tobytes()
OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture
def url(server, tmp_path):
    (tmp_path / "a.bin").write_bytes(BODY)
    return f"{server.url}/a.bin"


def test_one_connection_serves_many_files(server, url, tmp_path):
    (tmp_path / "my café.bin").write_bytes(b"")
    for _ in range(3):
        assert read_bytes(url) == BODY
        assert read_bytes(f"{server.url}/my café.bin") == b""
        assert read_bytes(f"{server.url}/my%20caf%C3%A9.bin#part") == b""
    assert server.connections == 1


@pytest.mark.parametrize(
    "failure",
    [
        500,
        503,
        429,
        b"",
        b"HTTP/1.1 200",
        b"nonsense\r\n\r\n",
        OK + b"Content-Length: 9\r\n\r\nhalf",
    ],
)
def test_passing_failures_are_retried_and_lasting_ones_named(server, url, failure):
    server.script += [failure] * 2
    assert read_bytes(url) == BODY
    server.script += [failure] * 100
    with pytest.raises(StorageFailure) as caught:
        read_bytes(url)
    assert caught.value.source == url


@pytest.mark.parametrize(
    ("status", "kind"), [(404, BadSample), (400, BadSample), (403, StorageFailure)]
)
def test_refusals_are_not_retried(server, url, status, kind):
    server.script.append(status)
    with pytest.raises(BadSample) as caught:
        read_bytes(url)
    assert type(caught.value) is kind
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "answer",
    [
        OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nhello",
        b"HTTP/1.0 200 OK\r\ncontent-LENGTH:5\r\n\r\nhello",
        OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(b"hello", mtime=0),
        b"HTTP/1.1 302 Found\r\nLocation: /hello\r\nContent-Length: 0\r\n\r\n",
    ],
)
def test_less_usual_answers(server, url, tmp_path, answer):
    (tmp_path / "hello").write_bytes(b"hello")
    server.script += [answer] * 2
    assert read_bytes(url) == b"hello"


def test_a_dropped_idle_connection_is_not_a_failure(server, url):
    server.script.append(OK + b"Content-Length: 2\r\n\r\nhi")
    assert read_bytes(url) == b"hi"
    assert read_bytes(url, pause=pytest.fail) == BODY


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setattr(http_client, "TIMEOUT_SECONDS", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/a"
        with pytest.raises(StorageFailure, match="timed out"):
            read_bytes(url)


def test_passwords_are_sent_and_never_shown(server, url):
    secret = "hunter2"
    private = url.replace("//", f"//me:{secret}@") + f"?token={secret}"
    assert read_bytes(private) == BODY
    assert (
        server.requests[0][2]["Authorization"]
        == "Basic " + base64.b64encode(b"me:hunter2").decode()
    )
    server.script += [500] * 100
    with pytest.raises(StorageFailure, match=r"a\.bin") as caught:
        read_bytes(private)
    assert secret not in "".join(traceback.format_exception(caught.value))


def test_the_size_limit_holds_with_or_without_a_stated_length(server, url, monkeypatch):
    monkeypatch.setattr(limits, "max_file_bytes", 4)
    for script in ([], [b"HTTP/1.0 200 OK\r\n\r\nhello"] * 2):
        server.script += script
        with pytest.raises(BadSample, match="max_file_bytes"):
            read_bytes(url)


@pytest.mark.parametrize("bad", ["http://", "http://127.0.0.1:port/a", "http://[::1/a"])
def test_a_malformed_url_is_a_bad_sample(bad):
    with pytest.raises(BadSample, match="not a valid URL"):
        read_bytes(bad)


def test_a_proxy_is_used(server, url, tmp_path, monkeypatch):
    with serving(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        proxy.script.append(OK + b"Content-Length: 2\r\n\r\nhi")
        assert read_bytes(url) == b"hi"
    assert (proxy.requests[0][1], server.requests) == (url, [])


def test_options_given_to_fsspec_are_honoured(server, url, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Team": "vision"}})
    assert read_bytes(url) == BODY
    assert server.requests[-1][2]["X-Team"] == "vision"


def test_index_pages_are_listed(server, tmp_path):
    names = ["100%.jpg", "my cats/é 1.jpg", "my cats/deep/#2.jpg"]
    for name in names:
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_text(name)
    root = f"{server.url}/set"
    listed = list(list_files(root))
    assert [read_bytes(f"{root}/{name}").decode() for name in listed] == names
    assert listed[1] == names[1]
    assert exists(root)
    assert not exists(f"{root}/nothing")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_makes_its_own_connection(server, url):
    read_bytes(url)
    if (child := os.fork()) == 0:
        try:
            os._exit(read_bytes(url) != BODY)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert read_bytes(url) == BODY
    assert server.connections == 2


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_checks_the_certificate_and_keeps_the_connection(tmp_path, monkeypatch):
    (tmp_path / "a.bin").write_bytes(BODY)
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with serving(tmp_path, tls) as server:
        with pytest.raises(StorageFailure, match="certificate"):
            read_bytes(f"{server.url}/a.bin")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert [read_bytes(f"{server.url}/a.bin") for _ in range(2)] == [BODY] * 2
        assert server.connections == 1
