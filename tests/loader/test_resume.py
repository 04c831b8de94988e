"""One seed gives one run, and a saved state continues it."""

import itertools
import json
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import gpuaug
from tests.loader.helpers import AUGMENT, NOISE, Calls, Noise, Stream, plain, run


class GlobalShuffle:
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        indices = list(range(12))
        self.shuffle(indices)
        return iter(indices)


def sharded():
    return {"sampler": data.DistributedSampler(range(12), 2, 1)}


ORDERS = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1.0] * 12, 12)},
    "python": lambda: {"sampler": GlobalShuffle(random.shuffle)},
    "numpy": lambda: {"sampler": GlobalShuffle(np.random.shuffle)},
    "distributed": sharded,
}


def make(dataset=None, **options):
    return gpuaug.DataLoader(dataset or Noise(), 2, transform=AUGMENT, **options)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("order", ["shuffle", "weighted", "python", "numpy"])
def test_one_seed_gives_one_run_for_any_worker_or_thread_count(monkeypatch, order):
    runs, before = [], (plain(torch.get_rng_state()), random.getstate())
    for threads, workers in [(1, 0), (5, 0), (2, 2)]:
        monkeypatch.setenv("GPUAUG_THREADS", str(threads))
        loader = make(seed=4, num_workers=workers, **ORDERS[order]())
        runs.append([run(loader), run(loader)])
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][0] != runs[0][1]
    assert runs[0][0] != run(make(seed=5, **ORDERS[order]()))
    assert (plain(torch.get_rng_state()), random.getstate()) == before


def test_with_no_seed_torchs_decides_and_the_order_is_torchs():
    runs = []
    for workers in (0, 2):
        torch.manual_seed(2)
        runs.append(run(make(shuffle=True, num_workers=workers)))
    torch.manual_seed(2)
    assert runs[0] == runs[1]
    assert [indices for _, indices, _ in runs[0]] == run(data.DataLoader(range(12), 2, True))


def test_a_repeated_index_is_drawn_afresh():
    batches = run(make(sampler=[3] * 12, seed=0))
    assert len({str(images) for images, _, _ in batches}) == 6


def test_set_epoch_chooses_the_pass():
    loader = make(shuffle=True, seed=0)
    passes = [run(loader) for _ in range(3)]
    loader.set_epoch(1)
    assert [run(loader), run(loader)] == passes[1:]


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("order", ORDERS)
def test_resume_gives_the_remaining_batches_and_reads_no_others(order, seed):
    loader = make(seed=seed, **ORDERS[order]())
    loader.set_epoch(3)
    batches, states = zip(*((plain(batch), saved(loader)) for batch in loader), strict=True)
    for taken, state in enumerate(states, 1):
        resumed = make(**ORDERS[order]())
        resumed.load_state_dict(state)
        assert saved(resumed) == state
        before = plain(torch.get_rng_state())
        assert run(resumed) == list(batches[taken:])
        assert resumed.dataset.fetched == [i for _, (_, some), _ in batches[taken:] for i in some]
        assert plain(torch.get_rng_state()) == before


@pytest.mark.parametrize("options", [lambda: {"shuffle": True, "seed": 1}, ORDERS["generator"]])
@pytest.mark.parametrize("taken", [0, 2, 7])
def test_later_passes_follow_with_another_worker_count(options, taken):
    loader, resumed = make(num_workers=2, **options()), make(**options())
    run(loader)
    batches = iter(loader)
    run(itertools.islice(batches, taken))
    resumed.load_state_dict(saved(loader))
    rest = run(batches)
    assert [run(resumed), run(resumed)] == [rest or run(loader), run(loader)]


def test_a_resumed_pass_can_be_saved_again_and_survives_set_epoch():
    whole, state = run(make(shuffle=True, seed=0)), saved(make(seed=0))
    for expected in whole:
        loader = make(shuffle=True, seed=0)
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert plain(next(iter(loader))) == expected
        state = saved(loader)


