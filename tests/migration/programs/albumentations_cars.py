"""Binary masks of 0 and 255, in the manner of U-Net tutorials."""

import os

import albumentations as A
import numpy as np
from albumentations.pytorch import ToTensorV2
from PIL import Image
from torch.utils.data import DataLoader, Dataset


class Cars(Dataset):
    def __init__(self, image_dir, mask_dir, transform=None):
        self.image_dir = image_dir
        self.mask_dir = mask_dir
        self.transform = transform
        self.images = sorted(os.listdir(image_dir))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        img_path = os.path.join(self.image_dir, self.images[index])
        mask_path = os.path.join(self.mask_dir, self.images[index].replace(".jpg", ".png"))
        image = np.array(Image.open(img_path).convert("RGB"))
        mask = np.array(Image.open(mask_path).convert("L")).astype(np.float32)
        mask[mask == 255.0] = 1.0

        if self.transform is not None:
            augmented = self.transform(image=image, mask=mask)
            image = augmented["image"]
            mask = augmented["mask"]
        return image, mask.unsqueeze(0)


def get_loader(root, train):
    steps = [A.Resize(height=48, width=64)]
    if train:
        steps += [A.Rotate(limit=35, p=1.0), A.HorizontalFlip(p=0.5), A.VerticalFlip(p=0.1)]
    steps += [A.Normalize(mean=[0.0] * 3, std=[1.0] * 3, max_pixel_value=255.0), ToTensorV2()]
    dataset = Cars(f"{root}/images", f"{root}/binary", transform=A.Compose(steps))
    return DataLoader(dataset, batch_size=8, pin_memory=False)
