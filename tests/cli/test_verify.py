import json

import pytest

from gpuaug.cli import main
from tests.datasets import helpers
from tests.datasets.helpers import coco_document, picture, voc_xml, write


@pytest.fixture
def verify(capsys):
    def run(*arguments):
        status = main(["verify", *map(str, arguments), "--json"])
        report = json.loads(capsys.readouterr().out)
        assert status == (1 if report["problems"] else 0)
        found = {(p["kind"], p["file"].rpartition("/")[2]) for p in report["problems"]}
        return report["layout"], report["samples"], found

    return run


def test_every_layout_is_detected(tmp_path, verify):
    for name in ("cat/1.jpg", "dog/1.jpg"):
        picture(tmp_path / "photos" / name)
    picture(tmp_path / "city/leftImg8bit/val/ulm/u_leftImg8bit.png")
    picture(tmp_path / "city/gtFine/val/ulm/u_gtFine_labelIds.png")
    assert verify(tmp_path / "photos") == ("classes", 2, set())
    assert verify(tmp_path / "photos/cat") == ("images", 1, set())
    assert verify(write(tmp_path / "l.csv", "photos/cat/1.jpg,0")) == ("list", 1, set())
    assert verify(tmp_path / "city") == ("cityscapes", 1, set())
    assert verify(helpers.streets(tmp_path / "s")) == ("segmentation", 3, set())
    assert verify(tmp_path / "s/images", tmp_path / "s/masks") == ("segmentation", 3, set())
    assert verify(helpers.coco(tmp_path / "c")) == ("coco", 2, set())
    assert verify(helpers.voc(tmp_path / "v")) == ("voc", 2, set())
    assert verify(helpers.yolo(tmp_path / "y")) == ("yolo", 3, set())


def test_faults_in_masks_are_all_reported(tmp_path, verify):
    whole = (helpers.streets(tmp_path) / "images/a.jpg").read_bytes()
    write(tmp_path / "images/a.jpg", whole[:-8])
    picture(tmp_path / "masks/b.png", 1, size=(5, 5))
    picture(tmp_path / "masks/c.png", 200)
    picture(tmp_path / "images/d.jpg")
    picture(tmp_path / "masks/e.png")
    assert verify(tmp_path)[2] == {
        ("unreadable", "a.jpg"),
        ("size", "b.png"),
        ("mask ids", "c.png"),
        ("unpaired", "d.jpg"),
        ("unpaired", "e.png"),
    }


def test_stated_classes_and_thresholds(tmp_path, verify):
    helpers.streets(tmp_path)
    assert verify(tmp_path, "--classes", 2)[2] == {("mask ids", "c.png")}
    assert verify(tmp_path, "--classes", 2, "--ignore", 2)[2] == set()
    (tmp_path / "masks/a.png").unlink()
    picture(tmp_path / "masks/a.jpg")
    assert verify(tmp_path)[2] == {("mask ids", "a.jpg")}
    assert verify(tmp_path, "--threshold", 127)[2] == set()


@pytest.mark.parametrize("box", [[30, 5, 20, 10], [10, 5, -4, 10], [10, 5, 0, 10]])
def test_bad_boxes(tmp_path, verify, box):
    assert verify(helpers.coco(tmp_path, coco_document({"bbox": box})))[2] == {("box", "a.jpg")}


def test_one_bad_annotation_hides_no_other(tmp_path, verify):
    write(helpers.voc(tmp_path / "v") / "Annotations/a.xml", "<annotation>")
    write(tmp_path / "v/Annotations/b.xml", voc_xml(size=(40, 20)))
    assert verify(tmp_path / "v")[2] == {("annotation", "a.xml"), ("size", "b.jpg")}
    write(helpers.yolo(tmp_path / "y") / "labels/train/a.txt", "1 20 10 8 8")
    write(tmp_path / "y/labels/val/c.txt", "1 0.9 0.5 0.5 0.5")
    assert verify(tmp_path / "y")[2] == {("annotation", "a.txt"), ("box", "c.jpg")}


def test_names_cannot_command_the_terminal(tmp_path, capsys):
    write(tmp_path / "a\x1b[2J\n\udcff.jpg")
    assert main(["verify", str(tmp_path)]) == 1
    assert main(["verify", str(tmp_path / "\x1b[2J")]) == 2
    printed = capsys.readouterr()
    assert r"a\x1b[2J\n\udcff.jpg" in printed.out
    assert "\x1b" not in printed.out + printed.err


@pytest.mark.parametrize(
    "name", ["segmentation", "detection/coco", "detection/voc", "detection/yolo"]
)
def test_real_datasets_are_sound(shared_data, verify, name):
    assert verify(shared_data / name)[1:] == (24 if name == "segmentation" else 12, set())
