"""A hand-written DALI pipeline: its own reader and random numbers, and no Python per sample.

Photos are cropped while they are decoded. Streets take one warp straight to the crop, which does
not antialias. Batches reach torch without a copy.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import PIL.Image
import torch
from nvidia.dali import fn, pipeline_def, types

from benchmarks import workloads as work
from gpuaug.bench.workloads import (
    CROP_AREA,
    CROP_ASPECT,
    MEAN,
    PHOTO_DEGREES,
    STD,
    Case,
    CyclicSampler,
    Epochs,
)

_QUEUE_DEPTH = 2


def with_dali(case: Case, device: str) -> Epochs:
    card = torch.cuda.current_device() if device == "cuda" else None
    pipeline = define(case, "cpu" if card is None else "mixed", card)
    pipeline.build()
    is_started = False

    def epoch(batches: int) -> Iterator[Sequence[torch.Tensor]]:
        nonlocal is_started
        # The reader never stops, so the queue was filled between rounds, off the clock.
        for _ in range(_QUEUE_DEPTH if is_started else 0):
            pipeline.run()
        is_started = True
        for _ in range(batches):
            images, *masks = (torch.from_dlpack(part.as_tensor()) for part in pipeline.run())
            yield images, *(mask[..., 0].long() for mask in masks)

    return epoch


def define(case: Case, decoder: str, card: int | None) -> Any:
    graph = {"eval": _eval, "streets": _streets}.get(case.workload, _photos)
    return pipeline_def(graph)(
        case,
        decoder,
        batch_size=case.batch_size,
        num_threads=case.cores,
        device_id=card,
        prefetch_queue_depth=_QUEUE_DEPTH,
        exec_dynamic=True,
        seed=0,
    )


def _read(case: Case, column: int) -> Any:
    files = [case.samples[index][column] for index in CyclicSampler(len(case.samples))]
    return fn.readers.file(files=files)[0]


def _normalized(images: Any, **options: Any) -> Any:
    mean, std = ([255 * value for value in values] for values in (MEAN, STD))
    return fn.crop_mirror_normalize(images, mean=mean, std=std, output_layout="CHW", **options)


def _photos(case: Case, decoder: str) -> Any:
    images = fn.decoders.image_random_crop(
        _read(case, 0),
        device=decoder,
        random_area=CROP_AREA,
        random_aspect_ratio=CROP_ASPECT,
    )
    images = fn.resize(images, size=case.size)
    if case.workload != "small":
        angle = fn.random.uniform(range=(-PHOTO_DEGREES, PHOTO_DEGREES))
        images = fn.rotate(images, angle=angle, keep_size=True, fill_value=0)
    return _normalized(images, mirror=fn.random.coin_flip())


def _eval(case: Case, decoder: str) -> Any:
    images = fn.decoders.image(_read(case, 0), device=decoder)
    return _normalized(fn.resize(images, resize_shorter=work.EVAL_SIDE), crop=case.size)


def _streets(case: Case, decoder: str) -> Any:
    images = fn.decoders.image(_read(case, 0), device=decoder)
    masks = fn.decoders.image(_read(case, 1), device=decoder, output_type=types.GRAY)
    with PIL.Image.open(case.samples[0][0]) as first:
        (width, height), (rows, columns) = first.size, case.size
    centre, zoom = (width / 2, height / 2), fn.random.uniform(range=work.STREET_ZOOM)
    angle = fn.random.uniform(range=(-work.STREET_DEGREES, work.STREET_DEGREES))
    shift = [fn.random.uniform(range=(-room, 0)) for room in (width - columns, height - rows)]
    forward = fn.transforms.rotation(angle=angle, center=centre)
    forward = fn.transforms.scale(forward, scale=fn.stack(zoom, zoom), center=centre)
    forward = fn.transforms.translation(forward, offset=fn.stack(*shift))
    mirror = fn.stack(fn.random.uniform(values=(-1.0, 1.0)), types.Constant(1.0, device="cpu"))
    forward = fn.transforms.scale(forward, scale=mirror, center=(columns / 2, rows / 2))
    warp = {"matrix": forward, "size": case.size, "inverse_map": False, "fill_value": 0}
    masks = fn.warp_affine(masks, interp_type=types.INTERP_NN, **warp)
    return _normalized(fn.warp_affine(images, **warp)), masks
