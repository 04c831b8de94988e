"""Puts rendered samples together as a batch with the samples' own nest."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from gpuaug._errors import SampleError
from gpuaug.samples import nest
from gpuaug.samples.annotations import Annotation, Boxes
from gpuaug.samples.jobs import Job
from gpuaug.samples.leaves import Image, Mask, Masks
from gpuaug.samples.marking import Marked, Slot
from gpuaug.samples.nest import Path
from gpuaug.samples.tags import KIND, LOOK, ROLE, kind_of, look_of, role_of


class _Rows(list[Any]):
    """A list that can carry `KIND`."""


def filled(sample: Marked) -> Any:
    """One sample with tensors for its leaves, as a user's `collate_fn` gets it."""
    return nest.replace(sample.nest, Slot, _slot_value)


def _slot_value(slot: Slot) -> Any:
    values = []
    for view, result in enumerate(slot.results):
        value = _pixels(result, slot) if isinstance(result, Job) else result
        value = _Rows(value) if isinstance(value, list) else value
        setattr(value, KIND, kind_of(slot))
        if slot.leaf is not None:
            # Rows of one rendered tensor share a look, so it is worked out once.
            owner = result.batch if isinstance(result, Job) else value
            look = getattr(owner, LOOK, None) or look_of(slot, slot, view)
            setattr(owner, LOOK, look)
            setattr(value, LOOK, look)
        values.append(value)
    return tuple(values) if slot.viewed else values[0]


def _pixels(job: Job, slot: Slot) -> torch.Tensor:
    squeeze = isinstance(slot.leaf, Mask) and not slot.leaf._channel_dim
    return job.batch[job.row, 0] if squeeze else job.batch[job.row]


def collate(
    samples: Sequence[Marked], indices: Sequence[Any], memory_format: torch.memory_format
) -> Any:
    """The default batch. `indices` name the samples in errors."""
    return _Collation(samples, indices, memory_format).column([s.nest for s in samples], ())


