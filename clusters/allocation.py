"""Run Ray on a Slurm allocation. The batch step is the head node, and `srun` starts a worker on each other node.

Submitted job scripts contain the first of these commands, so its module path and arguments must not change.

    python -m clusters.allocation head MAX_REQUEUE_COUNT PYTHON_ARGUMENT...
    python -m clusters.allocation worker HOST:PORT
"""

import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from clusters.connection.local import create_private_directory, partition_memory, start_local_ray
from clusters.connection.memory import get_available_memory
from clusters.connection.session import get_live_nodes
from clusters.ray_compatibility import RAY_COMMAND
from clusters.resources import NodeResources

_JOIN_TIMEOUT_SECONDS = 120
# Slurm's warning arrives at least 45 s before the time limit. The rest of that time is for the requeue request.
_DRIVER_EXIT_TIMEOUT_SECONDS = 25
_WORKER_EXIT_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.2
_LOG_TAIL_LENGTH = 2000
_DISCARD_PORT = 9


def run_head_node(max_requeue_count: int, driver_arguments: list[str]) -> int:
    """Start Ray on all allocated nodes, run the driver, and requeue the job if it reaches its time limit.

    Args:
        max_requeue_count: How often the job requeues itself at most. Requeues after a preemption do not count.
        driver_arguments: The arguments of the driver's Python process. `cluster.address=...` is appended.

    Returns:
        The driver's exit status, or 128 plus the signal number if a signal terminated it.
    """
    received_signals = _record_signals()
    head_name = os.environ["SLURMD_NODENAME"]
    worker_names = [name for name in _run_scontrol("show", "hostnames").split() if name != head_name]
    head_ip_address = _find_local_ip_address(_get_node_address(worker_names[0])) if worker_names else None
    # Ray selects free ports, so jobs can share a node. Workers receive the token only through their environment.
    with start_local_ray(get_allocated_resources(), head_ip_address, limit_memory=True):
        import ray

        cluster_address = ray.get_runtime_context().gcs_address
        with _start_worker_nodes(cluster_address, head_name, len(worker_names), received_signals):
            print(f"Ray is running on {len(get_live_nodes())} of {len(worker_names) + 1} nodes", flush=True)
            exit_status = _run_driver([*driver_arguments, f"cluster.address={cluster_address}"], received_signals)
            # Slurm requeues a preempted job itself. Before the time limit it only sends SIGUSR1.
            if exit_status and signal.SIGUSR1 in received_signals:
                _requeue_job(max_requeue_count)
    if not (exit_status and received_signals):
        _get_requeue_count_path().unlink(missing_ok=True)
    return exit_status if exit_status >= 0 else 128 - exit_status


def run_worker_node(cluster_address: str) -> int:
    """Run a Ray node that joins the head node at `cluster_address` (`host:port`), until standard input closes.

    Returns:
        Ray's exit status if it has exited by itself, and otherwise 0.
    """
    received_signals = _record_signals()
    with create_private_directory() as directory, tempfile.TemporaryFile("w+") as log_file:
        command = _create_worker_command(cluster_address, directory)
        # The inherited value is the head node's directory, which Ray would create on this node.
        environment = os.environ | {"RAY_TMPDIR": directory}
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, env=environment
        ) as ray_process:
            while ray_process.poll() is None and not received_signals and not _wait_for_end_of_input():
                pass
            exit_status = ray_process.returncode or 0
            _kill_child_processes()
        if exit_status and not received_signals:
            log_file.seek(0)
            log_tail = log_file.read()[-_LOG_TAIL_LENGTH:]
            node_name = os.environ["SLURMD_NODENAME"]
            print(f"Ray exited with status {exit_status} on {node_name}:\n{log_tail}", file=sys.stderr)
    return exit_status


def get_allocated_resources() -> NodeResources:
    """Return the resources that Slurm allocated on this node. By default Ray would use the whole node."""
    cpu_count = int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"])
    gpu_count = _read_integer_variable("SLURM_GPUS_ON_NODE")
    mebibytes = (
        _read_integer_variable("SLURM_MEM_PER_NODE")
        or gpu_count * _read_integer_variable("SLURM_MEM_PER_GPU")
        or cpu_count * _read_integer_variable("SLURM_MEM_PER_CPU")
    )
    return NodeResources(cpu_count, gpu_count, mebibytes * 2**20 or get_available_memory())


def _record_signals() -> list[int]:
    """Return a list to which each later SIGUSR1 and SIGTERM is appended."""
    received_signals: list[int] = []
    for signal_number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(signal_number, lambda number, frame: received_signals.append(number))
    return received_signals


def _wait_for_end_of_input() -> bool:
    """Return whether standard input closes within one poll interval. The head node writes nothing to it."""
    readable_files, _, _ = select.select([sys.stdin], [], [], _POLL_INTERVAL_SECONDS)
    return bool(readable_files)


