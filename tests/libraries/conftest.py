import numpy as np
import PIL.Image
import pytest

from tests.loading import blocks, waves


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder, rgb, ids = tmp_path_factory.mktemp("libraries"), waves(90, 121), blocks(90, 121, 7) % 9
    ids[:20, :20] = 255
    palette = PIL.Image.fromarray(ids)
    palette.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    pictures = {
        "rgb.png": PIL.Image.fromarray(rgb),
        "grey.png": PIL.Image.fromarray(rgb[..., 1]),
        "rgba.png": PIL.Image.fromarray(np.dstack([rgb, np.full_like(ids, 255)])),
        "deep.png": PIL.Image.fromarray(rgb[..., 0].astype(np.uint16) * 3),
        "ids.png": PIL.Image.fromarray(ids),
        "binary.png": PIL.Image.fromarray((ids > 4) * np.uint8(255)).convert("RGB"),
        "bits.png": PIL.Image.fromarray(ids > 4),
        "palette.png": palette,
    }
    for name, picture in pictures.items():
        picture.save(folder / name)
    exif = PIL.Image.Exif()
    exif[0x112] = 6
    pictures["rgb.png"].save(folder / "turned.jpg", exif=exif, quality=95)
    return {path.stem: str(path) for path in folder.iterdir()}


@pytest.fixture(scope="session")
def photos(shared_data):
    return [str(path) for path in sorted((shared_data / "photos").glob("*/*.JPEG"))[:60:20]]
