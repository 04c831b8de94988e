"""One pass over a loader: what `iter(loader)` returns."""

from __future__ import annotations

import functools
import os
from time import perf_counter
from typing import Any, NoReturn, Self

from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gpuaug._errors import StallError
from gpuaug.loader import pinning
from gpuaug.loader.arguments import Arguments, recipe_of
from gpuaug.loader.bad_samples import Row, Triage, repeat_good_rows
from gpuaug.loader.batch import Batch
from gpuaug.loader.pipeline import Pipeline
from gpuaug.loader.resume.order import Order
from gpuaug.loader.resume.position import Position
from gpuaug.loader.session import Session
from gpuaug.loader.threads import BRIEF_SECONDS, PATIENCE_SECONDS
from gpuaug.loader.workers import datapipes
from gpuaug.loader.workers.feeds import Feed, LocalFeed
from gpuaug.loader.workers.pool import PoolFeed
from gpuaug.plan.draws import Draws, nested_scope
from gpuaug.samples.collate import collate, filled

_EMPTIED: Any = object()


class Pass(_BaseDataLoaderIter):
    """No thread refers to a pass, so dropping it, as `break` does, closes it at once.

    It uses nothing of its base, by which trainers recognise an iterator that cannot be pickled.
    """

    _pipeline: Pipeline | None = None

    def __init__(self, loader: Arguments, session: Session, position: Position) -> None:
        self._loader, self._session, self._position = loader, session, position
        self._recipe = recipe_of(loader)
        self._is_iterable = isinstance(loader.dataset, data.IterableDataset)
        self._pins = loader.pin_memory and pinning.can_pin()
        self._process = os.getpid()
        self._is_finished = False
        self._left_at: float | None = None
        self._unmarked: tuple[int, int] | None = None
        feed = self._open_feed()
        self._triage = Triage(loader.on_error, self._session.skipped, refills=position.ranks > 1)
        if position.is_begun:
            self._triage.note_success()
        unseen = position.batches if self._is_iterable else 0
        self._pipeline = Pipeline(loader, session, self._order, feed, unseen)
        try:
            self._pipeline.fill()
        except BaseException:
            self.close(patience=BRIEF_SECONDS)
            raise

    def _open_feed(self) -> Feed:
        loader, position = self._loader, self._position
        given = None if position.seed is None else f"{position.seed}/{position.epoch}".encode()
        pipe_seed = datapipes.shared_seed(loader, Draws(given).seed() if given else None)
        self._order = Order(loader, position)
        if not loader.num_workers:
            datapipes.seed_pipe(loader.dataset, pipe_seed)
            datapipes.shard(loader.dataset, position.ranks, position.rank)
            return LocalFeed(self._recipe, in_background=loader.timeout > 0)
        if not loader.prefetch_factor:
            raise ValueError("prefetch_factor must be greater than 0 when there are workers.")
        pool = self._session.pool(loader, self._recipe, position)
        return PoolFeed(
            pool, loader.persistent_workers, loader.prefetch_factor, loader.in_order, pipe_seed
        )

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        pipeline, asked_at = self._pipeline, perf_counter()
        if pipeline is None:
            self._refuse()
        self._session.unused = None
        pipeline.start_clock(asked_at)
        try:
            while True:
                self._mark_taken()
                batch = self._take(pipeline)
                try:
                    result = self._deliver(pipeline, batch, asked_at)
                finally:
                    batch.release()
                if result is not _EMPTIED:
                    return result
        except (KeyboardInterrupt, SystemExit, StallError):
            self.close(patience=BRIEF_SECONDS)
            raise
        finally:
            pipeline.stop_clock()

    def _take(self, pipeline: Pipeline) -> Batch:
        try:
            batch = pipeline.take()
        except Exception:  # A stall, a lost worker or no backend: no later batch can come.
            self.close(patience=BRIEF_SECONDS)
            raise
        if batch is None:
            was_open = self._pipeline is not None
            self.close()
            if was_open:
                self._triage.end_pass()
                self._is_finished = True
                self._session.finish(self._position)
            self._refuse()
        # A batch that raises counts as taken only if the user goes on, so a resume retries it.
        number = self._position.batches if self._is_iterable else batch.drawn.number
        self._unmarked = (number, batch.drawn.checksum) if number >= 0 else None
        return batch

    def _mark_taken(self) -> None:
        if self._unmarked is not None:
            self._position.take(*self._unmarked)
            self._unmarked = None

    def _deliver(self, pipeline: Pipeline, batch: Batch, asked_at: float) -> Any:
        rows = self._good_rows(pipeline, batch)
        began, fetched = perf_counter(), batch.fetched
        assert fetched is not None
        if not rows and not fetched.is_collated:
            return _EMPTIED
        with nested_scope(self._key_of(batch) + b"/batch"):
            result = fetched.collated if fetched.is_collated else self._collate(rows)
            if self._loader.batch_transform is not None:
                result = self._loader.batch_transform(result)
            if self._pins:  # Last, since a pinned copy has none of the tags that mixers read.
                result = pinning.pinned(result)
        collating = perf_counter() - began + batch.collate_seconds
        step = None if self._left_at is None else asked_at - self._left_at
        # Last, so that the threads that this wakes do not contend with the steps above.
        pipeline.refill(step or 0.0)
        self._mark_taken()
        samples = len(rows) or len(fetched.indices)
        self._session.recorder.add(batch, samples, perf_counter() - asked_at, step, collating)
        self._left_at = perf_counter()
        return result

    def _key_of(self, batch: Batch) -> bytes:
        assert batch.fetched is not None
        return batch.fetched.keys[0] if batch.fetched.keys else self._order.key

    def _good_rows(self, pipeline: Pipeline, batch: Batch) -> list[Row]:
        rows = self._triage.rows_of(batch)
        if rows and self._triage.wants_more(rows):
            if self._is_iterable:
                rows = repeat_good_rows(rows)
            else:
                stand_ins, key = self._order.stand_ins(batch.drawn), self._key_of(batch) + b"/spare"
                self._triage.replace(rows, stand_ins, key, functools.partial(pipeline.spare, batch))
        return [row for row in rows if row]

    def _collate(self, rows: list[Row]) -> Any:
        indices, samples = zip(*rows, strict=True)
        recipe = self._recipe
        if not recipe.is_batched:
            return recipe.collate_fn(filled(samples[0]))
        if recipe.collate_fn is data.default_collate:
            return collate(samples, indices, self._loader.memory_format)
        return recipe.collate_fn([filled(sample) for sample in samples])

    def _refuse(self) -> NoReturn:
        if self._is_finished:
            raise StopIteration
        raise RuntimeError(
            "This pass was closed before its end, by close(), an interrupt or an error. "
            "Iterate over the loader again to start another."
        )

    @property
    def has_raised(self) -> bool:
        """Whether the last batch that was asked for ended in an error."""
        return self._unmarked is not None

    def close(self, patience: float = PATIENCE_SECONDS) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None and self._process == os.getpid():
            pipeline.close(patience)
            self._session.leave(self)

    def __del__(self) -> None:
        if self._pipeline is not None:
            self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A pass cannot be pickled. Save loader.state_dict() instead.")
