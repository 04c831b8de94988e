import io
import json
import shutil
import tarfile

import numpy as np
import PIL.Image
import pytest

from gpuaug._errors import GpuaugWarning, warn_once
from gpuaug.cli import main
from gpuaug.datasets import ImageFolder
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


def packed(source, capsys):
    out = source.with_name("shards")
    assert main(["pack", str(source), str(out)]) == 0
    capsys.readouterr()
    return out


def shard(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return path


def test_shards_are_found_by_folder_pattern_or_content(tmp_path, verify, capsys):
    out = packed(helpers.yolo(tmp_path / "y"), capsys)
    assert verify(out) == verify(out / "*.tar") == ("shards", 3, set())
    assert verify(out / "{train,val}-000000.tar") == ("shards", 3, set())
    assert verify(*out.glob("*.tar")) == ("shards", 3, set())
    assert verify((out / "train-000000.tar").rename(tmp_path / "a.tar")) == ("shards", 2, set())
    image = picture(tmp_path / "a.png").read_bytes()
    assert verify(shard(tmp_path / "b.tar", {"a.png": image, "a.cls": b"1"}))[0] == "shards"
    classes = shard(tmp_path / "set_001.tar", {"cat/a.png": image, "dog/a.png": image})
    assert verify(classes) == ("classes", 2, set())
    assert main(["pack", str(out), str(tmp_path / "again")]) == 2
    assert "shards already" in capsys.readouterr().err


def test_every_fault_in_shards_is_reported(tmp_path, verify):
    image, small, odd = (
        picture(tmp_path / "files/a.png", *how).read_bytes() for how in ([1], [1, (5, 5)], [9])
    )
    sound = {"png": image, "mask.png": image, "cls": b"0"}
    samples = {
        "sound": sound,
        "cut": sound | {"png": image[:45]},
        "small": sound | {"mask.png": small},
        "odd": sound | {"mask.png": odd},
        "word": sound | {"cls": b"cat"},
        "bare": {"png": image},
    }
    members = {f"{name}.{key}": data for name, own in samples.items() for key, data in own.items()}
    whole = shard(tmp_path / "s-000001.tar", members).read_bytes()
    write(tmp_path / "s-000000.tar", whole[:1024])
    assert verify(tmp_path / "s-{000000..000002}.tar", "--classes", 2)[1:] == (
        6,
        {
            ("unreadable", "s-000000.tar"),
            ("unreadable", "s-000002.tar"),
            ("unreadable", "cut.png"),
            ("size", "small.mask.png"),
            ("mask ids", "odd.mask.png"),
            ("annotation", "word.cls"),
            ("unpaired", "bare"),
        },
    )


def test_packed_boxes_are_checked(tmp_path, verify, capsys):
    root = helpers.coco(tmp_path / "c", coco_document({"bbox": [30, 5, 20, 10]}))
    assert verify(packed(root, capsys))[2] == {("box", "00000000_a")}


@pytest.mark.parametrize(
    "remap",
    [
        "(0, 0, 0): 0, (128, 64, 0): 1",
        "{(0,0,0): 0, (128,64,0): 1}",
        '{"0,0,0": 0, "#804000": 1}',
        '\ufeff{\r\n"[0, 0, 0]": 0,\r\n"(128, 64, 0)": 1\r\n}\r\n',
    ],
)
def test_colour_masks_are_checked_through_a_remap(tmp_path, verify, capsys, remap):
    root = helpers.streets(tmp_path / "s")
    for name, colour in zip("abc", [(0, 0, 0), (128, 64, 0), (9, 0, 0)], strict=True):
        PIL.Image.new("RGB", (40, 20), colour).save(root / f"masks/{name}.png")
    remap = write(tmp_path / "remap.json", remap) if "\n" in remap else remap
    assert verify(root)[2] == {("mask ids", "b.png"), ("mask ids", "c.png")}
    assert verify(root, "--remap", remap, "--classes", 2)[2] == {("mask ids", "c.png")}
    assert len(verify(root, "--remap", remap, "--classes", 1)[2]) == 2
    assert verify(packed(root, capsys), "--remap", remap)[2] == {
        ("mask ids", "00000002_c.mask.png")
    }


def test_a_remap_of_ids_and_its_misuse(tmp_path, verify, capsys):
    root = helpers.streets(tmp_path / "s")
    assert verify(root, "--remap", "0=255,1=0,2=0", "--classes", 1)[2] == set()
    assert verify(root, "--remap", "1: 0", "--default", 255, "--classes", 1)[2] == set()
    assert main(["verify", str(root / "images"), "--remap", "0: 1"]) == 2
    assert "--remap is for masks" in capsys.readouterr().err
    for wrong in ("nowhere.json", "1, 2", "{}", "(1, 2): 3", "1: 0.5", "'road': 1"):
        with pytest.raises(SystemExit):
            main(["verify", str(root), "--remap", wrong])
        assert "no map of whole numbers" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["{}", "seg_{}", "{}2017"])
def test_splits_are_not_taken_for_classes(tmp_path, verify, form):
    train, val = form.format("train"), form.format("val")
    for name in (f"{train}/a/1.jpg", f"{train}/b/1.jpg", f"{val}/b/1.jpg"):
        picture(tmp_path / name)
    assert verify(tmp_path) == ("classes", 3, {("ambiguous", val)})
    with pytest.warns(GpuaugWarning, match="Pass one of these folders"):
        ImageFolder(tmp_path)


def test_classes_that_hold_a_splits_word_are_classes(tmp_path, verify):
    for name in ("test_tube/1.jpg", "train_station/1.jpg"):
        picture(tmp_path / name)
    assert verify(tmp_path) == ("classes", 2, set())


def test_images_with_a_channels_number_pair_with_their_masks(tmp_path, verify):
    for name in ("images/a_0000.png", "images/b_0000.png", "labels/a.png", "labels/b.png"):
        picture(tmp_path / name)
    assert verify(tmp_path) == ("segmentation", 2, set())


def test_every_format_that_is_read_is_listed(tmp_path, verify):
    for ending in ("pcx", "sgi", "dib"):
        PIL.Image.new("RGB", (4, 2)).save(tmp_path / f"a.{ending}")
    assert verify(tmp_path) == ("images", 3, set())


def test_a_gap_in_the_shards_numbers_is_found(tmp_path, verify, capsys):
    folder = packed(helpers.streets(tmp_path / "s"), capsys)
    (first,) = folder.iterdir()
    shutil.copy(first, folder / first.name.replace("0.tar", "2.tar"))
    assert verify(folder) == ("shards", 6, {("unreadable", first.name)})
    shutil.copy(first, folder / first.name.replace("0.tar", "1.tar"))
    assert verify(folder) == ("shards", 9, set())


def test_a_remap_file_has_a_pair_on_each_line_and_its_faults_are_named(tmp_path, verify, capsys):
    root, source = helpers.streets(tmp_path / "s"), tmp_path / "remap.yaml"
    write(source, "0: 255  # void\r\n1: 0\r\n\r\n2: 0\r\n")
    assert verify(root, "--remap", source, "--classes", 1)[2] == set()
    for text, cause in [("1: 0\n1: 2", "one new id"), ("1: 0\n2: null", "no number on line 2")]:
        with pytest.raises(SystemExit):
            main(["verify", str(root), "--remap", str(write(source, text))])
        assert cause in capsys.readouterr().err
