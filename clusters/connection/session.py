"""The Ray session of the driver, for both a local instance and a remote cluster."""

import logging
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from clusters.ray_compatibility import disable_error_listener, preserve_termination_handler
from clusters.resources import NodeResources

PACKAGE_NAMES = ("analysis", "attacks", "clusters", "sweep")

# Each trial runs in a new thread, and glibc would retain an arena of freed memory for every thread.
_WORKER_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"}


@contextmanager
def open_ray_session(shared_directory: Path | None = None, **init_options: Any) -> Iterator[None]:
    """Call `ray.init` without console output, and send advsweep's code to the workers.

    The caller must call `ray.shutdown`.

    Args:
        shared_directory: A directory that all workers can read during the session. Code that is copied there keeps
            its bytecode cache, which Ray's upload would discard.
        **init_options: Passed to `ray.init`.
    """
    import ray

    original_handler = signal.getsignal(signal.SIGTERM)
    # The working directory is first on the workers' import path. They therefore run the same code as the driver,
    # not the version installed on their node or an attacks.py in the user's directory.
    with tempfile.TemporaryDirectory(prefix="advsweep") as working_directory, ExitStack() as exit_stack:
        exit_stack.enter_context(disable_error_listener())
        # If the caller has no SIGTERM handler, Ray's is used for the session: it raises SystemExit, so clean-up runs.
        if callable(original_handler):
            exit_stack.enter_context(preserve_termination_handler())
        environment = dict(_WORKER_ENVIRONMENT)
        code_directory = shared_directory / "code" if shared_directory else Path(working_directory)
        _copy_packages(code_directory)
        if shared_directory:
            environment["PYTHONPATH"] = str(code_directory)
        runtime_environment = {"working_dir": working_directory, "env_vars": environment}
        ray.init(log_to_driver=False, logging_level=logging.ERROR, runtime_env=runtime_environment, **init_options)

    # Ray's native code also installs a handler, which prints a stack trace.
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and callable(original_handler):
        signal.signal(signal.SIGTERM, original_handler)
    try:
        yield
    finally:
        if is_main_thread:
            signal.signal(signal.SIGTERM, original_handler)


def get_live_nodes() -> list[NodeResources]:
    """Return the resources of each live node of the cluster that this process is connected to."""
    return list(get_live_nodes_by_id().values())


def get_live_nodes_by_id() -> dict[str, NodeResources]:
    """Return the result of `get_live_nodes` by Ray's node ID."""
    import ray

    resource_tables = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {
        node_id: NodeResources(
            cpu_count=int(table.get("CPU", 0)),
            gpu_count=int(table.get("GPU", 0)),
            memory_bytes=int(table.get("memory", 0)),
        )
        for node_id, table in resource_tables.items()
    }


def _copy_packages(destination: Path) -> None:
    source_root = Path(__file__).parents[2]
    ignore_data_directories = shutil.ignore_patterns("bundled", "notebooks")
    for name in PACKAGE_NAMES:
        shutil.copytree(source_root / name, destination / name, ignore=ignore_data_directories)
