"""Steps on a dict of Pillow images, in the manner of DeepLab's ports."""

import os
import random

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class RandomHorizontalFlip:
    def __call__(self, sample):
        img, mask = sample["image"], sample["label"]
        if random.random() < 0.5:
            img = img.transpose(Image.FLIP_LEFT_RIGHT)
            mask = mask.transpose(Image.FLIP_LEFT_RIGHT)
        return {"image": img, "label": mask}


class RandomScaleCrop:
    def __init__(self, base_size, crop_size, fill=255):
        self.base_size, self.crop_size, self.fill = base_size, crop_size, fill

    def __call__(self, sample):
        img, mask = sample["image"], sample["label"]
        short = random.randint(self.base_size // 2, self.base_size * 2)
        w, h = img.size
        ow, oh = (short, int(h * short / w)) if h > w else (int(w * short / h), short)
        img = img.resize((ow, oh), Image.BILINEAR)
        mask = mask.resize((ow, oh), Image.NEAREST)
        if short < self.crop_size:
            border = (0, 0, max(self.crop_size - ow, 0), max(self.crop_size - oh, 0))
            img = ImageOps.expand(img, border=border, fill=0)
            mask = ImageOps.expand(mask, border=border, fill=self.fill)
        w, h = img.size
        x, y = random.randint(0, w - self.crop_size), random.randint(0, h - self.crop_size)
        box = (x, y, x + self.crop_size, y + self.crop_size)
        return {"image": img.crop(box), "label": mask.crop(box)}


class RandomGaussianBlur:
    def __call__(self, sample):
        if random.random() < 0.5:
            sample["image"] = sample["image"].filter(ImageFilter.GaussianBlur(random.random()))
        return sample


class FixedResize:
    def __call__(self, sample):
        img, mask = sample["image"], sample["label"]
        assert img.size == mask.size
        size = (64, 64)
        return {
            "image": img.resize(size, Image.BILINEAR),
            "label": mask.resize(size, Image.NEAREST),
        }


class Normalize:
    def __init__(self, mean, std):
        self.mean, self.std = mean, std

    def __call__(self, sample):
        img = np.array(sample["image"]).astype(np.float32)
        mask = np.array(sample["label"]).astype(np.float32)
        img /= 255.0
        img -= self.mean
        img /= self.std
        return {"image": img, "label": mask}


class ToTensor:
    def __call__(self, sample):
        img = torch.from_numpy(sample["image"].transpose((2, 0, 1))).float()
        mask = torch.from_numpy(sample["label"]).float()
        return {"image": img, "label": mask}


class Segmentation(Dataset):
    def __init__(self, root, train):
        self.root = root
        self.ids = sorted(name[:-4] for name in os.listdir(f"{root}/images"))
        steps = [RandomHorizontalFlip(), RandomScaleCrop(64, 60), RandomGaussianBlur()]
        normalize = Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
        steps = [*(steps if train else [FixedResize()]), normalize, ToTensor()]
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        img = Image.open(f"{self.root}/images/{self.ids[index]}.jpg").convert("RGB")
        target = Image.open(f"{self.root}/palette/{self.ids[index]}.png")
        return self.transform({"image": img, "label": target})


def get_loader(root, train):
    return DataLoader(Segmentation(root, train), batch_size=8)
