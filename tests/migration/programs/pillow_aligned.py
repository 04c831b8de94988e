"""Two pictures side by side in one file, in the manner of image-to-image translation code."""

import glob
import random

import torch.utils.data as data
import torchvision.transforms as transforms
from PIL import Image


class Aligned(data.Dataset):
    def __init__(self, root, train, load_size=72, crop_size=64):
        self.paths = sorted(glob.glob(f"{root}/aligned/*.png"))
        self.train, self.load_size, self.crop_size = train, load_size, crop_size
        self.to_tensor = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        both = Image.open(self.paths[index]).convert("RGB")
        w, h = both.size
        halves = [both.crop((0, 0, w // 2, h)), both.crop((w // 2, 0, w, h))]
        halves = [half.resize((self.load_size, self.load_size), Image.BICUBIC) for half in halves]
        if self.train:
            x = random.randint(0, self.load_size - self.crop_size)
            y = random.randint(0, self.load_size - self.crop_size)
            angle = random.uniform(-5, 5)
            halves = [half.rotate(angle, resample=Image.BILINEAR) for half in halves]
            halves = [half.crop((x, y, x + self.crop_size, y + self.crop_size)) for half in halves]
            if random.random() > 0.5:
                halves = [half.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for half in halves]
        a, b = (self.to_tensor(half) for half in halves)
        return {"A": a, "B": b, "paths": self.paths[index]}


def get_loader(root, train):
    return data.DataLoader(Aligned(root, train), batch_size=8)
