"""Makes code that draws from the global generators follow one sample's seed."""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from gpuaug.plan.draws import nested_scope

_TAKE_A_GENERATOR = frozenset({
    "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like",
    "bernoulli", "binomial", "multinomial", "normal", "poisson",
    "_sample_dirichlet", "_standard_gamma",
    "bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_",
    "uniform_",
})  # fmt: skip

_turn = threading.RLock()


class _Thread(threading.local):
    permission: Callable[[], AbstractContextManager[None]] = nullcontext
    """Waits until the user's code cannot draw. A thread that runs beside that code sets it."""


this_thread = _Thread()


def _forget_the_parents_threads() -> None:
    global _turn
    _turn, this_thread.permission = threading.RLock(), nullcontext


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_threads)


class _OwnGenerator(TorchFunctionMode):
    """On this thread alone, so that the training thread's draws from torch are left untouched."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _TAKE_A_GENERATOR and kwargs.get("generator") is None:
            device = kwargs.get("device") or getattr(args[0] if args else None, "device", "cpu")
            given = any(isinstance(argument, torch.Generator) for argument in args)
            if torch.device(device).type == "cpu" and not given:
                kwargs = {**kwargs, "generator": self._generator}
        return func(*args, **kwargs)


@contextmanager
def seeded(seed: int, torch_only: bool = False) -> Iterator[None]:
    """Seed torch, `gpuaug.rng()`, `random` and `numpy.random` for a while."""
    shared = nullcontext() if torch_only else _borrowed_globals(seed)
    with shared, nested_scope(b"%d" % seed), _OwnGenerator(seed):
        yield


@contextmanager
def _borrowed_globals(seed: int) -> Iterator[None]:
    """These generators have no state per thread, so threads take turns, and each puts it back."""
    permission = this_thread.permission
    with permission(), _turn:
        this_thread.permission = nullcontext  # The step may run another such step.
        python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        random.seed(b"%d" % seed)
        np.random.seed(random.getrandbits(32))
        try:
            yield
        finally:
            this_thread.permission = permission
            random.setstate(python_state)
            np.random.set_state(numpy_state)
