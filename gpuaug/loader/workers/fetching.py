"""Runs the dataset's own code for one batch, in whichever process or thread that is to happen."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import graph_settings

from gpuaug._errors import BadSample, Misuse
from gpuaug._redaction import safe_cause
from gpuaug.loader.failures import Failure, failure_of
from gpuaug.loader.misuse import leaf_remedy
from gpuaug.loader.workers.reuse import ReuseGuard
from gpuaug.plan.draws import enter_scope, nested_scope
from gpuaug.plan.rows import in_tables, picked
from gpuaug.samples import nest
from gpuaug.samples.arrays.eager import again_with_real_values
from gpuaug.samples.arrays.statistics import Statistic
from gpuaug.samples.columns import Column, Marks, Table, marked
from gpuaug.samples.sources import InMemory, keeper

NO_ROW = -1
_IMMUTABLE = nest.SCALARS | set(np.sctypeDict.values())


class FetchOptions(NamedTuple):
    """What fetching needs of the loader's arguments."""

    dataset: Any
    leaves: Marks | None
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    drop_last: bool
    has_transform: bool
    on_error: str
    marker: Any
    """The transform, if its `_marked(sample)` finds the leaves, as by Albumentations' keys."""
    guard: ReuseGuard

    @property
    def has_own_collate(self) -> bool:
        collate_fn = getattr(self.collate_fn, "func", self.collate_fn)
        is_ours = (getattr(collate_fn, "__module__", None) or "").startswith("gpuaug.")
        is_default = self.collate_fn in (data.default_collate, data.default_convert)
        return not (is_default or is_ours)

    @property
    def expects_leaves(self) -> bool:
        """False for a program written for torch, whose collate_fn wants its samples untouched."""
        return self.has_transform or bool(self.leaves) or not self.has_own_collate


class FetchRequest(NamedTuple):
    """A batch to fetch. Its samples' keys are `key` and their places, counted from `start`."""

    indices: Sequence[Any]
    key: bytes
    start: int = 0
    is_spare: bool = False


@dataclass(slots=True)
class Fetched:
    """A batch's rows: in `tables`, or among the `failures`. With no leaves it is `collated`."""

    indices: Sequence[Any] = ()
    keys: Sequence[bytes] = ()
    tables: Sequence[Table] = ()
    failures: dict[int, Failure] = field(default_factory=dict)
    has_leaves: bool = False
    is_collated: bool = False
    collated: Any = None
    error: BaseException | None = None
    is_end: bool = False
    seconds: float = 0.0


