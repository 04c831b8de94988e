"""The self-check on a card, its timings, and the routes that "auto" takes from them."""

import ctypes
import json
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

import gpuaug
from gpuaug import transforms as T
from gpuaug.backends import choice, routes
from gpuaug.backends.routes import Timing
from gpuaug.backends.selfcheck import probe, timing, trial, verdicts
from gpuaug.backends.selfcheck.verdicts import TIMING, Verdict, absence
from gpuaug.cli import main
from tests.backends.programs import encoded
from tests.loading import waves

CARD = torch.device("cuda", 0)
EVERY_PATH = "kornia", "triton", "dali"


def figures(size, **routes):
    """Each route's milliseconds: in all, on the host's two cores, and on the card."""
    return [
        Timing(size, route.replace("_", "-"), *(ms and ms / 1e3 for ms in costs), cores=2)
        for route, costs in routes.items()
    ]


@pytest.mark.parametrize(
    ("timed", "expected"),
    [
        ({}, "dali"),
        ({"dali": (2, 1, 0.1), "triton": (1, 2, 0.5)}, "triton"),  # Speed decides.
        ({"dali": (1.1, 1, 0.1), "triton": (1, 2, 0.1)}, "dali"),  # Close: the host is freer.
        ({"dali_card": (1, 1, 0.9), "triton": (1.1, 2, 0.1)}, "triton"),  # The card is freer.
        ({"dali": (1.1, 1, None), "cpu": (1, 2, None)}, "dali"),
        ({"kornia": (1, 1, 1), "cpu": (2, 2, 2)}, "cpu"),  # Triton has passed since.
    ],
)
def test_the_choice(timed, expected):
    timings = figures("small", **timed) + figures("large", cpu=(0.1, 0.1, 0.1))
    assert routes.choose(EVERY_PATH, timings, "small") == expected


def test_only_what_passed_and_what_the_user_left_open_is_a_candidate(monkeypatch):
    assert routes.candidates(EVERY_PATH, "small") == ["dali", "dali-card", "triton", "cpu"]
    assert routes.candidates(["kornia"], "large") == ["kornia", "cpu"]
    monkeypatch.setenv("GPUAUG_DALI_HUFFMAN_THRESHOLD", "5000")
    assert "dali-card" not in routes.candidates(EVERY_PATH, "small")


@pytest.fixture
def fastest(monkeypatch, tmp_path):
    """Has the self-check pass every path, and find these routes the fastest for each size."""
    pytest.importorskip("nvidia.dali")
    pytest.importorskip("triton", minversion="3.6")
    winners = {}

    def examine(paths, device, passed):
        timings = [
            Timing(size, route, 0.001 if route == winner else 0.004, 0.002, 0.0005, 2)
            for size, winner in winners.items()
            for route in routes.candidates(EVERY_PATH, size)
        ]
        return {path: Verdict(path, "ok", "", timings * (path == TIMING)) for path in paths}

    monkeypatch.delenv("GPUAUG_SELF_CHECK")
    monkeypatch.setenv("GPUAUG_HOME", str(tmp_path))
    monkeypatch.setattr(verdicts, "examine", examine)
    return winners


@pytest.fixture
def mixed():
    """A small JPEG, a large one and a PNG, each with a mask."""
    files = encoded(waves(40, 50)), encoded(waves(1000, 1001)), encoded(waves(40, 50), "PNG")
    sizes = (40, 50), (1000, 1001), (40, 50)
    masks = (gpuaug.Mask(np.full(size, row, np.uint8)) for row, size in enumerate(sizes))
    return list(zip(map(gpuaug.Image, files), masks, strict=True))


RUNNERS = {"dali": "DALI on", "dali-card": "DALI on", "triton": "Triton", "cpu": "on the CPU"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("small", "large"),
    [("triton", "dali"), ("dali-card", "dali"), ("dali", "cpu"), ("cpu", "cpu"), ("triton",) * 2],
)
def test_each_file_takes_the_route_of_its_size(fastest, mixed, small, large):
    fastest.update(small=small, large=large)
    crop = T.CenterCrop(32)
    for sample, route in zip(mixed, (small, large, "triton"), strict=True):
        with gpuaug.DataLoader([sample[0]], transform=crop) as loader:
            (resampling,) = (line for line in loader.explain().splitlines() if "resample:" in line)
        assert RUNNERS[route] in resampling
    with gpuaug.DataLoader(mixed, 3, transform=crop) as loader:
        ((images, masks),) = loader
    ((right_images, right_masks),) = gpuaug.DataLoader(mixed, 3, transform=crop, device="cpu")
    assert (images.cpu() - right_images).abs().mean((1, 2, 3)).max() < 2 / 255
    assert torch.equal(masks.cpu(), right_masks)


@pytest.mark.gpu
@pytest.mark.parametrize(("small", "threshold"), [("dali", 10**6), ("dali-card", 0)])
def test_entropy_decoding_moves_to_the_card_only_if_that_won(fastest, small, threshold):
    fastest.update(small=small, large="dali")
    backend = choice.open_backend("auto", CARD, torch.contiguous_format)
    assert backend._settings.huffman_threshold == threshold


