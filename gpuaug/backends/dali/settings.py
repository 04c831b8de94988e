"""The DALI settings that an expert may change, each by an environment variable."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

from gpuaug._machine import ranks_on_this_machine, usable_cores

# Beyond this, more threads only cost memory: each takes 16 MiB of the device's and of the host's.
_MOST_THREADS = 16


class Settings(NamedTuple):
    threads: int
    pipelines: int
    huffman_threshold: int
    hardware_load: float
    part_bytes: int
    verify_jpeg: bool


def read_settings() -> Settings:
    cores = max(1, usable_cores() // ranks_on_this_machine())
    return Settings(
        threads=int(_number("THREADS", min(cores, _MOST_THREADS), 1, 1024)),
        pipelines=int(_number("PIPELINES", 2, 1, 16)),
        huffman_threshold=int(_number("HUFFMAN_THRESHOLD", 10**6, 0)),
        hardware_load=_number("HARDWARE_LOAD", 0.65, 0, 1, whole=False),
        part_bytes=int(_number("PART_MB", 256, 1)) * 2**20,
        verify_jpeg=bool(_number("VERIFY_JPEG", 0, 0, 1)),
    )


def _number(
    name: str, default: float, least: int, most: int = 2**31 - 1, whole: bool = True
) -> float:
    variable = f"GPUAUG_DALI_{name}"
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    try:
        value = int(text) if whole else float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise ValueError(
            f"{variable} is {text!r}. Set it to a {'whole ' * whole}number from {least} to "
            f"{most}, or unset it for the default of {default}."
        )
    return value
