"""Small datasets on disk. Images are 40 wide and 20 high."""

import json

import numpy as np
import PIL.Image

import gpuaug


def write(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def picture(path, value=0, size=(20, 40), orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = PIL.Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    PIL.Image.fromarray(np.full(size, value, np.uint8)).save(path, exif=exif)
    return path


def first_batch(dataset, batch_size=1, **options):
    options = {"backend": "cpu", "device": "cpu"} | options
    with gpuaug.DataLoader(dataset, batch_size=batch_size, **options) as loader:
        return next(iter(loader))


def voc_xml(*objects, size=(20, 40)):
    tags = ("xmin", "ymin", "xmax", "ymax")
    body = "".join(
        f"<object><name>{name}</name><bndbox>"
        + "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
        + "</bndbox></object>\n"
        for name, box in objects
    )
    sides = f"<height>{size[0]}</height><width>{size[1]}</width>"
    return f"<annotation><size>{sides}</size>\n{body}</annotation>"


def voc(root):
    for name, label in (("a", "dog"), ("b", "cat")):
        picture(root / f"JPEGImages/{name}.jpg")
        write(root / f"Annotations/{name}.xml", voc_xml((label, (11, 6, 30, 15))))
    write(root / "ImageSets/Main/train.txt", "a\n")
    return root


def yolo(root):
    for name in ("train/a", "train/b", "val/c"):
        picture(root / f"images/{name}.jpg")
    for name in ("train/a", "val/c"):
        write(root / f"labels/{name}.txt", "1 0.5 0.5 0.5 0.5\n")
    write(root / "data.yaml", "train: images/train\nval: images/val\nnames: [cat, no]\n")
    return root


def coco_document(*annotations):
    usual = {"image_id": 7, "category_id": 3, "bbox": [10, 5, 20, 10]}
    return {
        "images": [
            {"id": 7, "file_name": "a.jpg", "height": 20, "width": 40},
            {"id": 9, "file_name": "b.jpg", "height": 20, "width": 40},
        ],
        "annotations": [usual | {"id": n} | own for n, own in enumerate(annotations or [{}])],
        "categories": [{"id": 3, "name": "cat"}, {"id": 5, "name": "dog"}],
    }


def coco(root, document=None):
    for name in "ab":
        picture(root / f"val2017/{name}.jpg")
    write(root / "annotations/instances_val2017.json", json.dumps(document or coco_document()))
    return root


def streets(root):
    for value, name in enumerate("abc"):
        picture(root / f"images/{name}.jpg")
        picture(root / f"masks/{name}.png", value)
    return root


def drive(root):
    """DRIVE's layout: two sets of labels, and the camera's field of view under mask/."""
    forms = "images/{}_test.tif", "1st_manual/{}_manual1.gif", "2nd_manual/{}_manual2.gif"
    for form in (*forms, "mask/{}_test_mask.gif"):
        for number in ("01", "02"):
            picture(root / form.format(number))
    return root
