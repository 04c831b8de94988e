"""A processor that takes the map too, in the manner of notebooks that fine-tune SegFormer."""

import os

from PIL import Image
from torch.utils.data import DataLoader, Dataset
from transformers import SegformerImageProcessor


class Semantic(Dataset):
    def __init__(self, root_dir, image_processor):
        self.image_processor = image_processor
        self.img_dir = os.path.join(root_dir, "images")
        self.ann_dir = os.path.join(root_dir, "labels")
        self.images = sorted(os.listdir(self.img_dir))
        self.annotations = sorted(os.listdir(self.ann_dir))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, idx):
        image = Image.open(os.path.join(self.img_dir, self.images[idx]))
        segmentation_map = Image.open(os.path.join(self.ann_dir, self.annotations[idx]))
        encoded_inputs = self.image_processor(image, segmentation_map, return_tensors="pt")
        for key in encoded_inputs:
            encoded_inputs[key].squeeze_()  # Removes the batch dimension.
        return encoded_inputs


def get_loader(root, train):
    size = {"height": 64, "width": 64}
    image_processor = SegformerImageProcessor(size=size, do_reduce_labels=train)
    return DataLoader(Semantic(root, image_processor), batch_size=8)
