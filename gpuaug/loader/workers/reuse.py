"""Copies the pixels that a dataset may write to again before their sample is rendered.

To copy them all would slow a dataset that crops from large arrays many times over. So only small
buffers always are. Large ones are copied for a trial, and after it if any was then written to.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gpuaug._errors import warn_once
from gpuaug.samples import nest

_SMALL_BYTES = 2**18
# Each array uses up its size of the trial, within these bounds: so it takes 4 to 1,024 of them.
_TRIAL_BYTES, _LEAST_USED, _MOST_USED = 2**25, 2**15, 2**23
_LARGEST_TRIED = 2**26


class ReuseGuard:
    """For one dataset in one process. While it `is_wary`, large arrays are copied too."""

    def __init__(self) -> None:
        self.is_wary, self._is_reused, self._left = True, False, _TRIAL_BYTES
        self._on_trial: list[tuple[np.ndarray, np.ndarray]] = []
        self._watched: list[tuple[weakref.ref[np.ndarray], bytes]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return ReuseGuard, ()

    def kept(self, pixels: np.ndarray) -> np.ndarray:
        """`pixels`, or a copy if they need one."""
        owner: Any = pixels
        while type(owner.base) is np.ndarray:
            owner = owner.base
        size = owner.nbytes
        if (outer := owner.base) is not None:
            if isinstance(outer, bytes) or getattr(outer, "filename", None):  # Or a mapped file.
                return pixels
            size = outer.untyped_storage().nbytes() if torch.is_tensor(outer) else size
        return pixels.copy("K") if size <= _SMALL_BYTES else self._copy_if_wary(pixels)

    def with_kept_arrays(self, sample: Any) -> Any:
        """For arrays and tensors that become leaves only once their whole batch is fetched."""

        def kept(value: Any) -> Any:
            if value.ndim not in (2, 3) or getattr(value, "filename", None):
                return value
            if isinstance(value, np.ndarray):
                return self._copy_if_wary(value)
            try:
                copy = self._copy_if_wary(value.numpy())
            except (TypeError, RuntimeError):  # It is no plain tensor on the CPU.
                return value
            tensor = torch.from_numpy(copy).as_subclass(type(value))
            vars(tensor).update(vars(value))
            return tensor

        result = nest.replace(sample, np.ndarray | torch.Tensor, kept)
        if result is sample and not self._on_trial:  # The search itself must not go on for ever.
            self._left -= _LEAST_USED
            self.is_wary = self._is_reused or self._left >= 0
        return result

    def _copy_if_wary(self, pixels: np.ndarray) -> np.ndarray:
        if self._is_reused:
            return pixels.copy("K")
        if not self.is_wary or pixels.nbytes > _LARGEST_TRIED:
            return pixels
        self._left -= min(max(pixels.nbytes, _LEAST_USED), _MOST_USED)
        if self._left < 0:
            self.judge()
            return self._copy_if_wary(pixels)
        self._on_trial.append((pixels, copy := pixels.copy("K")))
        return copy

    def judge(self) -> None:
        """Look at the arrays on trial, and let go of them."""
        tried, self._on_trial, self._watched = self._on_trial, [], []
        self._is_reused |= not all(
            np.array_equal(*pair, pair[0].dtype.kind == "f") for pair in tried
        )
        self.is_wary = self._is_reused or self._left >= 0

    def watch(self, arrays: Iterable[np.ndarray]) -> None:
        """Notice a reuse that begins after the trial, by a glimpse of some arrays of each batch."""
        if any((now := held()) is not None and _glimpse(now) != was for held, was in self._watched):
            self.is_wary = self._is_reused = True
            warn_once(
                "The dataset has begun to write to an array that an earlier sample's leaf still "
                "needs, so a few samples got each other's pixels. Later ones are copied. Give the "
                "leaf a copy, as in gpuaug.Image(array.copy())."
            )
        self._watched = [(weakref.ref(array), _glimpse(array)) for array in arrays]


def _glimpse(pixels: np.ndarray) -> bytes:
    return pixels[:: len(pixels) // 8 + 1, :: pixels.shape[1] // 8 + 1].tobytes()
