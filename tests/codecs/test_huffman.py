"""Our Huffman decoder, called with no second attempt behind it that could hide a fault."""

import struct
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from PIL import Image, features

from gpuaug._errors import BadSample
from gpuaug.codecs import jpeg, read_header
from gpuaug.codecs.jpeg import huffman_hook, libjpeg
from tests.codecs.files import by_pillow, noise, random_window, read, saved

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="libjpeg may be hidden here")

STEPS = (1, 2, 4, 8)
ROWS, COLUMNS = np.mgrid[:75, :203]
PICTURES = {
    "noise": noise(75, 203, 3),
    "flat": np.full((75, 203, 3), 90, np.uint8),
    "smooth": np.dstack([ROWS * 3, COLUMNS, ROWS + COLUMNS // 2]).astype(np.uint8),
    # The largest AC values, the largest DC changes, and a lone last coefficient after 62 zeros.
    "checks": np.dstack([(ROWS + COLUMNS) % 2 * 255] * 3).astype(np.uint8),
    "tiles": np.dstack([(ROWS // 8 + COLUMNS // 8) % 2 * 255] * 3).astype(np.uint8),
    "ripple": np.dstack(
        [128 + 90 * np.prod(np.cos((np.mod([ROWS, COLUMNS], 8) + 0.5) * 7 * np.pi / 8), 0)] * 3
    ).astype(np.uint8),
}
RESTARTED = saved(noise(120, 160, 3), "JPEG", restart_marker_blocks=4)


def decoders():
    return jpeg._decoder().args


def check_against_the_library(data, windows=3):
    """Whole and in windows, at each scale. test_jpeg.py holds the library to Pillow."""
    hooked, plain = decoders()
    header, rng = read_header(data), np.random.default_rng(0)
    for step in STEPS:
        height, width = -(-header.height // step), -(-header.width // step)
        parts = [random_window(rng, height, width) for _ in range(windows)]
        for window in [(0, 0, width, height), *parts]:
            found, expected = hooked(data, header, window, step), plain(data, header, window, step)
            np.testing.assert_array_equal(found.samples, expected.samples, strict=True)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("quality", [1, 50, 90, 100])
@pytest.mark.parametrize("picture", PICTURES)
def test_pixels_equal_pillows(picture, quality, optimize):
    data = saved(PICTURES[picture], "JPEG", quality=quality, optimize=optimize, subsampling="4:4:4")
    found = decoders()[0](data, read_header(data), (0, 0, 203, 75), 1).samples
    np.testing.assert_array_equal(found, by_pillow(data, "RGB"), strict=True)
    check_against_the_library(data)


@pytest.mark.parametrize("interval", [0, 1, 7, 1000])
@pytest.mark.parametrize("sampling", ["411", "420", "422", "440", "444"])
def test_each_sampling_and_restart_interval(sampling, interval):
    cv2 = pytest.importorskip("cv2")
    factors = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factors, cv2.IMWRITE_JPEG_RST_INTERVAL, interval]
    check_against_the_library(cv2.imencode(".jpg", PICTURES["noise"], options)[1].tobytes(), 10)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:0"])
@pytest.mark.parametrize("mode", ["L", "CMYK"])
def test_one_and_four_components(mode, subsampling):
    image = Image.fromarray(PICTURES["noise"]).convert(mode)
    check_against_the_library(saved(image, "JPEG", subsampling=subsampling), 10)


def test_real_files(shared_data):
    files = [*(shared_data / "photos").rglob("*"), *(shared_data / "formats/jpeg").iterdir()]
    files = [f for f in files if f.suffix.lower() in (".jpg", ".jpeg") and f.name != "monkey12.jpg"]
    assert len(files) > 100
    for file in files:
        check_against_the_library(file.read_bytes(), 1)


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def file_of(scan, lengths, ac_symbols, dc_symbols, samplings=(0x11,), size=(24, 64)):
    """A JPEG whose tables give codes of these `lengths`."""
    counts = np.bincount(lengths, minlength=17)[1:].astype(np.uint8).tobytes()
    frame = struct.pack(">BHHB", 8, *size, len(samplings))
    frame += b"".join(bytes([n + 1, sampling, 0]) for n, sampling in enumerate(samplings))
    members = b"".join(bytes([n + 1, 0x23]) for n in range(len(samplings)))
    return b"".join(
        [
            b"\xff\xd8" + segment(0xDB, b"\0" + b"\1" * 64) + segment(0xC1, frame),
            segment(0xC4, b"\x02" + counts + bytes(dc_symbols)),
            segment(0xC4, b"\x13" + counts + bytes(ac_symbols)),
            segment(0xDA, bytes([len(samplings)]) + members + b"\0\x3f\0"),
            scan.replace(b"\xff", b"\xff\0") + b"\xff\xd9",
        ]
    )


@pytest.mark.parametrize("seed", range(40))
def test_tables_that_no_encoder_writes(seed):
    """Noise is a sound scan under a code with almost no gaps, and reaches every symbol."""
    rng = np.random.default_rng(seed)
    lengths = [*range(1, 17)]
    for _ in range(rng.integers(200)):
        longer = lengths.pop(rng.choice(np.flatnonzero(np.less(lengths, 16)))) + 1
        lengths += [longer, longer]
    largest = rng.choice([1, 4, 7, 15])
    sizes = rng.integers(largest + 1, size=(2, len(lengths))).tolist()
    runs = rng.choice([0, 0, 0, 0, 1, 2, 5, 15], len(lengths)).tolist()
    symbols = [run << 4 | size for run, size in zip(runs, sizes[0], strict=True)]
    scan = rng.bytes(6000).replace(b"\xff", b"\xfe")  # Sixteen ones are the one gap.
    check_against_the_library(file_of(scan, lengths, symbols, sizes[1]))


def longest_mcus(count):
    """Ten blocks to an MCU, most of them with 31 bits for every coefficient, and some empty."""
    rng, empty, bits = np.random.default_rng(0), f"{1:016b}" * 2, ""
    for is_full in rng.random(10 * count) < 0.9:
        bits += "".join(f"{n:031b}" for n in rng.integers(2**15, size=64)) if is_full else empty
    scan = int(bits, 2).to_bytes(len(bits) // 8)
    return file_of(scan, [16, 16], [15, 0], [15, 0], (0x42, 0x11, 0x11), (16, 32 * count))


def test_the_longest_mcus():
    check_against_the_library(longest_mcus(100))


def test_arithmetic_coding_is_left_to_the_library():
    huffman = file_of(bytes(500), [1], [0], [0])
    check_against_the_library(huffman.replace(b"\xff\xc1", b"\xff\xc9"))


def mutated(data, rng):
    changed = bytearray(data)
    for _ in range(rng.integers(1, 3)):
        at = rng.integers(150, rng.choice([700, len(changed)]))
        removed, added = rng.choice([(1, 1), (1, 1), (1, 0), (0, 1), (2, 2), (300, 0)])
        choices = [0, 0xFF, 0xD0, *rng.bytes(3)]
        changed[at : at + removed] = bytes(rng.choice(choices, added).tolist())
    return bytes(changed[:-2]) + b"\xff\xd9"


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"restart_marker_blocks": 2}])
def test_it_accepts_a_damaged_file_only_as_the_library_does(options):
    hooked, plain = decoders()
    sound, rng = saved(noise(40, 72, 3), "JPEG", quality=95, **options), np.random.default_rng(0)
    header, accepted = read_header(sound), 0
    for _ in range(1500):
        request = mutated(sound, rng), header, random_window(rng, 40, 72), 1
        try:
            found = hooked(*request)
        except BadSample:
            continue
        np.testing.assert_array_equal(found.samples, plain(*request).samples)
        accepted += 1
    assert 200 < accepted < 1400


@pytest.mark.parametrize("padding", [b"\xff", b"\0\0"])
def test_padding_before_a_restart_marker_is_left_to_the_library(padding):
    data = RESTARTED.replace(b"\xff\xd3", padding + b"\xff\xd3")
    with pytest.raises(BadSample):
        decoders()[0](data, read_header(data), (0, 0, 160, 120), 1)
    np.testing.assert_array_equal(read(data), by_pillow(RESTARTED, "RGB"))


@pytest.mark.parametrize(
    ("data", "hooks"), [(RESTARTED, 1), (saved(noise(16, 16), "JPEG"), 0)], ids=["large", "tiny"]
)
def test_a_sound_file_is_decoded_once_and_by_it_unless_tiny(data, hooks, monkeypatch):
    decoders()
    seen, kernel = [], libjpeg._decode
    monkeypatch.setattr(libjpeg, "_decode", lambda *all: seen.append(all[1][0]) or kernel(*all))
    read(data)
    assert (len(seen), np.count_nonzero(seen)) == (1, hooks)


def is_the_library_alone(decoder):
    return isinstance(decoder, partial) and decoder.func is libjpeg.decode and not decoder.keywords


@pytest.mark.parametrize("release", [None, "4.0.0", "20.1"])
def test_an_unknown_release_goes_without_it(release, monkeypatch):
    monkeypatch.setattr(features, "version", lambda feature: release)
    assert is_the_library_alone(jpeg._decoder.__wrapped__())


def test_a_hook_that_gives_wrong_pixels_is_not_used(monkeypatch):
    # The count of blocks is read from `scale_num`, which is 1.
    wrong = {v: (*at[:5], 68, *at[6:]) for v, at in huffman_hook._FIELDS_BY_VERSION.items()}
    monkeypatch.setattr(huffman_hook, "_FIELDS_BY_VERSION", wrong)
    assert is_the_library_alone(jpeg._decoder.__wrapped__())


BESIDE_A_GUARD_PAGE = """
import contextlib, ctypes, mmap, sys
import numpy as np
from gpuaug._errors import BadSample
from gpuaug.codecs import jpeg

data, room = sys.stdin.buffer.read(), 8 * mmap.PAGESIZE
memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + room), 1, 0) == 0
header, hooked = jpeg.read_header(data), jpeg._decoder().args[0]
for size in [*range(1, 2500), *range(2500, len(data), 37)]:
    for ending in (b"", b"\\xff", b"\\xff\\0"):
        cut = memory[room - size - len(ending) : room]
        cut[:] = np.frombuffer(data[:size] + ending, np.uint8)
        with contextlib.suppress(BadSample):
            hooked(cut, header, (0, 0, header.width, header.height), 1)
            assert size > len(data) - 5, size
"""


def test_a_file_cut_anywhere_fails_and_is_not_read_past_its_end():
    command = [sys.executable, "-c", BESIDE_A_GUARD_PAGE]
    done = subprocess.run(command, input=RESTARTED, capture_output=True)
    assert done.returncode == 0, done.stderr
