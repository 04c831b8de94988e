"""The orientation in an EXIF block."""

from __future__ import annotations

import struct

_ORIENTATION, _SHORT, _LONG = 0x0112, 3, 4
_ENTRY_BYTES = 12


def orientation(data: bytes, start: int, end: int) -> int:
    """1 to 8, from the TIFF structure in `data[start:end]`; 1 if it is missing or unreadable."""
    order = "<" if data[start : start + 2] == b"II" else ">"
    try:
        directory = start + struct.unpack_from(order + "I", data, start + 4)[0]
        (count,) = struct.unpack_from(order + "H", data, directory)
        first = directory + 2
        for entry in range(first, min(first + count * _ENTRY_BYTES, end - 11), _ENTRY_BYTES):
            tag, kind = struct.unpack_from(order + "HH", data, entry)
            if tag == _ORIENTATION and kind in (_SHORT, _LONG):
                layout = order + ("H" if kind == _SHORT else "I")
                return valid_orientation(struct.unpack_from(layout, data, entry + 8)[0])
    except struct.error:  # Viewers show such a picture as it is stored.
        pass
    return 1


def valid_orientation(value: object) -> int:
    return int(value) if isinstance(value, int) and 1 <= value <= 8 else 1
