"""Who takes part, and why one cannot."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gpuaug._errors import BackendUnavailable
from gpuaug.backends.choice import resolve_device

_LOADERS = "gpuaug.bench.loaders"
_PACKAGES = {
    "skimage.io": "scikit-image",
    "skimage.transform": "scikit-image",
    "nvidia.dali": "nvidia-dali-cuda120",
    "cv2": "opencv-python-headless",
}


@dataclass(frozen=True)
class Contender:
    """`builder` names a function, as "module:name", from a `Case` and `options` to `Epochs`.

    `needs` are modules. They are imported before any clock starts.
    """

    name: str
    builder: str
    device: str = "cpu"
    cached: bool = False
    needs: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    augments: bool = True

    def obstacle(self) -> str | None:
        """Why it cannot run on this machine."""
        if self.device == "cuda" and not torch.cuda.is_available():
            return "torch finds no CUDA device"
        try:
            resolve_device(self.device)
        except BackendUnavailable as error:
            return str(error)
        return missing_package(self.needs)


def missing_package(modules: Iterable[str]) -> str | None:
    """What to install, if one of these modules is absent."""
    for module in modules:
        with contextlib.suppress(ImportError):  # Its parent package is missing.
            if importlib.util.find_spec(module):
                continue
        return f"not installed: pip install {_PACKAGES.get(module, module)}"
    return None


def ours(backend: str, device: str, cache: str | None = None) -> Contender:
    name = "gpuaug" if backend in ("auto", "cpu") else f"gpuaug-{backend}"
    needs = ("nvidia.dali",) if backend == "dali" else ()
    options = {"backend": backend, "device": device, "cache": cache}
    return Contender(name, f"{_LOADERS}:with_gpuaug", device, cache is not None, needs, options)


SKIMAGE = Contender("scikit-image", f"{_LOADERS}:with_skimage", needs=("skimage.transform",))
TORCHVISION = Contender("torchvision", f"{_LOADERS}:with_torchvision", needs=("torchvision",))


def standard_contenders() -> list[Contender]:
    """The rows of `gpuaug bench`."""
    on_cpu = [ours("cpu", "cpu"), ours("cpu", "cpu", "ram")]
    on_cpu += [ours("kornia", "cpu"), ours("dali", "cpu")]
    gpu = "mps" if torch.backends.mps.is_available() else "cuda"
    on_gpu = [ours("dali", "cuda"), ours("kornia", gpu), ours("auto", gpu, "device")]
    return [SKIMAGE, TORCHVISION, *on_cpu, *on_gpu]
