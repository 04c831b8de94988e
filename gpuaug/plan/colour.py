"""Linear maps of pixel values, which commute with resampling and so cost no pass of their own."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuaug._errors import Misuse

Values = tuple[float, ...]


class Colour(NamedTuple):
    """`out[c] = scale[c] * mixed[c] + offset[c]`, where `mixed` is `mix @ pixel` or the pixel.

    In an operation, one scale or offset stands for all channels. In a fused program they have
    one entry for each output channel.
    """

    scale: Values
    offset: Values = (0.0,)
    mix: tuple[Values, ...] | None = None

    def as_matrix(self) -> np.ndarray:
        """(output channels, input channels + 1), with the offsets last."""
        mix = np.eye(len(self.scale)) if self.mix is None else np.array(self.mix)
        return np.column_stack([np.array(self.scale)[:, None] * mix, self.offset])


@lru_cache(maxsize=64)
def unchanged(channels: int) -> Colour:
    return Colour((1.0,) * channels, (0.0,) * channels)


@lru_cache(maxsize=64)
def scaling(factor: float) -> Colour:
    return Colour((factor,))


def per_channel(values: Values, channels: int, what: str) -> Values:
    if len(values) == 1:
        return values * channels
    if len(values) != channels:
        raise Misuse(
            f"{what} has {len(values)} values, but the image has {channels} channel(s) there. "
            "Give one value, or one for each channel, or set the image's mode."
        )
    return values


@lru_cache(maxsize=1024)
def then(first: Colour, second: Colour) -> Colour:
    """The map that applies `first`, which has an entry per channel, and then `second`."""
    channels = len(first.scale if second.mix is None else second.mix)
    scale = per_channel(second.scale, channels, "Normalize or an arithmetic step")
    offset = per_channel(second.offset, channels, "Normalize or an arithmetic step")
    if second.mix is None:
        return Colour(
            tuple(s * t for s, t in zip(first.scale, scale, strict=True)),
            tuple(o * t + p for o, t, p in zip(first.offset, scale, offset, strict=True)),
            first.mix,
        )
    product = np.array(scale)[:, None] * np.array(second.mix) @ first.as_matrix()
    offsets = tuple((product[:, -1] + offset).tolist())
    return Colour((1.0,) * channels, offsets, tuple(map(tuple, product[:, :-1].tolist())))


@lru_cache(maxsize=1024)
def recolour(pixel: Values, colour: Colour) -> Values:
    """One pixel's value after `colour`."""
    return then(Colour((0.0,) * len(pixel), pixel), colour).offset
