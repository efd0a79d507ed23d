"""Start a private Ray instance that makes no outgoing connections and leaves no processes or files behind."""

import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from clusters.connection.session import open_ray_session
from clusters.environment import RAY_CLIENT_ENVIRONMENT, block_termination_signal, override_environment
from clusters.ray_compatibility import (
    create_node_options,
    disable_api_server,
    disable_graceful_shutdown,
    disable_monitors,
    set_multi_node_mode,
    use_minimal_agent,
)
from clusters.resources import NodeResources

# Ray reads its token once per process, so all instances that this process starts use the same token.
_AUTHENTICATION_TOKEN = secrets.token_hex(32)
_MIN_OBJECT_STORE_BYTES = 100 * 2**20
_MAX_OBJECT_STORE_BYTES = 8 * 2**30


@contextmanager
def start_local_ray(
    node_resources: NodeResources, node_ip_address: str | None = None, limit_memory: bool = False
) -> Iterator[None]:
    """Run Ray on this machine for the duration of the block. If Ray is already initialized, use that instance.

    Args:
        node_resources: The resources that the node declares.
        node_ip_address: The address at which other nodes can join. If None, Ray listens on loopback only.
        limit_memory: Whether to apply `node_resources.memory_bytes`. If False, Ray detects the available memory.
    """
    is_multi_node = bool(node_ip_address)
    with ExitStack() as exit_stack:
        temporary_directory = exit_stack.enter_context(create_private_directory())
        exit_stack.enter_context(override_environment(_create_environment(temporary_directory, is_multi_node)))
        import ray

        if ray.is_initialized():
            exit_stack.close()
            yield
            return

        exit_stack.enter_context(set_multi_node_mode(is_multi_node))
        exit_stack.enter_context(disable_api_server())
        exit_stack.enter_context(disable_monitors())
        exit_stack.enter_context(use_minimal_agent())
        existing_processes = set(psutil.Process().children(recursive=True))
        exit_stack.callback(_stop_ray, temporary_directory, existing_processes)
        init_options = _create_init_options(node_resources, node_ip_address, limit_memory)
        # A SIGTERM to the process group or the cgroup must stop only this process, which then stops Ray. If Ray's
        # control service exited first, the clean-up would block for 60 s and Ray would then abort this process.
        with block_termination_signal():
            shared_directory = None if is_multi_node else Path(temporary_directory)
            exit_stack.enter_context(open_ray_session(shared_directory, **init_options))
            ray_processes = _find_ray_processes(temporary_directory, existing_processes)
            exit_stack.enter_context(_run_process_reaper(temporary_directory, ray_processes))
        yield


def create_private_directory() -> tempfile.TemporaryDirectory[str]:
    """Return a directory for a node's files that only this user can enter. Ray makes its own ones world-writable."""
    # It contains Unix sockets, whose paths are limited to about 100 characters.
    return tempfile.TemporaryDirectory(prefix="adv", dir="/tmp")


def partition_memory(memory_bytes: int) -> tuple[int, int]:
    """Divide the memory of a node between its workers and Ray's object store.

    The object store holds only weights, training data and shards, so it receives one fifth, within fixed limits.

    Returns:
        The bytes for the workers, and the bytes for the object store.
    """
    object_store_bytes = min(max(memory_bytes // 5, _MIN_OBJECT_STORE_BYTES), _MAX_OBJECT_STORE_BYTES)
    worker_bytes = max(memory_bytes - object_store_bytes, object_store_bytes)
    return worker_bytes, object_store_bytes


def _create_environment(temporary_directory: str, is_multi_node: bool) -> dict[str, str]:
    return RAY_CLIENT_ENVIRONMENT | {
        # Despite its name, this variable selects the loopback address on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if is_multi_node else "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _AUTHENTICATION_TOKEN,
        "RAY_TMPDIR": temporary_directory,
        "RAY_enable_metrics_collection": "0",
        # By default workers have a low scheduling priority, and receive almost no CPU time on a loaded machine.
        "RAY_worker_niceness": "0",
        # A trial has a runtime environment, so it cannot use the workers that Ray would start in advance.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def _create_init_options(
    node_resources: NodeResources, node_ip_address: str | None, limit_memory: bool
) -> dict[str, Any]:
    worker_bytes = object_store_bytes = None
    if limit_memory:
        worker_bytes, object_store_bytes = partition_memory(node_resources.memory_bytes)
    return {
        # Without "local", Ray connects to the most recently started cluster.
        "address": "local",
        "num_cpus": node_resources.cpu_count,
        "num_gpus": node_resources.gpu_count,
        "object_store_memory": object_store_bytes,
        "include_dashboard": False,
        **create_node_options(node_ip_address, worker_bytes),
    }


@contextmanager
def _run_process_reaper(temporary_directory: str, ray_processes: set[psutil.Process]) -> Iterator[None]:
    """Kill `ray_processes` and remove `temporary_directory` if this process is killed inside the block."""
    script_path = Path(__file__).with_name("process_reaper.py")
    process_ids = [str(process.pid) for process in ray_processes]
    command = [sys.executable, "-P", str(script_path), temporary_directory, *process_ids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def _find_ray_processes(temporary_directory: str, existing_processes: set[psutil.Process]) -> set[psutil.Process]:
    """Return the new child processes whose command line contains `temporary_directory`, and their descendants."""
    ray_processes = set()
    for child in set(psutil.Process().children()) - existing_processes:
        with suppress(psutil.Error):
            if temporary_directory in " ".join(child.cmdline()):
                ray_processes |= {child, *child.children(recursive=True)}
    return ray_processes


def _stop_ray(temporary_directory: str, existing_processes: set[psutil.Process]) -> None:
    """Shut Ray down, and kill the processes that `ray.shutdown` leaves running."""
    import ray

    ray_processes = _find_ray_processes(temporary_directory, existing_processes)
    with disable_graceful_shutdown():
        ray.shutdown()
    for process in ray_processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
