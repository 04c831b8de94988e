"""Datasets for the usual layouts. Their samples name files, which the loader reads and decodes."""

from gpuaug.datasets.coco.dataset import Coco
from gpuaug.datasets.image_folder import ImageFolder
from gpuaug.datasets.lists.dataset import ImageList
from gpuaug.datasets.segmentation import Cityscapes, SegmentationFolder
from gpuaug.datasets.shards.dataset import Shards
from gpuaug.datasets.tiles import Tiles
from gpuaug.datasets.voc import Voc
from gpuaug.datasets.yolo import Yolo

__all__ = [
    "Cityscapes",
    "Coco",
    "ImageFolder",
    "ImageList",
    "SegmentationFolder",
    "Shards",
    "Tiles",
    "Voc",
    "Yolo",
]
