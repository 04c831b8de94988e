import errno
import os
import resource
from pathlib import Path

import pytest
import torch
from torch.utils import data

import gpuaug
from gpuaug import transforms as T
from gpuaug.transforms.base import Transform
from tests.loader.helpers import NOISE, Calls, Files, Stream, grey_files, run

pytestmark = pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
WORKERS = pytest.mark.parametrize("workers", [0, 1])


@pytest.fixture(params=["png", "jpg"])
def damaged(request, tmp_path):
    """Ten files, of which number 3 is cut in half and number 6 is empty."""
    paths = grey_files(tmp_path, 10, request.param, side=256)
    whole = Path(paths[3]).read_bytes()
    Path(paths[3]).write_bytes(whole[: len(whole) // 2])
    Path(paths[6]).write_bytes(b"")
    return Files(paths)


def labels_of(loader):
    """Each batch's labels, once its images are seen to be theirs."""
    batches = list(loader)
    for images, labels in batches:
        assert (images.cpu().flatten(1) == 10 * labels[:, None]).all()
    return [labels.tolist() for _, labels in batches]


def make(dataset, batch_size=4, **options):
    return gpuaug.DataLoader(dataset, batch_size, dtype=torch.uint8, seed=0, **options)


def test_an_error_comes_at_its_batch_and_the_pass_can_go_on(damaged, backend):
    batches, seen = iter(make(damaged, 2, **backend)), []
    for _ in range(5):
        try:
            seen.append(next(batches)[1].tolist())
        except gpuaug.SampleError as error:
            seen.append((error.index, error.source, error.source in str(error)))
    bad = [(index, damaged.paths[index], True) for index in (3, 6)]
    assert seen == [[0, 1], bad[0], [4, 5], bad[1], [8, 9]]


def test_skip_shortens_the_batch(damaged, backend):
    loader = make(damaged, on_error="skip", **backend)
    with pytest.warns(gpuaug.GpuaugWarning, match=r"Skipped dataset\[[36]\].*[36]\.(png|jpg)"):
        assert labels_of(loader) == labels_of(loader) == [[0, 1, 2], [4, 5, 7], [8, 9]]
    assert [(e.index, e.source) for e in loader.skipped] == [(i, damaged.paths[i]) for i in (3, 6)]


def test_replace_keeps_the_batch_whole(damaged, backend):
    loader = make(damaged, on_error="replace", **backend)
    labels = labels_of(loader)
    assert [labels[0][:3], labels[1][:2], labels[1][3]] == [[0, 1, 2], [4, 5], 7]
    assert [len(batch) for batch in labels] == [4, 4, 2]
    assert {error.index for error in loader.skipped} == {3, 6}
    assert labels == labels_of(make(damaged, on_error="replace", num_workers=2, **backend))


@pytest.mark.parametrize("sampler", [list, data.SubsetRandomSampler])
def test_a_replacement_never_comes_from_outside_the_sampler(damaged, sampler):
    loader = make(damaged, 3, sampler=sampler([3, 6, 9]), on_error="replace")
    assert labels_of(loader) == [[9, 9, 9]]


def test_an_emptied_batch_is_left_out_or_refilled_when_distributed(damaged):
    assert len(labels_of(make(damaged, 1, on_error="skip"))) == 8
    shards = [data.DistributedSampler(damaged, 2, rank, shuffle=False) for rank in (0, 1)]
    steps = [len(labels_of(make(damaged, 1, sampler=one, on_error="skip"))) for one in shards]
    assert steps == [5, 5]


def test_a_stream_skips_or_repeats(damaged):
    stream = Stream(damaged.__getitem__, 8)
    assert labels_of(make(stream, on_error="skip")) == [[0, 1, 2], [4, 5, 7]]
    assert labels_of(make(stream, on_error="replace")) == [[0, 1, 2, 0], [4, 5, 7, 7]]


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def raises_at_five(index):
    if index == 5:
        raise Unpicklable("planted", "fault")
    return index


class Batched(Calls):
    def __getitems__(self, indices):
        return list(map(self.function, indices))


@WORKERS
@pytest.mark.parametrize("kind", [Calls, Batched, Stream])
def test_a_dataset_that_raises_is_named_by_index(kind, workers):
    with pytest.raises(gpuaug.SampleError, match=r"dataset\[5\].*planted fault") as caught:
        list(make(kind(raises_at_five, 8), num_workers=workers))
    assert caught.value.index == 5
    assert workers or isinstance(caught.value.__cause__, Unpicklable)


@WORKERS
def test_none_is_named_by_index_and_can_be_skipped(workers):
    samples = [0, 1, None, 3]
    with pytest.raises(gpuaug.SampleError, match=r"dataset\[2\].*returned None"):
        list(make(samples, num_workers=workers))
    assert next(iter(make(samples, num_workers=workers, on_error="skip"))).tolist() == [0, 1, 3]
    assert len(next(iter(make(samples, num_workers=workers, on_error="replace")))) == 4


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_dataset_where_everything_fails_ends_in_an_error(tmp_path, on_error):
    missing = Files([str(tmp_path / "gone.jpg")] * 6)
    with pytest.raises(gpuaug.SampleError, match=r"The last was.*gone.jpg"):
        list(make(missing, on_error=on_error))


def test_an_endless_stream_of_failures_ends_too():
    with pytest.raises(gpuaug.SampleError, match="in a row"):
        list(make(Stream(lambda _: None, 10**12), on_error="skip"))


def test_many_bad_samples_give_few_warnings():
    loader = make([1] + [None] * 150, on_error="skip")
    with pytest.warns(gpuaug.GpuaugWarning) as said:
        run(loader)
    assert (len(said), len(loader.skipped)) == (12, 150)


def test_a_failing_drive_is_never_skipped(tmp_path, monkeypatch):
    def fail(path, *_):
        raise OSError(errno.EIO, "Input/output error", "photo.jpg")

    with pytest.raises(gpuaug.SampleError, match=r"photo\.jpg.*Input/output"):
        list(make(Calls(fail), on_error="skip"))

    monkeypatch.setattr("gpuaug.storage.failures.PAUSES", (0.0, 0.0))
    read_bytes = gpuaug.storage.failures.persist
    monkeypatch.setattr(
        "gpuaug.storage.store.read_or_open", lambda path, *_: read_bytes(fail, path)
    )
    loader = make(Files(grey_files(tmp_path, 1)), on_error="skip")
    with pytest.raises(gpuaug.SampleError, match=r"0\.png.*storage failed"):
        list(loader)
    assert not loader.skipped


@pytest.mark.parametrize(
    ("sample", "transform", "said"),
    [
        (torch.zeros(3, 4, 4), lambda: T.CenterCrop(2), "no leaves"),
        (gpuaug.Image(NOISE), Transform, "records nothing"),
    ],
)
def test_a_fault_in_the_program_is_never_skipped(sample, transform, said):
    loader = make([sample], transform=transform(), on_error="skip")
    with pytest.raises(gpuaug.SampleError, match=rf"dataset\[0\].*{said}"):
        list(loader)
    assert not loader.skipped


@pytest.mark.parametrize(
    ("sample", "said"),
    [
        (lambda path: gpuaug.Image(path + "x"), "no such file.*Check the path"),
        (lambda path: (gpuaug.Image(path), gpuaug.Mask(NOISE[..., 0])), r"\(16, 16\).*resize"),
        (gpuaug.Image, "pad_if_needed"),
    ],
    ids=["missing", "mask of another size", "crop too large"],
)
def test_errors_name_the_index_the_file_and_the_remedy(tmp_path, sample, said):
    (path,) = grey_files(tmp_path, 1)
    with pytest.raises(gpuaug.SampleError, match=rf"dataset\[0\].*{said}") as caught:
        list(make([sample(path)], transform=T.RandomCrop(20)))
    assert path in str(caught.value)


def on_odd_samples(step):
    def sample(index):
        if index % 2:
            step(gpuaug.Image(NOISE))
        return gpuaug.Image(NOISE)

    return Calls(sample, 6)


def never_skipped(dataset, said, **options):
    for on_error in ("raise", "skip", "replace"):
        loader = make(dataset, on_error=on_error, **options)
        with pytest.raises(gpuaug.SampleError, match=said) as caught:
            list(loader)
        assert "on_error" not in str(caught.value)
        assert not loader.skipped


@pytest.mark.parametrize("option", [{"mode": "rgb"}, {"mod": "L"}, {"channel_axis": 1}])
def test_a_wrong_option_of_a_leaf_is_never_skipped(option):
    never_skipped(on_odd_samples(lambda _: gpuaug.Image(NOISE, **option)), next(iter(option)))


def test_an_untranslated_step_that_cannot_take_its_input_is_never_skipped():
    samples = [gpuaug.Image(NOISE)] * 2
    never_skipped(samples, "tensor only after", transform=lambda image: image.permute(2, 0, 1))


def raising(error):
    def step(_):
        raise error

    return step


SHORTAGES = {
    "out of memory": lambda _: bytearray(2**60),
    "ran out of memory": lambda _: torch.empty(2**60, dtype=torch.uint8),
    "disk is full": raising(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))),
    "ulimit -n": raising(OSError(errno.EMFILE, os.strerror(errno.EMFILE))),
    "No module named": lambda _: __import__("a_module_that_is_not_installed"),
}


