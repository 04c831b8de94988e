"""SSD's augmentation on `tv_tensors`, in the manner of torchvision's references."""

import json

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2 as T


class Objects(torch.utils.data.Dataset):
    def __init__(self, root, transforms):
        self.root = root
        self.transforms = transforms
        with open(f"{root}/objects.json") as file:
            self.records = json.load(file)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, idx):
        record = self.records[idx]
        img = Image.open(f"{self.root}/images/{record['file_name']}").convert("RGB")
        target = {
            "boxes": tv_tensors.BoundingBoxes(
                record["boxes"], format="XYXY", canvas_size=(img.height, img.width)
            ),
            "labels": torch.tensor(record["labels"], dtype=torch.int64),
            "image_id": idx,
        }
        if self.transforms is not None:
            img, target = self.transforms(img, target)
        return img, target


def get_transform(train):
    transforms = []
    if train:
        transforms += [
            T.RandomPhotometricDistort(),
            T.RandomZoomOut(fill={tv_tensors.Mask: 0, "others": (123, 117, 104)}),
            T.RandomIoUCrop(),
            T.RandomHorizontalFlip(p=0.5),
        ]
    transforms += [
        T.Resize((64, 64)),
        T.ToImage(),
        T.ToDtype(torch.float, scale=True),
        T.SanitizeBoundingBoxes(),
        T.ToPureTensor(),
    ]
    return T.Compose(transforms)


def get_loader(root, train):
    return torch.utils.data.DataLoader(
        Objects(root, get_transform(train)),
        batch_size=8,
        collate_fn=lambda batch: tuple(zip(*batch, strict=True)),
    )
