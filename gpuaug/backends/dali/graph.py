"""gpuaug's DALI graphs, for a card and for their twins on the CPU, with their settings and inputs.

An expert may change each setting by an environment variable.
"""

from __future__ import annotations

import math
import os
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy import ndarray
from nvidia.dali import Pipeline, fn, types

from gpuaug._machine import cores_of_this_rank
from gpuaug.plan import geometry
from gpuaug.plan.passes import BICUBIC, BILINEAR, EDGE, LANCZOS
from gpuaug.samples.jobs import Job

# Beyond this, more threads only cost memory: each takes 16 MiB of the device's and of the host's.
_MOST_THREADS = 16


class Settings(NamedTuple):
    threads: int
    pipelines: int
    huffman_threshold: int
    hardware_load: float
    part_bytes: int
    verify_jpeg: bool


def read_settings() -> Settings:
    cores = cores_of_this_rank()
    return Settings(
        threads=int(_number("THREADS", min(cores, _MOST_THREADS), 1, 1024)),
        pipelines=int(_number("PIPELINES", 2, 1, 16)),
        huffman_threshold=int(_number("HUFFMAN_THRESHOLD", 10**6, 0)),
        hardware_load=_number("HARDWARE_LOAD", 0.65, 0, 1, whole=False),
        part_bytes=int(_number("PART_MB", 256, 1)) * 2**20,
        verify_jpeg=bool(_number("VERIFY_JPEG", 0, 0, 1)),
    )


def _number(
    name: str, default: float, least: int, most: int = 2**31 - 1, whole: bool = True
) -> float:
    variable = f"GPUAUG_DALI_{name}"
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    try:
        value = int(text) if whole else float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise ValueError(
            f"{variable} is {text!r}. Set it to a {'whole ' * whole}number from {least} to "
            f"{most}, or unset it for the default of {default}."
        )
    return value


Reach = Literal["cut", "resize", "warp"]
"""How much of a pass DALI does. "cut" stops at uint8 HWC pixels; the others also normalize."""


class Variant(NamedTuple):
    """All that is fixed in a graph. Whatever else differs between samples is an input."""

    encoded: bool
    reach: Reach
    channels_last: bool


def define(
    variant: Variant, capacity: int, settings: Settings, on_card: bool, device_id: int | None
) -> Pipeline:
    """A pipeline for up to `capacity` samples. With no `device_id` it needs no driver to exist."""
    pipeline = Pipeline(
        batch_size=capacity,
        num_threads=settings.threads,
        device_id=device_id,
        # Batches overlap by taking two pipelines, so that a failure costs only its own batch.
        prefetch_queue_depth=1,
        # Only this executor hands its outputs over on a stream of ours.
        exec_dynamic=True,
        seed=0,
    )
    with pipeline:
        images = _decoded(settings, on_card) if variant.encoded else _uploaded(on_card)
        if variant.reach != "cut":
            images = _resized(images)
            if variant.reach == "warp":
                images = _warped(images)
            images = _normalized(images, variant.channels_last)
        pipeline.set_outputs(images)
    return pipeline


def _input(name: str, dtype: Any = types.FLOAT, ndim: int = 1) -> Any:
    return fn.external_source(name=name, dtype=dtype, ndim=ndim)


def _decoded(settings: Settings, on_card: bool) -> Any:
    # The whole image is decoded: with smoothed chroma, nvJPEG leaves regions to the CPU.
    images = fn.decoders.image(
        _input("files", types.UINT8),
        device="mixed" if on_card else "cpu",
        output_type=types.RGB,
        adjust_orientation=False,  # The plan has already folded it into the geometry.
        jpeg_fancy_upsampling=True,  # As every CPU decoder does.
        affine=False,  # Pinned threads would fight the loader's own.
        hybrid_huffman_threshold=settings.huffman_threshold,
        hw_decoder_load=settings.hardware_load,
    )
    # The resize reads beyond its region, where pixels that a crop removed would leak in.
    start, end = _input("window_start", types.INT32), _input("window_end", types.INT32)
    return fn.slice(images, start=start, end=end, axes=[0, 1])


