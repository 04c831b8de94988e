"""Bounds on input, so that a damaged or hostile file is an error and not an exhausted machine."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields
from numbers import Real

from gpuaug._errors import BadSample

_LENIENT = "GPUAUG_LENIENT"  # The environment carries the setting to workers that are spawned.


@dataclass(slots=True)
class Limits:
    """What gpuaug agrees to read. Assign to change one: `gpuaug.limits.max_pixels = 10**9`."""

    max_pixels: int = 2**29
    """Height times width of one image: about 23,000 x 23,000."""
    max_decoded_bytes: int = 2**32
    """The decoded size of one image, which also counts its channels and depth."""
    max_file_bytes: int = 2**32
    """The size of one file or archive member."""
    max_line_length: int = 2**20
    """Characters in one line of a list or label file."""
    max_nesting: int = 100
    """Levels of nesting in a sample or an annotation file."""
    max_archive_members: int = 20_000_000
    """Entries in one zip or tar archive."""
    lenient: bool = os.environ.get(_LENIENT) == "1"
    """Whether a file that has lost pixels is loaded, with a warning."""

    def __setattr__(self, name: str, value: int) -> None:
        names = [field.name for field in fields(self)]
        if name not in names:
            raise AttributeError(f"gpuaug.limits has no {name!r}. It has {', '.join(names)}.")
        if name == "lenient":
            if not isinstance(value, bool):
                raise ValueError(f"gpuaug.limits.lenient must be True or False, not {value!r}.")
            if value != getattr(self, name, value):
                os.environ[_LENIENT] = str(int(value))
        elif isinstance(value, bool) or not isinstance(value, Real) or value % 1 != 0 or value < 1:
            raise ValueError(f"gpuaug.limits.{name} must be a whole number above 0, not {value!r}.")
        object.__setattr__(self, name, value if name == "lenient" else int(value))

    def _exceeded(self, name: str, found: str) -> BadSample:
        """The error for input over the limit `name`; `found` says what was met."""
        return BadSample(
            f"{found}, which is over the limit of {getattr(self, name):,}. "
            f"If that is expected, raise gpuaug.limits.{name}."
        )


limits = Limits()
