"""What the compact cache saves and loses. `python -m benchmarks` prints it under that row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

import gpuaug
from gpuaug.bench.loaders import Mapped, leaves, read_rgb

NAME = "gpuaug-compact"
CACHE = gpuaug.Cache(ram=True, quality=95)
LARGEST_SHARE, LARGEST_ERROR = 1 / 6, 2


def measure(samples: Sequence[Sequence[str]], cache: gpuaug.Cache = CACHE) -> dict[str, Any]:
    """A second pass over whole images and masks, against Pillow's reading of the files."""
    decoded, errors, are_masks_exact = 0, [], True
    options: dict[str, Any] = {"cache": cache, "dtype": torch.uint8, "device": "cpu"}
    with gpuaug.DataLoader(Mapped(samples, leaves), **options) as loader:
        for _ in loader:
            pass
        for (images, masks), (image_path, mask_path) in zip(loader, samples, strict=True):
            image, mask = np.asarray(read_rgb(image_path)), np.asarray(PIL.Image.open(mask_path))
            errors.append(np.abs(images[0].permute(1, 2, 0).numpy() - image.astype("i2")).mean())
            are_masks_exact &= np.array_equal(masks[0], mask)
            decoded += image.nbytes + mask.nbytes
        stats = loader.stats()
    share, is_all_held = stats.cached_bytes / decoded, stats.cache_hits == 2 * len(samples)
    is_close = are_masks_exact and bool(max(errors) <= LARGEST_ERROR)
    return {
        "cached_bytes": stats.cached_bytes,
        "decoded_bytes": decoded,
        "mean_error_levels": float(np.mean(errors)),
        "worst_image_levels": float(max(errors)),
        "masks_exact": are_masks_exact,
        "all_held": is_all_held,
        "met": is_all_held and share < LARGEST_SHARE and is_close,
    }


def describe(found: dict[str, Any]) -> str:
    cached, decoded = found["cached_bytes"], found["decoded_bytes"]
    return (
        f"{NAME} holds {'all' if found['all_held'] else 'NOT ALL'} files in {cached / 1e6:.1f} MB, "
        f"{cached / decoded:.1%} of the decoded {decoded / 1e6:.1f} MB. Images are off by a mean "
        f"of {found['mean_error_levels']:.2f} levels (the worst by "
        f"{found['worst_image_levels']:.2f}), and masks are "
        f"{'exact' if found['masks_exact'] else 'NOT EXACT'}. Under {LARGEST_SHARE:.1%} and "
        f"within {LARGEST_ERROR} levels: {'yes' if found['met'] else 'NO'}."
    )
