"""A seed goes on giving the augmentation that it gave at each release."""

import pytest

from tests.release.programs import PROGRAMS
from tests.release.record import RELEASES, read, recorded_draws
from tests.release.summaries import LEVELS, differences

TABLES = recorded_draws()


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
@pytest.mark.parametrize("name", TABLES)
def test_a_seed_gives_what_it_gave(name):
    run, case = PROGRAMS[name]
    assert differences(run(), TABLES[name], case.levels if case else LEVELS) == []


@pytest.mark.parametrize("release", RELEASES)
def test_every_transform_of_a_release_has_a_record(release):
    suffix = " is a gpuaug.transforms.Transform"
    names = [name.removesuffix(suffix) for name in read(release, "surface") if suffix in name]
    recorded = {case.name.split()[0] for name in TABLES if (case := PROGRAMS[name].case)}
    assert names
    assert {name.rpartition(".")[2] for name in names} - recorded == set()
