"""Training programs as users write them. Each rank saves what it saw as JSON.

python -m tests.integrations.programs FOLDER
"""

import json
import os
import sys
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator
from torch.utils.data import DistributedSampler

import gpuaug
from gpuaug.loader.rendering import thread_count
from tests.loader.helpers import AUGMENT, Noise


def make(count, batch_size, **options):
    return gpuaug.DataLoader(Noise(count), batch_size, transform=AUGMENT, **options)


def seen(batch):
    images, indices, _ = batch
    return {"shape": list(images.shape), "sum": float(images.sum()), "indices": indices.tolist()}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.steps, self.validations = [], 0

    def training_step(self, batch):
        self.steps.append(seen(batch))
        return batch[0].mean() * self.weight

    def validation_step(self, batch):
        assert batch[0].shape[1:] == (3, 8, 8)

    def on_validation_epoch_end(self):
        self.validations += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu",
        num_sanity_val_steps=0,
        enable_checkpointing="callbacks" in options,
        **quiet,
        **options,
    )


def with_accelerate():
    loader = Accelerator(cpu=True).prepare(make(32, 4, shuffle=True, seed=0))
    return [[seen(batch) for batch in loader] for _ in range(2)]


def with_torch():
    loader, epochs = make(20, 5, sampler=DistributedSampler(range(20)), seed=0), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append([seen(batch) for batch in loader])
    return epochs


def with_lightning():
    model = Model()
    ranks = trainer(max_epochs=2, devices=2, strategy="ddp")
    ranks.fit(model, make(32, 4, shuffle=True, seed=0), make(8, 4))
    return [model.steps[:4], model.steps[4:]]


if __name__ == "__main__":
    report = {"accelerate": with_accelerate(), "torch": with_torch()}
    report |= {"lightning": with_lightning(), "threads": thread_count()}
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(report))
