"""Objects, masks and keypoints in COCO's JSON format."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.datasets.coco.annotations import CocoFile
from gpuaug.datasets.coco.masks import drawn_masks
from gpuaug.datasets.detection import DetectionDataset, DetectionOptions, Objects, starts_of
from gpuaug.datasets.findings import fault, naming, report, shown
from gpuaug.datasets.packed import Numbers, Packed, Paths, Texts
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.resolver import Resolver
from gpuaug.samples.annotations import Keypoints
from gpuaug.storage import name_of
from gpuaug.storage.sources.reading import is_archive

_POINT_BYTES = 12
_LEFT = re.compile(r"left|(?<![a-z])l(?![a-z])")
_RIGHT = {"left": "right", "l": "r"}
_UNTOLD = re.compile(r"left|right|^[\W\d_]*$", re.IGNORECASE)


class Coco(DetectionDataset):
    """A folder of images and a COCO file, or one root that holds both, as `(image, target)`.

    A target has "boxes" (xyxy pixels), "labels", "area", "iscrowd" and "image_id". It also has
    "masks" and "keypoints" if the file does, unless they are turned off. Labels are the file's
    category ids, or count up from `first_label`. With `check_size`, an image whose size is not
    the one that the file states is an error. `flip_pairs` default to the left and right points.
    `ids` holds each image's id as the file writes it.
    """

    def __init__(
        self,
        images: files.PathLike,
        annotations: files.PathLike | None = None,
        *,
        split: str | None = None,
        masks: bool | None = None,
        keypoints: bool | None = None,
        flip_pairs: Sequence[tuple[int, int]] | None = None,
        first_label: int | None = None,
        check_size: bool = True,
        **options: Unpack[DetectionOptions],
    ) -> None:
        root, source = _arguments(images, annotations, split)
        super().__init__(root, **options)
        self._check_size = check_size
        with naming(source):
            parsed = CocoFile(source, with_masks=masks is not False)
            resolver = Resolver(*_image_folders(root, source), copies=True)
            self.images = Paths(map(resolver.resolve, parsed.file_names))
            self._rows = parsed.rows[self._set_objects(self._objects_of(parsed, first_label))]
            self._shapes = parsed.shapes if _has_masks(parsed, masks, source) else None
            self._point_count = _point_count(parsed, keypoints)
            self._points = parsed.points if self._point_count else None
        self.root, self.ids = resolver.root, parsed.ids
        self._batched_ids = _packed_ids(list(parsed.image_numbers))
        self._sources = [source] * len(self.images)
        if flip_pairs is None and self._point_count > 1:
            flip_pairs = _flip_pairs(parsed.point_names, source)
        self.flip_pairs = [] if flip_pairs is None else list(flip_pairs)

    def _objects_of(self, parsed: CocoFile, first_label: int | None) -> Objects:
        rows = parsed.rows
        categories = np.asarray(parsed.categories)[rows]
        columns = {
            "labels": self._number_classes(parsed.names, categories, first_label),
            "area": np.asarray(parsed.areas)[rows],
            "iscrowd": np.asarray(parsed.crowds)[rows].astype(np.int64),
        }
        corners = np.asarray(parsed.boxes).reshape(-1, 4)[rows]
        return Objects(starts_of(parsed.counts), corners, columns, parsed.sizes)

    def _image_id(self, index: int) -> Any:
        return self._batched_ids[index]

    def _leaves(self, index: int, rows: slice) -> dict[str, Any]:
        leaves: dict[str, Any] = {}
        in_file = self._rows[rows].tolist()
        if self._shapes is not None:
            size = self._objects.size(index)
            assert size is not None
            name = f"the masks of {name_of(self.images[index])}"
            leaves["masks"] = drawn_masks([self._shapes[row] for row in in_file], size, name)
        if self._points is not None:
            length = self._point_count * _POINT_BYTES
            data = b"".join(self._points[row].ljust(length, b"\0") for row in in_file)
            points = np.frombuffer(data, np.float32).reshape(-1, self._point_count, 3)
            leaves["keypoints"] = Keypoints(points, flip_pairs=self.flip_pairs)
        return leaves


def _arguments(
    images: files.PathLike, annotations: files.PathLike | None, split: str | None
) -> tuple[str, str]:
    """The folder in which to look for images, and the annotation file."""
    root = files.dataset_root(images)
    if annotations is None and files.has_extension(root, ".json"):
        return files.parent(root), root
    if annotations is None:
        return root, _choose(annotation_files(root), split, root)
    source = files.as_name(annotations)
    if files.has_extension(root, ".json"):
        root, source = source, root
    if is_archive(source) or "." not in posixpath.basename(source):
        return root, _choose(annotation_files(source), split or posixpath.basename(root), source)
    return root, source


def annotation_files(root: str) -> list[str]:
    """The files of objects below `root`: those of instances, where COCO's names are used."""
    folder = files.first_existing(root, ["annotations"]) or root
    names = [name for name in files.visible_files(folder) if files.has_extension(name, ".json")]
    instances = [name for name in names if posixpath.basename(name).startswith("instances")]
    return [f"{folder}/{name}" for name in instances or names]


