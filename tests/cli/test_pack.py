import errno
import io
import os
import tarfile

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
import torch
import webdataset
from pycocotools import mask as coco_mask

import gpuaug
from gpuaug import transforms as T
from gpuaug._errors import BadSample
from gpuaug.cli import main
from gpuaug.datasets import Cityscapes, Coco, ImageFolder, ImageList, Shards, Voc, Yolo
from gpuaug.datasets.shards import packing
from tests.datasets import helpers
from tests.datasets.helpers import coco_document, first_batch, picture, write
from tests.loading import waves
from tests.storage.helpers import encode, noise, serving


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def pack(out):
    def run(*source, options=""):
        assert main(["pack", *map(str, source), str(out), *options.split()]) == 0
        return sorted(os.listdir(out))

    return run


@pytest.fixture
def refusal(out, capsys):
    def run(source, options=""):
        assert main(["pack", str(source), str(out), *options.split()]) == 2
        assert not out.exists() or os.listdir(out) == []
        return capsys.readouterr().err

    return run


def theirs(*paths):
    return list(webdataset.WebDataset(list(map(str, paths)), shardshuffle=False).decode("pil"))


def photos(root, count=6):
    for number in range(count):
        write(
            root / f"{'ab'[2 * number >= count]}/{number:03}.v1.jpg", encode(noise(number), "JPEG")
        )
    return root


def test_classes_come_back_in_both_readers(tmp_path, out, pack, monkeypatch, capsys):
    monkeypatch.setattr(packing, "SHARD_BYTES", 5000)
    sources = sorted(photos(tmp_path / "in").rglob("*.jpg"))
    assert pack(tmp_path / "in") == [f"shard-00000{n}.tar" for n in range(3)]
    printed = capsys.readouterr()
    assert "Packing" in printed.err
    dataset = Shards(printed.out.split("'")[1])
    assert dataset.classes == ["a", "b"]
    for source, ours, other in zip(sources, dataset, theirs(*dataset.shards), strict=True):
        assert ours["cls"] == other["cls"] == "ab".index(source.parent.name)
        assert set(ours) == {key for key in other if not key.startswith("__")} == {"jpg", "cls"}
        np.testing.assert_array_equal(other["jpg"], PIL.Image.open(source))
        np.testing.assert_array_equal(ours["jpg"], gpuaug.Image(source))


def test_a_large_split_is_mixed_and_opens_with_one_read(tmp_path, out, pack, monkeypatch):
    monkeypatch.setattr(packing, "_MOST_IN_ORDER", 50)
    pack(photos(tmp_path / "in", 100))
    with serving(tmp_path) as server:
        dataset = Shards(f"{server.url}/out/shard-000000.tar")
        labels = [sample["cls"] for sample in dataset]
        assert server.count("GET") == 1
    assert labels == [int(int(name.split("_")[1]) >= 50) for name in dataset.names]
    assert 15 < sum(labels[:50]) < 35


def test_splits_are_kept_apart_and_share_their_classes(tmp_path, out, pack):
    for name in ("train/cat/1.jpg", "train/dog/1.jpg", "val/dog/1.jpg"):
        picture(tmp_path / "in" / name)
    assert pack(tmp_path / "in") == ["train-000000.tar", "val-000000.tar"]
    val = Shards(out / "val-*.tar")
    assert (val.classes, val[0]["cls"]) == (["cat", "dog"], 1)


def test_splits_within_one_layout_are_kept_apart(tmp_path, out, pack, recwarn):
    for name in ("train/a", "train/b", "val/c"):
        picture(tmp_path / f"in/images/{name}.jpg")
        picture(tmp_path / f"in/masks/{name}.png")
    assert pack(tmp_path / "in") == ["train-000000.tar", "val-000000.tar"]
    assert len(Shards(out / "train-*.tar")) == 2
    assert not recwarn.list


