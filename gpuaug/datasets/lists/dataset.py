"""Images named in a text file, and what their labels are."""

from __future__ import annotations

import re
from array import array
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.datasets.base import FileDataset, Options, check_spelling, class_name, class_numbers
from gpuaug.datasets.findings import fault, naming, report, shown
from gpuaug.datasets.lists import multilabel
from gpuaug.datasets.lists.cells import names_image
from gpuaug.datasets.lists.rows import Dialect, RowReader
from gpuaug.datasets.packed import Numbers, Packed, Pairs, Paths, Texts
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.resolver import Resolver
from gpuaug.datasets.reading.text import lines_of
from gpuaug.samples.maps import Mask

_MOST_NUMBERED_CLASSES = 2**17
KINDS = ("int", "float", "class", "text", "mask", "multi")
_MULTI = "If the list is multi-label, pass labels='multi'."

_NUMBER = re.compile(r"[+-]?(?:\d++[.,]?\d*+|\.\d++)(?:[eE][+-]?\d++)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[+-]?(?:\d{1,3}|[1-9]\d{0,2}\.\d{3})")
_CLASS_ID = re.compile(r"[0-9]{1,6}")
_LEADING_ZERO = re.compile(r"0\d+")


class ImageList(FileDataset):
    """A path and a label on each line, as `(image, label)`; with no labels, the image alone.

    Paths are relative to `root`, by default the list's folder. The file's form is detected, and
    these settle it where it is ambiguous:

    - `labels`: "int", "float", "text", "class" (names, numbered in sorted order or in that of
      `classes`), "multi" (several classes in a cell, as a row of 0 and 1) or "mask" (paths).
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
        folders = (files.parent(source), ".") if root is None else (files.as_name(root),)
        resolver = Resolver(*folders, copies=root is not None)
        super().__init__(resolver.root, **options)
        dialect = Dialect(delimiter, header, columns, quotes, labels in ("text", "multi"))
        with naming(source):
            rows = RowReader(lines_of(source, encoding), dialect, resolver)
            self.images, written = _read(rows, resolver)
            if labels is None and rows.promises_labels:
                written.require_all()
            self.targets = self._targets(written, labels, classes, resolver)
        if not self.images:
            raise fault("no line names an image. Write one on each, as in 'cat/1.jpg 3'.", source)
        is_text = labels is None and isinstance(self.targets, Texts)
        if is_text or (labels == "class" and classes is None):
            self._mind_joined_labels(written, rows.label_title, is_text, source)
        elif labels == "multi":
            self._mind_several_labels(written, classes is None, source)
        if classes is None and labels in ("class", "multi"):
            check_spelling(self.classes, source)
        is_float = labels is None and rows.delimiter == "," and isinstance(self.targets[0], float)
        if is_float and (text := next((text for text in written.texts if "," in text), None)):
            problem = f"labels such as {shown(text)} are read as decimals."
            report("ambiguous", [source], f"{problem} {_MULTI} If not, pass labels='float'.")
        self.root = resolver.root
        self.samples = self.imgs = Pairs(self.images, self.targets)

    def _mind_joined_labels(self, written: Labels, title: str, is_text: bool, source: str) -> None:
        if label := multilabel.joined_label(written.texts, title, is_text=is_text):
            taken, remedy = ("text", "labels='text'") if is_text else ("class", "classes=[...]")
            problem = f"labels such as {shown(label)} are read as one {taken} each."
            report("ambiguous", [source], f"{problem} {_MULTI} If not, pass {remedy}.")

    def _mind_several_labels(self, written: Labels, are_found: bool, source: str) -> None:
        if are_found and (made := multilabel.made_of_others(self.classes)):
            problem = f"{shown(made[0])} is one class, though each word is too. Part rows alike"
            report("ambiguous", [source], f"{problem}, by spaces or bars, or pass classes=[...].")
        elif are_found and not self.classes:
            report("annotation", [source], "no row has a class. Add them, or drop labels='multi'.")
        elif all(row.sum() < 2 for row in self.targets):
            rows = set(zip(self.images, written.texts, strict=True))
            joinable = [source] if len(rows) > len(dict(rows)) else []
            problem = "an image has several rows, and each is a sample with only its own class."
            report("ambiguous", joinable, f"{problem} Join them, as in 'a.jpg,cat|dog'.")

    def _targets(
        self, written: Labels, kind: str | None, classes: Sequence[str] | None, resolver: Resolver
    ) -> Packed:
        self._target_follows_image = False
        if not written.texts or (kind is None and not any(written.texts)):
            return Numbers(np.full(len(written.texts), None))
        if kind == "multi":
            rows, names = written.as_several_classes(classes)
            self._name_classes(names)
            return rows
        if kind != "text":
            written.require_all()
        if kind is None and classes is not None and written.texts[0] in classes:
            kind = "class"
        kind = kind or written.guess_kind()
        if kind == "mask":
            self._target_follows_image = True
            return Paths(map(resolver.resolve, written.texts))
        if kind == "class" or (kind == "text" and classes is not None):
            numbers, classes = written.as_classes(classes)
        elif kind == "text":
            return written.texts
        else:
            numbers = written.as_numbers(kind)
        self._name_classes(_numbered_classes(np.asarray(numbers)) if classes is None else classes)
        return numbers

    def _sample(self, index: int) -> tuple[Any, Any]:
        path, label = self.samples[index]
        return self._image(path), Mask(label) if self._target_follows_image else label


def _check_arguments(labels: Any, columns: Any, delimiter: Any) -> None:
    if labels is not None and labels not in KINDS:
        raise ValueError(f"labels must be one of {KINDS}, not {labels!r}.")
    if columns is not None and (isinstance(columns, str | int) or not len(columns)):
        raise ValueError(f"columns takes the path's column, then the label's, not {columns!r}.")
    if labels == "multi" and columns is not None and len(columns) > 2:
        raise ValueError("labels='multi' takes one column. For one for each class, use 'float'.")
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, such as ',', not {delimiter!r}.")


def _read(rows: RowReader, resolver: Resolver) -> tuple[Paths, Labels]:
    paths, labels = Paths(), Labels()
    for line, path, label in rows:
        try:
            paths.append(resolver.resolve(path))
        except BadSample as error:
            raise BadSample(f"line {line}: {error.problem}") from None
        labels.append(line, label)
    return paths, labels


def _numbered_classes(labels: np.ndarray) -> list[str]:
    """Names for integer labels, so that `len(classes)` is the number of outputs to train."""
    if labels.ndim > 1 or labels.dtype.kind == "f" or labels.max() >= _MOST_NUMBERED_CLASSES:
        return []
    return [str(label) for label in range(labels.max() + 1)]


class Labels:
    """The labels as they were written, with their line numbers for messages."""

    def __init__(self) -> None:
        self.texts = Texts()
        self._lines = array("I")

    def append(self, line: int, text: str) -> None:
        self.texts.append(text)
        self._lines.append(line)

    def _fault(self, row: int, problem: str) -> BadSample:
        return BadSample(f"line {self._lines[row]}: the label {shown(self.texts[row])} {problem}")

    def require_all(self) -> None:
        for row, text in enumerate(self.texts):
            if not text:
                raise BadSample(
                    f"line {self._lines[row]}: the label is missing. Add it, or pass "
                    "labels='text' if it is meant to be empty, or columns=[0] to read only paths."
                )

    def guess_kind(self) -> str:
        """One of `KINDS`, or "number" for whichever of "int" and "float" fits."""
        if all(map(names_image, self.texts)):
            return "mask"
        numeric = sum(text.isdecimal() or bool(_words_of_numbers(text)) for text in self.texts)
        if 3 * numeric < 2 * len(self.texts):
            return "text"
        for row, text in enumerate(self.texts):
            if text.isdecimal() and text[0] != "0":
                continue
            words = _words_of_numbers(text)
            if not words:
                problem = "is no number, though most are. Mend it, or pass labels='text'."
            elif len(words) > 1:
                problem = "may be several numbers or text. Pass labels='int', 'float' or 'text'. "
                problem += _MULTI
            elif _LEADING_ZERO.fullmatch(words[0]):
                problem = "may be a number or a string of digits. Pass labels='int' or 'text'."
            else:
                continue
            raise self._fault(row, problem)
        return "number"

    def as_numbers(self, kind: str) -> Numbers:
        values, width = array("d"), 0
        for row, text in enumerate(self.texts):
            words = [text] if text.isdecimal() else _words_of_numbers(text)
            width = width or len(words)
            if not words or len(words) != width:
                raise self._fault(row, f"is not {max(width, 1)} number(s). Mend it. {_MULTI}")
            if "," in text and any(map(_THOUSANDS_OR_DECIMALS.fullmatch, words)):
                raise self._fault(row, "has a comma that may mark thousands. Use a point or none.")
            values.extend(float(word.replace(",", ".")) for word in words)
        numbers = np.asarray(values).reshape(-1, width)
        exact = (np.abs(numbers) < 2**53).all(1)
        if not exact.all():
            raise self._fault(int(exact.argmin()), "is too large. Pass labels='text' to keep it.")
        whole = (numbers == np.floor(numbers)).all(1)
        if kind == "int" and not whole.all():
            raise self._fault(int(whole.argmin()), "is not whole. Mend it, or pass labels='float'.")
        if kind == "number" and not whole.all():
            self._refuse_thousands_points(int(whole.argmin()))
        if kind != "float" and whole.all():
            numbers = numbers.astype(np.int64)
        return Numbers(numbers[:, 0] if width == 1 else numbers)

    def _refuse_thousands_points(self, row: int) -> None:
        if any("." not in text for text in self.texts) and all(map(_GROUPED.fullmatch, self.texts)):
            raise self._fault(
                row, "has a point that may mark thousands. Remove it, or pass labels='float'."
            )

    def as_classes(self, classes: Sequence[str] | None) -> tuple[Numbers, list[str]]:
        names = {text: class_name(text) for text in set(self.texts)}
        numbers = class_numbers(sorted(set(names.values())) if classes is None else classes)
        labels = np.fromiter((numbers.get(names[text], -1) for text in self.texts), np.int64)
        if (labels < 0).any():
            problem = f"is not in classes. Mend it, or add it there. {_MULTI}"
            raise self._fault(int(labels.argmin()), problem)
        return Numbers(labels), list(numbers)

    def as_several_classes(self, classes: Sequence[str] | None) -> tuple[Packed, list[str]]:
        names = multilabel.names_in(set(self.texts), set(classes or ()))
        used = set().union(*names.values())
        numbers = class_numbers(sorted(used) if classes is None else classes)
        if all(map(_CLASS_ID.fullmatch, used)) and (classes is None or used - numbers.keys()):
            count = max(map(int, used), default=-1) + 1 if classes is None else len(classes)
            classes = classes or list(map(str, range(count)))
            numbers = {name: int(name) for name in used if int(name) < count}
        classes = list(numbers if classes is None else classes)
        rows = multilabel.MultiHot(len(classes))
        for row, text in enumerate(self.texts):
            if not names[text] <= numbers.keys():
                raise self._fault(row, "has a class that is not in classes. Mend it, or add it.")
            rows.append(array("i", map(numbers.__getitem__, names[text])))
        return rows, classes


def _words_of_numbers(text: str) -> list[str]:
    """The numbers in a label that holds nothing else but perhaps a comment."""
    words = re.split(r"\s#", text, maxsplit=1)[0].replace("\u2212", "-").split()
    return words if all(map(_NUMBER.fullmatch, words)) else []