@pytest.mark.gpu
def test_the_figures_are_shown_and_the_choice_holds_for_a_loaders_life(fastest, photos, capsys):
    fastest.update(small="triton", large="dali")
    loader = gpuaug.DataLoader(photos)
    before = loader.explain()
    assert "up to a megapixel take: host decoding, then Triton" in before
    assert "DALI: 250 images/s; for each, host 2.00 ms and card 0.50 ms" in before
    loader.close()
    fastest.update(small="dali-card")
    assert main(["check"]) == 0
    assert "DALI, entropy decoding on the card: 1,000 images/s" in capsys.readouterr().out
    assert loader.explain() == before != gpuaug.DataLoader(photos).explain()
    loader.close()
    assert main(["check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["auto"], report["routes"]) == ("dali", {"small": "dali-card", "large": "dali"})
    assert len(report["timings"]) == 7
    verdicts._in_this_process.clear()
    assert verdicts.verdicts_on([TIMING], CARD)[TIMING].timings[0] == Timing(**report["timings"][0])


@pytest.mark.gpu
def test_every_installed_path_passes_the_self_check(monkeypatch, tmp_path, capsys, card):
    monkeypatch.setenv("GPUAUG_HOME", str(tmp_path))
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    for path in (*EVERY_PATH, "cpu"):
        assert f"{path:8}{'missing' if absence(path) else 'ok'}" in printed
    # The stand-in has no clock, and so leaves the usual order.
    assert ("images/s" in printed) == (card is None) != ("could not be timed" in printed)


@pytest.mark.gpu
@pytest.mark.parametrize("mistake", ["whole column", "hand-over"])
def test_the_self_check_sees_dalis_output_go_wrong(monkeypatch, mistake):
    dali = pytest.importorskip("gpuaug.backends.dali")
    if mistake == "whole column":
        copy = dali.PipelinePool.copy
        monkeypatch.setattr(
            dali.PipelinePool, "copy", lambda *a: a[2].zero_() if a[2].ndim == 4 else copy(*a)
        )
    else:
        monkeypatch.setattr(
            dali, "replace", lambda job, sources: replace(job, sources=[x.flip(1) for x in sources])
        )
    assert "from the CPU's result" in probe.check("dali", CARD).detail


@pytest.fixture
def with_a_clock(monkeypatch, card):
    """Small files and, on the stand-in, the host's clock, so that the timing's code can run."""
    monkeypatch.setattr(timing, "_FILES", {"small": ((40, 50), 2), "large": ((45, 60), 1)})
    monkeypatch.setattr(timing, "_SIDE", 32)
    if card is not None:
        record = torch.cuda.Event.record

        def record_the_time(event, stream=None):
            event.time = time.perf_counter()
            record(event, stream)

        monkeypatch.setattr(torch.cuda.Event, "record", record_the_time)
        monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda a, b: 1e3 * (b.time - a.time))


@pytest.mark.gpu
@pytest.mark.usefixtures("with_a_clock")
def test_each_route_is_timed_but_for_one_that_is_wrong(monkeypatch, card):
    passed = [path for path in ("kornia", "dali") if not absence(path)]
    wanted = [(size, route) for size in routes.SIZES for route in routes.candidates(passed, size)]
    timings = probe.timed(CARD, passed).timings
    assert [each[:2] for each in timings] == wanted
    assert all(each.seconds > 0 < each.host_seconds for each in timings)
    assert card is None or {each.card_seconds for each in timings} == {None}
    monkeypatch.setattr("gpuaug.backends.cpu.to_device", lambda batch, _: batch * 0)
    timings = probe.timed(CARD, ["kornia"]).timings
    assert [each.route for each in timings] == ["kornia", "kornia"]


@pytest.mark.gpu
@pytest.mark.usefixtures("with_a_clock")
def test_the_cards_share_counts_only_if_every_route_has_one(monkeypatch):
    shares = [0.5, 0.25, 0.5, 0.25, 0.5, None, 0.5, 0.25]
    monkeypatch.setattr(timing._Rounds, "card", lambda _: shares.pop(0))
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0)
    for expected in ([0.5, 0.25] * 2, [None] * 4):
        assert [each.card_seconds for each in timing.time_routes(CARD, ["kornia"])] == expected


@pytest.mark.gpu
@pytest.mark.usefixtures("with_a_clock")
def test_a_busy_card_leaves_the_timing_undecided(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(trial, "difference", exhausted)
    assert probe.timed(CARD, ["kornia"]).status == "undecided"


@pytest.mark.gpu
@pytest.mark.standin
@pytest.mark.usefixtures("with_a_clock")
def test_the_cards_share_is_the_profilers_time_on_the_card(monkeypatch):
    """No profiler sees the stand-in, so the trace is one of the host, with every event renamed."""
    monkeypatch.setattr(timing, "ProfilerActivity", SimpleNamespace(CUDA=ProfilerActivity.CPU))
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(
        timing._Rounds, "_run", lambda self: [(torch.ones(9).sum(), self._batch(0))[1]]
    )
    assert {each.card_seconds for each in timing.time_routes(CARD, ["kornia"])} == {None}
    monkeypatch.setattr(timing, "DeviceType", SimpleNamespace(CUDA=DeviceType.CPU))
    assert all(each.card_seconds > 0 for each in timing.time_routes(CARD, ["kornia"]))


def test_the_driver_is_named_by_its_file_or_else_by_its_library(monkeypatch, tmp_path):
    def tell(version):
        ctypes.cast(version, ctypes.POINTER(ctypes.c_int))[0] = 12080

    monkeypatch.setattr(verdicts, "Path", lambda _: tmp_path / "version")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuDriverGetVersion=tell))
    assert verdicts._driver() == "for CUDA 12.8"
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15")
    assert verdicts._driver() == "550.54.15"


def test_an_old_triton_fails_its_check(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.5.1")
    assert probe.check("triton", torch.device("cpu"))[1:3] == ("failed", "Triton 3.5.1 is too old")


@pytest.mark.gpu
def test_dali_passes_its_check_with_no_triton():
    pytest.importorskip("nvidia.dali")
    assert probe.check("dali", CARD, ["kornia"]).status == "ok"