@pytest.mark.parametrize("said", SHORTAGES)
def test_the_machines_failure_is_never_skipped_wherever_it_comes(said):
    step, samples = SHORTAGES[said], [gpuaug.Image(NOISE)] * 2
    never_skipped(on_odd_samples(step), said)
    never_skipped(samples, said, transform=step)
    never_skipped(samples, said, transform=T.Lambda(step))


def test_a_workers_shortage_is_found_behind_the_error_that_blames_the_file():
    def read(_):
        try:
            bytearray(2**60)
        except MemoryError as error:
            raise ValueError("a damaged file") from error

    never_skipped(on_odd_samples(read), "out of memory", num_workers=1)


def test_a_worker_with_no_descriptors_left_says_so():
    def sample(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        return torch.zeros(100_000)

    with pytest.raises(RuntimeError, match=r"Too many open files.*ulimit -n"):
        list(make(Calls(sample), num_workers=1, on_error="skip"))


def test_a_loader_with_no_descriptors_for_its_workers_says_so(leftovers):
    loader, limits = make(range(4), num_workers=2), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="Too many open files") as caught:
            iter(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "ulimit -n" in caught.value.__notes__[0]
    assert not leftovers.settled()


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_rank_whose_stream_loses_a_batch_is_told(damaged, monkeypatch, on_error):
    def warned(indices):
        stream = Stream(lambda at: damaged[indices[at]], len(indices))
        with pytest.warns(gpuaug.GpuaugWarning) as said:
            list(make(stream, 2, on_error=on_error))
        return sum("fewer steps than the other ranks" in str(one.message) for one in said)

    assert warned([0, 1, 3, 6]) == 0
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert warned([0, 3, 1, 6]) == 0
    assert warned([0, 1, 3, 6, 3, 6]) == 1


@pytest.mark.parametrize(
    ("step", "said"),
    [(torch.from_numpy, "holds no pixels"), (SHORTAGES["out of memory"], "out of memory")],
)
def test_a_handler_that_blames_the_file_hides_no_cause(step, said):
    def read(leaf):
        try:
            step(leaf)
        except Exception:
            raise ValueError("could not load") from None

    never_skipped(on_odd_samples(read), said)


def test_a_fallback_that_meets_bad_data_is_skipped():
    def read(_):
        try:
            __import__("a_module_that_is_not_installed")
        except ImportError:
            int("seven")

    with pytest.warns(gpuaug.GpuaugWarning, match="seven"):
        assert len(list(make(on_odd_samples(read), batch_size=1, on_error="skip"))) == 3
