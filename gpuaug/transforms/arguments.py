"""Reads torchvision's argument forms, and refuses at construction what cannot be honoured."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from gpuaug.plan.geometry import Size
from gpuaug.plan.ops import Edge, Fill, Filter, Interpolation


class InterpolationMode(enum.Enum):
    """How images are sampled. Both nearest modes take the pixel under the output's centre."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    LANCZOS = "lanczos"


BILINEAR = InterpolationMode.BILINEAR

FillArgument = float | Sequence[float] | Mapping[Any, Any] | None

# With Pillow's integer codes, which torchvision takes too.
_INTERPOLATIONS: dict[Any, Interpolation] = {
    "nearest": "nearest", "nearest-exact": "nearest", 0: "nearest",
    "bilinear": "bilinear", 2: "bilinear",
    "bicubic": "bicubic", 3: "bicubic",
}  # fmt: skip


def sampling(
    interpolation: Any, antialias: bool | None = True
) -> tuple[Interpolation, Filter | None]:
    """The `interpolation` and `antialias` of a resize's `Warp`. Lanczos always antialiases."""
    if getattr(interpolation, "value", interpolation) in ("lanczos", 1):
        return "bicubic", "lanczos"
    return warp_sampling(interpolation, antialias)


def warp_sampling(
    interpolation: Any, antialias: bool | None = True
) -> tuple[Interpolation, Filter | None]:
    """The same for a rotation or other warp, which has no Lanczos filter, as in Pillow."""
    name = _INTERPOLATIONS.get(getattr(interpolation, "value", interpolation))
    if name is None:
        raise ValueError(
            f"interpolation {interpolation!r} is not supported. Use NEAREST, BILINEAR or BICUBIC, "
            "or LANCZOS for a resize."
        )
    if antialias is not False and (name == "bilinear" or name == "bicubic"):
        return name, name
    return name, None


def edge(padding_mode: Any) -> Edge:
    if padding_mode not in ("constant", "edge", "reflect", "symmetric"):
        raise ValueError(
            "padding_mode must be 'constant', 'edge', 'reflect' or 'symmetric', "
            f"not {padding_mode!r}."
        )
    return padding_mode


def fill(value: FillArgument) -> Fill:
    """A plain value is for images. A dict gives one for each type of leaf, or for "others"."""
    if not isinstance(value, Mapping):
        return Fill(_fill_values(value))
    named = {getattr(key, "__name__", key): entry for key, entry in value.items()}
    known = {"Image", "Tensor", "Video", "Mask", "Masks", "Depth", "BoundingBoxes", "others"}
    if unknown := set(named) - known:
        raise ValueError(f"fill has the keys {unknown}. Use Image, Mask, Depth or 'others'.")
    others = named.get("others")
    mask, depth = named.get("Mask", others), named.get("Depth", others)
    return Fill(
        _fill_values(named.get("Image", named.get("Tensor", others))),
        None if mask is None else _fill_values(mask)[0],
        None if depth is None else _fill_values(depth)[0],
    )


def _fill_values(value: Any) -> tuple[float, ...]:
    return (0.0,) if value is None else numbers("fill", value)


def numbers(name: str, value: Any) -> tuple[float, ...]:
    """One number, or a sequence, array or tensor of them."""
    values = value.reshape(-1).tolist() if hasattr(value, "reshape") else value
    values = [values] if isinstance(values, Real) else values
    if not (isinstance(values, Sequence) and values and all(isinstance(v, Real) for v in values)):
        raise TypeError(f"{name} must be a number or a sequence of numbers, not {value!r}.")
    return tuple(map(float, values))


def point(name: str, value: Any) -> tuple[float, ...] | None:
    pair = None if value is None else numbers(name, value)
    if pair is not None and len(pair) != 2:
        raise ValueError(f"{name} must be (x, y), not {value!r}.")
    return pair


def probability(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value!r}.")
    return value


def whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        allowed = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {allowed}, not {value!r}.")
    return int(value)


def positive_int(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
    return int(value)


def size(value: Any, name: str = "size") -> Size:
    """(height, width) from that pair, or from one side of a square."""
    sides = list(value) if isinstance(value, Sequence) else [value]
    if len(sides) not in (1, 2):
        raise ValueError(f"{name} must be one number or (height, width), not {value!r}.")
    return positive_int(name, sides[0]), positive_int(name, sides[-1])


def interval(name: str, value: Any, above: float = -math.inf) -> tuple[float, float]:
    """(low, high), both finite and greater than `above`."""
    ends = numbers(name, value)
    if len(ends) != 2 or not above < ends[0] <= ends[1] < math.inf:
        floor = "" if above == -math.inf else f"{above} < "
        raise ValueError(f"{name} must be (low, high) with {floor}low <= high, not {value!r}.")
    return ends[0], ends[1]


def angles(name: str, value: Any) -> tuple[float, float]:
    """(low, high) in degrees, from that pair or from the greatest turn either way."""
    ends = numbers(name, value)
    return interval(name, (-ends[0], ends[0]) if len(ends) == 1 else value)


def padding(value: Any) -> tuple[int, int, int, int]:
    """Left, top, right and bottom, from one, two or four whole numbers."""
    sides = list(value) if isinstance(value, Sequence) else [value]
    if len(sides) not in (1, 2, 4) or not all(isinstance(side, Integral) for side in sides):
        raise ValueError(f"padding must be 1, 2 or 4 whole numbers, not {value!r}.")
    left, top, right, bottom = map(int, sides * (4 // len(sides)))
    return left, top, right, bottom
