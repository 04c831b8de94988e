"""What storage tells the layers above it about a file."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    import torch

Source = str | bytes
"""A path, URL or archive member; or the encoded bytes themselves."""

Window = tuple[int, int, int, int]
"""Left, top, right and bottom in whole pixels, with right and bottom excluded."""

Mode = Literal["RGB", "L", "unchanged", "labels", "depth"]

Span = tuple[int, int]
"""The start and end of some bytes in a file."""


class InStorage(Protocol):
    """A TIFF or .npy file that is read only as far as it is asked for."""

    def __len__(self) -> int: ...

    def __bytes__(self) -> bytes: ...

    def stream(self) -> IO[bytes]:
        """For its description, which may lie anywhere in it."""

    def parts(self, spans: Sequence[Span]) -> Iterator[bytes]:
        """The bytes of each span in turn. Neighbours in rising order share a read."""

    def in_use(self, for_pixels: bool) -> AbstractContextManager[None]:
        """Around any parsing. It raises if storage has failed or the file has changed."""


Encoded = bytes | InStorage


class Reading(NamedTuple):
    """How a file becomes pixels. With the source, it keys the caches of decoded pixels.

    "labels" gives one channel of ids: `remap` holds pairs of an id or RGB triple and its new id,
    with the key None for all others, and `threshold` makes 1 of the values above it and 0 of the
    rest. "depth" is "unchanged" with no scaling of values. `channel_axis` is 0 or -1, for an array
    whose file does not say. `part` has labels come from the picture's "grey" (which libpng rounds
    down), from one channel by its number, or from "all" its channels. It has "unchanged" give a
    palette's "indices".
    """

    mode: Mode
    remap: tuple[tuple[Hashable, int], ...] | None = None
    threshold: float | None = None
    channel_axis: int | None = None
    part: Literal["grey", "libpng grey", "all", "indices"] | int | None = None


class Header(NamedTuple):
    """A file's description, in the stored frame: EXIF `orientation` (1 to 8) is not applied.

    `channels` and `dtype` are those of mode "unchanged". `plain_jpeg` marks an 8-bit,
    Huffman-coded YCbCr or grey JPEG, which every JPEG decoder reads alike. `is_cut` marks a JPEG
    with no end marker, or a TIFF that has lost pages. `one_bit` marks a black-and-white file, which
    is decoded as 0 and 255. `channel_axis` is where an array's channels lie. `doubt` says how the
    file may be meant otherwise than it is read.
    """

    format: str
    height: int
    width: int
    channels: int
    dtype: np.dtype
    orientation: int = 1
    plain_jpeg: bool = False
    is_cut: bool = False
    one_bit: bool = False
    channel_axis: int | None = None
    doubt: str = ""
    has_palette: bool = False


class Patch(NamedTuple):
    """Decoded pixels that cover a part of an image, perhaps at a lower resolution.

    `pixels` is (H, W, C) with contiguous rows, and must not be written to. It is a tensor only
    when it comes from the device cache. Its point (x, y) is the stored image's point
    (left + x * step_x, top + y * step_y).
    """

    pixels: np.ndarray | torch.Tensor
    left: float = 0
    top: float = 0
    step_x: float = 1
    step_y: float = 1
    id_range: tuple[int, int] | None = None
    """A cached mask's least and greatest ids, which a device could tell only after a wait."""


class Opened(Protocol):
    """An image whose size is known and whose pixels can be asked for."""

    name: str
    header: Header
    channels: int
    dtype: np.dtype
    """Of the pixels under this reading. For "labels", only the patch's own dtype counts."""
    is_decoded: bool
    """Whether `patch` costs next to nothing."""

    @property
    def encoded(self) -> bytes | None:
        """A file of `encoded_size` that a backend may decode itself; else it must call `patch`."""

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        """Pixels that cover at least `window`, coarser than stored by at most `reduce`.

        A cache with `max_side` may give coarser ones still.
        """
        ...


def encoded_size(source: Opened) -> tuple[int, int]:
    """The header's height and width, unless a compact cache has shrunk the image."""
    return getattr(source, "shrunk_to", source.header[1:3])
