"""Sorts the entries of a finished batch, and pastes and joins those of several samples."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuaug._errors import warn_once
from gpuaug.samples import nest
from gpuaug.samples.nest import Path
from gpuaug.samples.tags import LOOK, ROLE, SHARES, inherit

LabelsGetter = Callable[[Any], Any] | str | None

CARRIED = "Targets are carried only from the loader's default collation, without stack=True."
_NO_TARGET = re.compile(r"(^|_)(ids?|idx|index|indices|size)$", re.IGNORECASE)
_OF_THE_IMAGE = re.compile(r"^((image|img)_)?(id|idx|index)$|size|shape", re.IGNORECASE)


def with_entries(node: Any, changed: Mapping[Path, Any], path: Path = ()) -> Any:
    """`node` with the values in `changed` at their paths."""
    if path in changed:
        return changed[path]
    found = nest.entries(node)
    if found is None or not any(other[: len(path)] == path for other in changed):
        return node
    keys, values = found
    parts = [with_entries(v, changed, (*path, k)) for k, v in zip(keys, values, strict=True)]
    return nest.rebuild(node, keys, parts)


def describe(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def note_of(value: Any, tag: str) -> tuple[Any, ...]:
    """What the loader noted of a tensor, or of a list's first."""
    return getattr(value[0] if isinstance(value, list) and value else value, tag, ())


def is_tv_tensor(value: Any, kind: str = "TVTensor") -> bool:
    tv = sys.modules.get("torchvision.tv_tensors")
    return tv is not None and isinstance(value, getattr(tv, kind))


def role_of(value: Any) -> tuple[Any, ...]:
    """("",) if nothing tells."""
    is_list = isinstance(value, list) and len(value) > 0
    if is_tv_tensor(value[0] if is_list else value, "Mask"):
        return ("map",)
    role = note_of(value, ROLE) or ("",)
    # Images and maps are never batched as lists, so this list is part of the nest.
    return ("",) if is_list and role[0] in ("image", "map", "stacked") else role


def _is_listed(node: Any) -> bool:
    return isinstance(node, list) and role_of(node)[0] != ""


class Parts:
    """The tensors of a batch, each under its path. `owner` names the transform in errors."""

    def __init__(self, batch: Any, labels_getter: LabelsGetter, owner: str) -> None:
        self.batch, self.owner = batch, owner
        ends = list(nest.ends(batch, stop=_is_listed))
        self.geometries = [path for path, value in ends if role_of(value)[0] == "geometry"]
        self.rest: dict[Path, Any] = {p: v for p, v in ends if isinstance(v, torch.Tensor | list)}
        self.boxes = {
            path: self._take_fields(path, *role[3:5])
            for path, column in list(self.rest.items())
            if (role := role_of(column))[0] == "boxes"
        }
        self.points, self.masks = self._take("points"), self._take("masks")
        self._take("boxes")
        self.images, self.maps = self._take_dense()
        self.first_images = next(iter(self.images.values()))
        self.count, _, *self.size = self.first_images.shape
        self.labels = self._take_labels(labels_getter)

    def __getitem__(self, path: Path) -> Any:
        entry = self.batch
        for key in path:
            keys, values = nest.entries(entry) or ((), ())
            entry = values[keys.index(key)]
        return entry

    @property
    def objects(self) -> list[Path]:
        """Boxes and their fields, instance masks and points: the entries that are lists."""
        fields = [path for own in self.boxes.values() for path in own.values()]
        return list(dict.fromkeys([*self.boxes, *fields, *self.masks, *self.points]))

    def geometry(self, path: Path) -> Any:
        """Equal for the entries of one group and view."""
        return (note_of(self[path], LOOK) or note_of(self.first_images, LOOK) or (0, 0))[1]

    def _take(self, role: str) -> dict[Path, Any]:
        paths = [path for path, value in self.rest.items() if role_of(value)[0] == role]
        return {path: self.rest.pop(path) for path in paths}

    def _take_fields(self, path: Path, keys: tuple[Any, ...], viewed: bool) -> dict[Any, Path]:
        above, view = (path[:-2], path[-1:]) if viewed else (path[:-1], ())
        parent = self[above]
        siblings = (nest.entries(parent) or ((), ()))[0]
        positions = [nest.position_of(key, parent, siblings) for key in keys]
        if None in positions:
            raise ValueError(
                f"{self.owner} got {describe(path)} without its fields {list(keys)}. Give it the "
                "boxes together with the entries that have a row for each."
            )
        fields = [(*above, siblings[at], *view) for at in positions if at is not None]
        for other, value in list(self.rest.items()):
            if not _is_listed(value) and any(other[: len(field)] == field for field in fields):
                del self.rest[other]
        return dict(zip(keys, fields, strict=True))

    def _take_dense(self) -> tuple[dict[Path, torch.Tensor], dict[Path, torch.Tensor]]:
        """Images, and masks or depth maps. Where the loader noted nothing, shapes tell."""
        images, maps = self._take("image"), self._take("map")
        for path, value in list(self.rest.items()):
            first = next(iter(images.values()), None)
            if first is None and value.ndim == 4:
                images[path] = self.rest.pop(path)
            elif first is not None and value.ndim > 2 and value.shape[-2:] == first.shape[2:]:
                alike = (value.shape, value.dtype) == (first.shape, first.dtype)
                if len(value) == len(first) and not self._in_list(path):
                    (images if alike and first.shape[1] == 3 else maps)[path] = self.rest.pop(path)
        if not images or any(image.ndim != 4 for image in images.values()):
            raise ValueError(
                f"{self.owner} needs a batch that holds (B, C, H, W) images. Pass it as the "
                "loader's batch_transform=, with no collate_fn that leaves images in a list."
            )
        return images, maps

    def _in_list(self, path: Path) -> bool:
        """Whether this may be one sample's instance masks, which can look like a batch of maps."""
        return len(path) > 1 and isinstance(path[-2 if isinstance(path[-1], str) else -1], int)

    def _take_labels(self, getter: LabelsGetter) -> dict[Path, torch.Tensor]:
        # Beside objects, labels may be theirs rather than the image's, so none are guessed.
        if getter is None or (not callable(getter) and (self.boxes or self.masks)):
            return {}
        found = getter(self.batch) if callable(getter) else _usual_labels(self.batch)
        wanted = found if callable(getter) and isinstance(found, tuple | list) else [found]
        paths = [
            path
            for path, value in self.rest.items()
            if any(value is labels for labels in wanted)
            and not role_of(value)[0]
            and value.ndim in (1, 2)
        ]
        if callable(getter) and len(paths) < len(wanted):
            raise ValueError(
                f"{self.owner}'s labels_getter must return a (B,) or (B, num_classes) tensor that "
                "is itself an entry of the batch, or a tuple of them."
            )
        return {path: self.rest.pop(path) for path in paths}

    def left_behind(self, boxes: Path) -> str:
        """What to say of siblings that have a row for each box, but are no fields, if any."""
        keys = [k for k in note_of(self[boxes], ROLE)[6] if not _OF_THE_IMAGE.search(str(k))]
        problem = (
            f"{self.owner} changes the rows of {describe(boxes)}, but not of its sibling(s) "
            f"{keys}, which also have one for each box. Name all that belong to the boxes in "
            "Boxes(fields=(...)), or pass fields=() if none does."
        )
        return problem if keys else ""

    def refuse_rest(self, labels_were_guessed: bool) -> None:
        """Raise if an entry that is left may be a target. Numbers beside labels are ids."""
        for path in self.geometries:
            raise self.refusal(path, "records each sample's geometry")
        strangers = " ".join(filter(None, map(self.left_behind, self.boxes)))
        for path, value in self.rest.items():
            if note_of(value, LOOK):
                raise self.refusal(path, "may be a target that it cannot mix", CARRIED + " ")
            if path and _NO_TARGET.search(str(path[-1])):
                continue
            if value.ndim > 1 or role_of(value)[0]:
                remedy = "If it has a row for each box, name it in Boxes(fields=...). "
                raise self.refusal(
                    path, "may be a target that it cannot mix", remedy if self.boxes else ""
                )
            if labels_were_guessed and not self.labels:
                unsure = (
                    f"{self.owner} cannot tell whether {describe(path)} holds labels. If so, pass "
                    f"labels_getter=lambda batch: {describe(path)}. If not, labels_getter=None."
                )
                raise ValueError(strangers or unsure)
        if strangers:  # Strings and ids pass, since their count may match by chance.
            warn_once(strangers)

    def refusal(self, path: Path, problem: str, remedy: str = "") -> ValueError:
        return ValueError(
            f"{self.owner} would leave {describe(path)} stale: it {problem}. {remedy}If it needs "
            f"no mixing, call {self.owner} on the other entries from a function of your own."
        )


