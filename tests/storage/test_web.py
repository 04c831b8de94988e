import base64
import email.utils
import gzip
import os
import shutil
import socket
import ssl
import subprocess
import time
import traceback
import zlib
from types import SimpleNamespace

import fsspec.config
import pytest

from gpuaug._errors import BadSample, StorageFailure
from gpuaug.codecs.limits import limits
from gpuaug.datasets import Coco, ImageFolder, ImageList, Voc, Yolo
from gpuaug.storage import exists, failures, list_files, read_bytes
from gpuaug.storage.sources import archives, web
from gpuaug.storage.sources.reading import close_idle_connections, read_stamp, read_stamped
from tests.datasets import helpers as layouts
from tests.storage.helpers import eventually, noise, serving

BODY = noise(0, 700_000).tobytes()
OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
GZIP = b"Content-Encoding: gzip\r\n\r\n"


def redirect(location):
    return f"HTTP/1.1 302 Found\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n".encode()


def busy(wait):
    return f"HTTP/1.1 429 Slow down\r\nRetry-After: {wait}\r\n\r\n".encode()


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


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
        OK + GZIP + gzip.compress(b"he") + gzip.compress(b"llo"),
        OK + b"Content-Encoding: GZIP\r\n\r\n" + gzip.compress(b"hello", mtime=0),
        OK + GZIP + b"hello",
        redirect("/hello"),
        b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n" + HELLO,
        b"HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n" * 2 + HELLO,
    ],
)
def test_less_usual_answers(server, url, tmp_path, answer):
    (tmp_path / "hello").write_bytes(b"hello")
    server.script += [answer] * 2
    assert read_bytes(url) == b"hello"


def test_a_body_in_another_compression_is_no_damaged_file(server, url):
    server.script.append(OK + b"Content-Encoding: deflate\r\n\r\n" + zlib.compress(b"hello"))
    with pytest.raises(StorageFailure, match="compressed as deflate"):
        read_bytes(url)


@pytest.mark.parametrize("sent", [0, 1, 300, -1])
def test_a_gzip_body_cut_short_is_retried_and_never_read(server, sent):
    packed = gzip.compress("".join(f"{n}.jpg {n % 7}\n" for n in range(300)).encode())
    server.script += [OK + GZIP + packed[:sent], OK + GZIP + packed]
    assert len(ImageList(f"{server.url}/list.txt", root=".")) == 300
    server.script += [OK + GZIP + packed[:sent]] * 100
    with pytest.raises(StorageFailure, match=r"list\.txt.*cut short"):
        ImageList(f"{server.url}/list.txt", root=".")


@pytest.mark.parametrize(("header", "seconds"), [(5, 5), (86400, 60), ("soon", 0), (-3, 0)])
def test_retry_after_gives_one_wait(server, url, header, seconds):
    waits = []
    server.script.append(busy(header))
    assert read_bytes(url, waits.append) == BODY
    assert [int(wait) for wait in waits] == [seconds]


def test_retry_after_may_be_a_date_and_all_waits_are_bounded(server, url):
    waits = []
    server.script += [busy(email.utils.formatdate(time.time() + 3600, usegmt=True))] * 100
    with pytest.raises(StorageFailure, match="429"):
        read_bytes(url, waits.append)
    assert int(waits[0]) == int(sum(waits)) == 60


