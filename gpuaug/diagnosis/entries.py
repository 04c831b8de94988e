"""Takes a batch of any nest apart into samples, and says what each of their entries is."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuaug.samples import nest
from gpuaug.samples.leaves import Leaf
from gpuaug.samples.nest import Path
from gpuaug.samples.sources import is_pil_image
from gpuaug.samples.tags import LOOK, ROLE

Classes = Sequence[str] | Mapping[int, str] | None
Look = tuple[Any, ...]
"""A kind, a geometry (None if unknown), and the details that `samples.tags` notes for it."""

_UNKNOWN: Look = ("", None)
_USUAL_CHANNELS = (1, 3, 4)
_SHORTEST_SIDE = 5
_LABEL_WORDS = ("label", "class", "categor", "target", "name")


class Entry(NamedTuple):
    """One sample's part of a column. `extent` is an image's size before it was padded."""

    path: Path
    value: Any
    look: Look
    extent: tuple[int, int] | None = None

    @property
    def kind(self) -> str:
        return self.look[0]

    @property
    def name(self) -> str:
        """The innermost key that is text, in lower case."""
        return next((key.lower() for key in reversed(self.path) if isinstance(key, str)), "")

    @property
    def is_label(self) -> bool:
        return any(word in self.name for word in _LABEL_WORDS)


def samples_of(batch: Any) -> list[list[Entry]]:
    """Each sample's entries, in the nest's order. Images come as CHW tensors."""
    batch = _plain(batch)
    sizes = _true_sizes(batch)
    batch = batch if sizes is None else batch[0]
    count, is_stacked = _count(batch)
    parts: list[list[Entry]] = [[] for _ in range(count)]
    _split(batch, (), None if is_stacked or _sample_list(batch) else 0, parts, is_stacked)
    samples = [_identified(_with_column_looks(part, parts[0])) for part in parts]
    for sample, size in zip(samples, [] if sizes is None else sizes.tolist(), strict=False):
        at = next((at for at, entry in enumerate(sample) if entry.kind == "image"), 0)
        sample[at] = sample[at]._replace(extent=tuple(size))
    return samples


def _plain(node: Any) -> Any:
    """The nest with tensors for arrays, and with names for the entries of named containers."""
    if isinstance(node, Leaf):
        raise TypeError(f"{node!r} holds no pixels yet. For a sample, use gpuaug.preview.")
    if is_pil_image(node):
        node = np.atleast_3d(np.asarray(node if node.mode in ("L", "P") else node.convert("RGB")))
    if isinstance(node, np.ndarray | np.generic):
        return torch.from_numpy(np.array(node)) if node.dtype.kind in "buif" else node.tolist()
    found = nest.entries(node)
    if found is None:
        return node
    values = [_plain(value) for value in found[1]]
    if isinstance(node, tuple | list) and not hasattr(node, "_fields"):
        return values if isinstance(node, list) else tuple(values)
    return dict(zip(getattr(node, "_fields", found[0]), values, strict=True))


def _tensors(node: Any) -> Iterator[torch.Tensor]:
    return (entry for _, entry in nest.ends(node) if isinstance(entry, torch.Tensor))


def _true_sizes(batch: Any) -> torch.Tensor | None:
    """The second entry, if this is what `pad_collate` yields."""
    if type(batch) is not tuple or len(batch) != 2 or not isinstance(batch[1], torch.Tensor):
        return None
    sizes, images = batch[1], next((t for t in _tensors(batch[0]) if t.ndim == 4), None)
    if images is None or sizes.dtype != torch.int64 or sizes.shape != (len(images), 2):
        return None
    fits = (sizes.cpu() > 1) & (sizes.cpu() <= torch.tensor(images.shape[2:]))
    return sizes if fits.all() else None


def _noted_look(tensor: torch.Tensor) -> Look:
    """What the loader, or torchvision's type, says of a tensor."""
    if look := getattr(tensor, LOOK, None):
        return look
    kind, *details = getattr(tensor, ROLE, ("",))
    if kind in ("image", "masks", "boxes", "points"):
        return kind, None, *details[:2]
    tv = sys.modules.get("torchvision.tv_tensors")
    if tv and isinstance(tensor, tv.BoundingBoxes):
        return "boxes", None, tensor.format.value.lower(), False
    return ("points", None) if tv and isinstance(tensor, tv.KeyPoints) else _UNKNOWN


def _is_one_image(tensor: torch.Tensor) -> bool:
    if kind := _noted_look(tensor)[0]:
        return kind == "image" and tensor.ndim == 3
    if tensor.ndim != 3 or not (tensor.is_floating_point() or tensor.dtype == torch.uint8):
        return False
    return tensor.shape[0] in (1, 3) or tensor.shape[2] in _USUAL_CHANNELS


def _is_stack(tensor: torch.Tensor) -> bool:
    """Whether its first axis is sure to be the batch's."""
    return tensor.ndim == 4 or getattr(tensor, ROLE, ("",))[0] in ("image", "map", "stacked")


def _sample_list(node: Any) -> list[Any] | tuple[Any, ...] | None:
    """The outermost sequence that has an image in each of its entries."""
    found = nest.entries(node)
    if not found or not found[1]:
        return None
    is_even = not isinstance(node, dict) and len(set(map(type, node))) == 1
    if is_even and all(any(map(_is_one_image, _tensors(value))) for value in node):
        return node
    return next(filter(None, map(_sample_list, found[1])), None)


def _count(batch: Any) -> tuple[int, bool]:
    """The number of samples, and whether their pixels are stacked."""
    tensors = list(_tensors(batch))
    if (stack := next(filter(_is_stack, tensors), None)) is not None:
        return len(stack), True
    if any(map(_is_one_image, tensors)):
        return len(_sample_list(batch) or [batch]), False
    grey = next((tensor for tensor in tensors if tensor.ndim == 3), None)
    return (1, False) if grey is None else (len(grey), True)


