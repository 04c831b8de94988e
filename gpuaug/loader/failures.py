"""Whose fault it is that a sample could not be loaded, and the error that says so."""

from __future__ import annotations

import dis
import errno
import re
from types import ModuleType
from typing import Any, NamedTuple

from gpuaug._errors import BadSample, Misuse, SampleError, StorageFailure
from gpuaug._redaction import redact
from gpuaug.loader.misuse import leaf_remedy

DESCRIPTORS_REMEDY = (
    "The process ran out of file descriptors. Raise `ulimit -n`, lower num_workers, close the "
    "files that __getitem__ opens, or clone() the tensors that you keep from batches."
)
# By the error's text, since torch, OpenCV and the dynamic linker give no errno.
_SHORTAGES = {
    "Too many open files|items of ancdata": DESCRIPTORS_REMEDY,
    "MemoryError|(can't|[Cc]annot) allocate memory|Insufficient memory|can't start new thread": (
        "The machine ran out of memory. Lower batch_size, num_workers or the cache's budget."
    ),
    "No space left on device|quota exceeded|File too large": "The disk is full. Free some space.",
}
# These say nothing about the sample either: the drive, the network or the program is at fault.
_OTHER_ERRNOS = {
    errno.EIO, errno.ENOTCONN, errno.ESTALE, errno.EACCES, errno.EROFS, errno.EAGAIN,
    errno.ENETUNREACH, errno.EHOSTUNREACH,
}  # fmt: skip
_OTHER_KINDS = ConnectionError, TimeoutError, ImportError, StopIteration, Misuse, StorageFailure

_WRONG_CALL = re.compile(r"\(\) (got .* argument|takes .* argument|missing \d+ required)")


class Failure(NamedTuple):
    """`source` is the sample's file, where known."""

    cause: Exception
    problem: str
    source: str | None
    is_skippable: bool

    def error(self, index: Any, hint: str = "") -> SampleError:
        named = f"dataset[{index!r}]" + (f" ({self.source})" if self.source else "")
        return SampleError(f"{named}: {self.problem}{hint}", index, self.source)


def failure_of(cause: Exception, where: str, source: str | None = None) -> Failure:
    """`where` names the code that raised. `source` is used if the exception names no file."""
    if isinstance(cause, BadSample):
        source = cause.source or source
    elif isinstance(cause, OSError) and cause.filename:
        source = redact(str(cause.filename))

    def said(error: BaseException, remedy: str) -> str:
        return redact(f"{where} raised {type(error).__name__}: {error}").rstrip(":. \n") + remedy

    # Code on the way up may have blamed the file for what it caught.
    chain: list[BaseException] = [cause]
    while (inner := _caught(chain[-1])) is not None and inner not in chain:
        chain.append(inner)
    for error in reversed(chain):
        if remedy := shortage_remedy(error) or leaf_remedy(error):
            return Failure(cause, said(error, f". {remedy}"), source, False)
    is_the_samples = not any(map(_spares_the_sample, chain))
    if isinstance(cause, BadSample):
        return Failure(cause, cause.problem, source, is_the_samples)
    # Outside the dataset's code, whatever is wrong with the data comes as a BadSample.
    problem = said(cause, ". Mend the cause, whose traceback is above.")
    return Failure(cause, problem, source, is_the_samples and where == "__getitem__")


def _caught(error: BaseException) -> BaseException | None:
    """What `error` was raised in place of. A fallback that fails in its turn replaces nothing."""
    call, handled = error.__traceback__, error.__context__ and error.__context__.__traceback__
    if error.__cause__ or isinstance(error, BadSample) or not (call and handled):
        return error.__cause__
    while call.tb_next:
        call = call.tb_next
    is_raise = call.tb_frame.f_code.co_code[call.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return error.__context__ if is_raise and call.tb_frame is handled.tb_frame else None


def shortage_remedy(error: BaseException) -> str | None:
    """What to do, if `error` says that the machine ran out of something."""
    text = f"{type(error).__name__}: {error}"
    return next((remedy for sign, remedy in _SHORTAGES.items() if re.search(sign, text)), None)


def _spares_the_sample(error: BaseException) -> bool:
    # NameError alone, since a failed read often leaves a variable unbound.
    is_of_the_kind = isinstance(error, _OTHER_KINDS) or type(error) is NameError
    is_of_the_kind |= isinstance(error, TypeError) and bool(_WRONG_CALL.search(str(error)))
    is_of_the_kind |= isinstance(error, AttributeError) and isinstance(error.obj, ModuleType)
    return is_of_the_kind or (isinstance(error, OSError) and error.errno in _OTHER_ERRNOS)
