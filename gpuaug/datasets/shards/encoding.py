"""One sample of a dataset, as the files that a shard holds for it."""

from __future__ import annotations

import io
import json
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import PIL.Image

from gpuaug import codecs
from gpuaug._errors import BadSample
from gpuaug.codecs.types import Header, Reading
from gpuaug.datasets.base import FileDataset
from gpuaug.datasets.findings import naming
from gpuaug.datasets.layouts import PlainImages
from gpuaug.datasets.shards import targets
from gpuaug.plan.geometry import Size
from gpuaug.samples.leaves import Image, Mask, PixelLeaf
from gpuaug.storage import read_bytes
from gpuaug.storage.sources import Folder, Located, Status
from gpuaug.transforms import InterpolationMode, Resize

Files = dict[str, bytes]
"""By what follows the dot in their names."""

_USUAL_QUALITY = 95
_LONGEST_JPEG_SIDE = 65_500
_COPIED = {"JPEG": "jpg", "PNG": "png"}


class Settings(NamedTuple):
    max_side: int | None = None
    quality: int | None = None


def encode(dataset: FileDataset, index: int, settings: Settings) -> Files:
    path = dataset.images[index]
    target = None if isinstance(dataset, PlainImages) else dataset._sample(index)[1]
    with naming(path):
        # Other readers ignore EXIF, and would find the masks and boxes of a turned image astray.
        may_turn = dataset._orient and not isinstance(target, Mask | dict)
        files, old, new = _image(path, dataset, may_turn, settings)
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
    path: str, dataset: FileDataset, may_turn: bool, settings: Settings
) -> tuple[Files, Size, Size]:
    """The image's file, and its size before and after."""
    data, orient, axis = read_bytes(path), dataset._orient, dataset._channel_axis
    header = codecs.read_header(data, axis)
    old = new = header.height, header.width
    if orient and header.orientation >= 5:
        old = new = header.width, header.height
    if settings.max_side is not None and (scale := settings.max_side / max(old)) < 1:
        new = max(1, round(old[0] * scale)), max(1, round(old[1] * scale))
    may_stay = header.format in _COPIED and old == new and (may_turn or header.orientation == 1)
    is_cmyk = _is_cmyk(data, header)
    fits_jpeg = header.dtype == np.uint8 and (header.channels in (1, 3) or is_cmyk)
    is_jpeg = header.format == "JPEG"
    as_jpeg = (is_jpeg or settings.quality) and fits_jpeg and max(new) <= _LONGEST_JPEG_SIDE
    # A JPEG that was cut short shows it only when it is decoded.
    if may_stay and not (settings.quality and as_jpeg) and not header.is_cut:
        return {_COPIED[header.format]: data}, old, new
    image = _holding(
        Image("", mode="RGB" if is_cmyk else "unchanged", channel_axis=axis), path, data, orient
    )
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
    return not np.array_equal(shown, stored[..., :3])


class _AlreadyRead(NamedTuple):
    """A `Volume` for one file, so that a leaf has its name and does not read it again."""

    data: bytes

    def read(self, name: str, is_stamped: bool = False) -> tuple[bytes, str]:
        return self.data, ""

    def read_range(self, name: str, start: int, count: int) -> bytes:
        return self.data[start : start + count]

    def status(self, name: str) -> Status:
        return Status(len(self.data), "")

    def folder(self, name: str) -> Folder:
        raise NotADirectoryError


def _holding(like: PixelLeaf, path: str, data: bytes, orient: bool) -> Any:
    leaf, source = like._copy(), Located(path)
    source.place, leaf._source, leaf._orient = _AlreadyRead(data), source, orient
    return leaf


def _lossless(pixels: np.ndarray) -> Files:
    if pixels.dtype in (np.uint8, np.uint16) and (pixels.ndim == 2 or pixels.shape[2] <= 4):
        return {"png": bytes(imagecodecs.png_encode(pixels))}
    np.save(file := io.BytesIO(), np.atleast_3d(pixels))
    return {"npy": file.getvalue()}


def _mask(mask: Mask, orient: bool, old: Size, new: Size) -> Files:
    """Its ids, after any remap or threshold. Colours that nothing maps to ids stay colours."""
    with naming(path := str(mask._source)):
        data = read_bytes(path)
        try:
            values = _resized(_holding(mask, path, data, orient), old, new)
        except BadSample as error:
            if "holds colours" not in error.problem:
                raise
            values = _resized(_holding(Image(""), path, data, orient), old, new)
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
