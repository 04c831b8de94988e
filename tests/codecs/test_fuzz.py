"""Mutated files give the promised pixels or a `BadSample`, and nothing else."""

import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from gpuaug._errors import BadSample
from gpuaug.codecs import decode, pixel_format, read_header
from gpuaug.codecs.limits import limits
from gpuaug.codecs.types import Reading
from tests.codecs.files import (
    exif_block,
    filtered_noise,
    noise,
    png_of,
    random_window,
    saved,
    written,
)

RGB = noise(24, 40, 3)
SEEDS = {
    "jpeg": saved(RGB, "JPEG", exif=exif_block(6), restart_marker_blocks=2),
    "progressive": saved(RGB, "JPEG", progressive=True),
    "png": saved(Image.fromarray(RGB).convert("P"), "PNG", exif=exif_block(6)),
    "npy": written(np.save, RGB[:4, :4]),
    "tiff": written(tifffile.imwrite, RGB, tile=(16, 16), compression="zlib"),
    **{format.lower(): saved(RGB, format) for format in ("GIF", "BMP", "WEBP")},
}


def mutated(data, rng):
    changed = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(min(len(changed), rng.choice([64, 700, len(changed)])))
        removed, added = rng.choice([(1, 1), (1, 1), (2, 2), (4, 0), (0, 3)])
        changed[at : at + removed] = bytes(rng.choice([0, 255, *rng.bytes(3)], added).tolist())
    return bytes(changed)


def png_with_sound_checksums(rng):
    """Damage that gets past the checksums, to the inflater and the filters."""
    height, width = rng.integers(1, 20, 2).tolist()
    stream = zlib.compress(rng.choice([0, 1, 2, 3, 4], 4000).astype(np.uint8))
    if rng.random() < 0.3:
        stream = mutated(zlib.compress(filtered_noise(height, width * 3)), rng)
    bits, colour = rng.choice([1, 2, 4, 8, 16]), rng.choice([0, 2, 4, 6])
    return png_of(stream, height, width, bits, colour, interlace=rng.integers(2), split=99)


def decodes(data, rng):
    reading = Reading(("RGB", "L", "unchanged")[rng.integers(3)])
    try:
        header = read_header(data)
        window = random_window(rng, header.height, header.width)
        part = decode(data, header, reading, window, int(rng.integers(1, 9)))
    except BadSample:
        return False
    height, width, channels = part.pixels.shape
    assert (channels, part.pixels.dtype) == pixel_format(header, reading)
    assert part.left <= window[0] < window[2] <= part.left + width * part.step_x
    assert part.top <= window[1] < window[3] <= part.top + height * part.step_y
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SEEDS)
def test_mutated_files(name, monkeypatch):
    monkeypatch.setattr(limits, "max_decoded_bytes", 10**7)
    rng = np.random.default_rng(0)
    assert not all([decodes(mutated(SEEDS[name], rng), rng) for _ in range(300)])  # noqa: C419


def test_pngs_damaged_behind_their_checksums(route):
    rng = np.random.default_rng(0)
    assert {decodes(png_with_sound_checksums(rng), rng) for _ in range(500)} == {True, False}
