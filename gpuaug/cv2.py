"""OpenCV, with the calls that datasets make recorded on leaves instead of computed.

They keep OpenCV's meanings: BGR order, sizes as (width, height), and no antialiasing. Any other
name is OpenCV's own, and so is a call on an array.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from gpuaug._errors import BadSample
from gpuaug.plan.fuse import peak_of
from gpuaug.plan.geometry import scaling
from gpuaug.plan.ops import TRANSPOSED, Cast, Fill, Present, Warp
from gpuaug.plan.steps.filters import blur_within
from gpuaug.samples.arrays import forms
from gpuaug.samples.arrays.forms import LUMA
from gpuaug.samples.calls import Library, NotRecordable, recorder
from gpuaug.samples.leaves import Image
from gpuaug.samples.maps import Map
from gpuaug.samples.tracks import Plan
from gpuaug.transforms.geometry import opencv, warps

__all__ = [
    "GaussianBlur", "copyMakeBorder", "cvtColor", "flip", "imdecode", "imread", "resize", "rotate",
    "transpose", "warpAffine", "warpPerspective",
]  # fmt: skip

_library = Library("cv2", take=partial(Image._from_result, _keeps_formulas=True))
__getattr__ = _library.passes

_UNCHANGED, _COLOUR, _ANY_DEPTH, _ANY_COLOUR, _UNTURNED, _RGB = -1, 1, 2, 4, 128, 256
_INVERSE_MAP, _REPLICATE, _REFLECT_101 = 16, 1, 4
# By code: how many channels it takes, and either the channels that it gives or their weights.
_CONVERSIONS: dict[int, tuple[tuple[int, ...], tuple[Any, ...]]] = {
    1: ((3, 4), (0, 1, 2)), 3: ((3, 4), (2, 1, 0)), 4: ((3, 4), (2, 1, 0)), 5: ((4,), (2, 1, 0, 3)),
    6: ((3, 4), LUMA[::-1]), 7: ((3, 4), LUMA), 8: ((1,), (0, 0, 0)),
    10: ((3, 4), LUMA[::-1]), 11: ((3, 4), LUMA),
}  # fmt: skip
_SWAP_RED_AND_BLUE, _TO_GREY = 4, (6, 7, 10, 11)


@_library.records
def imread(filename: Any, flags: int = _COLOUR) -> Any:
    """Name a file. It is not read here, so a missing one is the loader's error and never None."""
    if flags != _UNCHANGED and flags & ~(_COLOUR | _ANY_DEPTH | _ANY_COLOUR | _UNTURNED | _RGB):
        raise NotRecordable(f"flags={flags}")
    is_whole = flags == _UNCHANGED
    mode = "unchanged" if flags & _ANY_COLOUR else "RGB" if flags & (_COLOUR | _RGB) else "L"
    image = Image(filename, mode=mode, orient=not flags & _UNTURNED)
    image._unmarked, image._keeps_formulas, image._stands_in = (), True, True
    image._grey = "libpng grey" if image._name().lower().endswith(".png") else "grey"
    is_bgr = mode != "L" and (is_whole or not flags & _RGB)
    step = _imread.step(is_bgr=is_bgr, is_deep=bool(flags & _ANY_DEPTH), has_alpha=is_whole)
    return image._step(step, _revalued=is_bgr)


@_library.records
def imdecode(buf: Any, flags: int) -> Any:
    """As `imread`, of a file's bytes."""
    return imread.__wrapped__(np.asarray(buf).tobytes(), flags)  # type: ignore[attr-defined]


@recorder
def _imread(plan: Plan, *, is_bgr: bool, is_deep: bool, has_alpha: bool) -> None:
    plan.add(Present("array"))
    form = forms.current_form(plan)
    if not is_deep and form.dtype != np.uint8:
        plan.add(Cast(255, scale=True))
    colours = (0, 0, 0) if form.channels == 2 else (2, 1, 0) if is_bgr else (0, 1, 2)
    if form.channels > 1 and (is_bgr or form.channels != 3):
        alpha = (form.channels - 1,) * (has_alpha and form.channels != 3)
        forms.choose_channels(plan, (*colours, *alpha))


def _leaf(src: Any, dst: Any = None) -> Any:
    if not isinstance(src, Image | Map) or dst is not None:
        raise NotRecordable("dst") if dst is not None else NotRecordable
    if src._rearranged and src._form().axes[:2] != "HW":
        raise NotRecordable(f"an image with the axes {src._form().axes}")
    return src


def _drop_lone_channel(plan: Plan) -> None:
    """OpenCV gives one channel as (H, W), whatever it was given."""
    if (form := forms.current_form(plan)).channels == 1:
        plan.add(form._replace(axes="HW"))