def _choose(sources: list[str], split: str | None, root: str) -> str:
    if len(sources) == 1 and split in (None, "images", posixpath.basename(root)):
        return sources[0]
    names = "|".join(map(re.escape, files.split_names(files.without_extension(split or "train"))))
    # "train" is in train2017, but "batch_2" is not in batch_20.
    pattern = re.compile(rf"(?<![a-z])(?:{names})(?![a-z]|(?<=\d)\d)", re.IGNORECASE)
    matches = [source for source in sources if pattern.search(source[len(root) :])]
    if len(matches) != 1:
        found = [source[len(root) + 1 :] for source in sources[:6]]
        raise fault(
            f"cannot choose the annotation file for {split or 'train'!r} among {shown(found)}. "
            "Name it, as in Coco(images, annotations), or pass split=.",
            root,
        )
    return matches[0]


def _image_folders(root: str, source: str) -> list[str]:
    """Where the images may lie, when `root` is not their own folder."""
    words = files.without_extension(posixpath.basename(source)).split("_")
    subsets = ["_".join(words[at:]) for at in range(len(words))][1:] or words
    beside = files.parent(source)
    tops = [root, files.parent(root)] if root == beside else [root]
    named = [
        f"{at}{case(s)}" for s in subsets for case in (str, str.lower) for at in ("", "images/")
    ]
    inner = [".", *named, "images", "data", f"{words[-1]}.zip/{words[-1]}"]
    folders = [files.join(top, name) for top in tops for name in inner]
    return [*folders, beside, f"{beside}/images"] if beside.startswith(f"{root}/") else folders


def _has_masks(parsed: CocoFile, wanted: bool | None, source: str) -> bool:
    is_present = parsed.shapes.lengths()[parsed.rows] > 0
    if wanted is False or (wanted is None and not is_present.any()):
        return False
    if len(is_present) and not is_present.any():
        raise BadSample("no annotation has a segmentation. Drop masks=True.")
    if not parsed.sizes.all():
        raise BadSample(
            f"images[{parsed.sizes.all(1).argmin()}] has no height and width, which its masks "
            "need. Add them, or pass masks=False."
        )
    if wanted is None and not is_present.all():
        problem = (
            f"{(~is_present).sum():,} of {len(is_present):,} objects have no segmentation, so "
            "their masks are empty. Pass masks=True to accept that, or masks=False for boxes only."
        )
        report("annotation", [source], problem)
    return True


def _point_count(parsed: CocoFile, wanted: bool | None) -> int:
    """How many keypoints each object has, or 0 if targets are to have none."""
    lengths = set(np.unique(parsed.points.lengths()[parsed.rows]).tolist()) - {0}
    if wanted and not lengths:
        raise BadSample("no annotation has keypoints. Give a file such as person_keypoints_*.json.")
    if wanted is False or not lengths:
        return 0
    if len(lengths) > 1 or max(lengths) % _POINT_BYTES:
        raise BadSample(
            f"keypoints hold {sorted(length // 4 for length in lengths)} values, but must hold x, "
            "y and visibility for the same points everywhere. Mend them, or pass keypoints=False."
        )
    return max(lengths) // _POINT_BYTES


def _flip_pairs(skeletons: list[list[str]], source: str) -> list[tuple[int, int]]:
    pairings = {tuple(_mirrored([name.lower() for name in names])) for names in skeletons}
    if len(pairings) > 1:
        problem = "the categories differ in their left and right points. Pass flip_pairs=."
        raise fault(problem, source)
    pairs, names = (list(pairings.pop()), skeletons[0]) if skeletons else ([], [])
    paired = {slot for pair in pairs for slot in pair}
    unpaired = [name for slot, name in enumerate(names) if slot not in paired]
    if not pairs or any(map(_UNTOLD.search, unpaired)):
        problem = (
            f"the names {shown(unpaired)} do not tell which keypoints are left and right, so they "
            "keep their slots in a mirror image. Pass flip_pairs=[(0, 1), ...], or [] for none."
        )
        report("ambiguous", [source], problem)
    return pairs


def _mirrored(names: list[str]) -> Iterator[tuple[int, int]]:
    """Points whose names differ only in left and right, or in l and r."""
    free = {name: slot for slot, name in enumerate(names)}
    for slot, name in enumerate(names):
        sides = re.finditer("left|l", name)
        forms = [name[: s.start()] + _RIGHT[s[0]] + name[s.end() :] for s in sides]
        # A name may have two sides, as left_eye_left_corner has.
        both = _LEFT.sub(lambda side: _RIGHT[side[0]], name)
        other = next((form for form in (both, *forms) if form != name and form in free), None)
        if name in free and other:
            del free[name]
            yield slot, free.pop(other)


def _packed_ids(ids: list[Any]) -> Packed:
    if all(type(key) is int and abs(key) < 2**63 for key in ids):
        return Numbers(ids)
    return Texts(map(str, ids))