def _kill_child_processes() -> None:
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)


def _create_worker_command(cluster_address: str, temporary_directory: str) -> list[str]:
    node_resources = get_allocated_resources()
    worker_bytes, object_store_bytes = partition_memory(node_resources.memory_bytes)
    head_host = cluster_address.rpartition(":")[0]
    return [
        *RAY_COMMAND,
        "start",
        "--block",
        "--disable-usage-stats",
        f"--address={cluster_address}",
        f"--node-ip-address={_find_local_ip_address(head_host)}",
        f"--num-cpus={node_resources.cpu_count}",
        f"--num-gpus={node_resources.gpu_count}",
        f"--memory={worker_bytes}",
        f"--object-store-memory={object_store_bytes}",
        # Ray makes this directory world-writable, so it must be below the private one.
        f"--temp-dir={temporary_directory}/ray",
        # Port 0 selects any free port.
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--dashboard-agent-listen-port=0",
    ]


@contextmanager
def _start_worker_nodes(
    cluster_address: str, head_name: str, worker_count: int, received_signals: list[int]
) -> Iterator[None]:
    """Run the worker nodes during the block, which starts when all have joined or waiting for them has ended."""
    if not worker_count:
        yield
        return
    srun_options = [
        f"--nodes={worker_count}",
        f"--ntasks={worker_count}",
        f"--exclude={head_name}",
        "--overlap",
        "--no-kill",
        f"--cpus-per-task={get_allocated_resources().cpu_count}",
        "--kill-on-bad-exit=0",
        "--wait=0",
        "--quiet",
        "--export=ALL",
        "--input=all",
    ]
    worker_command = [sys.executable, "-P", "-m", "clusters.allocation", "worker", cluster_address]
    with subprocess.Popen(["srun", *srun_options, *worker_command], stdin=subprocess.PIPE) as srun_process:
        try:
            deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
            while len(get_live_nodes()) < worker_count + 1:
                if time.monotonic() >= deadline or srun_process.poll() is not None or received_signals:
                    break
                time.sleep(0.5)
            yield
        finally:
            # This closes the workers' input, so that they remove their files. Terminating srun kills them instead.
            with suppress(subprocess.TimeoutExpired):
                srun_process.communicate(timeout=_WORKER_EXIT_TIMEOUT_SECONDS)
            srun_process.terminate()


def _run_driver(arguments: list[str], received_signals: list[int]) -> int:
    """Run Python with `arguments`, terminate it if this process receives a signal, and return its exit status."""
    driver_process = subprocess.Popen([sys.executable, "-u", *arguments])
    while driver_process.poll() is None and not received_signals:
        time.sleep(_POLL_INTERVAL_SECONDS)
    driver_process.terminate()
    with suppress(subprocess.TimeoutExpired):
        driver_process.wait(_DRIVER_EXIT_TIMEOUT_SECONDS)
    driver_process.kill()
    return driver_process.wait()


def _get_requeue_count_path() -> Path:
    """Return the file, beside the job's log, that counts its own requeues. SLURM_RESTART_COUNT includes preemptions."""
    return Path(f".advsweep-{os.environ['SLURM_JOB_ID']}.requeues")


def _requeue_job(max_requeue_count: int) -> None:
    count_path = _get_requeue_count_path()
    requeue_count = _read_integer_variable("SLURM_RESTART_COUNT")
    # If the file is not writable, every restart counts.
    with suppress(OSError):
        count_path.touch()
        requeue_count = min(requeue_count, int(count_path.read_text() or 0))
        count_path.write_text(str(requeue_count + 1))
    if requeue_count < max_requeue_count:
        print("The job is near its time limit and will be requeued", flush=True)
        _run_scontrol("requeue", os.environ["SLURM_JOB_ID"])
    else:
        with suppress(OSError):
            count_path.unlink()
        print(
            f"The job is near its time limit and has reached requeues={max_requeue_count}. Submit it again to resume",
            flush=True,
        )


def _read_integer_variable(name: str) -> int:
    return int(os.environ.get(name) or 0)


def _run_scontrol(*arguments: str) -> str:
    return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=True).stdout


def _get_node_address(node_name: str) -> str:
    try:
        return str(re.findall(r"NodeAddr=(\S+)", _run_scontrol("show", "node", node_name))[0])
    except (subprocess.CalledProcessError, IndexError):
        # PrivateData=nodes hides the node's record. By default, its address is its name.
        return node_name


def _find_local_ip_address(peer_host: str) -> str:
    """Return the address of the interface that routes to `peer_host`. Connecting a UDP socket sends no packet."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((peer_host, _DISCARD_PORT))
        return str(udp_socket.getsockname()[0])


if __name__ == "__main__":
    role, *role_arguments = sys.argv[1:]
    if role == "head":
        sys.exit(run_head_node(int(role_arguments[0]), role_arguments[1:]))
    sys.exit(run_worker_node(role_arguments[0]))
