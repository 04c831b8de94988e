"""Pairs images with their masks or annotation files by name, and reads the lists of splits."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from gpuaug.datasets.findings import advise, fault, reading, report, shown
from gpuaug.datasets.lists.cells import split as split_cells
from gpuaug.datasets.packed import Paths
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.resolver import Resolver
from gpuaug.datasets.reading.text import lines_of

_MASK_WORDS = "masks?|seg|segmentation|labels?|lab|gt|anno?|annotation|groundtruth|matte"
_IMAGE_WORDS = "image|img|sat|rgb|input|leftimg8bit"
_MASK_AFFIX = re.compile(rf"[_. -](?:{_MASK_WORDS}|l|m)$|^(?:{_MASK_WORDS})[_. -]?")
_IMAGE_AFFIX = re.compile(rf"[_. -](?:{_IMAGE_WORDS})$|^(?:{_IMAGE_WORDS})[_. -]?")
_PLAINLY_A_MASK = re.compile(rf"[_. -](?:{_MASK_WORDS})$|^(?:{_MASK_WORDS})[_. -]")

Key = Callable[[str], str]
_TITLES = ("id", "ids", "name", "image", "images", "image_id", "file", "filename")


def loose_name(name: str) -> str:
    """A name without what differs between systems: its extension, case and Unicode form."""
    return unicodedata.normalize("NFC", files.without_extension(name)).casefold()


def _without(affix: re.Pattern[str]) -> Key:
    def key(name: str) -> str:
        folder, slash, stem = loose_name(name).rpartition("/")
        return folder + slash + affix.sub("", stem, count=1)

    return key


without_image_word = _without(_IMAGE_AFFIX)
without_mask_word = _without(_MASK_AFFIX)


def is_mask_name(name: str) -> bool:
    return bool(_PLAINLY_A_MASK.search(loose_name(name).rpartition("/")[2]))


SAME_NAME: Sequence[tuple[Key, Key]] = (
    (files.without_extension, files.without_extension),
    (str, files.without_extension),  # As in 1.jpg and 1.jpg.png.
    (loose_name, loose_name),
)
MASK_NAME: Sequence[tuple[Key, Key]] = (
    *SAME_NAME,
    (loose_name, without_mask_word),
    (without_image_word, without_mask_word),
)


def shared_endings(names: Iterable[str]) -> list[str]:
    """The words that end all of these names, such as "_test" or "_0000", from the fewest."""
    stems = list(map(loose_name, names))
    endings = [stem[at.start() :] for stem in stems[:1] for at in re.finditer("[_. -][a-z0]", stem)]
    return [ending for ending in reversed(endings) if all(s.endswith(ending) for s in stems)]


def without_ending(ending: str) -> Key:
    return lambda name: loose_name(name).removesuffix(ending)


def pair(
    images: Iterable[str], partners: Iterable[str], rules: Sequence[tuple[Key, Key]], folder: str
) -> tuple[dict[str, str], list[str]]:
    """The partner of each image that has one, and the partners that are left over.

    Each rule gives the keys of an image and of a partner, and pairs what earlier ones left.
    """
    found: dict[str, str] = {}
    images, partners = list(images), list(partners)
    for image_key, partner_key in rules:
        waiting: dict[str, list[str]] = {}
        for partner in partners:
            waiting.setdefault(partner_key(partner), []).append(partner)
        claimed: dict[str, str] = {}
        for image in images:
            if matches := waiting.get(image_key(image)):
                rival = claimed.setdefault(matches[0], image)
                if len(matches) > 1 or rival != image:
                    raise fault(
                        f"the image(s) {sorted({rival, image})} and the file(s) {matches[:4]} all "
                        "go by one name, so they cannot be paired. Rename or remove the extra "
                        "one; for masks, mask_suffix= can also choose.",
                        folder,
                    )
                found[image] = matches[0]
        images = [image for image in images if image not in found]
        partners = [partner for partner in partners if partner not in claimed]
    return found, partners


def paths_of_pairs(
    images: list[str],
    pairs: tuple[dict[str, str], list[str]],
    folders: tuple[str, str],
    noun: str,
    skip_unpaired: bool,
) -> tuple[Paths, Paths]:
    """Those of `images` that have a partner, and their partners. The rest are reported."""
    (partners, spare), (image_folder, partner_folder) = pairs, folders
    lone = [f"{image_folder}/{name}" for name in images if not (skip_unpaired or name in partners)]
    problem = f"this image has no {noun}. Add one, or pass skip_unpaired=True to leave it out."
    report("unpaired", lone, problem, fatal=True)
    lone = [f"{partner_folder}/{name}" for name in spare]
    report("unpaired", lone, f"this {noun} has no image, so it is left out.")
    tops = sorted({name.partition("/")[0] for name in images if "/" in name})
    if len(tops := files.splits_among(tops)) > 1:
        advise(f"this dataset mixes the splits {tops}. Pass split= to take one.", image_folder)
    return (
        Paths(f"{image_folder}/{name}" for name in images if name in partners),
        Paths(f"{partner_folder}/{partners[name]}" for name in images if name in partners),
    )


def split_file(root: str, split: str, task: str) -> str | None:
    if files.has_extension(split, ".txt"):
        return files.first_existing(root, [split]) or split
    folders = (f"ImageSets/{task}/", "ImageSets/", "")
    names = [f"{folder}{name}.txt" for name in files.split_names(split) for folder in folders]
    return files.first_existing(root, names)


def listed(source: str, folder: str, images: Iterable[str]) -> list[str]:
    """Those of the `images` in `folder` that a split file names, in its order."""
    by_name = {f"{folder}/{files.without_extension(image)}": image for image in images}
    resolver = Resolver(folder)
    chosen, unknown = [], []
    with reading(source):
        for number, line in lines_of(source):
            text = line.strip().strip(",;").strip()
            if f"{folder}/{text}" in by_name:
                chosen.append(by_name[f"{folder}/{text}"])
            elif text and text[0] != "#":
                names, flag = _entry(text)
                matches = (resolver.search(name, by_name.get) for name in names)
                if match := next(filter(None, matches), None):
                    chosen += [resolver.claim(match, text)] * (flag != "-1")
                elif chosen or text.lower() not in _TITLES:
                    unknown.append((number, text))
    for number, text in unknown:
        problem = f"no image is named {shown(text)}. Add it, or start the line with # to skip it."
        report("unpaired", [source], f"line {number}: {problem}", fatal=True)
    if not chosen:
        raise fault("this split lists no image. Choose another.", source)
    return chosen


def _entry(text: str) -> tuple[list[str], str]:
    """What the name on a line may be, and the flag after it in the lists for single classes."""
    cells = split_cells(text.replace("\\", "/"), " ", quotes=True)
    flag = cells.pop() if len(cells) > 1 and cells[-1] in ("-1", "0", "1") else ""
    return [files.without_picture_ending(name) for name in (" ".join(cells), cells[0])], flag
