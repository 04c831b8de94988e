"""`skimage.transform`, with `rotate`, `rescale`, `resize` and `warp` recorded."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuaug._errors import Misuse
from gpuaug.samples.calls import NotRecordable, Step
from gpuaug.samples.leaves import Image, PixelLeaf
from gpuaug.samples.sources import as_array
from gpuaug.skimage import steps

__all__ = ["rescale", "resize", "rotate", "warp"]

_MODES = ("constant", "edge", "symmetric", "reflect", "wrap")
_library = steps.library("transform")
__getattr__ = _library.passes


@_library.records
def rotate(
    image: Any, angle: float, resize: bool = False, center: Any = None, order: int | None = None,
    mode: str = "constant", cval: float = 0, clip: bool = True, preserve_range: bool = False,
) -> Any:  # fmt: skip
    """Turn anticlockwise by `angle` degrees about `center`, given as (column, row)."""
    point = None if center is None else tuple(map(float, center))
    image, options = _read(image, order, mode, cval, preserve_range)
    return _after(image, steps.rotate.step(angle, point, resize=bool(resize), options=options))


@_library.records
def resize(
    image: Any, output_shape: Any, order: int | None = None, mode: str = "reflect", cval: float = 0,
    clip: bool = True, preserve_range: bool = False, anti_aliasing: bool | None = None,
    anti_aliasing_sigma: Any = None,
) -> Any:  # fmt: skip
    """Resize to (rows, columns), with a Gaussian blur first when shrinking."""
    image, options = _read(image, order, mode, cval, preserve_range)
    shape = tuple(round(float(side)) for side in output_shape)
    if len(shape) not in (2, 3) or min(shape) < 1 or shape != tuple(output_shape):
        raise _obstacle(image, "this output_shape")
    blurs = _antialiasing(image, order, anti_aliasing, anti_aliasing_sigma)
    return _after(image, steps.resize.step(shape, anti_aliasing=blurs, options=options))


@_library.records
def rescale(
    image: Any, scale: Any, order: int | None = None, mode: str = "reflect", cval: float = 0,
    clip: bool = True, preserve_range: bool = False, anti_aliasing: bool | None = None,
    anti_aliasing_sigma: Any = None, *, channel_axis: int | None = None,
) -> Any:  # fmt: skip
    """Resize by a factor, or by one for each axis. A colour image needs `channel_axis=-1`."""
    image, options = _read(image, order, mode, cval, preserve_range)
    if channel_axis not in (None, -1, 2):
        raise _obstacle(image, f"channel_axis={channel_axis}")
    blurs = _antialiasing(image, order, anti_aliasing, anti_aliasing_sigma)
    shared: Any = {"channel_axis": channel_axis, "anti_aliasing": blurs, "options": options}
    return _after(image, steps.rescale.step(np.ravel(scale).astype(float), **shared))


@_library.records
def warp(
    image: Any, inverse_map: Any, map_args: Any = None, output_shape: Any = None,
    order: int | None = None, mode: str = "constant", cval: float = 0.0, clip: bool = True,
    preserve_range: bool = False,
) -> Any:  # fmt: skip
    """Warp by a 3x3 matrix, or by a transform object or its `inverse`, from output to input."""
    image, options = _read(image, order, mode, cval, preserve_range)
    if (matrix := None if map_args else _homography(inverse_map)) is None:
        raise _obstacle(image, "an inverse_map that is no matrix")
    shape = None if output_shape is None else (int(output_shape[0]), int(output_shape[1]))
    return _after(image, steps.warp.step(matrix, shape, options=options))


def _read(
    image: Any, order: int | None, mode: Any, cval: float, preserve_range: bool
) -> tuple[PixelLeaf, steps.Options]:
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, not {mode!r}.")
    if not isinstance(image, PixelLeaf):
        image = Image._from_result(as_array(image))
        if not isinstance(image, Image):
            raise NotRecordable("a boolean image or a volume")
    elif isinstance(image, Image) and image._rearranged and image._form().axes[:2] != "HW":
        raise NotRecordable(f"an image with the axes {image._form().axes}")
    if order not in (None, 0, 1):
        raise _obstacle(image, f"order={order}")
    return image, steps.Options(order and int(order), mode, float(cval), bool(preserve_range))


def _obstacle(image: PixelLeaf, option: str) -> Exception:
    if isinstance(image, Image):
        return NotRecordable(option)
    return Misuse(f"{option} is not supported on a {type(image).__name__}. Use order=0.")


def _antialiasing(image: PixelLeaf, order: int | None, wanted: Any, sigma: Any) -> bool | None:
    if sigma is not None:
        raise _obstacle(image, "anti_aliasing_sigma")
    if order == 0 and (wanted or (wanted is None and _holds_floats(image))):
        raise _obstacle(image, "order=0 and antialiasing (pass anti_aliasing=False)")
    return None if wanted is None else bool(wanted)


def _after(image: PixelLeaf, step: Step) -> Any:
    if not isinstance(image, Image):
        return image._then(step)
    floating = image._floating or step.options["options"].order != 0
    return image._step(step, _floating=floating, _stands_in=True)


def _holds_floats(image: PixelLeaf) -> bool:
    if not isinstance(image, Image) or image._floating:
        return isinstance(image, Image)
    # These formats hold no floats, so their headers are not waited for.
    source = image._source
    usual = isinstance(source, str) and source.lower().endswith((".png", ".jpg", ".jpeg"))
    return not usual and image.dtype.kind == "f"


def _homography(inverse_map: Any) -> np.ndarray | None:
    owner = getattr(inverse_map, "__self__", None)
    is_inverse = getattr(inverse_map, "__name__", "") == "inverse"
    transform = owner if is_inverse else inverse_map
    kinds = {kind.__name__ for kind in type(transform).__mro__}
    # A piecewise transform derives from the projective one, but has no one matrix.
    matrix = getattr(transform, "params", None) if "ProjectiveTransform" in kinds else transform
    if not isinstance(matrix, np.ndarray) or matrix.shape != (3, 3):
        return None
    if not (np.isfinite(matrix).all() and np.linalg.det(matrix)):
        return None
    return np.linalg.inv(matrix) if is_inverse else matrix.astype(float)
