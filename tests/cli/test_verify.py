import json
import shutil

import numpy as np
import pytest

from gpuaug._errors import warn_once
from gpuaug.cli import main
from gpuaug.datasets.reading import files
from tests.datasets import helpers
from tests.datasets.helpers import coco_document, picture, voc_xml, write

BOX = (1, 1, 5, 5)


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


def test_doubts_about_folders(tmp_path, verify):
    assert ("ambiguous", "mask") in verify(helpers.drive(tmp_path / "drive"))[2]
    for name in ("train/a", "train/c", "val/c"):
        picture(tmp_path / "classes" / name / "1.jpg")
        write(picture(tmp_path / f"voc/{name}.jpg").with_suffix(".xml"), voc_xml((name[-1], BOX)))
    write(tmp_path / "classes/train/a/scan.dcm")
    (tmp_path / "classes/train/d").mkdir()
    archive = shutil.make_archive(tmp_path / "classes", "zip", tmp_path / "classes")
    assert verify(archive)[2] == {("unreadable", "scan.dcm"), ("empty", "d"), ("ambiguous", "val")}
    assert verify(tmp_path / "voc")[2] == {("ambiguous", "val")}


def test_doubts_about_annotations(tmp_path, verify):
    document = coco_document({"bbox": []}, {"keypoints": [1, 1, 2, 3, 3, 2]})
    found = verify(helpers.coco(tmp_path / "coco", document))[2]
    assert found == {(kind, "instances_val2017.json") for kind in ("box", "ambiguous")}
    write(helpers.yolo(tmp_path / "y") / "data.yaml", "train: images/train\ntest: D:/b/images")
    assert verify(tmp_path / "y") == ("yolo", 2, {("annotation", "images")})
    for content in ("image,x,y,species\na.jpg,12,30,owl", "a.jpg,16 0 5\nb.jpg,7"):
        assert verify(write(tmp_path / "l.csv", content))[2] == {("annotation", "l.csv")}


def test_warnings_from_other_layers_are_problems(tmp_path, verify, monkeypatch):
    def warning(path, real=files.dataset_root):
        warn_once("some pixels are lost")
        return real(path)

    monkeypatch.setattr(files, "dataset_root", warning)
    assert verify(helpers.streets(tmp_path / "set"))[2] == {("warning", "set")}


def test_what_a_loader_says_once_is_said_of_every_file(tmp_path, verify):
    for name, shape in {"a": (13, 64, 64), "b": (64, 64, 13), "c": (3, 40, 40)}.items():
        np.save(tmp_path / name, np.zeros(shape, np.uint8))
    assert verify(tmp_path)[2] == {("warning", "a.npy"), ("warning", "c.npy")}


def test_a_tar_that_is_cut_between_members_fails(tmp_path, capsys):
    from tests.storage.test_archives import FOUR

    (tmp_path / "a.tar").write_bytes(FOUR[:3072])
    assert main(["verify", str(tmp_path / "a.tar")]) == 2
    assert "incomplete" in capsys.readouterr().err
