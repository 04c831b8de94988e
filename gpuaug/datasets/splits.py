"""Pascal VOC's lists of the images in each split."""

from __future__ import annotations

from collections.abc import Iterable

from gpuaug.datasets.findings import fault, reading, report, shown
from gpuaug.datasets.lists.cells import split as split_cells
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.text import lines_of

_TITLES = ("id", "ids", "name", "image", "images", "image_id", "file", "filename")


def split_file(root: str, split: str, task: str) -> str | None:
    if files.has_extension(split, ".txt"):
        return files.first_existing(root, [split]) or split
    folders = (f"ImageSets/{task}/", "ImageSets/", "")
    names = [f"{folder}{name}.txt" for name in files.split_names(split) for folder in folders]
    return files.first_existing(root, names)


def listed(source: str, images: Iterable[str]) -> list[str]:
    """Those of `images` that a split file names, in its order."""
    by_name = {files.without_extension(image): image for image in images}
    chosen, unknown = [], []
    with reading(source):
        for number, line in lines_of(source):
            text = line.strip().strip(",;").strip()
            if not text or (text[0] == "#" and text not in by_name):
                continue
            name, flag = _entry(text, by_name)
            if name in by_name:
                chosen += [by_name[name]] * (flag != "-1")
            elif chosen or name.lower() not in _TITLES:
                unknown.append((number, text))
    for number, text in unknown:
        problem = f"no image is named {shown(text)}. Add it, or start the line with # to skip it."
        report("unpaired", [source], f"line {number}: {problem}", fatal=True)
    if not chosen:
        raise fault("this split lists no image. Choose another.", source)
    return chosen


def _entry(text: str, known: dict[str, str]) -> tuple[str, str]:
    """The name on a line, and the flag that follows it in the lists for single classes."""
    if text in known:
        return text, ""
    cells = split_cells(text.replace("\\", "/"), " ", quotes=True)
    flag = cells.pop() if len(cells) > 1 and cells[-1] in ("-1", "0", "1") else ""
    for name in (" ".join(cells), cells[0]):
        name = files.without_extension(name) if files.is_image_name(name) else name
        for form in (name, name.rpartition("/")[2]):
            if form in known:
                return form, flag
    return text, flag
