"""Faults met while a dataset is built. They raise or warn, unless `gpuaug verify` collects them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from gpuaug._errors import BadSample, GpuaugWarning, StorageFailure
from gpuaug._redaction import redact
from gpuaug.storage import name_of


class Finding(NamedTuple):
    kind: str
    file: str
    message: str


_collected: ContextVar[list[Finding] | None] = ContextVar("findings", default=None)


@contextlib.contextmanager
def collecting(source: str = "") -> Iterator[list[Finding]]:
    """The findings of the block. Those that name no file are put down to `source`."""
    findings: list[Finding] = []
    token = _collected.set(findings)
    try:
        yield findings
    finally:
        _collected.reset(token)
        name = name_of(source)
        findings[:] = [
            Finding(kind, file or name, message.removeprefix(f"{name}: "))
            for kind, file, message in findings
        ]


def fault(problem: str, source: str) -> BadSample:
    """The error for a file or folder that cannot be used as it is."""
    return BadSample(problem, name_of(source))


def shown(value: object) -> str:
    """A value from a file, quoted, free of secrets and short enough for a message."""
    text = repr(redact(value)) if isinstance(value, str) else redact(repr(value))
    return text if len(text) <= 100 else f"{text[:97]}..."


@contextlib.contextmanager
def naming(source: str) -> Iterator[None]:
    """Name `source` in the errors that name no file."""
    try:
        yield
    except BadSample as error:
        error.source = error.source or name_of(source)
        raise


@contextlib.contextmanager
def reading(source: str, kind: str = "annotation") -> Iterator[None]:
    """As `naming`. While collecting, note the error and go on after the block."""
    try:
        with naming(source):
            yield
    except BadSample as error:
        findings = _collected.get()
        if findings is None or isinstance(error, StorageFailure):
            raise
        findings.append(Finding(kind, str(error.source), error.problem))


def report(kind: str, files: Sequence[str], problem: str, *, fatal: bool = False) -> None:
    """Say that each of `files`, if there are any, has `problem`."""
    findings = _collected.get()
    if findings is not None:
        findings += [Finding(kind, name_of(file), problem) for file in files]
    elif files:
        others = f" The same goes for {len(files) - 1:,} more." if len(files) > 1 else ""
        error = fault(problem + others, files[0])
        if fatal:
            raise error
        warnings.warn(str(error), GpuaugWarning, stacklevel=3)


def advise(problem: str, source: str) -> None:
    """Warn about a call that is probably not what was meant, though the files are sound."""
    if _collected.get() is None:
        warnings.warn(str(fault(problem, source)), GpuaugWarning, stacklevel=3)


@contextlib.contextmanager
def collecting_warnings() -> Iterator[None]:
    """Make findings of the warnings of other layers, on every thread that is collecting."""

    def note(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        findings = _collected.get()
        if findings is None or not issubclass(category, GpuaugWarning):
            show(message, category, *place, **more)
        else:
            findings.append(Finding("warning", "", str(message)))

    with warnings.catch_warnings(action="always", category=GpuaugWarning):
        show, warnings.showwarning = warnings.showwarning, note
        yield
