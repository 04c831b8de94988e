"""What `on_error` does about the samples of a batch that failed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuaug._errors import GpuaugWarning, SampleError
from gpuaug._redaction import safe_cause
from gpuaug.loader.batch import Batch
from gpuaug.loader.failures import Failure
from gpuaug.loader.resume.position import Position
from gpuaug.plan.draws import Draws
from gpuaug.samples.collate import Sample

_MOST_IN_A_ROW = 1000
_MOST_ROUNDS = 200
_WARNED_ONE_BY_ONE = 10
_HINT = " To go on without such samples, give the loader on_error='skip'."


class Row(NamedTuple):
    index: Any
    sample: Sample


class SkippedSamples:
    """The samples that a loader went on without, each listed once however often it is met."""

    def __init__(self) -> None:
        self.errors: list[SampleError] = []
        self._known: set[tuple[str, str | None]] = set()

    def add(self, error: SampleError, verb: str) -> None:
        if (identity := (repr(error.index), error.source)) in self._known:
            return
        self._known.add(identity)
        self.errors.append(error)
        count = len(self.errors)
        if count <= _WARNED_ONE_BY_ONE:
            message = f"{verb} {error}"
        elif count == _WARNED_ONE_BY_ONE + 1 or str(count).rstrip("0") == "1":
            message = f"{verb} {count} samples so far. loader.skipped lists them all."
        else:
            return
        warnings.warn(message, GpuaugWarning, stacklevel=2)


class ErrorPolicy:
    """One pass's handling of bad samples."""

    def __init__(self, on_error: str, skipped: SkippedSamples, position: Position) -> None:
        self._on_error, self._skipped = on_error, skipped
        # A batch left with no sample is made anew where ranks have to take equal steps.
        self._refills, self._has_succeeded = position.ranks > 1, position.is_begun
        self._in_a_row = 0
        self._last: SampleError | None = None

    def _note_success(self) -> None:
        self._has_succeeded, self._in_a_row = True, 0

    def rows_of(self, batch: Batch) -> list[Row | None]:
        """A done batch's samples, with None for each that may be left out. It raises for others."""
        fetched = batch.fetched
        assert fetched is not None
        if fetched.error is not None:
            raise fetched.error
        if fetched.is_collated:
            self._note_success()
            return []
        batch.hand_over()
        rows: list[Row | None] = list(map(Row, fetched.indices, batch.samples))
        for row in sorted(fetched.failures):
            self._skip_or_raise(fetched.failures[row], fetched.indices[row])
            rows[row] = None
        if any(rows):
            self._note_success()
        elif self._in_a_row >= _MOST_IN_A_ROW:
            raise self._too_many_failures(f"{self._in_a_row} samples in a row have failed")
        return rows

    def _skip_or_raise(self, failure: Failure, index: Any) -> None:
        if self._on_error == "raise" or not failure.is_skippable:
            raise failure.error(index, _HINT * failure.is_skippable) from safe_cause(failure.cause)
        self._in_a_row += 1
        self._last = failure.error(index)
        self._skipped.add(self._last, "Skipped" if self._on_error == "skip" else "Replaced")

    def wants_more(self, rows: Sequence[Row | None]) -> bool:
        return not all(rows) if self._on_error == "replace" else self._refills and not any(rows)

    def replace(
        self,
        rows: list[Row | None],
        stand_ins: Sequence[Any],
        key: bytes,
        load: Callable[[list[Any], bytes], Batch],
    ) -> None:
        """Fill the gaps in `rows` with samples that `key` picks from `stand_ins`."""
        draws = Draws(key)
        for attempt in range(_MOST_ROUNDS):
            gaps = [at for at, row in enumerate(rows) if row is None]
            if not gaps:
                return
            indices = [stand_ins[draws.below(len(stand_ins))] for _ in gaps]
            spare = load(indices, b"%b %d/" % (key, attempt))
            try:
                for at, row in zip(gaps, self.rows_of(spare), strict=True):
                    rows[at] = row
            finally:
                spare.release()
        if not all(rows):
            raise self._too_many_failures(
                f"No sample to stand in was found in {_MOST_ROUNDS} tries"
            )

    def end_pass(self) -> None:
        if self._last is not None and not self._has_succeeded:
            raise self._too_many_failures("Every sample of this pass has failed")

    def _too_many_failures(self, what: str) -> SampleError:
        last, self._last = self._last, None
        assert last is not None
        return SampleError(
            f"{what}, so the fault is likely in the paths or in __getitem__. on_error='raise' "
            f"shows its traceback. The last was {last}",
            last.index,
            last.source,
        )


def repeat_good_rows(rows: list[Row | None]) -> list[Row | None]:
    """For a stream, in which no other sample can be asked for."""
    good = [row for row in rows if row]
    return [row or good[at % len(good)] for at, row in enumerate(rows)] if good else rows
