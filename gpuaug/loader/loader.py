"""`gpuaug.DataLoader`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from gpuaug._errors import BadSample, SampleError
from gpuaug.backends.choice import open_backend, resolve_device
from gpuaug.plan.draws import enter_scope
from gpuaug.samples.collate import collate, filled
from gpuaug.samples.marking import mark
from gpuaug.samples.planning import plan_sample
from gpuaug.storage.store import Store
from gpuaug.transforms.containers import as_transform


class DataLoader(torch.utils.data.DataLoader):
    """Torch's loader, with decoding and augmentation done by a backend."""

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        transform: Any = None,
        leaves: Any = None,
        batch_transform: Any = None,
        device: Any = "auto",
        backend: str = "auto",
        seed: int | None = None,
        dtype: torch.dtype = torch.float32,
        memory_format: torch.memory_format = torch.contiguous_format,
        cache: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, *args, **kwargs)
        self.transform = None if transform is None else as_transform(transform)
        self.leaves, self.batch_transform = leaves, batch_transform
        self.device, self.backend, self.seed = device, backend, seed
        self.dtype, self.memory_format, self.cache = dtype, memory_format, cache
        self._passes = 0
        self._store: Any = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        device = resolve_device(self.device)
        self._store = self._store or Store(self.cache, device)
        backend = open_backend(self.backend, device, self.memory_format)
        seed = int(torch.randint(2**62, ())) if self.seed is None else self.seed
        self._passes += 1
        for number, indices in enumerate(self._index_sampler):
            indices = indices if self._auto_collation else [indices]
            yield self._batch(backend, indices, b"%d/%d/%d" % (seed, self._passes, number))

    def _batch(self, backend: Any, indices: list[Any], batch_key: bytes) -> Any:
        work, samples = backend.begin(len(indices)), []
        try:
            for row, index in enumerate(indices):
                key = b"%b/%d" % (batch_key, row)
                enter_scope(key)
                samples.append(sample := mark(self.dataset[index], self.leaves))
                opened = {k: self._store.request(*f).open() for k, f in sample.files().items()}
                work.add(row, plan_sample(sample, opened, self.transform, key, self.dtype))
            for row, problem in work.finish().items():
                index = indices[row]
                raise problem
        except BadSample as error:
            raise SampleError(f"dataset[{index!r}]: {error}", index, error.source) from error
        finally:
            enter_scope(None)
        work.hand_over()
        if not self._auto_collation:
            batch = filled(samples[0])
        elif self.collate_fn is torch.utils.data.default_collate:
            batch = collate(samples, indices, self.memory_format)
        else:
            batch = self.collate_fn([filled(sample) for sample in samples])
        return self.batch_transform(batch) if self.batch_transform else batch
