"""The resources of the local machine, and the device of a trial."""

import joblib
import torch

from attacks.models.timeout import call_with_timeout, enforce_timeouts
from clusters.connection.memory import get_available_memory
from clusters.resources import NodeResources, TrialResources


def get_local_resources() -> NodeResources:
    """Return the CPUs, GPUs and available memory of this machine."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    # joblib's count respects a container's CPU quota and a scheduler's affinity mask.
    return NodeResources(joblib.cpu_count(), gpu_count, get_available_memory())


def configure_worker_device(trial_resources: TrialResources) -> torch.device:
    """Set torch's thread count from `trial_resources`, and return the device that it requests.

    The request selects the device, because all GPUs are visible to a trial that requested none.
    """
    torch.set_num_threads(max(int(trial_resources.cpus), 1))
    return torch.device("cuda" if trial_resources.gpus else "cpu")


def check_worker_device(trial_resources: TrialResources) -> None:
    """Run a kernel on the GPU that `trial_resources` requests, if any.

    Raises:
        Exception: CUDA cannot be initialized, as with an old driver, or the GPU reports an error.
    """
    if trial_resources.gpus:
        with enforce_timeouts():
            # Reading the value waits for the kernel, and so raises its asynchronous errors.
            call_with_timeout(lambda: torch.ones(1, device="cuda").add(1).item(), "the GPU check", None)


def get_device_name(device: torch.device) -> str:
    """Return the product name of a CUDA `device`, and the type of any other."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
