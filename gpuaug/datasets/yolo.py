"""Objects in YOLO's text format, and the settings and folders that say where they lie."""

from __future__ import annotations

import os
import posixpath
import re
from array import array
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.datasets import pairing
from gpuaug.datasets.base import Options, class_name, class_numbers
from gpuaug.datasets.detection import MOST_CLASSES, DetectionDataset, Objects, starts_of
from gpuaug.datasets.findings import collecting, fault, naming, reading, report, shown
from gpuaug.datasets.lists.cells import unquoted
from gpuaug.datasets.packed import Paths
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.resolver import Match, Resolver, found
from gpuaug.datasets.reading.text import lines_in, lines_of, number, parse_yaml, whole_number
from gpuaug.storage import exists, read_bytes

NOT_LABELS = re.compile(rf"(?i)(?:^|/)(?:classes|readme[^/]*|{'|'.join(files.SPLITS)})\.txt$")
_FOR_POSES = "For poses, put kpt_shape, such as [17, 3], in the dataset's YAML file."
CONFIG_ENDINGS = (".yaml", ".yml", ".data")
_USUAL_CONFIGS = ("data.yaml", "dataset.yaml", "config.yaml", "data.yml", "dataset.yml")
_NAME_FILES = ("classes.txt", "labels/classes.txt", "obj.names", "classes.names")
_IMAGES = ("images", "Images", "IMAGES")
_NULLS = ("", "~", "null", "Null", "NULL", "None")
_PART = re.compile(rf"images|(?:obj_)?(?:{'|'.join(files.SPLITS)})(?:\d*|_data)", re.IGNORECASE)

Splits = dict[str, list[str]]
"""Each split's folders or lists of images."""


class Config(NamedTuple):
    root: str
    splits: Splits
    names: dict[int, str] | None
    has_keypoints: bool = False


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
    if places := _of_split(config.splits, split or "train"):
        return split or "train", places
    if split is None and len(config.splits) <= 1:
        whole = files.first_existing(config.root, _IMAGES) or config.root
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
    folder = files.first_existing(place, _IMAGES) or place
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
        parts = re.fullmatch("(?is)(.*)/images/(.*)", f"/{path}/")
        for name in ("labels", "Labels", "LABELS"):
            if parts and exists(folder := f"{parts[1]}/{name}/{parts[2]}"[1:-1]):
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


def find_config(path: str) -> Config:
    if files.has_extension(path, *CONFIG_ENDINGS):
        return _read_config(path)
    sources = [usual] if (usual := files.first_existing(path, _USUAL_CONFIGS)) else _yamls(path)
    if len(sources) > 1:
        raise fault(f"there are several YAML files, {shown(sources)}. Give the one to use.", path)
    if source := sources[0] if sources else files.first_existing(path, _darknet_files(path)):
        config = _read_config(source)
        return config._replace(splits=config.splits or _split_folders(path))
    above = _config_above(path)
    return Config(path, _split_folders(path), *(above[2:] if above else [_listed_names(path)]))


def _yamls(folder: str) -> list[str]:
    names = files.own_files(folder)
    return [f"{folder}/{name}" for name in names if files.has_extension(name, ".yaml", ".yml")]


def _darknet_files(folder: str) -> list[str]:
    """obj.data, or the one file of settings that goes by another name, beside a list of names."""
    names = files.own_files(folder)
    own = [name for name in names if name.endswith(".data")]
    return own if len(own) == 1 and any(n.endswith(".names") for n in names) else ["obj.data"]


def _config_above(path: str) -> Config | None:
    """One split's folder takes its class names and keypoints from the dataset that it is in."""
    above = [files.parent(path), files.parent(files.parent(path))]
    is_part = [_PART.fullmatch(posixpath.basename(folder)) for folder in (path, above[0])]
    for folder in above if any(is_part) else ():
        if source := files.first_existing(folder, _USUAL_CONFIGS):
            return _read_config(source)
    # Files of other names may be anything, and higher up they may be another dataset's.
    for folder in above if is_part[1] else above[:1] if is_part[0] else ():
        configs = {}
        for source in [*_yamls(folder), *filter(found, [f"{folder}/obj.data"])]:
            with collecting(), reading(source):
                if (config := _read_config(source)).names or config.has_keypoints:
                    configs[repr(config[2:])] = config
        if len(configs) == 1:
            return configs.popitem()[1]
        problem = "the YAML files here differ, so none is used. Give one of them, and split=."
        report("ambiguous", [folder] if configs else [], problem)
    return None


