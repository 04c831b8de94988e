"""A folder for each class, in the manner of ImageNet training scripts."""

import torch
import torchvision.datasets as datasets
import torchvision.transforms as transforms
from PIL import Image


def pil_loader(path):
    with open(path, "rb") as f:
        img = Image.open(f)
        return img.convert("RGB")


def get_loader(root, train):
    normalize = transforms.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    if train:
        steps = [
            transforms.RandomResizedCrop(56),
            transforms.RandomHorizontalFlip(),
            transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR),
            transforms.ToTensor(),
            normalize,
            transforms.RandomErasing(p=0.1),
        ]
    else:
        steps = [transforms.Resize(64), transforms.CenterCrop(56), transforms.ToTensor(), normalize]
    dataset = datasets.ImageFolder(f"{root}/classes", transforms.Compose(steps), loader=pil_loader)
    return torch.utils.data.DataLoader(dataset, batch_size=8)
