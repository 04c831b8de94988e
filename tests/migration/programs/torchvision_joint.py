"""One set of draws for an image and its mask, in the manner of answers on PyTorch's forum."""

import glob
import random

import torchvision.transforms.functional as TF
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.transforms import InterpolationMode


class Pairs(Dataset):
    def __init__(self, image_paths, target_paths, train=True):
        self.image_paths = image_paths
        self.target_paths = target_paths
        self.train = train

    def transform(self, image, mask):
        image = TF.resize(image, [72, 72])
        mask = TF.resize(mask, [72, 72], interpolation=InterpolationMode.NEAREST)

        if self.train:
            i, j, h, w = transforms.RandomCrop.get_params(image, output_size=(56, 56))
            image, mask = TF.crop(image, i, j, h, w), TF.crop(mask, i, j, h, w)
            if random.random() > 0.5:
                image, mask = TF.hflip(image), TF.hflip(mask)
            if random.random() > 0.5:
                angle = random.randint(-30, 30)
                image = TF.rotate(image, angle, InterpolationMode.BILINEAR)
                mask = TF.rotate(mask, angle, fill=255)
            image = TF.adjust_brightness(image, random.uniform(0.8, 1.2))

        image = TF.normalize(TF.to_tensor(image), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        return image, TF.pil_to_tensor(mask).squeeze(0).long()

    def __getitem__(self, index):
        image = Image.open(self.image_paths[index]).convert("RGB")
        mask = Image.open(self.target_paths[index])
        x, y = self.transform(image, mask)
        return x, y

    def __len__(self):
        return len(self.image_paths)


def get_loader(root, train):
    images, masks = sorted(glob.glob(f"{root}/images/*")), sorted(glob.glob(f"{root}/labels/*"))
    return DataLoader(Pairs(images, masks, train), batch_size=8)
