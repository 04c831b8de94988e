"""Planted delays are sleeps far longer than the real work, so verdicts hold on a busy machine."""

import json
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision.transforms as v1

import gpuaug
import gpuaug.skimage
from gpuaug import transforms as T
from gpuaug.loader.monitor.recorder import Recorder
from gpuaug.loader.monitor.stats import summarise
from gpuaug.storage import store
from gpuaug.storage.opened import EncodedImage
from tests.loader.helpers import NOISE, Calls, Files, Noise, grey_files, run

pytestmark = pytest.mark.filterwarnings("ignore:__getitem__ takes")
STAGES = ["storage", "dataset", "decode", "augment", "consumer"]


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """Runs a loader with one stage slowed down from some batch on, and gives its stats."""
    monkeypatch.setenv("GPUAUG_THREADS", "2")
    (path,) = grey_files(tmp_path, 1)

    def measure(slow_stage, batches, start=0, seconds=0.04, **options):
        taken = 0

        def slowed(stage, function):
            def call(*arguments):
                time.sleep(seconds * (stage == slow_stage and taken >= start))
                return function(*arguments)

            return call

        monkeypatch.setattr(store, "read_or_open", slowed("storage", store.read_or_open))
        # Storage that cannot be read ahead, or the loader would simply hide the delay.
        monkeypatch.setattr("gpuaug.storage.read_ahead.ReadAhead._has_room", lambda _: False)
        monkeypatch.setattr(store.Store, "wanted_ahead", 0)
        monkeypatch.setattr(EncodedImage, "patch", slowed("decode", EncodedImage.patch))
        dataset = Calls(slowed("dataset", lambda _: gpuaug.Image(path)), 2 * batches)
        transform = T.Lambda(slowed("augment", lambda pixels: pixels))
        loader = gpuaug.DataLoader(dataset, 2, transform=transform, backend="cpu", **options)
        for _ in loader:
            time.sleep(0.002 + 4 * seconds * (slow_stage == "consumer" and taken >= start))
            taken += 1
        return loader.stats()

    return measure


@pytest.mark.parametrize("stage", STAGES)
def test_each_planted_bottleneck_is_found(planted, stage):
    stats = planted(stage, batches=12)
    assert (stats.bottleneck, stats.batches, stats.samples) == (stage, 12, 24)
    assert max(stats.seconds_per_sample, key=stats.seconds_per_sample.get) == stage
    assert (stats.waiting_share < 0.1) == (stage == "consumer")
    assert stats.advice in str(stats)


def test_a_slow_dataset_is_found_in_workers(planted):
    assert planted("dataset", batches=16, num_workers=2).bottleneck == "dataset"


@pytest.mark.parametrize("stage", ["decode", "dataset", "consumer"])
def test_a_slowdown_in_mid_run_is_located(planted, stage):
    slowdown = planted(stage, batches=45, start=30, seconds=0.08).slowdown
    assert slowdown.cause == stage
    # The loader is up to four batches ahead when the delay begins.
    assert 28 <= slowdown.batch <= 36


def recorded(read_seconds):
    recorder = Recorder()
    recorder.threads = 1
    for number, seconds in enumerate(read_seconds):
        batch = SimpleNamespace(
            fetched=SimpleNamespace(seconds=0.0),
            read_seconds=np.array([seconds]),
            results=SimpleNamespace(decode_seconds=np.array([0.001])),
            task_seconds=[seconds + 0.002],
            finish_seconds=0.0,
            files_of=lambda _, number=number: [f"{number}.jpg"],
        )
        recorder.add(batch, 1, seconds + 0.002, 0.001 if number else None, 0.0)
    return recorder, summarise(recorder, store.Counters(), 0)


def test_a_long_run_is_located_in_bounded_memory():
    recorder, stats = recorded([0.001] * 9000 + [0.02] * 11000)
    assert len(recorder.spans) <= 512
    assert abs(stats.slowdown.batch - 9000) <= 64
    assert (stats.slowdown.cause, stats.batches) == ("storage", 20000)
    assert stats.trend[0].images_per_second == pytest.approx(250)
    assert stats.trend[-1].bottleneck == "storage"


@pytest.mark.parametrize(
    "read_seconds",
    [[0.01] * 100, [0.02] * 50 + [0.001] * 50, [0.01] * 70 + [3.0] + [0.01] * 29],
    ids=["level", "faster", "one hiccup"],
)
def test_no_slowdown_is_invented(read_seconds):
    assert recorded(read_seconds)[1].slowdown is None


