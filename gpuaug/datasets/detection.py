"""What the detection datasets share: one table of objects, and one form of target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch

from gpuaug._errors import BadSample
from gpuaug.datasets.base import FileDataset, Options
from gpuaug.datasets.findings import report
from gpuaug.plan.geometry import Size
from gpuaug.samples.annotations import Boxes
from gpuaug.storage import name_of

BACKGROUND = "__background__"
MOST_CLASSES = 2**20
_UNUSED = "N/A"


class Objects(NamedTuple):
    """Every object of a dataset. Those of image i are the rows from `starts[i]` to the next."""

    starts: np.ndarray
    corners: np.ndarray
    """(N, 4) xyxy, in pixels or, if `relative`, in fractions of the image."""
    columns: dict[str, np.ndarray]
    """The other entries of a target that have a row for each box."""
    sizes: np.ndarray | None = None
    """The (height, width) that the annotations state for each image, or zeros."""
    relative: bool = False

    def rows(self, index: int) -> slice:
        return slice(self.starts.item(index), self.starts.item(index + 1))

    def owners(self, chosen: np.ndarray) -> np.ndarray:
        """The images that hold any of the `chosen` objects."""
        return np.unique(np.searchsorted(self.starts, np.flatnonzero(chosen), "right") - 1)

    def size(self, index: int) -> Size | None:
        height, width = (0, 0) if self.sizes is None else self.sizes[index].tolist()
        return (height, width) if height and width else None


def starts_of(counts: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


class DetectionOptions(Options, total=False):
    """With that of `gpuaug.Boxes`."""

    min_visibility: float


class DetectionDataset(FileDataset):
    """Samples are `(image, target)`, with torchvision's keys and xyxy boxes in pixels."""

    _objects: Objects
    _sources: Sequence[str]
    """The annotation file of each image."""
    _check_size = True
    _format = "xyxy"

    def __init__(self, root: str, min_visibility: float = 0.0, **options: Unpack[Options]) -> None:
        super().__init__(root, **options)
        self._min_visibility = Boxes([], min_visibility=min_visibility)._min_visibility

    def _set_objects(self, objects: Objects) -> np.ndarray:
        """Keep all but the boxes with no area, which detectors refuse, and say which are kept."""
        extents = objects.corners[:, 2:] - objects.corners[:, :2]
        keep = extents.min(axis=1, initial=1) != 0
        images = [self.images[index] for index in objects.owners(~keep)]
        report("box", images, "a box of this image has no area, so it is left out.")
        if len(keep) and not objects.relative and objects.corners.max() < 1.5 and extents.min() < 1:
            problem = "the boxes look like fractions of their images, but are read as pixels."
            report("box", [self.root], f"{problem} Multiply x by the width and y by the height.")
        self._objects = objects._replace(
            starts=starts_of(keep)[objects.starts],
            corners=objects.corners[keep],
            columns={key: column[keep] for key, column in objects.columns.items()},
        )
        return keep

    def _image_id(self, index: int) -> Any:
        return index

    def _coordinates(self, rows: slice) -> np.ndarray:
        """The boxes, in `_format`."""
        return self._objects.corners[rows]

    def _leaves(self, index: int, rows: slice) -> dict[str, Any]:
        """Further entries with a row for each box."""
        return {}

    def _sample(self, index: int) -> tuple[Any, Any]:
        objects, path = self._objects, self.images[index]
        rows = objects.rows(index)
        fields = {
            key: torch.from_numpy(column[rows].copy()) for key, column in objects.columns.items()
        }
        try:
            fields |= self._leaves(index, rows)
            boxes = Boxes(
                self._coordinates(rows),
                format=self._format,
                relative=objects.relative,
                fields=tuple(fields),
                min_visibility=self._min_visibility,
            )
        except BadSample as error:
            problem = error.problem.partition(". Check Boxes")[0].removesuffix(".")
            source = name_of(self._sources[index])
            raise BadSample(f"in {source}, {problem}. Mend that entry.", name_of(path)) from None
        # They insist on the stated size, and are batched in pixels even if they are relative.
        boxes._canvas, boxes._relative = objects.size(index) if self._check_size else None, False
        return self._image(path), {"boxes": boxes, **fields, "image_id": self._image_id(index)}

    def _number_classes(
        self, names: Mapping[int, str], ids: Sequence[int] | np.ndarray, first_label: int | None
    ) -> np.ndarray:
        """Set `classes` from the names of the file's ids, and return the labels for `ids`."""
        if first_label not in (None, 0, 1):
            raise ValueError(f"first_label must be 0, 1 or None, not {first_label!r}.")
        known, labels = sorted(names), np.array(ids, np.int64)
        if first_label is not None:
            labels = np.searchsorted(known, labels) + int(first_label)
            names = {label: names[old] for label, old in enumerate(known, first_label)}
        if (highest := max(names, default=0)) > MOST_CLASSES:
            raise BadSample(f"class ids reach {highest:,}. Pass first_label=1 to renumber them.")
        self._name_classes(
            names.get(label, _UNUSED if label else BACKGROUND) for label in range(highest + 1)
        )
        if _UNUSED not in names.values():
            self.class_to_idx.pop(_UNUSED, None)
        return labels
