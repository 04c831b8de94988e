"""Palette masks and classes of paired steps, in the manner of torchvision's references."""

import os
import random

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import functional as F


def pad_to(img, size, fill=0):
    width, height = img.size
    if min(width, height) >= size:
        return img
    return F.pad(img, (0, 0, max(size - width, 0), max(size - height, 0)), fill=fill)


class RandomResize:
    def __init__(self, smallest, largest):
        self.smallest, self.largest = smallest, largest

    def __call__(self, image, target):
        size = random.randint(self.smallest, self.largest)
        image = F.resize(image, size, antialias=True)
        return image, F.resize(target, size, interpolation=T.InterpolationMode.NEAREST)


class RandomHorizontalFlip:
    def __call__(self, image, target):
        if random.random() < 0.5:
            return F.hflip(image), F.hflip(target)
        return image, target


class RandomCrop:
    def __init__(self, size):
        self.size = size

    def __call__(self, image, target):
        image, target = pad_to(image, self.size), pad_to(target, self.size, fill=255)
        window = T.RandomCrop.get_params(image, (self.size, self.size))
        return F.crop(image, *window), F.crop(target, *window)


class CenterCrop:
    def __init__(self, size):
        self.size = size

    def __call__(self, image, target):
        return F.center_crop(image, self.size), F.center_crop(target, self.size)


class ToNormalizedTensors:
    def __call__(self, image, target):
        image = F.convert_image_dtype(F.pil_to_tensor(image), torch.float)
        image = F.normalize(image, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
        return image, torch.as_tensor(np.array(target), dtype=torch.int64)


class Voc(torch.utils.data.Dataset):
    def __init__(self, root, steps):
        self.root, self.steps = root, steps
        self.names = sorted(name[:-4] for name in os.listdir(os.path.join(root, "images")))

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        name = self.names[index]
        img = Image.open(os.path.join(self.root, "images", name + ".jpg")).convert("RGB")
        target = Image.open(os.path.join(self.root, "palette", name + ".png"))
        for step in self.steps:
            img, target = step(img, target)
        return img, target


def get_loader(root, train):
    if train:
        steps = [RandomResize(32, 128), RandomHorizontalFlip(), RandomCrop(60)]
    else:
        steps = [RandomResize(64, 64), CenterCrop(64)]
    dataset = Voc(root, [*steps, ToNormalizedTensors()])
    return torch.utils.data.DataLoader(dataset, batch_size=8)