def _check(flag: int, known: Any, name: str) -> int:
    if flag not in known:
        raise NotRecordable(f"{name}={flag}")
    return flag


@_library.records
def cvtColor(src: Any, code: int, dst: Any = None, dstCn: int = 0, hint: int = 0) -> Any:
    """Between BGR, RGB, either with alpha, and grey."""
    if isinstance(_leaf(src, dst), Map) and src._axes == "HW" and code in _TO_GREY:
        return src.copy()  # A mask is ids already.
    _check(code, _CONVERSIONS if isinstance(src, Image) else (), "code")
    last = (leaf := src._copy())._history and leaf._history.recording
    is_just_read = last and getattr(last.step, "recorder", None) is _imread
    if is_just_read and code == _SWAP_RED_AND_BLUE and leaf._reading.mode == "RGB":
        # Two swaps would cost a colour matrix in every pixel.
        options = last.step.options | {"is_bgr": not last.step.options["is_bgr"]}
        return last.inputs[0]._step(_imread.step(**options), _revalued=True)
    return src._step(_cvtColor.step(code=code), _revalued=True)


@recorder
def _cvtColor(plan: Plan, *, code: int) -> None:
    form, (takes, gives) = forms.current_form(plan), _CONVERSIONS[code]
    if form.channels == 1 and gives == (2, 1, 0):
        gives = (0, 0, 0)
    elif form.channels not in takes:
        raise BadSample(
            f"cvtColor's code {code} takes {takes[0]} channel(s), but the image has "
            f"{form.channels}. Check the flags given to imread.",
            plan.source,
        )
    if type(gives[0]) is int:
        forms.choose_channels(plan, gives)
    else:
        forms.make_grey(plan, gives)


@_library.records
def resize(
    src: Any, dsize: Any, dst: Any = None, fx: float = 0, fy: float = 0, interpolation: int = 1
) -> Any:
    """To (width, height), or by the factors `fx` and `fy`."""
    # `resize(image, size, cv2.INTER_NEAREST)` sets dst, which OpenCV ignores, and so does this.
    leaf = _leaf(src, None if np.isscalar(dst) else dst)
    size = None if dsize is None or not np.prod(dsize) else tuple(dsize)
    if min(size or (fx, fy)) <= 0 or not all(isinstance(n, int | np.integer) for n in size or ()):
        raise NotRecordable("that size")
    flag = _check(interpolation, opencv.SAMPLINGS, "interpolation")
    return leaf._step(_resize.step(size, None if size else (fx, fy), flag=flag))


@recorder
def _resize(plan: Plan, extents: ndarray | None, factors: ndarray, *, flag: int) -> None:
    _drop_lone_channel(plan)
    if extents is not None:
        opencv.resize(plan, extents[:, ::-1], flag)
        return
    sizes = np.rint(plan.sizes * factors[:, ::-1]).astype(int)
    if not sizes.all():
        raise BadSample(f"resize leaves nothing of an image of size {plan.size}.", plan.source)
    # OpenCV steps by the factors themselves, and not by the ratio of the rounded sizes.
    is_even = (sizes == plan.sizes * factors[:, ::-1]).all(1)
    opencv.resize(plan.where(is_even), sizes[is_even], flag)
    plan, sizes, steps = plan.where(~is_even), sizes[~is_even], 1 / factors[~is_even]
    if flag == opencv.AREA:
        plan.add(Warp(scaling(len(plan), steps), sizes, "bilinear", "area", Fill(), "edge"))
    elif plan:
        backward = scaling(len(plan), steps, steps / 2 * (flag != opencv.NEAREST) - 0.5)
        opencv.warp(plan, backward, sizes, flag, Fill(), _REPLICATE)


@_library.records
def flip(src: Any, flipCode: int, dst: Any = None) -> Any:
    """Top to bottom for 0, left to right above it, and both below it."""
    return _leaf(src, dst)._step(_flip.step((4, 2, 3)[np.sign(flipCode)]))


@_library.records
def transpose(src: Any, dst: Any = None) -> Any:
    """Rows for columns."""
    return _leaf(src, dst)._step(_flip.step(TRANSPOSED))


@_library.records
def rotate(src: Any, rotateCode: int, dst: Any = None) -> Any:
    """By one, two or three quarter turns clockwise."""
    code = _check(rotateCode, range(3), "rotateCode")
    return _leaf(src, dst)._step(_flip.step((6, 3, 8)[code]))


@recorder
def _flip(plan: Plan, codes: ndarray) -> None:
    """By EXIF's codes."""
    _drop_lone_channel(plan)
    forms.turn.record(plan, codes)


