"""Saves and restores the generators that a sampler may draw from."""

from __future__ import annotations

import base64
import json
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from gpuaug.plan.draws import Draws


class Source(NamedTuple):
    """A generator, whose state is read and written as bytes. Only global ones have a `seed`."""

    read: Callable[[], bytes]
    write: Callable[[bytes], object]
    seed: Callable[[int], object] | None = None


def torch_source(generator: torch.Generator) -> Source:
    return Source(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


def _set_python_state(state: bytes) -> None:
    version, words, spare = json.loads(state)
    random.setstate((version, tuple(words), spare))


GLOBAL_SOURCES = {
    "torch": torch_source(torch.default_generator)._replace(
        seed=torch.default_generator.manual_seed
    ),
    "python": Source(
        lambda: json.dumps(random.getstate()).encode(), _set_python_state, random.seed
    ),
    "numpy": Source(
        lambda: json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist).encode(),
        lambda state: np.random.set_state(json.loads(state)),
        lambda seed: np.random.seed(seed % 2**32),
    ),
}


def as_text(state: bytes) -> str:
    return base64.b64encode(zlib.compress(state)).decode()


def restore(sources: Mapping[str, Source], saved: Mapping[str, str]) -> None:
    for name in saved.keys() & sources.keys():
        sources[name].write(zlib.decompress(base64.b64decode(saved[name])))


@contextmanager
def preserved(sources: Iterable[Source]) -> Iterator[None]:
    """Put the generators back as they were after a block."""
    states = [(source, source.read()) for source in sources]
    try:
        yield
    finally:
        for source, state in states:
            source.write(state)


@contextmanager
def repeatable(
    sources: Mapping[str, Source], record: dict[str, str], key: bytes | None
) -> Iterator[None]:
    """Run a block from the states in `record`, and add to it those that the block drew from.

    With a `key`, global generators are seeded from that instead. A global generator that was set
    for the block is put back after it, since it is the user's.
    """
    borrowed = [n for n, one in sources.items() if one.seed and (key is not None or n in record)]
    with preserved(map(sources.__getitem__, borrowed)):
        for name, source in sources.items():
            if source.seed and key is not None:
                source.seed(Draws(key + name.encode()).seed())
        restore(sources, record)
        before = {name: source.read() for name, source in sources.items() if name not in borrowed}
        yield
        for name, state in before.items():
            if sources[name].read() != state:
                record[name] = as_text(state)
