"""Random numbers that depend on a key alone, never on which thread or process draws them."""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b

import numpy as np
import torch


class Draws:
    """A stream of random numbers. It starts in a microsecond, where NumPy's generator takes 20."""

    def __init__(self, key: bytes) -> None:
        self._state, self._words = key, list[int]()

    def below(self, count: int) -> int:
        """Uniform in range(count)."""
        if not self._words:
            self._state = blake2b(self._state).digest()
            self._words = list(struct.unpack("<16I", self._state))
        return int(count * (self._words.pop() * 2.0**-32))

    def seed(self) -> int:
        """62 random bits, to start another generator."""
        return self.below(2**31) << 31 | self.below(2**31)

    def numpy(self) -> np.random.Generator:
        return np.random.default_rng(self.seed())


class TableDraws:
    """The stream of `Draws` for each row of a table. Each row draws at its own pace."""

    __slots__ = ("_cursors", "_most_drawn", "_states", "_values", "keys")

    def __init__(self, keys: Sequence[bytes]) -> None:
        self.keys = self._states = keys
        self._values = np.empty((len(keys), 0))
        self._cursors = np.zeros(len(keys), int)
        self._most_drawn = 0

    def random(self, rows: np.ndarray) -> np.ndarray:
        """The next number of each of `rows`, uniform in [0, 1)."""
        if self._most_drawn == self._values.shape[1]:
            self._most_drawn = int(self._cursors.max())
            if self._most_drawn == self._values.shape[1]:
                self._refill()
        self._most_drawn += 1
        cursors = self._cursors[rows]
        self._cursors[rows] = cursors + 1
        return self._values[rows, cursors]

    def _refill(self) -> None:
        self._states = [blake2b(state).digest() for state in self._states]
        words = np.frombuffer(b"".join(self._states), "<u4").reshape(-1, 16)
        self._values = np.concatenate([self._values, words[:, ::-1] * 2.0**-32], axis=1)


class _Scope(threading.local):
    key: bytes | None = None
    generator: np.random.Generator | None = None
    calls = 0


_scope = _Scope()


def enter_scope(key: bytes | None) -> bytes | None:
    """Key this thread's `rng()` and recorded transforms to one sample or batch, or to none.

    Returns the key that was in force, for the caller to restore.
    """
    previous = _scope.key
    _scope.key, _scope.generator, _scope.calls = key, None, 0
    return previous


@contextmanager
def nested_scope(key: bytes) -> Iterator[None]:
    """`enter_scope` for a while, after which the outer scope's draws go on where they were."""
    outer = _scope.key, _scope.generator, _scope.calls
    enter_scope(key)
    try:
        yield
    finally:
        _scope.key, _scope.generator, _scope.calls = outer


def is_in_scope() -> bool:
    """Whether a loader is running the user's code on this thread."""
    return _scope.key is not None


def next_key() -> bytes:
    """A key for one call of a transform. Outside a loader, torch's global seed decides it."""
    if _scope.key is None:
        return b"%d" % int(torch.randint(2**62, (), device="cpu"))
    _scope.calls += 1
    return b"%b/call %d" % (_scope.key, _scope.calls)


def rng() -> np.random.Generator:
    """The NumPy generator of the sample being fetched, for use inside `__getitem__`.

    Its draws follow the loader's seed, the pass, the rank and the sample's place in the pass, so
    they do not depend on the number of workers. Inside `batch_transform` it is the batch's
    generator. Anywhere else it is a new one, seeded from torch's global generator.
    """
    if _scope.key is None:
        return Draws(next_key()).numpy()
    if _scope.generator is None:
        _scope.generator = Draws(_scope.key + b"/rng").numpy()
    return _scope.generator
