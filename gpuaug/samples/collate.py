"""Puts rendered samples together as a batch with the samples' own nest, padded if asked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy import ndarray
from torch.utils.data import default_collate

from gpuaug._errors import SampleError
from gpuaug.plan.rows import Unalike
from gpuaug.samples import nest
from gpuaug.samples.annotations import Annotation, Boxes
from gpuaug.samples.columns import Column, Table
from gpuaug.samples.geometry import Geometries, Geometry
from gpuaug.samples.leaves import Image, PixelLeaf
from gpuaug.samples.maps import Mask, Masks
from gpuaug.samples.tags import KIND, LOOK, ROLE, inherit, kind_of, look_of, role_of

Sample = tuple[Table, int]
"""A table, and a position in it."""

_WRAP = (
    " One is a leaf and the other an array or tensor, as a NumPy step that is not recorded gives. "
    "Wrap that step's result in gpuaug.Image, or in gpuaug.Mask if it holds ids."
)


class _Rows(list[Any]):
    """A list that can carry `KIND`."""


class _Emptied(Column):
    """Stands for boxes or a field that a sample lacks, with no rows of another sample's."""

    like: Sample


def _result(sample: Sample, column: Column, view: int) -> Any:
    table, position = column.like if isinstance(column, _Emptied) else sample
    key, row = (column.path, view), table.rows[position]
    if isinstance(column.leaf, PixelLeaf):
        value = table.results.picture(key, row)
    else:
        value = table.results.column(key)[row]
    return value[:0] if isinstance(column, _Emptied) else value


def _lacks_channels(leaf: Any) -> bool:
    return isinstance(leaf, Mask) and not leaf._channel_dim


def filled(sample: Sample) -> Any:
    """One sample with tensors for its leaves, as a user's `collate_fn` gets it."""
    table, position = sample

    def tagged(column: Column, view: int) -> Any:
        value = _result(sample, column, view)
        value = value[0] if _lacks_channels(column.leaf) else value
        value = _Rows(value) if isinstance(value, list) else value
        setattr(value, KIND, kind_of(column))
        if column.leaf is not None:
            setattr(value, LOOK, look_of(column, view, table.results))
        return value

    def views(column: Column) -> Any:
        return tuple(tagged(column, v) for v in range(column.views)) or tagged(column, 0)

    return table.nest.sample(position, views)


def collate(
    samples: Sequence[Sample], indices: Sequence[Any], memory_format: torch.memory_format
) -> Any:
    """The default batch. `indices` name the samples in errors."""
    return _Collation(samples, indices, memory_format).batched([t.nest for t, _ in samples])


