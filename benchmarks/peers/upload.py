"""torch's loader, with its batches brought to a device as torch's guide advises."""

from __future__ import annotations

from gpuaug.bench.loaders import Mapped, in_workers
from gpuaug.bench.workloads import Case, Epochs


def in_workers_for(device: str, case: Case, dataset: Mapped) -> Epochs:
    if device == "cpu":
        return in_workers(case, dataset)
    epochs = in_workers(case, dataset, pin_memory=True)
    return lambda batches: (
        [part.to(device, non_blocking=True) for part in batch] for batch in epochs(batches)
    )
