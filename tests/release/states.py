"""Loaders whose saved states are recorded. Add loaders, and change none that has a record."""

import random
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import torch

import gpuaug
from gpuaug.cli import main
from tests.release.programs import CROP, as_second_rank, loader_of, numbered
from tests.release.samples import Samples, Stream, pixels
from tests.release.summaries import as_table, rows_of

SAMPLES = Samples(numbered, 10)


class GloballyShuffled:
    """A sampler of a user's own, which only the global generators' states can replay."""

    def __len__(self):
        return len(SAMPLES)

    def __iter__(self):
        order = np.random.permutation(len(self))[torch.randperm(len(self))].tolist()
        return iter(sorted(order, key=lambda _: random.random()))


class Run(NamedTuple):
    """A loader's options under a seed, and what it gives before and after its state is saved.

    `batches` are those taken of its second epoch, or None if it is saved before that begins.
    """

    options: Callable[[int], dict]
    batches: int | None = 1
    passes_after: int = 2

    def loader(self, seed):
        return loader_of(**{"dataset": SAMPLES, "transform": CROP} | self.options(seed))

    def rest(self, loader, first):
        later = (batch for _ in range(self.passes_after - 1) for batch in loader)
        return rows_of([*first, *later])


def _shuffled(seed):
    return {"shuffle": True, "seed": seed}


def _with_generator(seed):
    return _shuffled(None) | {"generator": torch.Generator().manual_seed(seed)}


RUNS = {
    "within an epoch": Run(_shuffled),
    "at the last batch": Run(_shuffled, batches=3),
    "between epochs": Run(_shuffled, batches=None),
    "with no seed": Run(lambda _: _shuffled(None), passes_after=1),
    "with a generator": Run(_with_generator),
    "with a generator, between epochs": Run(_with_generator, batches=None),
    "with a user's sampler": Run(
        lambda _: {"sampler": GloballyShuffled(), "seed": None}, passes_after=1
    ),
    "as the second rank": Run(lambda seed: {"sampler": as_second_rank(), "seed": seed}, 1, 1),
    "of a stream": Run(lambda seed: {"dataset": Stream(SAMPLES), "seed": seed}),
}


def over_shards(folder):
    """A shuffled pass, whose order is that of the blocks."""
    shards = gpuaug.datasets.Shards(
        folder, transform=lambda sample: {"image": sample["png"], "index": sample["cls"]}
    )
    return Run(lambda seed: _shuffled(seed) | {"dataset": shards})


def pack_shards(folder):
    with tempfile.TemporaryDirectory() as source:
        for index in range(10):
            (path := Path(source, "abc"[index % 3], f"{index}.png")).parent.mkdir(exist_ok=True)
            PIL.Image.fromarray(pixels(index, (24, 24))).save(path)
        assert not main(["pack", source, str(folder)])


def interrupt(run):
    """A state, and what the same loader went on to give."""
    with run.loader(seed=7) as loader:
        list(loader)
        loader.set_epoch(1)
        rest = loader if run.batches is None else iter(loader)
        if run.batches:
            list(islice(rest, run.batches))
        return {"state": loader.state_dict(), "rest": as_table(run.rest(loader, rest))}


def resume(run, state):
    # With another seed, so that the order and the draws can come only from the state.
    with run.loader(seed=8) as loader:
        loader.load_state_dict(state)
        return run.rest(loader, loader)
