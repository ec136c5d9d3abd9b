import psutil
import pytest

from harness.devices import cgroup
from harness.devices.cgroup import core_count, cpu_quota, host_memory

STAT = "nr_periods 50\nnr_throttled 20\n"
VERSION_2 = {
    "../../../proc/self/cgroup": "0::/pod/app\n",
    "pod/app/cpu.max": "max 100000\n",
    "pod/app/memory.max": "max\n",
    "pod/cpu.max": "250000 100000\n",
    "pod/cpu.stat": STAT,
    "pod/memory.max": "1000\n",
    "pod/memory.current": "700\n",
    "pod/memory.stat": "inactive_file 100\n",
}
VERSION_1 = {  # Docker mounts the container's own group at the top.
    "../../../proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n",
    "cpu/cpu.cfs_quota_us": "250000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/cpu.stat": STAT,
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.usage_in_bytes": "700\n",
    "memory/memory.stat": "total_inactive_file 100\n",
}


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(cgroup, "usable_cores", lambda: set(range(64)))


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_a_containers_limits_replace_the_hosts(tmp_path, files):
    for name, text in files.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert host_memory(tmp_path) == (1000, 400)
    assert (cpu_quota(tmp_path), core_count(tmp_path)) == ((2.5, 50, 20), 3)


def test_without_limits_the_host_is_used_whole(tmp_path):
    assert host_memory(tmp_path).total_bytes == psutil.virtual_memory().total
    assert (cpu_quota(tmp_path), core_count(tmp_path)) == (None, 64)