class _Collation:
    """Its methods take each sample's column at one place. Samples of one table share theirs."""

    def __init__(
        self, samples: Sequence[Sample], indices: Sequence[Any], memory_format: torch.memory_format
    ) -> None:
        self.samples, self.indices, self.memory_format = samples, indices, memory_format
        self.positions = [position for _, position in samples]

    def batched(self, columns: list[Column], in_sequence: bool = False) -> Any:
        distinct = list(dict.fromkeys(columns))
        if any(column.has_results for column in distinct):
            return self._results(columns, distinct)
        values = [column.values[at] for column, at in zip(columns, self.positions, strict=True)]
        is_dataclass = hasattr(type(values[0]), "__dataclass_fields__")
        if not (is_dataclass or any(column.children for column in distinct)):
            # torch leaves strings in a tuple within a sequence, and in a list elsewhere.
            return self._plain(tuple(values) if in_sequence else values, columns[0].path)
        entries = self._entries(columns, distinct, values)
        keys = list(entries[0])
        for row, own in enumerate(entries if len(distinct) > 1 or is_dataclass else ()):
            if odd := own.keys() ^ entries[0].keys():
                raise self._unlike(row, (*columns[0].path, next(iter(odd))))
        is_sequence = isinstance(values[0], tuple | list)
        batches = [self.batched([own[key] for own in entries], is_sequence) for key in keys]
        # A plain tuple comes back as a list, as it does from torch.
        return batches if type(values[0]) is tuple else nest.rebuild(values[0], keys, batches)

    def _entries(
        self, columns: list[Column], distinct: list[Column], values: list[Any]
    ) -> list[dict[Any, Column]]:
        """Each sample's children, even where its container holds no leaf and so has none."""
        children = {column: column.children for column in distinct}
        for column in distinct:
            if column.children is None:
                try:
                    keys, entries = nest.transposed(column.values)
                except (TypeError, Unalike):
                    row = columns.index(column) or columns.index(distinct[-1])
                    raise self._unlike(row, column.path) from None
                pairs = zip(keys, entries, strict=True)
                children[column] = {key: Column((*column.path, key), own) for key, own in pairs}
        complete: Any = children
        if len(distinct) > 1 and all(type(value) is dict for value in values):
            fullest = max(distinct, key=lambda column: len(complete[column]))
            like = self.samples[columns.index(fullest)]
            complete = {
                c: _with_empty_boxes(complete[c], complete[fullest], like) for c in distinct
            }
        return [complete[column] for column in columns]

    def _plain(self, values: Any, path: nest.Path) -> Any:
        try:
            return default_collate(values)
        except (RuntimeError, TypeError) as error:
            raise SampleError(
                f"{nest.describe(path)} cannot be batched for the samples {list(self.indices)}: "
                f"{error}. If it has a row for each box, name it in Boxes(fields=...); otherwise "
                "give the loader a collate_fn.",
                self.indices[0],
            ) from error

    def _results(self, columns: list[Column], distinct: list[Column]) -> Any:
        first = columns[0]
        kind = Image if isinstance(first.leaf, Image) else type(first.leaf)
        for other in distinct:
            is_alike = other.has_results == first.has_results and isinstance(other.leaf, kind)
            if not is_alike or other.views != first.views:
                is_computed = {type(c.values[0]) for c in (first, other)} & {ndarray, torch.Tensor}
                raise self._unlike(columns.index(other), first.path, _WRAP * bool(is_computed))
        views = [self._view(columns, view) for view in range(first.views or 1)]
        role = first.leaf is not None and role_of(distinct)
        for view, batch in enumerate(views if role else ()):
            tensors = batch if isinstance(batch, list) else [batch]
            setattr(tensors[0], LOOK, look_of(first, view, self.samples[0][0].results))
            for tensor in tensors:
                setattr(tensor, ROLE, role)
        return tuple(views) if first.views else views[0]

    def _view(self, columns: list[Column], view: int) -> Any:
        leaf = columns[0].leaf
        if isinstance(leaf, PixelLeaf) and not isinstance(leaf, Masks):
            batch = self._stacked(columns, view)
            return batch[:, 0] if _lacks_channels(leaf) else batch
        results = self._each(columns, view)
        if isinstance(leaf, Geometry):
            return Geometries.joined(results)
        if isinstance(leaf, Annotation) and leaf._stack:
            self._check_shapes(results, columns, "Drop stack=True.")
            return torch.stack(results)
        # A field that came as an empty list has no type of its own.
        typed = None if leaf is not None else next(filter(len, results), None)
        return results if typed is None else [r if len(r) else typed[:0] for r in results]

    def _each(self, columns: list[Column], view: int) -> list[Any]:
        return [_result(*pair, view) for pair in zip(self.samples, columns, strict=True)]

    def _stacked(self, columns: list[Column], view: int) -> torch.Tensor:
        results = self.samples[0][0].results
        holders = results.column((columns[0].path, view))
        rows = [table.rows[at] for table, at in self.samples if table.results is results]
        is_whole = len(self.samples) == results.size and rows == list(range(results.size))
        if is_whole and len(set(map(id, holders))) == 1:
            return holders[0]
        images = self._each(columns, view)
        self._check_shapes(
            images,
            columns,
            "Give all images one mode and end the transform with a fixed size, such as "
            "Resize((h, w)) or a crop, or pass collate_fn=gpuaug.pad_collate().",
        )
        return torch.stack(images).contiguous(memory_format=self.memory_format)

    def _check_shapes(
        self, tensors: list[torch.Tensor], columns: list[Column], remedy: str
    ) -> None:
        for row, tensor in enumerate(tensors):
            if tensor.shape != tensors[0].shape:
                leaf, first = (columns[at].values[self.positions[at]] for at in (row, 0))
                raise SampleError(
                    f"dataset[{self.indices[row]!r}] ({leaf._name() or leaf}) has shape "
                    f"{tuple(tensor.shape)}, but dataset[{self.indices[0]!r}] "
                    f"({first._name() or first}) in its batch has {tuple(tensors[0].shape)}. "
                    + remedy,
                    self.indices[row],
                    leaf._name(),
                )

    def _unlike(self, row: int, path: nest.Path, remedy: str = "") -> SampleError:
        return SampleError(
            f"dataset[{self.indices[row]!r}] and dataset[{self.indices[0]!r}] differ in what they "
            f"hold at {nest.describe(path)}. Return the same nest, with the same kinds of leaf, "
            "for every sample, or give the loader a collate_fn." + remedy,
            self.indices[row],
        )


