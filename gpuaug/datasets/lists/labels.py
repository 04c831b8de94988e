"""Decides what a list file's labels are, and packs them."""

from __future__ import annotations

import re
from array import array
from collections.abc import Sequence

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.datasets.base import class_name, class_numbers
from gpuaug.datasets.findings import shown
from gpuaug.datasets.lists.cells import names_image
from gpuaug.datasets.packed import Numbers, Texts

KINDS = ("int", "float", "class", "text", "mask")

_NUMBER = re.compile(r"[+-]?(?:\d++[.,]?\d*+|\.\d++)(?:[eE][+-]?\d++)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[+-]?(?:\d{1,3}|[1-9]\d{0,2}\.\d{3})")
_LEADING_ZERO = re.compile(r"0\d+")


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
                problem = "may be several numbers or text. Pass labels='int', 'float' or 'text'."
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
                raise self._fault(row, f"is not {max(width, 1)} number(s). Mend it.")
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
            raise self._fault(int(labels.argmin()), "is not in classes. Mend it, or add it there.")
        return Numbers(labels), list(numbers)


def _words_of_numbers(text: str) -> list[str]:
    """The numbers in a label that holds nothing else but perhaps a comment."""
    words = re.split(r"\s#", text, maxsplit=1)[0].replace("\u2212", "-").split()
    return words if all(map(_NUMBER.fullmatch, words)) else []