def _warp(src: Any, dst: Any, matrix: Any, dsize: Any, flags: int, border: int, value: Any) -> Any:
    leaf, given = _leaf(src, dst), np.array(matrix, float)
    whole = np.vstack([given, (0, 0, 1)]) if given.shape == (2, 3) else given
    if whole.shape != (3, 3) or not (np.isfinite(whole).all() and np.linalg.det(whole)):
        raise NotRecordable("that matrix")
    step = _warpAffine.step(
        whole if flags & _INVERSE_MAP else np.linalg.inv(whole),
        tuple(dsize[::-1]) if dsize is not None and np.prod(dsize) else None,
        flag=_check(flags & ~_INVERSE_MAP, range(opencv.LANCZOS4 + 1), "flags"),
        border=_check(border, opencv.EDGES, "borderMode"),
        value=_scalar(value),
    )
    return leaf._step(step)


@recorder
def _warpAffine(
    plan: Plan, backward: ndarray, sizes: ndarray | None, *, flag: int, border: int, value: Any
) -> None:
    _drop_lone_channel(plan)
    sizes = plan.sizes if sizes is None else sizes
    opencv.warp(plan, backward, sizes, flag, _fill(plan, value), border)


@_library.records
def warpAffine(
    src: Any, M: Any, dsize: Any, dst: Any = None, flags: int = 1, borderMode: int = 0,
    borderValue: Any = None, hint: int = 0,
) -> Any:  # fmt: skip
    """By a 2x3 matrix from input to output, where whole numbers are pixel centres."""
    return _warp(src, dst, M, dsize, flags, borderMode, borderValue)


@_library.records
def warpPerspective(
    src: Any, M: Any, dsize: Any, dst: Any = None, flags: int = 1, borderMode: int = 0,
    borderValue: Any = None, hint: int = 0,
) -> Any:  # fmt: skip
    """As `warpAffine`, by a 3x3 matrix."""
    return _warp(src, dst, M, dsize, flags, borderMode, borderValue)


@_library.records
def copyMakeBorder(
    src: Any, top: int, bottom: int, left: int, right: int, borderType: int, dst: Any = None,
    value: Any = None,
) -> Any:  # fmt: skip
    """Pad each side."""
    sides = (left, top), (right, bottom)
    if np.min(sides) < 0 or np.array(sides).dtype.kind not in "iu":
        raise NotRecordable("that border")
    border = _check(borderType, opencv.EDGES, "borderType")
    step = _copyMakeBorder.step(*sides, border=border, value=_scalar(value))
    return _leaf(src, None if np.ndim(dst) < 2 else dst)._step(step)


@recorder
def _copyMakeBorder(
    plan: Plan, before: ndarray, after: ndarray, *, border: int, value: Any
) -> None:
    _drop_lone_channel(plan)
    warps.pad(plan, before, after, _fill(plan, value), opencv.EDGES[border])


def _scalar(value: Any) -> tuple[float, ...] | None:
    return None if value is None else tuple(np.ravel(value).astype(float).tolist())


def _fill(plan: Plan, value: tuple[float, ...] | None) -> Fill:
    """OpenCV gives 0 to the channels that `value` has no number for, and rounds for integers."""
    form = forms.current_form(plan)
    if value and (peak := peak_of(form.dtype)):
        value = tuple(np.rint(value).clip(0, peak).tolist())
    return forms.fill_of(plan, value and (*value, *(0.0,) * form.channels)[: form.channels])


@_library.records
def GaussianBlur(
    src: Any, ksize: Any, sigmaX: float, dst: Any = None, sigmaY: float = 0, borderType: int = 4,
    hint: int = 0,
) -> Any:  # fmt: skip
    """With a square window and one sigma, either of which may be 0 to follow from the other."""
    side = 0 if ksize is None else ksize[0]
    is_square = (ksize is None or ksize[1] == side) and sigmaY in (0, sigmaX)
    if not (isinstance(_leaf(src, dst), Image) and is_square and (side % 2 or sigmaX > 0 == side)):
        raise NotRecordable("that window")
    sigma = sigmaX if sigmaX > 0 else 0.15 * side + 0.35
    repeats_edge = _check(borderType, (_REPLICATE, _REFLECT_101), "borderType") == _REPLICATE
    step = _GaussianBlur.step(sigma, (side or round(6 * sigma + 1)) // 2, repeats_edge=repeats_edge)
    return src._step(step, _is_inexact=True)


@recorder
def _GaussianBlur(plan: Plan, sigmas: ndarray, radii: ndarray, *, repeats_edge: bool) -> None:
    plan.add(blur_within(radii, sigmas.astype(float), repeats_edge))
