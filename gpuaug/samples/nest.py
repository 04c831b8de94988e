"""Takes apart and rebuilds the tuples, lists, dicts and dataclasses that a sample is made of."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from gpuaug.plan.rows import common

Path = tuple[Any, ...]
"""The keys, positions and field names that lead from a sample to one of its entries."""

SCALARS = frozenset({int, float, str, bool, bytes, type(None)})


def entries(node: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """The keys and values of a container, or None for anything else."""
    if isinstance(node, tuple | list):
        return range(len(node)), node
    if isinstance(node, Mapping):
        return list(node), list(node.values())
    if hasattr(type(node), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(node)]
        return names, [getattr(node, name) for name in names]
    return None


def transposed(containers: Sequence[Any]) -> tuple[Sequence[Any], Iterable[Sequence[Any]]]:
    """The keys that `containers` must share, and all their entries under each."""
    first = containers[0]
    if isinstance(first, tuple | list):
        places = range(common(list(map(len, containers))))
        return places, [[container[place] for container in containers] for place in places]
    keys, values = zip(*map(entries, containers), strict=True)
    return common(list(map(tuple, keys))), zip(*values, strict=True)


def emptied(containers: Sequence[Any], keys: Sequence[Any]) -> list[Any]:
    """What `rebuild` needs of each, with None for every entry."""
    if type(containers[0]) in (tuple, list, dict):
        return [type(containers[0])()] * len(containers)
    return [rebuild(container, keys, [None] * len(keys)) for container in containers]


def rebuild(like: Any, keys: Sequence[Any], values: list[Any]) -> Any:
    """A container of `like`'s type that holds `values`."""
    kind = type(like)
    if kind is tuple or isinstance(like, list):
        return tuple(values) if kind is tuple else values
    if isinstance(like, tuple):
        return kind(*values) if hasattr(like, "_fields") else tuple(values)
    if isinstance(like, Mapping):
        items = dict(zip(keys, values, strict=True))
        if kind is dict or not isinstance(like, MutableMapping):
            return items
        clone = copy.copy(like)
        clone.update(items)
        return clone
    # A copy skips __post_init__, whose checks are written for one sample's values.
    instance = copy.copy(like)
    for name, value in zip(keys, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance


def position_of(key: Any, node: Any, keys: Sequence[Any]) -> int | None:
    """Where the entry with this key, field name or position is; None if there is none."""
    if isinstance(node, tuple) and isinstance(key, str):
        keys = getattr(node, "_fields", ())
    elif isinstance(key, int) and not isinstance(node, Mapping):
        return key % len(keys) if -len(keys) <= key < len(keys) else None
    return keys.index(key) if key in keys else None


def replace(node: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """`node` with `change` applied to each entry that is an instance of `kind`."""
    if isinstance(node, kind):
        return change(node)
    found = None if type(node) in SCALARS else entries(node)
    if found is None:
        return node
    keys, values = found
    changed = [replace(value, kind, change) for value in values]
    if all(new is old for new, old in zip(changed, values, strict=True)):
        return node
    return rebuild(node, keys, changed)


def ends(node: Any, path: Path = (), stop: Any = None) -> Iterator[tuple[Path, Any]]:
    """Each entry that is no container, or at which the function `stop` is true."""
    found = None if type(node) in SCALARS or (stop and stop(node)) else entries(node)
    if found is None:
        yield path, node
    for key, entry in zip(*found or (), strict=True):
        yield from ends(entry, (*path, key), stop)


def describe(path: Path) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in path)
