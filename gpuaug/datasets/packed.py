"""Long lists held in a few buffers.

Reading a Python object changes its reference count, so a forked worker ends up with its own copy
of every list that it reads. Buffers stay shared.
"""

from __future__ import annotations

import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuaug._redaction import redact


class Packed(Sequence[Any]):
    """A read-only list whose items are made on demand."""

    def _item(self, index: int) -> Any:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._item(position) for position in range(len(self))[index]]
        return self._item(position_in(self, index))

    def __iter__(self) -> Iterator[Any]:
        return map(self._item, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | Packed):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        if len(self) <= 6:
            return redact(repr(self[:]))
        return f"{redact(repr(self[:5]))[:-1]}, ... {len(self):,} in all]"


def position_in(items: Any, index: Any) -> int:
    position, count = operator.index(index), len(items)
    if not -count <= position < count:
        raise IndexError(f"index {position} is out of range for {count} samples.")
    return position % count


class Blobs(Packed):
    def __init__(self, blobs: Iterable[Any] = ()) -> None:
        self._data = bytearray()
        self._bounds = array("q", [0])
        for blob in blobs:
            self.append(blob)

    def append(self, blob: Any) -> None:
        self._data += blob
        self._bounds.append(len(self._data))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def lengths(self) -> np.ndarray:
        return np.diff(self._bounds)

    def _item(self, index: int) -> Any:
        return self._data[self._bounds[index] : self._bounds[index + 1]]


class Texts(Blobs):
    # Names that are not valid UTF-8 come from the filesystem with lone surrogates in them.
    def append(self, blob: str) -> None:
        super().append(blob.encode("utf-8", "surrogatepass"))

    def _item(self, index: int) -> str:
        return super()._item(index).decode("utf-8", "surrogatepass")


class Paths(Packed):
    """File names, with each folder stored once."""

    _MOST_FOLDERS = 2**14

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._names, self._folders = Texts(), Texts()
        self._folder_of = array("H")
        self._folders.append("")
        self._numbers = {"": 0}
        for path in paths:
            self.append(path)

    def append(self, path: str) -> None:
        folder = path[: path.rfind("/") + 1]
        number = self._numbers.get(folder)
        if number is None and len(self._numbers) < self._MOST_FOLDERS:
            number = self._numbers[folder] = len(self._numbers)
            self._folders.append(folder)
        self._folder_of.append(number or 0)
        self._names.append(path[len(folder) :] if number else path)

    def __len__(self) -> int:
        return len(self._folder_of)

    def _item(self, index: int) -> str:
        return self._folders._item(self._folder_of[index]) + self._names._item(index)


class Numbers(Packed):
    """A Python number for each sample, or an array where a sample has several."""

    def __init__(self, values: Any) -> None:
        self._values = np.asarray(values)

    def __len__(self) -> int:
        return len(self._values)

    def _item(self, index: int) -> Any:
        return self._values.item(index) if self._values.ndim == 1 else self._values[index].copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._values, dtype=dtype)


class Pairs(Packed):
    def __init__(self, firsts: Packed, seconds: Packed) -> None:
        self._firsts, self._seconds = firsts, seconds

    def __len__(self) -> int:
        return len(self._firsts)

    def _item(self, index: int) -> tuple[Any, Any]:
        return self._firsts._item(index), self._seconds._item(index)
