"""Datasets and probes for the loader's tests. Workers started by spawn import them from here."""

import gc
import multiprocessing
import os
import random
import threading
import time

import numpy as np
import PIL.Image
import torch
from torch.utils.data import IterableDataset, get_worker_info

import gpuaug
from gpuaug import transforms as T

AUGMENT = T.Compose([T.RandomCrop(8), T.RandomHorizontalFlip()])
NOISE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)


class Noise:
    """One noisy picture for every index, so that two batches are equal only if their draws are."""

    def __init__(self, count=12):
        self.count, self.fetched = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.fetched.append(index)
        return gpuaug.Image(NOISE), index, gpuaug.rng().random()


class Files:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return gpuaug.Image(self.paths[index]), index


class Calls:
    """A dataset made of a function."""

    def __init__(self, function, count=12):
        self.function, self.count = function, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.function(index)


def global_draws(index):
    return {"index": index, "draws": (torch.rand(2), random.random(), np.random.rand())}


class Stream(IterableDataset):
    """Gives the workers shards of unequal length."""

    def __init__(self, function, count):
        self.function, self.count = function, count

    def __iter__(self):
        info = get_worker_info()
        for index in range(self.count):
            if info is None or info.id == (index % 3 == 0) % info.num_workers:
                yield self.function(index)


def grey_files(folder, count, suffix="png", side=16):
    """Images whose every value is ten times their index, which even JPEG can keep exactly."""
    paths = [str(folder / f"{index}.{suffix}") for index in range(count)]
    for index, path in enumerate(paths):
        PIL.Image.fromarray(np.full((side, side, 3), 10 * index, np.uint8)).save(path, quality=100)
    return paths


def plain(value):
    """A batch as nested lists, with its types, so that `==` compares all of it."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    return type(value)(map(plain, value)) if type(value) in (list, tuple) else value


def run(loader):
    return [plain(batch) for batch in loader]


class Leftovers:
    """The threads, processes and descriptors that have appeared since this was made."""

    def __init__(self):
        gc.collect()
        self._before = self._present()

    @staticmethod
    def _present():
        links = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
        return {
            *(thread for thread in threading.enumerate() if thread.name.startswith("gpuaug")),
            *(f"process {child.pid}" for child in multiprocessing.active_children()),
            *(os.readlink(link) for link in links if os.path.lexists(link)),
        }

    def now(self):
        return self._present() - self._before

    def settled(self):
        """After a while for what has been told to end, on a busy machine."""
        deadline = time.monotonic() + 20
        while (found := self.now()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return found
