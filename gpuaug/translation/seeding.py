"""Makes code that draws from the global generators follow one sample's seed."""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import Any

import numpy as np
import torch

from gpuaug.plan.draws import nested_scope

_TURN_SECONDS = 0.005
_turn = threading.RLock()


class _Thread(threading.local):
    permission: Callable[[], AbstractContextManager[None]] = nullcontext
    """Waits until the user's code cannot draw. A thread that runs beside that code sets it."""

    in_worker: Callable[..., list[Any]] = staticmethod(lambda step, calls: [])
    """The results of a step's `remote.Calls`, if this thread has a worker to make them."""


this_thread = _Thread()


def _forget_the_parents_threads() -> None:
    global _turn
    _turn = threading.RLock()
    vars(this_thread).clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_threads)


def seeded_calls(function: Callable[[Any], Any], rows: Iterable[tuple[int, Any]]) -> list[Any]:
    """`function(given)` for each row, with its seed in torch, `rng()`, `random` and NumPy."""
    rows, results = iter(rows), []
    row = next(rows, None)
    while row is not None:
        # Borrowing costs more than a quick step does, but the user may be waiting for its end.
        with _borrowed_globals():
            until = perf_counter() + _TURN_SECONDS
            while row is not None and perf_counter() < until:
                results.append(_seeded_call(function, *row))
                row = next(rows, None)
    return results


def _seeded_call(function: Callable[[Any], Any], seed: int, given: Any) -> Any:
    torch.default_generator.manual_seed(seed)
    random.seed(b"%d" % seed)
    np.random.seed(random.getrandbits(32))
    with nested_scope(b"%d" % seed):
        return function(given)


@contextmanager
def _borrowed_globals() -> Iterator[None]:
    """These generators have no state per thread, so threads take turns, and each puts it back."""
    permission = this_thread.permission
    with permission(), _turn:
        this_thread.permission = nullcontext  # The step may run another such step.
        states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
        try:
            yield
        finally:
            this_thread.permission = permission
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])
