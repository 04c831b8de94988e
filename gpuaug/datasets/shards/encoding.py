"""One sample of a dataset, as the files that a shard holds for it."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import PIL.Image

from gpuaug import codecs
from gpuaug._errors import BadSample
from gpuaug.codecs.types import Header, Reading
from gpuaug.datasets.base import FileDataset
from gpuaug.datasets.layouts import PlainImages
from gpuaug.datasets.shards import targets
from gpuaug.plan.geometry import Size
from gpuaug.samples.leaves import Image
from gpuaug.samples.maps import Mask
from gpuaug.storage import name_of, read_bytes
from gpuaug.storage.cache.compact import LONGEST_JPEG_SIDE
from gpuaug.storage.cache.shrinking import stored_size
from gpuaug.transforms import InterpolationMode, Resize

Files = dict[str, bytes]
"""By what follows the dot in their names."""

_USUAL_QUALITY = 95
_COPIED = {"JPEG": "jpg", "PNG": "png"}


class Settings(NamedTuple):
    max_side: int | None = None
    quality: int | None = None


def encode(dataset: FileDataset, index: int, settings: Settings) -> Files:
    target = None if isinstance(dataset, PlainImages) else dataset._sample(index)[1]
    with _read_once(dataset.images[index]) as data:
        # Other readers ignore EXIF, and would find the masks and boxes of a turned image astray.
        may_turn = dataset._orient and not isinstance(target, Mask | dict)
        files, old, new = _image(data, dataset, may_turn, settings)
        if isinstance(target, dict):
            return files | {"json": json.dumps(targets.of_objects(target, old, new)).encode()}
    if isinstance(target, Mask):
        return files | _mask(target, dataset._orient, old, new)
    if isinstance(target, int):
        return files | {"cls": b"%d" % target}
    if isinstance(target, str):
        return files | {"txt": target.encode()}
    if target is not None:
        return files | {"json": json.dumps(targets.of_label(target)).encode()}
    return files


def _image(
    data: bytes, dataset: FileDataset, may_turn: bool, settings: Settings
) -> tuple[Files, Size, Size]:
    """The image's file, and its size before and after."""
    orient, axis = dataset._orient, dataset._channel_axis
    header = codecs.read_header(data, axis)
    old, new = (header.height, header.width), stored_size(header, settings.max_side)
    if orient and header.orientation >= 5:
        old, new = old[::-1], new[::-1]
    may_stay = header.format in _COPIED and old == new and (may_turn or header.orientation == 1)
    is_cmyk = _is_cmyk(data, header)
    fits_jpeg = header.dtype == np.uint8 and (header.channels in (1, 3) or is_cmyk)
    is_jpeg = header.format == "JPEG"
    as_jpeg = (is_jpeg or settings.quality) and fits_jpeg and max(new) <= LONGEST_JPEG_SIDE
    # A JPEG that was cut short shows it only when it is decoded.
    if may_stay and not (settings.quality and as_jpeg) and not header.is_cut:
        return {_COPIED[header.format]: data}, old, new
    image = Image(data, mode="RGB" if is_cmyk else "unchanged", orient=orient, channel_axis=axis)
    pixels = np.asarray(image if old == new else Resize(new)(image))
    if not as_jpeg:
        return _lossless(pixels), old, new
    file, quality = io.BytesIO(), settings.quality or _USUAL_QUALITY
    PIL.Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling=2 * (quality < 90))
    is_no_gain = may_stay and is_jpeg and len(data) <= file.tell()
    return {"jpg": data if is_no_gain else file.getvalue()}, old, new


def _is_cmyk(data: bytes, header: Header) -> bool:
    """In a PNG its inks would pass for RGBA. Only decoding tells a TIFF of one from the other."""
    if header.channels != 4 or header.format in ("JPEG", "PNG", "NPY"):
        return header.channels == 4 and header.format == "JPEG"
    shown = codecs.decode(data, header, Reading("RGB")).pixels
    stored = codecs.decode(data, header, Reading("unchanged")).pixels
    return not np.array_equal(shown, stored[..., :3], equal_nan=True)


@contextmanager
def _read_once(path: str) -> Iterator[bytes]:
    """A file's bytes. Leaves made of them do not know its name, so errors are given it here."""
    try:
        yield read_bytes(path)
    except BadSample as error:
        error.source = name_of(path)
        raise


def _lossless(pixels: np.ndarray) -> Files:
    if pixels.dtype in (np.uint8, np.uint16) and (pixels.ndim == 2 or pixels.shape[2] <= 4):
        return {"png": bytes(imagecodecs.png_encode(pixels))}
    np.save(file := io.BytesIO(), np.atleast_3d(pixels))
    return {"npy": file.getvalue()}


def _mask(mask: Mask, orient: bool, old: Size, new: Size) -> Files:
    """Its ids, after any remap or threshold. Colours that nothing maps to ids stay colours."""
    with _read_once(str(mask._source)) as data:
        mask._source, mask._orient = data, orient
        try:
            values = _resized(mask, old, new)
        except BadSample as error:
            if "holds colours" not in error.problem:
                raise
            values = _resized(Image(data, orient=orient), old, new)
    if values.min() >= 0 and values.max() < 2**16:
        values = values.astype(np.min_scalar_type(values.max()), order="C")
    return {f"mask.{ending}": data for ending, data in _lossless(values).items()}


def _resized(mask: Any, old: Size, new: Size) -> np.ndarray:
    if (size := mask.shape[:2]) != old:
        raise BadSample(
            f"the mask has size {size}, but its image has {old} (height, width). Check that they "
            "belong together, or pass --no-orient if masks ignore their images' EXIF orientation."
        )
    return np.asarray(mask if old == new else Resize(new, InterpolationMode.NEAREST_EXACT)(mask))
