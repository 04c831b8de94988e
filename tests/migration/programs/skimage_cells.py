"""Grey images standardised one by one, in the manner of microscopy code."""

from pathlib import Path

import numpy as np
import torch
from skimage import exposure, filters, img_as_float
from skimage.color import rgb2gray
from skimage.io import imread
from skimage.transform import AffineTransform, warp
from torchvision.transforms import ToTensor


class Cells(torch.utils.data.Dataset):
    def __init__(self, root, augment):
        self.images = sorted(Path(root, "images").iterdir())
        self.masks = sorted(Path(root, "labels").iterdir())
        self.augment = augment
        self.to_tensor = ToTensor()

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = rgb2gray(img_as_float(imread(self.images[index])))
        mask = imread(self.masks[index])
        image = np.pad(image, 8, mode="reflect")
        mask = np.pad(mask, 8, mode="reflect")

        if self.augment:
            tform = AffineTransform(
                scale=np.random.uniform(0.9, 1.1),
                rotation=np.deg2rad(np.random.uniform(-15, 15)),
                translation=np.random.uniform(-4, 4, 2),
            )
            image = warp(image, tform.inverse, mode="reflect")
            mask = warp(mask, tform.inverse, order=0, mode="reflect", preserve_range=True)
            image = exposure.adjust_gamma(image, np.random.uniform(0.7, 1.4))
            image = filters.gaussian(image, sigma=np.random.uniform(0.3, 1.5))
        image, mask = image[:72, :72], mask[:72, :72]

        image = np.clip(image, 0.05, 0.95)
        image = (image - image.mean()) / (image.std() + 1e-8)
        return self.to_tensor(image.astype(np.float32)), torch.from_numpy(mask.astype(np.int64))


def get_loader(root, train):
    return torch.utils.data.DataLoader(Cells(root, train), batch_size=8)
