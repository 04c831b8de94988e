"""Large images as windows of one size, and the windows' predictions put together again."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from gpuaug._errors import BadSample, Misuse, SampleError
from gpuaug.datasets.packed import position_in
from gpuaug.device import upload
from gpuaug.plan.geometry import Size
from gpuaug.plan.ops import crop
from gpuaug.samples import nest
from gpuaug.samples.columns import Table
from gpuaug.samples.geometry import NewSource, tensors_of
from gpuaug.samples.leaves import PixelLeaf
from gpuaug.samples.tracks import Plan
from gpuaug.storage.store import TiledReading
from gpuaug.transforms import arguments
from gpuaug.transforms.base import Transform


class Tiles(Dataset[Any]):
    """Each image of `dataset` as windows of `size`, row by row, that share `overlap` pixels.

    A tile has its sample's nest, and all the leaves are cut alike. The last of a row or column is
    moved back to end at the image's edge. Every image's header is read when this is made.
    """

    def __init__(self, dataset: Any, size: int | Sequence[int], overlap: int = 0) -> None:
        if isinstance(dataset, PixelLeaf):  # Indexing it would decode all of it.
            raise TypeError("Tiles takes a dataset. For one image, give it a list: [image].")
        self.dataset, self.size = dataset, arguments.size(size)
        self.overlap = arguments.whole("overlap", overlap, 0, min(self.size) - 1)
        self.classes = getattr(dataset, "classes", None)
        self._image_sizes = list(map(self._image_size, range(len(dataset))))
        grids = map(self._starts, range(len(dataset)))
        self._firsts = [0, *accumulate(len(tops) * len(lefts) for tops, lefts in grids)]
        self._last: tuple[int, Any] = -1, None
        self._is_shuffled = False

    def _note_order(self, is_shuffled: bool) -> None:
        """A loader calls this as it begins a pass, which a `Stitcher` may be about to take."""
        self._is_shuffled = is_shuffled

    def _image_size(self, index: int) -> Size:
        try:
            table = Table([self.dataset[index]], [0], recording=True)
            leaf = next((c.leaf for c in table.leaves if isinstance(c.leaf, PixelLeaf)), None)
            if leaf is None:
                raise Misuse("it has nothing to tile. Return gpuaug.Image(...) from __getitem__.")
            height, width = size = tuple(leaf._track().sizes[0].tolist())
            if height < self.size[0] or width < self.size[1]:
                raise BadSample(
                    f"the tile {self.size} is larger than the image, which is {size} (height, "
                    "width). Use smaller tiles, or apply PadToSize in the dataset.",
                    leaf._name(),
                )
            for _, path, shape in table.arrays:
                if size in (shape[:2], shape[-2:]):
                    raise Misuse(
                        f"{nest.describe(path)} has the image's size, but is no leaf and would "
                        "not be tiled. Wrap it in gpuaug.Mask or gpuaug.Image."
                    )
        except BadSample as error:
            raise SampleError(f"dataset[{index}]: {error}", index, error.source) from error
        return height, width

    def _starts(self, index: int) -> list[list[int]]:
        """The tops of an image's rows of tiles, and the lefts of its columns."""
        sides = zip(self._image_sizes[index], self.size, strict=True)
        return [[*range(0, n - side, side - self.overlap), n - side] for n, side in sides]

    def _place(self, tile: int) -> tuple[int, int, int]:
        """A tile's image, and its row and column there."""
        index = bisect_right(self._firsts, tile) - 1
        return index, *divmod(tile - self._firsts[index], len(self._starts(index)[1]))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, tile: int) -> Any:
        index, row, column = self._place(position_in(self, tile))
        tops, lefts = self._starts(index)
        cut = _Cut((lefts[column], tops[row]), self.size, self._image_sizes[index])
        return cut(self._whole(index))

    def _whole(self, index: int) -> Any:
        if (last := self._last)[0] == index:
            return last[1]
        table = Table([self.dataset[index]], [0], recording=True)
        leaves = {column: column.leaf._copy() for column in table.leaves}
        pictures = [leaf for leaf in leaves.values() if isinstance(leaf, PixelLeaf)]
        for leaf in pictures:
            leaf._reading = TiledReading.of(leaf._reading, index)
        sample = table.nest.sample(0, lambda column: leaves.get(column, column.values[0]))
        # The dataset may have decoded pixels for it. Recorded steps, though, must draw anew.
        if all(leaf._history is None for leaf in pictures):
            self._last = index, sample
        return sample

    def __repr__(self) -> str:
        return f"Tiles({len(self):,} of size {self.size}, from {len(self._image_sizes):,} images)"


