import pickle

import pytest

from gpuaug.storage import Cache, as_cache
from gpuaug.storage.cache.settings import parse_size


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("8GB", 8e9),
        ("1.5 mb", 1.5e6),
        ("2GiB", 2**31),
        ("10k", 1e4),
        (123, 123),
        (4e9, 4e9),
        (0, 0),
    ],
)
def test_sizes(size, count):
    assert parse_size(size, "") == count


@pytest.mark.parametrize("size", ["lots", "", "-1GB", "8 GB RAM", -1, 0.5, float("nan"), [8]])
@pytest.mark.parametrize("name", ["ram", "disk", "device"])
def test_a_bad_budget_is_refused_at_once(name, size):
    with pytest.raises(ValueError, match=f"{name}=.*8GB"):
        Cache(**{name: size})


@pytest.mark.parametrize(
    "options",
    [{"max_side": 0}, {"max_side": 1.5}, {"max_side": True}, {"dir": "s3://b"}, {"dir": 3}],
)
def test_other_bad_settings_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Cache(**options)


@pytest.mark.parametrize("quality", [0, 101, 0.95, True, "95"])
def test_a_bad_quality_is_refused(quality):
    with pytest.raises(ValueError, match=r"quality=.*1 to 100"):
        Cache(quality=quality)


def test_as_cache_spells_out_names_and_touches_nothing(tmp_path):
    cache = Cache(dir=tmp_path / "new", ram="1GB")
    assert pickle.loads(pickle.dumps(as_cache(cache))) == cache
    assert not (tmp_path / "new").exists()
    assert as_cache("ram") == Cache(ram=True)
    assert as_cache(None) is None
    with pytest.raises(ValueError, match="'ram', 'device', 'disk'"):
        as_cache("gpu")