def _uploaded(on_card: bool) -> Any:
    images = fn.external_source(name="pixels", dtype=types.UINT8, ndim=3, layout="HWC")
    return images.gpu() if on_card else images


def _resized(images: Any) -> Any:
    return fn.resize(
        images,
        size=_input("middle"),
        roi_start=_input("region_start"),
        roi_end=_input("region_end"),
        interp_type=fn.reinterpret(_input("filter", types.INT32, 0), dtype=types.INTERP_TYPE),
        antialias=True,
    )


def _warped(images: Any) -> Any:
    # With no fill value the edge is repeated, and borders are painted afterwards.
    return fn.warp_affine(
        images,
        matrix=_input("matrix", ndim=2),
        size=_input("size"),
        interp_type=types.INTERP_LINEAR,
    )


def _normalized(images: Any, channels_last: bool) -> Any:
    return fn.crop_mirror_normalize(
        images,
        mean=_input("mean"),
        std=_input("std"),
        dtype=types.FLOAT,
        output_layout="HWC" if channels_last else "CHW",
    )


# DALI subtracts a mean and then divides, which is inexact where the mean dwarfs the pixels.
_LARGEST_MEAN = 2.0**14
# Where a filter overhangs the cut, DALI repeats the edge and Pillow leaves those taps out. That
# changes the outermost pixels by a few levels, which in a tiny picture are most of it.
_SMALLEST_MIDDLE = 16
_FILTERS = np.array(
    [*[types.INTERP_LINEAR] * 2, types.INTERP_CUBIC, types.INTERP_LANCZOS3], dtype=np.int32
)


def can_resample(job: Job) -> ndarray:
    """The rows whose first pass DALI can take uint8 pixels through, and give the CPU's picture."""
    first = job.programs.first
    scale, offset = abs(first.scale), abs(first.offset)
    is_plain = (offset < _LARGEST_MEAN * scale) & (_LARGEST_MEAN * scale < 1e30)
    is_unused = np.arange(first.room.channels) >= first.outputs[:, None]
    fits = (is_plain | is_unused).all(1) & (first.mixed == 0) & (first.filter <= LANCZOS)
    fits &= (first.filter == 0) | (first.middle.min(1) >= _SMALLEST_MIDDLE)
    fits &= ~geometry.is_tilted(first.matrix) & (first.edge == EDGE) & (first.sampling != BICUBIC)
    # DALI's own nearest sampling breaks ties otherwise, and whole pixels need none.
    fits &= (first.sampling == BILINEAR) | geometry.moves_whole_pixels(first.matrix)
    return fits & (not job.programs.labels)


def feeds(variant: Variant, job: Job) -> dict[str, Any]:
    """A batch for each input of the variant's graph. DALI counts y before x, but in matrices."""
    first = job.programs.first
    starts, ends = first.window[:, :, ::-1].astype(np.int32).transpose(1, 0, 2)
    inputs: dict[str, Any] = {}
    if variant.encoded:
        inputs["files"] = [np.frombuffer(source.encoded, np.uint8) for source in job.sources]
        inputs["window_start"], inputs["window_end"] = starts, ends
    else:
        cuts = zip(job.sources, starts, ends, strict=True)
        inputs["pixels"] = [np.ascontiguousarray(p[a[0] : b[0], a[1] : b[1]]) for p, a, b in cuts]
    if variant.reach != "cut":
        origin, channels = first.origin[:, ::-1], int(first.outputs[0])
        scale, offset = first.scale[:, :channels], first.offset[:, :channels]
        inputs |= {
            "region_start": origin,
            "region_end": origin + first.step[:, ::-1] * first.middle,
        }
        inputs |= {"middle": first.middle, "mean": -offset / scale, "std": 1 / scale}
        inputs["filter"] = _FILTERS[first.filter.astype(int)]
    if variant.reach == "warp":
        inputs |= {"matrix": first.matrix[:, :2], "size": first.size}
    return {
        name: batch
        if isinstance(batch, list)
        else np.ascontiguousarray(batch, np.float32 if batch.dtype == float else None)
        for name, batch in inputs.items()
    }
