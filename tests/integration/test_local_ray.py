import os
from pathlib import Path

import psutil

from clusters.connection.local import start_local_ray
from clusters.resources import NodeResources
from tests.integration.processes import find_running_processes


def test_local_ray_leaves_no_processes_files_or_variables():
    import ray

    expected_environment = dict(os.environ)
    existing_processes = set(psutil.Process().children(recursive=True))
    with start_local_ray(NodeResources(cpu_count=1, gpu_count=0, memory_bytes=0)):
        assert ray.get(ray.remote(lambda: 6 * 7).remote()) == 42
        ray_processes = set(psutil.Process().children(recursive=True)) - existing_processes
        temporary_directory = Path(os.environ["RAY_TMPDIR"])
    assert ray_processes
    assert not find_running_processes(ray_processes)
    assert not temporary_directory.exists()
    assert not ray.is_initialized()
    assert dict(os.environ) == expected_environment
