"""Runs the notebooks and the demo at a small size, and looks at what they produce."""

import base64
import io
import json
import re
import runpy
from pathlib import Path

import nbformat
import numpy as np
import PIL.Image
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setenv("GPUAUG_NOTEBOOK_SMALL", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # torch's threads spin badly beside other tests.


def read(number):
    return nbformat.read(NOTEBOOKS[number - 1], as_version=4)


def run(notebook, folder, then=""):
    notebook.cells.append(nbformat.v4.new_code_cell(then))
    NotebookClient(notebook, timeout=800, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def text_of(outputs):
    return "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)


def pictures_of(outputs):
    encoded = [o["data"]["image/png"] for o in outputs if "image/png" in o.get("data", {})]
    return [np.array(PIL.Image.open(io.BytesIO(base64.b64decode(one))), int) for one in encoded]


def test_notebooks_are_valid_store_no_outputs_and_install_alike():
    notebooks = [read(number) for number in (1, 2, 3)]
    for notebook in notebooks:
        nbformat.validate(notebook)
        assert not any(cell.get("outputs") for cell in notebook.cells)
    assert len({notebook.cells[2].source for notebook in notebooks}) == 1


@pytest.mark.parametrize(
    ("source", "installed"),
    [
        ("", "{checkout}"),
        ("{checkout}", "{checkout}"),
        ("file://{checkout}", "git+file://{checkout}"),
        ("nowhere", None),
    ],
)
def test_install_cell_takes_only_the_given_source(source, installed, tmp_path, monkeypatch):
    checkout = tmp_path.resolve()
    for folder in ("gpuaug", "notebooks"):
        (checkout / folder).mkdir()
    (checkout / "gpuaug" / "__init__.py").touch()
    monkeypatch.chdir(checkout / "notebooks")
    commands, cell = [], read(1).cells[2].source
    done = type("Done", (), {"returncode": 0})
    monkeypatch.setattr("subprocess.run", lambda command, **_: commands.append(command) or done)
    names = {"GPUAUG_SOURCE": source.format(checkout=checkout)}

    exec(cell, names)
    assert not commands  # gpuaug is importable.

    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    if installed is None:
        with pytest.raises(FileNotFoundError, match=r"nowhere\. Set GPUAUG_SOURCE"):
            exec(cell, names)
    else:
        exec(cell, names)
    assert [c[-1] for c in commands] == ([installed.format(checkout=checkout)] if installed else [])


def test_migration_gives_the_same_pictures(tmp_path):
    outputs = run(read(1), tmp_path)

    text = text_of(outputs)
    assert "use gpuaug.skimage.resize" in text
    assert "Bottleneck: dataset" in text
    assert "needs pixels" not in text  # Nothing fell back to computing in __getitem__.
    assert re.search(r"gpuaug: [\d,]+ images/s, [\d.]+ times", text)
    # Two levels is what backends may differ by. Another angle or crop gives over twenty.
    assert float(re.search(r"Mean difference: ([\d.]+)", text)[1]) < 2
    before, after, _ = pictures_of(outputs)
    assert before.std() > 40
    assert np.abs(before - after).mean() < 2


def test_segmentation_learns_and_resumes_after_a_disconnect(tmp_path):
    def losses_in(text):
        return json.loads(re.search(r"losses (\[.*\])", text)[1])

    cut = read(2)
    training = next(cell for cell in cut.cells if "losses.append" in cell.source)
    line = "        if len(losses) % SAVE_EVERY"
    drop = "        if len(losses) == 11: print('losses', losses); raise ConnectionError\n"
    training.source = training.source.replace(line, drop + line)
    with pytest.raises(CellExecutionError, match="ConnectionError"):
        run(cut, tmp_path)
    before = losses_in(text_of(training.outputs))

    outputs = run(read(2), tmp_path, then="print('losses', losses)")

    text = text_of(outputs)
    losses = losses_in(text)
    assert "Resuming after step 8" in text  # That is two batches into the second epoch.
    assert "epoch 1:" not in text
    assert len(losses) == 24
    # Steps 9 to 11 ran twice. Other batches or weights would move their losses by several percent.
    assert losses[:11] == pytest.approx(before, rel=5e-3)
    assert np.mean(losses[-6:]) < 0.6 * losses[0]
    # Answering "ground" everywhere scores under 0.2.
    assert float(re.search(r"mIoU: ([\d.]+)", text)[1]) > 0.4
    assert len(pictures_of(outputs)) == 2
    assert [path.name for path in (tmp_path / "gpuaug-runs").iterdir()] == ["scenes.pt"]


def test_comparison_plots_the_users_images_and_gives_a_verdict(tmp_path):
    (tmp_path / "my photos").mkdir()
    for number in range(4):
        PIL.Image.effect_noise((96, 64), 40).convert("RGB").save(
            tmp_path / f"my photos/{number}.jpg"
        )
    notebook = read(3)
    notebook.cells[1].source += "\nIMAGES = 'my photos'"

    outputs = run(notebook, tmp_path)

    text = text_of(outputs)
    assert "4 images: " in text
    assert re.search(r"On the CPU, gpuaug gives [\d,.]+ images/s|the GPU is \w+", text)
    (plot,) = pictures_of(outputs)
    assert (plot[..., 2] > plot[..., 0] + 50).mean() > 0.005  # gpuaug's bars are blue.


def test_demo_explains_and_writes_a_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")

    printed = capsys.readouterr().out
    assert "fused into 1 pass" in printed
    assert "216 samples in 24 batches" in printed
    assert np.array(PIL.Image.open(tmp_path / "out" / "demo.png")).std() > 40
