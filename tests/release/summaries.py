"""Reduces each sample that a loader gives to a row of a few numbers, and compares such rows."""

from collections.abc import Mapping

import numpy as np

from tests.release.samples import fixed_bytes

# In levels of 255. Rounding every pixel anew moves a projection by 0.3 (one standard deviation),
# and the record's own rounding moves it by up to 0.5.
LEVELS = 2.5
_TOLERANCES = {
    # A mean of ids that rise by 1 or 2 a pixel, of which nearest sampling may decide a tie anew.
    "mask": 1.0,
    # Two decimals are recorded.
    "boxes": 0.02,
    "points": 0.02,
    "area": 0.02,
    "label": 0.02,
}


def rows_of(batches):
    """A row for each sample of `batches`, which are dicts of columns or lists of samples."""
    samples = []
    for batch in batches:
        if isinstance(batch, list):
            samples += [dict(_entries(sample)) for sample in batch]
        else:
            names, columns = zip(*_entries(batch), strict=True)
            samples += [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    return [{name: _summary(name, value) for name, value in row.items()} for row in samples]


def _entries(sample, prefix=""):
    for key, value in sample.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key} ")
        elif isinstance(value, tuple):
            for number, view in enumerate(value):
                yield f"{prefix}view {number} {key}", view
        else:
            yield prefix + key, value


def _kind(name):
    return name.rpartition(" ")[2]


def _summary(name, value):
    values = np.asarray(value, np.float64)
    if _kind(name) == "image":
        return ["x".join(map(str, values.shape)), *_rounded(_fingerprint(values * 255), 0)]
    if _kind(name) == "mask":
        height, width = values.shape
        return _rounded([values[: height // 2].mean(), values[:, : width // 2].mean()], 1)
    return _rounded(values.ravel(), 2)


def _fingerprint(levels):
    """The mean, and four projections on random signs.

    A change of d levels (root mean square), wherever it lies, moves each projection by about d.
    """
    signs = np.where(fixed_bytes("signs", 4, levels.size) & 1, 1, -1)
    return [levels.mean(), *signs @ (levels.ravel() - levels.mean()) / np.sqrt(levels.size)]


def _rounded(values, digits):
    rounded = (round(float(value), digits) for value in values)
    return [int(value) if value.is_integer() else value for value in rounded]


def as_table(rows):
    """The columns' names, and then each row's values."""
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def differences(rows, table, levels=LEVELS):
    """A line for each way in which `rows` depart from the recorded `table`."""
    names, *recorded = table
    if len(rows) != len(recorded) or any(list(row) != names for row in rows):
        return [f"{len(recorded)} rows of {names} became {[list(row) for row in rows]}"]
    tolerances = _TOLERANCES | {"image": levels}
    return [
        f"row {number}, {name}: {before} became {row[name]}"
        for number, (row, values) in enumerate(zip(rows, recorded, strict=True))
        for name, before in zip(names, values, strict=True)
        if not _agree(before, row[name], tolerances.get(_kind(name), 0))
    ]


def _agree(before, now, tolerance):
    return len(before) == len(now) and all(
        old == new if isinstance(old, str) else abs(old - new) <= tolerance
        for old, new in zip(before, now, strict=True)
    )
