import re

import pytest
import torch

from benchmarks.card import __main__ as card
from benchmarks.card import measure, progress, rows, training
from benchmarks.contenders import ours, torchvision
from gpuaug.bench.workloads import Case

TINY = ["--rehearse", "--data", "none"]


def test_a_rehearsal_gives_no_speed(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GPUAUG_SELF_CHECK", "0")
    chosen = ["--only", "throughput on photos", "--contender", "gpuaug-kornia", "dali"]
    status = card.main([*TINY, "--out", str(tmp_path), *chosen])
    printed, report = capsys.readouterr().out, (tmp_path / "report.md").read_text()
    assert status == 0, report
    assert "REHEARSAL" in printed
    assert "REHEARSAL" in report
    assert re.search(r"gpuaug-kornia, cuda +\| +passed \|.*Triton", report)
    assert (tmp_path / "plot.png").is_file()
    logs = "".join(path.read_text() for path in tmp_path.glob("stages/*.log"))
    assert not re.search(r"images/s|\d ?(s|ms|%)(\W|$)", printed + report + logs)
    for item in progress.read(tmp_path / "stages" / "throughput-on-photos.jsonl"):
        assert (item.result["rounds"], item.result["first_batch_seconds"]) == ([], None)


@pytest.fixture
def measured(tmp_path, monkeypatch):
    """Runs a stage's code in this process, on some rows."""
    monkeypatch.setenv(progress.FILE_VARIABLE, str(tmp_path / "progress.jsonl"))
    monkeypatch.setenv(progress.DEADLINE_VARIABLE, "0")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)

    def run(kind, *contenders, workload="photos"):
        monkeypatch.setitem(measure._ROWS, kind, lambda workload: map(rows.Row, contenders))
        measure.main([kind, workload, *TINY])
        return progress.read(tmp_path / "progress.jsonl")

    return run


@pytest.mark.gpu
@pytest.mark.standin
def test_training_is_rehearsed_with_no_speed(measured, capsys):
    items = measured("training", torchvision("cuda"), ours("kornia", "cuda"), workload="streets")
    assert [(item.status, item.detail) for item in items] == [("passed", "")] * 2
    assert not any(item.result["rounds"] or item.result["first_batch_seconds"] for item in items)
    assert capsys.readouterr().out == ""


@pytest.mark.gpu
@pytest.mark.standin
def test_a_card_that_keeps_time_gets_its_rounds(measured, monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: 1.0)
    (item,) = measured("throughput", ours("cpu", "cuda"))
    assert [each["images"] > 0 for each in item.result["rounds"]] == [True, True]


@pytest.mark.gpu
@pytest.mark.standin
@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
def test_a_row_says_that_it_fell_back_or_failed(measured, monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(pytest.importorskip("triton.runtime.jit").JITFunction, "run", refuse)
    contenders = ours("no-such", "cuda"), ours("kornia", "cuda"), ours("cpu", "cuda")
    broken, fallen, sound = measured("throughput", *contenders)
    assert (broken.status, fallen.status, sound.status) == ("failed", "failed", "passed")
    assert "no-such" in broken.detail
    assert re.match("fell back: .*no compiler", fallen.detail)


@pytest.mark.gpu
def test_a_step_trains_the_model(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    case = Case("photos", [], 2, 1, (64, 64))
    step, (batch,) = training.TrainingStep(case), training.fixed_batch(case)(1)
    before = step.model.fc.bias.detach().clone()
    for _ in range(20):  # In float16, the first steps may only find their scale.
        step(batch)
        if not torch.equal(step.model.fc.bias, before):
            return
    pytest.fail("the weights never changed")
