"""Files by name."""

from __future__ import annotations

import os
from collections.abc import Iterator

from gpuaug._errors import BadSample


def read_bytes(source: str) -> bytes:
    try:
        with open(source, "rb") as file:
            return file.read()
    except (FileNotFoundError, IsADirectoryError) as error:
        raise BadSample("there is no such file. Check the path.", source) from error


def exists(source: str) -> bool:
    return os.path.exists(source)


def list_files(root: str) -> Iterator[str]:
    for folder, _, names in os.walk(root):
        for name in names:
            yield os.path.relpath(os.path.join(folder, name), root)
