import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("nvidia.dali")

from nvidia.dali import Pipeline

from gpuaug import GpuaugWarning
from gpuaug._errors import BadSample
from gpuaug.backends.dali import DaliBackend, graph, needs_host, pool
from gpuaug.backends.dali.graph import read_settings
from gpuaug.storage.opened import EncodedImage
from tests.backends.programs import (
    crop,
    encoded,
    holder,
    image_job,
    opened,
    output,
    picture,
    reference,
    rendered,
    resize,
    run,
)

SIZE = (96, 128)
PIXELS = picture(np.random.default_rng(0), SIZE)
JPEG = encoded(PIXELS, quality=95)
MIDDLE = len(JPEG) // 2


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def dali(request):
    backend = DaliBackend(torch.device(request.param), torch.contiguous_format)
    yield backend
    backend.close()


@pytest.fixture
def built(monkeypatch):
    variants, define = [], pool.define
    monkeypatch.setattr(pool, "define", lambda v, *rest: variants.append(v) or define(v, *rest))
    return variants


def flat_jobs(levels):
    return [image_job(encoded(np.full((*SIZE, 3), level, np.uint8))) for level in levels]


def levels_of(jobs):
    return [round(output(job).mean().item()) for job in jobs]


def with_bad_table(data):
    """Its scan looks sound, but names a Huffman table that does not exist."""
    at = data.index(b"\xff\xda") + 6
    return data[:at] + b"\x33" + data[at + 1 :]


def test_plain_jpegs_never_meet_the_host_and_are_copied_straight_into_the_batch(dali, monkeypatch):
    targets, copy = [], pool.PipelinePool.copy
    monkeypatch.setattr(pool.PipelinePool, "copy", lambda *a: targets.append(a[2]) or copy(*a))
    monkeypatch.setattr(EncodedImage, "patch", None)
    jobs = [image_job(JPEG, [crop(top, 0, (50, 50)), resize((50, 50), (20, 20))]) for top in (1, 2)]
    rendered(dali, jobs)
    assert [tensor.data_ptr() for tensor in targets] == [holder(jobs[0]).data_ptr()]


def test_an_output_of_the_wrong_size_is_never_copied(dali, monkeypatch):
    monkeypatch.setattr(graph, "_resized", lambda x, real=graph._resized: real(x)[:7])
    with pytest.raises(pool.RunFailed, match="for a batch of"):
        rendered(dali, [image_job(PIXELS, [resize(SIZE, (20, 20))])])


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_resize_never_reads_what_a_crop_removed(dali, format):
    pixels = np.full((*SIZE, 3), 255, np.uint8)
    pixels[16:80, 32:96] = 0  # On the JPEG's blocks, so that nothing rings.
    job = image_job(encoded(pixels, format), [crop(16, 32, (64, 64)), resize((64, 64), (20, 20))])
    assert "DALI" in dali.route(job)[1][1]
    assert rendered(dali, [job])[0].max() == 0


def test_decoded_pixels_skip_dali_unless_it_was_named(built):
    for takes_pixels in (False, True):
        backend = DaliBackend(torch.device("cpu"), torch.contiguous_format, None, takes_pixels)
        assert ("DALI" in backend.route(image_job(PIXELS))[1][1]) == takes_pixels
        rendered(backend, [image_job(PIXELS)])
        assert len(built) == takes_pixels


def test_pipelines_are_reused_and_grow_with_the_batch(dali, built):
    for count in (3, 3, 2, 5, 3):
        jobs = flat_jobs(range(count))
        rendered(dali, jobs)
        assert levels_of(jobs) == list(range(count))
    assert len(built) == 2


def test_two_batches_run_at_once(dali, monkeypatch):
    both_running, real_run = threading.Barrier(2, timeout=60), Pipeline.run
    monkeypatch.setattr(
        Pipeline, "run", lambda *a, **k: (both_running.wait(), real_run(*a, **k))[1]
    )
    batches = [flat_jobs([1, 2]), flat_jobs([3, 4])]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(rendered, [dali, dali], batches))
    assert (list(map(levels_of, batches)), dali.notes) == ([[1, 2], [3, 4]], [])


def test_a_bad_file_fails_its_own_row_and_the_rest_are_replayed(dali, built):
    jobs = flat_jobs([10, 20, 30, 40])
    jobs[2] = image_job(with_bad_table(JPEG), name="bad.jpg")
    failures = run(dali, [[job] for job in jobs])
    assert {row: problem.source for row, problem in failures.items()} == {2: "bad.jpg"}
    assert [variant.encoded for variant in built] == [True, True]
    del jobs[2]
    assert levels_of(jobs) == [10, 20, 40]
    assert all(holder(job) is holder(jobs[0]) for job in jobs)
    assert dali.notes == []


def test_files_that_only_dali_refuses_are_decoded_on_the_host(dali):
    jobs = flat_jobs([10, 20])
    jobs[0].sources[0].encoded = with_bad_table(JPEG)  # The host reads the sound original.
    with pytest.warns(GpuaugWarning, match="in DALI's place"):
        rendered(dali, jobs)
    assert levels_of(jobs) == [10, 20]
    assert len(dali.notes) == 1


