"""What a loader keeps from one pass to the next."""

from __future__ import annotations

import atexit
import operator
import os
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpuaug.backends.base import Backend
from gpuaug.backends.choice import open_backend, resolve_device
from gpuaug.loader.bad_samples import SkippedSamples
from gpuaug.loader.monitor.recorder import Recorder
from gpuaug.loader.rendering import thread_count
from gpuaug.loader.resume.position import Position
from gpuaug.loader.workers.pool import Pool, WorkerSetup
from gpuaug.loader.workers.reuse import ReuseGuard
from gpuaug.storage.store import Store

if TYPE_CHECKING:
    from gpuaug.loader import DataLoader
    from gpuaug.loader.pipeline import Pipeline

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


class Session:
    """The backend, caches and persistent workers, each made when first needed, and the place.

    `current` is the position of the latest pass until that ends, and `upcoming` the next one's.
    Until a batch is asked for, an open pass `is_untouched`, and `loaded` is a resumed position.
    """

    def __init__(self, upcoming: Position | None = None) -> None:
        self.upcoming = upcoming or Position()
        self.current: Position | None = None
        self.loaded: Position | None = None
        self.told_epoch: int | None = None
        self.is_untouched = self.is_under_lightning = False
        self.finished: Position | None = None
        self.pipelines: set[Pipeline] = set()
        self.skipped = SkippedSamples()
        self.recorder, self.guard = Recorder(), ReuseGuard()
        self._backend: Backend | None = None
        self.store: Store | None = None
        self._opened_for: tuple[Any, ...] = ()
        self._chosen_for: tuple[Any, ...] = ()
        self._pool: Pool | None = None
        self._process = os.getpid()
        _sessions.add(self)

    def open(self, loader: DataLoader) -> Backend:
        """The backend, with `store` and `recorder.threads` ready to serve it."""
        arguments = loader.device, loader.backend, loader.memory_format, loader.cache
        if self._backend is None or arguments != self._opened_for:
            self._close_backend()
            device = resolve_device(loader.device)
            # It outlives `close`, so that the choice of "auto" holds for the loader's life.
            wanted = loader.backend, device, loader.memory_format
            if self._backend is None or wanted != self._chosen_for:
                self._backend, self._chosen_for = open_backend(*wanted), wanted
            # The cpu backend reads pixels on the host, wherever its batches go.
            self.store = Store(loader.cache, None if self._backend.name == "cpu" else device)
            self._opened_for = arguments
        self.recorder.threads = thread_count() + self._backend.waiting_threads
        self.recorder.decodes_late = "dali" in self._backend.name
        return self._backend

    def pool(self, loader: DataLoader, position: Position) -> Pool:
        kept, options = self._pool, loader._fetch_options()
        if kept is not None:
            is_alike = all(map(operator.is_, kept.setup.options, options))
            if kept.is_sound and is_alike and kept.setup.workers == loader.num_workers:
                return kept
            kept.close()
        assert position.base_seed is not None
        place = loader.num_workers, position.rank, position.ranks
        setup = WorkerSetup(options, loader.worker_init_fn, position.base_seed, *place)
        pool = Pool(setup, loader.multiprocessing_context)
        self._pool = pool if loader.persistent_workers else None
        return pool

    @property
    def kept_seed(self) -> int | None:
        """The base seed of the persistent workers. torch draws no other while they live."""
        return self._pool.setup.base_seed if self._pool else None

    def leave(self, ended: Pipeline) -> None:
        self.pipelines.discard(ended)
        if not self.pipelines and self.store is not None:
            self.store.rest()

    def close(self) -> None:
        if self._process != os.getpid():  # A forked child has only copies of the handles.
            return
        for one in list(self.pipelines):
            one.close()
        if self._pool is not None:
            self._pool.close()
        self._pool = None
        self._close_backend()

    def _close_backend(self) -> None:
        self._opened_for = ()
        if self.store is not None:
            self.store.close()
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
