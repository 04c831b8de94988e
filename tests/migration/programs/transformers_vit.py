"""`with_transform` on a Hugging Face dataset, in the manner of guides to fine-tuning ViT."""

import glob

import torch
from datasets import Dataset, Image
from torch.utils.data import DataLoader
from transformers import BitImageProcessor, ViTImageProcessor


def collate_fn(batch):
    return {
        "pixel_values": torch.stack([x["pixel_values"] for x in batch]),
        "labels": torch.tensor([x["labels"] for x in batch]),
    }


def get_loader(root, train):
    vit = ViTImageProcessor(size={"height": 56, "width": 56})
    dinov2 = BitImageProcessor(size={"shortest_edge": 64}, crop_size={"height": 56, "width": 56})
    processor = vit if train else dinov2

    def transform(example_batch):
        images = [x.convert("RGB") for x in example_batch["image"]]
        inputs = processor(images, return_tensors="pt")
        inputs["labels"] = example_batch["labels"]
        return inputs

    paths = sorted(glob.glob(f"{root}/images/*.jpg"))
    ds = Dataset.from_dict({"image": paths, "labels": [n % 3 for n in range(len(paths))]})
    prepared = ds.cast_column("image", Image()).with_transform(transform)
    return DataLoader(prepared, batch_size=8, collate_fn=collate_fn)
