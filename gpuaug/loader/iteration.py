"""One pass over a loader: what `iter(loader)` returns."""

from __future__ import annotations

import functools
import operator
import warnings
from time import perf_counter
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gpuaug._errors import StallError, warn_once
from gpuaug.loader.bad_samples import ErrorPolicy, Row, repeat_good_rows
from gpuaug.loader.batch import Batch
from gpuaug.loader.failures import shortage_remedy
from gpuaug.loader.pipeline import Pipeline
from gpuaug.loader.resume.position import Position
from gpuaug.loader.threads import BRIEF_SECONDS
from gpuaug.plan.draws import nested_scope
from gpuaug.samples import nest
from gpuaug.samples.collate import collate, filled
from gpuaug.transforms.containers import on_batch

if TYPE_CHECKING:
    from gpuaug.loader import DataLoader
    from gpuaug.storage.store import Store

_EMPTIED: Any = object()
_UNEQUAL_STEPS = (
    "Every sample of a batch was bad, and a stream has no others to give, so this rank takes fewer "
    "steps than the other ranks, which may wait for it for ever. Take the files in loader.skipped "
    "out of the stream, or train within torch.distributed.algorithms.Join."
)


class Pass(_BaseDataLoaderIter):
    """No thread refers to a pass, so dropping it, as `break` does, closes it at once.

    It uses nothing of its base, by which trainers recognise an iterator that cannot be pickled.
    """

    def __init__(self, loader: DataLoader, position: Position) -> None:
        self._loader, self._session, self._position = loader, loader._session, position
        self._pins = loader.pin_memory and _can_pin()
        self._is_finished = False
        self._left_at: float | None = None
        self._unmarked: tuple[int, int] | None = None
        self._pipeline = pipeline = Pipeline(loader, position)
        self._order = pipeline.order
        self._policy = ErrorPolicy(loader.on_error, self._session.skipped, position)
        try:
            pipeline.start()
        except BaseException as error:
            pipeline.close(BRIEF_SECONDS)
            if remedy := shortage_remedy(error):
                error.add_note(remedy)
            raise

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        pipeline, asked_at = self._pipeline, perf_counter()
        if pipeline.is_closed:
            self._refuse()
        self._session.is_untouched, self._session.loaded = False, None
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
            pipeline.close(BRIEF_SECONDS)
            raise
        except StopIteration as error:
            if self._is_finished:
                raise
            raise RuntimeError(
                "batch_transform, collate_fn or other code of yours raised StopIteration, which "
                "would have ended the epoch early. Its traceback is above. Catch it there, or "
                "give next() a default."
            ) from error
        finally:
            pipeline.stop_clock()

    def _take(self, pipeline: Pipeline) -> Batch:
        try:
            batch = pipeline.take()
        except Exception:  # A stall, a lost worker or no backend: no later batch can come.
            pipeline.close(BRIEF_SECONDS)
            raise
        if batch is None:
            if not pipeline.is_closed:
                pipeline.close()
                self._policy.end_pass()
                self._is_finished = True
                self._session.finished = self._position
                if self._session.current is self._position:
                    self._session.current = None
            self._refuse()
        # A batch that raises counts as taken only if the user goes on, so a resume retries it.
        number = self._position.batches if self._order.is_iterable else batch.drawn.number
        self._unmarked = (number, batch.drawn.checksum) if number >= 0 else None
        pipeline.has_raised = number >= 0
        return batch

    def _mark_taken(self) -> None:
        if self._unmarked is not None:
            self._position.take(*self._unmarked)
            self._unmarked, self._pipeline.has_raised = None, False

    def _deliver(self, pipeline: Pipeline, batch: Batch, asked_at: float) -> Any:
        rows = self._good_rows(pipeline, batch)
        began, fetched = perf_counter(), batch.fetched
        assert fetched is not None
        if not rows and not fetched.is_collated:
            return _EMPTIED
        if (store := self._session.store) is not None and store.is_outgrown:
            self._warn_outgrown(store, batch)
        with nested_scope(self._key_of(batch) + b"/batch"):
            result = fetched.collated if fetched.is_collated else self._collate(rows)
            if self._loader.batch_transform is not None:
                result = on_batch(self._loader.batch_transform, result)
            if self._pins:  # Last, since a pinned copy has none of the tags that mixers read.
                result = _pinned(result)
        collating = perf_counter() - began + batch.collate_seconds
        step = None if self._left_at is None else asked_at - self._left_at
        # Last, so that the threads that this wakes do not contend with the steps above.
        pipeline.refill(step or 0.0)
        self._mark_taken()
        samples = len(rows) or len(fetched.indices)
        self._session.recorder.add(batch, samples, perf_counter() - asked_at, step, collating)
        self._left_at = perf_counter()
        return result

    def _warn_outgrown(self, store: Store, batch: Batch) -> None:
        files = [table.files(at).values() for table, at in filter(None, batch.samples)]
        if any(files):
            sampler = self._loader._samplers()[-1]
            is_subset = isinstance(sampler, data.SubsetRandomSampler)
            count = operator.length_hint(sampler if is_subset else self._loader.dataset)
            store.warn_outgrown([[reading for _, reading in own] for own in files], count or None)

    def _key_of(self, batch: Batch) -> bytes:
        assert batch.fetched is not None
        return batch.fetched.keys[0] if batch.fetched.keys else self._order.key

    def _good_rows(self, pipeline: Pipeline, batch: Batch) -> list[Row]:
        rows = self._policy.rows_of(batch)
        if rows and self._policy.wants_more(rows):
            if self._order.is_iterable:
                rows = repeat_good_rows(rows)
                if not any(rows) and self._position.ranks > 1:
                    warn_once(_UNEQUAL_STEPS)
            else:
                stand_ins, key = self._order.stand_ins(batch.drawn), self._key_of(batch) + b"/spare"
                self._policy.replace(rows, stand_ins, key, functools.partial(pipeline.spare, batch))
        return [row for row in rows if row]

    def _collate(self, rows: list[Row]) -> Any:
        indices, samples = zip(*rows, strict=True)
        loader = self._loader
        if not loader._auto_collation:
            return loader.collate_fn(filled(samples[0]))
        if loader.collate_fn is data.default_collate:
            return collate(samples, indices, loader.memory_format)
        return loader.collate_fn([filled(sample) for sample in samples])

    def _refuse(self) -> NoReturn:
        if self._is_finished:
            raise StopIteration
        raise RuntimeError(
            "This pass was closed before its end, by close(), an interrupt or an error. "
            "Iterate over the loader again to start another."
        )

    def close(self) -> None:
        # Opening the pass may have failed.
        if hasattr(self, "_pipeline") and not self._pipeline.is_closed:
            self._pipeline.close()

    __del__ = close

    def __reduce__(self) -> NoReturn:
        raise TypeError("A pass cannot be pickled. Save loader.state_dict() instead.")


def _can_pin() -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found that supports it, "
            "so pinned memory won't be used.",
            stacklevel=2,
        )
        return False
    return True


def _pinned(node: Any) -> Any:
    if isinstance(node, torch.Tensor):
        return node.pin_memory() if node.is_cpu else node
    found = None if hasattr(node, "pin_memory") else nest.entries(node)
    if found is None:
        return pin_memory(node)
    keys, values = found
    return nest.rebuild(node, keys, [_pinned(value) for value in values])
