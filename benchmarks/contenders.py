"""Who takes part in each workload."""

from __future__ import annotations

import dataclasses

from benchmarks import compact
from benchmarks.workloads import WORKLOADS
from gpuaug.bench import workloads
from gpuaug.bench.workloads import Contender


def ours(backend: str, device: str, cache: str | None = None) -> Contender:
    on_photos = workloads.ours(backend, device, cache)
    return dataclasses.replace(on_photos, builder="benchmarks.loaders:with_gpuaug")


def ours_compact(device: str) -> Contender:
    plain = ours("auto", device, "ram")
    options = {**plain.options, "cache": compact.CACHE}
    return dataclasses.replace(plain, name=compact.NAME, options=options)


def torchvision(device: str) -> Contender:
    builder = "benchmarks.peers.torchvision:with_torchvision"
    return Contender("torchvision", builder, device, False, ("torchvision",), {"device": device})


def albumentations(cached: bool = False) -> Contender:
    builder, needs = "benchmarks.peers.opencv:with_albumentations", ("albumentations", "cv2")
    return Contender("albumentations", builder, "cpu", cached, needs, {"decoded": cached})


def kornia(device: str, cached: bool = False) -> Contender:
    builder = "benchmarks.peers.kornia:" + ("on_decoded_pixels" if cached else "with_kornia")
    needs = ("kornia", "torchvision")
    return Contender("kornia", builder, device, cached, needs, {"device": device})


def dali(device: str) -> Contender:
    builder = "benchmarks.peers.dali:with_dali"
    return Contender("dali", builder, device, False, ("nvidia.dali",), {"device": device})


def turboloader(cached: bool = False) -> Contender:
    builder, needs = "benchmarks.peers.turboloader:with_turboloader", ("turboloader",)
    return Contender("turboloader", builder, "cpu", cached, needs, {"decoded": cached})


_SKIMAGE = dataclasses.replace(workloads.SKIMAGE, builder="benchmarks.peers.skimage:with_skimage")
_FLOOR = Contender("decode-alone", "benchmarks.peers.floor:decode_alone", augments=False)
_GEOMETRY = {"photos", "eval", "streets", "camera"}
_COLOUR = {"simclr", "randaugment"}
_FROM_FILES = {*_GEOMETRY, *_COLOUR, "small"}
_UNCACHED = {*_FROM_FILES, "tiny", "tiny-step"}
_CACHED = {*_GEOMETRY, *_COLOUR, "small-cached"}

_ENTRIES = (
    (_SKIMAGE, _GEOMETRY),
    (kornia("cpu"), _GEOMETRY),
    (torchvision("cpu"), _UNCACHED),
    (dali("cpu"), {*_GEOMETRY, "small"}),
    (albumentations(), _UNCACHED - {"randaugment"}),
    (turboloader(), {"small"}),
    (ours("auto", "cpu"), _UNCACHED),
    (_FLOOR, _FROM_FILES),
    (albumentations(cached=True), _CACHED - {"randaugment"}),
    (turboloader(cached=True), {"small-cached"}),
    (ours("auto", "cpu", "ram"), _CACHED),
    (ours_compact("cpu"), {"streets"}),
    (kornia("cuda"), _GEOMETRY),
    (dali("cuda"), {*_GEOMETRY, "small"}),
    (ours("auto", "cuda"), _UNCACHED),
    (kornia("cuda", cached=True), _GEOMETRY),
    (ours("auto", "cuda", "device"), _CACHED),
    (ours_compact("cuda"), {"streets"}),
)
CONTENDERS = {
    workload: [contender for contender, workloads in _ENTRIES if workload in workloads]
    for workload in WORKLOADS
}
NAMES = list(dict.fromkeys(contender.name for contender, _ in _ENTRIES))
