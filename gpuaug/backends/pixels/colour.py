"""Steps that mix an image's channels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from gpuaug.backends.pixels.parameters import columns, upload
from gpuaug.plan.pixel_ops import LUMA, Adjustment, Grey, Jitter, Reorder

Blend = tuple[float, float, float, float]
"""The shares of the pixel, of its grey and of the image's mean grey; and the least result."""

_IDLE: Blend = (1.0, 0.0, 0.0, -math.inf)


def blend_of(name: Adjustment, factor: float) -> Blend:
    return factor, (1 - factor) * (name == "saturation"), (1 - factor) * (name == "contrast"), 0.0


def grey(pixels: torch.Tensor, ops: Sequence[Grey]) -> torch.Tensor:
    return _luminance(pixels).repeat(1, ops[0].channels_after(pixels.shape[1]), 1, 1)


def reorder(pixels: torch.Tensor, ops: Sequence[Reorder]) -> torch.Tensor:
    sources = upload([op.sources for op in ops], pixels).long()
    return pixels.gather(1, sources.view(len(ops), -1, 1, 1).expand(-1, -1, *pixels.shape[2:]))


def jitter(pixels: torch.Tensor, ops: Sequence[Jitter]) -> torch.Tensor:
    """Every order fits the same slots: some blends, one turn of hue, and some more blends."""
    befores, turns, afters = zip(*map(_around_hue, ops), strict=True)
    early, late = _slots(befores), _slots(afters)
    rows = [
        [turn or 0.0, turn is not None, *(value for slot in early + late for value in slot[row])]
        for row, turn in enumerate(turns)
    ]
    turn, turned, *shares = columns(rows, pixels)
    for at, slot in enumerate(early):
        pixels = _blend(pixels, slot, shares[4 * at : 4 * at + 4])
    if None not in turns:
        pixels = _turn_hue(pixels, turn)
    elif set(turns) != {None}:
        pixels = torch.where(turned > 0, _turn_hue(pixels, turn), pixels)
    for at, slot in enumerate(late, len(early)):
        pixels = _blend(pixels, slot, shares[4 * at : 4 * at + 4])
    return pixels


def _around_hue(op: Jitter) -> tuple[list[Blend], float | None, list[Blend]]:
    names = [name for name, _ in op.steps]
    at = names.index("hue") if "hue" in names else len(names)
    blends = [blend_of(*step) for step in op.steps]
    return blends[:at], dict(op.steps).get("hue"), blends[at + 1 :]


def _slots(rows: Sequence[list[Blend]]) -> list[list[Blend]]:
    count = max(map(len, rows))
    return [[row[at] if at < len(row) else _IDLE for row in rows] for at in range(count)]


def _blend(pixels: torch.Tensor, slot: list[Blend], shares: list[torch.Tensor]) -> torch.Tensor:
    own, of_grey, of_mean, least = shares
    if any(blend[1] or blend[2] for blend in slot):
        luminance = _luminance(pixels)
        rest = torch.addcmul(luminance.mean((2, 3), keepdim=True) * of_mean, luminance, of_grey)
        blended = torch.addcmul(rest, pixels, own)
    else:
        blended = pixels * own
    return blended.clamp_(least, 1 - least)


def _luminance(pixels: torch.Tensor) -> torch.Tensor:
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = pixels.split(1, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _turn_hue(pixels: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    """A turn in HSV keeps each pixel's least and greatest values, so it needs no round trip."""
    red, green, blue = pixels.split(1, dim=1)
    least, most = torch.aminmax(pixels, dim=1, keepdim=True)
    spread = most - least
    not_red = torch.where(most == green, blue - red + 2 * spread, red - green + 4 * spread)
    sixths = torch.where(most == red, green - blue, not_red) / spread.clamp_min(1e-20)
    primaries = torch.arange(3, device=pixels.device).view(1, 3, 1, 1) * 2
    # A channel is at its greatest within one sixth of its primary, and least beyond two.
    from_opposite = (sixths + (6 * turn - primaries)).remainder_(6).sub_(3).abs_()
    return torch.addcmul(least, spread, from_opposite.sub_(1).clamp_(0, 1)).clamp_(0, 1)
