"""Has Accelerate keep a gpuaug loader, where it would build torch's in its place.

It offers no hook, so its two functions that rebuild a loader are wrapped. For any other loader
their results are returned untouched.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.util import find_spec
from types import FunctionType
from typing import Any

from torch.utils import data

_MODULE = "accelerate.data_loader"
_SHARDED = ("dataset", "batch_size", "drop_last", "sampler", "batch_sampler", "generator")


def patch(kind: type) -> None:
    """Act on loaders of this `kind`: now, or as soon as Accelerate is imported."""
    if (module := sys.modules.get(_MODULE)) is None:
        if not any(type(finder) is _OnImport for finder in sys.meta_path):
            sys.meta_path.insert(0, _OnImport(kind))
        return
    for name, mend in [("prepare_data_loader", _prepared), ("skip_first_batches", _skipping)]:
        function = getattr(module, name, None)
        if function is not None and "_gpuaug" not in (function.__kwdefaults__ or ()):
            _wrap_in_place(function, kind, mend)


class _OnImport(MetaPathFinder):
    """Waits for that one module, and then leaves. Importing it here would cost every user time."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            patch(self._kind)

        spec.loader.exec_module = execute_and_patch
        return spec


def _wrap_in_place(function: Any, kind: type, mend: Callable[..., Any]) -> None:
    """Programs import the function by name, perhaps long before they make a loader."""
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__

    def wrapper(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(dataloader, *args, **kwargs)
        given = _unwrapped(dataloader)
        given = getattr(given, "base_dataloader", given)
        return (
            mend(copy.copy(given), result, *args, **kwargs) if isinstance(given, kind) else result
        )

    def forward(*args: Any, _gpuaug: Any, **kwargs: Any) -> Any:
        return _gpuaug(*args, **kwargs)

    function.__kwdefaults__, function.__wrapped__ = {"_gpuaug": wrapper}, original
    function.__code__ = forward.__code__


def _unwrapped(loader: Any) -> Any:
    """On XLA, Accelerate's loader has one more around it."""
    return loader if isinstance(loader, data.DataLoader) else getattr(loader, "dataloader", loader)


def _prepared(ours: Any, result: Any, *_: Any, **__: Any) -> Any:
    plain = _unwrapped(result).base_dataloader
    is_seeded = ours.seed is not None and ours.generator is None
    vars(ours).update({name: getattr(plain, name) for name in _SHARDED})
    # Accelerate lends a random generator so that ranks shuffle alike, which a seed ensures.
    for sampler in ours._samplers() if is_seeded else ():
        if type(sampler) is data.RandomSampler:
            sampler.generator = None
    return _holding(ours, result)


def _skipping(ours: Any, result: Any, num_batches: int = 0) -> Any:
    if not isinstance(ours.dataset, data.IterableDataset):  # Accelerate drops a stream's itself.
        ours._skipped_batches += num_batches
    return _holding(ours, result) if hasattr(_unwrapped(result), "base_dataloader") else ours


def _holding(ours: Any, result: Any) -> Any:
    """Put `ours` inside Accelerate's loader, and keep their two counts of epochs as one."""
    outer = _unwrapped(result)
    outer.base_dataloader, outer.dl_state_dict = ours, ours.state_dict()
    if hasattr(outer, "iteration"):
        outer.begin, outer.set_epoch = partial(_begin, outer), partial(_set_epoch, outer)
    return result


def _begin(outer: Any) -> None:
    """Accelerate opens each pass with this, and then calls `set_epoch` with its own count."""
    outer.iteration = outer.base_dataloader._session.upcoming.epoch
    type(outer).begin(outer)


def _set_epoch(outer: Any, epoch: int) -> None:
    outer.iteration = epoch
    outer.base_dataloader.set_epoch(epoch)
    outer.dl_state_dict = outer.base_dataloader.state_dict()
