"""How a transform looks at its samples' masks while it is planned."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuaug.plan.ops import Warp
from gpuaug.samples.maps import Mask
from gpuaug.samples.tracks import Plan
from gpuaug.storage.opened import kept_whole
from gpuaug.transforms.geometry import warps


def reduced_masks(
    plan: Plan, longest: int, trial: Warp | None = None, kinds: Any = Mask
) -> list[np.ndarray] | None:
    """Each row's first leaf of `kinds` as it now stands, or would after `trial`; None if none.

    They are arrays (..., h, w) on the host, sampled nearest so that no side is over `longest`.
    Each file is decoded once for all looks and for the batch, so the caller `_is_costly`.
    """
    track = next((track for track in plan.tracks if isinstance(track.leaf, kinds)), None)
    if track is None:
        return None
    for row in plan.rows.tolist():
        track.sources[row] = kept_whole(track.sources[row])
    look = Plan([track.take(plan.rows)], [b""] * len(plan))
    if trial is not None:
        look.add(trial)
    warps.resize(look, np.minimum(look.sizes, longest), ("nearest", None))
    return track.leaf._compute(look.tracks[0])
