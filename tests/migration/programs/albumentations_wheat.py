"""Boxes from a CSV file for Faster R-CNN, in the manner of competition notebooks."""

import albumentations as A
import cv2
import numpy as np
import pandas as pd
import torch
from albumentations.pytorch.transforms import ToTensorV2
from torch.utils.data import DataLoader, Dataset


class Wheat(Dataset):
    def __init__(self, dataframe, image_dir, transforms=None):
        super().__init__()
        self.image_ids = dataframe["image_id"].unique()
        self.df = dataframe
        self.image_dir = image_dir
        self.transforms = transforms

    def __len__(self):
        return self.image_ids.shape[0]

    def __getitem__(self, index):
        image_id = self.image_ids[index]
        records = self.df[self.df["image_id"] == image_id]

        image = cv2.imread(f"{self.image_dir}/{image_id}.jpg", cv2.IMREAD_COLOR)
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB).astype(np.float32)
        image /= 255.0

        boxes = records[["x", "y", "w", "h"]].to_numpy(dtype=np.float32, copy=True)
        boxes[:, 2:] += boxes[:, :2]
        sample = self.transforms(image=image, bboxes=boxes, labels=records["label"].tolist())

        boxes = torch.tensor(sample["bboxes"], dtype=torch.float32).reshape(-1, 4)
        target = {
            "boxes": boxes,
            "labels": torch.tensor(sample["labels"], dtype=torch.int64),
            "area": (boxes[:, 3] - boxes[:, 1]) * (boxes[:, 2] - boxes[:, 0]),
            "image_id": torch.tensor([index]),
        }
        return sample["image"], target, image_id


def get_transform(train):
    boxes = A.BboxParams("pascal_voc", label_fields=["labels"], min_area=16, min_visibility=0.3)
    if not train:
        return A.Compose([A.CenterCrop(60, 60), A.Resize(64, 64), ToTensorV2(p=1.0)], boxes)
    return A.Compose(
        [
            A.RandomSizedCrop(min_max_height=(48, 64), size=(64, 64), p=0.5),
            A.RandomBrightnessContrast(brightness_limit=0.2, contrast_limit=0.2, p=0.9),
            A.ToGray(p=0.05),
            A.HorizontalFlip(p=0.5),
            A.VerticalFlip(p=0.5),
            A.Resize(height=64, width=64, p=1),
            ToTensorV2(p=1.0),
        ],
        bbox_params=boxes,
    )


def collate_fn(batch):
    return tuple(zip(*batch, strict=True))


def get_loader(root, train):
    dataset = Wheat(pd.read_csv(f"{root}/boxes.csv"), f"{root}/images", get_transform(train))
    return DataLoader(dataset, batch_size=8, shuffle=False, collate_fn=collate_fn)