def test_a_version_1_state_loads():
    state = {
        "version": 1, "dataset_length": 12, "batch_size": 2, "epoch": 2, "seed": None,
        "batches": 4, "also": [], "checksum": 0, "rank": 1, "ranks": 1, "workers": 4,
        "base_seed": 5, "shuffle_seed": 6, "sampler_epoch": None, "random": {},
    }  # fmt: skip
    loader = make(shuffle=True)
    loader.load_state_dict(state)
    batches = list(loader)
    order = torch.randperm(12, generator=torch.Generator().manual_seed(6))
    assert torch.equal(torch.cat([indices for _, indices, _ in batches]), order[8:])
    # The draws that this state gave when the format was fixed.
    assert batches[0][2].tolist() == pytest.approx([0.4630416190440283, 0.9846022528021274])
    assert loader.state_dict().keys() == state.keys()
    assert loader.state_dict()["epoch"] == 3


def test_the_state_is_small():
    loader = gpuaug.DataLoader(range(100_000), 2, shuffle=True)
    next(iter(loader))
    assert len(json.dumps(loader.state_dict())) < 400


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"dataset_length": 13}, "length of 13.* has 12"),
        ({"batch_size": 3}, "size of 3.* has 2"),
        ({"version": 2}, "version 1.* version 2"),
        ({"batches": -1}, "count, not -1"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_with_both_values(change, said):
    with pytest.raises(ValueError, match=said):
        make().load_state_dict(saved(make()) | change)


def test_a_sampler_that_cannot_be_replayed_is_reported():
    loader = make(sampler=list(range(12)))
    next(iter(loader))
    resumed = make(sampler=list(range(12))[::-1])
    resumed.load_state_dict(saved(loader))
    with pytest.warns(gpuaug.GpuaugWarning, match="other indices"):
        run(resumed)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterable_dataset_is_replayed(workers):
    loader, resumed = (make(Stream(Noise().__getitem__, 13), num_workers=workers) for _ in "ab")
    batches = iter(loader)
    run(itertools.islice(batches, 3))
    resumed.load_state_dict(state := saved(loader))
    assert run(resumed) == run(batches)
    with pytest.raises(ValueError, match="worker count"):
        make(loader.dataset, num_workers=2 - workers).load_state_dict(state)


def test_batches_taken_out_of_order_are_not_repeated():
    released = multiprocessing.Event()

    def sample(index):
        assert index or released.wait(60)
        return gpuaug.Image(NOISE), index

    loader, resumed = make(Calls(sample), num_workers=2, in_order=False), make(Calls(sample))
    batches = iter(loader)
    early = next(batches)[1].tolist()
    resumed.load_state_dict(saved(loader))
    released.set()
    assert early != [0, 1]
    assert sorted(early + torch.cat([indices for _, indices in resumed]).tolist()) == [*range(12)]


def test_a_batch_that_raised_is_tried_again_on_resume():
    loader = gpuaug.DataLoader(Calls(lambda index: index // (index != 2), 4))
    with pytest.raises(gpuaug.SampleError):
        list(loader)
    mended = gpuaug.DataLoader(range(4))
    mended.load_state_dict(saved(loader))
    assert [int(index) for index in mended] == [2, 3]


@pytest.mark.parametrize("told", ["loader", "dataset"])
def test_a_hugging_face_stream_resumes_in_its_epoch(told):
    datasets = pytest.importorskip("datasets")

    def fresh():
        stream = datasets.Dataset.from_dict({"id": range(8)}).to_iterable_dataset(2)
        return gpuaug.DataLoader(stream.shuffle(seed=1, buffer_size=4), 2)

    loader, resumed = fresh(), fresh()
    (loader if told == "loader" else loader.dataset).set_epoch(3)
    assert next(iter(loader))["id"].tolist() == [0, 5]
    resumed.load_state_dict(saved(loader))
    assert [batch["id"].tolist() for batch in resumed] == [[6, 4], [3, 7], [2, 1]]


@pytest.mark.parametrize("kind", [Calls, Stream])
@pytest.mark.parametrize("taken", [0, 1])
@pytest.mark.parametrize("epochs", [[], [3]])
def test_a_dataset_is_told_its_epoch_on_resuming_only_if_it_was_before(kind, taken, epochs):
    loader, resumed = (gpuaug.DataLoader(kind(int, 4)) for _ in "ab")
    heard = []
    loader.dataset.set_epoch, resumed.dataset.set_epoch = id, heard.append
    run(loader)
    for epoch in epochs:
        loader.set_epoch(epoch)
    if taken:
        next(iter(loader))
    resumed.load_state_dict(saved(loader))
    assert (len(run(resumed)), heard) == (4 - taken, epochs)
