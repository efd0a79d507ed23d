"""Every private Ray name that this package uses, and every patch that it applies to Ray.

Ray 2.61 has no public equivalent of any of them. Each has a test in tests/integration/test_ray_compatibility.py,
which must pass before the Ray version in pyproject.toml is raised. Ray is imported inside the functions, because it
reads its environment variables on import.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# The `ray` command of this interpreter. The executable on PATH may belong to another environment.
RAY_COMMAND = (sys.executable, "-P", "-m", "ray.scripts.scripts")


@contextmanager
def disable_api_server() -> Iterator[None]:
    """Make `ray.init` start no API server.

    The server sends requests to cloud metadata addresses even if the dashboard and usage statistics are disabled.
    """
    from ray._private.node import Node

    with _replace_attribute(Node, "start_api_server", _do_nothing):
        yield


@contextmanager
def disable_monitors() -> Iterator[None]:
    """Make `ray.init` start neither the autoscaler nor the log monitor, which each cost about 1 s and 100 MB."""
    from ray._private.node import Node

    with (
        _replace_attribute(Node, "start_monitor", _do_nothing),
        _replace_attribute(Node, "start_log_monitor", _do_nothing),
    ):
        yield


@contextmanager
def use_minimal_agent() -> Iterator[None]:
    """Make `ray.init` start the node's agent as if `ray[default]` were not installed.

    `ray.init` waits for the agent, whose metrics and job servers take more than 1 s to import.
    """
    from ray._private import utils

    with _replace_attribute(utils, "get_dashboard_dependency_error", ImportError):
        yield


@contextmanager
def set_multi_node_mode(is_enabled: bool) -> Iterator[None]:
    """Select the default node address: the network address if `is_enabled`, and the loopback address otherwise.

    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER has the same effect, but only if it is set before Ray is imported.
    """
    from ray._private import ray_constants

    with _replace_attribute(ray_constants, "ENABLE_RAY_CLUSTER", is_enabled):
        yield


@contextmanager
def disable_error_listener() -> Iterator[None]:
    """Make `ray.init` start no error listener, which prints a raylet's log each time that a node is preempted."""
    from ray._private import worker

    with _replace_attribute(worker, "listen_error_messages", _do_nothing):
        yield


@contextmanager
def preserve_termination_handler() -> Iterator[None]:
    """Make `ray.init` install no SIGTERM handler."""
    from ray._private import utils

    with _replace_attribute(utils, "set_sigterm_handler", _do_nothing):
        yield


@contextmanager
def disable_graceful_shutdown() -> Iterator[None]:
    """Make `ray.shutdown` kill Ray's processes at once. By default it sends each a SIGTERM and waits up to 1 s."""
    from ray._private.node import Node

    original_method = Node.kill_all_processes

    def kill_all_processes(node: Node, **options: Any) -> None:
        original_method(node, **options | {"allow_graceful": False})

    with _replace_attribute(Node, "kill_all_processes", kill_all_processes):
        yield


def create_node_options(node_ip_address: str | None, worker_memory_bytes: int | None) -> dict[str, Any]:
    """Return the private arguments of `ray.init` for a node's address and memory. None selects Ray's default."""
    return {"_node_ip_address": node_ip_address, "_memory": worker_memory_bytes}


def resolve_cluster_address(address: str) -> str:
    """Return the `host:port` that `ray.init(address)` would connect to, without connecting.

    Raises:
        ConnectionError: `address` is "auto", and no Ray instance is found.
        ValueError: `address` is malformed.
    """
    from ray._private.services import canonicalize_bootstrap_address

    return str(canonicalize_bootstrap_address(address))


def remove_finished_trials(controller_wrapper: Any) -> None:
    """Remove finished trials from Tune, which would iterate over them at each step and save them at the end.

    The newest trial is retained, because Tune would load the trials from a snapshot if the list were empty.

    Args:
        controller_wrapper: The `tune_controller` argument of a `TrialScheduler` method.
    """
    controller = controller_wrapper._tune_controller
    trials = controller.get_trials()
    finished_trials = {trial for trial in trials[:-1] if trial.is_finished()}
    trials[:] = [trial for trial in trials if trial not in finished_trials]
    for trial_set in (controller._stopped_trials, controller._trials_to_cache, controller._live_trials):
        trial_set.difference_update(finished_trials)


def stop_trial(controller_wrapper: Any, trial: Any) -> None:
    """Stop a trial that the scheduler has held with the decision NOOP. Its actor can then run another trial."""
    controller_wrapper._tune_controller.stop_trial(trial)


def continue_trial(controller_wrapper: Any, trial: Any) -> None:
    """Continue a trial that the scheduler has held with the decision NOOP."""
    controller_wrapper._tune_controller._schedule_trial_train(trial)


def kill_trial_actors(controller_wrapper: Any) -> None:
    """Kill Tune's actors and release their resources.

    Tune does not do so after a `BaseException` such as KeyboardInterrupt, and the actors would occupy the cluster
    for as long as the driver is connected.

    Args:
        controller_wrapper: The `tune_controller` argument of a `TrialScheduler` method.
    """
    controller_wrapper._tune_controller._actor_manager.cleanup()


@contextmanager
def silence_tune_logs() -> Iterator[None]:
    """Discard Tune's log records, which `verbose=0` does not affect. Task failures reach the driver as messages."""
    logger = logging.getLogger("ray.tune")
    with (
        _replace_attribute(logger, "propagate", False),
        _replace_attribute(logger, "handlers", [logging.NullHandler()]),
    ):
        yield


@contextmanager
def silence_upload_logs() -> Iterator[None]:
    """Discard the log records that the Jobs API client emits while it uploads a working directory."""
    with (
        _replace_attribute(logging.getLogger("ray.dashboard.modules.dashboard_sdk"), "disabled", True),
        _replace_attribute(logging.getLogger("ray._private.runtime_env.packaging"), "disabled", True),
    ):
        yield


@contextmanager
def _replace_attribute(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace an attribute inside the block.

    Raises:
        AttributeError: The attribute does not exist, so Ray never starts with a patch that has no target.
    """
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _do_nothing(*arguments: object, **keyword_arguments: object) -> None:
    pass
