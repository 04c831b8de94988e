"""What a leaf may have become since it was recorded. Its `_family` knows, and `_copy` asks."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuaug.samples.arrays.formulas import Formula
from gpuaug.samples.calls import Computed

View = Callable[[Any], Any]
"""Takes an array to one of its views."""


class Family:
    """A leaf and the views taken of it, each of which lists the way to it in `_views`.

    They stay recorded until one of them is computed. From then on they are views of one array,
    and if that is written to, it replaces what was recorded.
    """

    def __init__(self, base: Any) -> None:
        self._base = base
        self.members: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._array: np.ndarray | None = None
        self._as_computed: bytes | None = None

    def pixels(self, views: tuple[View, ...]) -> np.ndarray:
        if self._array is None:
            self._array = self._base._array()
            self._as_computed = self._array.tobytes()
        pixels = self._array
        for view in views:
            pixels = view(pixels)
        return pixels

    def narrow(self) -> None:
        """Hold int64 ids as their file would, which is how other libraries take them."""
        if self._array is not None and (ids := self._array).dtype == np.int64:
            self._array = ids.astype(np.uint8 if 0 <= ids.min() <= ids.max() < 256 else np.int32)

    def current(self, recorded: Any, views: tuple[View, ...]) -> Any:
        if self._array is None:
            return recorded
        if self._as_computed is not None and self._array.tobytes() != self._as_computed:
            self._as_computed = None
        if self._as_computed is not None:
            return recorded
        return recorded._holding(self.pixels(views).copy(), recorded._form().axes)

    def is_shared(self) -> bool:
        """Whether a change to one member could be seen through something else."""
        return self._array is not None or len(self.members) > 1


class Pending:
    """A `formula` of what was recorded, which stays one if the leaf is or becomes a mask.

    `use` is the first call in it, to which an image's computing is put down.
    """

    def __init__(self, formula: Formula, use: Computed) -> None:
        self.formula, self.use, self._result = formula, use, None

    def current(self, recorded: Any, views: tuple[View, ...]) -> Any:
        self._result = self._result or recorded._evaluated(self)
        return self._result._copy()

    def is_shared(self) -> bool:
        return False
