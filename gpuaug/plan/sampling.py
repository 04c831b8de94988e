"""Reads pictures at given points, in plain torch on any device.

Points are (B, h, w) tensors of x and y, or tensors that broadcast to that, and pixel i covers
[i, i + 1). Pictures are (C, H, W), and may differ in size.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gpuaug.device import upload
from gpuaug.plan.geometry import FAR
from gpuaug.plan.ops import Edge

Pictures = Sequence[Tensor] | Tensor

# The slope of the cubic kernel at distance 1.
_CUBIC = -0.75


def fills_like(pixels: Tensor, fills: np.ndarray) -> Tensor:
    """A (B, C or 1, 1, 1) tensor of the pixels' dtype. Integers do not pass through float32."""
    dtype = np.float32 if pixels.is_floating_point() else np.int64
    fills = fills[:, : pixels.shape[1]]
    return upload(fills, dtype, pixels.device).to(pixels.dtype)[:, :, None, None]


def share_between(position: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """How much of a pixel centred at `position` lies between two sides."""
    return torch.minimum(position - low, high - position).add_(0.5).clamp_(0, 1)


def blend(picture: Tensor, fill: Tensor, share: Tensor) -> Tensor:
    """`share` of the picture and the rest of the fill. A NaN shows only where it has a share."""
    mixed = torch.addcmul(fill * (1 - share), picture, share)
    return torch.where(share >= 1, picture, torch.where(share > 0, mixed, fill))


def floor_to_index(position: Tensor) -> Tensor:
    return position.clamp(-FAR, FAR).floor_().long()


def pick(pictures: Pictures, x: Tensor, y: Tensor, edge: Edge) -> Tensor:
    """The pixels at whole `x` and `y`, as (B, C, h, w) of the pictures' own dtype."""
    height, width = sizes_of(pictures)
    return _gather(_flat(pictures), _fold(y, height, edge) * width + _fold(x, width, edge))


def interpolate(pictures: Pictures, x: Tensor, y: Tensor, interpolation: str, edge: Edge) -> Tensor:
    """Bilinear or bicubic samples, as (B, C, h, w) float32. A pixel of no weight is not read."""
    height, width = sizes_of(pictures)
    flat = _flat(pictures)
    columns = [(_fold(at, width, edge), weight) for at, weight in _taps(x, interpolation)]
    total: Tensor | None = None
    for at, row_weight in _taps(y, interpolation):
        row = _fold(at, height, edge) * width
        for column, column_weight in columns:
            weight = (row_weight * column_weight)[:, None]
            term = _gather(flat, row + column).float().mul_(weight).masked_fill_(weight == 0, 0)
            total = term if total is None else total.add_(term)
    assert total is not None
    return total


def sizes_of(pictures: Pictures) -> tuple[Tensor, Tensor]:
    """Heights and widths, each (B, 1, 1) int64."""
    sizes = upload([picture.shape[1:] for picture in pictures], np.int64, pictures[0].device)
    return sizes[:, 0, None, None], sizes[:, 1, None, None]


def _taps(position: Tensor, interpolation: str) -> list[tuple[Tensor, Tensor]]:
    """Each pixel along one axis that a sample reads, with its weight."""
    position = (position - 0.5).clamp_(-FAR, FAR)
    before = position.floor()
    index, t = before.long(), position - before
    s = 1 - t
    if interpolation == "bilinear":
        return [(index, s), (index + 1, t)]
    near_before, near_after = (((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (t, s))
    return [
        (index - 1, _CUBIC * t * s * s),
        (index, near_before),
        (index + 1, near_after),
        (index + 2, _CUBIC * s * t * t),
    ]


def _fold(index: Tensor, count: Tensor, edge: Edge) -> Tensor:
    """The pixel that stands at `index` once an axis of `count` pixels is continued by `edge`."""
    if edge == "wrap":
        return index % count
    if edge == "symmetric":
        index = index % (2 * count)
        return torch.minimum(index, 2 * count - 1 - index)
    if edge == "reflect":
        period = (2 * count - 2).clamp_(min=1)
        index = index % period
        return torch.minimum(index, period - index)
    return torch.minimum(index.clamp(min=0), count - 1)


def _flat(pictures: Pictures) -> Pictures:
    if isinstance(pictures, Tensor):
        return pictures.flatten(2)
    return [picture.flatten(1) for picture in pictures]


def _gather(flat: Pictures, index: Tensor) -> Tensor:
    """(B, C, h, w) from pictures flattened to (C, H * W) and a (B, h, w) index into them."""
    spread = index.flatten(1)[:, None].expand(-1, len(flat[0]), -1)
    if isinstance(flat, Tensor):
        found = flat.gather(2, spread)
    else:
        found = torch.stack([one.gather(1, at) for one, at in zip(flat, spread, strict=True)])
    return found.unflatten(2, index.shape[1:])
