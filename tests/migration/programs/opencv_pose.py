"""One affine crop about a person, in the manner of top-down pose estimators."""

import json
import random

import cv2
import numpy as np
import torch
import torchvision.transforms as transforms


class Joints(torch.utils.data.Dataset):
    def __init__(self, root, is_train, transform=None):
        self.root, self.is_train, self.transform = root, is_train, transform
        self.image_size = (48, 64)
        with open(f"{root}/objects.json") as file:
            self.db = json.load(file)

    def __len__(self):
        return len(self.db)

    def __getitem__(self, idx):
        record = self.db[idx]
        path = f"{self.root}/images/{record['file_name']}"
        data_numpy = cv2.imread(path, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        if data_numpy is None:
            raise ValueError(f"cannot read {path}")

        joints = np.float32(record["points"])
        center, scale, rotation = joints.mean(axis=0), 1.0, 0.0
        if self.is_train:
            scale = np.clip(np.random.randn() * 0.25 + 1, 0.75, 1.25)
            rotation = np.clip(np.random.randn() * 30, -60, 60) if random.random() <= 0.6 else 0.0
            if random.random() <= 0.5:
                data_numpy = data_numpy[:, ::-1, :]
                joints[:, 0] = data_numpy.shape[1] - joints[:, 0] - 1
                center[0] = data_numpy.shape[1] - center[0] - 1

        trans = cv2.getRotationMatrix2D(center.tolist(), rotation, scale)
        trans[:, 2] += np.divide(self.image_size, 2) - center
        patch = cv2.warpAffine(data_numpy, trans, self.image_size, flags=cv2.INTER_LINEAR)
        if self.transform:
            patch = self.transform(patch)
        joints = joints @ trans[:, :2].T + trans[:, 2]
        return patch, torch.tensor(joints), {"image": path, "center": center, "scale": scale}


def get_loader(root, train):
    normalize = transforms.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    dataset = Joints(root, train, transforms.Compose([transforms.ToTensor(), normalize]))
    return torch.utils.data.DataLoader(dataset, batch_size=8)
