"""`create_transform` with RandAugment, in the manner of vision transformers' training code."""

import csv

import torch
from PIL import Image
from timm.data import create_transform
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD


def build_transform(is_train, input_size=56):
    if not is_train:
        return create_transform(input_size, interpolation="bicubic", crop_pct=0.875)
    return create_transform(
        input_size=input_size,
        is_training=True,
        color_jitter=0.4,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
        re_count=1,
        mean=IMAGENET_DEFAULT_MEAN,
        std=IMAGENET_DEFAULT_STD,
    )


class Listed(torch.utils.data.Dataset):
    def __init__(self, root, transform):
        with open(f"{root}/classes.csv") as file:
            rows = list(csv.DictReader(file))
        self.samples = [(f"{root}/images/{r['image_id']}.jpg", int(r["label"])) for r in rows]
        self.transform = transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, target = self.samples[index]
        with Image.open(path) as file:
            img = file.convert("RGB")
        return self.transform(img), target


def get_loader(root, train):
    dataset = Listed(root, build_transform(train))
    sampler = torch.utils.data.SequentialSampler(dataset)
    return torch.utils.data.DataLoader(dataset, sampler=sampler, batch_size=8, drop_last=train)
