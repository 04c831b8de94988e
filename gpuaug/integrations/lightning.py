"""Tells a loader that Lightning drives it.

Lightning counts batches itself and never ends a pass, so its state at the last batch must resume
with the next epoch, where anyone else's resumes with an empty pass. It calls `state_dict` as
anyone does. What sets it apart is that it opens a pass first, and only then looks for the sampler,
to give it the epoch.
"""

from __future__ import annotations

from typing import Any


class WatchedSampler:
    """The loader's attribute `sampler`, which notes a look between `iter` and the first `next`."""

    def __get__(self, loader: Any, owner: type) -> Any:
        if loader is None:
            return self
        if (session := getattr(loader, "_session", None)) and session.is_untouched:
            session.is_under_lightning = True
        return vars(loader)["sampler"]

    def __set__(self, loader: Any, sampler: Any) -> None:
        vars(loader)["sampler"] = sampler
