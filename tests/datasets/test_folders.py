import shutil

import numpy as np
import PIL.Image
import pytest
import torch
import torchvision

import gpuaug
from gpuaug import transforms as T
from gpuaug.datasets import Cityscapes, ImageFolder, SegmentationFolder, Voc
from tests.datasets.helpers import drive, first_batch, picture, streets, write


def mask_values(dataset):
    return [int(np.asarray(mask).max()) for _, mask in dataset]


def test_image_folder_matches_torchvision_without_stray_files(tmp_path):
    for name in ("dog/2.JPG", "dog/10.png", "cat/deep/1.jpg", "cat/z.jpeg", "cat-2/1.jpg"):
        picture(tmp_path / name)
    expected = torchvision.datasets.ImageFolder(tmp_path)
    for name in (".DS_Store", "cat/._z.jpeg", ".ipynb_checkpoints/1.jpg", "__MACOSX/cat/1.jpg"):
        write(tmp_path / name)
    dataset = ImageFolder(tmp_path)
    for attribute in ("classes", "class_to_idx", "targets", "samples"):
        assert getattr(dataset, attribute) == getattr(expected, attribute)
    assert torch.tensor(dataset.targets).tolist() == expected.targets
    dataset.samples = dataset.samples[-2:]
    assert [label for _, label in dataset] == [2, 2]


def test_a_torchvision_transform_gives_torchvisions_pixels(tmp_path):
    picture(tmp_path / "cat/1.png", np.arange(40) * 6)
    tv = torchvision.transforms
    transform = tv.Compose([tv.CenterCrop(8), tv.RandomHorizontalFlip(1), tv.ToTensor()])
    expected, _ = torchvision.datasets.ImageFolder(tmp_path, transform)[0]
    torch.testing.assert_close(first_batch(ImageFolder(tmp_path, transform))[0][0], expected)


def test_an_empty_class_keeps_its_number(tmp_path):
    picture(tmp_path / "dog/1.jpg")
    (tmp_path / "cat").mkdir()
    with pytest.warns(gpuaug.GpuaugWarning, match="cat.*no image"):
        assert ImageFolder(tmp_path).targets == [1]
    with pytest.raises(ValueError, match="no class folder"):
        ImageFolder(tmp_path / "dog")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_archives_that_wrap_a_folder(tmp_path, kind):
    streets(tmp_path / "set")
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "set")
    assert ImageFolder(archive).classes == ["images", "masks"]
    assert mask_values(SegmentationFolder(archive)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("images/{}.JPG", "masks/{}_mask.bmp"),
        ("Images/{}_sat.jpg", "Labels/{}_mask.png"),
        ("images/img_{}.jpg", "masks/mask_{}.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("{}.png", "{}_mask.png"),
    ],
)
def test_masks_pair_by_name(tmp_path, image, mask):
    for number in (1, 10, 2):
        picture(tmp_path / image.format(number))
        picture(tmp_path / mask.format(number), number)
    dataset = SegmentationFolder(tmp_path)
    pairs = dict(zip(dataset.images, mask_values(dataset), strict=True))
    assert pairs == {str(tmp_path / image.format(number)): number for number in (1, 10, 2)}


def test_unpaired_and_ambiguous_files_are_named(tmp_path):
    (streets(tmp_path) / "masks/b.png").rename(tmp_path / "masks/x.png")
    with pytest.raises(ValueError, match=r"b.jpg.*no mask"):
        SegmentationFolder(tmp_path)
    with pytest.warns(gpuaug.GpuaugWarning, match="x.png.*no image"):
        assert mask_values(SegmentationFolder(tmp_path, skip_unpaired=True)) == [0, 2]
    picture(tmp_path / "masks/a.bmp")
    with pytest.raises(ValueError, match=r"a.bmp.*a.png"):
        SegmentationFolder(tmp_path)


@pytest.mark.parametrize("layout", ["{part}/{split}", "{split}/{part}"])
def test_splits(tmp_path, layout):
    for value, split in enumerate(("train", "valid")):
        for part in ("images", "masks"):
            picture(tmp_path / layout.format(part=part, split=split) / "a.png", value)
    assert mask_values(SegmentationFolder(tmp_path, split="val")) == [1]
    with pytest.raises(ValueError, match="'test'"):
        SegmentationFolder(tmp_path, split="test")


