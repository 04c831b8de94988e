"""Runs the notebooks and the demo at a small size, and looks at what they produce."""

import base64
import io
import json
import re
import runpy
import shlex
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from tests.datasets.helpers import picture
from tests.loading import waves

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # torch's threads spin badly beside other tests.


def pets(folder, count, size):
    """Oxford-IIIT Pet's layout, which torchvision takes for a finished download. Pets are red."""
    root, rng = folder / "data/oxford-iiit-pet", np.random.default_rng(0)
    (root / "annotations/trimaps").mkdir(parents=True)
    (root / "images").mkdir()
    for number in range(count):
        trimap = PIL.Image.new("L", (size + 9 * (number % 3), size), 2)
        centre = (rng.uniform(0.3, 0.7, 2) * trimap.size).tolist()
        PIL.ImageDraw.Draw(trimap).circle(centre, size * 0.33, fill=1, outline=3, width=2)
        trimap.save(root / f"annotations/trimaps/pug_{number}.png")
        pixels = waves(*trimap.size[::-1]) // 2
        pixels[np.asarray(trimap) == 1, 0] += 127
        # Some of the publisher's files are in other formats than their names say.
        kind = "GIF" if number == 1 else "JPEG"
        PIL.Image.fromarray(pixels).save(root / f"images/pug_{number}.jpg", kind)
    (root / "images/pug_0.mat").write_bytes(b"MATLAB")
    rows = [f"pug_{number} 1 2 1\n" for number in range(count)]
    (root / "annotations/trainval.txt").write_text("".join(rows[: count * 6 // 7]))
    (root / "annotations/test.txt").write_text("".join(rows[count * 6 // 7 :]))


def read(number, settings=""):
    """Nothing is installed: the second cell is left out."""
    notebook = nbformat.read(NOTEBOOKS[number - 1], as_version=4)
    notebook.cells[2].source += f"\nCITYSCAPES = 'cityscapes'\n{settings}"
    del notebook.cells[1]
    return notebook


def cell_with(notebook, text):
    (cell,) = (cell for cell in notebook.cells if text in cell.source)
    return cell


def run(notebook, folder, then=""):
    notebook.cells.append(nbformat.v4.new_code_cell(then))
    NotebookClient(notebook, timeout=800, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def text_of(outputs):
    return "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)


def pictures_of(outputs):
    encoded = [o["data"]["image/png"] for o in outputs if "image/png" in o.get("data", {})]
    return [np.array(PIL.Image.open(io.BytesIO(base64.b64decode(one))), int) for one in encoded]


def test_notebooks_are_valid_store_no_outputs_and_install_their_checkout(monkeypatch):
    notebooks = [nbformat.read(path, as_version=4) for path in NOTEBOOKS]
    for notebook in notebooks:
        nbformat.validate(notebook)
        assert not any(cell.get("outputs") for cell in notebook.cells)
    (cell,) = {notebook.cells[1].source for notebook in notebooks}
    code, magics = TransformerManager().transform_cell(cell), []
    shell = SimpleNamespace(run_line_magic=lambda *line: magics.append(" ".join(line)))

    exec(code, {"get_ipython": lambda: shell})
    assert not magics  # gpuaug is importable.
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    exec(code, {"get_ipython": lambda: shell})

    (words,) = map(shlex.split, magics)
    assert words[:3] == ["pip", "install", "--quiet"]
    assert (NOTEBOOKS[0].parent / words[3] / "pyproject.toml").samefile(ROOT / "pyproject.toml")


def test_cityscapes_is_taken_where_it_is(tmp_path, monkeypatch):
    for split in ("train", "val"):
        picture(
            tmp_path / f"cityscapes/leftImg8bit/{split}/ulm/u_leftImg8bit.png",
            (9, 9, 9),
            (20, 40, 3),
        )
        picture(
            tmp_path / f"cityscapes/gtFine/{split}/ulm/u_gtFine_labelIds.png", [26] * 30 + [4] * 10
        )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torchvision.datasets.OxfordIIITPet", None)
    found = [{}, {}, {}]
    for number, names in enumerate(found, 1):
        notebook = read(number)
        exec(notebook.cells[1].source + "\n" + cell_with(notebook, "download=True").source, names)

    assert found[0]["paths"] == ["cityscapes/leftImg8bit/val/ulm/u_leftImg8bit.png"]
    assert found[2]["folder"] == Path("cityscapes/leftImg8bit/val")
    car, ignored = np.unique(np.asarray(found[1]["val_set"][0][1]))
    assert (found[1]["classes"][car], ignored) == ("car", 255)

    choice, caches = cell_with(read(2), "psutil.virtual_memory").source, []
    for spare in (10_000, 2_000, 500):  # The one sample is 3,200 bytes.
        monkeypatch.setattr("psutil.virtual_memory", partial(SimpleNamespace, available=spare))
        exec(choice, found[1])
        caches.append(found[1]["cache"])
    assert [(c.ram, c.quality) for c in caches] == [(True, None), (True, 95), (None, 95)]


def test_migration_gives_the_same_pictures(tmp_path):
    pets(tmp_path, 17, 300)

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

    def small():
        sizes = "SIZE, TIMED_STEPS, SAVE_EVERY, BATCH_SIZE = (64, 64), 1, 8, 4"
        notebook = read(2, f"{sizes}\nBACKBONE_WEIGHTS = None")
        # MobileNet's own batch statistics take hundreds of steps to settle.
        cell_with(
            notebook, "def train_step"
        ).source += "\nfor m in model.modules(): m.momentum = 0.3"
        return notebook

    pets(tmp_path, 28, 80)
    cut = small()
    training = cell_with(cut, "losses.append")
    line = "        if len(losses) % SAVE_EVERY"
    drop = "        if len(losses) == 11: print('losses', losses); raise ConnectionError\n"
    training.source = training.source.replace(line, drop + line)
    with pytest.raises(CellExecutionError, match="ConnectionError"):
        run(cut, tmp_path)
    before = losses_in(text_of(training.outputs))

    outputs = run(small(), tmp_path, then="print('losses', losses)")

    text = text_of(outputs)
    losses = losses_in(text)
    assert "Resuming after step 8" in text  # That is two batches into the second epoch.
    assert "epoch 1:" not in text
    assert len(losses) == 24
    # Steps 9 to 11 ran twice. Other batches or weights would move their losses by several percent.
    assert losses[:11] == pytest.approx(before, rel=5e-3)
    assert np.mean(losses[-6:]) < 0.6 * losses[0]
    assert len(re.findall(r"^(torch's loader|gpuaug|gpuaug, cached) .* images/s", text, re.M)) == 3
    # Either class everywhere scores under 0.4.
    assert float(re.search(r"mIoU: ([\d.]+) over 4 images", text)[1]) > 0.6
    assert "Warning" not in text
    assert len(pictures_of(outputs)) == 2
    assert [path.name for path in (tmp_path / "gpuaug-runs").iterdir()] == ["pets-lraspp.pt"]


def test_comparison_plots_the_images_and_gives_a_verdict(tmp_path, monkeypatch, capsys):
    pets(tmp_path, 4, 64)
    monkeypatch.chdir(tmp_path)
    cells = read(3, "ROUNDS, SECONDS = 1, 0.05").cells

    # Its work is done in a subprocess, so a kernel would only add to the time.
    exec("\n".join(cell.source for cell in cells if cell.cell_type == "code"), {})

    text = capsys.readouterr().out
    assert "4 images from 'data/oxford-iiit-pet/images'" in text
    assert re.search(r"On the CPU, gpuaug gives [\d,.]+ images/s|the GPU is \w+", text)
    plot = np.array(PIL.Image.open("throughput.png"), int)
    assert (plot[..., 2] > plot[..., 0] + 50).mean() > 0.005  # gpuaug's bars are blue.


def test_demo_explains_and_writes_a_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")

    printed = capsys.readouterr().out
    assert "fused into 1 pass" in printed
    assert "216 samples in 24 batches" in printed
    assert np.array(PIL.Image.open(tmp_path / "out" / "demo.png")).std() > 40
