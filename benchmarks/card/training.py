"""A real training step, which shares the card and the GIL with whatever feeds it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn import functional as F

from benchmarks.unet import VOID, SmallUNet
from gpuaug.bench.workloads import Case, Epochs

_IMAGENET_CLASSES = 1000


class TrainingStep:
    """ResNet-18, or a small U-Net where there are masks, from random weights.

    It uses float16, channels last and a fused optimizer, with which scaling needs no wait.
    """

    def __init__(self, case: Case) -> None:
        torch.backends.cudnn.benchmark = True
        self.model = SmallUNet() if "masks" in case.outputs else _resnet18()
        self.model.to("cuda", memory_format=torch.channels_last)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self._scaler = torch.amp.GradScaler("cuda")
        self._labels = torch.randint(_IMAGENET_CLASSES, (case.batch_size,)).to("cuda")

    def __call__(self, batch: Sequence[torch.Tensor]) -> None:
        images, *masks = batch
        with torch.autocast("cuda", torch.float16):
            scores = self.model(images.contiguous(memory_format=torch.channels_last))
            if masks:  # An id beyond the classes would trip an assertion on the card.
                loss = F.cross_entropy(scores, masks[0].clamp(max=VOID), ignore_index=VOID)
            else:
                loss = F.cross_entropy(scores, self._labels)
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()


def _resnet18() -> torch.nn.Module:
    from torchvision.models import resnet18

    return resnet18(num_classes=_IMAGENET_CLASSES)


def fixed_batch(case: Case) -> Epochs:
    """One batch that is on the card already, so that the model runs alone."""
    kinds = {
        "images": torch.randn(case.batch_size, 3, *case.size),
        "masks": torch.randint(VOID, (case.batch_size, *case.size)),
    }
    batch = [kinds[output].to("cuda") for output in case.outputs]
    return lambda batches: [batch] * batches
