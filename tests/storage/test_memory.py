import resource

import pytest

from gpuaug.storage.cache.tiers import spare_memory

GB = 2**30
MACHINE = {"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable:  {64 * 2**20} kB\n"}
V2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": f"{8 * GB}\n",
    "sys/fs/cgroup/job/memory.current": f"{7 * GB}\n",
    "sys/fs/cgroup/job/memory.stat": f"anon 1\nactive_file {GB}\ninactive_file {4 * GB}\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{2 * GB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {GB}\n",
}


def spare_given(files, root):
    for name, text in (MACHINE | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return spare_memory(root)


@pytest.mark.parametrize(("files", "spare"), [({}, 64), (V2, 6), (V1_IN_A_CONTAINER, 3)])
@pytest.mark.parametrize("ranks", [1, 4])
def test_the_tightest_limit_is_shared_among_ranks(tmp_path, monkeypatch, files, spare, ranks):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert spare_given(files, tmp_path) == spare * GB // ranks


@pytest.mark.parametrize("use", ["VmSize", "VmData"])
def test_a_ulimit_is_each_ranks_own(tmp_path, monkeypatch, use):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4 * GB, 4 * GB))
    assert spare_given({"proc/self/status": f"{use}:\t {3 * 2**20} kB\n"}, tmp_path) == GB