def test_mixed_formats_share_a_key_and_lose_nothing(tmp_path, out, pack):
    deep, bands = noise(1, (8, 8)).astype(np.uint16) * 200, np.float32(noise(2, (8, 8, 6)))
    write(tmp_path / "in/0.bmp", encode(noise(0, (8, 8, 3)), "BMP"))
    write(tmp_path / "in/1.tif", encode(deep, "TIFF"))
    np.save(tmp_path / "in/2.npy", bands)
    write(tmp_path / "in/3.jpg", encode(noise(3), "JPEG"))
    pack(tmp_path / "in")
    expected = [noise(0, (8, 8, 3)), deep, bands, gpuaug.Image(tmp_path / "in/3.jpg")]
    for sample, pixels in zip(Shards(out, mode="unchanged"), expected, strict=True):
        np.testing.assert_array_equal(sample["png"], np.asarray(pixels), strict=True)


@pytest.mark.parametrize(("mode", "ending"), [("CMYK", "jpg"), ("CMYK", "tif"), ("RGBA", "tif")])
def test_inks_are_not_taken_for_alpha(tmp_path, out, pack, mode, ending):
    image = PIL.Image.new(mode, (16, 16), (200, 100, 20, 60))
    image.save(write(tmp_path / f"in/a.{ending}"))
    pack(tmp_path / "in", options="--max-side 8")
    (leaf,) = Shards(out, mode="unchanged")[0].values()
    expected = image.convert(mode.replace("CMYK", "RGB")).resize((8, 8))
    np.testing.assert_allclose(np.int64(leaf), expected, atol=2)  # JPEG's rounding, twice.


def test_four_bands_with_a_hole_are_not_taken_for_inks(tmp_path, out, pack):
    bands = noise(0, (9, 8, 4)).astype(np.float32)
    bands[0, 0] = np.nan
    tifffile.imwrite(write(tmp_path / "in/a.tif"), bands, photometric="rgb")
    pack(tmp_path / "in")
    np.testing.assert_array_equal(Shards(out, mode="unchanged")[0]["png"], bands)


def test_the_channel_axis_reaches_datasets_verify_and_pack(tmp_path, out, pack):
    bands = noise(0, (6, 20, 30))
    for name in "ab":
        np.save(write(tmp_path / f"in/{name}/1.npy"), bands)
    options = {"mode": "unchanged", "channel_axis": 0}
    assert main(["verify", str(tmp_path / "in"), "--channel-axis", "0"]) == 0
    pack(tmp_path / "in", options="--channel-axis 0")
    for image in (
        ImageFolder(tmp_path / "in", **options)[0][0],
        ImageList(write(tmp_path / "l.txt", "in/a/1.npy 0"), **options)[0][0],
        Shards(out, mode="unchanged")[0]["png"],
    ):
        np.testing.assert_array_equal(image, bands.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("rows", "kind", "key"),
    [(" é\n x y", "text", "txt"), (" 0.1\n 2", "float", "json"), (" a b\n c", "multi", "json")],
)
def test_other_labels_come_back(tmp_path, out, pack, rows, kind, key):
    picture(tmp_path / "a.jpg")
    listed = write(tmp_path / "l.txt", "\n".join(f"a.jpg{row}" for row in rows.split("\n")))
    pack(listed, options=f"--labels {kind}")
    for sample, (_, label) in zip(Shards(out), ImageList(listed, labels=kind), strict=True):
        value = sample[key] if key == "txt" else sample[key]["label"]
        np.testing.assert_array_equal(value, label, strict=True)


def coco_with_everything(root):
    person = {"segmentation": [[10, 4, 30, 4, 30, 16, 10, 16]], "keypoints": [12, 6, 2, 28, 8, 1]}
    document = coco_document(person | {"area": 240}, person | {"category_id": 5, "iscrowd": 1})
    for category in document["categories"]:
        category["keypoints"] = ["left_eye", "right_eye"]
    return helpers.coco(root, document)


