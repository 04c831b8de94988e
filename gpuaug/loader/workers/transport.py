"""How a fetched batch travels from a worker."""

from __future__ import annotations

import io
import pickle
import traceback
from collections.abc import Container
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
import torch

from gpuaug._errors import SampleError
from gpuaug._redaction import redact
from gpuaug.loader.failures import DESCRIPTORS_REMEDY, shortage_remedy
from gpuaug.loader.workers.fetching import Fetched
from gpuaug.plan.steps.function import Portable
from gpuaug.translation import remote

E = TypeVar("E", bound=BaseException)

# Below this, an array is quicker through the pipe than through shared memory.
_LARGE_BYTES = 16_384
_ALIGNMENT = 64
_NUMPY_DTYPES = {
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.float16, torch.float32, torch.float64,
}  # fmt: skip

SHARED_MEMORY_REMEDY = (
    "Enlarge /dev/shm (in Docker, --shm-size=8g or --ipc=host), lower num_workers, prefetch_factor "
    "or batch_size, or return gpuaug.Image(path) in place of pixels, which needs almost none."
)


def pack(request_id: int, fetched: Fetched, worker: int, steps: Container[Any]) -> memoryview:
    """A message for `pickle.loads`. If the batch cannot travel, it holds the error instead.

    `steps` has the tokens of the untranslated steps that every worker has.
    """
    try:
        return ForkingPickler.dumps((request_id, _sendable(fetched, worker, steps)))
    except Exception as error:
        error.add_note(f"The samples {list(fetched.indices)} could not be sent from their worker.")
        return ForkingPickler.dumps((request_id, Fetched(error=portable(error, worker))))


def _sendable(fetched: Fetched, worker: int, steps: Container[Any]) -> Fetched:
    failures = {
        row: failure._replace(cause=portable(failure.cause, worker))
        for row, failure in fetched.failures.items()
    }
    return replace(
        fetched,
        tables=_Tables(fetched.tables, steps) if fetched.tables else (),  # type: ignore[arg-type]
        failures=failures,
        error=fetched.error and portable(fetched.error, worker),
    )


def portable(error: E, worker: int) -> E | RuntimeError:
    """A copy that is sure to unpickle, with the worker's traceback as a note."""
    text = "".join(traceback.format_exception(error))
    copy: E | RuntimeError
    if shortage_remedy(error) == DESCRIPTORS_REMEDY and not isinstance(error, SampleError):
        copy = RuntimeError(f"Worker {worker} failed ({error}). {DESCRIPTORS_REMEDY}")
    elif "shared memory" in str(error) or "</torch_" in str(error):
        copy = RuntimeError(f"Worker {worker} ran out of shared memory. {SHARED_MEMORY_REMEDY}")
    else:
        try:
            copy = pickle.loads(pickle.dumps(error))
        except Exception:
            copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In worker {worker}:\n{redact(text)}")
    return copy


class ByValue:
    """Unpickles as `value`, even if that holds lambdas or local classes."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (dumps(self._value),)


def dumps(value: Any, steps: Container[Any] | None = None, **options: Any) -> bytes:
    pickler = _Pickler(stream := io.BytesIO(), protocol=5, **options)
    pickler.steps = steps
    pickler.dump(value)
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    steps: Container[Any] | None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        # What can be imported goes by name, so that the user's classes stay the same classes.
        if kind is FunctionType or isinstance(value, type):
            if "<" in value.__qualname__:
                import cloudpickle

                return pickle.loads, (cloudpickle.dumps(value),)
        elif kind is remote.Step and self.steps is not None:
            is_shared = value.token in self.steps
            return remote.named, (value.token if is_shared else dumps(Portable(value.function)),)
        elif kind is np.ndarray:
            if not value.flags.forc:
                return np.ascontiguousarray(value).__reduce_ex__(5)
        elif kind is torch.Tensor and _has_array_form(value):
            return _tensor, (value.numpy(force=True),)
        return NotImplemented


def _has_array_form(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.dtype in _NUMPY_DTYPES and not tensor.requires_grad


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)


class _Tables:
    """Unpickles as `tables`, with all their large arrays in one block of shared memory."""

    def __init__(self, tables: Any, steps: Container[Any]) -> None:
        self._tables, self._steps = tables, steps
        self._large: list[memoryview] = []

    def _stays_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE_BYTES:
            return True
        self._large.append(buffer.raw())
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        pickled = dumps(self._tables, self._steps, buffer_callback=self._stays_in_band)
        if not self._large:
            return pickle.loads, (pickled,)
        spans, end = [], 0
        for view in self._large:
            start = end + -end % _ALIGNMENT
            spans.append((start, end := start + view.nbytes))
        block = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(end))
        for (start, stop), view in zip(spans, self._large, strict=True):
            block.numpy()[start:stop] = view
        return _load_tables, (pickled, block, spans)


def _load_tables(pickled: bytes, block: torch.Tensor, spans: list[tuple[int, int]]) -> Any:
    memory = block.numpy()
    return pickle.loads(pickled, buffers=[memory[start:stop] for start, stop in spans])
