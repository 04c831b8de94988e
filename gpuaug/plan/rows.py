"""Work on many samples at once, as the rows of a table.

In an operation, a field that is an array has an entry for each row. Any other is for all of them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

Rows = np.ndarray
"""Positions in a table, in rising order."""


class Unalike(Exception):
    """These rows cannot share a table. Those with equal `kinds` may."""

    def __init__(self, kinds: Sequence[Hashable]) -> None:
        self.kinds = kinds


def common(kinds: Sequence[T]) -> T:
    """What all rows must agree on, given for each. If they do not, their table is split."""
    if kinds.count(kinds[0]) < len(kinds):
        raise Unalike(kinds)
    return kinds[0]


def groups(kinds: Iterable[T]) -> dict[T, list[int]]:
    """The positions of each kind."""
    kinds, found = list(kinds), dict[T, list[int]]()
    if kinds and kinds.count(kinds[0]) == len(kinds):
        return {kinds[0]: list(range(len(kinds)))}
    for position, kind in enumerate(kinds):
        found.setdefault(kind, []).append(position)
    return found


def in_tables(
    rows: list[int], attempt: Callable[[list[int]], T], fail: Callable[[int, Exception], None]
) -> list[T]:
    """`attempt` on all `rows` at once or, where that raises, on as few parts as it takes.

    An error is pinned on its row by halving, so code that works on tables simply raises. What it
    says needs to be right only for a table of one row.
    """
    results, pending = [], [rows] if rows else []
    while pending:
        rows = pending.pop()
        try:
            results.append(attempt(rows))
        except Exception as error:
            # A step that only some rows take gives kinds for those alone, which halving parts.
            if isinstance(error, Unalike) and len(error.kinds) == len(rows):
                pending += [picked(rows, alike) for alike in groups(error.kinds).values()][::-1]
            elif len(rows) == 1:
                fail(rows[0], error)
            else:
                pending += rows[len(rows) // 2 :], rows[: len(rows) // 2]
    return results


def picked(values: Sequence[T], positions: Iterable[int] | np.ndarray) -> list[T]:
    positions = positions.tolist() if isinstance(positions, np.ndarray) else positions
    return [values[position] for position in positions]


def take(op: T, positions: Any) -> T:
    """An operation for some of its rows."""
    value: Any = op
    if isinstance(value, np.ndarray):
        return value[positions]
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        return kind(*(take(field, positions) for field in vars(value).values()))
    if hasattr(value, "_fields"):
        return value._make(take(field, positions) for field in value)
    return op


def objects(values: Sequence[Any]) -> np.ndarray:
    """A field whose entries are anything but numbers."""
    return np.fromiter(values, object, len(values))
