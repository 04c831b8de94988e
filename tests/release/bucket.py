"""Storage whose names and stamps are the same on every machine, unlike a local file's."""

import io

import fsspec
import PIL.Image
import torch

import gpuaug
from tests.release.programs import loader_of
from tests.release.samples import pixels

URLS = ["bucket://photos/0.bmp", "bucket://photos/кот 1.bmp"]
SIZE = (6, 8)


def bitmap(index):
    """A file whose length does not depend on `index`."""
    file = io.BytesIO()
    PIL.Image.fromarray(pixels(index, SIZE)).save(file, "BMP")
    return file.getvalue()


def fill_bucket(indices, etag="first"):
    """Serve those pictures at `URLS`."""
    files = dict(zip(URLS, map(bitmap, indices), strict=True))

    class Bucket(fsspec.AbstractFileSystem):
        protocol, cachable = "bucket", False

        def info(self, path, **options):
            return {"name": path, "type": "file", "size": len(self.cat_file(path)), "ETag": etag}

        def cat_file(self, path, start=None, end=None, **options):
            return files[f"bucket://{path}"][start:end]

    fsspec.register_implementation("bucket", Bucket, clobber=True)


def load_through_cache(sources, folder, **options):
    """The HWC pixels of each source."""
    images, cache = (
        [gpuaug.Image(source) for source in sources],
        gpuaug.Cache(dir=folder, **options),
    )
    with loader_of(images, cache=cache, dtype=torch.uint8) as loader:
        return [image.permute(1, 2, 0).numpy() for batch in loader for image in batch]