class _Collation:
    def __init__(
        self, samples: Sequence[Marked], indices: Sequence[Any], memory_format: torch.memory_format
    ) -> None:
        self.indices, self.memory_format = indices, memory_format
        paths = {slot.path for sample in samples for slot in sample.slots}
        self.ways_to_slots = {path[:depth] for path in paths for depth in range(len(path) + 1)}

    def column(self, values: Any, path: Path) -> Any:
        first = values[0]
        if isinstance(first, Slot):
            return self._slots(values, path)
        if path not in self.ways_to_slots:
            return self._plain(values, path)
        if Slot in (kinds := list(map(type, values))):
            raise self._unlike(kinds.index(Slot), path)
        if kinds.count(tuple) == len(values) and len(set(map(len, values))) == 1:
            numbered = enumerate(zip(*values, strict=True))
            return [self.column(column, (*path, position)) for position, column in numbered]
        if type(first) is dict:
            values = _with_empty_targets(values)
        parts = [nest.entries(value) for value in values]
        keys = parts[0][0] if parts[0] else ()
        rows = []
        for row, (value, part) in enumerate(zip(values, parts, strict=True)):
            if part is None or (part[0] != keys and set(part[0]) != set(keys)):
                odd = set(part[0]) ^ set(keys) if part else ()
                raise self._unlike(row, (*path, next(iter(odd))) if odd else path)
            rows.append(part[1] if part[0] == keys else [value[key] for key in keys])
        columns = [
            # torch leaves strings in a tuple within a sequence, and in a list elsewhere.
            self.column(column if isinstance(first, tuple | list) else list(column), (*path, key))
            for key, column in zip(keys, zip(*rows, strict=True), strict=True)
        ]
        # A plain tuple comes back as a list, as it does from torch.
        return columns if type(first) is tuple else nest.rebuild(values[0], keys, columns)

    def _plain(self, values: Any, path: Path) -> Any:
        first = values[0]
        if hasattr(type(first), "__dataclass_fields__"):
            self.ways_to_slots.add(path)
            return self.column(values, path)
        try:
            return default_collate(values)
        except (RuntimeError, TypeError) as error:
            raise SampleError(
                f"{nest.describe(path)} cannot be batched for the samples {list(self.indices)}: "
                f"{error}. If it has a row for each box, name it in Boxes(fields=...); otherwise "
                "give the loader a collate_fn.",
                self.indices[0],
            ) from error

    def _slots(self, slots: list[Slot], path: Path) -> Any:
        first = slots[0]
        kind, count = (
            Image if isinstance(first.leaf, Image) else type(first.leaf),
            len(first.results),
        )
        for row, slot in enumerate(slots):
            if (
                type(slot) is not Slot
                or not isinstance(slot.leaf, kind)
                or len(slot.results) != count
            ):
                raise self._unlike(row, path)
        views = [self._view(slots, view) for view in range(len(first.results))]
        if first.leaf is not None:
            role = role_of(slots)
            for view, column in enumerate(views):
                tensors = column if isinstance(column, list) else [column]
                setattr(tensors[0], LOOK, look_of(first, slots[-1], view))
                for tensor in tensors:
                    setattr(tensor, ROLE, role)
        return tuple(views) if first.viewed else views[0]

    def _view(self, slots: list[Slot], view: int) -> Any:
        results = [slot.results[view] for slot in slots]
        leaf = slots[0].leaf
        if isinstance(leaf, Masks):
            return [r.batch[r.row] if isinstance(r, Job) else r for r in results]
        if isinstance(leaf, Annotation) and leaf._stack:
            self._check_shapes([r.shape for r in results], slots, "Drop stack=True.")
            return torch.stack(results)
        if not isinstance(results[0], Job):
            # A field that came as an empty list has no type of its own.
            typed = None if leaf else next(filter(len, results), None)
            return results if typed is None else [r if len(r) else typed[:0] for r in results]
        batch = self._stacked(results, slots)
        return batch[:, 0] if isinstance(leaf, Mask) and not leaf._channel_dim else batch

    def _stacked(self, jobs: list[Job], slots: list[Slot]) -> torch.Tensor:
        batch = jobs[0].batch
        if len(batch) == len(jobs) and all(
            job.batch is batch and job.row == row for row, job in enumerate(jobs)
        ):
            return batch
        images = [job.batch[job.row] for job in jobs]
        self._check_shapes(
            [image.shape for image in images],
            slots,
            "Give all images one mode and end the transform with a fixed size, such as "
            "Resize((h, w)) or a crop, or pass collate_fn=gpuaug.pad_collate().",
        )
        return torch.stack(images).contiguous(memory_format=self.memory_format)

    def _check_shapes(self, shapes: list[torch.Size], slots: list[Slot], remedy: str) -> None:
        for row, shape in enumerate(shapes):
            if shape != shapes[0]:
                name, first_name = (getattr(slots[at].results[0], "name", None) for at in (row, 0))
                raise SampleError(
                    f"dataset[{self.indices[row]!r}] ({name or slots[row].leaf}) has shape "
                    f"{tuple(shape)}, but dataset[{self.indices[0]!r}] "
                    f"({first_name or slots[0].leaf}) in its batch has {tuple(shapes[0])}. "
                    + remedy,
                    self.indices[row],
                    name,
                )

    def _unlike(self, row: int, path: Path) -> SampleError:
        return SampleError(
            f"dataset[{self.indices[row]!r}] and dataset[{self.indices[0]!r}] differ in what they "
            f"hold at {nest.describe(path)}. Return the same nest, with the same kinds of leaf, "
            "for every sample, or give the loader a collate_fn.",
            self.indices[row],
        )


def _with_empty_targets(targets: Any) -> Any:
    """Give no boxes and no fields to the dicts that lack their keys, as torchvision's COCO does."""
    fullest = max(targets, key=lambda target: type(target) is dict and len(target))
    slots = [value for value in fullest.values() if isinstance(value, Slot)]
    boxes = [slot for slot in slots if isinstance(slot.leaf, Boxes) and not slot.leaf._stack]
    per_box = [*boxes, *(field for slot in boxes for _, field in slot.fields)]
    if not boxes or all(
        type(target) is not dict or len(target) == len(fullest) for target in targets
    ):
        return targets
    empty = {
        key: _emptied(slot) for key, slot in fullest.items() if any(slot is s for s in per_box)
    }

    def completed(target: Any) -> Any:
        if type(target) is not dict or empty.keys() & target:
            return target
        # torchvision gives such an image its id even when that key was not asked for.
        return (
            empty
            if target.keys() - fullest.keys() == {"image_id"} == target.keys()
            else target | empty
        )

    return list(map(completed, targets))


def _emptied(slot: Slot) -> Slot:
    empty = copy.copy(slot)
    empty.results = [(r.batch[r.row] if isinstance(r, Job) else r)[:0] for r in slot.results]
    return empty
