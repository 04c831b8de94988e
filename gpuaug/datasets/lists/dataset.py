"""Images named in a text file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.datasets.base import FileDataset, Options
from gpuaug.datasets.findings import fault
from gpuaug.datasets.lists.labels import KINDS, Labels
from gpuaug.datasets.lists.paths import Locator
from gpuaug.datasets.lists.rows import Dialect, RowReader
from gpuaug.datasets.packed import Packed, Pairs, Paths
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.text import lines_of
from gpuaug.samples.leaves import Mask
from gpuaug.storage.failures import redact

_MOST_NUMBERED_CLASSES = 2**17


class ImageList(FileDataset):
    """A path and a label on each line, as `(image, label)`; with no labels, the image alone.

    Paths are relative to `root`, by default the list's folder. The file's form is detected, and
    these settle it where it is ambiguous:

    - `labels`: "int", "float", "text", "class" (names, numbered in sorted order or in that of
      `classes`) or "mask" (paths of masks).
    - `columns`: the titles or positions of the path, then of the label or labels.
    - `delimiter`, `header`, `encoding`, and `quotes=False` to keep quotes as a part of the text.
    """

    def __init__(
        self,
        list_file: files.PathLike,
        root: files.PathLike | None = None,
        *,
        labels: str | None = None,
        classes: Sequence[str] | None = None,
        columns: Sequence[int | str] | None = None,
        delimiter: str | None = None,
        header: bool | None = None,
        encoding: str | None = None,
        quotes: bool = True,
        **options: Unpack[Options],
    ) -> None:
        _check_arguments(labels, columns, delimiter)
        source = files.as_name(list_file)
        locator = (
            Locator(files.parent(source), ".") if root is None else Locator(files.as_name(root))
        )
        super().__init__(locator.root, **options)
        dialect = Dialect(delimiter, header, columns, quotes, labels == "text")
        try:
            rows = RowReader(lines_of(source, encoding), dialect, locator.is_file)
            self.images, written = _read(rows, locator)
            if labels is None and rows.promises_labels:
                written.require_all()
            self.targets = self._targets(written, labels, classes, locator)
        except BadSample as error:
            error.source = error.source or redact(source)
            raise
        if not self.images:
            raise fault("no line names an image. Write one on each, as in 'cat/1.jpg 3'.", source)
        self.root = locator.root
        self.samples = self.imgs = Pairs(self.images, self.targets)

    def _targets(
        self, written: Labels, kind: str | None, classes: Sequence[str] | None, locator: Locator
    ) -> Packed:
        self._target_follows_image = False
        if not written.texts or (kind is None and not any(written.texts)):
            return _NoLabels(len(written.texts))
        if kind != "text":
            written.require_all()
        if kind is None and classes is not None and written.texts[0] in classes:
            kind = "class"
        kind = kind or written.guess_kind()
        if kind == "mask":
            self._target_follows_image = True
            return Paths(map(locator.locate, written.texts))
        if kind == "class" or (kind == "text" and classes is not None):
            numbers, classes = written.as_classes(classes)
        elif kind == "text":
            return written.texts
        else:
            numbers = written.as_numbers(kind)
        self._name_classes(_numbered_classes(np.asarray(numbers)) if classes is None else classes)
        return numbers

    def __len__(self) -> int:
        return len(self.samples)

    def _sample(self, index: int) -> tuple[Any, Any]:
        path, label = self.samples[index]
        return self._image(path), Mask(label) if self._target_follows_image else label


class _NoLabels(Packed):
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def _item(self, index: int) -> None:
        return None


def _check_arguments(labels: Any, columns: Any, delimiter: Any) -> None:
    if labels is not None and labels not in KINDS:
        raise ValueError(f"labels must be one of {KINDS}, not {labels!r}.")
    if columns is not None and (isinstance(columns, str | int) or not len(columns)):
        raise ValueError(f"columns takes the path's column, then the label's, not {columns!r}.")
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, such as ',', not {delimiter!r}.")


def _read(rows: RowReader, locator: Locator) -> tuple[Paths, Labels]:
    paths, labels = Paths(), Labels()
    for line, path, label in rows:
        try:
            paths.append(locator.locate(path))
        except BadSample as error:
            raise BadSample(f"line {line}: {error.problem}") from None
        labels.append(line, label)
    return paths, labels


def _numbered_classes(labels: np.ndarray) -> list[str]:
    """Names for integer labels, so that `len(classes)` is the number of outputs to train."""
    if labels.ndim > 1 or labels.dtype.kind == "f" or labels.max() >= _MOST_NUMBERED_CLASSES:
        return []
    return [str(label) for label in range(labels.max() + 1)]