@pytest.mark.parametrize(
    ("make", "read", "shard"),
    [
        (coco_with_everything, lambda root: Coco(root, split="val"), "val2017"),
        (helpers.voc, lambda root: Voc(root, "train"), "train"),
        (helpers.yolo, Yolo, "train"),
    ],
)
@pytest.mark.parametrize("side", [None, 20])
def test_boxes_and_fields_come_back(tmp_path, out, pack, make, read, shard, side):
    source = read(make(tmp_path / "in"))
    pack(tmp_path / "in", options=f"--max-side {side}" if side else "")
    dataset = Shards(out / f"{shard}-*.tar")
    flip, shrink = T.RandomHorizontalFlip(1), [T.Resize((10, 20))] if side else []
    images, expected = first_batch(source, 2, transform=T.Compose([*shrink, flip]))
    batch = first_batch(dataset, 2, transform=flip)
    assert (dataset.classes, batch["jpg"].shape) == (source.classes, images.shape)
    torch.testing.assert_close(batch["json"], expected)


def test_other_readers_find_plain_targets(tmp_path, out, pack):
    pack(coco_with_everything(tmp_path / "in"), options="--max-side 20")
    sample = theirs(*out.iterdir())[0]
    target = sample["json"]
    assert sample["jpg"].size == (20, 10)
    assert (target["boxes"][0], target["labels"]) == ([5, 2.5, 15, 7.5], [3, 5])
    assert (target["area"][0], target["keypoints"][0]) == (60, [[6, 3, 2], [14, 4, 1]])
    assert coco_mask.toBbox(target["masks"][0]).tolist() == [5, 2, 10, 6]


def test_masks_keep_their_train_ids_and_fill(tmp_path, out, pack):
    picture(tmp_path / "in/leftImg8bit/val/ulm/u_leftImg8bit.png", size=(24, 32))
    ids = noise(0, (24, 32)) % 34
    write(tmp_path / "in/gtFine/val/ulm/u_gtFine_labelIds.png", encode(ids))
    assert pack(tmp_path / "in") == ["val-000000.tar"]
    source, dataset = Cityscapes(tmp_path / "in", "val"), Shards(out)
    expected = first_batch(source, transform=T.Pad(2))[1]
    assert torch.equal(first_batch(dataset, transform=T.Pad(2))["mask.png"], expected)
    assert dataset.classes == source.classes


@pytest.mark.parametrize("ids", [np.uint16([[7, 300]]), np.int32([[-1, 5]])])
def test_ids_beyond_a_byte_come_back(tmp_path, out, pack, ids):
    picture(tmp_path / "in/images/a.jpg", size=(1, 2))
    write(tmp_path / "in/masks/a.tif", encode(ids, "TIFF"))
    pack(tmp_path / "in")
    assert np.asarray(Shards(out)[0]["mask.png"]).tolist() == ids.tolist()


def test_a_mask_of_colours_can_be_remapped_later(tmp_path, out, pack):
    picture(tmp_path / "in/images/a.jpg", size=(2, 4))
    colours = np.uint8([[[255, 0, 0]] * 2 + [[0, 0, 255]] * 2] * 2)
    write(tmp_path / "in/masks/a.png", encode(colours))
    pack(tmp_path / "in", options="--max-side 2")
    mask = gpuaug.Mask(Shards(out)[0]["mask.png"], remap={(255, 0, 0): 1, (0, 0, 255): 2})
    assert np.asarray(mask).tolist() == [[1, 2]]


