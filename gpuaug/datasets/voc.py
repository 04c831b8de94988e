"""Objects in Pascal VOC's XML format."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Unpack
from xml.etree.ElementTree import Element

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.datasets import pairing
from gpuaug.datasets.base import check_numbering, check_spelling, class_name, class_numbers
from gpuaug.datasets.detection import (
    BACKGROUND,
    DetectionDataset,
    DetectionOptions,
    Objects,
    starts_of,
)
from gpuaug.datasets.findings import fault, reading, shown
from gpuaug.datasets.packed import Paths
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.text import number, parse_xml, side_length
from gpuaug.datasets.segmentation import IMAGE_FOLDERS, SegmentationFolder

_XML_FOLDERS = ("Annotations", "annotations", "xmls", "xml", "labels")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_Object = tuple[str, list[float], bool]
"""A name, the corners, and whether it is difficult."""


class Voc(DetectionDataset):
    """`root/JPEGImages` and `root/Annotations`, or images beside their XML, as `(image, target)`.

    A target has "boxes" (xyxy pixels), "labels", "area", "iscrowd", "difficult" and "image_id".
    `split` names a list in `ImageSets/Main`, or a folder. Labels count up from `first_label`
    through the sorted names, or through `classes`. With `one_based`, the files count pixels from
    1, as the format says. With `check_size`, an image whose size is not the one that its file
    states is an error. A root that has masks and no XML gives a `SegmentationFolder`.
    """

    def __new__(cls, root: files.PathLike | None = None, split: Any = None, **options: Any) -> Any:
        if cls is Voc and root is not None:
            root = _year_folder(files.dataset_root(root), options.get("year"))
            found = files.first_existing(root, [*_XML_FOLDERS, "SegmentationClass"])
            if found == f"{root}/SegmentationClass":
                options.pop("year", None)
                return SegmentationFolder(root, split=options.pop("image_set", split), **options)
        return super().__new__(cls)

    def __init__(
        self,
        root: files.PathLike,
        split: str | None = None,
        *,
        year: str | int | None = None,
        image_set: str | None = None,
        classes: Sequence[str] | None = None,
        first_label: int = 1,
        one_based: bool = True,
        check_size: bool = True,
        skip_unpaired: bool = False,
        **options: Unpack[DetectionOptions],
    ) -> None:
        super().__init__(_year_folder(files.dataset_root(root), year), **options)
        self._check_size = check_size
        self.images, self.annotations, others = _paired(
            self.root, split or image_set, skip_unpaired
        )
        self._sources = self.annotations
        objects, names = _read(self.annotations, one_based)
        if classes is None:
            # The other splits count too, so that every split numbers the classes alike.
            classes = sorted({*names, *_read(others, one_based)[1]})
            check_spelling(classes, self.root)
            check_numbering(self.root, classes, _names_in)
        numbers = class_numbers(classes)
        for name, source in names.items():
            if name not in numbers:
                raise fault(f"classes does not list {shown(name)}. Add it, or mend it.", source)
        ids = np.array([numbers[name] for name in names], np.int64)[objects.columns["labels"]]
        has_background = list(classes[:1]) in ([BACKGROUND], ["background"])
        objects.columns["labels"] = self._number_classes(
            dict(enumerate(classes)), ids, 0 if has_background else first_label
        )
        self._set_objects(objects)


def _names_in(root: str) -> Iterable[str]:
    xmls = (name for name in files.visible_files(root) if files.has_extension(name, ".xml"))
    return _read([f"{root}/{name}" for name in xmls], one_based=False)[1]


def _year_folder(root: str, year: str | int | None) -> str:
    years = [year] if year else range(2012, 2006, -1)
    names = [f"{kit}VOC{number}" for number in years for kit in ("", "VOCdevkit/")]
    if files.first_existing(root, ["JPEGImages"]):
        return root
    found = [folder for name in names if (folder := files.first_existing(root, [name]))]
    if len(found) > 1 or (year and not found):
        years_found = shown(found) if found else "no such year"
        raise fault(f"found {years_found}. Give one year's folder, or year=.", root)
    return found[0] if found else root


def _paired(root: str, split: str | None, skip_unpaired: bool) -> tuple[Paths, Paths, list[str]]:
    """The split's images and their XML files, and the XML files of the other splits."""
    image_folder = files.first_existing(root, IMAGE_FOLDERS) or root
    xml_folder = files.first_existing(root, _XML_FOLDERS) or root
    images = list(files.image_files(image_folder))
    xmls = [name for name in files.visible_files(xml_folder) if files.has_extension(name, ".xml")]
    partners, _ = pairs = pairing.pair(images, xmls, pairing.SAME_NAME, xml_folder)
    if not partners:
        raise fault(
            f"found {len(images)} image(s) and {len(xmls)} XML file(s), but no two of one name. "
            "Give the folder that holds JPEGImages and Annotations.",
            root,
        )
    images = images if split is None else _in_split(root, split, image_folder, images)
    others = [f"{xml_folder}/{partners[name]}" for name in sorted(partners.keys() - images)]
    folders = image_folder, xml_folder
    return *pairing.paths_of_pairs(images, pairs, folders, "XML file", skip_unpaired), others


