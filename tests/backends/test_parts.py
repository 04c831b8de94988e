import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gpuaug._errors import BadSample
from gpuaug.plan.steps.function import Call, Portable
from gpuaug.samples.jobs import Results
from tests.backends.programs import (
    add,
    crop,
    encoded,
    holder,
    image_job,
    mask_job,
    output,
    resize,
    run,
    seat,
)

SIZE = (64, 96)


def flat(level):
    return np.full((*SIZE, 3), level, np.uint8)


def sample(row, source=None):
    ops = [resize(SIZE, (24, 32))]
    return [image_job(source or encoded(flat(row)), ops), mask_job(flat(row)[:, :, :1].copy(), ops)]


def test_parts_added_by_many_threads_fill_one_batch(open_batched):
    backend, samples = open_batched(), [sample(row) for row in range(40)]
    backend.part_bytes = 5 * flat(0).nbytes
    results, work = seat(samples), backend.begin()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, [work] * 40, samples))
    assert sum(holder(image) is not None for image, _ in samples) >= 30
    work.finish()
    work.hand_over()
    assert results.failures == {}
    for column in zip(*samples, strict=True):
        assert all(holder(job) is holder(column[0]) for job in column)
        levels = holder(column[0]).float().mean((1, 2, 3)).cpu()
        assert (levels - torch.arange(40)).abs().max() < 0.01


@pytest.mark.parametrize("kind", ["jpeg", "array"])
def test_a_part_lets_go_of_its_sources(open_batched, kind):
    class File(bytearray):
        """Bytes that can be weakly referenced."""

    backend, alive = open_batched(), []
    backend.part_bytes = 3 * flat(0).nbytes
    results, work = Results(30), backend.begin()
    for row in range(30):
        source = File(encoded(flat(row))) if kind == "jpeg" else flat(row)
        job = image_job(bytes(source) if kind == "jpeg" else source, [crop(0, 0, SIZE)])
        if kind == "jpeg":
            job.sources[0].encoded = source
        alive.append(weakref.ref(source))
        job.rows, job.results = np.array([row]), results
        work.add(job)
        # One idle DALI pipeline may still hold its last part's input.
        assert sum(ref() is not None for ref in alive) <= 7


def test_a_row_that_failed_can_be_added_again(open_batched):
    work, samples = open_batched().begin(), [sample(10 * row) for row in range(3)]
    results = seat(samples)
    bad, _ = sample(1, (png := encoded(flat(1), "PNG"))[:43] + bytes(len(png) - 59) + png[-16:])
    bad.rows, bad.results = np.array([1]), results
    add(work, [*samples[0], bad])
    problem = results.failures.pop(1)
    assert isinstance(problem, BadSample)
    assert "picture" in str(problem)
    add(work, [*samples[2], *samples[1]])
    work.finish()
    work.hand_over()
    assert results.failures == {}
    assert holder(samples[0][1])[:, 0, 0, 0].tolist() == [0, 10, 20]


def test_a_failing_function_fails_only_its_own_row(open_batched):
    def refuse_sevens(image):
        if next(levels) == 7:
            raise ValueError("a seven")
        return image + 1

    step = Call(Portable(refuse_sevens), np.arange(1))
    jobs = [image_job(flat(level), [step]) for level in (5, 7, 9)]
    levels = iter((5, 7, 9))  # Reading them from the image would wait for a card.
    failures = run(open_batched(), [[job] for job in jobs])
    assert list(failures) == [1]
    assert "a seven" in str(failures[1])
    assert [output(jobs[row]).mean().round() for row in (0, 2)] == [6, 10]


def test_a_parts_own_error_is_not_blamed_on_a_sample(open_batched, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    backend = open_batched()
    backend.part_bytes = 1
    monkeypatch.setattr(backend, "run", exhausted)
    work = backend.begin()
    add(work, sample(0))
    with pytest.raises(MemoryError):
        work.finish()


def test_a_ragged_column_reserves_no_whole_batch(open_batched):
    jobs = [image_job(flat(row), [crop(0, 0, (20 + row, 30))]) for row in range(4)]
    run(open_batched(), [[job] for job in jobs])
    assert [holder(job).shape for job in jobs] == [(1, 3, 20 + row, 30) for row in range(4)]


def test_outputs_outlive_later_batches_and_close(open_batched):
    backend, kept = open_batched(), []
    for batch in range(6):
        kept.append([sample(10 * batch + row) for row in range(2)])
        run(backend, kept[-1])
        if batch % 3 == 2:
            backend.close()
            backend.close()
    levels = [round(output(image).mean().item()) for samples in kept for image, _ in samples]
    assert levels == [10 * batch + row for batch in range(6) for row in range(2)]
