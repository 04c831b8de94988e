"""Objects in YOLO's text format."""

from __future__ import annotations

import os
import posixpath
import re
from array import array
from collections.abc import Container, Iterator, Sequence
from typing import Unpack

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.datasets import pairing
from gpuaug.datasets.base import Options, class_numbers
from gpuaug.datasets.detection import MOST_CLASSES, DetectionDataset, Objects, starts_of
from gpuaug.datasets.findings import fault, reading, report, shown
from gpuaug.datasets.lists.cells import unquoted
from gpuaug.datasets.packed import Paths
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.resolver import Resolver
from gpuaug.datasets.reading.text import lines_in, lines_of, number, whole_number
from gpuaug.datasets.yolo.config import Config, find_config, of_split
from gpuaug.storage import exists

NOT_LABELS = re.compile(rf"(?i)(?:^|/)(?:classes|readme[^/]*|{'|'.join(files.SPLITS)})\.txt$")
_FOR_POSES = "For poses, put kpt_shape, such as [17, 3], in the dataset's YAML file."


class Yolo(DetectionDataset):
    """A YOLO dataset's root, its YAML or .data file, or one split's images, as `(image, target)`.

    A target has "boxes" (xyxy pixels), "labels", "iscrowd" and "image_id". `split` is "train" by
    default, where there are splits. Labels are the files' class numbers, or count up from
    `first_label`. An image with no label file has no objects. Polygons and poses give their boxes.
    """

    def __init__(
        self,
        root: files.PathLike,
        split: str | None = None,
        *,
        classes: Sequence[str] | None = None,
        first_label: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        config = find_config(files.dataset_root(root))
        super().__init__(config.root, **options)
        self.images = Paths()
        self._sources: Paths = Paths()
        split, places = _places(config, split)
        for place in places:
            for image, label_file in _paired(place, config.root):
                self.images.append(image)
                self._sources.append(label_file)
        # The labels of a test split are often withheld.
        if not (any(self._sources) or (self.images and split.lower() in files.split_names("test"))):
            raise fault(
                f"found {len(self.images)} image(s), but no label file for any. Those of "
                "images/train/1.jpg belong in labels/train/1.txt, or beside it.",
                config.root,
            )
        names = config.names if classes is None else dict(enumerate(class_numbers(classes)))
        counts, ids, corners = _read(self._sources, names, config.has_keypoints)
        names = names or {label: str(label) for label in range(max(ids, default=0) + 1)}
        columns = {
            "labels": self._number_classes(names, ids, first_label),
            "iscrowd": np.zeros(len(ids), np.int64),
        }
        self._set_objects(Objects(starts_of(counts), corners, columns, relative=True))


def _places(config: Config, split: str | None) -> tuple[str, list[str]]:
    """The split's name, and the folders or lists of images that make it up."""
    if places := of_split(config.splits, split or "train"):
        return split or "train", places
    if split is None and len(config.splits) <= 1:
        whole = files.first_existing(config.root, ["images"]) or config.root
        name = posixpath.basename(config.root.removesuffix("/images"))
        return next(iter(config.splits.items()), (name, [whole]))
    forms = [f"images/{split}", f"{split}/images", f"{split}", f"{split}.txt"]
    if split and (place := files.first_existing(config.root, forms)):
        return split, [place]
    raise fault(
        f"there is no split {split or 'train'!r}, only {list(config.splits)}. Pass one as split=.",
        config.root,
    )


def _paired(place: str, root: str) -> Iterator[tuple[str, str]]:
    """Each image with its label file, or with "" if it has none."""
    if not exists(place):
        raise fault(
            "there is no such file or folder, nor one in the dataset that can only mean it. Mend "
            "the split's path in the YAML file.",
            place,
        )
    is_list = files.has_extension(place, ".txt")
    for folder, images in (_listed(place, root) if is_list else _found(place)).items():
        label_folder = _label_folder(folder)
        texts = [
            name for name in files.visible_files(label_folder) if files.has_extension(name, ".txt")
        ]
        partners, lone = pairing.pair(dict.fromkeys(images), texts, pairing.SAME_NAME, folder)
        lone = [f"{label_folder}/{name}" for name in lone if not NOT_LABELS.search(name)]
        report(
            "unpaired", [] if is_list else lone, "this label file has no image, so it is left out."
        )
        for image in images:
            yield (
                f"{folder}/{image}",
                f"{label_folder}/{partners[image]}" if image in partners else "",
            )


def _found(place: str) -> dict[str, list[str]]:
    folder = files.first_existing(place, ["images"]) or place
    return {folder: list(files.image_files(folder))}


def _listed(source: str, root: str) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    resolver = Resolver(files.parent(source), root, files.parent(root), ".", copies=True)
    with reading(source):
        for line, text in lines_of(source):
            if (written := unquoted(text.strip().strip(",;"))) and not written.startswith("#"):
                folder, name = posixpath.split(resolver.resolve(written))
                if not files.is_image_name(name):
                    raise BadSample(f"line {line}: {shown(text)} names no image. Mend the line.")
                folders.setdefault(folder, []).append(name)
    return folders


def _label_folder(images: str) -> str:
    # A relative path may start inside images/.
    for path in (images, os.path.abspath(images)) if os.path.isdir(images) else (images,):
        before, found, after = f"/{path}/".rpartition("/images/")
        if found and exists(folder := f"{before}/labels/{after}"[1:-1]):
            return folder
    return files.first_existing(images, ["labels"]) or images


def _read(
    label_files: Sequence[str], names: Container[int] | None, has_keypoints: bool
) -> tuple[array[int], array[int], np.ndarray]:
    counts, ids, corners = array("q"), array("q"), array("d")
    contents = files.read_ahead(Paths(filter(None, label_files)))
    outlines: dict[bool, str] = {}
    for source in label_files:
        rows = []
        if source:
            with reading(source):
                rows = parse_labels(next(contents).result(), names, has_keypoints)
        counts.append(len(rows))
        for label, box, values in rows:
            ids.append(label)
            corners.extend(box)
            if len(values) > 5:
                outlines.setdefault(_may_be_pose(values), source)
    if list(outlines) == [True]:
        problem = f"the rows are read as polygons, but all look like poses. {_FOR_POSES}"
        report("ambiguous", [outlines[True]], problem)
    return counts, ids, np.array(corners).reshape(-1, 4)


def parse_labels(
    data: bytes, names: Container[int] | None, has_keypoints: bool
) -> list[tuple[int, list[float], list[float]]]:
    """Each object's class, its xyxy box in fractions of the image, and the values that gave it."""
    rows: list[tuple[int, list[float], list[float]]] = []
    for line, text in lines_in(data):
        words = _words(text.partition("#")[0])
        if not words or (not rows and _is_title(text)):
            continue
        try:
            label = whole_number(words[0], "the class")
            if label not in (names or range(MOST_CLASSES)):
                raise BadSample(f"the class {label} has no name. Mend it, or add it to the names.")
            values = [number(word, "a coordinate") for word in words[1:]]
            values = values[:4] if has_keypoints else values
            rows.append((label, _corners(values), values))
        except BadSample as error:
            raise BadSample(f"line {line}: {error.problem}") from None
    return rows


def _may_be_pose(values: list[float]) -> bool:
    """Whether a box is followed by points that each end in a visibility."""
    return len(values) > 4 and len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}


def _is_title(text: str) -> bool:
    """Whether a line is a header, such as "class x y w h", with no coordinate in it."""
    return not re.search(r"(?<![A-Za-z_])\d", text)


def _words(text: str) -> list[str]:
    words = text.replace(";", " ").replace('"', " ").split()
    # Where spaces part the values, a comma inside one is a decimal comma.
    if len(words) < 5 or words[0].endswith(",") or "," in words:
        return " ".join(words).replace(",", " ").split()
    return words


def _corners(values: list[float]) -> list[float]:
    if len(values) in (4, 5):  # A detector's output ends with its confidence.
        x, y, width, height = values = values[:4]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        raise BadSample(
            f"there are {len(values)} value(s) after the class, but a box has 4 and a polygon has "
            f"pairs. Mend the line. {_FOR_POSES}"
        )
    if max(map(abs, values)) > 1.5:
        if _may_be_pose(values) and max(map(abs, values)) == 2:
            raise BadSample(f"this is a pose, whose points have a visibility. {_FOR_POSES}")
        raise BadSample(
            f"{shown(values)} is far outside 0 to 1. Divide x by the image's width and y by its "
            "height."
        )
    return corners
