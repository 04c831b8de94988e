"""`rotate`, `rescale`, `resize` and `warp` from `skimage.transform`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuaug._errors import Misuse
from gpuaug.samples.calls import say_computed
from gpuaug.samples.leaves import Image, PixelLeaf
from gpuaug.samples.sources import as_array
from gpuaug.samples.tracks import Recorder
from gpuaug.skimage import steps

__all__ = ["rescale", "resize", "rotate", "warp"]

_MODES = ("constant", "edge", "symmetric", "reflect", "wrap")


def rotate(
    image: Any,
    angle: float,
    resize: bool = False,
    center: Any = None,
    order: int | None = None,
    mode: str = "constant",
    cval: float = 0,
    clip: bool = True,
    preserve_range: bool = False,
) -> Any:
    """Turn anticlockwise by `angle` degrees about `center`, given as (column, row)."""
    call = _Call("rotate", locals())
    if call.obstacle:
        return call.compute()
    point = None if center is None else tuple(map(float, center))
    return call.record(steps.Rotate(float(angle), bool(resize), point, call.options()))


def resize(
    image: Any,
    output_shape: Any,
    order: int | None = None,
    mode: str = "reflect",
    cval: float = 0,
    clip: bool = True,
    preserve_range: bool = False,
    anti_aliasing: bool | None = None,
    anti_aliasing_sigma: Any = None,
) -> Any:
    """Resize to (rows, columns), with a Gaussian blur first when shrinking."""
    call = _Call("resize", locals())
    shape = tuple(round(float(side)) for side in output_shape)
    if len(shape) not in (2, 3) or min(shape) < 1 or shape != tuple(output_shape):
        call.obstacle = "this output_shape"
    if call.obstacle:
        return call.compute()
    return call.record(steps.Resize(shape, _flag(anti_aliasing), call.options()))


def rescale(
    image: Any,
    scale: Any,
    order: int | None = None,
    mode: str = "reflect",
    cval: float = 0,
    clip: bool = True,
    preserve_range: bool = False,
    anti_aliasing: bool | None = None,
    anti_aliasing_sigma: Any = None,
    *,
    channel_axis: int | None = None,
) -> Any:
    """Resize by a factor, or by one for each axis. A colour image needs `channel_axis=-1`."""
    call = _Call("rescale", locals())
    if channel_axis not in (None, -1, 2):
        call.obstacle = f"channel_axis={channel_axis}"
    if call.obstacle:
        return call.compute()
    scales = tuple(np.ravel(scale).astype(float).tolist())
    return call.record(steps.Rescale(scales, channel_axis, _flag(anti_aliasing), call.options()))


def warp(
    image: Any,
    inverse_map: Any,
    map_args: Any = None,
    output_shape: Any = None,
    order: int | None = None,
    mode: str = "constant",
    cval: float = 0.0,
    clip: bool = True,
    preserve_range: bool = False,
) -> Any:
    """Warp by a 3x3 matrix, or by a transform object or its `inverse`, from output to input."""
    call = _Call("warp", locals())
    matrix = None if map_args else _homography(inverse_map)
    if matrix is None:
        call.obstacle = "an inverse_map that is no matrix"
    if call.obstacle or matrix is None:
        return call.compute()
    shape = None if output_shape is None else (int(output_shape[0]), int(output_shape[1]))
    return call.record(steps.Homography(matrix, shape, call.options()))


def _flag(value: Any) -> bool | None:
    return None if value is None else bool(value)


def _is_float_file(image: Image) -> bool:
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


class _Call:
    """A call's arguments, and what stands in the way of recording it, if anything."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.name, self.arguments = name, dict(arguments)
        image = self.arguments.pop("image")
        self.image = image if isinstance(image, PixelLeaf) else as_array(image)
        if arguments["mode"] not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {arguments['mode']!r}.")
        self.obstacle = self._image_obstacle() or self._option_obstacle()

    def _image_obstacle(self) -> str | None:
        image = self.image
        if isinstance(image, np.ndarray):
            many_channels = image.ndim == 3 and image.shape[2] > 16
            if image.dtype == bool or image.ndim not in (2, 3) or many_channels:
                return "a boolean image or a volume"
        elif isinstance(image, Image) and image._rearranged:
            axes = image._form().axes
            return None if axes in ("HW", "HWC") else f"an image with the axes {axes}"
        return None

    def _option_obstacle(self) -> str | None:
        order, blurs = self.arguments["order"], self.arguments.get("anti_aliasing", False)
        if order not in (None, 0, 1):
            return f"order={order}"
        if self.arguments.get("anti_aliasing_sigma") is not None:
            return "anti_aliasing_sigma"
        if order == 0 and (blurs or (blurs is None and self._holds_floats())):
            return "order=0 and antialiasing (pass anti_aliasing=False)"
        return None

    def _holds_floats(self) -> bool:
        if isinstance(self.image, np.ndarray):
            return self.image.dtype.kind == "f"
        return isinstance(self.image, Image) and (
            self.image._floating or _is_float_file(self.image)
        )

    def options(self) -> steps.Options:
        given = self.arguments
        order = None if given["order"] is None else int(given["order"])
        return steps.Options(order, given["mode"], float(given["cval"]), given["preserve_range"])

    def record(self, step: Recorder) -> Any:
        image = Image._from_array(self.image) if isinstance(self.image, np.ndarray) else self.image
        if not isinstance(image, Image):
            return image._then(step)
        floating = image._floating or self.arguments["order"] != 0
        return image._step(step, _floating=floating, _from_skimage=True)

    def compute(self) -> Any:
        use = f"{self.name} with {self.obstacle}"
        if isinstance(self.image, PixelLeaf) and not isinstance(self.image, Image):
            raise Misuse(f"{use} is not supported on a {type(self.image).__name__}. Use order=0.")
        try:
            import skimage.transform
        except ImportError as error:
            raise Misuse(f"{use} needs scikit-image. Install it, or drop that option.") from error
        say_computed(use)
        axes, pixels = None, self.image
        if isinstance(pixels, Image):
            axes, pixels = pixels._form().axes, pixels._computed(use)
        result = getattr(skimage.transform, self.name)(pixels, **self.arguments)
        if axes is None or len(axes) != result.ndim:
            is_image = result.ndim == 2 or (result.ndim == 3 and result.shape[2] <= 16)
            return Image._from_array(result) if is_image and result.dtype != bool else result
        return Image._from_array(result, axes)
