"""The settings and folders that say where a YOLO dataset's splits lie, and what is in them."""

from __future__ import annotations

import posixpath
import re
from typing import Any, NamedTuple

from gpuaug._errors import BadSample
from gpuaug.datasets.base import class_name
from gpuaug.datasets.findings import collecting, fault, naming, reading, report, shown
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.resolver import Match, Resolver, found
from gpuaug.datasets.reading.text import lines_of, parse_yaml, whole_number
from gpuaug.storage import read_bytes

CONFIG_ENDINGS = (".yaml", ".yml", ".data")
_USUAL_CONFIGS = ("data.yaml", "dataset.yaml", "config.yaml", "data.yml", "dataset.yml")
_NAME_FILES = ("classes.txt", "labels/classes.txt", "obj.names", "classes.names")
_NULLS = ("", "~", "null", "Null", "NULL", "None")
_PART = re.compile(rf"images|(?:obj_)?(?:{'|'.join(files.SPLITS)})(?:\d*|_data)", re.IGNORECASE)

Splits = dict[str, list[str]]
"""Each split's folders or lists of images."""


class Config(NamedTuple):
    root: str
    splits: Splits
    names: dict[int, str] | None
    pose: dict[str, Any] | None = None
    """kpt_shape and any flip_idx, as written."""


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
                if (config := _read_config(source)).names or config.pose:
                    configs[repr(config[2:])] = config
        if len(configs) == 1:
            return configs.popitem()[1]
        problem = "the YAML files here differ, so none is used. Give one of them, and split=."
        report("ambiguous", [folder] if configs else [], problem)
    return None


def of_split(splits: Splits, split: str) -> list[str] | None:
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
            pose = {key: settings.get(key) for key in ("kpt_shape", "flip_idx")}
            return Config(folder, splits, names, pose if "kpt_shape" in settings else None)
    # Darknet's file is copied from project to project, and often names lists that were never made.
    splits = {split: places for split, places in splits.items() if all(map(found, places))}
    splits |= {k: places for k, places in _split_folders(folder).items() if not of_split(splits, k)}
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
        own = of_split(_split_folders(bases[-1]), split) if unclear == paths else None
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


def point_shape(pose: dict[str, Any]) -> tuple[int, int]:
    """How many keypoints an object has, and how many values a point."""
    shape = _numbers(pose, "kpt_shape")
    if len(shape) != 2 or not 0 < shape[0] < 2**16 or shape[1] not in (2, 3):
        raise BadSample(
            f"kpt_shape is {shown(shape)}, but must be [points, 2 or 3]. Mend the YAML file."
        )
    return shape[0], shape[1]


def mirrored_points(pose: dict[str, Any], root: str) -> list[tuple[int, int]]:
    """The slots that swap in a mirror image."""
    slots = list(range(point_shape(pose)[0]))
    if pose["flip_idx"] is None:
        problem = (
            "the YAML file has no flip_idx, so keypoints keep their slots in a mirror image. Add "
            "it, or pass flip_pairs=[(0, 1), ...], or [] for none."
        )
        report("ambiguous", [root] if slots[1:] else [], problem)
        return []
    others = _numbers(pose, "flip_idx")
    if sorted(others) != slots or [others[other] for other in others] != slots:
        raise BadSample(
            f"flip_idx is {shown(others)}, but must swap the slots 0 to {slots[-1]} in pairs, or "
            "leave them. Mend the YAML file, or pass flip_pairs=."
        )
    return [(slot, other) for slot, other in enumerate(others) if slot < other]


def _numbers(settings: dict[str, Any], key: str) -> list[int]:
    value = settings[key]
    listed = value if isinstance(value, list) else re.findall(r"[^\s,;()\[\]]+", str(value))
    return [whole_number(each, f"in the YAML file, an entry of {key}") for each in listed]