def _usual_labels(batch: Any) -> Any:
    """torchvision's rule: the second entry, or the one under a key with "label" in it."""
    if isinstance(batch, tuple | list) and len(batch) > 1:
        batch = batch[1]
    if isinstance(batch, torch.Tensor):
        return batch
    named = {str(key).lower(): v for key, v in zip(*nest.entries(batch) or ((), ()), strict=True)}
    return named.get("labels", next((v for key, v in named.items() if "label" in key), None))


class Tiles(NamedTuple):
    """Windows of `sizes`, at `starts` in the samples `sources`, to show at `corners` of `targets`.

    Each field has a row for each tile. Places are (top, left).
    """

    targets: np.ndarray
    sources: np.ndarray
    starts: np.ndarray
    corners: np.ndarray
    sizes: np.ndarray


def pasted(
    parts: Parts, tiles: Tiles, pictures: Callable[[Path], list[torch.Tensor]] | None = None
) -> dict[Path, Any]:
    """Copies of the images and maps with the tiles over them, or with a picture for each."""
    changed, rows = {}, list(zip(*(field.tolist() for field in tiles), strict=True))
    for path, planes in (parts.images | parts.maps).items():
        changed[path] = result = planes.clone()
        given, sources, targets = pictures and pictures(path), planes.unbind(), result.unbind()
        for at, (target, source, start, corner, size) in enumerate(rows):
            window = _window(targets[target], corner, size)
            window.copy_(
                given[at].view_as(window) if given else _window(sources[source], start, size)
            )
    return changed


def _window(planes: torch.Tensor, at: Sequence[int], size: Sequence[int]) -> torch.Tensor:
    return planes.narrow(-2, at[0], size[0]).narrow(-1, at[1], size[1])


def joined(pieces: Sequence[Any], like: list[Any], members: Sequence[Sequence[int]]) -> list[Any]:
    """A list in place of the entry `like`: for each sample, its `members` of `pieces`, joined."""
    results = []
    for own, old in zip(members, like, strict=True):
        # A sample with no boxes cannot show the type or shape of its fields.
        filled = [pieces[at] for at in own if len(pieces[at])] or [pieces[own[0]]]
        if not isinstance(old, torch.Tensor):
            results.append([row for piece in filled for row in piece])
            continue
        results.append(inherit(torch.cat(filled) if filled[1:] else filled[0][:], old))
        if shares := [share for piece in filled for share in getattr(piece, SHARES, ())]:
            setattr(results[-1], SHARES, shares)
    return results
