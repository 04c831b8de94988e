"""Callable classes on a dict with points, in the manner of PyTorch's tutorial on datasets."""

import json
import os

import numpy as np
import torch
from skimage import io, transform
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class Landmarks(Dataset):
    def __init__(self, root_dir, transform=None):
        self.root_dir, self.transform = root_dir, transform
        with open(os.path.join(root_dir, "objects.json")) as file:
            self.records = json.load(file)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, idx):
        record = self.records[idx]
        image = io.imread(os.path.join(self.root_dir, "images", record["file_name"]))
        sample = {"image": image, "landmarks": np.float64(record["points"])}
        return self.transform(sample) if self.transform else sample


class Rescale:
    def __init__(self, short_side):
        self.short_side = short_side

    def __call__(self, sample):
        h, w = sample["image"].shape[:2]
        new_h, new_w = (int(side * self.short_side / min(h, w)) for side in (h, w))
        img = transform.resize(sample["image"], (new_h, new_w))
        return {"image": img, "landmarks": sample["landmarks"] * [new_w / w, new_h / h]}


class Crop:
    def __init__(self, size, at_random):
        self.size, self.at_random = size, at_random

    def __call__(self, sample):
        h, w = sample["image"].shape[:2]
        top = np.random.randint(0, h - self.size + 1) if self.at_random else 0
        left = np.random.randint(0, w - self.size + 1) if self.at_random else 0
        image = sample["image"][top : top + self.size, left : left + self.size]
        return {"image": image, "landmarks": sample["landmarks"] - [left, top]}


class ToTensor:
    def __call__(self, sample):
        image = sample["image"].transpose((2, 0, 1))
        return {"image": torch.from_numpy(image), "landmarks": torch.tensor(sample["landmarks"])}


def get_loader(root, train):
    steps = transforms.Compose([Rescale(64), Crop(56, train), ToTensor()])
    return DataLoader(Landmarks(root, transform=steps), batch_size=8, num_workers=0)
