import json
import pickle
import shutil
import uuid
from xml.etree import ElementTree

import fsspec
import numpy as np
import PIL.Image
import pytest
import torch
import torchvision
from pycocotools.coco import COCO

import gpuaug
from gpuaug import transforms as T
from gpuaug.datasets import Coco, Voc, Yolo
from tests.datasets import helpers
from tests.datasets.helpers import coco_document, first_batch, picture, voc_xml, write

BOX = [10, 5, 30, 15]
KINDS = [(Coco, helpers.coco), (Voc, helpers.voc), (Yolo, helpers.yolo)]


def targets_of(dataset):
    loader = gpuaug.DataLoader(dataset, backend="cpu", device="cpu")
    return [{key: value[0] for key, value in target.items()} for _, target in loader]


@pytest.mark.parametrize(("kind", "make"), KINDS)
@pytest.mark.parametrize("place", ["folder", "zip", "url"])
def test_boxes_are_xyxy_pixels_wherever_the_files_lie(tmp_path, kind, make, place):
    root = make(tmp_path / "set")
    if place == "zip":
        root = shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set")
    elif place == "url":
        url = f"memory://{uuid.uuid4().hex}"
        fsspec.filesystem("memory").put(str(root), url, recursive=True)
        root = url
    dataset = pickle.loads(pickle.dumps(kind(root)))
    sample = pickle.loads(pickle.dumps(dataset[0]))
    _, target = first_batch([sample], transform=T.Resize((40, 80)))
    assert target["boxes"][0].tolist() == [[2 * value for value in BOX]]
    assert dataset.classes[target["labels"][0]] == {Coco: "cat", Voc: "dog", Yolo: "no"}[kind]


@pytest.mark.parametrize(("kind", "make"), KINDS)
def test_every_row_leaves_with_its_box(tmp_path, kind, make):
    _, target = first_batch(kind(make(tmp_path)), 2, transform=T.Pad((0, 0, -35, 0)))
    assert target.pop("image_id").shape == (2,)
    assert {len(rows) for column in target.values() for rows in column} == {0}


def test_a_batch_trains_a_torchvision_detector(tmp_path):
    shape = {"segmentation": [[10, 5, 30, 5, 30, 15]]}
    document = coco_document(shape, shape | {"bbox": [3, 3, 0, 4]})
    with pytest.warns(gpuaug.GpuaugWarning, match="a.jpg.*no area"):
        dataset = Coco(helpers.coco(tmp_path, document))
    images, batch = first_batch(dataset, 2)
    targets = [{key: rows[i] for key, rows in batch.items()} for i in range(len(images))]
    backbone = torch.nn.Conv2d(3, 4, 4, 4)
    backbone.out_channels = 4
    model = torchvision.models.detection.MaskRCNN(
        backbone,
        len(dataset.classes),
        min_size=32,
        rpn_anchor_generator=torchvision.models.detection.rpn.AnchorGenerator(((16,),), ((1.0,),)),
    )
    assert torch.isfinite(sum(model(images, targets).values()))


@pytest.mark.parametrize("workers", [0, 1])
def test_masks_follow_their_boxes_on_every_backend(tmp_path, backend, workers):
    document = coco_document({"segmentation": [[10, 5, 30, 5, 30, 15, 10, 15]]})
    dataset = Coco(helpers.coco(tmp_path, document), transform=T.Pad((3, 0, 0, 0)))
    _, target = first_batch(dataset, 2, num_workers=workers, **backend)
    outlined = torchvision.ops.masks_to_boxes(target["masks"][0])
    assert outlined.tolist() == [[13, 5, 32, 14]]  # Its far corner is inclusive.
    assert target["boxes"][0].tolist() == [[13, 5, 33, 15]]
    assert target["masks"][1].shape == (0, 20, 43)


def test_label_numbering(tmp_path):
    root = helpers.coco(tmp_path / "coco")
    assert Coco(root)[0][1]["labels"].tolist() == [3]
    assert Coco(root, first_label=1).classes == ["__background__", "cat", "dog"]
    assert Coco(root, first_label=0)[0][1]["labels"].tolist() == [0]
    assert Yolo(helpers.yolo(tmp_path / "yolo"), first_label=1)[0][1]["labels"].tolist() == [2]
    # The split holds only dogs, and must still number them as the whole set does.
    train = Voc(helpers.voc(tmp_path / "voc"), "train")
    assert (len(train), train[0][1]["labels"].tolist()) == (1, [2])


def test_annotations_in_the_stored_frame_are_not_misread(tmp_path):
    picture(helpers.voc(tmp_path) / "JPEGImages/a.jpg", orientation=6)
    with pytest.raises(gpuaug.SampleError, match="EXIF"):
        first_batch(Voc(tmp_path))
    assert first_batch(Voc(tmp_path, orient=False))[1]["boxes"][0].tolist() == [BOX]


