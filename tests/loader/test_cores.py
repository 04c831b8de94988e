import math

import pytest

from gpuaug._machine import _cpu_quota

NESTED_V1 = "3:memory:/other\n2:cpu,cpuacct:/job/step\n0::/\n"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("listing", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b\n", {"a/cpu.max": "max 100000", "a/b/cpu.max": "200000 100000"}, 2),
        ("0::/a/b\n", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("0::/a\n", {"a/cpu.max": "max 100000", "b/cpu.max": "100000 100000"}, math.inf),
        (NESTED_V1, v1("cpu", -1) | v1("cpu/job", 300000) | v1("cpu/job/step", -1), 3),
        (NESTED_V1, v1("cpu", 800000) | v1("cpu/step", 200000), 2),
        (NESTED_V1, v1("cpu", 400000), 4),
        (None, {}, math.inf),
    ],
)
def test_the_least_quota_above_the_process_counts(tmp_path, listing, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": listing} if listing else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _cpu_quota(tmp_path) == cores
