"""The errors and warnings that gpuaug raises."""

from __future__ import annotations

import warnings
from typing import Any

from gpuaug._redaction import name_of, redact


class SampleError(RuntimeError):
    """A sample cannot be loaded. `index` is its dataset index, and `source` its file, if any."""

    def __init__(self, message: str, index: Any = None, source: str | None = None) -> None:
        super().__init__(redact(message))
        self.index = index
        self.source = source and name_of(source)


class StallError(RuntimeError):
    """No batch arrived within the loader's `timeout`."""


class GpuaugWarning(UserWarning):
    """The run goes on, but something in it deserves a look."""


class BadSample(ValueError):
    """What is wrong with a sample and the remedy, raised where its index is not known.

    The loader turns it into a `SampleError`.
    """

    def __init__(self, problem: str, source: str | None = None) -> None:
        self.problem = redact(problem)
        super().__init__(self.problem)
        self.source = source and name_of(source)

    def __str__(self) -> str:
        return f"{name_of(self.source)}: {self.problem}" if self.source else self.problem


class StorageFailure(BadSample):
    """Storage kept failing. The file may be sound, so `on_error` never skips it."""


class Misuse(BadSample):
    """The program is at fault rather than the data, so `on_error` never skips it."""


class BackendUnavailable(RuntimeError):
    """A backend or device cannot run on this machine."""


_already_said: set[str] = set()


def warn_once(message: str, key: str | None = None) -> None:
    """Warn once per process for each `key`, which by default is the message."""
    if (key or message) not in _already_said:
        # In this order, a warning that a filter makes an error is not lost when its table is split.
        warnings.warn(redact(message), GpuaugWarning, stacklevel=3)
        _already_said.add(key or message)
