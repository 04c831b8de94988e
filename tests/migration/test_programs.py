"""Twenty programs in the manner of public repositories, before and after their move to gpuaug."""

import pytest
import torch

from tests.migration import data, edits


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return data.write(tmp_path_factory.mktemp("scenes"))


@pytest.mark.parametrize("name", edits.NAMES)
def test_the_original_runs_under_torchs_loader(root, name):
    program = {"__name__": name}
    exec(edits.original(name), program)
    for train in (False, True):
        loader = program["get_loader"](root, train)
        assert type(loader) is torch.utils.data.DataLoader
        assert len(list(loader)) == 1
    assert "gpuaug.DataLoader" in edits.migrated(name)
