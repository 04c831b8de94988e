"""The Hugging Face Trainer, with a tiny ViT, on gpuaug's loaders."""

import numpy as np
import pytest
import torch

import gpuaug
from gpuaug import transforms as T
from tests.loader.helpers import NOISE, Calls

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")

AUGMENT = T.Compose([T.RandomCrop(8), T.RandomHorizontalFlip(), T.Normalize([0.5], [0.5])])


def dark_or_bright(index):
    return {"pixel_values": gpuaug.Image(NOISE // 4 + 190 * (index % 2)), "labels": index % 2}


class Trainer(transformers.Trainer):
    """As in docs/loader.md."""

    def get_train_dataloader(self):
        loader = gpuaug.DataLoader(self.train_dataset, 4, shuffle=True, transform=AUGMENT, seed=0)
        return self.accelerator.prepare(loader)

    def get_eval_dataloader(self, eval_dataset=None):
        loader = gpuaug.DataLoader(self.eval_dataset, 4, transform=AUGMENT, seed=0)
        return self.accelerator.prepare(loader)


def score(results):
    right = results.predictions.argmax(1) == results.label_ids
    return {"accuracy": np.mean(right), "count": len(right)}


def train(folder, checkpoint=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    model, seen = transformers.ViTForImageClassification(config), []

    def note(model, _, inputs):
        if model.training:
            seen.append(inputs["pixel_values"].clone())

    model.register_forward_pre_hook(note, with_kwargs=True)
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=3, learning_rate=0.02, save_steps=2, eval_strategy="epoch",
        use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    data = {"train_dataset": Calls(dark_or_bright, 16), "eval_dataset": Calls(dark_or_bright, 10)}
    trainer = Trainer(model, arguments, compute_metrics=score, **data)
    trainer.train(checkpoint)
    return trainer, torch.stack(seen)


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return folder, *train(folder)


def test_it_learns_from_augmented_batches_and_evaluates_each_sample(whole_run):
    _, trainer, seen = whole_run
    images = seen.flatten(0, 1)
    assert images.shape == (48, 3, 8, 8)
    assert (images.mean((1, 2, 3)) > 0).view(3, 16).sum(1).tolist() == [8] * 3
    assert len(images.unique(dim=0)) > 40
    results = trainer.evaluate()
    assert (results["eval_accuracy"], results["eval_count"]) == (1, 10)


@pytest.mark.parametrize("step", [4, 6], ids=["at an epoch's end", "within an epoch"])
def test_it_resumes_with_the_same_batches(whole_run, tmp_path, step):
    folder, whole, seen = whole_run
    resumed, rest = train(tmp_path, str(folder / f"checkpoint-{step}"))
    assert torch.equal(rest, seen[step:])
    assert resumed.state.global_step == whole.state.global_step == 12
