"""The one definition of gpuaug's DALI graphs, for a card and for their twins on the CPU."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from nvidia.dali import Pipeline, fn, types

from gpuaug.backends.dali.settings import Settings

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
