"""What a loader keeps from one pass to the next."""

from __future__ import annotations

import atexit
import operator
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from gpuaug.backends.base import Backend
from gpuaug.backends.choice import open_backend, resolve_device
from gpuaug.loader.arguments import Arguments
from gpuaug.loader.bad_samples import Skipped
from gpuaug.loader.monitor.recorder import Recorder
from gpuaug.loader.resume.position import Position
from gpuaug.loader.resume.ranks import thread_count
from gpuaug.loader.workers.fetching import Recipe
from gpuaug.loader.workers.pool import Pool
from gpuaug.loader.workers.worker import Setup
from gpuaug.storage.store import Counters, Store

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


class OpenPass(Protocol):
    @property
    def has_raised(self) -> bool: ...

    def close(self) -> None: ...


class Session:
    """The backend, caches and persistent workers, each made when first needed, and the place.

    `current` is the position of the latest pass until that ends, and `upcoming` the next one's.
    `unused` is one that every new pass takes again until a batch is asked of it.
    """

    def __init__(self, upcoming: Position | None = None) -> None:
        self.upcoming = upcoming or Position()
        self.current: Position | None = None
        self.unused: Position | None = None
        self.finished: Position | None = None
        self.passes: weakref.WeakSet[OpenPass] = weakref.WeakSet()
        self.skipped = Skipped()
        self.recorder = Recorder()
        self.threads = 0
        self._backend: Backend | None = None
        self._store: Store | None = None
        self._opened_for: tuple[Any, ...] = ()
        self._chosen_for: tuple[Any, ...] = ()
        self._pool: Pool | None = None
        self._process = os.getpid()
        _sessions.add(self)

    def open(self, loader: Arguments) -> Backend:
        """The backend, with `store` and `threads` ready to serve it."""
        arguments = loader.device, loader.backend, loader.memory_format, loader.cache
        if self._backend is None or arguments != self._opened_for:
            self._close_backend()
            device = resolve_device(loader.device)
            # It outlives `close`, so that the choice of "auto" holds for the loader's life.
            wanted = loader.backend, device, loader.memory_format
            if self._backend is None or wanted != self._chosen_for:
                self._backend, self._chosen_for = open_backend(*wanted), wanted
            # The cpu backend reads pixels on the host, wherever its batches go.
            self._store = Store(loader.cache, None if self._backend.name == "cpu" else device)
            self._opened_for = arguments
        self.threads = thread_count() + self._backend.waiting_threads
        self.recorder.threads = self.threads
        self.recorder.decodes_late = "dali" in self._backend.name
        return self._backend

    @property
    def store(self) -> Store:
        assert self._store is not None
        return self._store

    @property
    def wanted_ahead(self) -> int:
        return self._store.wanted_ahead if self._store else 0

    def counters(self) -> Counters:
        return self._store.counters() if self._store else Counters()

    def pool(self, loader: Arguments, recipe: Recipe, position: Position) -> Pool:
        kept = self._pool
        if kept is not None:
            is_alike = all(map(operator.is_, kept.setup.recipe, recipe))
            if kept.is_sound and is_alike and kept.setup.workers == loader.num_workers:
                return kept
            kept.close()
        assert position.base_seed is not None
        place = loader.num_workers, position.rank, position.ranks
        setup = Setup(recipe, loader.worker_init_fn, position.base_seed, *place)
        pool = Pool(setup, loader.multiprocessing_context)
        self._pool = pool if loader.persistent_workers else None
        return pool

    @property
    def kept_seed(self) -> int | None:
        """The base seed of the persistent workers. torch draws no other while they live."""
        return self._pool.setup.base_seed if self._pool else None

    def finish(self, position: Position) -> None:
        self.finished = position
        if self.current is position:
            self.current = None

    def leave(self, ended: OpenPass) -> None:
        self.passes.discard(ended)
        if not self.passes and self._store is not None:
            self._store.rest()

    def close(self) -> None:
        if self._process != os.getpid():  # A forked child has only copies of the handles.
            return
        for one in list(self.passes):
            one.close()
        if self._pool is not None:
            self._pool.close()
        self._pool = None
        self._close_backend()

    def _close_backend(self) -> None:
        self._opened_for = ()
        if self._store is not None:
            self._store.close()
        if self._backend is not None:
            self._backend.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then this module's names are gone, and `_close_all` has run.
            self.close()


@atexit.register
def _close_all() -> None:
    # A thread that is still inside torch when the interpreter ends would abort the process.
    for session in list(_sessions):
        session.close()
