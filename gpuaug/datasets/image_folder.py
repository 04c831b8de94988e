"""Images in a folder for each class."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuaug.datasets.base import FileDataset, Transform, check_numbering, class_numbers
from gpuaug.datasets.findings import advise, fault, report
from gpuaug.datasets.packed import Numbers, Pairs, Paths
from gpuaug.datasets.reading import files


class ImageFolder(FileDataset):
    """`root/cat/1.jpg`, `root/dog/2.png` and so on, as `(image, label)`.

    Labels number the folders in sorted order, as in torchvision, or in the order of `classes`.
    `mode`, `orient` and `channel_axis` are those of `gpuaug.Image`, which `loader` replaces.
    """

    _target_follows_image = False

    def __init__(
        self,
        root: files.PathLike,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        loader: Callable[[str], Any] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        *,
        classes: Sequence[str] | None = None,
        mode: str | None = None,
        orient: bool = True,
        channel_axis: int | None = None,
    ) -> None:
        root = files.dataset_root(root)
        super().__init__(
            root,
            transform=transform,
            target_transform=target_transform,
            mode=mode,
            orient=orient,
            channel_axis=channel_axis,
        )
        self.loader = loader
        self.images, folders, folder_of = _scan(root, is_valid_file)
        self._name_classes(
            _classes(root, folders) if classes is None else class_numbers(classes, str)
        )
        for folder in folders:
            if folder not in self.class_to_idx:
                raise fault(f"classes does not list the folder {folder!r}. Add it.", root)
        labels = np.array([self.class_to_idx[folder] for folder in folders], np.int32)
        self.targets = Numbers(labels[folder_of].astype(np.int64))
        self.samples = self.imgs = Pairs(self.images, self.targets)

    def _sample(self, index: int) -> tuple[Any, Any]:
        path, label = self.samples[index]
        return (self.loader or self._image)(path), label


def _scan(
    root: str, is_valid_file: Callable[[str], bool] | None
) -> tuple[Paths, list[str], np.ndarray]:
    """The images, the folders that hold them, and which of those holds each."""
    paths, folder_of, loose = Paths(), array("i"), Paths()
    folders: dict[str, int] = {}
    for name in files.visible_files(root) if is_valid_file else files.image_files(root):
        path = f"{root}/{name}"
        if is_valid_file and not is_valid_file(path):
            continue
        folder, _, rest = name.partition("/")
        (paths if rest else loose).append(path)
        if rest:
            folder_of.append(folders.setdefault(folder, len(folders)))
    if not paths:
        raise fault(
            "no class folder here holds an image. ImageFolder reads root/<class>/<image>; "
            "for images with no folders, list them in a file and use ImageList.",
            root,
        )
    report("unpaired", loose, "this image is in no class folder, so it is left out.")
    return paths, list(folders), np.asarray(folder_of)


def _classes(root: str, folders: list[str]) -> list[str]:
    if files.are_splits(folders):
        advise(f"the classes would be {folders}. Pass one of these folders as the root.", root)
    # An empty folder keeps its number, or a split that lacks one class would shift the others.
    empty = sorted(set(files.visible_folders(root)).difference(folders))
    report(
        "empty",
        [f"{root}/{name}" for name in empty],
        "this folder holds no image, but counts as a class. Remove it or pass classes=[...].",
    )
    classes = sorted([*folders, *empty])

    def classes_in(split: str) -> list[str]:
        found = files.visible_folders(split)
        return [] if set(found).isdisjoint(classes) else found  # As test/unlabelled/ is.

    check_numbering(root, classes, classes_in)
    return classes
