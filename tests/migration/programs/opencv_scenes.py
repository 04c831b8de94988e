"""Scale, turn, flip, pad and crop by hand, in the manner of PSPNet's ports."""

import os
import random

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

cv2.ocl.setUseOpenCL(False)

MEAN = [0.485 * 255, 0.456 * 255, 0.406 * 255]
STD = [0.229 * 255, 0.224 * 255, 0.225 * 255]
IGNORE = 255


def random_scale(image, label):
    scale = 0.5 + 1.5 * random.random()
    image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR)
    label = cv2.resize(label, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
    return image, label


def random_rotate(image, label):
    h, w = label.shape
    matrix = cv2.getRotationMatrix2D((w / 2, h / 2), random.uniform(-10, 10), 1)
    image = cv2.warpAffine(
        image,
        matrix,
        (w, h),
        flags=cv2.INTER_LINEAR,
        borderMode=cv2.BORDER_CONSTANT,
        borderValue=MEAN,
    )
    label = cv2.warpAffine(label, matrix, (w, h), flags=cv2.INTER_NEAREST, borderValue=IGNORE)
    return image, label


def crop(image, label, size, at_random):
    h, w = label.shape
    pad_h, pad_w = max(size - h, 0), max(size - w, 0)
    if pad_h > 0 or pad_w > 0:
        sides = (pad_h // 2, pad_h - pad_h // 2, pad_w // 2, pad_w - pad_w // 2)
        image = cv2.copyMakeBorder(image, *sides, cv2.BORDER_CONSTANT, value=MEAN)
        label = cv2.copyMakeBorder(label, *sides, cv2.BORDER_CONSTANT, value=IGNORE)
    h, w = label.shape
    top = random.randint(0, h - size) if at_random else (h - size) // 2
    left = random.randint(0, w - size) if at_random else (w - size) // 2
    return image[top : top + size, left : left + size], label[top : top + size, left : left + size]


class Scenes(Dataset):
    def __init__(self, root, train):
        names = sorted(name[:-4] for name in os.listdir(f"{root}/images"))
        self.files = [(f"{root}/images/{n}.jpg", f"{root}/labels/{n}.png") for n in names]
        self.train = train

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image_path, label_path = self.files[index]
        image = cv2.cvtColor(cv2.imread(image_path, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)
        image = image.astype(np.float32)
        label = cv2.imread(label_path, cv2.IMREAD_GRAYSCALE)
        if image.shape[:2] != label.shape:
            raise RuntimeError(f"{image_path} and {label_path} differ in shape")
        if self.train:
            image, label = random_scale(image, label)
            if random.random() < 0.5:
                image, label = random_rotate(image, label)
            if random.random() < 0.5:
                image, label = cv2.flip(image, 1), cv2.flip(label, 1)
        image, label = crop(image, label, 73, self.train)
        image = (image - MEAN) / STD
        return torch.from_numpy(image.transpose((2, 0, 1))).float(), torch.from_numpy(label).long()


def get_loader(root, train):
    return DataLoader(Scenes(root, train), batch_size=8)