@pytest.mark.parametrize("orient", [True, False])
@pytest.mark.parametrize("side", [96, 32])
def test_a_turned_photo_meets_its_mask_in_any_reader(tmp_path, out, pack, orient, side):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    image = PIL.Image.open(
        write(tmp_path / "in/images/a.jpg", encode(waves(48, 96), "JPEG", exif=exif))
    )
    image = PIL.ImageOps.exif_transpose(image) if orient else image.copy()
    ids = PIL.Image.open(write(tmp_path / "in/masks/a.png", encode(noise(0, image.size[::-1]))))
    pack(tmp_path / "in", options=f"--max-side {side}" + " --no-orient" * (not orient))
    size = [length * side // 96 for length in image.size]
    expected = np.float32(image.resize(size, PIL.Image.Resampling.BILINEAR))
    for sample in (Shards(out)[0], theirs(*out.iterdir())[0]):
        # JPEG's error. A wrong turn gives tens of levels.
        assert np.abs(np.asarray(sample["jpg"]) - expected).mean() < 3
        mask = np.atleast_3d(sample["mask.png"])[..., 0]
        np.testing.assert_array_equal(mask, ids.resize(size, PIL.Image.Resampling.NEAREST))


def test_quality_makes_jpegs_of_all_that_jpeg_can_hold(tmp_path, out, pack):
    write(tmp_path / "in/a.png", encode(waves(48, 96)))
    write(tmp_path / "in/b.png", encode(noise(0, (8, 8, 4))))
    pack(tmp_path / "in", options="--quality 60")
    with tarfile.open(out / "shard-000000.tar") as shard:
        assert shard.getnames()[1:] == ["00000000_a.jpg", "00000001_b.png"]
        stored = PIL.Image.open(shard.extractfile("00000000_a.jpg"))
    expected = PIL.Image.open(io.BytesIO(encode(waves(48, 96), "JPEG", quality=60)))
    assert stored.quantization == expected.quantization
    np.testing.assert_array_equal(Shards(out, mode="unchanged")[1]["jpg"], noise(0, (8, 8, 4)))


def test_a_shard_that_was_changed_is_not_read_by_its_old_index(tmp_path, out, pack):
    pack(photos(tmp_path / "in"))
    path = out / "shard-000000.tar"
    with tarfile.open(path) as old, tarfile.open(tmp_path / "fewer.tar", "w") as new:
        for member in (members := old.getmembers())[:1] + members[3:]:
            new.addfile(member, old.extractfile(member))
    fewer = Shards(tmp_path / "fewer.tar")
    assert ([sample["cls"] for sample in fewer], fewer.classes) == ([0, 0, 1, 1, 1], ["a", "b"])
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(BadSample, match=r"shard-000000\.tar: .*00000005_.*download it again"):
        Shards(path)


def test_bad_samples_leave_no_shard(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(packing, "SHARD_BYTES", 1)
    write(photos(tmp_path / "photos") / "b/9.jpg", encode(noise(0), "JPEG")[:-300])
    assert "b/9.jpg: " in refusal(tmp_path / "photos")
    picture(helpers.streets(tmp_path / "streets") / "masks/c.png", size=(40, 20))
    assert "masks/c.png: the mask has size (40, 20)" in refusal(tmp_path / "streets")
    picture(helpers.coco(tmp_path / "coco") / "val2017/b.jpg", orientation=6)
    assert "--no-orient" in refusal(tmp_path / "coco", "--max-side 8")
    assert "no such file" in refusal(tmp_path / "nowhere")


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_leaves_no_shard(tmp_path, out, monkeypatch, capsys, call, error):
    real, seen = getattr(os, call), []

    def fail_third(*arguments):
        seen.append(len(list(out.rglob("*.tar"))))
        if len(seen) == 3:
            raise error
        return real(*arguments)

    monkeypatch.setattr(packing, "SHARD_BYTES", 1)
    monkeypatch.setattr(os, call, fail_third)
    status = main(["pack", str(photos(tmp_path / "in")), str(out)])
    assert os.listdir(out) == []
    assert seen == ([0, 0, 0] if call == "fsync" else [0, 1, 2])
    has_remedy = "Free space" in capsys.readouterr().err
    assert (status, has_remedy) == ((2, True) if isinstance(error, OSError) else (130, False))


def test_earlier_shards_are_never_mixed_with_new_ones(tmp_path, out, capsys):
    write(out / "old.tar", "kept")
    assert main(["pack", str(photos(tmp_path / "in")), str(out)]) == 2
    assert "old.tar. Remove them" in capsys.readouterr().err
    assert os.listdir(out) == ["old.tar"]
