"""Masks of shape (H, W, 1) and scaling by the maximum, in the manner of saliency networks."""

import glob
import random

import numpy as np
import torch
from skimage import color, io, transform
from torch.utils.data import DataLoader, Dataset


class Salient(Dataset):
    def __init__(self, img_name_list, lbl_name_list, train):
        self.image_name_list, self.label_name_list = img_name_list, lbl_name_list
        self.train = train

    def __len__(self):
        return len(self.image_name_list)

    def __getitem__(self, idx):
        image = io.imread(self.image_name_list[idx])
        label = io.imread(self.label_name_list[idx])
        if len(image.shape) == 2:
            image = color.gray2rgb(image)
        if len(label.shape) == 3:
            label = label[:, :, 0]
        label = label[:, :, np.newaxis]

        image = transform.resize(image, (64, 64), mode="constant")
        label = transform.resize(label, (64, 64), mode="constant", order=0, preserve_range=True)
        if self.train:
            if random.random() >= 0.5:
                image, label = image[::-1], label[::-1]
            top, left = np.random.randint(0, 8), np.random.randint(0, 8)
            image = image[top : top + 56, left : left + 56]
            label = label[top : top + 56, left : left + 56]

        image = image / np.max(image)
        image = (image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        label = label / 255.0
        image, label = image.transpose((2, 0, 1)).copy(), label.transpose((2, 0, 1)).copy()
        return {"imidx": idx, "image": torch.from_numpy(image), "label": torch.from_numpy(label)}


def get_loader(root, train):
    images, labels = sorted(glob.glob(f"{root}/images/*")), sorted(glob.glob(f"{root}/binary/*"))
    return DataLoader(Salient(images, labels, train), batch_size=8)
