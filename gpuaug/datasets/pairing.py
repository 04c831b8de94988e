"""Pairs images with their masks or annotation files by name."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gpuaug.datasets.findings import fault
from gpuaug.datasets.reading import files

_MASK_WORDS = "masks?|seg|segmentation|labels?|lab|gt|anno?|annotation|groundtruth|matte"
_IMAGE_WORDS = "image|img|sat|rgb|input|leftimg8bit"
_MASK_AFFIX = re.compile(rf"[_. -](?:{_MASK_WORDS}|l|m)$|^(?:{_MASK_WORDS})[_. -]?")
_IMAGE_AFFIX = re.compile(rf"[_. -](?:{_IMAGE_WORDS})$|^(?:{_IMAGE_WORDS})[_. -]?")
_PLAINLY_A_MASK = re.compile(rf"[_. -](?:{_MASK_WORDS})$|^(?:{_MASK_WORDS})[_. -]")

Key = Callable[[str], str]


class Pairing(NamedTuple):
    """The partner of each image that has one, and the files left over on each side."""

    partners: dict[str, str]
    lone_images: list[str]
    lone_partners: list[str]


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


def pair(
    images: Iterable[str], partners: Iterable[str], rules: Sequence[tuple[Key, Key]], folder: str
) -> Pairing:
    """Each rule gives the keys of an image and of a partner, and pairs what earlier ones left."""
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
                    raise _ambiguous(sorted({rival, image}), matches, folder)
                found[image] = matches[0]
        images = [image for image in images if image not in found]
        partners = [partner for partner in partners if partner not in claimed]
    return Pairing(found, images, partners)


def _ambiguous(images: list[str], partners: list[str], folder: str) -> Exception:
    return fault(
        f"the image(s) {images} and the file(s) {partners[:4]} all go by one name, so they cannot "
        "be paired. Rename or remove the extra one; for masks, mask_suffix= can also choose.",
        folder,
    )