class _Cut(Transform):
    def __init__(self, corner: tuple[int, int], size: Size, image_size: Size) -> None:
        self.corner, self.size, self.image_size = corner, size, image_size

    def _likeness(self) -> Hashable:
        return _Cut

    def _replay(self, plan: Plan, steps: Sequence[Any]) -> None:
        values = np.array([(step.corner, step.size, step.image_size) for step in steps])
        corners, sizes, expected = values.swapaxes(0, 1)
        if (plan.sizes != expected).any():
            raise BadSample(
                f"its size is {plan.size}, but its tiles were laid out for {self.image_size}. All "
                "leaves need that one size, so move random steps to the loader's transform=.",
                plan.source,
            )
        plan.add(crop(corners, sizes), NewSource())  # type: ignore[arg-type]


class Stitcher:
    """Joins the predictions for one unshuffled pass over `tiles`, on the device that they are on.

    Where tiles overlap, floats are blended with weights that fall toward each tile's edges, and
    ids are taken from the tile whose centre is nearest.
    """

    def __init__(self, tiles: Tiles) -> None:
        if not isinstance(tiles, Tiles):
            raise TypeError(f"Stitcher takes the Tiles dataset, not {type(tiles).__name__}.")
        self._tiles, self._taken = tiles, 0
        self._canvas: _Canvas | None = None

    def add(self, predictions: Tensor | Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        """Take the next batch's (B, H, W) or (B, C, H, W) maps, or a list with each tile's.

        Returns the index in the dataset, and the whole map, of each image that is now complete.
        """
        tiles, complete = self._tiles, []
        for values in self._checked(predictions):
            index, row, column = tiles._place(self._taken)
            canvas = self._canvas = self._canvas or _Canvas(values, tiles._starts(index))
            canvas.paste(values, row, column)
            self._taken += 1
            if self._taken == tiles._firsts[index + 1]:
                complete.append((index, canvas.values))
                self._canvas = None
        return complete

    def _checked(self, predictions: Any) -> list[Tensor]:
        if self._tiles._is_shuffled:
            raise ValueError("Shuffled tiles cannot be stitched. Give their loader shuffle=False.")
        maps = [values.detach() for values in tensors_of(predictions)]
        for values in maps:
            like = self._canvas.values if self._canvas else maps[0]
            if values.ndim not in (2, 3) or values.shape[-2:] != self._tiles.size:
                raise ValueError(
                    f"A tile's prediction has the shape {tuple(values.shape)}, but the tiles have "
                    f"the size {self._tiles.size}. Give (B, H, W) or (B, C, H, W) maps of that "
                    "size; if the model's are smaller, interpolate them first."
                )
            if (values.shape[:-2], values.dtype) != (like.shape[:-2], like.dtype):
                usual = *like.shape[:-2], *self._tiles.size
                raise ValueError(
                    f"A tile's prediction has the shape {tuple(values.shape)} and {values.dtype}, "
                    f"but earlier ones had {usual} and {like.dtype}. Give all tiles the same."
                )
        if self._taken + len(maps) > len(self._tiles):
            raise ValueError(
                f"There are {len(maps)} predictions for the {len(self._tiles) - self._taken} "
                "tile(s) that are left. Give each tile's once, and make a Stitcher for each pass."
            )
        return maps


class _Canvas:
    """One image's map. Its weights are separable, so they take no memory of its size."""

    def __init__(self, first: Tensor, starts: list[list[int]]) -> None:
        self._down, self._across = map(_Axis, starts, first.shape[-2:], [first.device] * 2)
        self.values = first.new_zeros((*first.shape[:-2], self._down.end, self._across.end))

    def paste(self, tile: Tensor, row: int, column: int) -> None:
        down, across = self._down, self._across
        target = self.values[..., down.spans[row], across.spans[column]]
        if not tile.is_floating_point():
            nearest = ..., down.nearest[row], across.nearest[column]
            target[nearest] = tile[nearest]
            return
        (in_row, above), (in_column, before) = down.shares[row, :, :, None], across.shares[column]
        own = in_row * in_column
        # A running mean, which unlike a sum and a division leaves equal values exactly as they are.
        share = own / (above + in_row * before + own)
        precise = torch.promote_types(tile.dtype, share.dtype)
        mean = torch.lerp(target.to(precise), tile.to(precise), share.to(precise))
        target.copy_(torch.where(mean.isnan(), target + tile, mean))  # lerp makes NaN of infinity.


class _Axis:
    """For each tile along it: its span, the part of it that is `nearest` its centre, and the
    `shares` of each of its pixels' weight that it has itself and that earlier tiles have.
    """

    def __init__(self, starts: list[int], side: int, device: torch.device) -> None:
        self.spans, self.end = [slice(at, at + side) for at in starts], starts[-1] + side
        middles = [0, *((a + b + side) // 2 for a, b in pairwise(starts)), self.end]
        parts = zip(starts, pairwise(middles), strict=True)
        self.nearest = [slice(low - at, high - at) for at, (low, high) in parts]
        tent = np.minimum(np.arange(side), np.arange(side)[::-1]) + 0.5
        total, weights = np.zeros(self.end), []
        for span in self.spans:
            weights.append(np.array([tent, total[span]]))
            total[span] += tent
        shares = [own / total[span] for own, span in zip(weights, self.spans, strict=True)]
        self.shares = upload(shares, np.float32, device)
