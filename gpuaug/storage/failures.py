"""Tells passing storage errors from lasting ones, retries the first and explains both."""

from __future__ import annotations

import errno
import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from gpuaug._errors import BadSample, StorageFailure
from gpuaug._redaction import name_of, redact, safe_cause
from gpuaug.codecs.limits import limits

T = TypeVar("T")

PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
# Where each attempt is itself slow to fail, the third is the last.
_PATIENCE_SECONDS = 15.0
_MOST_ASKED_SECONDS = 60.0

_NO_DESCRIPTORS = (
    "the process has run out of file descriptors. Raise `ulimit -n`, close files that the "
    "program leaves open, or use fewer workers."
)
_NO_SPACE = "a disk that the read needs is full. Free some space, in the temporary folder too."
# What the machine lacks, which is no fault of the file or of its storage.
_SHORTAGES = {
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), _NO_DESCRIPTORS),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _NO_SPACE),
    errno.ENOMEM: "the machine has run out of memory. Lower the batch size or the cache's budget.",
}

Pause = Callable[[float], object]
"""Waits that many seconds before another attempt. A true result gives up instead."""


class Busy(OSError):
    """A passing failure, after which storage asked to be left alone for `seconds`."""

    def __init__(self, message: str, seconds: float = 0.0) -> None:
        super().__init__(message)
        self.seconds = seconds


class IsADevice(OSError):
    """The name is that of a pipe or a device."""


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
            error.source = name_of(source)
            raise
        except OSError as error:
            verdict = _lasting(error)
            asked = min(error.seconds, may_ask) if isinstance(error, Busy) else 0.0
            may_ask -= asked
            if verdict is None and _wait_to_retry(attempts, began, asked, pause):
                began += asked  # A wait that was asked for is no sign of slow attempts.
                continue
            verdict = verdict or StorageFailure(
                shortage(error)
                or f"storage failed {attempts} times in a row ({_describe(error)}). The file may "
                "be sound: check the connection, or mount the drive again."
            )
            verdict.source = name_of(source)
            try:
                # Another library's message may quote the URL, or one that it was redirected to.
                raise verdict from (safe_cause(error) if "://" in source else error)
            finally:
                del verdict  # The traceback holds this frame, which would make a cycle.


def _wait_to_retry(attempts: int, began: float, asked: float, pause: Pause) -> bool:
    if attempts > len(PAUSES) or (attempts >= 3 and time.monotonic() - began > _PATIENCE_SECONDS):
        return False
    # Jitter keeps dozens of failed reads from returning at once. It must not draw from the
    # global generator, which belongs to the user.
    return not pause(asked + PAUSES[attempts - 1] * random.SystemRandom().uniform(0.75, 1.25))


def shortage(error: BaseException | None) -> str | None:
    """What the machine lacks and the remedy, if that is behind `error`."""
    for _ in range(16):  # Causes can form a circle.
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return _SHORTAGES[error.errno]
        error = error and (error.__cause__ or error.__context__)
    try:
        # Looking up a host or a certificate hides this cause.
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as probe:
        return _SHORTAGES.get(probe.errno or 0)
    return None


def _lasting(error: OSError) -> BadSample | None:
    """The error to raise at once, or None if another attempt may succeed."""
    if "No usable temporary directory" in str(error):  # tempfile calls this a missing file.
        return StorageFailure(shortage(error) or _NO_SPACE)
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
