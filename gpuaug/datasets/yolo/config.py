"""Finds a YOLO dataset's images and class names, from its YAML file or from its folders."""

from __future__ import annotations

import posixpath
from typing import Any, NamedTuple

from gpuaug._errors import BadSample
from gpuaug.datasets.base import class_name
from gpuaug.datasets.findings import fault, naming, shown
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.text import lines_of, parse_yaml, whole_number
from gpuaug.storage import read_bytes

_USUAL_CONFIGS = ("data.yaml", "dataset.yaml", "config.yaml", "data.yml", "dataset.yml")
_NAME_FILES = ("classes.txt", "labels/classes.txt", "obj.names", "classes.names")
_NULLS = ("", "~", "null", "Null", "NULL", "None")


class Config(NamedTuple):
    """`splits` gives each split's folders or lists of images, and is empty if there are none."""

    root: str
    splits: dict[str, list[str]]
    names: dict[int, str] | None
    has_keypoints: bool = False


def find_config(path: str) -> Config:
    if files.has_extension(path, ".yaml", ".yml"):
        return _read_config(path)
    if source := files.first_existing(path, _USUAL_CONFIGS) or _only_yaml(path):
        config = _read_config(source)
        return config._replace(splits=config.splits or _split_folders(path))
    # One split's folder takes its class names from the dataset above it.
    above = [files.parent(path), files.parent(files.parent(path))]
    is_split = "images" in path.split("/")[-2:] or posixpath.basename(path) in files.SPLITS
    for folder in above if is_split else ():
        if source := files.first_existing(folder, _USUAL_CONFIGS):
            return _read_config(source)._replace(root=path, splits=_split_folders(path))
    return Config(path, _split_folders(path), _listed_names(path))


def _only_yaml(root: str) -> str | None:
    found = []
    for name in files.visible_files(root):
        if "/" in name:  # A folder's own files come first.
            break
        found += [name] * files.has_extension(name, ".yaml", ".yml")
    if len(found) > 1:
        raise fault(f"there are several YAML files, {found}. Give the one to use.", root)
    return f"{root}/{found[0]}" if found else None


def _split_folders(root: str) -> dict[str, list[str]]:
    found = {
        split: files.first_existing(root, [f"images/{split}", f"{split}/images", split])
        for split in (*files.SPLITS, "train2017", "val2017")
    }
    return {split.removesuffix("2017"): [folder] for split, folder in found.items() if folder}


def _listed_names(root: str) -> dict[int, str] | None:
    source = files.first_existing(root, _NAME_FILES)
    if source is None:
        return None
    with naming(source):
        return dict(enumerate(filter(None, (class_name(text) for _, text in lines_of(source)))))


def _read_config(source: str) -> Config:
    with naming(source):
        document = parse_yaml(read_bytes(source))
        if not isinstance(document, dict):
            raise BadSample("this holds no settings. Write train:, val: and names: in it.")
        settings = {key.lower(): value for key, value in document.items() if value not in _NULLS}
        folder = files.parent(source)
        bases = [files.join(folder, path) for path in _paths(settings, "path")] + [folder]
        splits = {
            split: [_resolve(path, bases) for path in paths]
            for split in files.SPLITS
            if (paths := _paths(settings, split))
        }
        names = _names(settings) or _listed_names(folder)
        return Config(folder, splits, names, "kpt_shape" in settings)


def _paths(settings: dict[str, Any], key: str) -> list[str]:
    value = settings.get(key, [])
    paths = value if isinstance(value, list) else [value]
    if not all(isinstance(path, str) for path in paths):
        raise BadSample(f"{key}: must be a path or a list of paths. Mend it.")
    return [files.as_name(path.strip().replace("\\", "/")) for path in paths]


def _resolve(path: str, bases: list[str]) -> str:
    """Where a split lies. The file often still says where the dataset lay on another machine."""
    parts = path.split("/")[-20:]
    is_foreign = parts[0] in ("", "..") or parts[0].endswith(":")
    tails = ["/".join(parts[start:]) for start in range(1, len(parts))] if is_foreign else []
    for form in (path, *tails):
        for base in bases:
            if found := files.first_existing(base, [form]):
                return found
    return files.join(bases[0], path)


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
