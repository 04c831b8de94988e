"""Street scenes, in the manner of the examples of segmentation libraries."""

import os

import albumentations as A
import cv2
from albumentations.pytorch import ToTensorV2
from torch.utils.data import DataLoader, Dataset


def training_augmentation():
    return A.Compose(
        [
            A.HorizontalFlip(p=0.5),
            A.ShiftScaleRotate(scale_limit=0.5, rotate_limit=10, shift_limit=0.1, p=1),
            A.PadIfNeeded(min_height=64, min_width=64),
            A.RandomCrop(height=64, width=64),
            A.GaussNoise(std_range=(0.02, 0.1), p=0.2),
            A.Perspective(p=0.5),
            A.OneOf([A.CLAHE(p=1), A.RandomBrightnessContrast(p=1), A.RandomGamma(p=1)], p=0.9),
            A.OneOf([A.Sharpen(p=1), A.Blur(3, p=1), A.MotionBlur(blur_limit=3, p=1)], p=0.9),
            A.Normalize(),
            ToTensorV2(),
        ]
    )


def validation_augmentation():
    return A.Compose([A.PadIfNeeded(128, 128, fill_mask=255), A.Normalize(), ToTensorV2()])


class Streets(Dataset):
    def __init__(self, images_dir, masks_dir, augmentation=None):
        self.ids = sorted(os.path.splitext(name)[0] for name in os.listdir(images_dir))
        self.images_dir, self.masks_dir = images_dir, masks_dir
        self.augmentation = augmentation

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, i):
        image = cv2.imread(os.path.join(self.images_dir, self.ids[i] + ".jpg"))
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        mask = cv2.imread(os.path.join(self.masks_dir, self.ids[i] + ".png"), 0)
        if self.augmentation:
            sample = self.augmentation(image=image, mask=mask)
            image, mask = sample["image"], sample["mask"]
        return image, mask.long()


def get_loader(root, train):
    augmentation = training_augmentation() if train else validation_augmentation()
    return DataLoader(Streets(f"{root}/images", f"{root}/labels", augmentation), batch_size=8)
