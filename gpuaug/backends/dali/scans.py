"""Spots the JPEGs whose coded data is probably damaged, without decoding them.

DALI decodes such a file with at most a warning. A suspect goes to the host's decoder, which has
the last word, so a false alarm costs only time.
"""

from __future__ import annotations

import numpy as np

from gpuaug.codecs.types import Header

_START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
_PROGRESSIVE_FRAME = 0xC2
_FIRST_RESTART, _RESTARTS = 0xD0, 8
# What a lost disk sector or download piece leaves behind.
_HOLE = bytes(256)


def needs_host(data: bytes, header: Header) -> bool:
    """False only for a file with a single scan that looks sound."""
    position = 2
    while data[position : position + 1] == b"\xff" and position + 4 <= len(data):
        marker = data[position + 1]
        if marker == _END_OF_IMAGE:
            return True  # Before any scan.
        if marker == _PROGRESSIVE_FRAME:
            return True  # nvJPEG leaves its entropy decoding to the CPU anyway.
        position += 2 + int.from_bytes(data[position + 2 : position + 4])
        if marker == _START_OF_SCAN:
            return _scan_looks_damaged(data, position, header)
    return True


def _scan_looks_damaged(data: bytes, start: int, header: Header) -> bool:
    scan = np.frombuffer(data, np.uint8)[start:]
    after_ff = np.flatnonzero(scan[:-1] == 0xFF) + 1
    markers = after_ff[scan[after_ff] != 0]
    codes = scan[markers]
    # A sound scan holds restart markers in rotation, and then ends the image.
    strays = np.flatnonzero(codes != _FIRST_RESTART + np.arange(len(codes)) % _RESTARTS)
    if not len(strays) or codes[strays[0]] != _END_OF_IMAGE:
        return True
    length = int(markers[strays[0]])
    # Each block of 64 pixels takes at least two bits.
    too_short = length * 256 < header.height * header.width
    return too_short or data.find(_HOLE, start, start + length) >= 0
