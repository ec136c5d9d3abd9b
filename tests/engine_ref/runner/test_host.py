import psutil
import pytest
import torch

from engine_ref.runner.host import host_memory, limit_threads

MIB = 1 << 20
V2 = {  # The limits are on the parent of the process's own group.
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": f"{64 * MIB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{40 * MIB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {8 * MIB}\n",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
}
V1 = {  # The container's own group is mounted as the root.
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{64 * MIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{40 * MIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {8 * MIB}\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}
UNLIMITED = V1 | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
}


@pytest.mark.parametrize(
    ("files", "is_limited"), [(V2, True), (V1, True), (UNLIMITED, False), ({}, False)]
)
def test_a_containers_limits_replace_the_hosts(files, is_limited, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    threads = [64]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    limit_threads(tmp_path)
    if is_limited:
        assert (host_memory(tmp_path), threads[-1]) == ((64 * MIB, 32 * MIB), 3)
    else:
        assert (host_memory(tmp_path)[0], threads[-1]) == (psutil.virtual_memory().total, 64)
