"""Generated inputs. The records depend on every number here, so add to them and change none."""

import hashlib

import numpy as np
import torch

import gpuaug

SIZES = (48, 64), (57, 45), (52, 52)
_OF_DETECTION = "image", "boxes", "labels"


def fixed_bytes(name, *shape):
    """Noise that no library's generator can change."""
    data = hashlib.shake_128(name.encode()).digest(int(np.prod(shape)))
    return np.frombuffer(data, np.uint8).reshape(shape)


def pixels(index, size):
    """Waves show a change of colour, and their grain shows one of blur or of place."""
    y, x = np.indices(size)
    waves = [abs(((c + 3) * x + (7 - 2 * c) * y + 37 * index) % 240 - 120) for c in range(3)]
    grain = fixed_bytes(f"grain {index}", *size, 3) // 3
    return (np.stack(waves, axis=-1) + grain + (45, 25, 10)).astype(np.uint8)


def picture(index, size):
    return {"image": gpuaug.Image(pixels(index, size))}


def grey_picture(index, size):
    return {"image": gpuaug.Image(pixels(index, size)[..., 0])}


def labelled(index, size):
    return picture(index, size) | {"label": index % 4}


def segmented(index, size):
    y, x = np.indices(size)
    return picture(index, size) | {"mask": gpuaug.Mask((x + 2 * y + 1).astype(np.uint8))}


def with_points(index, size):
    return picture(index, size) | {"points": gpuaug.Keypoints([[11.3, 17.9]])}


def scene(index, size):
    return segmented(index, size) | {
        "boxes": gpuaug.Boxes([[1.3, 2.1, 12.6, 15.7], [17.2, 14.4, 41.9, 43.3]]),
        "labels": [1, 2],
        "area": [100.0, 500.0],
        "points": gpuaug.Keypoints([[11.3, 17.9, 1], [37.7, 29.2, 2]], flip_pairs=[(0, 1)]),
    }


def with_boxes(index, size):
    return {key: value for key, value in scene(index, size).items() if key in _OF_DETECTION}


def with_rotated_boxes(index, size):
    rows = [[20.3, 18.1, 12.6, 7.7, 25.0], [38.2, 34.4, 11.9, 9.3, -70.0]]
    return picture(index, size) | {
        "boxes": gpuaug.Boxes(rows, format="cxcywhr", min_visibility=0.3)
    }


def grouped(index, size):
    others = {name: gpuaug.Group(with_points(index, size)) for name in ("second", "third")}
    return with_points(index, size) | others


class Samples(torch.utils.data.Dataset):
    """`count` samples that `make` makes, each passed through `steps` in `__getitem__`."""

    def __init__(self, make, count, *steps, sizes=SIZES):
        self.make, self.count, self.steps, self.sizes = make, count, steps, sizes

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        sample = self.make(index, self.sizes[index % len(self.sizes)])
        for step in self.steps:
            sample = step(sample)
        return sample


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.samples[index] for index in range(first, len(self.samples), step))
