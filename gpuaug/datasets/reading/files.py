"""Finds a dataset's files in folders, archives and URLs alike."""

from __future__ import annotations

import os
import posixpath
import re
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from typing import TypeVar

from gpuaug._errors import BadSample
from gpuaug.datasets.findings import report
from gpuaug.storage import exists, list_files, list_folders, read_bytes
from gpuaug.storage.sources.reading import is_archive

T = TypeVar("T")
R = TypeVar("R")
PathLike = str | os.PathLike[str]

# Some of these cannot be decoded. They are listed so that they fail by name and do not go missing.
IMAGE_EXTENSIONS = (
    "jpg", "jpeg", "jpe", "jfif", "png", "apng", "bmp", "gif", "tif", "tiff", "webp", "avif",
    "ppm", "pgm", "pbm", "pnm", "mpo", "npy", "tga", "jp2", "j2k", "j2c", "jpc", "jpf", "jpx",
    "jif", "pjpeg", "dib", "btf", "pcx", "qoi", "sgi", "ras", "heic", "heif", "jxl",
)  # fmt: skip
# These have no reader, and often lie beside the images that are meant. They are left out by name.
_UNREAD_EXTENSIONS = (
    "dcm", "dicom", "nii", "nii.gz", "mha", "mhd", "nrrd", "svs", "ndpi", "czi", "fits", "exr",
    "pfm", "psd", "dds", "dng", "cr2", "cr3", "nef", "arw", "orf", "rw2", "raf",
    "hdr", "psb", "jxr", "pam", "ima", "lif", "nd2",
)  # fmt: skip
SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")
# As val, val2019 and seg_test are. The splits of one dataset share what surrounds the word.
SPLIT = re.compile(rf"(?i)(.*[_ -])?(?:{'|'.join(SPLITS)}|dev|eval)([_ \d-].*)?")

IMAGE_ENDINGS = tuple(f".{extension}" for extension in IMAGE_EXTENSIONS)
_PICTURE_ENDINGS = (*IMAGE_ENDINGS, *(f".{extension}" for extension in _UNREAD_EXTENSIONS))
_SPLIT_SYNONYMS = (SPLITS[:2], SPLITS[2:5], SPLITS[5:])
_HIDDEN = re.compile(r"(?:^|/)(?:\.|__MACOSX/|@eaDir/)")


def as_name(path: PathLike) -> str:
    name = os.fsdecode(path)
    name = name.replace(os.sep, "/") if os.altsep else name
    return name if name.endswith("://") else name.rstrip("/") or name[:1] or "."


def join(folder: str, name: str) -> str:
    """`name` below `folder`, unless it is absolute. Archives and URLs do not resolve dots."""
    if name.startswith("/") or "://" in name or name[1:3] == ":/":
        return name
    while name.startswith("./"):
        name = name[2:]
    while name.startswith("../") and not os.path.isdir(folder):
        folder, name = parent(folder), name[3:]
    return folder if name in ("", ".") else f"{folder.removesuffix('/')}/{name}"


def parent(path: str) -> str:
    if posixpath.basename(path) in (".", ".."):
        return f"{path}/.."
    if chained := re.fullmatch(r"((?:zip|tar)://)(.+?)(::.+)", path):
        return chained[1] + posixpath.dirname(chained[2]) + chained[3]
    return posixpath.dirname(path) or "."


def without_extension(path: str) -> str:
    return posixpath.splitext(path)[0]


def has_extension(path: str, *extensions: str) -> bool:
    name = path.partition("::")[0].partition("?")[0] if "://" in path else path
    # A member of an archive follows the query of the archive's URL.
    return name.lower().endswith(extensions) or path.lower().endswith(extensions)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS)


def has_picture_ending(name: str) -> bool:
    """Whether it is named as an image, in a format that is read or not."""
    return name.lower().endswith(_PICTURE_ENDINGS)


def without_picture_ending(name: str) -> str:
    return without_extension(name.removesuffix(".gz")) if has_picture_ending(name) else name


def visible_files(folder: str) -> Iterator[str]:
    """The files below `folder`, without those that systems and editors leave behind."""
    return (name for name in list_files(folder) if not _HIDDEN.search(name))


def own_files(folder: str) -> list[str]:
    """The files directly in `folder`, which come first. Empty if it cannot be listed."""
    try:
        names = takewhile(lambda name: "/" not in name, list_files(folder))
        return [name for name in names if not _HIDDEN.search(name)]
    except (BadSample, UnicodeError):
        return []


def visible_folders(folder: str) -> list[str]:
    return [name for name in list_folders(folder) if name[0] not in ".@" and name != "__MACOSX"]


def image_files(folder: str) -> Iterator[str]:
    """The images below `folder`. Those in a format with no reader are reported at the end."""
    unread: dict[str, list[str]] = {}
    for name in visible_files(folder):
        if is_image_name(name):
            yield name
        elif has_picture_ending(name):
            ending = name[len(without_picture_ending(name)) :].lower()
            unread.setdefault(ending, []).append(f"{folder}/{name}")
    for ending, paths in unread.items():
        problem = (
            f"gpuaug does not read {ending} files, so it is left out. Convert it, or read it with "
            "its own library and wrap the array in gpuaug.Image, as ImageFolder's loader= and "
            "is_valid_file= allow."
        )
        report("unreadable", paths, problem)


def first_existing(folder: str, names: Iterable[str]) -> str | None:
    return next(filter(exists, (join(folder, name) for name in dict.fromkeys(names))), None)


def split_names(split: str) -> list[str]:
    """`split`, then the other names and letter cases by which it goes."""
    group = next((group for group in _SPLIT_SYNONYMS if split.lower() in group), [split.lower()])
    return list(dict.fromkeys([split, *group, *map(str.capitalize, group), split.upper()]))


def are_splits(folders: Collection[str]) -> bool:
    """Whether there are several, and all are named as the splits of one dataset."""
    forms = {(split := SPLIT.fullmatch(folder)) and split.groups() for folder in folders}
    return len(folders) > 1 and len(forms) == 1 and None not in forms


def splits_among(folders: list[str]) -> list[str]:
    """Beside other folders, only plain names count: train_masks need be no split."""
    plain = [name for name in folders if name.lower() in (*SPLITS, "train_extra")]
    return folders if are_splits(folders) else plain


def dataset_root(root: PathLike) -> str:
    """`root`, or the one folder in which an archive wraps the dataset's folders."""
    name = as_name(root)
    if not is_archive(name):
        return name
    top, is_deep = None, False
    for file in visible_files(name):
        folder, _, rest = file.partition("/")
        if rest and top not in (None, folder):
            return name
        top, is_deep = folder if rest else top, is_deep or "/" in rest
    return f"{name}/{top}" if is_deep else name


def in_threads(
    work: Callable[[T], R], items: Sequence[T], title: str, threads: int = 32, delay: float = 3
) -> Generator[Future[R], None, None]:
    """`work` on each item, a little ahead and in order, with a progress bar after `delay`."""
    from tqdm import tqdm

    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, "gpuaug-dataset")
    try:
        with tqdm(None, title, len(items), unit="file", delay=delay, leave=False) as bar:
            for item in items:
                pending.append(pool.submit(work, item))
                if len(pending) > 2 * threads:
                    yield pending.popleft()
                    bar.update()
            for future in pending:
                yield future
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(sources: Sequence[str]) -> Iterator[Future[bytes]]:
    return in_threads(read_bytes, sources, "Reading annotations")