def _with_empty_boxes(
    target: dict[Any, Column], fullest: dict[Any, Column], like: Sample
) -> dict[Any, Column]:
    """Give no boxes and no fields to a dict that lacks their keys, as torchvision's COCO does."""
    empty: dict[Any, Column] = {}
    for key, column in fullest.items():
        if column.follows_boxes or (isinstance(column.leaf, Boxes) and not column.leaf._stack):
            empty[key] = stand_in = _Emptied(column.path, column.values)
            vars(stand_in).update(vars(column), like=like)
    if not empty or empty.keys() & target:
        return target
    # torchvision gives such an image its id even when that key was not asked for.
    return (
        empty if target.keys() - fullest.keys() == {"image_id"} == target.keys() else target | empty
    )


def pad_collate(fill: float | Sequence[float] = 0, multiple: int = 1) -> _PadCollate:
    """A `collate_fn` that pads to the batch's largest height and width, on the device.

    The loader then yields `(batch, sizes)`, where `sizes` is the (B, 2) int64 true height and
    width of each sample's first image. Padding goes below and to the right, up to a `multiple`
    of pixels, so boxes and points in pixels stay right. Images get `fill`, in the batch's own
    units; masks and depth maps get their own fill.
    """
    if not isinstance(multiple, int) or multiple < 1:
        raise ValueError(f"multiple must be a positive whole number, not {multiple!r}.")
    return _PadCollate(tuple(fill) if isinstance(fill, Sequence) else (fill,), multiple)


@dataclass(frozen=True)
class _PadCollate:
    fill: tuple[float, ...]
    multiple: int

    def __call__(self, samples: Sequence[Any]) -> tuple[Any, torch.Tensor]:
        sizes: dict[str, list[Any]] = {}
        batch = self._column(list(samples), sizes)
        if not sizes:
            raise ValueError("pad_collate found no image. Return gpuaug.Image from __getitem__.")
        true = torch.tensor(sizes.get("image") or next(iter(sizes.values())), device="cpu")
        setattr(true, ROLE, ("geometry",))  # No batch_transform may move the images after this.
        return batch, true

    def _column(self, values: list[Any], sizes: dict[str, list[Any]]) -> Any:
        first = values[0]
        kind, fill = getattr(first, KIND, (None, 0))
        if kind in ("image", "map", "masks"):
            sizes.setdefault(kind, [tuple(value.shape[-2:]) for value in values])
            return self._padded(values, kind, self.fill if kind == "image" else (fill,))
        if kind == "listed":
            return values
        if kind == "geometry":
            return Geometries.joined(values, self.multiple)
        found = nest.entries(first)
        if found is None:
            stacked = default_collate(values)
            return inherit(stacked, first) if kind else stacked
        keys = found[0]
        columns = [self._column([_entry(value, key) for value in values], sizes) for key in keys]
        return columns if type(first) is tuple else nest.rebuild(first, keys, columns)

    def _padded(self, values: list[torch.Tensor], kind: str, fill: tuple[float, ...]) -> Any:
        size = [
            -(-max(value.shape[axis] for value in values) // self.multiple) * self.multiple
            for axis in (-2, -1)
        ]
        first = values[0]
        if kind == "masks":
            padded: Any = [value.new_zeros((len(value), *size)) for value in values]
        else:
            channels = {value.shape[:-2] for value in values}
            if len(channels) > 1 or len(fill) not in (1, len(first)):
                raise ValueError(
                    f"pad_collate has {len(fill)} fill value(s) for images with the channels "
                    f"{sorted(map(list, channels))}. Give all images one mode, and one fill or "
                    "one for each channel."
                )
            padded = first.new_empty((len(values), *first.shape[:-2], *size))
            if first.ndim == 3 and first.stride(0) == 1 < len(first):
                padded = torch.empty_like(padded, memory_format=torch.channels_last)
            for channel, level in enumerate(fill):
                (padded[:, channel] if len(fill) > 1 else padded).fill_(level)
        for target, value in zip(padded, values, strict=True):
            target[..., : value.shape[-2], : value.shape[-1]] = value
        return list(map(inherit, padded, values)) if kind == "masks" else inherit(padded, first)


def _entry(node: Any, key: Any) -> Any:
    return getattr(node, key) if hasattr(type(node), "__dataclass_fields__") else node[key]
