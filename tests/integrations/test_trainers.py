"""Lightning and Accelerate in one process."""

import inspect
import itertools
import pickle
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader

import gpuaug
from tests.integrations.programs import Model, make, seen, trainer
from tests.loader.helpers import AUGMENT, Noise, Stream

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


def shuffled():
    return make(20, 2, shuffle=True, seed=0)


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("checkpoints"), Model()
    callbacks = [
        ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=5),
        ModelCheckpoint(folder, "validated-{epoch}", save_top_k=-1, save_on_train_epoch_end=False),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1, every_n_epochs=2),
    ]
    trainer(max_epochs=3, callbacks=callbacks).fit(model, shuffled(), make(4, 2))
    return model, folder


def test_lightning_runs_every_step_and_validation(whole_run):
    model, _ = whole_run
    loader = shuffled()
    assert (len(model.steps), model.validations) == (30, 3)
    assert model.steps == [seen(batch) for _ in range(3) for batch in loader]


@pytest.mark.parametrize(
    ("name", "taken"), [("step=15", 15), ("step=10", 10), ("validated-epoch=0", 10)]
)
def test_lightning_resumes_exactly(whole_run, name, taken):
    whole, folder = whole_run
    model = Model()
    trainer(max_epochs=3).fit(model, shuffled(), make(4, 2), ckpt_path=folder / f"{name}.ckpt")
    assert model.steps == whole.steps[taken:]


def test_after_an_epochs_end_lightning_needs_set_epoch(whole_run):
    class Resuming(Model):
        def train_dataloader(self):
            loader = shuffled()
            loader.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
            return loader

        def val_dataloader(self):
            return make(4, 2)

    whole, folder = whole_run
    for name, taken in [("epoch=1", 20), ("step=15", 15)]:
        trainer(max_epochs=3).fit(model := Resuming(), ckpt_path=folder / f"{name}.ckpt")
        assert model.steps == whole.steps[taken:]


def test_lightning_can_be_pickled_in_mid_epoch():
    batches = CombinedLoader(shuffled())
    next(iter(batches))
    assert len(pickle.loads(pickle.dumps(batches)).flattened[0]) == 10


def test_lightning_predicts_through_a_rebuilt_loader():
    model = Model()
    model.predict_step = seen
    assert trainer().predict(model, make(6, 2, seed=0)) == list(map(seen, make(6, 2, seed=0)))


@pytest.fixture
def accelerator():
    accelerator = Accelerator(cpu=True)
    # Passes that earlier tests left open stay listed here, and keep a loader from being pickled.
    accelerator.gradient_state.dataloader_references = [None]
    return accelerator


def test_accelerate_keeps_the_loader_and_its_state(accelerator):
    expected = list(map(seen, shuffled()))
    loader, resumed = accelerator.prepare(shuffled(), shuffled())
    assert list(map(seen, itertools.islice(loader, 3))) == expected[:3]
    resumed.load_state_dict(loader.state_dict())
    assert list(map(seen, resumed)) == expected[3:]
    assert resumed.stats().batches == 7


def test_accelerate_can_skip_batches(accelerator):
    rest = skip_first_batches(accelerator.prepare(make(8, 2)), 3)
    assert [(step["shape"], step["indices"]) for step in map(seen, rest)] == [
        ([2, 3, 8, 8], [6, 7])
    ]


def test_accelerate_leaves_other_loaders_as_they_were(accelerator):
    shuffled()
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(4), 2))
    assert not isinstance(loader, gpuaug.DataLoader)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


IMPORTED_LATE = """
import sys, gpuaug
finders = set(sys.meta_path)
loader = gpuaug.DataLoader([1, 2], batch_transform=lambda batch: f"transformed {batch.item()}")
waiting = set(sys.meta_path) - finders
assert "accelerate" not in sys.modules
from accelerate import Accelerator, skip_first_batches
print(*skip_first_batches(loader, 1), *Accelerator(cpu=True).prepare(loader), sep=",", end="")
assert waiting.isdisjoint(sys.meta_path)
"""


def test_accelerate_may_be_imported_after_the_loader_is_made():
    result = subprocess.run([sys.executable, "-c", IMPORTED_LATE], capture_output=True, text=True)
    assert result.stdout.split(",") == ["transformed 2", "transformed 1", "transformed 2"]
    assert result.returncode == 0
    assert "GpuaugWarning" not in result.stderr


def numbers(loader):
    return [batch.tolist() for batch in loader]


def test_skipping_batches_of_torchs_loader_is_untouched(accelerator):
    accelerator.prepare(shuffled())
    rest = skip_first_batches(torch.utils.data.DataLoader(range(6), 2), num_batches=1)
    assert type(rest) is torch.utils.data.DataLoader
    assert numbers(rest) == [[2, 3], [4, 5]]
    assert list(inspect.signature(skip_first_batches).parameters) == ["dataloader", "num_batches"]


@pytest.mark.parametrize("prepares", [False, True])
@pytest.mark.parametrize("is_stream", [False, True])
def test_skipping_gives_the_rest_of_the_same_pass(accelerator, prepares, is_stream):
    def fresh():
        stream = Stream(Noise().__getitem__, 20)
        return gpuaug.DataLoader(stream, 2, transform=AUGMENT, seed=0) if is_stream else shuffled()

    rest = accelerator.skip_first_batches(accelerator.prepare(fresh()) if prepares else fresh(), 3)
    assert list(map(seen, rest)) == list(map(seen, fresh()))[3:]
    if not is_stream:
        assert (len(rest), len(rest.dataset.fetched)) == (7, 14)


def test_a_prepared_loader_follows_its_epoch(accelerator):
    def prepared():
        return accelerator.prepare(gpuaug.DataLoader(range(8), 2, shuffle=True, seed=5))

    first, second = [[5, 6], [2, 4], [3, 1], [0, 7]], [[2, 1], [4, 3], [7, 5], [0, 6]]
    assert numbers(skip_first_batches(prepared(), 1)) == first[1:]
    loader = prepared()
    loader.set_epoch(1)
    assert numbers(skip_first_batches(loader, 1)) == second[1:]
    assert numbers(pickle.loads(pickle.dumps(loader))) == numbers(loader) == second
    loader.set_epoch(0)
    assert [numbers(loader), numbers(loader)] == [first, second]


class Subclass(gpuaug.DataLoader):
    def state_dict(self):
        return super().state_dict()

    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize(
    "order", [{"shuffle": True}, {"sampler": torch.utils.data.SubsetRandomSampler(range(6))}]
)
def test_lightning_resumes_a_subclass(tmp_path, order):
    def fresh():
        return Subclass(Noise(6), 2, transform=AUGMENT, seed=0, **order)

    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=6)
    trainer(max_epochs=3, limit_val_batches=0, callbacks=[saving]).fit(whole := Model(), fresh())
    resuming = trainer(max_epochs=3, limit_val_batches=0)
    resuming.fit(model := Model(), fresh(), ckpt_path=tmp_path / "step=6.ckpt")
    assert (len(model.steps), model.steps) == (3, whole.steps[6:])
