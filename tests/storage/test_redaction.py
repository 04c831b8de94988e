import traceback

import fsspec.config
import pytest

from gpuaug._errors import BadSample
from gpuaug._redaction import redact, safe_cause
from gpuaug.storage import name_of, read_bytes

HIDDEN = {
    "https://me:p@ss@host/a@2x.jpg": "https://***@host/a@2x.jpg",
    "ftp://me:pa/ss@host/a": "ftp://***@host/a",
    "ftp://me:12a/s s@host/a@2x.jpg": "ftp://***@host/a@2x.jpg",
    "s3://id:/key+/x@bucket/a": "s3://***@bucket/a",
    "http://bo:pass word?#@host/my cat.jpg": "http://***@host/my cat.jpg",
    "http://host:80/a@2x.jpg?hmac=ab&code=1": "http://host:80/a@2x.jpg?hmac=***&code=***",
    "http://host/a.jpg?v=1;token=ab": "http://host/a.jpg?v=***",
    "http://host/my cat.jpg?sig=a'b,c/d.jpg": "http://host/my cat.jpg?sig=***",
    "http://host/a.jpg?c2VjcmV0": "http://host/a.jpg?***",
    "http://host/a.jpg?c2VjcmU=&c2VjcmV0cw==": "http://host/a.jpg?***&***",
    "http://host/a.jpg#access_token=ab": "http://host/a.jpg#access_token=***",
    "http://host/a.jpg;jsessionid=ab": "http://host/a.jpg;jsessionid=***",
    "http://host/d.zip?sig=a/b=/cat/1.jpg": "http://host/d.zip?sig=***/1.jpg",
    "zip://a@2x.png::https://token@host/d.zip?s=1": "zip://a@2x.png::https://***@host/d.zip?s=***",
}
PLAIN = [
    "/data/me:you@home?key=1",
    "file://C:/a@2x.jpg",
    "http://[::1]:80/a@2x.jpg",
    "s3://bucket/split=train/cats&dogs/#2.jpg",
]
LINES = ["{}", "{} 3", "Image({!r})", "dataset[3] ({}): why? a=1.", '"{}", {}.', "a\n{}\nbo@home?"]


@pytest.mark.parametrize(("url", "shown"), [*HIDDEN.items(), *zip(PLAIN, PLAIN, strict=True)])
def test_secrets_are_hidden_and_names_are_not(url, shown):
    assert name_of(url) == shown
    for line in LINES:
        text = redact(line.format(url, url)).replace('"', "'")
        assert text == redact(text) == line.format(shown, shown).replace('"', "'")


def test_a_query_may_hold_spaces():
    assert name_of("http://host/a?pw=open sesame&b=' x") == "http://host/a?pw=***&b=***"
    assert redact("http://host/a?name=my cat&sig=ab 3") == "http://host/a?name=*** cat&sig=*** 3"


def test_a_cause_is_kept_unless_it_shows_a_secret():
    plain, outer = OSError("http://host/a.jpg"), KeyError("outer")
    outer.__cause__ = OSError("Max retries exceeded with url: /a.jpg?sig=s456 (refused)")
    assert safe_cause(plain) is plain
    text = "".join(traceback.format_exception(safe_cause(outer)))
    assert ("s456" in text, "(refused)" in text, "KeyError" in text) == (False, True, True)


@pytest.mark.parametrize("through_fsspec", [False, True])
@pytest.mark.parametrize("status", [404, 403, 500])
@pytest.mark.parametrize("is_redirected", [False, True])
def test_a_failed_read_shows_no_secret(server, monkeypatch, through_fsspec, status, is_redirected):
    if through_fsspec:
        monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Team": "vision"}})
    signed = "/a.png?hmac=s456&v=1;token=s456"
    moved = f"HTTP/1.1 302 Found\r\nLocation: {signed}\r\nContent-Length: 0\r\n\r\n".encode()
    server.rule = lambda _, target: status if "?" in target else moved
    private = server.url.replace("//", "//bo:pw s456@") + signed
    with pytest.raises(BadSample, match=r"a\.png") as caught:
        read_bytes(f"{server.url}/a.png" if is_redirected else private)
    assert "s456" not in "".join(traceback.format_exception(caught.value))