class Fetcher:
    """Serves one pass. It keeps the row that it is busy with in `at[0]`, for the watchdog."""

    def __init__(
        self,
        options: FetchOptions,
        at: Any,
        pipe_seed: int | None = None,
        worker: int | None = None,
    ) -> None:
        if pipe_seed is not None:
            graph_settings.apply_random_seed(
                options.dataset, torch.Generator().manual_seed(pipe_seed)
            )
        self._options, self._at, self._worker = options, at, worker
        self._expects_leaves = options.expects_leaves
        self._is_iterable = isinstance(options.dataset, data.IterableDataset)
        self._stream: Iterator[Any] | None = None
        self._streamed = 0
        self._marks_late = options.has_transform or bool(options.leaves)
        self._getitems = _batch_getter(options.dataset) if options.is_batched else None

    def open(self) -> None:
        """Begin an iterable dataset's stream."""
        if self._is_iterable and self._stream is None:
            self._stream = iter(self._options.dataset)

    def close(self) -> None:
        """Let go of the stream, and so of whatever it has open."""
        self._stream = iter(())
        self._options.guard.judge()

    def fetch(self, request: FetchRequest) -> Fetched:
        began, fetched, guard = perf_counter(), Fetched(), self._options.guard
        keeping = keeper.set(guard.kept)
        try:
            with nested_scope(b"%b%d/fetch" % (request.key, request.start)):
                values = (self._read_on if self._is_iterable else self._look_up)(request, fetched)
                self._at[0] = NO_ROW
                if not fetched.is_end:
                    self._tabulate(values, fetched)
                    self._collate_unless_rendered(request, fetched, values)
                    for table in fetched.tables if self._worker is None else ():
                        _copy_plain_entries(table.nest)
                    guard.watch(_first_arrays(fetched.tables))
        except Exception as error:
            fetched = Fetched(error=error)
        finally:
            keeper.reset(keeping)
        self._at[0] = NO_ROW
        fetched.seconds = perf_counter() - began
        return fetched

    def _kept(self, sample: Any) -> Any:
        guard = self._options.guard
        return guard.with_kept_arrays(sample) if self._marks_late and guard.is_wary else sample

    def _look_up(self, request: FetchRequest, fetched: Fetched) -> Any:
        fetched.indices = request.indices
        fetched.keys = _keys(request.key, request.start, len(request.indices))
        getitems = self._getitems
        if getitems is None:
            return self._one_by_one(self._options.dataset.__getitem__, fetched)
        try:
            values = getitems(request.indices)
        except Exception:  # Asking for each alone finds those that are at fault.
            values = self._one_by_one(lambda index: _only(getitems([index])), fetched)
            if not fetched.failures:
                raise
        return values

    def _one_by_one(self, get: Callable[[Any], Any], fetched: Fetched) -> list[Any]:
        values, at, keys = [], self._at, fetched.keys
        for row, index in enumerate(fetched.indices):
            at[0] = row
            enter_scope(keys[row])
            try:
                try:
                    sample = get(index)
                except Exception as error:
                    if not (leaf_remedy(error) or Statistic.__name__ in str(error)):
                        raise
                    enter_scope(keys[row])
                    sample = again_with_real_values(partial(get, index), error)
                values.append(self._kept(sample))
            except Exception as error:
                values.append(None)
                fetched.failures[row] = failure_of(error, "__getitem__")
        return values

    def _read_on(self, request: FetchRequest, fetched: Fetched) -> list[Any]:
        first, values = self._streamed, []
        keys = _keys(
            b"%bstream %d/" % (request.key, self._worker or 0), first, len(request.indices)
        )
        self.open()
        assert self._stream is not None
        for row, key in enumerate(keys):
            self._at[0] = row
            enter_scope(key)
            try:
                values.append(self._kept(next(self._stream)))
            except StopIteration:
                self.close()
                break
            except Exception as error:  # A generator that has raised cannot go on.
                raise failure_of(error, "__iter__").error(first + row) from safe_cause(error)
            self._streamed += 1
        fetched.is_end = not values or (self._options.drop_last and len(values) < len(keys))
        fetched.indices, fetched.keys = range(first, self._streamed), keys
        return values

    def _tabulate(self, values: Any, fetched: Fetched) -> None:
        """`__getitems__` may return anything that collate_fn understands, which makes no table."""
        marks, marker = self._options.leaves, self._options.marker
        if not isinstance(values, list | tuple) or len(values) != len(fetched.indices):
            if self._options.has_transform or marks:
                raise Misuse("__getitems__ must return a list with one sample for each index.")
            return

        def fail(row: int, error: Exception) -> None:
            fetched.failures[row] = failure_of(error, "__getitem__")

        def table(rows: list[int]) -> Table:
            samples = picked(values, rows)
            if any(sample is None for sample in samples):
                raise _NoSample("the dataset returned None. Return a sample, or raise an error.")
            if not self._expects_leaves and not (plain := Table(samples, rows, False)).leaves:
                return plain
            samples = [marked(sample, marks) for sample in samples] if marks else samples
            for at, row in enumerate(rows if marker else ()):
                with nested_scope(fetched.keys[row] + b"/mark"):
                    samples[at] = marker._marked(samples[at])
            return Table(samples, rows)

        rows = [row for row in range(len(values)) if row not in fetched.failures]
        fetched.tables = in_tables(rows, table, fail)
        for each in fetched.tables:
            if not self._options.has_own_collate:
                each.match_channels()
            if self._options.has_transform and not self._options.is_batched:
                each.mind_whole_batch()

    def _collate_unless_rendered(
        self, request: FetchRequest, fetched: Fetched, values: Any
    ) -> None:
        options = self._options
        fetched.has_leaves = options.has_transform or any(table.leaves for table in fetched.tables)
        if fetched.has_leaves or request.is_spare or not self._only_nones_to_filter(fetched):
            return
        try:
            fetched.collated = options.collate_fn(values if options.is_batched else values[0])
        except (TypeError, RuntimeError):
            if options.collate_fn is not data.default_collate or not fetched.tables:
                raise
            return  # gpuaug's own collation takes dataclasses, and names the samples that differ.
        fetched.is_collated, fetched.tables, fetched.keys = True, (), fetched.keys[:1]
        fetched.failures.clear()

    def _only_nones_to_filter(self, fetched: Fetched) -> bool:
        """Programs written for torch return None for a bad sample, and drop it in collate_fn."""
        is_theirs = not self._expects_leaves and self._options.on_error == "raise"
        return all(is_theirs and type(f.cause) is _NoSample for f in fetched.failures.values())


def shard_pipe(dataset: Any, ranks: int, rank: int, workers: int = 1, worker: int = 0) -> None:
    if isinstance(dataset, data.IterDataPipe | data.MapDataPipe):
        graph_settings.apply_sharding(dataset, workers * ranks, worker * ranks + rank)


def _copy_plain_entries(column: Column) -> None:
    """The dataset may write to them again before they are collated. Workers send copies."""
    if column.children is not None:
        for child in column.children.values():
            _copy_plain_entries(child)
    elif column.leaf is None and not set(map(type, column.values)) <= _IMMUTABLE:
        column.values = list(map(_copied, column.values))


def _first_arrays(tables: Sequence[Table]) -> Iterator[np.ndarray]:
    sources = (getattr(c.leaf, "_source", None) for table in tables for c in table.leaves)
    return (s.pixels for s in sources if type(s) is InMemory and s.pixels.flags.writeable)


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.copy("K") if isinstance(value, np.ndarray) else value.clone()
    if (found := nest.entries(value)) is None:
        return value
    entries = [entry if type(entry) in _IMMUTABLE else _copied(entry) for entry in found[1]]
    copy = nest.rebuild(value, found[0], entries)
    return copy if type(copy) is type(value) else value


class _NoSample(BadSample):
    pass


def _only(values: Any) -> Any:
    return values[0] if isinstance(values, list | tuple) else values


def _keys(prefix: bytes, start: int, count: int) -> list[bytes]:
    return [b"%b%d" % (prefix, place) for place in range(start, start + count)]


def _batch_getter(dataset: Any) -> Callable[[Any], Any] | None:
    # Subset's merely loops, which would hide which sample is being fetched.
    if getattr(type(dataset), "__getitems__", None) is data.Subset.__getitems__:
        return dataset.__getitems__ if _batch_getter(dataset.dataset) else None
    return getattr(dataset, "__getitems__", None) or None
