"""What lets a loader's workers run the steps that have no translation."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuaug.plan.steps.function import Portable

known: weakref.WeakValueDictionary[int | bytes, Step] = weakref.WeakValueDictionary()


class Step:
    """A user's callable, with a `token` by which processes that both have it can name it.

    It may be large, or impossible to pickle. One that a worker made has its pickle for a token,
    and the main process only passes that on, with no `function`.
    """

    def __init__(self, function: Any, token: int | bytes | None = None) -> None:
        # A copy is a step of its own.
        self.token = secrets.randbits(128) if token is None or token in known else token
        self.function, known[self.token] = function, self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (Portable(self.function), self.token)


def _unpickled(portable: Portable, token: int) -> Step:
    return Step(portable.function, token)


def named(token: int | bytes) -> Step:
    return known.get(token) or Step(None, token)


class Calls(NamedTuple):
    """`run(function, given)` for each seed and `given` of `rows`, whose files are `sources`."""

    name: str
    run: Callable[..., Any]
    rows: Sequence[tuple[int, Any]]
    sources: Sequence[str]
