"""Damaged files are read or refused by name. Any other exception is a fault in a parser."""

import json
import random

import pytest

import gpuaug
from gpuaug._errors import BadSample
from gpuaug.datasets import Coco, ImageList, Voc, Yolo
from tests.datasets import helpers
from tests.datasets.helpers import coco_document, voc_xml, write

pytestmark = pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")

ROUNDS = 400
TOKENS = [
    *(bytes([code]) for code in b"\0\t\n\r \"'#,;:.-/\\[]{}<>&*!?|09\xff\x1c"),
    *(b".jpg", b"1e999", b"nan", b"9" * 30, b"null", b"\xef\xbb\xbf", b"\xc2\xb2", b'""', b"../"),
]
VALUES = [None, True, -1, 0, 0.5, 1e300, 10**30, "", "x", "\ud800", [], [[]], [1], {}, {"a": 1}]
COCO_FILE = "annotations/instances_val2017.json"


def document():
    return coco_document(
        {"segmentation": [[1, 1, 9, 1, 9, 9]], "keypoints": [1, 2, 2], "area": 3, "iscrowd": 0},
        {"segmentation": {"size": [20, 40], "counts": [300, 100, 400]}},
        {"segmentation": {"size": [20, 40], "counts": "\\9T3`<"}},
    )


def damaged(data, rng):
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data = data[:at] + rng.choice([b"", *TOKENS]) + data[at + rng.choice([0, 0, 1, 3, 9]) :]
    return data


def is_read(build):
    try:
        for _, target in (sample for sample in build() if isinstance(sample, tuple)):
            if isinstance(target, dict) and "masks" in target:
                target["masks"]._source.patch()
    except BadSample as error:
        assert error.source  # noqa: PT017
        return False
    return True


@pytest.mark.parametrize(
    ("make", "name", "content", "build"),
    [
        (helpers.voc, "l", "a b.jpg 1\nc/d.png 22\n", lambda root: ImageList(root / "l")),
        (
            helpers.voc,
            "l",
            'id,file,text\n1,"a.jpg","x, y"\n2,b.jpg,z',
            lambda r: ImageList(r / "l"),
        ),
        (helpers.voc, "l", "id;y\nab;1\ncd;2", lambda root: ImageList(root / "l")),
        (helpers.voc, "Annotations/a.xml", None, Voc),
        (helpers.voc, "ImageSets/Main/train.txt", "a 1\nb", lambda root: Voc(root, "train")),
        (helpers.yolo, "labels/train/a.txt", None, Yolo),
        (helpers.yolo, "data.yaml", None, Yolo),
        (helpers.coco, COCO_FILE, json.dumps(document()), Coco),
    ],
    ids=["spaces", "csv", "bare", "xml", "split", "yolo", "yaml", "coco"],
)
def test_damaged_bytes(tmp_path, make, name, content, build):
    source, rng = make(tmp_path) / name, random.Random(0)
    sound = content.encode() if content else source.read_bytes()
    write(source, sound)
    assert is_read(lambda: build(tmp_path))
    outcomes = set()
    for _ in range(ROUNDS):
        write(source, damaged(sound, rng))
        outcomes.add(is_read(lambda: build(tmp_path)))
    assert outcomes == {True, False}


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def test_any_value_anywhere_in_a_coco_file(tmp_path):
    changed, outcomes = document(), set()
    helpers.coco(tmp_path)
    for node, key in list(places(changed)):
        original = node[key]
        for value in VALUES:
            node[key] = value
            source = write(tmp_path / COCO_FILE, json.dumps(changed))
            outcomes.add(is_read(lambda source=source: Coco(tmp_path / "val2017", source)))
        node[key] = original
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("make", "name", "content", "kind"),
    [
        (helpers.coco, COCO_FILE, '["\\"]"' + ",[0" * 5000, Coco),
        (helpers.voc, "Annotations/a.xml", "<a>" * 5000, Voc),
        (helpers.yolo, "data.yaml", "names: " + "[" * 500, Yolo),
    ],
    ids=["json", "xml", "yaml"],
)
def test_nesting_limit(tmp_path, make, name, content, kind):
    write(make(tmp_path) / name, content)
    with pytest.raises(ValueError, match="max_nesting"):
        kind(tmp_path)


def test_the_nesting_limit_is_adjustable_and_ignores_text(tmp_path, monkeypatch):
    helpers.coco(tmp_path, coco_document({"note": '\\"[[[[['}))
    monkeypatch.setattr(gpuaug.limits, "max_nesting", 4)
    assert len(Coco(tmp_path)) == 2
    monkeypatch.setattr(gpuaug.limits, "max_nesting", 3)
    with pytest.raises(ValueError, match="nests 4 levels"):
        Coco(tmp_path)


def test_xml_entities_are_refused(tmp_path):
    xml = '<!DOCTYPE annotation [<!ENTITY pet "cat">]>' + voc_xml(("&pet;", (1, 1, 5, 5)))
    write(helpers.voc(tmp_path) / "Annotations/a.xml", xml)
    with pytest.raises(ValueError, match=r"a.xml.*entities"):
        Voc(tmp_path)