def test_waits_that_were_asked_for_do_not_end_the_attempts(server, url, monkeypatch):
    waits = []
    monkeypatch.setattr(failures, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
    server.script += [busy(10)] * 4
    assert read_bytes(url, waits.append) == BODY


def test_a_password_follows_redirects_to_its_own_server_alone(server, url, tmp_path):
    private = url.replace("//", "//bo:pw%40é@")
    with serving(tmp_path) as other:
        server.script += [redirect("/b.bin"), redirect(url), redirect(f"{other.url}/a.bin")]
        assert read_bytes(private) == BODY
    assert [request[2]["Authorization"] for request in server.requests] == [basic("bo:pw@é")] * 3
    assert [request[2]["Authorization"] for request in other.requests] == [None]


@pytest.mark.parametrize(("location", "cause"), [("/a.bin", "302"), ("file:///a", "valid URL")])
def test_redirects_that_lead_nowhere(server, url, location, cause):
    server.script += [redirect(location)] * 100
    with pytest.raises(BadSample, match=cause):
        read_bytes(url)


def test_a_query_is_sent_as_written(server, url):
    target = "/a.bin?sig=a%2fb%3D&list[]=1|2&rate=5%"
    server.script.append(redirect(target))
    assert read_bytes(server.url + target) == BODY
    assert [request[1] for request in server.requests] == [target] * 2


def zipped_classes(folder):
    for name in ("cat/1.png", "dog/2.png"):
        layouts.picture(folder / "set" / name)
    shutil.make_archive(folder / "d", "zip", folder, "set")
    return [(folder / "set" / name).read_bytes() for name in ("cat/1.png", "dog/2.png")]


@pytest.mark.parametrize("head", [OK + b"\r\n", OK + b"Content-Length: 0\r\n\r\n"])
def test_an_archive_whose_head_states_no_length(server, tmp_path, head):
    contents = zipped_classes(tmp_path)
    server.rule = lambda method, _: head if method == "HEAD" else None
    assert list(map(read_bytes, ImageFolder(f"{server.url}/d.zip").images)) == contents


def test_an_archive_on_a_server_that_refuses_what_it_does_not_have(server, tmp_path):
    contents = zipped_classes(tmp_path)
    server.rule = lambda _, target: None if target == "/d.zip" else 403
    assert list(map(read_bytes, ImageFolder(f"{server.url}/d.zip").images)) == contents


def test_a_server_with_neither_lengths_nor_ranges_is_told_from_damage(server):
    server.rule = lambda method, _: OK + b"\r\n" + b"PK" * (method == "GET")
    with pytest.raises(BadSample, match="cannot send a part"):
        read_bytes(f"zip://a.jpg::{server.url}/d.zip")


def test_a_stamp_with_no_length_still_matches(server, url):
    server.script += [OK + b"ETag: v1\r\n\r\n" + body for body in (b"hi", b"")]
    assert read_stamped(url)[1] == read_stamp(url) == " v1"


@pytest.mark.parametrize("query", ["sig=abc", "key=a/2/s3&sig=x%2f/z="])
@pytest.mark.parametrize("methods", [("GET",), ("GET", "HEAD")])
def test_a_presigned_archive(server, tmp_path, monkeypatch, query, methods):
    contents, signed = zipped_classes(tmp_path), f"/d.zip?{query}"
    server.rule = lambda method, target: None if method in methods and target == signed else 403
    dataset = ImageFolder(server.url + signed)
    assert (dataset.classes, dataset.targets) == (["cat", "dog"], [0, 1])
    monkeypatch.setattr(archives, "indexed", {})  # As in a worker that was spawned.
    assert list(map(read_bytes, dataset.images)) == contents
    assert read_bytes(server.url + signed) == (tmp_path / "d.zip").read_bytes()
    with pytest.raises(StorageFailure, match="access was refused"):
        ImageFolder(f"{server.url}/d.zip?sig=expired")


@pytest.mark.parametrize(
    ("kind", "make"), [(Coco, layouts.coco), (Voc, layouts.voc), (Yolo, layouts.yolo)]
)
def test_layouts_in_an_archive_whose_query_is_ignored(server, tmp_path, monkeypatch, kind, make):
    shutil.make_archive(tmp_path / "d", "zip", make(tmp_path / "set"))
    dataset = kind(f"{server.url}/d.zip?download=true")
    monkeypatch.setattr(archives, "indexed", {})
    with open(kind(tmp_path / "set").images[0], "rb") as file:
        assert read_bytes(dataset.images[0]) == file.read()


def test_closing_ends_idle_connections(server, url):
    read_bytes(url)
    close_idle_connections()
    eventually(lambda: server.hung_up == 1)
    assert read_bytes(url) == BODY


def test_a_dropped_idle_connection_is_not_a_failure(server, url):
    server.script.append(OK + b"Content-Length: 2\r\n\r\nhi")
    assert read_bytes(url) == b"hi"
    assert read_bytes(url, pause=pytest.fail) == BODY


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setattr(web, "TIMEOUT_SECONDS", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/a"
        with pytest.raises(StorageFailure, match="timed out"):
            read_bytes(url)


def test_passwords_are_sent_and_never_shown(server, url):
    secret = "hunter2"
    private = url.replace("//", f"//me:{secret}@") + f"?token={secret}"
    assert read_bytes(private) == BODY
    assert server.requests[0][2]["Authorization"] == basic("me:hunter2")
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


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_proxy_is_used(server, url, tmp_path, monkeypatch, scheme):
    with serving(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", f"{scheme}me:pw@"))
        monkeypatch.setenv("no_proxy", "")
        proxy.script.append(HELLO)
        assert read_bytes(url) == b"hello"
    assert (proxy.requests[0][1], server.requests) == (url, [])
    assert proxy.requests[0][2]["Proxy-Authorization"] == basic("me:pw")


def test_each_redirect_chooses_its_own_proxy(server, url, tmp_path, monkeypatch):
    with serving(tmp_path) as proxy, serving(tmp_path) as far:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", server.url.removeprefix("http://"))
        proxy.script.append(redirect(url))
        assert read_bytes(f"{far.url}/b.bin") == BODY
    assert (len(proxy.requests), len(server.requests), far.requests) == (1, 1, [])


def test_an_unusable_proxy_is_not_blamed_on_the_file(server, url, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url.replace("http", "socks5"))
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(StorageFailure, match="http_proxy"):
        read_bytes(url)


def test_options_given_to_fsspec_are_honoured(server, url, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Team": "vision"}})
    assert read_bytes(url) == BODY
    assert server.requests[-1][2]["X-Team"] == "vision"


@pytest.mark.parametrize(
    ("failure", "problem"),
    [(404, "no such file"), (403, "access was refused"), (500, "7 times"), (b"", "7 times")],
)
def test_through_fsspec_only_a_missing_file_is_missing(server, url, monkeypatch, failure, problem):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Team": "vision"}})
    server.rule = lambda *_: failure
    with pytest.raises(BadSample, match=problem):
        read_bytes(url)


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
        with serving(tmp_path) as proxy:
            close_idle_connections()
            monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//me:pw@"))
            monkeypatch.setenv("no_proxy", "")
            assert read_bytes(f"{server.url}/a.bin?v=%2f") == BODY
        assert proxy.requests[0][2]["Proxy-Authorization"] == basic("me:pw")
        _, target, headers = server.requests[-1]
        assert (target, headers["Proxy-Authorization"]) == ("/a.bin?v=%2f", None)
