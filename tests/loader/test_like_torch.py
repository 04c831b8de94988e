"""With no leaves, the loader is torch's."""

import collections
import inspect
import os
import random

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import gpuaug
from tests.loader.helpers import Calls, Stream, global_draws, plain, run

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Batched(Calls):
    def __getitems__(self, indices):
        return [self.function(index + 100) for index in indices]


class EagerSampler:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.randperm(self.count).tolist())

    def __len__(self):
        return self.count


def as_tuple(samples):
    return ("collated", samples)


def arguments_for(kind, count, order, batching, workers, generator, collate_fn):
    dataset = {"map": Calls, "batched": Batched, "stream": Stream}[kind](global_draws, count)
    arguments = {"dataset": dataset, "collate_fn": collate_fn, **workers}
    arguments["generator"] = torch.Generator().manual_seed(5) if generator else None
    if kind != "stream":
        arguments |= {
            "plain": {},
            "shuffle": {"shuffle": True},
            "weighted": {"sampler": data.WeightedRandomSampler([1.0] * count, 7)},
            "eager": {"sampler": EagerSampler(count)},
            "list": {"sampler": [0, 0, count - 1]},
            "batches": {"batch_sampler": [[0], [count - 1, 0, 0], [0, 0]]},
        }[order]
    return arguments if "batch_sampler" in arguments else arguments | batching


def three_passes(loader_class, arguments):
    """Everything that a program could see, with its own draws between the batches."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(3)
    loader, seen = loader_class(**arguments), []
    for _ in range(2):
        seen += [(plain(batch), torch.rand(()).item()) for batch in loader]
    return seen, plain(next(iter(loader), None)), torch.rand(()).item(), random.random()


@given(
    kind=st.sampled_from(["map", "map", "batched", "stream"]),
    count=st.integers(1, 11),
    order=st.sampled_from(["plain", "shuffle", "weighted", "eager", "list", "batches"]),
    batching=st.just({"batch_size": None})
    | st.fixed_dictionaries({"batch_size": st.integers(1, 4), "drop_last": st.booleans()}),
    workers=st.just({})
    | st.fixed_dictionaries(
        {
            "num_workers": st.integers(1, 2),
            "prefetch_factor": st.integers(1, 3),
            "persistent_workers": st.booleans(),
        }
    ),
    generator=st.booleans(),
    collate_fn=st.sampled_from([None, None, as_tuple]),
)
def test_batches_order_and_global_draws_are_torchs(**choices):
    expected = three_passes(data.DataLoader, arguments_for(**choices))
    assert three_passes(gpuaug.DataLoader, arguments_for(**choices)) == expected


def test_signature_begins_with_torchs():
    theirs = inspect.signature(data.DataLoader.__init__).parameters.values()
    ours = inspect.signature(gpuaug.DataLoader.__init__).parameters.values()
    described = [[(p.name, p.kind, p.default) for p in side] for side in (theirs, ours)]
    assert described[1][: len(theirs)] == described[0]


@pytest.mark.parametrize(
    "arguments",
    [
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"batch_size": None, "drop_last": True},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"timeout": -1},
        {"multiprocessing_context": "spawn"},
    ],
)
def test_conflicting_arguments_get_torchs_errors(arguments):
    messages = []
    for loader_class in (data.DataLoader, gpuaug.DataLoader):
        with pytest.raises(ValueError, match=r"option|multiprocessing") as caught:
            loader_class([1], **arguments)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    "arguments",
    [
        {"backend": "cuda"},
        {"dtype": torch.int64},
        {"memory_format": torch.preserve_format},
        {"on_error": "ignore"},
        {"leaves": [gpuaug.Image]},
        {"batch_transform": 3},
        {"seed": 1.5},
        {"stall_warning": -1},
        {"cache": "gpu"},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_bad_argument_is_named_at_once(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        gpuaug.DataLoader([1], **arguments)


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [16, 16, 10]), (True, [16, 16])])
def test_the_last_batch_is_never_padded(drop_last, sizes):
    images = [gpuaug.Image(np.zeros((4, 4, 3), np.uint8))] * 42
    loader = gpuaug.DataLoader(images, 16, drop_last=drop_last)
    assert [len(batch) for batch in loader] == sizes
    assert len(loader) == len(iter(loader)) == len(sizes)


def test_workers_know_themselves_and_run_collate_fn():
    def describe(_):
        info = data.get_worker_info()
        return info.id, info.num_workers, info.seed == torch.initial_seed(), info.dataset.mark

    def init(worker):
        data.get_worker_info().dataset.mark = worker + 10

    loader = gpuaug.DataLoader(
        Calls(describe, 2),
        num_workers=2,
        worker_init_fn=init,
        collate_fn=lambda samples: (*samples[0], os.getpid() == os.getppid(), os.getppid()),
    )
    assert list(loader) == [(id, 2, True, id + 10, False, os.getpid()) for id in (0, 1)]


def test_errors_of_worker_init_fn_and_collate_fn_keep_their_type():
    def fail(_):
        raise KeyError("planted")

    for arguments in ({"worker_init_fn": fail}, {"collate_fn": fail}):
        with pytest.raises(KeyError, match="planted"):
            list(gpuaug.DataLoader([1], num_workers=1, **arguments))


def test_a_failing_sampler_first_gives_its_earlier_batches():
    def indices():
        yield from range(2)
        raise LookupError("planted")

    batches = iter(gpuaug.DataLoader(range(4), sampler=indices(), num_workers=1))
    assert [int(next(batches)), int(next(batches))] == [0, 1]
    with pytest.raises(LookupError, match="planted"):
        next(batches)


def test_collate_fn_gets_pil_images_and_nones_untouched():
    samples = [(PIL.Image.new("RGB", (4, 4)), PIL.Image.new("L", (4, 4))), None]
    (batch,) = gpuaug.DataLoader(samples, 2, collate_fn=list)
    assert batch[0] is samples[0]
    assert batch[1] is None


def test_getitems_may_return_a_whole_batch():
    class Columns(Calls):
        def __getitems__(self, indices):
            return {"x": torch.tensor(indices)}

    arguments = {"dataset": Columns(None, 5), "batch_size": 2, "collate_fn": dict}
    assert run(gpuaug.DataLoader(**arguments)) == run(data.DataLoader(**arguments))


@pytest.mark.parametrize("workers", [0, 2])
def test_datapipes_are_shuffled_and_sharded_as_by_torch(workers):
    def batches(loader_class):
        torch.manual_seed(0)
        pipe = data.datapipes.iter.IterableWrapper(range(9)).shuffle().sharding_filter()
        return run(loader_class(pipe, 2, num_workers=workers))

    assert batches(gpuaug.DataLoader) == batches(data.DataLoader)


def test_no_backend_is_loaded_for_plain_samples():
    Point = collections.namedtuple("Point", "x y")
    (batch,) = gpuaug.DataLoader([Point(1, "a")], backend="dali", device="cuda:99")
    assert batch == Point(torch.tensor([1]), ("a",))


def test_pin_memory_pins_what_stays_on_the_host():
    loader = gpuaug.DataLoader([(gpuaug.Image(np.zeros((4, 4), np.uint8)), 1)], pin_memory=True)
    if torch.cuda.is_available():
        assert next(iter(loader))[1].is_pinned()
    else:
        with pytest.warns(UserWarning, match="pin_memory"):
            assert next(iter(loader))[1].tolist() == [1]
