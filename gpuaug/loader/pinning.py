"""`pin_memory`, for the part of a batch that stays on the host."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from gpuaug.samples import nest


def can_pin() -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found that supports it, "
            "so pinned memory won't be used.",
            stacklevel=2,
        )
        return False
    return True


def pinned(node: Any) -> Any:
    if isinstance(node, torch.Tensor):
        return node.pin_memory() if node.is_cpu else node
    found = None if hasattr(node, "pin_memory") else nest.entries(node)
    if found is None:
        return pin_memory(node)
    keys, values = found
    return nest.rebuild(node, keys, [pinned(value) for value in values])
