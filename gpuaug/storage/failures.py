"""Tells passing storage errors from lasting ones, retries the first and explains both."""

from __future__ import annotations

import errno
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from gpuaug._errors import BadSample, StorageFailure
from gpuaug.codecs.limits import limits

T = TypeVar("T")

PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
# Where each attempt is itself slow to fail, the third is the last.
_PATIENCE_SECONDS = 15.0
_MOST_ASKED_SECONDS = 60.0

_USER = re.compile(r"(?<=://)(?<!zip://)(?<!tar://)(?:[^/\s]*|[^/\s:]*:(?![\d:])\S*)@")
_SECRET_PARAMETER = re.compile(
    r"([?&][\w.-]*(?:sig|token|key|secret|credential|pass|auth|policy|session)[\w.-]*=)[^&\s'\"]*",
    re.IGNORECASE,
)

Pause = Callable[[float], object]
"""Waits that many seconds before another attempt. A true result gives up instead."""


class Busy(OSError):
    """A passing failure, after which storage asked to be left alone for `seconds`."""

    def __init__(self, message: str, seconds: float = 0.0) -> None:
        super().__init__(message)
        self.seconds = seconds


class IsADevice(OSError):
    """The name is that of a pipe or a device."""


def redact(text: str) -> str:
    """`text` without the passwords, tokens and signatures of any URL in it."""
    if "://" not in text:
        return text
    return _SECRET_PARAMETER.sub(r"\1***", _USER.sub("***@", text))


def check_size(size: int) -> None:
    if size > limits.max_file_bytes:
        raise limits._exceeded("max_file_bytes", f"the file holds at least {size:,} bytes")


def cut_short(received: int, expected: int) -> OSError:
    return OSError(errno.EIO, f"only {received:,} of {expected:,} bytes arrived")


def persist(action: Callable[[str], T], source: str, pause: Pause = time.sleep) -> T:
    """`action(source)`, tried again after passing errors. What it raises names the source."""
    began = time.monotonic()
    attempts, may_ask = 0, _MOST_ASKED_SECONDS
    while True:
        attempts += 1
        try:
            return action(source)
        except BadSample as error:
            error.source = redact(source)
            raise
        except OSError as error:
            verdict = _lasting(error)
            asked = min(error.seconds, may_ask) if isinstance(error, Busy) else 0.0
            may_ask -= asked
            if verdict is None and _wait_to_retry(attempts, began, asked, pause):
                continue
            verdict = verdict or StorageFailure(
                f"storage failed {attempts} times in a row ({_describe(error)}). The file may be "
                "sound: check the connection, or mount the drive again."
            )
            verdict.source = redact(source)
            try:
                # Another library's message may quote the URL, credentials and all.
                raise verdict from (error if verdict.source == source else None)
            finally:
                del verdict  # The traceback holds this frame, which would make a cycle.


def _wait_to_retry(attempts: int, began: float, asked: float, pause: Pause) -> bool:
    if attempts > len(PAUSES) or (attempts >= 3 and time.monotonic() - began > _PATIENCE_SECONDS):
        return False
    # Jitter keeps dozens of failed reads from returning at once. It must not draw from the
    # global generator, which belongs to the user.
    return not pause(asked + PAUSES[attempts - 1] * random.SystemRandom().uniform(0.75, 1.25))


def _lasting(error: OSError) -> BadSample | None:
    """The error to raise at once, or None if another attempt may succeed."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return BadSample(
            "there is no such file or folder. Check the path, its letter case, and that its drive "
            "is mounted."
        )
    if isinstance(error, IsADirectoryError):
        return BadSample("this is a folder, not a file. Name a file in it.")
    if isinstance(error, IsADevice):
        return BadSample("this is a pipe or a device, not a file. Save the data to a file first.")
    if isinstance(error, PermissionError):
        return StorageFailure(
            f"access was refused ({_describe(error)}). Check the permissions or the credentials."
        )
    if error.errno in (errno.ENAMETOOLONG, errno.ELOOP, errno.ENXIO):
        return BadSample(f"the path does not lead to a file ({_describe(error)}). Check the path.")
    return None


def _describe(error: OSError) -> str:
    if error.errno in errno.errorcode and error.strerror:
        return redact(f"[Errno {error.errno}] {error.strerror}")
    return redact(str(error) or type(error).__name__)
