"""Detection datasets as labelling tools and other trainers export them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask

import gpuaug
from gpuaug import transforms as T
from gpuaug.datasets import Coco, Voc, Yolo
from tests.datasets import helpers
from tests.datasets.helpers import coco_document, first_batch, picture, voc_xml, write

pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")

BOX = [10, 5, 30, 15]
ROW = "0 .5 .5 .5 .5"


def labelled(root, *names, row=ROW):
    for name in names:
        picture(root / name)
        write((root / name.replace("images/", "labels/")).with_suffix(".txt"), row)
    return root


def names_of(dataset, root):
    return [Path(path).resolve().relative_to(root).as_posix() for path in dataset.images]


def first(dataset, key, **options):
    return first_batch(dataset, **options)[1][key][0].tolist()


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("D:/day/images", "D:/night/images"),
        ("../day/images", "../night/images"),
        ("day/images", "/mnt/night/images"),
    ],
)
def test_shortened_yolo_paths_never_meet(tmp_path, train, val):
    root = labelled(tmp_path / "set", "images/1.png")
    write(root / "data.yaml", f"train: {train}\nval: {val}")
    for split, word in (("train", "day"), ("val", "night")):
        with pytest.raises(ValueError, match=f"{word}/images: .*YAML"):
            Yolo(root, split)
    labelled(root, "day/images/2.png", "night/images/3.png")
    assert names_of(Yolo(root), root) == ["day/images/2.png"]
    assert names_of(Yolo(root, "val"), root) == ["night/images/3.png"]


def test_a_shortened_split_takes_its_own_folder_and_no_other(tmp_path):
    labelled(tmp_path, "images/train/1.png", "images/val/2.png")
    write(tmp_path / "data.yaml", "train: images/train\nval: D:/b/images\ntest: ../test/images")
    assert names_of(Yolo(tmp_path), tmp_path) == ["images/train/1.png"]
    assert names_of(Yolo(tmp_path, "val"), tmp_path) == ["images/val/2.png"]
    with pytest.raises(ValueError, match="test/images"):
        Yolo(tmp_path, "test")


@pytest.mark.parametrize("prefix", ["", "data/", "/home/bo/darknet/data/", "D:\\set\\"])
@pytest.mark.parametrize(("valid", "has_settings"), [("valid", 1), ("test", 1), ("Validation", 0)])
def test_darknet_lists_are_splits(tmp_path, prefix, valid, has_settings):
    for split in ("train", valid):
        labelled(tmp_path, f"obj_{split}_data/1.png")
        write(tmp_path / f"{split}.txt", f"{prefix}obj_{split}_data/1.png\n")
    write(tmp_path / "obj.names", "owl\n")
    if has_settings:
        lists = f"train = {prefix}train.txt\nvalid = {prefix}{valid}.txt"
        write(tmp_path / "obj.data", f"classes = 1\n{lists}\nnames = {prefix}obj.names\n")
    assert names_of(Yolo(tmp_path), tmp_path) == ["obj_train_data/1.png"]
    dataset = Yolo(tmp_path, "val")
    assert (names_of(dataset, tmp_path), dataset.classes) == ([f"obj_{valid}_data/1.png"], ["owl"])


def test_a_picture_of_a_train_is_no_split(tmp_path):
    assert len(Yolo(labelled(tmp_path, "train.png", "bus.png"))) == 2


@pytest.mark.parametrize(
    "line", ["data/images/train/1.png", "images/train/1", "https://host.invalid/images/train/1.png"]
)
def test_lines_in_a_list_of_yolo_images(tmp_path, line):
    write(labelled(tmp_path, "images/train/1.png") / "train.txt", line)
    assert first(Yolo(write(tmp_path / "data.yaml", "train: train.txt")), "boxes") == [BOX]


@pytest.mark.parametrize("folder", ["train", "train/images", "images/Train"])
def test_a_split_of_poses_finds_its_settings(tmp_path, folder):
    name = "images/Train/1.png" if "Train" in folder else "train/images/1.png"
    labelled(tmp_path, name, row=f"{ROW} .3 .6")
    write(tmp_path / "tiger-pose.yaml", "train: train\nkpt_shape: [1, 2]\nnames: {0: tiger}")
    write(tmp_path / "notes.yaml", "- [unclosed")
    dataset = Yolo(tmp_path / folder)
    assert (first(dataset, "boxes"), dataset.classes) == ([BOX], ["tiger"])
    write(tmp_path / "other.yaml", "names: [lion]")
    with pytest.warns(gpuaug.GpuaugWarning, match="YAML files here differ"):
        Yolo(tmp_path / folder)


def test_poses_with_no_settings_ask_for_kpt_shape(tmp_path):
    for points in (".3 .6 2 .2 .4 2", ".3 .6 2"):
        with pytest.raises(ValueError, match=r"line 1: .*kpt_shape"):
            Yolo(labelled(tmp_path, "1.png", row=f"{ROW} {points}"))
    with pytest.warns(gpuaug.GpuaugWarning, match="kpt_shape"):
        Yolo(labelled(tmp_path, "1.png", row=f"{ROW} .3 .6 1 0 0 0"))


def test_only_a_test_split_may_have_no_labels(tmp_path):
    labelled(tmp_path, "train/images/1.png")
    for split in ("test", "val"):
        picture(tmp_path / split / "images/2.png")
    write(tmp_path / "data.yaml", "train: train/images\nval: val/images\ntest: test/images")
    for dataset in (Yolo(tmp_path, "test"), Yolo(tmp_path / "test/images")):
        assert first_batch(dataset)[1]["boxes"][0].shape == (0, 4)
    with pytest.raises(ValueError, match="no label file"):
        Yolo(tmp_path, "val")


def test_voc_splits_that_number_classes_apart(tmp_path):
    for name in ("train/bus", "train/car", "train/van", "Valid/van"):
        picture(tmp_path / f"{name}.jpg")
        write(tmp_path / f"{name}.xml", voc_xml((name[6:], (1, 1, 5, 5))))
    train = Voc(tmp_path / "train")
    with pytest.warns(gpuaug.GpuaugWarning, match=r"Valid: .*'bus', 'car'.*classes="):
        Voc(tmp_path / "Valid")
    for valid in (Voc(tmp_path / "Valid", classes=train.classes), Voc(tmp_path, "val")):
        assert valid[0][1]["labels"].tolist() == [3]
    with pytest.warns(gpuaug.GpuaugWarning, match="mixes the splits"):
        Voc(tmp_path)


def test_two_lines_of_a_voc_split_cannot_mean_one_image(tmp_path):
    write(helpers.voc(tmp_path) / "ImageSets/Main/val.txt", "day/a.jpg\nnight/a.jpg")
    with pytest.raises(ValueError, match=r"val.txt: .*night/a.jpg.*day"):
        Voc(tmp_path, "val")


def with_ids(*ids):
    document = coco_document({"image_id": ids[0]})
    for entry, image_id in zip(document["images"], ids, strict=True):
        entry["id"] = image_id
    return document


@pytest.mark.parametrize("ids", [["15", "16"], ["15", 9], [7, "f3"], ["007", "7"], [7, 2**70]])
def test_coco_ids_are_the_files_own(tmp_path, ids):
    assert Coco(helpers.coco(tmp_path, with_ids(*ids))).ids == ids


@pytest.mark.parametrize(("ids", "batched"), [(["f3", "a"], "f3"), (["15", "16"], 15)])
def test_the_manuals_detector_loop(tmp_path, ids, batched):
    manual = (Path(__file__).parents[2] / "docs/datasets.md").read_text()
    loop = re.search(r"^for images, batch in .*?(?=```)", manual, re.DOTALL | re.MULTILINE)[0]
    names = {"dataset": Coco(helpers.coco(tmp_path, with_ids(*ids))), "model": lambda _, t: t}
    exec(loop, names := names | {"gpuaug": gpuaug, "T": T, "torch": torch})
    assert names["losses"][0]["image_id"] == batched
    assert names["losses"][0]["boxes"].tolist() == [[160, 160, 480, 480]]


@pytest.mark.parametrize("side", [-1, "-1", 0, None])
def test_an_unknown_size(tmp_path, side):
    document = coco_document()
    document["images"][0] |= {"width": side, "height": side}
    assert first(Coco(helpers.coco(tmp_path, document)), "boxes") == [BOX]
    xml = voc_xml(("dog", (11, 6, 30, 15)), size=[side or ""] * 2)
    write(helpers.voc(tmp_path / "voc") / "Annotations/a.xml", xml)
    assert first(Voc(tmp_path / "voc"), "boxes") == [BOX]


def with_points(root, names, **options):
    document = coco_document({"keypoints": [20, 10, 2, 12, 14, 2, 5, 5, 2][: 3 * len(names)]})
    document["categories"][0]["keypoints"] = names
    return Coco(helpers.coco(root, document), **options)


@pytest.mark.parametrize(
    "names",
    [
        "lsho rsho",
        "earL earR",
        "RAnkle LAnkle",
        "L_elbow R_elbow",
        "leftEye rightEye",
        "left_eye_left right_eye_right",
        "tl tr",
    ],
)
def test_sides_as_skeletons_name_them(tmp_path, names):
    dataset = with_points(tmp_path, names.split())
    points = first(dataset, "keypoints", transform=T.RandomHorizontalFlip(1))
    assert points == [[[28, 14, 2], [20, 10, 2]]]


@pytest.mark.parametrize("names", ["1 2", "links rechts", "lsho rsho left_paw"])
def test_names_that_tell_no_sides(tmp_path, names):
    with pytest.warns(gpuaug.GpuaugWarning, match="flip_pairs"):
        with_points(tmp_path, names.split())
    assert with_points(tmp_path, names.split(), flip_pairs=[]).flip_pairs == []


@pytest.mark.parametrize("form", ["list", "text", "flat", "nested"])
def test_a_mask_with_no_bbox(tmp_path, form):
    pixels = np.zeros((20, 40), np.uint8, order="F")
    pixels[5:15, 10:30] = 1
    corners = [10, 5, 30, 5, 30, 15, 10, 15]
    counts = {
        "list": [205, *[10, 10] * 19, 10, 205],
        "text": coco_mask.encode(pixels)["counts"].decode(),
    }
    shapes = {key: {"size": [20, 40], "counts": runs} for key, runs in counts.items()}
    shape = (shapes | {"flat": corners, "nested": [corners]})[form]
    root = helpers.coco(tmp_path, coco_document({"bbox": None, "segmentation": shape}))
    assert first(Coco(root), "masks") == [pixels.tolist()]
    assert first(Coco(root, masks=False), "boxes") == [BOX]


@pytest.mark.parametrize(
    "empty",
    [
        {},
        {"bbox": [], "segmentation": [], "keypoints": []},
        {"segmentation": [[]]},
        {"segmentation": {"size": [20, 40], "counts": [800]}},
    ],
)
def test_an_annotation_with_no_shape_is_left_out(tmp_path, empty):
    document = coco_document()
    document["annotations"].insert(0, {"id": 41, "image_id": 7, "category_id": 5} | empty)
    with pytest.warns(gpuaug.GpuaugWarning, match=r"\[41\].*left out"):
        dataset = Coco(helpers.coco(tmp_path, document))
    assert (first(dataset, "boxes"), first(dataset, "labels")) == ([BOX], [3])


def test_a_box_under_another_name_is_not_taken_for_none(tmp_path):
    with pytest.raises(ValueError, match="annotation 0: bbox"):
        Coco(helpers.coco(tmp_path, coco_document({"bbox": None, "BBox": [1, 1, 2, 2]})))


def coco_file(path, *names, key="file_name"):
    images = [{"id": at, key: name} for at, name in enumerate(names)]
    return write(path, json.dumps({"images": images}))


def test_cvats_subsets(tmp_path):
    for subset in ("Train", "Test", "batch_20", "20"):
        picture(tmp_path / f"images/{subset}/a.jpg")
    coco_file(tmp_path / "annotations/instances_batch_20.json", "a.jpg")
    assert names_of(Coco(tmp_path), tmp_path) == ["images/batch_20/a.jpg"]
    for subset in ("Train", "Test"):
        coco_file(tmp_path / f"annotations/instances_{subset}.json", "a.jpg")
    for split, subset in ((None, "Train"), ("test", "Test"), ("BATCH_20", "batch_20")):
        assert names_of(Coco(tmp_path, split=split), tmp_path) == [f"images/{subset}/a.jpg"]
    with pytest.raises(ValueError, match="cannot choose"):
        Coco(tmp_path, split="batch_2")


@pytest.mark.parametrize(
    "form",
    [
        "..\\..\\media\\upload\\{n}\\{name}.jpg",
        "/data/upload/{n}/{name}.jpg",
        "images\\{name}.jpg",
        "C:\\Users\\bo\\{name}.jpg",
        "{name}",
        "https://host.invalid/upload/{n}/{name}.jpg?sig=1",
    ],
)
def test_label_studios_paths(tmp_path, form):
    names = ["ab12-x", "cd34-y"]
    expected = [f"images/{picture(tmp_path / f'images/{name}.jpg').name}" for name in names]
    written = [form.format(n=n, name=name) for n, name in enumerate(names)]
    source = coco_file(tmp_path / "result.json", *written)
    for dataset in (Coco(tmp_path), Coco(tmp_path / "images", source)):
        assert names_of(dataset, tmp_path) == expected


def test_lvis_finds_each_image_in_its_own_folder(tmp_path):
    names = ["train2017/9.jpg", "val2017/4.jpg", "val2017/9.jpg"]
    for name in names:
        picture(tmp_path / name)
    urls = [f"http://host.invalid/{name}" for name in names]
    source = coco_file(tmp_path / "lvis_v1_val.json", *urls, key="coco_url")
    assert names_of(Coco(tmp_path, source), tmp_path) == names
    with pytest.raises(ValueError, match="both lead to"):
        Coco(tmp_path / "val2017", source)
    coco_file(source, *urls[1:], key="coco_url")
    assert names_of(Coco(tmp_path / "val2017", source), tmp_path) == names[1:]


def test_urls_that_meet_are_named_without_their_secrets(tmp_path):
    picture(tmp_path / "a.jpg")
    urls = [f"https://bo:pw123@host.invalid/a.jpg?sig=s456{n}" for n in range(2)]
    with pytest.raises(ValueError, match="both lead to") as caught:
        Coco(coco_file(tmp_path / "result.json", *urls))
    assert not re.search("pw123|s456", str(caught.value))


@pytest.mark.parametrize(
    ("train", "val"),
    [("train2019", "val2019"), ("seg_train", "seg_test"), ("train/data", "dev/data")],
)
def test_splits_of_other_names_that_number_classes_apart_are_told_of(tmp_path, train, val):
    for folder, names in ((train, ["bus", "van"]), (val, ["van"]), ("other_test", ["ant"])):
        picture(tmp_path / folder / "1.jpg")
        write(tmp_path / folder / "1.xml", voc_xml(*((name, BOX) for name in names)))
    assert Voc(tmp_path / train).classes[1:] == ["bus", "van"]
    with pytest.warns(gpuaug.GpuaugWarning, match=r"lacks \['bus'\].*classes="):
        Voc(tmp_path / val)


def test_yolo_folders_may_be_capitalised(tmp_path):
    for split in ("Train", "Val"):
        picture(tmp_path / f"Images/{split}/1.PNG")
        write(tmp_path / f"Labels/{split}/1.TXT", ROW)
    assert first_batch(Yolo(tmp_path, "val"))[1]["boxes"][0].tolist() == [BOX]
    assert len(Yolo(tmp_path)) == 1


def test_darknets_settings_may_have_any_name(tmp_path):
    labelled(tmp_path, "obj/1.png", "obj/2.png")
    write(tmp_path / "pets.data", "train = data/a.txt\nvalid = data/b.txt\nnames = data/pets.names")
    for name, text in {"pets.names": "cat", "a.txt": "obj/1.png", "b.txt": "obj/2.png"}.items():
        write(tmp_path / name, text)
    dataset = Yolo(tmp_path, "val")
    assert (dataset.classes, [Path(path).name for path in dataset.images]) == (["cat"], ["2.png"])


def test_a_subset_may_have_a_long_name(tmp_path):
    write(tmp_path / "annotations/instances_a_b_c_d_e.json", json.dumps(coco_document()))
    picture(tmp_path / "images/a_b_c_d_e/a.jpg")
    assert Path(Coco(tmp_path).images[0]).parent.name == "a_b_c_d_e"


def test_a_bbox_of_zeros_gives_way_to_the_mask(tmp_path):
    entry = {"bbox": [0, 0, 0, 0], "segmentation": [[10, 5, 30, 5, 30, 15]]}
    _, target = first_batch(Coco(helpers.coco(tmp_path, coco_document(entry))))
    assert target["boxes"][0].tolist() == [BOX]


def test_boxes_in_fractions_are_not_taken_for_pixels_in_silence(tmp_path):
    with pytest.warns(gpuaug.GpuaugWarning, match="fractions"):
        Coco(helpers.coco(tmp_path, coco_document({"bbox": [0.25, 0.25, 0.5, 0.5]})))


def test_corners_under_detectron2s_bbox_mode_are_not_taken_for_sides(tmp_path):
    with pytest.raises(ValueError, match="bbox_mode is 0"):
        Coco(helpers.coco(tmp_path / "a", coco_document({"bbox_mode": 0})))
    _, target = first_batch(Coco(helpers.coco(tmp_path / "b", coco_document({"bbox_mode": 1}))))
    assert target["boxes"][0].tolist() == [BOX]


def test_label_studios_escaped_paths(tmp_path):
    document = coco_document()
    document["images"][0]["file_name"] = "/data/local-files/?d=my%20set/a%201.jpg"
    image = picture(helpers.coco(tmp_path, document) / "val2017/a 1.jpg")
    assert Coco(tmp_path).images[0] == str(image)


def test_a_voc_class_in_two_spellings_is_told(tmp_path):
    write(helpers.voc(tmp_path) / "Annotations/b.xml", voc_xml(("Dog", BOX)))
    with pytest.warns(gpuaug.GpuaugWarning, match="'Dog', 'dog'.*look alike"):
        Voc(tmp_path)
