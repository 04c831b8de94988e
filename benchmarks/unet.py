"""A small segmentation model, for CamVid's classes."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

CLASSES = VOID = 11


class SmallUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.near = nn.Sequential(_layer(3, 16, 2), _layer(16, 16))
        self.far = nn.Sequential(_layer(16, 32, 2), _layer(32, 48, 2), _layer(48, 48))
        self.narrow = nn.Conv2d(48, 16, 1)
        self.head = nn.Sequential(_layer(16, 16), nn.Conv2d(16, CLASSES, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        near = self.near(images.contiguous(memory_format=torch.channels_last))
        far = F.interpolate(self.narrow(self.far(near)), near.shape[2:], mode="bilinear")
        return F.interpolate(self.head(near + far), images.shape[2:], mode="bilinear")


def _layer(before: int, after: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True))
