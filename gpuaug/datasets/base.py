"""What all the datasets share."""

from __future__ import annotations

import contextlib
import posixpath
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict

from torch.utils.data import Dataset

from gpuaug._errors import BadSample
from gpuaug.datasets.findings import collecting, report, shown
from gpuaug.datasets.packed import position_in
from gpuaug.datasets.reading import files
from gpuaug.samples.leaves import Image, Leaf
from gpuaug.storage import exists, name_of
from gpuaug.transforms.containers import as_transform

Transform = Callable[..., Any]


class Options(TypedDict, total=False):
    """The keywords that every dataset takes. The last three are those of `gpuaug.Image`."""

    transform: Transform | None
    target_transform: Transform | None
    transforms: Transform | None
    mode: str | None
    orient: bool
    channel_axis: int | None


class FileDataset(Dataset[Any]):
    """Samples of an image file and a target. `classes[label]` is the name of a label."""

    images: Sequence[str]
    _target_follows_image = True

    def __init__(
        self,
        root: str,
        *,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        transforms: Transform | None = None,
        mode: str | None = None,
        orient: bool = True,
        channel_axis: int | None = None,
    ) -> None:
        # A wrong option fails here rather than at the first batch.
        Image(root, mode=mode, channel_axis=channel_axis)
        self.root, self._mode, self._orient, self._channel_axis = root, mode, orient, channel_axis
        self.transform, self.target_transform = transform, target_transform
        self.transforms = transforms
        self._translations: dict[Transform, Transform] = {}
        self._name_classes(())

    def _name_classes(self, names: Iterable[str]) -> None:
        self.classes = list(names)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}

    def _image(self, path: str) -> Any:
        return Image(path, mode=self._mode, orient=self._orient, channel_axis=self._channel_axis)

    def _sample(self, index: int) -> tuple[Any, Any]:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(getattr(self, "samples", self.images))  # Users may replace `samples`.

    def __getitem__(self, index: int) -> Any:
        image, target = self._sample(position_in(self, index))
        if self.transform is not None:
            transform = self._for_leaves(self.transform, image)
            # On the image alone, a flip would leave masks and boxes behind without a word.
            if self._target_follows_image:
                image, target = _on_both(transform, image, target)
            else:
                image = transform(image)
        if self.target_transform is not None:
            target = self.target_transform(target)
        if self.transforms is not None:
            return self._for_leaves(self.transforms, image)(image, target)
        return image if target is None else (image, target)

    def _for_leaves(self, transform: Transform, image: Any) -> Transform:
        """`transform`, translated if it is torchvision's. Users may replace it between passes."""
        if not (isinstance(image, Leaf) and type(transform).__module__.startswith("torchvision.")):
            return transform
        if transform not in self._translations:
            self._translations[transform] = as_transform(transform)
        return self._translations[transform]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({name_of(self.root)!r}, {len(self):,} samples)"


def _on_both(transform: Transform, image: Any, target: Any) -> tuple[Any, Any]:
    result = transform(image, target)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("This dataset's transform must take and return (image, target).")
    return result[0], result[1]


def class_name(written: str) -> str:
    """One spelling for names that look alike, so that they are one class."""
    return unicodedata.normalize("NFC", " ".join(written.replace("\0", "").split()))


def class_numbers(
    classes: Sequence[str], spelling: Callable[[str], str] = class_name
) -> dict[str, int]:
    numbers = {spelling(name): label for label, name in enumerate(classes)}
    if isinstance(classes, str) or len(numbers) < len(classes):
        raise ValueError(f"classes must be a list of distinct names, not {classes!r}.")
    return numbers


def check_spelling(classes: Iterable[str], source: str) -> None:
    """Report names that were probably typed for one class. Letters of an alphabet may differ so."""
    spellings: dict[str, list[str]] = {}
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        spellings.setdefault(plain, []).append(name)
    alike = [names for plain, names in spellings.items() if len(plain) > 2 and names[1:]]
    # Among very many names some do differ so, as ImageNet's Cardigan and cardigan do.
    if 500 * len(alike) > len(spellings):
        problem = f"the names {shown(alike)} look alike, but are each a class. Spell them one way"
        report("ambiguous", [source], f"{problem}, or pass classes=[...] if they differ.")


def check_numbering(root: str, own: list[str], names_in: Callable[[str], Iterable[str]]) -> None:
    """Report a split whose sorted classes get other numbers than in the splits beside it."""
    # The split's folder may wrap the root, as in val/data.
    inner = "" if files.SPLIT.fullmatch(name := posixpath.basename(root)) else f"/{name}"
    top = files.parent(root) if inner else root
    if not files.SPLIT.fullmatch(split := posixpath.basename(top)):
        return
    above, names = files.parent(top), set(own)
    with contextlib.suppress(BadSample), collecting():  # Their faults are not this split's.
        for folder in files.visible_folders(above):
            if files.are_splits({folder, split}) and exists(place := f"{above}/{folder}{inner}"):
                names.update(names_in(place))
    if sorted(names)[: len(own)] != own:
        problem = (
            f"this split lacks {shown(sorted(names.difference(own)))}, so it numbers its classes "
            "unlike the splits beside it. Give each of them the same classes=[...]."
        )
        report("ambiguous", [root], problem)
