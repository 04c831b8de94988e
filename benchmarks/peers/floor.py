"""Decoding alone: each whole file, by the fastest decoder here, on a thread per core.

A loader that decodes only a part of a file, or at a reduced scale, can pass this floor.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from gpuaug import codecs
from gpuaug.bench.workloads import Case, CyclicSampler, Epochs
from gpuaug.codecs.types import Reading

Decoder = Callable[[bytes, bool], Any]
_TRIAL_BYTES = 2_000_000


def _gpuaug(data: bytes, is_mask: bool) -> Any:
    reading = Reading("labels" if is_mask else "RGB")
    return codecs.decode(data, codecs.read_header(data), reading).pixels


def _simplejpeg(data: bytes, is_mask: bool) -> Any:
    import simplejpeg

    return simplejpeg.decode_jpeg(data)


def _imagecodecs(data: bytes, is_mask: bool) -> Any:
    import imagecodecs

    if data.startswith(b"\xff\xd8"):
        return imagecodecs.jpeg8_decode(data, outcolorspace="RGB")
    return imagecodecs.spng_decode(data)


def _opencv(data: bytes, is_mask: bool) -> Any:
    import cv2

    flag = cv2.IMREAD_UNCHANGED if is_mask else cv2.IMREAD_COLOR
    return cv2.imdecode(np.frombuffer(data, np.uint8), flag)


def fastest_decoder(paths: Sequence[str], is_mask: bool) -> Decoder:
    files: list[bytes] = []
    for path in paths:
        if sum(map(len, files)) < _TRIAL_BYTES and len(files) < 16:
            files.append(Path(path).read_bytes())
    times = collections.defaultdict(list)
    for decoder in (_gpuaug, _simplejpeg, _imagecodecs, _opencv) * 3:
        began = time.thread_time()
        try:
            for data in files:
                decoder(data, is_mask)
        except (ImportError, ValueError, RuntimeError):  # Not installed, or not its format.
            continue
        times[decoder].append(time.thread_time() - began)
    return min(times, key=lambda decoder: min(times[decoder]))


def decode_alone(case: Case) -> Epochs:
    columns = zip(*case.samples, strict=True)
    decoders = [fastest_decoder(paths, column == 1) for column, paths in enumerate(columns)]
    sampler, pool = CyclicSampler(len(case.samples)), ThreadPoolExecutor(case.cores)

    def decode(indices: list[int]) -> tuple[list[int]]:
        for index in indices:
            for column, path in enumerate(case.samples[index]):
                decoders[column](Path(path).read_bytes(), column == 1)
        return (indices,)

    def epoch(batches: int) -> Iterator[tuple[list[int]]]:
        sampler.length = case.batch_size
        return pool.map(decode, [list(sampler) for _ in range(batches)])

    return epoch
