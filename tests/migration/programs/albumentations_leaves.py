"""Classes from a data frame, in the manner of competition notebooks."""

import cv2
import pandas as pd
import torch
from albumentations import (
    CenterCrop,
    CoarseDropout,
    Compose,
    HorizontalFlip,
    HueSaturationValue,
    Normalize,
    RandomBrightnessContrast,
    RandomResizedCrop,
    ShiftScaleRotate,
    SmallestMaxSize,
    Transpose,
)
from albumentations.pytorch import ToTensorV2

CFG = {"img_size": 56, "batch_size": 8}


def get_img(path):
    im_bgr = cv2.imread(path)
    if im_bgr is None:
        raise FileNotFoundError(path)
    return im_bgr[:, :, ::-1]


class Leaves(torch.utils.data.Dataset):
    def __init__(self, df, data_root, transforms=None):
        self.df = df.reset_index(drop=True).copy()
        self.data_root = data_root
        self.transforms = transforms

    def __len__(self):
        return self.df.shape[0]

    def __getitem__(self, index):
        row = self.df.iloc[index]
        img = get_img("{}/{}.jpg".format(self.data_root, row["image_id"]))
        if self.transforms:
            img = self.transforms(image=img)["image"]
        return {"image": img.float(), "target": torch.tensor(row["label"]).long()}


def get_transforms(train):
    size = CFG["img_size"]
    normalize = Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225], p=1.0)
    if not train:
        return Compose([SmallestMaxSize(64), CenterCrop(size, size), normalize, ToTensorV2()])
    return Compose(
        [
            RandomResizedCrop((size, size)),
            Transpose(p=0.5),
            HorizontalFlip(p=0.5),
            ShiftScaleRotate(p=0.5),
            HueSaturationValue(10, 20, 20, p=0.5),
            RandomBrightnessContrast((-0.1, 0.1), (-0.1, 0.1), p=0.5),
            normalize,
            CoarseDropout(p=0.5),
            ToTensorV2(p=1.0),
        ],
        p=1.0,
    )


def get_loader(root, train):
    dataset = Leaves(pd.read_csv(f"{root}/classes.csv"), f"{root}/images", get_transforms(train))
    return torch.utils.data.DataLoader(dataset, batch_size=CFG["batch_size"], drop_last=False)
