"""Why a sample could not be loaded, and the error that says so."""

from __future__ import annotations

import errno
from typing import Any, NamedTuple

from gpuaug._errors import BadSample, Misuse, SampleError, StorageFailure
from gpuaug.storage.failures import redact

# These say nothing about the file: the drive, the network or the process is in trouble.
_TROUBLES = {
    errno.EIO, errno.ENOTCONN, errno.ESTALE, errno.EACCES, errno.EMFILE, errno.ENFILE,
    errno.ENOMEM, errno.ENOSPC, errno.ENETUNREACH, errno.EHOSTUNREACH,
}  # fmt: skip


class Failure(NamedTuple):
    """`source` is the sample's file where known, and `where` names the code that raised."""

    cause: Exception
    where: str
    source: str | None = None
    is_skippable: bool = True

    def error(self, index: Any, hint: str = "") -> SampleError:
        cause, source = self.cause, self.source
        if isinstance(cause, BadSample):
            problem = cause.problem
        else:
            problem = redact(f"{self.where} raised {type(cause).__name__}: {cause}").rstrip(".")
            problem += ". Mend the cause, whose traceback is above."
        named = f"dataset[{index!r}]" + (f" ({source})" if source else "")
        return SampleError(f"{named}: {problem}{hint}", index, source)


def failure_of(cause: Exception, where: str, source: str | None = None) -> Failure:
    """`source` is used if the exception names no file itself."""
    if isinstance(cause, BadSample):
        is_data = not isinstance(cause, Misuse | StorageFailure)
        return Failure(cause, where, cause.source or source, is_data)
    filename = getattr(cause, "filename", None) if isinstance(cause, OSError) else None
    is_trouble = isinstance(cause, MemoryError | ConnectionError | TimeoutError) or (
        isinstance(cause, OSError) and cause.errno in _TROUBLES
    )
    # Outside the dataset's code, whatever is wrong with the data comes as a BadSample.
    is_data = where == "__getitem__" and not is_trouble
    return Failure(cause, where, redact(str(filename)) if filename else source, is_data)