def _split(node: Any, path: Path, row: int | None, samples: list[Any], is_stacked: bool) -> None:
    """`row` is None until the axis or the list that runs over the samples has been met."""
    is_names = isinstance(node, list) and all(isinstance(value, str) for value in node)
    look = _UNKNOWN
    if isinstance(node, torch.Tensor):
        look, node = _noted_look(node), node.detach().as_subclass(torch.Tensor)
    if row is None and _runs_over_samples(node, len(samples), is_stacked):
        for at, value in enumerate(node):
            if isinstance(node, torch.Tensor):
                samples[at].append(Entry(path, value, look))
            else:
                _split(value, path, at, samples, is_stacked)
    elif (found := nest.entries(node)) and (row is None or not is_names):
        for key, value in zip(*found, strict=True):
            _split(value, (*path, key), row, samples, is_stacked)
    elif row is not None:
        samples[row].append(Entry(path, node, look))


def _runs_over_samples(node: Any, count: int, is_stacked: bool) -> bool:
    if isinstance(node, torch.Tensor):
        return node.shape[:1] == (count,)
    if not isinstance(node, tuple | list) or len(node) != count:
        return False
    if len(set(map(type, node))) > 1 or any(map(_is_stack, _tensors(node))):
        return False
    if not isinstance(node[0], tuple | list):
        return True
    # With as many samples as columns or views, the inner sequences are the ones meant.
    return isinstance(node, list) if is_stacked else _sample_list(node) is node


def _with_column_looks(sample: list[Entry], first: list[Entry]) -> list[Entry]:
    """In a list of tensors, only the first carries the full look."""
    looks = {entry.path: entry.look for entry in first if entry.look[1] is not None}
    return [
        e if e.look[1] is not None else e._replace(look=looks.get(e.path, e.look)) for e in sample
    ]


def _identified(sample: list[Entry]) -> list[Entry]:
    """Guess the kind of each tensor that has none noted, from its name, shape and type."""
    images = [entry.value for entry in sample if entry.kind == "image"]
    masks = [entry.look for entry in sample if entry.kind == "mask"]
    for at, entry in enumerate(sample):
        if entry.kind or not isinstance(entry.value, torch.Tensor):
            continue
        sample[at] = entry = _guessed(entry, images[0] if images else None)
        if entry.kind == "image":
            images.append(entry.value)
        elif entry.kind == "mask":  # A prediction is coloured like the target beside it.
            sample[at] = entry._replace(look=masks[0] if masks else entry.look)
    return sample


def _guessed(entry: Entry, image: torch.Tensor | None) -> Entry:
    value, name = entry.value, entry.name
    if "box" in name and value.shape[-1:] in ((4,), (8,)):
        return entry._replace(look=("boxes", None, "xy" * (value.shape[-1] // 2), False))
    if ("point" in name or "landmark" in name) and value.shape[-1:] in ((2,), (3,)):
        return entry._replace(look=("points", None))
    if value.ndim not in (2, 3):
        return entry
    planes = value[None] if value.ndim == 2 else value
    if planes.shape[2] in _USUAL_CHANNELS and planes.shape[0] >= _SHORTEST_SIDE:
        planes = planes.permute(2, 0, 1) if value.ndim == 3 else planes
    if min(planes.shape[1:]) < _SHORTEST_SIDE:
        return entry
    return Entry(entry.path, planes, (_dense_kind(planes, name, image), None))


def _dense_kind(planes: torch.Tensor, name: str, image: torch.Tensor | None) -> str:
    is_named = any(word in name for word in ("mask", "label", "seg"))
    if image is None and not is_named:
        return "image"
    is_binary = bool(((planes == 0) | (planes == 1)).all())
    if len(planes) != 1:
        return "masks" if is_binary else "image"
    if is_binary or not planes.is_floating_point():
        return "mask"
    return "image" if image is not None and len(image) == 1 else "depth"


def class_name(label: Any, classes: Classes) -> str:
    if isinstance(classes, Mapping):
        return str(classes.get(label, label))
    if classes is not None and isinstance(label, int) and 0 <= label < len(classes):
        return str(classes[label])
    return str(label)


def caption_of(sample: Sequence[Entry], classes: Classes) -> str:
    """The sample's numbers and texts. With no key to tell, the last whole number is its class."""
    values = [(entry, _scalar(entry.value)) for entry in sample if not entry.kind]
    has_targets = any(entry.kind not in ("", "image") for entry in sample)
    unnamed = [entry for entry, value in values if type(value) is int and not entry.name]
    parts = []
    for entry, value in values:
        is_class = entry.is_label or (not has_targets and any(entry is e for e in unnamed[-1:]))
        if isinstance(value, float):
            parts.append(f"{value:.3g}")
        elif value is not None:
            parts.append(class_name(value, classes if is_class else None))
        elif isinstance(entry.value, torch.Tensor) and not has_targets:
            parts += _soft_label(entry.value, classes)
    return "  ".join(parts)


def _scalar(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item() if value.ndim == 0 else None
    return value if isinstance(value, str | numbers.Real) else None


def _soft_label(shares: torch.Tensor, classes: Classes) -> list[str]:
    """The two largest shares, if these are the probabilities that MixUp makes."""
    if shares.ndim != 1 or not shares.is_floating_point() or not abs(shares.sum() - 1) < 0.01:
        return []
    top = shares.float().topk(min(2, len(shares)))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return [f"{class_name(label, classes)}: {share:.0%}" for label, share in pairs if share > 0]
