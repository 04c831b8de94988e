"""Hides the secrets of URLs. No list of names is complete, so every value of a query goes."""

from __future__ import annotations

import re
import traceback

# Passwords hold spaces, slashes and "@", and so do the names of files.
_USER = re.compile(
    r"(?<=://)(?<!zip://)(?<!tar://)(?<!file://)"
    r"(?:[^/\n]*|[^/\s:\[]*:(?!\d+/|:)(?:(?!://)[^@\n])*(?:@[^/\s]*)?)@"
)
# A query in a line of text ends at a space or a closing quote, less the sentence's punctuation.
_QUERY = re.compile(r"""(?:\?|[&;#](?=[\w.\[\]%-]+=))\S*[^\s'").,:;\]}]""")
_NAMED = re.compile(r"[\w.\[\]%-]+=(?=[^=])")
_MEMBER = re.compile(r"/[^/]*\.[a-zA-Z]\w{1,3}$")
# The second is how urllib3 and requests quote a URL.
_FROM_A_URL_ON = re.compile(r"(?:://|url: /).*")


def name_of(source: str | bytes) -> str:
    """What to call a source in a message."""
    if not isinstance(source, str):
        return f"<{len(source)} encoded bytes>"
    if "://" not in source:
        return source
    # A whole source is known to run to the end, whatever its query holds.
    path, mark, query = (_USER.sub("***@", source) if "@" in source else source).partition("?")
    return redact(path + mark + "%20".join(query.split()))


def redact(text: str) -> str:
    """`text` without the user, the password and the query's values of any URL in it."""
    if "@" in text:
        text = _USER.sub("***@", text)
    if "?" in text or "=" in text:
        text = _FROM_A_URL_ON.sub(lambda line: _QUERY.sub(_hidden, line[0]), text)
    return text


def _hidden(query: re.Match[str]) -> str:
    mark, fields = query[0][0], query[0][1:].split("&")
    names = (named[0] if (named := _NAMED.match(field)) else "" for field in fields)
    # A member follows its archive's query. Its folders cannot be told from a signature's slashes.
    is_archive = query.string[: query.start()].lower().endswith((".zip", ".tar"))
    member = _MEMBER.search(query[0]) if is_archive else None
    return mark + "&".join(f"{name}***" for name in names) + (member[0] if member else "")


def safe_cause(error: BaseException) -> BaseException:
    """`error`, or if its traceback or its own causes show a secret, a stand-in that does not."""
    text = "".join(traceback.format_exception(error))
    hidden = redact(text)
    return error if hidden == text else RuntimeError(f"With secrets hidden:\n{hidden.rstrip()}")