def raise_any(failures):
    for problem in failures.values():
        raise problem


def verdict(render, data):
    try:
        render([image_job(data)])
    except BadSample as problem:
        return str(problem)
    return "sound"


@pytest.mark.parametrize(
    "data",
    [
        JPEG[:MIDDLE] + b"\xff\xc4\x00\x02" + JPEG[MIDDLE:],
        JPEG[:MIDDLE] + b"\xff\xd3" + JPEG[MIDDLE:],
        JPEG[:MIDDLE] + np.random.default_rng(0).bytes(1024) + JPEG[MIDDLE + 1024 :],
        JPEG[:MIDDLE] + bytes(512) + JPEG[-600:],
        JPEG[: JPEG.index(b"\xff\xda") + 30] + b"\xff\xd9",
        encoded(PIXELS, progressive=True)[:1500] + b"\xff\xd9",
    ],
    ids=["stray marker", "stray restart", "noise", "hole", "hardly any scan", "progressive"],
)
def test_visible_damage_gets_the_cpu_backends_verdict(dali, data):
    found = verdict(lambda jobs: raise_any(run(dali, [jobs])), data)
    assert found == verdict(reference, data) != "sound"


def test_verifying_catches_a_scan_that_only_ends_early(monkeypatch):
    monkeypatch.setenv("GPUAUG_DALI_VERIFY_JPEG", "1")
    backend = DaliBackend(torch.device("cpu"), torch.contiguous_format)
    with pytest.raises(BadSample, match="picture"):
        raise_any(run(backend, [[image_job(JPEG[:MIDDLE] + b"\xff\xd9")]]))


@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"restart_marker_blocks": 1}, {"comment": b"\xff\xd9"}]
)
def test_sound_files_are_not_suspected(options):
    data = encoded(PIXELS, **options) + b"a trailer \xff\xc4"
    assert not needs_host(data, math.prod(opened(data).header[1:3]))


def test_real_photos_are_rarely_suspected(shared_data):
    files = [
        opened(path.read_bytes()) for path in (shared_data / "photos").rglob("*.[jJ][pP]*[gG]")
    ]
    single_scan = [f for f in files if f.header.plain_jpeg and f.encoded.count(b"\xff\xda") == 1]
    assert sum(needs_host(f.encoded, math.prod(f.header[1:3])) for f in single_scan) < 0.05 * len(
        single_scan
    )


def test_settings_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("GPUAUG_DALI_THREADS", "3")
    monkeypatch.setenv("GPUAUG_DALI_HARDWARE_LOAD", "0.9")
    assert (read_settings().threads, read_settings().hardware_load) == (3, 0.9)
    for wrong in ("0", "many", "2.5"):
        monkeypatch.setenv("GPUAUG_DALI_THREADS", wrong)
        with pytest.raises(ValueError, match=f"GPUAUG_DALI_THREADS is '{wrong}'"):
            read_settings()


def test_closing_or_dropping_a_backend_frees_its_pipelines():
    before = set(pool._alive)
    backends = [DaliBackend(torch.device("cpu"), torch.contiguous_format) for _ in range(2)]
    for at in range(2):
        rendered(backends[at], flat_jobs([1]))
    assert len(pool._alive - before) == 2
    backends[0].close()
    del backends[1]
    assert pool._alive <= before


FORKING = """
import gc, os, signal, sys, torch
from gpuaug.backends.dali import DaliBackend
from tests.backends.programs import encoded, image_job, np, rendered

torch.set_num_threads(1)
backend = DaliBackend(torch.device("cpu"), torch.contiguous_format)
use = lambda: rendered(backend, [image_job(encoded(np.full((8, 8, 3), 9, "u1")))])[0].mean()
use()
for act in (use, backend.close, lambda: globals().update(backend=None), lambda: None):
    if not os.fork():
        signal.alarm(60)
        act()
        gc.collect()
        sys.exit(0)
    assert os.wait()[1] == 0
assert use() == 9
"""


def test_a_forked_child_neither_uses_nor_deletes_inherited_pipelines():
    root = Path(__file__).parents[3]
    ended = subprocess.run(
        [sys.executable, "-c", FORKING], cwd=root, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("data", [b"\xff\xd8\xff\xd9\0\0", JPEG[: JPEG.index(b"\xff\xda")]])
def test_a_file_with_no_scan_is_left_to_the_host(data):
    assert needs_host(data, math.prod(SIZE))


def test_a_backend_closed_during_a_run_frees_that_pipeline(monkeypatch):
    before, run_pipeline = set(pool._alive), Pipeline.run
    backend = DaliBackend(torch.device("cpu"), torch.contiguous_format)
    lent = []

    def close_and_run(pipeline, *args, **inputs):
        lent.append(pipeline)
        backend.close()
        return run_pipeline(pipeline, *args, **inputs)

    monkeypatch.setattr(Pipeline, "run", close_and_run)
    rendered(backend, flat_jobs([1]))
    assert lent
    assert pool._alive <= before
