"""Two dates of one place and a mask of what changed, in the manner of remote-sensing code."""

from pathlib import Path

import albumentations as A
from albumentations.pytorch import ToTensorV2
from skimage import io
from torch.utils.data import DataLoader, Dataset


class Changes(Dataset):
    def __init__(self, root, train):
        self.root = Path(root)
        self.names = sorted(path.stem for path in (self.root / "images").glob("*.jpg"))
        if train:
            steps = [
                A.RandomCrop(56, 56),
                A.RandomRotate90(),
                A.HorizontalFlip(),
                A.OneOf([A.GridDistortion(), A.ElasticTransform(alpha=20, sigma=6)], p=0.3),
                A.ColorJitter(0.2, 0.2, 0.2, 0.05),
                A.GaussianBlur(blur_limit=(3, 5), p=0.3),
            ]
        else:
            steps = [A.CenterCrop(56, 56)]
        self.transform = A.Compose(
            [*steps, A.Normalize(), ToTensorV2()], additional_targets={"image_b": "image"}
        )

    def __len__(self):
        return len(self.names)

    def __getitem__(self, idx):
        name = self.names[idx]
        before = io.imread(self.root / "images" / f"{name}.jpg")
        after = io.imread(self.root / "later" / f"{name}.png")
        label = io.imread(self.root / "binary" / f"{name}.png") // 255
        out = self.transform(image=before, image_b=after, mask=label)
        return {"A": out["image"], "B": out["image_b"], "L": out["mask"].long(), "name": name}


def get_loader(root, train):
    return DataLoader(Changes(root, train), batch_size=8)
