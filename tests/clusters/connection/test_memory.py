import pytest

from clusters.connection.memory import get_available_memory

VERSION_1_FILES = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/job/step\n0::/",
    "sys/fs/cgroup/memory/job/step/memory.limit_in_bytes": "9223372036854771712",
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "900",
    "sys/fs/cgroup/memory/job/memory.stat": "total_rss 300\ntotal_active_file 100\ntotal_inactive_file 500",
}
VERSION_2_FILES = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/memory.max": "1000",
    "sys/fs/cgroup/job/memory.current": "900",
    "sys/fs/cgroup/job/memory.stat": "anon 300\nactive_file 100\ninactive_file 500",
}
# A container without a cgroup namespace sees the host's path, but has its own cgroup mounted at the root.
CONTAINER_FILES = {name.replace("/job/memory", "/memory"): content for name, content in VERSION_1_FILES.items()}


@pytest.mark.parametrize("files", [VERSION_1_FILES, VERSION_2_FILES, CONTAINER_FILES], ids=["v1", "v2", "container"])
def test_available_memory_is_the_limit_of_an_ancestor_minus_its_unreclaimable_usage(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert get_available_memory(tmp_path) == 700


def test_available_memory_without_cgroups_is_that_of_the_machine(tmp_path):
    assert get_available_memory(tmp_path) > 2**20
