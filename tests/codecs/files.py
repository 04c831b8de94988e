"""Makes small image files, and reads them through the public functions."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from gpuaug import codecs
from gpuaug.codecs.types import Reading


def noise(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, True)


def saved(image, format, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, format, **options
    )
    return file.getvalue()


def written(write, array, **options):
    """The bytes that `np.save` or `tifffile.imwrite` make."""
    file = io.BytesIO()
    write(file, array, **options)
    return file.getvalue()


def by_pillow(data, mode):
    return np.atleast_3d(Image.open(io.BytesIO(data)).convert(mode))


def patch(data, mode="RGB", window=None, reduce=1, **rules):
    if "remap" in rules:
        rules["remap"] = tuple(rules["remap"].items())
    return codecs.decode(data, codecs.read_header(data), Reading(mode, **rules), window, reduce)


def read(data, mode="RGB", **rules):
    return patch(data, mode, **rules).pixels


def random_window(rng, height, width):
    left, right = sorted(rng.choice(width + 1, 2, replace=False).tolist())
    top, bottom = sorted(rng.choice(height + 1, 2, replace=False).tolist())
    return left, top, right, bottom


def assert_window_matches(part, whole, window):
    """`part` covers `window`, and there equals `whole`, which has the same scale."""
    step = part.step_x
    left, top = window[0] // step, window[1] // step
    right, bottom = -(-window[2] // step), -(-window[3] // step)
    x, y = part.left // step, part.top // step
    assert x <= left
    assert y <= top
    found = part.pixels[top - y : bottom - y, left - x : right - x]
    np.testing.assert_array_equal(found, whole[top:bottom, left:right], strict=True)


def exif_block(orientation, order="<"):
    exif = Image.Exif()
    exif.endian = order
    exif[0x010F], exif[0x0112] = "maker", orientation
    return exif.tobytes()


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png_of(stream, height, width, bits=8, colour=2, *, interlace=0, split=8192, extra=b""):
    """A PNG with right checksums around any compressed `stream`."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, interlace))
    pixels = b"".join(chunk(b"IDAT", stream[i : i + split]) for i in range(0, len(stream), split))
    return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + chunk(b"IEND", b"")


def filtered_noise(height, row_bytes, filters=range(5), seed=0):
    """Any bytes are valid filtered rows, so noise reaches every branch of every filter."""
    rows = noise(height, row_bytes + 1, seed=seed)
    rows[:, 0] = np.random.default_rng(seed).choice(filters, height)
    return rows
