"""A letterbox with labels worked out by hand, in the manner of the YOLO family."""

import glob
import random

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


def letterbox(im, size, color=(114, 114, 114)):
    h, w = im.shape[:2]
    ratio = min(size / h, size / w)
    unpadded = round(w * ratio), round(h * ratio)
    if (w, h) != unpadded:
        im = cv2.resize(im, unpadded, interpolation=cv2.INTER_LINEAR)
    left, top = (size - unpadded[0]) // 2, (size - unpadded[1]) // 2
    right, bottom = size - unpadded[0] - left, size - unpadded[1] - top
    im = cv2.copyMakeBorder(im, top, bottom, left, right, cv2.BORDER_CONSTANT, value=color)
    return im, unpadded, (left, top)


class ImagesAndLabels(Dataset):
    def __init__(self, root, img_size, augment):
        self.im_files = sorted(glob.glob(f"{root}/images/*.jpg"))
        label_files = [f.replace("/images/", "/yolo/")[:-4] + ".txt" for f in self.im_files]
        self.labels = [np.loadtxt(f, dtype=np.float32, ndmin=2) for f in label_files]
        self.img_size, self.augment = img_size, augment

    def __len__(self):
        return len(self.im_files)

    def __getitem__(self, index):
        img = cv2.imread(self.im_files[index])  # BGR
        assert img is not None, f"no image at {self.im_files[index]}"
        img, unpadded, pad = letterbox(img, self.img_size)

        labels = self.labels[index].copy()
        labels[:, 1:3] = (labels[:, 1:3] * unpadded + pad) / img.shape[1]
        labels[:, 3:5] = labels[:, 3:5] * unpadded / img.shape[0]
        if self.augment:
            if random.random() < 0.3:
                img = np.flipud(img)
                labels[:, 2] = 1 - labels[:, 2]
            if random.random() < 0.5:
                img = np.fliplr(img)
                labels[:, 1] = 1 - labels[:, 1]
        labels_out = torch.zeros((len(labels), 6))
        labels_out[:, 1:] = torch.tensor(labels)

        img = np.ascontiguousarray(img.transpose((2, 0, 1))[::-1])  # HWC to CHW, BGR to RGB
        return torch.from_numpy(img), labels_out, self.im_files[index]

    @staticmethod
    def collate_fn(batch):
        images, labels, paths = zip(*batch, strict=True)
        for i, label in enumerate(labels):
            label[:, 0] = i
        return torch.stack(images, 0), torch.cat(labels, 0), paths


def get_loader(root, train):
    dataset = ImagesAndLabels(root, 64, augment=train)
    return DataLoader(dataset, batch_size=8, collate_fn=ImagesAndLabels.collate_fn)