def test_the_datasets_transform_moves_the_mask_too(tmp_path):
    dataset = SegmentationFolder(
        streets(tmp_path), fill=9, remap={0: 5, 1: 6, 2: 7}, transform=T.Pad(1)
    )
    _, masks = first_batch(dataset, 2)
    assert masks[:, :2, 1].tolist() == [[9, 5], [9, 6]]


def test_cityscapes_gives_torchvisions_train_ids(tmp_path):
    picture(tmp_path / "leftImg8bit/val/ulm/ulm_0_1_leftImg8bit.png", size=(2, 34))
    stem = tmp_path / "gtFine/val/ulm/ulm_0_1_gtFine"
    picture(stem.with_name(f"{stem.name}_labelIds.png"), np.arange(34), size=(2, 34))
    picture(stem.with_name(f"{stem.name}_color.png"))
    dataset = Cityscapes(tmp_path, "val")
    _, masks = first_batch(dataset, transform=T.Pad(1))
    known = torchvision.datasets.Cityscapes.classes[:34]
    assert masks[0, 1].tolist() == [255, *(entry.train_id for entry in known), 255]
    assert dataset.classes == [entry.name for entry in known if entry.train_id != 255]


def test_real_folders(shared_data):
    photos = shared_data / "photos"
    assert ImageFolder(photos).samples == torchvision.datasets.ImageFolder(photos).samples
    root = shared_data / "segmentation"
    with pytest.warns(gpuaug.GpuaugWarning, match="mixes the splits"):
        assert len(SegmentationFolder(root)) == 24
    for dataset in (SegmentationFolder(root, split="val"), Voc(root / "voc")):
        expected = np.asarray(PIL.Image.open(dataset.masks[0]))
        np.testing.assert_array_equal(first_batch(dataset)[1][0], expected)


def test_rival_folders_of_masks_are_listed(tmp_path, recwarn):
    for name in "abc":
        picture(streets(tmp_path / "streets") / f"depth/{name}.png")
    picture(tmp_path / "streets/figures/loss.png")
    SegmentationFolder(tmp_path / "streets")
    assert not recwarn
    drive(tmp_path / "test")
    for root, split in ((tmp_path / "test", None), (tmp_path, "test")):
        with pytest.warns(gpuaug.GpuaugWarning, match=r"mask: .*'1st_manual', '2nd_manual'"):
            SegmentationFolder(root, split=split)


@pytest.mark.parametrize("suffix", ["_manual2", "manual2", "_manual2.gif"])
def test_images_and_masks_each_have_a_suffix(tmp_path, suffix):
    images, masks = drive(tmp_path) / "images", tmp_path / "2nd_manual"
    expected = [(f"{images}/{n}_test.tif", f"{masks}/{n}_manual2.gif") for n in ("01", "02")]
    assert SegmentationFolder(images, masks, mask_suffix=suffix).samples == expected


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_keeps_an_empty_class(tmp_path, kind):
    for name in "ac":
        picture(tmp_path / f"set/{name}/1.jpg")
    (tmp_path / "set/b").mkdir()
    with pytest.warns(gpuaug.GpuaugWarning, match="b: .*no image"):
        dataset = ImageFolder(shutil.make_archive(tmp_path / "set", kind, tmp_path / "set"))
    assert dataset.targets == [0, 2]


def test_class_folders_that_a_split_lacks(tmp_path, recwarn):
    for name in ("train/cat", "train/dog", "val/dog", "test/all"):
        picture(tmp_path / name / "1.jpg")
    assert ImageFolder(tmp_path / "val", classes=ImageFolder(tmp_path / "train").classes)[0][1] == 1
    assert not recwarn
    with pytest.warns(gpuaug.GpuaugWarning, match=r"val: .*'cat'.*classes="):
        ImageFolder(tmp_path / "val")


@pytest.mark.parametrize("unread", ["scan.dcm", "scan.EXR", "scan.nii.gz"])
def test_no_image_goes_missing_by_its_extension(tmp_path, unread):
    for name in ("1.jpg", "scan.j2k"):
        picture(tmp_path / "a" / name)
    write(tmp_path / "a" / unread)
    with pytest.warns(gpuaug.GpuaugWarning, match=f"{unread}: .*left out"):
        assert ImageFolder(tmp_path).images == [f"{tmp_path}/a/1.jpg", f"{tmp_path}/a/scan.j2k"]


def test_ids_that_a_remap_lacks_take_the_default(tmp_path):
    dataset = SegmentationFolder(streets(tmp_path), remap={1: 0}, default=255)
    assert first_batch(dataset, 3)[1][:, 0, 0].tolist() == [255, 0, 255]
