"""The Slurm batch step, with Ray running on loopback and stubs in place of `scontrol` and `srun`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

MAX_REQUEUE_COUNT = 2
FAILING_DRIVER = """
import json, os, sys
import ray

ray.init(sys.argv[-1].removeprefix("cluster.address="), logging_level="ERROR")
resources = ray.cluster_resources()
mebibytes = (resources["memory"] + resources["object_store_memory"]) // 2**20
print("resources", resources["CPU"], resources["GPU"], mebibytes, flush=True)
directories = [os.path.dirname(node["ObjectStoreSocketName"]).split("/")[:3] for node in ray.nodes()]
print(json.dumps({"/".join(parts): os.stat("/".join(parts)).st_mode & 0o777 for parts in directories}))
ray.shutdown()
sys.exit(3)
"""
# Sends the signal with which Slurm announces the time limit, and does not exit on SIGTERM.
UNRESPONSIVE_DRIVER = """
import os, signal, time

signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.kill(os.getppid(), signal.SIGUSR1)
time.sleep(600)
"""
HEAD_SOURCE = """
import sys
from clusters import allocation

allocation._DRIVER_EXIT_TIMEOUT_SECONDS = 0.5
sys.exit(allocation.run_head_node(int(sys.argv[1]), sys.argv[2:]))
"""
# With PrivateData=nodes, `scontrol show node` fails.
SCONTROL_SOURCE = """#!/bin/sh
echo "$@" >> scontrol.log
[ "$2" = node ] && exit 1
echo "$SLURM_JOB_NODELIST"
"""
# Runs the command that follows the options, on this machine.
SRUN_SOURCE = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
exec "$@"
"""


def run_batch_step(directory, python_arguments, **variables):
    """Return the completed process of the head node, and the argument string of each `scontrol` call."""
    for name, source in {"scontrol": SCONTROL_SOURCE, "srun": SRUN_SOURCE}.items():
        (directory / name).write_text(source)
        (directory / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{directory}:{os.environ['PATH']}",
        "SLURMD_NODENAME": "node0",
        "SLURM_JOB_NODELIST": "node0",
        "SLURM_JOB_ID": "7",
        "SLURM_CPUS_PER_TASK": "1",
        "SLURM_GPUS_ON_NODE": "2",
        "SLURM_MEM_PER_GPU": "1000",
        **variables,
    }
    command = [sys.executable, *python_arguments]
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=200)
    return process, (directory / "scontrol.log").read_text().splitlines()


@pytest.fixture(scope="module")
def failed_batch_step(tmp_path_factory):
    """A job with two nodes. The name of the worker node resolves to the loopback address."""
    arguments = ["-m", "clusters.allocation", "head", str(MAX_REQUEUE_COUNT), "-c", FAILING_DRIVER]
    return run_batch_step(tmp_path_factory.mktemp("slurm"), arguments, SLURM_JOB_NODELIST="node0 localhost")


def test_ray_uses_the_allocated_resources_of_both_nodes(failed_batch_step):
    process, _ = failed_batch_step
    assert "resources 2.0 4.0 4000.0" in process.stdout, process.stdout + process.stderr


def test_each_node_has_a_private_directory_and_removes_it(failed_batch_step):
    process, _ = failed_batch_step
    modes_by_directory = json.loads(process.stdout.splitlines()[-1])
    assert list(modes_by_directory.values()) == [0o700, 0o700]
    assert not any(Path(directory).exists() for directory in modes_by_directory)


def test_failed_driver_sets_the_exit_status_and_is_not_requeued(failed_batch_step):
    process, scontrol_calls = failed_batch_step
    assert process.returncode == 3, process.stdout + process.stderr
    assert "requeue 7" not in scontrol_calls


def test_job_is_requeued_at_the_time_limit_although_its_driver_does_not_exit(tmp_path):
    arguments = ["-c", HEAD_SOURCE, str(MAX_REQUEUE_COUNT), "-c", UNRESPONSIVE_DRIVER]
    process, scontrol_calls = run_batch_step(tmp_path, arguments)
    assert process.returncode == 137, process.stdout + process.stderr
    assert "requeue 7" in scontrol_calls
