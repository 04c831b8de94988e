import runpy
from pathlib import Path

import numpy as np
from PIL import Image

EXAMPLE = Path(__file__).parents[1] / "examples" / "yolo.py"


def test_the_yolo_example_ends_without_mosaics(tmp_path, monkeypatch, capsys):
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for number in range(8):
        Image.fromarray(np.full((40, 60, 3), 200, np.uint8)).save(tmp_path / f"images/{number}.png")
        (tmp_path / f"labels/{number}.txt").write_text("0 0.5 0.5 0.8 0.8\n")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE))["main"](str(tmp_path), size=64, epochs=2)
    mixed, plain = (int(line.split()[2]) for line in capsys.readouterr().out.splitlines())
    assert mixed > 12
    assert plain == 8
    assert Image.open("out/yolo-1.png").width > 64