def test_keypoints_swap_sides(tmp_path):
    document = coco_document({"keypoints": [20, 6, 2, 12, 8, 2, 25, 8, 1]})
    document["categories"][0]["keypoints"] = ["nose", "left_eye", "right_eye"]
    dataset = Coco(helpers.coco(tmp_path, document))
    _, target = first_batch(dataset, 2, transform=T.RandomHorizontalFlip(1))
    assert target["keypoints"][0].tolist() == [[[20, 6, 2], [15, 8, 1], [28, 8, 2]]]
    assert target["keypoints"][1].shape == (0, 3, 3)


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        ({"bbox": [1, 2, 3]}, "annotation 0: bbox"),
        ({"bbox": [1, 2, 3, None]}, "annotation 0.*missing"),
        ({"category_id": 4}, "category_id 4"),
        ({"image_id": 8}, r"image_id \[8\]"),
        ({"segmentation": [[1, 2, 3]]}, "annotation 0.*segmentation"),
        ({"bbox": [9, 9, -4, 2]}, "a.jpg.*inverted"),
    ],
)
def test_bad_coco_annotations_are_named(tmp_path, annotation, cause):
    with pytest.raises(ValueError, match=cause):
        Coco(helpers.coco(tmp_path, coco_document(annotation)))[0]


@pytest.mark.parametrize(
    "line",
    [
        "1.0\t.5\t5e-1\t0.5\t0.5\r\n\r\n",
        "class x y w h\n1,0.5,0.5,0.5,0.5",
        "1 0,5 0,5 0,5 0,5 # saved in Germany",
        "1 0.5 0.5 0.5 0.5 0.93",
        "1 0.25 0.25 0.75 0.25 0.5 0.75",
    ],
)
def test_yolo_lines_as_tools_write_them(tmp_path, line):
    write(helpers.yolo(tmp_path) / "labels/train/a.txt", line.encode("utf-16"))
    assert [t["boxes"].tolist() for t in targets_of(Yolo(tmp_path))] == [[BOX], []]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("1 20 10 8 8", "Divide"), ("2 .5 .5 .1 .1", "no name"), ("1 .5 .5 .1", "3 value")],
)
def test_bad_yolo_lines_are_named(tmp_path, line, cause):
    write(helpers.yolo(tmp_path) / "labels/train/a.txt", f"\n{line}")
    with pytest.raises(ValueError, match=f"a.txt: line 2: .*{cause}"):
        Yolo(tmp_path)


@pytest.mark.parametrize(
    "settings",
    ["path: /gone/set\nval: images/val", "val: ../images/val", "val: [images\\val]", "val: v.txt"],
)
def test_yolo_paths_as_tools_write_them(tmp_path, settings):
    root = helpers.yolo(tmp_path / "set")
    write(root / "v.txt", "./images/val/c.jpg\n")
    dataset = Yolo(write(root / "data.yaml", settings), "val")
    assert dataset.images == [f"{root}/images/val/c.jpg"]
    assert dataset[0][1]["labels"].tolist() == [1]


def test_voc_parts_flags_encodings_and_split_lists(tmp_path):
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
    xml = voc_xml(("猫", (0, 6, 30, 15))).replace("<object>", f"<object>{part}")
    declared = f'\n<?xml version="1.0" encoding="GBK"?>{xml}'
    write(helpers.voc(tmp_path) / "Annotations/a.xml", declared.encode("gbk"))
    write(tmp_path / "ImageSets/Main/val.txt", "\ufeffb -1\r\nJPEGImages\\a.jpg  1\r\n\r\n")
    dataset = Voc(tmp_path, image_set="val")
    (target,) = targets_of(dataset)
    assert (target["boxes"].tolist(), target["difficult"].tolist()) == ([[0, 5, 30, 15]], [1])
    assert dataset.classes == ["__background__", "cat", "猫"]
    write(tmp_path / "ImageSets/Main/val.txt", "a\nc")
    with pytest.raises(ValueError, match=r"val.txt: line 2.*'c'"):
        Voc(tmp_path, "val")


@pytest.mark.parametrize("name", ["instances", "person_keypoints"])
def test_real_coco_equals_pycocotools(shared_data, name):
    root = shared_data / "detection/coco"
    source = root / f"annotations/{name}_val2017.json"
    oracle, targets = COCO(source), targets_of(Coco(root / "val2017", source))
    assert len(targets) == len(json.loads(source.read_text())["images"])
    for target in targets:
        objects = oracle.imgToAnns[int(target["image_id"])]
        assert target["labels"].tolist() == [entry["category_id"] for entry in objects]
        for row, entry in enumerate(objects):
            x, y, width, height = entry["bbox"]
            # Boxes are float32, and the file rounds to hundredths.
            np.testing.assert_allclose(
                target["boxes"][row], [x, y, x + width, y + height], atol=0.011
            )
            np.testing.assert_array_equal(target["masks"][row], oracle.annToMask(entry))
            if "keypoints" in entry:
                assert target["keypoints"][row].flatten().tolist() == entry["keypoints"]


def test_real_voc_and_yolo(shared_data):
    voc = Voc(shared_data / "detection/voc")
    for source, target in zip(voc.annotations, targets_of(voc), strict=True):
        written = [[int(c.text) for c in box] for box in ElementTree.parse(source).iter("bndbox")]
        assert target["boxes"].tolist() == (np.array(written) - [1, 1, 0, 0]).tolist()
    yolo = Yolo(shared_data / "detection/yolo")
    assert len(yolo) == 8
    for path, target in zip(yolo.images, targets_of(yolo), strict=True):
        rows = torch.tensor(np.loadtxt(path.replace("/images/", "/labels/")[:-3] + "txt", ndmin=2))
        scaled = rows[:, 1:] * torch.tensor(PIL.Image.open(path).size * 2)
        expected = torchvision.ops.box_convert(scaled, "cxcywh", "xyxy")
        np.testing.assert_allclose(target["boxes"], expected, atol=0.01)  # Six digits are saved.
        assert target["labels"].tolist() == rows[:, 0].tolist()