def test_an_early_hiccup_hides_no_slowdown():
    _, stats = recorded([0.001] * 10 + [5.0] + [0.001] * 49 + [0.01] * 40)
    assert stats.slowdown[:2] == (60, "storage")


def test_the_slowest_files_come_first():
    _, stats = recorded([0.001] * 20 + [0.5, 0.001, 0.9] + [0.002] * 20)
    assert [name for name, _ in stats.slowest_files[:2]] == ["22.jpg", "20.jpg"]
    assert len(stats.slowest_files) == 5


def test_cache_hits_are_counted_and_names_stay_text(tmp_path):
    folder = tmp_path / "<script>"
    folder.mkdir()
    loader = gpuaug.DataLoader(Files(grey_files(folder, 4)), 2, cache="ram")
    assert "Iterate" in loader.stats().advice
    run(loader), run(loader)
    values = json.loads(json.dumps(loader.stats().as_dict()))
    assert (values["cache_hits"], values["cache_misses"], values["samples"]) == (4, 4, 8)
    for report in (loader.stats(), loader.explain()):
        assert "&lt;script&gt;" in report._repr_html_()
        assert "<script>" not in report._repr_html_()


def test_a_slow_getitem_gets_one_warning():
    dataset = Calls(lambda index: time.sleep(0.05) or index, 8)
    with pytest.warns(gpuaug.GpuaugWarning, match="num_workers") as said:
        run(gpuaug.DataLoader(dataset))
    assert len(said) == 1


def test_explain_lists_the_steps_and_their_fusion(backend):
    steps = [T.CenterCrop(20), T.Resize(10), T.RandomRotation((9, 9)), T.Normalize([0.5], [0.5])]
    sample = {"image": gpuaug.Image(NOISE), "boxes": gpuaug.Boxes([[8, 8, 20, 20]])}
    text = gpuaug.DataLoader([sample], transform=T.Compose(steps), **backend).explain()
    assert f"The {backend['backend']} backend runs on {backend['device']}" in text
    assert "steps: crop to (20, 20), resize to (10, 10), warp to (10, 10)" in text
    assert "fused into 1 pass(es)" in text
    assert "sample['boxes']: Boxes, moved on the host" in text
    assert repr(text) == text


@pytest.mark.filterwarnings("ignore:.*has no translation")
@pytest.mark.filterwarnings("error:.*needs pixels")
def test_explain_tells_what_is_recorded_what_runs_as_it_is_and_what_forced_pixels():
    def sample(_):
        image = T.Compose([T.CenterCrop(20), np.flipud])(gpuaug.Image(NOISE))
        return gpuaug.skimage.transform.resize(image, (9, 9)), np.median(gpuaug.Image(NOISE))

    steps = [v1.Resize(10), v1.RandomApply([v1.Lambda(np.fliplr)], p=0), v1.ToTensor()]
    text = gpuaug.DataLoader(Calls(sample), transform=v1.Compose(steps), num_workers=1).explain()
    assert "Recorded in __getitem__, on sample[0]: CenterCrop, resize\n" in text
    assert "Recorded from transform=: Resize, ToTensor\n" in text
    assert "Run as they are, in the workers: flipud, Lambda(fliplr)\n" in text
    line = sample.__code__.co_firstlineno + 2
    assert f"numpy.median, at {__file__}:{line} (`return gpuaug.skimage" in text


def test_explain_leaves_the_run_as_it_was():
    runs = []
    for explains in (False, True):
        torch.manual_seed(0)
        loader = gpuaug.DataLoader(
            Noise(), 4, shuffle=True, transform=T.Views(*[T.RandomCrop(4)] * 2)
        )
        assert not explains or "view 1" in loader.explain()
        runs.append(run(loader))
    assert runs[0] == runs[1]


def test_explain_with_nothing_to_render():
    assert "no leaves" in gpuaug.DataLoader([1]).explain()
    assert "empty" in gpuaug.DataLoader([]).explain()


def test_explain_names_the_same_decoder_before_and_after_a_pass(tmp_path):
    pytest.importorskip("nvidia.dali")
    (path,) = grey_files(tmp_path, 1, "jpg", side=64)
    loader = gpuaug.DataLoader([gpuaug.Image(path)], backend="dali", device="cpu")
    before = loader.explain()
    assert gpuaug.Image(path).shape == (64, 64, 3)
    list(loader)
    assert "decode: DALI" in before
    assert loader.explain() == before
    assert loader.stats().files_read == 1