def _of_split(splits: Splits, split: str) -> list[str] | None:
    return next((splits[name] for name in files.split_names(split) if name in splits), None)


def _split_folders(root: str) -> Splits:
    forms = ["images/{}", "Images/{}", "{}/images", "{}"]
    # Beside an image of the same name, train.txt is its label file.
    if files.first_existing(root, _cased("train", "{}.txt")) and not Resolver(root).search("train"):
        forms.append("{}.txt")
    places = {
        split: files.first_existing(root, _cased(split, *forms, "obj_{}_data"))
        for split in (*files.SPLITS, "train2017", "val2017")
    }
    return {split.removesuffix("2017"): [place] for split, place in places.items() if place}


def _cased(split: str, *forms: str) -> list[str]:
    return [form.format(name) for form in forms for name in (split, split.capitalize())]


def _listed_names(root: str, source: str | None = None) -> dict[int, str] | None:
    source = source or files.first_existing(root, _NAME_FILES)
    if source is None:
        return None
    with naming(source):
        return dict(enumerate(filter(None, (class_name(text) for _, text in lines_of(source)))))


def _read_config(source: str) -> Config:
    folder, is_darknet = files.parent(source), files.has_extension(source, ".data")
    with naming(source):
        if is_darknet:
            pairs = (text.partition("=") for _, text in lines_of(source))
            document = {key.strip(): value.strip() for key, _, value in pairs}
        elif not isinstance(document := parse_yaml(read_bytes(source)), dict):
            raise BadSample("this holds no settings. Write train:, val: and names: in it.")
        settings = {key.lower(): value for key, value in document.items() if value not in _NULLS}
        bases = [files.join(folder, path) for path in _paths(settings, "path")] + [folder]
        splits = _splits(settings, bases)
        if not is_darknet:
            names = _names(settings) or _listed_names(folder)
            return Config(folder, splits, names, "kpt_shape" in settings)
    # Darknet's file is copied from project to project, and often names lists that were never made.
    splits = {split: places for split, places in splits.items() if all(map(found, places))}
    splits |= {
        k: places for k, places in _split_folders(folder).items() if not _of_split(splits, k)
    }
    listed = Resolver(folder).search("".join(_paths(settings, "names")), found)
    return Config(folder, splits, _listed_names(folder, listed.path if listed else None))


def _paths(settings: dict[str, Any], key: str) -> list[str]:
    value = settings.get(key, [])
    paths = value if isinstance(value, list) else [value]
    if not all(isinstance(path, str) for path in paths):
        raise BadSample(f"{key}: must be a path or a list of paths. Mend it.")
    return [files.as_name(path.strip().replace("\\", "/")) for path in paths]


def _splits(settings: dict[str, Any], bases: list[str]) -> Splits:
    """Where each split lies. A path that cannot be told is kept, for its split to report."""
    written = {split: paths for split in files.SPLITS if (paths := _paths(settings, split))}
    resolver = Resolver(*bases)
    matches = {
        path: match
        for paths in written.values()
        for path in paths
        if not ("://" in path and found(path)) and (match := resolver.search(path, found))
    }
    splits = {}
    for split, paths in written.items():
        unclear = [p for p in paths if p in matches and _meets(matches[p], *matches.values())]
        own = _of_split(_split_folders(bases[-1]), split) if unclear == paths else None
        splits[split] = own or [
            matches[p].path if p in matches and p not in unclear else files.join(bases[0], p)
            for p in paths
        ]
    return splits


def _meets(match: Match, *others: Match) -> bool:
    """Whether shortening has put it in, or around, a folder that was apart from it."""
    return bool(match.dropped) and any(
        other.dropped != match.dropped and (f"{a.path}/".startswith(f"{b.path}/"))
        for other in others
        for a, b in ((match, other), (other, match))
    )


def _names(settings: dict[str, Any]) -> dict[int, str] | None:
    listed = settings.get("names")
    count = whole_number(settings["nc"], "nc") if isinstance(settings.get("nc"), str) else None
    if listed is None:
        return None if count is None else {at: str(at) for at in range(min(count, 2**17))}
    listed = dict(enumerate(listed)) if isinstance(listed, list) else listed
    if not (isinstance(listed, dict) and all(isinstance(name, str) for name in listed.values())):
        raise BadSample("names: must be a list of names, or map each number to one. Mend it.")
    if count not in (None, len(listed)):
        raise BadSample(f"nc is {shown(count)}, but there are {len(listed)} names. Mend either.")
    return {whole_number(key, "a key of names"): class_name(name) for key, name in listed.items()}
