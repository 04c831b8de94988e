"""YOLO's label files: a row for each object, in fractions of its image."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Container, Sequence

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.datasets.detection import MOST_CLASSES
from gpuaug.datasets.findings import reading, report, shown
from gpuaug.datasets.packed import Blobs, Paths
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.text import lines_in, number, whole_number

FOR_POSES = "For poses, put kpt_shape, such as [17, 3], in the dataset's YAML file."
_FARTHEST = 1.5


class Labels:
    """The objects of all `sources`, of which "" has none.

    With `check`, each row's values after its class are passed to it, and kept in `values`.
    """

    def __init__(
        self,
        sources: Sequence[str],
        names: Container[int] | None,
        is_pose: bool,
        check: Callable[[list[float]], None] | None,
    ) -> None:
        self._names, self._is_pose, self._check = names or range(MOST_CLASSES), is_pose, check
        self.counts, self.ids, self.values, corners = array("q"), array("q"), Blobs(), array("d")
        contents = files.read_ahead(Paths(filter(None, sources)))
        outlines: dict[bool, str] = {}
        for source in sources:
            rows = []
            if source:
                with reading(source):
                    rows = self._rows(next(contents).result())
            self.counts.append(len(rows))
            for label, box, values in rows:
                self.ids.append(label)
                corners.extend(box)
                if check:
                    self.values.append(array("f", values))
                if len(values) > 5 and not is_pose:
                    outlines.setdefault(_may_be_pose(values), source)
        self.corners = np.array(corners).reshape(-1, 4)
        if list(outlines) == [True]:
            problem = f"the rows are read as polygons, but all look like poses. {FOR_POSES}"
            report("ambiguous", [outlines[True]], problem)

    def _rows(self, data: bytes) -> list[tuple[int, list[float], list[float]]]:
        """Each object's class, its xyxy box, and the values that follow the class."""
        rows: list[tuple[int, list[float], list[float]]] = []
        for line, text in lines_in(data):
            words = _words(text.partition("#")[0])
            if not words or (not rows and _is_title(text)):
                continue
            try:
                if (label := whole_number(words[0], "the class")) not in self._names:
                    problem = f"the class {label} has no name. Mend it, or add it to the names."
                    raise BadSample(problem)
                values = [number(word, "a coordinate") for word in words[1:]]
                rows.append((label, _corners(values[:4] if self._is_pose else values), values))
                if self._check:
                    self._check(values)
            except BadSample as error:
                raise BadSample(f"line {line}: {error.problem}") from None
        return rows


def check_pose(values: list[float], shape: tuple[int, int]) -> None:
    count, width = shape
    if len(values) not in (4, 4 + count * width):
        raise BadSample(
            f"there are {len(values) - 4} value(s) after the box, but kpt_shape {list(shape)} asks "
            f"for {count * width}. Mend the line, or the YAML file."
        )
    # A negative place marks a point that is absent.
    if max(places := [0, *values[4::width], *values[5::width]]) > _FARTHEST:
        raise _far_outside(places[1:])


def check_rotated(values: list[float]) -> None:
    if len(values) not in (4, 8):
        raise BadSample(
            f"there are {len(values)} value(s) after the class, but a rotated box has x and y for "
            "each of four corners. Mend the line, or drop rotated=True."
        )


def _may_be_pose(values: list[float]) -> bool:
    """Whether a box is followed by points that each end in a visibility."""
    return len(values) > 4 and len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}


def _is_title(text: str) -> bool:
    """Whether a line is a header, such as "class x y w h", with no coordinate in it."""
    return not re.search(r"(?<![A-Za-z_])\d", text)


def _words(text: str) -> list[str]:
    words = text.replace(";", " ").replace('"', " ").split()
    # Where spaces part the values, a comma inside one is a decimal comma.
    if len(words) < 5 or words[0].endswith(",") or "," in words:
        return " ".join(words).replace(",", " ").split()
    return words


def _corners(values: list[float]) -> list[float]:
    if len(values) in (4, 5):  # A detector's output ends with its confidence.
        x, y, width, height = values = values[:4]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        raise BadSample(
            f"there are {len(values)} value(s) after the class, but a box has 4 and a polygon has "
            f"pairs. Mend the line. {FOR_POSES}"
        )
    if max(map(abs, values)) > _FARTHEST:
        if _may_be_pose(values) and max(map(abs, values)) == 2:
            raise BadSample(f"this is a pose, whose points have a visibility. {FOR_POSES}")
        raise _far_outside(values)
    return corners


def _far_outside(values: list[float]) -> BadSample:
    return BadSample(
        f"{shown(values)} is far outside 0 to 1. Divide x by the image's width and y by its height."
    )