def _in_split(root: str, split: str, folder: str, images: list[str]) -> list[str]:
    if source := pairing.split_file(root, split, "Main"):
        return pairing.listed(source, folder, images)
    for part in files.split_names(split):
        if chosen := [name for name in images if name.startswith(f"{part}/")]:
            return chosen
    raise fault(
        f"there is no ImageSets/Main/{split}.txt and no folder {split!r}. Check the name, or "
        "leave split out to take every image.",
        root,
    )


def _read(sources: Sequence[str], one_based: bool) -> tuple[Objects, dict[str, str]]:
    """The objects, labelled by position among the names; and a file in which each name occurs."""
    counts, sizes, labels, flags = (array("q") for _ in range(4))
    values = array("d")
    numbers: dict[str, int] = {}
    names: dict[str, str] = {}
    for source, data in zip(sources, files.read_ahead(sources), strict=True):
        size: list[int] = [0, 0]
        found: list[_Object] = []
        with reading(source):
            size, found = parse_annotation(data.result())
        counts.append(len(found))
        sizes.extend(size)
        for name, corners, is_difficult in found:
            names.setdefault(name, source)
            labels.append(numbers.setdefault(name, len(numbers)))
            values.extend(corners)
            flags.append(is_difficult)
    boxes = np.array(values).reshape(-1, 4)
    if one_based:
        # Tools that count from 0 write 0 at the edge. An inverted box must stay inverted.
        boxes[:, :2] -= (boxes[:, :2] >= 1) & (boxes[:, :2] <= boxes[:, 2:])
    columns = {
        "labels": np.array(labels),
        "area": (boxes[:, 2:] - boxes[:, :2]).prod(1).astype(np.float32),
        "iscrowd": np.zeros(len(boxes), np.int64),
        "difficult": np.array(flags),
    }
    return Objects(starts_of(counts), boxes, columns, np.array(sizes).reshape(-1, 2)), names


def parse_annotation(data: bytes) -> tuple[list[int], list[_Object]]:
    """The stated (height, width), which may be zeros, and the objects."""
    root = parse_xml(data)
    if root.tag != "annotation":
        raise BadSample(f"the top element is {shown(root.tag)}, not 'annotation'. Export as VOC.")
    size = [side_length(_text(root, f"size/{side}"), f"<{side}>") for side in ("height", "width")]
    elements = enumerate(root.iter("object"), 1)
    return size, [_object(element, f"object {position}") for position, element in elements]


def _object(element: Element, what: str) -> _Object:
    # Direct children only: a person's <part> elements have names and boxes of their own.
    name = _text(element, "name")
    if not name:
        raise BadSample(f"{what} has no <name>. Add its class.")
    if len(element.findall("bndbox")) != 1:
        raise BadSample(f"{what} must have one <bndbox>. Mend it.")
    corners = [number(_text(element, f"bndbox/{tag}"), f"<{tag}> of {what}") for tag in _CORNERS]
    if max(map(abs, corners)) > 2**31:
        raise BadSample(f"the box of {what}, {corners}, is far off any image. Mend it.")
    return name, corners, (_text(element, "difficult") or "").lower() in ("1", "true")


def _text(element: Element, path: str) -> str | None:
    return class_name(element.findtext(path) or "") or None
